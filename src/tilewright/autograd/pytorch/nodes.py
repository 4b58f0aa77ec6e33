"""A launch as PyTorch's autograd sees it: an in-place write to each array that the kernel stores to.

Mostly that is one node. But PyTorch lets a Function that writes to a view return nothing else. There one node runs the
kernel and hands out a token for each output, and a second node for each output puts that token's history in place of
the output's own.

A tracer would take the kernel's write for one under `no_grad`, and drop that history. There the kernel writes to new
tensors, which are copied to the outputs; the compiler removes the copies.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.autograd.plan import Bindings, Part, Plan, run_backward, run_forward
from tilewright.autograd.pytorch.framework import Torch
from tilewright.runtime import tracing
from tilewright.runtime.kernel import kernel
from tilewright.runtime.launch import launch as plain_launch
from tilewright.runtime.pytorch.functions import first_order
from tilewright.runtime.pytorch.recording import tensors_in

Lengths = dict[str, int | None]
"""For some arrays, by name: how many items each has, if it is a list."""


class _Slot(NamedTuple):
    """A tensor that has a gradient: an array, or an item of a list."""

    name: str
    item: int | None
    shape: torch.Size
    dtype: torch.dtype


def _slots(bindings: Bindings, names: Iterable[str]) -> list[_Slot]:
    return [
        _Slot(name, item if isinstance(bindings[name], list) else None, each.shape, each.dtype)
        for name in names
        for item, each in enumerate(flattened(bindings, [name]))
    ]


class Wiring:
    """How a plan's arrays lie among a node's inputs and outputs. It holds no tensor, and serves launch after launch."""

    def __init__(self, plan: Plan, values: Sequence[Any]) -> None:
        bindings = dict(zip(plan.parameters, values))
        lengths = {name: len(each) for name, each in bindings.items() if isinstance(each, list)}
        self.plan = plan
        self.numbers = [name for name, each in bindings.items() if not isinstance(each, Tensor | list)]
        self.device: torch.device = tensors_in(values)[0].device
        self.framework = Torch(self.device)
        self.wanted = [name for name in plan.gradients if name not in plan.replaced]
        self.only_written = [name for name in plan.upstream if name not in self.wanted]
        self.inputs, self.results = _slots(bindings, self.wanted), _slots(bindings, plan.upstream)
        self.outputs: Lengths = {name: lengths.get(name) for name in plan.upstream}
        self.saved: Lengths = {name: lengths.get(name) for name in plan.saved}
        self.has_matmul = any(launch.source.has_matmul for launch in plan.backward.launches)


class Call(NamedTuple):
    wiring: Wiring
    values: Sequence[Any]
    """The run-time arguments."""
    written: list[Tensor]
    grid: Sequence[int]
    function: kernel
    args: Sequence[Any]
    dependent: bool

    def run_kernel(self, args: Sequence[Any]) -> None:
        """Launches the user's own kernel."""
        plain_launch(None, self.grid, self.function, args, programmatic_dependent_launch=self.dependent)


class _Returns(enum.Enum):
    """What the kernel's node gives for each output."""

    ITSELF = enum.auto()
    TOKEN = enum.auto()
    STAND_IN = enum.auto()


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def flattened(arrays: Any, keys: Iterable[Any]) -> list[Tensor]:
    """Some entries of a sequence or a mapping, with each list's items in its place."""
    tensors: list[Tensor] = []
    for key in keys:
        if type(entry := arrays[key]) is list:
            tensors += entry
        else:
            tensors.append(entry)
    return tensors


def _regrouped(lengths: Lengths, flat: Sequence[Any]) -> Bindings:
    """The inverse of `flattened`."""
    items: Iterator[Any] = iter(flat)
    return {name: next(items) if n is None else [next(items) for _ in range(n)] for name, n in lengths.items()}


def record(call: Call) -> None:
    """Runs the launch, and makes it the history of its differentiable outputs."""
    wiring = call.wiring
    bindings = dict(zip(wiring.plan.parameters, call.values))
    inputs, outputs = flattened(bindings, wiring.wanted), flattened(bindings, wiring.outputs)
    if not outputs:
        call.run_kernel(call.args)
    elif tracing.is_active():
        for output, stand_in in zip(outputs, _Kernel.apply(call, bindings, _Returns.STAND_IN, *inputs, _anchor())):
            output.copy_(stand_in)
    elif any(map(Tensor._is_view, outputs)):
        for output, token in zip(outputs, _Kernel.apply(call, bindings, _Returns.TOKEN, *inputs, _anchor())):
            _Overwrite.apply(output, token)
    else:
        _Kernel.apply(call, bindings, _Returns.ITSELF, *inputs, *flattened(bindings, wiring.only_written))


def record_nothing(values: Sequence[Any], written: Sequence[Tensor]) -> None:
    """For an empty grid. As with an empty batch in PyTorch, the outputs depend on the inputs, by a slope of zero."""
    inputs = [tensor for tensor in tensors_in(values) if tensor.requires_grad]
    for output in written if inputs and torch.is_grad_enabled() else ():
        if output.is_floating_point() and output.itemsize > 1:
            output.sub_(_Zero.apply(*inputs))


def _anchor() -> Tensor:
    """An input that makes a node, even if all that needed a gradient has been replaced."""
    return torch.empty(0, requires_grad=True)


def _stand_in_for_outputs(call: Call, bindings: Bindings) -> Sequence[Any]:
    """Puts a new tensor in place of each differentiable output, and gives the kernel's arguments with those."""
    plan = call.wiring.plan
    stand_ins: dict[int, Tensor] = {}
    for name in plan.upstream:
        originals = flattened(bindings, [name])
        items = [each.new_empty_strided(each.shape, each.stride()) for each in originals]
        for item, original in zip(items, originals) if name not in plan.replaced else ():
            item.copy_(original)
        for number in (number for number, parameter in enumerate(plan.parameters) if parameter == name):
            stand_ins |= dict(zip(map(id, flattened(call.values, [number])), items))
        bindings[name] = items if isinstance(bindings[name], list) else items[0]
    return tracing.substituted(call.args, Tensor, lambda each: stand_ins.get(id(each), each))


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, bindings: Bindings, returns: _Returns, *tensors: Tensor) -> Any:
        """The `tensors` start with the wiring's inputs."""
        wiring = call.wiring
        plan = wiring.plan
        args = _stand_in_for_outputs(call, bindings) if returns is _Returns.STAND_IN else call.args
        wiring.framework.tables(plan)  # now, so that a captured backward pass copies nothing from the host
        run_forward(plan, bindings, wiring.framework)
        if not plan.forward.launches:
            call.run_kernel(args)

        changed = {id(base_of(each)) for each in call.written}
        saved = flattened(bindings, plan.saved.values())
        ctx.save_for_backward(*[_copy_of(each) if id(base_of(each)) in changed else each for each in saved])
        ctx.set_materialize_grads(False)
        ctx.wiring, ctx.numbers = wiring, {name: bindings[name] for name in wiring.numbers}
        ctx.others = (None,) * (len(tensors) - len(wiring.inputs))

        outputs = flattened(bindings, wiring.outputs)
        if returns is _Returns.TOKEN:
            return tuple(each.new_empty_strided(each.shape, (0,) * each.ndim) for each in outputs)
        if returns is _Returns.ITSELF:
            ctx.mark_dirty(*outputs)
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        wiring = ctx.wiring
        plan, bindings = wiring.plan, _regrouped(wiring.saved, ctx.saved_tensors) | ctx.numbers
        given = _regrouped(
            wiring.outputs, [each if each is None else readable(each, wiring.has_matmul) for each in upstream]
        )
        if any(each is None for each in upstream):
            plan, given = _without_unused(wiring, given)
        for name, held in plan.upstream.items():
            bindings[held] = given[name]
        run_backward(plan, bindings, wiring.framework)
        gradients = [_total(plan.gradients[each.name], bindings, each, wiring.device) for each in wiring.inputs]
        return None, None, None, *gradients, *ctx.others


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


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.kinds = [(each.shape, each.dtype) for each in inputs]
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.kinds)


def _copy_of(tensor: Tensor) -> Tensor:
    """What is saved of a view of something that is written, whose version counter it shares."""
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def readable(gradient: Tensor, has_matmul: bool) -> Tensor:
    """An output's gradient, copied only if the kernels would read it slowly. TMA takes no stride of 0."""
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    if gradient.is_contiguous():
        return gradient
    strides = gradient.stride()
    is_fast = strides[-1] in (0, 1) and not (has_matmul and 0 in strides)
    return gradient if is_fast else gradient.contiguous()


def _without_unused(wiring: Wiring, given: Bindings) -> tuple[Plan, Bindings]:
    """The plan for when some outputs have no gradient, and zeros for those that it reads all the same."""
    used = [name for name in given if any(each is not None for each in flattened(given, [name]))]
    plan = wiring.plan.for_gradients_of(used)
    filled = []
    for gradient, slot in zip(flattened(given, given), wiring.results):
        is_missing = gradient is None and slot.name in plan.upstream
        filled.append(torch.zeros(slot.shape, dtype=slot.dtype, device=wiring.device) if is_missing else gradient)
    return plan, _regrouped(wiring.outputs, filled)


def _total(parts: list[Part], bindings: Bindings, wanted: _Slot, device: torch.device) -> Tensor:
    if not parts:
        return torch.zeros(wanted.shape, dtype=wanted.dtype, device=device)
    terms = []
    for part in parts:
        term = bindings[part.name] if wanted.item is None else bindings[part.name][wanted.item]
        terms.append(term.sum(0) if part.is_stacked else term)
    if len(terms) > 1:
        terms = [functools.reduce(operator.add, [term.float() if term.itemsize < 4 else term for term in terms])]
    return terms[0] if terms[0].dtype is wanted.dtype else terms[0].to(wanted.dtype)
