"""Processes that run tilegym's cases, so that a fault or a hang on the GPU costs only one of them."""

import argparse
import multiprocessing
import multiprocessing.connection
import time
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from tilegym_session import Job, Session


def serve(connection: Any, implementation: str, options: argparse.Namespace) -> None:
    """It ends at its first exception, which may have spoiled its CUDA context."""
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


class Worker:
    def __init__(self, implementation: str, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("fork")  # the parent never starts CUDA
        self.implementation, (self.connection, theirs) = implementation, context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, implementation, options), daemon=True)
        self.process.start()
        theirs.close()

    def result(self) -> dict:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return {"fault": "the process died", "fatal": True}


class Workers:
    """Idle workers are kept, since one takes seconds to start."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.idle: list[Worker] = []

    def run(self, queue: deque[Job], at_once: int) -> Iterator[tuple[Job, dict]]:
        """Gives each job with its result. The queue may grow meanwhile."""
        busy: dict[Worker, tuple[Job, float]] = {}
        while queue or busy:
            while queue and len(busy) < at_once:
                worker = self._take((job := queue.popleft()).implementation)
                worker.connection.send(job)
                busy[worker] = job, time.monotonic()
            ready = multiprocessing.connection.wait([worker.connection for worker in busy], timeout=0.5)
            for worker, (job, started) in list(busy.items()):
                seconds = time.monotonic() - started
                if worker.connection in ready or seconds > self.options.timeout:
                    result = worker.result() if worker.connection in ready else {"fault": "timed out", "fatal": True}
                    del busy[worker]
                    if result.pop("fatal", False):
                        worker.process.kill()
                    else:
                        self.idle.append(worker)
                    yield job, result | {"seconds": seconds}

    def _take(self, implementation: str) -> Worker:
        for worker in reversed(self.idle):
            if worker.implementation == implementation:
                self.idle.remove(worker)
                return worker
        return Worker(implementation, self.options)
