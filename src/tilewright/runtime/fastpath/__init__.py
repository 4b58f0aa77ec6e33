"""Warm launches on a GPU, in C.

`launch` repeats launches of a kind that it has been taught, and otherwise does nothing and gives
False. After the Python path has served such a miss, `teach` files the compiled kernel under the
key that the C code computes for those arguments. Lists and dataclasses always miss.
"""

import array
import enum
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.backends.cuda import driver, tensor_maps
from tilewright.backends.cuda.executable import Executable
from tilewright.backends.cuda.launcher import Launcher, parameter_bits
from tilewright.core import settings
from tilewright.core.dtypes import DType, int32, int64
from tilewright.runtime import arrays, choice
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.kernel import kernel
from tilewright.runtime.parameters import Declaration, Parameters
from tilewright.thread.kernel import Slot

if TYPE_CHECKING:
    from tilewright.runtime.launch import Launch

_MAX_RANK, _MAP_RANK = 8, 5  # as in the C code
_MAX_ENTRIES = 4096
_DRIVER_FUNCTIONS = (b"cuCtxGetId", b"cuLaunchKernelEx", b"cuTensorMapEncodeTiled")


class Table(NamedTuple):
    """A kernel's `_fastpath`. An entry keeps alive the objects that its key holds by address."""

    plan: tuple
    entries: dict[bytes, tuple[bytes, list]]


def _miss(stream: Any, grid: Any, function: Any, args: Any, dependent: Any) -> bool:
    return False


launch: Callable[[Any, Any, Any, Any, Any], bool] = _miss
_native: Any = None
_first_use = threading.Lock()


def teach(stream: Any, function: kernel, args: Sequence[Any], done: "Launch") -> None:
    """Records that launches with arguments like these go as `done` did."""
    executable, binding = done.compiled.executable, done.binding
    if not isinstance(executable, Executable) or 0 in done.grid:
        return
    if "fastpath" in settings.current().disabled or not (native := _extension()):
        return
    launcher = executable.loaded()
    if launcher is None or launcher.device.ordinal != done.choice.device.ordinal:
        return
    table = function._fastpath or _table(function._parameters)
    if table is None or (examined := native.examine(table.plan, stream, args)) is None:
        return
    key, slots, handle, compared = examined
    agrees = handle == done.stream and slots == _expected_slots(binding, launcher)
    if agrees and all(map(_has_lasting_identity, compared)):
        if len(table.entries) >= _MAX_ENTRIES:
            table.entries.clear()
        table.entries[key] = _entry(launcher), compared
        function._fastpath = table


def _extension() -> Any:
    """The C module, or None. The first thread to ask loads it, and no other waits for that."""
    global _native, launch
    if _first_use.acquire(blocking=False):
        from tilewright.runtime.fastpath import loader

        if native := loader.load(settings.current().cache_dir):
            functions = [int(driver.call("cuGetProcAddress", name, 12000, 0)) for name in _DRIVER_FUNCTIONS]
            native.connect(*functions, driver.stream_handle, _describe, choice.override)
            _native, launch = native, native.launch
    if _native and "torch" in sys.modules:
        _accept_tensors()
    return _native


@functools.cache
def _accept_tensors() -> None:
    torch = sys.modules["torch"]
    _native.accept_tensors(
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), torch.Tensor, torch.nn.Parameter
    )


def _describe(value: Any, stream: int) -> tuple | None:
    """Reads for the C code an array whose library offers no exchange table."""
    buffer = arrays.describe(value, stream)
    if buffer is None or buffer.device.kind != "cuda":
        return None
    kind = id(buffer.dtype) << 12 | buffer.device.ordinal << 1 | buffer.read_only
    return buffer.owner, kind, 8 * buffer.dtype.bytes, *buffer.slots


def _table(parameters: Parameters) -> Table | None:
    declarations = parameters.declarations
    whole = Declaration(items=declarations)
    if parameters.variadic:
        whole = Declaration(items=declarations[:-1], each=declarations[-1].each)
    try:
        return Table(_plan(whole), {})
    except NotImplementedError:
        return None


def _plan(declared: Declaration) -> tuple:
    """(constant, static extents, static strides, plans of the first items, plan of the other items)."""
    if declared.integer not in (int32, int64):
        raise NotImplementedError

    def mask(axes: Sequence[int]) -> int:
        return sum({1 << (a if a >= 0 else _MAX_RANK - 1 - a) for a in axes if -_MAX_RANK <= a < _MAX_RANK})

    static = mask(declared.array.static_shape_dims), mask(declared.array.static_stride_dims)
    return (
        declared.constant,
        *static,
        tuple(map(_plan, declared.items or ())),
        declared.each and _plan(declared.each),
    )


def _has_lasting_identity(value: Any) -> bool:
    """Whether an equal constant will be the same object, and the same object an equal constant."""
    kinds = bool | str | enum.Enum | DType | type
    return value is None or isinstance(value, kinds) or arrays.foreign_dtype(value) is not None


def _expected_slots(binding: Binding, launcher: Launcher) -> bytes:
    slots: list[Any] = []
    for argument in binding.arguments:
        slots += argument.value.slots if isinstance(argument.value, Buffer) else [argument.value]
    return array.array("Q", map(parameter_bits, slots, launcher.binary.arguments)).tobytes()


def _entry(launcher: Launcher) -> bytes:
    """The C code's `Entry`, followed by a `MapPlan` for each tensor map."""

    def numbers(values: Sequence[Slot | int], count: int) -> list[int]:
        pairs = [(1, value.index) if isinstance(value, Slot) else (0, value) for value in values]
        return [word for pair in pairs for word in pair] + [0, 0] * (count - len(values))

    binary = launcher.binary
    words = [int(launcher.function), binary.threads, binary.shared_bytes, binary.cluster, launcher.resident]
    words += binary.persistent, binary.cooperative, launcher.may_start_early, len(binary.tensor_maps)
    for each in binary.tensor_maps:
        words += tensor_maps.data_type(each.dtype), each.dtype.bytes, tensor_maps.SWIZZLES[each.swizzle]
        words += tensor_maps.L2_PROMOTION, len(each.box), each.base.index
        words += *each.box, *[0] * (_MAP_RANK - len(each.box))
        words += numbers(each.extents, _MAP_RANK) + numbers(each.strides, _MAP_RANK - 1)
    return array.array("q", words).tobytes()
