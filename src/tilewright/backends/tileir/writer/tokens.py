"""Program order as tokens. Tile IR orders only the accesses that a chain of tokens connects."""

from typing import NamedTuple

from tilewright.core.modes import MemoryOrder
from tilewright.ir.nodes import Op
from tilewright.tile.aliasing import FOREIGN, Aliasing, writes
from tilewright.tile.function import Function
from tilewright.tile.ops import Access


class Chain(NamedTuple):
    """For one alias class: what a write must follow if `before_write`, and else what a read must."""

    origin: int
    before_write: bool


class Ordering:
    """The chains that each operation waits for and extends. This encodes `Aliasing.must_follow`."""

    def __init__(self, function: Function) -> None:
        self.aliasing = Aliasing(function)
        acting = [op for op in function.body.walk() if op.effect and not op.region_fields]
        self.origins = {FOREIGN}.union(*(self.aliasing.origins(op) for op in acting if isinstance(op, Access)))
        self.awaited = {chain for op in acting for chain in self.awaits(op)}

    def awaits(self, op: Op) -> list[Chain]:
        if not isinstance(op, Access) or op.order.releases:
            return [Chain(origin, True) for origin in sorted(self.origins)]
        return [Chain(origin, _is_exclusive(op)) for origin in sorted(self.aliasing.origins(op))]

    def extends(self, op: Op) -> list[Chain]:
        """For an operation with regions, what those inside it extend."""
        if op.region_fields:
            inner = (each for each in op.walk() if each.effect and not each.region_fields)
            return sorted({chain for each in inner for chain in self.extends(each)})
        if not isinstance(op, Access) or op.order.acquires:
            origins, kinds = self.origins, {False, True}
        else:
            origins, kinds = set(self.aliasing.origins(op)), {True, not _is_exclusive(op)}
        return sorted(self.awaited.intersection(Chain(origin, kind) for origin in origins for kind in kinds))


def _is_exclusive(access: Access) -> bool:
    return writes(access) or access.order is not MemoryOrder.WEAK
