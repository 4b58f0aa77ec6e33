"""Run a Python program, and draw which block read and wrote which tiles. No GPU is needed.

The result is one HTML page that needs nothing else. It is written even if the program fails.
"""

import argparse
import os
import sys
from pathlib import Path

from tilewright.cli import UsageError
from tilewright.cli.run import add_program_arguments, run_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="the page (default: PROGRAM's name + .trace.html)")
    add_program_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tilewright.backends.interp import trace

    if not options.program:
        raise UsageError("name a program to run")
    title = Path(options.program[0]).name
    page = (options.output or Path(f"{title.removesuffix('.py')}.trace.html")).absolute()
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        raise UsageError(f"cannot write {page}")
    if page.suffix == ".py":
        raise UsageError(f"{page.name} is no name for a page; the program comes after the page's name")
    if os.environ.get("TILEWRIGHT_BACKEND") != "check":
        os.environ["TILEWRIGHT_BACKEND"] = "interp"

    with trace.recording() as recorded:
        try:
            status = run_program(options.program, options.is_module)
        finally:
            if recorded.launches:
                page.write_text(trace.render(recorded, title), "utf-8")
                print(f"tilewright: the trace is in {page}", file=sys.stderr)
    if not recorded.launches and not status:
        raise UsageError(f"{title} launched no kernel on the interpreter")
    return status
