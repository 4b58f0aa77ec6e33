"""A launch as PyTorch's autograd sees it: an in-place write to each array that the kernel stores to.

PyTorch lets a Function that writes to a view return nothing else. So one node runs the kernel and hands out a token
for each output, and a second node for each output puts that token's history in place of the output's own.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.autograd.plan import Bindings, Launch, Part, Plan, run_backward, run_forward
from tilewright.autograd.planning import Request, machine_of, plan_for
from tilewright.core.dtypes import DType, bool_
from tilewright.core.errors import TileValueError
from tilewright.runtime import arrays, devices, tracing
from tilewright.runtime.arguments import Binding, arranged, bind
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.kernel import kernel
from tilewright.runtime.launch import launch as plain_launch
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import check_stores, checked_grid
from tilewright.runtime.pytorch.recording import tensors_in

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def launch(stream: Any, grid: Sequence[int], function: kernel, args: Any, dependent: bool) -> None:
    args = arranged(function, args)
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
    if not is_recorded and tracing.is_active():
        return plain_launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
    if tracing.is_active():  # a plan is for one grid and one set of shapes, so the graph is specialised on those
        grid, args = tracing.substituted((grid, args), tuple(_SYMBOLIC), lambda number: _SYMBOLIC[type(number)](number))
    binding = bind(function, arrays.with_examples(args), devices.given_stream(stream))
    usage = usage_for(function, binding.specs)
    check_stores(binding, usage)
    written = [each.owner for number in sorted(usage.written) for each in binding.arguments[number].buffers]

    def run_kernel(on: Any = None) -> None:
        plain_launch(on, grid, function, args, programmatic_dependent_launch=dependent)

    if is_recorded and all(checked_grid(grid)):
        _check_tensors(binding, usage.stores)
        wanted = [n for n, each in enumerate(binding.arguments) if any(b.owner.requires_grad for b in each.buffers)]
        machine = replace(machine_of(binding.device), is_deterministic=torch.are_deterministic_algorithms_enabled())
        plan = plan_for(Request(function, binding, checked_grid(grid), wanted, machine))
        with _on(stream, binding.buffers[0].owner.device):
            recorded = _record(_Call.of(plan, binding, run_kernel), written)
        written = [tensor for tensor in written if not any(tensor is each for each in recorded)]
    else:
        run_kernel(stream)
    if not tracing.is_active():
        for tensor in written:
            if isinstance(tensor, Tensor) and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def _check_tensors(binding: Binding, stores: dict[int, Any]) -> None:
    """Raises before the kernel has changed anything."""
    for number, argument in enumerate(binding.arguments):
        for tensor in (buffer.owner for buffer in argument.buffers):
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise TypeError(f"to be differentiated, all arrays must be tensors, but `{argument.name}` is a {kind}")
            base = tensor if tensor._base is None else tensor._base
            if number in stores and base.is_leaf and base.requires_grad:
                message = f"the kernel stores to `{argument.name}`, a leaf that requires a gradient; pass a clone of it"
                raise TileValueError(message, stores[number])


def _on(stream: Any, device: torch.device) -> contextlib.AbstractContextManager:
    """Makes the launch's stream PyTorch's current one, so that allocations and the backward pass follow it."""
    if stream is None or device.type != "cuda" or tracing.is_active():
        return contextlib.nullcontext()
    if (handle := devices.stream_handle(stream)) == torch.cuda.current_stream(device).cuda_stream:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device))


@dataclass
class _Call:
    plan: Plan
    bindings: Bindings
    run_kernel: Any

    @staticmethod
    def of(plan: Plan, binding: Binding, run_kernel: Any) -> "_Call":
        def held(value: Any) -> Any:
            return (
                value.owner if isinstance(value, Buffer) else [*map(held, value)] if isinstance(value, list) else value
            )

        return _Call(
            plan, {name: held(each.value) for name, each in zip(plan.parameters, binding.arguments)}, run_kernel
        )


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


def _record(call: _Call, written: Sequence[Tensor]) -> list[Tensor]:
    """Runs the launch, and gives the outputs that now have it as their history."""
    outputs = _flat(call.bindings, call.plan.upstream)
    if not outputs:
        call.run_kernel()
        return []
    inputs = [name for name in call.plan.gradients if name not in call.plan.replaced]
    tokens = _Kernel.apply(call, inputs, written, torch.empty(0, requires_grad=True), *_flat(call.bindings, inputs))
    for output, token in zip(outputs, tokens):
        _Overwrite.apply(output, token)
    return outputs


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, inputs: list[str], written: list[Tensor], anchor: Tensor, *_: Tensor) -> Any:
        """The `anchor` makes it a node even if all that needed a gradient has been replaced."""
        plan, bindings = call.plan, dict(call.bindings)
        outputs = _flat(bindings, plan.upstream)
        framework = _Torch(outputs[0].device)
        framework.tables(plan)  # now, so that a captured backward pass copies nothing from the host
        run_forward(plan, bindings, framework)
        if not plan.forward.launches:
            call.run_kernel()
        saved = {name: bindings[held] for name, held in plan.saved.items()}
        ctx.save_for_backward(*(_safe_from(written, tensor) for tensor in _flat(saved, saved)))
        ctx.plan, ctx.framework = plan, framework
        ctx.numbers = {name: value for name, value in bindings.items() if not isinstance(value, Tensor | list)}
        ctx.lengths = _lengths(saved, saved), _lengths(bindings, plan.upstream)
        ctx.inputs = {name: [(each.shape, each.dtype) for each in _items(bindings[name])] for name in inputs}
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
    base = tensor if tensor._base is None else tensor._base
    if not any(base is (each if each._base is None else each._base) for each in written):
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
