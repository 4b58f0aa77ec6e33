"""The CPU back end: tile IR to vectorised machine code, run on a pool of threads."""

from tilewright.backends.base import Executable
from tilewright.backends.cpu import kernel, machine
from tilewright.backends.cpu.launch import CompiledKernel
from tilewright.core.target import Target
from tilewright.tile.function import Function

__all__ = ["build"]


def build(function: Function, target: Target) -> Executable:
    """Compiles for the host's processor. The target has already had its say, in the front end."""
    host = machine.host()
    translated = kernel.translate(function, host)
    return CompiledKernel(translated, host.compile(translated.assembly))
