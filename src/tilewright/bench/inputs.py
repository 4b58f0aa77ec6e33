"""The tensors that workloads are made of. In miniature they are tiny and on the host, to test without a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_miniature = ContextVar("miniature", default=False)


@contextmanager
def miniature() -> Iterator[None]:
    token = _miniature.set(True)
    try:
        yield
    finally:
        _miniature.reset(token)


def is_miniature() -> bool:
    return _miniature.get()


def device() -> str:
    return "cpu" if is_miniature() else "cuda"


def size(real: int, small: int) -> int:
    return small if is_miniature() else real


def sides(*real: int) -> tuple[int, ...]:
    """The sides of a matmul. A small one keeps its remainder by 8, which decides its alignment."""
    return tuple(size(side, min(side, 256 + side % 8)) for side in real)


def multiprocessors() -> int:
    return 2 if is_miniature() else torch.cuda.get_device_properties(0).multi_processor_count


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=device()).to(dtype)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """From `low` to `high - 1`."""
    return torch.randint(low, high, shape, device=device()).to(dtype)
