"""Wide loads and stores of rows that start at any address, outside a matmul's operands."""

from functools import partial

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, PLACES, empty, run
from gpu.test_alignment import lowered, numbered
from gpu.test_workloads import check

import tilewright as ct
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g

Int = ct.Constant[int]
UNTOUCHED = 77
LARGEST = 2**31 - 1


def realigned(workload):
    """The bytes that a thread moves at a time, for each access that is realigned."""
    accesses = lowered(workload).all(g.Load, g.Store)
    return [op.at.dtype.bytes << len(op.vector) for op in accesses if op.is_realigned]


def untouched(*shape, dtype):
    array = empty(*shape, dtype=dtype)
    array[...] = UNTOUCHED
    return array


# ---- Tiles


@ct.kernel
def copy_rows(x, out, first, stop, ROWS: Int, COLUMNS: Int):
    at = ct.bid(0), ct.bid(1)
    ct.store(out.slice(1, first, stop), at, ct.load(x, at, (ROWS, COLUMNS), padding_mode=ct.PaddingMode.ZERO))


def odd_copy(dtype=np.int8, width=1001, tile=(4, 512), margin=3):
    """Its rows start at every place in a vector. Those of the output are longer, and lie between others' elements."""
    x, out = numbered(17, width, dtype=dtype), untouched(17, width + 2 + 2 * margin, dtype=dtype)
    expected = np.pad(np.pad(x, ((0, 0), (0, 2))), ((0, 0), (margin, margin)), constant_values=UNTOUCHED)
    grid = ct.cdiv(17, tile[0]), ct.cdiv(width + 2, tile[1])
    return copy_rows, grid, (x, out, margin, margin + width + 2, *tile), out, expected, 0


COPIES = {
    "of bytes": odd_copy,
    "of 16 bits": partial(odd_copy, np.float16),
    "of rows that are shorter than a vector": partial(odd_copy, width=3),
    "whose last tile has one column": partial(odd_copy, np.int16, width=511),
    "in tiles with padding": partial(odd_copy, np.int16, tile=(3, 768)),
}


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_writes_its_own_elements_and_no_others(name, place):
    check(place, COPIES[name], start=UNTOUCHED)
    assert realigned(COPIES[name]) == [16, 16]


@pytest.mark.parametrize("place", PLACES)
def test_blocks_that_update_their_tiles_in_place_do_not_race_with_their_neighbours(place):
    @ct.kernel
    def count_up(x, times):
        for _ in range(times):
            ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), 2048) + 1)

    memory = numbered(5000, dtype=np.int8)
    expected = memory.copy()
    expected[5:-2] += 2
    run(place, count_up, (3,), (memory[5:-2], 2))
    assert (memory == expected).all()
    assert realigned(lambda: (count_up, None, (memory[5:-2], 2))) == [16, 16]


@pytest.mark.parametrize(("step", "i", "j", "barriers"), [(2048, 0, 0, 0), (5, 3, 7, 1)])
@pytest.mark.parametrize("place", HOPPER)
def test_two_stores_need_a_barrier_only_if_an_element_may_change_lanes(place, step, i, j, barriers):
    @ct.kernel
    def overwrite(out, i, j, STEP: Int):
        tiles = out.tiled_view((2048,), traversal_steps=(STEP,))
        tiles.store((i,), ct.full((2048,), 1, ct.int8))
        tiles.store((j,), ct.full((2048,), 2, ct.int8))

    out = untouched(2004, dtype=np.int8)[3:]
    program = lowered(lambda: (overwrite, None, (out, i, j, step)))
    assert [op.is_realigned for op in program.all(g.Store)] == [True, True]
    assert len(program.all(g.Barrier)) == barriers
    run(place, overwrite, (1,), (out, i, j, step))
    assert (out[i * step : j * step] == 1).all() and (out[j * step :] == 2).all()


# ---- Gathers and scatters


@ct.kernel
def move(x, out, source, target, low, high, MASK: ct.Constant[str]):
    at = ct.arange(2048, dtype=ct.int32)
    mask = None
    if MASK == "open":
        mask = (low < at) & (at < high)
    elif MASK == "closed":
        mask = (at >= low) & (high >= at) & (low != 9)
    elif MASK == "comb":
        mask = at % 3 != 0
    elif MASK == "shifted":
        mask = at + low > high
    ct.scatter(out, at + target, ct.gather(x, at + source, mask=mask, padding_value=1), mask=mask)


def moving(source, target, mask="", low=0, high=0):
    x, out, at = numbered(2001, dtype=np.int8), untouched(2011, dtype=np.int8), np.arange(2048)
    is_moved = {
        "": True,
        "open": (low < at) & (at < high),
        "closed": (low <= at) & (at <= high) & (low != 9),
        "comb": at % 3 != 0,
        "shifted": (at + low).astype(np.int32) > high,
    }[mask] & np.isin(at + target, range(len(out)))
    values = np.where(np.isin(at + source, range(len(x))), x.take(at + source, mode="clip"), 1)
    expected = out.copy()
    expected[(at + target)[is_moved]] = values[is_moved]
    return move, (1,), (x, out, source, target, low, high, mask), out, expected, 0


RANGES = {
    "from before the array": partial(moving, -21, 5),
    "to before the array": partial(moving, 7, -35),
    "from indices that overflow": partial(moving, LARGEST - 100, 3),
    "to indices that overflow": partial(moving, 3, LARGEST - 100),
    "between two limits": partial(moving, 3, 6, "open", 17, 1503),
    "within one vector": partial(moving, 3, 6, "closed", 515, 519),
    "between limits that cross": partial(moving, 3, 6, "closed", 519, 515),
    "between the extremes": partial(moving, 3, 6, "closed", -LARGEST, LARGEST),
    "under a false condition": partial(moving, 3, 6, "closed", 9, 1503),
}
NOT_RANGES = {
    "every third": partial(moving, 3, 6, "comb"),
    "by a count that overflows": partial(moving, 3, 6, "shifted", LARGEST - 1000, 5),
}


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", RANGES | NOT_RANGES)
def test_a_shift_at_run_time_is_wide_if_the_mask_leaves_a_range(name, place):
    workload = (RANGES | NOT_RANGES)[name]
    check(place, workload, start=UNTOUCHED)
    assert realigned(workload) == ([16, 16] if name in RANGES else [])


# ---- Where it pays


@ct.kernel
def transform(x, out, HOW: ct.Constant[str], ROWS: Int, COLUMNS: Int):
    at = ct.bid(0), 0
    tile = ct.load(x, at, (ROWS, COLUMNS), padding_mode=ct.PaddingMode.ZERO).astype(ct.float32)
    if HOW == "exp":
        tile = ct.exp(tile)
    elif HOW == "scan":
        tile = ct.cumsum(tile, axis=1)
    elif HOW == "gelu":
        tile = 0.5 * tile * (1 + ct.tanh(0.8 * (tile + 0.045 * tile * tile * tile)))
    elif HOW == "reduction":
        tile -= ct.max(tile, axis=1, keepdims=True)
    elif HOW == "stencil":
        for row in ct.static_iter(range(1, 5)):
            tile += ct.load(x, (ct.bid(0) + row, 0), (ROWS, COLUMNS))
    ct.store(out, at, tile.astype(out.dtype))


def transforming(how="", tile=(1, 2048), dtype=np.float16):
    return transform, (8,), (empty(8, 2001, dtype=np.float16), empty(8, 2001, dtype=dtype), how, *tile)


def report(workload):
    kernel, _, args = workload()
    return " ".join(decision.text for decision in lower(tile_ir(kernel, args), TARGET).kernel.decisions)


@pytest.mark.parametrize("how", ["exp", "scan"])
def test_a_little_arithmetic_leaves_time_for_the_shifts(how):
    text = report(partial(transforming, how))
    assert "16-byte accesses, each cut out of aligned ones" in text and "16-byte accesses, shifted between" in text


@pytest.mark.parametrize(("how", "reason"), [("gelu", "with the"), ("stencil", "with the"), ("reduction", "beside a")])
def test_other_kernels_keep_single_elements_and_say_why(how, reason):
    text = report(partial(transforming, how))
    assert f"not realigned: {reason}" in text and "16-byte" not in text


def test_short_rows_are_not_realigned():
    assert realigned(partial(transforming, tile=(32, 128))) == []


def test_no_access_is_realigned_if_one_cannot_be():
    assert realigned(partial(transforming, dtype=np.float32)) == [16, 16]
    assert realigned(partial(transforming, tile=(1, 1024), dtype=np.int8)) == []
