"""Everything that the environment can set, read in one place."""

import os
from dataclasses import dataclass
from pathlib import Path

from tilewright.core import system


@dataclass(frozen=True)
class Settings:
    backend: str | None
    arch: str | None
    cache_dir: Path
    disabled: frozenset[str]
    """Optimisations that are switched off, by name."""
    watchdog: bool
    """Whether GPU code traps, instead of hanging, when a wait on an mbarrier never ends."""
    cache_bytes: int = 2 << 30
    """The size that the disk cache is kept under. At 0 it is off."""
    compiler_timeout: float | None = None
    log_ir: bool = False
    crash_dump: bool = False
    temp_dir: str | None = None
    cpu_threads: int = 0
    """How many threads the CPU back end computes on. At 0, one for each core."""
    triton_interprets: bool = False
    sim_seed: int = 0
    """Picks the order in which the simulator runs warps and finishes copies."""
    checks: frozenset[str] = frozenset()
    """The sanitizer's optional checks that are switched on, by name."""
    strict: bool = False
    """Whether extensions to cuTile's language are refused."""


def current() -> Settings:
    """The settings as the environment has them now. Tilewright's own variables outrank cuTile's."""
    get = os.environ.get
    cache_dir, cache_bytes = _cache()
    return Settings(
        backend=get("TILEWRIGHT_BACKEND") or None,
        arch=get("TILEWRIGHT_ARCH") or None,
        cache_dir=cache_dir,
        disabled=frozenset(get("TILEWRIGHT_DISABLE", "").replace(",", " ").split()),
        watchdog=get("TILEWRIGHT_WATCHDOG", "0") not in ("", "0"),
        cache_bytes=cache_bytes,
        compiler_timeout=_number("CUDA_TILE_COMPILER_TIMEOUT_SEC", 0) or None,
        log_ir="CUTILEIR" in get("CUDA_TILE_LOGS", "").upper(),
        crash_dump=get("CUDA_TILE_ENABLE_CRASH_DUMP", "0").lower() not in ("", "0", "false", "off", "no"),
        temp_dir=get("CUDA_TILE_TEMP_DIR") or None,
        cpu_threads=int(_number("TILEWRIGHT_CPU_THREADS", 0)),
        triton_interprets=get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"),
        sim_seed=int(_number("TILEWRIGHT_SIM_SEED", 0)),
        checks=frozenset(get("TILEWRIGHT_CHECK", "").replace(",", " ").split()),
        strict=get("TILEWRIGHT_STRICT", "0") not in ("", "0"),
    )


def _cache() -> tuple[Path, int]:
    own, shared = os.environ.get("TILEWRIGHT_CACHE_DIR"), os.environ.get("CUDA_TILE_CACHE_DIR")
    named = own or shared
    is_off = named is not None and named.lower() in ("", "0", "off", "none")
    size = 0 if is_off else int(_number("CUDA_TILE_CACHE_SIZE", Settings.cache_bytes))
    if named and not is_off:
        return Path(os.path.expanduser(named), "" if own else "tilewright"), size
    return system.user_cache_folder() / "tilewright", size


def _number(name: str, default: float) -> float:
    text = os.environ.get(name)
    if text and not text.strip().replace(".", "", 1).isdecimal():
        raise ValueError(f"{name} must be a number that is not negative, not {text!r}")
    return float(text) if text else default
