"""`space`: configurations from lists of values."""

import itertools
from collections.abc import Iterable
from typing import Any


def space(**values: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of the values, as configurations for `autotune`. Spaces are lists, so `+` joins them.

    >>> ct.tune.space(TILE=[64, 128], occupancy=[None, 2])[:3]
    [{'TILE': 64, 'occupancy': None}, {'TILE': 64, 'occupancy': 2}, {'TILE': 128, 'occupancy': None}]
    """
    choices = {}
    for name, given in values.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"`{name}` needs a list of values, such as [{given!r}]")
        choices[name] = list(given)
        if not choices[name]:
            raise ValueError(f"`{name}` has no values, so there would be no configuration")
    return [dict(zip(choices, combination)) for combination in itertools.product(*choices.values())]
