"""Checks each operation by itself: its operands' kinds, shapes and layouts."""

from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import bfloat16, bool_, float4_e2m1fn, float16, float32, tfloat32, uint8
from tilewright.core.errors import TileInternalError, TileTypeError
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.layouts import operand_layout
from tilewright.gpu.analysis.scratch import Scratch
from tilewright.gpu.instructions import SCALED_RUNS
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.ir.types import PIPE, STAGE, Addresses, Distributed, InFlight, Shared, is_tile, layout_of
from tilewright.ir.arith import Cast, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Type
from tilewright.ir.verifier import require, result_of
from tilewright.layout import linear
from tilewright.layout.mma import Unit
from tilewright.layout.registers import Layout
from tilewright.tile import foreign, ops
from tilewright.tile.verifier import TileVerifier

KeepsThreads = Elementwise | Cast | Select | ops.Reshape | ops.Permute | ops.Broadcast | ops.Cat | ops.Insert
"""Operations whose operands must lie where their result does."""


class GpuVerifier(TileVerifier):
    """The tile IR's checks see only dtypes and shapes. Layouts are checked beside them."""

    dialect = "gpu"

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.thread_bits = 0

    def verify(self) -> None:
        try:
            self.run(self.module.body)
        except TileTypeError as fault:
            raise TileInternalError(fault.message, fault.loc) from None

    def fits(self, actual: Type, wanted: Type) -> bool:
        return actual.dtype is wanted.dtype and actual.shape == wanted.shape

    def check_type(self, type: Type) -> None:
        if isinstance(type, Distributed | Addresses) and type.layout:
            require(sorted(type.layout.bits) == list(linear.index_bits(type.shape)), "a layout has each index bit once")
            require(len(type.layout.threads) == self.thread_bits, "a layout is for all of its partition's threads")
            require(len(type.layout.blocks) <= self.module.config.block_bits, "a layout has too many blocks")
        elif self.module.has_reached(Phase.DISTRIBUTED):
            require(type.__class__ is not Type or type.size == 1, f"a tile of {type} has no layout")

    def op(self, op: Op) -> None:
        if isinstance(op, g.Partition):
            require(op in self.module.body.ops, "it must stand in the kernel's body")
            self.thread_bits = op.thread_bits
        super().op(op)
        if self.module.has_reached(Phase.DISTRIBUTED):
            self.check_layouts(op)
        if self.module.has_reached(Phase.ALLOCATED) and isinstance(op, g.UsesScratch):
            needed = Scratch(self.module, self.thread_bits).bytes(op)
            require(needed <= (op.scratch.size if op.scratch else 0), f"it needs {needed} bytes of scratch")

    def rule(self, op: Op) -> Callable[[Any], None]:
        """An operation that extends one of the tile IR has that one's name, and so its check."""
        require(not isinstance(op, ops.Access) or isinstance(op, g.Access), "the GPU IR has its own accesses")
        require(not op.mnemonic.startswith("t."), "the GPU IR has no such operation")
        name = "Access" if isinstance(op, g.Access) else type(op).__name__
        return getattr(self, f"check_{name}", lambda op: None)

    # ---- Kinds and shapes

    def expect_kind(self, value: Value, kind: type[Type], role: str) -> None:
        require(isinstance(value.type, kind), f"{role} must be {kind.__name__}")

    def check_TileAt(self, op: g.TileAt) -> None:
        self.expect_kind(result_of(op), Addresses, "the result")
        self.check_tiled(op, op.result)  # type: ignore[arg-type]

    def check_ElementsAt(self, op: g.ElementsAt) -> None:
        self.expect_kind(result_of(op), Addresses, "the result")
        self.check_indexed(op, op.result)  # type: ignore[arg-type]

    def check_Access(self, op: g.Access) -> None:
        require(isinstance(op.at.op, g.Locate), "`at` must come straight from `g.tile_at` or `g.elements_at`")
        for name in ("fill", "tile", "update", "expected"):
            self.expect(getattr(op, name, None), op.at.type, f"`{name}`")
        for name in ("when", "multicast"):
            self.expect(getattr(op, name, None), Type(bool_), f"`{name}`")
        self.expect_all(op.results, [op.at.type] * len(op.results), "the result")
        if isinstance(op, g.TmaLoad | g.AsyncCopy):
            is_rounded = isinstance(op, g.TmaLoad) and (op.at.dtype, op.slot.dtype) == (float32, tfloat32)
            self.expect(op.slot, Type(op.slot.dtype if is_rounded else op.at.dtype, op.at.shape), "the slot")
            self.check_fill(op)

    def check_SharedStore(self, op: g.SharedStore) -> None:
        self.expect(op.tile, op.slot.type, "the tile")
        self.check_fill(op)

    def check_fill(self, op: g.Fill) -> None:
        slot = op.slot.op
        require(isinstance(slot, g.Slot) and isinstance(slot.stage.op, g.Acquire), "it must fill an acquired stage")

    def check_Slot(self, op: g.Slot) -> None:
        require(isinstance(op.stage.op, g.Acquire | g.Wait), "the stage must come straight from an acquire or a wait")
        tile = result_of(op).type
        require(isinstance(tile, Shared), "the result must be Shared")
        assert isinstance(tile, Shared)
        require(op.offset + tile.layout.bytes <= op.holder.pipeline.stage_bytes, "it must lie inside the stage")

    def check_on_pipe(self, op: g.OnPipe) -> None:
        require(op.pipe.type == PIPE and isinstance(op.pipe.op, g.Pipeline), "it needs a pipe")
        stage = op.stage if isinstance(op, g.Commit | g.Release) else result_of(op)
        require(stage.type == STAGE, "it needs a stage")

    check_Acquire = check_Commit = check_Wait = check_Release = check_on_pipe

    def check_message(self, op: g.Send | g.Receive) -> None:
        require(isinstance(op.pipe.op, g.Channel), "it needs a channel")
        numbers = [*op.operands(), *op.results][1:]
        require(len(numbers) <= 1 and not any(map(is_tile, numbers)), "a message holds at most one number")

    check_Send = check_Receive = check_message

    def check_same_elements(self, op: g.ConvertLayout | g.Share | g.ToShared | g.SharedLoad) -> None:
        self.gives(op, op.source.type)
        require(isinstance(op.source.type, Shared) == isinstance(op, g.SharedLoad), "the source is in the wrong memory")
        require(isinstance(op.result.type, Shared) == isinstance(op, g.ToShared), "the result is in the wrong memory")

    check_ConvertLayout = check_Share = check_ToShared = check_SharedLoad = check_same_elements

    def check_Unpack(self, op: g.Unpack) -> None:
        require(result_of(op).dtype in (float16, bfloat16), "it gives 16-bit floats")
        self.expect_fields(op)

    def check_LookUp(self, op: g.LookUp) -> None:
        require(op.table.dtype is result_of(op).dtype, "it gives the table's entries")
        require(op.table.size == 1 << op.width <= WARP_THREADS, "the table needs a lane for each pattern of bits")
        self.expect_fields(op)

    def expect_fields(self, op: g.Unpack) -> None:
        result, unit = op.result, op.source.dtype.bitwidth
        require(unit in (8, 16, 32) and len(op.bits) == linear.log2(result.size), "it needs a bit for each index bit")
        require((op.start | sum(op.bits)) < op.source.size * unit, "the fields must lie inside the source")
        require((op.start | sum(op.bits)) % 8 + op.width <= 8, "a field must lie within a byte")
        require(op.start & sum(op.bits) < unit, "it cannot exchange elements of the source")

    def check_Wgmma(self, op: g.Wgmma) -> None:
        self.expect_kind(result_of(op), InFlight, "the result")
        self.expect(op.acc, op.result.type, "the accumulator")

    def check_WgmmaWait(self, op: g.WgmmaWait) -> None:
        self.gives(op, *(each.type for each in op.accumulators))
        for waiting, ready in zip(op.accumulators, op.results):
            require(is_tile(waiting) and type(ready.type) is Distributed, "it makes tiles readable")

    def check_Mma(self, op: ops.Mma) -> None:
        if not (scales := g.scales_of(op)):
            return super().check_Mma(op)
        *batch, m, n = op.acc.shape
        depth, runs = op.a.shape[-1], scales["a_scale"].shape[-1]
        elements = float4_e2m1fn if op.a.dtype is uint8 else op.a.dtype
        run = SCALED_RUNS.get((elements, scales["a_scale"].dtype), 0)
        require(run * runs * elements.bitwidth == 8 * depth, "no instruction takes these elements with these scales")
        for tiles, k in (((op.a, op.b), depth), (tuple(scales.values()), runs)):
            self.expect_all(tiles, [Type(tiles[0].dtype, (*batch, *sides)) for sides in ((m, k), (k, n))], "operands")
        self.gives(op, Type(float32, op.acc.shape))

    check_ScaledMma = check_Mma

    # ---- Layouts

    def layout(self, value: Value) -> Layout:
        return layout_of(value, self.thread_bits)

    def expect_layout(self, value: Value, wanted: Layout) -> None:
        if is_tile(value):
            require(self.layout(value) == wanted, f"{value} must have the layout {wanted}")

    def check_layouts(self, op: Op) -> None:
        if isinstance(op, If | For | Loop):
            pairs = [(source, value) for value, sources in joins(op) for source in sources if is_tile(value)]
            for source, value in pairs:
                self.expect_layout(source, self.layout(value))
        elif isinstance(op, g.Mma | g.Wgmma):
            self.check_operands_of_matmul(op)
        elif isinstance(op, KeepsThreads | g.Unpack | foreign.PerElement | g.Scan | g.ElementsAt):
            for tile in filter(is_tile, op.operands()):
                self.expect_layout(tile, operand_layout(op, tile, self.layout(op.results[0])))
        elif isinstance(op, g.Load | g.Store | g.Atomic):
            for tile in (*op.operands(), *op.results):
                self.expect_layout(tile, self.layout(op.at))
        elif isinstance(op, g.Reduce):
            for tile in op.sources:
                self.expect_layout(tile, self.layout(op.sources[0]))

    def check_operands_of_matmul(self, op: g.Mma | g.Wgmma) -> None:
        tiling = op.tiling
        for tile in filter(None, (op.acc, op.result)):
            self.expect_layout(tile, tiling.layout("acc"))
        for name, tile in g.scales_of(op).items():
            self.expect_layout(tile, tiling.layout(name))
        for name, tile in (("a", op.a), ("b", op.b)):
            if isinstance(tile.type, Shared):
                is_readable = tiling.unit is not Unit.WGMMA or tiling.descriptor(name, tile.type.layout)
                require(is_readable, f"its instruction cannot read `{name}` as that lies")
            elif tiling.unit is not Unit.FMA:
                require(name == "a" or tiling.unit is Unit.MMA, "wgmma reads `b` from shared memory")
                self.expect_layout(tile, tiling.layout(name))
