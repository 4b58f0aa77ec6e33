"""An open compiler for cuTile Python: `import tilewright as ct`."""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright import lang
from tilewright.core import VERSION
from tilewright.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e5m3fnu,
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
from tilewright.core.errors import (
    TileAssertionError,
    TileCheckError,
    TileCheckWarning,
    TileCompilerExecutionError,
    TileCompilerTimeoutError,
    TileError,
    TileInternalError,
    TileRecursionError,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileSyntaxError,
    TileTypeError,
    TileUnsupportedFeatureError,
    TileValueError,
)
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode, RoundingMode
from tilewright.interop.alias import install
from tilewright.interop.symmetric import multicast_array_from_torch_symmetric_memory
from tilewright.jobs.deadline import compiler_timeout
from tilewright.lang import *  # noqa: F403
from tilewright.lang.annotations import (
    ArrayAnnotation,
    ByTarget,
    Constant,
    ConstantAnnotation,
    IndexedWithInt64,
    ListAnnotation,
    ScalarFloat64,
    ScalarInt64,
)
from tilewright.profiler import profile
from tilewright.runtime.choice import backend
from tilewright.runtime.explain import explain
from tilewright.runtime.kernel import kernel
from tilewright.runtime.launch import launch
from tilewright.runtime.trace_page import trace

__version__ = VERSION

__all__ = [  # noqa: RUF022 (in groups)
    "kernel", "launch", "backend", "compiler_timeout", "explain", "install", "profile", "trace",
    "multicast_array_from_torch_symmetric_memory",
    "ArrayAnnotation", "ByTarget", "Constant", "ConstantAnnotation", "IndexedWithInt64", "ListAnnotation",
    "ScalarFloat64", "ScalarInt64",
    "DType", "bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "tfloat32", "float64",
    "float8_e4m3fn", "float8_e5m2", "float8_e5m3fnu", "float8_e8m0fnu", "float4_e2m1fn",
    "MemoryOrder", "MemoryScope", "PaddingMode", "RoundingMode",
    "TileAssertionError", "TileCheckError", "TileCheckWarning", "TileCompilerExecutionError",
    "TileCompilerTimeoutError", "TileError", "TileInternalError", "TileRecursionError", "TileStaticAssertionError",
    "TileStaticEvalError", "TileSyntaxError", "TileTypeError", "TileUnsupportedFeatureError", "TileValueError",
]  # fmt: skip
__all__ += lang.__all__

_ON_DEMAND = ("autograd", "compilation", "distributed", "jax", "ops", "simt", "tune")

if TYPE_CHECKING:  # To a type checker, all that `__getattr__` gives would be `Any`, and so would a misspelt name.
    from tilewright import autograd, compilation, distributed, jax, ops, simt, tune  # noqa: F401
else:

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_ON_DEMAND, "__version__"]
