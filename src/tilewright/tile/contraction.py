"""An operation that only the GPU lowering makes, and so no other back end needs a rule for."""

from dataclasses import field

from tilewright.ir.nodes import Block, operation
from tilewright.tile.ops import Mma


@operation("contract")
class Contract(Mma):
    """A matmul over other functions than multiply and add.

    For each k in turn, element (m, n) of `acc` becomes `body(acc[m, n], a[m, k], b[k, n])`. The body works on scalars,
    as a Reduce's does.
    """

    body: Block = field(kw_only=True)
