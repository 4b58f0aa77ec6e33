"""Declaring helper functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tilewright.frontend.calls import restrict

F = TypeVar("F", bound=Callable[..., Any])


@overload
def function(func: F, /, *, host: bool = False, tile: bool = True) -> F: ...
@overload
def function(func: None = None, /, *, host: bool = False, tile: bool = True) -> Callable[[F], F]: ...
def function(func: Any = None, /, *, host: bool = False, tile: bool = True) -> Any:
    """Says where a helper may be called: by default in kernels only. An undecorated one works anywhere.

    >>> @ct.function
    ... def square(t):
    ...     return t * t
    >>> square(ct.load(vector, 1, 2))
    [4, 9]
    """
    if func is None:
        return functools.partial(function, host=host, tile=tile)
    return restrict(func, host=host, kernel=tile)
