"""Printing and asserting, at run time."""

import re
from collections.abc import Iterator
from typing import Any

from tilewright.core.dtypes import bool_, float32
from tilewright.core.errors import TileTypeError
from tilewright.core.extensions import Extension
from tilewright.frontend import strict
from tilewright.frontend.session import builder
from tilewright.frontend.text import as_str
from tilewright.frontend.values import Field, Formatted, ir, known
from tilewright.ir.nodes import Value
from tilewright.lang.operands import as_tile, convert, counted, expected
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Assert, Print

_C_FIELD = re.compile(r"%%|%([-+ #0]*\d*(?:\.\d*)?)(?:hh|h|ll|l|L|j|z|t)?([diuoxXeEfFgGaA])|%")
_PYTHON_SPEC = re.compile(r"([<>]?)([-+ ]?)(#?0?\d*(?:\.\d+)?)([dioxXeEfFgGaAu]?)")
_Piece = str | tuple[str, Tile]
"""Text, or a C conversion and what it prints."""


def _conversion(options: str, letter: str, value: Any) -> _Piece:
    tile = counted(as_tile(value, "A printed value"))
    if tile.dtype.is_pointer:
        raise TileTypeError("A pointer cannot be printed; bitcast it to uint64")
    letter = letter or ("f" if tile.dtype.is_float else "d")
    if letter in "di" and not (tile.dtype.is_signed or tile.dtype.is_float):
        letter = "u"
    if (letter in "diuoxX") == tile.dtype.is_float:
        raise TileTypeError(f"The format `{letter}` does not apply to {tile.dtype}")
    return f"%{options}{letter}", convert(tile, float32) if tile.dtype.is_storage_only else tile


def _pieces(value: Any) -> Iterator[_Piece]:
    text = as_str(value)
    for piece in text.pieces if isinstance(text, Formatted) else (text,):
        yield _field(piece) if isinstance(piece, Field) else piece


def _field(field: Field) -> _Piece:
    if match := _PYTHON_SPEC.fullmatch(field.spec):
        align, sign, rest, letter = match.groups()
        return _conversion("-" * (align == "<") + sign.strip("-") + rest, letter, field.value)
    if known(field.value) is None or as_tile(field.value).shape:
        raise TileTypeError(f"The format {field.spec!r} is not supported for a run-time value")
    strict.extension(Extension.FORMAT, repr(field.spec))
    return format(field.value, field.spec)


def _emit(pieces: list[_Piece]) -> None:
    texts, conversions, args = [""], [], list[Value]()
    for piece in pieces:
        if isinstance(piece, str):
            texts[-1] += piece
        else:
            texts.append("")
            conversions.append(piece[0])
            args.append(ir(piece[1]))
    builder().emit(Print(tuple(texts), tuple(conversions), tuple(args)))


def _text(value: Any, what: str) -> str:
    if not isinstance(value, (str, Formatted)):
        raise expected(what, "a constant string", value)
    return str(value)


def print(*args: Any, sep: str = " ", end: str = "\n") -> None:
    """Prints tiles, tuples, constants and f-strings, as the built-in `print` also does in a kernel.

    A constant scalar looks as it does in Python. Tiles, and numbers in an f-string, look as C's
    `%d` and `%f` make them.

    >>> ct.print("halves:", f"{ct.arange(2, dtype=ct.int32) / 2:.1f}")
    halves: [0.0, 0.5]
    """
    pieces: list[_Piece] = []
    for at, arg in enumerate(args):
        pieces += [_text(sep, "`sep`") * (at > 0), *_pieces(arg)]
    _emit([*pieces, _text(end, "`end`")])


def printf(format: str, *args: Any) -> None:
    r"""Prints by a C format, whose integer and floating-point conversions also take tiles.

    >>> ct.printf("%03d%%\n", ct.load(vector, 3, 2))
    [006, 007]%
    """
    text, start, waiting = _text(format, "The format"), 0, list(args)
    pieces: list[_Piece] = []
    for match in _C_FIELD.finditer(text):
        pieces.append(text[start : match.start()])
        start = match.end()
        if match[0] == "%":
            raise TileTypeError(f"The format has an unsupported conversion at {text[match.start() :]!r}")
        if match[0] != "%%" and not waiting:
            raise TileTypeError(f"The format has more conversions than the {len(args)} values given")
        pieces.append("%" if match[0] == "%%" else _conversion(match[1], match[2], waiting.pop(0)))
    if waiting:
        raise TileTypeError(f"The format has fewer conversions than the {len(args)} values given")
    _emit([*pieces, text[start:]])


def assert_(cond: Any, /, message: str | None = None) -> None:
    """Stops the kernel, with the message and the source line, unless every element is true.

    >>> ct.assert_(ct.load(vector, 0, 8) >= 0, "negative input")
    """
    if (tile := as_tile(cond, "The condition")).dtype is not bool_:
        raise expected("The condition", "of bools", cond)
    builder().emit(Assert(ir(tile), "" if message is None else _text(message, "The message")))
