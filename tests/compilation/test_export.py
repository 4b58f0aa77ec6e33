"""What `export_kernel` writes, as far as that can be told without a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compilation.kernels import (
    FIRST_ROWS,
    PRODUCT,
    ROWS,
    array,
    exported,
    matmul,
    matmul_of_first_rows,
    scale,
    scaling,
    signature,
)

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.tileir.bytecode import decode
from tilewright.compilation import ScalarConstraint, export_kernel, ir, load_kernels

TESTS = Path(__file__).parents[1]


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings")


@pytest.mark.parametrize("output_format", ["tileir_bytecode", "tile_ir"])
@pytest.mark.parametrize("facts", [{}, {"stride_lower_bound_incl": None}, {"index_dtype": ct.int64}])
def test_an_export_runs_again(output_format, facts):
    kernel = load_kernels(exported(scale, [scaling(**facts)], output_format))["scale_256"]
    x, out = np.arange(600, dtype=np.float32)[:: -2 if None in facts.values() else 2], np.zeros(300, np.float32)
    with ct.backend("check"):
        ct.launch(None, (2,), kernel, (x, out, 0.5))
    np.testing.assert_array_equal(out, x / 2)


def test_symbols_are_mangled_unless_given(tmp_path):
    path = tmp_path / "scale.tileirbc"
    export_kernel(scale, [scaling(64), scaling(128).with_symbol(None)], path, output_format="tileir_bytecode")
    assert list(load_kernels(path)) == ["scale_64", "scale_Kt3_A1f32_1l0_A1f32_1l0_Sf32_I128"]


@pytest.mark.parametrize(("debug_info", "has_lines"), [("line", True), ("none", False)])
def test_source_lines(debug_info, has_lines):
    assert (b"kernels.py" in exported(scale, [scaling()], "tileir_bytecode", debug_info=debug_info)) == has_lines


@pytest.mark.parametrize(("gpu_code", "occupancy"), [(None, 1), ("sm_90", 4)])
def test_hints_follow_the_gpu(gpu_code, occupancy):
    hinted = scale.replace_hints(occupancy=ct.ByTarget(sm_90=4, default=1))
    module = decode(exported(hinted, [scaling()], "tileir_bytecode", gpu_code=gpu_code, bytecode_version="13.3"))
    assert module.version == (13, 3) and module.entries[0].hints["default"]["occupancy"].bits == occupancy


def test_a_chain_of_alias_groups_is_one_class():
    @ct.kernel
    def idle(*arrays): ...

    arrays = [array(ct.int8, 1, alias_groups=list(groups)) for groups in ("", "a", "b", "ab")]
    function = ir.parse_function(exported(idle, [signature(*arrays)], "tile_ir").decode())
    assert [parameter.spec.alias_group for parameter in function.parameters] == [None, 1, 1, 1]


def test_ptx_has_only_the_documented_parameters_and_states_its_block(nvrtc):
    ptx = exported(matmul, [PRODUCT], "ptx", gpu_code="sm_90").decode()
    parameters = re.findall(r"\.param \.[bu](\d+)", re.search(r"\.entry product\([^)]*", ptx)[0])
    assert parameters == ["64", "32", "32", "32", "32"] * 3
    assert ".blocksareclusters" in ptx and "wgmma" in ptx and not re.search(r"\.extern \.shared", ptx)
    assert "tensormap.cp_fenceproxy" in ptx and "cp.async.bulk.tensor" in ptx


def test_no_map_gets_an_extent_of_zero_and_no_grid_is_miscounted():
    source = exported(matmul_of_first_rows, [FIRST_ROWS], "cuda", gpu_code="sm_90").decode()
    assert re.search(r"is_empty = out_shape0.* \|\| rows\w* == 0", source)
    assert "gridDim.z > 2147483647) __trap();" in source


BACKWARDS = {"stride_lower_bound_incl": None}


@pytest.mark.parametrize("facts", [{"index_dtype": ct.int64}, BACKWARDS, BACKWARDS | {"stride_constant": (-64, 1)}])
def test_arrays_that_a_map_might_not_describe_are_read_without_tma(facts):
    arrays = [array(dtype, 2, **ROWS | facts) for dtype in (ct.float16, ct.float16, ct.float32)]
    assert b"TensorMap" not in exported(matmul, [signature(*arrays)], "cuda", gpu_code="sm_90")


@pytest.mark.parametrize("gpu_code", ["sm_80", "sm_120"])
def test_cubins_for_other_gpus_fit_in_static_shared_memory(nvrtc, gpu_code):
    cubin = exported(matmul, [PRODUCT], "cubin", gpu_code=gpu_code)
    assert cubin.startswith(b"\x7fELF") and b".nv.shared.product\0" in cubin


def test_cuda_source_holds_every_signature(nvrtc):
    from tilewright.backends.cuda.nvrtc import compile
    from tilewright.core.target import Target

    source = exported(scale, [scaling(64), scaling(1024)], "cuda", gpu_code="sm_90").decode()
    assert "export format 1" in source.splitlines()[0]
    assert sorted(re.findall(r"\.entry (\w+)", compile(source, Target(90)).ptx)) == ["scale_1024", "scale_64"]


def test_signatures_share_the_cuda_cpp_that_they_call(nvrtc):
    count = cl.DeviceFunction("__device__ int count(int bits) { return __popc(bits); }", "count", returns=ct.int32)

    @ct.kernel
    def ones(x, TILE: ct.Constant[int]):
        ct.store(x, 0, cl.per_element(count, ct.load(x, 0, TILE)))

    signatures = [signature(array(ct.int32, 1), tile, symbol=f"ones_{tile}") for tile in (32, 64)]
    _, *entries = exported(ones, signatures, "ptx", gpu_code="sm_90").decode().split(".entry ")
    assert len(entries) == 2 and all("popc.b32" in entry for entry in entries)


@pytest.mark.parametrize("symbol", ["exp", "u32"])
def test_a_symbol_that_cuda_has_taken_is_named(nvrtc, symbol):
    with pytest.raises(ValueError, match=f"the symbol '{symbol}' is taken in CUDA C"):
        exported(scale, [scaling().with_symbol(symbol)], "cubin", gpu_code="sm_90")


def test_c_launchers_against_the_mock_driver(nvrtc, tmp_path):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    pytest.importorskip("triton")  # for its copy of cuda.h
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, TESTS / "driver/mock_libcuda.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEWRIGHT_")}
    environment |= {"LD_LIBRARY_PATH": str(tmp_path), "TILEWRIGHT_CACHE_DIR": str(tmp_path)}
    environment["MOCK_DRIVER"] = str(tmp_path / "libcuda.so.1")
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS / "driver"), *sys.path])
    tests = Path(__file__).with_name("mocked_launchers.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "mock_driver", tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


VECTOR, FLOAT = array(ct.float32, 1), ScalarConstraint(ct.float32)


@pytest.mark.parametrize(
    ("signatures", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one signature"),
        (scaling(), {}, TypeError, "a list of KernelSignature"),
        ([scaling()] * 2, {}, ValueError, "2 kernels have the symbol scale_256"),
        ([signature(VECTOR)], {}, ValueError, "takes 4 arguments, but the signature has 1"),
        ([signature(VECTOR, VECTOR, FLOAT, FLOAT)], {}, TypeError, "`TILE` of kernel scale is annotated as a constant"),
        ([scaling(0)], {}, ct.TileError, "kernels.py:"),
        ([scaling()], {"output_format": "elf"}, ValueError, "must be one of cubin,"),
        ([scaling()], {"output_format": "cubin"}, ValueError, "needs a gpu_code"),
        ([scaling()], {"bytecode_version": "14.1"}, ValueError, "must be one of 13.1,"),
        ([scaling()], {"bytecode_version": "13.1"}, ct.TileUnsupportedFeatureError, "give a gpu_code"),
        ([scaling().with_symbol("a b")], {"output_format": "c_header"}, ValueError, "not a C identifier"),
        ([scaling().with_symbol("double")], {"output_format": "c_header"}, ValueError, "not a C identifier"),
    ],
)
def test_a_refusal_leaves_the_file_as_it_was(signatures, options, error, message, tmp_path):
    (path := tmp_path / "old").write_text("precious")
    with pytest.raises(error, match=re.escape(message)):
        export_kernel(scale, signatures, path, **{"output_format": "tileir_bytecode"} | options)
    assert path.read_text() == "precious"
