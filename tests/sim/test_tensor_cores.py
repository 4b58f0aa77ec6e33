"""Fragments and descriptors, against layouts that are spelled out as the PTX ISA tabulates them."""

import numpy as np
import pytest
from sim.threads import Threads, reported

from tilewright.core import dtypes as t
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.ir.numerics import host_dtype
from tilewright.ir.types import Type
from tilewright.thread import ops

G, Q = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4

# By an element's bytes: A's row, A's column, and B's row, for element i of a lane.
FRAGMENTS = {
    8: (lambda i: G + 8 * (i % 2), lambda i: Q + 4 * (i // 2), lambda i: Q + 4 * i),
    4: (lambda i: G + 8 * (i % 2), lambda i: Q + 4 * (i // 2), lambda i: Q + 4 * i),
    2: (
        lambda i: G + 8 * (i // 2 % 2),
        lambda i: 8 * (i // 4) + 2 * Q + i % 2,
        lambda i: 8 * (i // 2) + 2 * Q + i % 2,
    ),
    1: (
        lambda i: G + 8 * (i // 4 % 2),
        lambda i: 16 * (i // 8) + 4 * Q + i % 4,
        lambda i: 16 * (i // 4) + 4 * Q + i % 4,
    ),
}


def matrix(rows, columns, dtype, seed):
    low = 0 if dtype is t.uint8 else -3
    return np.random.default_rng(seed).integers(low, 4, (rows, columns)).astype(host_dtype(dtype))


def a_fragment(a):
    row, column, _ = FRAGMENTS[a.itemsize]
    i = np.arange(a.size // 32)
    return a[row(i), column(i)].copy()


def accumulators(c):
    i = np.arange(c.size // 32)
    return c[G + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * Q + i % 2].copy()


def mma(shape, a_dtype, b_dtype, dtype, arch):
    m, n, depth = shape
    a, b, c = matrix(m, depth, a_dtype, 0), matrix(depth, n, b_dtype, 1), matrix(m, n, dtype, 2)
    right = b[FRAGMENTS[b.itemsize][2](np.arange(b.size // 32)), G].copy()
    k = Threads(a_fragment(a), right, out := accumulators(c), arch=arch)
    operands = [k.take(i, each, k.arrays[i].shape[1]) for i, each in enumerate((a_dtype, b_dtype, dtype))]
    k.give(2, k.value(ops.Mma(shape, *operands), dtype, operands[2].shape))
    k.run()
    assert (out == accumulators(a.astype(float) @ b.astype(float) + c)).all()


@pytest.mark.parametrize(
    ("shape", "a", "b", "acc", "since"),
    [
        ((16, 8, 8), t.float16, t.float16, t.float16, 75),
        ((16, 8, 16), t.float16, t.float16, t.float32, 80),
        *[((16, 8, k), t.bfloat16, t.bfloat16, t.float32, 80) for k in (8, 16)],
        *[((16, 8, k), t.tfloat32, t.tfloat32, t.float32, 80) for k in (4, 8)],
        ((8, 8, 4), t.float64, t.float64, t.float64, 80),
        *[((16, 8, k), t.float64, t.float64, t.float64, 90) for k in (4, 8, 16)],
        ((8, 8, 16), t.int8, t.uint8, t.int32, 75),
        *[((16, 8, k), t.int8, t.int8, t.int32, 80) for k in (16, 32)],
        ((16, 8, 32), t.float8_e4m3fn, t.float8_e5m2, t.float32, 89),
    ],
    ids=str,
)
def test_mma_where_it_exists(shape, a, b, acc, since):
    mma(shape, a, b, acc, since)
    with pytest.raises(TileUnsupportedFeatureError, match="has no mma"):
        mma(shape, a, b, acc, since - 1)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_and_stmatrix(count, transposed):
    x = np.arange(32 * 8, dtype=np.uint16).reshape(4, 8, 8)
    words, copy = np.zeros((32, count), np.uint32), np.zeros_like(x)
    k = Threads(x, words, copy)
    source, target = k.shared((k.lane, 16)), k.shared(512, (k.lane, 16))
    k.store(source, k.take(0, t.uint16, 8), 8)
    k.emit(ops.WarpSync())
    k.give(1, loaded := k.value(ops.LoadMatrix(source, count, transposed), t.uint32, (count,)))
    k.emit(ops.StoreMatrix(target, loaded, count, transposed))
    k.emit(ops.WarpSync())
    k.give(2, k.load(target, t.uint16, 8))
    k.run()
    for number, each in enumerate(x[:count]):
        held = words.view(np.uint16)[:, 2 * number : 2 * number + 2]
        assert (held == (each.T if transposed else each)[G, 2 * Q + [0, 1]]).all()
    assert (copy[:count] == x[:count]).all() and (copy[count:] == 0xFFFF).all()


def panels(rows, width):
    """A matrix as consecutive panels of `width`-byte rows, whose 16-byte chunks are swizzled."""
    chunks = rows.copy().view("V16").reshape(len(rows), -1, width // 16).swapaxes(0, 1)
    row = np.arange(len(rows))[:, None]
    return chunks[:, row, np.arange(width // 16) ^ (row * width // 128) % (width // 16)].copy().view(np.uint8).ravel()


def descriptor(k, offset, width, rows, mn_major, step):
    """For K step `step` of an operand that is stored as panels of `rows` rows."""
    leading, stride = rows * width, 8 * width
    if mn_major:
        offset += 16 * width * step
        leading, stride = (stride, leading) if width == 16 else (leading, stride)
    else:
        offset += 32 * step // width * rows * width + 32 * step % width
    fields = leading >> 4 << 16 | stride >> 4 << 32 | {16: 0, 128: 1, 64: 2, 32: 3}[width] << 62
    return k.apply("or", k.cast(k.bits(k.shared(offset), 4, 14), t.uint64), fields)


def wgmma(a, b, dtype, acc_dtype, width=128, a_from="K", b_from="K", initial=0, fault=""):
    """`a @ b + initial` in four steps, with the operands stored by ordinary writes."""
    n, a_rows, b_rows = b.shape[1], a.T if a_from == "MN" else a, b if b_from == "MN" else b.T
    image = np.concatenate([panels(a_rows, width), panels(b_rows, width)]).view(np.uint32)
    steps = [np.concatenate([a_fragment(rows) for rows in np.split(part, 4)]) for part in np.split(a, 4, 1)]
    out = np.zeros((128, n // 2), host_dtype(acc_dtype))
    k = Threads(image, out, *steps, threads=128, shared_bytes=image.nbytes)
    words = k.sum(k.tid, k.iota(image.size // 128, 128))
    k.store(k.shared((words, 4)), k.load(k.element(0, words)))
    if fault not in ("no proxy fence", "late proxy fence"):
        k.emit(ops.Fence("proxy.async.shared::cta"))
    k.barrier()
    if fault == "late proxy fence":
        k.emit(ops.Fence("proxy.async"))

    kind = Type(acc_dtype, (n // 2,))
    lefts = [k.bitcast(k.take(2 + step, dtype, 16 // a.itemsize), t.uint32) for step in range(4)]
    acc = k.constant(initial, acc_dtype, kind.shape)
    if fault != "no fence":
        (acc,) = k.emit(ops.WgmmaFence((acc,)), kind)
    if fault == "written after fence":
        acc = k.apply("add", acc, k.load(k.element(1, (k.tid, n // 2)), acc_dtype))
    for step, left in enumerate(lefts):
        if a_from != "registers":
            left = descriptor(k, 0, width, len(a_rows), a_from == "MN", step)
        right = descriptor(k, a.nbytes, width, len(b_rows), b_from == "MN", step)
        if fault == "disagreement":
            right = k.apply("sub", right, k.cast(k.warp, t.uint64))
        op = ops.Wgmma(left, right, acc, k.constant(True, t.bool_), dtype, dtype, a_from == "MN", b_from == "MN")
        (acc,) = k.emit(op, kind)
    if fault != "no commit":
        k.emit(ops.WgmmaCommit())
    if fault == "overwrite":
        k.barrier()
        k.store(k.shared((k.tid, 4)), k.tid)
    (waited,) = k.emit(ops.WgmmaWait(int(fault == "pending"), (acc,)), kind)
    k.give(1, acc if fault == "bypass" else waited)
    k.run()
    return out


def check_wgmma(dtype, acc_dtype, **options):
    a, b = matrix(64, 128 // dtype.bytes, dtype, 0), matrix(128 // dtype.bytes, 64, dtype, 1)
    expected = np.concatenate([accumulators(rows) for rows in np.split(a.astype(float) @ b.astype(float) + 1, 4)])
    assert (wgmma(a, b, dtype, acc_dtype, initial=1, **options) == expected).all()


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize(("a_from", "b_from"), [("K", "K"), ("MN", "MN"), ("registers", "MN")])
def test_wgmma_descriptors(width, a_from, b_from):
    check_wgmma(t.bfloat16, t.float32, width=width, a_from=a_from, b_from=b_from)


@pytest.mark.parametrize("a_from", ["K", "registers"])
@pytest.mark.parametrize(
    ("dtype", "acc"),
    [(t.float16, t.float16), (t.tfloat32, t.float32), (t.float8_e4m3fn, t.float32), (t.int8, t.int32)],
    ids=str,
)
def test_wgmma_types(dtype, acc, a_from):
    check_wgmma(dtype, acc, a_from=a_from)


def test_only_16_bit_operands_transpose():
    with pytest.raises(TileUnsupportedFeatureError, match="transposed operand of tfloat32"):
        check_wgmma(t.tfloat32, t.float32, b_from="MN")


def test_wgmma_truncates_to_tfloat32():
    a = np.full((64, 32), 1 + 2**-10 - 2**-20, np.float32)
    assert (wgmma(a, np.ones((32, 64), np.float32), t.tfloat32, t.float32) == 32).all()


@pytest.mark.parametrize(("initial", "gained"), [(2**13, 128), (2**14, 0)])
def test_8_bit_floats_accumulate_lossily(initial, gained):
    ones = np.ones((64, 128), host_dtype(t.float8_e4m3fn))
    assert (wgmma(ones, ones.T, t.float8_e4m3fn, t.float32, initial=initial) == initial + gained).all()


def test_the_reader_may_execute_the_proxy_fence():
    check_wgmma(t.float16, t.float32, fault="late proxy fence")


@pytest.mark.parametrize(
    ("fault", "pattern", "line"),
    [
        ("no proxy fence", "missing proxy fence", "k.emit(op"),
        ("no fence", "missing wgmma.fence", "k.emit(op"),
        ("written after fence", "missing wgmma.fence: the accumulator", "k.emit(op"),
        ("disagreement", "a warpgroup must agree", "k.emit(op"),
        ("no commit", "in-flight accumulator", "k.give"),
        ("pending", "in-flight accumulator", "k.give"),
        ("bypass", "in-flight accumulator", "k.give"),
        ("overwrite", "this write .* after the read by warpgroup 0 .`t.wgmma`", "k.store"),
    ],
)
def test_wgmma_faults(fault, pattern, line):
    with reported(pattern, line):
        check_wgmma(t.float16, t.float32, fault=fault)


def share_registers(producer, consumer):
    k = Threads(threads=384)
    k.if_(
        k.apply("lt", k.warp, 4),
        lambda: k.emit(ops.SetRegisters(producer, increase=False)),
        lambda: k.emit(ops.SetRegisters(consumer, increase=True)),
    )
    k.run()


def test_setmaxnreg_only_redistributes_the_launchs_registers():
    share_registers(24, 240)
    share_registers(40, 232)
    with reported("waiting for 72 more registers a thread; the block was launched with 168"):
        share_registers(40, 240)
    with reported("cannot raise 168 registers to 160"):
        share_registers(40, 160)


def test_a_warpgroup_must_not_diverge():
    k = Threads(threads=128)
    k.when(k.equals(k.warp, 1), lambda: k.emit(ops.WgmmaFence()))
    with reported("warp 0 never executes this", "WgmmaFence"):
        k.run()
