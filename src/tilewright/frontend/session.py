"""The state of one translation, and the limits on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilewright.core.errors import TileError, TileValueError
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.types import Type

if TYPE_CHECKING:
    from tilewright.frontend.values import Symbol

MAX_UNROLLED = 4096
"""Iterations of one unrolled loop or comprehension."""
MAX_STEPS = 65_536
"""Statements, calls, operators, items and IR operations in a kernel, after inlining and unrolling."""
MAX_CALL_DEPTH = 200
MAX_NESTING = 64
"""Run-time branches and loops around a statement."""


@dataclass(frozen=True)
class Language:
    """What the front end needs to know of a kernel language."""

    package: str
    """Functions that are defined under it, or marked `_emits_ir`, are run to emit IR. All others are inlined."""
    symbol: type["Symbol"]
    adopt: Callable[[Any], Any]
    """What a host object, such as a NumPy scalar, is inside a kernel."""
    substitutes: Mapping[Any, Callable[..., Any]]
    """Replacements for built-in functions, and the constructor of each dtype."""
    unify: Callable[..., tuple["Symbol", ...]]
    """Converts numbers and symbols to their common type."""
    is_positive: Callable[[Value], bool]
    """Whether a run-time integer is sure to be above zero."""
    check_strictly: Callable[..., None]
    """Takes the name of a function or an operator, and its arguments, and refuses a use that is an extension."""
    number_methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The methods that get a Python number as it is. For all others it first becomes a symbol."""


class CountingBuilder(Builder):
    """Counts each operation as a step, since one call can emit hundreds."""

    def emit(self, op: Op, *types: Type) -> Values:
        session().steps += 1
        return super().emit(op, *types)


@dataclass
class Session:
    language: Language
    builder: Builder
    is_checked: bool = False
    """Whether the IR is for the sanitizer, which wants notes of what the kernel promises."""
    on_statement: Callable[..., None] | None = None
    """Called with the frame and the node before each statement."""
    is_strict: bool = False
    """Whether extensions to cuTile are refused."""
    steps: int = 0
    call_depth: int = 0
    nesting: int = 0
    is_static: bool = False
    """Whether Python itself is evaluating an expression, for `static_eval` or its kin."""
    closures: dict[Any, Any] = field(default_factory=dict)
    """The host functions that have been called, ready for inlining."""
    loop_path: list[int] = field(default_factory=lambda: [0])
    """How many run-time loops have begun at each depth, within the current loop of the depth above."""
    retyped: dict[tuple[int, ...], dict[str, Any]] = field(default_factory=dict)
    """For each loop by its path, the variables that were found to change their type in it."""

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise TileValueError(
                f"The kernel has more than {MAX_STEPS:,} steps after inlining and unrolling; "
                "use `for ... in range(...)`, which is not unrolled"
            )

    def nest(self) -> None:
        """Counts one more run-time branch or loop around the current statement."""
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise TileValueError(
                f"Run-time branches and loops nest more than {MAX_NESTING} deep (each `elif` counts as one more)"
            )

    def wrap(self, value: Value) -> "Symbol":
        return self.language.symbol(value.type, value)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Session] = ContextVar("session")


def session() -> Session:
    """The translation in progress."""
    try:
        return _ACTIVE.get()
    except LookupError:
        raise TileError("This operation can be used only inside a kernel") from None


def builder() -> Builder:
    return session().builder
