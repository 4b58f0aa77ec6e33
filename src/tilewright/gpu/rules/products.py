"""Matrix products: by wgmma, by mma.sync, or by ordinary arithmetic."""

from dataclasses import dataclass

from tilewright.core.dtypes import bool_, uint32, uint64
from tilewright.gpu.emitter import vector
from tilewright.gpu.flight import Group
from tilewright.gpu.lowering import Lowering, statements
from tilewright.gpu.survey import origin
from tilewright.gpu.team import SharedTile
from tilewright.gpu.tiling import Tiling, Unit, labels, sides
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value, types_of
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.shared import SharedLayout, carrier
from tilewright.thread import ops as t
from tilewright.tile import ops

SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
SMALL_OPERAND = 64  # bytes in each thread; it is cheaper to convert than to stage


@statements(ops.Mma)
def mma(lw: Lowering, op: ops.Mma) -> None:
    tiling = lw.tilings[op]
    {Unit.WGMMA: _by_warpgroups, Unit.MMA: _by_warps, Unit.FMA: _by_threads}[tiling.unit](lw, tiling)


def _by_warps(lw: Lowering, tiling: Tiling) -> None:
    b, op, layout = lw.b, tiling.op, tiling.layout("acc")

    def fragments(operand: str, value: Value, have: Bases) -> list[Value]:
        """One for each of the warp's instructions in a step."""
        wanted, starts = (tiling.bits(operand, part) for part in (tiling.fragment(operand), tiling.repeats))
        made = {at: b.arrange(value, have, wanted, at) for at in dict.fromkeys(linear.span(starts))}
        return [made[at] for at in linear.span(starts)]

    def operand(name: str, step: int) -> list[Value]:
        value, at = getattr(op, name), tiling.index(name, tiling.steps, step)
        part, whole = tiling.layout(name, whole=False), tiling.layout(name)
        if tile := lw.shared(value):
            return fragments(name, lw.team.read(tile, part, at), part.registers)
        return fragments(name, b.arrange(lw.get(value, whole), whole.registers, part.registers, at), part.registers)

    sums = fragments("acc", lw.get(op.acc, layout), layout.registers)
    for step in range(1 << len(tiling.steps)):
        triples = zip(operand("a", step), operand("b", step), sums)
        sums = [b.emit(t.Mma(tiling.instruction, left, right, acc), acc.type)[0] for left, right, acc in triples]
    have = tiling.bits("acc", tiling.fragment("acc") + tiling.repeats)
    lw.define(op.result, b.arrange(b.concat(sums), have, layout.registers), layout)


def _by_threads(lw: Lowering, tiling: Tiling) -> None:
    """Both operands go to shared memory with K outermost, and a loop adds one outer product at a time."""
    b, team, op, layout = lw.b, lw.team, tiling.op, tiling.layout("acc")
    held = {name: lw.current(getattr(op, name)) for name in "ab"}
    values = {name: lw.get(getattr(op, name), held[name]) for name in "ab"}
    acc, depth = lw.get(op.acc, layout), op.a.shape[-1]

    tiles, sizes = {}, [-(-getattr(op, name).size * op.a.dtype.bytes // 16) * 16 for name in "ab"]
    scratch = team.scratch(sum(sizes))
    for name, offset in zip("ab", (0, sizes[0])):
        order = tiling.layout(name, whole=False).bits + tiling.bits(name, tiling.steps)
        shared = SharedLayout.ordered(order, op.a.dtype.bytes)
        tiles[name] = SharedTile(b.add(scratch, offset), shared, values[name].dtype)
        team.write(tiles[name], values[name], held[name])
    team.sync()

    def factor(name: str, k: Value) -> Value:
        tile, part = tiles[name], tiling.layout(name, whole=False)
        row = SharedTile(b.add(tile.address, b.apply("mul", k, tile.layout.bytes // depth)), tile.layout, tile.dtype)
        return b.arrange(b.cast(team.read(row, part), acc.dtype), part.registers, tiling.bits(name, tiling.repeats))

    def step(k: Value, total: Value) -> list[Value]:
        left, right = factor("a", k), factor("b", k)
        if total.dtype.is_float:
            return [b.apply("fma", left, right, total)]
        return [b.add(total, b.apply("mul", left, right))]

    lw.define(op.result, b.for_(b.int32(0), b.int32(depth), b.int32(1), [acc], step)[0], layout)


@dataclass(frozen=True)
class Matrix:
    """An operand in shared memory, in the terms of a wgmma descriptor."""

    tile: SharedTile
    transposed: bool  # its rows run along M or N, not along K
    leading: int  # bytes
    stride: int

    @staticmethod
    def of(tile: SharedTile, tiling: Tiling, name: str) -> "Matrix | None":
        """None if the hardware cannot address the tile as it lies."""
        layout, width = tile.layout, tile.layout.width
        m, n, k = map(linear.log2, tiling.instruction)
        across = labels("m", 0, m) if name == "a" else labels("n", 0, n)
        depth, side = (linear.compose(layout.plain, tiling.bits(name, part)) for part in (labels("k", 0, k), across))
        if not width:
            return None
        row, rows = (linear.identity(linear.log2(width // layout.element), layout.element), linear.identity(3, width))

        def evenly(offsets: Bases) -> int:
            """The distance between the groups that `offsets` count, or 0 if it varies."""
            first = offsets[0] if offsets else 8 * width
            return first if offsets == linear.identity(len(offsets), first) else 0

        if depth == row[:k] and side[:3] == rows and (stride := evenly(side[3:])):
            return Matrix(tile, False, 16, stride)
        if layout.element == 2 and side[: len(row)] == row and depth[:3] == rows and evenly(side[len(row) :]):
            return Matrix(tile, True, evenly(side[len(row) :]), depth[3])
        return None

    def descriptors(self, lw: Lowering, tiling: Tiling, name: str) -> dict[int, Value]:
        """The descriptor for each index at which one of this warpgroup's instructions starts."""
        b, layout = lw.b, self.tile.layout
        groups = linear.compose(layout.plain, tiling.bits(name, tiling.threads[7:]))
        address = b.add(self.tile.address, b.image(lw.team.warp, (0, 0, *groups)))
        low = b.apply("or", b.apply("shr", b.apply("and", address, 0x3FFFF), 4), self.leading >> 4 << 16)
        high = (self.stride >> 4 | SWIZZLE_CODES[layout.width] << 30) << 32
        starts = dict.fromkeys(linear.span(tiling.bits(name, tiling.steps + tiling.repeats)))
        words = {at: b.cast(b.add(low, linear.apply(layout.plain, at) >> 4), uint32) for at in starts}
        return {at: b.apply("or", b.cast(word, uint64), high) for at, word in words.items()}


def _in_place(lw: Lowering, tiling: Tiling, name: str) -> Matrix | None:
    tile = lw.shared(getattr(tiling.op, name))
    return Matrix.of(tile, tiling, name) if tile else None


def _staged(lw: Lowering, tiling: Tiling, name: str) -> Matrix:
    """Writes an operand to shared memory of its own, with the rows that its registers make."""
    value: Value = getattr(tiling.op, name)
    size, held, element = sides(tiling.op), lw.current(value), value.dtype.bytes
    across = "m" if name == "a" else "n"
    depth, side = (tiling.bits(name, labels(d, 0, size[d])) for d in ("k", across))
    transposed = element == 2 and len(side) >= 4 and held.bits[0] in side
    layout = SharedLayout.panels(*((side, depth) if transposed else (depth, side)), element)
    if source := lw.shared(value):
        held = carrier(source.layout, layout, lw.team.bits)
    lw.plan.explain(
        tiling.op, f"the {'left' if name == 'a' else 'right'} operand goes through registers to shared memory"
    )

    def write() -> Value:
        registers = lw.get(value, held)
        if lw.flight.groups and lw.team.repeats and lw.plan.allows("in_flight") and layout.bytes >= 1024:
            # Trips use two buffers in turn. Of the earlier trips' wgmmas, only the last one's can be in flight.
            turn = lw.variable(0)
            lw.b.emit(t.Set(turn, offset := lw.b.apply("xor", lw.b.get(turn), layout.bytes)))
            address = lw.b.add(lw.team.reserve(2 * layout.bytes, 1024), offset)
        else:
            address = lw.team.reserve(layout.bytes, 1024)
            lw.flight.settle(lambda group: lw.team.repeats)
        if lw.team.repeats:
            lw.team.sync()
        tile = SharedTile(address, layout, value.dtype)
        lw.team.write(tile, registers, held)
        lw.b.emit(t.Fence("proxy.async.shared::cta"))
        lw.team.sync()
        return tile.address

    address = lw.form(origin(value), (value, layout), write)
    matrix = Matrix.of(SharedTile(address, layout, value.dtype), tiling, name)
    assert matrix is not None
    return matrix


def _left_matrix(lw: Lowering, tiling: Tiling) -> Matrix | None:
    """The left operand in shared memory, or None if it is better taken from registers.

    One that is the same on every trip never is: ptxas 13.0 may reuse its registers within the loop.
    """
    op = tiling.op
    if matrix := _in_place(lw, tiling, "a"):
        return matrix
    is_small = tiling.layout("a").count * op.a.dtype.bytes <= SMALL_OPERAND
    is_handy = lw.shared(op.a) or lw.current(op.a).threads == tiling.layout("a").threads or is_small
    return None if is_handy and not lw.survey.is_invariant(op, op.a) else _staged(lw, tiling, "a")


def _by_warpgroups(lw: Lowering, tiling: Tiling) -> None:
    b, op, layout = lw.b, tiling.op, tiling.layout("acc")
    count = 1 << len(tiling.repeats)
    left, right = _left_matrix(lw, tiling), _in_place(lw, tiling, "b") or _staged(lw, tiling, "b")
    rights = right.descriptors(lw, tiling, "b")
    if left:
        lefts = left.descriptors(lw, tiling, "a")
    else:
        whole, fragment = tiling.layout("a"), tiling.bits("a", tiling.fragment("a"))
        value, starts = lw.get(op.a, whole), linear.span(linear.without(whole.registers, fragment))
        lefts = {at: b.bitcast(b.arrange(value, whole.registers, fragment, at), uint32) for at in starts}

    fresh = constant_of(op.acc) == 0
    chained = len(lw.survey.users[op.acc]) == 1 and lw.layouts.get(op.acc) == layout
    sums = (lw.flight.claim(op.acc) if chained else None) or tuple(b.split(lw.get(op.acc, layout), count))

    if fresh:
        lw.flight.make_room()
    lw.flight.take_turn()
    read = (() if fresh else sums) + (() if left else tuple(lefts.values()))
    pinned = dict(zip(read, b.emit(t.WgmmaFence(read), *types_of(read))))
    totals, lefts = [pinned.get(part, part) for part in sums], {at: pinned.get(v, v) for at, v in lefts.items()}
    for step in range(1 << len(tiling.steps)):
        accumulate = b.constant(step > 0 or not fresh, bool_)
        for i, acc in enumerate(totals):
            at = {name: tiling.index(name, tiling.steps, step) | tiling.index(name, tiling.repeats, i) for name in "ab"}
            flips = left is not None and left.transposed, right.transposed
            instruction = t.Wgmma(lefts[at["a"]], rights[at["b"]], acc, accumulate, op.a.dtype, op.b.dtype, *flips)
            totals[i] = b.value(instruction, acc.dtype, vector(acc.size))
    b.emit(t.WgmmaCommit())

    # Registers that come from an earlier product of the same trip are rewritten only after a wait.
    earlier = {other.result for other in lw.survey.mmas if lw.survey.blocks[other] is lw.survey.blocks[op]}
    borrows = not left and lw.is_local(origin(op.a)) and op.a not in lw.survey.downstream(earlier - {op.result})
    lw.layouts[op.result] = layout
    lw.flight.groups.append(Group({op.result: tuple(totals)}, borrows_registers=borrows))
