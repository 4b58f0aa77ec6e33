"""The `tilewright` command.

A subcommand is a module of this package. Its docstring is its help; `add_arguments(parser)` declares
its options, and `run(options)` does the work and gives the exit status.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from tilewright.core import VERSION, system
from tilewright.core.errors import TileError

COMMANDS = [
    "demo",
    "run",
    "check",
    "trace",
    "explain",
    "profile",
    "backward",
    "compile",
    "bench",
    "doctor",
    "cache",
]
_KILLED_BY_SIGPIPE = 141
"""What a shell reports of a program whose reader, such as `head`, has left."""


class UsageError(Exception):
    """The command line asks for something that cannot be done. It is shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewright", description="An open compiler for cuTile Python.")
    parser.add_argument("--version", action="version", version=f"tilewright {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(module=module)
        module.add_arguments(command)
    options = parser.parse_args(argv)
    if "module" not in options:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has a legacy code page
    try:
        status = options.module.run(options)
        sys.stdout.flush()
        return status
    except OSError as error:
        if not system.is_broken_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _KILLED_BY_SIGPIPE
    except (UsageError, TileError) as error:
        print(f"tilewright: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
