"""What one execution of an operation asks of its multiprocessor. `traffic.py` adds what goes to global memory."""

import math
from functools import cached_property

from tilewright.core.dtypes import float32, float64
from tilewright.core.target import WARP_THREADS, Feature
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.analysis.scratch import combined_bits
from tilewright.gpu.estimate.arithmetic import LANES, LOGIC, SIMPLE, element_cost
from tilewright.gpu.estimate.cards import BANK_BYTES, SCHEDULERS, Card
from tilewright.gpu.estimate.resources import FREE, Cost, Resource
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Distributed, Shared, layout_of, memory_layout_of
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Op, Value
from tilewright.layout import conversion, linear, reduction, shared
from tilewright.layout.conversion import Method
from tilewright.layout.mma import MmaTiling, Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import WORD, SharedLayout
from tilewright.tile import ops

DEPENDENT_ISSUE = 4
"""Cycles from one instruction to the next that needs its result. With fewer elements than that, a warp waits."""
FMA_SLOTS = 1.15
"""In a long run of fused multiply-adds, as measured."""
QUOTIENT_SLOTS = 8
"""What is left of an exact division once the reciprocal is known: three multiply-adds, a check and a branch."""
UNPACKED_PAIR = LOGIC * 2 + SIMPLE
"""A byte permutation or a shift, a mask, and a packed subtraction."""
CONTROL_SLOTS = 4
"""Of a branch or of a step in a pipeline, with the counters that go with it."""

Arithmetic = Elementwise | Cast | Select
Renaming = Constant | Bitcast | Reindexing | ops.Broadcast | ops.View | ops.Assume | g.Locate | g.Alloc | g.Slot
"""Operations that become no instruction of their own."""


class Costs:
    """Of the operations of one partition. One that it has no rule for costs an instruction for each register."""

    def __init__(self, module: Module, partition: g.Partition, card: Card) -> None:
        self.module, self.partition, self.card = module, partition, card
        self.program = Program(module, partition)
        self.warps = 1 if partition.threads else partition.warps

    def of(self, op: Op) -> Cost:
        match op:
            case Elementwise("div", (_, divisor), None) if op.result.dtype is float32:
                count = self.computed(op.result)
                sharing = count - min(self.computed(divisor), count)  # these take another element's reciprocal
                return self._elementwise(op, count - sharing) + self.issued(SIMPLE * QUOTIENT_SLOTS * sharing)
            case Elementwise() | Cast() | Select():
                return FREE if self._is_fused(op) else self._elementwise(op, self.computed(op.result))
            case g.LookUp():
                count = self.layout(op.result).count
                return self.issued(LOGIC * count) + self._shuffles(count)
            case g.Unpack():
                return self.issued(UNPACKED_PAIR * (self.layout(op.result).count / 2))
            case g.Wgmma() | g.Mma():
                return self._matmul(op)
            case ops.Reduce() | ops.Scan():
                return self._reduction(op)
            case g.ConvertLayout(source):
                return self._conversion(source, self.layout(source), self.layout(op.result))
            case g.ToShared(source):
                return self._transfer(self.layout(source), memory_layout_of(op.result))
            case g.SharedStore(tile, slot):
                return self._transfer(self.layout(tile), memory_layout_of(slot))
            case g.SharedLoad(source):
                return self._transfer(self.layout(op.result), memory_layout_of(source))
            case g.WgmmaWait(pending):
                return Cost.of(latency=0 if pending else self.card.wgmma_latency)
            case g.Barrier():
                return self.issued(SIMPLE) + self._barrier()
            case g.Fence() | ops.GridBarrier():
                return Cost.of(latency=2 * self.card.l2_latency)
            case For() | Loop() | If() | g.OnPipe() | Yield():
                return self.issued(SIMPLE * CONTROL_SLOTS)
        return FREE if isinstance(op, Renaming | g.SharedView | g.Access) else self._by_default(op)

    def issued(self, cost: Cost) -> Cost:
        """What it takes for all warps to run instructions that `cost` one on each scheduler."""
        return cost * (self.warps / SCHEDULERS)

    def layout(self, value: Value) -> Layout:
        return layout_of(value, self.partition.thread_bits)

    def share(self, tile: Value) -> float:
        """Of a thread's registers for a tile, those that are not just padding."""
        corners, layout = self.program.corners, self.layout(tile)
        return corners.count(corners.unmasked(tile), layout.registers) / layout.count

    def _by_default(self, op: Op) -> Cost:
        tiles = [value for value in op.results or op.operands() if isinstance(value.type, Distributed)]
        cost = self.issued(SIMPLE * (sum(self.layout(tile).count for tile in tiles) or 1))
        if getattr(op, "scratch", None):  # its tiles are written to shared memory, and read back
            words = sum(self.layout(tile).count for tile in tiles)
            cost += Cost.of(shared=2 * words * self.warps) + self._barrier()
        return cost

    def _barrier(self) -> Cost:
        across_blocks = self.module.config.tile_blocks > 1
        return Cost.of(latency=self.card.exchange_latency + across_blocks * 2 * self.card.l2_latency)

    # ---- Arithmetic

    def _elementwise(self, op: Op, count: int) -> Cost:
        each = element_cost(op, self.card)
        stalls = each[Resource.ARITHMETIC] * max(DEPENDENT_ISSUE - count, 0)
        return self.issued(each * count) + Cost.of(latency=stalls)

    def _is_fused(self, op: Op) -> bool:
        """Whether a product becomes part of a fused multiply-add."""
        if not isinstance(op, Elementwise) or op.function != "mul" or op.rounding:
            return False
        (user, *others) = self.program.users.get(op.result, [op])
        if others or not isinstance(user, Elementwise) or user.function not in ("add", "sub"):
            return False
        products = [arg.op for arg in user.args if isinstance(arg.op, Elementwise) and arg.op.function == "mul"]
        return products[0] is op

    def computed(self, value: Value) -> int:
        """How many of a thread's elements are computed. Copies are not, nor the indices within a vector."""
        differing = self._differing.get(value, -1) & self._needed.get(value, -1)
        return self.program.corners.count(value, tuple(bit for bit in self.layout(value).registers if bit & differing))

    @cached_property
    def _differing(self) -> dict[Value, int]:
        """The mask of the index bits along which a tile's elements may differ, where that is not all."""
        masks: dict[Value, int] = {}
        for op in self.program.ops:
            if isinstance(op, Constant):
                masks[op.result] = 0
            elif isinstance(op, ops.Broadcast):
                masks[op.result] = sum(linear.embed(op.source.shape, op.result.shape))
            elif isinstance(op, Arithmetic):
                masks[op.result] = _union([masks.get(operand, -1) for operand in op.operands()])
        return masks

    @cached_property
    def _needed(self) -> dict[Value, int]:
        """The mask of the index bits along which a tile's users tell its elements apart."""
        masks: dict[Value, int] = {}

        def needed_by(user: Op) -> int:
            if isinstance(user, g.ElementsAt):
                accesses = self.program.users.get(user.result, ())
                return _union([~sum(getattr(access, "vector", ())) for access in accesses])
            return masks.get(user.result, -1) if isinstance(user, Arithmetic) else -1

        for op in reversed(self.program.ops):
            if isinstance(op, Arithmetic):
                masks[op.result] = _union([needed_by(user) for user in self.program.users.get(op.result, ())])
        return masks

    # ---- Moving elements

    def _transfer(self, layout: Layout, memory: SharedLayout) -> Cost:
        """Between registers and shared memory, with the bank conflicts."""
        instructions = 1 << len(shared.transfer(layout, memory, True).outer)
        wavefronts = shared.cycles(layout, memory, True) - instructions
        return self.issued(SIMPLE * (instructions + CONTROL_SLOTS)) + Cost.of(shared=wavefronts * self.warps)

    def _shuffles(self, count: int) -> Cost:
        return self.issued(SIMPLE * count) + Cost.of(shared=count * self.warps, latency=self.card.shuffle_latency)

    def _conversion(self, value: Value, source: Layout, target: Layout) -> Cost:
        element = value.dtype.bytes
        match conversion.method(source, target, element):
            case Method.RENAME:
                return FREE
            case Method.SHUFFLE if element == 1 and conversion.traded_bits(source, target):
                words = target.count // WORD
                return self.issued(LOGIC * 2 * words) + self._shuffles(words)
            case Method.SHUFFLE:
                fetched = target.count << len(conversion.chosen_at_run_time(source, target))
                selects = self.issued(LOGIC * (fetched - target.count))
                return selects if conversion.holds(source.lanes, target.lanes) else selects + self._shuffles(fetched)
            case Method.CLUSTER:
                return self._shuffles(source.count + target.count) + self._barrier()
        stmatrix, cost = self.module.target.has(Feature.STMATRIX), FREE
        for step in conversion.exchanges(source, target, element, self.module.config.scratch_bytes, stmatrix):
            ends = (self._transfer(end.without(step.rounds), step.memory) for end in (step.source, step.target))
            cost += sum(ends, self._barrier()) * (1 << len(step.rounds))
        return cost

    def _reduction(self, op: ops.Reduce | ops.Scan) -> Cost:
        layout = self.layout(op.sources[0])

        def combining(count: int) -> Cost:
            return sum((self._elementwise(each, count) for each in op.body.ops), FREE)

        cost = FREE
        for step in reduction.steps(layout, combined_bits(op, layout))[0]:
            cost = sum((self._conversion(tile, step.arriving, step.layout) for tile in op.sources), cost)
            if step.bit in step.layout.registers:
                cost += combining(math.ceil(step.layout.count // 2 * self.share(op.sources[0])))
            else:
                cost += combining(step.layout.count) + self._shuffles(step.layout.count * len(op.sources))
        return cost * 2 + combining(layout.count) if isinstance(op, ops.Scan) else cost

    # ---- Matmuls

    def _matmul(self, op: g.Wgmma | g.Mma) -> Cost:
        tiling = op.tiling
        rows, _, depth = tiling.instruction
        columns = [width for width in tiling.columns if width] * len(tiling.real_steps)
        instructions = len(columns)  # of one warp
        if tiling.unit is Unit.FMA:
            return self._matmul_by_threads(op, instructions)
        issuers = self.warps / SCHEDULERS if tiling.unit is Unit.WGMMA else self.warps
        flops = 2 * rows * sum(columns) * depth * issuers
        if tiling.unit is Unit.WGMMA:
            left = rows * instructions * isinstance(op.a.type, Shared)
            read = (left + sum(columns)) * depth * tiling.element * issuers
            busy = max(flops / self._rate(tiling, self.card.wgmma_flops), read / BANK_BYTES)
            return Cost.of(tensor=busy, shared=read / BANK_BYTES) + self.issued(SIMPLE * instructions * CONTROL_SLOTS)

        cost = Cost.of(tensor=flops / self._rate(tiling, self.card.mma_flops)) + self.issued(SIMPLE * instructions)
        for name, tile in (("a", op.a), ("b", op.b)):
            if isinstance(tile.type, Shared):
                cost += self._transfer(tiling.layout(name), tile.type.layout)
        return cost + Cost.of(latency=self.card.shuffle_latency * (1 + isinstance(op.b.type, Shared)))

    def _rate(self, tiling: MmaTiling, of_16_bits: float) -> float:
        return self.card.float64_mma_flops if tiling.element == 8 else of_16_bits * 2 / tiling.element

    def _matmul_by_threads(self, op: g.Wgmma | g.Mma, fmas: int) -> Cost:
        """Each word that a warp's lanes load takes a wavefront, even if they all load the same."""
        tiling = op.tiling
        slots = fmas * (LANES / self.card.float64_lanes if op.result.dtype is float64 else FMA_SLOTS)
        if isinstance(op, g.Contract):
            slots *= max(
                sum(isinstance(step, Elementwise | Select) and not self._is_fused(step) for step in op.body.ops), 1
            )
        elements = (
            self.program.corners.count(tile, tiling.layout(name).registers) for name, tile in zip("ab", (op.a, op.b))
        )
        words = sum(elements) * tiling.element / WORD
        staged = sum(tile.size * tile.dtype.bytes for tile in (op.a, op.b) if not isinstance(tile.type, Shared))
        moving = Cost.of(shared=words * self.warps + staged / (WARP_THREADS * WORD))
        return self.issued(SIMPLE * (slots + words / 4)) + moving + self._barrier() * bool(staged)


def _union(masks: list[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
