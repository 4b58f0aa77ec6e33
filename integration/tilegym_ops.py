#!/usr/bin/env python3
"""Runs operations of NVIDIA's kernel library tilegym, unmodified, checks them against PyTorch and times them.

    tilegym_ops.py --json all.json [PREFIX ...]   under Tilewright, and under cuTile if that is installed
    tilegym_ops.py --reuse all.json               the same, with cuTile's times from an earlier run
    tilegym_ops.py --host run                     tiny shapes, on the back end that TILEWRIGHT_BACKEND names
    tilegym_ops.py --host compile                 model shapes, compiled for sm_90 and explained, not run

Of each search that tilegym makes, a few candidates are kept, the same for every implementation.
First, parallel processes check each of these by itself, which also fills the disk cache. Then one
process lets `exhaustive_search` choose among the right ones, checks again, and times the operation.
`tilewright bench --load all.json` shows the results again, and draws them.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tilegym_cases import CASES
from tilegym_session import Job, Session

from tilewright.cli.bench.report import CALLS, CUTILE, OURS, Report, title
from tilewright.core import VERSION


def serve(connection: Any, implementation: str, options: argparse.Namespace) -> None:
    """A worker. It ends at its first exception, which may have spoiled its CUDA context."""
    torch.set_num_threads(1)
    try:
        session = Session(implementation, options.host, options.candidates)
        while job := connection.recv():
            result = session.run(job)
            if not job.timed:
                torch.cuda.empty_cache()  # the other workers need the memory
            connection.send(result)
    except Exception as error:
        brief = f"{type(error).__name__}: {str(error).strip()[:400]}"
        connection.send({"fault": traceback.format_exc() if options.verbose else brief, "fatal": True})


def run_jobs(
    queue: deque[Job], processes: int, implementation: str, options: argparse.Namespace
) -> Iterator[tuple[Job, dict]]:
    """Gives each job with its result. A worker that faults or hangs is replaced; the queue may grow."""
    context = multiprocessing.get_context("fork")  # this process never starts CUDA
    idle: list[tuple[Any, Any]] = []
    busy: dict[Any, tuple[Any, Job, float]] = {}
    while queue or busy:
        while queue and len(busy) < processes:
            if not idle:
                ours, theirs = context.Pipe()
                (process := context.Process(target=serve, args=(theirs, implementation, options), daemon=True)).start()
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
            yield job, result | {"seconds": time.monotonic() - started}
    for _, process in idle:
        process.kill()
    for _, process in idle:
        process.join()


def note_fault(report: Report, name: str, implementation: str, text: str) -> None:
    report.rows[name]["faults"].setdefault(implementation, []).append(text)
    print(f"{name:22} {text}", flush=True)


def check(report: Report, names: list[str], implementation: str, options: argparse.Namespace) -> dict[str, list[int]]:
    """The candidates of each case that give the right result."""
    right: dict[str, list[int]] = {name: [] for name in names}
    queue = deque(Job(name, (0,)) for name in names)
    for job, result in run_jobs(queue, options.jobs, implementation, options):
        (rank,) = job.ranks
        if rank == 0:  # If it failed, the number of candidates is not known, and one more is tried.
            queue.extendleft(Job(job.name, (n,)) for n in range(1, result.get("candidates", 2)))
        if "fault" in result:
            note_fault(
                report, job.name, implementation, f"candidate {rank} {result.get('config', '')}: {result['fault']}"
            )
            continue
        right[job.name].append(rank)
        report.device = result["device"]
        if options.host:
            error = f"error {result['error']:.1e}" if "error" in result else "compiled"
            print(f"{job.name:22} {error} {result['seconds']:5.1f} s  {result['config']}", flush=True)
    return right


def reuse(report: Report, earlier: Report) -> None:
    """Takes cuTile's times from an earlier run on the same kind of device."""
    if earlier.device != report.device:
        print(f"not reusing times from {earlier.device} on {report.device}", flush=True)
        return
    for name in report.rows.keys() & earlier.rows.keys():
        for field, entries in earlier.rows[name].items():
            if isinstance(entries, dict) and CUTILE in entries:
                report.rows[name][field][CUTILE] = entries[CUTILE]
    report.versions = earlier.versions | report.versions


def measure(report: Report, names: list[str], implementation: str, options: argparse.Namespace) -> None:
    started = time.monotonic()
    right = check(report, names, implementation, options)
    count, seconds = sum(map(bool, right.values())), time.monotonic() - started
    print(f"{title(implementation)}: {count} of {len(names)} operations pass, after {seconds:.0f} s", flush=True)
    if options.host:
        return
    if options.reuse and implementation == OURS:
        reuse(report, options.reuse)
    queue = deque(Job(name, tuple(ranks), timed=True) for name, ranks in right.items() if ranks)
    for job, result in run_jobs(queue, 1, implementation, options):
        row = report.rows[job.name]
        if "fault" in result:
            note_fault(report, job.name, implementation, result["fault"])
        else:
            row["rate"][implementation] = 1e6 / result["us"]
            row["config"][implementation], row["kernels"][implementation] = result["config"], result["kernels"]
            speed = report.speedups(CUTILE).get(job.name)
            figures = f"{result['us']:8.1f} µs {f'{speed:.2f}×' if speed else '':6} ({result['seconds']:.1f} s)"
            print(f"{job.name:22}{figures} {result['config']}"[:120], flush=True)
        if options.json:
            report.save(options.json)


def installed(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="PREFIX", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--reuse", type=Path, metavar="FILE", help="take cuTile's times from saved results")
    parser.add_argument("--host", choices=("run", "compile"), help="do without a GPU")
    parser.add_argument("--candidates", type=int, default=4, help="how many to keep of each search")
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) - 2), help="processes that check")
    parser.add_argument("--timeout", type=int, default=40, help="seconds for one candidate of one operation")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if not (names := [name for name in CASES if name.startswith(tuple(options.cases) or "")]):
        parser.error(f"no case starts with {' or '.join(options.cases)}")
    if not (tilegym := installed("tilegym")):
        parser.error("tilegym is not installed: pip install --no-deps tilegym")
    if options.reuse:
        try:
            options.reuse = Report.load(options.reuse)
        except (OSError, ValueError) as error:
            parser.error(str(error))

    report = Report("", versions={"Tilewright": VERSION, "tilegym": tilegym, "PyTorch": str(torch.__version__)})
    report.rows = {name: {"unit": CALLS, "rate": {}, "config": {}, "kernels": {}, "faults": {}} for name in names}
    measure(report, names, OURS, options)
    if not options.host:
        missing = [name for name, row in report.rows.items() if CUTILE not in row["rate"] | row["faults"]]
        if missing and (cutile := installed("cuda-tile")):
            report.versions["cuTile"] = cutile
            measure(report, missing, CUTILE, options)
        print(report.markdown())
    if options.json:
        report.save(options.json)
    return any(OURS in row["faults"] for row in report.rows.values())


if __name__ == "__main__":
    sys.exit(main())
