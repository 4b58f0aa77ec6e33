"""Show what is installed, which back ends would run, and how to mend what is missing."""

import argparse
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.backends.cuda import driver, nvrtc
from tilewright.core import VERSION, settings
from tilewright.core.errors import TileError
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.choice import choose

_OPTIONAL = {
    "torch": "PyTorch tensors and torch.compile",
    "jax": "ct.jax",
    "triton": "the triton back end",
    "nvidia-cuda-tileiras": "the tileir back end",
}


class Finding(NamedTuple):
    """`state` is "ok"; "-" for something absent that nothing here needs; or "FAULT"."""

    state: str
    subject: str
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> int:
    findings = [*_installation(), *_gpus(), *_compiler(), *_packages(), *_cache(), *_choices()]
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        print(f"{finding.state:5}  {finding.subject:{width}}  {finding.text}")
    return int(any(finding.state == "FAULT" for finding in findings))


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
        yield Finding("-", "NVIDIA driver", str(error))
    for device in map(driver.device, _ordinals()):
        text = f"{device.name}, {device.target.name}, {device.multiprocessors} multiprocessors"
        yield Finding("ok", f"GPU {device.ordinal}", text)


def _compiler() -> Iterator[Finding]:
    try:
        major, minor = nvrtc.version()
    except TileError as error:
        yield Finding("FAULT" if driver.available() else "-", "NVRTC", str(error))
        return
    if driver.available() and major > (supported := driver.version()[0]):
        remedy = f"update the driver, or: pip install 'tilewright[cu{supported}]'"
        yield Finding("FAULT", "NVRTC", f"{major}.{minor} is newer than the driver can load; {remedy}")
    else:
        yield Finding("ok", "NVRTC", f"{major}.{minor}")


def _packages() -> Iterator[Finding]:
    for name, purpose in _OPTIONAL.items():
        try:
            yield Finding("ok", name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield Finding("-", name, f"only for {purpose}: pip install {name}")


def _cache() -> Iterator[Finding]:
    try:
        current = settings.current()
    except ValueError as error:
        yield Finding("FAULT", "disk cache", str(error))
        return
    folder = current.cache_dir.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not current.cache_bytes:
        yield Finding("-", "disk cache", "switched off")
    elif nearest.is_dir() and os.access(nearest, os.W_OK):
        yield Finding("ok", "disk cache", str(folder))
    else:
        yield Finding("FAULT", "disk cache", f"{folder} cannot be written; set TILEWRIGHT_CACHE_DIR")


def _choices() -> Iterator[Finding]:
    for device in (HOST, *(Device("cuda", ordinal) for ordinal in _ordinals())):
        try:
            choice = choose(device, True, settings.current())
        except (TileError, ValueError) as error:
            yield Finding("FAULT", f"arrays on {device}", str(error))
        else:
            path = "" if choice.backend.on_host else f" for {choice.target.name}"
            yield Finding("ok", f"arrays on {device}", f"run on the {choice.backend.name} back end{path}")
