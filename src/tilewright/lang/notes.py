"""What the debugger and the sanitizer need to know of the source, as operations of `tile.notes`."""

import ast
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.frontend.frames import Frame
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import Symbol, Unusable, assemble, ir, parts
from tilewright.ir.nodes import Value
from tilewright.lang.arrays import Array, memory_of
from tilewright.tile.notes import Breakpoint, Scope, Statement

_Reader = Callable[[Sequence[Any]], Any]


def breakpoint_() -> None:
    """The built-in, which PYTHONBREAKPOINT=0 switches off in a kernel too."""
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        builder().emit(Breakpoint())


def mark_statement(frame: Frame, node: ast.stmt) -> None:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or session().is_static:
        return
    variables, outer = frame.variables, frame.outer
    while isinstance(outer, Frame):
        variables, outer = outer.variables | variables, outer.outer
    usable = {name: it for name, it in variables.items() if name.isidentifier() and not isinstance(it, Unusable)}
    values: list[Value] = []
    read, definition = _reader(usable, values), frame.source.node
    statement = Statement(tuple(values))
    statement.scope = Scope(read, outer, (definition.lineno, definition.end_lineno or definition.lineno))
    builder().emit(statement)


def _reader(held: Any, values: list[Value]) -> _Reader:
    """Adds the tiles and arrays in `held` to `values`, and says how to rebuild it from their contents."""
    if isinstance(held, Symbol | Array):
        values.append(ir(held) if isinstance(held, Symbol) else memory_of(held).view())
        return operator.itemgetter(len(values) - 1)
    items = None if type(held).__module__.startswith("tilewright.") else parts(held)
    if items is None:
        return lambda contents: held
    readers = {key: _reader(item, values) for key, item in items.items()}
    return lambda contents: assemble(type(held), {key: read(contents) for key, read in readers.items()})
