"""The thread IR as text."""

from tilewright.ir.parser import parse_unit
from tilewright.ir.printer import format_unit
from tilewright.thread.kernel import Kernel
from tilewright.thread.verifier import verify


def format_kernel(kernel: Kernel, locations: bool = False) -> str:
    return format_unit("thread", kernel, locations)


def parse_kernel(text: str, file: str = "<text>") -> Kernel:
    """A verified kernel. Raises TileSyntaxError or TileTypeError, with the line in `file`."""
    kernel = parse_unit("thread", Kernel, text, file)
    verify(kernel)
    return kernel
