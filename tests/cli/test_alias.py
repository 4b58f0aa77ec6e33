"""What libraries ask of `cuda.tile` before they use it."""

import subprocess
import sys

import tilewright as ct

PROBES = """
import builtins, importlib.metadata, importlib.util, tilewright
tilewright.install()
import cuda.tile as ct
from cuda.lang.compilation import KernelSignature
from cuda.tile import *
from cuda.tile._cext import default_tile_context, get_compute_capability, get_driver_version
from cuda.tile._compile import _find_compiler_bin, get_sm_arch
from cuda.tile._datatype import is_integral
from cuda.tile._exception import TileCompilerError, TypeCheckingError, UnsupportedCallError
from cuda.tile._execution import TileDispatcher

tilewright.install()
assert importlib.import_module("cuda.tile") is ct and importlib.util.find_spec("cuda.tile.tune")
assert load is tilewright.load and ct.tune is tilewright.tune and not KernelSignature([]).parameters
assert TypeCheckingError is ct.TileTypeError and issubclass(ct.TileCompilerTimeoutError, TileCompilerError)
assert isinstance(ct.kernel(lambda: None), TileDispatcher) and is_integral(ct.int8) and _find_compiler_bin().path
default_tile_context.config.compiler_timeout_sec = 7
assert tilewright.core.settings.current().compiler_timeout == 7
default_tile_context.config.compiler_timeout_sec = None
assert default_tile_context.config.compiler_timeout_sec is None
builtins.print(ct.__version__, importlib.metadata.version("cuda_tile"), tilewright.__version__)
"""


def output_of(*args):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_probes_get_cutile_s_answers():
    assert output_of("-c", PROBES) == f"1.9.0 1.9.0 {ct.__version__}\n"


def test_a_child_process_can_ask_for_the_version_before_it_imports(tmp_path):
    child = "import importlib.metadata as m; print(m.version('cuda-tile'))"
    (tmp_path / "parent.py").write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    assert output_of("-m", "tilewright", "run", tmp_path / "parent.py") == "1.9.0\n"
