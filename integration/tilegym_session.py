"""One process's use of tilegym: it runs a case, checks the result and times it."""

import os
import statistics
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from tilegym_cases import CASES, Case, Maker
from tilegym_host import pretend_to_have_a_gpu

PAUSE = 2_000_000  # cycles, in which the host queues an operation, so that its own time does not count


@dataclass(frozen=True)
class Job:
    implementation: str
    name: str
    ranks: tuple[int, ...] = (0,)  # which of the kept candidates take part in each search
    timed: bool = False
    known: tuple[str, ...] = ()  # the candidates that won an earlier run, one for each search


class Session:
    """tilegym, loaded over one implementation, with its searches narrowed to a job's candidates."""

    def __init__(self, implementation: str, host: str | None, candidates: int) -> None:
        os.environ.update(DISABLE_FALLBACK="1", TILEGYM_LOG_LEVEL="ERROR")
        warnings.filterwarnings("ignore", module="tilegym")
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # from autograd's thread, in a reference
        sys.modules.update(dict.fromkeys(["transformers", "tilegym.ops.triton"]))  # optional, and slow to import
        if implementation == "tilewright":
            import tilewright

            tilewright.install()
        import cuda.tile.tune

        self.ct, self.host, self.candidates = cuda.tile, host, candidates
        if host:
            pretend_to_have_a_gpu(self.ct, compile_only=host == "compile")
        self.real_search, cuda.tile.tune.exhaustive_search = cuda.tile.tune.exhaustive_search, self.search
        import tilegym.ops

        self.maker = Maker(tilegym.ops, "cpu" if host else "cuda", tiny=host == "run", blank=host == "compile")
        self.rehearses = not host  # a search's launch, whose hints may differ from those of the launch after it
        self.job = Job(implementation, "")
        self.options: dict[str, Any] = {"quiet": True}
        if implementation == "tilewright":  # Every candidate has already run in a worker that may be lost.
            self.options["single_run_timeout_sec"] = float("inf")
        self.chosen: list[str] = []
        self.most_candidates = 1

    def search(self, space: Any, stream: Any, grid: Any, kernel: Any, args: Any, hints: Any = None, **_: Any) -> Any:
        space, count = list(space), self.candidates
        space = [config for config in space if label(config) in self.job.known[len(self.chosen) :][:1]] or space
        if len(space) > count:
            space = [space[round((len(space) - 1) * (n + 1) / count)] for n in range(count)]
        self.most_candidates = max(self.most_candidates, len(space))
        space = [space[rank] for rank in sorted({rank % len(space) for rank in self.job.ranks})]
        with self.ct.compiler_timeout(600):  # in place of tilegym's few seconds, which a busy machine can miss
            if self.job.timed and not self.job.known:
                result = self.real_search(space, stream, grid, kernel, args, hints, **self.options)
            else:
                result = SimpleNamespace(best=SimpleNamespace(config=space[0], mean_us=0.0))
                if self.rehearses and not self.job.known:
                    hinted = kernel.replace_hints(**hints(space[0]) if hints else {})
                    self.ct.launch(stream, grid(space[0]), hinted, args(space[0]))
        self.chosen.append(label(result.best.config))
        return result

    def run(self, job: Job) -> dict:
        self.job, self.chosen, self.most_candidates = job, [], 1
        forget_searches()
        torch.manual_seed(0)
        case = CASES[job.name](self.maker)
        result: dict = {}
        if self.host == "compile":
            case.call()
        else:
            expected = case.reference()  # first, since some operations work in place
            result["error"] = relative_error(case.call(), expected)
            if not result["error"] <= case.tolerance:
                result["fault"] = f"wrong result, with a relative error of {result['error']:.2g}"
            elif job.timed:
                result |= {"us": microseconds(case), "kernels": self.by_kernel(case)}
        device = "the host" if self.host else torch.cuda.get_device_name()
        return result | {"config": "; ".join(self.chosen), "candidates": self.most_candidates, "device": device}

    def by_kernel(self, case: Case) -> dict[str, float]:
        """The microseconds that each tile kernel takes in one call."""
        launch, spans = self.ct.launch, []

        def timed(stream: Any, grid: Any, kernel: Any, args: Any) -> None:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            launch(stream, grid, kernel, args)
            stop.record()
            spans.append((kernel._pyfunc.__name__, start, stop))

        with patch.object(self.ct, "launch", timed):
            torch.cuda._sleep(2 * PAUSE)
            case.call()
        torch.cuda.synchronize()
        totals: dict[str, float] = defaultdict(float)
        for name, start, stop in spans:
            totals[name] += 1e3 * start.elapsed_time(stop)
        return {name: round(total, 1) for name, total in totals.items()}


def label(config: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in vars(config).items())


def forget_searches() -> None:
    for name, module in list(sys.modules.items()):
        if module and name.startswith("tilegym."):
            for attribute, value in vars(module).items():
                if attribute.lower().endswith("_tune_cache"):
                    value.clear()


def relative_error(actual: Any, expected: Any) -> float:
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    errors = [(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def microseconds(case: Case, repeats: int = 15) -> float:
    """The median time on the GPU, with L2 flushed."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    for start, stop in events:
        flush.zero_()
        torch.cuda._sleep(PAUSE)
        start.record()
        case.call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(stop) for start, stop in events)
