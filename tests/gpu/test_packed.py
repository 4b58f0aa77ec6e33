"""Packed operands: how they are recognised, read and converted. Conversions must give the interpreter's bits."""

import ml_dtypes
import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import run_pass, run_tile_pass, text_before, tile_ir
from gpu.running import HOPPER, bf16, empty, normal, run

import tilewright as ct
from tilewright.core.target import Target
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.passes.unpack_fields import unpack_fields
from tilewright.gpu.tiling.narrow_arithmetic import narrow_arithmetic
from tilewright.ir.control import For
from tilewright.layout.mma import Unit

How = ct.Constant[str]
f16, f32 = np.float16, np.float32


def random_bits(*shape, dtype):
    array = empty(*shape, dtype=dtype)
    array.view(np.uint8)[...] = np.random.default_rng(shape).integers(0, 256, array.view(np.uint8).shape)
    return array


def whole_numbers(*shape, dtype=bf16):
    array = empty(*shape, dtype=dtype)
    array[...] = np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)
    return array


def assert_same_bits(place, kernel, args, out):
    run("interp", kernel, (1,), args)
    expected = out.copy()
    out[...] = 1
    run(place, kernel, (1,), args)
    assert np.isfinite(expected.astype(f32)).all() and expected.any()
    np.testing.assert_array_equal(out.view(f"u{out.itemsize}"), expected.view(f"u{out.itemsize}"))


def operations(kernel, args, kind, target=TARGET):
    return [op for op in lower(tile_ir(kernel, args, target), target).module.body.walk() if isinstance(op, kind)]


# ---- Conversions


@ct.kernel
def every_conversion(x, out):
    byte, half = ct.load(x, 0, 256), out.dtype
    signed, wide = byte.astype(ct.int8), byte.astype(ct.int32)
    fp4 = ct.unpack_from_bytes(byte, ct.float4_e2m1fn).astype(half)
    rows = (
        byte.astype(half),
        signed.astype(half),
        byte.astype(half) - 128,
        (byte & 15).astype(half) - 8,
        (byte >> 4).astype(half) + 100,
        (byte // 4 % 8).astype(half),
        ((byte & 0xF0) >> 4).astype(half),
        ((signed << 4) >> 4).astype(half),
        (signed >> 4).astype(half) - 3,
        (signed >> 1).astype(half),
        (((wide & 15) ^ 8) - 8).astype(half),
        ct.where(wide >> 4 > 7, (wide >> 4) - 16, wide >> 4).astype(half),
        ct.where(wide >> 4 > 8, (wide >> 4) - 16, wide >> 4).astype(half),  # no sign's extension
        ((byte & 15) - 8).astype(half),  # wraps around
        ((signed >> 4).astype(ct.uint8) & 63).astype(half),
        ((wide & 15) | (wide >> 6) << 4).astype(half),
        ((wide & 15) - (wide >> 4)).astype(half),
        (((wide & 3) - 2) * (wide >> 6)).astype(half),  # never -0.0
        ((byte.astype(ct.float32) + 1).astype(ct.int8)).astype(half),  # saturates
        (wide * 17 + 1).astype(half),  # rounds
        ct.extract(fp4, 0, 256),
        ct.extract(fp4, 1, 256),
    )
    for i, row in ct.static_iter(enumerate(rows)):
        ct.store(out, (i, 0), row[None])


def conversions(half=bf16):
    x, out = empty(256, dtype=np.uint8), empty(22, 256, dtype=half)
    x[...] = np.arange(256)
    return x, out


@pytest.mark.parametrize("half", [bf16, f16])
@pytest.mark.parametrize("place", HOPPER)
def test_every_byte_converts_as_in_the_interpreter(place, half):
    x, out = conversions(half)
    assert_same_bits(place, every_conversion, (x, out), out)


def test_only_numbers_that_may_round_keep_their_cast():
    result = run_pass(unpack_fields, text_before(unpack_fields, every_conversion, conversions()))
    casts = [op for op in result.module.body.walk() if op.mnemonic == "cast" and op.result.dtype is ct.bfloat16]
    assert len(casts) == 1
    assert result.has_in_order("""
        g.unpack %byte…start=0…width=4 encoding=u8 addend=-8
        g.unpack %byte…start=4…width=4 encoding=u8 addend=100
        g.unpack %byte…start=4…width=4 encoding=i8 addend=-3
        g.unpack %byte…start=0…width=4 encoding=i8
        g.unpack %byte…start=4…width=4 encoding=i8
        g.unpack %byte…start=0…width=4 encoding=e2m1
        g.unpack %byte…start=2…width=3 encoding=u8
        g.unpack %byte…start=4…width=4 encoding=u8
        g.unpack %byte…start=0…width=4 encoding=i8
    """)


@ct.kernel
def in_float32(x, y, out, how: How):
    left, right = ct.load(x, 0, 256).astype(ct.float32), ct.load(y, 0, 256).astype(ct.float32)
    wide = {"product": left * right, "twice": left * right + right, "inexact": left * 0.1}[how]
    ct.store(out, 0, wide.astype(out.dtype))


@pytest.mark.parametrize(
    "how, dtype, is_narrowed",
    [("product", bf16, True), ("product", f16, False), ("twice", bf16, False), ("inexact", bf16, False)],
)
def test_arithmetic_is_narrowed_only_where_it_rounds_once(how, dtype, is_narrowed):
    args = empty(256), empty(256, dtype=dtype), empty(256), how
    result = run_tile_pass(narrow_arithmetic, text_before(narrow_arithmetic, in_float32, args))
    assert result.count("cast") == (0 if is_narrowed else 2 if how == "inexact" else 3)


# ---- Operands


def nibbles(words, order):
    return (words[:, :, None] >> 4 * order[None, None, :]) & 15


@ct.kernel
def packed_matmul(a, packed, zeros, scales, out, how: How):
    """The weights are 64 x 128 in each iteration."""
    acc, eight, half = ct.zeros((16, 128), ct.float32), ct.arange(8, dtype=ct.int32), a.dtype
    for k in range(a.shape[1] // 64):
        left = ct.load(a, (0, k), (16, 64))
        if how in ("gptq", "reversed"):
            order = eight if how == "gptq" else 7 - eight
            codes = nibbles(ct.load(packed, (k, 0), (8, 128)), order).permute((0, 2, 1)).reshape((64, 128))
            right = (codes - nibbles(ct.load(zeros, (k, 0), (1, 16)), eight).reshape((1, 128))).astype(half)
        elif how == "awq":
            codes = nibbles(ct.load(packed, (k, 0), (64, 16)), eight // 2 + eight % 2 * 4)
            groups = ct.load(zeros, (k, 0), (2, 16))
            zero = nibbles(groups, eight).reshape((2, 1, 128)).astype(half)
            right = (codes.reshape((2, 32, 128)).astype(half) - zero).reshape((64, 128))
        elif how == "fp4":
            flat = ct.load(packed, (0, k), (128, 32)).reshape((-1,))
            right = ct.unpack_from_bytes(flat, ct.float4_e2m1fn).reshape((128, 64)).astype(half).transpose()
            right *= ct.load(scales, (0, k), (128, 1)).transpose()
        elif how == "bytes":
            right = ct.load(packed, (k, 0), (64, 128)).astype(half)
        elif how == "bitcast":
            right = ct.unpack_from_bytes(ct.load(packed, (k, 0), (64, 256)).reshape((-1,)), half).reshape((64, 128))
        if how == "halves":
            both = ct.load(packed, (k, 0), (32, 128))
            part = ct.mma(ct.extract(left, (0, 0), (16, 32)), (both & 15).astype(half), ct.zeros((16, 128), ct.float32))
            acc += ct.mma(ct.extract(left, (0, 1), (16, 32)), (both >> 4).astype(half), part) * (k + 1)
        else:
            acc = ct.mma(left, right, acc)
    ct.store(out, (0, 0), acc)


PACKED = {
    "gptq": lambda: random_bits(24, 128, dtype=np.int32),
    "reversed": lambda: random_bits(24, 128, dtype=np.int32),
    "awq": lambda: random_bits(192, 16, dtype=np.int32),
    "fp4": lambda: random_bits(128, 96, dtype=np.uint8),
    "halves": lambda: random_bits(96, 128, dtype=np.uint8),
    "int8": lambda: random_bits(192, 128, dtype=np.int8),
    "fp8": lambda: whole_numbers(192, 128, dtype=ml_dtypes.float8_e4m3fn),
    "bitcast": lambda: whole_numbers(192, 128).view(np.uint8),
}


def packed_arguments(name):
    how = "bytes" if name in ("int8", "fp8") else name
    zeros, scales = random_bits(6, 16, dtype=np.int32), whole_numbers(128, 3)
    return whole_numbers(16, 192), PACKED[name](), zeros, scales, empty(16, 128, dtype=f32), how


def packed_case(name):
    """For the tests of optimisations."""
    *_, out, _ = args = packed_arguments(name)
    run("interp", packed_matmul, (1,), args)
    return packed_matmul, (1,), args, out, out.astype(np.float64), 0


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("place", HOPPER)
def test_a_packed_operand_gives_the_interpreters_sums(place, name):
    *_, out, _ = args = packed_arguments(name)
    assert_same_bits(place, packed_matmul, args, out)


@pytest.mark.parametrize("name", ["gptq", "awq"])
@pytest.mark.parametrize("place", ["sim sm_80", pytest.param("cuda sm_80", marks=pytest.mark.gpu)])
def test_mma_sync_takes_a_packed_right_operand_from_registers(place, name):
    *_, out, _ = args = packed_arguments(name)
    loop = operations(packed_matmul, args, For, Target(80))[0]
    assert not any(isinstance(op, g.Barrier) for op in loop.walk())
    assert_same_bits(place, packed_matmul, args, out)


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_operand_goes_from_its_stage_to_wgmma_in_whole_words(name):
    ops = list(operations(packed_matmul, packed_arguments(name), For)[0].walk())
    assert not any(isinstance(op, g.ToShared | g.Barrier | g.Mma | g.Extract) for op in ops)
    assert all(op.result in ops[-1].operands() for op in ops if isinstance(op, g.Load))  # only for the next iteration
    weights = [op.result for op in ops if isinstance(op, g.SharedLoad) and op.result.size > 32]
    assert all(words.dtype in (ct.uint16, ct.uint32) for words in weights)
    assert all(is_tile(op.a) == (name != "bitcast") for op in ops if isinstance(op, g.Wgmma))
    assert all(bool(op.tiling.order) == (name not in ("fp4", "bitcast")) for op in ops if isinstance(op, g.Wgmma))


@ct.kernel
def two_matmuls_in_float8(q, k, v, out):
    zeros = ct.zeros((64, 64), ct.float32)
    scores = ct.mma(ct.load(q, (0, 0), (64, 64)), ct.load(k, (0, 0), (64, 64)).transpose(), zeros)
    ct.store(out, (0, 0), ct.mma((scores % 8).astype(v.dtype), ct.load(v, (0, 0), (64, 64)).transpose(), zeros))


@pytest.mark.parametrize("place", HOPPER)
def test_an_accumulator_becomes_an_8_bit_operand_within_its_warps(place):
    q, k, v = (whole_numbers(64, 64 + 16 * i, dtype=ml_dtypes.float8_e4m3fn) for i in range(3))
    args = q, k, v, (out := empty(64, 64, dtype=f32))
    assert not operations(two_matmuls_in_float8, args, g.Barrier | g.ToShared)
    assert not any(op.scratch for op in operations(two_matmuls_in_float8, args, g.ConvertLayout))
    assert_same_bits(place, two_matmuls_in_float8, args, out)


@ct.kernel
def batched(a, b, out, doubles: ct.Constant[bool]):
    acc = ct.zeros((4, 64, 16), ct.float32)
    for k in range(a.shape[2] // 32):
        right = ct.load(b, (0, k, 0), (4, 32, 16))
        acc = ct.mma(ct.load(a, (0, 0, k), (4, 64, 32)), right * 2 if doubles else right, acc)
    ct.store(out, (0, 0, 0), acc)


@pytest.mark.parametrize("doubles", [False, True])
@pytest.mark.parametrize("place", HOPPER)
def test_a_batch_axis_keeps_wgmma(place, doubles):
    args = whole_numbers(4, 64, 64), whole_numbers(4, 64, 16), (out := empty(4, 64, 16, dtype=f32)), doubles
    assert [op.tiling.unit for op in operations(batched, args, g.Mma | g.Wgmma)] == [Unit.WGMMA]
    assert_same_bits(place, batched, args, out)


@ct.kernel
def expert_or_none(codes, scales, x, out, expert, steps):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(steps):
        own = scales.slice(0, 64 * expert, 64 * expert + 64)
        weights = ct.load(codes, (expert, k), (64, 64)).astype(x.dtype) * ct.load(own, (0, k), (64, 1))
        acc = ct.mma(weights, ct.load(x, (k, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)


def test_a_loop_that_never_runs_loads_nothing_from_a_slice():
    """Only the whole array's bounds are sure to be those of real memory."""
    codes, out = empty(64, 128, dtype=np.int8), normal(64, 64, dtype=np.float32)
    run("sim sm_90", expert_or_none, (1,), (codes, normal(64, 2), normal(128, 64), out, -1, 0))
    assert not out.any()


@ct.kernel
def decoded_by_arithmetic(x, packed, scales, out):
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(x.shape[1] // 128):
        both = ct.load(packed, (0, k), (128, 64))[:, :, None]
        codes = ct.cat((both & 15, both >> 4), 2).reshape((128, 4, 32)).astype(ct.int32)
        exponent, fraction = codes >> 1 & 3, (codes & 1).astype(ct.float32) / 2
        size = ct.where(exponent == 0, fraction, (1 + fraction) * ct.exp2((exponent - 1).astype(ct.float32)))
        weights = ct.where(codes > 7, -size, size) * ct.load(scales, (0, k), (128, 4))[:, :, None]
        acc = ct.mma(ct.load(x, (0, k), (128, 128)), weights.reshape((128, 128)).astype(x.dtype).transpose(), acc)
    ct.store(out, (0, 0), acc)


def test_a_long_decoding_keeps_wgmma_and_does_not_spill():
    args = empty(128, 256), empty(128, 128, dtype=np.uint8), empty(128, 8, dtype=f32), empty(128, 128, dtype=f32)
    assert operations(decoded_by_arithmetic, args, g.Wgmma)
    assert ct.explain(decoded_by_arithmetic, args, "sm_90").spill_bytes == 0
