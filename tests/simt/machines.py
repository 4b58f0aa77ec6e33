"""Runs a test's kernels in the simulator, where NVRTC must also accept them, and on a GPU."""

import importlib.util
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.cuda import driver
from tilewright.core.target import Feature

EXAMPLES = Path(__file__).parents[2] / "examples" / "simt"
BF16 = ml_dtypes.bfloat16


class Simulator:
    is_gpu = False

    def call(self, function, *args):
        with ct.backend("sim"):
            function(*args)

    def launch(self, blocks, threads, kernel, *args, **options):
        self.call(lambda *args: cl.launch(None, blocks, threads, kernel, args, **options), *args)
        if not self.is_gpu:
            cluster = options.get("block_in_cluster_count")
            compiled = cl.compile_simt(kernel, [args], thread_count=threads, block_in_cluster_count=cluster)
            assert compiled.cubin and not compiled.diagnostics

    def launch_tiles(self, grid, kernel, *args):
        self.call(lambda *args: ct.launch(None, grid, kernel, args), *args)
        if not self.is_gpu:
            assert ".entry" in ct.explain(kernel, args, gpu_code="sm_90").ptx


class Gpu(Simulator):
    """NumPy's arrays go there and back."""

    is_gpu = True

    def call(self, function, *args):
        import torch

        copies = []

        def moved(value):
            if isinstance(value, list | tuple):
                return type(value)(map(moved, value))
            if not isinstance(value, np.ndarray):
                return value
            host = torch.from_numpy(value.view(np.int16)).view(torch.bfloat16) if value.dtype == BF16 else None
            host = torch.from_numpy(value) if host is None else host
            copies.append((host, host.cuda()))
            return copies[-1][1]

        function(*moved(args))
        for host, device in copies:
            host.copy_(device)


@pytest.fixture(params=[Simulator, pytest.param(Gpu, marks=pytest.mark.gpu)], ids=["sim", "gpu"])
def machine(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_WATCHDOG", "1")
    return request.param()


@pytest.fixture
def hopper(machine):
    if machine.is_gpu and not driver.device().target.has(Feature.WGMMA):
        pytest.skip("needs sm_90")
    return machine


def example(name):
    spec = importlib.util.spec_from_file_location(f"simt_example_{name}", EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


@contextmanager
def refused(kind, text, line):
    """The error must say `text`, and point at the source line that has `line` in it."""
    with pytest.raises(kind, match=text) as caught:
        yield
    assert line in caught.value.loc.excerpt()
