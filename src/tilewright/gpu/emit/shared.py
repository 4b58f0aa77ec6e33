"""Moving tiles between registers and shared memory."""

from dataclasses import dataclass

from tilewright.core.dtypes import DType, bool_, uint32
from tilewright.core.target import Feature
from tilewright.gpu.emit.builder import register_type, vector
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.ir.types import memory_layout_of
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.layout.shared import CHUNK, SharedLayout, aligned, transfer
from tilewright.thread import ops as t


@dataclass(frozen=True)
class SharedTile:
    address: Value
    layout: SharedLayout
    dtype: DType

    @staticmethod
    def of(e: Emitter, value: Value) -> "SharedTile":
        """For a Shared value of the GPU IR."""
        return SharedTile(e[value], memory_layout_of(value), register_type(value.dtype))

    @property
    def packs(self) -> bool:
        """Whether its elements can travel as 32-bit words."""
        return self.dtype.bitwidth >= 8 and self.dtype is not bool_

    def addresses(self, e: Emitter, registers: Bases, threads: Bases, at: int = 0) -> Value:
        """The address of each register's element. The index bits that neither has are as in `at`.

        XOR is addition where no bits meet, so what does not meet the thread's own bits becomes an immediate.
        """
        offsets = self.layout.offsets
        own, steps = linear.compose(offsets, threads), linear.compose(offsets, registers)
        start = linear.apply(offsets, at)
        if self.layout.trim:
            return self._trimmed_addresses(e, own, steps, start)
        mixed = 0
        for offset in own + linear.compose(self.layout.swizzle, (*registers, at)):
            mixed |= offset
        low = e.apply("xor", e.image(e.thread, own), start & mixed)
        low = e.apply("xor", low, e.linear(tuple(step & mixed for step in steps)))
        return e.add(self.address, low, e.linear(tuple(step & ~mixed for step in steps)), start & ~mixed)

    def _trimmed_addresses(self, e: Emitter, own: Bases, steps: Bases, start: int) -> Value:
        """A panel is an odd number of pieces. A piece that has no place is all padding, and reads as the last one."""
        trim = self.layout.trim
        assert trim is not None
        piece = 1 << linear.twos(trim.pitch)

        def offset(mask: int) -> Value:
            thread = e.image(e.thread, tuple(each & mask for each in own))
            return e.apply("xor", e.apply("xor", thread, start & mask), e.linear(tuple(each & mask for each in steps)))

        panel = e.apply("min", e.apply("shr", offset(-trim.span), linear.log2(trim.span)), trim.panels - 1)
        piece_start = e.apply("min", offset(trim.span - piece), trim.pitch - piece)
        return e.add(self.address, offset(piece - 1), piece_start, e.apply("mul", panel, trim.pitch))

    def read(self, e: Emitter, layout: Layout, at: int = 0) -> Value:
        """Loads `layout`. The index bits that it lacks are as in `at`."""
        move = transfer(layout, self.layout, self.packs)
        addresses = self.addresses(e, move.outer, move.threads, at)
        if move.matrices:
            load = t.LoadMatrix(addresses, move.matrices, move.transposed)
            value = e.bitcast(e.value(load, uint32, vector(addresses.size * move.matrices)), self.dtype)
        else:
            value = e.value(t.Load(t.Space.SHARED, addresses, 1 << len(move.inner)), self.dtype, vector(layout.count))
        return e.arrange(value, move.inner + move.outer, layout.registers)

    def write(self, e: Emitter, value: Value, layout: Layout, writer: Value | None = None) -> None:
        """Stores `value`, from the first of its replicas unless `writer` chooses another."""
        writer = writer or e.is_first_in_block(layout)
        move = transfer(layout, self.layout, e.target.has(Feature.STMATRIX) and writer is None and self.packs)
        addresses = self.addresses(e, move.outer, move.threads)
        value = e.arrange(value, layout.registers, move.inner + move.outer)
        if move.matrices:
            e.emit(t.StoreMatrix(addresses, e.bitcast(value, uint32), move.matrices, move.transposed))
        else:
            e.emit(t.Store(t.Space.SHARED, addresses, value, 1 << len(move.inner), writer))


class Scratch:
    """Hands out one operation's scratch to its successive rounds. A round that reuses bytes waits for their readers."""

    def __init__(self, e: Emitter, memory: Value | None) -> None:
        self.e, self.memory, self.used = e, memory, 0

    def take(self, size: int) -> Value:
        assert self.memory is not None and size <= self.memory.size, "the operation was given too little scratch"
        if self.used + size > self.memory.size:
            self.e.barrier()
            self.used = 0
        address = self.e.add(self.e[self.memory], self.used)
        self.used += aligned(size, CHUNK)
        return address
