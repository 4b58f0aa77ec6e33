"""Checks and times the entrants of a row.

Every candidate is checked against a result of higher precision, on an output that is filled with
NaN. Each entrant's fastest right one is then timed in rounds that alternate between the entrants.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch

from tilewright.bench.report import OURS, TWIN
from tilewright.bench.row import Candidates, Row
from tilewright.bench.running import Kernels, check, describe, results
from tilewright.bench.suites import Suite
from tilewright.tune.timing import FLUSH_BYTES, Call, Stopwatch, gpu_stopwatch, host_stopwatch


def stopwatch_for(suite: Suite) -> AbstractContextManager[Stopwatch]:
    if not suite.on_gpu:
        return nullcontext(host_stopwatch())
    stream = torch.cuda.current_stream()
    if suite.flushes_by_reading:
        return gpu_stopwatch(stream, torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda").max)
    return gpu_stopwatch(stream)


def measure(row: Row, implementations: dict[str, Kernels], stopwatch: Stopwatch) -> dict:
    """A row of a Report."""
    entrants: dict[str, Candidates] = {name: kernels.candidates(row) for name, kernels in implementations.items()}
    if row.twin:
        entrants[TWIN] = implementations[OURS].candidates(row.twin)
    if row.out is not None and row.out.is_cuda:
        with ThreadPoolExecutor(8) as pool:  # compiles side by side; failures show again below
            for candidates in entrants.values():
                for _, call in candidates:
                    pool.submit(call)
    entrants |= {"triton": row.triton, "library": row.library.items()}
    rows = {name: row.twin if row.twin and name == TWIN else row for name in entrants}

    labels: dict[str, str] = {}
    calls: dict[str, Call] = {}
    faults: dict[str, list[str]] = {}
    for name, candidates in entrants.items():
        timed = []
        for label, call in candidates:
            try:
                found = results(rows[name], call)
                if name != "library":
                    check(rows[name], found)
                timed.append((statistics.median(stopwatch.microseconds(call)), label, call))
            except Exception as error:
                faults.setdefault(name, []).append(f"{label}: {describe(error)}")
        if timed:
            _, labels[name], calls[name] = min(timed, key=lambda entry: entry[0])

    rates = {name: 1e6 * rows[name].work / microseconds for name, microseconds in stopwatch.medians(calls).items()}
    return {"unit": row.unit, "rate": rates, "config": labels, "faults": faults}


def host_costs(implementation: str) -> dict[str, float]:
    """The host's time for first launches, with an empty disk cache and with a full one, and for a later launch."""
    kernels, again = Kernels(implementation), Kernels(implementation)
    x, stream, costs = torch.ones(4096, 4096, device="cuda").half(), torch.cuda.current_stream(), {}
    y, out, q = x.clone(), x.clone(), x.view(8, 16, 1024, 128)
    vectors, tiles = (x[0], y[0], out[0]), (128, 128, 64)
    kernels.ct.launch(stream, (8,), kernels["add"], (*vectors, 256))  # loads the compiler
    firsts = {
        "add": ((8,), (*vectors, 512)),
        "matmul": ((1024,), (x, y, out, *tiles)),
        "attention": ((8, 16, 8), (q, y.view_as(q), q.clone(), out.view_as(q), 0.1, 128, 128, 128, True)),
    }
    for module, step in (kernels, "compile"), (again, "reload"):
        for name, (grid, args) in firsts.items():
            torch.cuda.synchronize()
            kernel, start = module[name], time.perf_counter()
            module.ct.launch(stream, grid, kernel, args)
            costs[f"{step}_{name}_ms"] = 1e3 * (time.perf_counter() - start)
    for name, args in ("add", (*vectors, 512)), ("matmul", (x[:128, :64], y[:64, :128], out[:128, :128], *tiles)):
        kernel, batches = kernels[name], []
        for _ in range(21):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                kernels.ct.launch(stream, (1,), kernel, args)
            batches.append((time.perf_counter() - start) / 200)
        costs[f"launch_{name}_us"] = 1e6 * statistics.median(batches)
    return costs
