"""The SIMT examples of a checkout, beside PyTorch."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.bench.field.memory_bound import pull
from tilewright.bench.inputs import integers, multiprocessors, random, sides, size
from tilewright.bench.row import Row, flops, moved

FOLDER = Path(__file__).parents[3] / "examples" / "simt"


def _example(name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"simt_example_{name}", FOLDER / f"{name}.py")
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _adding(example: Callable, values: torch.Tensor, out: torch.Tensor) -> Callable[[], None]:
    return lambda: example(None, values, out.zero_())


def transpose() -> Row:
    x = random(size(8000, 40), size(7777, 70), dtype=torch.float32)
    out = x.T.contiguous()
    call = partial(_example("transpose").transpose, None, x, out)
    return Row(out, x.T, 0, *moved(x, out), [], {"torch": partial(out.copy_, x.T)}, operation=call)


def reduction() -> Row:
    """Every partial sum is a whole number that float32 holds, so the order of the atomics changes nothing."""
    x, out = integers(0, 2, size(2**24, 700), dtype=torch.float32), random(1, dtype=torch.float32)
    call = _adding(_example("reduction").add_sum, x, out)
    return Row(out, x.double().sum()[None], 0, *moved(x), [], {"torch": x.sum}, operation=call)


def histogram() -> Row:
    x, out = integers(0, 256, size(2**26, 700), dtype=torch.uint8), integers(0, 1, 256)
    call, count = _adding(_example("histogram").add_histogram, x, out), partial(torch.bincount, x, minlength=256)
    return Row(out, count, 0, *moved(x), [], {"torch": count}, operation=call)


def nbody() -> Row:
    example, count = _example("nbody"), size(32768, 130)
    bodies, out = random(count, 4, dtype=torch.float32).abs(), random(count, 3, dtype=torch.float32)
    call = partial(example.accelerate, None, bodies, out)

    def expected() -> torch.Tensor:
        return pull(bodies.T[:3], bodies[:, 3], example.SOFTENING).T

    return Row(out, expected, 1e-4, *flops(20 * count**2), [], {}, operation=call)


def matmul() -> Row:
    m, n, k = sides(4096, 4096, 4096)
    a, b, out = random(m, k), random(k, n), random(m, n)
    call = partial(_example("matmul").matmul, None, a, b, out, multiprocessors())
    library = {"cuBLAS": partial(torch.mm, a, b, out=out)}
    return Row(out, lambda: a.float() @ b.float(), 4e-3, *flops(2 * m * n * k), [], library, operation=call)


def foreign_code() -> Row:
    """Python is slow to work out the reference, so the same few tiles are repeated."""
    example, repeats = _example("foreign_code"), size(1024, 1)
    some = integers(1, size(10_000, 7), example.TILE * size(4, 1))
    numbers, out = some.repeat(repeats), some.repeat(repeats)
    expected = torch.from_numpy(example.expected(some.cpu().numpy())).to(out.device).repeat(repeats)
    return Row(
        out, expected, 0, *moved(numbers, out), [], {}, operation=partial(example.score_gaps, None, numbers, out)
    )


ROWS: dict[str, Callable[[], Row]] = {
    each.__name__: each for each in (transpose, reduction, histogram, nbody, matmul, foreign_code) if FOLDER.is_dir()
}
"""An installed package has no examples, and so no rows."""
