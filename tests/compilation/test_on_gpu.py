"""Exported kernels, run."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compilation.kernels import PRODUCT, exported, matmul, scale, scaling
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


def launch_as_cutile_does(image, symbol, grid, arguments):
    function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", image + b"\0"), symbol.encode())
    threads = 1
    if driver.device().target.capability < 90 and b"tileir" not in image:
        most = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        threads = driver.call("cuFuncGetAttribute", most, function)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    driver.call("cuLaunchKernel", function, *grid, threads, 1, 1, 0, 0, ctypes.addressof(pointers), 0)
    driver.synchronize(0)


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
