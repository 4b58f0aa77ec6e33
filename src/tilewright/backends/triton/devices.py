"""GPUs without NVIDIA's bindings, such as AMD's and Intel's: they are reached through PyTorch, as Triton does."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_TORCH_NAMES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu"}


def using(kind: str, ordinal: int) -> AbstractContextManager[Any]:
    """Makes a device the current one."""
    return _module(kind).device(ordinal)


def current_stream(kind: str, ordinal: int) -> int:
    stream = _module(kind).current_stream(ordinal)
    return stream.sycl_queue if kind == "xpu" else stream.cuda_stream


def is_capturing(kind: str) -> bool:
    """Whether PyTorch's current stream is being recorded into a graph."""
    return hasattr(_module(kind), "is_current_stream_capturing") and _module(kind).is_current_stream_capturing()


@contextmanager
def table(kind: str, data: bytes) -> Iterator[int]:
    """The address of a copy on the current device. The launch may be on any stream, so it is waited for."""
    torch = importlib.import_module("torch")
    copy = torch.tensor(list(data), dtype=torch.uint8, device=_TORCH_NAMES[kind])
    yield copy.data_ptr()
    _module(kind).synchronize()


def _module(kind: str) -> Any:
    return getattr(importlib.import_module("torch"), _TORCH_NAMES[kind])
