"""Declaring helper functions."""

import functools
from typing import Any

from tilewright.frontend.calls import restrict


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
