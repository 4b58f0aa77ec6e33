"""`exhaustive_search`: compiles every configuration, checks each, and times those that pass."""

import inspect
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilewright.backends.cuda import driver
from tilewright.core import settings, system
from tilewright.core.errors import TileCheckError
from tilewright.jobs import tasks
from tilewright.runtime import devices, pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.choice import choose
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import Launch, prepare
from tilewright.tune import agreement
from tilewright.tune.isolation import try_isolated
from tilewright.tune.results import Measurement, TuningResult, describe_failures
from tilewright.tune.rig import Action, Rig, rig_for

T = TypeVar("T")
Failure = tuple[Any, type[BaseException], str]  # a configuration, the class of its error, and the message

_MOST_THREADS = 16
_BATCH, _MOST_SAMPLES, _MOST_MICROSECONDS = 5, 50, 200_000
_PRECISE = 0.01  # a margin of error, relative to the mean, that ends the sampling
_HOPELESS = 3  # a first sample this many times the best so far ends it too


class NothingWorks(ValueError):
    """Every configuration of a search has failed."""

    failures: Sequence[Failure] = ()

    @classmethod
    def after(cls, failures: Sequence[Failure]) -> "NothingWorks":
        """Lists the first reasons. The very first is given whole, since it has the kernel's line."""
        first, *others = describe_failures(failures, 5)
        _, _, message = failures[0]
        lines = [f"none of the {len(failures)} configurations works:", first, *message.splitlines()[1:], *others]
        error = cls("\n".join(lines))
        error.failures = failures
        return error


def exhaustive_search(
    search_space: Iterable[T],
    stream: Any,
    grid_fn: Callable[[T], Sequence[int]],
    kernel: Kernel | Callable[[T], Kernel],
    args_fn: Callable[[T], Sequence[Any]],
    hints_fn: Callable[[T], Mapping[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    compare_outputs: bool = True,
) -> TuningResult[T]:
    """Times a kernel in every configuration of `search_space`, and leaves its arrays as they were.

    `grid_fn`, `args_fn` and `hints_fn` give a configuration's grid, arguments and hints; `kernel`
    may be such a function too. A configuration fails if it does not compile or run, or if its output
    differs from that of the majority. Switch `compare_outputs` off where outputs rightly differ, as
    partial sums and random numbers do. ValueError is raised if all fail.

    A configuration that could hang or fault first runs in another process, for at most 30 s, so that
    it only fails. That is left out for arrays of over 256 MiB. With `single_run_timeout_sec`, every
    configuration runs there, under that limit; with `math.inf`, none does.

    `flush_l2` empties a GPU's L2 cache before each timed run. Unless `quiet`, progress shows on a
    terminal and the summary is printed.

    >>> @ct.kernel
    ... def increment(x, TILE: ct.Constant[int]):
    ...     ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) + 1)
    >>> x = np.zeros(1024)
    >>> result = ct.tune.exhaustive_search(
    ...     [2**30, 512], None, lambda t: (ct.cdiv(1024, t),), increment, lambda t: (x, t), quiet=True
    ... )
    >>> result.best.config, len(result.failures), bool(x.any())
    (512, 1, False)
    """
    if single_run_timeout_sec is not None and not single_run_timeout_sec > 0:
        raise ValueError(f"single_run_timeout_sec must be positive or None, not {single_run_timeout_sec}")
    if not isinstance(kernel, Kernel) and not _takes_one_argument(kernel):
        raise TypeError(f"expected a @ct.kernel, or a function from a configuration to one, not {kernel!r}")
    candidates = []
    for config in search_space:
        function = kernel if isinstance(kernel, Kernel) else kernel(config)
        candidates.append(_Candidate(config, function, hints_fn(config) if hints_fn else {}, grid_fn(config)))
    if not candidates:
        raise ValueError("the search space is empty")
    with _progress(quiet) as track:
        search = _Search(candidates, stream, args_fn, track)
        search.compile()
        search.check(single_run_timeout_sec, compare_outputs)
        successes = search.measure(flush_l2)
    failures = [(each.config, *each.failure) for each in candidates if each.failure]
    if not successes:
        raise NothingWorks.after(failures)
    result = TuningResult(best=min(successes, key=lambda m: m.mean_us), successes=successes, failures=failures)
    if not quiet:
        print(result.summary())
    return result


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # A built-in, such as a dict's __getitem__, may have no signature.
        pass
    return True


@dataclass
class _Candidate(Generic[T]):
    config: T
    kernel: Kernel
    hints: Mapping[str, Any]
    grid: Sequence[int]
    failure: tuple[type[BaseException], str] | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Notes an error as this candidate's failure."""
        try:
            yield
        except Exception as error:
            self.failure = type(error), str(error)


Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass
class _Search(Generic[T]):
    """Arguments are made anew for each phase, so that only one candidate's are alive at a time."""

    candidates: list[_Candidate[T]]
    stream: Any
    args_fn: Callable[[T], Sequence[Any]]
    track: Track

    def compile(self) -> None:
        current, handle, jobs = settings.current(), devices.given_stream(self.stream), []
        with tasks.Pool(min(system.usable_cores(), _MOST_THREADS)) as pool:
            for candidate in self.track(self.candidates, "Compiling"):
                args = self.args_fn(candidate.config)
                with candidate.attempt():
                    if candidate.hints:
                        candidate.kernel = candidate.kernel.replace_hints(**candidate.hints)
                    binding = bind(candidate.kernel, args, handle)
                    choice = choose(binding.device, self.stream is not None, current)
                    request = candidate.kernel, binding.specs, choice.backend, choice.target, current
                    jobs.append((candidate, pool.submit(pipeline.compiled, *request)))
            for candidate, job in jobs:
                with candidate.attempt():
                    job.result()

    def check(self, timeout: float | None, compare: bool) -> None:
        poll = agreement.Poll()
        for number, candidate, launch in self._launches("Checking"):
            with _guarded(candidate, launch, flush_l2=False) as (rig, _):
                try_isolated(launch, rig, timeout)
                agreement.poison_outputs(launch, rig)
                launch.run()  # which also loads the code, so that no timed run does
                if compare:
                    poll.record(number, launch, rig)
        outvoted, undecided = poll.outcome()
        for number, name in outvoted.items():
            message = f"what it leaves in `{name}` differs from what most configurations do"
            self.candidates[number].failure = TileCheckError, message
        if undecided:
            names = ", ".join(f"`{name}`" for name in undecided)
            kernel = self.candidates[0].kernel.__name__
            warnings.warn(f"the configurations of {kernel} disagree on {names}, with no majority", stacklevel=3)

    def measure(self, flush_l2: bool) -> list[Measurement[T]]:
        found: list[Measurement[T]] = []
        for _, candidate, launch in self._launches("Timing"):
            best = min((each.mean_us for each in found), default=math.inf)
            with _guarded(candidate, launch, flush_l2) as (rig, restore):
                times = rig.time(launch.run, restore, 1)
                while not _is_settled(times, best):
                    times += rig.time(launch.run, restore, _BATCH - len(times) % _BATCH)
                mean, margin = _estimate(times)
                found.append(
                    Measurement(config=candidate.config, mean_us=mean, num_samples=len(times), error_margin_us=margin)
                )
        return found

    def _launches(self, phase: str) -> Iterator[tuple[int, _Candidate[T], Launch]]:
        remaining = [(number, each) for number, each in enumerate(self.candidates) if not each.failure]
        for number, candidate in self.track(remaining, phase):
            args = self.args_fn(candidate.config)
            with candidate.attempt():
                launch = prepare(self.stream, candidate.grid, candidate.kernel, args)
            if not candidate.failure:
                yield number, candidate, launch


@contextmanager
def _guarded(candidate: _Candidate, launch: Launch, flush_l2: bool) -> Iterator[tuple[Rig, Action]]:
    """Restores the arrays afterwards. If even that fails, as after a fault on the GPU, the search ends."""
    written = [buffer for argument in launch.written for buffer in argument.buffers]
    try:
        with (
            rig_for(launch.choice, launch.stream, flush_l2) as rig,
            rig.preserving(written) as restore,
            candidate.attempt(),
        ):
            yield rig, restore
    except driver.DriverError as error:
        error.add_note(f"This happened while tuning {candidate.config}. single_run_timeout_sec isolates faults.")
        raise


def _estimate(times: list[float]) -> tuple[float, float]:
    """The mean, and the margin of its 95% confidence interval."""
    margin = 1.96 * statistics.stdev(times) / math.sqrt(len(times)) if len(times) > 1 else math.inf
    return statistics.fmean(times), margin


def _is_settled(times: list[float], best: float) -> bool:
    if len(times) >= _MOST_SAMPLES or sum(times) >= _MOST_MICROSECONDS or min(times) > _HOPELESS * best:
        return True
    mean, margin = _estimate(times)
    return margin <= _PRECISE * mean or (len(times) >= _BATCH and min(times) > 1.1 * best)


@contextmanager
def _progress(quiet: bool) -> Iterator[Track]:
    if quiet or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda items, phase: items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        yield lambda items, phase: progress.track(items, description=phase)
