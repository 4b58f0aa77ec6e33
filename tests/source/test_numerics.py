"""Printed kernels compute what `ir.numerics` says."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sampling import sample
from source import host, sweeps

from tilewright.backends.cuda import nvrtc, source
from tilewright.core.dtypes import bfloat16
from tilewright.core.target import Target


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    ("make", "dtype"), [*sample(sweeps.ALL, 2), (sweeps.long_movement, bfloat16)], ids=lambda each: each.__name__
)
def test_on_the_host(make, dtype, tmp_path):
    """The oldest target does the most in software."""
    sweep = make(dtype, 75)
    kernel = sweep.kernel()
    assert sweep.faults(host.run(source.emit(kernel), source.symbol(kernel), sweep.memory, tmp_path)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_on_the_device(capability):
    torch = pytest.importorskip("torch")
    from cuda.bindings import driver

    major, minor = torch.cuda.get_device_capability()
    device = Target(10 * major + minor)
    if capability > device.capability or (
        Target(capability).is_architecture_specific and capability != device.capability
    ):
        pytest.skip(f"{device.name} cannot run this path")
    made = [make(dtype, capability) for make, dtype in sweeps.ALL]
    kernels = [sweep.kernel() for sweep in made]
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda kernel: nvrtc.compile(source.emit(kernel), device).cubin, kernels))
    faults = []
    for sweep, kernel, cubin in zip(made, kernels, cubins):
        memory = torch.frombuffer(sweep.memory, dtype=torch.uint8).cuda()
        _, module = driver.cuModuleLoadData(cubin)
        _, function = driver.cuModuleGetFunction(module, source.symbol(kernel).encode())
        argument = np.uint64([memory.data_ptr()])
        pointers = np.uint64([argument.ctypes.data])
        (status,) = driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, pointers.ctypes.data, 0)
        assert not status, f"{kernel.name}: {status.name}"
        faults += sweep.faults(memory.cpu().numpy().tobytes())
    assert not faults, "\n".join([f"{len(faults)} checks failed", *faults[:: len(faults) // 60 + 1]])
