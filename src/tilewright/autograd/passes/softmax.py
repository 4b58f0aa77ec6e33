"""Holding a softmax's maximum still.

An online softmax carries a running maximum, and rescales its sums by `exp(peak - new_peak)` on each iteration. Those
factors telescope: with the final maximum in place of the running one, they are all 1 and the loop is a plain sum,
which needs no tape. If no output depends on the shift either, no gradient flows through the maximum at all. That
gives FlashAttention's backward pass, in which the row term `sum(dout * out)` is simply the cotangent of the total.
"""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.autograd.analysis.shifts import (
    ZERO,
    Change,
    NoProof,
    Shifts,
    renamed,
    shift_of,
    shifted_by,
    unguarded,
)
from tilewright.autograd.analysis.sums import is_sum
from tilewright.autograd.analysis.weights import MAXIMA, Scaled, is_row_maximum, is_weight, scores_of
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import Known, StopGradient
from tilewright.autograd.primal import Primal
from tilewright.autograd.structure import (
    applies,
    defined_in,
    free_in,
    has_side_effect,
    homes_in,
    paths_in,
    remove_ops,
    set_yielded,
    substitute,
)
from tilewright.ir.arith import Cast, Elementwise, constant_of
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Shape
from tilewright.tile.ops import Broadcast, Reduce, Reshape


def freeze_running_maxima(primal: Primal) -> None:
    """Later loops come first, since a softmax that continues in a second loop is only normalised after that one."""
    for loop in reversed([op for op in primal.executed() if isinstance(op, For)]):
        for peak in loop.carried:
            if peak in loop.carried and (softmax := _online_softmax(loop, loop.carried.index(peak))):
                _freeze(primal, softmax)
                remove_dead(primal.body)


def detach_maxima(primal: Primal) -> None:
    """Stops the gradient at each maximum that only shifts exponentials, as that of a softmax over one tile does."""
    homes = homes_in(primal.body)
    for op in reversed(primal.executed()):
        if len(op.results) != 1 or not op.result.dtype.is_float:
            continue
        peak, home = op.result, homes[op]
        candidates = (peak,) if isinstance(op, Reduce) else applies(peak, *MAXIMA)  # the latter gives it a floor
        if not (scores := [scores_of(each) for each in candidates if is_row_maximum(each)]):
            continue
        later = home.ops[home.ops.index(op) + 1 :]
        weights = [each.result for each in Block((), later).walk() if is_weight(each, scores, [peak])]
        if _is_invariant(later, {peak: shift_of(peak)}, [] if any(map(_is_own_floor, candidates)) else weights):
            with inserting(home, home.ops.index(op) + 1) as emitter:
                detached = emitter.value(StopGradient(peak), peak.dtype, peak.shape)
            detached.name = peak.name
            substitute(later, {peak: detached})


def _is_own_floor(value: Value) -> bool:
    """Whether a maximum may come from a value with a gradient and no weight, so that the total can be near zero."""
    return constant_of(value) is None and not isinstance(value.op, For) and not is_row_maximum(value)


def _is_invariant(rest: list[Op], changes: dict[Value, Change], weights: list[Value]) -> bool:
    """Whether nothing that the rest of a block stores or yields depends on the shift."""
    shifts = Shifts(changes, weights)
    try:
        shifts.follow(rest)
    except NoProof:
        return False
    return not any(value in shifts.changes for value in rest[-1].operands())


# ---- The proof


@dataclass
class _OnlineSoftmax:
    loop: For
    position: int
    """Of the running maximum, among the carried values."""
    maxima: dict[Value, Change]
    """Each value that the running maximum takes in an iteration."""
    sums: dict[int, Change]
    """The carried values that are rescaled, by position, with their change for a shift of the carried maximum."""
    rescalings: list[Value]
    weights: list[Value]
    """The exponentials of the very scores that the maximum is taken over."""


def _online_softmax(loop: For, position: int) -> _OnlineSoftmax | None:
    """Proves that the loop's results depend only on the last maximum, whatever the earlier ones were."""
    peak, last = loop.carried[position], loop.updated[position]
    maxima, scores = {peak: shift_of(peak)}, list[Scaled]()
    if not peak.dtype.is_float or last is peak or not _trace_maximum(last, maxima, scores, users(loop.body)):
        return None
    weights = [op.result for op in loop.body.walk() if is_weight(op, scores, maxima.keys() - {peak})]
    entering = _rescaled_candidates(loop, maxima)
    onwards = {shifted_by(maxima[last]): peak}
    try:
        for _ in range(2):  # the first pass finds how each sum changes, and the second checks that
            shifts = Shifts(maxima | {loop.carried[at]: change for at, change in entering.items()}, weights)
            shifts.follow(loop.body.ops)
            leaving = {at: shifts.changes[value] for at, value in enumerate(loop.updated) if value in shifts.changes}
            leaving = {at: change for at, change in leaving.items() if at != position and change is not ZERO}
            if any(shifted is not shifted_by(maxima[last]) for each in leaving.values() for shifted, _ in each.rates):
                return None
            assumed, entering = entering, {at: renamed(change, onwards) for at, change in leaving.items()}
    except NoProof:
        return None
    is_consistent = entering.keys() == assumed.keys() and all(entering[at].same_as(assumed[at]) for at in entering)
    if not (entering and is_consistent and all(_can_rescale(loop, at, change) for at, change in entering.items())):
        return None
    as_one = {shifted_by(change): peak for change in maxima.values()}
    rescalings = [
        value
        for value, change in shifts.changes.items()
        if applies(value, "exp", "exp2") and shifts.changes[applies(value, "exp", "exp2")[0]].is_bare
        if not renamed(change, as_one).rates
    ]
    inner_loops = [op for op in loop.body.walk() if isinstance(op, For)]
    if any(value in shifts.changes for op in inner_loops for value in (*op.operands(), *free_in(op.body))):
        return None
    softmax = _OnlineSoftmax(loop, position, maxima, entering, rescalings, weights)
    return softmax if _leaves_sums(softmax) else None


def _leaves_sums(softmax: _OnlineSoftmax) -> bool:
    """Whether the rescaled values become plain sums. A tape would hold them as the running maximum scaled them."""
    twins: dict[Value, Value] = {}
    loop = softmax.loop.clone(twins)
    _drop_rescalings(loop, [twins[value] for value in softmax.rescalings])
    return all(is_sum(loop, at) for at in softmax.sums)


def _drop_rescalings(loop: For, rescalings: list[Value]) -> None:
    ones = set(rescalings)
    unscaled: dict[Value, Value] = {}
    for op in loop.body.walk():
        op.substitute(unscaled)
        if isinstance(op, Reshape | Broadcast | Cast) and op.source in ones:
            ones.add(op.result)
        elif isinstance(op, Elementwise) and op.function == "mul" and ones.intersection(op.args):
            unscaled[op.result] = op.args[0] if op.args[1] in ones else op.args[1]
    remove_ops(loop.body, lambda op: any(result in unscaled for result in op.results))


def _trace_maximum(
    value: Value, maxima: dict[Value, Change], scores: list[Scaled], uses: dict[Value, list[Op]]
) -> bool:
    """Whether a value is the carried maximum, raised any number of times. It notes each step, and what raised it."""
    if value in maxima:
        return True
    source = unguarded(value)
    if isinstance(value.op, StopGradient) and len(uses[value.op.source]) == 1:
        source = value.op.source
    if source is not value:
        if _trace_maximum(source, maxima, scores, uses):
            maxima[value] = maxima[source]
    elif isinstance(value.op, If):
        at = value.op.results.index(value)
        if all(_trace_maximum(side.yielded[at], maxima, scores, uses) for side in value.op.regions()):
            maxima[value] = shift_of(value)
    elif operands := applies(value, *MAXIMA):
        for earlier, other in (operands, operands[::-1]):
            if value not in maxima and _trace_maximum(earlier, maxima, scores, uses):
                maxima[value] = shift_of(value)
                scores.append(scores_of(other))
    return value in maxima


def _rescaled_candidates(loop: For, maxima: dict[Value, Change]) -> dict[int, Change]:
    """At first, every float that the loop carries may be a sum with any change."""
    return {at: ZERO for at, value in enumerate(loop.carried) if value.dtype.is_float and value not in maxima}


def _spread_shape(change: Change) -> Shape | None:
    """The shape from which a broadcast of the maximum gives each element its own shift, if there is one."""
    elements = change.elements
    shape = tuple(side if np.ptp(elements, axis=axis).any() else 1 for axis, side in enumerate(elements.shape))
    spread = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), elements.shape)
    return shape if np.array_equal(spread, elements) else None


def _can_rescale(loop: For, at: int, change: Change) -> bool:
    if change is ZERO or change.is_additive:
        return False
    inside = defined_in(loop.body)
    if any(scalar in inside for _, monomial in change.rates for scalar, _ in monomial):
        return False
    shape, peak = _spread_shape(change), next(iter(change.rates))[0]
    return constant_of(loop.initial[at]) == 0 or (shape is not None and math.prod(shape) == peak.size)


# ---- The rewrite


def _freeze(primal: Primal, softmax: _OnlineSoftmax) -> None:
    loop, position = softmax.loop, softmax.position
    home, path = homes_in(primal.body)[loop], paths_in(primal.body)[loop]
    carried, result = loop.carried[position], loop.results[position]
    rest = home.ops[home.ops.index(loop) + 1 :]
    after = {loop.results[at]: renamed(change, {carried: result}) for at, change in softmax.sums.items()}
    start = loop.initial[position]
    weights = [] if _is_own_floor(start) else softmax.weights
    is_invariant = _is_invariant(rest, after | {result: shift_of(result)}, weights)

    with inserting(home, home.ops.index(loop)) as emitter:
        peak = primal.recall(emitter, result, path)
        if not is_invariant:
            peak = emitter.value(Known(_maximum_alone(emitter, primal, softmax), peak), peak.dtype, peak.shape)
        shift = emitter.where(emitter.apply("lt", -math.inf, peak), peak, 0.0)  # for a row that saw nothing
        shift.name = result.name
        initial = list(loop.initial)
        for at, change in softmax.sums.items():
            if constant_of(initial[at]) != 0:
                initial[at] = _rescaled(emitter, initial[at], change, emitter.apply("sub", shift, initial[position]))
        loop.initial = tuple(initial)
        frozen = dict.fromkeys(softmax.maxima, shift) | {value: emitter.like(value, 1) for value in softmax.rescalings}
    _drop_rescalings(loop, softmax.rescalings)
    substitute(loop.body.ops, frozen)
    set_yielded(loop.body, [carried if at == position else value for at, value in enumerate(loop.updated)])
    substitute(rest, {result: peak})
    primal.bounded.update(softmax.weights)


def _maximum_alone(emitter: Emitter, primal: Primal, softmax: _OnlineSoftmax) -> Value:
    """A loop of its own for a maximum that needs a gradient. Only that is taped."""
    twins: dict[Value, Value] = {}
    twin = emitter.append(softmax.loop.clone(twins))
    remove_ops(twin.regions()[0], has_side_effect)
    primal.origin |= {new: primal.origin[old] for old, new in twins.items() if old in primal.origin}
    return twin.results[softmax.position]


def _rescaled(emitter: Emitter, value: Value, change: Change, shift: Value) -> Value:
    """What a value becomes when the maximum is shifted by this much."""
    exponent = emitter.like(shift, 0)
    for (_, monomial), rate in change.rates.items():
        term = emitter.apply("mul", shift, rate)
        for scalar, power in monomial:
            factor = emitter.broadcast(emitter.reshape(emitter.cast(scalar, shift.dtype), ()), shift.shape)
            for _ in range(abs(power)):
                term = emitter.apply("mul" if power > 0 else "div", term, factor)
        exponent = emitter.apply("add", exponent, term)
    shape = _spread_shape(change)
    assert shape is not None
    factors = emitter.cast(emitter.reshape(emitter.apply("exp", exponent), shape), value.dtype)
    return emitter.apply("mul", value, emitter.broadcast(factors, value.shape))
