"""What differs between Linux, macOS and Windows. No other module asks which of them it runs on."""

import ctypes
import errno
import functools
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

_CPU_MAX = Path("/sys/fs/cgroup/cpu.max")


def user_cache_folder() -> Path:
    """Where programs keep their caches. On macOS it is `~/.cache` too, as for most command-line tools."""
    if folder := os.environ.get("XDG_CACHE_HOME"):
        return Path(folder)
    if sys.platform == "win32" and (folder := os.environ.get("LOCALAPPDATA")):
        return Path(folder)
    return Path(os.path.expanduser("~/.cache"))


def usable_cores() -> int:
    """How many cores this process may keep busy, within its affinity mask and its container's quota."""
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(present, _quota(_CPU_MAX) or present)


@functools.cache
def _quota(path: Path) -> int | None:
    try:
        allowed, period = map(int, path.read_text().split())
    except (OSError, ValueError):
        return None
    return -(-allowed // period)


def extension_command(source: Path, output: Path) -> list[str]:
    """The command with which `$CC`, which must take GCC's options, builds an extension module for this Python."""
    options = ["-O2", "-DNDEBUG", "-shared", "-I", sysconfig.get_path("include"), str(source), "-o", str(output)]
    if sys.platform == "win32":
        library = Path(sys.base_prefix, "libs", "python{}{}.lib".format(*sys.version_info))
        return [os.environ.get("CC") or "gcc", *options, str(library)]
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return [*shlex.split(os.environ.get("CC") or "cc"), "-fPIC", *options, *linking]


# ---- Processes


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader had left. Windows may call that an invalid argument."""
    is_invalid_write = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or is_invalid_write


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class ProcessTree(subprocess.Popen):
    """A program that can be killed together with all that it starts. The terminal's Ctrl-C does not reach it."""

    if sys.platform == "win32":

        def __init__(self, command: Sequence[Any], **options: Any) -> None:
            super().__init__(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
            self._close_job = weakref.finalize(self, _kernel32().CloseHandle, _job_for(self.pid))

        def kill(self) -> None:
            self._close_job()
            super().kill()

    else:

        def __init__(self, command: Sequence[Any], **options: Any) -> None:
            super().__init__(command, process_group=0, **options)

        def kill(self) -> None:
            if self.returncode is None:  # once it has been waited for, its number may be another's
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)


def end_own_tree() -> NoReturn:
    """Ends the root of a `ProcessTree` from within. On Windows, the rest ends with the parent's handle to it."""
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def exit_without_destructors() -> None:
    """Makes the process, once Python has shut down, end before its libraries free what a thread may still be using.

    glibc calls the latest `on_exit` function first, with the exit status. Windows ends the other threads by itself.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


if sys.platform == "win32":
    _PROCESS_SET_QUOTA, _PROCESS_TERMINATE = 0x100, 0x1
    _JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

        _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("sizes", ctypes.c_uint64 * 15))

    @functools.cache
    def _kernel32() -> ctypes.WinDLL:
        library = ctypes.WinDLL("kernel32")
        library.CreateJobObjectW.restype = library.OpenProcess.restype = ctypes.c_void_p
        return library

    def _job_for(pid: int) -> ctypes.c_void_p:
        """A job object that holds a process and its descendants, and kills them when its handle is closed."""
        kernel32, limits = _kernel32(), _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
        kernel32.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        process = ctypes.c_void_p(kernel32.OpenProcess(_PROCESS_SET_QUOTA | _PROCESS_TERMINATE, False, pid))
        kernel32.AssignProcessToJobObject(job, process)
        kernel32.CloseHandle(process)
        return job
