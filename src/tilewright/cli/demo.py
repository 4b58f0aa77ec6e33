"""Run five kernels, on the GPU if there is one, and check each against NumPy."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.runtime.buffers import HOST, Buffer, Device, dtype_named, row_major
from tilewright.runtime.choice import BACKENDS, Choice, choose
from tilewright.runtime.probes import has_unreachable_gpu

_TOLERANCE = {"float16": 2e-3, "float32": 1e-5}
_SAMPLES, _SAMPLING_MICROSECONDS = 20, 200_000

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """`launch(stream, *inputs, out)` should give what `reference(*inputs)` does."""

    name: str
    launch: Callable[..., None]
    reference: Callable[..., np.ndarray]
    inputs: list[Shape]
    output: Shape
    operations: int | None = None
    """For a kernel that is rated by its arithmetic, not by the bytes that it moves."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")


def run(options: argparse.Namespace) -> int:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    current = settings.current()
    wants_host = options.cpu or (current.backend in BACKENDS and BACKENDS[current.backend].on_host)
    on_gpu = not wants_host and driver.available()
    choice = choose(Device("cuda", driver.device().ordinal) if on_gpu else HOST, on_gpu, current)
    dtype = "float16" if on_gpu else "float32"
    figures = [Column(heading, justify="right") for heading in ("Error", "Time", "Rate")]
    table = Table("Kernel", "Output", *figures, "", box=box.SIMPLE_HEAD)
    console, wrong = Console(highlight=False), 0
    place = driver.device().name if on_gpu else "the CPU"
    console.print(f"Tilewright on {place}: {choice.backend.name} back end, {dtype}")
    for case in _cases(choice):
        with console.status(case.name):
            error, microseconds = _measure(case, dtype, choice)
        is_right = error <= _TOLERANCE[dtype]
        wrong += not is_right
        shape, verdict = "×".join(map(str, case.output)), "[green]ok" if is_right else "[red]WRONG"
        rate = _rate(case, np.dtype(dtype).itemsize, microseconds)
        table.add_row(case.name, shape, f"{error:.1e}", f"{microseconds / 1e3:.3f} ms", rate, verdict)
    console.print(table)
    console.print("Error: the norm of the difference from NumPy, over that of the result.")
    console.print("Time: the median after a first run" + (", with the L2 cache flushed." if on_gpu else "."))
    if not wants_host and has_unreachable_gpu():
        console.print("This machine has an NVIDIA driver. `tilewright doctor` tells how to use its GPU.")
    return int(wrong > 0)


def _cases(choice: Choice) -> Iterator[Case]:
    from tilewright.cli.examples import flash_attention, fused_gelu, matmul, softmax, vector_add

    n = 4096 if choice.device != HOST else 1024 if choice.backend.name == "cpu" else 256
    vector, square, heads = (n * n,), (n, n), (2, n // 256, n // 2, 128 if n > 1024 else 64)
    yield Case("vector add", vector_add.add, np.add, [vector, vector], vector)
    yield Case("fused GELU", fused_gelu.bias_gelu, fused_gelu.reference, [square, (n,)], square)
    yield Case("softmax", softmax.softmax, softmax.reference, [square], square)
    yield Case("matmul", matmul.matmul, np.matmul, [square, square], square, 2 * n**3)
    products = 4 * math.prod(heads) * heads[2]
    yield Case("flash attention", flash_attention.attention, flash_attention.reference, [heads] * 3, heads, products)


def _measure(case: Case, dtype: str, choice: Choice) -> tuple[float, float]:
    """The relative error, and the microseconds that one run takes."""
    from tilewright.tune.rig import rig_for

    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32).astype(dtype) for shape in case.inputs]
    expected = case.reference(*(each.astype(np.float32) for each in inputs))
    with rig_for(choice, 0, flush_l2=True) as rig, ExitStack() as stack:

        def placed(array: np.ndarray) -> Any:
            address = stack.enter_context(rig.scratch(array.nbytes))
            rig.put(address, array)
            return Buffer(address, dtype_named(dtype), array.shape, row_major(array.shape), choice.device, None)

        arrays = [placed(array) for array in (*inputs, np.full(case.output, np.nan, dtype))]
        case.launch(0, *arrays)
        result = rig.read(*arrays[-1].bounds).view(dtype).reshape(case.output)
        times: list[float] = []
        while len(times) < _SAMPLES and sum(times) < _SAMPLING_MICROSECONDS:
            times += rig.time(lambda: case.launch(0, *arrays), lambda: None, 1)
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected)), statistics.median(times)


def _rate(case: Case, itemsize: int, microseconds: float) -> str:
    if case.operations is None:
        return f"{itemsize * sum(map(math.prod, [*case.inputs, case.output])) / microseconds / 1e3:,.1f} GB/s"
    giga = case.operations / microseconds / 1e3
    return f"{giga / 1e3:,.1f} TFLOP/s" if giga >= 1e3 else f"{giga:,.1f} GFLOP/s"
