"""Evaluating expressions."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.core.errors import (
    TileAssignmentError,
    TileError,
    TileRecursionError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)
from tilewright.core.extensions import Extension
from tilewright.frontend import calls, protocols, static, strict, text
from tilewright.frontend.frames import Frame
from tilewright.frontend.reads import reads
from tilewright.frontend.source import Definition, assigned
from tilewright.frontend.values import UNBOUND, Range, Symbol, describe

FAULTS = (TileError, TypeError, AttributeError, LookupError, ValueError, ArithmeticError, RecursionError)
"""What Python raises when a kernel misuses a constant or calls a function wrongly."""


def blame(frame: Frame, node: ast.expr | ast.stmt, fault: Exception) -> TileError:
    """The fault as an error about the user's source."""
    if isinstance(fault, TileError):
        fault.loc = fault.loc or frame.locate(node)
        return fault
    error: TileError
    if isinstance(fault, RecursionError):
        error = TileRecursionError("The expression nests too deeply")
    elif isinstance(fault, KeyError):
        error = TileTypeError(f"There is no key {fault}")
    else:
        error = (TileValueError if isinstance(fault, (ValueError, ArithmeticError)) else TileTypeError)(str(fault))
    error.loc = frame.locate(node)
    return error.with_traceback(fault.__traceback__)


def evaluate(frame: Frame, node: ast.expr) -> Any:
    try:
        value = _RULES.get(type(node), _refuse)(frame, node)
        strict.value(value)
        return value
    except FAULTS as fault:
        error = blame(frame, node, fault)
    raise error


def assign(frame: Frame, target: ast.expr, value: Any) -> None:
    match target:
        case ast.Name(id=name):
            frame.write(name, value)
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            strict.unpacking(value)
            for inner, item in zip(targets, _distribute(targets, protocols.items_of(value))):
                assign(frame, inner.value if isinstance(inner, ast.Starred) else inner, item)
        case _:
            change(frame, target, "set", value)


def change(frame: Frame, target: ast.expr, verb: str, *value: Any) -> None:
    """Sets or deletes an item or an attribute."""
    try:
        if isinstance(target, ast.Subscript):
            protocols.change(evaluate(frame, target.value), verb, evaluate(frame, target.slice), *value)
        elif isinstance(target, ast.Attribute):
            raise TileAssignmentError(protocols.immutable(evaluate(frame, target.value)).message)
        else:
            raise TileSyntaxError("Kernels do not support this kind of target")
    except FAULTS as fault:
        raise blame(frame, target, fault) from fault.__cause__


def _distribute(targets: list[ast.expr], items: tuple[Any, ...]) -> tuple[Any, ...]:
    """One item for each target, with the surplus for a starred one."""
    star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    surplus = len(items) - len(targets) + 1
    if surplus != 1 if star is None else surplus < 0:
        raise TileValueError(f"{len(items)} values cannot be unpacked into {len(targets)} targets")
    return items if star is None else (*items[:star], items[star : star + surplus], *items[star + surplus :])


def define(frame: Frame, node: Definition) -> "calls.Closure":
    """The function that a `def` or a `lambda` makes."""
    declared = node.args
    positional = (*declared.posonlyargs, *declared.args)
    pairs = (
        *zip(positional[len(positional) - len(declared.defaults) :], declared.defaults),
        *zip(declared.kwonlyargs, declared.kw_defaults),
    )
    frame.is_captured = True
    defaults = {parameter.arg: evaluate(frame, default) for parameter, default in pairs if default}
    return calls.Closure(frame.source.inner(node), frame, defaults, {})


def keyword_argument(frame: Frame, node: ast.expr, keyword: Callable[..., Any]) -> ast.expr | None:
    """The unevaluated argument, if `node` calls this one of the static keywords."""
    if not isinstance(node, ast.Call):
        return None
    root = node.func
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name) and evaluate(frame, node.func) is keyword:
        return static.arguments(node, keyword)[0]
    return None


def iterable(frame: Frame, node: ast.expr, in_statement: bool = False) -> Any:
    """What follows `in`. The items of `static_iter` come as a tuple."""
    argument = keyword_argument(frame, node, static.static_iter)
    if argument:
        return tuple(static.iterate(frame, argument))
    items = evaluate(frame, node)
    if isinstance(items, (tuple, str, dict) if in_statement else (tuple, str, dict, range, Range)):
        strict.extension(Extension.ITERATION, describe(items))
    return items


def _refuse(frame: Frame, node: ast.expr) -> Any:
    raise TileSyntaxError("Kernels do not support this kind of expression; for constants, use static_eval()")


def _items(frame: Frame, nodes: list[ast.expr]) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            strict.unpacking(starred := evaluate(frame, node.value))
            items += protocols.items_of(starred)
        else:
            items.append(evaluate(frame, node))
    return tuple(items)


def _mapping(frame: Frame, node: ast.expr) -> dict[Any, Any]:
    mapping = evaluate(frame, node)
    if not isinstance(mapping, dict):
        raise TileTypeError(f"`**` takes a dict, not {describe(mapping)}")
    reads().contents(mapping)
    return mapping


def _dict(frame: Frame, node: ast.Dict) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key, value in zip(node.keys, node.values):
        result |= {evaluate(frame, key): evaluate(frame, value)} if key else _mapping(frame, value)
    return result


def _call(frame: Frame, node: ast.Call) -> Any:
    callee = evaluate(frame, node.func)
    if callee is static.static_eval:
        frame.at(node)
        return static.evaluate(frame, *static.arguments(node, callee))
    if callee is static.static_assert:
        frame.at(node)
        return static.check(frame, *static.arguments(node, callee, most=2))
    args, kwargs = _items(frame, node.args), dict[str, Any]()
    if callee is super and not args:
        first = (*frame.source.node.args.posonlyargs, *frame.source.node.args.args)[0]
        args = frame.read("__class__"), frame.read(first.arg)
    for keyword in node.keywords:
        more = {keyword.arg: evaluate(frame, keyword.value)} if keyword.arg else _mapping(frame, keyword.value)
        if repeated := more.keys() & kwargs.keys():
            raise TileTypeError(f"The argument `{repeated.pop()}` is given twice")
        kwargs.update(more)
    frame.at(node)
    return calls.call(callee, *args, **kwargs)


def _attribute(frame: Frame, node: ast.Attribute) -> Any:
    owner, name = evaluate(frame, node.value), frame.source.mangled(node.attr)
    if isinstance(getattr(type(owner), name, None), property):
        frame.at(node)
    return protocols.attribute(owner, name)


def _subscript(frame: Frame, node: ast.Subscript) -> Any:
    container, key = evaluate(frame, node.value), evaluate(frame, node.slice)
    frame.at(node)
    return protocols.subscript(container, key)


def _slice(frame: Frame, node: ast.Slice) -> slice:
    return slice(*(bound and evaluate(frame, bound) for bound in (node.lower, node.upper, node.step)))


def _binary(frame: Frame, node: ast.BinOp) -> Any:
    chain = [node]  # a long sum leans left, and would otherwise recurse once for each term
    while isinstance(chain[-1].left, ast.BinOp):
        chain.append(chain[-1].left)
    result = evaluate(frame, chain[-1].left)
    for link in reversed(chain):
        right = evaluate(frame, link.right)
        try:
            frame.at(link)
            result = protocols.binary(protocols.OPERATORS[type(link.op)], result, right)
            strict.value(result)
        except FAULTS as fault:
            raise blame(frame, link, fault) from fault.__cause__
    return result


def _unary(frame: Frame, node: ast.UnaryOp) -> Any:
    operand = evaluate(frame, node.operand)
    frame.at(node)
    if isinstance(node.op, ast.Not):
        strict.unary("not", operand)
        return protocols.negate(operand)
    return protocols.unary({ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}[type(node.op)], operand)


def condition(frame: Frame, node: ast.expr) -> Any:
    """An expression's truth: a Python bool, or an IR value."""
    value = evaluate(frame, node)
    try:
        frame.at(node)
        return protocols.truth(value)
    except FAULTS as fault:
        raise blame(frame, node, fault) from fault.__cause__


def _guarded(frame: Frame, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    outer, frame.is_guarded = frame.is_guarded, frame.is_guarded or not isinstance(test, bool)
    result = protocols.choose(test, then, otherwise)
    frame.is_guarded = outer
    return result


def _conditional(frame: Frame, node: ast.IfExp) -> Any:
    test = condition(frame, node.test)
    return _guarded(frame, test, lambda: evaluate(frame, node.body), lambda: evaluate(frame, node.orelse))


def _boolean(frame: Frame, node: ast.BoolOp) -> Any:
    """`and` and `or` give a bool, not one of their operands."""

    def truth_of(operand: ast.expr) -> Any:
        test = condition(frame, operand)
        return test if isinstance(test, bool) else frame.session.wrap(test)

    result = truth_of(node.values[0])
    for operand in node.values[1:]:
        test, further = protocols.truth(result), functools.partial(truth_of, operand)
        if isinstance(node.op, ast.And):
            result = _guarded(frame, test, further, lambda: False)
        else:
            result = _guarded(frame, test, lambda: True, further)
    return result


def _compare(frame: Frame, node: ast.Compare) -> Any:
    def link(left: Any, at: int) -> Any:
        right = evaluate(frame, node.comparators[at])
        frame.at(node)
        result = _relate(node.ops[at], left, right)
        if at == len(node.ops) - 1:
            return result
        return _guarded(frame, protocols.truth(result), lambda: link(right, at + 1), lambda: False)

    return link(evaluate(frame, node.left), 0)


def _relate(op: ast.cmpop, left: Any, right: Any) -> Any:
    match op:
        case ast.Is() | ast.IsNot():
            if left is not None and right is not None and (isinstance(left, Symbol) or isinstance(right, Symbol)):
                raise TileTypeError("`is` compares a run-time value only with None; use `==`")
            strict.identity(left, right)
            return (left is right) == isinstance(op, ast.Is)
        case ast.In():
            return protocols.contains(right, left)
        case ast.NotIn():
            return protocols.negate(protocols.contains(right, left))
    return protocols.binary(protocols.OPERATORS[type(op)], left, right)


def _comprehension(frame: Frame, node: ast.GeneratorExp | ast.ListComp) -> tuple[Any, ...]:
    def expand(clauses: Sequence[ast.comprehension], scope: Frame) -> Iterator[Any]:
        if not clauses:
            inner.at(node.elt)
            yield evaluate(inner, node.elt)
            return
        items = protocols.items_of(iterable(scope, clauses[0].iter))
        static.check_unrolling(len(items))
        for item in items:
            assign(inner, clauses[0].target, item)
            if all(_constant_condition(inner, test) for test in clauses[0].ifs):
                yield from expand(clauses[1:], inner)

    if assigned(node):
        raise TileSyntaxError("Kernels do not support `:=` inside a comprehension")
    names = assigned(*(clause.target for clause in node.generators))
    inner = Frame(frame.source, dict.fromkeys(names, UNBOUND), frame, frame.caller)
    return tuple(expand(node.generators, frame))


def _constant_condition(frame: Frame, node: ast.expr) -> bool:
    test = condition(frame, node)
    if not isinstance(test, bool):
        raise TileTypeError("The condition of a comprehension must be a constant", frame.locate(node))
    return test


def _named(frame: Frame, node: ast.NamedExpr) -> Any:
    if frame.is_guarded:
        raise TileSyntaxError("`:=` cannot stand where a run-time condition decides whether it is evaluated")
    value = evaluate(frame, node.value)
    assign(frame, node.target, value)
    return value


def _field(frame: Frame, node: ast.FormattedValue) -> "text.Text":
    value = evaluate(frame, node.value)
    spec = str(evaluate(frame, node.format_spec)) if node.format_spec else ""
    frame.at(node)
    if node.conversion >= 0 and not isinstance(value, Symbol):
        value = text.as_str(value) if node.conversion == ord("s") else text.as_repr(value)
    return text.field(value, spec)


def _yield(frame: Frame, node: ast.Yield) -> None:
    if frame.on_yield is None:
        raise TileSyntaxError("`yield` is supported only once, in a `contextlib.contextmanager` function")
    body, frame.on_yield = frame.on_yield, None
    body(evaluate(frame, node.value) if node.value else None)


_RULES: dict[type, Callable[[Frame, Any], Any]] = {
    ast.Attribute: _attribute,
    ast.BinOp: _binary,
    ast.BoolOp: _boolean,
    ast.Call: _call,
    ast.Compare: _compare,
    ast.Constant: lambda frame, node: node.value,
    ast.Dict: _dict,
    ast.FormattedValue: _field,
    ast.GeneratorExp: _comprehension,
    ast.IfExp: _conditional,
    ast.JoinedStr: lambda frame, node: text.join([evaluate(frame, piece) for piece in node.values]),
    ast.Lambda: define,
    ast.List: lambda frame, node: _items(frame, node.elts),
    ast.ListComp: _comprehension,
    ast.Name: lambda frame, node: frame.read(node.id),
    ast.NamedExpr: _named,
    ast.Slice: _slice,
    ast.Subscript: _subscript,
    ast.Tuple: lambda frame, node: _items(frame, node.elts),
    ast.UnaryOp: _unary,
    ast.Yield: _yield,
}
