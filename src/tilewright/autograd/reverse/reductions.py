"""The adjoints of reductions and scans.

For `y[i] = f(y[i - 1], x[i])`, the cotangents obey a linear recurrence in the other direction:

    total[i] = g[i] + J[i + 1]^T total[i + 1]      where J is the Jacobian of f by its first argument

Linear recurrences compose associatively, so that is a scan too. A reduction is the last element of a scan.
"""

from collections.abc import Sequence
from itertools import product

from tilewright.autograd.analysis.activity import combining_function, varied_values, wild_values
from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import cotangent_dtype
from tilewright.autograd.reverse.sweep import Context, Sweep, rule
from tilewright.autograd.structure import defined_in, free_in
from tilewright.core.dtypes import DType
from tilewright.ir.nodes import Block, Value, types_of
from tilewright.ir.types import Shape, Type
from tilewright.tile.ops import Broadcast, Reduce, Scan, Take

Matrix = dict[tuple[int, int], Value]
"""The entries that may not be zero, by row and column."""


@rule(Reduce)
def _reduce(sweep: Sweep, op: Reduce) -> None:
    emitter, function, shape = sweep.emitter, combining_function(op), op.sources[0].shape
    if function == "add":
        sweep.add(op.sources[0], emitter.broadcast(sweep.cotangent(op.result), shape))
    elif function in ("min", "max", "nan_min", "nan_max"):  # ties share it evenly
        g = sweep.cotangent(op.result)
        is_extreme = emitter.apply("eq", sweep[op.sources[0]], emitter.broadcast(sweep[op.result], shape))
        share = emitter.apply("div", g, emitter.sum(emitter.cast(is_extreme, g.dtype), op.axis))
        sweep.add(op.sources[0], emitter.where(is_extreme, emitter.broadcast(share, shape), 0.0))
    else:
        sources = tuple(map(sweep.__getitem__, op.sources))
        scan = Scan(sources, op.axis, op.identities, op.body.clone(dict(sweep.twins)))
        is_last = emitter.apply("eq", emitter.positions(shape, op.axis), shape[op.axis] - 1)
        cotangents = {
            at: emitter.where(is_last, emitter.broadcast(sweep.cotangent(result), shape), 0.0)
            for at, result in enumerate(op.results)
            if result.dtype.is_float
        }
        _through_scan(sweep, op, emitter.emit(scan, *types_of(sources)), cotangents, is_reversed=False)


@rule(Scan)
def _scan(sweep: Sweep, op: Scan) -> None:
    emitter = sweep.emitter
    if combining_function(op) == "add":
        g = sweep.cotangent(op.result)
        scalar = Type(g.dtype)
        body = emitter.region(lambda first, second: [emitter.apply("add", first, second)], scalar, scalar)
        sweep.add(op.sources[0], emitter.value(Scan((g,), op.axis, (0.0,), body, not op.reverse), g.dtype, g.shape))
    else:
        cotangents = {at: sweep.cotangent(result) for at, result in enumerate(op.results) if result.dtype.is_float}
        _through_scan(sweep, op, [sweep[result] for result in op.results], cotangents, op.reverse)


def _through_scan(
    sweep: Sweep, op: Reduce | Scan, running: Sequence[Value], cotangents: dict[int, Value], is_reversed: bool
) -> None:
    emitter, axis, shape = sweep.emitter, op.axis, op.sources[0].shape
    forwards = -1 if is_reversed else 1
    positions = emitter.positions(shape, axis)
    first, last = (0, shape[axis] - 1)[::forwards]
    is_first, is_last = (emitter.apply("eq", positions, end) for end in (first, last))

    def neighbours(tile: Value, distance: int) -> Value:
        return emitter.value(Take(tile, emitter.apply("add", positions, distance), axis), tile.dtype, shape)

    combine, spread = _on_tiles(op.body, shape)
    earlier, later = combine.args[: len(running)], combine.args[len(running) :]
    arguments = [*(neighbours(tile, -forwards) for tile in running), *map(sweep.__getitem__, op.sources)]
    varied = varied_values(combine, [*combine.args, *spread.values()])
    context = Context(active=varied, wild=wild_values(combine), masked=varied)

    def pulled_back(seeds: dict[int, Value]) -> dict[Value, Value]:
        inner = Sweep(emitter, context, sweep.twins | dict(zip(combine.args, arguments)))
        inner.run(combine, [(combine.yielded[at], seed) for at, seed in seeds.items()])
        return inner.cotangents

    dtype = max((cotangent.dtype for cotangent in cotangents.values()), key=lambda each: each.bitwidth)
    transposed: Matrix = {}
    for column in cotangents:
        by_earlier = pulled_back({column: emitter.like(cotangents[column], 1)})
        for row in cotangents:
            if entry := by_earlier.get(earlier[row]):
                transposed[row, column] = emitter.where(is_last, 0.0, neighbours(emitter.cast(entry, dtype), forwards))
    terms = {at: emitter.cast(cotangent, dtype) for at, cotangent in cotangents.items()}
    totals = _linear_recurrence(emitter, transposed, terms, axis, not is_reversed, dtype)

    by_later = pulled_back(totals)
    for at, total in totals.items():
        total = emitter.cast(total, cotangent_dtype(op.sources[at].dtype))
        sweep.add(op.sources[at], emitter.where(is_first, total, by_later.get(later[at], 0.0)))
    for scalar, tile in spread.items():
        if tile in by_later:
            sweep.add(scalar, emitter.sum_to(emitter.where(is_first, 0.0, by_later[tile]), ()))


def _on_tiles(body: Block, shape: Shape) -> tuple[Block, dict[Value, Value]]:
    """A combining function that works on whole tiles, and the tile for each scalar that it captures."""
    emitter = Emitter(Block())
    spread = {value: emitter.value(Broadcast(value), value.dtype, shape) for value in free_in(body)}
    copy = body.clone(dict(spread))
    for value in defined_in(copy):
        value.type = Type(value.dtype, shape)
    return Block(copy.args, emitter.block.ops + copy.ops), spread


def _linear_recurrence(
    emitter: Emitter, matrix: Matrix, terms: dict[int, Value], axis: int, is_reversed: bool, dtype: DType
) -> dict[int, Value]:
    """Solves `total[i] = terms[i] + matrix[i] @ total[i - 1]` by a scan over pairs of a matrix and a vector."""
    rows, shape = list(terms), next(iter(terms.values())).shape
    entries = {*matrix, *((row, row) for row in rows)}
    for middle, row, column in product(rows, repeat=3):  # the entries that products of such matrices can have
        if (row, middle) in entries and (middle, column) in entries:
            entries.add((row, column))
    keys = sorted(entries)
    sources = (*(matrix.get(key) or emitter.constant(0, dtype, shape) for key in keys), *terms.values())

    def dot(pairs: Sequence[tuple[Value, Value]], start: Value | None = None) -> Value:
        for left, right in pairs:
            term = emitter.apply("mul", left, right)
            start = emitter.apply("add", start, term) if start else term
        assert start is not None
        return start

    def compose(*scalars: Value) -> list[Value]:
        halves = scalars[: len(sources)], scalars[len(sources) :]
        first, second = (dict(zip(keys, half)) for half in halves)
        before, own = (dict(zip(rows, half[len(keys) :])) for half in halves)
        products = [
            dot([(second[row, k], first[k, column]) for k in rows if (row, k) in second and (k, column) in first])
            for row, column in keys
        ]
        return products + [
            dot([(second[row, k], before[k]) for k in rows if (row, k) in second], own[row]) for row in rows
        ]

    identities = (*(float(row == column) for row, column in keys), *[0.0] * len(rows))
    body = emitter.region(compose, *[Type(dtype)] * (2 * len(sources)))
    results = emitter.emit(Scan(sources, axis, identities, body, is_reversed), *types_of(sources))
    return dict(zip(rows, results[len(keys) :]))
