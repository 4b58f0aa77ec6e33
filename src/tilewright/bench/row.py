"""One workload, and the ways of running it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Candidates = Iterable[tuple[str, Callable[[], Any]]]


@dataclass
class Config:
    """A launch of a kernel from `kernels`. Its name begins with its module's, unless that is `classic`."""

    kernel: str
    grid: tuple[int, ...]
    arrays: tuple
    constants: tuple
    hints: dict = field(default_factory=dict)
    extended: bool = False  # whether it needs more than cuTile has, such as a side that is no power of two

    def __str__(self) -> str:
        hints = (f"{name}={value}" for name, value in self.hints.items())
        return " ".join([self.kernel.rpartition(".")[2], *map(str, self.constants), *hints])


@dataclass
class Row:
    out: torch.Tensor | None  # where the candidates write; if None, they return their result
    expected: Any  # a tensor or a sequence of them, or a function that gives that
    tolerance: float  # on norm(result - expected) / norm(expected)
    unit: str
    work: float  # in the unit's numerator
    configs: list[Config]
    library: Mapping[str, Callable[[], Any]]
    triton: Candidates = ()
    operation: Callable[[], Any] | None = None  # a call into Tilewright, in place of configs
    zeroed: torch.Tensor | None = None  # before each launch of a config, and on the clock
    sums_atomically: bool = False  # so that the last bits may differ from run to run
    twin: "Row | None" = None  # the same work in the spelling that is fastest

    def reference(self) -> list[torch.Tensor]:
        if callable(self.expected):
            self.expected = self.expected()
        return as_list(self.expected)


class Trial(NamedTuple):
    """What differs between the configs of one kernel."""

    grid: tuple[int, ...]
    constants: tuple
    hints: Mapping[str, int] = {}
    extended: bool = False


def workload(
    kernel: str,
    arguments: tuple,
    trials: Iterable[Trial],
    out: torch.Tensor,
    expected: Callable[[], torch.Tensor],
    work: tuple[str, float],
    library: Mapping[str, Callable[[], Any]] | None = None,
    tolerance: float = 8e-3,
    **more: Any,
) -> Row:
    """A row whose configs all launch one kernel on the same arguments. The default tolerance suits bfloat16."""
    configs = [
        Config(kernel, grid, arguments, constants, dict(hints), extended) for grid, constants, hints, extended in trials
    ]
    return Row(out, expected, tolerance, *work, configs, library or {}, **more)


def as_list(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def moved(*tensors: torch.Tensor) -> tuple[str, float]:
    return "GB/s", sum(tensor.nbytes for tensor in tensors) / 1e9


def flops(count: float) -> tuple[str, float]:
    return "TFLOP/s", count / 1e12
