"""Time kernels beside cuTile, Triton and the vendor's libraries, or soak them for races.

Every result is checked before it is timed, and only ratios from one run mean anything. The suites:

  gpu     twenty workloads in plain cuTile, and the host's time to compile and launch (the row `host`)
  field   49 kernels of the kinds that people write because no library has them
  pairs   kernels in spellings that are easy to lose a fast path on, each beside its fast twin
  exact   matmuls of whole numbers in many shapes of tile, which must be right to the bit
  ops     tilewright.ops beside eager PyTorch
  gradients  backward kernels that are derived, beside cuDNN, cuBLAS and the library's hand-written ones
  simt    the SIMT examples of a checkout
  cpu     five of the first suite's kernels in float32, beside NumPy and PyTorch

With --soak nothing is timed. Every configuration runs many times on a busy GPU, and must always give the same result.
"""

import argparse
import contextlib
import importlib
import importlib.util
import math
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.bench.suites import SUITES
from tilewright.cli import UsageError
from tilewright.core import VERSION

if TYPE_CHECKING:
    from tilewright.bench.report import Report


def __getattr__(name: str) -> object:
    """`kernels` is the classic suite's."""
    if name == "kernels":
        return importlib.import_module("tilewright.bench.kernels.classic")
    raise AttributeError(name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="PREFIX", help="only the rows whose names start so")
    parser.add_argument(
        "--suite", choices=SUITES, help="by default gpu if there is one, else cpu; to soak, all for a GPU"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write them as a table")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw them as a chart")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show saved results instead of measuring")
    parser.add_argument("--soak", action="store_true", help="look for races instead of measuring")
    parser.add_argument("--seconds", type=float, default=0.3, help="to soak each configuration (default: 0.3)")
    parser.add_argument("--jobs", type=int, default=4, help="processes that soak side by side (default: 4)")


def run(options: argparse.Namespace) -> int:
    if options.soak:
        return _soak(options)
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from tilewright.bench.report import OURS, TWIN, Report

    for path in filter(None, (options.json, options.markdown, options.svg)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write to {path}")
    with _as_usage_error():
        report = options.load and Report.load(options.load)
    if report and options.rows:
        names = _chosen(options.rows, [*["host"] * bool(report.host), *report.rows])
        report.rows = {name: row for name, row in report.rows.items() if name in names}
        report.host = report.host if "host" in names else {}
    report = report or _measure(options)
    console = Console(markup=False, highlight=False)
    for heading, *lines in report.tables():
        columns = (Column(text, justify="left" if n < 2 else "right") for n, text in enumerate(heading))
        table = Table(*columns, title=report.device, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
        for line in lines:
            table.add_row(*line)
        table.width = console.measure(table, options=console.options.update_width(1000)).maximum
        console.print(table, crop=False)
        console.line()
    for fault in report.faults():
        console.print(fault)
    with _as_usage_error():
        if options.json and options.load:
            report.save(options.json)
        for path, render in (options.markdown, report.markdown), (options.svg, report.chart):
            if path:
                path.write_text(render(), encoding="utf-8")
    return any(row["faults"].keys() & {OURS, TWIN} for row in report.rows.values())


def _has_gpu() -> bool:
    if not importlib.util.find_spec("torch"):
        raise UsageError("the benchmark needs PyTorch, for its inputs and references: pip install torch")
    import torch

    return torch.cuda.is_available()


def _rows_of(suite: str) -> list[str]:
    if not _has_gpu() and SUITES[suite].on_gpu:
        raise UsageError(f"the {suite} suite needs an NVIDIA GPU and a PyTorch that can use it; try --suite cpu")
    if not SUITES[suite].rows:
        raise UsageError(f"the {suite} suite runs the examples of a checkout, and this Tilewright is not in one")
    return list(SUITES[suite].rows)


def _measure(options: argparse.Namespace) -> "Report":
    suite_name = options.suite or ("gpu" if _has_gpu() else "cpu")
    suite, names = SUITES[suite_name], _chosen(options.rows, [*["host"] * (suite_name == "gpu"), *_rows_of(suite_name)])

    import torch
    from rich.console import Console
    from rich.progress import Progress

    from tilewright.bench import measure
    from tilewright.bench.report import CUTILE, OURS, Report
    from tilewright.bench.running import Kernels

    if not suite.on_gpu:
        torch.set_num_threads(importlib.import_module("tilewright.backends.cpu.threads").wanted())
    torch.manual_seed(0)
    report = Report(
        torch.cuda.get_device_name() if suite.on_gpu else f"{_processor()}, {torch.get_num_threads()} threads"
    )
    report.versions = {"Tilewright": VERSION, "PyTorch": str(torch.__version__)}
    progress = Progress(console=Console(stderr=True), transient=True)
    with _cold_caches(), _tfloat32(suite.in_tfloat32), progress, measure.stopwatch_for(suite) as stopwatch:
        implementations = {OURS: Kernels(OURS)}
        if suite.beside_cutile and (version := _version("cuda-tile")):
            implementations[CUTILE], report.versions["cuTile"] = Kernels(CUTILE), version
        if suite_name == "gpu" and (version := _version("triton")):
            report.versions["Triton"] = version
        task = progress.add_task("", total=len(names))
        for done, name in enumerate(names):
            progress.update(task, description=f"{name:20}", completed=done)
            if name == "host":
                report.host = {who: measure.host_costs(who) for who in implementations}
            else:
                report.rows[name] = measure.measure(suite.rows[name](), implementations, stopwatch)
                progress.console.print(report.summary(name), markup=False, highlight=False)
            if options.json:
                report.save(options.json)
    return report


def _soak(options: argparse.Namespace) -> int:
    if options.json or options.markdown or options.svg or options.load:
        raise UsageError("--soak times nothing, so it has no results to save or to load")
    if options.jobs < 1 or not 0 <= options.seconds < math.inf:
        raise UsageError("--jobs must be at least 1, and --seconds a time from 0 up")
    suites = [options.suite] if options.suite else [name for name, suite in SUITES.items() if suite.on_gpu]
    if not options.suite and _has_gpu() and not SUITES["simt"].rows:
        suites.remove("simt")
        print("The SIMT examples are left out, since only a checkout has them.")
    offered = [(suite, name) for suite in suites for name in _rows_of(suite)]
    names = _chosen(options.rows, list(dict.fromkeys(name for _, name in offered)))

    from tilewright.bench.soak import soak

    everything = []
    for suite, name, outcomes in soak([row for row in offered if row[1] in names], options.seconds, options.jobs):
        everything += outcomes
        faults = [f"\n  FAULT {outcome.label}: {outcome.fault}" for outcome in outcomes if outcome.fault]
        print(f"{suite:7}{name:26}{sum(outcome.runs for outcome in outcomes):6} runs", *faults, flush=True)
    count = sum(bool(outcome.fault) for outcome in everything)
    print(f"{count} faults in {len(everything)} configurations and {sum(each.runs for each in everything)} runs")
    return bool(count)


def _chosen(prefixes: list[str], offered: list[str]) -> list[str]:
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in offered):
            raise UsageError(f"no row starts with {prefix}; the rows are {', '.join(offered)}")
    return [name for name in offered if name.startswith(tuple(prefixes) or "")]


def _version(distribution: str) -> str | None:
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return platform.machine()


@contextlib.contextmanager
def _cold_caches() -> Iterator[None]:
    from unittest.mock import patch

    with tempfile.TemporaryDirectory() as empty:
        caches = {"TILEWRIGHT_CACHE_DIR": f"{empty}/tilewright", "CUDA_TILE_CACHE_DIR": f"{empty}/cutile"}
        with patch.dict(os.environ, caches):
            yield


@contextlib.contextmanager
def _tfloat32(is_allowed: bool) -> Iterator[None]:
    """PyTorch's setting holds for the whole process, and `tilewright.ops` follows it too."""
    import torch

    matmul = torch.backends.cuda.matmul
    earlier, matmul.allow_tf32 = matmul.allow_tf32, is_allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = earlier


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(error) from None
