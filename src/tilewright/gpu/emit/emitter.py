"""The state of emission: what each value of the GPU IR has become, and where the running thread is."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.dtypes import int32
from tilewright.core.errors import located
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.config import Schedule
from tilewright.gpu.emit.builder import ThreadBuilder, register_type
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import InFlight, layout_of
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.rules import Rules
from tilewright.ir.types import Type
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.thread import ops as t
from tilewright.thread.kernel import ListColumn, Slot, TensorMap
from tilewright.thread.simt import ClusterArrive, ClusterWait

rules = Rules("the GPU back end")
"""`rule(emitter, op)` gives what stands for the results: one value, a sequence of them, or None if nothing does.

A tile is a vector of the thread's registers, or if it is in flight, a vector for each of its parts. Shared tiles and
memory are their addresses, and a stage is its number.
"""

Emitted = Value | Values


@dataclass(frozen=True)
class Cursor:
    """A partition's place in a pipeline, as two variables: the next stage, and the parity to wait for there."""

    stage: Value
    parity: Value


class Emitter(ThreadBuilder):
    def __init__(self, module: Module) -> None:
        slots = tuple(Value(Type(register_type(arg.dtype)), name=arg.name) for arg in module.body.args)
        is_persistent = module.config.schedule is Schedule.PERSISTENT
        self.grid = tuple(Value(Type(int32), name=f"grid_{axis}") for axis in "xyz" if is_persistent)
        super().__init__(Block(slots + self.grid))
        self.module, self.target, self.config, self.loc = module, module.target, module.config, module.loc
        self.tensor_maps: list[TensorMap] = []
        self.anchors: dict[Slot | ListColumn, Value] = {}  # the addresses of those that are windows
        self._emitted: dict[Value, Emitted] = dict(zip(module.body.args, slots))

        self.shared_base = self.value(t.SharedBase(), int32)
        self.thread = self.special("tid.x")
        # A shuffle shows ptxas that the warp's number is uniform, so that descriptors stay in uniform registers.
        self.warp = self.shuffle("idx", self.apply("shr", self.thread, LANE_BITS), self.int32(0))
        self.rank = self.special("cluster_ctarank") if module.config.cluster > 1 else self.int32(0)

        # The rules of partitions and of `for_each_block` set these for their bodies.
        self.partition = module.partitions[0]
        self.cursors: dict[Value, Cursor] = {}
        self.buffer_turns: dict[g.ToShared, Value] = {}
        self.num_blocks = self.grid or tuple(self.special(f"nctaid.{axis}") for axis in "xyz")
        self.block_id = tuple(self.special(f"ctaid.{axis}") for axis in "xyz")
        self.part = self.int32(0)
        self.neighbour: tuple[Values, Value] = self.block_id, self.part
        self.has_own_block = self.apply("eq", self.part, 0)

    # ---- Values

    def __getitem__(self, value: Value) -> Value:
        emitted = self._emitted[value]
        assert isinstance(emitted, Value), f"{value} is in flight"
        return emitted

    def optional(self, value: Value | None) -> Value | None:
        return None if value is None else self[value]

    def parts(self, value: Value, type: Type) -> Values:
        """What stands for `value` where one of `type` is expected. A readable tile may stand for one in flight."""
        emitted = self._emitted[value]
        if not isinstance(emitted, Value):
            return emitted
        return self.in_parts(emitted, type) if isinstance(type, InFlight) else (emitted,)

    def in_parts(self, registers: Value, type: InFlight) -> Values:
        """The real registers of an accumulator, for each of its instructions."""
        parts = zip(self.split(registers, type.parts), type.written)
        return tuple(self.head(part, length) for part, length in parts if length)

    def define(self, values: Sequence[Value], emitted: Sequence[Value]) -> None:
        """`emitted` has the parts of all the `values` in a row."""
        rest = iter(emitted)
        for value in values:
            if isinstance(value.type, InFlight):
                self._emitted[value] = tuple(next(rest) for length in value.type.written if length)
            else:
                self._emitted[value] = registers = next(rest)
                registers.name = registers.name or value.name

    def run(self, block: Block) -> None:
        """Emits all of `block` but its Yield."""
        outer = self.loc
        for op in block.ops[:-1]:
            self.loc = op.loc or outer
            with located(op.loc):
                results = rules[op](self, op)
            if results is not None:
                self.define(op.results, [results] if isinstance(results, Value) else results)
        self.loc = outer

    def tensor_map(self, description: TensorMap) -> int:
        """Its number among the kernel's."""
        if description not in self.tensor_maps:
            self.tensor_maps.append(description)
        return self.tensor_maps.index(description)

    # ---- The thread's place in its partition

    def layout(self, value: Value) -> Layout:
        return layout_of(value, self.partition.thread_bits)

    def own(self, layout: Layout, mapping: Bases) -> Value:
        """The image, under a map that moves single bits, of the index of this thread's first element."""
        own = self.image(self.thread, linear.compose(mapping, layout.threads))
        return self.add(own, self.image(self.rank, linear.compose(mapping, layout.blocks))) if layout.blocks else own

    def indices(self, layout: Layout, mapping: Bases) -> Value:
        """The same for each of its elements."""
        return self.add(self.own(layout, mapping), self.linear(linear.compose(mapping, layout.registers)))

    def is_first_in_block(self, layout: Layout) -> Value | None:
        """Whether this thread holds the block's first replica. None if there are no replicas."""
        return self.apply("eq", self.apply("and", self.thread, layout.replicas), 0) if layout.replicas else None

    def is_first(self, layout: Layout) -> Value | None:
        """Whether this thread holds the first replica of all."""
        blocks = (*layout.blocks, *[0] * self.config.block_bits)[: self.config.block_bits]
        replicas = sum(1 << i for i, bit in enumerate(blocks) if not bit)
        in_first_block = self.apply("eq", self.apply("and", self.rank, replicas), 0) if replicas else None
        return self.all(self.is_first_in_block(layout), in_first_block)

    @property
    def first_warp(self) -> int:
        partitions = self.module.partitions
        return sum(earlier.warps for earlier in partitions[: partitions.index(self.partition)])

    def is_leader(self) -> Value | None:
        """Whether this is the elected thread of the partition's first warp. None if it is the only one.

        ptxas knows that only one lane is elected. Under any other condition, it puts each TMA instruction in a loop
        over the lanes, which takes about 100 cycles.
        """
        if self.partition.threads == 1:
            return None
        return self.all(self.apply("eq", self.warp, self.first_warp), self.elect())

    def barrier(self) -> None:
        """Barrier 0 is the whole block's, and each partition has the next of its own."""
        partitions, threads = self.module.partitions, self.partition.warps * WARP_THREADS
        if self.config.tile_blocks > 1:
            self.emit(t.ClusterSync())
        elif threads == WARP_THREADS:
            self.emit(t.WarpSync())
        else:
            number = 1 + partitions.index(self.partition) if len(partitions) > 1 else 0
            self.emit(t.Barrier(self.int32(number), threads))

    def publish(self) -> None:
        """A barrier that need only order the threads' writes to their own block's shared memory before others' reads.

        In a cluster, the whole barrier would also wait for all their accesses to global memory.
        """
        if self.config.tile_blocks == 1:
            return self.barrier()
        self.emit(t.Fence("release.sync_restrict::shared::cta.cluster"))
        self.emit(ClusterArrive(releases=False))
        self.emit(ClusterWait())

    def proxy_fence(self) -> None:
        self.emit(t.Fence("proxy.async.shared::cta"))
