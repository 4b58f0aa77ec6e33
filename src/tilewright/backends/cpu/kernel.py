"""A tile function as one LLVM function, which runs blocks until the grid has none left.

    void kernel(int64 *arguments, int64 *counters, void *scratch, PyObject *handler, int64 fuel)

The arguments are the grid's three sides, a number of shares, and then the slots. A thread claims one
share of the remaining blocks at a time: long runs of neighbours at first, and single blocks at the end.
The two counters hold the next block to claim, and how many threads are in the kernel. A claim is a release,
so whoever sees that no block is left also sees every thread that has one.
"""

from dataclasses import dataclass

from tilewright.backends.cpu import casts, control, folds, mma, shapes, windows  # noqa: F401 (they add rules)
from tilewright.backends.cpu.binary import SYMBOL, Event, Interface
from tilewright.backends.cpu.code import Module
from tilewright.backends.cpu.lowering import Lowering
from tilewright.backends.cpu.machine import Machine
from tilewright.backends.cpu.tiles import Uniform
from tilewright.backends.cpu.upcalls import LEAVE, define_entry
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import float64, int64
from tilewright.ir.control import Loop
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.padding import remove_sides


@dataclass(frozen=True)
class Kernel:
    assembly: str
    interface: Interface
    events: list[Event]


def translate(function: Function, machine: Machine) -> Kernel:
    function = remove_sides(function, kept=(ops.Mma, ops.Print))
    module = Module(machine)
    low = Lowering(function, module)
    code = low.code
    *low.grid, shares = (code.load(low.arguments.offset(n, int64), int64) for n in range(4))
    width, height, depth = low.grid
    total = width * height * depth
    layout = "<4q"
    for n, slot in enumerate(function.body.args, 4):
        pointer, dtype = low.arguments.offset(n, int64), slot.dtype
        low.tiles[slot] = Uniform(casts.cast(code.load(pointer, float64 if dtype.is_float else dtype), dtype))
        layout += "d" if dtype.is_float else "q" if dtype.is_signed else "Q"

    def block(number: Vec) -> None:
        low.upcalls.block = number
        low.block_id = [number % width, number / width % height, number / (width * height)]
        with code.region():
            low.upcalls.charge(control.work_of(function.body))
            low.run(function.body)

    def claim() -> list[Vec]:
        claimed = code.emit(int64, 1, f"load atomic i64, {low.counters} monotonic, align 8")
        batch = (total - claimed).at_least(0) / shares + 1
        first = code.emit(int64, 1, f"atomicrmw add {low.counters}, {batch} release")
        code.if_(first < total, lambda: code.repeat(batch.at_most(total - first), lambda k: block(first + k)))
        return [first + batch < total]

    code.do(f"atomicrmw add {low.counters.offset(1, int64)}, i64 1 seq_cst")
    code.loop([], claim)
    code.place(LEAVE)
    code.do(f"atomicrmw sub {low.counters.offset(1, int64)}, i64 1 seq_cst")
    scratch_bytes = low.finish(SYMBOL)
    define_entry(code)
    waits = any(isinstance(op, Loop | ops.GridBarrier) and control.synchronises(op) for op in function.body.walk())
    return Kernel(str(module), Interface(layout, scratch_bytes, waits), low.upcalls.events)
