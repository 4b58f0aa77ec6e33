"""What the bridges to PyTorch and JAX share: they meet a launch before its arrays have memory."""

import copy
import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import DType
from tilewright.core.signature import is_named_tuple

DEFINED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""Every kernel, autotuned or not, by the token with which a traced graph refers to it."""

_serials = itertools.count()


class Hinted:
    """Stands in for a kernel whose hints are replaced in traced code."""

    def __init__(self, token: str, hints: dict[str, Any]) -> None:
        self.token, self.hints = token, hints

    def replace_hints(self, **hints: Any) -> "Hinted":
        return Hinted(self.token, {**self.hints, **hints})


def token_for(kernel: object, name: str) -> str:
    DEFINED[token := f"{name}#{next(_serials)}"] = kernel
    return token


def under_torch_compile() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def substituted(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with every instance of `kinds` changed, inside tuples, lists and dataclasses too."""
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, tuple | list):
        items = [substituted(item, kinds, change) for item in value]
        if is_named_tuple(type(value)):
            return tuple.__new__(type(value), items)  # type: ignore[type-var]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | DType):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, substituted(getattr(value, field.name), kinds, change))
    return value
