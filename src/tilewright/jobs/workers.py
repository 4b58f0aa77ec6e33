"""Helper processes, for work that may have to be killed: a compilation or a trial run with a time limit."""

import atexit
import importlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

from tilewright.core import system
from tilewright.jobs import forking
from tilewright.jobs.tasks import Late, Task

T = TypeVar("T")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IDLE_SECONDS = 30
_DYING_SECONDS = 1  # from closing its pipes to having a status


class Worker:
    """A fresh Python process that calls module-level functions.

    It ends when its parent does, and takes the programs that it has started with it.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        with forking.native_call.under_way():  # a child must know of every pipe that it inherits
            self._process: Any = system.ProcessTree(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            _workers.add(self)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., T], *args: Any, is_late: Callable[[], bool] = lambda: False) -> T:
        """Raises what `function` raises, `Late`, or ChildProcessError if the process dies."""
        try:
            error, result = Task(self._exchange, (function, args)).result(is_late)
        except Late:
            self.close()
            raise
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_DYING_SECONDS)
            self.close()
            raise ChildProcessError(f"the process ended with status {self._process.returncode}") from None
        except BaseException:
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()

    def _exchange(self, request: tuple) -> tuple:
        _send(self._process.stdin, request)
        return pickle.load(self._process.stdout)

    def _disown(self) -> None:
        """In a forked child, lets go of the pipes. They are the parent's, and a worker ends when they close."""
        null = os.open(os.devnull, os.O_RDWR)
        for pipe in self._process.stdin, self._process.stdout:
            if not pipe.raw.closed:
                os.dup2(null, pipe.raw.fileno(), inheritable=False)
        os.close(null)
        self._process.returncode = 0  # so that the child neither waits for it nor kills it


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_idle: dict[Worker, threading.Timer] = {}
_idle_lock = forking.Lock()


@contextmanager
def borrowed() -> Iterator[Worker]:
    """A worker for this thread alone. Afterwards it waits a while for more work, and then ends."""
    with _idle_lock:
        worker, retirement = _idle.popitem() if _idle else (None, None)
    if retirement:
        retirement.cancel()
    worker = worker if worker and worker.is_alive else Worker()
    try:
        yield worker
    finally:
        retirement = threading.Timer(_IDLE_SECONDS, _retire, [worker])
        retirement.daemon = True
        with _idle_lock:
            _idle[worker] = retirement
        retirement.start()


def _retire(*workers: Worker) -> None:
    with _idle_lock:
        for worker in workers:
            if _idle.pop(worker, None):
                worker.close()


def _disown_all() -> None:
    for worker in _workers:
        worker._disown()
    _idle.clear()


atexit.register(lambda: _retire(*_idle))
system.at_fork(after_in_child=_disown_all)


def load(module: str) -> None:
    """For a worker to call: imports a module ahead of the calls that are timed."""
    importlib.import_module(module)


def serve() -> None:
    """The worker's side. A thread reads the requests, so that the parent's end is noticed during one."""
    # The pipes leave the standard streams, where a compiler might print, and where on Windows loading a library blocks
    # for as long as a read is pending.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    requests: queue.SimpleQueue = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(incoming))
        finally:
            system.end_own_tree()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, args = requests.get()
        try:
            _send(replies, (None, function(*args)))
        except Exception as error:
            _send(replies, (error, None))


def _send(pipe: BinaryIO, message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()
