"""Print a kernel's derived backward kernels, as a module of tile Python. No GPU is needed.

Name the kernel and describe its arguments, arrays as DTYPE[SHAPE] and the rest as Python literals:

    tilewright backward --grid 32,16 kernels.py:scale 'float16[4096,1000]' 'float16[4096,1000]' 0.5 128

The gradients are for every array of floats that the kernel loads.
"""

import argparse

from tilewright.cli import UsageError
from tilewright.cli.explain import examples, file_and_name, named_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grid", type=_grid, help="the forward launch's; by default, a block for each output tile")
    parser.add_argument("subject", metavar="FILE:KERNEL", help="the forward kernel")
    parser.add_argument("arguments", metavar="ARGUMENT", nargs=argparse.REMAINDER, help="its arguments")


def _grid(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 32,16") from None


def run(options: argparse.Namespace) -> int:
    from tilewright import autograd

    function = named_kernel(*file_and_name(options.subject))
    try:
        print(autograd.source(function, examples(options.arguments), grid=options.grid), end="")
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(str(error)) from None
    return 0
