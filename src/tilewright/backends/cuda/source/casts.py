"""Rules for conversions by value. Each rounds once, as `ir.numerics.cast` does."""

from functools import partial

from tilewright.backends.cuda.source.syntax import c_type, literal, per_word, ptx_type, signed
from tilewright.backends.cuda.source.vectors import Vector, scaled
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, tfloat32
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Cast
from tilewright.ir.rules import Rules

rules = Rules(__name__)

RN, RZ, RM, RP, RA = RoundingMode.RN, RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP, RoundingMode.RA
E4M3, E5M2, E8M0 = dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float8_e8m0fnu

_FORMATS = {
    float16: "Format<10, -14, 0x7bff, 0x7fff, 0x8000>",
    bfloat16: "Format<7, -126, 0x7f7f, 0x7fff, 0x8000>",
    tfloat32: "Format<10, -126, 0x3fbff, 0x3fe00, 0x40000>",
    E4M3: "Format<3, -6, 0x7e, 0x7f, 0x80>",
    E5M2: "Format<2, -14, 0x7b, 0x7f, 0x80>",
    dtypes.float8_e5m3fnu: "Format<3, -14, 0xfe, 0xff, 0>",
    dtypes.float4_e2m1fn: "Format<1, 0, 0x7, 0x7, 0x8>",
}


@rules(Cast)
def _cast(out: Writer, op: Cast) -> Vector:
    source, dtype = out[op.source], op.result.dtype
    return out.map(dtype, str, source) if source.dtype is dtype else convert(out, source, dtype, op.rounding)


def convert(out: Writer, source: Vector, dtype: DType, rounding: RoundingMode | None = None) -> Vector:
    if dtype is float16 and (halves := _exact_halves(out, source)):
        return halves
    if source.dtype.is_float and source.dtype not in (float32, float64):
        source = _widen(out, source)
    elif dtype.is_float and dtype is not float64 and source.dtype.is_integer and source.dtype.bitwidth <= 16:
        source = out.map(float32, partial(_small_to_float, source.dtype), source)
    old = source.dtype
    if dtype is bool_:
        return out.map(dtype, lambda x: f"{x} != 0", source)
    if not dtype.is_float and not old.is_float:
        return out.map(dtype, lambda x: signed(old, x), source)
    mode = RZ if rounding is RoundingMode.RZI else rounding if rounding in (RZ, RM, RP, RA, RN) else None
    if not dtype.is_float:
        return out.map(dtype, lambda x: _to_integer(out, x, old, dtype, mode or RZ), source)
    mode = mode or RN
    if dtype in (float32, float64):
        return source if old is dtype else out.map(dtype, lambda x: _to_wide(out, x, old, dtype, mode), source)
    if old is not float32:
        exact = old is bool_ or (old.is_integer and dtype not in (bfloat16, tfloat32, E8M0))
        formula = (lambda x: f"(f32){signed(old, x)}") if exact else (lambda x: _to_odd(out, x, old, float32))
        source = out.map(float32, formula, source)
    return _narrow(out, source, dtype, mode)


def _exact_halves(out: Writer, source: Vector) -> Vector | None:
    """Bytes as float16, two at a time."""
    old = source.dtype
    if old.bitwidth != 8 or not out.in_words(old, source.size):
        return None
    word = source.word("(i / 2)")
    if old is E4M3 and out.target.has_fp8:
        pair = out.instruction("cvt.rn.f16x2.e4m3x2", "u32", "u16", f"{word} >> i % 2 * 16")
    elif old.is_integer:  # A byte fits the fraction of 1024.0.
        bias = -old.limits[0]
        biased = f"__byte_perm({word} ^ {bias * 0x01010101:#x}u, 0x64, 0x4140 + i % 2 * 0x202)"
        pair = out.instruction("sub.f16x2", "u32", "u32", biased, f"{(0x6400 + bias) * 0x10001:#x}u")
    else:
        return None
    return out.generate_words(float16, source.size, pair)


def _small_to_float(old: DType, x: str) -> str:
    """Through the fraction of 2**23, which is four times as fast as the conversion instruction."""
    bias = -old.limits[0]
    return f"as_f32({x} ^ {0x4B000000 + bias:#x}u) - {2**23 + bias}.0f"


def _to_integer(out: Writer, x: str, old: DType, dtype: DType, mode: RoundingMode) -> str:
    wide = dtype if dtype.bitwidth >= 32 else dtypes.int32
    opcode = f"cvt.{'rz' if mode is RA else mode.name.lower()}i.{ptx_type(wide)}.{old.short}"
    whole = out.instruction(opcode, c_type(wide), old.short, f"round({x})" if mode is RA else x)
    if wide is not dtype:
        whole = "min(max((i32){}, {}), {})".format(whole, *dtype.limits)
    return whole if old is float32 and wide.bitwidth == 32 else f"{x} != {x} ? 0 : {whole}"


def _to_wide(out: Writer, x: str, old: DType, dtype: DType, mode: RoundingMode) -> str:
    """A conversion to float32 or float64."""
    exact = old.bitwidth <= (32 if dtype is float64 else 16)
    if exact or mode is RN or (mode is RA and dtype is float64):
        return f"({dtype.short}){signed(old, x)}"
    if mode is RA:
        return f"nearest_away({_to_odd(out, x, old, float64) if old.is_integer else x})"
    return out.instruction(f"cvt.{mode.name.lower()}.{dtype.short}.{ptx_type(old)}", dtype.short, c_type(old), x)


def _to_odd(out: Writer, x: str, old: DType, dtype: DType) -> str:
    return f"odd({_to_wide(out, x, old, dtype, RM)}, {_to_wide(out, x, old, dtype, RP)})"


def _widen(out: Writer, source: Vector) -> Vector:
    """Any narrower float as float32, which is exact."""
    dtype = source.dtype
    if dtype is E4M3 and out.target.has_fp8:
        alone = partial(out.instruction, "cvt.rn.f16x2.e4m3x2", "u32", "u16")
        return _widen(out, _exact_halves(out, source) or out.map(float16, alone, source))
    return out.map(float32, lambda x: widened(out, x, dtype), source)


def widened(out: Writer, x: str, dtype: DType) -> str:
    if dtype is tfloat32:
        return x
    if dtype is bfloat16:
        return f"as_f32((u32){x} << 16)"
    if dtype in (float16, E5M2):
        return out.instruction("cvt.f32.f16", "f32", "u16", x if dtype is float16 else f"{x} << 8")
    return f"decode_e8m0({x})" if dtype is E8M0 else f"{_FORMATS[dtype]}::decode({x})"


def _pair_opcode(out: Writer, dtype: DType, mode: RoundingMode) -> str | None:
    if dtype in (float16, bfloat16) and mode in (RN, RZ) and out.target.capability >= 80:
        return f"cvt.{mode.name.lower()}.{dtype.short}x2.f32"
    if dtype in (E4M3, E5M2) and mode is RN and out.target.has_fp8:
        return f"cvt.rn.satfinite.{dtype.short}x2.f32"
    return None


def _narrow(out: Writer, source: Vector, dtype: DType, mode: RoundingMode) -> Vector:
    opcode = _pair_opcode(out, dtype, mode)
    if not (opcode and out.in_words(dtype, source.size)):
        return out.map(dtype, lambda x: narrowed(out, x, dtype, mode), source)
    count = per_word(dtype)
    elements = [source.element(scaled("i", count, part)) for part in range(count)]
    both = f"u{2 * dtype.bitwidth}"
    pairs = [out.instruction(opcode, both, "f32", high, low) for low, high in zip(elements[::2], elements[1::2])]
    return out.generate_words(dtype, source.size, pairs[0] if count == 2 else f"pack({', '.join(pairs)})")


def narrowed(out: Writer, x: str, dtype: DType, mode: RoundingMode = RN) -> str:
    """One float32 as a narrower float."""
    capability, suffix = out.target.capability, mode.name.lower()
    if dtype is float16 and mode is not RA:
        return out.instruction(f"cvt.{suffix}.f16.f32", "u16", "f32", x)
    if opcode := _pair_opcode(out, dtype, mode):
        return out.instruction(opcode, f"u{2 * dtype.bitwidth}", "f32", literal(0, float32), x)
    if dtype is tfloat32 and mode is RN:
        native = capability >= 90
        return f"as_f32({out.instruction('cvt.rn.tf32.f32', 'u32', 'f32', x)})" if native else f"nearest_tf32({x})"
    if dtype is E8M0:
        return f"encode_e8m0<{mode.name}>({x})"
    code = f"{_FORMATS[dtype]}::encode<{mode.name}, {literal(dtype.bitwidth < 16, bool_)}>({x})"
    return f"as_f32({code} << 13)" if dtype is tfloat32 else code
