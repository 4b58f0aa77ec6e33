"""Barriers in shared memory. A phase ends when all its arrivals, and all the bytes that it expects, have come."""

from dataclasses import replace
from typing import Any

from tilewright.core import modes, settings
from tilewright.core.dtypes import bool_, int32, uint64
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.modes import MemoryScope
from tilewright.core.target import Feature
from tilewright.frontend.session import builder
from tilewright.frontend.values import computed, known
from tilewright.ir.nodes import Value
from tilewright.ir.types import Type
from tilewright.lang.operands import as_member, constant_flag, constant_int
from tilewright.simt.barriers import as_order
from tilewright.simt.context import blackwell_only, context, require_ampere, require_feature
from tilewright.simt.enums import MbarrierScope, MemoryOrder, MemorySpace
from tilewright.simt.pointers import Pointer, address_in, as_pointer, pointer_at
from tilewright.simt.values import Scalar, emit, flag, integer, intrinsic, wrap
from tilewright.thread import ops, simt

MOST_COUNT = (1 << 20) - 1
MOST_POLLS = 1 << 20  # under the watchdog
_BLOCK, _RELEASE, _ACQUIRE = MbarrierScope.BLOCK, MemoryOrder.RELEASE, MemoryOrder.ACQUIRE


@intrinsic
def map_shared_to_cluster(pointer: Any, rank: Any) -> Pointer:
    """The same place in the shared memory of another block of the cluster. Ranks count blocks with x fastest."""
    require_feature(Feature.CLUSTERS, "map_shared_to_cluster()")
    address = address_in(pointer, "`pointer`", ops.Space.SHARED, ops.Space.CLUSTER)
    mapped = emit(simt.MapShared(address, integer(rank, "The rank")), int32)
    return pointer_at(mapped, as_pointer(pointer, "`pointer`").dtype.pointee, MemorySpace.SHARED_CLUSTER)


@intrinsic
def map_shared_to_leader_block(pointer: Any) -> Pointer:
    """Unsupported: blocks have leaders only in Blackwell's pairs."""
    raise blackwell_only("map_shared_to_leader_block()")


@intrinsic
def shared_cluster_leader_bit_mask() -> Scalar:
    """Unsupported: blocks have leaders only in Blackwell's pairs."""
    raise blackwell_only("shared_cluster_leader_bit_mask()")


def own_mbarrier(mbar: Any) -> Value:
    require_ampere("An mbarrier")
    return address_in(mbar, "The mbarrier's pointer", ops.Space.SHARED)


def _any_mbarrier(mbar: Any) -> tuple[Value, bool]:
    """Its address, and whether it may be another block's."""
    if as_pointer(mbar, "The mbarrier's pointer")._home is ops.Space.CLUSTER:
        return address_in(mbar, "The mbarrier's pointer", ops.Space.CLUSTER), True
    return own_mbarrier(mbar), False


def _scope(scope: Any) -> MemoryScope:
    if as_member(scope, MbarrierScope, "`scope`") is not _BLOCK:
        require_feature(Feature.CLUSTERS, "An mbarrier with the scope CLUSTER")
    return MemoryScope(scope.value)


def _order(order: Any, usual: MemoryOrder) -> modes.MemoryOrder:
    if (chosen := as_order(order, usual, MemoryOrder.RELAXED)) is not usual:
        require_feature(Feature.TMA, "A relaxed operation on an mbarrier")
    return modes.MemoryOrder(chosen.value)


@intrinsic
def mbarrier_initialize(mbar: Any, participants: Any) -> None:
    """Starts an mbarrier whose phases each wait for this many arrivals. One thread does this."""
    if computed(participants):
        builder().emit(simt.MbarrierSetup(own_mbarrier(mbar), integer(participants, "The number of participants")))
        return
    if not 0 < (count := constant_int(participants, "The number of participants")) <= MOST_COUNT:
        raise TileValueError(f"An mbarrier counts 1 to {MOST_COUNT} arrivals, not {count}")
    builder().emit(ops.MbarrierInit(own_mbarrier(mbar), count))


@intrinsic
def mbarrier_invalidate(mbar: Any) -> None:
    """Ends an mbarrier, so that its memory can hold something else."""
    builder().emit(simt.Ptx("mbarrier.inval.shared.b64 [$0];", (own_mbarrier(mbar),)))


def _arrive(mbar: Any, count: Value | None, expect: Value | None, drop: Any, scope: Any, order: Any) -> Scalar | None:
    barrier, remote = _any_mbarrier(mbar)
    if count or expect:
        require_feature(Feature.TMA, "An arrival with a count, or with bytes to expect,")
    options = constant_flag(drop, "`drop`"), remote, _order(order, _RELEASE), _scope(scope)
    results = builder().emit(simt.MbarrierSignal(barrier, count, expect, *options), *[Type(uint64)] * (not remote))
    return None if remote else wrap(results[0])


@intrinsic
def mbarrier_arrive(
    mbar: Any,
    count: Any = 1,
    *,
    drop: bool = False,
    scope: MbarrierScope = _BLOCK,
    memory_order: MemoryOrder = _RELEASE,
) -> Scalar | None:
    """Arrives, and gives the state to wait for; or None through a pointer from `map_shared_to_cluster`.

    With `drop`, later phases do not wait for these arrivals.
    """
    return _arrive(mbar, None if known(count) == 1 else integer(count, "`count`"), None, drop, scope, memory_order)


@intrinsic
def mbarrier_arrive_expect_transaction(
    mbar: Any,
    bytes: Any,
    *,
    drop: bool = False,
    scope: MbarrierScope = _BLOCK,
    memory_order: MemoryOrder = _RELEASE,
) -> Scalar | None:
    """`mbarrier_expect_transaction`, and then `mbarrier_arrive`."""
    return _arrive(mbar, None, integer(bytes, "`bytes`"), drop, scope, memory_order)


def _transact(mbar: Any, bytes: Any, scope: Any, complete: bool) -> None:
    require_feature(Feature.TMA, "An mbarrier that counts bytes")
    barrier, remote = _any_mbarrier(mbar)
    builder().emit(simt.MbarrierTransact(barrier, integer(bytes, "`bytes`"), complete, remote, _scope(scope)))


@intrinsic
def mbarrier_expect_transaction(mbar: Any, bytes: Any, *, scope: MbarrierScope = _BLOCK) -> None:
    """Makes the current phase wait for this many more bytes."""
    _transact(mbar, bytes, scope, complete=False)


@intrinsic
def mbarrier_complete_transaction(mbar: Any, bytes: Any, *, scope: MbarrierScope = _BLOCK) -> None:
    """Counts bytes as having come, as a copy does when it lands."""
    _transact(mbar, bytes, scope, complete=True)


def _state(state: Any) -> Value:
    if getattr(getattr(state, "dtype", None), "bitwidth", 0) != 64:
        raise TileTypeError("The state must be what an arrival gave; to wait by parity, use the `_parity` functions")
    return integer(state, "The state", uint64)


def _parity(parity: Any) -> Value:
    is_flag = isinstance(parity, bool) or getattr(parity, "dtype", None) is bool_
    return builder().cast(flag(parity, "The parity"), int32) if is_flag else integer(parity, "The parity")


def _test(mbar: Any, phase: Value, scope: MbarrierScope = _BLOCK, memory_order: Any = _ACQUIRE) -> simt.MbarrierTest:
    return simt.MbarrierTest(own_mbarrier(mbar), phase, order=_order(memory_order, _ACQUIRE), scope=_scope(scope))


def _patient(test: simt.MbarrierTest, time_hint: Any) -> simt.MbarrierTest:
    return replace(test, patient=True, nanoseconds=None if time_hint is None else integer(time_hint, "`time_hint`"))


@intrinsic
def mbarrier_test_wait(
    mbar: Any, state: Any, *, scope: MbarrierScope = _BLOCK, memory_order: MemoryOrder = _ACQUIRE
) -> Scalar:
    """Whether the phase in which an arrival gave `state` is over."""
    return emit(_test(mbar, _state(state), scope, memory_order), bool_)


@intrinsic
def mbarrier_test_wait_parity(
    mbar: Any, parity: Any, *, scope: MbarrierScope = _BLOCK, memory_order: MemoryOrder = _ACQUIRE
) -> Scalar:
    """Whether the latest phase of this parity is over. The first phase's parity is 0."""
    return emit(_test(mbar, _parity(parity), scope, memory_order), bool_)


@intrinsic
def mbarrier_try_wait(
    mbar: Any, state: Any, *, time_hint: Any = None, scope: MbarrierScope = _BLOCK, memory_order: MemoryOrder = _ACQUIRE
) -> Scalar:
    """`mbarrier_test_wait`, which may first sleep for up to `time_hint` nanoseconds."""
    return emit(_patient(_test(mbar, _state(state), scope, memory_order), time_hint), bool_)


@intrinsic
def mbarrier_try_wait_parity(
    mbar: Any,
    parity: Any,
    *,
    time_hint: Any = None,
    scope: MbarrierScope = _BLOCK,
    memory_order: MemoryOrder = _ACQUIRE,
) -> Scalar:
    """`mbarrier_test_wait_parity`, which may first sleep for up to `time_hint` nanoseconds."""
    return emit(_patient(_test(mbar, _parity(parity), scope, memory_order), time_hint), bool_)


def _wait(test: simt.MbarrierTest) -> None:
    b = builder()
    if test.phase.dtype is int32 and test.scope is MemoryScope.BLOCK:
        b.emit(ops.MbarrierWait(test.barrier, test.phase))
    elif settings.current().watchdog and context().target and not context().is_checked:

        def poll(polls: Value) -> tuple[Value, Value]:
            b.if_(b.apply("eq", polls, MOST_POLLS), lambda: b.emit(ops.Fail("a wait on an mbarrier does not end")))
            return b.apply("not", b.value(test, bool_)), b.apply("add", polls, 1)

        b.loop([b.constant(0, int32)], poll)
    else:
        b.loop((), lambda: [b.apply("not", b.value(test, bool_))])


@intrinsic
def mbarrier_wait(mbar: Any, state: Any, *, time_hint: Any = 10000, **ordering: Any) -> None:
    """Repeats `mbarrier_try_wait` until it succeeds."""
    _wait(_patient(_test(mbar, _state(state), **ordering), time_hint))


@intrinsic
def mbarrier_wait_parity(mbar: Any, parity: Any, *, time_hint: Any = 10000, **ordering: Any) -> None:
    """Repeats `mbarrier_try_wait_parity` until it succeeds."""
    _wait(_patient(_test(mbar, _parity(parity), **ordering), time_hint))
