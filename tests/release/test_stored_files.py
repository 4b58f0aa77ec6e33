"""What users stored with Tilewright 0.1.0 opens whole. That release itself wrote `files`, through `write.py`."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from release import kernels

import tilewright as ct
from tilewright import compilation
from tilewright.backends.cuda.binary import Binary
from tilewright.cli import main
from tilewright.tune import autotuning

FILES = Path(__file__).with_name("files")
EXPORTED = ["matmul", "medley"]


def arguments_of(name):
    return getattr(kernels, f"{name}_arguments")()


def slots_of(argument):
    """Bytecode has no arrays, so it takes their addresses, extents and strides."""
    if not isinstance(argument, np.ndarray):
        return [argument]
    return [argument, *argument.shape, *(stride // argument.itemsize for stride in argument.strides)]


@pytest.mark.parametrize("name", EXPORTED)
def test_ir_text_loses_nothing(name):
    text = (FILES / f"{name}.tile").read_text()
    assert compilation.ir.format_function(compilation.ir.parse_function(text), locations=True) == text


@pytest.mark.parametrize("backend", ["interp", "sim"])
@pytest.mark.parametrize("suffix", ["tile", "tileirbc"])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_computes_what_its_source_does(name, suffix, backend):
    expected, found = arguments_of(name), arguments_of(name)
    with ct.backend("interp"):
        ct.launch(None, (1,), getattr(kernels, name), expected)

    loaded = compilation.load_kernels(FILES / f"{name}.{suffix}")[name]
    passed = found if suffix == "tile" else [slot for argument in found for slot in slots_of(argument)]
    with ct.backend(backend):
        ct.launch(None, (1,), loaded, passed)
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("name", EXPORTED)
def test_a_c_header_still_declares_the_launcher(name):
    kernel, convention = getattr(kernels, name), compilation.CallingConvention.cutile_python_v1()
    signature = compilation.KernelSignature.from_kernel_args(kernel, arguments_of(name), convention, symbol=name)
    compilation.export_kernel(kernel, [signature], header := io.BytesIO(), output_format="c_header")
    assert header.getvalue().decode().replace(ct.__version__, "0.1.0") == (FILES / f"{name}.h").read_text()


def test_a_stored_cuda_kernel_keeps_its_code_and_its_launch():
    data = (FILES / "matmul.twcu").read_bytes()
    binary = Binary.from_bytes(data)
    assert binary.cubin.startswith(b"\x7fELF") and b"wgmma" in binary.ptx and data.endswith(binary.cubin + binary.ptx)
    assert (binary.symbol, binary.target.name, len(binary.arguments)) == ("matmul_kernel", "sm_90", 18)
    assert (binary.threads, binary.shared_bytes, binary.cluster, binary.persistent) == (256, 73840, 2, True)
    maps = [(each.dtype, each.base.index, each.box, each.swizzle) for each in binary.tensor_maps]
    assert maps == [(ct.uint32, 10, (32, 16), 128), (ct.float16, 0, (32, 32), 64), (ct.float16, 5, (64, 16), 128)]


def test_a_tuning_result_spares_the_search(monkeypatch, tmp_path):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(autotuning, "exhaustive_search", lambda *args, **options: pytest.fail("it searched again"))
    (stored,) = FILES.glob("indirect-*.json")
    shutil.copy(stored, tmp_path)
    assert kernels.tuned_winner(tmp_path) == json.loads(stored.read_text())["winner"]


def test_benchmark_results_give_the_same_table(tmp_path):
    assert not main(["bench", "--load", str(FILES / "bench.json"), "--markdown", str(tmp_path / "table.md")])
    assert (tmp_path / "table.md").read_text() == (FILES / "bench.md").read_text()
