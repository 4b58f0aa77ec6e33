"""Executing statements."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.core.errors import TileSyntaxError, TileTypeError
from tilewright.core.extensions import Extension
from tilewright.frontend import calls, expressions, loops, protocols, static, strict
from tilewright.frontend.frames import Frame, Outcome
from tilewright.frontend.source import assigned
from tilewright.frontend.values import UNBOUND, Range, Symbol, describe


def execute(frame: Frame, body: Sequence[ast.stmt]) -> None:
    """Runs statements until they end or the path leaves."""
    for node in body:
        if frame.left is not None:
            return
        try:
            frame.at(node)
            if frame.session.on_statement:
                frame.session.on_statement(frame, node)
            _RULES.get(type(node), _refuse)(frame, node)
            frame.flatten()
        except expressions.FAULTS as fault:
            raise expressions.blame(frame, node, fault) from fault.__cause__


def _refuse(frame: Frame, node: ast.stmt) -> None:
    keyword = "import" if isinstance(node, ast.ImportFrom) else ast.unparse(node).split()[0].rstrip(":")
    advice = "; use assert_() or static_assert()" if isinstance(node, ast.Assert) else ""
    raise TileSyntaxError(f"Kernels do not support `{keyword}` statements{advice}")


def _assign(frame: Frame, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value:
        value = expressions.evaluate(frame, node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            expressions.assign(frame, target, value)


def _augment(frame: Frame, node: ast.AugAssign) -> None:
    def updated(old: Any) -> Any:
        right = expressions.evaluate(frame, node.value)
        frame.at(node)
        return protocols.augmented(protocols.OPERATORS[type(node.op)], old, right)

    if isinstance(node.target, ast.Subscript):
        owner, key = (expressions.evaluate(frame, part) for part in (node.target.value, node.target.slice))
        protocols.change(owner, "set", key, updated(protocols.subscript(owner, key)))
    else:
        expressions.assign(frame, node.target, updated(expressions.evaluate(frame, node.target)))


def _delete(frame: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            frame.write(target.id, UNBOUND)
        else:
            expressions.change(frame, target, "del")


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    decorators = [expressions.evaluate(frame, decorator) for decorator in node.decorator_list]
    function = expressions.define(frame, node)
    for decorator in reversed(decorators):
        function = calls.call(decorator, function)
    frame.write(node.name, function)


def _return(frame: Frame, node: ast.Return) -> None:
    result = expressions.evaluate(frame, node.value) if node.value else None
    if frame.caller is None and result is not None:
        raise TileTypeError("A kernel cannot return a value; store it to an array")
    if frame.unrolling:
        strict.extension(Extension.UNROLLED_RETURN)
    frame.return_(result)


def _jump(frame: Frame, node: ast.Break | ast.Continue) -> None:
    if frame.unrolling:
        raise TileSyntaxError("`break` and `continue` are not supported in an unrolled loop")
    return frame.break_() if isinstance(node, ast.Break) else frame.continue_()


def _raise(frame: Frame, node: ast.Raise) -> None:
    argument = node.exc and expressions.keyword_argument(frame, node.exc, static.static_exception)
    if not argument:
        raise TileSyntaxError("A kernel can raise only at compile time, as `raise static_exception(...)`")
    static.throw(frame, argument)


def _if(frame: Frame, node: ast.If) -> None:
    test = expressions.condition(frame, node.test)
    frame.branch(test, lambda: execute(frame, node.body), lambda: execute(frame, node.orelse))


def _while(frame: Frame, node: ast.While) -> None:
    def iteration() -> None:
        frame.branch(expressions.condition(frame, node.test), lambda: execute(frame, node.body), frame.break_)

    _refuse_else(node)
    loops.repeat(frame, assigned(node), iteration)


def _for(frame: Frame, node: ast.For) -> None:
    def iteration(item: Symbol) -> None:
        expressions.assign(frame, node.target, item)
        execute(frame, node.body)

    _refuse_else(node)
    items = expressions.iterable(frame, node.iter, in_statement=True)
    frame.at(node)
    if isinstance(items, (range, Range)):
        loops.count(frame, Range(items.start, items.stop, items.step), assigned(node), iteration)
        return
    items = protocols.items_of(items)
    static.check_unrolling(len(items))
    outer, frame.unrolling = frame.unrolling, True
    for item in items:
        if frame.left is None:
            iteration(item)
    frame.unrolling = outer


def _refuse_else(node: ast.For | ast.While) -> None:
    if node.orelse:
        raise TileSyntaxError("Kernels do not support `else` after a loop")


def _with(frame: Frame, node: ast.With, at: int = 0) -> None:
    if at == len(node.items):
        return execute(frame, node.body)
    item, builder = node.items[at], frame.session.builder
    manager = expressions.evaluate(frame, item.context_expr)
    block, outcomes = builder.block, list[Outcome]()

    def body(entered: Any) -> None:
        if builder.block is not block:
            raise TileSyntaxError("A context manager cannot yield under a run-time condition or in a loop")
        if item.optional_vars:
            expressions.assign(frame, item.optional_vars, entered)
        outcomes.append(frame.settle(lambda: _with(frame, node, at + 1)))
        frame.at(item.context_expr)

    frame.at(item.context_expr)
    if isinstance(manager, calls.GeneratorContext):
        manager.function.inline(manager.args, manager.kwargs, on_yield=body)
    elif isinstance(manager, contextlib.nullcontext):
        body(manager.enter_result)
    elif (enter := protocols.method(manager, "enter")) and (leave := protocols.method(manager, "exit")):
        body(calls.call(enter, manager))
        calls.call(leave, manager, None, None, None)
    else:
        raise TileTypeError(f"{describe(manager)} is not a context manager that a kernel can use")
    if not outcomes:
        raise TileSyntaxError("The context manager did not yield")
    frame.resume(outcomes[0])


def _try(frame: Frame, node: ast.Try) -> None:
    if node.handlers:
        raise TileSyntaxError("Kernels cannot catch exceptions; only `try` with `finally` is supported")
    if any(isinstance(inner, (ast.Return, ast.Break, ast.Continue)) for inner in ast.walk(node)):
        raise TileSyntaxError("Kernels do not support `return`, `break` or `continue` inside `try`")
    execute(frame, [*node.body, *node.finalbody])


_RULES: dict[type, Callable[[Frame, Any], Any]] = {
    ast.AnnAssign: _assign,
    ast.Assign: _assign,
    ast.AugAssign: _augment,
    ast.Break: _jump,
    ast.Continue: _jump,
    ast.Delete: _delete,
    ast.Expr: lambda frame, node: expressions.evaluate(frame, node.value),
    ast.For: _for,
    ast.FunctionDef: _define,
    ast.If: _if,
    ast.Pass: lambda frame, node: None,
    ast.Raise: _raise,
    ast.Return: _return,
    ast.Try: _try,
    ast.While: _while,
    ast.With: _with,
}
