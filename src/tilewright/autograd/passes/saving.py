"""Choosing what the backward kernels load from the forward kernel, instead of computing it again."""

from collections.abc import Collection
from dataclasses import fields

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.emitter import inserting
from tilewright.autograd.ops import Array, Known, Read, StopGradient, array_of, is_extremum
from tilewright.autograd.primal import Primal
from tilewright.autograd.structure import Path, applies, closure, homes_in, loops_on, substitute
from tilewright.core.dtypes import DType, bfloat16, float32
from tilewright.core.modes import PaddingMode
from tilewright.ir.arith import Cast
from tilewright.ir.control import For, If, Yield
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.tile.ops import Access, Atomic, Gather, Load, Mma, Reduce

_LONG_ROW = 512
"""A reduction over this many elements is worth saving: it takes a barrier, and its result is under 1% of the row."""


def separate_loads(primal: Primal, reread: Collection[Array]) -> None:
    """A load from an array that is written and read again comes from a tape. All others become Reads."""
    homes, executed = homes_in(primal.body), primal.executed()
    for op, home in homes.items():
        if isinstance(op, Load | Gather) and array_of(op) in reread and op in executed:
            _recall_results(primal, op, home, executed[op])
        elif isinstance(op, Load):
            read = Read(**{field.name: getattr(op, field.name) for field in fields(op)})  # type: ignore[arg-type]
            read.checked, read.loc, read.results = True, op.loc, op.results
            if read.padding is PaddingMode.UNDETERMINED:
                read.padding = PaddingMode.ZERO  # it is multiplied by a zero cotangent, so it must be finite
            read.result.op = home.ops[home.ops.index(op)] = read


def save_contenders(primal: Primal) -> None:
    """The updates of atomic extrema come from tapes, since one that is computed again might differ in its last bit."""
    homes = homes_in(primal.body)
    for op, path in primal.executed().items():
        if isinstance(op, Atomic) and is_extremum(op):
            depth = len(primal.tapes.paths[primal.origin[op.update]])
            with inserting(homes[op], homes[op].ops.index(op)) as emitter:
                recalled = primal.recall(emitter, op.update, path[:depth])
                op.update = emitter.value(Known(op.update, recalled), recalled.dtype, recalled.shape)


def save_results(primal: Primal) -> None:
    """Saves the results of loops and of long reductions, but not on every iteration of a loop that itself reduces."""
    homes, uses = homes_in(primal.body), users(primal.body)
    for op, path in primal.executed().items():
        if any(value.dtype.is_float for loop in loops_on(path) for value in loop.carried):
            continue
        if isinstance(op, For):
            _recall_results(
                primal, op, homes[op], path, {each: _rounding_for(each, primal.body) for each in op.results}
            )
        elif isinstance(op, Reduce) and op.sources[0].shape[op.axis] >= _LONG_ROW and not loops_on(path):
            # The derivative of a maximum compares it with the elements, so both must come from one computation.
            is_detached = all(isinstance(user, StopGradient) for user in uses.get(op.results[0], ()))
            if combining_function(op) == "add" or is_detached:
                _recall_results(primal, op, homes[op], path)


def _recall_results(primal: Primal, op: Op, home: Block, path: Path, dtypes: dict[Value, DType | None] = {}) -> None:  # noqa: B006
    later = home.ops[home.ops.index(op) + 1 :]
    known: dict[Value, Value] = {}
    with inserting(home, home.ops.index(op) + 1) as emitter:
        for result in filter(primal.origin.__contains__, op.results):
            recalled = primal.recall(emitter, result, path, dtypes.get(result))
            known[result] = emitter.value(Known(result, recalled), result.dtype, result.shape)
            known[result].name = result.name
    substitute(later, known)


def _rounding_for(result: Value, body: Block) -> DType | None:
    """bfloat16, for an accumulator of bfloat16 matmuls from which only bfloat16 outputs are smoothly computed.

    Separate PyTorch operations would keep no more. float16 is left out, as an unscaled sum may overflow it.
    """
    loop = result.op
    assert isinstance(loop, For)
    update = loop.updated[loop.results.index(result)].op
    if not (isinstance(update, Mma) and update.a.dtype is bfloat16 and result.dtype is float32):
        return None
    uses = users(body)
    joined = [(source, value) for op in body.walk() for value, sources in joins(op) for source in sources]

    def computed_from(value: Value) -> list[Value]:
        direct = [op for op in uses.get(value, ()) if not isinstance(op, If | For | Yield)]
        return [*(each for op in direct for each in op.results), *(to for source, to in joined if source is value)]

    for op in {op for value in closure([result], computed_from) for op in uses.get(value, ())}:
        is_discrete = isinstance(op, Cast) and op.source.dtype.is_float and not op.result.dtype.is_float
        is_discrete |= isinstance(op, Reduce) and combining_function(op) != "add"
        is_discrete |= any(applies(each, "floor", "ceil", "mod", "sin", "cos", "tan", "eq") for each in op.results)
        if is_discrete or (isinstance(op, Access) and array_of(op).dtype is not bfloat16):
            return None
    return bfloat16
