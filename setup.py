"""Declares the native launch path, which is optional. Everything else is in pyproject.toml.

With TILEWRIGHT_PURE=1 it is left out, which gives one wheel for every system.
"""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("src/tilewright/runtime/fastpath")

native = Extension(
    "tilewright.runtime.fastpath._native",
    sources=[(FOLDER / "_native.c").as_posix()],
    depends=[header.as_posix() for header in FOLDER.glob("*.h")],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["/std:c11"] if sys.platform == "win32" else [],
    py_limited_api=True,
    optional=True,
)

is_unwanted = os.environ.get("TILEWRIGHT_PURE", "0") not in ("", "0")
has_no_gpu = sys.platform == "darwin"
has_no_stable_abi = sysconfig.get_config_var("Py_GIL_DISABLED")

if is_unwanted or has_no_gpu or has_no_stable_abi:
    setup()
else:
    setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
