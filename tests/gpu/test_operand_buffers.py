"""Along a chain of matmuls, computed operands take turns in the same shared memory."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, empty
from gpu.test_handshakes import signs
from gpu.test_workloads import check

import tilewright as ct
from tilewright.core.errors import TileInternalError
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.gpu.verify import verify


@ct.kernel
def multiply_powers(x, out, steps: ct.Constant):
    """Both operands of each matmul are computed, and the first power is needed to the end."""

    def times(left, right):
        return (ct.mma(left, right, ct.zeros(left.shape, ct.float32)) % 3 - 1).astype(x.dtype)

    power = first = ct.load(x, (ct.bid(0), 0), (128, 128)) * -1
    for _ in ct.static_iter(range(steps)):
        power = times(power, power)
    ct.store(out, (ct.bid(0), 0), times(first, times(power, first)).astype(out.dtype))


def powers(steps=3):
    x, out = signs(128, 128), empty(128, 128, dtype=np.float32)
    power = first = -x.astype(np.float32)
    for _ in range(steps):
        power = power @ power % 3 - 1
    return multiply_powers, (1,), (x, out, steps), out, first @ (power @ first % 3 - 1) % 3 - 1, 0


def lowered(steps):
    kernel, _, args, *_ = powers(steps)
    return lower(tile_ir(kernel, args), TARGET).module


@pytest.mark.parametrize("place", HOPPER)
def test_the_result_is_right(place):
    check(place, powers)


def test_a_long_chain_keeps_wgmma_and_its_pipeline():
    module = lowered(8)
    staged = [op for op in module.body.walk() if isinstance(op, g.ToShared)]
    assert module.config.wgmma and module.pipelines
    assert len(staged) >= 8 and len({op.memory for op in staged}) <= 3


def test_the_verifier_sees_an_operand_that_is_overwritten_too_soon():
    module = lowered(3)
    staged = [op for op in module.body.walk() if isinstance(op, g.ToShared)]
    for op in staged:
        op.memory = staged[0].memory
    with pytest.raises(TileInternalError, match="has taken this one's memory"):
        verify(module)
