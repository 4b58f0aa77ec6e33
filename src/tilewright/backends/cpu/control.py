"""Rules for control flow, the grid, and everything that calls into Python."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.backends.cpu import nests
from tilewright.backends.cpu.binary import WAIT
from tilewright.backends.cpu.lowering import Lowering, row_of, rules
from tilewright.backends.cpu.tiles import At, Stored, Tile, Uniform, log2
from tilewright.backends.cpu.transcendental import FUNCTIONS as TRANSCENDENTAL
from tilewright.backends.cpu.vectors import Vec
from tilewright.backends.messages import failed_assertion, printed
from tilewright.core.dtypes import float64, int64
from tilewright.core.errors import TileCheckError, TileValueError
from tilewright.core.modes import MemoryOrder
from tilewright.ir.arith import Elementwise
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.tile import ops

_PATIENCE = 1 << 19
"""The work after which a loop that synchronises may be waiting, and lets other blocks run."""


def work_of(block: Block) -> int:
    """Roughly, the operations on elements in one run of a block, leaving out its loops."""
    total = 16
    for op in block.ops:
        if isinstance(op, If):
            total += max(map(work_of, op.regions()))
        elif isinstance(op, ops.Mma):
            total += op.result.size * op.a.shape[-1] // 4
        else:
            size = max([1, *[value.size for value in (*op.results, *op.operands())]])
            total += size * (64 if _is_slow(op) else 1)
    return total


def _is_slow(op: Op) -> bool:
    if isinstance(op, Elementwise):
        return op.function in ("rem", "mod") or (op.result.dtype is float64 and op.function in TRANSCENDENTAL)
    return isinstance(op, ops.Atomic)


def synchronises(op: Op) -> bool:
    """Whether this operation, or one inside it, can see what another block does."""
    return any(
        isinstance(inner, ops.Atomic | ops.GridBarrier)
        or (isinstance(inner, ops.Load | ops.Gather) and inner.order is not MemoryOrder.WEAK)
        for inner in op.walk()
    )


class _Join:
    """Values that control flow hands on. Scalars travel in registers, and each tile has a home in memory."""

    def __init__(self, low: Lowering, values: Values) -> None:
        self.low, self.values = low, values
        self.homes = {v: low.allocate(v.dtype, range(log2(v.size))) for v in values if v.size > 1}

    def send(self, sources: Sequence[Value]) -> list[Vec]:
        """Fills the homes, and gives the scalars."""
        low, moves = self.low, []
        for value, source in zip(self.values, sources):
            if value in self.homes and low[source] is not self.homes[value]:
                endangered = not self.homes.keys().isdisjoint(low.plan.stored_behind(source))
                moves.append((value, low.copy_of(low[source], row_of(value)) if endangered else low[source]))
        for value, tile in moves:
            low.fill(self.homes[value], tile, row_of(value))
        for home in self.homes.values():
            home.buffer.touch()
        return low.scalars(source for source in sources if source.size == 1)

    def receive(self, scalars: Sequence[Vec]) -> list[Tile]:
        rest = iter(scalars)
        return [self.homes.get(value) or Uniform(next(rest)) for value in self.values]


@rules(If)
def _if(op: If, low: Lowering) -> list[Tile]:
    join = _Join(low, op.results)

    def arm(block: Block) -> list[Vec]:
        low.run(block)
        return join.send(block.yielded)

    return join.receive(low.code.if_(low[op.condition].read(()), lambda: arm(op.then), lambda: arm(op.otherwise)))


def _trip(op: For | Loop, low: Lowering, join: _Join, scalars: Sequence[Vec]) -> list[Vec]:
    low.tiles.update(zip(op.carried, join.receive(scalars)))
    with low.scratch.loop():
        low.upcalls.charge(work_of(op.body))
        low.run(op.body)
        return join.send(op.updated)


@rules(For)
def _for(op: For, low: Lowering) -> list[Tile]:
    code, join = low.code, _Join(low, op.carried)
    start, stop, step = low.scalars([op.start, op.stop, op.step])
    initial = join.send(op.initial)

    def refuse(block: str, step: Any) -> None:
        raise TileValueError(f"This loop's step must be positive, but it is {step} in {block}", op.loc)

    def trip(index: Vec, *scalars: Vec) -> list[Vec]:
        low.tiles[op.index] = Uniform(index)
        return [(stop - index).bits() > step.bits(), index + step, *_trip(op, low, join, scalars)]

    def trips() -> list[Vec]:
        if step.known is None or step.known <= 0:
            code.if_(step <= 0, lambda: _call(low, refuse, op.step))
        return code.loop([start, *initial], trip)[1:]

    return join.receive(code.if_(start < stop, trips, lambda: initial))


@rules(Loop)
def _loop(op: Loop, low: Lowering) -> list[Tile]:
    code, join = low.code, _Join(low, op.carried)

    def wait() -> None:
        low.upcalls.signal(WAIT)

    def trip(count: Vec, *scalars: Vec) -> list[Vec]:
        if synchronises(op):
            code.if_((count % max(_PATIENCE // work_of(op.body), 16)).eq(0), wait)
        updated = _trip(op, low, join, scalars)
        return [low[op.body.yielded[0]].read(()), count + 1, *updated]

    return join.receive(code.loop([code.int64(1), *join.send(op.initial)], trip)[1:])


# ---- The grid


@rules(ops.BlockId, ops.NumBlocks)
def _grid(op: ops.BlockId | ops.NumBlocks, low: Lowering) -> Tile:
    return Uniform((low.block_id if isinstance(op, ops.BlockId) else low.grid)[op.axis].to(op.result.dtype))


@rules(ops.GridBarrier)
def _grid_barrier(op: ops.GridBarrier, low: Lowering) -> None:
    low.upcalls.call(lambda worker: worker.meet(op.loc))


@rules(ops.AwaitGrid, ops.LaunchDependents)
def _order_launches(op: Op, low: Lowering) -> None:
    """Launches on the host never overlap."""


# ---- Calling Python


def _call(low: Lowering, action: Callable[..., None], *values: Value) -> None:
    """Calls `action` with the block's name and the values as NumPy arrays."""
    copies: list[Stored] = [low.copy_of(low[value], row_of(value)) for value in values]
    places = [(copy.buffer, value.type) for copy, value in zip(copies, values)]
    low.upcalls.call(lambda worker: action(str(worker), *[worker.read(b.offset, type) for b, type in places]))


@rules(ops.Print)
def _print(op: ops.Print, low: Lowering) -> None:
    _call(low, lambda block, *tiles: print(printed(op, tiles), end=""), *op.args)


@rules(ops.Assert)
def _assert(op: ops.Assert, low: Lowering) -> None:
    code, condition = low.code, low.straight(op.condition)

    def fail(block: str, elements: Any) -> None:
        raise failed_assertion(op, block, elements)

    def check(at: At) -> None:
        code.if_((~condition.read(at)).any(), lambda: _call(low, fail, op.condition))

    nests.sweep(code, condition.bits, range(min(condition.bits, log2(code.machine.lanes))), check)


@rules(ops.ListItem)
def _list_item(op: ops.ListItem, low: Lowering) -> list[Tile]:
    table, length, index = low.scalars([op.table, op.length, op.index])
    length, index = length.to(int64), index.to(int64)

    def refuse(block: str, index: Any, length: Any) -> None:
        raise TileCheckError(f"Index {index} is outside a list of {length} arrays, in {block}", op.loc)

    low.code.if_((index < 0) | (index >= length), lambda: _call(low, refuse, op.index, op.length))
    row = table.offset(index * len(op.results), int64)
    return [Uniform(low.code.load(row.offset(n, int64), slot.dtype)) for n, slot in enumerate(op.results)]
