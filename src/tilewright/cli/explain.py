"""Show what the compiler makes of kernels, and why. No GPU is needed.

Either run a program and explain each kernel that it launches:

    tilewright explain train.py --steps 1

or name one kernel and describe its arguments, arrays as DTYPE[SHAPE] and the rest as Python literals:

    tilewright explain kernels.py:scale 'float16[4096,1000]' 0.5 128
"""

import argparse
import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilewright.cli import UsageError
from tilewright.cli.run import import_file, run_program
from tilewright.core import dtypes, settings
from tilewright.core.target import Target
from tilewright.runtime import launch, staging
from tilewright.runtime.arguments import Binding, bind
from tilewright.runtime.buffers import HOST, Buffer, dtype_named, row_major
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.explain import explain_binding
from tilewright.runtime.kernel import kernel

_STAGES = ("tile_ir", "thread_ir", "cuda", "ptx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="the GPU to compile for, such as sm_80")
    parser.add_argument("--stage", choices=_STAGES, help="print this stage's code instead of the report")
    parser.add_argument("subject", metavar="PROGRAM | FILE:KERNEL", help="what to explain")
    parser.add_argument("arguments", metavar="ARGUMENT", nargs=argparse.REMAINDER, help="its arguments")


def run(options: argparse.Namespace) -> int:
    chosen = Target.parse(options.arch) if options.arch else None
    status, requests = 0, {}

    def note(function: kernel, binding: Binding, target: Target) -> None:
        target = chosen or target
        if (key := (function, binding.specs, target)) not in requests:
            arguments = staging.mapped(binding.arguments, lambda buffer: replace(buffer, owner=None))
            requests[key] = function, replace(binding, arguments=arguments), target

    if re.search(r"\.py:\w+$", options.subject):
        note(*_bound(options.subject, options.arguments), Target.parse(settings.current().arch or HOST_ARCH))
    else:
        launch.observers.append(lambda function, each: note(function, each.binding, each.choice.target))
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
        print("\n" * bool(number) + (getattr(explanation, options.stage) if options.stage else str(explanation)))
    return status


def _bound(subject: str, texts: Sequence[str]) -> tuple[kernel, Binding]:
    path, _, name = subject.rpartition(":")
    function = named_kernel(path, name)
    try:
        return function, bind(function, examples(texts))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(str(error)) from None


def named_kernel(path: str, name: str) -> kernel:
    kernels = {name: value for name, value in import_file(path).items() if isinstance(value, kernel)}
    if name not in kernels:
        raise UsageError(f"{path} has no kernel {name}; it has {', '.join(kernels) or 'none'}")
    return kernels[name]


def examples(texts: Sequence[str]) -> list[Any]:
    return [_example(*pair) for pair in enumerate(texts)]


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
