"""Making the sums in a backward kernel's loops cheap.

The reverse sweep leaves each as `total + term`. What is linear and the same on every iteration moves out of the
term to after the loop. A matmul is turned so that the operand which comes from another matmul is its left one, since
only that can stay in registers. Last, the matmuls add to the total themselves.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.passes.depth import split_loop
from tilewright.autograd.passes.ordering import order_iteration
from tilewright.autograd.passes.relayout import Transposer
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.structure import ancestry, applies, defined_in, homes_in, set_yielded, substitute
from tilewright.ir.arith import Cast, constant_of
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.ir.passes import remove_dead
from tilewright.tile.ops import Broadcast, Mma, Permute, Reduce, Reshape

_MOST_UNREDUCED = 8192
"""The largest tile that is summed element by element and reduced after the loop: 32 registers for 256 threads."""

Finish = Callable[[Emitter, Value], Value]


def optimize_sums(body: Block) -> None:
    simplify(body)
    for loop in dict(_sums(body)):
        terms = [_term(loop, at) for other, at in _sums(body) if other is loop]
        if len(terms) == len(loop.carried):
            split_loop(body, loop, terms)
    simplify(body)
    for step in (_sink_linear_maps, _sink_factors):
        for loop, position in list(_sums(body)):
            step(body, loop, position)
        simplify(body)
    _transpose_chains(body)
    simplify(body)
    for loop, position in list(_sums(body)):
        _fuse(loop, position)
    simplify(body)
    for op in body.walk():
        if isinstance(op, For):
            order_iteration(op.body)
    remove_dead(body)


def from_matmul(value: Value, block: Block) -> bool:
    """Whether a tile is computed from a matmul in this block."""
    inside = defined_in(block)
    return any(isinstance(each.op, Mma) and each in inside for each in ancestry(block, [value]))


def _sums(body: Block) -> Iterator[tuple[For, int]]:
    """The carried floats that start at zero and are only added to."""
    for loop in body.walk():
        if isinstance(loop, For):
            uses = users(loop.body)
            for at, (initial, carried, updated) in enumerate(zip(loop.initial, loop.carried, loop.updated)):
                is_added_to = (
                    applies(updated, "add")[:1] == (carried,) and len(uses[carried]) == len(uses[updated]) == 1
                )
                if is_added_to and carried.dtype.is_float and constant_of(initial) == 0:
                    yield loop, at


def _term(loop: For, position: int) -> Value:
    return applies(loop.updated[position], "add")[1]


def _replace_term(body: Block, loop: For, position: int, term: Value, finish: Finish) -> None:
    """Makes the loop sum another term, from whose total `finish` computes the old one."""
    home, carried, result = homes_in(body)[loop], loop.carried[position], loop.results[position]
    updated = loop.updated[position]
    carried.type = result.type = updated.type = term.type
    with inserting(loop.body, len(loop.body.ops) - 1) as emitter:
        total = emitter.apply("add", carried, term)
    loop.body.ops.remove(updated.op)  # type: ignore[arg-type]
    set_yielded(loop.body, [total if value is updated else value for value in loop.updated])
    later = home.ops[home.ops.index(loop) + 1 :]
    with inserting(home, home.ops.index(loop)) as emitter:
        loop.initial = (*loop.initial[:position], emitter.like(term, 0), *loop.initial[position + 1 :])
    with inserting(home, home.ops.index(loop) + 1) as emitter:
        finished = finish(emitter, result)
    substitute(later, {result: finished})


def _sink_linear_maps(body: Block, loop: For, position: int) -> None:
    inside = defined_in(loop.body)
    has_matmuls = any(isinstance(op, Mma) for op in loop.body.walk())
    while (term := _term(loop, position)) in inside:
        op = term.op
        is_row_sum = isinstance(op, Reduce) and combining_function(op) == "add" and not has_matmuls
        if isinstance(op, Reshape | Permute):
            _replace_term(body, loop, position, op.source, partial(_applied, op))
        elif isinstance(op, Reduce) and is_row_sum and op.sources[0].size <= _MOST_UNREDUCED:
            _replace_term(body, loop, position, op.sources[0], partial(_applied, op))
        elif isinstance(op, Mma) and _has_computed_right_operand(op, loop.body):
            with inserting(loop.body, len(loop.body.ops) - 1) as emitter:
                turned = emitter.matmul(emitter.transpose(op.b), emitter.transpose(op.a), term.dtype)
            _replace_term(body, loop, position, turned, Emitter.transpose)
        else:
            return


def _applied(op: Op, emitter: Emitter, operand: Value) -> Value:
    """An operation with one operand, on another."""
    return emitter.append(op.clone({next(op.operands()): operand})).result


def _has_computed_right_operand(op: Mma, block: Block) -> bool:
    is_product = constant_of(op.acc) == 0 and len(op.acc.shape) == 2
    return is_product and from_matmul(op.b, block) and not from_matmul(op.a, block)


def _sink_factors(body: Block, loop: For, position: int) -> None:
    """Takes the scalars that the loop does not change out of the product that the term is."""
    inside, uses = defined_in(loop.body), users(loop.body)
    factors: list[Value] = []
    unscaled: dict[Value, Value] = {}

    def visit(value: Value) -> None:
        op = value.op
        if op is None or value not in inside or len(uses[value]) > 1:
            return
        if operands := applies(value, "mul"):
            for tile, factor in (operands, operands[::-1]):
                scalar = factor.op.source if isinstance(factor.op, Broadcast) else factor
                if scalar not in inside and (scalar.size == 1 or constant_of(scalar) is not None):
                    factors.append(scalar)
                    unscaled[value] = tile
                    return visit(tile)
        # Ahead of a rounding, a factor may be what keeps an input in range. That is no concern for a cotangent.
        is_linear = isinstance(op, Reshape | Permute) or (isinstance(op, Cast) and from_matmul(value, loop.body))
        if operands or is_linear or applies(value, "neg") or (isinstance(op, Mma) and constant_of(op.acc) == 0):
            for operand in op.operands():
                visit(operand)

    def scaled(emitter: Emitter, total: Value) -> Value:
        product = emitter.constant(1, total.dtype)
        for factor in factors:
            number = constant_of(factor)
            scalar = emitter.reshape(factor, ()) if number is None else emitter.constant(number, factor.dtype)
            product = emitter.apply("mul", product, emitter.cast(scalar, total.dtype))
        return emitter.apply("mul", total, emitter.broadcast(product, total.shape))

    visit(_term(loop, position))
    for value, tile in unscaled.items():
        substitute(loop.body.ops, {value: tile})
    if factors:
        _replace_term(body, loop, position, _term(loop, position), scaled)


def _transpose_chains(body: Block) -> None:
    """Where a matmul's left operand is a transposed result of another, computes that transposed to begin with."""
    for loop in [op for op in body.walk() if isinstance(op, For)]:
        matmuls = [op for op in loop.body.ops if isinstance(op, Mma) and from_matmul(op.a, loop.body)]
        if matmuls and all(isinstance(op.a.op, Permute) and len(op.a.shape) == 2 for op in matmuls):
            transposed = Transposer(body)
            for op in matmuls:
                op.a = transposed(op.a.op.source)  # type: ignore[union-attr]


def _fuse(loop: For, position: int) -> None:
    uses, inside = users(loop.body), defined_in(loop.body)
    carried, updated = loop.carried[position], loop.updated[position]

    def added(block: Block, total: Value, term: Value) -> Value:
        """`total + term`, at the end of the block."""
        op = term.op
        is_own = term in inside and len(uses[term]) == 1 and op in block.ops
        if constant_of(term) == 0:
            return total
        if is_own and (operands := applies(term, "add")):
            return added(block, added(block, total, operands[0]), operands[1])
        if is_own and isinstance(op, If) and total is carried:
            at = op.results.index(term)
            for side in op.regions():
                own = added(side, total, side.yielded[at])
                set_yielded(side, (*side.yielded[:at], own, *side.yielded[at + 1 :]))
            return term
        if is_own and isinstance(op, Mma):
            total = added(block, total, op.acc)
        with inserting(block, len(block.ops) - 1) as emitter:
            if is_own and isinstance(op, Mma):
                return emitter.value(Mma(op.a, op.b, total), total.dtype, total.shape)
            return emitter.apply("add", total, term)

    total = added(loop.body, carried, _term(loop, position))
    set_yielded(loop.body, [total if value is updated else value for value in loop.updated])
