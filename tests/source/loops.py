"""Hand-built kernels in the shapes that the lowering arrives at."""

from tilewright.core.dtypes import bfloat16, bool_, float32, int32, uint32, uint64
from tilewright.core.target import Target
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.thread import ops
from tilewright.thread.kernel import Kernel, Slot, TensorMap
from tilewright.thread.verifier import verify

GLOBAL, SHARED = ops.Space.GLOBAL, ops.Space.SHARED


class Draft(Builder):
    """A kernel whose arguments are two addresses, `x` and `y`, and a number `n`."""

    def __init__(self):
        self.x, self.y, self.n = (Value(Type(dtype), name=name) for name, dtype in zip("xyn", (uint64, uint64, int32)))
        super().__init__(Block((self.x, self.y, self.n)))
        self.thread = self.value(ops.Special("tid.x"), int32)

    def int(self, value):
        return self.constant(value, int32)

    def steps(self, stride, count):
        return self.value(ops.Linear(tuple(stride << k for k in range(count.bit_length() - 1))), int32, (count,))

    def first(self, values, count):
        bases = tuple(1 << k for k in range(count.bit_length() - 1))
        return self.value(ops.Pick(values, 0, bases), values.dtype, (count,))

    def addresses(self, base, count):
        """16 bytes for each thread, `count` times."""
        mine = self.apply("add", base, self.cast(self.apply("mul", self.thread, 16), base.dtype))
        return self.apply("add", mine, self.cast(self.steps(2048, count), base.dtype))

    def load(self, dtype, size, base=None, **options):
        width = 16 // dtype.bytes
        load = ops.Load(GLOBAL, self.addresses(base or self.x, size // width), width, **options)
        return self.value(load, dtype, (size,))

    def store(self, values, when=None):
        width = 16 // values.dtype.bytes
        self.emit(ops.Store(GLOBAL, self.addresses(self.y, values.size // width), values, width, when))

    def kernel(self, capability=90, threads=128, name="draft", **options):
        self.emit(Yield())
        kernel = Kernel(name, Target(capability), self.block, threads, **options)
        verify(kernel)
        return kernel


def pipelined_product():
    """A producer warp feeds a ring by TMA, and two warpgroups keep a 64x256 wgmma in flight."""
    b, stage, slots = Draft(), 48 * 1024, 4
    base = b.value(ops.SharedBase(), int32)
    warp = b.value(ops.Shuffle("idx", b.apply("shr", b.thread, 5), b.int(0)), int32)
    barriers = b.apply("add", base, stage * slots)

    def initialise():
        for slot in range(2 * slots):
            b.emit(ops.MbarrierInit(b.apply("add", barriers, 8 * slot), 1 + slot % 2))
        b.emit(ops.Fence("mbarrier_init.release.cluster"))

    def ring(k):
        slot = b.apply("mod", k, slots)
        full = b.apply("add", barriers, b.apply("mul", slot, 16))
        parity = b.apply("and", b.apply("floordiv", k, slots), 1)
        return b.apply("add", base, b.apply("mul", slot, stage)), full, b.apply("add", full, 8), parity

    def fetch(k):
        data, full, empty, parity = ring(k)
        b.emit(ops.MbarrierWait(empty, b.apply("xor", parity, 1)))
        b.emit(ops.MbarrierArrive(full, expect=stage))
        b.emit(ops.TensorLoad(0, (k, b.int(0)), data, full))

    def produce():
        b.emit(ops.SetRegisters(40, increase=False))
        chosen = b.apply("and", b.apply("eq", warp, 0), b.value(ops.Elect(), bool_))
        b.if_(chosen, lambda: b.for_(b.int(0), b.n, b.int(1), (), fetch))

    def descriptor(address, offset):
        low = b.apply("add", b.apply("shr", b.apply("and", address, 0x3FFFF), 4), offset >> 4)
        return b.bitcast(b.value(ops.Concat((low, b.int(0x40000040))), int32, (2,)), uint64)

    def multiply(k, acc, previous):
        data, full, empty, parity = ring(k)
        b.emit(ops.MbarrierWait(full, parity))
        (acc,) = b.emit(ops.WgmmaFence((acc,)), acc.type)
        for step in range(4):
            left, right = descriptor(data, 32 * step), descriptor(data, 16384 + 2048 * step)
            mma = ops.Wgmma(left, right, acc, b.constant(True, bool_), bfloat16, bfloat16, b_transposed=True)
            (acc,) = b.emit(mma, acc.type)
        b.emit(ops.WgmmaCommit())
        b.emit(ops.WgmmaWait(1))
        leader = b.apply("eq", b.apply("mod", b.thread, 128), 0)
        b.emit(ops.MbarrierArrive(previous, b.apply("and", leader, b.apply("lt", 0, k))))
        return acc, empty

    def consume():
        b.emit(ops.SetRegisters(232, increase=True))
        acc, _ = b.for_(b.int(0), b.n, b.int(1), (b.constant(0, float32, (128,)), b.int(0)), multiply)
        (acc,) = b.emit(ops.WgmmaWait(0, (acc,)), acc.type)
        b.emit(ops.StoreMatrix(b.addresses(base, 16), b.bitcast(b.cast(acc, bfloat16), uint32), 4))
        b.emit(ops.Fence("proxy.async.shared::cta"))
        b.emit(ops.WarpSync())
        b.emit(ops.TensorStore(0, (b.int(0), warp), base))
        b.emit(ops.AsyncCommit(bulk=True))
        b.emit(ops.AsyncWait(0, bulk=True, reads=True))

    b.if_(b.apply("eq", b.thread, 0), initialise)
    b.emit(ops.Barrier(b.int(0), 384))
    b.if_(b.apply("lt", warp, 4), produce, consume)
    return b.kernel(threads=384, tensor_maps=[TensorMap(bfloat16, Slot(0), (64, 64), (64,), (64, 64), 128)])
