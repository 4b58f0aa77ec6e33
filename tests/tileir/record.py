"""Rewrites cutile.jsonl.xz with the bytecode that NVIDIA's `cuda-tile` exports for the conformance cases.

    PYTHONPATH=tests python tests/tileir/record.py

The cases take the versions of the format in turn. A case that is too new for its turn gets the newest.
"""

import importlib.metadata
import io
import json
import lzma
from pathlib import Path

import cuda.tile
from tileir.cases import VALID, arguments_of

from tilewright.cli.doctor.conformance import kernel_of
from tilewright.compilation import CallingConvention, KernelSignature


def export(case, version):
    ours = KernelSignature.from_kernel_args(kernel_of(case), arguments_of(case), CallingConvention.cutile_python_v3())
    _, theirs = cuda.tile.compilation.demangle_kernel_name(ours.symbol)
    options = {"output_format": "tileir_bytecode", "gpu_code": "sm_90", "bytecode_version": version}
    for debug_info in "line", "none":  # the second if the lines would name the folder that cuTile is installed in
        file = io.BytesIO()
        cuda.tile.compilation.export_kernel(
            kernel_of(case, "cuda.tile"), [theirs], file, debug_info=debug_info, **options
        )
        if cuda.tile.__path__[0].encode() not in file.getvalue():
            break
    return file.getvalue()


with lzma.open(Path(__file__).with_name("cutile.jsonl.xz"), "wt") as lines:
    print(json.dumps({"version": 1, "cuda-tile": importlib.metadata.version("cuda-tile")}), file=lines)
    for number, case in enumerate(VALID):
        try:
            bytecode = export(case, f"13.{1 + number % 5}")
        except cuda.tile.TileUnsupportedFeatureError:
            bytecode = export(case, "13.5")
        print(json.dumps([case["name"], bytecode.hex()]), file=lines)
