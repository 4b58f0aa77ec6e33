"""Handing source to Triton, and launching what it compiles."""

import hashlib
import linecache
import types
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from tilewright.backends.base import Grid, Slots
from tilewright.backends.triton.source import Source
from tilewright.backends.triton.writer import held_as
from tilewright.core.dtypes import DType, bool_
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.location import Location


def load(source: Source) -> dict[str, Any]:
    """Runs the module. Triton reads functions back through `inspect`, which looks in `linecache`."""
    path = f"<triton {source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:12]}>"
    linecache.cache[path] = len(source.text), None, source.text.splitlines(keepends=True), path
    module = types.ModuleType("tilewright_kernel")
    exec(compile(source.text, path, "exec"), vars(module))
    return vars(module)


def signature_name(dtype: DType) -> str:
    if dtype.pointee:
        return f"*{signature_name(dtype.pointee)}"
    short = held_as(dtype).short
    return "i1" if dtype is bool_ else short.replace("f", "fp") if short.startswith("f") else short


def compile_for(source: Source, target: Any, **options: Any) -> Any:
    """Compiles for one of Triton's `GPUTarget`s, which need not be present."""
    signature = {argument.name: signature_name(argument.passed_as) for argument in source.arguments}
    facts = {(n,): [["tt.divisibility", 16]] for n, it in enumerate(source.arguments) if it.divisor % 16 == 0}
    program = ASTSource(load(source)[source.name], signature, attrs=facts)
    return triton.compile(program, target, source.options | options)


class Executable:
    """Compiles for each device when it is first used."""

    def __init__(self, source: Source, loc: Location | None) -> None:
        self.source, self.loc = source, loc
        self._kernels: dict[int, Any] = {}

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        device = triton.runtime.driver.active.get_current_device()
        if device not in self._kernels:
            self._kernels[device] = self._compile()
        self._kernels[device][grid](*slots, stream=stream)

    def _compile(self) -> Any:
        target = triton.runtime.driver.active.get_current_target()
        for stages in (3, 2, 1):
            try:
                kernel = compile_for(self.source, target, num_stages=stages)
                kernel[1, 1, 1]  # loads it
                return kernel
            except OutOfResources as error:
                shortage = f"{error.required} of {error.name}, and the device has {error.limit}"
            except (triton.TritonError, RuntimeError) as error:
                raise TileCompilerExecutionError(f"Triton failed to compile the kernel: {error}", self.loc) from error
        raise TileUnsupportedFeatureError(f"Triton cannot fit these tiles: it needs {shortage}", self.loc)
