"""The thread IR's operations that only code written thread by thread has, and calls out of the IR.

A `mask` is an int32 with a bit for each lane that takes part; those lanes must all be there.
A `remote` mbarrier's address comes from MapShared, and may be another block's.
"""

from tilewright.core.dtypes import DType
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.nodes import Effect, Op, Value, Values, operation

# ---- Foreign code


@operation("t.ptx", Effect.READ | Effect.WRITE | Effect.OTHER)
class Ptx(Op):
    """Inline PTX on scalars of 16 bits or more. `$0`, `$1`... name the results, and then the `args`.

    The last `updated` arguments have no name: they are what the first results hold at the start.
    """

    code: str
    args: Values = ()
    updated: int = 0
    pure: bool = False  # whether the results depend on the arguments alone, and nothing else happens

    @property
    def effect(self) -> Effect:
        return Effect.NONE if self.pure else self.declared_effect


@operation("t.call", Effect.READ | Effect.WRITE | Effect.OTHER)
class Call(Op):
    """Calls a `__device__` function that the CUDA C++ `source` defines. It has one result or none.

    An argument with a pointee is an address of those: int32 in shared memory, or uint64 in global.
    """

    function: str
    source: str
    args: Values = ()
    pointees: tuple[DType | None, ...] = ()


# ---- Parts of a warp


@operation("t.lane_shuffle", Effect.OTHER)
class LaneShuffle(Op):
    """Shuffle of one scalar, within segments of `width` lanes."""

    mode: str
    source: Value
    lane: Value
    mask: Value
    width: int = 32


@operation("t.ballot", Effect.OTHER)
class Ballot(Op):
    """An int32 with the bits of the lanes whose `predicate` holds."""

    predicate: Value
    mask: Value


@operation("t.lane_sync", Effect.OTHER)
class LaneSync(Op):
    """WarpSync among some lanes."""

    mask: Value


# ---- Blocks and clusters


@operation("t.barrier_count", Effect.OTHER)
class BarrierCount(Op):
    """A Barrier that gives the int32 number of threads whose `predicate` holds."""

    id: Value
    predicate: Value
    threads: int


@operation("t.barrier_among", Effect.OTHER)
class BarrierAmong(Op):
    """Barrier, among an int32 number of `threads` that is known only at run time."""

    id: Value
    threads: Value
    wait: bool = True


@operation("t.cluster_arrive", Effect.OTHER)
class ClusterArrive(Op):
    """The first half of a barrier over the cluster."""

    releases: bool = True
    aligned: bool = True  # whether the warp is converged


@operation("t.cluster_wait", Effect.OTHER)
class ClusterWait(Op):
    aligned: bool = True


@operation("t.map_shared")
class MapShared(Op):
    """The address, in `Space.CLUSTER`, of the same place in the shared memory of the block `rank`."""

    address: Value
    rank: Value


# ---- mbarriers


@operation("t.mbarrier_setup", Effect.WRITE)
class MbarrierSetup(Op):
    """MbarrierInit, with an int32 `count` that is known only at run time."""

    barrier: Value
    count: Value


@operation("t.mbarrier_signal", Effect.OTHER)
class MbarrierSignal(Op):
    """Arrives `count` times, or once after expecting `expect` more bytes. Unless remote, gives a uint64 state.

    With `drop`, later phases wait for that many arrivals fewer.
    """

    barrier: Value
    count: Value | None = None
    expect: Value | None = None
    drop: bool = False
    remote: bool = False
    order: MemoryOrder = MemoryOrder.RELEASE
    scope: MemoryScope = MemoryScope.BLOCK


@operation("t.mbarrier_transact", Effect.OTHER)
class MbarrierTransact(Op):
    """Expects more `bytes`, or if `complete`, counts them as having come."""

    barrier: Value
    bytes: Value
    complete: bool = False
    remote: bool = False
    scope: MemoryScope = MemoryScope.BLOCK


@operation("t.mbarrier_test", Effect.OTHER)
class MbarrierTest(Op):
    """Whether a phase is over: the one with an int32 parity, or the one that gave a uint64 state.

    If `patient` it may sleep first, for about `nanoseconds` at most.
    """

    barrier: Value
    phase: Value
    patient: bool = False
    nanoseconds: Value | None = None
    order: MemoryOrder = MemoryOrder.ACQUIRE
    scope: MemoryScope = MemoryScope.BLOCK


# ---- Asynchronous copies


@operation("t.tensor_multicast", Effect.READ | Effect.WRITE)
class TensorMulticast(Op):
    """TensorLoad, with a uint16 mask of blocks that is known only at run time."""

    map: int
    coordinates: Values
    shared: Value
    barrier: Value
    blocks: Value


@operation("t.tensor_map_address")
class TensorMapAddress(Op):
    """The uint64 generic address of the kernel's `tensor_maps[map]`."""

    map: int


@operation("t.async_store", Effect.WRITE)
class AsyncStore(Op):
    """st.async of 1, 2 or 4 uint32 to `Space.CLUSTER`. An mbarrier of the same block counts the bytes."""

    address: Value
    words: Value
    barrier: Value


# ---- Watching


@operation("t.clock", Effect.OTHER)
class Clock(Op):
    """The multiprocessor's count of cycles, as a uint64."""


@operation("t.check_index", Effect.OTHER)
class CheckIndex(Op):
    """The kernel promises `0 <= index < extent` along `axis` of an array. Only the simulator looks."""

    index: Value
    extent: Value
    axis: int
