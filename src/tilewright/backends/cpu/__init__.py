"""The CPU back end: tile IR to vectorised machine code, run on a pool of threads.

The translator is imported when it is first needed, which a start from the disk cache seldom does.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import llvmlite

from tilewright.backends.cpu import binary
from tilewright.backends.cpu.launch import Executable
from tilewright.backends.cpu.machine import Machine, host
from tilewright.core.target import Target
from tilewright.tile.function import Function

if TYPE_CHECKING:
    from tilewright.backends.cpu.kernel import Kernel


def build(function: Function, target: Target, machine: Machine | None = None) -> Executable:
    """Compiles for the host's processor, or for one whose instructions the host also has."""
    machine = machine or host()
    kernel = _translate(function, machine)
    events = kernel.events
    return Executable(kernel.interface, machine.compile(kernel.assembly), lambda: events)


def from_bytes(data: bytes, function: Callable[[], Function]) -> Executable:
    """Undoes `Executable.to_bytes`, or raises ValueError. `function` gives what `build` was given."""
    return Executable(*binary.unpack(data), lambda: _translate(function(), host()).events)


def fingerprint() -> str:
    """What compiled code depends on besides Tilewright itself."""
    return f"llvmlite {llvmlite.__version__}, {host()}"


def _translate(function: Function, machine: Machine) -> "Kernel":
    from tilewright.backends.cpu.kernel import translate

    return translate(function, machine)
