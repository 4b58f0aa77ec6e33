"""Reverse-mode differentiation of one block's program."""

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.reverse import control, memory, reductions, tiles  # noqa: F401 (they fill the table of rules)
from tilewright.autograd.reverse.sweep import Contest, Context, Sweep
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block

__all__ = ["Contest", "Context", "adjoint_of"]


def adjoint_of(body: Block, context: Context) -> Block:
    """What one block contributes to the gradients, as AddTile and AddElements. It runs on the forward grid."""
    emitter = Emitter(Block())
    Sweep(emitter, context, {}).run(body)
    emitter.emit(Yield())
    return emitter.block
