"""Each finding of the sanitizer, on a faulty kernel and on its mended twin.

One kernel is both: its last parameter chooses. `# here` marks the lines that the report must name.
"""

import inspect
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

import tilewright as ct
from tilewright.core.errors import TileCheckWarning

Flag = ct.Constant[bool]
Order, Scope, Padding = ct.MemoryOrder, ct.MemoryScope, ct.PaddingMode


def ints(*shape):
    return np.zeros(shape, np.int32)


def ramp(count, dtype=np.int32):
    return np.arange(count).astype(dtype)


def check(kernel, blocks, *args):
    with ct.backend("check"), warnings.catch_warnings(action="error"):
        ct.launch(None, (blocks,), kernel, args)


def twins(kernel, blocks, *args, finds):
    """The faulty kernel is reported, in words that match `finds`; the mended one is not."""
    with pytest.raises(ct.TileCheckError, match=finds) as caught:
        check(kernel, blocks, *[np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args], False)
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    marked = [number for number, line in enumerate(lines, first) if "# here" in line]
    assert marked and all(f"test_sanitizer.py:{number}," in str(caught.value) for number in marked)
    check(kernel, blocks, *args, True)


@pytest.mark.parametrize("name", ["vector_add", "fused_gelu", "softmax", "matmul", "flash_attention"])
def test_nothing_is_found_in_the_examples(name, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "nan,unwritten")
    with ct.backend("check"), warnings.catch_warnings(action="error"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out


# ---- Races


def test_two_blocks_write_one_element():
    @ct.kernel
    def kernel(out, MENDED: Flag):
        at = ct.bid(0) * (4 if MENDED else 3) + ct.arange(4, dtype=ct.int32)
        ct.scatter(out, at, ct.bid(0))  # here

    twins(kernel, 2, ints(8), finds=r"(?s)Race on out\[3\].*Block \(0, 0, 0\) writes.*Block \(1, 0, 0\) writes")


@pytest.mark.parametrize("neighbour", [-1, 1])
def test_a_block_reads_what_another_writes_whichever_runs_first(neighbour):
    @ct.kernel
    def kernel(x, neighbour, MENDED: Flag):
        tile = ct.load(x, (ct.bid(0) + neighbour) % 3, 4)  # here
        if MENDED:
            ct.grid_barrier()
        ct.store(x, ct.bid(0), tile)  # here

    twins(kernel, 3, ramp(12), neighbour, finds=r"Race on x\[\d+\]")


def test_every_earlier_reader_counts():
    @ct.kernel
    def kernel(x, done, out, MENDED: Flag):
        if ct.bid(0) < 3:
            ct.store(out, ct.bid(0), ct.load(x, 0, ()))  # here
            if MENDED or ct.bid(0) > 0:
                ct.atomic_add(done, 0, 1)
        else:
            while ct.atomic_add(done, 0, 0) < (3 if MENDED else 2):
                pass
            ct.store(x, 0, 1)  # here

    twins(kernel, 4, ints(1), ints(1), ints(3), finds=r"Block \(0, 0, 0\) reads")


@pytest.mark.parametrize(
    ("release", "acquire", "scope"),
    [
        (Order.RELAXED, Order.ACQUIRE, Scope.DEVICE),
        (Order.RELEASE, Order.RELAXED, Scope.DEVICE),
        (Order.RELEASE, Order.ACQUIRE, Scope.BLOCK),
    ],
)
def test_a_flag_needs_a_release_an_acquire_and_a_wide_scope(release, acquire, scope):
    @ct.kernel
    def kernel(data, flag, out, MENDED: Flag):
        how = (Order.RELEASE, Order.ACQUIRE, Scope.DEVICE) if MENDED else (release, acquire, scope)
        if ct.bid(0) == 1:
            ct.store(data, 0, ct.arange(4, dtype=ct.int32))
            ct.store(flag, 0, 1, memory_order=how[0], memory_scope=how[2])
        else:
            while ct.load(flag, 0, (), memory_order=how[1], memory_scope=how[2]) == 0:
                pass
            ct.store(out, 0, ct.load(data, 0, 4))

    out = ints(4)
    with pytest.raises(ct.TileCheckError, match=r"Race on flag\[0\]" if scope is Scope.BLOCK else r"on data\[0\]"):
        check(kernel, 2, ints(4), ints(1), out, False)
    check(kernel, 2, ints(4), ints(1), out, True)
    assert out.tolist() == [0, 1, 2, 3]


def test_a_lock_must_be_released_after_the_update():
    @ct.kernel
    def kernel(lock, total, MENDED: Flag):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=Order.ACQUIRE) == 1:
            pass
        before = ct.load(total, 0, 4)  # here
        if not MENDED:
            ct.atomic_xchg(lock, 0, 0, memory_order=Order.RELEASE)
        ct.store(total, 0, before + 1)  # here
        if MENDED:
            ct.atomic_xchg(lock, 0, 0, memory_order=Order.RELEASE)

    twins(kernel, 5, ints(1), ints(4), finds=r"Race on total\[0\]")


def test_relaxed_updates_pass_a_release_on():
    @ct.kernel
    def kernel(parts, count, total, MENDED: Flag):
        ct.store(parts, ct.bid(0), 1)  # here
        if ct.atomic_add(count, 0, 1, memory_order=Order.RELEASE) == 3:
            if MENDED:
                ct.atomic_add(count, 0, 0, memory_order=Order.ACQUIRE)
            ct.store(total, 0, ct.sum(ct.load(parts, 0, 4)))  # here

    twins(kernel, 4, ints(4), ints(1), ints(1), finds=r"Race on parts\[0\]")


def test_a_plain_store_races_with_atomics():
    @ct.kernel
    def kernel(total, MENDED: Flag):
        if ct.bid(0) == 0 and not MENDED:
            ct.store(total, 0, 0)  # here
        ct.atomic_add(total, 0, 1, memory_order=Order.RELAXED)  # here

    twins(kernel, 3, ints(1), finds="updates it with order RELAXED")


def test_arguments_that_overlap_race_byte_by_byte():
    @ct.kernel
    def kernel(words, octets, at):
        if ct.bid(0) == 0:
            ct.store(words, 0, 1)
        else:
            ct.store(octets, at, ct.int8(1))

    words = ints(2)
    with pytest.raises(ct.TileCheckError, match=r"Race on octets\[3\]"):
        check(kernel, 2, words, words.view(np.int8), 3)
    check(kernel, 2, words, words.view(np.int8), 4)


# ---- Undetermined padding


def padding(mended):
    return Padding.ZERO if mended else Padding.UNDETERMINED


def test_padding_of_gathered_rows():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        rows = ct.arange(4, dtype=ct.int32), ct.Slice(0, 2)
        tile = ct.load_advanced_indexing(x, rows, padding_mode=padding(MENDED))  # here
        ct.store(out, (0, 0), tile)

    twins(kernel, 1, ints(3, 2), ints(4, 2), finds=r"padding reaches out\[3, 0\]")


def test_padding_reaches_memory_through_a_sum():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        tile = ct.load(x, (0, 0), (4, 8), padding_mode=padding(MENDED))  # here
        ct.store(out, 0, ct.sum(tile, 1))  # here

    twins(kernel, 1, ints(3, 7), ints(3), finds=r"Undetermined padding reaches out\[0\] in block \(0, 0, 0\)")


def test_padding_that_is_masked_away():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        tile = ct.load(x, ct.bid(0), 8)  # here
        inside = ct.bid(0) * 8 + ct.arange(8, dtype=ct.int32) < x.shape[0] + (0 if MENDED else 1)
        ct.store(out, ct.bid(0), ct.where(inside & (tile > 0), tile, 0))  # here

    twins(kernel, 2, ramp(13), ints(16), finds=r"reaches out\[13\] in block \(1, 0, 0\) at tile element \[5\]")


def test_padding_is_followed_through_shapes_scans_and_loops():
    @ct.kernel
    def kernel(x, out, trips, MENDED: Flag):
        tile = ct.load(x, 0, 16)  # here
        total = ct.zeros((4, 4), ct.int32)
        for _ in range(trips):
            total += ct.cumsum(tile.reshape((4, 4)).transpose(), 1, reverse=not MENDED)
        ct.store(out, (0, 0), total.extract((0, 0), (4, 2)))  # here

    twins(kernel, 1, ramp(14), ints(4, 2), 2, finds=r"reaches out\[2, 0\]")


def test_padding_along_the_inner_axis_of_a_product():
    @ct.kernel
    def kernel(a, b, out, MENDED: Flag):
        left = ct.load(a, (0, 0), (4, 4), padding_mode=Padding.ZERO)
        right = ct.load(b, (0, 0), (4, 4), padding_mode=padding(MENDED))  # here
        ct.store(out, (0, 0), left @ right)  # here

    a, b, out = (np.ones(shape, np.float32) for shape in [(3, 3), (3, 4), (3, 4)])
    twins(kernel, 1, a, b, out, finds="padding reaches out")
    check(kernel, 1, np.ones((3, 4), np.float32), np.ones((4, 3), np.float32), out[:, :3], False)


def test_padding_reaches_an_index():
    @ct.kernel
    def kernel(table, ids, out, MENDED: Flag):
        at = ct.load(ids, 0, 8)  # here
        mask = ct.arange(8, dtype=ct.int32) < (ids.shape[0] if MENDED else 8)
        ct.store(out, 0, ct.gather(table, at, mask=mask))  # here

    twins(kernel, 1, ramp(9), ramp(6), ints(8), finds=r"reaches an index .* tile element \[6\]")


def test_padding_reaches_a_branch():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        tile = ct.load(x, 0, 8, padding_mode=padding(MENDED))  # here
        if ct.max(tile) > 3:  # here
            ct.store(out, 0, 1)

    twins(kernel, 1, ramp(6), ints(1), finds="reaches a branch")


# ---- Ranges


def test_an_unchecked_tile_past_the_end():
    @ct.kernel
    def kernel(x, MENDED: Flag):
        ct.store(x, ct.bid(0), ct.ones(4, ct.int32), check_bounds=MENDED)  # here

    twins(kernel, 3, ints(10), finds=r"block \(2, 0, 0\).* reaches element \[10\] of x")


def test_an_unchecked_gather_past_the_end_of_a_row():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        ct.store(out, 0, ct.gather(x, (0, ct.arange(4, dtype=ct.int32)), check_bounds=MENDED))  # here

    twins(kernel, 1, ints(2, 3), ints(4), finds=r"index \[0, 3\] is outside x")


def test_raw_memory_past_the_end():
    @ct.kernel
    def kernel(x, MENDED: Flag):
        offsets = ct.arange(8, dtype=ct.int32)
        x.get_raw_memory().store_offset(offsets, offsets, mask=offsets < (6 if MENDED else 7))  # here

    twins(kernel, 1, ints(2, 3), finds=r"index \[6\] .* outside the memory of x")


def test_raw_memory_between_rows():
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        row = x.strides[0] if MENDED else x.shape[1]
        ct.store(out, 0, x.get_raw_memory().load_offset(row + ct.arange(2, dtype=ct.int32)))

    with pytest.raises(ct.TileCheckError, match="offset 3 falls between the elements of x"):
        check(kernel, 1, ints(2, 4)[:, :3], ints(2), False)
    check(kernel, 1, ints(2, 4)[:, :3], ints(2), True)


def test_an_extract_past_the_last_part():
    @ct.kernel
    def kernel(x, MENDED: Flag):
        part = ct.arange(8, dtype=ct.int32).extract((ct.bid(0) * (1 if MENDED else 4),), (4,))  # here
        ct.store(x, ct.bid(0), part)

    twins(kernel, 2, ints(8), finds=r"extract in block \(1, 0, 0\): the index is \(4,\)")


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (2, 1), (2, 5)])
def test_a_bad_slice(start, stop):
    @ct.kernel
    def kernel(x, start, stop, MENDED: Flag):
        if MENDED:
            start = max(start, 0)
            stop = min(max(stop, start), x.shape[1])
        part = x.slice(1, start, stop)  # here
        ct.scatter(part, (0, 0), 1)

    twins(kernel, 1, ints(3, 4), start, stop, finds=f"Bad slice .* {start}:{stop} along axis 1")


def test_a_tile_wholly_outside_is_a_warning():
    @ct.kernel
    def kernel(x, MENDED: Flag):
        ct.store(x, ct.bid(0) * (1 if MENDED else 4), ct.ones(4, ct.int32))

    with ct.backend("check"), pytest.warns(TileCheckWarning, match=r"block \(1, 0, 0\).*\[16\]") as caught:
        ct.launch(None, (3,), kernel, (ints(10), False))
    assert [(each.filename, each.lineno) for each in caught] == [
        (__file__, kernel.__wrapped__.__code__.co_firstlineno + 2)
    ]
    check(kernel, 3, ints(10), True)


# ---- Arithmetic


def test_a_false_assumption():
    @ct.kernel
    def kernel(out, n, MENDED: Flag):
        ct.store(out, 0, ct.assume_divisible_by(n, 4 if MENDED else 8))  # here

    twins(kernel, 1, ints(1), 12, finds="12 is not divisible by 8")


def test_a_division_by_zero():
    @ct.kernel
    def kernel(x, MENDED: Flag):
        divisor = ct.load(x, 0, 8, padding_mode=Padding.ZERO) - 2
        quotient = 100 // divisor  # here
        ct.store(x, 0, ct.where(divisor != 0, quotient, 0) if MENDED else quotient)

    twins(kernel, 1, ramp(6), finds=r"division by zero reaches x\[2\]")


def test_an_overflow_in_an_index():
    @ct.kernel
    def kernel(x, stride, MENDED: Flag):
        rows = ct.arange(4, dtype=ct.int64 if MENDED else ct.int32)
        offsets = rows * stride  # here
        ct.scatter(x, offsets, 1)  # here

    twins(kernel, 1, ints(4), 2**30, finds=r"signed overflow reaches an index .* element \[2\]")


def test_a_shift_that_overflows_in_an_index():
    @ct.kernel
    def kernel(x, amount, MENDED: Flag):
        offsets = ct.arange(4, dtype=ct.int64 if MENDED else ct.int32) << amount  # here
        ct.scatter(x, offsets, 1)  # here

    twins(kernel, 1, ints(4), 30, finds=r"signed overflow reaches an index .* element \[2\]")


def test_a_hash_may_wrap():
    @ct.kernel
    def kernel(table):
        hashes = ct.arange(4, dtype=ct.int32) * 1103515245
        ct.atomic_xor(table, hashes % 7, hashes)

    check(kernel, 1, table := ints(7))
    assert table.any()


# ---- Deadlocks


def test_a_lock_that_is_never_released():
    @ct.kernel
    def kernel(lock, spins, MENDED: Flag):
        count = 0
        while ct.atomic_cas(lock, 0, 0, 1) == 1:  # here
            count += 1
        ct.store(spins, ct.bid(0), count)
        if MENDED or ct.bid(0) != 1:
            ct.atomic_xchg(lock, 0, 0)

    twins(kernel, 4, ints(1), ints(4), finds=r"Deadlock: block \(2, 0, 0\).* 2 wait and 2 have finished")


def test_a_barrier_that_a_block_skips():
    @ct.kernel
    def kernel(MENDED: Flag):
        if MENDED or ct.bid(0) > 0:
            ct.grid_barrier()  # here

    twins(kernel, 3, finds="Deadlock.* grid barrier")


# ---- On request


def test_the_operation_that_makes_a_nan(monkeypatch):
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        tile = ct.load(x, (0, 0), (4, 4), padding_mode=Padding.NEG_INF)
        peak = ct.max(tile, 1, keepdims=True)
        shifted = tile - (ct.maximum(peak, -1e30) if MENDED else peak)  # here
        ct.store(out, 0, ct.sum(ct.exp(shifted), 1))

    x, out = np.array([[1, np.nan], [-np.inf, -np.inf]], np.float32), np.zeros(2, np.float32)
    check(kernel, 1, x, out, False)
    monkeypatch.setenv("TILEWRIGHT_CHECK", "nan")
    twins(kernel, 1, x, out, finds=r"(?s)A NaN reaches out\[1\].*`sub`")


def test_elements_that_no_block_wrote(monkeypatch):
    @ct.kernel
    def kernel(out, MENDED: Flag):
        for row in range(ct.cdiv(out.shape[0], 2) if MENDED else out.shape[0] // 2):
            ct.store(out, (row, 0), ct.ones((2, 4), ct.int32))  # here

    check(kernel, 1, ints(5, 3), False)
    monkeypatch.setenv("TILEWRIGHT_CHECK", "unwritten")
    twins(kernel, 1, ints(5, 3), finds=r"3 of the 15 elements of out; the first is out\[4, 0\]")


def test_an_unknown_check_is_refused(monkeypatch):
    @ct.kernel
    def kernel():
        pass

    monkeypatch.setenv("TILEWRIGHT_CHECK", "nans")
    with pytest.raises(ValueError, match="no check called 'nans'"):
        check(kernel, 1)


def test_the_first_overflow_to_infinity(monkeypatch):
    @ct.kernel
    def kernel(x, out, MENDED: Flag):
        tile = ct.load(x, 0, 4).astype(ct.float32 if MENDED else ct.float16)
        squares = tile * tile  # here
        ct.store(out, 0, tile * ct.rsqrt(ct.sum(squares * 2)))  # finite again, and wrong
        ct.store(out, 1, ct.where(tile < 9, ct.exp(tile), ct.log(tile - tile)))  # one is discarded, and one exact

    x, out = np.array([1, 2, 300, 4], np.float16), np.zeros(8, np.float32)
    check(kernel, 1, x, out, False)
    monkeypatch.setenv("TILEWRIGHT_CHECK", "inf")
    twins(kernel, 1, x, out, finds=r"(?s)overflow to infinity reaches out\[0\].*`mul` overflows float16")


def test_a_bad_index_of_a_row_is_reported_as_that_of_a_tile():
    @ct.kernel
    def kernel(x, rows, out, PADDING: ct.Constant):
        tile = ct.load_advanced_indexing(x, (ct.load(rows, 0, 4), ct.Slice(0, 2)), padding_mode=PADDING)
        ct.store(out, (0, 0), tile)

    x, out, ragged = ints(6, 2), ints(4, 2), ramp(4) + 4
    check(kernel, 1, x, ragged, out, Padding.ZERO)
    with pytest.raises(TileCheckWarning, match=r"item 2 .* element \[60, 0\], wholly outside x"):
        check(kernel, 1, x, np.array([5, 0, 60, 1], np.int32), out, Padding.ZERO)
    with pytest.raises(ct.TileCheckError, match=r"Element \[6, 0\], which is outside x, whose shape is \(6, 2\)"):
        check(kernel, 1, x, ragged, out, Padding.UNDETERMINED)
