"""Divides by multiplying, where each iteration of a pipelined loop divides a number by the same divisor.

A GPU has no integer division. ptxas makes a reciprocal in floating point, in the loop, and the 35 instructions that
wait for each other stand between one wgmma and the next. With r = (2**32 - 1) // d made before the loop, the high
half of n * r is the quotient or one less, for any n up to 2**31 (after Granlund and Montgomery, 1994).
"""

from typing import NamedTuple

from tilewright.core.dtypes import int32, uint32
from tilewright.gpu.analysis.program import Program, inputs
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Op, Value

ALL_ONES = (1 << 32) - 1


class Reciprocal(NamedTuple):
    sign: Value  # 0 or -1
    magnitude: Value
    multiplier: Value


def hoist_reciprocals(module: Module, context: Context) -> None:
    program = Program(module)
    pipelined = {loop for wait in program.all(g.Wait) if (loop := program.loop_around(wait))}
    innermost = pipelined - {outer for loop in pipelined for outer in program.loops_around(loop)}
    reciprocals: dict[tuple[Op, Value], Reciprocal] = {}
    for op in program.all(Elementwise):
        loop = program.loop_around(op)
        if not (loop and loop in innermost and _divides_by_invariant(op, loop) and context.allows("reciprocals", op)):
            continue
        divisor = op.args[1]
        if (loop, divisor) not in reciprocals:
            with before(program.blocks[loop], loop) as b:
                reciprocals[loop, divisor] = _invert(b, divisor)
        with instead_of(program.blocks[op], op) as b:
            _divide(b, op, reciprocals[loop, divisor])
        context.explain(op, "divides by a reciprocal that is made before the loop")


def _divides_by_invariant(op: Elementwise, loop: For | Loop) -> bool:
    if op.function not in ("floordiv", "mod") or op.result.dtype is not int32 or op.result.shape:
        return False
    divisor = op.args[1]
    return divisor in inputs(loop) and constant_of(divisor) is None


def _invert(b: Builder, divisor: Value) -> Reciprocal:
    sign = b.apply("shr", divisor, 31)
    magnitude = b.apply("max", b.cast(_with_sign(b, divisor, sign), uint32), 1)
    return Reciprocal(sign, magnitude, b.apply("div", ALL_ONES, magnitude))


def _with_sign(b: Builder, number: Value, sign: Value) -> Value:
    """Negated, if `sign` is -1 and not 0."""
    return b.apply("sub", b.apply("xor", number, sign), sign)


def _divide(b: Builder, op: Elementwise, reciprocal: Reciprocal) -> None:
    """Both take the divisor's sign off. Then a negative number's quotient is the complement of its complement's."""
    number, divisor = op.args
    is_negative = b.select(b.apply("lt", divisor, 0), b.apply("lt", 0, number), b.apply("lt", number, 0))
    complement = b.apply("sub", 0, b.cast(is_negative, int32))
    natural = b.cast(b.apply("xor", _with_sign(b, number, reciprocal.sign), complement), uint32)

    guess = b.apply("mulhi", natural, reciprocal.multiplier)
    rest = b.apply("sub", natural, b.apply("mul", guess, reciprocal.magnitude))
    exact = b.apply("add", guess, b.cast(b.apply("le", reciprocal.magnitude, rest), uint32))
    quotient = b.apply("xor", b.cast(exact, int32), complement)
    if op.function == "mod":
        b.apply("sub", number, b.apply("mul", quotient, divisor))
    g.in_place_of(op, b.block.ops[-1])
