"""`autotune`: a kernel that searches once for each class of arguments, and remembers the winner on disk."""

import dataclasses
import functools
import inspect
import json
import os
import platform
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.core.signature import Hints
from tilewright.runtime import arrays, pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.cache import Cache, key_of
from tilewright.runtime.choice import Choice, choose, override
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import launch
from tilewright.tile.text import format_function
from tilewright.tune.search import exhaustive_search

Config = Mapping[str, Any]

_FORMAT = 1
_HINTS = frozenset(field.name for field in dataclasses.fields(Hints))


def autotune(
    configs: Iterable[Config],
    *,
    grid: Callable[..., Sequence[int]],
    quiet: bool = True,
    single_run_timeout_sec: float | None = None,
) -> Callable[[Kernel], "Autotuned"]:
    """Decorates a kernel, so that it runs in the fastest of `configs`.

    A configuration maps the names of parameters, and of hints, to their values. `grid` is called with
    the parameters that it names. The other keywords are those of `exhaustive_search`.

    >>> @ct.tune.autotune([{"TILE": 256}, {"TILE": 512}], grid=lambda x, TILE: (ct.cdiv(len(x), TILE),))
    ... @ct.kernel
    ... def increment(x, TILE: ct.Constant[int]):
    ...     ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) + 1)
    >>> x = np.zeros(1000)
    >>> increment.launch(None, (x,))
    >>> float(x.sum())
    1000.0
    """
    search = functools.partial(exhaustive_search, quiet=quiet, single_run_timeout_sec=single_run_timeout_sec)
    return functools.partial(Autotuned, configs=[dict(config) for config in configs], grid=grid, search=search)


class Autotuned:
    """What `autotune` makes of a kernel. Its arguments are the kernel's, less those that are tuned."""

    def __init__(self, kernel: Kernel, configs: Sequence[Config], grid: Callable, search: Callable) -> None:
        if not isinstance(kernel, Kernel) or kernel._parameters.variadic:
            raise TypeError("autotune goes above @ct.kernel, on a kernel without *args")
        if not configs:
            raise ValueError("autotune needs at least one configuration")
        self.kernel, self.configs = kernel, configs
        self._grid, self._search = grid, search
        self._names = names = kernel._parameters.names
        tuned = {name for config in configs for name in config if name in names or name not in _HINTS}
        self._grid_names = list(inspect.signature(grid).parameters)
        if unknown := [name for name in [*sorted(tuned), *self._grid_names] if name not in names]:
            raise TypeError(f"`{unknown[0]}` is not a parameter of kernel {kernel.__name__}({', '.join(names)})")
        if lacking := [config for config in configs if not tuned <= config.keys()]:
            raise ValueError(f"every configuration must set {', '.join(sorted(tuned))}, but {lacking[0]} does not")
        declared = zip(names, kernel._parameters.declarations)
        self._given = {name: declaration for name, declaration in declared if name not in tuned}
        self._kernels = [kernel.replace_hints(**{n: config[n] for n in config.keys() - tuned}) for config in configs]
        self._winners: dict[tuple, int] = {}
        self._tuning = threading.Lock()

    def launch(self, stream: Any, args: Sequence[Any], /, *, programmatic_dependent_launch: bool = False) -> None:
        """Like `ct.launch`, after a search if arguments of this class have not been seen before."""
        winner = self._winner(stream, args)
        grid, full = self._grid_of(winner, args), self._arguments(winner, args)
        launch(
            stream,
            grid,
            self._kernels[winner],
            full,
            programmatic_dependent_launch=programmatic_dependent_launch,
        )

    def best(self, stream: Any, args: Sequence[Any], /) -> Config:
        """The configuration that `launch` would use."""
        return self.configs[self._winner(stream, args)]

    def _arguments(self, number: int, args: Sequence[Any]) -> tuple:
        values = {**self.configs[number], **dict(zip(self._given, args))}
        return tuple(values[name] for name in self._names)

    def _grid_of(self, number: int, args: Sequence[Any]) -> Sequence[int]:
        values = dict(zip(self._names, self._arguments(number, args)))
        return self._grid(**{name: values[name] for name in self._grid_names})

    def _winner(self, stream: Any, args: Sequence[Any]) -> int:
        if len(args) != len(self._given):
            raise TypeError(
                f"autotuned kernel {self.kernel.__name__}({', '.join(self._given)}) takes {len(self._given)} "
                f"arguments, but was given {len(args)}"
            )
        classes = tuple(map(_class_of, args, (declared.constant for declared in self._given.values())))
        key = classes, override.get() or os.environ.get("TILEWRIGHT_BACKEND")
        if key not in self._winners:
            with self._tuning:
                if key not in self._winners:
                    self._winners[key] = self._recall_or_search(stream, args, classes)
        return self._winners[key]

    def _recall_or_search(self, stream: Any, args: Sequence[Any], classes: tuple) -> int:
        current, numbers = settings.current(), range(len(self.configs))
        choice = choose(bind(self.kernel, self._arguments(0, args)).device, stream is not None, current)
        what = f"{choice.backend.name} {choice.target.name} on {_machine(choice)}"
        key = key_of("winner", _FORMAT, what, sorted(current.disabled), self.configs, classes, self._code(args, choice))
        cache = Cache(current)
        with suppress(ValueError, TypeError, KeyError):
            if (winner := json.loads(cache.get(key) or "")["winner"]) in numbers:
                return int(winner)
        found = self._search(
            [_Numbered(number, self.configs[number]) for number in numbers],
            stream,
            lambda each: self._grid_of(each.number, args),
            lambda each: self._kernels[each.number],
            lambda each: self._arguments(each.number, args),
        ).best.config
        record = json.dumps({"format": _FORMAT, "winner": found.number}).encode()
        cache.put(key, record, name=self.kernel.__name__, what=f"winner {found} for {what}")
        return found.number

    def _code(self, args: Sequence[Any], choice: Choice) -> str:
        """The first valid configuration's IR, which changes with the kernel, its helpers and its globals."""
        for number, kernel in enumerate(self._kernels):
            with suppress(TileError):
                specs = bind(kernel, self._arguments(number, args)).specs
                return format_function(pipeline.translate(kernel, specs, choice.target))
        return ""


@dataclasses.dataclass(frozen=True)
class _Numbered:
    number: int
    config: Config

    def __str__(self) -> str:
        return str(self.config)


def _class_of(value: Any, constant: bool = False) -> Any:
    """Extents and integers are rounded up to a power of two. A class prints the same in every process."""
    if constant:
        return repr(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float):
        return (value - 1).bit_length() if isinstance(value, int) else None
    if isinstance(value, tuple | list):
        return tuple(map(_class_of, value))
    if dataclasses.is_dataclass(value):
        return tuple(_class_of(getattr(value, field.name)) for field in dataclasses.fields(value))
    if buffer := arrays.describe(value):
        axes = tuple(((n - 1).bit_length(), stride == 1) for n, stride in zip(buffer.shape, buffer.strides))
        return buffer.dtype, buffer.device, axes
    return repr(value)


def _machine(choice: Choice) -> str:
    if choice.backend.on_host:
        return f"{os.cpu_count()} {platform.machine()} cores"
    return driver.device(choice.device.ordinal).name
