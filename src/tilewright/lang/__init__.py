"""The tile language: everything that a kernel can call.

The examples in the docstrings are lines of a kernel that runs as one block, and show each expression
as an f-string does. Its arguments are int32 arrays: `vector` holds 0 to 7, `matrix` holds 0 to 15
in four rows, and `vectors` is a `MulticastArray` of which `vector` is one copy.
"""

from tilewright.core.errors import StaticException
from tilewright.frontend.static import (
    ensure_constant,
    static_assert,
    static_eval,
    static_exception,
    static_iter,
)
from tilewright.lang.arithmetic import (
    abs,
    add,
    bitwise_and,
    bitwise_lshift,
    bitwise_not,
    bitwise_or,
    bitwise_rshift,
    bitwise_xor,
    cdiv,
    clamp,
    divmod,
    equal,
    floordiv,
    fma,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    minimum,
    mod,
    mul,
    negative,
    next_power_of_2,
    not_equal,
    pow,
    sub,
    truediv,
    where,
    wrapping_add,
    wrapping_mul,
    wrapping_sub,
)
from tilewright.lang.arrays import Array
from tilewright.lang.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from tilewright.lang.creation import (
    arange,
    astile,
    astype,
    bitcast,
    eye,
    foreign_pointer_dtype,
    full,
    full_like,
    ones,
    ones_like,
    pack_to_bytes,
    unpack_from_bytes,
    zeros,
    zeros_like,
)
from tilewright.lang.debugging import assert_, print, printf
from tilewright.lang.functions import function
from tilewright.lang.grid import (
    assume_divisible_by,
    bid,
    grid_barrier,
    grid_dependency_control_launch_dependents,
    grid_dependency_control_wait,
    num_blocks,
)
from tilewright.lang.maths import (
    atan2,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    isnan,
    log,
    log1p,
    log2,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from tilewright.lang.memory import (
    Slice,
    gather,
    load,
    load_advanced_indexing,
    num_tiles,
    scatter,
    store,
    store_advanced_indexing,
)
from tilewright.lang.multicast import (
    MulticastArray,
    multicast_atomic_store_add,
    multicast_atomic_store_and,
    multicast_atomic_store_max,
    multicast_atomic_store_min,
    multicast_atomic_store_or,
    multicast_atomic_store_xor,
    multicast_store,
)
from tilewright.lang.ordering import argsort, histogram, sort, topk
from tilewright.lang.products import matmul, mma, mma_scaled
from tilewright.lang.randomness import random_bits, random_normal, random_uniform
from tilewright.lang.reductions import argmax, argmin, cumprod, cumsum, max, min, prod, reduce, scan, sum
from tilewright.lang.shapes import (
    broadcast_to,
    cat,
    expand_dims,
    extract,
    flip,
    insert,
    permute,
    reshape,
    roll,
    take_along_axis,
    transpose,
)
from tilewright.lang.tiles import Scalar, Tile
from tilewright.lang.views import TiledView

__all__ = [
    "Array", "MulticastArray", "Scalar", "Slice", "StaticException", "Tile", "TiledView", "abs", "add", "arange",
    "argmax", "argmin", "argsort", "assert_", "assume_divisible_by", "astile", "astype", "atan2", "atomic_add",
    "atomic_and", "atomic_cas", "atomic_max", "atomic_min", "atomic_or", "atomic_xchg", "atomic_xor", "bid",
    "bitcast", "bitwise_and", "bitwise_lshift", "bitwise_not", "bitwise_or", "bitwise_rshift", "bitwise_xor",
    "broadcast_to", "cat", "cdiv", "ceil", "clamp", "cos", "cosh", "cumprod", "cumsum", "divmod", "ensure_constant",
    "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "extract", "eye", "flip", "floor", "floordiv", "fma",
    "foreign_pointer_dtype", "full", "full_like", "function", "gather", "greater", "greater_equal", "grid_barrier",
    "grid_dependency_control_launch_dependents", "grid_dependency_control_wait", "histogram", "insert", "isnan",
    "less", "less_equal", "load", "load_advanced_indexing", "log", "log1p", "log2", "matmul", "max", "maximum",
    "min", "minimum", "mma", "mma_scaled", "mod", "mul", "multicast_atomic_store_add", "multicast_atomic_store_and",
    "multicast_atomic_store_max", "multicast_atomic_store_min", "multicast_atomic_store_or",
    "multicast_atomic_store_xor", "multicast_store", "negative", "next_power_of_2", "not_equal", "num_blocks",
    "num_tiles", "ones", "ones_like", "pack_to_bytes", "permute", "pow", "print", "printf", "prod", "random_bits",
    "random_normal", "random_uniform", "reduce", "reshape", "roll", "round", "rsqrt", "scan", "scatter", "sigmoid",
    "sin", "sinh", "sort", "sqrt", "static_assert", "static_eval", "static_exception", "static_iter", "store",
    "store_advanced_indexing", "sub", "sum", "take_along_axis", "tan", "tanh", "topk", "transpose", "truediv",
    "unpack_from_bytes", "where", "wrapping_add", "wrapping_mul", "wrapping_sub", "zeros", "zeros_like",
]  # fmt: skip
