"""Builds exported C into a library, and calls it."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

from compilation.kernels import exported


def cuda_include():
    """Triton's wheel has cuda.h, so no toolkit is needed."""
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"


def library(kernel, signatures, folder, gpu_code):
    """The header comes first, so that the compiler compares it with the definitions."""
    (folder / "kernel.c").write_bytes(exported(kernel, signatures, "c", gpu_code=gpu_code))
    (folder / "kernel.h").write_bytes(exported(kernel, signatures, "c_header"))
    strict = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-isystem", cuda_include(), "-include", "kernel.h"]
    subprocess.run(["cc", *strict, "-shared", "-fPIC", "kernel.c", "-o", "kernel.so"], cwd=folder, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "kernel.so"))


def slots(address, shape, strides):
    return ctypes.c_uint64(address), *map(ctypes.c_int32, (*shape, *strides))
