"""Arguments that are given by name or left to their defaults, put in the order of the parameters."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

Arguments = Sequence[Any] | Mapping[str, Any]
"""A launch's arguments: in order, by name, or some in order and then a dict with the rest."""


def in_order(args: Arguments, names: Sequence[str], function: FunctionType, variadic: bool = False) -> Sequence[Any]:
    """A value for each of `names`, which are parameters of `function`. If they are `variadic`, the last is `*args`.

    Arguments that need no arranging are given back as the same object.
    """
    if isinstance(args, tuple | list):
        has_names = bool(args) and isinstance(args[-1], dict)
        given, named = (args[:-1], args[-1]) if has_names else (args, {})
    elif isinstance(args, Mapping):
        given, named = (), args
    else:
        raise TypeError(f"a kernel's arguments come in a tuple, or by name in a dict, not in a {type(args).__name__}")
    fixed = names[:-1] if variadic else names
    count_is_right = len(given) >= len(fixed) if variadic else len(given) == len(fixed)
    if count_is_right and not named:
        return given

    heading = f"kernel {function.__name__}({', '.join(names)})"
    for name in named:
        if name not in fixed:
            raise TypeError(f"{heading} has no parameter {name!r} to pass by name")
        if name in fixed[: len(given)]:
            raise TypeError(f"{heading} was given `{name}` twice, by position and by name")
    values = _defaults_of(function) | dict(named)
    missing = [name for name in fixed[len(given) :] if name not in values]
    if missing or len(given) > len(fixed):
        least = "at least " if variadic else ""
        lacking = f"; `{missing[0]}` is missing" if missing else ""
        raise TypeError(
            f"{heading} takes {least}{len(fixed)} arguments, but was given {len(given) + len(named)}{lacking}"
        )
    return (*given, *(values[name] for name in fixed[len(given) :]))


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
    return defaults | (function.__kwdefaults__ or {})
