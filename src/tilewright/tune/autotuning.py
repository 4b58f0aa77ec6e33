"""`autotune`: a kernel that searches once for each class of arguments, and remembers the winner on disk."""

import dataclasses
import functools
import inspect
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.core.signature import Hints
from tilewright.core.tracebacks import hide_our_frames
from tilewright.jobs import forking
from tilewright.runtime import devices, tracing
from tilewright.runtime.arguments import bind
from tilewright.runtime.arrays import NoMemoryError
from tilewright.runtime.choice import Choice, choose, override
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import launch, record
from tilewright.runtime.naming import Arguments, in_order
from tilewright.runtime.tracing import Call, token_for
from tilewright.tune.search import exhaustive_search
from tilewright.tune.store import Question, Store, class_of, code_of, spelled

Config = Mapping[str, Any]

_HINTS = frozenset(field.name for field in dataclasses.fields(Hints))


def autotune(
    configs: Iterable[Config],
    *,
    grid: Callable[..., Sequence[int]],
    directory: str | os.PathLike[str] | None = None,
    quiet: bool = True,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    compare_outputs: bool = True,
) -> Callable[[Kernel], "Autotuned"]:
    """Decorates a kernel, so that it runs in the fastest of `configs`.

    A configuration maps the names of parameters, and of hints, to their values. `grid` is called with
    the parameters that it names. Winners are kept in `directory`, by default beside the disk cache.
    The other keywords are those of `exhaustive_search`.

    >>> @ct.tune.autotune([{"TILE": 256}, {"TILE": 512}], grid=lambda x, TILE: (ct.cdiv(len(x), TILE),))
    ... @ct.kernel
    ... def increment(x, TILE: ct.Constant[int]):
    ...     ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) + 1)
    >>> x = np.zeros(1000)
    >>> increment.launch(None, (x,))
    >>> float(x.sum())
    1000.0
    """
    search = functools.partial(
        exhaustive_search,
        quiet=quiet,
        single_run_timeout_sec=single_run_timeout_sec,
        flush_l2=flush_l2,
        compare_outputs=compare_outputs,
    )
    store = None if directory is None else Store(Path(directory))
    listed = list(configs)
    if strays := [config for config in listed if not isinstance(config, Mapping)]:
        raise TypeError(f"a configuration maps names to values, as {{'TILE': 256}} does; {strays[0]!r} does not")
    if not callable(grid):
        raise TypeError(f"`grid` must be a function of the kernel's parameters, such as `lambda: {grid!r}`")
    listed = [dict(config) for config in listed]
    home = sys._getframe(1).f_globals.get("__name__", "")
    return lambda kernel: Autotuned(kernel, listed, grid, search, store, home)


class Autotuned:
    """What `autotune` makes of a kernel. Its arguments are the kernel's, less those that are tuned.

    `home` is the module that called `autotune`.
    """

    def __init__(
        self,
        kernel: Kernel,
        configs: Sequence[Config],
        grid: Callable,
        search: Callable,
        store: Store | None,
        home: str = "",
    ) -> None:
        if not isinstance(kernel, Kernel) or kernel._parameters.variadic:
            raise TypeError("autotune goes above @ct.kernel, on a kernel without *args")
        if not configs:
            raise ValueError("autotune needs at least one configuration")
        self.kernel, self.configs = kernel, configs
        self._grid, self._search, self._store = grid, search, store
        self._home = home
        self._names = names = kernel._parameters.names
        tuned = {name for config in configs for name in config if name in names or name not in _HINTS}
        self._grid_names = list(inspect.signature(grid).parameters)
        if unknown := [name for name in [*sorted(tuned), *self._grid_names] if name not in names]:
            raise TypeError(f"`{unknown[0]}` is not a parameter of kernel {kernel.__name__}({', '.join(names)})")
        if lacking := [config for config in configs if not tuned <= config.keys()]:
            raise ValueError(f"every configuration must set {', '.join(sorted(tuned))}, but {lacking[0]} does not")
        declared = zip(names, kernel._parameters.declarations)
        self._given = {name: declaration for name, declaration in declared if name not in tuned}
        self._given_names = tuple(self._given)
        self._kernels = [kernel.replace_hints(**{n: config[n] for n in config.keys() - tuned}) for config in configs]
        self._winners: dict[tuple, int] = {}
        self._tuning = forking.Lock()
        self._token = token_for(self, kernel.__name__)

    def launch(self, stream: Any, args: Arguments, /, *, programmatic_dependent_launch: bool = False) -> None:
        """Like `ct.launch`, after a search if arguments of this class have not been seen before."""
        dependent = programmatic_dependent_launch
        if tracing.is_active() and record(None, self, args, dependent):
            return
        args = self._in_order(args)
        try:
            kernel, full, _ = self._call(self._winner(stream, args), args)
        except NoMemoryError:
            record(None, self, args, dependent)
        except TileError as error:
            hide_our_frames(error)
            raise
        else:
            launch(stream, self._grid_of(full), kernel, full, programmatic_dependent_launch=dependent)

    def best(self, stream: Any, args: Arguments, /) -> Config:
        """The configuration that `launch` would use."""
        return self.configs[self._winner(stream, self._in_order(args))]

    def __repr__(self) -> str:
        return f"<autotuned kernel {self.kernel.__name__}>"

    def __deepcopy__(self, memo: dict) -> "Autotuned":
        return self

    def __reduce__(self) -> tuple:
        """Like a function, it is pickled by the name that its module has for it; and without one, as its parts."""
        for module in self._home, self.kernel._pyfunc.__module__:
            for name, value in getattr(sys.modules.get(module), "__dict__", {}).items():
                if value is self:
                    return pkgutil.resolve_name, (f"{module}:{name}",)
        return Autotuned, (self.kernel, self.configs, self._grid, self._search, self._store)

    def _in_order(self, args: Arguments) -> Sequence[Any]:
        return in_order(args, self._given_names, self.kernel._pyfunc)

    def _call(self, number: int, args: Sequence[Any]) -> Call:
        """One configuration's kernel, and all its arguments."""
        values = {**self.configs[number], **dict(zip(self._given, args))}
        return Call(self._kernels[number], tuple(values[name] for name in self._names), self.configs[number])

    def _calls(self, args: Arguments) -> list[Call]:
        args = self._in_order(args)
        return [self._call(number, args) for number in range(len(self.configs))]

    def _grid_of(self, full: Sequence[Any]) -> Sequence[int]:
        values = dict(zip(self._names, full))
        return self._grid(**{name: values[name] for name in self._grid_names})

    def _key(self, stream: Any, args: Sequence[Any]) -> tuple:
        """The classes of the arguments, and the settings that choose a back end."""
        handle = devices.given_stream(stream)
        classes = tuple(class_of(*pair, handle) for pair in zip(args, self._given.values()))
        return classes, override.get() or os.environ.get("TILEWRIGHT_BACKEND"), os.environ.get("TILEWRIGHT_ARCH")

    def _winner(self, stream: Any, args: Sequence[Any]) -> int:
        key = self._key(stream, args)
        if key not in self._winners:
            with self._tuning:
                if key not in self._winners:
                    self._winners[key] = self._recall_or_search(stream, args, key[0])
        return self._winners[key]

    def _known_winner(self, args: Arguments) -> int | None:
        args = self._in_order(args)
        key = self._key(None, args)
        if key in self._winners:
            return self._winners[key]
        try:
            store, question = self._stored(None, args, key[0])
        except TileError:  # the arrays are only examples, on a GPU that is not here
            return None
        return store.get(question) if store else None

    def _stored(self, stream: Any, args: Sequence[Any], classes: tuple) -> tuple[Store | None, Question]:
        """Where the winner for these arguments is kept, and under what."""
        current, first = settings.current(), self._call(0, args)
        device = bind(first.function, first.args, devices.given_stream(stream)).device
        question = Question(
            kernel=self.kernel.__name__,
            code=code_of(self.kernel._pyfunc, self.kernel._hints),
            device=_machine(choose(device, stream is not None, current)),
            arguments=spelled(dict(zip(self._given, classes))),
            configs=spelled(self.configs),
        )
        return self._store or (Store.default(current) if current.cache_bytes else None), question

    def _recall_or_search(self, stream: Any, args: Sequence[Any], classes: tuple) -> int:
        store, question = self._stored(stream, args, classes)
        if store and (winner := store.get(question)) is not None:
            return winner
        best = self._search(
            [_Numbered(*pair) for pair in enumerate(self.configs)],
            stream,
            lambda each: self._grid_of(self._call(each.number, args).args),
            lambda each: self._kernels[each.number],
            lambda each: self._call(each.number, args).args,
        ).best
        try:
            if store:
                store.put(question, best.config.number, best.mean_us)
        except OSError as error:
            warnings.warn(f"the best configuration of {question.kernel} was not saved: {error}", stacklevel=4)
        return best.config.number


@dataclasses.dataclass(frozen=True)
class _Numbered:
    number: int
    config: Config

    def __str__(self) -> str:
        return str(self.config)


def _machine(choice: Choice) -> str:
    name = choice.backend.name
    if choice.backend.on_host:
        return f"{name} on {os.cpu_count()} {platform.machine()} cores"
    return f"{name} {choice.target.name} on {driver.device(choice.device.ordinal).name}"
