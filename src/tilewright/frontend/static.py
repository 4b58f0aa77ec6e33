"""The keywords that hand an expression to Python itself, at compile time."""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn, TypeVar

from tilewright.core.errors import (
    StaticException,
    TileError,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileStaticSyntaxError,
    TileStaticTypeError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)
from tilewright.core.extensions import Extension
from tilewright.frontend import strict
from tilewright.frontend.frames import Frame
from tilewright.frontend.reads import reads
from tilewright.frontend.session import MAX_UNROLLED
from tilewright.frontend.values import Unusable, computed, describe, known, leaves, lift, map_leaves, type_of
from tilewright.ir.nodes import Block, Effect

T = TypeVar("T")


def static_eval(expr: T, /) -> T:
    """Evaluates an expression at compile time, with all of Python.

    Constants appear in it as Python objects. Tiles and arrays can be inspected, chosen between
    and combined by arithmetic, but memory cannot be touched.

    >>> ct.static_eval(max(n for n in range(40) if n % 7 == 0))
    35
    """
    _misplaced("static_eval() must be called directly, in a kernel")


def static_assert(condition: Any, message: Any = None, /) -> None:
    """Raises TileStaticAssertionError at compile time unless the condition holds.

    Both arguments are evaluated as by `static_eval`, and the message only on failure.

    >>> ct.static_assert(matrix.ndim == 2, f"expected a matrix, not {matrix}")
    """
    _misplaced("static_assert() must be called directly, in a kernel")


def static_iter(iterable: Iterable[T]) -> Iterable[T]:
    """Unrolls a `for` loop or a comprehension over an iterable, which is evaluated as by `static_eval`.

    >>> tuple(ct.ones(n, ct.int32) for n in ct.static_iter([1, 2]))
    ([1], [1, 1])
    """
    _misplaced("static_iter() must stand directly after the `in` of a loop or a comprehension, in a kernel")


def static_exception(exc: BaseException, /) -> BaseException:
    """Makes a `raise` statement stop the compilation with a StaticException, if it is reached.

    >>> if vector.ndim != 1: raise ct.static_exception(ValueError("expected a vector"))
    """
    _misplaced("static_exception() must stand directly after `raise`, in a kernel")


def ensure_constant(value: T, /) -> T:
    """Gives back a compile-time constant, and raises TileStaticAssertionError for anything else.

    >>> ct.ensure_constant(matrix.ndim * 8)
    16
    """
    if any(map(computed, leaves(value))):
        raise TileStaticAssertionError(f"ensure_constant() got {describe(value)}, which is not a constant")
    return value


def _misplaced(message: str) -> NoReturn:
    raise TileSyntaxError(message)


def arguments(call: ast.Call, keyword: Callable[..., Any], most: int = 1) -> list[ast.expr]:
    """The unevaluated arguments of one of the keywords."""
    if call.keywords or not 1 <= len(call.args) <= most or any(isinstance(a, ast.Starred) for a in call.args):
        wanted = "one positional argument" if most == 1 else "one or two positional arguments"
        raise TileSyntaxError(f"{keyword.__name__}() takes {wanted}")
    return call.args


def evaluate(frame: Frame, node: ast.expr) -> Any:
    with _in_python(frame):
        return _adopted(frame, _run(frame, node))


def iterate(frame: Frame, node: ast.expr) -> list[Any]:
    with _in_python(frame):
        iterable = _run(frame, node)
        try:
            iterator = iter(iterable)
        except TypeError as error:
            raise TileStaticTypeError(f"static_iter() cannot iterate over {describe(iterable)}") from error
        items = list(itertools.islice(iterator, MAX_UNROLLED + 1))
    check_unrolling(len(items))
    if len(items) > strict.MOST_UNROLLED:
        strict.extension(Extension.LONG_UNROLLING)
    return [_adopted(frame, item) for item in items]


def _adopted(frame: Frame, value: Any) -> Any:
    def adopt(leaf: Any) -> Any:
        frame.session.step()
        return frame.session.language.adopt(leaf)

    adopted = map_leaves(adopt, value)
    if not isinstance(adopted, BaseException):
        strict.static_value(adopted)
    return adopted


def check_unrolling(length: int) -> None:
    if length > MAX_UNROLLED:
        raise TileValueError(
            f"A loop of more than {MAX_UNROLLED} iterations cannot be unrolled; use `for ... in range(...)`"
        )


def check(frame: Frame, condition: ast.expr, message: ast.expr | None = None) -> None:
    holds = evaluate(frame, condition)
    if known(holds) is None or type_of(lift(holds)).shape:
        raise TileTypeError(f"static_assert() needs a constant condition, not {describe(holds)}")
    if not isinstance(known(holds), bool):
        strict.extension(Extension.OPERATOR, "static_assert() of a number")
    if not known(holds):
        text = evaluate(frame, message) if message else None
        raise TileStaticAssertionError("Static assertion failed" + ("" if text is None else f": {text}"))


def throw(frame: Frame, node: ast.expr) -> NoReturn:
    error = evaluate(frame, node)
    if not isinstance(error, BaseException):
        raise TileTypeError(f"static_exception() takes an exception, not {describe(error)}")
    raise _wrapped(error) from error


def _wrapped(error: BaseException) -> StaticException:
    return StaticException(f"{type(error).__name__} at compile time: {error}")


@contextmanager
def _in_python(frame: Frame) -> Iterator[None]:
    session, ops = frame.session, frame.session.builder.block.ops
    start, was_static, session.is_static = len(ops), session.is_static, True
    try:
        yield
    except TileError:
        raise
    except Exception as error:
        raise _wrapped(error) from error
    finally:
        session.is_static = was_static
    for op in Block(ops=ops[start:]).walk():
        if op.effect is not Effect.NONE:
            raise TileStaticEvalError(f"`{op.mnemonic}` happens at run time, so it cannot be evaluated statically")


def _run(frame: Frame, node: ast.expr) -> Any:
    code, names = _compile(node, frame.source.file)
    namespace, unusable = dict[str, Any](), dict[str, Any]()
    for name in names:
        try:
            value = frame.find(name)
        except KeyError:
            continue
        (unusable if isinstance(value, Unusable) else namespace)[name] = value
    reads().expression(code, namespace)
    try:
        return eval(code, namespace)
    except NameError as error:
        if error.name in unusable:
            raise unusable[error.name].error(f"`{error.name}`") from None
        raise


@functools.lru_cache(maxsize=1024)
def _compile(node: ast.expr, file: str) -> tuple[CodeType, set[str]]:
    if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        raise TileStaticSyntaxError("An expression that is evaluated statically cannot assign to variables")
    names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return compile(ast.Expression(node), file, "eval"), names
