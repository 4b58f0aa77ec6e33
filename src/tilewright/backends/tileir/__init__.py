"""The tileir back end: NVIDIA's Tile IR bytecode, compiled by `tileiras`.

`writer` and `reader` translate between our tile IR and the model of `bytecode`.
"""

from collections.abc import Callable

from tilewright.backends.cuda.binary import Binary
from tilewright.backends.tileir import assembler
from tilewright.backends.tileir.executable import Executable, compile_binary
from tilewright.core.target import Target
from tilewright.tile.function import Function


def build(function: Function, target: Target) -> Executable:
    return Executable(compile_binary(function, target), lambda: function)


def from_bytes(data: bytes, function: Callable[[], Function]) -> Executable:
    """Undoes `Executable.to_bytes`, or raises ValueError. `function` gives what `build` was given."""
    return Executable(Binary.from_bytes(data), function)


def fingerprint() -> str:
    """Names the `tileiras` that compiles, without running it."""
    path = assembler.program()
    return f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}"
