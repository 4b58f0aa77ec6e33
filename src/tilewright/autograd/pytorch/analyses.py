"""What a launch on PyTorch's tensors needs to be recorded, and remembering that for launches like it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.autograd.analysis.inspector import Layout
from tilewright.autograd.planning import Layouts, Request, machine_of, plan_for
from tilewright.autograd.pytorch.nodes import Wiring, base_of, flattened
from tilewright.autograd.pytorch.scripts import Script
from tilewright.core.dtypes import DType
from tilewright.core.location import Location
from tilewright.runtime import arrays, devices, tracing
from tilewright.runtime.arguments import Binding, bind
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.callables import representative
from tilewright.runtime.kernel import kernel
from tilewright.runtime.parameters import Declaration
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import check_stores, checked_grid
from tilewright.runtime.pytorch.recording import hint_of, tensors_in

_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_NUMBERS = frozenset([bool, int, float])
_LITERALS = _NUMBERS | {str, NoneType}
_MOST_SIGNATURES = 1024
_MOST_VARIANTS = 16
"""Analyses for one signature, which differ in how arrays overlap or in integers that the indices depend on."""


class Store(NamedTuple):
    """An argument that may be written, and the line that does so."""

    number: int
    name: str
    loc: Location | None


@dataclass(frozen=True)
class Analysis:
    """Run-time arguments go by their number."""

    wiring: Wiring | None
    """None if nothing is to be recorded."""
    stored: list[int]
    stores_with_history: list[Store]
    stored_without_node: list[int]
    """Those whose versions autograd will not bump."""
    script: Script | None = None

    def written(self, values: Sequence[Any]) -> list[Tensor]:
        return flattened(values, self.stored)


def analyse(
    stream: Any, grid: Sequence[int], function: kernel, args: Sequence[Any], is_recorded: bool
) -> tuple[Analysis, list[Any]]:
    """Also gives the run-time arguments."""
    example = checked_grid(tracing.substituted(grid, torch.SymInt, hint_of))
    binding = bind(function, arrays.with_examples(args, hint_of), devices.given_stream(stream))
    usage = usage_for(function, binding.specs)
    check_stores(binding, usage)
    values = [tracing.substituted(each.value, Buffer, lambda buffer: buffer.owner) for each in binding.arguments]
    stored = [number for number in sorted(usage.written) if tensors_in(values[number])]
    wanted = [number for number, value in enumerate(values) if any(each.requires_grad for each in tensors_in(value))]
    stores = [Store(number, binding.arguments[number].name, usage.stores.get(number)) for number in stored]
    with_history = [store for store in stores if store.number in wanted and is_recorded]
    if not (is_recorded and all(grid)):
        return Analysis(None, stored, with_history, stored), values
    _require_tensors(binding)
    machine = replace(machine_of(binding.device), is_deterministic=torch.are_deterministic_algorithms_enabled())
    plan = plan_for(Request(function, binding, example, wanted, machine), _symbolic(grid, values))
    without_node = [number for number in stored if plan.parameters[number] not in plan.upstream]
    return Analysis(Wiring(plan, values), stored, with_history, without_node), values


def _symbolic(grid: Sequence[int], values: Sequence[Any]) -> tuple[Sequence[int], Layouts] | None:
    """The grid and the layouts, if a tracer has left any of their numbers open."""
    layouts = tuple(tuple(Layout(each.shape, each.stride()) for each in tensors_in(value)) for value in values)
    sizes = [size for items in layouts for layout in items for size in (*layout.shape, *layout.strides)]
    return ((*grid, 1, 1)[:3], layouts) if any(isinstance(size, torch.SymInt) for size in (*grid, *sizes)) else None


def _require_tensors(binding: Binding) -> None:
    for argument in binding.arguments:
        if other := next((each for each in argument.buffers if not isinstance(each.owner, Tensor)), None):
            kind = type(other.owner).__name__
            raise TypeError(f"to be differentiated, all arrays must be tensors, but `{argument.name}` is a {kind}")


# ---- Remembering


class _Pair(NamedTuple):
    """How a tensor lies towards a written one. They overlap if it starts between `low` and `high` bytes after that."""

    written: int
    other: int
    low: int
    high: int
    overlap: tuple[int, bool] | None
    """If they do: by how much it starts later, and whether both are views of one tensor."""


@dataclass(frozen=True)
class _Remembered:
    """An analysis, and what it depends on besides the signature."""

    analysis: Analysis
    pairs: list[_Pair]
    integers: list[tuple[int, int]]

    @staticmethod
    def of(analysis: Analysis, grid: Sequence[int], function: kernel, values: Sequence[Any]) -> "_Remembered":
        plan = analysis.wiring.plan if analysis.wiring else None
        spans = {number: _span(value) for number, value in enumerate(values) if isinstance(value, Tensor)}
        pairs = [
            _Pair(written, other, -spans[other], spans[written], None)
            for written in (analysis.stored if plan else ())
            for other in spans
            if other != written
        ]
        pairs = [pair._replace(overlap=_overlap(pair, values)) for pair in pairs]
        integers = [(plan.parameters.index(name), number) for name, number in plan.assumptions.items()] if plan else []
        is_apart = not any(pair.overlap for pair in pairs)
        if analysis.wiring and is_apart and Script.suits(analysis.wiring):
            analysis = replace(analysis, script=Script(analysis.wiring, grid, function))
        return _Remembered(analysis, pairs, integers)

    def holds_for(self, values: Sequence[Any]) -> bool:
        for pair in self.pairs:
            if _overlap(pair, values) != pair.overlap:
                return False
        return not self.integers or all(values[number] == integer for number, integer in self.integers)


def _span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return tensor.itemsize * (1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride())))


def _overlap(pair: _Pair, values: Sequence[Any]) -> tuple[int, bool] | None:
    written, other = values[pair.written], values[pair.other]
    distance = other.data_ptr() - written.data_ptr()
    return (distance, base_of(written) is base_of(other)) if pair.low < distance < pair.high else None


def recall(stream: Any, grid: Sequence[int], function: kernel, args: Sequence[Any]) -> tuple[Analysis, list[Any]]:
    """As `analyse`, but without looking closely at arguments that are like those of an earlier launch."""
    is_enabled, parameters = torch.is_grad_enabled(), function._parameters
    parts: list[Any] = [repr(grid), is_enabled, torch.are_deterministic_algorithms_enabled()]
    values: list[Any] = []
    is_simple = _sign(parameters.grouped(args), parameters.declarations, parts, values)
    code, signature = function._current_code(), tuple(parts)
    known: dict[tuple, list[_Remembered]] = code.get(_Remembered) or code.setdefault(_Remembered, {})
    for each in known.get(signature, ()) if is_simple else ():
        if each.holds_for(values):
            return each.analysis, values

    tensors = tensors_in(args)
    is_recorded = is_enabled and any(tensor.requires_grad for tensor in tensors)
    analysis, bound = analyse(stream, grid, function, args, is_recorded)
    if is_simple and not any(tensor.is_meta for tensor in tensors):
        if len(known) >= _MOST_SIGNATURES:
            known.clear()
        remembered = _Remembered.of(analysis, grid, function, values)
        known[signature] = [remembered, *known.get(signature, ())][:_MOST_VARIANTS]
        return remembered.analysis, values
    return analysis, bound


def _sign(args: Sequence[Any], declarations: Sequence[Declaration], parts: list[Any], values: list[Any]) -> bool:
    """Adds the arguments' signature to `parts`, and those that are passed at run time to `values`.

    It gives up on anything but dense tensors, numbers, simple constants, and tuples of these.
    """
    for arg, declared in zip(args, declarations):
        kind = type(arg)
        if kind in _TENSORS and arg.layout is torch.strided:
            parts += arg.dtype, arg.shape, arg.stride(), arg.device, arg.requires_grad
            values.append(arg)
        elif kind in _NUMBERS and not declared.constant:
            parts.append(kind)
            values.append(arg)
        elif kind in _LITERALS:
            parts.append(repr(arg))
        elif kind is tuple and (declared.items is None or len(declared.items) == len(arg)):
            parts.append(len(arg))
            if not _sign(arg, declared.of_items(len(arg)), parts, values):
                return False
        elif declared.constant and isinstance(arg, DType | torch.dtype | enum.Enum):
            parts += kind, arg
        elif kind is FunctionType:
            parts.append(representative(arg))
        else:
            return False
    return True
