"""Python's operators and built-in functions, on constants, symbols and users' classes alike."""

import ast
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilewright.core.dtypes import bool_
from tilewright.core.errors import TileTypeError
from tilewright.frontend import calls
from tilewright.frontend.forks import Fork
from tilewright.frontend.session import builder, session
from tilewright.frontend.static import check_unrolling
from tilewright.frontend.values import (
    Range,
    Symbol,
    Unusable,
    computed,
    describe,
    ir,
    is_numeric,
    is_record,
    known,
    leaves,
    lift,
    parts,
    type_of,
    unpacked,
)
from tilewright.ir.nodes import Value

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_MAX_CONSTANT_BITS = 1 << 16


def method(value: Any, name: str) -> FunctionType | None:
    """The special method of this name, if the value's class has one in Python."""
    found = None if isinstance(value, (Symbol, int, float)) else getattr(type(value), f"__{name}__", None)
    is_written = isinstance(found, FunctionType) and not calls.is_generated(found)
    return found if is_written and (is_record(value) or isinstance(value, tuple)) else None


def binary(name: str, left: Any, right: Any) -> Any:
    for found, args in (
        (method(left, name), (left, right)),
        (method(right, _MIRRORED.get(name, f"r{name}")), (right, left)),
    ):
        if found and (result := calls.call(found, *args)) is not NotImplemented:
            return result
    if name == "ne" and (parts(left) is not None or method(right, "eq")):
        return negate(binary("eq", left, right))
    if name == "eq" and (ours := parts(left)) is not None:
        theirs = parts(right)
        alike = type(left) is type(right) or (isinstance(left, tuple) and isinstance(right, tuple))
        if not alike or theirs is None or ours.keys() != theirs.keys():
            return False
        return _all([binary("eq", ours[key], theirs[key]) for key in ours])
    if type(right) is int:
        _check_growth(name, left, right)
    return getattr(operator, f"__{name}__")(left, right)


def _check_growth(name: str, left: Any, right: int) -> None:
    if name == "mul" and isinstance(left, tuple):
        check_unrolling(right)
    elif type(left) is int and right > _MAX_CONSTANT_BITS and name in ("pow", "lshift"):
        raise OverflowError("The constant is too large")


def unary(name: str, operand: Any) -> Any:
    if found := method(operand, name):
        return calls.call(found, operand)
    if name == "invert" and isinstance(operand, bool):
        return not operand
    return getattr(operator, f"__{name}__")(operand)


def truth(value: Any) -> bool | Value:
    """A value as a condition."""
    if isinstance(value, Symbol):
        if type_of(value).shape:
            raise TileTypeError(
                f"A condition must be a scalar, not {describe(value)}; "
                "to choose by element, use where(), `&` and `|`"
            )
        return builder().cast(ir(value), bool_) if computed(value) else bool(known(value))
    if found := method(value, "bool") or method(value, "len"):
        return truth(calls.call(found, value))
    return bool(value)


def boolean(value: Any = False) -> Any:
    condition = truth(value)
    return condition if isinstance(condition, bool) else session().wrap(condition)


def negate(value: Any) -> Any:
    if isinstance(value, Symbol) and (computed(value) or type_of(value).shape):
        return session().wrap(builder().apply("not", builder().cast(ir(value), bool_)))
    condition = truth(value)
    return not condition if isinstance(condition, bool) else negate(session().wrap(condition))


def choose(condition: bool | Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    fork, results = Fork(condition), []
    for side, compute in enumerate((then, otherwise)):
        fork.enter(side)
        results.append(compute())
    merged = fork.merge(*results)
    if isinstance(merged, Unusable):
        raise merged.error("this expression")
    fork.close()
    return merged


def _all(items: Any) -> Any:
    conditions = [boolean(item) for item in items]
    if any(condition is False for condition in conditions):
        return False
    undecided = [condition for condition in conditions if condition is not True]
    return functools.reduce(operator.and_, undecided) if undecided else True


def _any(items: Any) -> Any:
    return negate(_all([negate(boolean(item)) for item in items]))


def contains(container: Any, item: Any) -> Any:
    if found := method(container, "contains"):
        return boolean(calls.call(found, container, item))
    if isinstance(container, (tuple, list)):
        return _any([binary("eq", item, member) for member in container])
    if computed(item):
        raise TileTypeError(
            f"A run-time value can be looked for only in a tuple, not in {describe(container)}"
        )
    return (known(item) if isinstance(item, Symbol) else item) in container


def subscript(container: Any, key: Any) -> Any:
    if found := method(container, "getitem"):
        return calls.call(found, container, key)
    if isinstance(container, (tuple, list, dict)) and any(map(computed, leaves(key))):
        raise TileTypeError(
            f"The index of a {type(container).__name__} must be a constant, not {describe(key)}"
        )
    return session().language.adopt(container[key])


def attribute(owner: Any, name: str) -> Any:
    if is_numeric(owner) and not hasattr(owner, name):
        owner = lift(owner)
    declared = getattr(type(owner), name, None)
    if isinstance(declared, property) and declared.fget and (is_record(owner) or isinstance(owner, tuple)):
        return calls.call(declared.fget, owner)
    try:
        return session().language.adopt(getattr(owner, name))
    except AttributeError:
        raise TileTypeError(f"{describe(owner)} has no attribute `{name}`") from None


def items_of(value: Any) -> tuple[Any, ...]:
    """Everything in a tuple or a constant range."""
    items = unpacked(value)
    if isinstance(items, range):
        check_unrolling(len(items))
    return tuple(items)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not _hasattr(owner, name) else attribute(owner, name)


def _hasattr(owner: Any, name: str) -> bool:
    return inspect.getattr_static(owner, name, _hasattr) is not _hasattr


def _len(value: Any) -> Any:
    found = method(value, "len")
    return calls.call(found, value) if found else len(value)


def _range(*bounds: Any) -> range | Range:
    if not 1 <= len(bounds) <= 3:
        raise TileTypeError("range() takes one to three arguments")
    if all(isinstance(bound, int) for bound in bounds):
        return range(*bounds)
    return Range(0, bounds[0], 1) if len(bounds) == 1 else Range(*(*bounds, 1)[:3])


def _replace(record: Any, /, **changes: Any) -> Any:
    if not is_record(record):
        raise TileTypeError(f"dataclasses.replace() takes a frozen dataclass, not {describe(record)}")
    kept = {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}
    return calls.call(type(record), **(kept | changes))


def _reduce(function: Any, items: Any, *initial: Any) -> Any:
    return functools.reduce(functools.partial(calls.call, function), items_of(items), *initial)


BUILTINS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, f"__{name}__"): functools.partial(binary, name) for name in OPERATORS.values()},
    **{getattr(operator, name): functools.partial(unary, name) for name in ("neg", "pos", "invert", "abs")},
    **{same: same for same in (dict, slice, isinstance, type, divmod, round, callable, functools.partial)},
    **{same: same for same in (operator.is_, operator.is_not, operator.index, object.__setattr__)},
    operator.not_: negate,
    operator.truth: boolean,
    operator.contains: contains,
    operator.getitem: subscript,
    dataclasses.replace: _replace,
    functools.reduce: _reduce,
    abs: functools.partial(unary, "abs"),
    all: lambda items: _all(items_of(items)),
    any: lambda items: _any(items_of(items)),
    bool: boolean,
    enumerate: lambda items, start=0: tuple(enumerate(items_of(items), start)),
    getattr: _getattr,
    hasattr: _hasattr,
    len: _len,
    pow: functools.partial(binary, "pow"),
    range: _range,
    reversed: lambda items: unpacked(items)[::-1],
    sum: lambda items, start=0: _reduce(operator.add, items, start),
    tuple: lambda items=(): items_of(items),
    zip: lambda *rows, strict=False: tuple(zip(*map(items_of, rows), strict=strict)),
}
