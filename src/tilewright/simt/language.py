"""The per-thread language, as the front end sees it."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from tilewright import lang
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError
from tilewright.core.extensions import Extension
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.lang import strict
from tilewright.lang.translate import TILE_LANGUAGE, factors_of
from tilewright.simt import barriers, maths
from tilewright.simt.context import blackwell_only
from tilewright.simt.foreign import DeviceFunction
from tilewright.simt.values import Register, Vector, adopt, anywhere, make_vector
from tilewright.thread.ops import Special

F = TypeVar("F", bound=Callable[..., Any])


def static_def(function: F, /) -> F:
    """Makes a helper run at compile time with all of Python, as under `static_eval`, instead of being inlined."""
    return anywhere(function)  # type: ignore[return-value]


@dataclass(frozen=True)
class BlackwellName:
    """Stands for a name that only Blackwell has a use for. It fails where it is called."""

    name: str

    def __getattr__(self, member: str) -> "BlackwellName":
        if member.startswith("_"):
            raise AttributeError(member)
        return BlackwellName(f"{self.name}.{member}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise blackwell_only(f"{self.name}()")


def _for_tiles_only(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TileTypeError(f"{name}() works on tiles, so per-thread code cannot call it")

    return refuse


def _breakpoint() -> NoReturn:
    raise TileUnsupportedFeatureError("The debugger cannot stop in per-thread code; use print()")


def _is_positive(value: Value) -> bool:
    return all(
        factor.op.name.startswith("n") if isinstance(factor.op, Special) else (constant_of(factor) or 0) > 0
        for factor in factors_of(value)
    )


EXTENSIONS = (
    "barrier_sync_grid", "copy_async", "copy_async_commit_group", "copy_async_mbarrier_arrive", "copy_async_wait_group",
    "full_vector", "mma_sync", "wgmma", "wgmma_commit_group", "wgmma_descriptor", "wgmma_fence", "wgmma_wait_group",
)  # fmt: skip
"""The functions that `cuda.lang` lacks."""


def _check_strictly(name: str, /, *args: Any, **kwargs: Any) -> None:
    if name == "__call__" and isinstance(args[0], DeviceFunction):
        Extension.FUNCTION.refuse("a DeviceFunction")
    if name in EXTENSIONS or (name in strict.FUNCTIONS and name != "fma"):
        Extension.FUNCTION.refuse(f"{name}()")


_KEPT = ("ensure_constant", "function", "static_assert", "static_eval", "static_exception", "static_iter")
_TILE_FUNCTIONS = {name: getattr(lang, name) for name in lang.__all__ if name.islower() and name not in _KEPT}

THREAD_LANGUAGE = replace(
    TILE_LANGUAGE,
    package=__package__,
    symbol=Register,
    adopt=adopt,
    substitutes={
        **{function: _for_tiles_only(name) for name, function in _TILE_FUNCTIONS.items()},
        **{_TILE_FUNCTIONS[name]: function for name, function in maths.SHARED_WITH_TILES.items()},
        **{original: anywhere(function) for original, function in TILE_LANGUAGE.substitutes.items()},
        lang.bitcast: anywhere(lang.bitcast),
        lang.grid_dependency_control_wait: barriers.grid_dependency_control_wait,
        lang.grid_dependency_control_launch_dependents: barriers.grid_dependency_control_launch_dependents,
        builtins.breakpoint: _breakpoint,
        Vector: make_vector,
    },
    is_positive=_is_positive,
    check_strictly=_check_strictly,
    number_methods={name: anywhere(method) for name, method in TILE_LANGUAGE.number_methods.items()},
)
