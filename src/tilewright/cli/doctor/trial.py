"""Tests on the user's own device, for as long as they are given.

They run in worker processes, so that a crash, a fault of the GPU or a hang costs one result and not the report.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.cli.doctor import conformance
from tilewright.cli.doctor.findings import Finding
from tilewright.core import settings, system
from tilewright.jobs import tasks, workers
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.choice import choose
from tilewright.tune.rig import rig_for

_MOST_WORKERS = 4  # each takes a context's worth of the GPU's memory
_HANG_SECONDS = 60
_MOST_FAULTS_SHOWN = 20
_MOST_CHARACTERS = 300


@dataclass
class _Tally:
    passed: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    """What went wrong, by the test's name."""


def conformance_findings(device: Device, seconds: float, seed: int) -> Iterator[Finding]:
    cases = conformance.shuffled(seed)
    width = min(system.usable_cores(), _MOST_WORKERS)
    tally = _run_all([(case["name"], _replay, (case, device)) for case in cases], seconds, width)
    tried = tally.passed + len(tally.faults)
    summary = f"{tally.passed} of {tried} cases are right, drawn from {len(cases)} with --seed {seed}"
    yield Finding("FAULT" if tally.faults else "ok", "conformance", summary)
    if choose(device, True, settings.current()).backend.name == "tileir":
        for case in cases:
            if "cutile_fails" in case and case["name"] in tally.faults:
                tally.faults[case["name"]] += " (a known fault of NVIDIA's compiler)"
    yield from _faults(tally)


def _faults(tally: _Tally) -> Iterator[Finding]:
    for name, fault in sorted(tally.faults.items())[:_MOST_FAULTS_SHOWN]:
        yield Finding("FAULT", f"  {name}", fault)
    if len(tally.faults) > _MOST_FAULTS_SHOWN:
        yield Finding("FAULT", "  ...", f"and {len(tally.faults) - _MOST_FAULTS_SHOWN} more")


Test = tuple[str, Callable[..., None], tuple]
"""A name, a function that raises if the test fails, and its arguments."""


def _run_all(tests: list[Test], seconds: float, width: int) -> _Tally:
    """Starts tests until the time is up, but at least one, on `width` workers."""
    pending, outcomes = deque(tests), {}
    end = time.monotonic() + seconds

    def work() -> None:
        worker = workers.Worker()
        try:
            while time.monotonic() < end or len(pending) == len(tests):
                try:
                    name, function, args = pending.popleft()
                except IndexError:
                    return
                worker = worker if worker.is_alive else workers.Worker()
                outcomes[name] = _fault_of(worker, function, args)
        finally:
            worker.close()

    with tasks.Pool(width) as pool:
        for task in [pool.submit(work) for _ in range(width)]:
            task.result()
    faults = {name: fault for name, fault in outcomes.items() if fault}
    return _Tally(len(outcomes) - len(faults), faults)


def _fault_of(worker: workers.Worker, function: Callable[..., None], args: tuple) -> str | None:
    try:
        fault = worker.call(_attempt, function, *args, is_late=tasks.after(_HANG_SECONDS))
    except tasks.Late:
        return f"no answer within {_HANG_SECONDS} s"
    except ChildProcessError as error:
        return f"crashed: {error}"
    if fault:
        worker.close()  # after a fault, its CUDA context may be of no more use
    return fault


# ---- In a worker


def _attempt(function: Callable[..., None], *args: Any) -> str | None:
    """What went wrong, on one line. The compiler is on trial too, so the disk cache is off."""
    os.environ["TILEWRIGHT_CACHE_DIR"] = "off"
    try:
        function(*args)
    except Exception as error:
        kind = "wrong result" if isinstance(error, AssertionError) else type(error).__name__
        return f"{kind}: {' '.join(str(error).split())}"[:_MOST_CHARACTERS]
    return None


def _replay(case: conformance.Case, device: Device) -> None:
    choice = choose(device, device != HOST, settings.current())
    with rig_for(choice, 0) as rig, conformance.OnDevice(device, rig) as home:
        conformance.launch(case, home)
        conformance.compare(home.results(), case)
