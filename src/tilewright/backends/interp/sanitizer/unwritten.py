"""Elements of an output that no block wrote."""

import numpy as np

from tilewright.backends.interp.accesses import Indexed, Tiled, footprint
from tilewright.backends.interp.state import Argument, Frame, Observer, first_position
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Effect, Op
from tilewright.ir.numerics import Array


class Unwritten(Observer):
    """An output is an argument that the kernel stores to and never reads."""

    def __init__(self) -> None:
        self.inputs: set[Argument] = set()
        self.outputs: dict[Argument, tuple[Op, Array]] = {}  # the first store, and a flag for each byte

    def before(self, frame: Frame, op: Op) -> None:
        if not isinstance(op, Tiled | Indexed) or not (owner := frame.launch.owner(frame[op.view])):
            return
        if Effect.READ in op.effect:
            self.inputs.add(owner)
            return
        if owner not in self.outputs:
            self.outputs[owner] = op, np.zeros(len(owner.span), bool)
        written = self.outputs[owner][1]
        offsets = footprint(op, frame)[1][:, None] - owner.span.start + np.arange(op.view.dtype.bytes)
        written[offsets[(offsets >= 0) & (offsets < written.size)]] = True

    def finish(self) -> None:
        for output, (store, written) in self.outputs.items():
            missed = ~written[output.window.addresses() - output.span.start]
            if output not in self.inputs and missed.any():
                raise TileCheckError(
                    f"Unwritten output: no block wrote {missed.sum()} of the {missed.size} elements of "
                    f"{output.name}; the first is {output.name}{list(first_position(missed))}",
                    store.loc,
                )
