"""Calls. The language's own functions run; users' functions are inlined."""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tilewright.core.errors import TileCallError, TileRecursionError, TileTypeError
from tilewright.frontend import protocols, statements, strict
from tilewright.frontend.forks import Variables
from tilewright.frontend.frames import RESULT, Frame
from tilewright.frontend.places import ABSENT
from tilewright.frontend.reads import Scope, is_ours, reads
from tilewright.frontend.session import MAX_CALL_DEPTH, session
from tilewright.frontend.source import Source, source_of
from tilewright.frontend.values import UNBOUND, Unusable, assemble, computed, describe, map_leaves, name_after, parts

_FRAMES_PER_CALL = 64  # of Python's own stack, for each call that is inlined
_PRECISE_READERS = (getattr, hasattr, isinstance, type, operator.getitem, operator.contains, functools.partial)
"""The built-ins that look at little or nothing of a container."""


@dataclass(frozen=True, eq=False)
class Closure:
    """A function that can be inlined."""

    source: Source
    outer: Frame | Mapping[str, Any]
    defaults: Variables
    captured: Variables
    """The variables of calls that have returned. As parts of a record, they can pass through control flow."""

    @staticmethod
    def of(function: FunctionType) -> "Closure":
        current = session()
        if function not in current.closures:
            reads().function(function)
            code = function.__code__
            positional = code.co_varnames[: code.co_argcount]
            defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
            defaults = map_leaves(current.language.adopt, defaults | (function.__kwdefaults__ or {}))
            current.closures[function] = Closure(source_of(function), Scope(function, UNBOUND), defaults, {})
        return current.closures[function]

    @property
    def __name__(self) -> str:
        return self.source.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inline(args, kwargs)

    def inline(self, args: tuple[Any, ...], kwargs: Variables, on_yield: Callable[[Any], None] | None = None) -> Any:
        def body() -> None:
            statements.execute(frame, self.source.body)
            if frame.left is None:
                frame.return_(None)

        builder = session().builder
        variables = self.captured | dict.fromkeys(self.source.locals, UNBOUND) | self._bind(args, kwargs)
        frame = Frame(self.source, variables, self.outer, builder.loc)
        frame.on_yield = on_yield
        with _deeper(self.source.name):
            left = frame.settle(body).left or {}
        if not isinstance(self.outer, Frame):
            strict.syntax(frame)
        builder.loc = frame.caller
        result = left.pop(RESULT, None)
        frame.variables |= left  # for closures that outlive the call
        if isinstance(result, Unusable):
            raise result.error(f"the result of {self.source.name}()")
        return _detached(result, frame, ()) if frame.is_captured else result

    def _bind(self, args: tuple[Any, ...], kwargs: Variables) -> Variables:
        try:
            bound = _signature(self.source.node.args, frozenset(self.defaults)).bind(*args, **kwargs)
        except TypeError as error:
            raise TileTypeError(f"{self.source.name}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        variables = bound.arguments | {name: value for name, value in self.defaults.items() if name not in given}
        for name, value in variables.items():
            name_after(name, value)
        return variables


def _detached(value: Any, frame: Frame, within: tuple[Closure, ...]) -> Any:
    """`value`, with each closure in it holding what it needs of `frame`. A recursive one keeps the frame."""
    if isinstance(value, Closure) and value.outer is frame:
        if value in within:
            return value
        needed = {name: frame.variables[name] for name in value.source.mentioned if name in frame.variables}
        value, within = replace(value, outer=frame.outer, captured=needed | value.captured), (*within, value)
    if (items := parts(value)) is None:
        return value
    new = {key: _detached(item, frame, within) for key, item in items.items()}
    return value if all(new[key] is items[key] for key in items) else assemble(type(value), new)


@functools.lru_cache(maxsize=1024)
def _signature(declared: ast.arguments, optional: frozenset[str]) -> inspect.Signature:
    new = inspect.Parameter
    groups = (
        (new.POSITIONAL_ONLY, declared.posonlyargs),
        (new.POSITIONAL_OR_KEYWORD, declared.args),
        (new.VAR_POSITIONAL, [declared.vararg] if declared.vararg else []),
        (new.KEYWORD_ONLY, declared.kwonlyargs),
        (new.VAR_KEYWORD, [declared.kwarg] if declared.kwarg else []),
    )
    return inspect.Signature(
        [new(a.arg, kind, default=None if a.arg in optional else new.empty) for kind, group in groups for a in group]
    )


@contextlib.contextmanager
def _deeper(name: str) -> Iterator[None]:
    """Counts one more inlined call, and makes room for it on Python's stack."""
    current = session()
    if current.call_depth >= MAX_CALL_DEPTH:
        loc = current.builder.loc
        assert loc is not None
        raise TileRecursionError(
            f"Calls to {name}() nest more than {MAX_CALL_DEPTH} deep. Every call is inlined, "
            "so a recursion must end by a compile-time condition",
            replace(loc, caller=next(loc.chain())),
        )
    current.call_depth += 1
    room = _FRAMES_PER_CALL if current.call_depth > 8 else 0
    if room:
        sys.setrecursionlimit(sys.getrecursionlimit() + room)
    try:
        yield
    finally:
        current.call_depth -= 1
        if room:
            sys.setrecursionlimit(sys.getrecursionlimit() - room)


def restrict(function: FunctionType, *, host: bool, kernel: bool) -> Callable[..., Any]:
    """`function`, for use only on the host, only in kernels, or in both."""

    @functools.wraps(function)
    def restricted(*args: Any, **kwargs: Any) -> Any:
        if not host:
            session()
        return function(*args, **kwargs)

    vars(restricted)["_in_kernel"] = function if kernel else None
    return restricted


def is_generated(function: FunctionType) -> bool:
    """Whether `dataclass` or `namedtuple` wrote the function."""
    return inspect.unwrap(function).__code__.co_filename == "<string>" or function.__module__ == "collections"


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls anything that a kernel can call."""
    language = session().language
    strict.call(callee, args, kwargs)
    if isinstance(callee, FunctionType) and callee not in protocols.BUILTINS and callee not in language.substitutes:
        return _call_function(callee, args, kwargs)
    if isinstance(callee, MethodType):
        return call(callee.__func__, callee.__self__, *args, **kwargs)
    if isinstance(callee, functools.partial):
        reads().contents(callee.keywords)
        return call(callee.func, *callee.args, *args, **(callee.keywords | kwargs))
    if isinstance(callee, Closure):
        return callee.inline(args, kwargs)
    if found := protocols.method(callee, "call"):
        return call(found, callee, *args, **kwargs)
    if not callable(callee):
        raise TileTypeError(f"{describe(callee)} cannot be called")
    if isinstance(callee, Hashable) and (stand_in := language.substitutes.get(callee, protocols.BUILTINS.get(callee))):
        if callee not in _PRECISE_READERS:
            reads().contents((*args, *kwargs.values()))
        return stand_in(*args, **kwargs)
    if isinstance(callee, type):
        return _construct(callee, args, kwargs)
    if isinstance(callee, BuiltinFunctionType) and _is_pure(callee):
        if callee.__name__ == "get" and args:
            reads().item(callee.__self__, args[0])
        else:
            reads().contents((callee.__self__, *args))
        result = callee(*args, **kwargs)
        return tuple(result) if isinstance(result, (ItemsView, KeysView, ValuesView)) else result
    raise TileCallError(f"{describe(callee)}() cannot be called in a kernel; for constants, use static_eval()")


def _call_function(function: FunctionType, args: tuple[Any, ...], kwargs: Variables) -> Any:
    module = function.__globals__.get("__name__", "")
    if module == __name__ and "_in_kernel" in vars(function):  # a user's wrapper has the attribute too, as a copy
        if (inner := _decorated(function, "_in_kernel")) is None:
            raise TileCallError(f"{function.__name__}() is declared as a host function")
        return call(inner, *args, **kwargs)
    is_library = module.startswith((f"{session().language.package}.", f"{__package__}."))
    if is_library or module == "collections" or vars(function).get("_emits_ir"):
        if is_ours(inspect.unwrap(function)):
            reads().contents((*args, *kwargs.values()))
        else:
            reads().anything_in(function, args, *kwargs.values())
        return function(*args, **kwargs)
    if module == "contextlib" and inspect.isgeneratorfunction(vars(function).get("__wrapped__")):
        return GeneratorContext(Closure.of(_decorated(function, "__wrapped__")), args, kwargs)
    return Closure.of(function).inline(args, kwargs)


def _decorated(wrapper: FunctionType, attribute: str) -> Any:
    """The function that a decorator keeps in an attribute, where a reloader may put another."""
    inner = getattr(wrapper, attribute)
    if not is_ours(inner):
        reads().attribute(wrapper, attribute)
    return inner


def _is_pure(function: BuiltinFunctionType) -> bool:
    """The functions of `math`, and the methods of constants that change nothing."""
    if isinstance(function.__self__, dict):
        return function.__name__ in ("get", "items", "keys", "values")
    return function.__module__ == "math" or isinstance(function.__self__, (int, float, str, tuple))


def _construct(cls: Any, args: tuple[Any, ...], kwargs: Variables) -> Any:
    if issubclass(cls, enum.Enum):
        if any(map(computed, args)):
            raise TileTypeError(f"{cls.__name__}() takes a constant, not {describe(args[0])}")
        return cls(*args, **kwargs)
    if issubclass(cls, tuple) or cls is contextlib.nullcontext:
        reads().anything_in(cls)
        return cls(*args, **kwargs)
    if cls.__module__ in ("builtins", "itertools"):
        raise TileCallError(f"{cls.__name__}() cannot be called in a kernel; for constants, use static_eval()")
    if not (hasattr(cls, "__dataclass_params__") and cls.__dataclass_params__.frozen):
        raise TileTypeError(f"A kernel cannot make an instance of {cls.__name__}; use a frozen dataclass or a tuple")
    if reads().member(cls, "__new__") is not object.__new__ or type(cls).__call__ is not type.__call__:
        raise TileTypeError(
            f"A kernel cannot make an instance of {cls.__name__}, which has its own `__new__` or a metaclass "
            "with `__call__`; use `__post_init__`, or a function that makes it"
        )
    record = object.__new__(cls)
    if not is_generated(reads().member(cls, "__init__")):
        call(cls.__init__, record, *args, **kwargs)
        return record
    signature = inspect.signature(cls)
    given = signature.bind(*args, **kwargs).arguments
    for field in dataclasses.fields(cls):
        if field.name in given:
            object.__setattr__(record, field.name, given[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(record, field.name, call(field.default_factory))
        elif field.default is not dataclasses.MISSING:
            reads().anything_in(field.default)
            object.__setattr__(record, field.name, field.default)
    if reads().member(cls, "__post_init__") is not ABSENT:
        fields = {field.name for field in dataclasses.fields(cls)}
        init_only = [name for name in cls.__dataclass_fields__ if name in signature.parameters and name not in fields]
        call(record.__post_init__, *(given.get(name, signature.parameters[name].default) for name in init_only))
    return record


@dataclass(frozen=True, eq=False)
class GeneratorContext:
    """A call to a `contextlib.contextmanager` function, which `with` will inline around its body."""

    function: Closure
    args: tuple[Any, ...]
    kwargs: Variables
