"""Removes the conversions that need not move data, and makes each of the others once.

- A tile of constants, ranges and broadcasts is rematerialised: computed again, in the layout that is wanted.
- A tile from shared memory is loaded in that layout in the first place.
- A conversion looks through reshapes, permutes and other conversions, to the tile that really holds the elements.
- What is left is hoisted to the block that defines that tile, so out of any loop that only uses it.
"""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tilewright.gpu.analysis.layouts import operand_layout
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Distributed, is_tile, laid_out, layout_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Type
from tilewright.layout.conversion import traded_bits
from tilewright.layout.registers import Layout

DIVISIONS = "div", "rem", "floordiv", "mod", "cdiv"
MOST_QUOTIENTS = 2
"""For each thread. That covers the 256 columns of a matmul's operand, in a producer of 128 threads."""


def remove_conversions(module: Module, context: Context) -> None:
    for partition in module.partitions:
        Placer(Program(module, partition), partition.thread_bits).visit(partition.body)
    remove_dead(module.body)
    _trade_early(Program(module))


def _trade_early(program: Program) -> None:
    """The shuffles that make an 8-bit operand follow its arithmetic at once, and not a wait for the other operand.

    ptxas moves nothing across a wait's loop, but it interleaves them with the exponentials of attention.
    """
    for op in program.all(g.ConvertLayout):
        old, new, block = op.source.type, op.result.type, program.blocks[op]
        if not (isinstance(old, Distributed) and isinstance(new, Distributed) and op.source.op in block.ops):
            continue
        if old.dtype.bytes == 1 and traded_bits(old.layout, new.layout):
            block.ops.remove(op)
            block.ops.insert(block.ops.index(op.source.op) + 1, op)


def _is_small_quotient(op: Op, thread_bits: int) -> bool:
    """Whether `op` divides a few indices by an unknown number, which NVVM would not hoist out of a loop."""
    if not isinstance(op, Elementwise) or op.function not in DIVISIONS or not op.result.dtype.is_integer:
        return False
    return is_tile(op.result) and constant_of(op.args[1]) is None and op.result.size <= MOST_QUOTIENTS << thread_bits


@dataclass
class Scope:
    """A block that is being rebuilt, and the forms of tiles that it has so far."""

    block: Block
    forms: dict[tuple[Value, Hashable], Value] = field(default_factory=dict)


class Placer:
    """Rebuilds a partition. The operations that this pass is about are left out, and made again on demand."""

    def __init__(self, program: Program, thread_bits: int) -> None:
        self.thread_bits = thread_bits
        self.on_demand = program.lazy | {op.result for op in program.all(g.ConvertLayout, g.SharedLoad, g.ToShared)}
        self.lazy = program.lazy
        self.scopes: list[Scope] = []
        self.depths: dict[Value, int] = {}  # how many scopes there are where a tile is defined

    def visit(self, block: Block) -> None:
        self.scopes.append(Scope(block))
        self.depths.update(dict.fromkeys(block.args, len(self.scopes)))
        original, block.ops = block.ops, []
        for op in original:
            self.depths.update((result, len(self.scopes)) for result in op.results if result not in self.lazy)
            if _is_small_quotient(op, self.thread_bits):
                self.depths[op.result] = len(self.scopes)
            if self.on_demand.isdisjoint(op.results):
                wanted = dict.fromkeys(operand for operand in op.operands() if operand in self.on_demand)
                op.substitute({operand: self.as_it_is(operand) for operand in wanted})
                for region in op.regions():
                    self.visit(region)
                block.ops.append(op)
        self.scopes.pop()

    def as_it_is(self, value: Value) -> Value:
        op = value.op
        if not isinstance(op, g.ToShared):
            return self.in_layout(value, layout_of(value, self.thread_bits), op)
        tile = op.source.op.source if isinstance(op.source.op, g.ConvertLayout) else op.source
        return self._once(tile, value.type, origin(tile), lambda: self._add(op, value.type, self._operands(op, None)))

    def in_layout(self, tile: Value, layout: Layout, asking: Op | None) -> Value:
        """`asking` lends its location to a conversion."""
        op, type = tile.op, laid_out(tile.type, layout)
        if isinstance(op, g.ConvertLayout):
            return self.in_layout(op.source, layout, op)
        if op and tile in self.on_demand:
            return self._once(tile, layout, tile, lambda: self._add(op, type, self._operands(op, layout)))
        if type == tile.type:
            return tile
        conversion = g.ConvertLayout(tile).define(type)
        conversion.loc, conversion.result.name = asking.loc if asking else None, tile.name
        return self._once(tile, layout, tile, lambda: self._add(conversion, type, {}))

    def _operands(self, op: Op, layout: Layout | None) -> dict[Value, Value]:
        """For `op` to give its result in `layout`. Without one, they keep their own."""
        return {
            tile: self.in_layout(
                tile, operand_layout(op, tile, layout) if layout else layout_of(tile, self.thread_bits), op
            )
            for tile in dict.fromkeys(filter(is_tile, op.operands()))
        }

    def _add(self, op: Op, type: Type, operands: dict[Value, Value]) -> Value:
        twin = copy.copy(op).define(type)
        twin.substitute(operands)
        twin.result.name = op.result.name
        self.scopes[-1].block.ops.append(twin)
        return twin.result

    def _once(self, tile: Value, form: Hashable, home: Value, make: Callable[[], Value]) -> Value:
        """A form of `tile`. If it is new, it is made in the block that defines `home`, or for a lazy one, here."""
        for scope in self.scopes:
            if (tile, form) in scope.forms:
                return scope.forms[tile, form]
        scopes, self.scopes = self.scopes, self.scopes[: self.depths.get(home)]
        made = self.scopes[-1].forms[tile, form] = make()
        self.scopes = scopes
        return made
