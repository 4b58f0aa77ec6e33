"""Running source in Triton's interpreter, on host memory.

The interpreter differs from compiled Triton in places: it truncates to bfloat16, multiplies matrices
of bfloat16 as integers, lets a NaN win a minimum, and has no libdevice. These are mended while it runs.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tilewright.backends.base import Grid, Slots
from tilewright.backends.triton.executable import load, signature_name
from tilewright.backends.triton.source import Source
from tilewright.core import dtypes
from tilewright.core.errors import TileAssertionError
from tilewright.core.modes import RoundingMode
from tilewright.ir import numerics
from tilewright.ir.numerics.formats import to_integral

_FLOATS = {"bf16": dtypes.bfloat16, "fp8e4nv": dtypes.float8_e4m3fn, "fp8e5": dtypes.float8_e5m2}
_BUILDER = interpreter.interpreter_builder
_own_cast, _own_dot = _BUILDER.cast_impl, _BUILDER.create_dot


def _widened(handle: Any) -> Any:
    dtype = _FLOATS.get(handle.dtype.scalar.name)
    return (
        TensorHandle(handle.data.view(numerics.host_dtype(dtype)).astype(np.float32), tl.float32) if dtype else handle
    )


def _cast(handle: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return _own_cast(_widened(handle), target)
    return TensorHandle(handle.data.astype(numerics.host_dtype(dtypes.bfloat16)).view(np.uint16), tl.bfloat16)


def _exact(function: str) -> Callable[..., Any]:
    def compute(*handles: Any) -> Any:
        arrays, dtype = [handle.data for handle in handles], dtypes.named(handles[0].data.dtype.name)
        return TensorHandle(numerics.elementwise(function, arrays, dtype), handles[0].dtype.scalar)

    return compute


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise TileAssertionError(f"Assertion failed at {message}")


_MENDS = {
    "cast_impl": _cast,
    "create_dot": lambda a, b, *rest: _own_dot(_widened(a), _widened(b), *rest),
    "create_assert": _assert,
    "create_fma": _exact("fma"),
    "create_minnumf": _exact("min"),
    "create_maxnumf": _exact("max"),
    "create_minimumf": _exact("nan_min"),
    "create_maximumf": _exact("nan_max"),
}


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        own = {
            "copysign": np.copysign,
            "rint": np.rint,
            "round": lambda x: to_integral(x, RoundingMode.RA),
            "fmod": np.fmod,
        }

        def call(*args: Any) -> Any:
            handles, model = [arg.handle for arg in args], max(args, key=lambda arg: len(arg.shape))
            if name in own:
                return tl.tensor(TensorHandle(own[name](*[it.data for it in handles]), model.dtype), model.type)
            return tl.tensor(_exact(name)(*handles), model.type)

        return call


class Interpreted:
    def __init__(self, source: Source) -> None:
        self.source = source
        module = load(source)
        module["libdevice"] = _Libdevice()
        module["range"] = lambda *bounds: range(*[bound.handle.data.item() for bound in bounds])
        self._kernel = module[source.name]

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        args = []
        for argument, slot in zip(self.source.arguments, slots):
            kind = tl.str_to_ty(signature_name(argument.passed_as), None)
            args.append(tl.tensor(TensorHandle(numerics.constant(slot, argument.passed_as)[None], kind), kind))
        options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
        with mock.patch.multiple(_BUILDER, options=options, **_MENDS), np.errstate(all="ignore"):
            try:
                self._kernel[grid](*args)
            except interpreter.InterpreterError as error:
                if isinstance(error.__cause__, TileAssertionError):
                    raise error.__cause__ from None
                raise
