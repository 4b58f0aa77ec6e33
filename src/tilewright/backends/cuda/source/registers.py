"""Rules for operations that only name, rearrange or hold registers."""

from functools import partial

from tilewright.backends.cuda.source.syntax import Register, asm, c_type
from tilewright.backends.cuda.source.vectors import (
    Array,
    Picked,
    Reinterpreted,
    Table,
    Uniform,
    Vector,
    linear,
)
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import DType, int32, uint32
from tilewright.ir import arith
from tilewright.ir.rules import Rules
from tilewright.thread import ops

rules = Rules(__name__)

_BUILT_IN = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}


@rules(arith.Constant)
def _constant(out: Writer, op: arith.Constant) -> Vector:
    return Uniform.of(op.value, op.result.dtype)


@rules(ops.Special)
def _special(out: Writer, op: ops.Special) -> Vector:
    return out.let(int32, special(out, op.name))


def special(out: Writer, register: str) -> str:
    """Where CUDA C++ has a name for the register, NVVM knows its range."""
    if register in out.specials:
        return out.specials[register]
    family, _, axis = register.partition(".")
    if family in _BUILT_IN:
        return f"{_BUILT_IN[family]}.{axis}"
    name = f"read_{register.replace('.', '_')}"
    statement = asm(f"mov.u32 $0, %{register}", Register("u32", "r", "="), volatile=False)
    out.helpers[name] = f"DEVICE u32 {name}() {{ u32 r; {statement} return r; }}"
    return f"{name}()"


@rules(ops.SharedBase)
def _shared_base(out: Writer, op: ops.SharedBase) -> Vector:
    base = "__cvta_generic_to_shared(shared_memory)"
    if out.kernel.handwritten:  # Seen as a constant, it would be worked out afresh under each branch that uses it.
        base = out.instruction("mov.b32", "u32", "u32", base)
    return out.let(int32, base)


@rules(ops.Linear)
def _linear(out: Writer, op: ops.Linear) -> Vector:
    return Table(0, op.bases) if any(op.bases) else Uniform.of(0, int32)


@rules(ops.Pick)
def _pick(out: Writer, op: ops.Pick) -> Vector:
    source, start, bases = out[op.source], op.start, op.bases
    if isinstance(source, Uniform):
        return source
    if not any(bases):
        return out.extract(source, start)
    if isinstance(source, Table | Picked):
        start = int(linear(start, source.start, source.bases))
        bases = tuple(int(linear(base, 0, source.bases)) for base in bases)
        return Table(start, bases) if isinstance(source, Table) else Picked(source.source, start, bases)
    if isinstance(source, Reinterpreted) and not isinstance(source.source, Array):
        source = out.copy(source, source.size)  # or formulas would grow with each level
    return Picked(source, start, bases)


@rules(ops.Concat)
def _concat(out: Writer, op: ops.Concat) -> Vector:
    whole, offset = out.declare(op.result.dtype, op.result.size), 0
    for part in op.parts:
        out.assign(whole, out[part], offset, part.size)
        offset += part.size
    return whole


@rules(arith.Bitcast)
def _bitcast(out: Writer, op: arith.Bitcast) -> Vector:
    return reinterpret(out, out[op.source], op.result.dtype, op.result.size)


def reinterpret(out: Writer, source: Vector, dtype: DType, size: int) -> Vector:
    if source.dtype.bitwidth == dtype.bitwidth and (dtype.bytes >= 4 or source.size == 1):
        return out.map(dtype, lambda x: Reinterpreted(Uniform(source.dtype, x), dtype, 1).element(0), source)
    view = Reinterpreted(source, dtype, size)
    copies = isinstance(source, Uniform) and dtype.bitwidth > source.dtype.bitwidth
    return out.extract(view, 0) if size == 1 or copies else view


@rules(ops.PermuteBytes)
def _permute_bytes(out: Writer, op: ops.PermuteBytes) -> Vector:
    return out.map(uint32, partial(out.instruction, "prmt.b32", "u32", "u32"), *(out[each] for each in op.operands()))


@rules(ops.FunnelShift)
def _funnel_shift(out: Writer, op: ops.FunnelShift) -> Vector:
    instruction = partial(out.instruction, f"shf.r.{'clamp' if op.clamped else 'wrap'}.b32", "u32", "u32")
    return out.map(uint32, instruction, *(out[each] for each in op.operands()))


@rules(ops.Lop3)
def _lop3(out: Writer, op: ops.Lop3) -> Vector:
    """From C++'s operators, ptxas makes two instructions if two operands are constants."""
    name, inputs = f"lop3_{op.table:02x}", [Register("u32", letter) for letter in "abc"]
    statement = asm("lop3.b32 $0, $1, $2, $3, $4", Register("u32", "r", "="), *inputs, op.table, volatile=False)
    out.helpers[name] = f"DEVICE u32 {name}(u32 a, u32 b, u32 c) {{ u32 r; {statement} return r; }}"
    return out.map(uint32, f"{name}({{}}, {{}}, {{}})".format, *(out[each] for each in op.operands()))


@rules(ops.Variable)
def _variable(out: Writer, op: ops.Variable) -> Vector:
    variable = out.declare(op.result.dtype, op.result.size)
    if isinstance(variable, Array) and variable.packed:  # Setting an element reads its word.
        out.assign(variable, Uniform(variable.dtype, f"{c_type(variable.dtype)}(0)"))
    return variable


@rules(ops.Get)
def _get(out: Writer, op: ops.Get) -> Vector:
    variable = out[op.variable]
    if op.index is None:
        return out.copy(variable, variable.size)
    return out.extract(variable, out.scalar(op.index))


@rules(ops.Set)
def _set(out: Writer, op: ops.Set) -> None:
    variable = out[op.variable]
    assert isinstance(variable, Array | Uniform)
    if op.index is None or isinstance(variable, Uniform):
        out.assign(variable, out[op.value])
    elif variable.packed:
        out.line(f"{variable.name}.set({out.scalar(op.index)}, {out.scalar(op.value)});")
    else:
        out.line(variable.put(out.scalar(op.index), out.scalar(op.value)))
