"""Runs a grid that is too tall for the hardware, whose y and z end at 65535, along x alone."""

from tilewright.core.dtypes import int32
from tilewright.core.signature import Parameter, ScalarSpec
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.tile.function import Function
from tilewright.tile.ops import BlockId, NumBlocks


def flatten_grid(function: Function) -> Function:
    """A copy that takes the user's grid as three more arguments, for a 1-D grid of as many blocks."""
    flat = function.clone()
    sides = tuple(Value(Type(int32), name=f"grid_{axis}") for axis in "xyz")
    builder = Builder(Block())
    builder.loc = function.loc
    block = builder.value(BlockId(0), int32)
    row = builder.apply("div", block, sides[0])
    position = (
        builder.apply("rem", block, sides[0]),
        builder.apply("rem", row, sides[1]),
        builder.apply("div", row, sides[1]),
    )
    replaced = {
        op.result: (position if isinstance(op, BlockId) else sides)[op.axis]
        for op in flat.body.walk()
        if isinstance(op, BlockId | NumBlocks)
    }
    for op in flat.body.walk():
        op.substitute(replaced)
    flat.body = Block(flat.body.args + sides, builder.block.ops + flat.body.ops)
    flat.parameters += tuple(Parameter(side.name, ScalarSpec(int32)) for side in sides)
    return flat
