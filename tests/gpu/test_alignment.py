"""Wide loads of gathers that are shifted and of rows that start at any address, and the arithmetic of gathers."""

from functools import partial

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, empty, normal, run
from gpu.test_workloads import check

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
def copy_tiles(x, out, ROWS: Int, COLUMNS: Int, PADDING: ct.Constant[ct.PaddingMode]):
    at = ct.bid(0), ct.bid(1)
    ct.store(out, at, ct.load(x, at, (ROWS, COLUMNS), padding_mode=PADDING))


def odd_rows(dtype=np.float16, tile=(16, 128), width=201, start=0, padding=ct.PaddingMode.ZERO):
    """The array starts `start` elements into its memory, and ends where that does."""
    x, out = numbered(start + 19 * width, dtype=dtype)[start:].reshape(19, width), empty(32, 256, dtype=dtype)
    expected = np.pad(x, ((0, 13), (0, 256 - width)), constant_values=padding.fill)
    grid = -(-32 // tile[0]), -(-256 // tile[1])
    return copy_tiles, grid, (x, out, *tile, padding), out, expected, 0


ODD_ROWS = {
    "of 16 bits": odd_rows,
    "of bytes": partial(odd_rows, np.uint8, start=3),
    "of bytes, two by two": partial(odd_rows, np.int8, width=202),
    "with other padding": partial(odd_rows, start=1, padding=ct.PaddingMode.NEG_INF),
    "in a tile with padding": partial(odd_rows, tile=(24, 96), width=131),
}


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_at_any_address(name, place):
    kernel, grid, args, out, expected, _ = ODD_ROWS[name]()
    run(place, kernel, grid, args)
    assert (out == expected).all()
    assert widths(ODD_ROWS[name]) == [16]


def test_a_tile_that_is_stored_an_element_at_a_time_is_loaded_so():
    x, out = normal(19, 201), empty(19, 201)
    assert widths(lambda: (copy_tiles, None, (x, out, 16, 128, ct.PaddingMode.ZERO))) == [2]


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
