"""CUDA thread by thread, in Python: `import tilewright.simt as cl` offers the names of `cuda.lang`.

See docs/simt.md.
"""

import importlib
from typing import Any

from tilewright.core.dtypes import (
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tilewright.core.modes import MemoryScope, RoundingMode
from tilewright.lang import (
    abs,
    add,
    assert_,
    atan2,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cdiv,
    ceil,
    cosh,
    divmod,
    ensure_constant,
    equal,
    exp2,
    floor,
    floordiv,
    function,
    greater,
    greater_equal,
    isnan,
    less,
    less_equal,
    maximum,
    minimum,
    mod,
    mul,
    negative,
    not_equal,
    rsqrt,
    sinh,
    sqrt,
    static_assert,
    static_eval,
    static_iter,
    sub,
    tanh,
)
from tilewright.lang.annotations import Constant
from tilewright.simt.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_dec,
    atomic_inc,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xchg,
    atomic_xor,
)
from tilewright.simt.barriers import (
    FenceRestriction,
    barrier_arrive_block,
    barrier_arrive_cluster,
    barrier_reduce_block,
    barrier_sync_block,
    barrier_sync_cluster,
    barrier_sync_grid,
    barrier_sync_warp,
    barrier_wait_cluster,
    fence,
    fence_proxy_bidirectional,
    grid_dependency_control_launch_dependents,
    grid_dependency_control_wait,
    memory_barrier,
    syncthreads,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
)
from tilewright.simt.copies import (
    TensorMap,
    copy_async,
    copy_async_bulk_commit_group,
    copy_async_bulk_tensor_global_to_shared,
    copy_async_bulk_tensor_shared_to_global,
    copy_async_bulk_wait_group,
    copy_async_commit_group,
    copy_async_mbarrier_arrive,
    copy_async_wait_group,
    prefetch_tensor_map,
    store_async_cluster,
    store_async_global,
    tensor_map_tiled,
)
from tilewright.simt.enums import (
    BarrierReductionKind,
    CachePolicy,
    FenceProxy,
    MatrixLoadShape,
    MatrixLoadSourceFormat,
    MatrixStoreShape,
    MbarrierScope,
    MemoryOrder,
    MemorySpace,
    PrefetchLevel,
    SaturationMode,
    SwizzleMode,
    TensorMapL2Promotion,
    TMALoadMode,
    TMAStoreMode,
    VectorReduction,
)
from tilewright.simt.foreign import DeviceFunction, clock, inline_ptx, nanosleep, ptx_comment
from tilewright.simt.kernels import CompilerOptions, kernel, launch
from tilewright.simt.language import BlackwellName as _BlackwellName
from tilewright.simt.language import static_def
from tilewright.simt.maths import (
    cos,
    exp,
    fma,
    integer_remainder,
    isfinite,
    isinf,
    isnormal,
    log,
    log2,
    pow,
    sin,
    sincos,
    tan,
    truediv,
)
from tilewright.simt.mbarriers import (
    map_shared_to_cluster,
    map_shared_to_leader_block,
    mbarrier_arrive,
    mbarrier_arrive_expect_transaction,
    mbarrier_complete_transaction,
    mbarrier_expect_transaction,
    mbarrier_initialize,
    mbarrier_invalidate,
    mbarrier_test_wait,
    mbarrier_test_wait_parity,
    mbarrier_try_wait,
    mbarrier_try_wait_parity,
    mbarrier_wait,
    mbarrier_wait_parity,
    shared_cluster_leader_bit_mask,
)
from tilewright.simt.memory import (
    address_space_cast,
    bitcast,
    create_fractional_cache_policy,
    create_range_cache_policy,
    dtype_of,
    local_array,
    prefetch,
    prefetch_uniform,
    reinterpret_pointer_as_array,
    shared_array,
)
from tilewright.simt.mixing import per_block, per_element
from tilewright.simt.offline import compile_simt
from tilewright.simt.pointers import (
    Array,
    Pointer,
    PointerInfo,
    is_pointer_dtype,
    mbarrier,
    opaque_pointer_dtype,
    pointer_dtype,
)
from tilewright.simt.position import (
    block_count,
    block_in_cluster_count,
    block_in_cluster_index,
    block_index,
    cluster_count,
    cluster_index,
    lane_count,
    lane_index,
    thread_count,
    thread_index,
    warp_count,
    warp_index,
)
from tilewright.simt.tensor_cores import (
    mma_sync,
    setmaxregister_decrease,
    setmaxregister_increase,
    wgmma,
    wgmma_commit_group,
    wgmma_descriptor,
    wgmma_fence,
    wgmma_wait_group,
)
from tilewright.simt.values import Scalar, Vector, full_vector
from tilewright.simt.warps import (
    elect_sync,
    full_mask,
    load_matrix,
    shfl_down_sync,
    shfl_sync,
    shfl_up_sync,
    shfl_xor_sync,
    store_matrix,
    syncwarp,
    vote_all_sync,
    vote_any_sync,
    vote_ballot_sync,
    vote_uniform_sync,
)

__all__ = [  # noqa: RUF022 (by letter)
    "Array", "BarrierReductionKind", "CachePolicy", "CompilerOptions", "Constant", "DeviceFunction", "FenceProxy",
    "FenceRestriction", "MatrixLoadShape", "MatrixLoadSourceFormat", "MatrixStoreShape", "MbarrierScope", "MemoryOrder",
    "MemoryScope", "MemorySpace", "Pointer", "PointerInfo", "PrefetchLevel", "RoundingMode", "SaturationMode", "Scalar",
    "SwizzleMode", "TMALoadMode", "TMAStoreMode", "TensorMap", "TensorMapL2Promotion", "Vector", "VectorReduction",
    "abs", "add", "address_space_cast", "assert_", "atan2", "atomic_add", "atomic_and", "atomic_cas", "atomic_dec",
    "atomic_inc", "atomic_max", "atomic_min", "atomic_or", "atomic_sub", "atomic_xchg", "atomic_xor",
    "barrier_arrive_block", "barrier_arrive_cluster", "barrier_reduce_block", "barrier_sync_block",
    "barrier_sync_cluster", "barrier_sync_grid", "barrier_sync_warp", "barrier_wait_cluster", "bfloat16", "bitcast",
    "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "block_count", "block_in_cluster_count",
    "block_in_cluster_index", "block_index", "bool_", "cdiv", "ceil", "clock", "cluster_count", "cluster_index",
    "compile_simt", "copy_async", "copy_async_bulk_commit_group", "copy_async_bulk_tensor_global_to_shared",
    "copy_async_bulk_tensor_shared_to_global", "copy_async_bulk_wait_group", "copy_async_commit_group",
    "copy_async_mbarrier_arrive", "copy_async_wait_group", "cos", "cosh", "create_fractional_cache_policy",
    "create_range_cache_policy", "divmod", "dtype_of", "elect_sync", "ensure_constant", "equal", "exp", "exp2", "fence",
    "fence_proxy_bidirectional", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu",
    "floor", "floordiv", "fma", "full_mask", "full_vector", "function", "greater", "greater_equal",
    "grid_dependency_control_launch_dependents", "grid_dependency_control_wait", "inline_ptx", "int16", "int32",
    "int64", "int8", "integer_remainder", "is_pointer_dtype", "isfinite", "isinf", "isnan", "isnormal", "kernel",
    "lane_count", "lane_index", "launch", "less", "less_equal", "load_matrix", "local_array", "log", "log2",
    "map_shared_to_cluster", "map_shared_to_leader_block", "maximum", "mbarrier", "mbarrier_arrive",
    "mbarrier_arrive_expect_transaction", "mbarrier_complete_transaction", "mbarrier_expect_transaction",
    "mbarrier_initialize", "mbarrier_invalidate", "mbarrier_test_wait", "mbarrier_test_wait_parity",
    "mbarrier_try_wait", "mbarrier_try_wait_parity", "mbarrier_wait", "mbarrier_wait_parity", "memory_barrier",
    "minimum", "mma_sync", "mod", "mul", "nanosleep", "negative", "not_equal", "opaque_pointer_dtype", "per_block",
    "per_element", "pointer_dtype", "pow", "prefetch", "prefetch_tensor_map", "prefetch_uniform", "ptx_comment",
    "reinterpret_pointer_as_array", "rsqrt", "setmaxregister_decrease", "setmaxregister_increase", "shared_array",
    "shared_cluster_leader_bit_mask", "shfl_down_sync", "shfl_sync", "shfl_up_sync", "shfl_xor_sync", "sin", "sincos",
    "sinh", "sqrt", "static_assert", "static_def", "static_eval", "static_iter", "store_async_cluster",
    "store_async_global", "store_matrix", "sub", "syncthreads", "syncthreads_and", "syncthreads_count",
    "syncthreads_or", "syncwarp", "tan", "tanh", "tensor_map_tiled", "tfloat32", "thread_count", "thread_index",
    "truediv", "uint16", "uint32", "uint64", "uint8", "vote_all_sync", "vote_any_sync", "vote_ballot_sync",
    "vote_uniform_sync", "warp_count", "warp_index", "wgmma", "wgmma_commit_group", "wgmma_descriptor", "wgmma_fence",
    "wgmma_wait_group",
]  # fmt: skip

_inline_ptx = inline_ptx


def __getattr__(name: str) -> Any:
    if name == "compilation":
        return importlib.import_module(f"{__name__}.{name}")
    if name.lower().startswith(("tcgen05", "cluster_launch_control", "clusterlaunchcontrol", "ctagroup")):
        return _BlackwellName(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
