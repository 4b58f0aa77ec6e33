"""Times the examples on a Hopper GPU beside what each has to match. It needs PyTorch.

Both sides of a row must give the same result. They then run in alternating rounds, queued behind a
pause so that no launch's cost on the host is counted, and each side's median is shown.
"""

import functools
import statistics
from ctypes import c_int, c_void_p
from pathlib import Path

import torch
from cuda.bindings import driver
from histogram import add_histogram
from matmul import matmul
from nbody import accelerate
from reduction import add_sum
from transpose import transpose

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.cuda import nvrtc
from tilewright.core.target import Target

ROUNDS, REPEATS, PAUSE_CYCLES = 9, 5, 2_000_000
TILE = 2048

mish_cpp = cl.DeviceFunction(
    "__device__ float mish(float x) { return x * tanhf(x > 20 ? x : logf(1 + expf(x))); }", "mish", ct.float32
)


def mish_tile(x):
    return x * ct.tanh(ct.where(x > 20, x, ct.log(1 + ct.exp(x))))


def mish_thread(x):
    soft = x if x > 20 else cl.log(1 + cl.exp(x))
    return x * cl.tanh(soft)


def mapping(formula):
    @ct.kernel
    def kernel(x, out):
        ct.store(out, ct.bid(0), formula(ct.load(x, ct.bid(0), TILE)))

    return lambda x, out: ct.launch(None, (x.numel() // TILE,), kernel, (x, out))


def checked(status, *results):
    assert not status, status
    return results[0] if results else None


@functools.cache
def twins():
    """Compiled by the same NVRTC, with the same options."""
    compiled = nvrtc.compile(Path(__file__).with_name("twins.cu").read_text(), Target(90))
    return checked(*driver.cuModuleLoadData(compiled.cubin))


def twin(name, blocks, threads, *sizes):
    def launch(*tensors):
        function = checked(*driver.cuModuleGetFunction(twins(), name.encode()))
        values, types = (*(t.data_ptr() for t in tensors), *sizes), (c_void_p,) * len(tensors) + (c_int,) * len(sizes)
        checked(*driver.cuLaunchKernel(function, *(*blocks, 1, 1)[:3], *(*threads, 1, 1)[:3], 0, 0, (values, types), 0))

    return launch


def rows():
    """The name, the peer's name, the inputs, a zeroed output, and the two functions of those."""

    def ours(example):
        return lambda *tensors: example(None, *tensors)

    side = 8192
    peer = twin("transpose", (side // 32, side // 32), (32, 8), side, side)
    yield "transpose 8192²", "C++", [torch.randn(side, side)], torch.zeros(side, side), ours(transpose), peer
    size = 1 << 26
    peer = twin("reduction", (1024,), (256,), size)
    yield "sum of 2²⁶", "C++", [torch.rand(size)], torch.zeros(1), ours(add_sum), peer
    data, counts = torch.randint(256, (size,), dtype=torch.uint8), torch.zeros(256, dtype=torch.int32)
    yield "histogram of 2²⁶", "C++", [data], counts, ours(add_histogram), twin("histogram", (1024,), (256,), size)
    count = 65536
    peer = twin("nbody", (count // 128,), (128,), count)
    yield "n-body of 65,536", "C++", [torch.rand(count, 4)], torch.zeros(count, 3), ours(accelerate), peer
    for side in (4096, 8192):
        a, b, out = (torch.randn(side, side, dtype=torch.bfloat16) for _ in range(3))
        yield f"matmul {side}³", "cuBLAS", [a, b], out.zero_(), ours(matmul), lambda a, b, out: torch.mm(a, b, out=out)
    for name, function in (("Python", mish_thread), ("CUDA C++", mish_cpp)):
        per_element = mapping(lambda x, function=function: cl.per_element(function, x))
        yield f"mish in {name}", "tile code", [torch.randn(size)], torch.zeros(size), per_element, mapping(mish_tile)


def microseconds(function, *tensors):
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(PAUSE_CYCLES)
    start.record()
    for _ in range(REPEATS):
        function(*tensors)
    stop.record()
    stop.synchronize()
    return 1000 * start.elapsed_time(stop) / REPEATS


def main():
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}\n{'':20}{'µs':>10}{'peer µs':>10}{'speed':>8}  peer")
    for name, peer_name, inputs, out, *functions in rows():
        results = [out.clone() for _ in functions]
        for function, result in zip(functions, results):
            function(*inputs, result)
        tolerance = 1e-2 if out.dtype is torch.bfloat16 else 1e-4 * out.is_floating_point()
        if not torch.allclose(*results, rtol=tolerance, atol=tolerance * results[1].abs().max().item() / 10):
            print(f"{name:20}the results differ", flush=True)
            continue
        rounds = [[microseconds(function, *inputs, out) for function in functions] for _ in range(ROUNDS)]
        own, peer = map(statistics.median, zip(*rounds))
        print(f"{name:20}{own:10.1f}{peer:10.1f}{peer / own:8.3f}  {peer_name}", flush=True)


if __name__ == "__main__":
    main()
