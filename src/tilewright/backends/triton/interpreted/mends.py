"""Makes Triton's interpreter compute what compiled Triton does.

As it comes, it truncates to bfloat16, multiplies matrices of bfloat16 as integers, lets a NaN win a
minimum, rounds a fused product twice, gives a comparison its operands' type, cannot invert unsigned
integers, and has no libdevice.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from tilewright.core import dtypes
from tilewright.core.errors import TileAssertionError
from tilewright.core.modes import RoundingMode
from tilewright.ir import numerics
from tilewright.ir.numerics.formats import to_integral

_FLOATS = {"bf16": dtypes.bfloat16, "fp8e4nv": dtypes.float8_e4m3fn, "fp8e5": dtypes.float8_e5m2}
_own_cast, _own_dot = interpreter_builder.cast_impl, interpreter_builder.create_dot
_own_atomic, _own_binary = interpreter_builder.create_atomic_rmw, interpreter_builder.binary_op


def _widened(handle: Any) -> Any:
    if dtype := _FLOATS.get(handle.dtype.scalar.name):
        return TensorHandle(handle.data.view(numerics.host_dtype(dtype)).astype(np.float32), tl.float32)
    return handle


def _cast(handle: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return _own_cast(_widened(handle), target)
    return TensorHandle(handle.data.astype(numerics.host_dtype(dtypes.bfloat16)).view(np.uint16), tl.bfloat16)


def _exact(function: str, *handles: Any) -> Any:
    arrays, dtype = [handle.data for handle in handles], dtypes.named(handles[0].data.dtype.name)
    return TensorHandle(numerics.elementwise(function, arrays, dtype), handles[0].dtype.scalar)


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise TileAssertionError(f"Assertion failed at {message}")


def _binary(left: Any, right: Any, function: Any) -> Any:
    result = _own_binary(left, right, function)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _all_ones(type: Any) -> Any:
    return TensorHandle(~interpreter_builder.get_null_value(type).data, type.scalar)


def atomic(operation: Any, pointers: Any, operand: Any, mask: Any, *terms: Any) -> Any:
    """Adds bfloat16 one element after another. The caller keeps other threads out."""
    if operand.dtype.scalar != tl.bfloat16:
        return _own_atomic(operation, pointers, operand, mask, *terms)
    old = np.zeros_like(operand.data)
    for at in map(tuple, np.argwhere(mask.data)):
        cell = np.ctypeslib.as_array((ctypes.c_uint16 * 1).from_address(int(pointers.data[at])))
        old[at] = cell[0]
        floats = cell.view(numerics.host_dtype(dtypes.bfloat16))
        floats += operand.data[at].view(floats.dtype)
    return TensorHandle(old, tl.bfloat16)


def tensor_range(*bounds: Any) -> Iterator[Any]:
    """A loop's index is a tensor, as in compiled code."""
    model = bounds[-1]
    for index in range(*[bound.handle.data.item() for bound in bounds]):
        yield tl.tensor(TensorHandle(np.array([index], model.handle.data.dtype), model.dtype), model.type)


BUILDER_METHODS: dict[str, Callable[..., Any]] = {
    "binary_op": _binary,
    "cast_impl": _cast,
    "create_dot": lambda a, b, *rest: _own_dot(_widened(a), _widened(b), *rest),
    "get_all_ones_value": _all_ones,
    "create_assert": _assert,
    "create_fma": functools.partial(_exact, "fma"),
    "create_minnumf": functools.partial(_exact, "min"),
    "create_maxnumf": functools.partial(_exact, "max"),
    "create_minimumf": functools.partial(_exact, "nan_min"),
    "create_maximumf": functools.partial(_exact, "nan_max"),
}

_NOT_IN_THE_IR: dict[str, Callable[..., Any]] = {
    "copysign": np.copysign,
    "fmod": np.fmod,
    "nearbyint": np.rint,
    "round": lambda x: to_integral(x, RoundingMode.RA),
}


class Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            handles, model = [arg.handle for arg in args], max(args, key=lambda arg: len(arg.shape))
            if name not in _NOT_IN_THE_IR:
                return tl.tensor(_exact(name, *handles), model.type)
            elements = _NOT_IN_THE_IR[name](*[handle.data for handle in handles])
            return tl.tensor(TensorHandle(elements, model.dtype), model.type)

        return call
