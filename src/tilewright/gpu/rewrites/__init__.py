"""Changes to a function in the tile IR that only a GPU wants, and the order in which they are made."""

from collections.abc import Callable
from functools import partial

from tilewright.gpu.plan import Plan, is_lighter, overflows, resident_blocks
from tilewright.gpu.rewrites.halving import halve
from tilewright.gpu.rewrites.lookahead import look_ahead
from tilewright.gpu.rewrites.overlap import postpone_folds
from tilewright.gpu.rewrites.prepare import prepare
from tilewright.gpu.rewrites.sentinels import mask_sentinels
from tilewright.gpu.rewrites.thinning import thin
from tilewright.gpu.rewrites.unrolling import unroll
from tilewright.gpu.survey import Survey
from tilewright.ir.nodes import Op
from tilewright.layout.linear import log2
from tilewright.tile.function import Function


def rewrite(function: Function, plan: Plan, cramped: bool) -> Survey:
    """The survey of a copy of `function` that suits a multiprocessor."""
    survey = _spread(Survey(prepare(function, plan.target)), plan)

    def apply(name: str, change: Callable[[Survey], list[Op]], reason: str) -> bool:
        nonlocal survey
        changed = change(survey) if plan.allows(name) else []
        for op in changed:
            plan.explain(op, reason)
        survey = Survey(survey.function) if changed else survey
        return bool(changed)

    if not survey.mmas:
        apply("unrolling", unroll, "unrolled, so that its loads start together")
    survey = _fit(survey, plan, cramped)
    thinner = partial(thin, stage_bytes=plan.target.shared_bytes * 2 // 7)
    while apply("thinning", thinner, "twice the trips of half the depth, so that three stages fit in shared memory"):
        pass
    apply("sentinels", mask_sentinels, "its index's `where` acts as a mask, if what it puts there is outside the array")
    if plan.target.has_hopper:
        apply("late_folds", postpone_folds, "finished while the next product runs")
    if not survey.mmas:
        apply("prefetch", partial(look_ahead, alone=overflows(survey)), "L2 is asked early for the next tile")
    return survey


def _spread(survey: Survey, plan: Plan) -> Survey:
    """A kernel that strides over its work was given a grid `num_ctas` times smaller, so each block gets that many."""
    if survey.mmas and resident_blocks(survey) and plan.allows("halving"):
        for bit in range(log2(survey.function.hints.num_ctas or 1)):
            if not (halved := halve(survey, bit)):
                break
            survey = Survey(halved)
    return survey


def _fit(survey: Survey, plan: Plan, cramped: bool) -> Survey:
    """Halves until the tiles fit in registers, and if `cramped`, once more."""
    parts = 1
    while plan.allows("halving") and ((over := overflows(survey)) or cramped):
        if not (halved := halve(survey, parts=parts)) or not is_lighter(smaller := Survey(halved), survey):
            break
        survey, parts, cramped = smaller, 2 * parts, cramped and over
    if parts > 1:
        plan.explain(None, f"each block runs in {parts} parts, since its tiles would not fit in registers")
    return survey
