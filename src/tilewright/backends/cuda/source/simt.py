"""Rules for the operations of `thread.simt`."""

import re
from collections.abc import Sequence

from tilewright.backends.cuda.source.memory import registers_of
from tilewright.backends.cuda.source.syntax import Register, asm, c_type, file_name
from tilewright.backends.cuda.source.vectors import Uniform, Vector
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, int32, uint64
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.ir.rules import Rules
from tilewright.thread import simt
from tilewright.thread.kernel import Kernel

rules = Rules(__name__)

_CPP_TYPES = {
    bool_: "bool",
    **{dtypes.signed(bits): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{dtypes.unsigned(bits): f"u{bits}" for bits in (8, 16, 32, 64)},
    dtypes.float16: "__half",
    dtypes.bfloat16: "__nv_bfloat16",
    dtypes.float32: "float",
    dtypes.tfloat32: "float",
    dtypes.float64: "double",
    dtypes.float8_e4m3fn: "__nv_fp8_e4m3",
    dtypes.float8_e5m2: "__nv_fp8_e5m2",
}
_RETYPE = "template <class To, class From> DEVICE To retype(From x) { To y; memcpy(&y, &x, sizeof y); return y; }"


def _output(out: Writer, dtype: DType) -> tuple[Vector, Register]:
    variable = out.declare(dtype, 1)
    return variable, Register(c_type(dtype), variable.element(0), "=")


# ---- Foreign code


def foreign_sources(kernel: Kernel) -> str:
    """The CUDA C++ that the kernel calls. It goes first, where none of the printer's names can disturb it."""
    calls = {op.source: op.function for op in kernel.body.walk() if isinstance(op, simt.Call)}
    sources = [f"#line 1 {file_name(f'<source of {name}>')}\n{source}\n" for source, name in calls.items()]
    return "".join(sources) + '#line 1 "kernel.cu"\n' * bool(sources)


@rules(simt.Ptx)
def _ptx(out: Writer, op: simt.Ptx) -> Sequence[Vector]:
    named = len(op.args) - op.updated
    results = [out.copy(out[initial], 1) for initial in op.args[named:]]
    results += [out.declare(result.dtype, 1) for result in op.results[op.updated :]]
    outputs = [Register(c_type(r.dtype), r.element(0), "+" if n < op.updated else "=") for n, r in enumerate(results)]
    code = re.sub(r"\$(\d+)", r"%\1", op.code.replace("%", "%%"))
    text = '"' + re.sub(r'["\\]', r"\\\g<0>", code).replace("\n", "\\n") + '"'
    operands = f"{', '.join(map(str, outputs))} : {', '.join(str(out.register(arg)) for arg in op.args[:named])}"
    out.line(f"asm({text} : {operands});" if op.pure else f'asm volatile({text} : {operands} : "memory");')
    return results


def _argument(out: Writer, value: Value, pointee: DType | None) -> str:
    text = out.scalar(value)
    if pointee is not None:
        space = "global" if value.dtype is uint64 else "shared"
        return f"({_CPP_TYPES.get(pointee, 'void')}*)__cvta_{space}_to_generic({text})"
    type = _CPP_TYPES.get(value.dtype, "u8")
    return f"retype<{type}>({text})" if type.startswith("__") else f"({type}){text}"


@rules(simt.Call)
def _call(out: Writer, op: simt.Call) -> Vector | None:
    out.helpers["retype"] = _RETYPE
    arguments = (_argument(out, arg, pointee) for arg, pointee in zip(op.args, op.pointees, strict=True))
    call = f"::{op.function}({', '.join(arguments)})"
    if not op.results:
        out.line(f"{call};")
        return None
    dtype = op.result.dtype
    return out.copy(Uniform(dtype, f"retype<{c_type(dtype)}, {_CPP_TYPES.get(dtype, 'u8')}>({call})"), 1)


# ---- Parts of a warp


@rules(simt.LaneShuffle)
def _lane_shuffle(out: Writer, op: simt.LaneShuffle) -> Vector:
    name = {"bfly": "_xor", "idx": "", "up": "_up", "down": "_down"}[op.mode]
    source = "(u32)" * (op.source.dtype.bytes < 4) + out.scalar(op.source)
    call = f"__shfl{name}_sync({out.scalar(op.mask)}, {source}, {out.scalar(op.lane)}, {op.width})"
    return out.copy(Uniform(op.result.dtype, call), 1)


@rules(simt.Ballot)
def _ballot(out: Writer, op: simt.Ballot) -> Vector:
    return out.copy(Uniform(int32, f"__ballot_sync({out.scalar(op.mask)}, {out.scalar(op.predicate)})"), 1)


@rules(simt.LaneSync)
def _lane_sync(out: Writer, op: simt.LaneSync) -> None:
    out.line(f"__syncwarp({out.scalar(op.mask)});")


# ---- Blocks and clusters


@rules(simt.BarrierCount)
def _barrier_count(out: Writer, op: simt.BarrierCount) -> Vector:
    (count, output), number = _output(out, int32), constant_of(op.id)
    threads = f" {op.threads}," * (op.threads < out.kernel.threads)
    template = f".reg .pred p; setp.ne.u32 p, $2, 0; bar.red.popc.u32 $0, $1,{threads} p"
    out.line(asm(template, output, out.register(op.id) if number is None else int(number), out.register(op.predicate)))
    return count


@rules(simt.BarrierAmong)
def _barrier_among(out: Writer, op: simt.BarrierAmong) -> None:
    number = constant_of(op.id)
    operands = out.register(op.id) if number is None else int(number), out.register(op.threads)
    out.line(asm(f"bar.{'sync' if op.wait else 'arrive'} $0, $1", *operands))


@rules(simt.ClusterArrive)
def _cluster_arrive(out: Writer, op: simt.ClusterArrive) -> None:
    out.line(asm(f"barrier.cluster.arrive{'.relaxed' * (not op.releases)}{'.aligned' * op.aligned}"))


@rules(simt.ClusterWait)
def _cluster_wait(out: Writer, op: simt.ClusterWait) -> None:
    out.line(asm(f"barrier.cluster.wait{'.aligned' * op.aligned}"))


@rules(simt.MapShared)
def _map_shared(out: Writer, op: simt.MapShared) -> Vector:
    address, output = _output(out, int32)
    operands = out.register(op.address), out.register(op.rank)
    out.line(asm("mapa.shared::cluster.u32 $0, $1, $2", output, *operands, volatile=False))
    return address


# ---- mbarriers


def _ordering(order: MemoryOrder, scope: MemoryScope) -> str:
    """Nothing for the default, which is all that sm_80 can spell."""
    if order is not MemoryOrder.RELAXED and scope is MemoryScope.BLOCK:
        return ""
    return f".{order.value}.{'cta' if scope is MemoryScope.BLOCK else 'cluster'}"


def _space(remote: bool) -> str:
    return ".shared::cluster.b64" if remote else ".shared.b64"


@rules(simt.MbarrierSetup)
def _mbarrier_setup(out: Writer, op: simt.MbarrierSetup) -> None:
    out.line(asm("mbarrier.init.shared.b64 [$0], $1", out.register(op.barrier), out.register(op.count)))


@rules(simt.MbarrierSignal)
def _mbarrier_signal(out: Writer, op: simt.MbarrierSignal) -> Vector | None:
    opcode = f"mbarrier.arrive{'_drop' * op.drop}{'.expect_tx' * bool(op.expect)}{_ordering(op.order, op.scope)}"
    operands = [out.register(value) for value in op.operands()]
    tail = "[$0], $1" if len(operands) > 1 else "[$0]"
    if not op.results:
        out.line(asm(f"{opcode}{_space(op.remote)} _, {tail}", *operands))
        return None
    state, output = _output(out, uint64)
    out.line(asm(f"{opcode}{_space(op.remote)} ${len(operands)}, {tail}", *operands, output))
    return state


@rules(simt.MbarrierTransact)
def _mbarrier_transact(out: Writer, op: simt.MbarrierTransact) -> None:
    opcode = f"mbarrier.{'complete' if op.complete else 'expect'}_tx{_ordering(MemoryOrder.RELAXED, op.scope)}"
    out.line(asm(f"{opcode}{_space(op.remote)} [$0], $1", out.register(op.barrier), out.register(op.bytes)))


@rules(simt.MbarrierTest)
def _mbarrier_test(out: Writer, op: simt.MbarrierTest) -> Vector:
    over, output = _output(out, int32)
    patient = op.patient and out.target.capability >= 90
    opcode = f"mbarrier.{'try' if patient else 'test'}_wait{'.parity' * (op.phase.dtype is int32)}"
    test = f"{opcode}{_ordering(op.order, op.scope)}.shared.b64 p, [$1], $2{', $3' * bool(patient and op.nanoseconds)}"
    out.line(asm(f".reg .pred p; {test}; selp.u32 $0, 1, 0, p", output, *map(out.register, op.operands())))
    return out.let(bool_, f"{over.element(0)} != 0")


# ---- Asynchronous copies


@rules(simt.TensorMulticast)
def _tensor_multicast(out: Writer, op: simt.TensorMulticast) -> None:
    opcode = f"cp.async.bulk.tensor.{len(op.coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    box = Register("u64", f"&map{op.map}"), [out.register(each) for each in op.coordinates]
    operands = out.register(op.shared), *box, out.register(op.barrier), out.register(op.blocks)
    out.line(asm(f"{opcode}.multicast::cluster [$0], [$1, $2], [$3], $4", *operands))


@rules(simt.TensorMapAddress)
def _tensor_map_address(out: Writer, op: simt.TensorMapAddress) -> Vector:
    return out.let(uint64, f"(u64)&map{op.map}")


@rules(simt.AsyncStore)
def _async_store(out: Writer, op: simt.AsyncStore) -> None:
    count = op.words.size
    words = registers_of(out[op.words], 0, count)
    opcode = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{f'.v{count}' * (count > 1)}.b32"
    operands = out.register(op.address), words if count > 1 else words[0], out.register(op.barrier)
    out.line(asm(f"{opcode} [$0], $1, [$2]", *operands))


# ---- Watching


@rules(simt.Clock)
def _clock(out: Writer, op: simt.Clock) -> Vector:
    cycles, output = _output(out, uint64)
    out.line(asm("mov.u64 $0, %clock64", output))
    return cycles


@rules(simt.CheckIndex)
def _check_index(out: Writer, op: simt.CheckIndex) -> None:
    """As in CUDA C++, a GPU takes the promise on trust."""
