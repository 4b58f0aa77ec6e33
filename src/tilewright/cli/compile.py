"""Compile a kernel ahead of time. No GPU is needed.

Name a Python kernel and describe its arguments, arrays as DTYPE[SHAPE] and the rest as Python literals:

    tilewright compile -o scale.c kernels.py:scale 'float16[4096,1024]' 0.5 128

or give a file of IR text or of Tile IR bytecode, with or without arguments:

    tilewright compile --arch sm_80 -o kernels.ptx kernels.tileirbc

The code relies on what holds for the described arrays: that they are aligned, dense along the last
axis and apart from each other, and that sides which are multiples of 16 stay so.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from tilewright.cli import UsageError
from tilewright.cli.explain import check_no_options, examples, file_and_name, named_kernel
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.runtime.choice import HOST_ARCH

_SUFFIXES = {
    ".cubin": "cubin",
    ".ptx": "ptx",
    ".cu": "cuda",
    ".c": "c",
    ".h": "c_header",
    ".tileirbc": "tileir_bytecode",
    ".tile": "tile_ir",
    ".py": "triton",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suffixes = ", ".join(_SUFFIXES)
    parser.add_argument("-o", "--output", type=Path, help="the file to write; by default, standard output")
    parser.add_argument("--format", choices=_SUFFIXES.values(), help=f"by default from the output's suffix: {suffixes}")
    parser.add_argument("--arch", help=f"the GPU to compile for; by default TILEWRIGHT_ARCH, else {HOST_ARCH}")
    parser.add_argument("--symbol", help="the kernel's name in the output; by default, a mangled name")
    parser.add_argument("--bytecode-version", metavar="VERSION", help="of Tile IR, such as 13.3")
    parser.add_argument("--debug-info", choices=("line", "full", "none"), default="line")
    parser.add_argument("subject", metavar="FILE[:KERNEL]", help="what to compile")
    parser.add_argument("arguments", metavar="ARGUMENT", nargs=argparse.REMAINDER, help="the kernel's arguments")


def run(options: argparse.Namespace) -> int:
    check_no_options(options.arguments)
    if not (format := options.format or (options.output and _SUFFIXES.get(options.output.suffix))):
        raise UsageError(f"give --format, or an output whose name ends in one of {', '.join(_SUFFIXES)}")
    try:
        _compile(options, format, options.arch or settings.current().arch or HOST_ARCH)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    return 0


def _compile(options: argparse.Namespace, format: str, arch: str) -> None:
    from tilewright.compilation import CallingConvention, KernelSignature, ir
    from tilewright.compilation._export import Export
    from tilewright.compilation._foreign import load_functions

    export = Export(format, arch, options.bytecode_version, options.debug_info)
    path, name = file_and_name(options.subject)
    if options.output and options.output.resolve() == Path(path).resolve():
        raise UsageError(f"the output would overwrite {path}, which is the input")
    if path.endswith(".py"):
        kernels = [named_kernel(path, name)]
    else:
        found = load_functions(path, Target.parse(arch))
        functions = [function for function in found if name in ("", function.name)]
        if not functions or (len(functions) > 1 and (options.arguments or options.symbol)):
            raise UsageError(f"name one kernel as {path}:KERNEL; it has {', '.join(f.name for f in found) or 'none'}")
        kernels = list(map(ir.kernel_of, functions)) if options.arguments else []
        for function in [] if kernels else functions:
            export.add(replace(function, name=options.symbol or function.name))
    for kernel in kernels:
        convention = CallingConvention.cutile_python_v3()
        signature = KernelSignature.from_kernel_args(kernel, examples(options.arguments), convention)
        export.add_kernel(kernel, signature.with_symbol(options.symbol))
    export.save(options.output or sys.stdout.buffer)
