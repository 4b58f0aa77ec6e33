"""Which of the kernel's blocks each hardware block runs, and in what order.

The language promises no order among blocks, so they may be renumbered, and one resident block may
run many in turn. That lets the producer fetch the next block's tiles during this one's epilogue.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.core.dtypes import int32, uint32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.emitter import Emitter
from tilewright.gpu.lowering import Lowering
from tilewright.gpu.plan import Plan
from tilewright.gpu.rewrites.halving import Part
from tilewright.gpu.streams import Ring, Route
from tilewright.gpu.survey import Survey
from tilewright.ir.arith import Cast, Elementwise, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders
from tilewright.ir.nodes import Value, Values
from tilewright.tile import ops

NEIGHBOURS = 8  # rows of the grid that run side by side when the longest go first; their data should fit L2


@dataclass(frozen=True)
class Schedule:
    persistent: bool = False
    cluster: int = 1
    longest_first: bool = False  # blocks take longer as bid(0) grows
    parts: int = 1  # of each block, which run as if they were blocks

    @staticmethod
    def choose(survey: Survey, plan: Plan, rings: list[Ring], scalar_producer: bool) -> "Schedule":
        ordered = [op for op in survey.footprints if op.order is not MemoryOrder.WEAK]
        spins = any(isinstance(outer, Loop) for op in ordered for outer in survey.enclosing(op))
        streams = [stream for ring in rings for stream in ring.streams]
        pairable = scalar_producer and all(s.route is Route.TMA for s in streams) and plan.allows("multicast")
        if (parts := 1 << sum(isinstance(op, Part) for op in survey.ops)) > 1:
            plan.explain(None, f"each block is spread over {parts} multiprocessors{', by multicast' * pairable}")
            return Schedule(persistent=True, cluster=2 if pairable else 1, parts=parts)
        if not rings or spins:
            return Schedule()
        controls = {outer for s in streams for outer in survey.enclosing(s.op) if isinstance(outer, If | For | Loop)}
        varying = survey.downstream({op.result for op in survey.ops if isinstance(op, ops.BlockId)})
        uneven = [op for op in controls if not varying.isdisjoint(deciders(op))]
        if loops := [op for op in uneven if not isinstance(op, If)]:
            growing = all(isinstance(op, For) and _grows(op.stop, varying) for op in loops)
            if longest_first := growing and plan.allows("longest_first"):
                plan.explain(loops[0], "blocks with more trips start first")
            return Schedule(longest_first=longest_first)
        if not plan.allows("persistence"):
            return Schedule()
        plan.explain(None, "persistent: resident blocks run the grid's blocks in turn")

        # The odd block out repeats its neighbour's work, so doing that twice must be harmless.
        loads = [op for op in survey.footprints if isinstance(op, ops.Load | ops.Gather)]
        repeatable = not ordered and not survey.has(ops.Print) and all(map(survey.aliasing.is_read_only, loads))
        wanted = (survey.function.hints.num_ctas or 1) > 1 or any(_splits_sectors(survey, s.op) for s in streams)
        if paired := wanted and pairable and repeatable and not uneven:
            plan.explain(None, "pairs of blocks share the tiles that both load, by multicast")
        return Schedule(persistent=True, cluster=2 if paired else 1)

    def run(self, lw: Lowering, grid: Values, work: Callable[[], None], mirror: Value | None = None) -> None:
        """Emits `work` for each block. Threads whose `mirror` is 1 follow the other block of the pair."""
        b = lw.b
        if not self.persistent:
            lw.num_blocks, lw.block_id = (
                tuple(b.special(f"{r}.{axis}") for axis in "xyz") for r in ("nctaid", "ctaid")
            )
            if self.longest_first:
                lw.block_id = _longest_first(b, lw.block_id, lw.num_blocks)
            work()
            return

        total = b.apply("mul", b.apply("mul", grid[0], grid[1]), b.apply("mul", grid[2], self.parts))

        def one(number: Value) -> None:
            if self.cluster > 1:
                number = b.apply("min", b.apply("xor", number, mirror or 0), b.apply("sub", total, 1))
            number, lw.part = _divide(b, number, b.int32(self.parts))
            rest, x = _divide(b, number, grid[0])
            z, y = _divide(b, rest, grid[1])
            lw.num_blocks, lw.block_id = grid, (x, y, z)
            with lw.nested(loop=True):
                work()

        stop = b.apply("mul", b.apply("cdiv", total, self.cluster), self.cluster)
        b.for_(b.special("ctaid.x"), stop, b.special("nctaid.x"), (), one)


def _divide(b: Emitter, number: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = b.cast(b.apply("div", b.cast(number, uint32), b.cast(divisor, uint32)), int32)
    return quotient, b.apply("sub", number, b.apply("mul", quotient, divisor))


def _longest_first(b: Emitter, position: Values, grid: Values) -> Values:
    """Within each group of neighbouring rows of the grid, goes down x, across the rows first."""
    row, rows = b.add(position[1], b.apply("mul", position[2], grid[1])), b.apply("mul", grid[1], grid[2])
    first = b.apply("and", row, -NEIGHBOURS)
    within = b.add(position[0], b.apply("mul", b.apply("sub", row, first), grid[0]))
    rank, offset = _divide(b, within, b.apply("min", b.apply("sub", rows, first), NEIGHBOURS))
    z, y = _divide(b, b.add(first, offset), grid[1])
    return b.apply("sub", b.apply("sub", grid[0], 1), rank), y, z


def _grows(value: Value, varying: set[Value]) -> bool:
    """Whether `value` looks as if it rises with bid(0). A wrong guess costs only time."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        match value.op:
            case ops.BlockId(0):
                return True
            case Cast(source) | Elementwise("sub" | "cdiv" | "floordiv" | "div" | "shl" | "shr", (source, _)):
                pending.append(source)
            case Elementwise("add" | "min" | "max" | "mul" as function, args):
                flipped = function == "mul" and any((constant_of(arg) or 0) < 0 for arg in args)
                pending += [arg for arg in args if arg in varying and not flipped]
    return False


def _splits_sectors(survey: Survey, op: ops.Access) -> bool:
    """Rows that start in the middle of a 32-byte sector triple the requests to L2."""
    strides = (stride for stride in op.array.strides if constant_of(stride) != 1)
    return any(survey.facts.divisor(stride) * op.result.dtype.bytes % 32 for stride in strides)
