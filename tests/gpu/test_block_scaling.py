"""`mma_scaled` by the block-scaled mma.sync of sm_120 and sm_121."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from gpu.ir_text import run_pass, text_before, tile_ir
from gpu.running import empty, run

import tilewright as ct
from tilewright.backends.cuda import driver, nvrtc
from tilewright.core.target import Target
from tilewright.gpu.compile import lower, texts_after_each_pass
from tilewright.gpu.emit import mma as emitter
from tilewright.gpu.ir.text import format_module
from tilewright.gpu.passes.scale_blocks import scale_blocks
from tilewright.layout.mma import MmaTiling

BLACKWELL = Target(120)
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
E8M0 = ml_dtypes.float8_e8m0fnu
Int = ct.Constant[int]


class Format(NamedTuple):
    elements: type
    scales: type
    run: int
    instruction: str = ""


MXFP8 = Format(E4M3, E8M0, 32, "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0")
MXFP4 = Format(E2M1, E8M0, 32, "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0")
NVFP4 = Format(E2M1, E4M3, 16, "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3")


def rows_of(array, index, rows, depth):
    if array.dtype != ct.uint8:
        return ct.load(array, index, (rows, depth))
    packed = ct.load(array, index, (rows, depth // 2)).reshape((-1,))
    return ct.unpack_from_bytes(packed, ct.float4_e2m1fn).reshape((rows, depth))


@ct.kernel
def linear(a, a_scales, b, b_scales, out, M: Int, N: Int, K: Int, RUN: Int):
    """Both operands lie with K innermost, as the weights of a model do."""
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((M, N), ct.float32)
    for k in range(a_scales.shape[1] // (K // RUN)):
        left, left_scales = rows_of(a, (i, k), M, K), rows_of(a_scales, (i, k), M, K // RUN)
        right, right_scales = rows_of(b, (j, k), N, K), rows_of(b_scales, (j, k), N, K // RUN)
        acc = ct.mma_scaled(left, left_scales, right.transpose(), right_scales.transpose(), acc)
    ct.store(out, (i, j), acc)


@ct.kernel
def batched(a, a_scales, b, b_scales, out, M: Int, N: Int, K: Int, RUN: Int):
    """Two left operands share a right one, whose K is outermost."""
    left, left_scales = ct.load(a, (0, 0, 0), (2, M, K)), ct.load(a_scales, (0, 0, 0), (2, M, K // RUN))
    right, right_scales = ct.load(b, (0, 0), (K, N)), ct.load(b_scales, (0, 0), (K // RUN, N))
    ct.store(out, (0, 0, 0), ct.mma_scaled(left, left_scales, right, right_scales, ct.zeros((2, M, N), ct.float32)))


def copy_of(values, dtype):
    array = empty(*values.shape, dtype=dtype)
    array[...] = values.astype(dtype)
    return array


def operand(format, shape, seed, packed=True):
    """Elements, their scales along the last axis, and the products. Sums of those are exact in float32."""
    random = np.random.default_rng(seed)
    elements = random.choice([-6, -3, -1.5, -1, -0.5, 0, 0.5, 1, 2, 4], shape)
    choices = [0.5, 1, 2, 4] if format.scales is E8M0 else [-3, -1, -0.5, 0, 0.5, 1, 1.5, 2]
    scales = random.choice(choices, (*shape[:-1], shape[-1] // format.run))
    stored = copy_of(elements, format.elements)
    if format.elements is E2M1 and packed:
        stored = copy_of(stored.view(np.uint8)[..., 0::2] | stored.view(np.uint8)[..., 1::2] << 4, np.uint8)
    return stored, copy_of(scales, format.scales), elements * scales.repeat(format.run, -1)


def linear_case(format, m, n, k, iterations=2):
    (*left, x), (*right, y) = (operand(format, (rows, iterations * k), rows + i) for i, rows in enumerate((m, n)))
    return (*left, *right, empty(m, n, dtype=np.float32), m, n, k, format.run), x @ y.T


def is_right(args, expected, kernel=linear, backend="sim"):
    run(f"{backend} sm_120", kernel.replace_hints(), (1,), args)
    return np.array_equal(args[4], expected)


def lowered_text(args, target=BLACKWELL, kernel=linear):
    lowered = lower(tile_ir(kernel, args, target), target)
    return format_module(lowered.module), "\n".join(decision.text for decision in lowered.kernel.decisions)


@pytest.mark.parametrize(
    ("format", "tile"),
    [
        (MXFP8, (64, 32, 128)),
        (MXFP8._replace(elements=E5M2), (4, 2, 32)),
        (MXFP4, (32, 64, 128)),
        (NVFP4, (64, 64, 128)),
        (NVFP4, (8, 4, 64)),
        (MXFP8, (48, 24, 96)),
        (NVFP4, (24, 40, 192)),
    ],
)
@pytest.mark.parametrize("backend", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_results(format, tile, backend):
    if backend == "cuda" and not driver.device().target.can_imitate(BLACKWELL):
        pytest.skip("this GPU cannot run the sm_120 path")
    args, expected = linear_case(format, *tile)
    assert "scales=[" in lowered_text(args)[0]
    assert is_right(args, expected, backend=backend)


def test_a_batch_that_shares_an_operand_of_unpacked_elements():
    (*left, x), (*right, y) = operand(NVFP4, (2, 16, 64), 0, packed=False), operand(NVFP4, (8, 64), 1, packed=False)
    args = (*left, *(copy_of(each.T, each.dtype) for each in right), empty(2, 16, 8, dtype=np.float32), 16, 8, 64, 16)
    assert "scales=[" in lowered_text(args, kernel=batched)[0]
    assert is_right(args, x @ y.T, batched)


def test_the_simulator_notices_scales_in_the_wrong_lanes(monkeypatch):
    right = MmaTiling.layout

    def with_two_lanes_swapped(tiling, name, whole=True):
        layout = right(tiling, name, whole)
        first, second, *rest = layout.threads
        return type(layout)(layout.registers, (second, first, *rest)) if name == "a_scale" else layout

    monkeypatch.setattr(MmaTiling, "layout", with_two_lanes_swapped)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    assert not is_right(*linear_case(MXFP8, 16, 8, 32, iterations=1))


def test_the_simulator_refuses_a_signed_scale(monkeypatch):
    monkeypatch.setattr(emitter, "EIGHT_BIT_MAGNITUDES", 0xFFFFFFFF)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    with pytest.raises(ct.TileError, match="ue4m3 has its top bit set"):
        is_right(*linear_case(NVFP4, 16, 8, 64, iterations=1))


@pytest.mark.parametrize("format", [MXFP8, MXFP4, NVFP4])
def test_it_assembles_for_both_cards_and_for_their_family(format, monkeypatch):
    args, _ = linear_case(format, 32, 32, 64)
    explained = ct.explain(linear, args, gpu_code="sm_120")
    assert format.instruction in explained.ptx and ".target sm_120f" in explained.ptx and not explained.spill_bytes
    for capability in (120, 121):
        monkeypatch.setattr(nvrtc, "architecture", lambda target: f"sm_{target.capability}a")
        assert f".target sm_{capability}a" in nvrtc.compile(explained.cuda, Target(capability)).ptx


@pytest.mark.parametrize("format", [MXFP8, NVFP4])
def test_a_large_tile_runs_whole_and_straight_from_its_stages(format):
    args, _ = linear_case(format, 128, 128, 128)
    *_, text = texts_after_each_pass(tile_ir(linear, args, BLACKWELL), BLACKWELL).values()
    consumer = text[text.index("g.partition consumer") : text.index("g.partition producer")]
    assert consumer.count("for %") == 1 and consumer.count("g.shared_load") == 2  # the scales
    assert "g.load" not in consumer and "cast" not in consumer


@pytest.mark.parametrize(
    ("format", "depth", "reason"),
    [
        (MXFP4._replace(run=16), 64, "no instruction takes float4_e2m1fn with a scale of float8_e8m0fnu for every 16"),
        (NVFP4, 32, "K is not a multiple of 64"),
    ],
)
def test_other_cases_are_scaled_by_arithmetic_and_say_why(format, depth, reason):
    args, expected = linear_case(format, 16, 8, depth, iterations=1)
    result = run_pass(scale_blocks, text_before(scale_blocks, linear, args, BLACKWELL))
    assert not result.count("g.scaled_mma") and f"no block scaling: {reason}" in result.report
    assert is_right(args, expected)


def test_it_can_be_switched_off():
    text = text_before(scale_blocks, linear, linear_case(MXFP8, 16, 8, 32)[0], BLACKWELL)
    assert run_pass(scale_blocks, text).has_in_order("g.scaled_mma … scales=[")
    result = run_pass(scale_blocks, text, disabled=["block_scaling"])
    assert not result.count("g.scaled_mma") and "switched off" in result.report


def test_a_card_that_imitates_the_path_does_without():
    args, _ = linear_case(MXFP8, 16, 8, 32)
    assert Target(90).can_imitate(BLACKWELL)
    assert "scales=[" not in lowered_text(args, Target(90, imitated=120))[0]
    assert "scales=[" in lowered_text(args, Target(121, imitated=120))[0]
