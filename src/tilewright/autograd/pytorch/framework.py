"""PyTorch as the `Framework` that a plan runs on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.autograd.plan import Bindings, Launch, Plan
from tilewright.core.dtypes import DType, bool_
from tilewright.runtime import tracing
from tilewright.runtime.launch import launch as plain_launch


@functools.cache
def _torch_dtype(dtype: DType) -> torch.dtype:
    return torch.bool if dtype is bool_ else getattr(torch, dtype.name)


@dataclass(frozen=True)
class Torch:
    device: torch.device

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=_torch_dtype(dtype), device=self.device)

    def allocate(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, is_zeroed: bool, copy_of: Any
    ) -> Tensor:
        if strides is None:
            new = self.empty(dtype, shape)
        else:
            new = torch.empty_strided(shape, strides, dtype=_torch_dtype(dtype), device=self.device)
        if copy_of is not None:
            return new.copy_(copy_of)
        return new.zero_() if is_zeroed else new

    def tables(self, plan: Plan) -> Bindings:
        if not plan.tables:
            return {}
        if tracing.is_active():
            return {name: torch.tensor(table, device=self.device) for name, table in plan.tables.items()}
        if self.device not in plan.placed_tables:
            if self._is_capturing():
                raise RuntimeError("a differentiated launch must run once before a CUDA graph captures it")
            plan.placed_tables[self.device] = {
                name: torch.from_numpy(table).to(self.device) for name, table in plan.tables.items()
            }
        if self._is_capturing():
            _CAPTURED.add(plan)
        return plan.placed_tables[self.device]

    def launch(self, launch: Launch, bindings: Bindings) -> None:
        plain_launch(None, launch.grid, launch.kernel, tuple([bindings[name] for name in launch.source.parameters]))

    def integers(self, array: Tensor) -> list[int]:
        if tracing.is_active() or self._is_capturing():
            raise RuntimeError(
                "this kernel's tape is as long as its data says, which cannot be known while a graph is being made; "
                "launch it outside the graph, or give the loop a fixed length and branch inside it"
            )
        return array.tolist()

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


_CAPTURED: set[Plan] = set()
"""A CUDA graph holds the addresses of its plans' tables, so those are never freed."""
