"""The `tilewright` command.

A subcommand is a module of this package. Its docstring is its help; `add_arguments(parser)` declares
its options, and `run(options)` does the work and gives the exit status.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from tilewright.core import VERSION
from tilewright.core.errors import TileError

COMMANDS = [
    "demo",
    "run",
    "check",
    "trace",
    "explain",
    "compile",
    "bench",
    "doctor",
    "cache",
]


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
    try:
        return options.module.run(options)
    except (UsageError, TileError) as error:
        print(f"tilewright: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
