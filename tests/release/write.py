"""Wrote `files`, when run in this folder with Tilewright 0.1.0 on the path. No later version may write them again."""

import contextlib
import runpy
from pathlib import Path
from unittest import mock

import tilewright as ct
from tilewright import compilation
from tilewright.backends.cuda.compiler import compile_stages
from tilewright.cli import main
from tilewright.core.target import Target

assert ct.__version__ == "0.1.0"
FILES = Path("files")
kernels = runpy.run_path("kernels.py", run_name="release.kernels")

for name in ("matmul", "medley"):
    kernel, arguments = kernels[name], kernels[f"{name}_arguments"]()
    convention = compilation.CallingConvention.cutile_python_v1()
    signature = compilation.KernelSignature.from_kernel_args(kernel, arguments, convention, symbol=name)
    for format, suffix in {"tile_ir": "tile", "tileir_bytecode": "tileirbc", "c_header": "h"}.items():
        compilation.export_kernel(kernel, [signature], FILES / f"{name}.{suffix}", output_format=format)

function = compilation.ir.parse_function((FILES / "matmul.tile").read_text())
with contextlib.chdir("/"):  # NVRTC records the folder
    binary = compile_stages(function, Target(90)).binary()
(FILES / "matmul.twcu").write_bytes(binary.to_bytes())

with mock.patch("os.cpu_count", lambda: 2), mock.patch("platform.machine", lambda: "x86_64"):
    kernels["tuned_winner"](FILES)

main(["bench", "--suite", "cpu", "softmax", "--json", "files/bench.json", "--markdown", "files/bench.md"])
