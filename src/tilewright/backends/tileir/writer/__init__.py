"""From our tile IR to Tile IR bytecode."""

from collections.abc import Collection, Sequence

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
    locations: bool = True,
    backward: Collection[str] = (),
) -> bytes:
    """A module with a kernel for each function, whose parameters are the function's slots.

    Tile IR's views cannot have negative strides, so the parameters named in `backward` are reached by pointers.
    Before 13.3, hints are written only for a `target`.
    """
    audience = "default" if version >= (13, 3) else target and target.name
    legal = [legalise(function, version, backward) for function in functions]
    entries = [Translator(function, rules, version, audience).entry() for function in legal]
    return encode(Module(version, entries), locations)
