"""From Tile IR bytecode to our tile IR."""

from tilewright.backends.tileir.bytecode import decode
from tilewright.backends.tileir.bytecode.model import Bits, Entry
from tilewright.backends.tileir.reader import arithmetic, memory, structure
from tilewright.backends.tileir.reader.lifter import Lifter
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.signature import HINT_VALUES, Hints, Parameter, ScalarSpec
from tilewright.core.target import Target
from tilewright.ir.passes import remove_dead
from tilewright.tile.function import Function
from tilewright.tile.passes.shapes import simplify_shapes
from tilewright.tile.verifier import verify

RULES = {**arithmetic.rules, **memory.rules, **structure.rules}
_HINTS = {"num_cta_in_cga": "num_ctas", "occupancy": "occupancy", "num_worker_warps_per_cta": "num_worker_warps"}


def read(data: bytes, target: Target | None = None) -> list[Function]:
    """The module's kernels, with the hints for `target`. Each parameter is a scalar or a pointer.

    Raises TileValueError if the data is damaged, and TileUnsupportedFeatureError for what we lack.
    """
    return [_function(entry, target) for entry in decode(data).entries]


def _function(entry: Entry, target: Target | None) -> Function:
    body = Lifter(RULES).kernel(entry)
    parameters = tuple(Parameter(arg.name, ScalarSpec(arg.dtype)) for arg in body.args)
    function = Function(entry.name, parameters, body, _hints(entry, target), entry.loc)
    try:
        verify(function)
    except TileTypeError as error:
        raise TileValueError(f"the Tile IR bytecode is not a valid program: {error.message}", error.loc) from None
    simplify_shapes(body)
    remove_dead(body)
    return function


def _hints(entry: Entry, target: Target | None) -> Hints:
    found = {}
    audiences = entry.hints if isinstance(entry.hints, dict) else {}
    for audience in ("default", target.name) if target else [*audiences, "default"]:
        hints = audiences.get(audience)
        for name, hint in hints.items() if isinstance(hints, dict) else ():
            if name in _HINTS and isinstance(hint, Bits) and hint.bits in HINT_VALUES[_HINTS[name]][0]:
                found[_HINTS[name]] = hint.bits
    return Hints(**found)
