"""Looks for races in generated code, which show only on a full GPU and only in some runs.

Each configuration runs again and again, every other time beside a noisy neighbour. The first run
must be right, and each later one must give its bits. Several processes share the rows, and so
disturb each other too; a crash or a hang costs one row.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.bench.neighbour import Neighbour
from tilewright.bench.row import Row
from tilewright.bench.running import Kernels, check, describe, results
from tilewright.bench.suites import SUITES
from tilewright.jobs.tasks import Late
from tilewright.jobs.workers import Worker

FEWEST_RUNS = 10
PATIENCE = 180  # seconds for a row's inputs and compilations
MOST_CONFIGS = 50  # of a row, with room to spare
SLACK = 1e-3  # of the largest element, by which sums of atomics may differ

_kernels, _neighbour = functools.cache(Kernels), functools.cache(Neighbour)


@dataclass(frozen=True)
class Outcome:
    """Of one configuration, or of a whole row that could not be run."""

    label: str
    runs: int = 0
    fault: str | None = None


def soak(rows: Sequence[tuple[str, str]], seconds: float, jobs: int) -> Iterator[tuple[str, str, list[Outcome]]]:
    """Gives each suite and row with its outcomes, as they come."""
    idle: list[Worker] = []
    lock, stopped = threading.Lock(), threading.Event()

    def attend(suite: str, name: str) -> tuple[str, str, list[Outcome]]:
        with lock:
            worker = idle.pop() if idle else Worker()
        deadline = time.monotonic() + PATIENCE + MOST_CONFIGS * seconds

        def is_late() -> bool:
            return stopped.is_set() or time.monotonic() > deadline

        try:
            outcomes = worker.call(soak_row, suite, name, seconds, is_late=is_late)
        except Late:
            outcomes = [Outcome("", fault="it hangs")]
        except Exception as error:
            outcomes = [Outcome("", fault=describe(error))]
        if any(outcome.fault for outcome in outcomes):  # which may have spoilt the process's use of the GPU
            worker.close()
        else:
            idle.append(worker)
        return suite, name, outcomes

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from (done.result() for done in as_completed([pool.submit(attend, *row) for row in rows]))
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        for worker in idle:
            worker.close()


def soak_row(suite: str, name: str, seconds: float, choose: Callable[[list], list] = list) -> list[Outcome]:
    """Runs each of the configurations that `choose` picks, by default all, for `seconds`."""
    torch.manual_seed(0)
    row = SUITES[suite].rows[name]()
    candidates = choose(_kernels("tilewright").candidates(row))
    outcomes = [repeat(row, label, call, seconds) for label, call in candidates]
    del row, candidates
    torch.cuda.empty_cache()  # for the other processes
    return outcomes


def repeat(row: Row, label: str, call: Callable[[], Any], seconds: float) -> Outcome:
    runs, wrong = 1, 0
    try:
        first = [each.clone() for each in results(row, call)]
        check(row, first)
        end = time.monotonic() + seconds
        while runs < FEWEST_RUNS or time.monotonic() < end:
            if runs % 2 and first[0].is_cuda:
                _neighbour().disturb(bursts=2)
            wrong += any(_differs(got, wanted, row) for got, wanted in zip(results(row, call), first))
            runs += 1
    except Exception as error:
        return Outcome(label, runs, describe(error))
    return Outcome(label, runs, f"{wrong} of {runs} runs differ from the first" if wrong else None)


def _differs(got: torch.Tensor, first: torch.Tensor, row: Row) -> bool:
    if row.sums_atomically:
        slack = max(SLACK, 2 * torch.finfo(first.dtype).eps) * first.abs().max()
        return not ((got - first).abs() <= slack).all()
    bits = getattr(torch, f"int{8 * first.element_size()}")
    return not torch.equal(got.view(bits), first.view(bits))
