"""Makes `import cuda.tile` give Tilewright, and `import cuda.lang` its SIMT language."""

import importlib
import importlib.util
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOTS = ("tile", "lang")
_ALIASES = {
    "cuda.lang": "tilewright.simt",
    "cuda.lang.compilation": "tilewright.simt.compilation",
    "cuda.tile.compilation": "tilewright.compilation",
    "cuda.tile.jax": "tilewright.jax",
    "cuda.tile.tune": "tilewright.tune",
}
"""The modules that are simply Tilewright's. `cutile.MODULES` has the others."""


def install() -> None:
    """Makes `import cuda.tile` give Tilewright in this process, even if NVIDIA's package is installed.

    `cuda.lang` gives `tilewright.simt` likewise. Call it before anything imports either. It changes
    no file, and leaves the rest of the `cuda` namespace, such as `cuda.bindings`, as it is. To what
    asks for cuTile's version, also through `importlib.metadata`, it answers 1.9.0.

    >>> ct.install()
    >>> import cuda.tile
    >>> cuda.tile.launch is ct.launch
    True
    """
    from tilewright.interop import cutile  # which needs all of `tilewright`

    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    elif getattr(sys.modules.get("cuda.tile"), "__loader__", None) is _Finder:
        return
    if "cuda.tile" in sys.modules:
        warnings.warn("cuda.tile was imported before install(); earlier imports keep NVIDIA's", stacklevel=2)
    for name in [name for name in sys.modules if _is_covered(name)]:
        del sys.modules[name]
    if "cuda" not in sys.modules and importlib.util.find_spec("cuda") is None:
        sys.modules["cuda"] = importlib.util.module_from_spec(ModuleSpec("cuda", None, is_package=True))
    vars(importlib.import_module("cuda")).pop("lang", None)  # `from cuda import lang` looks here first
    for name in cutile.MODULES:
        importlib.import_module(name)


@contextmanager
def inherited() -> Iterator[None]:
    """Extends the alias to the Python processes that this one starts, through a folder on their path."""
    from tilewright.interop import cutile

    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        for name, version in cutile.DISTRIBUTIONS.items():  # for a process that asks before it imports
            record = Path(folder, f"{name.replace('-', '_')}-{version}.dist-info")
            record.mkdir()
            (record / "METADATA").write_text(_metadata(name, version))
        Path(folder, "cuda").mkdir()
        for root in _ROOTS:
            Path(folder, "cuda", f"{root}.py").write_text(_FORWARDER)
        before = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, before] if before else [folder])
        sys.path.insert(0, folder)  # multiprocessing hands this on
        try:
            yield
        finally:
            with suppress(ValueError):
                sys.path.remove(folder)
            if before is None:
                os.environ.pop("PYTHONPATH", None)
            else:
                os.environ["PYTHONPATH"] = before


_FORWARDER = """\
import importlib, sys, tilewright
del sys.modules[__name__]
tilewright.install()
importlib.import_module(__name__)
"""


def _metadata(name: str, version: str) -> str:
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Tilewright, under this name\n"


def _is_covered(name: str) -> bool:
    return any(f"{name}.".startswith(f"cuda.{root}.") for root in _ROOTS)


class _Finder:
    """Finds and loads the aliases. An import gives whatever its loader leaves in `sys.modules`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_covered(name):
            return None
        from tilewright.interop import cutile

        if name not in _ALIASES and name not in cutile.MODULES:
            raise ModuleNotFoundError(f"{name} is internal to NVIDIA's package; Tilewright lacks it", name=name)
        return ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        from tilewright.interop import cutile

        if module.__name__ in _ALIASES:
            sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])
        else:
            vars(module).update(cutile.MODULES[module.__name__])

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[Any]:
        """Answers `importlib.metadata` when it asks for cuTile by name. A listing stays as it is."""
        from importlib.metadata import Distribution  # loaded by whoever asks

        from tilewright.interop import cutile

        class Alias(Distribution):
            def read_text(self, filename: str) -> str | None:
                return _metadata(name, cutile.DISTRIBUTIONS[name]) if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(cutile.__file__).parent / path

        name = re.sub(r"[-_.]+", "-", getattr(context, "name", None) or "").lower()
        if name in cutile.DISTRIBUTIONS:
            yield Alias()
