"""Stepping through a kernel's own source, with pdb's commands."""

from tilewright.backends.base import Grid
from tilewright.backends.interp.debugger.prompt import Prompt
from tilewright.backends.interp.debugger.stops import Call, Stops
from tilewright.backends.interp.state import Frame, Launch, Observer
from tilewright.ir.nodes import Op
from tilewright.tile.notes import Breakpoint, Statement


class Debugger(Observer):
    """Keeps each block's stack of calls, and opens the prompt where a block is to stop."""

    def __init__(self, launch: Launch) -> None:
        self.stops = Stops(launch)
        self.stacks: dict[Grid, list[Call]] = {}

    def before(self, frame: Frame, op: Op) -> None:
        if not isinstance(op, Statement | Breakpoint) or op.loc is None:
            return
        stack, depth = self.stacks.setdefault(frame.block, []), len(list(op.loc.chain()))
        del stack[depth:]
        if isinstance(op, Statement):
            stack[depth - 1 :] = [Call(op, op.loc, [frame[value] for value in op.values])]
        if self.stops.reached(frame.block, stack, op):
            Prompt(self.stops, frame.block, stack).cmdloop()

    def retire(self, frame: Frame) -> None:
        self.stacks.pop(frame.block, None)
        self.stops.retire(frame.block)
