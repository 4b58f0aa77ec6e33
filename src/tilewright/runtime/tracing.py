"""What the bridges to PyTorch and JAX share: they meet a launch before its arrays have memory."""

import copy
import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from tilewright.core.dtypes import DType
from tilewright.core.signature import is_named_tuple
from tilewright.runtime.buffers import Buffer

T = TypeVar("T")

DEFINED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""Every kernel, autotuned or not, by the token with which a traced graph refers to it."""

_serials = itertools.count()
_NUMBERS = (int, float)


class Call(NamedTuple):
    """A kernel with all its arguments in order, and the configuration that a tuned one has them from."""

    function: Any
    args: Sequence[Any]
    config: Mapping[str, Any] | None = None


@runtime_checkable
class Tuned(Protocol):
    """What the runtime asks of an autotuned kernel."""

    def launch(self, stream: Any, args: Any, /, *, programmatic_dependent_launch: bool = False) -> None:
        """Runs the best configuration, on its own grid."""

    def best(self, stream: Any, args: Any, /) -> Mapping[str, Any]:
        """The best configuration, after a search if need be."""

    def _best_call(self, stream: Any, args: Any) -> Call:
        """What `launch` launches."""

    def _calls(self, args: Any) -> list[Call]:
        """What each configuration would launch."""

    def _known_winner(self, args: Any) -> int | None:
        """The number of the best configuration for arguments like these, if that needs no search."""

    def _remaining(self, args: Any) -> tuple[int, ...]:
        """The numbers of the configurations that are not pruned for these arguments."""

    def _promising(self, args: Any) -> tuple[int, ...] | None:
        """The same in the order of the estimate, if the search goes by that."""

    def _grid_of(self, call: Call) -> Sequence[int]:
        """The grid for one of `_calls`."""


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


def _never() -> bool:
    return False


is_active: Callable[[], bool] = _never
"""Whether one of PyTorch's tracers is recording this thread. It is replaced once PyTorch is imported."""


def cached(function: Callable[..., T], size: int = 1024) -> Callable[..., T]:
    """A cache for host code that may be traced. A tracer sees the plain function, and leaves nothing in the cache."""
    remembering = functools.lru_cache(size)(function)

    @functools.wraps(function)
    def lookup(*args: Any, **keywords: Any) -> T:
        return (function if is_active() else remembering)(*args, **keywords)

    return lookup


def untraced(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, without the second or so that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def substituted(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with every instance of `kinds` changed, inside tuples, lists, dicts and dataclasses too."""
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, dict):
        return {name: substituted(item, kinds, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [substituted(item, kinds, change) for item in value]
        if is_named_tuple(type(value)):
            return tuple.__new__(type(value), items)  # type: ignore[type-var]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | DType | Buffer):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, substituted(getattr(value, field.name), kinds, change))
    return value
