"""Computes in 16-bit floats, two to an instruction, where that gives the same bits as the wider type.

    (x.astype(float32) * gain.astype(float32)).astype(bfloat16)     becomes     x * gain
    (codes - zeros).astype(bfloat16)                                becomes     codes.astype(...) - zeros.astype(...)

The first holds because 16-bit arithmetic is defined as that of float32, rounded. The second holds where range
analysis shows that nothing wraps around or rounds, and it leaves `codes` for `unpack_fields` to convert.
"""

import copy
import math

from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.modes import RoundingMode
from tilewright.gpu.analysis.bit_fields import SMALL_FLOATS
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.ranges import Ranges, Rearranging, rounds_to_nearest
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.ir.ops import in_place_of
from tilewright.gpu.options import Context
from tilewright.ir import numerics
from tilewright.ir.arith import Cast, Constant, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.tile.function import Function

HALVES = {
    dtypes.float16: (dtypes.float16, *SMALL_FLOATS),
    dtypes.bfloat16: (dtypes.bfloat16, *SMALL_FLOATS, dtypes.float8_e8m0fnu),
}
"""For each 16-bit type, the floats whose values it holds."""
DEEPEST = 12
"""Operations behind a cast that are looked at. Dequantising with zero points takes about eight."""


def narrow_arithmetic(function: Function, context: Context) -> None:
    program = Program(function)
    casts = [op for op in program.all(Cast) if op.result.dtype in HALVES and op.result.size > 1]
    ranges, has_changed = Ranges(program.ops if casts else ()), False
    for op in filter(rounds_to_nearest, casts):
        narrower = Narrower(program, ranges, op.result.dtype)
        if narrower.gains(op.source) and context.allows("packed_arithmetic", op):
            with instead_of(program.blocks[op], op) as b:
                narrower.build(b, op.source)
                in_place_of(op, b.block.ops[-1])
            context.explain(op, f"the arithmetic before it is done in {op.result.dtype}, which gives the same bits")
            has_changed = True
    if has_changed:
        remove_dead(function.body)


class Narrower:
    """Computes a tile again, in the type `half`."""

    def __init__(self, program: Program, ranges: Ranges, half: DType) -> None:
        self.program, self.ranges, self.half = program, ranges, half
        self._built: dict[Value, Value] = {}

    def gains(self, tile: Value) -> bool:
        """Whether `tile` is rearranged from arithmetic that can be narrowed, and that nothing else needs."""
        for _ in range(DEEPEST):
            if len(self.program.users.get(tile, ())) > 1 or not (operands := self._operands(tile)):
                return False
            if isinstance(tile.op, Elementwise):
                return True
            tile = operands[0]
        return False

    def build(self, b: Builder, tile: Value, depth: int = DEEPEST) -> Value:
        """`tile`, rounded to the narrow type."""
        if tile not in self._built:
            op, operands = tile.op, self._operands(tile) if depth else []
            narrow = {operand: self.build(b, operand, depth - 1) for operand in operands}
            if isinstance(op, Constant) and self._fits(tile):
                self._built[tile] = b.constant(op.value, self.half, tile.shape)
            elif op is None or not narrow:
                self._built[tile] = b.cast(tile, self.half)
            elif isinstance(op, Cast):
                self._built[tile] = narrow[op.source]
            else:
                twin = copy.copy(op)
                twin.substitute(narrow)
                if isinstance(twin, Elementwise):
                    twin.rounding = RoundingMode.RN  # as the cast did, so it may not fuse with a later sum
                self._built[tile] = b.value(twin, self.half, tile.shape)
        return self._built[tile]

    def _operands(self, tile: Value) -> list[Value]:
        """What to narrow in place of `tile`, if its operation then gives `tile` rounded."""
        op, is_exact = tile.op, self.ranges.is_exact(tile)
        match op:
            case _ if tile.dtype is self.half:
                return []
            case Cast(source) if tile.dtype.is_float or source.dtype.is_integer:  # an integer has no -0.0
                keeps_values = is_exact or (tile.dtype is dtypes.float32 and self._fits(source))
                return [source] if keeps_values else []
            case Elementwise(function, args) if rounds_to_nearest(op) and all(map(self._fits, args)):
                if tile.dtype is dtypes.float32:
                    return list(args) if function in ("add", "sub", "mul") else []
                return list(args) if function in ("add", "sub") and is_exact else []  # a product may give -0.0
        return list(op.operands()) if isinstance(op, Rearranging) else []

    def _fits(self, tile: Value, depth: int = DEEPEST) -> bool:
        """Whether the narrow type holds every element exactly."""
        known, op = self.ranges[tile], tile.op
        if tile.dtype in HALVES[self.half] or (known and known.fits(self.half)):
            return True
        if tile.dtype is not dtypes.float32 or not depth:
            return False
        if isinstance(op, Constant):
            return math.isfinite(op.value) and float(numerics.constant(op.value, self.half)) == op.value
        return isinstance(op, Rearranging | Cast) and all(self._fits(each, depth - 1) for each in op.operands())
