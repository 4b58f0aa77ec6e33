"""Threads that hold tiles together, and the shared memory through which they trade them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tilewright.core.dtypes import DType, bool_, uint32
from tilewright.core.target import Target
from tilewright.gpu.emitter import Emitter, fix, vector
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout, transfer
from tilewright.thread import ops as t

PRIVATE_SCRATCH = 512  # bytes; an exchange this small gets memory of its own, and saves a barrier


@dataclass
class SharedMemory:
    """Hands out a block's shared memory."""

    base: Value
    used: int = 0

    def reserve(self, size: int, alignment: int = 16) -> int:
        start = -(-self.used // alignment) * alignment
        self.used = start + size
        return start


@dataclass(frozen=True)
class SharedTile:
    address: Value
    layout: SharedLayout
    dtype: DType

    @property
    def packs(self) -> bool:
        """Whether its elements can travel as 32-bit words."""
        return self.dtype.bitwidth >= 8 and self.dtype is not bool_

    def behind(self, mapping: Bases) -> "SharedTile":
        return replace(self, layout=self.layout.behind(mapping))


@dataclass
class Team:
    """A power of two of whole warps, with a named barrier and a scratch area of their own."""

    b: Emitter
    target: Target
    memory: SharedMemory
    thread: Value  # only its low `bits` count
    warp: Value  # broadcast by a shuffle, which shows ptxas that it is uniform
    threads: int
    barrier: int
    scratch_limit: int = 32 * 1024
    repeats: bool = False  # whether the code being emitted is in a loop
    before_sync: Callable[[], None] = lambda: None
    staging_offset: int | None = None
    has_read: set[Value] = field(default_factory=set)  # the addresses of the tiles that threads have loaded from
    _scratch_bytes: int = 0
    _scratch_offsets: list[Value] = field(default_factory=list)

    @property
    def bits(self) -> int:
        return linear.log2(self.threads)

    @property
    def uniform(self) -> Layout:
        """The layout of a scalar."""
        return Layout((), (0,) * self.bits)

    def sync(self) -> None:
        self.before_sync()
        self.b.emit(t.WarpSync() if self.threads == 32 else t.Barrier(self.b.int32(self.barrier), self.threads))

    def position(self, bases: Bases) -> Value:
        """The image of this thread's number."""
        return self.b.image(self.thread, bases)

    def index(self, layout: Layout, mapping: Bases) -> Value:
        """For each register, the image of its element's index under a map that moves single bits."""
        own = self.position(linear.compose(mapping, layout.threads))
        return self.b.add(own, self.b.linear(linear.compose(mapping, layout.registers)))

    def first_of(self, replicas: int) -> Value | None:
        """Whether this is the one thread that acts for those that differ in the mask `replicas`."""
        return self.b.apply("eq", self.b.apply("and", self.thread, replicas), 0) if replicas else None

    def reserve(self, size: int, alignment: int = 16) -> Value:
        return self.b.add(self.memory.base, self.memory.reserve(size, alignment))

    def scratch(self, size: int) -> Value:
        """Memory to write now and read after a `sync`. It is good until the next call."""
        spare = min(self.target.shared_bytes // 2, self.target.shared_bytes - self.scratch_limit - 2 * PRIVATE_SCRATCH)
        private = size <= PRIVATE_SCRATCH and self.memory.used < spare
        if self.repeats or not private:
            self.sync()
        if private:
            return self.reserve(size)
        self._scratch_bytes = max(self._scratch_bytes, size)
        self._scratch_offsets.append(self.b.int32(0))
        return self.b.add(self.memory.base, self._scratch_offsets[-1])

    def staging(self, each: int) -> Value:
        """Memory from which TMA stores: `each` bytes for every warp, the same at every call."""
        if self.staging_offset is None:
            self.staging_offset = self.memory.reserve(each * self.threads // 32, 1024)
        return self.b.add(self.memory.base, self.staging_offset)

    def place_scratch(self) -> None:
        """Reserves the scratch area, once all its uses are known."""
        start = self.memory.reserve(self._scratch_bytes, 128 if self._scratch_bytes else 1)
        for offset in self._scratch_offsets:
            fix(offset, start)

    def addresses(self, tile: SharedTile, registers: Bases, threads: Bases, at: int = 0) -> Value:
        """The address of each register's element. What does not meet the thread's bits becomes an immediate."""
        b, offsets = self.b, tile.layout.offsets
        own, steps = linear.compose(offsets, threads), linear.compose(offsets, registers)
        start = linear.apply(offsets, at)
        mixed = 0
        for offset in own + linear.compose(tile.layout.swizzle, (*registers, at)):
            mixed |= offset
        low = b.apply("xor", self.position(own), start & mixed)
        low = b.apply("xor", low, b.linear(tuple(step & mixed for step in steps)))
        return b.add(tile.address, low, b.linear(tuple(step & ~mixed for step in steps)), start & ~mixed)

    def read(self, tile: SharedTile, layout: Layout, at: int = 0) -> Value:
        """Loads `layout`. The index bits that it lacks are as in `at`."""
        self.has_read.add(tile.address)
        b, move = self.b, transfer(layout, tile.layout, tile.packs)
        addresses = self.addresses(tile, move.outer, move.threads, at)
        if move.matrices:
            load = t.LoadMatrix(addresses, move.matrices, move.transposed)
            value = b.bitcast(b.value(load, uint32, vector(addresses.size * move.matrices)), tile.dtype)
        else:
            value = b.value(t.Load(t.Space.SHARED, addresses, 1 << len(move.inner)), tile.dtype, vector(layout.count))
        return b.arrange(value, move.inner + move.outer, layout.registers)

    def write(self, tile: SharedTile, value: Value, layout: Layout, owner: Value | None = None) -> None:
        """Stores `value`, from the first of its replicas unless `owner` chooses another."""
        b, owner = self.b, owner or self.first_of(layout.replicas)
        matrices = self.target.has_hopper and owner is None and tile.packs
        move = transfer(layout, tile.layout, matrices)
        addresses = self.addresses(tile, move.outer, move.threads)
        value = b.arrange(value, layout.registers, move.inner + move.outer)
        if move.matrices:
            b.emit(t.StoreMatrix(addresses, b.bitcast(value, uint32), move.matrices, move.transposed))
        else:
            b.emit(t.Store(t.Space.SHARED, addresses, value, 1 << len(move.inner), owner))
