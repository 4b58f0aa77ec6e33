"""Rules for what threads say to each other, to the hardware and to the user."""

from tilewright.backends.cuda.source.registers import special
from tilewright.backends.cuda.source.syntax import Register, asm, c_type, string
from tilewright.backends.cuda.source.vectors import Uniform, Vector
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import bool_
from tilewright.ir.arith import constant_of
from tilewright.ir.rules import Rules
from tilewright.thread import ops

rules = Rules(__name__)

_SHUFFLES = {
    "bfly": "__shfl_xor_sync",
    "idx": "__shfl_sync",
    "up": "__shfl_up_sync",
    "down": "__shfl_down_sync",
}

# How often the watchdog lets a wait poll. A try_wait sleeps between polls and a test_wait does not.
_MOST_POLLS = {"try_wait": 1 << 20, "test_wait": 1 << 27}

# Before sm_90, ptxas takes time that grows as the cube of the shuffles in a basic block, so a branch ends long ones.
_MOST_SHUFFLES = 256


@rules(ops.Shuffle)
def _shuffle(out: Writer, op: ops.Shuffle) -> Vector:
    source, lane, dtype = out[op.source], out[op.lane], op.result.dtype
    earlier, out.shuffles = out.shuffles, out.shuffles + op.result.size
    if earlier // _MOST_SHUFFLES < out.shuffles // _MOST_SHUFFLES and out.target.capability < 90:
        out.line(f"if ({special(out, 'nsmid')} == ~{out.shuffles}u) __trap();")  # never, and unlike the last test

    def shuffled(x: str, to: str) -> str:
        return f"{_SHUFFLES[op.mode]}(~0u, {'(u32)' * (dtype.bytes < 4)}{x}, {to})"

    if isinstance(lane, Uniform) and out.in_words(dtype, source.size):
        return out.map_words(dtype, source.size, lambda word: shuffled(word, lane.text), source)
    return out.map(dtype, shuffled, source, lane)


@rules(ops.Elect)
def _elect(out: Writer, op: ops.Elect) -> Vector:
    return out.let(bool_, "elect()" if out.target.capability >= 90 else f"{special(out, 'laneid')} == 0")


@rules(ops.WarpSync)
def _warp_sync(out: Writer, op: ops.WarpSync) -> None:
    out.line("__syncwarp();")


@rules(ops.Barrier)
def _barrier(out: Writer, op: ops.Barrier) -> None:
    number = constant_of(op.id)
    whole_block = op.wait and op.threads >= out.kernel.threads
    template = f"bar.{'sync' if op.wait else 'arrive'} $0{f', {op.threads}' * (not whole_block)}"
    out.line(asm(template, out.register(op.id) if number is None else int(number)))


@rules(ops.ClusterSync)
def _cluster_sync(out: Writer, op: ops.ClusterSync) -> None:
    out.line(asm("barrier.cluster.arrive; barrier.cluster.wait"))


@rules(ops.GridSync)
def _grid_sync(out: Writer, op: ops.GridSync) -> None:
    out.line("grid_sync();")


@rules(ops.Fence)
def _fence(out: Writer, op: ops.Fence) -> None:
    out.line(asm(f"fence.{op.kind}"))


@rules(ops.MbarrierInit)
def _mbarrier_init(out: Writer, op: ops.MbarrierInit) -> None:
    out.line(asm(f"mbarrier.init.shared.b64 [$0], {op.count}", out.register(op.barrier)))


@rules(ops.MbarrierArrive)
def _mbarrier_arrive(out: Writer, op: ops.MbarrierArrive) -> None:
    opcode, bytes = ("mbarrier.arrive.expect_tx", f", {op.expect}") if op.expect else ("mbarrier.arrive", "")
    barrier, when = out.register(op.barrier), out.condition(op.when)
    if op.rank is None:
        out.line(asm(f"{opcode}.shared.b64 _, [$0]{bytes}", barrier, when=when))
    else:
        template = f".reg .u32 a; mapa.shared::cluster.u32 a, $0, $1; {opcode}.shared::cluster.b64 _, [a]{bytes}"
        out.line(asm(template, barrier, out.register(op.rank), when=when))


@rules(ops.MbarrierWait)
def _mbarrier_wait(out: Writer, op: ops.MbarrierWait) -> None:
    """The watchdog's trap is inside the statement: as a branch in C++, it makes ptxas serialise wgmma."""
    kind = "try_wait" if out.target.capability >= 90 else "test_wait"
    poll = f"POLL: mbarrier.{kind}.parity.shared.b64 p, [$0], $1"
    template = f".reg .pred p; {poll}; @!p bra POLL"
    if out.watchdog:
        count = f"add.u32 n, n, 1; setp.lt.u32 p, n, {_MOST_POLLS[kind]}"
        template = f".reg .pred p; .reg .u32 n; mov.u32 n, 0; {poll}; @p bra DONE; {count}; @p bra POLL; trap; DONE:"
    statement = asm(template, Register("u32", "barrier"), Register("u32", "parity"))
    out.helpers["wait"] = f"DEVICE void mbarrier_wait(u32 barrier, u32 parity) {{\n    {statement}\n}}"
    out.line(f"mbarrier_wait({out.scalar(op.barrier)}, {out.scalar(op.parity)});")


@rules(ops.SetRegisters)
def _set_registers(out: Writer, op: ops.SetRegisters) -> None:
    out.line(asm(f"setmaxnreg.{'inc' if op.increase else 'dec'}.sync.aligned.u32 {op.count}"))


@rules(ops.GridDependency)
def _grid_dependency(out: Writer, op: ops.GridDependency) -> None:
    """The device decides, because an older target's source may be compiled for a newer one."""
    out.line("#if __CUDA_ARCH__ >= 900")
    out.line(asm(f"griddepcontrol.{op.action}"))
    out.line("#endif")


@rules(ops.Time)
def _time(out: Writer, op: ops.Time) -> Vector:
    time = out.declare(op.result.dtype, 1)
    template = "mov.u64 $0, %globaltimer" if op.nanoseconds else "mov.u32 $0, %clock"
    out.line(asm(template, Register(c_type(time.dtype), time.element(0), "=")))
    return time


@rules(ops.Printf)
def _printf(out: Writer, op: ops.Printf) -> None:
    out.line(f"printf({', '.join([string(op.format), *map(out.scalar, op.args)])});")


@rules(ops.Fail)
def _fail(out: Writer, op: ops.Fail) -> None:
    file, line = (op.loc.file, op.loc.line) if op.loc else ("", 0)
    out.line(f"__assertfail({string(op.message)}, {string(file)}, {line}, {string(out.kernel.name)}, 1);")
