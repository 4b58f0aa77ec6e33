"""Finding the syntax tree of a function."""

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from tilewright.core.errors import TileSyntaxError
from tilewright.core.location import Location

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class Source:
    """A function's definition, and the file that holds it."""

    node: Definition
    file: str
    lines: tuple[str, ...]

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @functools.cached_property
    def locals(self) -> tuple[str, ...]:
        return assigned(*self.body)

    def locate(self, node: ast.expr | ast.stmt, caller: Location | None) -> Location:
        line, start = self.lines[node.lineno - 1], node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not line.isascii():  # the tree counts bytes
            start, end = (len(line.encode()[:offset].decode()) for offset in (start, end))
        return Location(self.file, node.lineno, start, end or len(line), self.name, caller)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and what is below it, less the insides of functions and the targets of comprehensions."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in node.ifs if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node):
            yield from _in_scope(child)


def assigned(*nodes: ast.AST) -> tuple[str, ...]:
    """The variables that these statements may bind, in order."""
    return tuple(dict.fromkeys(name for node in nodes for name in _assigned_by(node)))


@functools.lru_cache(maxsize=4096)
def _assigned_by(root: ast.AST) -> list[str]:
    names = []
    for node in _in_scope(root):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
    return names


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    if source := _find(code, code.co_filename, _lines(function)):
        return source
    linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    if source := _find(code, code.co_filename, _lines(function)):
        return source
    if _lines(function):
        raise TileSyntaxError(
            f"{code.co_filename} has changed since {code.co_name}() was defined; import it again"
        )
    raise TileSyntaxError(
        f"The source of {code.co_name}() cannot be found ({code.co_filename}). Kernels and their helpers "
        "must be defined in a file or a notebook cell, not at the plain Python prompt or through exec()"
    )


def _lines(function: FunctionType) -> tuple[str, ...]:
    return tuple(linecache.getlines(function.__code__.co_filename, function.__globals__))


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, lines: tuple[str, ...]) -> Source | None:
    candidates = [Source(node, file, lines) for node in _definitions(lines).get(code.co_firstlineno, ())]
    matching = [source for source in candidates if source.name == code.co_name and _spans(source.node, code)]
    return matching[-1] if matching else None  # of lambdas within lambdas, the innermost


def _spans(node: Definition, code: CodeType) -> bool:
    """Tells apart lambdas that start on one line, by where their instructions come from."""
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(
        first <= (line, start) and (end_line, end) <= last
        for line, end_line, start, end in code.co_positions()
        if end
    )


@functools.lru_cache(maxsize=64)
def _definitions(lines: tuple[str, ...]) -> dict[int, list[Definition]]:
    """Every function in a file, outer ones first, by the line of its first decorator or its keyword."""
    found: dict[int, list[Definition]] = {}
    try:
        pending: list[ast.AST] = [ast.parse("".join(lines).removeprefix("\ufeff"))]
    except (SyntaxError, ValueError):
        return found
    has_lambda = any("lambda" in line for line in lines)
    for node in pending:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = (*getattr(node, "decorator_list", ()), node)[0]
            found.setdefault(first.lineno, []).append(node)
        pending.extend(n for n in ast.iter_child_nodes(node) if has_lambda or not isinstance(n, ast.expr))
    return found
