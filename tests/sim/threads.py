"""Writing thread IR by hand. Each operation is located at the line of the test that made it."""

import linecache
import sys
from contextlib import contextmanager

import pytest

from tilewright.backends.sim import simulate
from tilewright.core.dtypes import bool_, int32, uint64
from tilewright.core.errors import TileCheckError
from tilewright.core.location import Location
from tilewright.core.target import Target
from tilewright.ir import builder
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.thread import ops
from tilewright.thread.kernel import Kernel

GLOBAL, SHARED = ops.Space.GLOBAL, ops.Space.SHARED


class Threads(Builder):
    """A kernel under construction, whose arguments are the addresses of `arrays`."""

    def __init__(self, *arrays, threads=32, arch=90, shared_bytes=1024, **launch):
        types = [uint64] * len(arrays) + [int32] * 3 * launch.get("persistent", False)
        super().__init__(Block(tuple(Value(Type(dtype)) for dtype in types)))
        self.arrays, self.args = arrays, self.block.args
        self.kernel = Kernel("example", Target(arch), self.block, threads, shared_bytes, **launch)
        self.tid, self.lane = self.special("tid.x"), self.special("laneid")
        self.warp = self.apply("shr", self.tid, 5)
        self.base = self.value(ops.SharedBase(), int32)

    def emit(self, op, *types):
        frame = sys._getframe(1)
        while frame.f_code.co_filename in (__file__, builder.__file__):
            frame = frame.f_back
        self.loc = Location(frame.f_code.co_filename, frame.f_lineno)
        return super().emit(op, *types)

    def run(self, blocks=1, dependent=False, **options):
        if not isinstance(self.block.ops[-1], Yield):
            self.emit(Yield())
        slots = [array.ctypes.data for array in self.arrays]
        simulate(self.kernel, **options).launch((blocks, 1, 1), slots, dependent=dependent)

    def int(self, number):
        return number if isinstance(number, Value) else self.constant(number, int32)

    def special(self, name):
        return self.value(ops.Special(name), int32)

    def sum(self, *terms):
        """Adds values, numbers and (value, factor) pairs."""
        total = self.int(0)
        for term in terms:
            total = self.apply("add", total, self.apply("mul", *term) if isinstance(term, tuple) else term)
        return total

    def bits(self, value, low, count):
        return self.apply("and", self.apply("shr", value, low), (1 << count) - 1)

    def equals(self, value, number):
        return self.apply("eq", value, number)

    def iota(self, count, step=1):
        return self.value(ops.Linear(tuple(step << bit for bit in range(count.bit_length() - 1))), int32, (count,))

    def element(self, array, *terms):
        offset = self.apply("mul", self.sum(*terms), self.arrays[array].itemsize)
        return self.apply("add", self.args[array], self.cast(offset, uint64))

    def shared(self, *terms):
        return self.sum(self.base, *terms)

    def load(self, addresses, dtype=int32, width=1, **options):
        op = ops.Load(GLOBAL if addresses.dtype is uint64 else SHARED, addresses, width, **options)
        return self.value(op, dtype, (addresses.size * width,) if addresses.size * width > 1 else ())

    def store(self, addresses, values, width=1, **options):
        self.emit(ops.Store(GLOBAL if addresses.dtype is uint64 else SHARED, addresses, values, width, **options))

    def take(self, array, dtype, count):
        """Each thread's row of an array."""
        return self.load(self.element(array, (self.tid, count), self.iota(count)), dtype)

    def give(self, array, values):
        self.store(self.element(array, (self.tid, values.size), self.iota(values.size)), values)

    def barrier(self, number=0, threads=None, wait=True):
        self.emit(ops.Barrier(self.int(number), threads or self.kernel.threads, wait))

    def when(self, condition, body):
        self.if_(condition, lambda: body() and None)

    def elected(self, body):
        self.when(self.value(ops.Elect(), bool_), body)

    def repeat(self, count, body, *initial):
        return self.for_(self.int(0), self.int(count), self.int(1), initial, body)

    def mbarriers(self, offset, *counts):
        """Initialises consecutive mbarriers for the whole block."""
        addresses = [self.shared(offset + 8 * number) for number in range(len(counts))]
        self.when(
            self.equals(self.tid, 0),
            lambda: [self.emit(ops.MbarrierInit(*each)) for each in zip(addresses, counts)],
        )
        self.barrier()
        return addresses

    def wait(self, mbarrier, parity):
        self.emit(ops.MbarrierWait(mbarrier, self.int(parity)))


@contextmanager
def reported(pattern, line=""):
    """Expects a report that matches `pattern`, located on a line that contains `line`."""
    with pytest.raises(TileCheckError, match=pattern) as caught:
        yield
    if line:
        assert line in linecache.getline(caught.value.loc.file, caught.value.loc.line)
