"""Lets tilegym run on tensors in host memory, as if on an H100."""

import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode


class OnHost(TorchFunctionMode):
    def __init__(self, compute: bool) -> None:
        super().__init__()
        self.compute = compute

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        if function == torch.Tensor.is_cuda.__get__ and sys._getframe(1).f_globals["__name__"].startswith("tilegym."):
            return True
        if function is torch.Tensor.cuda or (function is torch.mm and not self.compute):
            return kwargs.get("out", args[0])
        return function(*args, **kwargs)


def pretend_to_have_a_gpu(ct: Any, compile_only: bool) -> None:
    properties = SimpleNamespace(multi_processor_count=132 if compile_only else 4)
    torch.cuda.current_stream = lambda device=None: None  # type: ignore[assignment, return-value]
    torch.cuda.current_device = lambda: 0
    torch.cuda.Stream = torch.cuda.stream = torch.cuda.synchronize = MagicMock()  # type: ignore[misc]
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device=None: properties  # type: ignore[assignment, return-value]
    OnHost(compute=not compile_only).__enter__()
    if compile_only:
        seen = set()

        def compile_it(stream: Any, grid: Any, kernel: Any, args: Any) -> None:
            signature = kernel, tuple(a for a in args if not isinstance(a, torch.Tensor | list))
            if signature not in seen:
                seen.add(signature)
                print(ct.explain(kernel, args, gpu_code="sm_90"), flush=True)

        ct.launch = compile_it
