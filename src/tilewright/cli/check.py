"""Run a Python program with its kernels under the sanitizer. No GPU is needed.

The first race, deadlock, out-of-range access or use of an undefined value raises TileCheckError.
"""

import argparse
import os

from tilewright.cli.run import add_program_arguments, run_program

_OPTIONAL = {
    "inf": "also report the first overflow to infinity, if anything computed from it is stored",
    "nan": "also report the operation that makes a NaN which is then stored",
    "unwritten": "also report elements of an output that no block wrote",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, text in _OPTIONAL.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    add_program_arguments(parser)


def run(options: argparse.Namespace) -> int:
    os.environ["TILEWRIGHT_BACKEND"] = "check"
    if requested := [name for name in _OPTIONAL if getattr(options, name)]:
        os.environ["TILEWRIGHT_CHECK"] = ",".join(requested)
    return run_program(options.program, options.is_module)
