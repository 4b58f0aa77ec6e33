"""Rules for loads, stores, atomics and asynchronous copies.

An access is one asm statement with its predicate inside, so it never splits a basic block.
Only the ordinary accesses of a handwritten kernel are left to C++.
"""

from tilewright.backends.cuda.source.arithmetic import float_formula, integer_formula
from tilewright.backends.cuda.source.casts import convert, narrowed, widened
from tilewright.backends.cuda.source.registers import reinterpret
from tilewright.backends.cuda.source.syntax import (
    Register,
    asm,
    c_type,
    from_bits,
    per_word,
    ptx_type,
    to_bits,
)
from tilewright.backends.cuda.source.vectors import Array, Index, Uniform, Vector, scaled
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import DType, bfloat16, bool_, float32, uint8, uint32, unsigned
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.core.target import Feature
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Value
from tilewright.ir.rules import Rules
from tilewright.thread import ops

rules = Rules(__name__)

_VECTOR_STEMS = {"u32": "uint", "u64": "ulonglong", "f32": "float", "f64": "double"}
_AXES = "xyzw"
_SCOPES = {MemoryScope.BLOCK: "cta", MemoryScope.CLUSTER: "cluster", MemoryScope.SYS: "sys"}


def _ordering(out: Writer, order: str, scope: MemoryScope) -> str:
    lacking = scope is MemoryScope.CLUSTER and out.target.capability < 90
    return f".{order}.{'gpu' if lacking else _SCOPES.get(scope, 'gpu')}"


def _multimem(out: Writer, op: ops.Store | ops.Atomic) -> str:
    if op.multicast and out.target.capability < 90:
        raise TileUnsupportedFeatureError(f"NVLink multicast needs sm_90 or later, not {out.target.name}", op.loc)
    return "multimem." * op.multicast


def _unit(dtype: DType, width: int) -> tuple[DType, int]:
    """The registers of one access: their type and their number. Narrow elements travel together."""
    size = dtype.bytes * width
    return (dtype, width) if dtype.bytes >= 4 else (unsigned(8 * min(size, 4)), max(size // 4, 1))


def _shape(unit: DType, count: int) -> str:
    return f"{f'.v{count}' * (count > 1)}.{'u' if unit.bytes < 4 else 'b'}{unit.bitwidth}"


def _to_units(out: Writer, data: Vector, unit: DType, size: int) -> Vector:
    if data.dtype is bool_ or data.dtype.bitwidth < 8:
        data = out.map(uint8, str, data)
    return data if data.dtype is unit else reinterpret(out, data, unit, size)


def _from_units(out: Writer, units: Vector, dtype: DType, size: int) -> Vector:
    if dtype is bool_ or dtype.bitwidth < 8:
        octets = _from_units(out, units, uint8, size)
        return convert(out, octets, bool_) if dtype is bool_ else out.map(dtype, "{} & 15".format, octets)
    return units if units.dtype is dtype else reinterpret(out, units, dtype, size)


def registers_of(vector: Vector, index: Index, count: int, access: str = "") -> list[Register]:
    """The `index`th group of `count` registers."""
    indices = [scaled(index, count, part) for part in range(count)]
    if per_word(vector.dtype) > 1:
        return [Register("u32", vector.word(each), access) for each in indices]
    return [Register(c_type(vector.dtype), vector.element(each), access) for each in indices]


def _data(registers: list[Register]) -> Register | list[Register]:
    return registers if len(registers) > 1 else registers[0]


def _may_move(out: Writer) -> bool:
    """Whether a load without effects is safe here. NVVM would hoist it out of a branch inside a loop."""
    kinds = [type(op) for op in out.enclosing]
    return not any(kind in (For, Loop) and If in kinds[at:] for at, kind in enumerate(kinds))


def _plain_place(out: Writer, op: ops.Load | ops.Store, unit: DType, count: int) -> str | None:
    """A user's ordinary access as C++, which NVVM can merge, hoist and give an addressing mode, as it cannot asm."""
    is_ordinary = op.order is MemoryOrder.WEAK and op.when is None and op.addresses.size == 1
    if not (out.kernel.handwritten and is_ordinary) or op.space is ops.Space.CLUSTER:
        return None
    type = f"{_VECTOR_STEMS[c_type(unit)]}{count}" if count > 1 else c_type(unit)
    address, first = out.scalar(op.addresses), out.kernel.body.ops[0]
    if op.space is ops.Space.SHARED and isinstance(first, ops.SharedBase):
        base = out.scalar(first.result)
        return f"*({type}*)((char*)__cvta_shared_to_generic({base}) + i32({address} - {base}))"
    return f"*({type}*)__cvta_{op.space.value}_to_generic({address})"


@rules(ops.Load)
def _load(out: Writer, op: ops.Load) -> Vector:
    dtype, size = op.result.dtype, op.result.size
    (unit, count), accesses = _unit(dtype, op.width), size // op.width
    if accesses == 1 and (place := _plain_place(out, op, unit, count)):
        units, loaded = out.declare(unit, count), out.fresh("loaded")
        out.line(f"const auto {loaded} = {place};")
        for part in range(count):
            out.line(f"{units.element(part)} = {loaded}{f'.{_AXES[part]}' * (count > 1)};")
        return _from_units(out, units, dtype, size)
    held = unit if unit.bytes >= 4 else uint32
    always = op.when is None or out.condition(op.when) is None
    if always:
        target = out.declare(held, accesses * count)
    else:
        fill = _to_units(out, out[op.fill], unit, accesses * count) if op.fill else Uniform.of(0, unit)
        target = out.copy(fill if held is unit else convert(out, fill, held), accesses * count)

    weak = op.order is MemoryOrder.WEAK
    # ptxas moves ld.global.nc above a wait for the kernel that writes the data.
    constant = weak and op.read_only and op.space is ops.Space.GLOBAL and ops.GridDependency not in out.kinds
    ordering = "" if weak else _ordering(out, "acquire" if op.order.acquires else "relaxed", op.scope)
    template = f"ld{ordering}.{op.space.value}{'.nc' * constant}{_shape(unit, count)} $0, [$1]"
    for i in out.each(accesses, size, braces=False):
        data = _data(registers_of(target, i, count, "=" if always else "+"))
        address, when = out.register(op.addresses, i), out.condition(op.when, i)
        out.line(asm(template, data, address, when=when, volatile=not (constant and _may_move(out))))
    return _from_units(out, target if held is unit else convert(out, target, unit), dtype, size)


@rules(ops.Store)
def _store(out: Writer, op: ops.Store) -> None:
    (unit, count), accesses = (
        _unit(op.values.dtype, op.width),
        max(op.addresses.size, op.values.size // op.width),
    )
    units = _to_units(out, out[op.values], unit, accesses * count)
    if accesses == 1 and (place := _plain_place(out, op, unit, count)):
        parts = ", ".join(units.element(part) for part in range(count))
        return out.line(f"{place} = {f'{{{parts}}}' if count > 1 else parts};")
    order = "release" if op.order.releases else "relaxed"
    ordering = "" if op.order is MemoryOrder.WEAK else _ordering(out, order, op.scope)
    template = f"{_multimem(out, op)}st{ordering}.{op.space.value}{_shape(unit, count)} [$0], $1"
    for i in out.each(accesses, accesses * op.width, braces=False):
        data = [Register(c_type(unit), units.element(scaled(i, count, part))) for part in range(count)]
        out.line(asm(template, out.register(op.addresses, i), _data(data), when=out.condition(op.when, i)))


@rules(ops.Prefetch)
def _prefetch(out: Writer, op: ops.Prefetch) -> None:
    for i in out.each(op.addresses.size, braces=False):
        out.line(asm("prefetch.global.L2 [$0]", out.register(op.addresses, i), when=out.condition(op.when, i)))


@rules(ops.LoadMatrix)
def _load_matrix(out: Writer, op: ops.LoadMatrix) -> Vector:
    words = out.declare(uint32, op.result.size)
    template = f"ldmatrix.sync.aligned.m8n8.x{op.count}{'.trans' * op.transposed}.shared.b16 $0, [$1]"
    for i in out.each(op.result.size // op.count, op.result.size, braces=False):
        out.line(asm(template, registers_of(words, i, op.count, "="), out.register(op.addresses, i)))
    return words


@rules(ops.StoreMatrix)
def _store_matrix(out: Writer, op: ops.StoreMatrix) -> None:
    template = f"stmatrix.sync.aligned.m8n8.x{op.count}{'.trans' * op.transposed}.shared.b16 [$0], $1"
    for i in out.each(op.addresses.size, op.addresses.size * op.count, braces=False):
        out.line(asm(template, out.register(op.addresses, i), registers_of(out[op.words], i, op.count)))


# ---- Atomics


def _native_atomic(out: Writer, function: str, dtype: DType) -> str | None:
    """The operation and type of the `atom` that does this, if there is one."""
    if function == "cas":
        return f"cas.b{dtype.bitwidth}" if dtype.bitwidth >= 16 else None
    if function == "add" and dtype.is_float and dtype.bitwidth == 16:
        return None if dtype is bfloat16 and out.target.capability < 90 else f"add.noftz.{dtype.short}"
    if dtype.bitwidth < 32 or (dtype.is_float and function in ("min", "max")):
        return None
    if function in ("add", "inc", "dec"):
        return f"{function}.{c_type(dtype)}"
    if function in ("min", "max"):
        return f"{function}.{ptx_type(dtype)}"
    return f"{'exch' if function == 'xchg' else function}.b{dtype.bitwidth}"


@rules(ops.Atomic)
def _atomic(out: Writer, op: ops.Atomic) -> Vector | None:
    dtype, count = op.update.dtype, max(op.addresses.size, op.update.size)
    native = _native_atomic(out, op.function, dtype)
    order = "relaxed" if op.order is MemoryOrder.WEAK else op.order.value
    prefix = f"{_ordering(out, order, op.scope)}.{op.space.value}"
    reduces = native and not op.results and not op.order.acquires and op.function not in ("cas", "xchg")
    if op.width > 1:
        return _vector_sum(out, op, prefix, bool(reduces))
    olds = out.declare(dtype, count) if op.results else None
    for i in out.each(count):
        operands = [out.register(value, i) for value in (op.addresses, op.expected, op.update) if value]
        when = out.condition(op.when, i)
        if reduces:
            out.line(asm(f"{_multimem(out, op)}red{prefix}.{native} [$0], $1", *operands, when=when))
            continue
        old = out.fresh("old")
        out.line(f"{c_type(dtype)} {old} = {operands[1].text if op.expected else 0};")
        if native:
            template = f"atom{prefix}.{native} $0, [$1], $2{', $3' * bool(op.expected)}"
            out.line(asm(template, Register(c_type(dtype), old, "+"), *operands, when=when))
        else:
            with out.nested(f"if ({when or 'true'})"):
                _compare_and_swap(out, op, prefix, old, *operands)
        if olds:
            out.line(olds.put(i, old) if isinstance(olds, Array) else f"{olds.text} = {old};")
    return olds


def _vector_sum(out: Writer, op: ops.Atomic, prefix: str, reduces: bool) -> Vector | None:
    """16-bit elements travel in pairs."""
    dtype, accesses = op.update.dtype, max(op.addresses.size, op.update.size // op.width)
    unit, count = _unit(dtype, op.width)
    vector = f".v{count}" * (count > 1)
    opcode = f"{prefix}.add{vector}.f32" if dtype is float32 else f"{prefix}.add.noftz{vector}.{dtype.short}x2"
    updates = _to_units(out, out[op.update], unit, accesses * count)
    olds = None if reduces else out.copy(Uniform.of(0, unit), accesses * count)
    for i in out.each(accesses, accesses * op.width, braces=False):
        operands, when = (
            (out.register(op.addresses, i), _data(registers_of(updates, i, count))),
            out.condition(op.when, i),
        )
        if olds is None:
            out.line(asm(f"red{opcode} [$0], $1", *operands, when=when))
        else:
            out.line(asm(f"atom{opcode} $0, [$1], $2", _data(registers_of(olds, i, count, "+")), *operands, when=when))
    return _from_units(out, olds, dtype, accesses * op.width) if olds and op.results else None


def _compare_and_swap(out: Writer, op: ops.Atomic, prefix: str, old: str, at: Register, *args: Register) -> None:
    """Any atomic, as a loop on the 32- or 64-bit word that holds the element."""
    dtype = op.update.dtype
    size = max(dtype.bytes, 4)
    word, type = f"u{8 * size}", c_type(dtype)
    out.line(f"const u32 shift = {at.text} % {size} * 8;")
    out.line(f"{word} assumed, seen = 0;")
    with out.nested("do"):
        out.line("assumed = seen;")
        out.line(f"{old} = {from_bits(dtype, 'assumed >> shift')};")
        out.line(f"const {type} next = {_updated(out, op.function, dtype, old, *(arg.text for arg in args))};")
        change = f"{word}({to_bits(dtype, old)} ^ {to_bits(dtype, 'next')}) << shift"
        registers = Register(at.type, f"{at.text} - shift / 8"), Register(word, "assumed")
        template = f"atom{prefix}.cas.b{8 * size} $0, [$1], $2, $3"
        out.line(asm(template, Register(word, "seen", "="), *registers, Register(word, f"assumed ^ {change}")))
    out.line("while (seen != assumed);")


def _updated(out: Writer, function: str, dtype: DType, old: str, *args: str) -> str:
    if function == "xchg":
        return args[0]
    if function == "cas":
        return f"{old} == {args[0]} ? {args[1]} : {old}"
    if not dtype.is_float:
        return integer_formula(function, dtype, None, old, *args)
    if dtype.bitwidth >= 32:
        return float_formula(out, function, dtype, None, False, old, *args)
    wide = [widened(out, each, dtype) for each in (old, *args)]
    return narrowed(out, float_formula(out, function, float32, None, False, *wide), dtype)


# ---- Asynchronous copies


@rules(ops.AsyncCopy)
def _async_copy(out: Writer, op: ops.AsyncCopy) -> None:
    template = f"cp.async.{'cg' if op.bytes == 16 else 'ca'}.shared.global [$0], [$1], {op.bytes}"
    for i in out.each(max(op.shared.size, op.addresses.size), braces=False):
        operands = [out.register(op.shared, i), out.register(op.addresses, i)]
        if valid := out.condition(op.valid, i):
            operands.append(Register("u32", f"{valid} ? {op.bytes} : 0"))
        out.line(asm(template + ", $2" * bool(valid), *operands, when=out.condition(op.when, i)))


@rules(ops.AsyncArrive)
def _async_arrive(out: Writer, op: ops.AsyncArrive) -> None:
    out.line(asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0]", out.register(op.barrier)))


@rules(ops.AsyncCommit)
def _async_commit(out: Writer, op: ops.AsyncCommit) -> None:
    out.line(asm(f"cp.async{'.bulk' * op.bulk}.commit_group"))


@rules(ops.AsyncWait)
def _async_wait(out: Writer, op: ops.AsyncWait) -> None:
    out.line(asm(f"cp.async{'.bulk' * op.bulk}.wait_group{'.read' * (op.bulk and op.reads)} {op.pending}"))


def _box(out: Writer, map: int, coordinates: tuple[Value, ...]) -> tuple[Register, list[Register]]:
    return Register("u64", f"&map{map}"), [out.register(each) for each in coordinates]


@rules(ops.TensorLoad)
def _tensor_load(out: Writer, op: ops.TensorLoad) -> None:
    # Without multicast in hardware, a destination that might be another block's costs a call to a slow routine.
    space = "cluster" if op.multicast or out.target.has(Feature.MULTICAST) else "cta"
    opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands = out.register(op.shared), *_box(out, op.map, op.coordinates), out.register(op.barrier)
    if op.multicast:
        mask = Register("u16", f"u16({op.multicast:#b})")
        out.line(asm(f"{opcode}.multicast::cluster [$0], [$1, $2], [$3], $4", *operands, mask))
    elif op.evict_first:
        policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        out.line(asm(f"{policy} {opcode}.L2::cache_hint [$0], [$1, $2], [$3], policy", *operands))
    else:
        out.line(asm(f"{opcode} [$0], [$1, $2], [$3]", *operands))


@rules(ops.TensorStore)
def _tensor_store(out: Writer, op: ops.TensorStore) -> None:
    form = f"async.bulk.tensor.{len(op.coordinates)}d.global.shared::cta"
    opcode = f"cp.reduce.{form}.{op.reduction}.tile.bulk_group" if op.reduction else f"cp.{form}.bulk_group"
    out.line(asm(f"{opcode} [$0, $1], [$2]", *_box(out, op.map, op.coordinates), out.register(op.shared)))
