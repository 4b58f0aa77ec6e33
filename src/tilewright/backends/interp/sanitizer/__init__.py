"""The sanitizer: observers that stop a launch at the first thing that would be undefined on a GPU."""

from collections.abc import Collection

from tilewright.backends.interp.sanitizer.promises import Promises
from tilewright.backends.interp.sanitizer.races import Races
from tilewright.backends.interp.sanitizer.taints import DivisionByZero, NewInfinities, NewNans, Overflow, Padding
from tilewright.backends.interp.sanitizer.unwritten import Unwritten
from tilewright.backends.interp.state import Launch, Observer

OPTIONAL = {"inf": NewInfinities, "nan": NewNans, "unwritten": Unwritten}
"""Checks of things that are legal, but seldom meant."""


def observers(launch: Launch, optional: Collection[str]) -> list[Observer]:
    """Taints come first: a wild index is better explained by what made it than by where it points."""
    if unknown := sorted(set(optional) - set(OPTIONAL)):
        raise ValueError(f"there is no check called {unknown[0]!r}; choose from {', '.join(OPTIONAL)}")
    requested = [check() for name, check in OPTIONAL.items() if name in optional]
    return [Padding(), DivisionByZero(), Overflow(), Promises(), Races(launch), *requested]
