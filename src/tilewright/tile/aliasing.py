"""Which memory each access may touch, and the order that accesses must therefore keep."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from tilewright.core.modes import MemoryOrder
from tilewright.core.signature import ArraySpec, ListSpec, Parameter
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.tile.function import Function
from tilewright.tile.ops import Access, Advance, Assume, ListItem

Origins = frozenset[int]
"""Alias classes. A class has the number of the first parameter in it."""

FOREIGN = -1
"""The class of memory that belongs to no array parameter."""


def writes(op: Op) -> bool:
    return Effect.WRITE in op.effect


class Aliasing:
    """Follows each pointer back to the parameters that it may come from.

    A pointer that was passed as a scalar, loaded, or made from an integer may point anywhere.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self._specs = {slots[0]: parameter.spec for parameter, slots in function.slots()}
        self._classes = _alias_classes(function.parameters)
        self._anywhere = frozenset([FOREIGN, *self._classes.values()])
        self._origins: dict[Value, Origins] = defaultdict(frozenset)
        self._propagate()
        stores = (op for op in function.body.walk() if isinstance(op, Access) and writes(op))
        self.written: Origins = frozenset().union(*map(self.origins, stores))

    def _propagate(self) -> None:
        pending: list[tuple[Value, Origins]] = []
        derived: dict[Value, list[Value]] = defaultdict(list)
        for parameter, slots in self.function.slots():
            known = parameter.name in self._classes
            pending.append((slots[0], frozenset([self._classes[parameter.name]]) if known else self._anywhere))
        for op in self.function.body.walk():
            if isinstance(op, If | For | Loop):
                edges = [edge for edge in joins(op) if edge[0].dtype.is_pointer]
            else:
                opaque = isinstance(op, Access) or op.region_fields
                made = [result for result in op.results if result.dtype.is_pointer]
                edges = [(result, () if opaque else tuple(op.operands())) for result in made]
            for pointer, operands in edges:
                sources = [operand for operand in operands if operand.dtype.is_pointer]
                for source in sources:
                    derived[source].append(pointer)
                if not sources:
                    pending.append((pointer, self._anywhere))
        while pending:
            pointer, origins = pending.pop()
            if not origins <= self._origins[pointer]:
                self._origins[pointer] |= origins
                pending += [(later, origins) for later in derived[pointer]]

    def origins(self, access: Access) -> Origins:
        return self._origins[access.array.base]

    def classes_of(self, names: Iterable[str]) -> Origins:
        return frozenset(self._classes[name] for name in names if name in self._classes)

    def may_overlap(self, first: Access, second: Access) -> bool:
        return not self.origins(first).isdisjoint(self.origins(second))

    def is_read_only(self, access: Access) -> bool:
        """Whether no operation of the function may write what `access` reads."""
        return self.written.isdisjoint(self.origins(access))

    def is_disjoint_item(self, pointer: Value) -> bool:
        """Whether `pointer` starts an array of a list whose arrays do not overlap each other."""
        spec = self._specs.get(pointer.op.table) if isinstance(pointer.op, ListItem) else None
        return isinstance(spec, ListSpec) and spec.element.alias_group is None

    def may_overlap_itself(self, access: Access) -> bool:
        """Whether two different indices into the view of `access` may name the same element."""
        view = access.array
        if len(view.strides) == 1 and constant_of(view.strides[0]):
            return False
        base = view.base
        while isinstance(base.op, Advance | Assume):
            base = next(base.op.operands())
        spec = self._specs.get(base.op.table if isinstance(base.op, ListItem) else base)
        array = spec.element if isinstance(spec, ListSpec) else spec
        if not isinstance(array, ArraySpec) or array.overlaps_itself:
            return True
        # The promise is about the parameter's own strides, so the view must use each of them at most once.
        slots = base.op.results if base.op else self.function.body.args[self.function.body.args.index(base) :]
        unused: list[object] = [size.constant or slot for size, slot in zip(array.strides, slots[1 + array.ndim :])]
        for stride in view.strides:
            known = constant_of(stride) or stride
            if known not in unused:
                return True
            unused.remove(known)
        return False

    def written_parameters(self) -> tuple[Parameter, ...]:
        """The arrays and lists that may change, through their own name or an alias."""
        return tuple(p for p in self.function.parameters if self._classes.get(p.name) in self.written)

    def must_follow(self, later: Op, earlier: Op) -> bool:
        """Whether two operations with effects have to keep their order."""
        if isinstance(later, Access) and isinstance(earlier, Access):
            if earlier.order.acquires or later.order.releases:
                return True
            coherent = MemoryOrder.WEAK not in (later.order, earlier.order)
            return (writes(later) or writes(earlier) or coherent) and self.may_overlap(later, earlier)
        return True

    @cached_property
    def tokens(self) -> dict[Op, tuple[Op, ...]]:
        """For each operation with an effect, those that may have run before it and that it must follow.

        In a loop these include later operations, and the operation itself, from earlier iterations.
        """
        found: dict[Op, tuple[Op, ...]] = {}

        def visit(block: Block, before: list[Op]) -> list[Op]:
            for op in block.ops:
                if isinstance(op, If):
                    branches = visit(op.then, before) + visit(op.otherwise, before)
                    before = list(dict.fromkeys(branches))
                elif isinstance(op, For | Loop):
                    before = visit(op.body, list(dict.fromkeys([*before, *filter(_acts, op.body.walk())])))
                elif _acts(op):
                    found[op] = tuple(earlier for earlier in before if self.must_follow(op, earlier))
                    before = before if op in before else [*before, op]
            return before

        visit(self.function.body, [])
        return found


def _acts(op: Op) -> bool:
    return bool(op.effect) and not op.region_fields


def _alias_classes(parameters: tuple[Parameter, ...]) -> dict[str, int]:
    classes: dict[str, int] = {}
    groups: dict[int, int] = {}
    for number, parameter in enumerate(parameters):
        spec = parameter.spec.element if isinstance(parameter.spec, ListSpec) else parameter.spec
        if isinstance(spec, ArraySpec):
            group = spec.alias_group
            classes[parameter.name] = number if group is None else groups.setdefault(group, number)
    return classes
