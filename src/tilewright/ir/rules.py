"""Tables that say what a back end does with each operation."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.ir.nodes import Op

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Rules:
    """A function for each class of operation. `@rules(Load)` adds one; `rules[op]` finds it."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.table: dict[type[Op], Callable[..., Any]] = {}

    def __call__(self, *classes: type[Op]) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for cls in classes:
                assert cls not in self.table, f"{self.owner} has two rules for {cls.mnemonic}"
                self.table[cls] = rule
            return rule

        return register

    def __getitem__(self, op: Op) -> Callable[..., Any]:
        try:
            return self.table[type(op)]
        except KeyError:
            raise TileUnsupportedFeatureError(f"{self.owner} cannot run `{op.mnemonic}`", op.loc) from None
