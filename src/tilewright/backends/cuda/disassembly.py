"""A cubin's machine code as text, if NVIDIA's disassembler is installed."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

_BUNDLED = {"nvidia": "cu13/bin", "triton": "backends/nvidia/bin"}
"""The Python packages that may bring the disassembler, and where."""
_MOST_SECONDS = 60


def disassembler() -> str | None:
    """The path of `nvdisasm`: on PATH, under CUDA_HOME or CUDA_PATH, or in a package. None is imported."""
    folders = os.get_exec_path()
    folders += [f"{os.environ[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    for package, inside in _BUNDLED.items():
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            continue
        folders += [f"{root}/{inside}" for root in (spec and spec.submodule_search_locations) or ()]
    return shutil.which("nvdisasm", path=os.pathsep.join(folders))


def sass(cubin: bytes) -> str:
    """With comments that name the Python lines. It is empty without a disassembler that can read this cubin."""
    program = disassembler()
    if not program or not cubin:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [program, "--print-code", "--print-line-info", str(path)]
        try:
            return subprocess.run(command, capture_output=True, text=True, timeout=_MOST_SECONDS, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return ""


def spilling_lines(text: str) -> Counter[tuple[str, int]]:
    """For each file and line, how many of its instructions store to local memory or load from it.

    >>> spilling_lines('//## File "a.py", line 7\\n /*0010*/ STL [R1], R4 ;\\n /*0020*/ @P0 LDL.64 R4, [R1] ;')
    Counter({('a.py', 7): 2})
    """
    found: Counter[tuple[str, int]] = Counter()
    place = None
    for line in text.splitlines():
        if marker := re.search(r'//## File "(.*?)", line (\d+)', line):
            place = marker[1], int(marker[2])
        elif place and re.search(r"\s(STL|LDL)\b", line):
            found[place] += 1
    return found
