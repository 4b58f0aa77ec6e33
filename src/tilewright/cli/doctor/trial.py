"""Tests on the user's own device, for as long as they are given.

They run in worker processes, so that a crash, a fault of the GPU or a hang costs one result and not the report.
"""

import importlib.util
import itertools
import os
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.cli.doctor import conformance
from tilewright.cli.doctor.findings import Finding
from tilewright.core import settings, system
from tilewright.jobs import tasks, workers
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.choice import choose
from tilewright.tune.rig import rig_for

_MOST_WORKERS = 4  # each takes a context's worth of the GPU's memory
_HANG_SECONDS = 120
_GRACE_SECONDS = 10  # for the tests that are under way when the time is up
_FIRST_RESULT_SECONDS = 40  # for starting a worker, importing PyTorch and compiling, however short the time given
_SURE_SECONDS = 600  # enough for the tests of a default run to be known to hang
_SOAKED_SUITES = "exact", "field", "gpu"
_SECONDS_A_CONFIGURATION = 0.1
_CONFIGURATIONS_A_WORKLOAD = 2
_BEYOND_THIS_CARD = "OutOfMemoryError:", "TileUnsupportedFeatureError:"  # the workloads were sized for an H100
_SKIPPED, _UNFINISHED = "skipped", "unfinished"
_MOST_FAULTS_SHOWN = 20
_MOST_CHARACTERS = 300


@dataclass
class _Tally:
    passed: int = 0
    skipped: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    """What went wrong, by the test's name."""
    unfinished: list[str] = field(default_factory=list)

    @property
    def state(self) -> str:
        return "FAULT" if self.faults else "ok" if self.passed else "-"


def conformance_findings(device: Device, seconds: float, seed: int) -> Iterator[Finding]:
    cases = conformance.shuffled(seed)
    tally = _run_all([(case["name"], _replay, (case, device)) for case in cases], seconds)
    tried = tally.passed + len(tally.faults)
    summary = f"{tally.passed} of {tried} cases are right, drawn from {len(cases)} with --seed {seed}"
    yield Finding(tally.state, "conformance", summary)
    if choose(device, True, settings.current()).backend.name == "tileir":
        for case in cases:
            if "cutile_fails" in case and case["name"] in tally.faults:
                tally.faults[case["name"]] += " (a known fault of NVIDIA's compiler)"
    yield from _details(tally)


def soak_obstacle() -> str | None:
    """What keeps the soak from running on a GPU. Its inputs and references are PyTorch's."""
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        return None
    return "left out, since it needs a PyTorch that was built for this GPU: pip install torch"


def soak_findings(seconds: float, seed: int) -> Iterator[Finding]:
    """Runs the benchmark's workloads many times beside a noisy neighbour, taking from each suite in turn."""
    from tilewright.bench.suites import SUITES

    suites = [[(name, _soak, (suite, name, seed)) for name in SUITES[suite].rows] for suite in _SOAKED_SUITES]
    shuffle = random.Random(seed).sample
    turns = itertools.zip_longest(*(shuffle(rows, len(rows)) for rows in suites))
    tests: list[Test] = [row for turn in turns for row in turn if row]
    tally = _run_all(tests, seconds)
    summary = f"{tally.passed} of {tally.passed + len(tally.faults)} workloads are right and steady on a busy GPU"
    skips = f"; {tally.skipped} more are too large or too new for it" if tally.skipped else ""
    yield Finding(tally.state, "soak", summary + skips)
    yield from _details(tally)


def _details(tally: _Tally) -> Iterator[Finding]:
    for name, fault in sorted(tally.faults.items())[:_MOST_FAULTS_SHOWN]:
        yield Finding("FAULT", f"  {name}", fault)
    if len(tally.faults) > _MOST_FAULTS_SHOWN:
        yield Finding("FAULT", "  ...", f"and {len(tally.faults) - _MOST_FAULTS_SHOWN} more")
    for name in tally.unfinished:
        yield Finding("-", f"  {name}", f"stopped at the deadline; to rule out a hang, use --seconds {_SURE_SECONDS}")


Test = tuple[str, Callable[..., str | None], tuple]
"""A name, a function that raises or says what went wrong, and its arguments."""


def _run_all(tests: list[Test], seconds: float) -> _Tally:
    """Starts tests until the time is up, but at least one. Those still running soon after that are stopped."""
    width = min(system.usable_cores(), _MOST_WORKERS)
    pending, outcomes = deque(tests), {}
    is_time_up = tasks.after(seconds)
    is_past_deadline = tasks.after(max(seconds + _GRACE_SECONDS, _FIRST_RESULT_SECONDS))

    def work() -> None:
        worker = workers.Worker()
        try:
            while not is_time_up() or len(pending) == len(tests):
                try:
                    name, function, args = pending.popleft()
                except IndexError:
                    return
                worker = worker if worker.is_alive else workers.Worker()
                outcomes[name] = _fault_of(worker, function, args, is_past_deadline)
        finally:
            worker.close()

    with tasks.Pool(width) as pool:
        for task in [pool.submit(work) for _ in range(width)]:
            task.result()
    counts = Counter(outcomes.values())
    faults = {name: fault for name, fault in outcomes.items() if fault and fault not in (_SKIPPED, _UNFINISHED)}
    unfinished = [name for name, fault in outcomes.items() if fault == _UNFINISHED]
    return _Tally(counts[None], counts[_SKIPPED], faults, unfinished)


def _fault_of(
    worker: workers.Worker, function: Callable[..., str | None], args: tuple, is_past_deadline: Callable[[], bool]
) -> str | None:
    is_hung = tasks.after(_HANG_SECONDS)
    try:
        fault = worker.call(_attempt, function, *args, is_late=lambda: is_hung() or is_past_deadline())
    except tasks.Late:
        return f"no answer within {_HANG_SECONDS} s" if is_hung() else _UNFINISHED
    except ChildProcessError as error:
        return f"crashed: {error}"
    if fault and fault != _SKIPPED:
        worker.close()  # after a fault, its CUDA context may be of no more use
    return fault


# ---- In a worker


def _attempt(function: Callable[..., str | None], *args: Any) -> str | None:
    """What went wrong, on one line. The compiler is on trial too, so the disk cache is off."""
    os.environ["TILEWRIGHT_CACHE_DIR"] = "off"
    try:
        fault = function(*args)
    except Exception as error:
        fault = f"{'wrong result' if isinstance(error, AssertionError) else type(error).__name__}: {error}"
    return fault and " ".join(fault.split())[:_MOST_CHARACTERS]


def _replay(case: conformance.Case, device: Device) -> None:
    choice = choose(device, device != HOST, settings.current())
    with rig_for(choice, 0) as rig, conformance.OnDevice(device, rig) as home:
        conformance.launch(case, home)
        conformance.compare(home.results(), case)


def _soak(suite: str, name: str, seed: int) -> str | None:
    """A few of a workload's configurations. All of them would take up to a minute to compile."""
    import torch

    from tilewright.bench import soak

    try:
        outcomes = soak.soak_row(suite, name, _SECONDS_A_CONFIGURATION, partial(_choose_some, seed))
    except torch.OutOfMemoryError:
        return _SKIPPED
    tried = [each for each in outcomes if not (each.fault or "").startswith(_BEYOND_THIS_CARD)]
    faults = "; ".join(f"{each.label}: {each.fault}" for each in tried if each.fault)
    return (faults or None) if tried else _SKIPPED


def _choose_some(seed: int, configurations: list) -> list:
    return random.Random(seed).sample(configurations, min(len(configurations), _CONFIGURATIONS_A_WORKLOAD))
