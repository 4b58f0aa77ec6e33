import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"

CLIENT = """\
import multiprocessing, subprocess, sys
import cuda.tile as ct
import cuda.other
from cuda import tile
from cuda.tile import RoundingMode, jax
from cuda.tile.compilation import export_kernel
from cuda.tile._datatype import float8_e4m3fn
from cuda.tile._exception import TileError
from cuda.tile._numeric_semantics import PaddingMode
from cuda.tile._stub import pack_to_bytes
from cuda.tile.tune import exhaustive_search

def report():
    print(ct.__name__, tile is ct, exhaustive_search is ct.tune.exhaustive_search, *sys.argv[1:], flush=True)

if __name__ == "__main__":
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", "import cuda.tile as ct; print(ct.__name__)"])
    subprocess.run([sys.executable, "-c", "import cuda.lang as cl; print(cl.__name__)"])
    sys.exit(3)
"""


def python(*args, path=None):
    search = os.pathsep.join([str(path), *sys.path] if path else sys.path)
    environment = os.environ | {"PYTHONPATH": search}
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, env=environment)


def test_run_outranks_an_installed_cutile_in_child_processes_too(tmp_path):
    (tmp_path / "site/cuda/tile").mkdir(parents=True)
    (tmp_path / "site/cuda/tile/__init__.py").write_text("raise SystemExit('the other package')")
    (tmp_path / "site/cuda/other.py").write_text("")
    (tmp_path / "client.py").write_text(CLIENT)
    done = python("-m", "tilewright", "run", tmp_path / "client.py", "-m", "--help", path=tmp_path / "site")
    expected = ["tilewright True True -m --help"] * 2 + ["tilewright", "tilewright.simt"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert done.returncode == 3


def test_run_shows_the_programs_own_traceback(tmp_path):
    (tmp_path / "client.py").write_text("import cuda.tile.runtime")
    done = python("-m", "tilewright", "run", tmp_path / "client.py")
    assert done.returncode == 1 and "client.py" in done.stderr.splitlines()[1]
    assert "Tilewright lacks it" in done.stderr


@pytest.mark.parametrize("name", ["vector_add", "fused_gelu", "softmax", "matmul", "flash_attention"])
def test_examples(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out


def test_demo_tells_right_from_wrong(capsys, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "interp")
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.count(" ok") == 5
    monkeypatch.setattr("tilewright.cli.examples.softmax.softmax", lambda *args: None)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_explain_a_program_or_one_kernel():
    pytest.importorskip("cuda.bindings")
    example = EXAMPLES / "softmax.py"
    done = python("-m", "tilewright", "explain", "--arch", "sm_80", example)
    assert "softmax_kernel, for sm_80" in done.stdout, done.stderr
    arguments = "float16[64,1000]", "f16[64, 1000]", "1024"
    done = python("-m", "tilewright", "explain", "--stage", "ptx", f"{example}:softmax_kernel", *arguments)
    assert ".entry" in done.stdout, done.stderr


def test_explain_a_kernel_in_a_package(tmp_path):
    (package := tmp_path / "layers").mkdir()
    (package / "sizes.py").write_text("TILE = 64")
    (package / "fill.py").write_text(
        "import tilewright as ct\nfrom .sizes import TILE\n"
        "@ct.kernel\ndef fill(x):\n    ct.store(x, 0, ct.ones(TILE, x.dtype))\n"
    )
    command = "-m", "tilewright", "explain", "--stage", "gpu_ir", f"{package}/fill.py:fill", "f32[64]"
    assert "its folder has no __init__.py" in python(*command).stderr
    (package / "__init__.py").touch()
    assert "f32[64]" in python(*command).stdout


def test_usage_errors_have_no_traceback(capsys):
    assert main(["run", "absent.py"]) == 2
    assert capsys.readouterr().err == "tilewright: there is no file absent.py\n"


def test_doctor_finds_a_bad_setting(monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "fpga")
    assert main(["doctor"]) == 1
    assert "no back end called 'fpga'" in capsys.readouterr().out


def test_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cpu")
    runpy.run_path(str(EXAMPLES / "vector_add.py"), run_name="__main__")
    for action, text in (("log", "add_kernel: cpu"), ("clear", "Removed 1 entry"), ("size", "0 entries")):
        assert main(["cache", action]) == 0
        assert text in capsys.readouterr().out


def test_a_reader_that_leaves_early_ends_the_command_quietly():
    command = [sys.executable, "-m", "tilewright", "cache", "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
