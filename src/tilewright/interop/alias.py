"""Makes `import cuda.tile` give Tilewright, and `import cuda.lang` its SIMT language."""

import importlib
import importlib.util
import os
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
_ON_IMPORT = {
    "cuda.tile": "tilewright",
    "cuda.tile._by_target": "tilewright.lang.annotations",
    "cuda.tile._datatype": "tilewright.core.dtypes",
    "cuda.tile._exception": "tilewright.core.errors",
    "cuda.tile._execution": "tilewright",
    "cuda.tile._memory_model": "tilewright.core.modes",
    "cuda.tile._numeric_semantics": "tilewright.core.modes",
    "cuda.tile._stub": "tilewright",
}
_ALIASES = _ON_IMPORT | {
    "cuda.lang": "tilewright.simt",
    "cuda.tile.compilation": "tilewright.compilation",
    "cuda.tile.jax": "tilewright.jax",
    "cuda.tile.tune": "tilewright.tune",
}


def install() -> None:
    """Makes `import cuda.tile` give Tilewright in this process, even if NVIDIA's package is installed.

    `cuda.lang` gives `tilewright.simt` likewise. Call it before anything imports either. It changes
    no file, and leaves the rest of the `cuda` namespace, such as `cuda.bindings`, as it is.

    >>> ct.install()
    >>> import cuda.tile
    >>> cuda.tile.launch is ct.launch
    True
    """
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if sys.modules.get("cuda.tile") not in (None, sys.modules["tilewright"]):
        warnings.warn("cuda.tile was imported before install(); earlier imports keep NVIDIA's", stacklevel=2)
    for name in [name for name in sys.modules if _is_covered(name)]:
        del sys.modules[name]
    if "cuda" not in sys.modules and importlib.util.find_spec("cuda") is None:
        sys.modules["cuda"] = importlib.util.module_from_spec(ModuleSpec("cuda", None, is_package=True))
    vars(importlib.import_module("cuda")).pop("lang", None)  # `from cuda import lang` looks here first
    for name in _ON_IMPORT:
        importlib.import_module(name)


@contextmanager
def inherited() -> Iterator[None]:
    """Extends the alias to the Python processes that this one starts, through a folder on their path."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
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


def _is_covered(name: str) -> bool:
    return any(f"{name}.".startswith(f"cuda.{root}.") for root in _ROOTS)


class _Finder:
    """Finds and loads the aliases. An import gives whatever its loader leaves in `sys.modules`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_covered(name):
            return None
        if name not in _ALIASES:
            raise ModuleNotFoundError(f"{name} is internal to NVIDIA's package; Tilewright lacks it", name=name)
        return ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])
