"""The `kernel` decorator."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NoReturn, Self, cast, overload

from tilewright.core.signature import HINT_VALUES, Hints, Spec
from tilewright.core.target import Target
from tilewright.frontend.places import Capture
from tilewright.frontend.reads import recording
from tilewright.frontend.source import remember
from tilewright.lang.annotations import ByTarget
from tilewright.runtime import captures
from tilewright.runtime.parameters import parameters_of
from tilewright.runtime.tracing import Hinted, Tuned, token_for, under_torch_compile
from tilewright.tile.function import Function

_MOST_CAPTURES = 1024
"""Each launch checks them all, and each closure that is passed as a constant brings its own; past this, start anew."""


class kernel:
    """Makes a function the program that each block of a grid runs. Start it with `ct.launch`.

    The keywords are hints: they can change a kernel's speed, but not its results. Each may be a
    `ByTarget`, or None to leave the choice to the compiler.

    - `num_ctas`: the blocks in a cluster, a power of two up to 16.
    - `occupancy`: the blocks that should fit on one multiprocessor, up to 32.
    - `num_worker_warps`: the warps that compute, a power of two up to 32.
    - `opt_level`: from 0 to 3.

    >>> @ct.kernel(occupancy=2)
    ... def double(x, TILE: ct.Constant[int]):
    ...     ct.store(x, ct.bid(0), 2 * ct.load(x, ct.bid(0), TILE))
    >>> x = np.arange(6)
    >>> ct.launch(None, (2,), double, (x, 4))
    >>> x
    array([ 0,  2,  4,  6,  8, 10])
    """

    __name__: str
    _origin: "kernel | None" = None

    @overload
    def __new__(cls, function: Callable[..., Any], /, **hints: Any) -> Self: ...
    @overload
    def __new__(cls, /, **hints: Any) -> Callable[[Callable[..., Any]], Self]: ...  # type: ignore[misc]
    def __new__(cls, function: Any = None, /, **hints: Any) -> Any:
        if function is None:
            return functools.partial(cls, **_checked(hints))
        return super().__new__(cls)

    def __init__(self, function: Any = None, /, **hints: Any) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"ct.kernel decorates a Python function, not {function!r}")
        remember(function)
        self._parameters = parameters_of(function)
        self._define(function, hints)

    def _define(self, function: FunctionType, hints: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._pyfunc = function
        self._hints = _checked(hints)
        self._token = token_for(self, function.__name__)
        self._captures: tuple[Capture, ...] = ()
        self._compiled: dict[Any, Any] = {}
        self._fastpath: Any = None
        self._variants: dict[frozenset, kernel] = {}

    def replace_hints(self, **hints: Any) -> "kernel":
        """A kernel with the same code, and these hints in place of this one's.

        >>> @ct.kernel(occupancy=2)
        ... def idle(): ...
        >>> idle.replace_hints(num_ctas=4)
        <kernel idle, occupancy=2, num_ctas=4>
        """
        if under_torch_compile():
            return cast(kernel, Hinted(self._token, hints))
        key = frozenset(_checked(hints).items())
        if key not in self._variants:
            variant = object.__new__(type(self))
            variant._parameters, variant._origin = self._parameters, self
            variant._define(self._pyfunc, self._hints | hints)
            self._variants.setdefault(key, variant)
        return self._variants[key]

    def _current_code(self) -> dict[Any, Any]:
        """What has been compiled, which is forgotten if something that its translation read has changed."""
        if not captures.are_current(self._captures):
            renewed = captures.renewed(self._captures)
            if renewed is None:
                self._compiled, self._fastpath = {}, None
            self._captures = renewed or ()
        return self._compiled

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Makes the kernel's code depend on all that a translation in this block reads from outside."""
        self._current_code()
        with recording(self._pyfunc) as reads:
            yield
        own = reads.added_to(())
        if len(self._captures) > max(_MOST_CAPTURES, 8 * len(own)):
            self._compiled, self._fastpath, self._captures = {}, None, ()
        while True:
            earlier = self._captures
            extended = reads.added_to(earlier)
            if self._captures is earlier:  # or else another thread has added its own meanwhile
                self._captures = extended
                return

    def _translate(self, specs: Sequence[Spec], target: Target, checked: bool) -> Function:
        """The kernel's IR. A kernel that is not written in Python overrides this."""
        from tilewright.lang.translate import to_ir

        with self._watching():
            return to_ir(self._pyfunc, specs, self._hints_for(target), target, checked)

    def _hints_for(self, target: Target) -> Hints:
        values = {name: h.resolve(target) if isinstance(h, ByTarget) else h for name, h in self._hints.items()}
        return Hints(**{name: int(value) for name, value in values.items() if value is not None})

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError(f"a kernel cannot be called; use ct.launch(stream, grid, {self.__name__}, args)")

    def __deepcopy__(self, memo: dict) -> "kernel":
        return self

    def __reduce__(self) -> str | tuple:
        """Like a function, a kernel is pickled by name; and one with replaced hints, as its origin and those."""
        if self._origin is not None:
            return functools.partial(self._origin.replace_hints, **self._hints), ()
        name = self._pyfunc.__qualname__
        named = getattr(sys.modules.get(self._pyfunc.__module__), name, None)
        if isinstance(named, Tuned):  # whose decorator has taken the name
            return getattr, (named, "kernel")
        return name

    def __repr__(self) -> str:
        return f"<kernel {', '.join([self.__name__, *(f'{name}={h}' for name, h in self._hints.items())])}>"


def _checked(hints: dict[str, Any]) -> dict[str, Any]:
    for name, hint in hints.items():
        if name not in HINT_VALUES:
            raise TypeError(f"{name!r} is not a kernel hint; the hints are {', '.join(HINT_VALUES)}")
        allowed, wording = HINT_VALUES[name]
        for value in hint.choices() if isinstance(hint, ByTarget) else [hint]:
            if value is not None and value not in allowed:
                raise ValueError(f"{name} must be {wording}, not {value!r}")
    return hints
