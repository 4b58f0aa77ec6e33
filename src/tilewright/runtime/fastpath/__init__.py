"""Warm launches on a GPU, in C.

`launch` repeats launches of a kind that it has been taught, and otherwise does nothing and gives
False. After the Python path has served such a miss, `teach` files the compiled kernel under the
key that the C code computes for those arguments.
"""

import array
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, MethodType, ModuleType
from typing import Any, NamedTuple

from tilewright.backends.cuda import driver
from tilewright.backends.cuda.launcher import Launcher
from tilewright.core import settings
from tilewright.core.dtypes import DType, float64, int32, int64
from tilewright.runtime import arrays, captures, choice, devices
from tilewright.runtime.arguments import arranged, is_record
from tilewright.runtime.callables import Callables, representative
from tilewright.runtime.fastpath.entries import code_of, packed_slots
from tilewright.runtime.fastpath.negation import find_negation_bit
from tilewright.runtime.kernel import kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.parameters import Declaration, Parameters, fields_of
from tilewright.runtime.prepared import Launch, prepare

_MAX_RANK = 8  # as in the C code
_MAX_ENTRIES = 4096
_DRIVER_FUNCTIONS = (
    b"cuCtxGetId",
    b"cuCtxPushCurrent",
    b"cuCtxPopCurrent",
    b"cuLaunchKernelEx",
    b"cuTensorMapEncodeTiled",
    b"cuStreamIsCapturing",
    b"cuMemAllocFromPoolAsync",
    b"cuMemcpyHtoDAsync",
    b"cuMemFreeAsync",
)
_DRIVER_VERSION = 12000  # whose signatures the C code declares


class Plan(NamedTuple):
    """A `Declaration` as the C code reads it."""

    constant: bool
    static_extents: int  # a mask of axes
    static_strides: int
    items: tuple["Plan", ...]
    each: "Plan | None"  # for the items after those
    records: dict[type, tuple[tuple[str, "Plan"], ...]]  # the fields of the records that have been passed here
    wide_floats: bool  # whether a float is passed as a float64
    wide_integers: bool  # whether an int is too
    declared: Declaration


class Table(NamedTuple):
    """A kernel's `_fastpath`. An entry keeps alive the objects that its key holds by address, and its launchers."""

    plan: Plan
    entries: dict[bytes, tuple[tuple[bytes, ...], list, list[Launcher]]]


def _miss(stream: Any, grid: Any, function: Any, args: Any, dependent: Any) -> bool:
    return False


launch: Callable[[Any, Any, Any, Any, Any], bool] = _miss
_native: Any = None
_first_use = threading.Lock()

Interceptor = Callable[[kernel, Launch, bool], None]
"""Runs a prepared launch of a kernel, which may be a programmatic dependent, in its own way."""
_interceptors: list[Interceptor] = []


@contextmanager
def intercepted(run: Interceptor) -> Iterator[None]:
    """Meanwhile, `launch` misses in every thread and learns nothing, and the latest interceptor gets the launches."""
    _interceptors.append(run)
    _choose_launch()
    try:
        yield
    finally:
        _interceptors.remove(run)
        _choose_launch()


def _choose_launch() -> None:
    global launch
    launch = _native.launch if _native and not _interceptors else _miss


def launch_and_teach(stream: Any, grid: Sequence[int], function: kernel, args: Arguments, dependent: bool) -> None:
    """Serves a launch that `launch` has missed. That only knows arguments that are complete and in order."""
    ordered = arranged(function, args)
    if ordered is not args and launch(stream, grid, function, ordered, dependent):
        return
    prepared = prepare(stream, grid, function, ordered)
    for run in _interceptors[-1:]:
        return run(function, prepared, dependent)
    prepared.run(dependent)
    teach(stream, function, ordered, prepared)


def teach(stream: Any, function: kernel, args: Sequence[Any], done: Launch) -> None:
    """Records that launches with arguments like these go as `done` did."""
    if not (code := code_of(done)) or not (native := connected()):
        return
    try:
        table = function._fastpath or Table(_plan(_all_of(function._parameters)), {})
        _learn_records(table.plan, tuple(args))
    except NotImplementedError:
        return
    if (examined := native.examine(table.plan, stream, args)) is None:
        return
    key, slots, lists, handle, compared = examined
    agrees = handle == done.stream and (slots, lists) == packed_slots(done.binding, code.launchers[0])
    if agrees and all(map(_has_lasting_identity, compared)):
        if len(table.entries) >= _MAX_ENTRIES:
            table.entries.clear()
        table.entries[key] = code.entries, compared, code.launchers
        function._fastpath = table


@functools.cache
def extension() -> Any:
    """The C module, or None. It may have to be built first, but it does not start the driver."""
    from tilewright.runtime.fastpath import loader

    return loader.load(settings.current().cache_dir)


def connected() -> Any:
    """The C module, ready to launch, or None. The first thread to ask connects it, and no other waits for that."""
    global _native
    if _first_use.acquire(blocking=False) and (native := extension()):
        found = (int(driver.call("cuGetProcAddress", name, _DRIVER_VERSION, 0)) for name in _DRIVER_FUNCTIONS)
        native.connect(array.array("Q", found).tobytes(), devices.stream_handle, _describe, choice.override)
        _native = native
        _choose_launch()
        captures.are_current = native.are_current
    if _native and "torch" in sys.modules:
        _accept_tensors()
    return _native


@functools.cache
def _accept_tensors() -> None:
    torch = sys.modules["torch"]
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _native.accept_tensors(exchange, torch.Tensor, torch.nn.Parameter, *find_negation_bit(torch) or ())


def _describe(value: Any, stream: int) -> tuple | None:
    """Reads for the C code an array whose library offers no exchange table."""
    buffer = arrays.describe(value, stream)
    if buffer is None or buffer.device.kind != "cuda":
        return None
    kind = id(buffer.dtype) << 12 | buffer.device.ordinal << 1 | buffer.read_only
    afterwards = None
    if buffer.producer is not None and buffer.producer != stream:
        _order(buffer.device.ordinal, buffer.producer, stream)
        afterwards = functools.partial(_order, buffer.device.ordinal, stream, buffer.producer)
    return buffer.owner, afterwards, kind, 8 * buffer.dtype.bytes, *buffer.slots


def _order(ordinal: int, first: int, second: int) -> None:
    with driver.using(ordinal):
        driver.wait_for(first, second)


def _all_of(parameters: Parameters) -> Declaration:
    """The declaration of a launch's whole tuple of arguments."""
    declarations = parameters.declarations
    if parameters.variadic:
        return Declaration(items=declarations[:-1], each=declarations[-1].each)
    return Declaration(items=declarations)


def _plan(declared: Declaration) -> Plan:
    if declared.integer not in (int32, int64, float64):
        raise NotImplementedError

    def mask(axes: Sequence[int]) -> int:
        return sum({1 << (a if a >= 0 else _MAX_RANK - 1 - a) for a in axes if -_MAX_RANK <= a < _MAX_RANK})

    extents, strides = mask(declared.array.static_shape_dims), mask(declared.array.static_stride_dims)
    items, each = tuple(map(_plan, declared.items or ())), _plan(declared.each) if declared.each else None
    wide_floats, wide_integers = declared.real is float64, declared.integer is float64
    return Plan(declared.constant, extents, strides, items, each, {}, wide_floats, wide_integers, declared)


def _learn_records(plan: Plan, value: Any) -> None:
    if isinstance(value, tuple) and not is_record(value):
        for number, item in enumerate(value):
            _learn_records(plan.items[number] if number < len(plan.items) else plan.each or plan, item)
    elif is_record(value):
        cls: type = type(value)
        if cls not in plan.records:
            fields = fields_of(cls, plan.declared).items()
            plan.records.setdefault(cls, tuple((name, _plan(field)) for name, field in fields))
        for name, field in plan.records[cls]:
            _learn_records(field, getattr(value, name))


def _has_lasting_identity(value: Any) -> bool:
    """Whether an equal constant will be the same object, and the same object an equal constant."""
    if isinstance(value, Callables):
        return not isinstance(value, MethodType) and representative(value) is value
    kinds = bool | str | enum.Enum | DType | type | CodeType | ModuleType | dict  # the last three as parts of functions
    return value is None or isinstance(value, kinds) or arrays.foreign_dtype(value) is not None
