"""`ct.autograd.launch` on PyTorch's tensors: finding the launch's plan, and handing it to autograd's `nodes`."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewright.autograd.plan import Plan
from tilewright.autograd.planning import Request, machine_of, plan_for
from tilewright.autograd.pytorch.nodes import Call, base_of, record
from tilewright.core.errors import TileValueError
from tilewright.core.location import Location
from tilewright.runtime import arrays, devices, tracing
from tilewright.runtime.arguments import arranged, bind
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.kernel import kernel
from tilewright.runtime.launch import launch as plain_launch
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import check_stores, checked_grid
from tilewright.runtime.pytorch.recording import tensors_in

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_PLAIN = (bool, int, float, str, type(None))
_MOST_REMEMBERED = 256


@dataclass(frozen=True)
class _Analysis:
    """What is known of a launch. Its run-time arguments go by their number."""

    plan: Plan | None
    """None if nothing is to be recorded."""
    names: list[str]
    stores: dict[int, Location | None]
    """The arguments that may be written, each with the line that does so."""


def launch(stream: Any, grid: Sequence[int], function: kernel, args: Any, dependent: bool) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("torch.func's transforms hide the tensors' memory; use torch.autograd.grad")
    args, is_traced = arranged(function, args), tracing.is_active()
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
    if is_traced and not is_recorded:
        return plain_launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
    if is_traced:  # a plan is for one grid and one set of shapes, so the graph is specialised on those
        grid, args = tracing.substituted((grid, args), tuple(_SYMBOLIC), lambda number: _SYMBOLIC[type(number)](number))
    find = _analyse if is_traced else _recall
    analysis, values = find(stream, checked_grid(grid), function, args, is_recorded)
    written = [tensor for number in analysis.stores for tensor in tensors_in(values[number])]

    def run_kernel(stand_ins: dict[int, Tensor]) -> None:
        given = tracing.substituted(args, Tensor, lambda each: stand_ins.get(id(each), each)) if stand_ins else args
        plain_launch(None, grid, function, given, programmatic_dependent_launch=dependent)

    recorded: list[Tensor] = []
    if analysis.plan:
        _refuse_leaves(analysis, values)
        with _on(stream, tensors_in(values)[0].device):
            recorded = record(Call(analysis.plan, values, run_kernel), written)
    else:
        plain_launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
    for tensor in () if is_traced else written:
        if not (any(tensor is each for each in recorded) or tensor.is_inference()):
            torch.autograd.graph.increment_version(tensor)


def _analyse(
    stream: Any, grid: tuple[int, int, int], function: kernel, args: Sequence[Any], is_recorded: bool
) -> tuple[_Analysis, list[Any]]:
    """Also gives the run-time arguments."""
    binding = bind(function, arrays.with_examples(args), devices.given_stream(stream))
    usage = usage_for(function, binding.specs)
    check_stores(binding, usage)
    values = [tracing.substituted(each.value, Buffer, lambda buffer: buffer.owner) for each in binding.arguments]
    names, plan = [each.name for each in binding.arguments], None
    if is_recorded and all(grid):
        for argument in binding.arguments:
            if other := next((each for each in argument.buffers if not isinstance(each.owner, Tensor)), None):
                kind = type(other.owner).__name__
                raise TypeError(f"to be differentiated, all arrays must be tensors, but `{argument.name}` is a {kind}")
        wanted = [
            number for number, value in enumerate(values) if any(each.requires_grad for each in tensors_in(value))
        ]
        machine = replace(machine_of(binding.device), is_deterministic=torch.are_deterministic_algorithms_enabled())
        plan = plan_for(Request(function, binding, grid, wanted, machine))
    return _Analysis(plan, names, {number: usage.stores.get(number) for number in sorted(usage.written)}), values


def _recall(
    stream: Any, grid: tuple[int, int, int], function: kernel, args: Sequence[Any], is_recorded: bool
) -> tuple[_Analysis, list[Any]]:
    """As `_analyse`, but without looking closely at arguments that are like those of an earlier launch."""
    if (signature := _signature(args)) is None:
        return _analyse(stream, grid, function, args, is_recorded)
    remembered = function._current_code().setdefault(_Analysis, {})
    key = signature, grid, is_recorded, torch.are_deterministic_algorithms_enabled()
    if found := remembered.get(key):
        return found[0], [args[position] for position in found[1]]
    analysis, values = _analyse(stream, grid, function, args, is_recorded)
    if all(name in function._parameters.names for name in analysis.names):
        if len(remembered) >= _MOST_REMEMBERED:
            remembered.clear()
        remembered[key] = analysis, [function._parameters.names.index(name) for name in analysis.names]
    return analysis, values


def _signature(args: Sequence[Any]) -> Hashable | None:
    """All that an analysis depends on, if the arguments are plain values and tensors with storages of their own."""
    parts: list[Hashable] = []
    ranges = []
    for arg in args:
        if type(arg) in _PLAIN or (type(arg) is tuple and all(type(item) is int for item in arg)):
            parts.append(repr(arg))
        elif type(arg) in (Tensor, torch.nn.Parameter) and arg.layout is torch.strided and not arg.is_meta:
            storage = arg.untyped_storage()
            ranges.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
            parts.append((arg.dtype, arg.shape, arg.stride(), arg.device, arg.requires_grad))
        else:
            return None
    are_apart = all(stop <= start for (_, stop), (start, _) in itertools.pairwise(sorted(ranges)))
    return tuple(parts) if are_apart else None


def _refuse_leaves(analysis: _Analysis, values: Sequence[Any]) -> None:
    """As PyTorch would, but before the kernel has changed anything."""
    for number, loc in analysis.stores.items():
        if any(base.is_leaf and base.requires_grad for base in map(base_of, tensors_in(values[number]))):
            name = analysis.names[number]
            raise TileValueError(f"the kernel stores to `{name}`, a leaf that requires a gradient; pass a clone", loc)


def _on(stream: Any, device: torch.device) -> contextlib.AbstractContextManager:
    """Makes the launch's stream PyTorch's current one, so that allocations and the backward pass follow it."""
    if stream is None or device.type != "cuda" or tracing.is_active():
        return contextlib.nullcontext()
    if (handle := devices.stream_handle(stream)) == torch.cuda.current_stream(device).cuda_stream:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device))
