#!/usr/bin/env python3
"""Runs operations of NVIDIA's kernel library tilegym, unmodified, checks them against PyTorch and times them.

    tilegym_ops.py --json all.json [PREFIX ...]   under Tilewright, and under cuTile if that is installed
    tilegym_ops.py --reuse all.json               the same, with cuTile's times from an earlier run
    tilegym_ops.py --tuned all.json               the same, but cuTile tries only the candidates that won there
    tilegym_ops.py --host run                     tiny shapes, on the back end that TILEWRIGHT_BACKEND names
    tilegym_ops.py --host compile                 model shapes, compiled for sm_90 and explained, not run

Of each search that tilegym makes, a few candidates are kept, the same for every implementation.
First, parallel processes check each of these by itself, which also fills the disk cache. Then one
at a time lets `exhaustive_search` choose among the right ones, checks again, and times the operation.
`tilewright bench --load all.json` shows the results again, and draws them.
"""

import argparse
import os
import sys
import time
from collections import deque
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch
from tilegym_cases import CASES
from tilegym_session import Job
from tilegym_workers import Workers

from tilewright.bench.report import CALLS, CUTILE, OURS, Report, title
from tilewright.core import VERSION


class Comparison:
    def __init__(self, names: list[str], options: argparse.Namespace) -> None:
        self.options, self.workers = options, Workers(options)
        rows = {name: {"unit": CALLS, "rate": {}, "config": {}, "kernels": {}, "faults": {}} for name in names}
        self.report = Report("", rows, versions={"Tilewright": VERSION, "PyTorch": str(torch.__version__)})

    def job(self, implementation: str, name: str) -> Job:
        earlier = self.options.tuned and implementation == CUTILE and self.options.tuned.rows.get(name)
        winners = earlier and earlier["config"].get(CUTILE)
        return Job(implementation, name, known=tuple(winners.split("; ")) if winners else ())

    def note_fault(self, job: Job, text: str) -> None:
        self.report.rows[job.name]["faults"].setdefault(job.implementation, []).append(text)
        print(f"{job.name:22} {title(job.implementation):11}{text}", flush=True)

    def check(self, jobs: list[Job]) -> list[Job]:
        """Runs every candidate of these jobs, and gives the jobs that time the right ones."""
        right: dict[Job, list[int]] = {job: [] for job in jobs}
        queue, started = deque(jobs), time.monotonic()
        for job, result in self.workers.run(queue, self.options.jobs):
            (rank,), config = job.ranks, result.get("config", "")
            if rank == 0:  # If it failed, the number of candidates is not known, and one more is tried.
                queue.extendleft(replace(job, ranks=(n,)) for n in range(1, result.get("candidates", 2)))
            if "fault" in result:
                self.note_fault(job, f"candidate {rank} {config}: {result['fault']}")
                continue
            right[replace(job, ranks=(0,))].append(rank)
            self.report.device = result["device"]
            if self.options.host:
                error = f"error {result['error']:.1e}" if "error" in result else "compiled"
                print(f"{job.name:22} {error} {result['seconds']:5.1f} s  {config}", flush=True)
        passed = [replace(job, ranks=tuple(ranks), timed=True) for job, ranks in right.items() if ranks]
        print(f"{len(passed)} of {len(jobs)} pass, after {time.monotonic() - started:.0f} s", flush=True)
        return passed

    def time(self, jobs: list[Job]) -> None:
        for job, result in self.workers.run(deque(jobs), 1):
            row, who = self.report.rows[job.name], job.implementation
            if "fault" in result:
                self.note_fault(job, result["fault"])
            else:
                row["rate"][who] = 1e6 / result["us"]
                row["config"][who], row["kernels"][who] = result["config"], result["kernels"]
                speed = self.report.speedups(CUTILE).get(job.name)
                figures = f"{result['us']:7.1f} µs {f'{speed:.2f}×' if speed else '':6}"
                print(f"{job.name:22} {title(who):11}{figures} {result['config']}"[:120], flush=True)
            if self.options.json:
                self.report.save(self.options.json)

    def reuse(self, earlier: Report) -> None:
        """Takes cuTile's times from an earlier run on the same kind of device."""
        report = self.report
        if earlier.device != report.device:
            print(f"not reusing times from {earlier.device} on {report.device}", flush=True)
            return
        for name in report.rows.keys() & earlier.rows.keys():
            for field, entries in earlier.rows[name].items():
                if isinstance(entries, dict) and CUTILE in entries:
                    report.rows[name][field][CUTILE] = entries[CUTILE]
        report.versions = earlier.versions | report.versions

    def run(self) -> None:
        options, rows = self.options, self.report.rows
        cutile = None if options.host else installed("cuda-tile")
        entrants = [CUTILE, OURS] if cutile and not options.reuse else [OURS]
        passed = self.check([self.job(who, name) for who in entrants for name in rows])
        if options.host:
            return
        if options.reuse:
            self.reuse(options.reuse)
        self.time(sorted(passed, key=lambda job: list(rows).index(job.name)))
        missing = [self.job(CUTILE, name) for name, row in rows.items() if CUTILE not in row["rate"] | row["faults"]]
        if cutile:
            self.report.versions["cuTile"] = cutile
            if missing:
                self.time(self.check(missing))
        print(self.report.markdown())


def installed(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def saved(path: str) -> Report:
    try:
        return Report.load(Path(path))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="PREFIX", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--tuned", type=saved, metavar="FILE", help="take cuTile's best candidates from saved results")
    parser.add_argument("--reuse", type=saved, metavar="FILE", help="take cuTile's times from saved results")
    parser.add_argument("--host", choices=("run", "compile"), help="do without a GPU")
    parser.add_argument("--candidates", type=int, default=4, help="how many to keep of each search")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that check")
    parser.add_argument("--timeout", type=int, default=60, help="seconds for one candidate of one operation")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if not (names := [name for name in CASES if name.startswith(tuple(options.cases) or "")]):
        parser.error(f"no case starts with {' or '.join(options.cases)}")
    if not (tilegym := installed("tilegym")):
        parser.error("tilegym is not installed: pip install --no-deps tilegym")

    comparison = Comparison(names, options)
    comparison.report.versions["tilegym"] = tilegym
    comparison.run()
    if options.json:
        comparison.report.save(options.json)
    return any(OURS in row["faults"] for row in comparison.report.rows.values())


if __name__ == "__main__":
    sys.exit(main())
