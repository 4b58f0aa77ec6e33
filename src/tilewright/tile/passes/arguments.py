"""Putting constants in place of the scalar arguments whose values the specialisation fixes."""

from tilewright.core.signature import ScalarSpec
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block
from tilewright.tile.function import Function


def use_constant_arguments(function: Function) -> None:
    b, constants = Builder(Block()), {}
    b.loc = function.loc
    for parameter, (slot, *_) in function.slots():
        if isinstance(parameter.spec, ScalarSpec) and parameter.spec.constant is not None:
            constants[slot] = b.constant(parameter.spec.constant, slot.dtype)
    if constants:
        for op in function.body.walk():
            op.substitute(constants)
        function.body.ops[:0] = b.block.ops
