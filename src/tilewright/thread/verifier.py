"""Checks that a kernel keeps the rules that `thread.ops` states."""

from tilewright.core.dtypes import DType, bool_, float32, int32, uint32, uint64
from tilewright.core.errors import TileTypeError
from tilewright.ir.nodes import Op, Value, types_of
from tilewright.ir.types import Type
from tilewright.ir.verifier import Verifier, require, result_of
from tilewright.thread import ops, simt
from tilewright.thread.kernel import Kernel, ListColumn, Slot


def verify(kernel: Kernel) -> None:
    """Raises TileTypeError at the first operation that breaks a rule."""
    if not 0 < kernel.threads <= 1024:
        raise TileTypeError(f"a block has 1 to 1024 threads, not {kernel.threads}")
    for number, tensor in enumerate(kernel.tensor_maps):
        if not len(tensor.box) == len(tensor.extents) == len(tensor.strides) + 1:
            raise TileTypeError(f"the box, extents and strides of tensor map {number} differ in rank")
        slots = [held.index for held in (tensor.base, *tensor.extents, *tensor.strides) if isinstance(held, Slot)]
        slots += [held.table for held in (tensor.base, *tensor.strides) if isinstance(held, ListColumn)]
        if not all(0 <= slot < len(kernel.body.args) for slot in slots):
            raise TileTypeError(f"tensor map {number} names a slot that the kernel does not have")
    ThreadVerifier(kernel).run(kernel.body)


class ThreadVerifier(Verifier):
    dialect = "thread"
    handle_fields = ("variable",)
    handle_maker = ops.Variable

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def fits(self, actual: Type, wanted: Type) -> bool:
        return actual.dtype is wanted.dtype and actual.size in (1, wanted.size)

    def check_type(self, type: Type) -> None:
        require(len(type.shape) <= 1 and type.size, f"{type} is neither a scalar nor a vector")

    def takes(self, op: Op, dtype: DType, count: int, *fields: str) -> None:
        for name in fields:
            self.expect(getattr(op, name), Type(dtype, (count,) if count > 1 else ()), f"`{name}`")

    def gives(self, op: Op, dtype: DType, count: int = 1) -> None:
        result = result_of(op)
        require(result.dtype is dtype and result.size == count, f"it must give {count} of {dtype}")

    # ---- Registers

    def check_Special(self, op: ops.Special | ops.SharedBase) -> None:
        self.gives(op, int32)

    check_SharedBase = check_Special

    def check_Linear(self, op: ops.Linear) -> None:
        self.gives(op, int32, 1 << len(op.bases))

    def check_Pick(self, op: ops.Pick) -> None:
        self.gives(op, op.source.dtype, 1 << len(op.bases))
        picked = {op.start}
        for base in op.bases:
            picked |= {index ^ base for index in picked}
        inside = min(picked) >= 0 and max(picked) < op.source.size
        require(inside or op.source.size == 1, "it picks outside its source")

    def check_Concat(self, op: ops.Concat) -> None:
        require(len({part.dtype for part in op.parts}) == 1, "it needs parts of one dtype")
        self.gives(op, op.parts[0].dtype, sum(part.size for part in op.parts))

    def check_PermuteBytes(self, op: ops.PermuteBytes | ops.FunnelShift | ops.Lop3) -> None:
        self.gives(op, uint32, max(operand.size for operand in op.operands()))
        for operand in op.operands():
            self.expect(operand, op.result.type, "an operand")

    check_FunnelShift = check_Lop3 = check_PermuteBytes

    def check_Get(self, op: ops.Get) -> None:
        self.takes(op, int32, 1, "index")
        self.gives(op, op.variable.dtype, 1 if op.index else op.variable.size)

    def check_Set(self, op: ops.Set) -> None:
        self.takes(op, int32, 1, "index")
        self.takes(op, op.variable.dtype, 1 if op.index else op.variable.size, "value")

    # ---- Memory

    def check_access(self, op: ops.Load | ops.Store | ops.Atomic, data: Value, width: int) -> int:
        """Returns the number of elements."""
        require(width > 0 and width.bit_count() == 1, "the width must be a power of two")
        require(width * data.dtype.bitwidth <= 128, "an access has at most 16 bytes")
        count = max(op.addresses.size, data.size // width)
        self.takes(op, uint64 if op.space is ops.Space.GLOBAL else int32, count, "addresses")
        self.takes(op, bool_, count, "when")
        self.expect(data, Type(data.dtype, (count * width,)), "the data")
        return count * width

    def check_Load(self, op: ops.Load) -> None:
        result = result_of(op)
        self.gives(op, result.dtype, self.check_access(op, result, op.width))
        self.expect(op.fill, result.type, "`fill`")
        self.takes(op, int32, result.size // op.width, "needed")

    def check_Store(self, op: ops.Store) -> None:
        self.check_access(op, op.values, op.width)

    def check_Atomic(self, op: ops.Atomic) -> None:
        require((op.expected is not None) == (op.function == "cas"), "cas, and only cas, has `expected`")
        count = self.check_access(op, op.update, op.width)
        is_float_sum = op.function == "add" and op.update.dtype.is_float and op.update.dtype.bitwidth <= 32
        require(op.width == 1 or (is_float_sum and op.space is ops.Space.GLOBAL), "only global float sums are wide")
        self.takes(op, op.update.dtype, count, "expected")
        if op.results:
            self.gives(op, op.update.dtype, count)

    def check_Prefetch(self, op: ops.Prefetch) -> None:
        self.takes(op, uint64, op.addresses.size, "addresses")
        self.takes(op, bool_, op.addresses.size, "when")

    def matrix_words(self, op: ops.LoadMatrix | ops.StoreMatrix) -> int:
        require(op.count in (1, 2, 4), "the count must be 1, 2 or 4")
        self.takes(op, int32, op.addresses.size, "addresses")
        return op.addresses.size * op.count

    def check_LoadMatrix(self, op: ops.LoadMatrix) -> None:
        self.gives(op, uint32, self.matrix_words(op))

    def check_StoreMatrix(self, op: ops.StoreMatrix) -> None:
        self.takes(op, uint32, self.matrix_words(op), "words")

    # ---- Synchronisation

    def check_Shuffle(self, op: ops.Shuffle) -> None:
        require(op.mode in ("bfly", "idx", "up", "down"), "the mode must be bfly, idx, up or down")
        self.expect(op.source, result_of(op).type, "the source")
        self.takes(op, int32, op.result.size, "lane")

    def check_Elect(self, op: ops.Elect) -> None:
        self.gives(op, bool_)

    def check_Barrier(self, op: ops.Barrier) -> None:
        self.takes(op, int32, 1, "id")
        require(0 < op.threads <= self.kernel.threads + 31, "it waits for threads that the block lacks")

    def check_MbarrierInit(self, op: ops.MbarrierInit | ops.AsyncArrive) -> None:
        self.takes(op, int32, 1, "barrier")

    check_AsyncArrive = check_MbarrierInit

    def check_MbarrierArrive(self, op: ops.MbarrierArrive) -> None:
        self.takes(op, int32, 1, "barrier", "rank")
        self.takes(op, bool_, 1, "when")

    def check_MbarrierWait(self, op: ops.MbarrierWait) -> None:
        self.takes(op, int32, 1, "barrier", "parity")

    # ---- Asynchronous copies

    def check_AsyncCopy(self, op: ops.AsyncCopy) -> None:
        require(op.bytes in (4, 8, 16), "it copies 4, 8 or 16 bytes")
        count = max(op.shared.size, op.addresses.size)
        self.takes(op, int32, count, "shared")
        self.takes(op, uint64, count, "addresses")
        self.takes(op, bool_, count, "valid", "when")

    def check_TensorStore(self, op: ops.TensorLoad | ops.TensorStore) -> None:
        require(0 <= op.map < len(self.kernel.tensor_maps), f"the kernel has no tensor map {op.map}")
        rank = len(self.kernel.tensor_maps[op.map].box)
        self.expect_all(op.coordinates, [Type(int32)] * rank, "the coordinates")
        self.takes(op, int32, 1, "shared")

    def check_TensorLoad(self, op: ops.TensorLoad) -> None:
        self.check_TensorStore(op)
        self.takes(op, int32, 1, "barrier")

    # ---- Tensor cores

    def check_Mma(self, op: ops.Mma) -> None:
        m, n, k = op.shape
        self.takes(op, op.a.dtype, m * k // 32, "a")
        self.takes(op, op.b.dtype, k * n // 32, "b")
        self.takes(op, op.acc.dtype, m * n // 32, "acc")
        self.gives(op, op.acc.dtype, m * n // 32)

    def check_ScaledMma(self, op: ops.ScaledMma) -> None:
        self.takes(op, uint32, 4, "a")
        self.takes(op, uint32, 2, "b")
        self.takes(op, float32, 4, "acc")
        self.takes(op, uint32, 1, "a_scale", "b_scale")
        self.gives(op, float32, 4)

    def check_Wgmma(self, op: ops.Wgmma) -> None:
        self.takes(op, *((uint64, 1) if op.a.dtype is uint64 else (uint32, 4)), "a")
        self.takes(op, uint64, 1, "b")
        self.takes(op, bool_, 1, "accumulate")
        self.expect(op.acc, result_of(op).type, "`acc`")
        require(op.result.size in range(4, 129, 4), "N must be a multiple of 8, up to 256")

    def check_WgmmaFence(self, op: ops.WgmmaFence | ops.WgmmaWait) -> None:
        self.expect_all(op.values, types_of(op.results), "`values`")

    check_WgmmaWait = check_WgmmaFence

    # ---- The outside world

    def check_Ptx(self, op: simt.Ptx) -> None:
        scalars = all(value.size == 1 and value.dtype.bytes > 1 for value in (*op.args, *op.results))
        require(scalars, "it works on scalars of 16 bits or more")
        require(0 <= op.updated <= min(len(op.args), len(op.results)), "it updates more than it has")

    def check_Call(self, op: simt.Call) -> None:
        require(len(op.pointees) == len(op.args), "it needs a pointee, or none, for each argument")
        require(len(op.results) <= 1, "it has at most one result")

    def check_Time(self, op: ops.Time) -> None:
        self.gives(op, uint64 if op.nanoseconds else uint32)

    def check_Printf(self, op: ops.Printf) -> None:
        for arg in op.args:
            wide = arg.dtype.bitwidth >= (64 if arg.dtype.is_float else 32)
            require(wide and arg.size == 1, f"printf cannot take {arg.type}")
