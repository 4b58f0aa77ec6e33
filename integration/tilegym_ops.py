#!/usr/bin/env python3
"""Runs operations of NVIDIA's kernel library tilegym, unmodified, checks them against PyTorch and times them.

    tilegym_ops.py --impl tilewright --json ours.json [PREFIX ...]
    tilegym_ops.py --impl cutile --json theirs.json
    tilegym_ops.py --compare ours.json theirs.json
    tilegym_ops.py --host run           tiny shapes on the back end that TILEWRIGHT_BACKEND names; no GPU
    tilegym_ops.py --host compile       model shapes, compiled for sm_90 and not run; no GPU

Of each search that tilegym makes, a few candidates are kept, the same for every implementation.
First, parallel processes check each of these by itself, which also fills the disk cache. Then one
process lets `exhaustive_search` choose among the right ones, checks again, and times the operation.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tilegym_cases import CASES, Case, Maker


class Session:
    """tilegym, loaded over one implementation with its searches intercepted."""

    def __init__(self, options: argparse.Namespace) -> None:
        os.environ.update(DISABLE_FALLBACK="1", TILEGYM_LOG_LEVEL="ERROR")
        warnings.filterwarnings("ignore", module="tilegym")
        sys.modules["transformers"] = None  # type: ignore[assignment]  # optional, and slow to import
        if options.impl == "tilewright":
            import tilewright

            tilewright.install()
        import cuda.tile.tune

        self.ct, self.options = cuda.tile, options
        if options.host:
            from tilegym_host import pretend_to_have_a_gpu

            pretend_to_have_a_gpu(self.ct, compile_only=options.host == "compile")
        self.real_search, cuda.tile.tune.exhaustive_search = cuda.tile.tune.exhaustive_search, self.search
        import tilegym.ops

        device = "cpu" if options.host else "cuda"
        self.maker = Maker(tilegym.ops, device, tiny=options.host == "run", blank=options.host == "compile")
        self.ranks: list[int] = []  # which of the kept candidates take part in a search
        self.timed = False
        self.chosen: list[str] = []
        self.most_candidates = 1

    def search(
        self, space: Any, stream: Any, grid: Any, kernel: Any, args: Any, hints: Any = None, **_: Any
    ) -> Any:
        space, count = list(space), self.options.candidates
        if len(space) > count:
            space = [space[round((len(space) - 1) * (n + 1) / count)] for n in range(count)]
        self.most_candidates = max(self.most_candidates, len(space))
        space = [space[rank] for rank in sorted({rank % len(space) for rank in self.ranks})]
        with self.ct.compiler_timeout(self.options.timeout):
            if self.timed:
                result = self.real_search(space, stream, grid, kernel, args, hints, quiet=True)
            else:
                (config,) = space
                self.ct.launch(
                    stream, grid(config), kernel.replace_hints(**hints(config) if hints else {}), args(config)
                )
                result = SimpleNamespace(best=SimpleNamespace(config=config, mean_us=0.0))
        self.chosen.append(" ".join(f"{name}={value}" for name, value in vars(result.best.config).items()))
        return result

    def run(self, name: str, ranks: list[int], timed: bool) -> dict:
        self.ranks, self.timed, self.chosen, self.most_candidates = ranks, timed, [], 1
        forget_searches()
        torch.manual_seed(0)
        case = CASES[name](self.maker)
        if self.options.host == "compile":
            case.call()
            result: dict = {}
        else:
            expected = case.reference()  # first, since some operations work in place
            result = {"error": relative_error(case.call(), expected)}
            if not result["error"] <= case.tolerance:
                result["fault"] = f"WRONG, relative error {result['error']:.2g}"
            elif timed:
                result["us"] = microseconds(case)
        return result | {"config": "; ".join(self.chosen), "candidates": self.most_candidates}


def forget_searches() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("tilegym."):
            for attribute, value in vars(module).items():
                if attribute.lower().endswith("_tune_cache"):
                    value.clear()


def relative_error(actual: Any, expected: Any) -> float:
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    errors = [(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def microseconds(case: Case, repeats: int = 15) -> float:
    """The median time on the GPU, with L2 flushed, and a pause first in which the host queues the work."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    for start, stop in events:
        flush.zero_()
        torch.cuda._sleep(3_000_000)
        start.record()
        case.call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(stop) for start, stop in events)


def serve(connection: Any, options: argparse.Namespace) -> None:
    """A worker. It ends at its first exception, which may have spoiled its CUDA context."""
    torch.set_num_threads(1)
    try:
        session = Session(options)
        while job := connection.recv():
            connection.send(session.run(*job))
    except Exception as error:
        text = (
            traceback.format_exc()
            if options.verbose
            else f"{type(error).__name__}: {str(error).strip()[:400]}"
        )
        connection.send({"fault": text, "fatal": True})


def run_jobs(queue: deque, processes: int, options: argparse.Namespace) -> Iterator[tuple[Any, dict]]:
    """Gives each job with its result. A worker that faults or hangs is replaced; the queue may grow."""
    context = multiprocessing.get_context("fork")  # this process never starts CUDA
    idle: list[tuple[Any, Any]] = []
    busy: dict[Any, tuple[Any, Any, float]] = {}
    while queue or busy:
        while queue and len(busy) < processes:
            if not idle:
                ours, theirs = context.Pipe()
                (process := context.Process(target=serve, args=(theirs, options))).start()
                theirs.close()
                idle.append((ours, process))
            connection, process = idle.pop()
            connection.send(job := queue.popleft())
            busy[connection] = process, job, time.monotonic()
        ready = multiprocessing.connection.wait(list(busy), timeout=0.5)
        for connection, (process, job, started) in list(busy.items()):
            if connection not in ready and time.monotonic() - started < options.timeout:
                continue
            try:
                result = connection.recv() if connection in ready else {"fault": "timed out", "fatal": True}
            except (EOFError, OSError):
                result = {"fault": "the process died", "fatal": True}
            del busy[connection]
            if result.pop("fatal", False):
                process.kill()
            else:
                idle.append((connection, process))
            yield job, result | {"seconds": round(time.monotonic() - started, 2)}
    for _, process in idle:
        process.kill()
        process.join()


def measure(options: argparse.Namespace, save: Callable[[dict], object]) -> dict[str, dict]:
    names = [name for name in CASES if name.startswith(tuple(options.cases) or "")]
    rows: dict[str, dict] = {name: {"faults": []} for name in names}
    right: dict[str, list[int]] = {name: [] for name in names}
    started, queue = time.monotonic(), deque((name, [0], False) for name in names)
    for (name, (rank,), _), result in run_jobs(queue, options.jobs, options):
        if rank == 0:  # if it failed, the number of candidates is not known
            queue.extendleft(
                (name, [n], False) for n in range(1, result.get("candidates", options.retries + 1))
            )
        if "fault" in result:
            rows[name]["faults"].append(f"candidate {rank}: {result.get('config', '')} {result['fault']}")
            print(f"{name}: {rows[name]['faults'][-1]}", flush=True)
        else:
            right[name].append(rank)
            if options.host:
                print(
                    f"{name:22} ok {result.get('error', 0):.1e} {result['seconds']:5.1f} s {result['config']}",
                    flush=True,
                )
        save(rows)
    print(
        f"{sum(map(bool, right.values()))} of {len(names)} right after {time.monotonic() - started:.0f} s",
        flush=True,
    )
    queue = deque((name, ranks, True) for name, ranks in right.items() if ranks and not options.host)
    for (name, *_), result in run_jobs(queue, 1, options):
        if "fault" in result:
            rows[name]["faults"].append(result["fault"])
        rows[name] |= result
        print(
            f"{name:22}",
            result.get("fault") or f"{result['us']:8.1f} us  {result['config']}"[:110],
            flush=True,
        )
        save(rows)
    return rows


def compare(ours: dict, theirs: dict) -> None:
    ratios = {}
    print(
        f"| Operation | {ours['impl']} (µs) | {theirs['impl']} (µs) | Speed |\n| --- | ---: | ---: | ---: |"
    )
    for name, row in ours["rows"].items():
        times = row.get("us"), theirs["rows"].get(name, {}).get("us")
        if all(times):
            ratios[name] = times[1] / times[0]
        cells = [f"{each:.1f}" if each else "failed" for each in times]
        print(f"| {name} | {' | '.join(cells)} | {f'{ratios[name]:.2f}' if name in ratios else ''} |")
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(
            f"\nGeometric mean {mean:.2f} over {len(ratios)} operations; lowest {ratios[worst]:.2f} ({worst})."
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"prefixes of: {', '.join(CASES)}")
    parser.add_argument("--impl", choices=("tilewright", "cutile"), default="tilewright")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--compare", type=Path, nargs=2, metavar=("OURS", "THEIRS"))
    parser.add_argument("--host", choices=("run", "compile"))
    parser.add_argument("--candidates", type=int, default=3, help="how many to keep of each search")
    parser.add_argument(
        "--retries", type=int, default=2, help="other candidates to try if the first one fails"
    )
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) - 2))
    parser.add_argument("--timeout", type=int, default=60, help="seconds for one candidate of one operation")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if options.compare:
        compare(*(json.loads(path.read_text()) for path in options.compare))
        return 0

    def save(rows: dict) -> None:
        if options.json:
            options.json.write_text(json.dumps({"version": 1, "impl": options.impl, "rows": rows}, indent=1))

    return any(row["faults"] for row in measure(options, save).values())


if __name__ == "__main__":
    sys.exit(main())
