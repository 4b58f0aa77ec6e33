"""On a GPU, a side of odd x 2^k costs its own size, and its padding still reaches no result."""

import numpy as np
import pytest
from frontend.snippets import kernel_of
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, PLACES, bf16, distance, empty, normal, run

import tilewright as ct
from tilewright.compilation import ir
from tilewright.core.target import Target
from tilewright.gpu.analysis.corners import odd_bits
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.text import format_module, parse_module
from tilewright.gpu.ir.types import is_tile, memory_layout_of
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.strip_mine import strip_mine
from tilewright.gpu.verify import verify
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST, Buffer
from tilewright.thread import ops as t
from tilewright.tile.passes import optimize
from tilewright.tile.text import format_function

f32 = np.float32
Int, ZERO = ct.Constant[int], ct.PaddingMode.ZERO


def lowered(kernel, *args, capability=90):
    """Each pass must leave IR that verifies, and that its text gives back."""

    def check(name, module):
        if isinstance(module, Module):
            verify(module)
            if name == "report_hints":
                assert format_module(parse_module(format_module(module))) == format_module(module)

    target = Target(capability)
    return lower(optimize(pipeline.translate(kernel, bind(kernel, args).specs, target)), target, observe=check)


def instructions(kernel, kind):
    return [op for op in kernel.body.walk() if isinstance(op, kind)]


def report(kernel):
    return "\n".join(decision.text for decision in kernel.decisions)


def product(a, b, TM, TN, TK):
    acc = ct.zeros((TM, TN), ct.int32 if a.dtype == ct.int8 else ct.float64 if a.dtype == ct.float64 else ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left = ct.load(a, (ct.bid(0), k), (TM, TK), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b, (k, ct.bid(1)), (TK, TN), padding_mode=ZERO), acc)
    return acc


@ct.kernel
def matmul(a, b, out, TM: Int, TN: Int, TK: Int):
    ct.store(out, (ct.bid(0), ct.bid(1)), product(a, b, TM, TN, TK).astype(out.dtype))


@ct.kernel
def matmul_with_nans_in_its_padding(a, b, out, TM: Int, TN: Int, TK: Int):
    acc = ct.zeros((TM, TN), a.dtype)
    for k in range(ct.cdiv(a.shape[1], TK)):
        poison = ct.sqrt((TK - 1 - ct.arange(TK, dtype=ct.int32)).astype(a.dtype)) * 0
        left = ct.load(a, (ct.bid(0), k), (TM, TK), padding_mode=ZERO) + poison
        acc = ct.mma(left, ct.load(b, (k, ct.bid(1)), (TK, TN), padding_mode=ZERO), acc)
    ct.store(out, (ct.bid(0), ct.bid(1)), acc.astype(out.dtype))


@ct.kernel
def exponentials(x, WIDTH: Int):
    ct.store(x, (ct.bid(0), 0), ct.exp2(ct.load(x, (ct.bid(0), 0), (1, WIDTH))))


def operands(tile, transposed="", dtype=bf16):
    """Two tiles along each side, of which the second is cut short. Integers make the product exact."""
    m, n, k = (-(-(side + 8) // 16) * 16 for side in tile)

    def matrix(rows, columns, name):
        array = empty(columns, rows, dtype=dtype).T if name in transposed else empty(rows, columns, dtype=dtype)
        array[...] = np.random.default_rng([rows, columns]).integers(-2, 3, array.shape)
        return array

    return matrix(m, k, "a"), matrix(k, n, "b"), empty(m, n, dtype=np.int32 if dtype is np.int8 else f32)


def check_matmul(place, tile, transposed="", dtype=bf16, kernel=matmul):
    a, b, out = operands(tile, transposed, dtype)
    run(place, kernel, (2, 2), (a, b, out, *tile))
    assert (out == a.astype(f32) @ b.astype(f32)).all()


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(
    ("tile", "transposed"),
    [
        ((128, 144, 64), ""),
        ((128, 48, 96), "b"),
        ((192, 96, 48), ""),
        ((192, 176, 96), "ab"),
        ((64, 320, 16), "b"),
        ((80, 40, 40), "a"),
        ((20, 192, 32), "b"),
        ((191, 127, 24), "b"),
    ],
)
def test_matmuls_by_warpgroups(tile, transposed, place):
    check_matmul(place, tile, transposed)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("dtype", "tile"), [(np.int8, (64, 40, 96)), (np.float64, (48, 24, 24)), (f32, (24, 40, 12))])
def test_other_types(dtype, tile, place):
    check_matmul(place, tile, "b", dtype)


@pytest.mark.parametrize("place", HOPPER)
def test_pairs_of_blocks_share_odd_boxes(place):
    check_matmul(place, (192, 48, 64), kernel=matmul.replace_hints(num_ctas=2))


@ct.kernel
def add_product(a, b, out, TM: Int, TN: Int, TK: Int):
    at = ct.bid(0), ct.bid(1)
    ct.store(out, at, product(a, b, TM, TN, TK) + ct.load(out, at, (TM, TN)))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("columns", [96, 144])
def test_tma_reads_no_neighbours_that_another_block_writes(columns, place):
    tile = 64, columns, 64
    a, b, out = operands(tile)
    out[...] = 1
    run(place, add_product, (2, 2), (a, b, out, *tile))
    assert (out == a.astype(f32) @ b.astype(f32) + 1).all()
    assert ("cover neighbours" in report(lowered(add_product, a, b, out, *tile).kernel)) == (columns == 144)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("tile", "transposed"), [((48, 96, 48), ""), ((24, 40, 20), "b")])
def test_matmuls_by_warps(tile, transposed, place):
    check_matmul(place, tile, transposed, np.float16)


@pytest.mark.parametrize(("tile", "threads"), [((128, 160, 64), 384), ((192, 96, 96), 512), ((128, 80, 48), 384)])
def test_wgmma_and_stages_have_the_real_size(tile, threads):
    m, n, k = tile
    low = lowered(matmul, *operands(tile), *tile)
    assert low.kernel.threads == threads
    assert [2 * op.result.size for op in instructions(low.kernel, t.Wgmma)] == [n] * (k // 16)
    assert [-(-each.stage_bytes // 2048) for each in low.module.pipelines] == [-(-(m + n) * k // 1024)]
    assert "stored by TMA" in report(low.kernel)


def test_warpgroups_do_not_repeat_each_other():
    tile = 64, 320, 32
    assert lowered(matmul, *operands(tile), *tile).module.config.warps == 4


def test_mma_sync_leaves_out_the_padding():
    tile = 96, 96, 48
    low = lowered(matmul, *operands(tile), *tile, capability=80)
    kernel, (stage,) = low.kernel, low.module.pipelines
    assert stage.stage_bytes == 2 * (96 * 48 * 2)
    computing_warps = kernel.threads // 32 - 4
    assert len(instructions(kernel, t.Mma)) * computing_warps == (96 // 16) * (96 // 8) * (48 // 16)


@pytest.mark.parametrize("place", HOPPER)
def test_a_deep_tile_is_split_by_its_odd_factor(place):
    tile = 128, 64, 192
    check_matmul(place, tile)
    low = lowered(matmul, *operands(tile), *tile)
    assert len(instructions(low.kernel, t.Wgmma)) == 4 and low.module.pipelines[0].stages >= 3


@pytest.mark.parametrize("place", HOPPER)
def test_a_padded_side_is_strip_mined(place):
    tile = 384, 160, 16
    a, b, out = normal(384, 16), normal(16, 160), empty(384, 160, dtype=f32)
    run(place, matmul, (1,), (a, b, out, *tile))
    assert distance(out, a.astype(f32) @ b.astype(f32)) < 1e-6
    low = lowered(matmul, a, b, out, *tile)
    assert "runs in 2 parts" in report(low.kernel) and low.module.config.warps == 12


HALVED = {
    "store": "ct.store(out, (1, 0), tile + row)",
    "scatter": "ct.scatter(out, (row + 96, ct.arange(384, dtype=ct.int32)[None, :]), tile + row)",
    "reshaped": "ct.store(out, (1, 0), (tile.reshape((3, 32, 3, -1)) + row.reshape((3, 32, 1, 1))).reshape((96, 384)))",
}


@pytest.mark.parametrize("name", HALVED)
def test_halves_of_padded_sides_cover_the_tile(name):
    start = "tile, row = ct.load(x, (0, 0), (96, 384)), ct.arange(96, dtype=ct.int32)[:, None]"
    kernel = kernel_of(f"{start}\n{HALVED[name]}", "x, out")
    x, out = normal(128, 512, dtype=f32), np.zeros((256, 512), f32)
    function, context = tile_ir(kernel, (x, out)), Context(Target(90))
    strip_mine(function, context)
    with ct.backend("interp"):
        ct.launch(None, (1,), ir.kernel_of(function), (x, out))
    expected = x[:96, :384] + np.arange(96, dtype=f32)[:, None]
    assert (out == np.pad(expected, ((96, 64), (0, 128)))).all()
    assert any("parts" in decision.text for decision in context.decisions) == (name != "reshaped")


def test_halves_assert_their_real_elements_alone():
    kernel = kernel_of("t = ct.load(x, (0, 0), (384, 192))\nct.assert_(t > 0)\nct.store(x, (0, 0), t + 1)", "x")
    x = np.ones((384, 192), f32)
    function, context = tile_ir(kernel, (x,)), Context(Target(90))
    strip_mine(function, context)
    assert any("parts" in decision.text for decision in context.decisions)
    with ct.backend("interp"):
        ct.launch(None, (1,), ir.kernel_of(function), (x,))
        assert (x == 2).all()
        x[-1, -1] = 0
        with pytest.raises(ct.TileAssertionError):
            ct.launch(None, (1,), ir.kernel_of(function), (x,))


def test_ordinary_arithmetic_leaves_out_the_padding():
    tile = 96, 96, 12
    low = lowered(matmul, *operands(tile, dtype=f32), *tile)
    (tiling,) = (op.tiling for op in low.module.body.walk() if op.mnemonic == "g.mma")
    assert sum(tiling.columns) * low.module.config.threads == 96 * 96
    assert sum(getattr(op, "function", "") == "fma" for op in low.kernel.body.walk()) == 12


@pytest.mark.parametrize("place", ["sim sm_75", pytest.param("cuda sm_75", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tile"), [(np.float64, (20, 18, 21)), (f32, (20, 18, 150))])
def test_ordinary_arithmetic_stops_at_the_real_depth(dtype, tile, place):
    check_matmul(place, tile, dtype=dtype, kernel=matmul_with_nans_in_its_padding)


def test_the_estimate_counts_real_elements():
    def estimate(width):
        x = Buffer(1 << 40, ct.float32, (1 << 16, width), (width, 1), HOST, None)
        return ct.explain(exponentials, (x, width), gpu_code="sm_90", grid=(1 << 16,)).estimate.busy

    real, padded = estimate(3072), estimate(4096)
    assert real["special functions"] / padded["special functions"] == pytest.approx(0.75)


def test_an_awkward_depth_is_reported():
    tile = 64, 64, 40
    assert "K is not a multiple of 16" in report(lowered(matmul, *operands(tile), *tile).kernel)


@ct.kernel
def centre_columns(a, b, out, TM: Int, TN: Int, TK: Int):
    acc = product(a, b, TM, TN, TK)
    ct.store(out, (0, 0), acc - ct.max(acc, 0, keepdims=True))


@ct.kernel
def add_bias(a, b, out, TM: Int, TN: Int, TK: Int):
    acc = product(a, b, TM, TN, TK) + ct.load(b, (0, 0), (1, TN))
    ct.store(out, (0, 0), acc.transpose(), order=(1, 0), allow_tma=False)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("kernel", "warps"), [(centre_columns, 8), (add_bias, 12)])
def test_nothing_is_left_to_an_absent_warpgroup(kernel, warps, place):
    tile = 192, 48, 32
    a, b, out = operands(tile)
    out[...] = 0
    run(place, kernel, (1,), (a, b, out, *tile))
    acc, expected = (a.astype(f32) @ b.astype(f32))[:192, :48], np.zeros_like(out)
    expected[:192, :48] = acc - acc.max(0) if kernel is centre_columns else acc + b[0, :48].astype(f32)
    assert (out == expected).all()
    low = lowered(kernel, a, b, out, *tile)
    assert low.module.config.warps == warps
    assert ("only a fourth would hold" in report(low.kernel)) == (warps == 8)


@ct.kernel
def attention(q, k, v, out, D: Int, TM: Int, TN: Int):
    query = ct.load(q, (ct.bid(0), 0), (TM, D))
    peak, total = ct.full((TM, 1), -1e30, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for n in range(k.shape[0] // TN):
        score = ct.mma(query, ct.load(k, (n, 0), (TN, D)).transpose(), ct.zeros((TM, TN), ct.float32)) / 8
        new_peak = ct.maximum(peak, ct.max(score, 1, keepdims=True))
        weight, decay = ct.exp2(score - new_peak), ct.exp2(peak - new_peak)
        total = total * decay + ct.sum(weight, 1, keepdims=True)
        acc, peak = ct.mma(weight.astype(v.dtype), ct.load(v, (n, 0), (TN, D)), acc * decay), new_peak
    ct.store(out, (ct.bid(0), 0), (acc / total).astype(out.dtype))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("d", "tm", "tn"), [(96, 192, 48), (80, 128, 176), (128, 128, 176)])
def test_attention(d, tm, tn, place):
    q, k, v, out = normal(tm, d), normal(2 * tn, d), normal(2 * tn, d, seed=1), empty(tm, d)
    run(place, attention, (1,), (q, k, v, out, d, tm, tn))
    weights = np.exp2(q.astype(f32) @ k.astype(f32).T / 8)
    assert distance(out, weights / weights.sum(1, keepdims=True) @ v.astype(f32)) < 8e-3
    assert lowered(attention, q, k, v, out, d, tm, tn).module.config.warps == tm // 16


def test_half_the_staging_keeps_a_wgmma_in_flight():
    config = lowered(attention, *(empty(352, 128) for _ in "qkvo"), 128, 128, 176).module.config
    assert config.in_flight and config.tma_stores


def traces_of_sizes(function, capability=90):
    """All by which a pass can tell that a kernel has padding. Where there is none, each takes its usual course."""
    found, texts = set(), [format_function(function)]

    def look(name, result):
        if not isinstance(result, Module):
            texts.append(format_function(result))
            if name in ("fit_depths", "fit_results") and texts[-1] != texts[-2]:
                found.add("fitted")
        elif name in ("from_tile_ir", "report_hints"):
            program = Program(result)
            values = [value for op in program.ops for value in op.results if is_tile(value)]
            traces = {
                "sides": any(getattr(op, "sides", None) for op in program.ops),
                "tilings": any(op.tiling.sides for op in program.all(g.Mma, g.Wgmma)),
                "corners": any(program.corners[value] != value.shape for value in values),
                "odd bits": any(odd_bits(op) for op in program.ops if isinstance(op, g.Locate)),
                "trims": any(memory_layout_of(op.result).trim for op in program.all(g.Slot)),
                "absent warps": result.config.has_absent_warps,
            }
            found.update(trace for trace, is_there in traces.items() if is_there)

    lower(function, Target(capability), observe=look)
    return found


def test_powers_of_two_meet_nothing_that_is_there_for_other_sides():
    def traces(kernel, *args, capability=90):
        return traces_of_sizes(tile_ir(kernel, args), capability)

    heads = [empty(512, 128) for _ in "qkvo"]
    assert not traces(attention, *heads, 128, 128, 64) and not traces(copy, *heads[:2], 64, 128)
    assert not traces(matmul, *heads[:3], 256, 256, 128) and not traces(matmul, *heads[:3], 64, 64, 32, capability=80)
    everything = {"fitted", "sides", "tilings", "corners", "odd bits", "trims", "absent warps"}
    assert traces(matmul, *heads[:3], 190, 96, 48) == everything


@ct.kernel
def copy(x, out, TM: Int, TN: Int):
    ct.store(out, (1, 0), ct.load(x, (1, 0), (TM, TN)))


@pytest.mark.parametrize(("width", "warps"), [(768, 1), (5120, 4), (1000, 4)])
def test_no_thread_holds_only_padding(width, warps):
    assert lowered(copy, empty(2, 8192), empty(2, 8192), 1, width).module.config.warps == warps


def test_the_odd_factor_stays_out_of_the_lanes():
    x = empty(128, 96)
    (load,) = (op for op in lowered(copy, x, empty(128, 96), 64, 96).module.body.walk() if op.mnemonic == "g.load")
    assert {32, 64} <= set(load.result.type.layout.registers)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("tile", [(1, 5120), (24, 96), (5, 100), (3, 127)])
def test_vectors_stop_at_the_side(tile, place):
    rows, columns = tile
    x, out = normal(3 * rows, 8192 if rows == 1 else 128), normal(3 * rows, 8192 if rows == 1 else 128, seed=1)
    expected = out.copy()
    expected[rows : 2 * rows, :columns] = x[rows : 2 * rows, :columns]
    run(place, copy, (1,), (x, out, *tile))
    assert (out == expected).all()
    assert "16-byte accesses" in report(lowered(copy, x, out, *tile).kernel) or rows * columns < 1024
