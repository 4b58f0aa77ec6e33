"""Rules for operations that reach outside the kernel."""

import re
import sys

import numpy as np

from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import Step, Warp
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.releases import PREVIOUS_LAUNCH, Reach
from tilewright.core.errors import TileAssertionError
from tilewright.core.modes import MemoryOrder
from tilewright.ir.numerics import host_dtype
from tilewright.thread import ops

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)([diuoxXcpeEfFgGaA%])")
_BITS = {"hh": 8, "h": 16, "": 32, "l": 64, "ll": 64, "z": 64}


def _converted(options: str, length: str, letter: str, number: int | float) -> str:
    if isinstance(number, float) != (letter in "eEfFgGaA"):
        raise Fault(f"printf's %{length}{letter} is given {number!r}")
    if isinstance(number, float):
        if letter not in "aA":
            return f"%{options}{letter}" % number
        text = re.sub(r"\.?0*p", "p", number.hex())
        return text.upper() if letter == "A" else text
    if letter == "p":
        return hex(number % (1 << 64))
    bits = 8 if letter == "c" else _BITS[length]
    lowest = -(1 << (bits - 1)) if letter in "di" else 0
    return (f"%{options}{letter}" % ((number - lowest) % (1 << bits) + lowest)).replace("0o", "0")


def c_format(template: str, numbers: list[int | float]) -> str:
    """What C's printf writes."""
    wanted = sum(letter != "%" for _, _, letter in _CONVERSION.findall(template))
    if wanted != len(numbers):
        raise Fault(f"printf's format has {wanted} conversions for {len(numbers)} values")
    left = iter(numbers)
    return _CONVERSION.sub(lambda m: "%" if m[3] == "%" else _converted(m[1], m[2], m[3], next(left)), template)


@rules(ops.Time)
def time(program: Program, op: ops.Time) -> Step:
    """In either unit, the instructions that the warp has run. So waiting takes no time."""
    out, dtype = program.slot(op.result), host_dtype(op.result.dtype)

    def step(warp: Warp) -> None:
        warp.values[out] = np.array([[warp.instructions]]).astype(dtype)

    return step


@rules(ops.Printf)
def printf(program: Program, op: ops.Printf) -> Step:
    slots = program.slots_of(op.args)

    def step(warp: Warp) -> None:
        columns = [warp.each(warp.values[slot]) for slot in slots]
        for lane in range(warp.mask.sum()):
            sys.stdout.write(c_format(op.format, [column[lane] for column in columns]))

    return step


@rules(ops.Fail)
def fail(program: Program, op: ops.Fail) -> Step:
    def step(warp: Warp) -> None:
        raise TileAssertionError(f"Assertion failed in {warp}" + (op.message and f": {op.message}"), op.loc)

    return step


@rules(ops.GridDependency)
def grid_dependency(program: Program, op: ops.GridDependency) -> Step:
    """Launches finish in order here, so a wait only makes that known. See `dependents.py`."""
    program.require(op.action in ("wait", "launch_dependents"), op, f"griddepcontrol.{op.action}")

    def wait(warp: Warp) -> None:
        warp.timeline.receive(PREVIOUS_LAUNCH, MemoryOrder.ACQUIRE, Reach.DEVICE, warp.mask)

    def launch_dependents(warp: Warp) -> None:
        warp.block.launch.has_dependents = True

    return wait if op.action == "wait" else launch_dependents
