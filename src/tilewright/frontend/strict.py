"""The Python that cuTile 1.9 accepts, which is all that a strict session does.

The evaluator shows each construct to a function here. Every rule was found by giving the construct to cuTile.
"""

import ast
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

from tilewright.core.dtypes import DType
from tilewright.core.errors import located
from tilewright.core.extensions import Extension
from tilewright.core.signature import is_named_tuple
from tilewright.frontend.frames import Frame
from tilewright.frontend.reads import is_ours, reads
from tilewright.frontend.session import session
from tilewright.frontend.values import Formatted, Range, Symbol, computed, describe, is_numeric, is_record, parts

P = ParamSpec("P")

MOST_UNROLLED = 1000
_STATIC_KEYWORDS = ("static_assert", "static_eval", "static_exception", "static_iter")
_STATEMENTS = (
    ast.AnnAssign, ast.Assign, ast.AugAssign, ast.Break, ast.Continue, ast.Expr, ast.For, ast.FunctionDef, ast.If,
    ast.Pass, ast.Raise, ast.Return, ast.While, ast.With,
)  # fmt: skip
_EXPRESSIONS = {
    ast.Dict: "a dict display",
    ast.DictComp: "a dict comprehension",
    ast.GeneratorExp: "a generator outside tuple()",
    ast.ListComp: "a list comprehension",
    ast.NamedExpr: "`:=`",
    ast.Set: "a set display",
    ast.SetComp: "a set comprehension",
}
_OPERATORS = """
    add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor eq ne lt le gt ge
    neg pos invert not_ is_ is_not getitem
"""
_BUILTINS: dict[Any, Any] = {
    **dict.fromkeys((getattr(operator, name) for name in _OPERATORS.split()), (1, 2)),
    **dict.fromkeys((abs, bool, float, int, len, repr, str, tuple, dataclasses.replace), (0, 1)),
    **dict.fromkeys((divmod, getattr, max, min), (2,)),
    print: range(1 << 16),
    range: (1, 2, 3),
    slice: (3,),
}
"""Those that cuTile has, and how many positional arguments each takes there."""
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type)
_CONSTANTS = (int, float, str, tuple, slice, range, enum.Enum, types.ModuleType, types.NoneType, types.EllipsisType)


def _when_strict(check: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(check)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        if session().is_strict:
            check(*args, **kwargs)

    return guarded


@_when_strict
def extension(which: Extension, instance: str = "") -> None:
    """Says that the kernel uses an extension."""
    which.refuse(instance)


# ---- Syntax


@_when_strict
def syntax(frame: Frame) -> None:
    """A function's whole text, since cuTile also refuses what stands in a branch that is never compiled."""
    pending: list[ast.AST] = list(reversed(frame.source.body))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt | ast.expr) and (construct := _lacking(node)):
            with located(frame.locate(node)):
                Extension.SYNTAX.refuse(construct)
        pending += reversed(list(_compiled_parts(frame, node)))


def _lacking(node: ast.stmt | ast.expr) -> str | None:
    match node:
        case ast.FunctionDef(decorator_list=[_, *_]):
            return "a decorator on a nested function"
        case ast.stmt() if not isinstance(node, _STATEMENTS):
            return f"the statement `{ast.unparse(node).split()[0].rstrip(':')}`"
        case ast.List(ctx=ast.Load()):
            return "a list display"
        case ast.Starred(ctx=ast.Store()):
            return "a starred target"
        case ast.FormattedValue(conversion=conversion) if conversion >= 0:
            return "a conversion such as `!r` in an f-string"
        case ast.FormattedValue(format_spec=ast.JoinedStr(values=pieces)):
            return None if all(isinstance(piece, ast.Constant) for piece in pieces) else "a computed format"
    return _EXPRESSIONS.get(type(node))


def _compiled_parts(frame: Frame, node: ast.AST) -> Iterator[ast.AST]:
    """The children of a node, but for annotations and for what Python itself evaluates."""
    if isinstance(node, ast.Call):
        callee = _named(frame, node.func)
        if is_ours(callee) and getattr(callee, "__name__", "") in _STATIC_KEYWORDS:
            return
        if callee is tuple and len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp):
            node = node.args[0]
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    yield from (child for child in ast.iter_child_nodes(node) if child not in annotations)


def _named(frame: Frame, node: ast.expr) -> Any:
    """What a name, or an attribute of a module, stands for. Anything else gives None."""
    if isinstance(node, ast.Attribute):
        owner = _named(frame, node.value)
        return getattr(owner, node.attr, None) if isinstance(owner, types.ModuleType) else None
    try:
        return frame.find(node.id) if isinstance(node, ast.Name) else None
    except KeyError:
        return None


# ---- Values


@_when_strict
def value(result: Any) -> None:
    """What an expression has given."""
    if isinstance(result, int) and not -(1 << 63) <= result < 1 << 64:
        Extension.HUGE_INTEGER.refuse()
    is_known = isinstance(result, _CONSTANTS + _CALLABLES) or is_record(result) or is_ours(result)
    is_keywords = type(result) is dict and not reads().is_from_outside(result)
    is_number_s_method = isinstance(result, functools.partial) and result.func in _number_methods()
    if not (is_known or is_keywords or is_number_s_method):
        Extension.OBJECT.refuse(type(result).__name__)


@_when_strict
def static_value(result: Any) -> None:
    """What Python has computed for `static_eval` or `static_iter`."""
    if isinstance(result, dict | range):
        Extension.OBJECT.refuse(type(result).__name__)
    value(result)
    for item in result if isinstance(result, tuple) else ():
        static_value(item)


@_when_strict
def argument(given: Any) -> None:
    """What a kernel gets for a parameter."""
    if isinstance(given, tuple) and is_named_tuple(type(given)):
        Extension.NAMED_TUPLE.refuse(type(given).__name__)
    if isinstance(given, (*_CALLABLES, functools.partial)):
        Extension.FUNCTION_ARGUMENT.refuse(describe(given))
    if not is_ours(given):
        for part in (parts(given) or {}).values():
            argument(part)


def _number_methods() -> Any:
    return session().language.number_methods.values()


@_when_strict
def unpacking(items: Any) -> None:
    if not isinstance(items, tuple | Symbol):
        Extension.ITERATION.refuse(describe(items))


@_when_strict
def attribute(owner: Any, name: str) -> None:
    if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
        Extension.NAMED_TUPLE.refuse(type(owner).__name__)
    is_plain = isinstance(owner, str | int | float | tuple) and not isinstance(owner, enum.Enum)
    is_opaque = isinstance(owner, range | slice | Range | DType | types.FunctionType) or hasattr(owner, "inline")
    is_dict_method = isinstance(owner, dict) and name != "get"
    if ((is_plain or is_opaque) and hasattr(owner, name)) or is_dict_method:
        Extension.ATTRIBUTE.refuse(f"`{name}` of {describe(owner)}")
    if is_record(owner) and isinstance(reads().member(type(owner), name), staticmethod):
        Extension.DATACLASS.refuse("a static method that is called on an instance")
    session().language.check_strictly(f".{name}", owner)


# ---- Calls


@_when_strict
def call(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = getattr(callee, "__name__", "")
    if isinstance(callee, types.FunctionType) and is_ours(callee):
        session().language.check_strictly(name, *args, **kwargs)
    elif isinstance(callee, type) and is_named_tuple(callee):
        Extension.NAMED_TUPLE.refuse(name)
    elif isinstance(callee, type) and dataclasses.is_dataclass(callee):
        _construction(callee)
    elif _is_python_s(callee) and not (name == "get" and isinstance(getattr(callee, "__self__", None), dict)):
        _builtin(callee, args)


def _is_python_s(callee: Any) -> bool:
    if isinstance(callee, type):
        return not (issubclass(callee, enum.Enum) or is_ours(callee))
    return isinstance(callee, types.BuiltinFunctionType | types.WrapperDescriptorType)


def _builtin(callee: Any, args: tuple[Any, ...]) -> None:
    name = callee.__name__
    if callee not in _BUILTINS:
        Extension.BUILTIN.refuse(f"{name}()")
    if len(args) not in _BUILTINS[callee]:
        Extension.BUILTIN.refuse(f"{name}() of {len(args)} arguments")
    if callee in (len, tuple) and args and isinstance(args[0], str | dict | range):
        Extension.BUILTIN.refuse(f"{name}() of {describe(args[0])}")
    if callee in (int, float) and args and computed(args[0]):
        Extension.CONVERSION.refuse()
    if callee in (divmod, range):
        session().language.check_strictly(name, *args)


def _construction(cls: Any) -> None:
    if is_ours(cls):
        return
    if not cls.__dataclass_params__.init:
        Extension.DATACLASS.refuse("an `__init__` of its own")
    if any(field.default_factory is not dataclasses.MISSING for field in dataclasses.fields(cls)):
        Extension.DATACLASS.refuse("`default_factory`")


@_when_strict
def special_method(owner: Any, name: str) -> None:
    """A record's own `__name__`, which the front end is about to call."""
    if name in ("bool", "contains", "enter", "neg", "pos", "invert", "abs") and not is_ours(owner):
        Extension.DATACLASS.refuse(f"`__{name}__`")


# ---- Operators


@_when_strict
def binary(name: str, left: Any, right: Any) -> None:
    if is_numeric(left) and is_numeric(right):
        return session().language.check_strictly(name, left, right)
    if any(is_record(each) and not is_ours(each) for each in (left, right)):
        return None
    kind, other = _kind(left), _kind(right)
    if kind is other is tuple and name in ("lt", "le", "gt", "ge"):
        Extension.TUPLE_ORDER.refuse()
    allowed = {
        tuple: ("add", "eq", "ne"),
        str: ("add", "eq", "ne", "lt", "le", "gt", "ge"),
        DType: ("eq", "ne"),
        enum.Enum: ("eq", "ne"),
    }
    is_pointer_arithmetic = any(is_record(each) and hasattr(each, "__add__") for each in (left, right))
    if not is_pointer_arithmetic and (kind is not other or name not in allowed.get(kind, ())):
        Extension.OPERATOR.refuse(f"`{name}` of {describe(left)} and {describe(right)}")
    return None


def _kind(operand: Any) -> type:
    if isinstance(operand, Formatted):
        return str
    return next((kind for kind in (enum.Enum, tuple, str, DType) if isinstance(operand, kind)), object)


@_when_strict
def unary(name: str, operand: Any) -> None:
    if is_numeric(operand):
        session().language.check_strictly(name, operand)
    elif name == "not":
        Extension.OPERATOR.refuse(f"`not` of {describe(operand)}")


@_when_strict
def identity(left: Any, right: Any) -> None:
    if left is not None and right is not None:
        Extension.OPERATOR.refuse("`is` without None")


@_when_strict
def membership(container: Any) -> None:
    if not isinstance(container, tuple | dict):
        Extension.OPERATOR.refuse(f"`in` {describe(container)}")


@_when_strict
def subscript(container: Any, key: Any) -> None:
    if isinstance(container, str | range | type):
        Extension.OPERATOR.refuse(f"a subscript of {describe(container)}")
    session().language.check_strictly("getitem", container, key)
