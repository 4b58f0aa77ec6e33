"""Which back end runs a launch, and for which GPU it compiles."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.settings import Settings
from tilewright.core.target import Target
from tilewright.runtime.buffers import HOST, Device
from tilewright.runtime.probes import obstacle


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    package: str
    on_host: bool
    """Whether it runs on the CPU. If so, it takes device arrays by copying them."""
    fallback: "Backend | None" = None
    """The back end for the kernels that this one cannot take."""

    @property
    def module(self) -> Any:
        return importlib.import_module(f"tilewright.backends.{self.package}")


BACKENDS = {
    each.name: each
    for each in (
        Backend("interp", "interp", on_host=True),
        Backend("check", "interp", on_host=True),
        Backend("cpu", "cpu", on_host=True),
        Backend("sim", "sim", on_host=True),
        Backend("cuda", "cuda", on_host=False),
        Backend("tileir", "tileir", on_host=False),
        Backend("triton", "triton", on_host=False),
    )
}
TRITON_INTERPRETER = Backend("triton", "triton.interpreted", on_host=True)
TILEIR_OR_OURS = Backend("tileir", "tileir", on_host=False, fallback=BACKENDS["cuda"])
PREFERENCES = {"cpu": ("cpu", "interp"), "cuda": ("cuda", "tileir", "triton"), "rocm": ("triton",), "xpu": ("triton",)}
"""The back ends for arrays on each kind of device, the best first. None takes a GPU's work to the CPU."""

_DATA_CENTRE_BLACKWELL = (100, 103)
"""Their tensor cores reach full speed only through tcgen05 instructions, which of the back ends only `tileir` emits."""

HOST_ARCH = "sm_90"
_OTHER_GPUS = Target(80)  # what `ByTarget` hints are resolved for on a GPU that only Triton knows

override: ContextVar[str | None] = ContextVar("tilewright.backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs this thread's launches on one back end, wherever their arrays live.

    The names are `interp`, `check`, `cpu`, `sim`, `cuda`, `tileir` and `triton`. This takes
    precedence over the environment variable `TILEWRIGHT_BACKEND`.

    >>> @ct.kernel
    ... def greet():
    ...     print("block", ct.bid(0))
    >>> with ct.backend("interp"):
    ...     ct.launch(None, (1,), greet, ())
    block 0
    """
    token = override.set(_named(name).name)
    try:
        yield
    finally:
        override.reset(token)


@dataclass(frozen=True)
class Choice:
    backend: Backend
    target: Target
    device: Device
    """Where the arrays live."""


def choose(device: Device | None, has_stream: bool, settings: Settings) -> Choice:
    """A kernel without arrays runs on the GPU if it is given a stream and there is one."""
    name = override.get() or settings.backend
    if device is None:
        wants_gpu = not _named(name).on_host if name else has_stream and driver.available()
        device = Device("cuda", driver.device().ordinal) if wants_gpu else HOST
    if device.kind not in PREFERENCES:
        raise TileUnsupportedFeatureError(f"no back end takes arrays on {device}")
    chosen = _named(name) if name else best_for(device)
    if not name and chosen.name == "cuda":
        chosen = _for_code_path(device, settings.arch)
    if chosen.name == "triton" and (device == HOST or settings.triton_interprets):
        chosen = TRITON_INTERPRETER
    if device.kind not in ("cpu", "cuda") and chosen is not BACKENDS["triton"]:
        raise TileUnsupportedFeatureError(f"the {chosen.name} back end cannot take arrays on {device}; triton can")
    if chosen.on_host:
        return Choice(chosen, Target.parse(settings.arch or HOST_ARCH), device)
    if device == HOST:
        raise ValueError(f"the {chosen.name} back end needs arrays on a GPU, but these are in host memory")
    if chosen.name == "triton" and not _is_ours_to_drive(device):
        return Choice(chosen, _OTHER_GPUS, device)
    return Choice(chosen, driver.device(device.ordinal).code_path(settings.arch), device)


@functools.cache
def best_for(device: Device) -> Backend:
    """The first of the device's `PREFERENCES` that can run. Passing over one draws a warning, once."""
    reasons = ""
    for name in PREFERENCES[device.kind]:
        if (reason := obstacle(name, device)) is None:
            if reasons:
                warnings.warn(f"arrays on {device} run on the {name} back end{reasons}", RuntimeWarning, stacklevel=2)
            return BACKENDS[name]
        reasons += f"\n  not {name}: {reason}"
    raise TileUnsupportedFeatureError(f"no back end can run on {device}{reasons}")


@functools.cache
def _for_code_path(device: Device, arch: str | None) -> Backend:
    """Ours, except on a GPU where NVIDIA's compiler is much the faster."""
    gpu = driver.device(device.ordinal)
    target = gpu.code_path(arch)
    if target != gpu.target or target.capability not in _DATA_CENTRE_BLACKWELL:
        return BACKENDS["cuda"]
    if (reason := obstacle("tileir", device)) is None:
        return TILEIR_OR_OURS
    _warn_once(
        f"on {target.name} the cuda back end multiplies matrices with older instructions, which may reach only about "
        f"a third of this GPU's speed. The tileir back end has the newer ones, and is the default once it can run, "
        f"but {reason}. TILEWRIGHT_BACKEND=cuda silences this."
    )
    return BACKENDS["cuda"]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_ours_to_drive(device: Device) -> bool:
    return device.kind == "cuda" and driver.available() and driver.device(device.ordinal).target.capability >= 75


def _named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"there is no back end called {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name]
