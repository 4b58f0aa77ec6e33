"""What a variable can hold, beyond ordinary Python constants."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, TypeVar

from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.errors import TileAssignmentError, TileTypeError, TileValueError
from tilewright.frontend.reads import reads
from tilewright.frontend.session import builder, session
from tilewright.ir.builder import Number
from tilewright.ir.nodes import Value
from tilewright.ir.types import Type

T = TypeVar("T")


class Symbol:
    """A typed value: one that the IR computes, or a constant, which is emitted afresh for each use."""

    __slots__ = ("_computed", "_constant", "_type")

    def __init__(self, type: Type, computed: Value | None = None, constant: Number | None = None) -> None:
        self._type = type
        self._computed = computed
        self._constant = constant


def type_of(symbol: Symbol) -> Type:
    return symbol._type


def computed(value: Any) -> Value | None:
    """The IR value behind a symbol that is not a constant."""
    return value._computed if isinstance(value, Symbol) else None


def known(value: Any) -> Number | None:
    """A Python number itself, or the number in every element of a constant symbol."""
    if isinstance(value, Symbol):
        return value._constant
    return value if isinstance(value, (int, float)) else None


def ir(symbol: Symbol) -> Value:
    """The symbol as an operand for the next operation."""
    if symbol._constant is not None:
        return builder().constant(symbol._constant, symbol._type.dtype, symbol._type.shape)
    assert symbol._computed is not None
    return symbol._computed


def default_dtype(number: Number) -> DType:
    """The type that a Python number takes when nothing else gives it one."""
    if isinstance(number, bool):
        return dtypes.bool_
    if isinstance(number, float):
        return dtypes.float32
    for dtype in (dtypes.int32, dtypes.int64, dtypes.uint64):
        if dtype.limits[0] <= number <= dtype.limits[1]:
            return dtype
    raise TileValueError(f"An integer of {number.bit_length()} bits and a sign fits no integer type")


def is_numeric(value: Any) -> bool:
    return isinstance(value, (Symbol, int, float))


def lift(value: Symbol | Number) -> Symbol:
    """Gives a Python number its default type."""
    if isinstance(value, Symbol):
        return value
    number = value if isinstance(value, bool) else value + 0 if isinstance(value, int) else float(value)
    return session().language.symbol(Type(default_dtype(number)), constant=number)


def identical(first: Any, second: Any) -> bool:
    """Whether two values without parts are sure to be the same. 1 is not 1.0, nor is 0.0 -0.0."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Symbol):
        same_source = first._computed is second._computed and repr(first._constant) == repr(second._constant)
        return same_source and first._type == second._type
    return isinstance(first, (int, float, str, bytes, Fixed)) and repr(first) == repr(second)


@dataclass
class Fixed(Generic[T]):
    """A constant inside a record that control flow must not turn into run-time numbers."""

    value: T


@dataclass(frozen=True)
class Range:
    """A `range` with a typed or run-time bound."""

    start: Any
    stop: Any
    step: Any


@dataclass(frozen=True)
class Field:
    """A replacement field of an f-string."""

    value: Any
    spec: str = ""


@dataclass(frozen=True)
class Formatted:
    """Text whose fields may not be known until run time."""

    pieces: tuple[str | Field, ...]

    def __str__(self) -> str:
        return "".join(p if isinstance(p, str) else format(p.value, p.spec) for p in self.pieces)


class Unusable:
    """Stands in a variable that must not be read, and says why. `reason` has a {} for the name."""

    def __init__(self, reason: str, kind: type[TileTypeError] = TileTypeError) -> None:
        self.reason = reason
        self.kind = kind

    def error(self, name: str) -> TileTypeError:
        return self.kind(self.reason.replace("{}", name, 1))

    @staticmethod
    def conflict(first: Any, second: Any, paths: str) -> "Unusable":
        return Unusable(f"The type of {{}} differs {paths}: {describe(first)} and {describe(second)}")


UNBOUND = Unusable("{} is used before it is assigned", TileAssignmentError)
MAYBE_UNBOUND = Unusable("{} is not assigned on every path that leads here")


# ---- Values with parts


def is_record(value: Any) -> bool:
    """Whether `value` is an instance of a frozen dataclass."""
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.frozen and not isinstance(value, DType)


def parts(value: Any) -> dict[Any, Any] | None:
    """The items of a tuple, a dict, a record, a range or a bound method, by key. Other values have no parts."""
    if isinstance(value, (Symbol, int, float)):
        return None
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if type(value) is dict:
        reads().contents(value)
        return value
    if is_record(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value) if hasattr(value, it.name)}
    if isinstance(value, range):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "owner": value.__self__}
    return None


def make_record(cls: type, fields: dict[str, Any]) -> Any:
    """An instance with these fields, made without running any of the class's code."""
    record: Any = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def assemble(cls: type, items: dict[Any, Any]) -> Any:
    """The inverse of `parts`."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items.values())
    if cls is MethodType:
        return MethodType(*items.values())
    return items if cls is dict else make_record(Range if cls is range else cls, items)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with the function applied to everything in it that has no parts."""
    items = parts(value)
    if items is None:
        return function(value)
    mapped = {key: map_leaves(function, item) for key, item in items.items()}
    return value if all(mapped[key] is items[key] for key in items) else assemble(type(value), mapped)


def leaves(value: Any) -> Iterator[Any]:
    items = parts(value)
    if items is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item)


def congruent(first: Any, second: Any) -> bool:
    """Whether one run-time variable can hold either value: they differ only in numbers of one type."""
    if first is second:
        return True
    if is_numeric(first) and is_numeric(second):
        return identical(first, second) or lift(first)._type == lift(second)._type
    ours, theirs = parts(first), parts(second)
    if ours is None or theirs is None:
        return identical(first, second)
    same_kind = type(first) is type(second) or {type(first), type(second)} == {range, Range}
    return same_kind and list(ours) == list(theirs) and all(map(congruent, ours.values(), theirs.values()))


def name_after(variable: str, value: Any) -> None:
    """Names an IR value after the first variable that holds it."""
    if (held := computed(value)) and not held.name:
        held.name = variable


def describe(value: Any) -> str:
    """A value in a few words, for an error message."""
    if type(value) is tuple:
        return f"({', '.join(map(describe, value[:8]))}{', ...' * (len(value) > 8)}{',' * (len(value) == 1)})"
    if isinstance(value, type) or callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value) if isinstance(value, Symbol) or is_record(value) else reprlib.repr(value)


def unpacked(value: Any) -> Sequence[Any]:
    """The items of something that is iterated at compile time."""
    if isinstance(value, (list, dict)):
        reads().contents(value)
    if isinstance(value, (tuple, list, range, str)):
        return value
    if isinstance(value, dict) or (isinstance(value, Symbol) and hasattr(value, "__len__")):
        return tuple(value)  # type: ignore[arg-type]
    if isinstance(value, Range) and all(known(bound) is not None for bound in leaves(value)):
        return range(value.start, value.stop, value.step)
    raise TileTypeError(f"Expected a tuple or a constant range, not {describe(value)}")
