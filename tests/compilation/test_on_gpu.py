"""Exported kernels, run."""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compilation.kernels import (
    FIRST_ROWS,
    PRODUCT,
    ROWS,
    ZERO,
    array,
    exported,
    matmul,
    matmul_of_first_rows,
    scale,
    scaling,
    signature,
)
from compilation.launchers import library, slots

import tilewright as ct
from tilewright.backends.cuda import driver
from tilewright.backends.tileir import assembler

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def slots_of(*tensors):
    return [slot for tensor in tensors for slot in slots(tensor.data_ptr(), tensor.shape, tensor.stride())]


def function_of(image, symbol):
    return driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", image + b"\0"), symbol.encode())


def launch_as_cutile_does(image, symbol, grid, arguments):
    start(function_of(image, symbol), grid, arguments, is_ours=b"tileir" not in image)
    driver.synchronize(0)


def start(function, grid, arguments, stream=0, is_ours=True):
    threads = 1
    if driver.device().target.capability < 90 and is_ours:
        most = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        threads = driver.call("cuFuncGetAttribute", most, function)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    driver.call("cuLaunchKernel", function, *grid, threads, 1, 1, 0, stream, ctypes.addressof(pointers), 0)


def operands(torch, k=336):
    a, b = (torch.randint(-3, 4, shape, device="cuda").half() for shape in ((400, 336), (336, 272)))
    return a[:, :k], b[:k], torch.full((400, 272), float("nan"), device="cuda")


@pytest.mark.parametrize("output_format", ["cubin", "ptx"])
def test_an_elementwise_kernel(torch, output_format):
    x, out = torch.arange(1000.0, device="cuda"), torch.zeros(1000, device="cuda")
    image = exported(scale, [scaling(64), scaling(256)], output_format, gpu_code=driver.device().target.name)
    launch_as_cutile_does(image, "scale_256", (4, 1, 1), [*slots_of(x, out), ctypes.c_float(3)])
    assert torch.equal(out, 3 * x)


@pytest.mark.parametrize("backend", ["cuda", "tileir"])
def test_a_cubin_that_multiplies(torch, backend):
    if backend == "tileir" and not assembler.find():
        pytest.skip("needs tileiras")
    a, b, out = operands(torch)
    with ct.backend(backend):
        cubin = exported(matmul, [PRODUCT], "cubin", gpu_code=driver.device().target.name)
    launch_as_cutile_does(cubin, "product", (4, 3, 1), slots_of(a, b, out))
    assert torch.equal(out.double(), a.double() @ b.double())


@ct.kernel
def multiply_and_add(a, b, out, start):
    """Loads and stores one array. `start` makes `b` a slice."""
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((128, 128), ct.float32)
    b, dtype = b.slice(0, start, b.shape[0]), ct.tfloat32 if a.dtype == ct.float32 else a.dtype
    for k in range(6):
        left, right = ct.load(a, (i, k), (128, 64), padding_mode=ZERO), ct.load(b, (k, j), (64, 128), padding_mode=ZERO)
        total = ct.mma(left.astype(dtype), right.astype(dtype), total)
    ct.store(out, (i, j), total + ct.load(out, (i, j), (128, 128)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_launch_of_a_cubin_makes_maps_of_its_own_arrays(torch, dtype):
    arrays = [array(getattr(ct, each), 2, shape_divisible_by=16, **ROWS) for each in (dtype, dtype, "float32")]
    scalar = ct.compilation.ScalarConstraint(ct.int32)
    cubin = exported(
        multiply_and_add, [signature(*arrays, scalar, symbol="f")], "cubin", gpu_code=driver.device().target.name
    )
    function, streams, launches = function_of(cubin, "f"), [torch.cuda.Stream() for _ in range(4)], []
    for m, k in [(400, 336), (0, 64), (4096, 0), (16, 16), (8192, 320)] * 20:
        a, b = (
            torch.randint(-2, 3, shape, device="cuda").to(getattr(torch, dtype)) for shape in ((m, 336), (16 + k, 528))
        )
        launches.append((a[:, :k], b, torch.ones(m, 528, device="cuda")))
    torch.cuda.synchronize()
    for (a, b, out), stream in zip(launches, itertools.cycle(streams)):
        start(function, (len(a) // 128 + 1, 5, 1), [*slots_of(a, b, out), ctypes.c_int32(16)], stream.cuda_stream)
    torch.cuda.synchronize()
    assert all(torch.equal(out.double(), a.double() @ b[16:].double() + 1) for a, b, out in launches)


def test_a_cubin_stores_nothing_to_an_empty_slice(torch):
    cubin = exported(matmul_of_first_rows, [FIRST_ROWS], "cubin", gpu_code=driver.device().target.name)
    for rows, column in (5, 1), (0, 0), (0, 1):
        a, b, out = operands(torch)
        scalars = map(ctypes.c_int32, (rows, column))
        launch_as_cutile_does(cubin, "first_rows", (1, 1, 1), [*slots_of(a, b, out), *scalars])
        assert torch.equal(out[:rows, 128:256].double(), a[:rows, :64].double() @ b[:64, :128].double())
        assert (~out.isnan()).sum() == rows * 128


def test_a_c_launcher_with_and_without_tma(torch, tmp_path):
    product = library(matmul, [PRODUCT], tmp_path, driver.device().target.name).product
    for k in 336, 0:
        a, b, out = operands(torch, k)
        assert product(None, 4, 3, 1, *slots_of(a, b, out)) == 0
        assert torch.equal(out.double(), a.double() @ b.double())


def test_the_c_program(tmp_path):
    if not shutil.which("nvcc") or not shutil.which("make"):
        pytest.skip("needs nvcc and make")
    shutil.copytree(Path(__file__).parents[2] / "examples/c_program", tmp_path, dirs_exist_ok=True)
    command = ["make", f"ARCH={driver.device().target.name}", f"PYTHON={sys.executable}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "\n0 of 196000 elements are wrong" in result.stdout, result.stdout + result.stderr
