"""Matmuls that have finished when they end: by mma.sync, or by ordinary arithmetic."""

from collections.abc import Callable, Iterator
from functools import partial

from tilewright.core.dtypes import float4_e2m1fn, float8_e4m3fn, uint8, uint32, unsigned
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.emit.arithmetic import body_on_registers
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch, SharedTile
from tilewright.gpu.instructions import FMA_RUN_BITS
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import Shared
from tilewright.ir.nodes import Op, Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.mma import Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout
from tilewright.thread import ops as t

FOUR_BIT_SIGNS = 0x88888888
EIGHT_BIT_MAGNITUDES = 0x7F7F7F7F


@rules(g.Mma, g.Contract)
def mma(e: Emitter, op: g.Mma) -> Value:
    assert op.tiling.unit is not Unit.WGMMA, "`schedule_waits` makes these asynchronous"
    return _by_warps(e, op) if op.tiling.unit is Unit.MMA else _by_threads(e, op)


def _by_warps(e: Emitter, op: g.Mma) -> Value:
    """Operands in shared memory are loaded one step of K at a time."""
    tiling, layout = op.tiling, op.tiling.layout("acc")

    def fragments(name: str, value: Value, have: Bases) -> list[Value]:
        """One for each of the warp's instructions in a step."""
        wanted, starts = tiling.bits(name, tiling.fragment(name)), linear.span(tiling.bits(name, tiling.repeats))
        distinct = {at: e.arrange(value, have, wanted, at) for at in dict.fromkeys(starts)}
        return [distinct[at] for at in starts]

    def operand(name: str, tile: Value, step: int) -> list[Value]:
        at, part = tiling.index(name, tiling.steps, step), tiling.layout(name, whole=False)
        if isinstance(tile.type, Shared):
            return fragments(name, SharedTile.of(e, tile).read(e, part, at), part.registers)
        return fragments(name, e.arrange(e[tile], e.layout(tile).registers, part.registers, at), part.registers)

    def scaled_operand(name: str, tile: Value, step: int) -> list[tuple[Value, Value]]:
        """The words of each fragment, and that of its scales."""
        scales = f"{name}_scale"
        pairs = list(zip(operand(name, tile, step), operand(scales, g.scales_of(op)[scales], step)))
        starts = linear.span(tiling.bits(name, tiling.repeats))
        distinct = {at: _as_words(e, name, *pair) for at, pair in dict(zip(starts, pairs)).items()}
        return [distinct[at] for at in starts]

    def instructions(step: int) -> Iterator[Callable[[Value], Op]]:
        """Each of them, given its accumulator."""
        if not op.scales:
            for left, right in zip(operand("a", op.a, step), operand("b", op.b, step)):
                yield partial(t.Mma, tiling.instruction, left, right)
            return
        dtype = float4_e2m1fn if op.a.dtype is uint8 else op.a.dtype
        form = partial(
            t.ScaledMma, dtype=dtype, scale_dtype=op.scales[0].dtype, count=tiling.instruction[2] // tiling.run
        )
        for (a, a_scale), (b, b_scale) in zip(scaled_operand("a", op.a, step), scaled_operand("b", op.b, step)):
            yield partial(form, a, b, a_scale=a_scale, b_scale=b_scale)

    sums = fragments("acc", e[op.acc], layout.registers)
    for step in tiling.real_steps:
        for i, instruction in enumerate(instructions(step)):
            if tiling.columns[i]:
                (sums[i],) = e.emit(instruction(sums[i]), sums[i].type)
    return e.arrange(e.concat(sums), tiling.bits("acc", tiling.fragment("acc") + tiling.repeats), layout.registers)


def _as_words(e: Emitter, name: str, fragment: Value, scales: Value) -> tuple[Value, Value]:
    """A fragment and its scales, as a block-scaled instruction takes them.

    That has no signed scales. So those of float8_e4m3fn hand their signs to the elements that they scale. Of a row's
    four runs, the first two lanes of each four hold elements of runs 0 and 2, and the others of runs 1 and 3. The sign
    of run r is bit 8 r + 7 of the row's word of scales. `a` has two rows, whose words neighbouring lanes hold.
    """
    words = e.bitcast(fragment, uint32)
    word = e.cast(e.bitcast(scales, unsigned(8 * scales.size)), uint32)
    if scales.dtype is not float8_e4m3fn:
        return words, word

    lane = e.apply("and", e.thread, WARP_THREADS - 1)
    first_lane = e.apply("and", lane, ~1)
    rows = [e.shuffle("idx", word, e.add(first_lane, row)) for row in range(2)] if name == "a" else [word]
    first_sign = e.cast(e.add(e.apply("shl", e.apply("and", lane, 2), 2), 7), uint32)
    signs = [e.apply("and", e.apply("shr", row, e.add(first_sign, skip)), 1) for skip in (0, 16) for row in rows]
    flips = e.apply("mul", e.concat(signs), FOUR_BIT_SIGNS)
    return e.apply("xor", words, flips), e.apply("and", word, EIGHT_BIT_MAGNITUDES)


def _by_threads(e: Emitter, op: g.Mma) -> Value:
    """Adds one outer product at a time. An operand that is in registers goes to shared memory, with K outermost."""
    tiling, scratch = op.tiling, Scratch(e, op.scratch)
    tiles = {}
    for name, tile in (("a", op.a), ("b", op.b)):
        if isinstance(tile.type, Shared):
            tiles[name] = SharedTile.of(e, tile)
            continue
        depth = tiling.all_of("k") if tiling.sides else tiling.steps  # the padding must come last
        order = tiling.layout(name, whole=False).bits + tiling.bits(name, depth)
        layout = SharedLayout.ordered(order, tiling.element)
        tiles[name] = SharedTile(scratch.take(layout.bytes), layout, tile.dtype)
        tiles[name].write(e, e[tile], e.layout(tile))
    if op.scratch:
        e.barrier()
    is_in_place = isinstance(op.a.type, Shared) or isinstance(op.b.type, Shared)
    return _unrolled_steps(e, op, tiles) if is_in_place else _looped_steps(e, op, tiles)


def _looped_steps(e: Emitter, op: g.Mma, tiles: dict[str, SharedTile]) -> Value:
    tiling, depth = op.tiling, op.a.shape[-1]

    def factor(name: str, k: Value) -> Value:
        tile, part = tiles[name], tiling.layout(name, whole=False)
        row = SharedTile(e.add(tile.address, e.apply("mul", k, tile.layout.bytes // depth)), tile.layout, tile.dtype)
        return e.arrange(_as_factor(e, op, row.read(e, part)), part.registers, tiling.bits(name, tiling.repeats))

    def iteration(k: Value, total: Value) -> list[Value]:
        return [_multiply_add(e, op, factor("a", k), factor("b", k), total)]

    return e.for_(e.int32(0), e.int32(op.multiplied[-1]), e.int32(1), [e[op.acc]], iteration)[0]


def _unrolled_steps(e: Emitter, op: g.Mma, tiles: dict[str, SharedTile]) -> Value:
    """Loads a run of K at a time, so that the loads are wide whichever way an operand lies."""
    tiling, total = op.tiling, e[op.acc]
    run, runs = tiling.steps[:FMA_RUN_BITS], tiling.steps[FMA_RUN_BITS:]

    def factors(name: str, number: int) -> list[Value]:
        step = tiling.layout(name, whole=False)
        part = Layout(tiling.bits(name, run) + step.registers, step.threads)
        loaded = _as_factor(e, op, tiles[name].read(e, part, tiling.index(name, runs, number)))
        wanted = tiling.bits(name, tiling.repeats)
        return [e.arrange(loaded, part.registers, wanted, at) for at in linear.span(tiling.bits(name, run))]

    real_steps = set(tiling.real_steps)
    for number in sorted({step >> len(run) for step in real_steps}):
        for step, (left, right) in enumerate(zip(factors("a", number), factors("b", number)), number << len(run)):
            if step in real_steps:
                total = _multiply_add(e, op, left, right, total)
    return total


def _as_factor(e: Emitter, op: g.Mma, operand: Value) -> Value:
    """A contraction's body converts for itself."""
    return operand if isinstance(op, g.Contract) else e.cast(operand, op.acc.dtype)


def _multiply_add(e: Emitter, op: g.Mma, left: Value, right: Value, total: Value) -> Value:
    if isinstance(op, g.Contract):
        return body_on_registers(e, op.body, [total, left, right])[0]
    return e.apply("fma", left, right, total) if total.dtype.is_float else e.add(total, e.apply("mul", left, right))
