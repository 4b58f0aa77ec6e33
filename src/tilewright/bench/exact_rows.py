"""Matmuls of small whole numbers, whose results are exact, in many shapes of tile. They are made for the soak."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from tilewright.bench.field.matmuls import tiles
from tilewright.bench.inputs import integers, random, sides
from tilewright.bench.row import Row, flops, workload

_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8}


def exact_matmul(dtype: torch.dtype, rows: int) -> Row:
    m, n, k = sides(2048, 2048, 1024)
    a, b = integers(-1, 2, m, k, dtype=dtype), integers(-1, 2, n, k, dtype=dtype).T
    out = random(m, n, dtype=torch.float32)
    shapes = [(rows, columns, depth // dtype.itemsize) for columns in (16, 64, 128) for depth in (64, 256)]
    return workload(
        "field_matmuls.matmul",
        (a, b, out),
        tiles(out, *shapes),
        out,
        lambda: a.double() @ b.double(),
        flops(2 * m * n * k),
        tolerance=0,
    )


ROWS: dict[str, Callable[[], Row]] = {
    f"exact_{name}_{rows}": partial(exact_matmul, _TYPES[name], rows)
    for name, rows in itertools.product(_TYPES, (16, 32, 64, 128))
}
