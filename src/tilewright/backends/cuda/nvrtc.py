"""Compiling CUDA C++ with NVRTC, which needs no GPU."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tilewright.backends.ptxas import keep_signs, may_lose_a_sign
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.jobs.deadline import call_native

_OPTIONS = ("-std=c++17", "-w", "-lineinfo", "-Xptxas=-v")
_UNOPTIMISED = "-Xptxas=-O0"
_FAMILIES_SINCE = (12, 9)
_MINIMAL_SINCE = (12, 4)
_CACHE_SINCE = (12, 9)  # Its own cache starts the driver, which a fork does not survive, and a hit has no ptxas log.
_INSTALL = "install it with `pip install 'tilewright[cu13]'`, or `[cu12]` for a CUDA 12 driver"


@dataclass(frozen=True)
class Compiled:
    """Machine code for one architecture, its PTX, and what ptxas reported."""

    cubin: bytes
    ptx: str
    log: str

    @property
    def registers(self) -> int:
        """For each thread, at launch."""
        return self._greatest(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._greatest(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        """A thread's local memory: its spills, and vectors that are indexed at run time."""
        return self._greatest(r"(\d+) bytes stack frame")

    @property
    def diagnostics(self) -> tuple[str, ...]:
        """ptxas's C75xx messages, which say that it serialised wgmma or ignored setmaxnreg."""
        return tuple(dict.fromkeys(re.findall(r"\(C75\d\d\).*", self.log)))

    def _greatest(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise TileUnsupportedFeatureError(f"compiling for a GPU needs NVRTC; {_INSTALL}") from error
    return nvrtc


def _call(function: str, *args: Any) -> Any:
    status, *results = getattr(_library(), function)(*args)
    if status:
        raise TileCompilerExecutionError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _text(program: Any, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's version. Raises TileUnsupportedFeatureError if it is not installed."""
    return _call("nvrtcVersion")


@functools.cache
def capabilities() -> frozenset[int]:
    """The compute capabilities that this NVRTC has code for."""
    return frozenset(_call("nvrtcGetSupportedArchs"))


@functools.cache
def header_folders() -> tuple[str, ...]:
    """Where the installed headers of CUDA, and of CUB and its kin, are."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(filter(None, map(find_nvidia_header_directory, ("cccl", "cudart"))))


def architecture(target: Target) -> str:
    """NVRTC's name for a target, with the instructions that only this architecture has.

    From Blackwell on, code can be for a whole family instead, so that a cubin for sm_120 runs on sm_121 too.
    """
    if not target.is_architecture_specific:
        return f"sm_{target.capability}"
    has_family = target.capability >= 100 and version() >= _FAMILIES_SINCE
    return f"sm_{target.capability}{'f' if has_family else 'a'}"


def compile(source: str, target: Target, options: Sequence[str] = (), minimal: bool = True) -> Compiled:
    """Compiles for a device of the architecture `target`. Many threads may do so at once.

    Source that was printed for an older target compiles for any newer one, unless that target is architecture-specific.
    Source that includes headers is never `minimal`, and finds those of CUDA.
    """
    if target.capability not in capabilities():
        release = "{}.{}".format(*version())
        raise TileUnsupportedFeatureError(f"NVRTC {release} cannot compile for {target.name}; {_INSTALL}")
    flags = [f"-arch={architecture(target)}", *_OPTIONS, *options]
    if re.search(r"(?m)^\s*#\s*include", source):
        flags += ["-default-device", *(f"-I{folder}" for folder in header_folders())]
    elif minimal and version() >= _MINIMAL_SINCE:
        flags.append("--minimal")
    if version() >= _CACHE_SINCE:
        flags.append("--no-cache")
    compiled = call_native(_run, source, flags)
    if target.capability >= 90 and _UNOPTIMISED not in options and may_lose_a_sign(compiled.ptx):
        return compile(source, target, (*options, _UNOPTIMISED), minimal)
    return replace(compiled, ptx=keep_signs(compiled.ptx))


def _run(source: str, flags: Sequence[str]) -> Compiled:
    _spend_first_compilation()
    return _compile_program(source, flags)


@functools.cache
def _spend_first_compilation() -> None:
    """While NVRTC parses its first program, it answers Ctrl-C by ending the process. So that one is over at once."""
    with suppress(TileCompilerExecutionError):
        _compile_program("#error", ["--no-cache"] if version() >= _CACHE_SINCE else [])


def _compile_program(source: str, flags: Sequence[str]) -> Compiled:
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _text(program, "ProgramLog")
        if status:
            raise TileCompilerExecutionError(f"NVRTC could not compile the kernel:\n{log.strip()}")
        return Compiled(_output(program, "CUBIN"), _text(program, "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)
