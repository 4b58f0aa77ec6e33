"""Finding the syntax tree of a function."""

import ast
import contextlib
import functools
import linecache
import os
import time
from types import CodeType, FunctionType
from typing import Any

from tilewright.core.errors import TileSyntaxError
from tilewright.core.location import Location
from tilewright.frontend.bytecode import nested
from tilewright.jobs.forking import Lock

Definition = ast.FunctionDef | ast.Lambda
Lines = tuple[str, ...]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_STARTED = time.time() - 2  # some file systems keep coarse times
_PARSING = Lock(is_reentrant=True)
"""Python 3.11 counts the parser's depth in one place for all threads, and raises SystemError if two parse at once."""


class Source:
    """A function's definition, and the file that holds it."""

    def __init__(self, node: Definition, file: str, lines: Lines, class_name: str = "") -> None:
        self.node, self.file, self.lines, self.class_name = node, file, lines, class_name
        self.name: str = getattr(node, "name", "<lambda>")
        self._inner: dict[Definition, Source] = {}

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @functools.cached_property
    def locals(self) -> tuple[str, ...]:
        return assigned(*self.body)

    @functools.cached_property
    def mentioned(self) -> tuple[str, ...]:
        """The names that the function, or one inside it, may look up in an enclosing scope."""
        names = (node.id for statement in self.body for node in ast.walk(statement) if isinstance(node, ast.Name))
        own = {*self.locals, *(node.arg for node in ast.iter_child_nodes(self.node.args) if isinstance(node, ast.arg))}
        return tuple(name for name in dict.fromkeys(names) if name not in own)

    def inner(self, node: Definition) -> "Source":
        """A function that is defined inside this one."""
        return self._inner.setdefault(node, Source(node, self.file, self.lines, self.class_name))

    def mangled(self, attribute: str) -> str:
        """What Python makes of a private name inside a class."""
        is_private = self.class_name and attribute.startswith("__") and not attribute.endswith("__")
        return f"_{self.class_name.lstrip('_')}{attribute}" if is_private else attribute

    def locate(self, node: ast.expr | ast.stmt, caller: Location | None) -> Location:
        line, start = self.lines[node.lineno - 1], node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not line.isascii():  # the tree counts bytes
            start, end = (len(line.encode()[:offset].decode()) for offset in (start, end))
        return Location(self.file, node.lineno, start, end or len(line), self.name, caller)


def assigned(*nodes: ast.AST) -> tuple[str, ...]:
    """The variables that these statements may bind, in order."""
    return tuple(dict.fromkeys(name for node in nodes for name in _assigned_by(node)))


@functools.lru_cache(maxsize=4096)
def _assigned_by(root: ast.AST) -> list[str]:
    """It passes over the insides of functions and the targets of comprehensions."""
    names, pending = list[str](), [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            names += () if isinstance(node.ctx, ast.Load) else (node.id,)
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
        elif not isinstance(node, _SCOPES):
            pending += reversed(node.ifs if isinstance(node, ast.comprehension) else [*ast.iter_child_nodes(node)])
    return names


# ---- From a function to its text

_versions: dict[str, list[Lines]] = {}
"""For each file, the texts that it has had, the newest first."""


def remember(function: FunctionType, file: str = "") -> None:
    """Reads the function's file now, so that kernels from it still compile after it is edited or removed."""
    file = file or function.__code__.co_filename
    linecache.checkcache(file)
    lines, known = tuple(linecache.getlines(file, function.__globals__)), _versions.get(file, [])
    if lines and lines not in known:
        _versions[file] = [lines, *known]


def source_of(function: FunctionType) -> Source:
    code, file = function.__code__, function.__code__.co_filename
    remember(function)
    versions = _versions.get(file, [])
    is_in_doubt = len(versions) > 1 or _is_recent(file)
    for lines in versions:
        if (source := _find(code, file, lines)) and (not is_in_doubt or _compiles_to(lines, code)):
            return source
    if source := _find_reloaded(function):
        return source
    if not versions:
        raise TileSyntaxError(
            f"The source of {code.co_name}() cannot be found ({file}). Kernels and their helpers "
            "must be defined in a file or a notebook cell, not at the plain Python prompt or through exec()"
        )
    raise TileSyntaxError(f"{file} has changed since {code.co_name}() was defined; import it again")


def _find_reloaded(function: FunctionType) -> Source | None:
    """The definition in the function's module that has its name and compiles to its code.

    IPython's `%autoreload` compiles an edited function by itself, so its file and lines say nothing.
    """
    code, file = function.__code__, function.__globals__.get("__file__")
    if not isinstance(file, str) or code.co_name == "<lambda>":
        return None
    remember(function, file)
    for lines in _versions.get(file, []):
        for first_line, twins in _compiled(lines).items():
            if any(twin.co_name == code.co_name and _essence(twin) == _essence(code) for twin in twins):
                for node, class_name in _definitions(lines).get(first_line, ()):
                    if getattr(node, "name", "") == code.co_name:
                        return Source(node, file, lines, class_name)
    return None


def _is_recent(file: str) -> bool:
    try:
        return os.stat(file).st_mtime > _STARTED
    except (OSError, ValueError):
        return False


def _compiles_to(lines: Lines, code: CodeType) -> bool:
    """Whether `code` came from this text. Where an import hook has rewritten asserts, it cannot tell."""
    if any(name.startswith("@") for inner in nested(code) for name in inner.co_varnames):
        return True
    return any(_essence(twin) == _essence(code) for twin in _compiled(lines).get(code.co_firstlineno, ()))


def _essence(code: CodeType) -> list[Any]:
    """What the code does, less where it stands. The text of a constant tells 1 from 1.0."""
    essence: list[Any] = []
    for inner in nested(code):
        constants = [it for it in inner.co_consts if not isinstance(it, CodeType)]
        essence += inner.co_code, inner.co_names, inner.co_varnames, inner.co_freevars
        essence.append([it if isinstance(it, frozenset) else repr(it) for it in constants])
    return essence


@functools.lru_cache(maxsize=16)
def _compiled(lines: Lines) -> dict[int, list[CodeType]]:
    """The code in a file by its first line: as an import compiles it, and as a notebook does, by statements."""
    found: dict[int, list[CodeType]] = {}
    body = _parsed(lines).body
    futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    imports_apart = [*futures, *(node for node in body if not isinstance(node, (ast.Import, ast.ImportFrom)))]
    for statements in (body, imports_apart):
        with contextlib.suppress(SyntaxError):
            module = compile(ast.Module(statements, []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            for code in nested(module):
                found.setdefault(code.co_firstlineno, []).append(code)
    return found


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, lines: Lines) -> Source | None:
    candidates = _definitions(lines).get(code.co_firstlineno, ())
    sources = [Source(node, file, lines, class_name) for node, class_name in candidates if _spans(node, code)]
    matching = [source for source in sources if source.name == code.co_name]
    has_columns = any(end for *_, end in code.co_positions())
    if not has_columns and len({ast.dump(source.node) for source in matching}) > 1:
        raise TileSyntaxError(
            f"Line {code.co_firstlineno} of {file} has several lambdas, and Python has kept no columns to tell "
            "them apart (as under `-X no_debug_ranges`); put each on a line of its own"
        )
    return matching[-1] if matching else None  # of lambdas within lambdas, the innermost


def _spans(node: Definition, code: CodeType) -> bool:
    """Tells apart lambdas that start on one line, by where their instructions come from."""
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(
        first <= (line, start) and (end_line, end) <= last for line, end_line, start, end in code.co_positions() if end
    )


@functools.lru_cache(maxsize=64)
def _parsed(lines: Lines) -> ast.Module:
    try:
        with _PARSING:
            return ast.parse("".join(lines).removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def _definitions(lines: Lines) -> dict[int, list[tuple[Definition, str]]]:
    """Every function in a file and its class, outer ones first, by the line of its first decorator or its keyword."""
    found: dict[int, list[tuple[Definition, str]]] = {}
    lambdas = [number for number, line in enumerate(lines, 1) if "lambda" in line]
    pending: list[tuple[ast.AST, str]] = [(_parsed(lines), "")]
    for node, class_name in pending:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = (*getattr(node, "decorator_list", ()), node)[0]
            found.setdefault(first.lineno, []).append((node, class_name))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr) or any(child.lineno <= n <= (child.end_lineno or n) for n in lambdas):
                pending.append((child, node.name if isinstance(node, ast.ClassDef) else class_name))
    return found
