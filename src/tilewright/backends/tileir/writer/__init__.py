"""From our tile IR to Tile IR bytecode."""

from collections.abc import Collection, Mapping, Sequence

from tilewright.backends.tileir.bytecode import encode
from tilewright.backends.tileir.bytecode.model import Module, Version
from tilewright.backends.tileir.bytecode.tables import VERSIONS
from tilewright.backends.tileir.writer.legalise import legalise
from tilewright.backends.tileir.writer.rules import rules
from tilewright.backends.tileir.writer.translator import Translator
from tilewright.core.target import Target
from tilewright.tile.function import Function


def write(
    functions: Sequence[Function],
    version: Version = VERSIONS[-1],
    target: Target | None = None,
    *,
    backward: Mapping[str, Collection[str]] | None = None,
) -> bytes:
    """A module with a kernel for each function, whose parameters are the function's slots.

    Tile IR's views cannot have negative strides. For a function's name, `backward` has the parameters
    that may have some; they are reached by pointers.
    Before 13.3, hints are written only for a `target`.
    """
    audience = "default" if version >= (13, 3) else target.name if target else None
    legal = [legalise(each, version, (backward or {}).get(each.name, ())) for each in functions]
    entries = [Translator(function, rules, version, audience).entry() for function in legal]
    return encode(Module(version, entries))
