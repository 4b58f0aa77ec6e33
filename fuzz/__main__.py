"""Compares a back end, or each shared pass, with the interpreter on random kernels, and shrinks failures."""

import argparse
import math
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.harness import SUBJECTS, Failure
from fuzz.moves import generate
from fuzz.program import Program
from fuzz.shrinking import shrink
from fuzz.worker import Worker


class Campaign:
    """Hands seeds to workers until they or the time run out."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.seeds = iter(range(options.seed, options.seed + options.count))
        self.deadline = time.monotonic() + options.seconds
        self.lock = threading.Lock()
        self.passed = 0
        self.failed: dict[str, list[int]] = {}

    def work(self) -> None:
        worker = Worker(self.options.backend, self.options.patience, self.options.runs)
        while time.monotonic() < self.deadline and (seed := next(self.seeds, None)) is not None:
            program = generate(seed, self.options.full, self.options.messages)
            failure = worker.examine(str(program))
            with self.lock:
                if failure is None:
                    self.passed += 1
                    continue
                alike = self.failed.setdefault(failure.kind, [])
                alike.append(seed)
                is_news = len(alike) <= self.options.examples
            if is_news:
                self.report(seed, *self.shrunk(program, failure, worker))
        worker.stop()

    def shrunk(self, program: Program, failure: Failure, worker: Worker) -> tuple[Program, Failure]:
        deadline, seen = min(self.deadline, time.monotonic() + self.options.shrink_seconds), [failure]

        def still_fails(candidate: Program) -> bool:
            found = worker.examine(str(candidate)) if time.monotonic() < deadline else None
            if found and found.kind == failure.kind:
                seen.append(found)
            return found is seen[-1]

        return shrink(program, still_fails), seen[-1]

    def report(self, seed: int, program: Program, failure: Failure) -> None:
        subject = " ".join(filter(None, [self.options.backend, self.options.arch]))
        heading = f"Seed {seed} on {subject}: {failure.kind}\n{failure.detail}"
        text = "".join(f"# {line}\n" for line in heading.splitlines()) + str(program)
        print(text, flush=True)
        if folder := self.options.save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{subject.replace(' ', '_')}_{seed}.py").write_text(text)

    def run(self) -> bool:
        with ThreadPoolExecutor(self.options.jobs) as threads:
            try:
                for job in [threads.submit(self.work) for _ in range(self.options.jobs)]:
                    job.result()
            except KeyboardInterrupt:
                self.deadline = 0
        for kind, seeds in self.failed.items():
            print(f"{len(seeds):5} {kind}: seeds {' '.join(map(str, sorted(seeds)[:12]))}")
        print(f"{self.passed} passed, {sum(map(len, self.failed.values()))} failed")
        return self.passed > 0 and not self.failed


def replay(options: argparse.Namespace) -> bool:
    worker, outcomes = Worker(options.backend, options.patience, options.runs), Counter[bool]()
    for path in options.files:
        if failure := worker.examine(path.read_text()):
            print(f"{path}: {failure.kind}\n{failure.detail}")
        outcomes[failure is None] += 1
    worker.stop()
    print(f"{outcomes[True]} passed, {outcomes[False]} failed")
    return not outcomes[False]


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="saved cases to run, instead of random ones")
    add("--backend", choices=SUBJECTS, default="cpu", help="what to compare (default: cpu)")
    add("--arch", help="the GPU code path, such as sm_80")
    add("--seed", type=int, default=0, help="the first seed; each kernel has its own")
    add("--count", type=int, default=200, help="how many kernels (default: 200)")
    add("--full", action="store_true", help="grids that fill a GPU, and longer loops")
    add("--messages", action="store_true", help="kernels that pass data between blocks and between launches")
    add("--runs", type=int, default=1, help="of each kernel; on a GPU, every other one beside a noisy neighbour")
    add("--jobs", type=int, default=1, help="how many processes")
    add("--seconds", type=float, default=math.inf, help="start no kernel after this long")
    add("--patience", type=float, default=60, metavar="SECONDS", help="when a kernel counts as hung")
    add("--shrink-seconds", type=float, default=30, metavar="SECONDS", help="for each failure")
    add("--examples", type=int, default=3, help="how many failures of each kind to shrink and print")
    add("--save", type=Path, metavar="FOLDER", help="also write those failures here")
    add("--show", action="store_true", help="print the first seed's kernel instead")
    options = parser.parse_args()
    if options.show:
        print(generate(options.seed, options.full, options.messages), end="")
        return 0
    if options.arch:
        os.environ["TILEWRIGHT_ARCH"] = options.arch
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        return 0 if (replay(options) if options.files else Campaign(options).run()) else 1


if __name__ == "__main__":
    sys.exit(main())
