"""TMA, and a persistent, warp-specialised matmul in the form that is known to be right on an H100."""

import ml_dtypes
import numpy as np
import pytest
from sim.threads import Threads, reported

from tilewright.core.dtypes import bfloat16, bool_, float32, int32, tfloat32, uint16, uint32, uint64
from tilewright.ir.types import Type
from tilewright.thread import ops
from tilewright.thread.kernel import Slot, TensorMap

STAGES, PANEL = 2, 64 * 128
STAGE = 3 * PANEL  # 64x64 of a, then two panels of 64x64 of b
STAGING = STAGES * STAGE
BARRIERS = STAGING + 4 * 2048


def tensor_map(slot, array, box, swizzle=128, dtype=bfloat16):
    return TensorMap(dtype, Slot(slot), array.shape[::-1], (array.strides[0] // array.itemsize,), box, swizzle)


def matmul(cluster=1, fault="", seed=0, m=300, depth=168):
    """Tiles of 64x128. The blocks of a cluster share b by multicast."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((m, depth), (depth, 120)))
    c = np.zeros((m, 120), ml_dtypes.bfloat16)
    maps = [tensor_map(0, a, (64, 64)), tensor_map(1, b, (64, 64)), tensor_map(2, c, (64, 16))]
    k = Threads(a, b, c, threads=256, shared_bytes=BARRIERS + 32, cluster=cluster, persistent=True, tensor_maps=maps)
    k.mbarriers(BARRIERS, *[1, cluster] * STAGES)
    if cluster > 1 and fault != "no cluster barrier":
        k.emit(ops.ClusterSync())
    steps, rank = -(-depth // 64), k.special("cluster_ctarank")
    tiles = k.apply("mul", k.apply("cdiv", k.args[3], cluster), cluster)

    def slot(count):
        """The stage's data, its full and empty barriers, and the parity of its lap."""
        stage = k.bits(count, 0, 1)
        full = k.shared(BARRIERS, (stage, 16))
        return k.shared((stage, STAGE)), full, k.sum(full, 8), k.bits(count, 1, 1)

    def each_tile(body):
        return k.for_(k.special("ctaid.x"), tiles, k.special("nctaid.x"), [k.int(0)], body)

    def wait_empty(count):
        _, _, empty, parity = slot(count)
        k.wait(empty, k.apply("xor", parity, int(fault != "wrong parity")))

    def fetch(tile, step, count):
        data, full, _, _ = slot(count)
        if fault != "no empty wait":
            wait_empty(count)
        k.emit(ops.MbarrierArrive(full, expect=STAGE + {"too many": 16, "too few": -PANEL}.get(fault, 0)))
        along = k.sum((step, 64))
        k.emit(ops.TensorLoad(0, (along, k.sum((tile, 64))), data, full))
        for panel in [rank] if cluster > 1 else [k.int(0), k.int(1)]:
            to = k.sum(data, PANEL, (panel, PANEL))
            k.emit(ops.TensorLoad(1, (k.sum((panel, 64)), along), to, full, 3 if cluster > 1 else 0))
        return [k.sum(count, 1)]

    def produce():
        (count,) = each_tile(lambda tile, count: k.repeat(steps, lambda *state: fetch(tile, *state), count))
        if cluster > 1 and fault != "no drain":
            k.repeat(STAGES, lambda stage: wait_empty(k.sum(count, stage)))

    def release(count, wanted):
        member = k.bits(k.warp, 0, 2)
        elected = k.apply("and", k.equals(k.lane, 0), k.apply("lt", member, cluster))
        k.emit(
            ops.MbarrierArrive(slot(count)[2], k.apply("and", elected, wanted), rank=member if cluster > 1 else None)
        )

    def descriptor(address, leading=0):
        return k.apply("or", k.cast(k.bits(address, 4, 14), uint64), 0x40000040 << 32 | leading >> 4 << 16)

    kind = Type(float32, (64,))

    def multiply(step, count, acc):
        data, full, _, parity = slot(count)
        if fault != "no full wait":
            k.wait(full, parity)
        (acc,) = k.emit(ops.WgmmaFence((acc,)), kind)
        for i in range(4):
            left, right = descriptor(k.sum(data, 32 * i)), descriptor(k.sum(data, PANEL + 2048 * i), PANEL)
            adds = k.apply("lt", k.int(0), k.sum(step, i))
            (acc,) = k.emit(ops.Wgmma(left, right, acc, adds, bfloat16, bfloat16, b_transposed=True), kind)
        k.emit(ops.WgmmaCommit())
        if fault == "poll again":
            k.wait(full, parity)
        k.emit(ops.WgmmaWait({"early release": 2, "poll again": 0}.get(fault, 1)))
        if fault == "poll again":
            release(count, k.constant(True, bool_))
        else:
            release(k.sum(count, -1), k.apply("lt", k.int(0), step))
        return k.sum(count, 1), acc

    def store_panel(words, x, y):
        buffer = k.shared(STAGING, (k.bits(k.warp, 0, 2), 2048))
        if fault != "no store wait":
            k.emit(ops.AsyncWait(0, bulk=True, reads=True))
        k.emit(ops.WarpSync())
        chunk = k.apply("xor", k.sum(k.iota(4, 2), k.bits(k.lane, 4, 1)), k.bits(k.lane, 0, 3))
        k.emit(ops.StoreMatrix(k.sum(buffer, (k.bits(k.lane, 0, 4), 128), (chunk, 16)), words, 4))
        if fault != "no proxy fence":
            k.emit(ops.Fence("proxy.async.shared::cta"))
        if fault != "no warp barrier":
            k.emit(ops.WarpSync())
        k.elected(lambda: [k.emit(ops.TensorStore(2, (x, y), buffer)), k.emit(ops.AsyncCommit(bulk=True))])

    def consume(tile, count):
        count, acc = k.repeat(steps, multiply, count, k.constant(float("nan"), float32, (64,)))
        (acc,) = k.emit(ops.WgmmaWait(0, (acc,)), kind)
        release(k.sum(count, -1), k.constant(fault != "poll again", bool_))
        packed = k.bitcast(k.cast(acc, bfloat16), uint32)
        for panel in range(2):
            words = k.value(ops.Pick(packed, 16 * panel, (1, 2, 4, 8)), uint32, (16,))
            store_panel(words, k.int(64 * panel), k.sum((tile, 64), (k.bits(k.warp, 0, 2), 16)))
        return [count]

    def consumer():
        each_tile(consume)
        if fault != "early exit":
            k.emit(ops.AsyncWait(0, bulk=True, reads=True))

    k.if_(k.apply("lt", k.warp, 4), lambda: k.when(k.equals(k.tid, 0), produce), consumer)
    k.run(-(-m // 64), seed=seed)
    assert (c == (a.astype(np.float32) @ b.astype(np.float32)).astype(c.dtype)).all()


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_the_pipeline_is_right(cluster, seed):
    matmul(cluster, seed=seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("cluster", "fault", "pattern"),
    [
        (
            1,
            "wrong parity",
            r"(?s)deadlock.*warps \[0\] of block \(0, 0, 0\) are waiting for phase 0 of the mbarrier",
        ),
        (1, "too many", "(?s)deadlock.*lacks 0 of 1 arrivals and 16 bytes"),
        (1, "too few", "byte count|race"),
        (1, "no empty wait", "one arrival too many|race"),
        (1, "no full wait", "race"),
        (1, "early release", "this write .* after the read by warpgroup 1"),
        (1, "poll again", "phase overrun"),
        (1, "no store wait", "this write .* after the read by warp . .`t.tensor_store`"),
        (1, "no proxy fence", "missing proxy fence"),
        (1, "no warp barrier", "this read .* after the write by lane .*t.store_matrix"),
        (1, "early exit", "TMA store may still be reading"),
        (2, "no drain", "exited peer"),
        (2, "no cluster barrier", "no mbarrier has been initialised|t.mbarrier_init"),
    ],
)
def test_each_fault_is_found_on_any_schedule(cluster, fault, pattern, seed):
    with reported(pattern):
        matmul(cluster, fault, seed)


def copy_box(x, out, box, swizzle=0, load_at=(0, 0), store_at=(0, 0), offset=0, dtype=uint16, waits=True):
    """One box from `x` to `out`. Gives the bytes that it had in shared memory."""
    size = box[0] * box[1] * x.itemsize
    image = np.zeros(size // 4, np.int32)
    maps = [tensor_map(0, x, box, swizzle, dtype), tensor_map(1, out, box, swizzle, dtype)]
    k = Threads(x, out, image, shared_bytes=8200, tensor_maps=maps)
    (full,) = k.mbarriers(8192, 1)
    buffer = k.shared(offset)
    k.elected(lambda: k.emit(ops.MbarrierArrive(full, expect=size)))
    k.elected(lambda: k.emit(ops.TensorLoad(0, tuple(map(k.int, load_at)), buffer, full)))
    if waits:
        k.wait(full, 0)
        words = k.sum(k.lane, k.iota(size // 128, 32))
        k.store(k.element(2, words), k.load(k.sum(buffer, (words, 4)), int32))
        k.elected(lambda: k.emit(ops.TensorStore(1, tuple(map(k.int, store_at)), buffer)))
        k.emit(ops.AsyncCommit(bulk=True))
        k.emit(ops.AsyncWait(0, bulk=True))
    k.run()
    return image.view(x.dtype).reshape(box[::-1])


def numbered(rows, columns):
    return np.arange(1, rows * columns + 1, dtype=np.uint16).reshape(rows, columns)


@pytest.mark.parametrize(
    ("swizzle", "flips"), [(32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, range(8))]
)
def test_swizzles(swizzle, flips):
    x = numbered(16, swizzle // 2)
    image = copy_box(x, out := np.zeros_like(x), (swizzle // 2, 16), swizzle)
    for row in range(16):
        assert (image[row, np.arange(swizzle // 2) ^ 8 * flips[row % 8]] == x[row]).all()
    assert (out == x).all()


def test_loads_clip_to_the_element():
    x, expected = numbered(8, 32)[:5, :11], np.zeros((8, 32))
    expected[2:7, 8:19] = x
    assert (copy_box(x, numbered(8, 32), (32, 8), load_at=(-8, -2)) == expected).all()


def test_stores_overwrite_up_to_the_next_16_bytes():
    x, parent = numbered(8, 32), np.zeros((8, 32), np.uint16)
    copy_box(x, parent[:5, :11], (32, 8))
    assert (parent[:5, :16] == x[:5, :16]).all()
    assert not parent[5:].any() and not parent[:, 16:].any()


def test_an_empty_tensor_loads_as_padding():
    parent = numbered(8, 32)
    assert not copy_box(parent[:0], parent[:0], (32, 8)).any()
    assert (parent == numbered(8, 32)).all()


def test_a_tfloat32_map_rounds():
    x = np.full((8, 8), 1 + 2**-10 - 2**-20, np.float32)
    assert (copy_box(x, x.copy(), (8, 8), dtype=tfloat32) == 1 + 2**-10).all()


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"load_at": (4, 0)}, "innermost coordinate 4"),
        ({"store_at": (0, -1)}, "negative coordinates"),
        ({"offset": 64}, "must be a multiple of 128"),
        ({"offset": 128, "swizzle": 64}, "must be a multiple of 512"),
        ({"swizzle": 32}, "rows have 64 bytes, and must have 32"),
        ({"box": (8, 512)}, "each side must be 1 to 256"),
        ({"x": numbered(8, 36)}, r"strides are \[72\] bytes"),
        ({"x": numbered(8, 32)[:, 1:]}, "is not a multiple of 16"),
        ({"waits": False}, "exits without waiting for this TMA load"),
    ],
)
def test_what_tma_refuses(changes, pattern):
    with reported(pattern):
        copy_box(**{"x": numbered(8, 32), "out": numbered(8, 32), "box": (32, 8), **changes})


@pytest.mark.parametrize("kind", ["proxy.async", "proxy.async.global", "proxy.async.shared::cta"])
def test_tma_sees_ordinary_global_writes_only_through_a_fence_for_global_memory(kind):
    x = np.zeros((1, 32), np.int32)
    k = Threads(x, tensor_maps=[tensor_map(0, x, (32, 1), 0, int32)])
    (full,) = k.mbarriers(512, 1)
    k.give(0, k.tid)
    k.emit(ops.Fence(kind))
    k.barrier()
    k.elected(lambda: k.emit(ops.MbarrierArrive(full, expect=128)))
    k.elected(lambda: k.emit(ops.TensorLoad(0, (k.int(0), k.int(0)), k.shared(), full)))
    k.wait(full, 0)
    k.give(0, k.apply("neg", k.load(k.shared((k.tid, 4)))))
    if "shared" in kind:
        with reported("missing proxy fence: .* global address", "TensorLoad"):
            k.run()
    else:
        k.run()
        assert (x == -np.arange(32)).all()
