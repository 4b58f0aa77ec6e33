"""Wide loads of gathers that are shifted and of rows that start at any address, and the arithmetic of gathers."""

from functools import partial

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, empty, run
from gpu.test_workloads import check, kernels

import tilewright as ct
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import Elementwise
from tilewright.ir.control import For

Int = ct.Constant[int]


def numbered(*shape, dtype):
    array = empty(*shape, dtype=dtype)
    array[...] = np.random.default_rng(shape).integers(2, 30, shape)
    return array


def lowered(workload):
    kernel, _, args, *_ = workload()
    return Program(lower(tile_ir(kernel, args), TARGET).module)


def widths(workload):
    return [op.result.dtype.bytes << len(op.vector) for op in lowered(workload).all(g.Load)]


# ---- Shifted gathers


@ct.kernel
def sum_taps(x, out, SHIFTS: ct.Constant[tuple], EVERY: Int):
    rows = ct.arange(2, dtype=ct.int32)[:, None]
    columns = ct.bid(0) * 256 + ct.arange(256, dtype=ct.int32)[None, :]
    total = ct.zeros((2, 256), x.dtype)
    for shift in ct.static_iter(SHIFTS):
        mask = columns % EVERY != 0 if EVERY else None
        total += ct.gather(x, (rows, columns + shift), mask=mask, padding_value=1)
    ct.store(out, (0, ct.bid(0)), total)


def convolution(shifts=(-3, -2, -1, 0), dtype=np.float16, width=496, every=0):
    x, out = numbered(2, 512, dtype=dtype)[:, :width], empty(2, 512, dtype=dtype)
    padded = np.pad(x, ((0, 0), (32, 64)), constant_values=1)
    is_read = np.arange(512) % every != 0 if every else True
    expected = sum(np.where(is_read, padded[:, 32 + shift :][:, :512], 1) for shift in shifts)
    return sum_taps, (2,), (x, out, shifts, every), out, expected, 0


CONVOLUTIONS = {
    "causal": convolution,
    "of bytes, both ways": partial(convolution, (-17, 5, 16), np.int8),
    "on rows that end within a vector": partial(convolution, (-1, 1, 6), np.float32, width=499),
    "under a mask": partial(convolution, (-5, 2), every=3),
}


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_shifted_gathers(name, place):
    check(place, CONVOLUTIONS[name], start=0)
    assert min(widths(CONVOLUTIONS[name])) >= 8


def test_the_taps_of_a_convolution_share_two_loads():
    assert widths(convolution) == [16, 16]


@pytest.mark.parametrize("place", HOPPER)
def test_an_array_that_is_written_is_read_only_where_the_gather_says(place):
    @ct.kernel
    def shift_in_place(x):
        at = ct.bid(0) * 1024 + ct.arange(512, dtype=ct.int32)
        ct.store(x, 2 * ct.bid(0) + 1, ct.gather(x, at - 3, mask=at % 1024 >= 3))

    x = numbered(2048, dtype=np.int16)
    expected = x.reshape(2, 2, 512).copy()
    expected[:, 1] = np.pad(expected[:, 0], ((0, 0), (3, 0)))[:, :512]
    run(place, shift_in_place, (2,), (x,))
    assert (x == expected.ravel()).all()


# ---- Rows at any address


@ct.kernel
def odd_operand(a, b, out, COLUMNS: Int, PADDING: ct.Constant[ct.PaddingMode]):
    acc = ct.zeros((16, COLUMNS), out.dtype)
    for k in range(a.shape[1] // 32):
        right = ct.load(b, (k, ct.bid(0)), (32, COLUMNS), padding_mode=PADDING)
        acc = ct.mma(ct.load(a, (0, k), (16, 32)), ct.maximum(right, -1), acc)
    ct.store(out, (0, ct.bid(0)), acc)


def odd_rows(dtype=np.float16, columns=64, width=75, start=3, padding=ct.PaddingMode.ZERO):
    """The right operand starts `start` elements into its memory, and ends where that does, within both of its tiles."""
    a, b = numbered(16, 64, dtype=dtype), numbered(start + 35 * width, dtype=dtype)[start:].reshape(35, width)
    out = empty(16, 2 * columns, dtype=np.int32 if dtype is np.int8 else np.float32)
    right = np.pad(b.astype(float), ((0, 29), (0, 2 * columns - width)), constant_values=max(padding.fill, -1))
    return odd_operand, (2,), (a, b, out, columns, padding), out, a @ right, 0


ODD_ROWS = {
    "of 16 bits": odd_rows,
    "of bytes, at even addresses": partial(odd_rows, np.int8, width=74, start=0),
    "with other padding": partial(odd_rows, padding=ct.PaddingMode.NEG_INF),
    "in a tile with padding": partial(odd_rows, columns=48),
}


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_at_any_address(name, place):
    check(place, ODD_ROWS[name], start=0)
    assert widths(ODD_ROWS[name]) == [16]


# ---- Offsets that advance


@ct.kernel
def sum_along(x, out, rows, stride):
    at = (ct.arange(16, dtype=ct.int32) % rows)[:, None] * stride + ct.arange(32, dtype=ct.int32)[None, :]
    total = ct.zeros((16, 32), ct.float32)
    for _ in range(stride // 32):
        total += x.get_raw_memory().load_offset(at)
        at += 32
    ct.store(out, (0, 0), total + at)


def advancing_offsets():
    x, out = numbered(5, 96, dtype=np.float32), empty(16, 32, dtype=np.float32)
    rows = np.arange(16) % 5
    expected = x.reshape(5, 3, 32).sum(1)[rows] + 96 * rows[:, None] + np.arange(96, 128)
    return sum_along, (1,), (x, out, 5, 96), out, expected, 0


@pytest.mark.parametrize("place", HOPPER)
def test_a_loop_carries_no_offsets_and_divides_none(place):
    check(place, advancing_offsets)
    (loop,) = lowered(advancing_offsets).all(For)
    assert sorted(value.size for value in loop.carried) == [1, 16 * 32]
    assert not any(isinstance(op, Elementwise) and op.function == "mod" for op in loop.walk())


@pytest.mark.parametrize("place", HOPPER)
def test_a_gather_whose_offsets_would_wrap_outside_the_array(place):
    @ct.kernel
    def pick(x, planes, out):
        at = ct.arange(8, dtype=ct.int32)
        ct.store(out, 0, ct.gather(x, (ct.load(planes, 0, 8), at % 4, at), padding_value=-1))

    x, out = numbered(3, 4, 8, dtype=np.int32), empty(8, dtype=np.int32)
    run(place, pick, (1,), (x, np.array([0, 2, 1 << 27, 1, -(1 << 27), 3, -1, 2], np.int32), out))
    assert out.tolist() == [x[0, 0, 0], x[2, 1, 1], -1, x[1, 3, 3], -1, -1, -1, x[2, 3, 7]]


def test_a_wide_matmul_of_odd_rows_leaves_room_for_l1_and_gives_each_warp_whole_rows():
    args = empty(128, 128), empty(128, 301), empty(128, 301), 128, 256, 64
    program = lowered(lambda: (kernels.matmul, None, args))
    (pipeline,), (store,) = program.all(g.Pipeline), program.all(g.Store)
    assert pipeline.stages == 3 and min(store.at.type.layout.warps) >= 256
