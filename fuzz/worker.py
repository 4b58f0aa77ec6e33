"""A process that examines cases, and is replaced when it crashes or hangs."""

import faulthandler
import multiprocessing
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from fuzz.harness import Failure, examine

_GPU_FAULTS = "DriverError", "AcceleratorError", "RuntimeError"  # which spoil the process's context


def _serve(connection: Connection, subject: str, runs: int) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            connection.send(examine(connection.recv(), subject, runs))


class Worker:
    def __init__(self, subject: str, patience: float, runs: int = 1) -> None:
        self.subject = subject
        self.runs = runs
        self.patience = patience
        self.process: multiprocessing.process.BaseProcess | None = None

    def examine(self, text: str) -> Failure | None:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.subject, self.runs), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send(text)
            if not self.connection.poll(self.patience):
                self.stop()
                return Failure("hang", f"no answer in {self.patience:g} s")
            failure = self.connection.recv()
        except (EOFError, ConnectionError):
            return Failure("crash", f"the process ended with status {self.stop()}")
        if failure and failure.kind.startswith(_GPU_FAULTS):
            self.stop()
        return failure

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join()
        self.connection.close()
        return process.exitcode
