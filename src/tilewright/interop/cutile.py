"""What `cuda.tile` is under the alias: Tilewright's names, and cuTile 1.9's answers to what libraries ask of it.

Libraries look at the version and at private modules to learn whether cuTile can run, and fall back
without a word if one is missing.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewright
from tilewright.backends.cuda import driver
from tilewright.core import dtypes, errors, modes, settings
from tilewright.core.dtypes import DType
from tilewright.lang import annotations

VERSION = "1.9.0"
DISTRIBUTIONS = {"cuda-tile": VERSION, "nvidia-cuda-tileiras": "13.5"}
"""cuTile, and the compiler that it needs. Tilewright does the work of both."""


def get_compute_capability(device_id: int = 0) -> tuple[int, int]:
    return divmod(driver.device(device_id).target.capability, 10)


def get_sm_arch(device_id: int = 0) -> str:
    return driver.device(device_id).target.name


@dataclass(frozen=True)
class Compiler:
    path: str


def find_compiler() -> Compiler:
    """Tilewright is its own compiler, so there always is one. The path is the package's, and no program."""
    return Compiler(str(Path(tilewright.__file__).parent))


def _setting(name: str, variable: str) -> property:
    """Settings live in the environment, so a change made here holds for the next launch."""

    def change(config: Any, value: Any) -> None:
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = str(int(value) if isinstance(value, bool) else value)

    return property(lambda config: getattr(settings.current(), name), change)


class TileContextConfig:
    compiler_timeout_sec = _setting("compiler_timeout", "CUDA_TILE_COMPILER_TIMEOUT_SEC")
    enable_crash_dump = _setting("crash_dump", "CUDA_TILE_ENABLE_CRASH_DUMP")
    temp_dir = _setting("temp_dir", "CUDA_TILE_TEMP_DIR")
    cache_dir = _setting("cache_dir", "CUDA_TILE_CACHE_DIR")
    cache_size_limit = _setting("cache_bytes", "CUDA_TILE_CACHE_SIZE")


class TileContext:
    def __init__(self) -> None:
        self.config = TileContextConfig()
        self.autotune_cache: Any = None  # a place for autotuners outside cuTile to keep their results


def _is_arithmetic(dtype: DType) -> bool:
    return not (dtype.is_storage_only or dtype.is_pointer)


def _names_in(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


_PUBLIC = {name: getattr(tilewright, name) for name in tilewright.__all__}
_CONTEXT = {"default_tile_context": TileContext(), "TileContext": TileContext, "TileContextConfig": TileContextConfig}
_DTYPES = _names_in(dtypes) | {
    "is_arithmetic": _is_arithmetic,
    "is_boolean": lambda dtype: dtype is dtypes.bool_,
    "is_float": lambda dtype: dtype.is_float,
    "is_integral": lambda dtype: dtype.is_integer,
    "is_restricted_float": lambda dtype: dtype.is_storage_only,
}
_DEVICE = {
    "get_compute_capability": get_compute_capability,
    "get_driver_version": driver.version,
    "get_sm_arch": get_sm_arch,
}
_DISPATCH = {"TileDispatcher": tilewright.kernel, "launch": tilewright.launch}
_EXCEPTIONS = {
    "CompilerExecutionError": errors.TileCompilerExecutionError,
    "CompilerTimeoutError": errors.TileCompilerTimeoutError,
    "InternalCompilerError": errors.TileCompilerError,
    "InternalError": errors.TileInternalError,
    "InvalidValueError": errors.TileValueError,
    "RecursionLimitError": errors.TileRecursionError,
    "StaticAssertionError": errors.TileStaticAssertionError,
    "StaticEvalError": errors.TileStaticEvalError,
    "TypeCheckingError": errors.TileTypeError,
    "UnsupportedCallError": errors.TileCallError,
    "UnsupportedFeatureError": errors.TileUnsupportedFeatureError,
    "UnsupportedSyntaxError": errors.TileSyntaxError,
}

MODULES: dict[str, dict[str, Any]] = {
    "cuda.tile": _PUBLIC | {
        "__all__": tilewright.__all__,
        "__dir__": tilewright.__dir__,
        "__file__": tilewright.__file__,
        "__getattr__": lambda name: getattr(tilewright, name),
        "__name__": tilewright.__name__,
        "__path__": [],
        "__version__": VERSION,
    },
    "cuda.tile._by_target": _names_in(annotations),
    "cuda.tile._cext": _DTYPES | _CONTEXT | _DEVICE | _DISPATCH,
    "cuda.tile._compile": _CONTEXT | _DEVICE | {"_find_compiler_bin": find_compiler, "cutile_version": VERSION},
    "cuda.tile._context": _CONTEXT | {"compiler_timeout": tilewright.compiler_timeout},
    "cuda.tile._datatype": _DTYPES,
    "cuda.tile._exception": _names_in(errors) | _EXCEPTIONS,
    "cuda.tile._execution": _PUBLIC | _DISPATCH,
    "cuda.tile._memory_model": _names_in(modes),
    "cuda.tile._numeric_semantics": _names_in(modes),
    "cuda.tile._stub": _PUBLIC,
    "cuda.tile._version": {"__version__": VERSION},
}  # fmt: skip
"""The contents of each module that is not simply one of Tilewright's."""
