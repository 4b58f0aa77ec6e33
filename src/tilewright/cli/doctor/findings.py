"""What is installed, and which back ends would run."""

import importlib.metadata
import os
import platform
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.backends.cuda import driver, nvrtc
from tilewright.core import VERSION, settings
from tilewright.core.errors import TileError
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.choice import PREFERENCES, choose
from tilewright.runtime.fastpath import loader
from tilewright.runtime.probes import has_unreachable_gpu, obstacle

_OPTIONAL = {
    "torch": "PyTorch tensors and tilewright.ops: pip install torch",
    "jax": "ct.jax: pip install 'tilewright[jax]'",
    "triton": "the triton back end: pip install 'tilewright[triton]'",
    "nvidia-cuda-tileiras": "the tileir back end: pip install 'tilewright[tileir]'",
}


class Finding(NamedTuple):
    """`state` is "ok"; "-" for something absent that nothing here needs; or "FAULT"."""

    state: str
    subject: str
    text: str


def examine() -> Iterator[Finding]:
    for part in _installation, _gpus, _compiler, _packages, _cache, _choices:
        yield from part()


def _installation() -> Iterator[Finding]:
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    yield Finding("ok", "Tilewright", f"{VERSION} on Python {platform.python_version()}, {machine}")
    for name, value in sorted(os.environ.items()):
        if name.startswith(("TILEWRIGHT_", "CUDA_TILE_")):
            yield Finding("ok", "setting", f"{name}={value}")


def _ordinals() -> range:
    return range(driver.call("cuDeviceGetCount") if driver.available() else 0)


def _gpus() -> Iterator[Finding]:
    try:
        yield Finding("ok", "NVIDIA driver", "supports CUDA {}.{}".format(*driver.version()))
    except TileError as error:
        yield Finding("FAULT" if has_unreachable_gpu() else "-", "NVIDIA driver", str(error))
    for device in map(driver.device, _ordinals()):
        text = f"{device.name}, {device.target.name}, {device.multiprocessors} multiprocessors"
        yield Finding("ok", f"GPU {device.ordinal}", text)


def _compiler() -> Iterator[Finding]:
    try:
        yield Finding("ok", "NVRTC", "{}.{}".format(*nvrtc.version()))
    except TileError as error:
        yield Finding("FAULT" if driver.available() else "-", "NVRTC", str(error))


def _packages() -> Iterator[Finding]:
    for name, purpose in _OPTIONAL.items():
        version = _version_of(name)
        yield Finding("ok" if version else "-", name, version or f"only for {purpose}")
    if version := _version_of("cuda-tile"):
        yield Finding("ok", "cuda-tile", f"{version}; `tilewright run` and `tilewright.install()` take its place")


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cache() -> Iterator[Finding]:
    try:
        current = settings.current()
    except ValueError as error:
        yield Finding("FAULT", "setting", str(error))
        return
    if loader.load(current.cache_dir):
        yield Finding("ok", "native launcher", "loaded")
    else:
        yield Finding("-", "native launcher", "GPU launches cost the host more; install a C compiler and Python.h")
    folder = current.cache_dir.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not current.cache_bytes:
        yield Finding("-", "disk cache", "switched off")
    elif nearest.is_dir() and os.access(nearest, os.W_OK):
        yield Finding("ok", "disk cache", str(folder))
    else:
        yield Finding("FAULT", "disk cache", f"{folder} cannot be written; set TILEWRIGHT_CACHE_DIR")


def _devices() -> list[Device]:
    """PyTorch is slow to load, so it is asked only if it was built for another maker's GPUs."""
    devices = [HOST, *(Device("cuda", ordinal) for ordinal in _ordinals())]
    for kind, module in ("rocm", "cuda"), ("xpu", "xpu"):
        if kind in (_version_of("torch") or ""):
            count = getattr(importlib.import_module("torch"), module).device_count()
            devices += [Device(kind, ordinal) for ordinal in range(count)]
    return devices


def _choices() -> Iterator[Finding]:
    for device in _devices():
        try:
            with warnings.catch_warnings(action="ignore"):  # the reasons for falling back are listed below
                choice = choose(device, True, settings.current())
        except (TileError, ValueError) as error:
            yield Finding("FAULT", f"arrays on {device}", str(error).partition("\n")[0])
        else:
            fallback = choice.backend.fallback
            otherwise = f", or on {fallback.name} if that cannot take a kernel" if fallback else ""
            path = "" if choice.backend.on_host else f" for {choice.target.name}"
            yield Finding("ok", f"arrays on {device}", f"run on the {choice.backend.name} back end{path}{otherwise}")
        for name in PREFERENCES[device.kind]:
            reason = obstacle(name, device)
            yield Finding("-" if reason else "ok", f"  {name}", reason or "can run")
