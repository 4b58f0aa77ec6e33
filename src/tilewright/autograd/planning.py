"""Finding the plan for a launch: the one that an earlier launch like it had, or else a new one."""

import itertools
import math
import os
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.autograd.analysis.footprints import footprint_of
from tilewright.autograd.analysis.inspector import Inspector, Layout
from tilewright.autograd.derivation import derive, inspectable
from tilewright.autograd.emitter import accessed_shape
from tilewright.autograd.lifting import Program, lift
from tilewright.autograd.markers import DIFFERENTIATED
from tilewright.autograd.ops import Array, array_of, view_of
from tilewright.autograd.plan import Plan
from tilewright.autograd.schedule.workspace import Machine
from tilewright.autograd.structure import has_side_effect, paths_in, refusal
from tilewright.backends.cuda import driver
from tilewright.core.signature import ArraySpec, Hints, ListSpec, Size, Spec, TupleSpec
from tilewright.jobs import forking
from tilewright.jobs.deadline import Deadline
from tilewright.lang.translate import translate
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer, Device
from tilewright.runtime.kernel import kernel
from tilewright.runtime.usage import Usage
from tilewright.tile.ops import Access, BlockId

Grid = tuple[int, int, int]

_MOST_SHAPES = 256
"""For which one kernel keeps plans. Its compiled backward kernels outlast them."""
_MOST_VARIANTS = 16
"""Plans for one set of shapes, which differ in integers that the indices depend on."""
H100 = Machine(processors=132)
"""What kernels are derived for when they are only printed."""


def machine_of(device: Device | None) -> Machine:
    if device is not None and device.kind == "cuda" and driver.available():
        return Machine(driver.device(device.ordinal).multiprocessors)
    return Machine(os.cpu_count() or 1) if device is None or device.kind == "cpu" else H100


@dataclass(frozen=True)
class Request:
    """A launch to be differentiated. `wanted` has the numbers of the arguments that need a gradient."""

    function: kernel
    binding: Binding
    grid: Grid
    wanted: Collection[int]
    machine: Machine

    @property
    def usage(self) -> Usage:
        return pipeline.usage_for(self.function, self.binding.specs)


class _Plans:
    """One kernel's, by everything but the integers, with the least recently used first."""

    def __init__(self) -> None:
        self.by_shapes: OrderedDict[tuple, list[Plan]] = OrderedDict()
        self.lock = forking.Lock(is_reentrant=True)


def _plans_of(function: kernel) -> _Plans:
    """They are dropped with the kernel's code, when something that it reads has changed."""
    return function._current_code().setdefault(_Plans, _Plans())


def _layouts(binding: Binding) -> tuple[tuple[Layout, ...], ...]:
    return tuple(tuple(Layout(each.shape, each.strides) for each in argument.buffers) for argument in binding.arguments)


def plan_for(request: Request) -> Plan:
    binding, same_as = request.binding, _same_arrays(request)
    plans = _plans_of(request.function)
    key = (binding.specs, _layouts(binding), request.grid, frozenset(request.wanted), same_as, request.machine)
    with plans.lock:
        variants = plans.by_shapes.setdefault(key, [])
        plans.by_shapes.move_to_end(key)
        for plan in variants:
            if all(binding.arguments[plan.parameters.index(name)].value == n for name, n in plan.assumptions.items()):
                return plan
        variants.insert(0, new_plan(request))
        del variants[_MOST_VARIANTS:]
        if len(plans.by_shapes) > _MOST_SHAPES:
            plans.by_shapes.popitem(last=False)
        return variants[0]


def new_plan(request: Request, is_standalone: bool = False) -> Plan:
    return Deadline(f"the gradient of {request.function.__name__}").run(_derived, request, is_standalone)


def _derived(request: Request, is_standalone: bool) -> Plan:
    program = _program(request)
    wanted = [each for number, each in enumerate(program.parameters) if number in request.wanted]
    arrays = list(dict.fromkeys(each for each in wanted if isinstance(each, Array) and each.dtype.is_float))
    inspector = _inspector(program, request.binding, request.grid)
    for op in program.body.walk():
        if isinstance(op, Access) and not all(map(_has_distinct_elements, inspector.layouts[array_of(op)])):
            _refuse_shared_elements(op, arrays)
    return derive(program, arrays, inspector, request.machine, request.function._hints, is_standalone)


def _refuse_shared_elements(access: Access, wanted: Collection[Array]) -> None:
    """A gradient has an element for each index, so it would count memory that has several indices several times."""
    array, is_write = array_of(access), has_side_effect(access)
    if view_of(access).raw and (is_write or array in wanted):
        raise refusal(f"offsets into `{array.name}`, whose elements share memory", "pass a contiguous copy", access.loc)
    if is_write and array.dtype.is_float:
        raise refusal(f"a write to `{array.name}`, whose elements share memory", "pass a contiguous copy", access.loc)


def _program(request: Request) -> Program:
    function, same_as = request.function, _same_arrays(request)
    if type(function)._translate is not kernel._translate or not isinstance(
        pipeline.compiler_of(function), pipeline.TileCompiler
    ):
        raise refusal(f"{function.__name__}, which is not tile Python", "write its backward kernel by hand", None)
    specs = [_with_any_strides(spec) for spec in request.binding.specs]
    with function._watching():
        return lift(translate(DIFFERENTIATED, function._pyfunc, specs, Hints()), same_as)


def _with_any_strides(spec: Spec) -> Any:
    """With no stride a constant, each view shows which axes of its array it has."""
    match spec:
        case ArraySpec():
            return replace(spec, strides=(Size(),) * spec.ndim)
        case ListSpec():
            return ListSpec(_with_any_strides(spec.element))
        case TupleSpec():
            return TupleSpec(tuple(map(_with_any_strides, spec.items)), spec.cls)
    return spec


def _inspector(program: Program, binding: Binding, grid: Grid) -> Inspector:
    pairs = list(zip(program.parameters, binding.arguments, _layouts(binding)))
    layouts = {each: list(layouts) for each, _, layouts in pairs if isinstance(each, Array)}
    integers = {each: given.value for each, given, _ in pairs if isinstance(each, str) and isinstance(given.value, int)}
    return Inspector(grid, layouts, integers)


def _has_distinct_elements(layout: Layout) -> bool:
    if 0 in layout.shape:
        return True
    covered = 1
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape)):
        if extent > 1 and stride < covered:
            return False
        covered += stride * (extent - 1)
    return True


# ---- Arguments that share memory


def _same_arrays(request: Request) -> tuple[int, ...]:
    """For each argument, the first that is the same array and is written through one of them, or else itself."""
    arguments, usage = request.binding.arguments, request.usage
    same_as = list(range(len(arguments)))
    for written in usage.written:
        for number, argument in enumerate(arguments):
            pairs = itertools.product(arguments[written].buffers, argument.buffers)
            if not any(ours is not theirs and _overlap(ours, theirs) for ours, theirs in pairs):
                continue
            first, second = arguments[written].value, argument.value
            if not (isinstance(first, Buffer) and isinstance(second, Buffer) and _is_same(first, second)):
                cause = f"a write to `{arguments[written].name}`, which overlaps `{argument.name}`"
                raise refusal(cause, "pass the very same array for both, or a copy for one", usage.stores.get(written))
            same_as[written] = same_as[number] = min(same_as[written], same_as[number])
    return tuple(same_as)


def _is_same(first: Buffer, second: Buffer) -> bool:
    def base(buffer: Buffer) -> Any:
        parent = getattr(buffer.owner, "_base", None)
        return buffer.owner if parent is None else parent

    return first.slots == second.slots and first.dtype is second.dtype and base(first) is base(second)


def _overlap(first: Buffer, second: Buffer) -> bool:
    """Whether they have an element in common. Two columns of one matrix have not, though their ranges overlap."""
    if max(first.bounds[0], second.bounds[0]) >= min(first.bounds[1], second.bounds[1]):
        return False

    def stand_in(buffer: Buffer) -> np.ndarray:
        """NumPy solves the problem from the addresses, and never touches the memory."""
        size = buffer.dtype.bytes
        strides = tuple(stride * size for stride in buffer.strides)
        interface = {
            "version": 3,
            "shape": buffer.shape,
            "strides": strides,
            "typestr": f"<u{size}",
            "data": (buffer.address, True),
        }
        return np.asarray(type("Described", (), {"__array_interface__": interface})())

    return bool(np.shares_memory(stand_in(first), stand_in(second)))


# ---- A grid for a kernel that is only printed


def likely_grid(function: kernel, binding: Binding) -> Grid:
    """That of the last launch with these shapes, or else the largest on which each block has tiles of its own."""
    for key in reversed(_plans_of(function).by_shapes):
        if key[1] == _layouts(binding):
            return key[2]
    program = _program(Request(function, binding, (1, 1, 1), (), H100))
    paths, layouts = paths_in(inspectable(program.body)), _inspector(program, binding, (1, 1, 1)).layouts
    axes = sorted({op.axis for op in paths if isinstance(op, BlockId)})
    accesses = [op for op in paths if isinstance(op, Access) and not view_of(op).raw]
    for access in sorted(accesses, key=lambda op: not has_side_effect(op)):
        extents = [layouts[array_of(access)][0].shape[axis] for axis in view_of(access).order]
        sides = accessed_shape(access) if len(accessed_shape(access)) == len(extents) else (1,) * len(extents)
        for grid in _grids([-(-extent // side) for extent, side in zip(extents, sides)], axes):
            footprint = footprint_of(access, _inspector(program, binding, grid).instances(paths[access]))
            is_busy = len(np.unique(footprint.blocks)) == math.prod(grid)
            if footprint.touches_once and is_busy and (footprint.covers or not footprint.is_dense):
                return grid
    return 1, 1, 1


def _grids(counts: Sequence[int], axes: Sequence[int]) -> Iterator[Grid]:
    """Each way to deal counts of tiles out to the grid's axes or to loops, the largest grid first."""
    grids = set[Grid]()
    for choice in itertools.product([*axes, None], repeat=len(counts)):
        x, y, z = (math.prod(count for count, axis in zip(counts, choice) if axis == each) for each in range(3))
        grids.add((x, y, z))
    yield from sorted(grids, key=lambda grid: (math.prod(grid), grid), reverse=True)
