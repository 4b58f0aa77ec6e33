"""Everything that the environment can set, read in one place."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    backend: str | None
    arch: str | None
    cache_dir: Path
    disabled: frozenset[str]
    """Optimisations that are switched off, by name."""
    watchdog: bool
    """Whether GPU code traps, instead of hanging, when a wait on an mbarrier never ends."""
    checks: frozenset[str] = frozenset()
    """The sanitizer's optional checks that are switched on, by name."""


def current() -> Settings:
    """The settings as the environment has them now."""
    get = os.environ.get
    home = Path(get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Settings(
        backend=get("TILEWRIGHT_BACKEND") or None,
        arch=get("TILEWRIGHT_ARCH") or None,
        cache_dir=Path(get("TILEWRIGHT_CACHE_DIR") or home / "tilewright"),
        disabled=frozenset(get("TILEWRIGHT_DISABLE", "").replace(",", " ").split()),
        watchdog=get("TILEWRIGHT_WATCHDOG", "0") not in ("", "0"),
        checks=frozenset(get("TILEWRIGHT_CHECK", "").replace(",", " ").split()),
    )
