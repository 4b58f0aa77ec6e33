"""What a derivation leaves: arrays to allocate and kernels to launch, and the launches that they serve."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from tilewright.autograd.printer import Source
from tilewright.autograd.scope import Given, Numbers, Scope
from tilewright.core.dtypes import DType
from tilewright.runtime.kernel import kernel

Bindings = dict[str, Any]
"""Arrays, lists of arrays and numbers, by name."""


@dataclass(frozen=True)
class Allocation:
    """An array, or a list with an item for each shape. A name in a shape stands for a measured count of iterations."""

    name: str
    dtype: DType
    shapes: Sequence[tuple[int | str, ...]]
    is_list: bool = False
    strides: Sequence[tuple[int, ...]] | None = None
    """Given only where the kernel addresses the array by offsets. Otherwise it is row-major."""
    is_zeroed: bool = False
    copy_of: str | None = None

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it is one row-major array of a known shape, with nothing in it."""
        is_measured = any(isinstance(side, str) for side in self.shapes[0])
        return not (self.is_list or self.strides or self.is_zeroed or self.copy_of or is_measured)


@dataclass(frozen=True)
class Launch:
    source: Source
    grid: tuple[int, ...]
    hints: Mapping[str, Any] = field(default_factory=dict)
    is_on_forward_grid: bool = True
    sweeps: int | None = None
    """The axis of the forward grid over which each of its blocks loops, however long that is."""

    @functools.cached_property
    def kernel(self) -> kernel:
        compiled = self.source.kernel
        return compiled.replace_hints(**self.hints) if self.hints else compiled


@dataclass
class Stage:
    allocations: list[Allocation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """A term of a gradient. If it `is_stacked`, its first axis is still to be summed over."""

    name: str
    is_stacked: bool = False


@dataclass(eq=False)
class Plan:
    parameters: list[str]
    """The name of each of the launch's run-time arguments."""
    constants: dict[str, int] = field(default_factory=dict)
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    measuring: Stage = field(default_factory=Stage)
    """Finds the most iterations that loops with tapes make, where that depends on the arrays' contents."""
    measured: list[str] = field(default_factory=list)
    """The names of those counts, in the order of the one array that `measuring` allocates."""
    forward: Stage = field(default_factory=Stage)
    """If it has no launch, the user's kernel serves as it is."""
    saved: dict[str, str] = field(default_factory=dict)
    """Each array that the backward stage reads, with the name that it has after the forward stage."""
    upstream: dict[str, str] = field(default_factory=dict)
    """Each differentiable output, with the name of its gradient."""
    backward: Stage = field(default_factory=Stage)
    gradients: dict[str, list[Part]] = field(default_factory=dict)
    """For each array that needs a gradient, the parts to be added. For an output, that is of its earlier contents."""
    replaced: set[str] = field(default_factory=set)
    """The outputs of whose earlier contents nothing is left or used."""
    assumptions: dict[str, int] = field(default_factory=dict)
    """The integer arguments that the plan was made for."""
    placed_tables: dict[Any, Bindings] = field(default_factory=dict)
    """The tables as arrays, for each device that has needed them."""
    tapes: dict[int, str] = field(default_factory=dict)
    """See `Tapes.positions`."""
    scope: Scope = field(default_factory=lambda: Scope({}))
    without: Callable[[frozenset[str]], "Plan | None"] = lambda unused: None
    """A plan whose backward stage can follow this one's forward stage, and leaves out the work of unused outputs."""

    def resized(self, numbers: Numbers) -> "Plan":
        """The plan for a launch in its scope."""
        numbers = {**numbers, **self.scope.fixed}

        def own(sides: Sequence[Any]) -> tuple:
            return tuple(numbers[side.dimension] if isinstance(side, Given) else side for side in sides)

        def stage(original: Stage) -> Stage:
            allocations = [
                replace(each, shapes=[*map(own, each.shapes)], strides=each.strides and [*map(own, each.strides)])
                for each in original.allocations
            ]
            return Stage(allocations, [replace(each, grid=own(each.grid)) for each in original.launches])

        @functools.cache
        def without(unused: frozenset[str]) -> Plan | None:
            narrower = self.without(unused)
            return narrower.resized(numbers) if narrower and narrower.scope.admits(numbers) else None

        return replace(
            self,
            constants=dict(zip(self.constants, own([*self.constants.values()]))),
            measuring=stage(self.measuring),
            forward=stage(self.forward),
            backward=stage(self.backward),
            without=without,
        )

    def for_gradients_of(self, used: Collection[str]) -> "Plan":
        """The plan to run backwards, if only these outputs have a gradient. It may still want zeros for others."""
        unused = frozenset(self.upstream).difference(used)
        return (self.without(unused) if unused else None) or self


class Framework(Protocol):
    """The array library that a plan runs on."""

    def empty(self, dtype: DType, shape: tuple[Any, ...]) -> Any:
        """`allocate` in the usual case, which costs the host least."""

    def allocate(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, is_zeroed: bool, copy_of: Any
    ) -> Any: ...

    def tables(self, plan: Plan) -> Bindings: ...

    def launch(self, launch: Launch, bindings: Bindings) -> None:
        """Afterwards the bindings hold what the kernel wrote."""

    def integers(self, array: Any) -> list[int]:
        """Waits for an array's contents."""


def allocate(allocations: Sequence[Allocation], bindings: Bindings, framework: Framework) -> None:
    for each in allocations:
        if each.is_plain:
            bindings[each.name] = framework.empty(each.dtype, each.shapes[0])
            continue
        originals = bindings[each.copy_of] if each.copy_of else None
        items = [
            framework.allocate(
                each.dtype,
                tuple(bindings[side] if isinstance(side, str) else side for side in shape),
                each.strides[number] if each.strides else None,
                each.is_zeroed,
                originals[number] if originals is not None and each.is_list else originals,
            )
            for number, shape in enumerate(each.shapes)
        ]
        bindings[each.name] = items if each.is_list else items[0]


def run(stage: Stage, bindings: Bindings, framework: Framework) -> None:
    allocate(stage.allocations, bindings, framework)
    for launch in stage.launches:
        framework.launch(launch, bindings)


def run_forward(plan: Plan, bindings: Bindings, framework: Framework) -> None:
    """All of the forward pass, except the launch of the user's own kernel if the plan has none in its place."""
    bindings |= plan.constants
    if plan.measured:
        run(plan.measuring, bindings, framework)
        bindings |= zip(plan.measured, framework.integers(bindings[plan.measuring.allocations[0].name]))
    run(plan.forward, bindings, framework)


def run_backward(plan: Plan, bindings: Bindings, framework: Framework) -> None:
    """The bindings have the launch's numbers, the saved arrays and the outputs' gradients."""
    bindings |= plan.constants
    bindings |= framework.tables(plan)
    run(plan.backward, bindings, framework)
