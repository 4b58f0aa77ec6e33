"""Helper processes, for work that may have to be killed: a compilation or a trial run with a time limit."""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_IDLE_SECONDS = 30


class Worker:
    """A fresh Python process that calls module-level functions.

    It ends when its parent does, and takes the programs that it has started with it.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """Raises what `function` raises, TimeoutError, or ChildProcessError if the process dies."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._kill()

        timer = threading.Timer(timeout or 0, expire)
        try:
            _send(self._process.stdin, (function, args))
            if timeout is not None:
                timer.start()
            error, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            if expired.is_set():
                raise TimeoutError from None
            raise ChildProcessError(f"the process ended with status {self._process.returncode}") from None
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._kill()

    def _kill(self) -> None:
        with suppress(OSError):
            if self._process.returncode is None:  # once it has been waited for, its number may be another's
                os.killpg(self._process.pid, signal.SIGKILL)


_idle: dict[Worker, threading.Timer] = {}
_idle_lock = threading.Lock()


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


def _disown() -> None:
    global _idle_lock
    _idle_lock = threading.Lock()
    _idle.clear()


atexit.register(lambda: _retire(*_idle))
os.register_at_fork(after_in_child=_disown)


def serve() -> None:
    """The worker's side. A thread reads the requests, so that the parent's end is noticed during one."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    requests: queue.SimpleQueue = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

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
