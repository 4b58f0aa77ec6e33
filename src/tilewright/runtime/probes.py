"""Finds out whether a back end can run on a device, without loading its compiler."""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable

from tilewright.backends.cuda import driver
from tilewright.core.errors import TileError, TileUnsupportedFeatureError
from tilewright.runtime.buffers import Device

_KNOWN_TO_EVERY_NVRTC = 90
_TILEIR_CAPABILITY, _TILEIR_CUDA = 80, 13


@functools.cache
def obstacle(backend: str, device: Device) -> str | None:
    """What keeps the back end from running there, and how to mend it; or None if nothing does."""
    try:
        if probe := _PROBES.get(backend):
            probe(device)
    except TileError as error:
        return error.message
    return None


def has_unreachable_gpu() -> bool:
    """Whether NVIDIA's driver is on this machine, but not its Python bindings."""
    has_driver = os.path.exists("/proc/driver/nvidia") or shutil.which("nvidia-smi") is not None
    return has_driver and not (_is_installed("cuda") and _is_installed("cuda.bindings"))


def _cpu(device: Device) -> None:
    _require(_is_installed("llvmlite"), "it needs LLVM: pip install llvmlite")


def _cuda(device: Device) -> None:
    from tilewright.backends.cuda import fingerprint, nvrtc

    target = driver.device(device.ordinal).code_path(None)
    fingerprint()
    # The bindings load the NVRTC of their own major version.
    toolkit, supported = driver.api().CUDA_VERSION // 1000, driver.version()[0]
    _require(
        toolkit <= supported,
        f"NVRTC {toolkit} is newer than the NVIDIA driver, which supports CUDA {supported}; "
        f"update the driver, or: pip install 'tilewright[cu{supported}]'",
    )
    _require(
        target.capability <= _KNOWN_TO_EVERY_NVRTC or target.capability in nvrtc.capabilities(),
        f"this NVRTC has no code for {target.name}: pip install --upgrade nvidia-cuda-nvrtc",
    )


def _tileir(device: Device) -> None:
    gpu = driver.device(device.ordinal)
    _require(gpu.target.capability >= _TILEIR_CAPABILITY, f"tileiras has no code for {gpu.target.name}")
    _require(driver.version()[0] >= _TILEIR_CUDA, f"it needs an NVIDIA driver that supports CUDA {_TILEIR_CUDA}")
    importlib.import_module("tilewright.backends.tileir").fingerprint()


def _triton(device: Device) -> None:
    _require(_is_installed("triton"), "it needs Triton: pip install 'tilewright[triton]'")
    _require(_is_installed("torch"), "Triton reaches GPUs through PyTorch: pip install torch")


_PROBES: dict[str, Callable[[Device], None]] = {"cpu": _cpu, "cuda": _cuda, "tileir": _tileir, "triton": _triton}


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise TileUnsupportedFeatureError(otherwise)
