"""Rules for loading and storing whole tiles.

A tile that lies inside its array, with adjacent elements along one axis, is read and written in
place. Any other goes through a stand-in buffer, row by row. Only an address and strides tell the
two cases apart, so the loops that use the tile are written once, and check no bounds.
"""

from collections.abc import Callable

from tilewright.backends.cpu import casts, memory, nests
from tilewright.backends.cpu.code import ADDRESS, Code
from tilewright.backends.cpu.lowering import Lowering, row_of, rules
from tilewright.backends.cpu.tiles import At, Stored, Stride, Tile, Uniform, axes_of, number, pick
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import DType, bool_, int64, unsigned
from tilewright.core.modes import MemoryOrder
from tilewright.ir.types import Shape
from tilewright.tile import ops


def _origin(op: ops.Load | ops.Store, low: Lowering) -> list[Vec]:
    return [index.to(int64) * step for index, step in zip(low.scalars(op.index), op.steps)]


def _locator(op: ops.Load | ops.Store, low: Lowering, shape: Shape) -> memory.Locator:
    axes = list(zip(_origin(op, low), axes_of(shape)))
    return memory.locator(op, low, lambda at: [start + number(low.code, pick(at, p), int64) for start, p in axes], True)


class _Window:
    """The part of an array under a tile."""

    def __init__(self, op: ops.Load | ops.Store, low: Lowering, shape: Shape) -> None:
        self.code, self.shape, self.dtype = low.code, shape, op.view.dtype
        self.base, self.extents, self.strides = memory.geometry(op, low)
        self.origin, self.axes = _origin(op, low), axes_of(shape)
        long = [axis for axis, side in enumerate(shape) if side > 1]
        self.inner = max(long, key=lambda axis: (self.strides[axis].known == 1, axis))
        self.outer = [axis for axis in range(len(shape)) if axis != self.inner]
        order = [place for axis in (self.inner, *reversed(self.outer)) for place in self.axes[axis]]
        self.stand_in = low.allocate(self.dtype, order)

        self.fits = self.strides[self.inner].eq(1)
        for start, side, extent in zip(self.origin, shape, self.extents):
            self.fits &= (start >= 0) & (start + side <= extent)
        self.corner = self.base.offset(sum(s * stride for s, stride in zip(self.origin, self.strides)), self.dtype)
        rows = next((axis for axis in long if axis != self.inner), self.inner)
        low.prefetcher.note(op, self.corner, shape[self.inner], self.strides[rows])

    def tile(self) -> Stored:
        """The array's memory if the tile fits, and else the stand-in."""
        strides: list[Stride] = list(self.stand_in.strides)
        for axis in self.outer:
            if places := self.axes[axis]:
                unit = self.fits.where(self.strides[axis], strides[places[0]][1])
                strides[places.start : places.stop] = [(unit, 1 << k) for k in range(len(places))]
        return Stored(self.dtype, self.fits.where(self.corner, self.stand_in.base), strides, self.stand_in.buffer)

    def each_row(self, body: Callable[[Vec, Vec, Vec, Vec], None]) -> None:
        """Runs `body(row in the stand-in, row in the array, first, end)`: the part inside the array."""
        start, side = self.origin[self.inner], self.shape[self.inner]
        first = (-start).at_least(0).at_most(side)
        end = (self.extents[self.inner] - start).at_least(first).at_most(side)

        def row(at: At) -> None:
            offset, inside = self.code.int64(0), self.code.constant(True, bool_)
            for axis in self.outer:
                step = number(self.code, pick(at, self.axes[axis]), int64)
                offset += step * self.strides[axis]
                inside &= (step + self.origin[axis] >= 0) & (step + self.origin[axis] < self.extents[axis])
            body(
                self.stand_in.address(at),
                self.corner.offset(offset, self.dtype),
                first,
                inside.where(end, first),
            )

        nests.sweep(self.code, self.stand_in.bits, (), row, skip=self.axes[self.inner])

    def copy_in(self, padding: Vec) -> None:
        code, dtype, side = self.code, self.dtype, self.shape[self.inner]
        lanes = min(side, code.machine.lanes)

        def row(mine: Vec, theirs: Vec, first: Vec, end: Vec) -> None:
            start = (first > 0).where(0, end & -lanes)

            def pad(k: Vec) -> None:
                code.store(mine.offset(start + k * lanes, dtype), padding.splat(lanes))

            code.if_(start < side, lambda: code.repeat((side - start) / lanes, pad))
            _copy_row(dtype, mine, code.int64(1), theirs, self.strides[self.inner], first, end)

        self.each_row(row)

    def copy_out(self) -> None:
        stride, one = self.strides[self.inner], self.code.int64(1)
        self.each_row(lambda mine, theirs, first, end: _copy_row(self.dtype, theirs, stride, mine, one, first, end))


def _copy_row(dtype: DType, *args: Vec) -> None:
    """Takes the target and its stride, the source and its stride, and the range of elements."""
    caller, word = args[0].code, unsigned(8 * dtype.bytes)
    name = f"copy_row.{word.short}"
    if name not in caller.module.symbols:
        code = Code(caller.module, *[(ADDRESS, 1), (int64, 1)] * 2, (int64, 1), (int64, 1))
        target, target_stride, source, source_stride, first, end = code.args

        def adjacent() -> None:
            ends = target.offset(first, word), source.offset(first, word)
            size = (end - first) * word.bytes
            code.do(code.call_text("void", "llvm.memcpy.p0.p0.i64", *ends, size, code.constant(False, bool_)))

        def one(k: Vec) -> None:
            element = code.load(source.offset((first + k) * source_stride, word), word)
            code.store(target.offset((first + k) * target_stride, word), element)

        dense = target_stride.eq(1) & source_stride.eq(1)
        code.if_(first < end, lambda: code.if_(dense, adjacent, lambda: code.repeat(end - first, one)))
        code.finish(name, traits="noinline")
    caller.do(caller.call_text("void", name, *args))


@rules(ops.Load)
def _load(op: ops.Load, low: Lowering) -> Tile:
    padding = casts.constant(low.code, op.padding.fill, op.result.dtype)
    if op.result.size == 1 or op.order is not MemoryOrder.WEAK:
        return memory.read_elements(op, low, _locator(op, low, op.result.shape), Uniform(padding))
    window = _Window(op, low, op.result.shape)
    if not low.is_steady(op):
        window.copy_in(padding)
        return window.stand_in
    low.code.if_(window.fits, lambda: None, lambda: window.copy_in(padding))
    return window.tile()


@rules(ops.Store)
def _store(op: ops.Store, low: Lowering) -> None:
    if op.tile.size == 1 or op.order is not MemoryOrder.WEAK:
        memory.write_elements(op, low, _locator(op, low, op.tile.shape))
        return
    window = _Window(op, low, op.tile.shape)
    low.fill(window.tile(), low.prefetcher.carried_by(op, low[op.tile]), row_of(op.tile))
    low.code.if_(window.fits, lambda: None, window.copy_out)
