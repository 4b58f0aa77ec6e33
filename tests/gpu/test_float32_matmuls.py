"""A matmul by ordinary arithmetic reads its operands straight from their stages, however they lie there."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, empty, normal, run

import tilewright as ct
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.thread import ops as t


@ct.kernel
def matmul(a, b, out, columns: ct.Constant, doubled: ct.Constant):
    acc = ct.zeros((64, columns), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 16)):
        left = ct.load(a, (0, k), (64, 16), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, 0), (16, columns), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(left + left if doubled else left, right, acc)
    ct.store(out, (0, 0), acc)


def arguments(orders="CC", columns=64, doubled=False):
    a, b = (np.asarray(normal(*shape, dtype=np.float32), order=o) for shape, o in zip([(64, 48), (48, 64)], orders))
    return a, b, empty(64, columns, dtype=np.float32), columns, doubled


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("case", [("CC", 64, False), ("FF", 32, False), ("CF", 8, True), ("CC", 48, True)], ids=str)
def test_the_result(place, case):
    a, b, out, columns, doubled = args = arguments(*case)
    run(place, matmul, (1,), args)
    np.testing.assert_allclose(out, (1 + doubled) * a.astype(np.float64) @ b[:, :columns], atol=1e-4)


def test_it_needs_no_barrier_and_loads_16_bytes_at_a_time():
    lowered = lower(tile_ir(matmul, arguments()), TARGET)
    assert not any(isinstance(op, g.Barrier) for op in lowered.module.body.walk())
    loads = [op for op in lowered.kernel.body.walk() if isinstance(op, t.Load) and op.space is t.Space.SHARED]
    assert {op.width for op in loads} == {4}
