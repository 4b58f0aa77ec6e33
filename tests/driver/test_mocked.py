"""Runs the `mocked_*.py` tests, in a process whose libcuda is `mock_libcuda.c`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("tests", sorted(HERE.glob("mocked_*.py")), ids=lambda path: path.stem)
def test_against_the_mock_driver(tests, tmp_path):
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    build = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1", HERE / "mock_libcuda.c"]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEWRIGHT_")}
    for name, first in ("LD_LIBRARY_PATH", tmp_path), ("PYTHONPATH", HERE):
        environment[name] = os.pathsep.join(filter(None, [str(first), environment.get(name)]))
    environment["TILEWRIGHT_CACHE_DIR"] = str(tmp_path / "cache")
    plugins = "-p", "mock_driver", "-p", "mock_compiler"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", *plugins, tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
