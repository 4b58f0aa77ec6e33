"""Show what is installed, which back ends would run, and how to get what is missing.

With --test, it also runs kernels with known results on this machine's GPU, or without one on its CPU, for about a
minute. Attach the output to a bug report. CUDA_VISIBLE_DEVICES picks the GPU, and TILEWRIGHT_BACKEND the back end.
"""

import argparse
import importlib.util
import math
import random
import time
from collections.abc import Iterable, Iterator

from tilewright.backends.cuda import driver
from tilewright.cli import UsageError
from tilewright.cli.doctor.findings import Finding, examine
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.jobs import tasks
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.choice import BACKENDS, choose

_SECONDS = 60.0
_CONFORMANCE_SHARE = 0.4  # the soak gets more, since its workers first import PyTorch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="also run conformance cases, and a soak test on a GPU")
    parser.add_argument("--seconds", type=float, help=f"about how long to test for; by default {_SECONDS:g}")
    parser.add_argument("--seed", type=int, help="repeats an earlier test's choice of cases")


def run(options: argparse.Namespace) -> int:
    if not options.test and (options.seconds, options.seed) != (None, None):
        raise UsageError("--seconds and --seed belong to --test")
    seconds = _SECONDS if options.seconds is None else options.seconds
    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds must be a number that is not negative, not {seconds:g}")
    findings = list(examine())
    width = max(len(finding.subject) for finding in findings)
    is_sound = _report(findings, width)
    if options.test:
        print()
        is_sound &= _report(_test(seconds, random.randrange(10**6) if options.seed is None else options.seed), width)
    return int(not is_sound)


def _report(findings: Iterable[Finding], width: int) -> bool:
    """Prints each as it comes, and tells whether there was no fault."""
    states = set()
    for finding in findings:
        print(f"{finding.state:5}  {finding.subject:{width}}  {finding.text}", flush=True)
        states.add(finding.state)
    return "FAULT" not in states


def _test(seconds: float, seed: int) -> Iterator[Finding]:
    from tilewright.cli.doctor import trial

    try:
        current = settings.current()
        wants_host = current.backend in BACKENDS and BACKENDS[current.backend].on_host
        on_gpu = driver.available() and not wants_host
        device = Device("cuda", driver.device().ordinal) if on_gpu else HOST
        choice = choose(device, on_gpu, current)
    except (TileError, ValueError) as error:
        yield Finding("FAULT", "test", f"cannot run: {str(error).splitlines()[0]}")
        return
    place = f"{driver.device().name}, for {choice.target.name}" if on_gpu else "the CPU"
    yield Finding("ok", "test", f"the {choice.backend.name} back end on {place}, for about {seconds:g} s")
    end = time.monotonic() + seconds
    may_soak = on_gpu and importlib.util.find_spec("torch")
    # Asking PyTorch means importing it, which takes seconds. So that goes on while the first test runs.
    asking = tasks.Task(trial.soak_obstacle) if on_gpu else None
    yield from trial.conformance_findings(device, seconds * (_CONFORMANCE_SHARE if may_soak else 1), seed)
    if obstacle := asking.result() if asking else "left out, since it looks for races on a GPU":
        yield Finding("-", "soak", obstacle)
    else:
        yield from trial.soak_findings(end - time.monotonic(), seed)
