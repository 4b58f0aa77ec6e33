"""Serves XLA's calls in Python, and teaches the native path to repeat those on an NVIDIA GPU."""

import array
import ctypes
import traceback
from dataclasses import dataclass

from tilewright.runtime import fastpath, recipes
from tilewright.runtime.buffers import HOST, Buffer, Device, dtype_named, row_major
from tilewright.runtime.fastpath.entries import Code, code_of, packed_slots
from tilewright.runtime.prepared import Launch, prepare
from tilewright.runtime.xla import ffi, shutdown

_MAX_LISTS = 16  # as in the C code


@dataclass(frozen=True)
class Handler:
    """For one kind of device. `minor_version` is that of the interface, which XLA asks for when it is registered."""

    kind: str
    minor_version: int

    def __call__(self, address: int) -> int | None:
        frame = ffi.Frame.from_address(address)
        extension = ffi.Extension.from_address(frame.extension) if frame.extension else None
        if extension and extension.type == ffi.METADATA_EXTENSION:
            metadata = extension.metadata.contents
            metadata.version = ffi.Version(ctypes.sizeof(ffi.Version), None, 0, self.minor_version)
            metadata.traits = 0
            return None
        try:
            self._launch(frame)
        except BaseException as error:  # nothing may unwind into XLA
            return frame.error("".join(traceback.format_exception_only(error)).rstrip())
        return None

    def _launch(self, frame: ffi.Frame) -> None:
        shutdown.wait_at_exit()
        is_on_host = self.kind == HOST.kind
        device = HOST if is_on_host else Device(self.kind, frame.device_ordinal())
        operands = [
            _described(buffer, number, device, read_only=number < frame.inputs.count)
            for number, buffer in enumerate(frame.buffers())
        ]
        recipe = recipes.find(frame.only_attribute())
        grid, args = recipe.filled(operands)
        launch = prepare(None if is_on_host else frame.stream(), grid, recipe.function, args)  # type: ignore[arg-type]
        launch.run(recipe.dependent)
        code = code_of(launch)
        if code and (site := _site(launch, code, recipe.dependent)) and (native := fastpath.connected()):
            native.remember_site(ctypes.addressof(frame), (*code, site))


def _described(buffer: ffi.Buffer, number: int, device: Device, read_only: bool) -> Buffer:
    """XLA keeps the memory alive, so the buffer's owner is free to be its number."""
    shape = tuple(buffer.extents[: buffer.rank])
    dtype = dtype_named(ffi.DTYPE_NAMES.get(buffer.dtype, f"that XLA numbers {buffer.dtype}"))
    return Buffer(buffer.data or 0, dtype, shape, row_major(shape), device, number, read_only)


def _site(done: Launch, code: Code, dependent: bool) -> bytes | None:
    """The C code's `Site`: the launch's words, in which each buffer's address gives way to its number."""
    if not all(type(buffer.owner) is int for buffer in done.binding.buffers):
        return None
    slot_bytes, table_bytes = packed_slots(done.binding, code.launchers[0])
    slots = [(False, word) for word in array.array("q", slot_bytes)]
    table = [(False, word) for word in array.array("q", table_bytes)]
    lists, slot, row = [], 0, 0
    for argument in done.binding.arguments:
        match argument.value:
            case Buffer() as buffer:
                slots[slot] = True, buffer.owner
                slot += len(buffer.slots)
            case list(buffers):
                lists.append(slot)
                slot += 2  # the table's address, and its length
                for buffer in buffers:
                    table[row] = True, buffer.owner
                    row += len(buffer.slots)
            case _:
                slot += 1
    if len(lists) > _MAX_LISTS:
        return None
    words = [*done.grid, dependent, len(slots), len(table), len(lists), *lists, *[0] * (_MAX_LISTS - len(lists))]
    words += (word for pair in slots + table for word in pair)
    return array.array("q", words).tobytes()
