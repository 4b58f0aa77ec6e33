"""Rules for mma.sync and wgmma."""

import textwrap
from collections.abc import Sequence

from tilewright.backends.cuda.source.memory import registers_of
from tilewright.backends.cuda.source.registers import special
from tilewright.backends.cuda.source.syntax import Register, asm, c_type, per_word, ptx_type
from tilewright.backends.cuda.source.vectors import Array, Vector
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import DType, float8_e4m3fn, float8_e8m0fnu, float32, uint64
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Values
from tilewright.ir.rules import Rules
from tilewright.thread import ops

rules = Rules(__name__)

_NATIVE_FLOAT8 = (89, 120, 121)  # the capabilities whose mma.sync multiplies it
_SCALED_KINDS = {1: "mxf8f6f4", 2: "mxf4", 4: "mxf4nvf4"}  # by the scales of a row
_SCALE_TYPES = {float8_e8m0fnu: "ue8m0", float8_e4m3fn: "ue4m3"}


def _fragment(vector: Vector, size: int, access: str = "") -> list[Register]:
    return registers_of(vector, 0, size // per_word(vector.dtype), access)


def _factor(vector: Vector, size: int) -> list[Register]:
    """A factor's registers. Those of tfloat32 are untyped."""
    if vector.dtype.bytes == 4:
        return [Register("u32", vector.word(index)) for index in range(size)]
    return _fragment(vector, size)


def _types(*dtypes: DType) -> str:
    return ".".join(map(ptx_type, dtypes))


@rules(ops.Mma)
def _mma(out: Writer, op: ops.Mma) -> Vector:
    (m, n, k), acc = op.shape, op.acc.dtype
    result = out.declare(acc, op.result.size)
    opcode = f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{_types(acc, op.a.dtype, op.b.dtype, acc)}"
    a, b = _factor(out[op.a], m * k // 32), _factor(out[op.b], k * n // 32)
    if op.a.dtype.is_float and op.a.dtype.bytes == 1 and out.target.capability not in _NATIVE_FLOAT8:
        a, b = _hidden_from_ptxas(out, a), _hidden_from_ptxas(out, b)
    operands = _fragment(result, result.size, "="), a, b, _fragment(out[op.acc], result.size)
    out.line(asm(f"{opcode} $0, $1, $2, $3", *operands))
    return result


def _hidden_from_ptxas(out: Writer, registers: list[Register]) -> list[Register]:
    """The same words, by way of a zero that is not known until the kernel runs.

    Where mma.sync has no float8, ptxas converts the factors to float16. If it knows a word, version 13.0 converts
    the wrong number in place of the upper half: for a word of zeros, 0x20.
    """
    zero = f"({special(out, 'nsmid')} >> 31)"
    return [Register("u32", f"({register.text}) ^ {zero}") for register in registers]


@rules(ops.ScaledMma)
def _scaled_mma(out: Writer, op: ops.ScaledMma) -> Vector:
    result = out.declare(float32, op.result.size)
    shape, scale_type = f"m16n8k{256 // op.dtype.bitwidth}", _SCALE_TYPES[op.scale_dtype]
    scaling = f"kind::{_SCALED_KINDS[op.count]}.block_scale.scale_vec::{op.count}X"
    opcode = f"mma.sync.aligned.{shape}.row.col.{scaling}.{_types(float32, op.dtype, op.dtype, float32)}.{scale_type}"
    a, b = (_factor(out[each], each.size) for each in (op.a, op.b))
    a_scale, b_scale = (Register("u32", out.scalar(each)) for each in (op.a_scale, op.b_scale))
    operands = _fragment(result, result.size, "="), a, b, _fragment(out[op.acc], result.size), a_scale, b_scale
    out.line(asm(f"{opcode} $0, $1, $2, $3, $4, {{0, 0}}, $5, {{0, 0}}", *operands))
    return result


@rules(ops.Wgmma)
def _wgmma(out: Writer, op: ops.Wgmma) -> Vector:
    dtype, size = op.result.dtype, op.result.size
    overwrites = constant_of(op.accumulate) is False
    acc = out.declare(dtype, size) if overwrites else out.take(op.acc, size)
    assert isinstance(acc, Array)
    a = [out.scalar(op.a)] if op.a.dtype is uint64 else [out[op.a].element(index) for index in range(4)]
    arguments = f"{acc.name}{'.word' * acc.packed}", *a, out.scalar(op.b), out.scalar(op.accumulate)
    out.line(f"{_wgmma_helper(out, op)}({', '.join(arguments)});")
    return acc


def _wgmma_helper(out: Writer, op: ops.Wgmma) -> str:
    """Defines a function for this form of the instruction, and returns its name."""
    dtype, size, shared = op.result.dtype, op.result.size, op.a.dtype is uint64
    form = f"m64n{2 * size}k{32 // op.a_dtype.bytes}.{_types(dtype, op.a_dtype, op.b_dtype)}"
    transposes = [op.a_transposed] * shared + [op.b_transposed] if op.a_dtype.bytes == 2 else []
    name = f"wgmma_{form.replace('.', '_')}_{'s' if shared else 'r'}{''.join('nt'[each] for each in transposes)}"
    if name not in out.helpers:
        type, count = "u32" if per_word(dtype) > 1 else c_type(dtype), size // per_word(dtype)
        acc = [Register(type, f"d[{index}]", "+") for index in range(count)]
        a = [Register("u64", "a")] if shared else [Register("u32", f"a{index}") for index in range(4)]
        inputs = [*a, Register("u64", "b"), Register("bool", "accumulate")]
        immediates = "".join(f", {int(each)}" for each in [1, 1] * dtype.is_float + transposes)
        instruction = f"wgmma.mma_async.sync.aligned.{form} $0, $1, $2, p{immediates}"
        template = f".reg .pred p; setp.ne.u32 p, $3, 0; {instruction}"
        code, _, operands = asm(template, acc, a[0] if shared else a, *inputs[-2:]).partition('" :')
        lines = [f'{line}"' for line in textwrap.wrap(code, 100, subsequent_indent='" ')]
        lines += textwrap.wrap(f":{operands}", 100, break_long_words=False)
        parameters = ", ".join([f"{type} (&d)[{count}]", *(f"{each.type} {each.text}" for each in inputs)])
        out.helpers[name] = f"DEVICE void {name}({parameters}) {{\n    " + "\n        ".join(lines) + "\n}"
    return name


def _pin(out: Writer, vectors: Sequence[Vector]) -> None:
    """Keeps NVVM from moving what computes or reads these registers across this point."""
    for vector in vectors:
        for i in out.each(-(-vector.size // per_word(vector.dtype)), braces=False):
            out.line(f'asm volatile("" : {registers_of(vector, i, 1, "+")[0]} :: "memory");')


def _taken(out: Writer, values: Values, results: Values) -> Sequence[Vector]:
    return [out.take(value, result.size) for value, result in zip(values, results)]


@rules(ops.WgmmaFence)
def _wgmma_fence(out: Writer, op: ops.WgmmaFence) -> Sequence[Vector]:
    results = _taken(out, op.values, op.results)
    _pin(out, results)
    out.line(asm("wgmma.fence.sync.aligned"))
    return results


@rules(ops.WgmmaCommit)
def _wgmma_commit(out: Writer, op: ops.WgmmaCommit) -> None:
    out.line(asm("wgmma.commit_group.sync.aligned"))


@rules(ops.WgmmaWait)
def _wgmma_wait(out: Writer, op: ops.WgmmaWait) -> Sequence[Vector]:
    if op.stays:
        out.line("end_basic_block();")
    out.line(asm(f"wgmma.wait_group.sync.aligned {op.pending}"))
    results = _taken(out, op.values, op.results)
    _pin(out, results)
    return results
