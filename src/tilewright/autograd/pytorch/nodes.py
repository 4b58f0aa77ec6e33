"""A launch as PyTorch's autograd sees it: an in-place write to each array that the kernel stores to.

PyTorch lets a Function that writes to a view return nothing else. So one node runs the kernel and hands out a token
for each output, and a second node for each output puts that token's history in place of the output's own.

A tracer would take the kernel's write for one under `no_grad`, and drop that history. There the kernel writes to new
tensors, which are copied to the outputs; the compiler removes the copies.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.autograd.plan import Bindings, Launch, Part, Plan, run_backward, run_forward
from tilewright.core.dtypes import DType, bool_
from tilewright.runtime import tracing
from tilewright.runtime.launch import launch as plain_launch


@dataclass
class Call:
    plan: Plan
    values: list[Any]
    """The run-time arguments."""
    run_kernel: Callable[[dict[int, Tensor]], None]
    """Launches the user's own kernel, with a stand-in for each of the tensors that have these addresses."""

    @property
    def bindings(self) -> Bindings:
        return dict(zip(self.plan.parameters, self.values))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _flat(bindings: Bindings, names: Any) -> list[Tensor]:
    return [item for name in names for item in _items(bindings[name])]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lengths(bindings: Bindings, names: Any) -> dict[str, int | None]:
    return {name: len(bindings[name]) if isinstance(bindings[name], list) else None for name in names}


def _regrouped(lengths: dict[str, int | None], flat: Sequence[Any]) -> Bindings:
    """The inverse of `_flat`."""
    items: Iterator[Any] = iter(flat)
    return {name: next(items) if n is None else [next(items) for _ in range(n)] for name, n in lengths.items()}


def record(call: Call, written: Sequence[Tensor]) -> list[Tensor]:
    """Runs the launch, and gives the outputs that now have it as their history."""
    bindings = call.bindings
    outputs = _flat(bindings, call.plan.upstream)
    if not outputs:
        call.run_kernel({})
        return []
    inputs = [name for name in call.plan.gradients if name not in call.plan.replaced]
    results = _Kernel.apply(call, inputs, written, torch.empty(0, requires_grad=True), *_flat(bindings, inputs))
    for output, result in zip(outputs, results):
        if tracing.is_active():
            output.copy_(result)
        else:
            _Overwrite.apply(output, result)
    return outputs


def _stand_in_for_outputs(call: Call, bindings: Bindings) -> dict[int, Tensor]:
    """Puts a new tensor in place of each differentiable output."""
    plan = call.plan
    stand_ins: dict[int, Tensor] = {}
    for name in plan.upstream:
        items = [each.new_empty_strided(each.shape, each.stride()) for each in _items(bindings[name])]
        for item, original in zip(items, _items(bindings[name])) if name not in plan.replaced else ():
            item.copy_(original)
        for parameter, value in zip(plan.parameters, call.values):
            stand_ins |= dict(zip(map(id, _items(value)), items)) if parameter == name else {}
        bindings[name] = items if isinstance(bindings[name], list) else items[0]
    return stand_ins


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inputs: list[str], written: list[Tensor], anchor: Tensor, *_: Tensor) -> Any:
        """The `anchor` makes it a node even if all that needed a gradient has been replaced."""
        plan, bindings = call.plan, call.bindings
        stand_ins = _stand_in_for_outputs(call, bindings) if tracing.is_active() else {}
        outputs = _flat(bindings, plan.upstream)
        framework = _Torch(outputs[0].device)
        framework.tables(plan)  # now, so that a captured backward pass copies nothing from the host
        run_forward(plan, bindings, framework)
        if not plan.forward.launches:
            call.run_kernel(stand_ins)
        saved = {name: bindings[held] for name, held in plan.saved.items()}
        ctx.save_for_backward(*(_safe_from(written, tensor) for tensor in _flat(saved, saved)))
        ctx.plan, ctx.framework = plan, framework
        ctx.numbers = {name: value for name, value in bindings.items() if not isinstance(value, Tensor | list)}
        ctx.lengths = _lengths(saved, saved), _lengths(bindings, plan.upstream)
        ctx.inputs = {name: [(each.shape, each.dtype) for each in _items(bindings[name])] for name in inputs}
        if stand_ins:
            return tuple(outputs)
        return tuple(each.new_empty_strided(each.shape, (0,) * each.ndim) for each in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        plan, (saved, outputs) = ctx.plan, ctx.lengths
        bindings = ctx.numbers | _regrouped(saved, ctx.saved_tensors)
        for name, gradient in _regrouped(outputs, [each.contiguous() for each in upstream]).items():
            bindings[plan.upstream[name]] = gradient
        run_backward(plan, bindings, ctx.framework)
        gradients = [
            _total(plan.gradients[name], bindings, item, shape, dtype, ctx.framework.device)
            for name, items in ctx.inputs.items()
            for item, (shape, dtype) in enumerate(items)
        ]
        return None, None, None, None, *gradients


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        ctx.is_view = output._base is not None
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        """What the output held before gets its gradient from the kernel's node, which knows what was left of it.

        For a view, PyTorch would take None to mean that the rest of its base has no gradient either.
        """
        return gradient.new_zeros(()).expand_as(gradient) if ctx.is_view else None, gradient


def _safe_from(written: Sequence[Tensor], tensor: Tensor) -> Tensor:
    """A view of something that is written shares its version counter, so a copy of it is saved."""
    if not any(base_of(tensor) is base_of(each) for each in written):
        return tensor
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _total(parts: list[Part], bindings: Bindings, item: int, shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    terms = [bindings[part.name].sum(0) if part.is_stacked else _items(bindings[part.name])[item] for part in parts]
    if len(terms) > 1:
        terms = [term.float() if term.itemsize < 4 else term for term in terms]
    return functools.reduce(operator.add, terms).to(dtype) if terms else torch.zeros(shape, dtype=dtype, device=device)


@dataclass(frozen=True)
class _Torch:
    """PyTorch as a `plan.Framework`."""

    device: torch.device

    def allocate(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, is_zeroed: bool, copy_of: Any
    ) -> Tensor:
        kind = torch.bool if dtype is bool_ else getattr(torch, dtype.name)
        if strides is None:
            new = torch.empty(shape, dtype=kind, device=self.device)
        else:
            new = torch.empty_strided(shape, strides, dtype=kind, device=self.device)
        if copy_of is not None:
            return new.copy_(copy_of)
        return new.zero_() if is_zeroed else new

    def tables(self, plan: Plan) -> Bindings:
        if tracing.is_active():
            return {name: torch.tensor(table, device=self.device) for name, table in plan.tables.items()}
        if self.device not in plan.placed_tables:
            if plan.tables and self._is_capturing():
                raise RuntimeError("a differentiated launch must run once before a CUDA graph captures it")
            plan.placed_tables[self.device] = {
                name: torch.from_numpy(table).to(self.device) for name, table in plan.tables.items()
            }
        if self._is_capturing():
            _CAPTURED.add(plan)
        return plan.placed_tables[self.device]

    def launch(self, launch: Launch, bindings: Bindings) -> None:
        plain_launch(None, launch.grid, launch.kernel, tuple(bindings[name] for name in launch.source.parameters))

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
