"""Joins a framework when the program imports it, be that before or after Tilewright.

A saved graph names Tilewright's operator, which must be registered before the graph is loaded; yet importing
Tilewright must not import PyTorch or JAX.
"""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once the package has been imported, which may be at once."""
    if sys.modules.get(name) is not None:
        _attempt(name, action)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def _attempt(name: str, action: Callable[[], object]) -> None:
    """A version of the framework that Tilewright does not know must still be importable."""
    try:
        action()
    except Exception as error:
        warnings.warn(f"Tilewright's launches cannot be traced by this {name}: {error!r}", RuntimeWarning, stacklevel=1)


class _Watcher:
    """Leaves the finding to the other finders, and only puts itself around the loader."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action = name, action
        self.is_finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_finding or name in sys.modules:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _attempt(self.watcher.name, self.watcher.action)
