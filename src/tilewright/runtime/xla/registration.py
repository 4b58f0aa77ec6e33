"""Tells JAX of the custom call, for every platform, without starting any."""

import ctypes
import importlib.util
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from tilewright.runtime import fastpath
from tilewright.runtime.xla import ffi
from tilewright.runtime.xla.handler import Handler

TARGET = "tilewright_launch"

_KINDS = {"cpu": "cpu", "CUDA": "cuda", "ROCM": "rocm"}
"""For each of XLA's platforms, the kind of its devices."""


def _minor_version() -> int:
    """That of the installed XLA, which takes no newer and drops old ones. What `ffi` declares is in all of them."""
    with suppress(OSError):
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
        if found := re.search(r"#define XLA_FFI_API_MINOR (\d+)", header):
            return int(found[1])
    return 1


def _has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _register(platform: str, handler: Any) -> None:
    address: Any = ctypes.cast(handler, ctypes.c_void_p).value
    if platform == "CUDA" and _has_cuda_plugin() and (native := fastpath.extension()):
        address = native.xla_handler(address)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ffi.Function(address)), platform=platform)


def _allow_export() -> None:
    """JAX exports only the custom calls that it lists as stable. A recipe has a version, so this one is."""
    with suppress(ImportError, AttributeError):
        importlib.import_module("jax._src.export._export")._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(TARGET)


_version = _minor_version()
_handlers = {platform: ffi.Function(Handler(kind, _version)) for platform, kind in _KINDS.items()}
for _platform, _handler in _handlers.items():
    _register(_platform, _handler)
_allow_export()
