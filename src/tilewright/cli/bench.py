"""Time kernels beside cuTile, Triton and the vendor's libraries.

Every result is checked before it is timed, and only ratios from one run mean anything. The suites:

  gpu   twenty workloads in plain cuTile, and the host's time to compile and launch (the row `host`)
  cpu   five of those kernels in float32, beside NumPy and PyTorch
  ops   tilewright.ops beside eager PyTorch, on the GPU
"""

import argparse
import contextlib
import importlib
import importlib.util
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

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
    parser.add_argument("--suite", choices=("gpu", "cpu", "ops"), help="by default gpu if there is one, else cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write them as a table")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw them as a chart")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show saved results instead of measuring")


def run(options: argparse.Namespace) -> int:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from tilewright.bench.report import OURS, Report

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
    return any(OURS in row["faults"] for row in report.rows.values())


def _measure(options: argparse.Namespace) -> "Report":
    if not importlib.util.find_spec("torch"):
        raise UsageError("the benchmark needs PyTorch, for its inputs and references: pip install torch")
    import torch
    from rich.console import Console
    from rich.progress import Progress

    from tilewright.bench import measure
    from tilewright.bench.report import Report

    suite = options.suite or ("gpu" if torch.cuda.is_available() else "cpu")
    on_gpu = suite != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise UsageError(f"the {suite} suite needs an NVIDIA GPU and a PyTorch that can use it; try --suite cpu")
    rows = importlib.import_module(f"tilewright.bench.{suite}_rows").ROWS
    names = _chosen(options.rows, [*["host"] * (suite == "gpu"), *rows])

    if not on_gpu:
        torch.set_num_threads(importlib.import_module("tilewright.backends.cpu.threads").wanted())
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    report = Report(torch.cuda.get_device_name() if on_gpu else f"{_processor()}, {torch.get_num_threads()} threads")
    report.versions = {"Tilewright": VERSION, "PyTorch": str(torch.__version__)}
    with _cold_caches(), Progress(console=Console(stderr=True), transient=True) as progress:
        implementations = {"tilewright": measure.load_kernels("tilewright")}
        if suite == "gpu" and (version := _version("cuda-tile")):
            implementations["cuda.tile"], report.versions["cuTile"] = measure.load_kernels("cuda.tile"), version
        if suite == "gpu" and (version := _version("triton")):
            report.versions["Triton"] = version
        task = progress.add_task("", total=len(names))
        for done, name in enumerate(names):
            progress.update(task, description=f"{name:20}", completed=done)
            if name == "host":
                report.host = {who: measure.host_costs(who) for who in implementations}
            else:
                report.rows[name] = measure.measure(rows[name](), implementations, on_gpu)
                progress.console.print(report.summary(name), markup=False, highlight=False)
            if options.json:
                report.save(options.json)
    return report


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
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(error) from None
