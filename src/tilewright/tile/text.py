"""The tile IR as text."""

from tilewright.ir.parser import parse_unit
from tilewright.ir.printer import format_unit
from tilewright.tile.function import Function
from tilewright.tile.verifier import verify


def format_function(function: Function, locations: bool = False) -> str:
    return format_unit("tile", function, locations)


def parse_function(text: str, file: str = "<text>") -> Function:
    """A verified function. Raises TileSyntaxError or TileTypeError, with the line in `file`."""
    function = parse_unit("tile", Function, text, file)
    verify(function)
    return function
