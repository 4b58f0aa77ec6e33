"""A run-time `if`, and the merging of what its two branches computed."""

from functools import cached_property
from typing import Any

from tilewright.frontend.session import session
from tilewright.frontend.values import (
    MAYBE_UNBOUND,
    UNBOUND,
    Symbol,
    Unusable,
    assemble,
    computed,
    congruent,
    identical,
    ir,
    lift,
    map_leaves,
    name_after,
    parts,
    type_of,
)
from tilewright.ir.control import If, Yield
from tilewright.ir.nodes import Block, Value

Variables = dict[str, Any]


class Fork:
    """An If under construction. Fill its `blocks`, merge their values, then `close` it."""

    def __init__(self, condition: Value, before: Variables | None = None) -> None:
        self.before = before or {}
        """Variables as they were ahead of the branches. Most stay so, and need no merging."""
        self.session = session()
        self.session.nest()
        self.builder = self.session.builder
        self.outer = self.builder.block
        self.blocks = (Block(), Block())
        self.op = If(condition, *self.blocks)
        self.op.loc = self.builder.loc
        self.yields: tuple[list[Value], list[Value]] = ([], [])

    def enter(self, side: int) -> None:
        self.builder.block = self.blocks[side]

    def close(self) -> None:
        self.builder.loc = self.op.loc
        for side in (0, 1):
            self.enter(side)
            self.builder.emit(Yield(tuple(self.yields[side])))
        self.builder.block = self.outer
        self.outer.ops.append(self.op)
        self.session.nesting -= 1

    def merge(self, first: Any, second: Any) -> Any:
        """One value for two: whichever the branch that ran computed."""
        if first is second:
            return first
        if isinstance(first, Unusable) or isinstance(second, Unusable):
            reasons = [value for value in (first, second) if isinstance(value, Unusable)]
            return next((reason for reason in reasons if reason is not UNBOUND), MAYBE_UNBOUND)
        if not congruent(first, second):
            return Unusable.conflict(first, second, "between the branches")
        return self._merge_congruent(first, second)

    def merge_variables(self, first: Variables | None, second: Variables | None) -> Variables | None:
        """Where a side lacks a variable, or is None, nothing will read what that side gives."""
        if first is None and second is None:
            return None
        first, second, before = first or {}, second or {}, self.before
        merged = first | second
        changed = [name for side in (first, second) for name, it in side.items() if before.get(name, side) is not it]
        for name in dict.fromkeys(changed):
            if name in first and name in second:
                merged[name] = self.merge(first[name], second[name])
            else:
                merged[name] = self._export(merged[name], side=int(name in second))
            name_after(name.lstrip("$"), merged[name])
        return merged

    def _merge_congruent(self, first: Any, second: Any) -> Any:
        if identical(first, second):
            return first
        ours, theirs = parts(first), parts(second)
        if ours is not None and theirs is not None:
            return assemble(type(first), {key: self._merge_congruent(ours[key], theirs[key]) for key in ours})
        if first is True and second is False:
            return self.session.wrap(self.op.condition)
        first, second = lift(first), lift(second)
        return first if identical(first, second) else self._result(first, second)

    def _export(self, value: Any, side: int) -> Any:
        def export(leaf: Any) -> Any:
            if computed(leaf) not in self._local:
                return leaf
            filler = type(leaf)(type_of(leaf), constant=0)
            return self._result(filler, leaf) if side else self._result(leaf, filler)

        return map_leaves(export, value)

    @cached_property
    def _local(self) -> set[Value]:
        return {result for block in self.blocks for op in block.ops for result in op.results}

    def _result(self, first: Symbol, second: Symbol) -> Symbol:
        for side, symbol in enumerate((first, second)):
            self.enter(side)
            self.yields[side].append(ir(symbol))
        self.op.results += (Value(type_of(first), self.op),)
        return self.session.wrap(self.op.results[-1])
