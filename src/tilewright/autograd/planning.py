"""Finding the plan for a launch: the one that an earlier launch like it had, or else a new one."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from tilewright.autograd.analysis.footprints import footprint_of
from tilewright.autograd.analysis.inspector import Inspector, Layout
from tilewright.autograd.derivation import Problem, derive, inspectable
from tilewright.autograd.emitter import accessed_shape
from tilewright.autograd.lifting import Program, lift
from tilewright.autograd.markers import DIFFERENTIATED
from tilewright.autograd.ops import Array, array_of, view_of
from tilewright.autograd.plan import Plan
from tilewright.autograd.schedule.workspace import Machine
from tilewright.autograd.scope import Dimension, Numbers
from tilewright.autograd.structure import has_side_effect, paths_in, refusal
from tilewright.backends.cuda import driver
from tilewright.core.signature import ArraySpec, Hints, ListSpec, ScalarSpec, Size, Spec, TupleSpec
from tilewright.jobs import forking
from tilewright.jobs.deadline import Deadline
from tilewright.lang.translate import translate
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer, Device
from tilewright.runtime.kernel import kernel
from tilewright.runtime.usage import Usage
from tilewright.tile.ops import Access, BlockId

T = TypeVar("T")
Grid = tuple[int, int, int]
Layouts = tuple[tuple[Layout, ...], ...]
"""For each run-time argument, those of its arrays."""

_MOST_PLANS = 256
"""In one family. Their compiled backward kernels outlast them."""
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


@dataclass
class _Family:
    """The plans for launches that differ only in their numbers, with the most recently used first."""

    program: Program
    plans: list[Plan] = field(default_factory=list)


class _Families:
    """One kernel's."""

    def __init__(self) -> None:
        self.by_kind: dict[tuple, _Family] = {}
        self.grids: dict[Layouts, Grid] = {}
        """The last grid for each of the latest sets of shapes."""
        self.lock = forking.Lock(is_reentrant=True)


def _families_of(function: kernel) -> _Families:
    """They are dropped with the kernel's code, when something that it reads has changed."""
    return function._current_code().setdefault(_Families, _Families())


def _layouts(binding: Binding) -> Layouts:
    return tuple(tuple(Layout(each.shape, each.strides) for each in argument.buffers) for argument in binding.arguments)


def _numbers(program: Program, binding: Binding, grid: Sequence[Any], layouts: Layouts) -> Numbers:
    numbers = {Dimension("grid", axis=axis): blocks for axis, blocks in enumerate(grid)}
    for parameter, argument, items in zip(program.parameters, binding.arguments, layouts):
        if isinstance(parameter, str):
            numbers |= {Dimension("value", parameter): argument.value} if isinstance(argument.value, int) else {}
            continue
        if parameter.is_list:
            numbers[Dimension("length", parameter.name)] = len(items)
        for item, layout in enumerate(items):
            for attribute, sizes in layout._asdict().items():
                numbers |= {Dimension(attribute, parameter.name, axis, item): size for axis, size in enumerate(sizes)}
    return numbers


def plan_for(request: Request, symbolic: tuple[Sequence[Any], Layouts] | None = None) -> Plan:
    """With dynamic shapes, the request is an example of the `symbolic` grid and layouts, and the plan is for those."""
    binding, layouts, families = request.binding, _layouts(request.binding), _families_of(request.function)
    is_dynamic = symbolic is not None
    kind = (_generic(binding.specs), frozenset(request.wanted), _same_arrays(request), request.machine, is_dynamic)
    with families.lock:
        if kind not in families.by_kind:
            families.by_kind[kind] = _Family(_with_deadline(request.function.__name__, _program, request))
        program, plans = families.by_kind[kind].program, families.by_kind[kind].plans
        numbers = _numbers(program, binding, request.grid, layouts)
        plan = next((each for each in plans if each.scope.admits(numbers)), None)
        plan = plan or _new_plan(replace(_problem(request, program, numbers), is_dynamic=is_dynamic))
        plans[:] = [plan, *(each for each in plans if each is not plan)][:_MOST_PLANS]
        if len(families.grids) >= _MOST_PLANS:
            families.grids.clear()
        families.grids[layouts] = request.grid
    if symbolic:
        numbers = _numbers(program, binding, *symbolic)
        plan.scope.admits(numbers)  # It does, as it did the example. Asking makes the graph check that of each call.
    return plan.resized(numbers)


def standalone_plan(request: Request) -> Plan:
    """One that has its own forward kernel, to be printed."""
    program = _with_deadline(request.function.__name__, _program, request)
    numbers = _numbers(program, request.binding, request.grid, _layouts(request.binding))
    return _new_plan(replace(_problem(request, program, numbers), is_standalone=True))


def _with_deadline(name: str, function: Callable[..., T], *args: Any) -> T:
    return Deadline(f"the gradient of {name}").run(function, *args)


def _problem(request: Request, program: Program, numbers: Numbers) -> Problem:
    wanted = [each for number, each in enumerate(program.parameters) if number in request.wanted]
    arrays = list(dict.fromkeys(each for each in wanted if isinstance(each, Array) and each.dtype.is_float))
    layouts = Inspector.of(program.parameters, numbers).layouts
    for op in program.body.walk():
        if isinstance(op, Access) and not all(map(_has_distinct_elements, layouts[array_of(op)])):
            _refuse_shared_elements(op, arrays)
    return Problem(program, arrays, numbers, request.machine, request.function._hints)


def _new_plan(problem: Problem) -> Plan:
    plan = _with_deadline(problem.program.name, derive, problem)
    if plan.scope.enlarged and not problem.is_standalone:
        wider = _new_plan(replace(problem, numbers=plan.scope.enlarged))
        if wider.scope.admits(problem.numbers):
            return wider

    @functools.cache
    def without(unused: frozenset[str]) -> Plan | None:
        """Less work can need more: a loop that is no longer a recurrence starts from its initial values."""
        narrower = _with_deadline(problem.program.name, derive, problem, unused, plan.tapes)
        return narrower if narrower.saved.keys() <= plan.saved.keys() else None

    plan.without = without
    return plan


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
    with function._watching():
        return lift(translate(DIFFERENTIATED, function._pyfunc, _generic(request.binding.specs), Hints()), same_as)


def _generic(specs: Sequence[Spec]) -> tuple[Any, ...]:
    """Without the facts that only make code faster. With no stride a constant, each view shows which axes it has."""

    def generic(spec: Spec) -> Any:
        match spec:
            case ArraySpec():
                extents = tuple(Size(extent.constant) for extent in spec.extents)
                return replace(spec, extents=extents, strides=(Size(),) * spec.ndim, alignment=1, alias_group=None)
            case ScalarSpec():
                return ScalarSpec(spec.dtype)
            case ListSpec():
                return ListSpec(generic(spec.element))
            case TupleSpec():
                return TupleSpec(_generic(spec.items), spec.cls)
        return spec

    return tuple(map(generic, specs))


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
    if last := _families_of(function).grids.get(_layouts(binding)):
        return last
    program = _program(Request(function, binding, (1, 1, 1), (), H100))

    def inspector(grid: Grid) -> Inspector:
        return Inspector.of(program.parameters, _numbers(program, binding, grid, _layouts(binding)))

    paths, layouts = paths_in(inspectable(program.body)), inspector((1, 1, 1)).layouts
    axes = sorted({op.axis for op in paths if isinstance(op, BlockId)})
    accesses = [op for op in paths if isinstance(op, Access) and not view_of(op).raw]
    for access in sorted(accesses, key=lambda op: not has_side_effect(op)):
        extents = [layouts[array_of(access)][0].shape[axis] for axis in view_of(access).order]
        sides = accessed_shape(access) if len(accessed_shape(access)) == len(extents) else (1,) * len(extents)
        for grid in _grids([-(-extent // side) for extent, side in zip(extents, sides)], axes):
            footprint = footprint_of(access, inspector(grid).instances(paths[access]))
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
