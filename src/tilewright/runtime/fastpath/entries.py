"""A finished launch, in the form in which the C code repeats it."""

import array
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.backends.cuda import driver, memory, tensor_maps
from tilewright.backends.cuda.executable import Executable
from tilewright.backends.cuda.launcher import Launcher, parameter_bits
from tilewright.core import settings
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.prepared import Launch
from tilewright.thread.kernel import AtLaunch, ListColumn, Slot

_MAP_RANK = 5  # as in the C code


class Code(NamedTuple):
    """An entry for the binary and for any variant without TMA, and the launchers that keep those loaded."""

    entries: tuple[bytes, ...]
    launchers: list[Launcher]


def code_of(done: Launch) -> Code | None:
    """None if the C code cannot repeat the launch, or has been told not to."""
    executable = done.compiled.executable
    if not isinstance(executable, Executable) or 0 in done.grid or "fastpath" in settings.current().disabled:
        return None
    has_lists = any(isinstance(argument.value, list) for argument in done.binding.arguments)
    current = int(driver.call("cuCtxGetCurrent"))
    with driver.using(done.choice.device.ordinal):
        launchers = executable.loaded()
        if not launchers or (has_lists and not launchers[0].device.has_memory_pools):
            return None
        is_current = int(launchers[0].module.context) == current
        return Code(tuple(_entry(launcher, has_lists, is_current) for launcher in launchers), launchers)


def packed_slots(binding: Binding, launcher: Launcher) -> tuple[bytes, bytes]:
    """The parameters, and the one table into which those of lists are offsets."""
    slots: list[Any] = []
    table = array.array("q")
    for argument in binding.arguments:
        match argument.value:
            case Buffer() as buffer:
                slots += buffer.slots
            case list(buffers):
                slots += 8 * len(table), len(buffers)
                table.extend(slot for buffer in buffers for slot in buffer.slots)
            case number:
                slots.append(number)
    return array.array("Q", map(parameter_bits, slots, launcher.binary.arguments)).tobytes(), table.tobytes()


def _source(value: AtLaunch) -> tuple[int, int, int, int, int]:
    """The C code's `Source`."""
    if isinstance(value, ListColumn):
        return 1, value.table, value.column, value.columns, value.first
    return (1, value.index, 0, 0, 0) if isinstance(value, Slot) else (0, value, 0, 0, 0)


def _entry(launcher: Launcher, has_lists: bool, is_current: bool) -> bytes:
    """The C code's `Entry`, followed by a `MapPlan` for each tensor map."""

    def numbers(values: Sequence[AtLaunch], count: int) -> list[int]:
        return [word for value in (*values, *[1] * (count - len(values))) for word in _source(value)]

    binary, module = launcher.binary, launcher.module
    words = [0 if is_current else int(module.context), module.context_id, ctypes.addressof(module.is_captured)]
    words += int(launcher.function), binary.threads, binary.shared_bytes, binary.cluster, launcher.resident
    words += binary.persistent * binary.parts, binary.cooperative, launcher.may_start_early
    words += int(memory.pool(launcher.device.ordinal)) if has_lists else 0, len(binary.tensor_maps)
    for each in binary.tensor_maps:
        words += tensor_maps.data_type(each.dtype), each.dtype.bytes, tensor_maps.SWIZZLES[each.swizzle]
        words += tensor_maps.L2_PROMOTION, len(each.box)
        words += *each.box, *[0] * (_MAP_RANK - len(each.box))
        words += numbers([each.base], 1) + numbers(each.extents, _MAP_RANK) + numbers(each.strides, _MAP_RANK - 1)
        words += numbers(each.base_extents, _MAP_RANK)
    return array.array("q", words).tobytes()
