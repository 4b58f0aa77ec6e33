"""The GPU IR's own operations. It keeps the tile IR's arithmetic, control flow and changes of shape.

All threads of a partition run each operation together. Operations on shared memory that take a `scratch` write it,
wait at a barrier of their own, and read it back; any other ordering between threads is an operation in the program.
"""

from dataclasses import field, fields
from typing import Any, TypeVar

from tilewright.core.dtypes import FRACTION_BITS, DType
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.config import Schedule
from tilewright.gpu.ir.attributes import Box, Footprint, Route
from tilewright.ir.nodes import Block, Effect, Op, Value, Values, operation
from tilewright.layout.linear import Bases
from tilewright.layout.mma import SCALES, MmaTiling
from tilewright.tile import contraction, foreign, ops

# ---- Warps and blocks


@operation("g.partition", Effect.OTHER)
class Partition(Op):
    """What some of the block's warps do. Partitions end the kernel's body, run side by side, and take warps in order.

    If `threads` is 1, only one of the first warp's runs the body. `registers` is what a thread gets by
    setmaxnreg, if it differs from the launch's.
    """

    role: str
    warps: int
    body: Block
    threads: int | None = None
    registers: int | None = None

    @property
    def thread_bits(self) -> int:
        """The length of a layout's `threads`."""
        return (self.warps * WARP_THREADS - 1).bit_length()


@operation("g.for_each_block", Effect.OTHER)
class ForEachBlock(Op):
    """Runs the body for each of the grid's blocks that the schedule gives this one, which `block_id` then names."""

    schedule: Schedule
    body: Block


@operation("g.part")
class Part(Op):
    """The int32 number of the part of a block that is running."""


@operation("g.neighbour_id")
class NeighbourId(Op):
    """What `block_id` gives meanwhile in the other block of the pair, or without an `axis`, what `g.part` gives."""

    axis: int | None = None


@operation("g.has_own_block")
class HasOwnBlock(Op):
    """False while the odd block out of a pair only keeps its neighbour company, and so must store nothing."""


@operation("g.barrier", Effect.OTHER)
class Barrier(Op):
    """Waits for all threads that hold the partition's tiles, in a cluster too, and orders their accesses to memory."""


@operation("g.fence", Effect.OTHER)
class Fence(Op):
    """Makes a release of the relaxed writes after it, or an acquire of the relaxed reads before it."""

    order: MemoryOrder
    scope: MemoryScope


@operation("g.proxy_fence", Effect.OTHER)
class ProxyFence(Op):
    """Orders the threads' own accesses to shared memory before those of TMA and wgmma, which use another proxy."""


@operation("g.take_turn", Effect.OTHER)
class TakeTurn(Op):
    """Waits until the warpgroup before this one gives up the tensor cores. With `only`, just that warpgroup does.

    If there is a scalar `when`, nothing happens unless that holds.
    """

    only: int | None = None
    when: Value | None = None


@operation("g.give_turn", Effect.OTHER)
class GiveTurn(Op):
    only: int | None = None
    when: Value | None = None


# ---- Layouts and shared memory


@operation("g.convert_layout")
class ConvertLayout(Op):
    """The same tile in the result's layout."""

    source: Value
    scratch: Value | None = None


@operation("g.share")
class Share(Op):
    """Hands what the first replica holds to the others, after an access that only it has made."""

    source: Value
    scratch: Value | None = None


@operation("g.alloc", Effect.READ)
class Alloc(Op):
    """Shared memory from `offset` on. A `temporary` is in use during one operation only, so others may overlap it."""

    offset: int
    temporary: bool = False


@operation("g.to_shared", Effect.READ)
class ToShared(Op):
    """Writes a tile to `memory`. If that holds two `copies`, successive runs write them in turn.

    Those with the same `buffer` get the same memory.
    """

    source: Value
    memory: Value | None = None
    copies: int = 1
    buffer: int | None = None


@operation("g.shared_view")
class SharedView(Op):
    """The same shared memory, as a tile that is reshaped or permuted in the way that the result's type says."""

    source: Value


@operation("g.shared_load", Effect.READ)
class SharedLoad(Op):
    source: Value


@operation("g.shared_store", Effect.OTHER)
class SharedStore(Op):
    tile: Value
    slot: Value


# ---- Packed numbers


@operation("g.unpack")
class Unpack(Op):
    """Gives the numbers in fields of `width` bits, plus `addend`, as 16-bit floats that hold them exactly.

    Positions count bits through all of `source`. The first element's field is at `start`, and each bit of the
    result's index flips one of the `bits` in that. A field lies within a byte. Its `encoding` is uint8 if it is
    unsigned, int8 if it is signed, or a small float.
    """

    source: Value
    start: int
    bits: Bases
    width: int
    encoding: DType
    addend: int = 0

    @property
    def mapping(self) -> Bases:
        """From the result's index to that of the element that holds the field."""
        return tuple(bit // self.source.dtype.bitwidth for bit in self.bits)

    @property
    def plain_addend(self) -> int | None:
        """The addend that costs no arithmetic: with it, integers are the last digits of the float's fraction."""
        fraction = FRACTION_BITS[self.result.dtype]
        if self.encoding.is_float or self.width > fraction:
            return None
        return (1 << fraction) + (self.encoding.is_signed << self.width - 1)


@operation("g.look_up")
class LookUp(Unpack):
    """Gives the entries of `table` that the fields' bits name. It has one for each pattern, and they lie in lanes."""

    table: Value = field(kw_only=True)


# ---- Global memory


class Locate(Op):
    """Gives the Addresses of a tile in a View. Unless `checked`, the kernel promises that all lie inside it."""

    view: Value
    footprint: Footprint
    checked: bool
    latency: int | None

    @property
    def array(self) -> ops.View:
        assert isinstance(self.view.op, ops.View)
        return self.view.op


@operation("g.tile_at")
class TileAt(Locate):
    """The tile that starts at `index * steps`. With `sides`, only that leading corner of it."""

    view: Value
    index: Values
    steps: tuple[int, ...]
    footprint: Footprint
    checked: bool = True
    latency: int | None = None
    allow_tma: bool = True
    sides: tuple[int, ...] | None = None

    @property
    def accessed(self) -> tuple[int, ...]:
        return self.sides or self.result.shape


@operation("g.elements_at")
class ElementsAt(Locate):
    """An element for each position of the `indices` at which the `mask` holds.

    The offsets along the `narrow` axes add up to a number that fits in 32 bits, for every element that is accessed.

    If its footprint has a segment, only the index of the axis `along` changes within that, and the `mask` does not.
    The rest of the kernel's mask is then a comparison for each of the `ramps`, which count up along the segment: by its
    entry in `relations`, "lt", "le", "gt" or "ge", with its entry in `limits`.
    """

    view: Value
    indices: Values
    mask: Value | None
    footprint: Footprint
    checked: bool = True
    latency: int | None = None
    narrow: tuple[int, ...] = ()
    along: int | None = None
    ramps: Values = ()
    relations: tuple[str, ...] = ()
    limits: Values = ()


class Access(ops.Access):
    """An operation on the elements `at` some Addresses. Of threads that hold replicas, only the first writes."""

    at: Value
    order = MemoryOrder.WEAK
    scope = MemoryScope.NONE

    @property
    def where(self) -> Locate:
        assert isinstance(self.at.op, Locate)
        return self.at.op

    @property
    def array(self) -> ops.View:
        return self.where.array

    @property
    def is_realigned(self) -> bool:
        """Whether it moves vectors that may start at any element."""
        return isinstance(self, Load | Store) and bool(self.vector and self.where.footprint.segment)


@operation("g.load", Effect.READ)
class Load(Access):
    """Elements that are not accessed are `fill`, or zero. If it is ordered, only the first replica gets the result.

    One instruction moves the index bits `vector`. `read_only` says that nothing writes the memory meanwhile.
    """

    at: Value
    fill: Value | None = None
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    vector: Bases = ()
    read_only: bool = False


@operation("g.store", Effect.WRITE)
class Store(Access):
    """If there is a scalar `when`, it stores only if that holds."""

    at: Value
    tile: Value
    when: Value | None = None
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    vector: Bases = ()


@operation("g.atomic", Effect.READ | Effect.WRITE)
class Atomic(Access):
    """The tile IR's Atomic. Only the first replica gets the old values. Without a result it is PTX's `red`.

    `when` is as for a Store, and only an atomic without a result has it. One instruction updates the bits `vector`.
    """

    function: str
    at: Value
    update: Value
    expected: Value | None = None
    order: MemoryOrder = MemoryOrder.RELAXED
    scope: MemoryScope = MemoryScope.DEVICE
    when: Value | None = None
    vector: Bases = ()

    @property
    def tile(self) -> Value:
        return self.update


@operation("g.prefetch", Effect.OTHER)
class Prefetch(Op):
    """Asks L2 for the lines that hold some Addresses. The index bits `line` count the elements of one."""

    at: Value
    line: Bases


@operation("g.tma_store", Effect.WRITE)
class TmaStore(Access):
    """Each warp sends its own boxes, through buffers of its own in `staging`, so no warp waits for another.

    If it `overwrites` what an earlier run stored, it first waits for that to reach memory. With a `reduction`, it
    is a relaxed Atomic of that function.
    """

    at: Value
    tile: Value
    box: Box
    when: Value | None = None
    staging: Value | None = None
    overwrites: bool = False
    reduction: str | None = None


@operation("g.drain_stores", Effect.OTHER)
class DrainStores(Op):
    """Waits until TMA has read all that the warp staged, so that the block may end; or until it is `written` too."""

    written: bool = False


@operation("g.global_proxy_fence", Effect.OTHER)
class GlobalProxyFence(Op):
    """Orders the threads' own accesses to global memory before those of TMA."""


# ---- Pipelines. Each stage has two mbarriers, *full* and *empty*.


@operation("g.pipeline", Effect.OTHER)
class Pipeline(Op):
    """Declares a Pipe. A stage is full after `commits` arrivals, and empty after `releases`.

    `latency` is the user's hint. `data` and `barriers` are offsets in shared memory. A pipeline `for_epilogue` has a
    whole loop in which to refill its one stage, and in a pair of blocks each has its own.
    """

    stage_bytes: int
    routes: tuple[Route, ...]
    stages: int = 1
    commits: int = 0
    releases: int = 0
    latency: int | None = None
    data: int | None = None
    barriers: int | None = None
    for_epilogue: bool = False


@operation("g.channel", Effect.OTHER)
class Channel(Pipeline):
    """Declares a Pipe for messages from the partition `sender` to the other. Its stage holds a number, or nothing."""

    sender: str = "consumer"


@operation("g.start_pipelines", Effect.OTHER)
class StartPipelines(Op):
    """Initialises the mbarriers, and waits until every thread of the cluster can see that."""

    pipes: Values


class OnPipe(Op):
    pipe: Value

    @property
    def pipeline(self) -> Pipeline:
        assert isinstance(self.pipe.op, Pipeline)
        return self.pipe.op


@operation("g.acquire", Effect.OTHER)
class Acquire(OnPipe):
    """The producer waits until the next stage is empty, and announces the `bytes` that TMA will bring."""

    pipe: Value
    bytes: int = 0


@operation("g.commit", Effect.OTHER)
class Commit(OnPipe):
    """The producer gives up a stage, which becomes full once the copies into it have landed."""

    pipe: Value
    stage: Value


@operation("g.wait", Effect.OTHER)
class Wait(OnPipe):
    """The consumer waits until the next stage is full."""

    pipe: Value


@operation("g.release", Effect.OTHER)
class Release(OnPipe):
    """Each warp of the consumer gives up a stage, in every block that fills it."""

    pipe: Value
    stage: Value


@operation("g.no_stage")
class NoStage(Op):
    """What a loop holds before its first iteration. To release it does nothing."""


@operation("g.slot")
class Slot(Op):
    """The Shared tile that starts `offset` bytes into a stage."""

    stage: Value
    offset: int = 0

    @property
    def holder(self) -> Acquire | Wait:
        assert isinstance(self.stage.op, Acquire | Wait)
        return self.stage.op


@operation("g.forward")
class Forward(Op):
    """A number that the producer `sent` through a stage, and the consumer `received`. Each partition keeps its own."""

    sent: Value
    received: Value


@operation("g.send", Effect.OTHER)
class Send(OnPipe):
    """Sends a message, once the one before has been received. It follows all that the partition's threads have done."""

    pipe: Value
    number: Value | None = None


@operation("g.receive", Effect.OTHER)
class Receive(OnPipe):
    """Waits for the next message, and gives its number if it has one."""

    pipe: Value


@operation("g.tma_load", Effect.READ | Effect.OTHER)
class TmaLoad(Access):
    """Where `multicast` holds, both blocks of a pair want the same tile, and each fetches half of it for both.

    They do that in `shared_box`, which may have to be smaller than `box` for each to have a part.
    """

    at: Value
    slot: Value
    box: Box
    multicast: Value | None = None
    shared_box: Box | None = None
    evict_first: bool = False  # a hint that L2 need not keep the tile


@operation("g.async_copy", Effect.READ | Effect.OTHER)
class AsyncCopy(Access):
    """cp.async, each of which moves the index bits `vector`. Elements that are not accessed become zero."""

    at: Value
    slot: Value
    vector: Bases


@operation("g.drain_copies", Effect.OTHER)
class DrainCopies(Op):
    """Waits for the thread's cp.async, so that it may end."""


# ---- Tensor cores


@operation("g.scaled_mma")
class ScaledMma(ops.Mma):
    """A matmul in which each run of elements along K is first multiplied by a scale.

    `scales` has those of `a` and of `b`, shaped like them but for K. Operands of uint8 are pairs of float4_e2m1fn.
    """

    scales: Values = ()


@operation("g.mma")
class Mma(ops.Mma):
    """A matmul with its instructions chosen, which has finished when it ends. `a` and `b` may be Shared."""

    tiling: MmaTiling = field(kw_only=True)
    scratch: Value | None = None
    scales: Values = ()  # of a ScaledMma


@operation("g.contract")
class Contract(Mma, contraction.Contract):
    """Its tiling is always one for ordinary arithmetic."""


@operation("g.wgmma", Effect.OTHER)
class Wgmma(Op):
    """Starts a group of wgmmas, and gives the accumulator InFlight. Without an `acc`, it starts from zero."""

    a: Value
    b: Value
    acc: Value | None
    tiling: MmaTiling


@operation("g.wgmma_wait", Effect.OTHER)
class WgmmaWait(Op):
    """Waits for all but the newest `pending` groups, and gives back their `accumulators` as readable tiles.

    A tile that is not in flight may stand among them. What is computed from it then stays behind the wait.
    """

    pending: int
    accumulators: Values = ()
    stays: bool = False  # behind the arithmetic before it, above which ptxas would hoist it


# ---- Operations of the tile IR that may trade elements through shared memory


@operation("g.reduce")
class Reduce(ops.Reduce):
    scratch: Value | None = None


@operation("g.scan")
class Scan(ops.Scan):
    scratch: Value | None = None


@operation("g.extract")
class Extract(ops.Extract):
    scratch: Value | None = None


@operation("g.take")
class Take(ops.Take):
    scratch: Value | None = None


@operation("g.print", Effect.OTHER)
class Print(ops.Print):
    scratch: Value | None = None


@operation("g.per_block", Effect.OTHER)
class PerBlock(foreign.PerBlock):
    scratch: Value | None = None


UsesScratch = ConvertLayout | Share | Mma | Reduce | Scan | Extract | Take | Print | PerBlock
Fill = TmaLoad | AsyncCopy | SharedStore
"""What writes to a slot."""

AnyOp = TypeVar("AnyOp", bound=Op)


def in_place_of(old: Op, new: AnyOp) -> AnyOp:
    """Gives `new` the results and the location of `old`."""
    new.loc, new.results = old.loc, old.results
    for result in new.results:
        result.op = new
    return new


def promoted(op: Any, kind: type[AnyOp], **more: Any) -> AnyOp:
    """An operation of a subclass of `op`'s, to stand in its place."""
    return in_place_of(op, kind(**{each.name: getattr(op, each.name) for each in fields(op)}, **more))


def scales_of(op: Op) -> dict[str, Value]:
    """A matmul's scales, by their names in its tiling. Most have none."""
    return dict(zip(SCALES, op.scales)) if isinstance(op, ScaledMma | Mma) else {}


def underlying(tile: Value) -> Op | None:
    """The Slot or ToShared that a Shared tile lies in."""
    while isinstance(tile.op, SharedView):
        tile = tile.op.source
    return tile.op if isinstance(tile.op, Slot | ToShared) else None
