"""Device memory for the tables of list arguments, and copies for the host back ends."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.backends.cuda.driver import call


def copy_to_host(host: int, device: int, size: int, stream: int = 0) -> None:
    """Copies `size` bytes after the stream's earlier work, and waits for them."""
    call("cuMemcpyDtoHAsync", host, device, size, stream)
    driver.synchronize(stream)


def copy_to_device(device: int, host: int | bytes, size: int, stream: int = 0) -> None:
    """Copies `size` bytes after the stream's earlier work, and waits for them."""
    call("cuMemcpyHtoDAsync", device, host, size, stream)
    driver.synchronize(stream)


@contextmanager
def table(data: bytes, stream: int) -> Iterator[int]:
    """The address of a copy of `data`, for the kernels that are launched on `stream` inside the block."""
    if not data:
        yield 0
    elif driver.is_capturing(stream):
        yield _lasting_copy(driver.context_id(), bytes(data))
    else:
        address = call("cuMemAllocFromPoolAsync", len(data), pool(driver.device().ordinal), stream)
        try:
            call("cuMemcpyHtoDAsync", address, data, len(data), stream)  # stages `data` before it returns
            yield int(address)
        finally:
            call("cuMemFreeAsync", address, stream)


@functools.cache
def pool(ordinal: int) -> Any:
    """A pool that keeps its memory; the default one gives it back at every synchronisation."""
    cu = driver.api()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    with driver.outside_capture():
        made = call("cuMemPoolCreate", properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", made, threshold, cu.cuuint64_t(64 << 20))
    return made


@functools.cache
def _lasting_copy(context_id: int, data: bytes) -> int:
    """A graph may be replayed at any time, so its tables last as long as their context."""
    with driver.outside_capture():
        address = int(call("cuMemAlloc", len(data)))
        aside = call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        try:
            copy_to_device(address, data, len(data), int(aside))
        finally:
            call("cuStreamDestroy", aside)
    return address
