"""Checks and times the entrants of a row.

Every candidate is checked against a result of higher precision, on an output that is filled with
NaN. Each entrant's fastest right one is then timed in rounds that alternate between the entrants.
"""

import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilewright.bench.row import Candidates, Config, Row

_copies = itertools.count()


def load_kernels(implementation: str, module: str = "classic") -> ModuleType:
    """A fresh copy of a module of `kernels`, with the module named `implementation` as its `ct`."""
    name = f"{__package__}.kernels_{next(_copies)}"
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name("kernels") / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    vars(package)["ct"] = importlib.import_module(implementation)
    spec.loader.exec_module(package)
    return importlib.import_module(f"{name}.{module}")


def measure(row: Row, implementations: dict[str, ModuleType], on_gpu: bool) -> dict:
    clock: Callable[[Callable, int], list[float]] = _host_seconds
    if on_gpu:
        clock = partial(_gpu_seconds, pause=4_000_000 if row.operation else 0)
    rounds, repeats = (12, 5) if on_gpu and not row.operation else (5, 3)
    stream = torch.cuda.current_stream() if on_gpu else None
    entrants: dict[str, Candidates] = {
        name: [(str(config), _bind(kernels, config, stream)) for config in row.configs]
        for name, kernels in implementations.items()
    }
    if on_gpu:
        with ThreadPoolExecutor(8) as pool:  # compiles side by side; failures show again below
            for _, call in itertools.chain(*entrants.values()):
                pool.submit(call)
    if row.operation:
        entrants["tilewright"] = [("ops", row.operation)]
    entrants |= {"triton": row.triton, "library": row.library.items()}

    best, faults = {}, {}
    for name, candidates in entrants.items():
        timed, failed = [], []
        for label, call in candidates:
            try:
                _check(row, call, trusted=name == "library")
                timed.append((statistics.median(clock(call, repeats + 1)), label, call))
            except Exception as error:
                failed.append(f"{label}: {type(error).__name__}: {str(error).strip()[:200]}")
        if timed:
            best[name] = min(timed, key=lambda entry: entry[0])[1:]
        if failed:
            faults[name] = failed

    samples: dict[str, list[float]] = {name: [] for name in best}
    order = list(best)
    for _ in range(rounds):
        for name in order:
            time.sleep(0.02 if on_gpu else 0.2)  # for power throttling to pass, and idle threads to stop spinning
            samples[name] += clock(best[name][1], repeats)
        order = order[1:] + order[:1]
    return {
        "unit": row.unit,
        "rate": {name: row.work / statistics.median(seconds) for name, seconds in samples.items()},
        "config": {name: label for name, (label, _) in best.items()},
        "faults": faults,
    }


def host_costs(implementation: str) -> dict[str, float]:
    """The host's time for first launches, with an empty disk cache and with a full one, and for a later launch."""
    kernels, again = load_kernels(implementation), load_kernels(implementation)
    x, stream, costs = torch.ones(4096, 4096, device="cuda").half(), torch.cuda.current_stream(), {}
    y, out, q = x.clone(), x.clone(), x.view(8, 16, 1024, 128)
    vectors, tiles = (x[0], y[0], out[0]), (128, 128, 64)
    kernels.ct.launch(stream, (8,), kernels.add, (*vectors, 256))  # loads the compiler
    firsts = {
        "add": ((8,), (*vectors, 512)),
        "matmul": ((1024,), (x, y, out, *tiles)),
        "attention": ((8, 16, 8), (q, y.view_as(q), q.clone(), out.view_as(q), 0.1, 128, 128, 128, True)),
    }
    for module, step in (kernels, "compile"), (again, "reload"):
        for name, (grid, args) in firsts.items():
            torch.cuda.synchronize()
            (seconds,) = _host_seconds(partial(module.ct.launch, stream, grid, getattr(module, name), args), 1)
            costs[f"{step}_{name}_ms"] = 1e3 * seconds
    for name, args in ("add", (*vectors, 512)), ("matmul", (x[:128, :64], y[:64, :128], out[:128, :128], *tiles)):
        kernel, batches = getattr(kernels, name), []
        for _ in range(21):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                kernels.ct.launch(stream, (1,), kernel, args)
            batches.append((time.perf_counter() - start) / 200)
        costs[f"launch_{name}_us"] = 1e6 * statistics.median(batches)
    return costs


def _bind(kernels: ModuleType, config: Config, stream: Any) -> Callable[[], None]:
    kernel = getattr(kernels, config.kernel).replace_hints(**config.hints)
    return partial(kernels.ct.launch, stream, config.grid, kernel, config.arrays + config.constants)


def _check(row: Row, call: Callable[[], Any], trusted: bool) -> None:
    if row.out is not None:
        row.out.fill_(float("nan"))
    returned = call()
    if trusted:
        return
    actual, expected = returned if row.out is None else row.out, row.expected
    for got, wanted in [(actual, expected)] if torch.is_tensor(expected) else zip(actual, expected, strict=True):
        error = ((got.double() - wanted).norm() / wanted.double().norm()).item()
        if not error <= row.tolerance:
            raise ArithmeticError(f"wrong result, with a relative error of {error:.2g}")


def _gpu_seconds(call: Callable[[], Any], repeats: int, pause: int = 0) -> list[float]:
    """During a `pause` of that many cycles the host gets ahead, so that its own time does not count."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")  # larger than L2
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    for start, stop in events:
        flush.zero_()
        if pause:
            torch.cuda._sleep(pause)
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in events]


def _host_seconds(call: Callable[[], Any], repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds
