"""Measures the rates and latencies from which `gpu/estimate/cards.py` is filled in. It needs a Hopper GPU.

    python -m tilewright.bench.card

Each probe is timed at two sizes, and the difference counts, so that the cost of launching drops out.
"""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np

from tilewright.backends.cuda import driver, memory, nvrtc
from tilewright.backends.cuda.driver import call
from tilewright.core.target import Target
from tilewright.tune.timing import Stopwatch, gpu_stopwatch

DATA_BYTES = 2 << 30
OPERANDS = 7 << 28  # as in card.cuh
LARGE_SHARED = 200 << 10  # so that a block has its multiprocessor to itself
IN_L2, IN_MEMORY = 8 << 20, 1 << 30


@dataclass(frozen=True)
class Probe:
    """A statement that `blocks` run with the count `n`. Without `blocks`, `n` is also their number."""

    name: str
    statement: str
    n: int
    blocks: int | None
    threads: int
    work: float = 0
    """What each unit of `n` does. The probe gives that for each cycle or, without any, its cycles for each `steps`."""
    steps: float = 1
    shared_bytes: int = 0

    def compile(self, target: Target) -> bytes:
        header = resources.files(__package__).joinpath("card.cuh").read_text()
        kernel = f"__launch_bounds__({self.threads}) probe(char* data, int n) {{ {self.statement}; }}"
        return nvrtc.compile(f'{header}\nextern "C" __global__ void {kernel}', target, minimal=False).cubin


FORMULAS = {
    "float": {
        "fma": "fmaf(x, y, y)",
        "max": "larger(x, y)",
        "to bfloat16": "narrowed(x)",
        "from int32": "(float)__float_as_int(x)",
        "exp2": "exp2_approx(x)",
        "div": "y / x",
        "sqrt": "sqrtf(x)",
        "rsqrt": "rsqrtf(x)",
        "exp": "expf(-x)",
        "log": "logf(x + y)",
        "tanh": "tanhf(x)",
        "erf": "erff(x)",
        "sin": "sinf(x)",
        "pow": "powf(y, -x)",
    },
    "double": {"fma": "fma(x, y, y)", "div": "y / x", "exp": "exp(-x)"},
    "int": {"mul": "x * x + y", "div": "(x + 1000) / y", "div by a constant": "(x + 1000) / 7"},
    "long long": {"mul": "x * x + y", "div": "(x + 1000) / y"},
}


def probes(multiprocessors: int) -> Iterator[Probe]:
    """Rates within a multiprocessor are for one of them, and those of L2 and memory for the card."""
    everywhere = multiprocessors
    for type, formulas in FORMULAS.items():
        for name, formula in formulas.items():
            statement = f"ARITHMETIC({type}, {formula})"
            yield Probe(f"{type} {name}: issue slots", statement, 100, everywhere, 1024, steps=32 * 1024 / 128)

    yield Probe("blocks that start: cycles", "", 100 * everywhere, None, 128, steps=1 / everywhere)
    yield Probe("a block's turnover: cycles", "", 20 * everywhere, None, 384, 0, 1 / everywhere, LARGE_SHARED)
    yield Probe("shuffle and add: cycles", "shuffles(data, n)", 100, 1, 32, steps=32)
    for threads in (128, 512):
        yield Probe(f"exchange among {threads}: cycles", "exchanges(data, n)", 50, 1, threads, 0, 32, 8192)
    yield Probe("shared loads: bytes", "shared_loads(data, n)", 50, everywhere, 1024, 32 * 1024 * 16, 1, 32768)
    for apart in (4, 32, 128):
        statement = f"cached_loads(data, n, {apart})"
        yield Probe(f"a warp's load from L1, {apart} bytes apart: cycles", statement, 20, everywhere, 1024, steps=1024)
    yield from _tensor_cores(everywhere)
    yield from _memory(everywhere)


def _tensor_cores(everywhere: int) -> Iterator[Probe]:
    """Each runs for about as long as a large matmul does, so that the limit on power shows."""

    def wgmma(columns: int, depth: int, types: str, pending: int = 1) -> str:
        count = columns // 2
        sums = ", ".join(f"%{i}" for i in range(count))
        flags = "1, 1, 1, 0, 0" if "bf16" in types else "1, 1, 1"
        text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{types} {{{sums}}}, %{count}, %{count + 1}"
        outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
        return f'WGMMA({columns}, {pending}, asm volatile("{text}, {flags};" : {outputs} : "l"(a), "l"(b)))'

    kinds = [(256, 32, "e4m3.e4m3"), (256, 8, "tf32.tf32"), *((n, 16, "bf16.bf16") for n in (256, 128, 64, 16))]
    for columns, depth, types in kinds:
        name, flops = f"wgmma {types} of {columns} columns: flops", 2 * 128 * columns * 4 * depth
        yield Probe(name, wgmma(columns, depth, types), 128000 // columns, everywhere, 256, flops, 1, LARGE_SHARED)
    statement, flops = wgmma(256, 16, "bf16.bf16"), 2 * 128 * 256 * 64
    yield Probe("the first of bf16, fed from L2: flops", statement, 500, everywhere, 288, flops, 1, LARGE_SHARED)
    statement = wgmma(64, 16, "bf16.bf16", pending=0)
    yield Probe("four wgmmas of 32 cycles, and their wait: cycles", statement, 500, 1, 128, shared_bytes=LARGE_SHARED)

    for shape, depth, types in (("m16n8k16", 16, "f32.bf16.bf16.f32"), ("m16n8k8", 8, "f64.f64.f64.f64")):
        operands = 'double, "d", double' if "f64" in types else 'float, "f", u32'
        constraint = '"d"' if "f64" in types else '"r"'
        instruction = f'"mma.sync.aligned.{shape}.row.col.{types}"'
        statement = f'MMA({instruction}, {operands}, "{{%4, %5, %6, %7}}", "{{%8, %9}}", {constraint})'
        yield Probe(f"mma.sync {types}: flops", statement, 1000, everywhere, 512, 16 * 8 * 2 * 16 * 8 * depth)


def _memory(everywhere: int) -> Iterator[Probe]:
    yield Probe("memory, read: bytes", "stream(data, false)", 32768, None, 128, 8192)
    yield Probe("memory, copied: bytes", "stream(data, true)", 32768, None, 128, 2 * 8192)
    yield Probe("stores to halves of sectors: sectors", "partial_stores(data)", 16384, None, 128, 512)
    yield Probe("a load from L2: cycles", "chase(data, n, 1 << 15)", 1000, 1, 1)
    yield Probe("a load from memory: cycles", f"chase(data, n, {IN_MEMORY})", 1000, 1, 1)

    def bulk(name: str, blocks: int, stages: int, size: int, sharing: int, span: int) -> Probe:
        statement = f"bulk_loads(data, n, {stages}, {size}, {sharing}, {span})"
        return Probe(name, statement, 200, blocks, 1, blocks * size * name.endswith("bytes"), 1, LARGE_SHARED)

    yield bulk("a small bulk copy from L2: cycles", 1, 1, 1024, 1, 1 << 15)
    yield bulk("L2 to one multiprocessor: bytes", 1, 8, 16384, 1, 1 << 20)
    for sharing in (1, 4, 16):
        yield bulk(f"L2, with {sharing} reading the same: bytes", everywhere, 8, 16384, sharing, IN_L2)
    for span in (16, 32, 64):
        yield bulk(f"reading {span} MiB again and again: bytes", everywhere, 8, 16384, 1, span << 20)
    for stages in (1, 2, 4, 8):
        yield bulk(f"memory, with {stages} copies of 8 KiB under way: bytes", everywhere, stages, 8192, 1, IN_MEMORY)

    threads = everywhere * 1024
    writes = {
        "stores to L2: bytes": ("__stcg((float4*)in_l2(data, i, 4), float4{})", 16 * threads),
        "atomic additions: bytes": ("atomicAdd(in_l2(data, i, 1), 0.0f)", 4 * threads),
        "atomic additions of vectors: bytes": ("add_vector(in_l2(data, i, 4))", 16 * threads),
        "atomic additions, each to a sector of its own: sectors": ("atomicAdd(in_l2(data, i, 8), 0.0f)", threads),
    }
    for name, (statement, work) in writes.items():
        yield Probe(name, f"LOOP {statement}", 100, everywhere, 1024, work)
    yield Probe("atomic additions to one address: cycles", "LOOP atomicAdd((float*)data, 0.0f)", 100, 128, 1, steps=128)


def _launcher(probe: Probe, cubin: bytes, data: int, n: int) -> Callable[[], object]:
    function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), b"probe")
    most_shared = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, most_shared, probe.shared_bytes)
    shape = probe.blocks or n, 1, 1, probe.threads, 1, 1
    arguments = (data, n), (ctypes.c_void_p, ctypes.c_int)
    return lambda: call("cuLaunchKernel", function, *shape, probe.shared_bytes, 0, arguments, 0)


def _microseconds(stopwatch: Stopwatch, probe: Probe, cubin: bytes, data: int) -> float:
    """For each unit of `n`."""
    sizes = {"once": probe.n, "twice": 2 * probe.n}
    times = stopwatch.medians({name: _launcher(probe, cubin, data, n) for name, n in sizes.items()})
    return (times["twice"] - times["once"]) / probe.n


def main() -> None:
    device = driver.device()
    listed = list(probes(device.multiprocessors))
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda probe: probe.compile(device.target), listed))
    with gpu_stopwatch(0) as thorough:
        stopwatch = replace(thorough, rounds=2, runs=3)
        clock = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
        megahertz = call("cuDeviceGetAttribute", clock, call("cuCtxGetDevice")) / 1e3
        data = int(call("cuMemAlloc", DATA_BYTES))
        call("cuMemsetD8", data, 0, DATA_BYTES)
        normal = np.random.default_rng(0).standard_normal(IN_L2 // 2, np.float32)
        memory.copy_to_device(data + OPERANDS, (normal.view(np.uint32) >> 16).astype(np.uint16).tobytes(), IN_L2)
        print(f"{device.name}: {device.multiprocessors} multiprocessors. Cycles are those of {megahertz:.0f} MHz.")
        nothing = Probe("", "", 1, 1, 32)
        empty = _launcher(nothing, nothing.compile(device.target), data, 1)
        print(f"{stopwatch.medians({'': empty})['']:10.2f}  an empty launch: microseconds")
        for probe, cubin in zip(listed, cubins):
            cycles = _microseconds(stopwatch, probe, cubin, data) * megahertz
            figure = probe.work / cycles if probe.work else cycles / probe.steps
            print(f"{figure:10.2f}  {probe.name}{' a cycle' * bool(probe.work)}", flush=True)


if __name__ == "__main__":
    main()
