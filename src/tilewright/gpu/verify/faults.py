"""How the verifier complains."""

from tilewright.core.errors import TileInternalError
from tilewright.gpu.ir.text import GpuPrinter
from tilewright.ir.nodes import Op


def require(condition: object, op: Op, complaint: str) -> None:
    """The user cannot write GPU IR, so a broken rule is a fault of the compiler."""
    if not condition:
        raise TileInternalError(f"invalid `{op.mnemonic}`: {complaint}\n  {GpuPrinter().heading(op)}", op.loc)
