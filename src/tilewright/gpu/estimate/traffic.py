"""What a kernel's accesses to global memory ask of L1, of L2 and of memory.

Blocks that run side by side keep roughly in step. So a tile that several blocks of one wave read comes from memory
once, and if all that a wave touches fits in L2, the next wave finds it there too.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tilewright.gpu.analysis.contiguity import LINE, SECTOR
from tilewright.gpu.estimate.arithmetic import SIMPLE
from tilewright.gpu.estimate.cards import BANK_BYTES
from tilewright.gpu.estimate.costs import CONTROL_SLOTS, Costs
from tilewright.gpu.estimate.evaluation import Sample
from tilewright.gpu.estimate.launch import Region
from tilewright.gpu.estimate.resources import Cost
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import Addresses, Distributed
from tilewright.ir.nodes import Effect
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.layout.registers import Layout
from tilewright.layout.shared import WORD

FAR = 1 << 30
"""The distance, in bytes, between elements of which nothing is known."""
L1_CAPACITY = 32 * 1024
"""An array of this many bytes stays in L1, beside the tiles that stream through it."""
MERGING_BLOCKS = 4
"""So many consecutive blocks run near enough to each other for their requests of one line to be merged."""
REALIGNING_SLOTS = {g.Load: 24, g.Store: 32}
"""For a vector that is not aligned: the further accesses, their conditions, and the shifts and shuffles."""
RANGE_SLOTS = 16
"""For each place of such a vector along its row: finding which of its elements are accessed."""
SPLIT_SECTORS = 2
"""TMA's time in L2 for rows that start within a sector. On an H100 that costs a matmul a third."""


@dataclass
class Access:
    """One operation's traffic. Bytes are those of a whole tile, on average over its executions."""

    op: g.Access
    region: Region | None
    distances: dict[int, int]  # in bytes, for each bit of the tile's index
    executions: float  # in the whole launch
    bytes: float  # in whole sectors
    sharing: float | None  # how many blocks of a wave want each tile, if their addresses are known
    is_cached: bool = False  # in L1
    from_memory: float = 0  # the share of `bytes` that memory has to move

    @property
    def writes(self) -> bool:
        return Effect.WRITE in self.op.effect

    @property
    def reads(self) -> bool:
        return Effect.READ in self.op.effect or getattr(self.op, "reduction", None) is not None

    @property
    def layout(self) -> Layout | None:
        return self.op.at.type.layout if isinstance(self.op.at.type, Addresses) else None

    @property
    def is_bulk(self) -> bool:
        """Whether TMA moves the tile, and no thread computes an element's address."""
        return hasattr(self.op, "box") or self.layout is None

    def touched(self, bits: Bases, granule: int) -> int:
        """How many sectors or lines hold the elements that differ only in `bits`."""
        distances = [self.distances.get(bit, 0) for bit in bits]
        near = self.op.where.footprint.element + sum(each for each in distances if each < granule)
        return math.ceil(near / granule) << sum(each >= granule for each in distances)

    @property
    def wanted(self) -> int:
        """The bytes of the tile's own elements."""
        return self.op.at.size * self.op.where.footprint.element

    @property
    def is_partial(self) -> bool:
        """Whether even the whole tile covers only parts of its sectors."""
        return self.touched(tuple(self.distances), SECTOR) * SECTOR > self.wanted

    @property
    def total(self) -> float:
        return self.bytes * self.executions

    @property
    def distinct(self) -> float:
        """The bytes of the whole launch, counting once what the blocks of a wave share."""
        return self.total / (self.sharing or 1)


class Traffic:
    """`everywhere` samples the whole launch, and `wave` has the blocks that start it."""

    def __init__(self, everywhere: Sample, wave: Sample, busy_multiprocessors: int, slowdown: float) -> None:
        self.slowdown = slowdown  # of the multiprocessors, which L2 does not share
        self.everywhere, self.wave, self.busy = everywhere, wave, busy_multiprocessors
        self.card, self.program = wave.launch.card, wave.program
        self.blocks = wave.launch.blocks * wave.parts
        self.accesses = {op: self._measured(op) for op in self.program.all(g.Access)}
        by_region: dict[Region | None, list[Access]] = defaultdict(list)
        for access in self.accesses.values():
            access.is_cached = self._is_cached(access, by_region[access.region])
            by_region[access.region].append(access)
        self._charge_memory(by_region)

    # ---- Where the elements lie

    def _measured(self, op: g.Access) -> Access:
        sample, where = self.everywhere, op.where
        bits = linear.index_bits(where.result.shape)
        executions = sample.executions(op).mean() * self.blocks
        access = Access(op, sample.region(op.array.base), {}, executions, 0, self._sharing(op))
        access.distances = {bit: self._distance(where, bit) for bit in bits}
        weight = sample.weight(op)
        inside = (weight * sample.inside(where)).sum() / weight.sum() if weight.any() else 0
        access.bytes = access.touched(bits, SECTOR) * SECTOR * inside
        return access

    def _distance(self, where: g.Locate, bit: int) -> int:
        if (known := where.footprint.steps[log2(bit)]) is not None:
            return abs(known) * where.footprint.element
        if isinstance(where, g.TileAt):
            axis = next(i for i, bits in enumerate(linear.axis_bits(where.result.shape)) if bit in bits)
            stride = self.wave.integer(where.array.strides[axis])
            elements = linear.apply(linear.coordinate(where.result.shape, axis), bit)
            return FAR if stride is None else abs(int(stride.flat[0])) * elements * where.footprint.element
        first, other = self.wave.address(where), self.wave.address(where, bit)
        return FAR if first is None or other is None else int(np.median(np.abs(other - first)))

    def _sharing(self, op: g.Access) -> float | None:
        addresses = self.wave.address(op.where)
        if addresses is None:
            return None
        addresses, weight = np.broadcast_arrays(addresses, self.wave.weight(op))
        wanted = addresses[weight > 0]
        return wanted.size / np.unique(wanted).size if wanted.size else 1

    def _is_cached(self, access: Access, earlier: list[Access]) -> bool:
        """Whether a load finds its elements in L1: those of a small array, or those beside an earlier load's."""
        if not isinstance(access.op, g.Load):
            return False
        if access.region and access.region.size <= L1_CAPACITY and access.distinct * 2 < access.total:
            return True
        block, own = self.program.blocks[access.op], self.wave.address(access.op.where)
        for other in earlier:
            theirs = self.wave.address(other.op.where)
            if self.program.blocks[other.op] is block and not other.writes and own is not None and theirs is not None:
                apart = int(np.abs(own - theirs).max())
                for distance in sorted(other.distances.values(), reverse=True):
                    apart -= distance if distance <= apart else 0
                if apart < SECTOR:
                    return True
        return False

    # ---- Memory

    def _charge_memory(self, by_region: dict[Region | None, list[Access]]) -> None:
        waves = self.blocks / self.wave.numbers.size
        groups = []
        for region, accesses in by_region.items():
            uncached = [access for access in accesses if not access.is_cached]
            reads = [access for access in uncached if access.reads]
            writes = [access for access in uncached if access.writes]
            groups += [(region.size if region else math.inf, group) for group in (reads, writes) if group]

        footprint = sum(min(max(each.distinct for each in group) / waves, size) for size, group in groups)
        for size, group in groups:
            wanted = sum(access.distinct for access in group)
            moved = min(wanted, size)
            if footprint > self.card.l2_capacity:
                moved = max(moved, self._by_loops(group, size))
            for access in group:
                access.from_memory += moved / wanted / (access.sharing or 1) if wanted else 0

    def _by_loops(self, group: list[Access], size: float) -> float:
        """The bytes that memory moves if each loop has to fetch its tiles anew. Unknown addresses get the doubt."""
        largest: dict[object, float] = defaultdict(float)
        for access in group:
            loop = self.program.loop_around(access.op)
            if access.sharing and isinstance(access.op.where, g.TileAt) and loop:
                largest[loop] = max(largest[loop], access.distinct)
        return sum(largest.values())

    @property
    def evicting(self) -> float:
        """The cycles of writing back what the kernel before has left in L2, less what this one leaves there."""
        moved = {access.op: access.total * access.from_memory for access in self.accesses.values()}
        written = sum(size for op, size in moved.items() if self.accesses[op].writes)
        return max(min(sum(moved.values()), self.card.l2_capacity) - written, 0) / self.card.memory_store_bytes

    # ---- Costs

    def cost(self, op: g.Access, costs: Costs) -> Cost:
        """Of one execution, for one of the hardware's blocks."""
        access = self.accesses[op]
        own = access.bytes / (1 << sum(map(bool, access.layout.blocks)) if access.layout else 1)
        cost = self._in_bulk(access, costs) if access.is_bulk else self._by_threads(access, costs)
        if access.is_cached:
            return cost
        rate = self.card.memory_store_bytes if access.writes else self.card.memory_bytes
        in_memory = own * access.from_memory * self.busy / rate
        passing = 0 if access.reads and access.writes else in_memory  # what streams passes through L2 meanwhile
        in_l2 = max((self._in_l2(access, own) - passing) / self.slowdown, own / self.card.port_bytes)
        return cost + Cost.of(l2=in_l2, memory=in_memory)

    def latency(self, op: g.Access) -> float:
        access, card = self.accesses[op], self.card
        if access.is_cached:
            return card.shuffle_latency
        is_prefetched = any(
            isinstance(each.at.op, g.Locate) and each.at.op.array.base is op.array.base
            for each in self.program.all(g.Prefetch)
        )
        missing = min(access.from_memory * (access.sharing or 1), 1)
        exposed = missing / 2 if is_prefetched else missing  # a prefetch spreads the wait over two iterations
        return card.l2_latency + exposed * (card.memory_latency + card.queueing - card.l2_latency)

    def _in_bulk(self, access: Access, costs: Costs) -> Cost:
        staged = [value for value in access.op.operands() if isinstance(value.type, Distributed)]
        words = sum(costs.layout(tile).count * costs.share(tile) * tile.dtype.bytes for tile in staged) / 4
        writing = costs.issued(SIMPLE * words) + Cost.of(shared=words * costs.warps)
        return costs.issued(SIMPLE * 4 * CONTROL_SLOTS) + writing + Cost.of(shared=access.bytes / BANK_BYTES)

    def _by_threads(self, access: Access, costs: Costs) -> Cost:
        op, where = access.op, access.op.where
        layout, vector, rank = costs.layout(op.at), vector_of(op), len(op.array.strides)
        instructions = math.ceil((layout.count >> len(vector)) * costs.share(op.at))
        # An instruction needs its address and its predicate, and elements narrower than a word need packing.
        addressing = 2 + 2 * rank if isinstance(where, g.ElementsAt) else 2
        packing = where.footprint.element << len(vector) < 4
        slots = instructions * (1 + addressing + packing) + 2 * CONTROL_SLOTS * rank
        wavefronts = access.touched(vector + layout.lanes, LINE)
        if isinstance(op, g.Load | g.Store) and op.is_realigned:
            places = 1 << len(set(where.footprint.segment_bits).intersection(layout.registers).difference(vector))
            slots += instructions * REALIGNING_SLOTS[type(op)] + min(places, instructions) * RANGE_SLOTS
            shuffles = 2 * (where.footprint.element << len(vector)) // WORD
            wavefronts = wavefronts + shuffles + 1 if access.writes else 3 * wavefronts
        warps = costs.warps >> (layout.warps.count(0) if access.writes else 0)
        return costs.issued(SIMPLE * slots) + Cost.of(shared=instructions * wavefronts * max(warps, 1))

    def _in_l2(self, access: Access, own: float) -> float:
        op, card = access.op, self.card
        if access.writes:
            moved = own if access.is_bulk else own * self.overfetch(access)
            if not access.reads and access.is_partial:
                return moved / SECTOR * self.busy / card.l2_partial_stores
            if not access.reads:
                return moved * self.busy / card.l2_store_bytes
            # Updates of one address take turns.
            contended = card.same_address_atomic * self.busy * (access.sharing or 1) / self.wave.numbers.size
            return max(moved * self.busy / card.l2_atomic_bytes, contended)

        rows = op.where.footprint.rows
        requested = own * self._after_multicast(op)
        if access.is_bulk and rows and rows.pitch < SECTOR:
            requested *= SPLIT_SECTORS
        serving = requested / (card.l2_bytes * self._among_neighbours(op))
        asking = requested * self._in_whole_lines(access) / card.l2_common_bytes
        return max(serving, asking) * self.busy

    @staticmethod
    def _in_whole_lines(access: Access) -> float:
        """The bytes of a tile's lines over its own. TMA asks for a line at a time, however short a row is."""
        bits = tuple(access.distances)
        return access.touched(bits, LINE) * LINE / (access.touched(bits, SECTOR) * SECTOR) if access.is_bulk else 1

    def _among_neighbours(self, op: g.Access) -> float:
        """How many neighbouring blocks want each tile."""
        addresses, whole = self.wave.address(op.where), self.wave.numbers.size // MERGING_BLOCKS * MERGING_BLOCKS
        if addresses is None or not whole:
            return 1
        runs = np.broadcast_arrays(addresses, self.wave.numbers)[0][..., :whole].reshape(-1, MERGING_BLOCKS)
        return MERGING_BLOCKS / (1 + float(np.mean(np.count_nonzero(np.diff(np.sort(runs)), axis=1))))

    def overfetch(self, access: Access) -> float:
        """The sectors that a tile's instructions touch, each counted anew, over those of the tile."""
        layout = access.layout
        if layout is None:
            return 1
        together = linear.without(vector_of(access.op) + layout.lanes, ())
        instructions = 1 << len(linear.without(layout.bits, together))
        return instructions * access.touched(together, SECTOR) / access.touched(layout.bits, SECTOR)

    def _after_multicast(self, op: g.Access) -> float:
        """The share of a tile that a block asks for itself."""
        addresses = self.wave.address(op.where) if getattr(op, "multicast", False) else None
        if addresses is None or self.wave.numbers.size < 2:
            return 1
        addresses = np.broadcast_arrays(addresses, self.wave.numbers)[0]
        return 1 - float(np.mean(addresses[..., :-1:2] == addresses[..., 1::2])) / 2


def vector_of(op: g.Access) -> Bases:
    """The index bits that one thread's instruction moves."""
    return getattr(op, "vector", ())
