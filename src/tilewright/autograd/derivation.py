"""The steps from a forward program to a plan, in order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.autograd.analysis.activity import Activity, Hazards
from tilewright.autograd.analysis.batches import scope_of
from tilewright.autograd.analysis.inspector import Inspector
from tilewright.autograd.analysis.memory import Memory, Writing
from tilewright.autograd.emitter import inserting
from tilewright.autograd.lifting import Program
from tilewright.autograd.ops import Array, array_of, cotangent_dtype, is_extremum, written_tile
from tilewright.autograd.passes.loops import close_inductions, count_iterations, iteration_count, replay_while_loops
from tilewright.autograd.passes.saving import save_contenders, save_results, separate_loads
from tilewright.autograd.passes.simplify import hoist_invariants, remove_markers, simplify, tidy
from tilewright.autograd.passes.softmax import detach_maxima, freeze_running_maxima
from tilewright.autograd.plan import Allocation, Part, Plan
from tilewright.autograd.primal import Primal
from tilewright.autograd.reverse import Contest, Context, adjoint_of
from tilewright.autograd.schedule.contests import hold_contests
from tilewright.autograd.schedule.scheduler import Scheduler
from tilewright.autograd.schedule.workspace import Machine, Workspace
from tilewright.autograd.scope import Numbers
from tilewright.autograd.structure import Names, Path, has_side_effect, homes_in, refusal, remove_ops
from tilewright.autograd.tapes import Tapes
from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder, PaddingMode
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.tile.ops import Access, Atomic, Gather, Load


@dataclass(frozen=True)
class Problem:
    """All that a derivation depends on. It holds no array, so a plan may keep it."""

    program: Program
    wanted: Collection[Array]
    """The arrays that need a gradient."""
    numbers: Numbers
    machine: Machine
    hints: Mapping[str, Any]
    is_standalone: bool = False
    """Whether the plan is to have its own forward kernel, even if that saves nothing."""
    is_dynamic: bool = False
    """Whether it is for a graph with dynamic shapes, and so should serve as many as it can."""


def derive(problem: Problem, unused: Collection[str] = (), agreed: Mapping[int, str] = {}) -> Plan:
    """A plan, in which the `unused` outputs have no gradient, and tapes have the `agreed` names."""
    program, wanted = problem.program, problem.wanted
    forward, names = program.body.clone({}), Names(program.names.taken)
    inspector = Inspector.of(program.parameters, problem.numbers)
    tidy(forward)
    count_iterations(forward)
    plan = Plan([each if isinstance(each, str) else each.name for each in program.parameters])
    plan.gradients = {array.name: [] for array in wanted}
    inspected = inspectable(forward)
    memory = Memory(inspected, inspector, problem.is_dynamic)
    workspace = Workspace(program.name, names, inspector, memory, problem.machine, plan)
    tapes = Tapes(forward, inspector.grid, names, "saved", agreed)
    reread = {array for array, output in memory.outputs.items() if output.is_reread}

    primal = Primal.of(tapes)
    _prepare(primal, reread)
    ignored = {array for array in memory.outputs if array.name in unused} - reread
    context = _analyse(primal, wanted, reread, ignored, workspace)
    adjoint = adjoint_of(primal.body, context)
    remove_markers(adjoint)
    simplify(adjoint)
    hold_contests(adjoint, context.contests.values(), workspace)
    changing = [gradient for array, gradient in context.upstream.items() if array in context.in_order]
    Scheduler(adjoint, changing, workspace).run()

    _save(tapes, problem.hints, problem.is_standalone, workspace)
    plan.assumptions, plan.tapes = inspector.consulted, tapes.positions()
    plan.scope = scope_of(program.body, inspected, wanted, problem.numbers, workspace)
    return plan


def inspectable(forward: Block) -> Block:
    """A copy in which the inspector can follow the most."""
    body = forward.clone({})
    remove_markers(body)
    hoist_invariants(body)
    close_inductions(body)
    return body


def _prepare(primal: Primal, reread: Collection[Array]) -> None:
    """Rewrites the primal so that its loops are sums wherever they can be."""
    replay_while_loops(primal)
    save_contenders(primal)
    separate_loads(primal, reread)
    hoist_invariants(primal.body)
    merge_common(primal.body)
    close_inductions(primal.body)
    remove_dead(primal.body)
    freeze_running_maxima(primal)
    detach_maxima(primal)
    save_results(primal)


def _analyse(
    primal: Primal, wanted: Collection[Array], reread: set[Array], unused: set[Array], workspace: Workspace
) -> Context:
    """Finds what is active, and gives each differentiable output the arrays that its gradient needs."""
    memory, plan = workspace.memory, workspace.plan
    activity = Activity(primal.body, {*wanted, *(array for array in reread if array.dtype.is_float)}, unused)
    outputs = {array_of(op) for op in activity.writes if written_tile(op) in activity.varied or array_of(op) in wanted}
    outputs |= {array for array in reread if array.dtype.is_float}
    upstream, cleared, contests, in_order = {}, {}, {}, set()
    for array, output in memory.outputs.items():
        if output.is_covered and array not in memory.reads:
            plan.replaced.add(array.name)
        if array not in outputs:
            continue
        name = plan.upstream[array.name] = workspace.names.fresh(f"d_{array.name}")
        remaining = upstream[array] = replace(array, name=name)
        if output.writing is Writing.IN_ORDER:
            _refuse_extrema(memory.writes[array])
            in_order.add(array)
            remaining = upstream[array] = _copy(array, f"{name}_left", cotangent_dtype(array.dtype), name, workspace)
        elif array in memory.raw:
            remaining = upstream[array] = _copy(array, f"{name}_strided", array.dtype, name, workspace)
        if output.writing is Writing.EXTREME:
            contests[array] = _contest(array, workspace)
        if array in wanted and not output.is_covered:
            if output.writing in (Writing.ONCE, Writing.EXTREME):
                dtype = array.dtype if output.writing is Writing.ONCE else cotangent_dtype(array.dtype)
                remaining = cleared[array] = _copy(array, f"{name}_left", dtype, name, workspace)
            plan.gradients[array.name].append(Part(remaining.name))
    # Of several outputs, the loss may ignore one, and a compiled graph then passes zeros for its gradient.
    ignorable = outputs if len(outputs) > 1 else set()
    hazards = Hazards(activity, {*memory.partial, *in_order, *contests, *ignorable}, primal.bounded)
    return Context(
        activity.active,
        hazards.wild,
        hazards.masked,
        hazards.vanishing,
        primal,
        wanted,
        upstream,
        in_order,
        reread,
        cleared,
        contests,
    )


def _refuse_extrema(writes: Collection[Access]) -> None:
    """The gradient belongs to the update that won, and only the final value shows which did."""
    for op in filter(is_extremum, writes):
        cause = f"an atomic extremum in `{array_of(op).name}`, which the kernel also reads or writes in another way"
        raise refusal(cause, "do the rest in a launch of its own, or use another array for it", op.loc)


def _contest(array: Array, workspace: Workspace) -> Contest:
    ties, allocation = workspace.companion(array, f"{array.name}_ties", int32, is_zeroed=True)
    workspace.plan.backward.allocations.append(allocation)
    return Contest(_copy(array, f"{array.name}_best", array.dtype, array.name, workspace), ties)


def _copy(array: Array, wish: str, dtype: Any, original: str, workspace: Workspace) -> Array:
    copy, allocation = workspace.companion(array, wish, dtype, copy_of=original)
    workspace.plan.backward.allocations.append(allocation)
    return copy


def _save(tapes: Tapes, hints: Mapping[str, Any], is_standalone: bool, workspace: Workspace) -> None:
    """Makes the forward stage keep all that the backward kernels read."""
    plan, forward = workspace.plan, tapes.body
    needed = {name for launch in plan.backward.launches for name in launch.source.parameters}
    needed |= {each.copy_of for each in plan.backward.allocations if each.copy_of}
    for array in workspace.inspector.layouts:
        if array.name in needed and array in workspace.memory.outputs:
            before, allocation = workspace.companion(array, f"{array.name}_before", array.dtype, copy_of=array.name)
            plan.forward.allocations.append(allocation)
            plan.saved[array.name] = before.name
        elif array.name in needed:
            plan.saved[array.name] = array.name
    recorded = tapes.named(needed)
    if not (recorded or is_standalone):
        return
    capacities = _Capacities(forward, workspace)
    for tape in recorded:
        shape = (*tapes.blocks, *capacities.along(tape.path), *tape.sides)
        plan.forward.allocations.append(Allocation(tape.array.name, tape.array.dtype, [shape]))
        plan.saved[tape.array.name] = tape.array.name
    capacities.add_measuring_kernel()
    tapes.record(recorded)
    for op in forward.walk():
        if isinstance(op, Load) and op.padding is PaddingMode.UNDETERMINED:
            op.padding = PaddingMode.ZERO  # as compiled code has it; a tape keeps the padding too
    remove_markers(forward)
    tidy(forward)
    summary = "The forward kernel, which also saves what the backward kernels need."
    plan.forward.launches.append(replace(workspace.launch("forward", summary, forward), hints=hints))


class _Capacities:
    """The most iterations that each loop with a tape makes: from the inspector, or else measured before each launch."""

    def __init__(self, forward: Block, workspace: Workspace) -> None:
        self.forward, self.workspace = forward, workspace
        self.unknown: dict[For | Loop, str] = {}

    def along(self, path: Path) -> list[int | str]:
        return [self._of(op, path[:depth]) for depth, (op, _) in enumerate(path) if isinstance(op, For | Loop)]

    def _of(self, loop: For | Loop, path: Path) -> int | str:
        counts = self.workspace.inspector.instances(path).iteration_counts(loop) if isinstance(loop, For) else None
        if counts is not None:
            return int(counts.max(initial=0))
        if loop not in self.unknown:
            self.unknown[loop] = self.workspace.names.fresh("most_iterations")
        return self.unknown[loop]

    def add_measuring_kernel(self) -> None:
        if not self.unknown:
            return
        workspace, body = self.workspace, self.forward.clone({})
        twins, homes = dict(zip(self.forward.walk(), body.walk())), homes_in(body)
        counts = Array(workspace.names.fresh("iteration_counts"), int32, 1)
        remove_ops(body, has_side_effect)
        for position, loop in enumerate(map(twins.__getitem__, self.unknown)):
            with inserting(homes[loop], homes[loop].ops.index(loop) + 1) as emitter:
                count = (
                    iteration_count(emitter, loop.start, loop.stop, loop.step)
                    if isinstance(loop, For)
                    else loop.results[-1]
                )
                at, update = emitter.integers([position]), emitter.cast(count, int32)
                emitter.value(Atomic("max", emitter.view(counts), at, None, update, order=MemoryOrder.RELAXED), int32)
        remove_markers(body)
        tidy(body)
        for op in body.walk():
            output = workspace.memory.outputs.get(array_of(op)) if isinstance(op, Load | Gather) else None
            if output and output.is_reread:
                cause = "a loop whose length depends on what the kernel itself has stored"
                raise refusal(cause, "keep that value in a variable", op.loc)
        workspace.plan.measured = list(self.unknown.values())
        workspace.plan.measuring.allocations.append(
            Allocation(counts.name, int32, [(len(self.unknown),)], is_zeroed=True)
        )
        summary = "Finds how long the tapes must be."
        workspace.plan.measuring.launches.append(workspace.launch("lengths", summary, body))
