"""The CUDA back end: thread IR, printed as CUDA C++, compiled by NVRTC and launched through the driver.

The compiler is imported when it is first needed, which a start from the disk cache never does.
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.executable import Executable
from tilewright.core.target import Target
from tilewright.tile.function import Function

if TYPE_CHECKING:
    from tilewright.backends.cuda.compiler import Stages


def build(function: Function, target: Target) -> Executable:
    return Executable(compile_stages(function, target).binary(), lambda: function)


def compile_stages(function: Function, target: Target) -> "Stages":
    from tilewright.backends.cuda import compiler

    return compiler.compile_stages(function, target)


def from_bytes(data: bytes, function: Callable[[], Function]) -> Executable:
    """Undoes `Executable.to_bytes`, or raises ValueError. `function` gives what `build` was given."""
    return Executable(Binary.from_bytes(data), function)


def fingerprint() -> str:
    """Names the NVRTC that compiles: by its wheel if it has one, since the library is slow to load."""
    for directory in filter(os.path.isdir, sys.path):
        if wheels := sorted(name for name in os.listdir(directory) if name.startswith("nvidia_cuda_nvrtc")):
            return " ".join(wheels)
    from tilewright.backends.cuda import nvrtc

    return "NVRTC {}.{}".format(*nvrtc.version())
