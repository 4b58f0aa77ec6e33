"""Launching a row's configs under some implementation of cuTile, and checking what they give."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tilewright.bench.row import Config, Row, as_list

_copies = itertools.count()


class Kernels:
    """A fresh copy of the package `kernels`, with the module named `implementation` as its `ct`."""

    def __init__(self, implementation: str) -> None:
        self.ct: ModuleType = importlib.import_module(implementation)
        self.is_ours = implementation == "tilewright"
        self._name = f"{__package__}.kernels_{next(_copies)}"
        spec = importlib.util.spec_from_file_location(self._name, Path(__file__).with_name("kernels") / "__init__.py")
        assert spec and spec.loader
        sys.modules[self._name] = package = importlib.util.module_from_spec(spec)
        vars(package)["ct"] = self.ct
        spec.loader.exec_module(package)

    def __getitem__(self, name: str) -> Any:
        module, _, kernel = name.rpartition(".")
        return getattr(importlib.import_module(f"{self._name}.{module or 'classic'}"), kernel)

    def candidates(self, row: Row) -> list[tuple[str, Callable[[], Any]]]:
        if row.operation:
            return [("ops", row.operation)] if self.is_ours else []
        return [(str(config), self._bind(row, config)) for config in row.configs if self.is_ours or not config.extended]

    def _bind(self, row: Row, config: Config) -> Callable[[], None]:
        kernel, arguments = self[config.kernel].replace_hints(**config.hints), config.arrays + config.constants
        stream = torch.cuda.current_stream() if row.out is not None and row.out.is_cuda else None

        def launch() -> None:
            if row.zeroed is not None:
                row.zeroed.zero_()
            self.ct.launch(stream, config.grid, kernel, arguments)

        return launch


def results(row: Row, call: Callable[[], Any]) -> list[torch.Tensor]:
    """Makes the call, on an output that is first spoilt so that nothing is left of an earlier one."""
    if row.out is None:
        return as_list(call())
    row.out.fill_(float("nan") if row.out.is_floating_point() else -1)
    call()
    return [row.out]


def check(row: Row, found: list[torch.Tensor]) -> None:
    for got, wanted in zip(found, row.reference(), strict=True):
        wanted = wanted.double()
        error = ((got.double() - wanted).norm() / wanted.norm()).item()
        if not error <= row.tolerance:
            raise ArithmeticError(f"wrong result, with a relative error of {error:.2g}")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:200]}"
