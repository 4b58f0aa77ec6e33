"""A tile function as a Python module for Triton, which needs nothing from Tilewright."""

import ast
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.backends.triton import arithmetic, control, memory, tiles  # noqa: F401 (they add rules)
from tilewright.backends.triton.writer import Writer, type_name
from tilewright.core.dtypes import DType, float32, int32
from tilewright.core.modes import RoundingMode
from tilewright.core.signature import ArraySpec, ListSpec, Parameter
from tilewright.core.target import Target
from tilewright.ir.arith import Elementwise
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.atomics import expand_float_extrema
from tilewright.tile.passes.padding import remove_sides

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: DType
    divisor: int

    @property
    def passed_as(self) -> DType:
        """Narrow scalars are passed as 32 bits."""
        return self.dtype if self.dtype.bitwidth >= 32 else float32 if self.dtype.is_float else int32

    def __str__(self) -> str:
        """Without an annotation, Triton would choose a scalar's type by its value."""
        return self.name if self.dtype.is_pointer else f"{self.name}: {type_name(self.passed_as)}"


@dataclass(frozen=True)
class Source:
    text: str
    name: str
    arguments: list[Argument]
    options: dict[str, Any]
    """For Triton's compiler. The results depend on some of them."""


def translate(function: Function, target: Target) -> Source:
    function = remove_sides(expand_float_extrema(function))
    w = Writer(function, target, reserved=list(_helpers()))
    name = w.fresh(function.name)
    groups = [
        [Argument(w.fresh(hint), value.dtype, divisor) for value, (hint, divisor) in zip(values, _slots(parameter))]
        for parameter, values in function.slots()
    ]
    arguments = [argument for group in groups for argument in group]
    with w.function(name, [", ".join(map(str, group)) for group in groups]):
        for value, argument in zip(function.body.args, arguments):
            received = arithmetic.converted(argument.name, argument.passed_as, argument.dtype)
            w.texts[value] = w.let(argument.name, received)
        w.run(function.body)
    body = "\n\n\n".join(w.functions)
    options = _options(function)
    text = "\n\n\n".join([f"# Compile with {options}\n{_HEADER}", *_needed_by(body), body]) + "\n"
    return Source(text, name, arguments, options)


def _slots(parameter: Parameter) -> list[tuple[str, int]]:
    """A name for each slot, and a number that divides it."""
    name, spec = parameter.name, parameter.spec
    if isinstance(spec, ListSpec):
        return [(name, 1), (f"{name}_length", 1)]
    if not isinstance(spec, ArraySpec):
        return [(name, spec.divisor)]
    sizes = [
        (f"{name}_{kind}{axis}", size.divisor)
        for kind, row in (("size", spec.extents), ("stride", spec.strides))
        for axis, size in enumerate(row)
    ]
    return [(name, spec.alignment), *sizes]


def _options(function: Function) -> dict[str, Any]:
    every = list(function.body.walk())
    largest = max((value.size * value.dtype.bytes for op in every for value in op.results), default=1)
    bytes_per_warp, most_warps = (8192, 8) if any(isinstance(op, ops.Mma) for op in every) else (4096, 16)
    return {
        "num_warps": min(max(largest // bytes_per_warp, 4), most_warps),
        "enable_fp_fusion": not any(isinstance(op, Elementwise) and op.rounding is RoundingMode.RN for op in every),
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
        "debug": any(isinstance(op, ops.Assert) for op in every),
    }


@functools.cache
def _helpers() -> dict[str, str]:
    text = Path(__file__).with_name("helpers.py").read_text()
    functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return {node.name: f"@triton.jit\n{ast.get_source_segment(text, node)}" for node in functions}


def _needed_by(body: str) -> list[str]:
    """The helpers that `body` calls, and those that they call, which stand before them."""
    needed: list[str] = []
    for name, text in reversed(_helpers().items()):
        if any(re.search(rf"^[^#\n]*(?<![\w.]){name}[()]", caller, re.MULTILINE) for caller in (body, *needed)):
            needed.insert(0, text)
    return needed
