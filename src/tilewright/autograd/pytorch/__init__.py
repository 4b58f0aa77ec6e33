"""`ct.autograd.launch` on PyTorch's tensors: finding the launch's plan, and handing it to autograd's `nodes`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.autograd import tuned
from tilewright.autograd.pytorch import scripts
from tilewright.autograd.pytorch.analyses import Analysis, analyse, recall
from tilewright.autograd.pytorch.nodes import Call, base_of, flattened, record, record_nothing
from tilewright.core.errors import TileValueError
from tilewright.runtime import devices, tracing
from tilewright.runtime.arguments import arranged
from tilewright.runtime.launch import launch as plain_launch
from tilewright.runtime.pytorch.functions import refuse_tangents
from tilewright.runtime.pytorch.recording import tensors_in

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def launch(stream: Any, grid: Any, function: Any, args: Any, dependent: bool) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("torch.func's transforms hide the tensors' memory; use torch.autograd.grad")
    refuse_tangents(args)
    if tracing.is_active():
        return _launch_in_graph(stream, grid, function, args, dependent)
    if tuned.is_tuned(function):
        tuned.check_grid(function, grid)
        grid, function, args = tuned.best_configuration(function, stream, args)
    args = arranged(function, args)
    analysis, values = recall(stream, grid, function, args)
    if analysis.stores_with_history:
        _refuse_leaves(analysis, values)
    if analysis.wiring is None:
        plain_launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
        if not all(grid):
            record_nothing(values, analysis.written(values))
    elif stream is not None and (other := _other_stream(stream, analysis.wiring.device)):
        with torch.cuda.stream(other):  # so that allocations and the backward pass follow it
            _record(analysis, values, grid, function, args, dependent)
    else:
        _record(analysis, values, grid, function, args, dependent)
    for tensor in flattened(values, analysis.stored_without_node) if analysis.stored_without_node else ():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _record(analysis: Analysis, values: list[Any], grid: Any, function: Any, args: Any, dependent: bool) -> None:
    assert analysis.wiring is not None
    if analysis.script and not dependent and not any(map(Tensor._is_view, analysis.written(values))):
        scripts.run(analysis.script, args, *values)
    else:
        record(Call(analysis.wiring, values, analysis.written(values), grid, function, args, dependent))


def _launch_in_graph(stream: Any, grid: Any, function: Any, args: Any, dependent: bool) -> None:
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
    is_recorded = is_recorded and not torch.compiler.is_exporting()  # An export has no backward pass.
    if is_recorded and torch.jit.is_tracing():
        raise NotImplementedError("jit.trace cannot hold a derived gradient; trace under no_grad, or use torch.compile")
    if tuned.is_tuned(function):
        tuned.check_grid(function, grid)
        if not is_recorded:
            return function.launch(stream, args, programmatic_dependent_launch=dependent)
        grid, function, args = tuned.known_configuration(function, args)
    if not is_recorded:
        return plain_launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
    # A plan may have been made for the values of numbers, so the graph is specialised on those.
    args = tracing.substituted(arranged(function, args), tuple(_SYMBOLIC), lambda each: _SYMBOLIC[type(each)](each))
    analysis, values = analyse(stream, grid, function, args, is_recorded=True)
    _refuse_leaves(analysis, values)
    if analysis.wiring is None:
        record_nothing(values, analysis.written(values))
    else:
        _record(analysis, values, grid, function, args, dependent)


def _refuse_leaves(analysis: Analysis, values: Sequence[Any]) -> None:
    """As PyTorch would, but before the kernel has changed anything."""
    for store in analysis.stores_with_history:
        if any(base.is_leaf and base.requires_grad for base in map(base_of, tensors_in(values[store.number]))):
            message = f"the kernel stores to `{store.name}`, a leaf that requires a gradient; pass a clone"
            raise TileValueError(message, store.loc)


def _other_stream(stream: Any, device: torch.device) -> torch.cuda.Stream | None:
    """The launch's stream, unless it is PyTorch's current one."""
    if device.type != "cuda":
        return None
    handle = devices.stream_handle(stream)
    if handle == devices.stream_handle(torch._C._cuda_getCurrentRawStream(device.index)):
        return None
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
