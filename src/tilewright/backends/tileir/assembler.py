"""Finding and running `tileiras`, NVIDIA's compiler of Tile IR, which needs no GPU."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright.backends.tileir.bytecode.model import Version
from tilewright.backends.tileir.bytecode.tables import VERSIONS
from tilewright.core import settings, system
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.jobs.tasks import Task

INSTALL = "pip install 'tilewright[tileir]'"
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")


def find() -> Path | None:
    """The program from its wheel, else from the PATH, else from a CUDA toolkit."""
    wheels = [os.path.join(folder, "nvidia", "cu13", "bin") for folder in sys.path]
    toolkits = [
        os.path.join(root, "bin") for root in (*map(os.environ.get, _TOOLKIT_VARIABLES), "/usr/local/cuda") if root
    ]
    found = shutil.which("tileiras", path=os.pathsep.join([*wheels, *os.get_exec_path(), *toolkits]))
    return Path(found).resolve() if found else None


def program() -> Path:
    if found := find():
        return found
    raise TileUnsupportedFeatureError(f"the tileir back end needs NVIDIA's tileiras: {INSTALL}")


def release() -> Version:
    """The CUDA release that `tileiras` belongs to."""
    return _release(program())


@functools.cache
def _release(path: Path) -> Version:
    text = _run(path, "--version")
    if not (match := re.search(r"release (\d+)\.(\d+)", text)):
        raise TileCompilerExecutionError(f"{path} does not say which release it is:\n{text.strip()}")
    return int(match[1]), int(match[2])


def bytecode_version() -> Version:
    """The newest that we write and that `tileiras`, if it is installed, reads."""
    return min(release(), VERSIONS[-1]) if find() else VERSIONS[-1]


def assemble(bytecode: bytes, target: Target, opt_level: int = 3, debug: bool = False) -> bytes:
    """A cubin, with line tables if the bytecode has locations. Code to `debug` is not optimised."""
    options = ("-O0", "--device-debug") if debug else (f"-O{opt_level}", "--lineinfo")
    with tempfile.TemporaryDirectory(prefix="tilewright-", dir=settings.current().temp_dir) as folder:
        source, cubin = Path(folder, "kernel.tileirbc"), Path(folder, "kernel.cubin")
        source.write_bytes(bytecode)
        _run(program(), f"--gpu-name={target.name}", *options, "-o", cubin, source)
        return cubin.read_bytes()


def _run(path: Path, *args: str | Path) -> str:
    environment = dict(os.environ)
    if shutil.which("ptxas", path=path.parent):  # else it takes ptxas and NVVM from another toolkit, and fails
        environment = {name: value for name, value in environment.items() if name not in _TOOLKIT_VARIABLES}
        environment["PATH"] = os.pathsep.join([str(path.parent), *os.get_exec_path()])
    try:
        process = system.ProcessTree(
            [path, *args], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
        )
    except OSError as error:
        raise TileCompilerExecutionError(f"{path} could not be started: {error}") from None
    with process:
        try:
            output, complaints = Task(process.communicate).result()
        finally:
            process.kill()  # with its ptxas, after Ctrl-C or a time limit
    if process.returncode:
        raise TileCompilerExecutionError(f"tileiras failed with status {process.returncode}:\n{complaints.strip()}")
    return output
