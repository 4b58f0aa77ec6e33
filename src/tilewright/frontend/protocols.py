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
from tilewright.frontend import calls, strict, text
from tilewright.frontend.forks import Fork
from tilewright.frontend.reads import reads
from tilewright.frontend.session import MAX_STEPS, builder, session
from tilewright.frontend.static import check_unrolling
from tilewright.frontend.values import (
    Formatted,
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


def method(value: Any, name: str) -> FunctionType | None:
    """The special method of this name, if someone wrote one for a record or a named tuple."""
    found = reads().member(type(value), f"__{name}__") if is_record(value) or isinstance(value, tuple) else None
    if not isinstance(found, FunctionType) or calls.is_generated(found):
        return None
    strict.special_method(value, name)
    return found


def binary(name: str, left: Any, right: Any) -> Any:
    strict.binary(name, left, right)
    if name in ("eq", "ne"):  # A list display is a tuple, and must still equal a list from outside.
        left, right = (tuple(unpacked(each)) if type(each) is list else each for each in (left, right))
    if (
        not (is_numeric(left) and is_numeric(right))
        and (result := _on_objects(name, left, right)) is not NotImplemented
    ):
        return result
    if not isinstance(left, Symbol) and not isinstance(right, Symbol):
        _check_growth(name, left, right)
    _left_to_python(left, right)
    return getattr(operator, f"__{name}__")(left, right)


def _left_to_python(*operands: Any) -> None:
    """Records what Python's own operators could read of host objects, through their special methods."""
    for operand in operands:
        if type(operand) in (dict, list, set):
            reads().contents(operand)
        elif not (is_numeric(operand) or isinstance(operand, tuple | str | FunctionType | None)):
            reads().anything_in(operand)


def augmented(name: str, left: Any, right: Any) -> Any:
    found = method(left, f"i{name}")
    return calls.call(found, left, right) if found else binary(name, left, right)


def _on_objects(name: str, left: Any, right: Any) -> Any:
    """Users' own operators, and those of Python's that would need to know a run-time value."""
    reflected = method(right, _MIRRORED.get(name, f"r{name}"))
    for found, args in ((method(left, name), (left, right)), (reflected, (right, left))):
        if found and (result := calls.call(found, *args)) is not NotImplemented:
            return result
    if name == "add" and {type(left), type(right)} <= {str, Formatted}:
        _check_growth(name, left, right)
        return text.join((left, right))
    if name == "ne" and (_compared(left) is not None or method(left, "eq") or method(right, "eq")):
        return negate(binary("eq", left, right))
    if name not in _MIRRORED or (ours := _compared(left)) is None:
        return NotImplemented
    alike = type(left) is type(right) or (isinstance(left, tuple) and isinstance(right, tuple))
    theirs = _compared(right) if alike else None
    if name == "eq":
        return (
            theirs is not None and ours.keys() == theirs.keys() and _all(binary(name, ours[k], theirs[k]) for k in ours)
        )
    if theirs is None or not (isinstance(left, tuple) or (is_record(left) and left.__dataclass_params__.order)):
        return NotImplemented
    result = getattr(operator, name)(len(ours), len(theirs))
    for first, second in reversed([*zip(ours.values(), theirs.values())]):
        result = _any([binary(f"{name[0]}t", first, second), _all([binary("eq", first, second), result])])
    return result


def _compared(value: Any) -> dict[Any, Any] | None:
    """The parts that take part in comparisons."""
    if is_record(value) and value.__dataclass_params__.eq:
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
    return parts(value) if isinstance(value, (tuple, dict)) else None


def _check_growth(name: str, left: Any, right: Any) -> None:
    """Refuses a constant so large that it would take long to compute."""
    ours, theirs = _size(left), _size(right)
    if name == "mul" and isinstance(left, int) != isinstance(right, int):
        size = left * theirs if isinstance(left, int) else ours * right
    elif name in ("pow", "lshift") and isinstance(left, int) and isinstance(right, int):
        size = (ours - 1) * right if name == "pow" else ours + right
    else:
        size = ours + theirs
    if size > MAX_STEPS:
        raise OverflowError("The constant is too large")


def _size(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, (tuple, str)) else 0


def unary(name: str, operand: Any) -> Any:
    strict.unary(name, operand)
    if found := method(operand, name):
        return calls.call(found, operand)
    if name == "invert" and isinstance(operand, bool):
        return not operand
    _left_to_python(operand)
    return getattr(operator, f"__{name}__")(operand)


def truth(value: Any) -> bool | Value:
    """A value as a condition."""
    if isinstance(value, Symbol):
        if type_of(value).shape:
            raise TileTypeError(
                f"A condition must be a scalar, not {describe(value)}; to choose by element, use where(), `&` and `|`"
            )
        return builder().cast(ir(value), bool_) if computed(value) else bool(known(value))
    if found := method(value, "bool") or method(value, "len"):
        return truth(calls.call(found, value))
    _left_to_python(value)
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
    strict.membership(container)
    if isinstance(container, (tuple, list)) or (isinstance(container, (set, frozenset)) and computed(item)):
        reads().contents(container)
        matches = []
        for member in container:
            matches.append(boolean(binary("eq", item, member)))
            if matches[-1] is True:  # as in Python, the rest is not compared
                break
        return _any(matches)
    if computed(item):
        raise TileTypeError(f"A run-time value can be looked for only in a tuple, not in {describe(container)}")
    key = known(item) if isinstance(item, Symbol) else item
    reads().item(container, key)
    return key in container


def subscript(container: Any, key: Any) -> Any:
    strict.subscript(container, key)
    if found := method(container, "getitem"):
        return calls.call(found, container, key)
    if isinstance(container, (tuple, list, dict)) and any(map(computed, leaves(key))):
        raise TileTypeError(f"The index of a {type(container).__name__} must be a constant, not {describe(key)}")
    reads().item(container, key)
    return session().language.adopt(container[key])


def change(container: Any, verb: str, key: Any, *value: Any) -> None:
    """Sets or deletes an item, which only a record's own `__setitem__` or `__delitem__` can do."""
    if not (found := method(container, f"{verb}item")):
        raise immutable(container)
    calls.call(found, container, key, *value)


def immutable(owner: Any) -> TileTypeError:
    return TileTypeError(
        f"{describe(owner)} cannot be changed in place; make a new value, or write an array by store() or scatter()"
    )


def attribute(owner: Any, name: str) -> Any:
    strict.attribute(owner, name)
    if is_numeric(owner) and not hasattr(owner, name):
        if found := session().language.number_methods.get(name):
            return functools.partial(found, owner)
        owner = lift(owner)
    declared = getattr(type(owner), name, None)
    if isinstance(declared, property) and declared.fget and (is_record(owner) or isinstance(owner, tuple)):
        reads().member(type(owner), name)
        return calls.call(declared.fget, owner)
    reads().attribute(owner, name)
    try:
        return session().language.adopt(getattr(owner, name))
    except AttributeError:
        raise TileTypeError(f"{describe(owner)} has no attribute `{name}`") from None


def items_of(value: Any) -> tuple[Any, ...]:
    """Everything in a tuple or a constant range."""
    items = unpacked(value)
    if isinstance(items, range):
        check_unrolling(len(items))
    session().step(len(items))
    return tuple(items)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not _hasattr(owner, name) else attribute(owner, name)


def _hasattr(owner: Any, name: str) -> bool:
    reads().attribute(owner, name)
    return inspect.getattr_static(owner, name, _hasattr) is not _hasattr


def _len(value: Any) -> Any:
    found = method(value, "len")
    if found:
        return calls.call(found, value)
    _left_to_python(value)
    return len(value)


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
    **{same: same for same in (dict, slice, isinstance, type, super, divmod, round, callable, functools.partial)},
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
    map: lambda function, *rows: tuple(calls.call(function, *args) for args in zip(*map(items_of, rows))),
    pow: lambda base, exp, mod=None: binary("pow", base, exp) if mod is None else pow(base, exp, mod),
    range: _range,
    repr: lambda value: text.as_repr(value),
    reversed: lambda items: unpacked(items)[::-1],
    str: lambda value="": text.as_str(value),
    sum: lambda items, start=0: _reduce(operator.add, items, start),
    tuple: lambda items=(): items_of(items),
    zip: lambda *rows, strict=False: tuple(zip(*map(items_of, rows), strict=strict)),
}
