"""`autotune`: a kernel that searches once for each class of arguments, and remembers the winner on disk."""

import dataclasses
import functools
import inspect
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.core.signature import Hints
from tilewright.core.tracebacks import hide_our_frames
from tilewright.jobs import forking
from tilewright.runtime import devices, tracing
from tilewright.runtime.arguments import bind
from tilewright.runtime.arrays import NoMemoryError, with_examples
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.choice import Choice, choose, override
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import launch, record
from tilewright.runtime.naming import Arguments, in_order
from tilewright.runtime.tracing import Call, token_for
from tilewright.tune.ranking import ranked
from tilewright.tune.search import Failure, NothingWorks, exhaustive_search
from tilewright.tune.store import Question, Store, class_of, code_of, spelled

Config = Mapping[str, Any]

_HINTS = frozenset(field.name for field in dataclasses.fields(Hints))
_NO_HINTS = dict.fromkeys(_HINTS)


def autotune(
    configs: Iterable[Config],
    *,
    grid: Callable[..., Sequence[int]],
    measure: int | None = None,
    prune: Callable[..., bool] | None = None,
    key: Callable[..., Hashable] | None = None,
    directory: str | os.PathLike[str] | None = None,
    quiet: bool = True,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    compare_outputs: bool = True,
) -> Callable[[Kernel], "Autotuned"]:
    """Decorates a kernel, so that it runs in the fastest of `configs`.

    A configuration maps names to values: those of parameters, of hints, and any that only `grid` takes. `grid`,
    `prune` and `key` are called with the arguments and values that they name. A configuration for which `prune` is
    true is left out. There is a search for each value of `key`, in place of one for each class of sizes.

    With `measure`, the configurations are ranked by the estimate of their time on a GPU, and only that many are
    compiled and timed. At 0 the first is taken, and none is run.

    Winners are kept in `directory`, by default beside the disk cache. The other keywords are `exhaustive_search`'s.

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
    for name, function in {"prune": prune, "key": key}.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function of the kernel's parameters, not {function!r}")
    if measure is not None and (isinstance(measure, bool) or not isinstance(measure, int | np.integer)):
        raise TypeError(f"`measure` must be a number of configurations or None, not {measure!r}")
    if measure is not None and measure < 0:
        raise ValueError(f"`measure` must not be negative, but is {measure}")
    listed = [dict(config) for config in listed]
    policy = Policy(None if measure is None else int(measure), prune and Named(prune), key and Named(key))
    home = sys._getframe(1).f_globals.get("__name__", "")
    return lambda kernel: Autotuned(kernel, listed, grid, search, store, home, policy)


class Named:
    """A user's function, which is given the values that its parameters name."""

    def __init__(self, function: Callable) -> None:
        self.function, self.names = function, list(inspect.signature(function).parameters)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """Where a tensor without memory has been replaced by its description, the function gets the tensor."""
        given = {name: values[name] for name in self.names}
        return self.function(**{n: v.owner if isinstance(v, Buffer) else v for n, v in given.items()})


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which configurations a search times, and when there is a new search."""

    measure: int | None = None
    prune: Named | None = None
    key: Named | None = None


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
        policy: Policy = Policy(),
    ) -> None:
        if not isinstance(kernel, Kernel) or kernel._parameters.variadic:
            raise TypeError("autotune goes above @ct.kernel, on a kernel without *args")
        if not configs:
            raise ValueError("autotune needs at least one configuration")
        self.kernel, self.configs = kernel, configs
        self._grid, self._search, self._store = Named(grid), search, store
        self._home, self._policy = home, policy
        self._names = names = kernel._parameters.names
        tuned = self._tuned_names()
        declared = zip(names, kernel._parameters.declarations)
        self._given = {name: declaration for name, declaration in declared if name not in tuned}
        self._given_names = tuple(self._given)
        self._kernels = [kernel.replace_hints(**{n: config[n] for n in config.keys() - tuned}) for config in configs]
        self._winners: dict[tuple, int] = {}
        self._tuning = forking.Lock()
        self._token = token_for(self, kernel.__name__)

    def _tuned_names(self) -> set[str]:
        """Those that every configuration sets: all but the hints'. Raises if any name means nothing."""
        names, policy = self._names, self._policy
        configured = {name for config in self.configs for name in config}
        tuned = {name for name in configured if name in names or name not in _HINTS}
        asked = [*self._grid.names, *(policy.prune.names if policy.prune else ())]
        unknown = [name for name in sorted(tuned) if name not in names and name not in self._grid.names]
        unknown += [name for name in asked if name not in names and name not in configured]
        unknown += [name for name in (policy.key.names if policy.key else ()) if name not in names]
        if unknown:
            raise TypeError(f"`{unknown[0]}` is not a parameter of kernel {self.kernel.__name__}({', '.join(names)})")
        if policy.key and (circular := tuned.intersection(policy.key.names)):
            raise TypeError(f"`key` cannot depend on `{min(circular)}`, which is being tuned")
        if lacking := [config for config in self.configs if not tuned <= config.keys()]:
            raise ValueError(f"every configuration must set {', '.join(sorted(tuned))}, but {lacking[0]} does not")
        return tuned

    def launch(self, stream: Any, args: Arguments, /, *, programmatic_dependent_launch: bool = False) -> None:
        """Like `ct.launch`, after a search if arguments of this class have not been seen before."""
        dependent = programmatic_dependent_launch
        if tracing.is_active() and record(None, self, args, dependent):
            return
        args = self._in_order(args)
        try:
            call = self._best_call(stream, args)
        except NoMemoryError:
            record(None, self, args, dependent)
        except (TileError, NothingWorks) as error:
            hide_our_frames(error)
            raise
        else:
            launch(stream, self._grid_of(call), call.function, call.args, programmatic_dependent_launch=dependent)

    def best(self, stream: Any, args: Arguments, /) -> Config:
        """The configuration that `launch` would use. With `measure=0`, the arguments may be meta tensors."""
        args = with_examples(args) if self._policy.measure == 0 else args
        try:
            return self.configs[self._winner(stream, self._in_order(args))]
        except (TileError, NothingWorks) as error:
            hide_our_frames(error)
            raise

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
        return Autotuned, (self.kernel, self.configs, self._grid.function, self._search, self._store, "", self._policy)

    def _in_order(self, args: Arguments) -> Sequence[Any]:
        return in_order(args, self._given_names, self.kernel._pyfunc)

    def _call(self, number: int, args: Sequence[Any]) -> Call:
        """One configuration's kernel, and all its arguments."""
        values = {**self.configs[number], **dict(zip(self._given, args))}
        return Call(self._kernels[number], tuple(values[name] for name in self._names), self.configs[number])

    def _best_call(self, stream: Any, args: Arguments) -> Call:
        args = self._in_order(args)
        return self._call(self._winner(stream, args), args)

    def _calls(self, args: Arguments) -> list[Call]:
        args = self._in_order(args)
        return [self._call(number, args) for number in range(len(self.configs))]

    def _values(self, call: Call) -> dict[str, Any]:
        """A hint that the configuration does not set is None."""
        return {**_NO_HINTS, **(call.config or {}), **dict(zip(self._names, call.args))}

    def _grid_of(self, call: Call) -> Sequence[int]:
        return self._grid(self._values(call))

    def _is_pruned(self, number: int, args: Sequence[Any]) -> bool:
        return self._policy.prune is not None and bool(self._policy.prune(self._values(self._call(number, args))))

    def _remaining(self, args: Arguments) -> tuple[int, ...]:
        """The numbers of the configurations that are not pruned."""
        args = self._in_order(args)
        numbers = tuple(number for number in range(len(self.configs)) if not self._is_pruned(number, args))
        if not numbers:
            raise ValueError(f"`prune` leaves none of the {len(self.configs)} configurations of {self.kernel.__name__}")
        return numbers

    def _promising(self, args: Arguments) -> tuple[int, ...] | None:
        if self._policy.measure is None:
            return None
        numbers = self._remaining(args)
        calls = [self._call(number, self._in_order(args)) for number in numbers]
        return tuple(numbers[each.position] for each in ranked(calls, list(map(self._grid_of, calls)), None))

    def _key(self, stream: Any, args: Sequence[Any]) -> tuple:
        """The classes of the arguments and then the user's key, if any; and the settings that choose a back end."""
        handle, own = devices.given_stream(stream), self._policy.key
        classes = tuple(class_of(*pair, handle, own is None) for pair in zip(args, self._given.values()))
        classes += (_checked_key(own(dict(zip(self._given, args)))),) if own else ()
        return classes, override.get() or os.environ.get("TILEWRIGHT_BACKEND"), os.environ.get("TILEWRIGHT_ARCH")

    def _winner(self, stream: Any, args: Sequence[Any]) -> int:
        """A winner serves its class, except for arguments that prune it. Those have a search of their own."""
        key = self._key(stream, args)
        winner = self._winner_for(key, stream, args)
        if self._is_pruned(winner, args):
            return self._winner_for((*key, self._remaining(args)), stream, args)
        return winner

    def _winner_for(self, key: tuple, stream: Any, args: Sequence[Any]) -> int:
        if key not in self._winners:
            with self._tuning:
                if key not in self._winners:
                    self._winners[key] = self._recall_or_search(stream, args, key[0])
        return self._winners[key]

    def _known_winner(self, args: Arguments) -> int | None:
        args = self._in_order(args)
        key = self._key(None, args)
        if key in self._winners and not self._is_pruned(self._winners[key], args):
            return self._winners[key]
        numbers = self._remaining(args)
        try:
            store, questions = self._stored(None, args, key[0], numbers)
        except TileError:  # the arrays are only examples, on a GPU that is not here
            return None
        return _recalled(store, questions, numbers)

    def _stored(
        self, stream: Any, args: Sequence[Any], classes: tuple, numbers: Sequence[int]
    ) -> tuple[Store | None, list[Question]]:
        """Where the winner is kept, and under what. A search that timed all answers one that would time fewer."""
        current, first = settings.current(), self._call(numbers[0], args)
        device = bind(first.function, first.args, devices.given_stream(stream)).device
        question = Question(
            kernel=self.kernel.__name__,
            code=code_of(self.kernel._pyfunc, self.kernel._hints),
            device=_machine(choose(device, stream is not None, current)),
            arguments=spelled(dict(zip([*self._given, "(key)"], classes))),
            configs=spelled([self.configs[number] for number in numbers]),
        )
        questions, measure = [question], self._policy.measure
        if measure is not None and measure < len(numbers):
            questions.append(dataclasses.replace(question, arguments=question.arguments | {"(measure)": measure}))
        return self._store or (Store.default(current) if current.cache_bytes else None), questions

    def _recall_or_search(self, stream: Any, args: Sequence[Any], classes: tuple) -> int:
        numbers = self._remaining(args)
        store, questions = self._stored(stream, args, classes, numbers)
        if (winner := _recalled(store, questions, numbers)) is not None:
            return winner
        search = self._timed if len(questions) == 1 else self._by_the_estimate
        winner, microseconds = search(stream, args, numbers)
        try:
            if store:
                store.put(questions[-1], numbers.index(winner), microseconds)
        except OSError as error:
            warnings.warn(f"the best configuration of {self.kernel.__name__} was not saved: {error}", stacklevel=4)
        return winner

    def _timed(self, stream: Any, args: Sequence[Any], numbers: Sequence[int]) -> tuple[int, float]:
        """The fastest of some configurations, and its microseconds."""
        best = self._search(
            [_Numbered(number, self.configs[number]) for number in numbers],
            stream,
            lambda each: self._grid_of(self._call(each.number, args)),
            lambda each: self._kernels[each.number],
            lambda each: self._call(each.number, args).args,
        ).best
        return best.config.number, best.mean_us

    def _by_the_estimate(self, stream: Any, args: Sequence[Any], numbers: Sequence[int]) -> tuple[int, float]:
        """The same among the most promising. If all of those fail, the next have their turn."""
        calls, measure = [self._call(number, args) for number in numbers], self._policy.measure
        ranking = ranked(calls, list(map(self._grid_of, calls)), devices.given_stream(stream))
        order = [numbers[each.position] for each in ranking]
        if not measure:
            if ranking[0].error:
                raise ranking[0].error
            return order[0], ranking[0].microseconds
        failures: list[Failure] = []
        for start in range(0, len(order), measure):
            try:
                return self._timed(stream, args, order[start : start + measure])
            except NothingWorks as error:
                failures += error.failures
        raise NothingWorks.after(failures)


def _checked_key(value: Any) -> Hashable:
    """A tensor is hashed by its identity, so as a key it would be new at every launch."""
    if isinstance(value, tuple):
        for item in value:
            _checked_key(item)
    elif hasattr(type(value), "__dlpack__") or not isinstance(value, Hashable):
        raise TypeError(f"`key` must give numbers, strings or tuples of them, not {type(value).__name__}")
    return value


def _recalled(store: Store | None, questions: Sequence[Question], numbers: Sequence[int]) -> int | None:
    places = (store.get(question) for question in questions) if store else ()
    return next((numbers[place] for place in places if place is not None), None)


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
