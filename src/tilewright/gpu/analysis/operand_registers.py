"""When a wgmma whose left operand is in registers may stay in flight while the next operand is prepared.

Nothing may write those registers until the wgmma has been waited for. But only the last step of the preparation does,
so the wait can stand just before that, and the reads of shared memory and all earlier steps overlap the wgmma.

That step must become an instruction of its own. ptxas keeps its result apart from what is computed before the wait,
but it removes a mere copy, and then lets the step before write the operand's registers too early.
"""

from dataclasses import dataclass

from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import Distributed
from tilewright.ir.arith import Cast, Elementwise, constant_of
from tilewright.ir.nodes import Op, Value
from tilewright.layout.shared import WORD


@dataclass(frozen=True)
class LastStep:
    """The operation that writes an operand's registers. `tile` passes through the wait, which keeps it behind that."""

    op: Op
    tile: Value

    @property
    def registers(self) -> int:
        """What `tile` takes of each thread while the operand before is still in use."""
        assert isinstance(self.tile.type, Distributed)
        return self.tile.type.layout.count * self.tile.dtype.bytes // WORD


def last_step(program: Program, matmul: g.Mma) -> LastStep | None:
    """Of the left operand, if it is sure to be an instruction."""
    op = origin(matmul.a).op
    if op is None or program.blocks.get(op) is not program.blocks[matmul] or not _computes(program, op):
        return None
    tile = next((each for each in op.operands() if each not in program.rematerialised), None)
    if tile is None or not isinstance(tile.type, Distributed):
        return None
    # An equal instruction elsewhere could stand in for this one.
    has_twin = any(_kind(other) == _kind(op) for other in program.readers(origin(tile)) if other is not op)
    step = LastStep(op, tile)
    return step if step.registers and not has_twin else None


def _computes(program: Program, op: Op) -> bool:
    """Whether no compiler can find that `op` leaves its operand as it is."""
    match op:
        case g.Unpack():
            return True
        case Cast(source):
            return source.dtype.is_float and not isinstance(origin(source).op, Cast)
        case Elementwise("shr", (_, amount)):
            return 0 < (constant_of(amount) or 0) < op.result.dtype.bitwidth - 1
        case Elementwise("add" | "sub" | "mul", args) if op.result.dtype.is_float:
            loaded = program.downstream(each.result for each in program.all(g.Load, g.SharedLoad))
            return all(arg in loaded or constant_of(arg) not in (None, 0, 1) for arg in args)
    return False


def _kind(op: Op) -> tuple[object, ...]:
    return op.mnemonic, getattr(op, "function", None), *(result.dtype for result in op.results)
