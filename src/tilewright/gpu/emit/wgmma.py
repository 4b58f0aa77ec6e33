"""Asynchronous matmuls by warpgroups."""

from tilewright.core.dtypes import bool_, uint32, uint64
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import InFlight, Shared, memory_layout_of
from tilewright.ir.nodes import Value, types_of
from tilewright.ir.types import Type
from tilewright.layout import linear
from tilewright.layout.mma import WARPGROUP_BITS, MmaTiling
from tilewright.layout.registers import LANE_BITS
from tilewright.thread import ops as t

# A matrix descriptor. Its address and distances count units of 16 bytes.
UNIT_BITS = 4
ADDRESS_MASK = 0x3FFFF
LEADING_SHIFT, STRIDE_SHIFT, SWIZZLE_SHIFT = 16, 32, 62
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@rules(g.Wgmma)
def wgmma(e: Emitter, op: g.Wgmma) -> list[Value]:
    tiling, result = op.tiling, op.result.type
    assert isinstance(result, InFlight)
    left_is_shared = isinstance(op.a.type, Shared)
    rights = _descriptors(e, tiling, "b", op.b)
    lefts = _descriptors(e, tiling, "a", op.a) if left_is_shared else _fragments(e, tiling, op.a)
    repeats = [i for i, length in enumerate(result.written) if length]
    if op.acc is None:
        sums = list(e.in_parts(e.constant(0, result.dtype, vector(result.layout.count)), result))
    else:
        sums = list(e.parts(op.acc, result))

    # Registers that the instructions read pass through the fence, so that nothing computes them after it.
    read = (*(sums if op.acc else ()), *(() if left_is_shared else lefts.values()))
    fenced = dict(zip(read, e.emit(t.WgmmaFence(read), *types_of(read))))
    sums, lefts = [fenced.get(part, part) for part in sums], {at: fenced.get(a, a) for at, a in lefts.items()}

    transposed = _is_transposed(tiling, "a", op.a), _is_transposed(tiling, "b", op.b)
    for step in tiling.real_steps:
        accumulate = e.constant(step > 0 or op.acc is not None, bool_)
        for i, (repeat, acc) in enumerate(zip(repeats, sums)):
            a, b = (_start(tiling, name, step, repeat) for name in "ab")
            instruction = t.Wgmma(lefts[a], rights[b], acc, accumulate, op.a.dtype, op.b.dtype, *transposed)
            (sums[i],) = e.emit(instruction, acc.type)
    e.emit(t.WgmmaCommit())
    return sums


@rules(g.WgmmaWait)
def wgmma_wait(e: Emitter, op: g.WgmmaWait) -> list[Value]:
    accumulators = [e.parts(tile, tile.type) for tile in op.accumulators]
    parts = tuple(part for each in accumulators for part in each)
    ready = iter(e.emit(t.WgmmaWait(op.pending, parts, op.stays), *types_of(parts)))

    def with_padding(type: Type) -> Value:
        if not isinstance(type, InFlight):
            return next(ready)
        pieces = []
        for length in type.written:
            if length:
                pieces.append(next(ready))
            if padding := type.layout.count // type.parts - length:
                pieces.append(e.constant(0, type.dtype, vector(padding)))
        return e.concat(pieces)

    return [with_padding(tile.type) for tile in op.accumulators]


def _start(tiling: MmaTiling, name: str, step: int, repeat: int) -> int:
    """The index in an operand at which an instruction starts."""
    return tiling.index(name, tiling.steps, step) | tiling.index(name, tiling.repeats, repeat)


def _starts(tiling: MmaTiling, name: str) -> set[int]:
    """The same for all instructions that are issued."""
    repeats = [i for i, columns in enumerate(tiling.columns) if columns]
    return {_start(tiling, name, step, repeat) for step in tiling.real_steps for repeat in repeats}


def _is_transposed(tiling: MmaTiling, name: str, tile: Value) -> bool:
    descriptor = tiling.descriptor(name, tile.type.layout) if isinstance(tile.type, Shared) else None
    return descriptor is not None and descriptor.transposed


def _fragments(e: Emitter, tiling: MmaTiling, tile: Value) -> dict[int, Value]:
    """A left operand's four registers, for each index at which one of this warp's instructions starts."""
    registers, fragment = e.layout(tile).registers, tiling.bits("a", tiling.fragment("a"))
    issued = _starts(tiling, "a")
    starts = [at for at in linear.span(linear.without(registers, fragment)) if at in issued]
    return {at: e.bitcast(e.arrange(e[tile], registers, fragment, at), uint32) for at in starts}


def _descriptors(e: Emitter, tiling: MmaTiling, name: str, tile: Value) -> dict[int, Value]:
    """A descriptor for each index at which one of this warpgroup's instructions starts. Only the low word varies."""
    layout = memory_layout_of(tile)
    descriptor = tiling.descriptor(name, layout)
    assert descriptor is not None
    of_warpgroups = linear.compose(layout.plain, tiling.bits(name, tiling.threads[WARPGROUP_BITS:]))
    offset = e.image(e.warp, (0,) * (WARPGROUP_BITS - LANE_BITS) + of_warpgroups)
    if trim := layout.trim:
        panel = e.apply("shr", offset, linear.log2(trim.span))
        offset = e.apply("sub", offset, e.apply("mul", panel, trim.span - trim.pitch))
    address = e.add(e[tile], offset)
    units = e.apply("shr", e.apply("and", address, ADDRESS_MASK), UNIT_BITS)
    low = e.apply("or", units, (descriptor.leading >> UNIT_BITS) << LEADING_SHIFT)
    high = ((descriptor.stride >> UNIT_BITS) << STRIDE_SHIFT) | (SWIZZLE_CODES[layout.width] << SWIZZLE_SHIFT)

    starts = dict.fromkeys(linear.span(tiling.bits(name, tiling.steps + tiling.repeats)))
    words = {at: e.cast(e.add(low, layout.distance(at) >> UNIT_BITS), uint32) for at in starts}
    return {at: e.apply("or", e.cast(word, uint64), high) for at, word in words.items()}
