"""Makes `import cuda.tile` give Tilewright."""

import importlib
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = "cuda.tile"
_ON_IMPORT = {
    "cuda.tile": "tilewright",
    "cuda.tile._by_target": "tilewright.lang.annotations",
    "cuda.tile._datatype": "tilewright.core.dtypes",
    "cuda.tile._exception": "tilewright.core.errors",
    "cuda.tile._memory_model": "tilewright.core.modes",
    "cuda.tile._numeric_semantics": "tilewright.core.modes",
    "cuda.tile._stub": "tilewright",
}
_ALIASES = _ON_IMPORT | {f"cuda.tile.{name}": f"tilewright.{name}" for name in ("compilation", "jax", "tune")}


def install() -> None:
    """Makes `import cuda.tile` give Tilewright in this process, even if NVIDIA's package is installed.

    Call it before anything imports `cuda.tile`. It changes no file, and leaves the rest of the
    `cuda` namespace, such as `cuda.bindings`, as it is.

    >>> ct.install()
    >>> import cuda.tile
    >>> cuda.tile.launch is ct.launch
    True
    """
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if sys.modules.get(_ROOT) not in (None, sys.modules["tilewright"]):
        warnings.warn("cuda.tile was imported before install(); earlier imports keep NVIDIA's", stacklevel=2)
    for name in [name for name in sys.modules if _is_covered(name)]:
        del sys.modules[name]
    if "cuda" not in sys.modules and importlib.util.find_spec("cuda") is None:
        sys.modules["cuda"] = importlib.util.module_from_spec(ModuleSpec("cuda", None, is_package=True))
    for name in _ON_IMPORT:
        importlib.import_module(name)


@contextmanager
def inherited() -> Iterator[None]:
    """Extends the alias to the Python processes that this one starts, through a folder on their path."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "cuda").mkdir()
        Path(folder, "cuda", "tile.py").write_text(_FORWARDER)
        before = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, before] if before else [folder])
        sys.path.insert(0, folder)  # multiprocessing hands this on
        try:
            yield
        finally:
            if before is None:
                os.environ.pop("PYTHONPATH", None)
            else:
                os.environ["PYTHONPATH"] = before


_FORWARDER = """\
import sys, tilewright
del sys.modules[__name__]
tilewright.install()
"""


def _is_covered(name: str) -> bool:
    return f"{name}.".startswith(f"{_ROOT}.")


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
