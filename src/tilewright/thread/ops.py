"""The thread IR's own operations. It also has those of `ir.arith` and `ir.control`.

A value is a scalar or a vector of registers, and each thread has its own. Wherever a vector is
expected, a scalar stands for copies of itself, and a vector of one is as good as a scalar.
Global addresses are uint64; shared addresses are int32, in bytes. An operation with a `when`
does nothing in the threads where that is false.
"""

import enum

from tilewright.core.dtypes import DType
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.nodes import Effect, Op, Value, Values, operation


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"
    CLUSTER = "shared::cluster"  # the shared memory of any block of the cluster


# ---- Registers


@operation("t.special")
class Special(Op):
    """An int32 register of PTX: `tid.x`, `ntid.x`, `ctaid.y`, `nctaid.z`, `laneid`, `cluster_ctarank`..."""

    name: str


@operation("t.shared_base")
class SharedBase(Op):
    """The address of the block's shared memory, a multiple of 1024."""


@operation("t.linear")
class Linear(Op):
    """A constant int32 vector: element i is the XOR of the `bases` that i's bits select."""

    bases: tuple[int, ...]


@operation("t.pick")
class Pick(Op):
    """Renames registers: element i is `source[start ^ Linear(bases)[i]]`. With no bases it is a scalar."""

    source: Value
    start: int
    bases: tuple[int, ...]


@operation("t.concat")
class Concat(Op):
    parts: Values


@operation("t.permute_bytes")
class PermuteBytes(Op):
    """prmt of uint32 words. Nibble i of `selector`, which is below 8, picks byte i from those of `low` and `high`."""

    low: Value
    high: Value
    selector: Value


@operation("t.funnel_shift")
class FunnelShift(Op):
    """shf.r of uint32 words: the word that starts `amount` bits into `low` and `high`.

    The amount counts modulo 32, or if it is `clamped`, as 32 at most.
    """

    low: Value
    high: Value
    amount: Value
    clamped: bool = False


@operation("t.lop3")
class Lop3(Op):
    """Any function of the bits of three uint32 words: bit 4a + 2b + c of the `table`."""

    a: Value
    b: Value
    c: Value
    table: int


@operation("t.variable", Effect.OTHER)
class Variable(Op):
    """A Handle to mutable registers of one thread. They start undefined."""


@operation("t.get", Effect.READ)
class Get(Op):
    """A variable's value, or its element at an int32 `index`."""

    variable: Value
    index: Value | None = None


@operation("t.set", Effect.WRITE)
class Set(Op):
    variable: Value
    value: Value
    index: Value | None = None


# ---- Memory


@operation("t.load", Effect.READ)
class Load(Op):
    """Reads `width` consecutive elements at each address: at most 16 bytes, aligned to their size.

    `when` has an element for each address, and `fill` one for each element of the result. Without
    a fill, what is not read is zero. With `needed`, an int32 for each address, only the bytes whose
    bits are set there count: the others are undefined, and may lie outside the array or be written meanwhile.
    """

    space: Space
    addresses: Value
    width: int = 1
    when: Value | None = None
    fill: Value | None = None
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    read_only: bool = False  # nothing writes this memory while the kernel runs
    needed: Value | None = None

    @property
    def effect(self) -> Effect:
        return Effect.READ if self.order is MemoryOrder.WEAK else Effect.READ | Effect.OTHER


@operation("t.store", Effect.WRITE)
class Store(Op):
    space: Space
    addresses: Value
    values: Value
    width: int = 1
    when: Value | None = None
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    multicast: bool = False  # the addresses are NVLink multicast ones


@operation("t.atomic", Effect.READ | Effect.WRITE)
class Atomic(Op):
    """The tile IR's Atomic, at each address. It has no result if the old values are not wanted.

    A sum of floats in global memory may update `width` consecutive elements, each of them atomically.
    """

    function: str
    space: Space
    addresses: Value
    update: Value
    expected: Value | None = None
    when: Value | None = None
    order: MemoryOrder = MemoryOrder.RELAXED
    scope: MemoryScope = MemoryScope.DEVICE
    multicast: bool = False
    width: int = 1


@operation("t.prefetch", Effect.OTHER)
class Prefetch(Op):
    """Asks L2 for the 128-byte line at each global address, which need not be valid."""

    addresses: Value
    when: Value | None = None


@operation("t.load_matrix", Effect.READ)
class LoadMatrix(Op):
    """One ldmatrix.m8n8.b16 of `count` (1, 2 or 4) matrices for each address; gives uint32 words."""

    addresses: Value
    count: int
    transposed: bool = False


@operation("t.store_matrix", Effect.WRITE)
class StoreMatrix(Op):
    """stmatrix, the reverse of LoadMatrix."""

    addresses: Value
    words: Value
    count: int
    transposed: bool = False


# ---- Synchronisation


@operation("t.shuffle", Effect.READ)
class Shuffle(Op):
    """shfl.sync over the whole warp, for each element. `mode` is bfly, idx, up or down."""

    mode: str
    source: Value
    lane: Value


@operation("t.elect", Effect.READ)
class Elect(Op):
    """True in one lane of a converged warp, always the same one."""


@operation("t.warp_sync", Effect.OTHER)
class WarpSync(Op):
    """A barrier over the warp's lanes, which also orders their memory accesses."""


@operation("t.barrier", Effect.OTHER)
class Barrier(Op):
    """bar.sync on the named barrier `id` (int32, below 16) among `threads`; bar.arrive unless `wait`."""

    id: Value
    threads: int
    wait: bool = True


@operation("t.cluster_sync", Effect.OTHER)
class ClusterSync(Op):
    """A barrier over every thread of the cluster."""


@operation("t.grid_sync", Effect.OTHER)
class GridSync(Op):
    """A barrier over every thread of a cooperative launch, which orders all memory."""


@operation("t.fence", Effect.OTHER)
class Fence(Op):
    """PTX's fence, by its suffix: `proxy.async.shared::cta`, `mbarrier_init.release.cluster`, `acq_rel.gpu`..."""

    kind: str


@operation("t.mbarrier_init", Effect.WRITE)
class MbarrierInit(Op):
    barrier: Value
    count: int


@operation("t.mbarrier_arrive", Effect.OTHER)
class MbarrierArrive(Op):
    """Arrives once, after raising the expected bytes by `expect`. With `rank`, in that block of the cluster."""

    barrier: Value
    when: Value | None = None
    expect: int = 0
    rank: Value | None = None


@operation("t.mbarrier_wait", Effect.OTHER)
class MbarrierWait(Op):
    """Waits until the barrier's current phase has not the int32 `parity`."""

    barrier: Value
    parity: Value


# ---- Asynchronous copies


@operation("t.async_copy", Effect.READ | Effect.WRITE)
class AsyncCopy(Op):
    """cp.async of 4, 8 or 16 `bytes` for each pair of addresses. Where not `valid`, it writes zeros."""

    shared: Value
    addresses: Value
    bytes: int
    valid: Value | None = None
    when: Value | None = None


@operation("t.async_arrive", Effect.OTHER)
class AsyncArrive(Op):
    """Arrives once on an mbarrier when this thread's copies so far have landed (cp.async.mbarrier...noinc)."""

    barrier: Value


@operation("t.async_commit", Effect.OTHER)
class AsyncCommit(Op):
    """Closes a group of this thread's AsyncCopy operations, or if `bulk`, of its TensorStores."""

    bulk: bool = False


@operation("t.async_wait", Effect.OTHER)
class AsyncWait(Op):
    """Waits for all but the newest `pending` groups; if `reads`, only until they have read their source."""

    pending: int
    bulk: bool = False
    reads: bool = False


@operation("t.tensor_load", Effect.READ | Effect.WRITE)
class TensorLoad(Op):
    """TMA of one box of the kernel's `tensor_maps[map]`; int32 coordinates, innermost first.

    A non-zero `multicast` is a mask of the cluster's blocks, which all get the data and the signal.
    """

    map: int
    coordinates: Values
    shared: Value
    barrier: Value
    multicast: int = 0
    evict_first: bool = False  # a hint that L2 need not keep the box


@operation("t.tensor_store", Effect.READ | Effect.WRITE)
class TensorStore(Op):
    """With a `reduction`, each element is a relaxed Atomic of that function, on the map's type, at device scope."""

    map: int
    coordinates: Values
    shared: Value
    reduction: str | None = None


# ---- Tensor cores


@operation("t.mma")
class Mma(Op):
    """One mma.sync.row.col of `shape` (M, N, K). All three operands hold elements in PTX's fragment order."""

    shape: tuple[int, int, int]
    a: Value
    b: Value
    acc: Value


@operation("t.scaled_mma")
class ScaledMma(Op):
    """One block-scaled mma.sync.row.col of shape 16 x 8 x 32 bytes, into float32.

    `a` and `b` are fragments of uint32, which pack elements of `dtype`. The scales are the low `count` bytes of a
    uint32 each, from the lanes that selectors of zero name. Those of float8_e4m3fn must have no sign.
    """

    a: Value
    b: Value
    acc: Value
    a_scale: Value
    b_scale: Value
    dtype: DType
    scale_dtype: DType
    count: int


@operation("t.wgmma", Effect.READ | Effect.OTHER)
class Wgmma(Op):
    """Starts one wgmma of shape 64 x (2 * acc.size) x 32 bytes. `acc` is not used again.

    `a` is a uint64 descriptor or a fragment of four uint32; `b` is a descriptor. Where the scalar
    `accumulate` is false, `acc` is ignored. Until it has passed through a WgmmaWait that retires
    it, the result may only be the `acc` of another Wgmma or WgmmaFence, or be carried by a loop.
    """

    a: Value
    b: Value
    acc: Value
    accumulate: Value
    a_dtype: DType
    b_dtype: DType
    a_transposed: bool = False
    b_transposed: bool = False


@operation("t.wgmma_fence", Effect.OTHER)
class WgmmaFence(Op):
    """wgmma.fence. Gives back `values`, which are thereby computed before it."""

    values: Values = ()


@operation("t.wgmma_commit", Effect.OTHER)
class WgmmaCommit(Op):
    """Closes a group of wgmmas."""


@operation("t.wgmma_wait", Effect.OTHER)
class WgmmaWait(Op):
    """Waits for all but the newest `pending` groups. Gives back `values`, which may be read after it."""

    pending: int
    values: Values = ()
    stays: bool = False  # it starts a basic block, since ptxas hoists a wait to the top of its own


@operation("t.set_registers", Effect.OTHER)
class SetRegisters(Op):
    """setmaxnreg, by a whole warpgroup."""

    count: int
    increase: bool


# ---- The outside world


@operation("t.grid_dependency", Effect.OTHER)
class GridDependency(Op):
    """griddepcontrol: `wait` or `launch_dependents`. It does nothing before sm_90."""

    action: str


@operation("t.time", Effect.OTHER)
class Time(Op):
    """The multiprocessor's cycles as a uint32, or else the uint64 `nanoseconds` that the whole card agrees on."""

    nanoseconds: bool = False


@operation("t.printf", Effect.OTHER)
class Printf(Op):
    """C's printf, on scalars that are 32- or 64-bit integers or float64."""

    format: str
    args: Values = ()


@operation("t.fail", Effect.OTHER)
class Fail(Op):
    """Stops the kernel as a failed assertion."""

    message: str
