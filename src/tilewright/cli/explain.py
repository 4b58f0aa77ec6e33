"""Show what the compiler makes of kernels, and why. No GPU is needed.

Either run a program and explain each kernel that it launches:

    tilewright explain train.py --steps 1

or name one kernel and describe its arguments, arrays as DTYPE[SHAPE] and the rest as Python literals:

    tilewright explain kernels.py:scale 'float16[4096,1000]' 0.5 128

With --grid, and for a program's launches, the report ends with an estimate of the time and with advice.
The file may also be IR text (.tile) or Tile IR bytecode (.tileirbc). If it has one kernel, that needs no name.
"""

import argparse
import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilewright.backends.base import Grid
from tilewright.cli import UsageError
from tilewright.cli.run import import_file, run_program
from tilewright.core import dtypes, settings
from tilewright.core.target import Target
from tilewright.runtime import estimating, launch, staging
from tilewright.runtime.arguments import Binding, bind
from tilewright.runtime.buffers import HOST, Buffer, dtype_named, row_major
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.explain import explain_binding
from tilewright.runtime.kernel import kernel
from tilewright.runtime.prepared import checked_grid

_STAGES = ("tile_ir", "gpu_ir", "thread_ir", "cuda", "ptx", "sass")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="the GPU to compile for, such as sm_80")
    parser.add_argument("--stage", choices=_STAGES, help="print this stage's code instead of the report")
    parser.add_argument("--grid", type=_grid, help="a named kernel's grid, such as 32,32, for an estimate of its time")
    parser.add_argument("subject", metavar="PROGRAM | FILE:KERNEL", help="what to explain")
    parser.add_argument("arguments", metavar="ARGUMENT", nargs=argparse.REMAINDER, help="its arguments")


def run(options: argparse.Namespace) -> int:
    chosen = Target.parse(options.arch) if options.arch else None
    status, requests = 0, {}

    def note(function: kernel, binding: Binding, target: Target, grid: Grid | None) -> None:
        target = chosen or target
        if (key := (function, binding.specs, target)) not in requests:
            arguments = staging.mapped(binding.arguments, lambda buffer: replace(buffer, owner=None))
            described = grid and estimating.launch_of(binding, grid, target)
            requests[key] = function, replace(binding, arguments=arguments), target, described

    path, name = file_and_name(options.subject)
    if name or path.endswith((".tile", ".tileirbc")):
        note(*_bound(path, name, options.arguments), Target.parse(settings.current().arch or HOST_ARCH), options.grid)
    else:
        launch.observers.append(lambda function, each: note(function, each.binding, each.choice.target, each.grid))
        try:
            status = run_program([options.subject, *options.arguments])
        except SystemExit as stop:
            status = int(bool(stop.code))
        finally:
            launch.observers.pop()
    if not requests and not status:
        raise UsageError(f"{options.subject} launched no kernel; name one as FILE:KERNEL, with its arguments")
    for number, request in enumerate(requests.values()):
        explanation = explain_binding(*request)
        text = getattr(explanation, options.stage) if options.stage else str(explanation)
        if options.stage in ("ptx", "sass") and not text:
            needed = "NVIDIA's nvdisasm on PATH" if explanation.ptx else "NVRTC: pip install 'tilewright[cu13]'"
            raise UsageError(f"--stage {options.stage} needs {needed}")
        print("\n" * bool(number) + text)
    return status


def _grid(text: str) -> Grid:
    try:
        return checked_grid([int(size) for size in text.split(",")])
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected up to three sizes, such as 32,32, not {text}") from None


def _bound(path: str, name: str, texts: Sequence[str]) -> tuple[kernel, Binding]:
    function = named_kernel(path, name)
    try:
        return function, bind(function, examples(texts))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(str(error)) from None


def file_and_name(subject: str) -> tuple[str, str]:
    """The parts of FILE:KERNEL. The name may be empty."""
    match = re.fullmatch(r"(.+):(\w+)", subject)
    return (match[1], match[2]) if match else (subject, "")


def named_kernel(path: str, name: str) -> kernel:
    """A file's only kernel needs no name."""
    kernels = _kernels_in(path)
    if not name and len(kernels) == 1:
        (name,) = kernels
    if name not in kernels:
        fault = f"{path} has no kernel {name}" if name else f"name one kernel as {path}:KERNEL"
        raise UsageError(f"{fault}; it has {', '.join(kernels) or 'none'}")
    return kernels[name]


def _kernels_in(path: str) -> dict[str, kernel]:
    if path.endswith(".py"):
        return {name: value for name, value in import_file(path).items() if isinstance(value, kernel)}
    from tilewright.compilation import load_kernels

    try:
        return load_kernels(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def examples(texts: Sequence[str]) -> list[Any]:
    check_no_options(texts)
    return [_example(*pair) for pair in enumerate(texts)]


def check_no_options(texts: Sequence[str]) -> None:
    """All that follows the kernel is taken for its arguments, so that those may be negative numbers."""
    if late := next((text for text in texts if re.match(r"--?[a-z]", text)), None):
        raise UsageError(f"put {late} before the name of the file")


def _example(number: int, text: str) -> Any:
    """An array is dense, aligned and apart from the others. It has no memory."""
    if match := re.fullmatch(r"(\w+)\[([\d, ]*)\]", text):
        shape = tuple(map(int, match[2].replace(",", " ").split()))
        return Buffer(number << 48, _dtype(match[1]), shape, row_major(shape), HOST, None)
    with suppress(KeyError):
        return dtypes.named(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise UsageError(f"{text} is neither an array such as float32[64,64] nor a Python literal") from None


def _dtype(name: str) -> dtypes.DType:
    with suppress(KeyError):
        return dtypes.named(name)
    return dtype_named(name)
