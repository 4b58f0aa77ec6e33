"""Device memory for the tables of list arguments, and copies for the host back ends."""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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
    elif not driver.device().has_memory_pools:
        with _recycled(len(data), stream) as address:
            call("cuMemcpyHtoDAsync", address, data, len(data), stream)
            yield address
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


class _Allocation(NamedTuple):
    address: int
    last_use: Any  # an event


_allocations: defaultdict[tuple[int, int], deque[_Allocation]] = defaultdict(deque)
"""By context and size, the allocations that `_recycled` has had back, the oldest first."""
_recycling = threading.Lock()


@contextmanager
def _recycled(size: int, stream: int) -> Iterator[int]:
    """Stands in for a pool. Memory is reused once its kernels have finished, since to free it would wait for them."""
    size = 1 << (size - 1).bit_length()
    with _recycling, driver.outside_capture():
        returned = _allocations[driver.context_id(), size]
        if returned and driver.api().cuEventQuery(returned[0].last_use)[0] == driver.api().CUresult.CUDA_SUCCESS:
            allocation = returned.popleft()
        else:
            event = call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
            allocation = _Allocation(int(call("cuMemAlloc", size)), event)
    try:
        yield allocation.address
    finally:
        call("cuEventRecord", allocation.last_use, stream)
        returned.append(allocation)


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
