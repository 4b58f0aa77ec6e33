"""Text with run-time values in it: f-strings, `str`, `repr` and what `print` shows."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewright.core.errors import TileTypeError
from tilewright.core.extensions import Extension
from tilewright.frontend import calls, protocols, strict
from tilewright.frontend.reads import reads
from tilewright.frontend.values import Field, Formatted, Symbol, describe, is_numeric, is_record, known, type_of

Text = str | Formatted


def join(texts: Iterable[Text]) -> Text:
    pieces = tuple(piece for text in texts for piece in (text.pieces if isinstance(text, Formatted) else (text,)))
    strings = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(strings) if len(strings) == len(pieces) else Formatted(pieces)


def field(value: Any, spec: str = "") -> Text:
    """A replacement field. A number in one is formatted as at run time, even if it is a constant."""
    if spec and not is_numeric(value):
        strict.extension(Extension.FORMAT, f"{spec!r} for {describe(value)}")
    if isinstance(value, enum.Enum):
        return format(value, spec)
    if is_numeric(value):
        return Formatted((Field(value, spec),))
    text = as_str(value, spec)
    return format(text, spec) if isinstance(text, str) and not isinstance(value, tuple) else text


def as_str(value: Any = "", spec: str = "") -> Text:
    if isinstance(value, enum.Enum):
        reads().anything_in(value)
        return str(value)
    if isinstance(value, (str, Formatted)):
        return value
    return _by_method(value, "str") or join(_texts(value, spec, str))


def as_repr(value: Any, spec: str = "") -> Text:
    return repr(value) if isinstance(value, str | enum.Enum) else join(_texts(value, spec, repr))


def _by_method(value: Any, name: str) -> Text | None:
    if not (found := protocols.method(value, name)):
        return None
    if not isinstance(text := calls.call(found, value), (str, Formatted)):
        raise TileTypeError(f"__{name}__() must return a string, not {describe(text)}")
    return text


def _quoted(text: Formatted) -> Iterator[Text]:
    """As `repr` would quote and escape it. Its fields are numbers, which need neither."""
    written = "".join(piece for piece in text.pieces if isinstance(piece, str))
    quote = repr(written)[0]
    yield quote
    for piece in text.pieces:
        if isinstance(piece, str):
            yield "".join("\\" + quote if letter == quote else repr(letter)[1:-1] for letter in piece)
        else:
            yield Formatted((piece,))
    yield quote


def _texts(value: Any, spec: str, show: Callable[[Any], str]) -> Iterator[Text]:
    """`show` is `str` or `repr`, for a constant without parts."""
    if isinstance(value, Formatted):
        yield from _quoted(value)
    elif isinstance(value, Symbol) and (known(value) is None or type_of(value).shape):
        yield field(value, spec)
    elif is_numeric(value):
        yield format(known(value), spec)
    elif (text := _by_method(value, "repr")) is not None:
        yield text
    elif type(value) is tuple:
        yield from _listed("(", [("", item) for item in value], ",)" if len(value) == 1 else ")", spec)
    elif isinstance(value, tuple) or is_record(value):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value) if field.repr]
        yield from _listed(
            f"{type(value).__name__}(", [(f"{name}=", getattr(value, name)) for name in names], ")", spec
        )
    else:
        reads().anything_in(value)
        yield show(value)


def _listed(opening: str, items: list[tuple[str, Any]], closing: str, spec: str) -> Iterator[Text]:
    yield opening
    for at, (label, item) in enumerate(items):
        yield ", " * (at > 0) + label
        yield as_repr(item, spec)
    yield closing
