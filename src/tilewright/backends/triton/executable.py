"""Handing source to Triton, and launching what it compiles."""

import functools
import itertools
import linecache
import math
import types
import weakref
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from tilewright.backends.base import Grid, Slots
from tilewright.backends.ptxas import may_lose_a_sign
from tilewright.backends.triton.source import Source, translate
from tilewright.backends.triton.writer import held_as, refusal
from tilewright.core.dtypes import DType, bool_
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.jobs.deadline import Deadline, call_here
from tilewright.tile.flatten import flatten_grid
from tilewright.tile.function import Function

_MOST_BLOCKS = (1 << 31) - 1
_TALLEST = 65535
_serials = itertools.count()


def load(source: Source) -> dict[str, Any]:
    """Runs the module. Triton reads functions back through `inspect`, which looks in `linecache`."""
    path = f"<triton {source.name} {next(_serials)}>"
    linecache.cache[path] = len(source.text), None, source.text.splitlines(keepends=True), path
    module = types.ModuleType("tilewright_kernel")
    exec(compile(source.text, path, "exec"), vars(module))
    weakref.finalize(vars(module)[source.name], linecache.cache.pop, path, None)
    return vars(module)


def signature_name(dtype: DType) -> str:
    if dtype.pointee:
        return f"*{signature_name(dtype.pointee)}"
    short = held_as(dtype).short
    return "i1" if dtype is bool_ else short.replace("f", "fp") if short.startswith("f") else short


def compile_for(source: Source, target: Any, **options: Any) -> Any:
    """Compiles for one of Triton's `GPUTarget`s, which need not be present."""
    signature = {argument.name: signature_name(argument.passed_as) for argument in source.arguments}
    divisors = enumerate(math.gcd(argument.divisor, 16) for argument in source.arguments)
    facts = {(number,): [["tt.divisibility", divisor]] for number, divisor in divisors if divisor > 1}
    program = ASTSource(load(source)[source.name], signature, attrs=facts)
    kernel = triton.compile(program, target, source.options | options)
    if target.backend == "cuda" and target.arch >= 90 and may_lose_a_sign(kernel.asm["ptx"]):
        return triton.compile(program, target, source.options | options | {"ptx_options": "-O0"})
    return kernel


class Compiled:
    """Compiles for each device when it is first used."""

    def __init__(self, function: Function, target: Target) -> None:
        self._function, self._target = function, target
        self._source = translate(function, target)
        self._kernels: dict[int, Any] = {}

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        if math.prod(grid) > _MOST_BLOCKS:
            raise refusal(f"a grid of more than {_MOST_BLOCKS} blocks, such as {grid}")
        if max(grid[1:]) > _TALLEST:
            return self._flattened.launch((math.prod(grid), 1, 1), [*slots, *grid], stream)
        device = _driver().get_current_device()
        if device not in self._kernels:
            self._kernels[device] = self._compile()
        self._kernels[device][grid](*slots, stream=stream)

    @functools.cached_property
    def _flattened(self) -> "Compiled":
        return Compiled(flatten_grid(self._function), self._target)

    def _compile(self) -> Any:
        """Pipelines as deeply as the device's shared memory allows."""
        target, loc = _driver().get_current_target(), self._function.loc
        deadline = Deadline(self._function.name)
        for stages in (3, 2, 1):
            try:
                attempt = functools.partial(compile_for, self._source, target, num_stages=stages)
                kernel = deadline.run(call_here, attempt)
                kernel[1, 1, 1]  # loads it
                return kernel
            except OutOfResources as error:
                shortage = f"they need {error.required} of {error.name}, and the device has {error.limit}"
            except (triton.TritonError, RuntimeError) as error:
                raise TileCompilerExecutionError(f"Triton failed to compile the kernel: {error}", loc) from error
        raise TileUnsupportedFeatureError(f"Triton cannot express tiles this large: {shortage}", loc)


def _driver() -> Any:
    try:
        return triton.runtime.driver.active
    except RuntimeError as error:
        raise TileUnsupportedFeatureError(
            f"Triton finds no GPU. It needs a PyTorch that was built for this one. ({error})"
        ) from error
