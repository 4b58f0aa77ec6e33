"""Barriers over a block, a cluster and a grid; fences; and the order of whole kernels."""

from dataclasses import dataclass
from typing import Any

from tilewright.core import modes
from tilewright.core.dtypes import bool_, int32
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.core.modes import MemoryScope
from tilewright.core.target import Feature
from tilewright.frontend.session import builder
from tilewright.frontend.values import computed, ir, known
from tilewright.ir.nodes import Value
from tilewright.lang.operands import as_member, as_tile, constant_flag, constant_int, convert, expected
from tilewright.simt.context import blackwell_only, context, require_feature
from tilewright.simt.enums import BarrierReductionKind, FenceProxy, MemoryOrder
from tilewright.simt.geometry import WARP
from tilewright.simt.pointers import SCOPES, Pointer, as_pointer
from tilewright.simt.values import Scalar, emit, flag, integer, intrinsic
from tilewright.simt.warps import FULL_MASK, syncwarp
from tilewright.thread import ops, simt

NAMED_BARRIERS = 16

# ---- Blocks


def _named(number_of_threads: Any, barrier_id: Any) -> tuple[Value, int]:
    everyone = context().geometry.threads
    threads = everyone if number_of_threads is None else constant_int(number_of_threads, "The number of threads")
    if threads != everyone and (threads % WARP or not 0 < threads < everyone + WARP):
        raise TileValueError(f"A barrier is among whole warps of the block's {everyone} threads, not among {threads}")
    if known(barrier_id) not in (None, *range(NAMED_BARRIERS)):
        raise TileValueError(f"A block's barriers are numbered 0 to {NAMED_BARRIERS - 1}, not {known(barrier_id)}")
    return integer(barrier_id, "The barrier's id"), threads


def _meet(number_of_threads: Any, barrier_id: Any, aligned: Any, wait: bool) -> None:
    number, threads = _named(None if computed(number_of_threads) else number_of_threads, barrier_id)
    in_warps = -(-threads // WARP) * WARP
    if not constant_flag(aligned, "`aligned`"):
        among = integer(number_of_threads if computed(number_of_threads) else in_warps, "The number of threads")
        code = f"barrier.{'sync' if wait else 'arrive'} $0{', $1' * (number_of_threads is not None)};"
        builder().emit(simt.Ptx(code, (number, among)))
    elif computed(number_of_threads):
        builder().emit(simt.BarrierAmong(number, integer(number_of_threads, "The number of threads"), wait))
    else:
        builder().emit(ops.Barrier(number, threads if wait else in_warps, wait))


@intrinsic
def barrier_sync_block(number_of_threads: Any = None, barrier_id: Any = 0, *, aligned: bool = True) -> None:
    """Waits at a numbered barrier until that many threads, by default all, have come to it.

    If it is `aligned`, all the lanes of a warp must make the same call.
    """
    _meet(number_of_threads, barrier_id, aligned, wait=True)


@intrinsic
def barrier_arrive_block(number_of_threads: Any, barrier_id: Any = 0, *, aligned: bool = True) -> None:
    """Counts at a numbered barrier, without waiting."""
    _meet(number_of_threads, barrier_id, aligned, wait=False)


@intrinsic
def barrier_reduce_block(
    op: BarrierReductionKind,
    predicate: Any,
    number_of_threads: Any = None,
    barrier_id: Any = 0,
    *,
    aligned: bool = True,
) -> Any:
    """`barrier_sync_block`, which also says in how many, in all or in any of the threads the predicate holds."""
    number, threads = _named(number_of_threads, barrier_id)
    if as_member(op, BarrierReductionKind, "`op`") is BarrierReductionKind.AND:
        predicate = ~convert(as_tile(predicate, "The predicate"), bool_)
    holds = flag(predicate, "The predicate")
    if constant_flag(aligned, "`aligned`"):
        count = emit(simt.BarrierCount(number, holds, threads), int32)
    else:
        among = f" {threads}," * (threads < context().geometry.threads)
        code = f"{{.reg .pred p; setp.ne.u32 p, $2, 0; barrier.red.popc.u32 $0, $1,{among} p;}}"
        count = emit(simt.Ptx(code, (number, builder().cast(holds, int32))), int32)
    return (
        count if op is BarrierReductionKind.POP_COUNT else count == 0 if op is BarrierReductionKind.AND else count != 0
    )


@intrinsic
def syncthreads() -> None:
    """Waits for every thread of the block. Each then sees what all have written."""
    barrier_sync_block()


@intrinsic
def syncthreads_count(predicate: Any) -> Scalar:
    """`syncthreads`, which gives the number of threads in which the predicate holds."""
    return barrier_reduce_block(BarrierReductionKind.POP_COUNT, predicate)


@intrinsic
def syncthreads_and(predicate: Any) -> Scalar:
    """`syncthreads`, which says whether the predicate holds in every thread."""
    return barrier_reduce_block(BarrierReductionKind.AND, predicate)


@intrinsic
def syncthreads_or(predicate: Any) -> Scalar:
    """`syncthreads`, which says whether the predicate holds in any thread."""
    return barrier_reduce_block(BarrierReductionKind.OR, predicate)


@intrinsic
def barrier_sync_warp(mask: Any = FULL_MASK) -> None:
    """The same as `syncwarp`."""
    syncwarp(mask)


# ---- Clusters and grids


def as_order(order: Any, *allowed: MemoryOrder) -> MemoryOrder:
    order = MemoryOrder(order.value) if isinstance(order, modes.MemoryOrder) else order
    if order not in allowed:
        raise expected("The memory order", " or ".join(each.name for each in allowed), order)
    return order


@intrinsic
def barrier_arrive_cluster(*, aligned: bool = True, memory_order: MemoryOrder = MemoryOrder.RELEASE) -> None:
    """Counts at the cluster's barrier. `barrier_wait_cluster` must follow before the next arrival."""
    require_feature(Feature.CLUSTERS, "A barrier over a cluster")
    releases = as_order(memory_order, MemoryOrder.RELEASE, MemoryOrder.RELAXED) is MemoryOrder.RELEASE
    builder().emit(simt.ClusterArrive(releases, constant_flag(aligned, "`aligned`")))


@intrinsic
def barrier_wait_cluster(*, aligned: bool = True) -> None:
    """Waits until every thread of the cluster has arrived, or exited."""
    require_feature(Feature.CLUSTERS, "A barrier over a cluster")
    builder().emit(simt.ClusterWait(constant_flag(aligned, "`aligned`")))


@intrinsic
def barrier_sync_cluster(*, aligned: bool = True) -> None:
    """`syncthreads` over a whole cluster."""
    barrier_arrive_cluster(aligned=aligned)
    barrier_wait_cluster(aligned=aligned)


@intrinsic
def barrier_sync_grid() -> None:
    """`syncthreads` over a whole grid, which must be launched with `cooperative=True`. An extension."""
    if (geometry := context().geometry).block and not geometry.cooperative:
        raise TileValueError("A barrier over the grid needs a launch with cooperative=True")
    builder().emit(ops.GridSync())


@intrinsic
def grid_dependency_control_wait() -> None:
    """Under a programmatic dependent launch, waits until the kernel before has finished its writes."""
    builder().emit(ops.GridDependency("wait"))


@intrinsic
def grid_dependency_control_launch_dependents() -> None:
    """Lets a kernel that was launched as this one's dependent start."""
    builder().emit(ops.GridDependency("launch_dependents"))


# ---- Fences


@dataclass(frozen=True)
class FenceRestriction:
    """The only memory, or the only operations, that a fence orders."""

    _kind: str
    _address: Pointer | None = None

    @staticmethod
    def mbarrier_initialize() -> "FenceRestriction":
        return FenceRestriction("mbarrier_init")

    @staticmethod
    def shared_block() -> "FenceRestriction":
        return FenceRestriction("shared::cta")

    @staticmethod
    def shared_cluster() -> "FenceRestriction":
        return FenceRestriction("shared::cluster")

    @staticmethod
    def global_memory() -> "FenceRestriction":
        return FenceRestriction("global")

    @staticmethod
    def address_range(address: Any, size: Any = 128) -> "FenceRestriction":
        """The 128 bytes of a tensor map."""
        if constant_int(size, "`size`") != 128:
            raise expected("`size`", "128", size)
        return FenceRestriction("range", as_pointer(address, "`address`"))


def _kind_of(restriction: Any) -> str:
    if restriction is not None and not isinstance(restriction, FenceRestriction):
        raise expected("`restriction`", "a FenceRestriction", restriction)
    return restriction._kind if restriction else ""


def _scope(scope: Any) -> str:
    if as_member(scope, MemoryScope, "The scope") is MemoryScope.CLUSTER:
        require_feature(Feature.CLUSTERS, "A fence over a cluster")
    if scope not in SCOPES:
        raise TileValueError("A fence needs a memory scope other than NONE")
    return SCOPES[scope]


@intrinsic
def memory_barrier(scope: MemoryScope) -> None:
    """Makes the threads in `scope` see this one's earlier accesses before its later ones, as `__threadfence` does."""
    fence(MemoryOrder.SEQ_CST, scope)


@intrinsic
def fence(
    order: MemoryOrder = MemoryOrder.SEQ_CST,
    scope: MemoryScope = MemoryScope.SYS,
    *,
    from_proxy: FenceProxy = FenceProxy.GENERIC,
    to_proxy: FenceProxy = FenceProxy.GENERIC,
    restriction: FenceRestriction | None = None,
) -> None:
    """Orders this thread's accesses. Where PTX lacks just that fence, a stronger one stands in."""
    order = as_order(order, MemoryOrder.SEQ_CST, MemoryOrder.ACQ_REL, MemoryOrder.ACQUIRE, MemoryOrder.RELEASE)
    proxies = {as_member(proxy, FenceProxy, "A proxy") for proxy in (from_proxy, to_proxy)} - {FenceProxy.GENERIC}
    kind, reach = _kind_of(restriction), _scope(scope)
    if kind == "mbarrier_init" and order is MemoryOrder.RELEASE and not proxies and reach in ("cta", "cluster"):
        require_feature(Feature.TMA, "A fence for the initialisation of mbarriers")
        builder().emit(ops.Fence("mbarrier_init.release.cluster"))
    elif proxies == {FenceProxy.TENSORMAP}:
        _tensor_map_fence(order, reach, restriction and restriction._address)
    else:
        # A proxy fence counts only between the accesses that it orders: ahead of a release, and behind an acquire.
        if order is not MemoryOrder.ACQUIRE:
            _fence_proxies(proxies)
        builder().emit(ops.Fence(f"{'sc' if order is MemoryOrder.SEQ_CST else 'acq_rel'}.{reach}"))
        if order is not MemoryOrder.RELEASE:
            _fence_proxies(proxies)


def _fence_proxies(proxies: set[FenceProxy]) -> None:
    for proxy in sorted(proxies, key=str):
        fence_proxy_bidirectional(proxy)


def _tensor_map_fence(order: MemoryOrder, reach: str, address: Any) -> None:
    require_feature(Feature.TMA, "A fence for tensor maps")
    opcode = f"fence.proxy.tensormap::generic.{order.value}.{reach}"
    if order is MemoryOrder.RELEASE and address is None:
        builder().emit(simt.Ptx(f"{opcode};"))
    elif order is MemoryOrder.ACQUIRE and address is not None:
        builder().emit(simt.Ptx(f"{opcode} [$0], 128;", (ir(address._address),)))
    else:
        raise TileTypeError(
            "A fence for tensor maps is a RELEASE, or an ACQUIRE that is restricted to an address_range"
        )


@intrinsic
def fence_proxy_bidirectional(proxy: FenceProxy, *, restriction: FenceRestriction | None = None) -> None:
    """Orders ordinary accesses with those through a proxy.

    TMA and wgmma need one for ASYNC to see ordinary writes, and TMA to overwrite what threads have read.
    """
    kind = _kind_of(restriction)
    if as_member(proxy, FenceProxy, "`proxy`") is FenceProxy.FABRIC:
        raise blackwell_only(proxy)
    if proxy is FenceProxy.ALIAS and not kind:
        builder().emit(simt.Ptx("fence.proxy.alias;"))
    elif proxy is FenceProxy.ASYNC and kind in ("", "global", "shared::cta", "shared::cluster"):
        require_feature(Feature.TMA, "A fence for the async proxy")
        builder().emit(ops.Fence(f"proxy.async.{kind}".rstrip(".")))
    else:
        raise TileUnsupportedFeatureError(
            f"There is no two-way fence for {proxy}" + " with that restriction" * bool(kind)
        )
