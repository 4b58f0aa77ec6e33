"""One workload, and the ways of running it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Candidates = Iterable[tuple[str, Callable[[], Any]]]


@dataclass
class Config:
    """A launch of a kernel from `kernels.py`."""

    kernel: str
    grid: tuple[int, ...]
    arrays: tuple
    constants: tuple
    hints: dict = field(default_factory=dict)

    def __str__(self) -> str:
        hints = (f"{name}={value}" for name, value in self.hints.items())
        return " ".join([self.kernel, *map(str, self.constants), *hints])


@dataclass
class Row:
    out: torch.Tensor | None  # where the candidates write; if None, they return their result
    expected: Any  # a tensor, or a sequence of them
    tolerance: float  # on norm(result - expected) / norm(expected)
    unit: str
    work: float  # in the unit's numerator
    configs: list[Config]
    library: Mapping[str, Callable[[], Any]]
    triton: Candidates = ()
    operation: Callable[[], Any] | None = None  # a call into `tilewright.ops`, in place of configs


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def moved(*tensors: torch.Tensor) -> tuple[str, float]:
    return "GB/s", sum(tensor.nbytes for tensor in tensors) / 1e9
