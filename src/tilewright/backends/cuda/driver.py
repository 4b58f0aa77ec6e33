"""Devices, contexts and streams of the CUDA driver, which is loaded on first use."""

import ctypes
import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import TileError, TileUnsupportedFeatureError
from tilewright.core.target import Target


class DriverError(TileError, RuntimeError):
    """The CUDA driver is missing, or one of its calls failed. `code` is the name of its CUresult."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


LEGACY_STREAM = 1
"""What a launch calls stream 0. The bindings can be told to read 0 as the thread's own stream, but never this."""

_FAULT = "A kernel faulted, now or earlier, and this process cannot use the GPU again. "
_FIND_IT = "Run with TILEWRIGHT_BACKEND=check to find the line."
_ADVICE = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": _FAULT + _FIND_IT,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _FAULT + _FIND_IT,
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": _FAULT + _FIND_IT,
    "CUDA_ERROR_LAUNCH_FAILED": _FAULT + _FIND_IT,
    "CUDA_ERROR_ASSERT": _FAULT + "The failed assertion was printed above.",
    "CUDA_ERROR_INVALID_HANDLE": "Does the stream belong to the device that holds the arrays?",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive fork(); start worker processes with 'spawn'.",
}


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
        (status,) = bindings.cuInit(0)
    except ImportError as error:
        raise DriverError(
            "running on a GPU needs NVIDIA's bindings: pip install 'tilewright[cu13]', or [cu12] for CUDA 12"
        ) from error
    except (RuntimeError, OSError) as error:
        raise DriverError(f"no NVIDIA driver was found ({error})") from error
    if status:
        raise DriverError(f"the NVIDIA driver could not start: {status.name}", status.name)
    return bindings


def call(name: str, *args: Any) -> Any:
    """Calls a function of the driver and gives its first output, if it has any."""
    status, *outputs = getattr(api(), name)(*args)
    if status:
        text = (api().cuGetErrorString(status)[1] or b"unknown error").decode()
        message = f"{name} failed: {text} ({status.name}). {_ADVICE.get(status.name, '')}"
        raise DriverError(message.rstrip(), status.name)
    return outputs[0] if outputs else None


@functools.cache
def available() -> bool:
    """Whether there is a GPU to run on."""
    try:
        return call("cuDeviceGetCount") > 0
    except DriverError:
        return False


@functools.cache
def version() -> tuple[int, int]:
    """The newest version of CUDA that the driver supports."""
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    return major, rest // 10


@dataclass(frozen=True)
class Device:
    ordinal: int
    name: str
    target: Target
    multiprocessors: int
    has_memory_pools: bool = True

    def code_path(self, arch: str | None) -> Target:
        """The target to compile for: the device's own, or the one that `arch` names, if the device can run it."""
        if self.target.capability < 75:
            raise TileUnsupportedFeatureError(f"{self.name} is {self.target.name}; Tilewright needs sm_75")
        target = Target.parse(arch) if arch else self.target
        is_older = target.capability < self.target.capability
        if target == self.target or (is_older and not target.is_architecture_specific):
            return target
        if self.target.can_imitate(target):
            return Target(self.target.capability, imitated=target.capability)
        raise TileUnsupportedFeatureError(
            f"TILEWRIGHT_ARCH is {arch}, but {self.name} is {self.target.name} and cannot run that code"
        )


def device(ordinal: int | None = None) -> Device:
    """The device with this number; by default that of the current context, or else the first."""
    if ordinal is None:
        ordinal = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
    return _describe(ordinal)


@functools.cache
def _describe(ordinal: int) -> Device:
    handle = call("cuDeviceGet", ordinal)
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "MEMORY_POOLS_SUPPORTED"
    major, minor, multiprocessors, pools = (
        call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        for name in names
    )
    name = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
    return Device(ordinal, name, Target(10 * major + minor), multiprocessors, bool(pools))


def device_of(address: int) -> int | None:
    """The number of the device that an address belongs to, or None if the driver does not know it."""
    try:
        attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        call("cuPointerGetAttribute", attribute, address)
    except DriverError as error:
        if error.code != "CUDA_ERROR_INVALID_VALUE":
            raise
        return None
    ordinal = ctypes.c_int()
    _pointer_attribute()(ctypes.byref(ordinal), int(attribute), address)
    return ordinal.value


@functools.cache
def _pointer_attribute() -> Callable[..., int]:
    """The driver's own function, since cuda-bindings 13.3 gives 0 for every device's number."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)
    return prototype(int(call("cuGetProcAddress", b"cuPointerGetAttribute", 12000, 0)))


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Makes a context of the device current: the thread's own if it has one, else the primary one.

    Afterwards the thread has the current device that it had before. To the CUDA runtime a thread without a context
    is on the first device, so such a thread may keep that device's context, and no other.
    """
    before = call("cuCtxGetCurrent")
    if int(before) and int(call("cuCtxGetDevice")) == ordinal:
        yield
        return
    call("cuCtxSetCurrent", _primary_context(ordinal))
    try:
        yield
    finally:
        if int(before) or ordinal != 0:
            call("cuCtxSetCurrent", before)


def context_id() -> int:
    """A number for the current context that, unlike its handle, no later context will have."""
    if not int(context := call("cuCtxGetCurrent")):
        call("cuCtxSetCurrent", context := _primary_context(0))
    return int(call("cuCtxGetId", context))


def stream_handle(stream: Any) -> int:
    """The CUstream of a stream from PyTorch, CuPy, Numba or cuda.core, or of a handle. None is stream 0."""
    if stream is None:
        return 0
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    if type(stream).__name__ == "CUstream":
        return int(stream)
    if hasattr(stream, "handle"):
        return int(getattr(stream.handle, "value", stream.handle) or 0)
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(f"the stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    if not 0 <= (handle := operator.index(stream)) < 1 << 64:
        raise ValueError(f"{handle} is not the handle of a CUDA stream")
    return handle


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", stream)


def wait_for(producer: int, consumer: int) -> None:
    """Makes later work on the stream `consumer` wait for the work now on `producer`.

    Nothing is ordered across the border of a graph's capture: the captured work does not run now, and an event
    that crossed the border would spoil the capture.
    """
    producer, consumer = producer or LEGACY_STREAM, consumer or LEGACY_STREAM
    if producer == consumer or is_capturing(producer) != is_capturing(consumer):
        return
    event = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
    try:
        call("cuEventRecord", event, producer)
        call("cuStreamWaitEvent", consumer, event, 0)
    finally:
        call("cuEventDestroy", event)


def is_capturing(stream: int) -> bool:
    """Whether work on the stream is being recorded into a CUDA graph. The legacy stream's never is."""
    return stream != LEGACY_STREAM and bool(call("cuStreamIsCapturing", stream).value)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread load code and allocate memory without spoiling a graph that is being captured."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)
