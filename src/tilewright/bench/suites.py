"""The suites, by name. Reading this table needs no PyTorch."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Suite:
    module: str  # of this package, with the suite's `ROWS`
    on_gpu: bool = True
    beside_cutile: bool = False
    in_tfloat32: bool = False  # whether PyTorch multiplies float32 on tensor cores, as the suite's kernels do
    flushes_by_reading: bool = False  # so that no entrant pays for writing back the lines that the flush left dirty

    @property
    def rows(self) -> dict[str, Callable[[], Any]]:
        return importlib.import_module(f"{__package__}.{self.module}").ROWS


SUITES = {
    "gpu": Suite("gpu_rows", beside_cutile=True, in_tfloat32=True),
    "field": Suite("field", beside_cutile=True, flushes_by_reading=True),
    "pairs": Suite("pair_rows", flushes_by_reading=True),
    "exact": Suite("exact_rows"),
    "ops": Suite("ops_rows", in_tfloat32=True),
    "gradients": Suite("gradient_rows"),
    "simt": Suite("simt_rows"),
    "cpu": Suite("cpu_rows", on_gpu=False),
}
