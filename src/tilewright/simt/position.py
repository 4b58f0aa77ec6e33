"""A thread's place in its warp, block, cluster and grid. Everything is an int32, and axes are 0, 1 or 2.

The sizes of blocks and clusters are constants, because a kernel is compiled for each shape of launch.
"""

import math
from typing import Any

from tilewright.backends.base import Grid
from tilewright.core.dtypes import int32
from tilewright.core.target import Feature
from tilewright.lang.operands import constant, constant_int, expected
from tilewright.simt.context import context
from tilewright.simt.geometry import WARP
from tilewright.simt.values import emit, intrinsic
from tilewright.thread import ops


def _axis(axis: Any) -> int:
    if (number := constant_int(axis, "The axis")) not in (0, 1, 2):
        raise expected("The axis", "0, 1 or 2", axis)
    return number


def _read(register: str, axis: int = 0) -> Any:
    return emit(ops.Special(f"{register}.{'xyz'[axis]}"), int32)


def _digit(number: Any, sides: Grid, axis: int) -> Any:
    """One coordinate of the place that has this number among `sides`."""
    if sides[axis] == 1:
        return constant(0, int32)
    number = number // math.prod(sides[:axis])
    return number % sides[axis] if math.prod(sides[axis + 1 :]) > 1 else number


def _asks_hardware() -> bool:
    current = context()
    return current.geometry.block is None and (current.target is None or current.target.has(Feature.CLUSTERS))


def thread_number() -> Any:
    if context().geometry.block:
        return _read("tid")
    return _read("tid") + _read("ntid") * (_read("tid", 1) + _read("ntid", 1) * _read("tid", 2))


@intrinsic
def thread_index(axis: Any, /) -> Any:
    """The thread's index in its block."""
    block = context().geometry.block
    return _digit(_read("tid"), block, _axis(axis)) if block else _read("tid", _axis(axis))


@intrinsic
def thread_count(axis: Any, /) -> Any:
    """The number of threads in a block."""
    block = context().geometry.block
    return constant(block[_axis(axis)], int32) if block else _read("ntid", _axis(axis))


@intrinsic
def block_index(axis: Any, /) -> Any:
    """The block's index in the grid."""
    cluster = context().geometry.cluster
    if cluster[1:] == (1, 1):
        return _read("ctaid", _axis(axis))
    return cluster_index(axis) * cluster[_axis(axis)] + block_in_cluster_index(axis)


@intrinsic
def block_count(axis: Any, /) -> Any:
    """The number of blocks in the grid."""
    cluster, along = context().geometry.cluster, _axis(axis)
    return _read("nctaid", along) if cluster[1:] == (1, 1) else cluster_count(axis) * cluster[along]


@intrinsic
def lane_index() -> Any:
    """The thread's index in its warp."""
    return thread_number() % WARP


@intrinsic
def lane_count() -> Any:
    """32, the number of lanes in a warp."""
    return constant(WARP, int32)


@intrinsic
def warp_index() -> Any:
    """The warp's index in its block."""
    return thread_number() // WARP


@intrinsic
def warp_count() -> Any:
    """The number of warps in a block, of which the last may be incomplete."""
    return (thread_count(0) * thread_count(1) * thread_count(2) + (WARP - 1)) // WARP


@intrinsic
def cluster_index(axis: Any, /) -> Any:
    """The cluster's index in the grid. In a launch without clusters, each block is one."""
    if _asks_hardware():
        return _read("clusterid", _axis(axis))
    return _read("ctaid", axis) if _axis(axis) else _read("ctaid") // context().geometry.cluster_size


@intrinsic
def cluster_count(axis: Any, /) -> Any:
    """The number of clusters in the grid."""
    if _asks_hardware():
        return _read("nclusterid", _axis(axis))
    return _read("nctaid", axis) if _axis(axis) else _read("nctaid") // context().geometry.cluster_size


@intrinsic
def block_in_cluster_index(axis: Any, /) -> Any:
    """The block's index in its cluster."""
    if _asks_hardware():
        return _read("cluster_ctaid", _axis(axis))
    geometry = context().geometry
    return _digit(_read("ctaid") % geometry.cluster_size, geometry.cluster, _axis(axis))


@intrinsic
def block_in_cluster_count(axis: Any, /) -> Any:
    """The number of blocks in a cluster."""
    if _asks_hardware():
        return _read("cluster_nctaid", _axis(axis))
    return constant(context().geometry.cluster[_axis(axis)], int32)
