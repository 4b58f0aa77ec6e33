"""What a kernel does to its arrays."""

from dataclasses import dataclass, replace

from tilewright.core.location import Location
from tilewright.core.signature import ArraySpec, ListSpec, Parameter
from tilewright.ir.nodes import Effect
from tilewright.tile.aliasing import FOREIGN, Aliasing
from tilewright.tile.function import Function
from tilewright.tile.ops import Access


@dataclass(frozen=True)
class Usage:
    """Parameters go by their number. An access through a foreign pointer may read or write any of them."""

    read: frozenset[int]
    written: frozenset[int]
    stores: dict[int, Location | None]
    """For each parameter that the kernel stores to by name, the first such store."""


def usage_of(function: Function) -> Usage:
    aliasing = Aliasing(replace(function, parameters=tuple(map(_apart, function.parameters))))
    read: set[int] = set()
    stores: dict[int, Location | None] = {}
    for access in (op for op in function.body.walk() if isinstance(op, Access)):
        origins = aliasing.origins(access)
        if Effect.READ in access.effect:
            read |= origins
        if Effect.WRITE in access.effect and FOREIGN not in origins:
            stores = dict.fromkeys(origins, access.loc) | stores
    return Usage(frozenset(read - {FOREIGN}), aliasing.written - {FOREIGN}, stores)


def _apart(parameter: Parameter) -> Parameter:
    """Without its alias group, a parameter is a class by itself."""
    match parameter.spec:
        case ArraySpec() as array:
            return replace(parameter, spec=replace(array, alias_group=None))
        case ListSpec(element=array):
            return replace(parameter, spec=ListSpec(replace(array, alias_group=None)))
    return parameter
