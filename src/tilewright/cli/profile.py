"""Run a Python program, and report where its kernels spend their time, by source line and warp role.

    tilewright profile -o page.html -o trace.json train.py --steps 3

It needs a GPU, but no privileges. With --backend sim it needs none, and counts instructions in place of time.
The report is made even if the program fails.
"""

import argparse
import os
import sys
from pathlib import Path

from tilewright.cli import UsageError
from tilewright.cli.run import add_program_arguments, run_program
from tilewright.profiler import profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        help="a page (.html) or a trace for Perfetto (.json); may be repeated "
        "(default: both, as PROGRAM's name + .profile.html and .profile.json)",
    )
    parser.add_argument("--backend", choices=("cuda", "sim"), help="sets TILEWRIGHT_BACKEND")
    add_program_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tilewright.profiler.results import checked_path

    if not options.program:
        raise UsageError("name a program to run")
    name = Path(options.program[0]).name
    defaults = [f"{name.removesuffix('.py')}.profile.{suffix}" for suffix in ("html", "json")]
    try:
        files = [checked_path(path) for path in options.output or defaults]
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    if options.backend:
        os.environ["TILEWRIGHT_BACKEND"] = options.backend

    with profile(*files) as result:
        try:
            status = run_program(options.program, options.is_module)
        except SystemExit as stop:
            status = _status_of(stop)
    if result.kernels:
        print(result)
        print(f"tilewright: the profile is in {' and '.join(map(str, files))}", file=sys.stderr)
    elif not status:
        raise UsageError(f"found no launch to profile in {name}")
    return status


def _status_of(stop: SystemExit) -> int:
    """As Python has it: anything but a number or None is a message."""
    if isinstance(stop.code, int | None):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1
