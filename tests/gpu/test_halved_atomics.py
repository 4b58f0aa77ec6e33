"""Matmuls that overflow the registers and end in atomics."""

import numpy as np
import pytest
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, distance, empty, normal, run

import tilewright as ct
from tilewright.compilation import ir
from tilewright.core.target import Target
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.strip_mine import strip_mine
from tilewright.tile import ops
from tilewright.tile.verifier import verify

RELAXED = ct.MemoryOrder.RELAXED


def partial_matmul(a, b, i, first, last):
    acc = ct.zeros((256, 256), ct.float32)
    for k in range(first, last):
        acc = ct.mma(ct.load(a, (i, k), (256, 64)), ct.load(b, (k, 0), (64, 256)), acc)
    return acc


@ct.kernel
def split_k(a, b, out, olds, counter, HOW: ct.Constant[str]):
    rows, columns = ct.arange(256, dtype=ct.int32)[:, None], ct.arange(256, dtype=ct.int32)[None, :]
    k = ct.atomic_add(counter, 0, 1, memory_order=RELAXED) if HOW == "queue" else ct.bid(0)
    acc = partial_matmul(a, b, 0, k, k + 1)
    if HOW == "count between":
        ct.atomic_add(counter, 0, 1, memory_order=RELAXED)
    if HOW == "duplicates":
        ct.atomic_add(out, (rows % 3, columns), acc, memory_order=RELAXED)
    elif HOW == "old values":
        ct.store(olds, (k, 0), ct.atomic_add(out, (rows, columns), acc, memory_order=RELAXED))
    elif HOW == "default order":
        ct.atomic_add(out, (rows, columns), acc)
    else:
        out.tiled_view((256, 256)).atomic_store_add((0, 0), acc)
    if HOW == "then a maximum":
        ct.atomic_max(out, (255 - rows, 255 - columns), acc, memory_order=RELAXED)
    if HOW == "count after":
        ct.atomic_add(counter, 0, 1)


@ct.kernel
def stream_k(a, b, out, share: int):
    """Whole tiles first. Then a share of the iterations, of which a whole tile's are stored and others added."""
    steps = a.shape[1] // 64
    if ct.bid(0) == 0:
        ct.store(out, (0, 0), partial_matmul(a, b, 0, 0, steps))
    at = steps + ct.bid(0) * share
    end = min(at + share, steps * (a.shape[0] // 256))
    while at < end:
        first = at % steps
        last = min(steps, first + end - at)
        acc = partial_matmul(a, b, at // steps, first, last)
        if last - first == steps:
            ct.store(out, (at // steps, 0), acc)
        else:
            out.tiled_view((256, 256)).atomic_store_add((at // steps, 0), acc)
        at += last - first


def zeros(*shape, dtype=np.float32):
    array = empty(*shape, dtype=dtype)
    array[...] = 0
    return array


def split_arguments(how):
    return normal(256, 128), normal(128, 256), zeros(256, 256), zeros(512, 256), zeros(1, dtype=np.int32), how


def halved(kernel, args):
    function, context = tile_ir(kernel, args), Context(Target(90))
    strip_mine(function, context)
    verify(function)
    shapes = [op.result.shape for op in function.body.walk() if isinstance(op, ops.Mma)]
    return function, shapes, "\n".join(decision.text for decision in context.decisions)


@pytest.mark.parametrize("how", ["tile", "duplicates", "old values", "queue", "count after"])
def test_relaxed_atomics_run_in_halves(how):
    expected, found = split_arguments(how), split_arguments(how)
    function, shapes, _ = halved(split_k, found)
    with ct.backend("interp"):
        ct.launch(None, (2,), split_k, expected)
        ct.launch(None, (2,), ir.kernel_of(function), found[:-1])
    assert shapes == [(128, 256)]
    for array, wanted in zip(found[2:5], expected[2:5]):
        np.testing.assert_allclose(array, wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("default order", "`RELAXED` atomics can run in halves"),
        ("count between", "no axis that every store has"),
        ("then a maximum", "halves would reorder"),
    ],
)
def test_halves_that_could_be_told_apart_are_declined(how, reason):
    _, shapes, report = halved(split_k, split_arguments(how))
    assert shapes == [(256, 256)] and reason in report


@pytest.mark.parametrize("place", HOPPER)
def test_stream_k(place):
    a, b, out = normal(768, 128), normal(128, 256), zeros(768, 256)
    assert halved(stream_k, (a, b, out, 3))[1] == [(128, 256)] * 2
    run(place, stream_k, (2,), (a, b, out, 3))
    assert distance(out, a.astype(np.float32) @ b.astype(np.float32)) < 1e-6


def test_the_halves_are_reduced_by_tma_and_do_not_spill():
    pytest.importorskip("cuda.bindings.nvrtc")
    report = ct.explain(split_k, split_arguments("tile"), gpu_code="sm_90")
    assert report.spill_bytes == 0 and "m64n256k16" in report.ptx and "cp.reduce.async.bulk.tensor" in report.ptx


@ct.kernel
def padded_sum(a, b, out):
    acc = ct.mma(ct.load(a, (0, 0), (384, 16)), ct.load(b, (0, 0), (16, 320)), ct.zeros((384, 320), ct.float32))
    out.tiled_view((384, 320)).atomic_store_add((0, 0), acc)


def test_the_padding_of_a_part_is_added_nowhere():
    a, b, out = normal(512, 16), normal(16, 512), zeros(512, 512)
    function, shapes, report = halved(padded_sum, (a, b, out))
    with ct.backend("interp"):
        ct.launch(None, (1,), ir.kernel_of(function), (a, b, out))
    assert shapes == [(128, 256)] and "runs in 8 parts" in report
    assert (
        distance(out, np.pad(a[:384].astype(np.float32) @ b[:, :320].astype(np.float32), ((0, 128), (0, 192)))) < 1e-6
    )


@ct.kernel
def one_within_another(x, y, out, counter):
    first = ct.atomic_add(counter, 0, 1)
    column = ct.load(x, (first, 0), (256, 1))
    ct.store(y, (0, 0), ct.load(x, (0, 0), (256, 256)))
    ct.store(out, (0, 0), ct.load(x, (1, 0), (256, 256)) + column)


def test_interleaved_pieces_of_work_are_left_whole():
    x, y, out = zeros(3, 256, 256)
    assert "not strip-mined" in halved(one_within_another, (x, y, out, zeros(1, dtype=np.int32)))[2]
