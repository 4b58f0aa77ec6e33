"""The passes that rewrite the tile IR for a GPU, each alone on the text that the ones before it leave."""

import numpy as np
import pytest
from gpu import test_optimisations as cases
from gpu import test_workloads as workloads
from gpu.ir_text import run_tile_pass, text_before, tile_ir
from gpu.running import empty
from ml_dtypes import float8_e4m3fn

import tilewright as ct
from tilewright.core.target import Target
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import peak_words
from tilewright.gpu.passes.from_tile_ir import from_tile_ir
from tilewright.gpu.tiling.fit_sides import fit_depths, fit_results
from tilewright.gpu.tiling.late_reductions import postpone_reductions
from tilewright.gpu.tiling.legalise import legalise_matmuls
from tilewright.gpu.tiling.order_matmuls import order_matmuls
from tilewright.gpu.tiling.reindexings import shorten_reindexings
from tilewright.gpu.tiling.sentinels import mask_sentinels
from tilewright.gpu.tiling.split_k_tile import split_k_tiles
from tilewright.gpu.tiling.strip_mine import split_blocks, strip_mine
from tilewright.gpu.tiling.swap_operands import swap_operands
from tilewright.gpu.tiling.unroll import unroll
from tilewright.gpu.tiling.widen_late import widen_late
from tilewright.tile import ops


def alone(a_pass, kernel, args, arch=90):
    return run_tile_pass(a_pass, text_before(a_pass, kernel, args, Target(arch)), Target(arch))


def alone_on(a_pass, workload):
    kernel, _, args, *_ = workload
    return alone(a_pass, kernel, args)


def matmuls(result):
    return [op for op in result.module.body.walk() if isinstance(op, ops.Mma)]


@ct.kernel
def one_matmul(a, b, out, m: ct.Constant[int], n: ct.Constant[int], k: ct.Constant[int]):
    acc = ct.mma(ct.load(a, (0, 0), (m, k)), ct.load(b, (0, 0), (k, n)), ct.zeros((m, n), ct.float32))
    ct.store(out, (0, 0), acc)


def arguments(m, n, k, dtype=np.float16):
    return empty(256, 256, dtype=dtype), empty(256, 256, dtype=dtype), empty(256, 256, dtype=np.float32), m, n, k


@pytest.mark.parametrize(("depth", "fitted"), [(40, 48), (48, 48)])
def test_fit_depths(depth, fitted):
    result = alone(fit_depths, one_matmul, arguments(64, 64, depth))
    assert [op.sides for op in matmuls(result)] == [(64, 64, fitted)]
    assert ("padded with zeros" in result.report) == (depth != fitted)


@pytest.mark.parametrize(("rows", "fitted"), [(100, 128), (160, 192), (200, 256)])
def test_fit_results(rows, fitted):
    result = alone(fit_results, one_matmul, arguments(rows, 44, 64))
    assert [op.sides for op in matmuls(result)] == [(fitted, 48, 64)]


def test_legalise_matmuls_widens_a_type_that_has_no_instruction():
    result = alone(legalise_matmuls, one_matmul, arguments(64, 64, 64, float8_e4m3fn), arch=80)
    assert [(op.a.dtype, op.b.dtype) for op in matmuls(result)] == [(ct.float16, ct.float16)]
    assert "multiplied as float16" in result.report


def test_swap_operands():
    result = alone_on(swap_operands, cases.narrow_weights())
    assert result.has_in_order("""
        f32[64x16] = for
        f32[64x16] = mma
        f32[16x64] = permute
        store
    """)


@ct.kernel
def rotate_axes(x):
    tile = ct.load(x, (0, 0), (4, 32))
    for _ in ct.static_iter(range(9)):
        tile = tile.transpose().reshape((4, 32))
    ct.store(x, (0, 0), tile)


def test_shorten_reindexings():
    text = text_before(shorten_reindexings, rotate_axes, (empty(4, 32),))
    assert text.count("= permute") == 9
    assert run_tile_pass(shorten_reindexings, text).count("permute") == 1


@ct.kernel
def widen_then_load(x, y):
    wide = ct.load(x, 0, 256).astype(ct.float32)
    ct.store(y, 0, wide + ct.load(y, 0, 256))


def test_widen_late():
    result = alone(widen_late, widen_then_load, (empty(256), empty(256, dtype=np.float32)))
    assert result.has_in_order("""
        bf16[256] = load
        f32[256] = load
        f32[256] = cast
    """)


def test_split_blocks():
    result = alone_on(split_blocks, workloads.matmul(256, 128, resident=2, num_ctas=2))
    assert [op.result.shape for op in matmuls(result)] == [(128, 128)]
    assert result.module.parameters[-1].name == "<part>0"


def test_unroll():
    result = alone_on(unroll, cases.centred_rows(3000))
    assert result.count("for") == 0 and "unrolled" in result.report


def test_strip_mine():
    result = alone_on(strip_mine, workloads.matmul(256, 256))
    assert [op.result.shape for op in matmuls(result)] == [(128, 256)]
    assert result.count("for") == 2 and "runs in 2 parts" in result.report


def test_split_k_tiles():
    result = alone_on(split_k_tiles, cases.deep_matmul())
    assert [(op.a.shape, op.b.shape) for op in matmuls(result)] == [((64, 128), (128, 128))]


def test_mask_sentinels():
    result = alone_on(mask_sentinels, cases.sentinel())
    assert result.has_in_order("""
        = if
        gather …[%index] %
        else
        gather …] none
    """)
    assert "acts as a mask" in result.report


@pytest.mark.parametrize(
    ("head", "rows", "keys", "moves_whole"),
    [(64, 128, 64, True), (96, 128, 128, True), (128, 128, 64, False), (64, 64, 64, False), (96, 128, 224, False)],
)
def test_postpone_reductions(head, rows, keys, moves_whole):
    result = alone_on(postpone_reductions, workloads.attention(head, rows, keys, False, length=128))
    within_threads = f"f32[{rows}x1x4x1] = reduce"
    middle = ["= mma", within_threads] if moves_whole else [within_threads, "= mma"]
    assert result.has_in_order("\n".join(["exp2", *middle, f"f32[{rows}x1] = reduce"]))


def test_order_matmuls():
    result = alone_on(order_matmuls, cases.backward_pass())
    assert result.has_in_order("""
        = mma %key
        = mma %key %grad
        tanh
        = mma %dscore
        = mma …%dvalue
    """)


def test_from_tile_ir():
    assert alone_on(from_tile_ir, workloads.add()).has_in_order("""
        addresses f32[1024] = g.tile_at
        f32[1024] = g.load
        g.tile_at
        g.store
    """)


@ct.kernel
def masked_chain(q, k, row, out, IS_MASKED: ct.Constant[bool]):
    acc = ct.zeros((128, 128), ct.float32)
    for m in range(q.shape[0] // 64):
        query = ct.load(q, (m, 0), (64, 128))
        score = ct.mma(ct.load(k, (0, 0), (128, 128)), query.T, ct.zeros((128, 64), ct.float32))
        shift, bent = ct.load(row, m, 64), ct.tanh(score)
        slope, square, score = 1 - bent * bent, bent * bent, 2 * bent
        if IS_MASKED and m % 3 == 0:
            score = ct.where(ct.arange(64, dtype=ct.int32) < m, score, 0.0)
        acc = ct.mma(((score - shift[None, :]) * slope + square).astype(q.dtype), query, acc)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_reshape_or_a_mask_does_not_make_the_tiles_of_a_chain_whole(is_masked):
    args = empty(256, 128), empty(256, 128), empty(256, dtype=np.float32), empty(128, 128, dtype=np.float32), is_masked
    accumulator, scores = 128 * 128, 128 * 64
    assert accumulator + scores <= peak_words(Program(tile_ir(masked_chain, args))) < accumulator + 2 * scores


@ct.kernel
def normed_product(a, b, out, how: ct.Constant[str]):
    y = ct.zeros((64, 512), ct.float32)
    for k in range(a.shape[1] // 64):
        y = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 512)), y)
    squares = y * y
    total = ct.sum(squares, axis=1, keepdims=True)
    ct.store(out, (0, 0), y / total + squares if how == "kept" else y / total)


@pytest.mark.parametrize(("how", "tiles"), [("only summed", 1), ("kept", 2)])
def test_a_tile_that_is_only_reduced_is_never_whole(how, tiles):
    args = empty(64, 128), empty(128, 512), empty(64, 512, dtype=np.float32), how
    assert peak_words(Program(tile_ir(normed_product, args))) == tiles * 64 * 512
