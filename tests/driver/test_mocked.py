"""Runs the `mocked_*.py` tests, in a process whose libcuda is `mock_libcuda.c`."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def library(tmp_path):
    """The mock driver. For an emulated system it has been cross-compiled, and MOCK_DRIVER names it."""
    pytest.importorskip("cuda.bindings")
    if built := os.environ.get("MOCK_DRIVER"):
        return Path(built)
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    build = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1", HERE / "mock_libcuda.c"]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], check=True)
    return tmp_path / "libcuda.so.1"


@pytest.mark.parametrize("tests", sorted(HERE.glob("mocked_*.py")), ids=lambda path: path.stem)
def test_against_the_mock_driver(tests, library, tmp_path):
    for module in "torch", "jax":
        if re.search(rf'import {module}|importorskip\("{module}', tests.read_text()) and not find_spec(module):
            pytest.skip(f"needs {module}")
    run(tests, library, tmp_path)


def test_the_build_for_the_stable_abi(library, tmp_path, monkeypatch):
    """Wheels have it. Anything outside that ABI is undeclared there, and so fails to compile."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    monkeypatch.setenv("CC", "cc -DPy_LIMITED_API=0x030B0000 -Werror=implicit-function-declaration")
    (tmp_path / "uninstalled.py").write_text("import sys; sys.modules['tilewright.runtime.fastpath._native'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_PLUGINS", "uninstalled")
    run(HERE / "mocked_native.py", library, tmp_path)
    assert list((tmp_path / "cache" / "native").iterdir())


def run(tests, library, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEWRIGHT_")}
    for name, first in ("LD_LIBRARY_PATH", library.parent), ("PYTHONPATH", HERE):
        environment[name] = os.pathsep.join(filter(None, [str(first), environment.get(name)]))
    environment["TILEWRIGHT_CACHE_DIR"] = str(tmp_path / "cache")
    environment["MOCK_DRIVER"] = str(library)
    plugins = "-p", "mock_driver", "-p", "mock_compiler"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", *plugins, tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
