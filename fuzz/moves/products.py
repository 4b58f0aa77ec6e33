"""Matrix products: single ones between any tiles, and the loops that back ends pipeline."""

import math

from fuzz.moves.memory import ZERO
from fuzz.values import FP8, Shape, Tile, exact_range, small_range, tuple_text
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt
from tilewright.core.dtypes import DType

_TYPES = [  # of the operands and of the accumulator
    *[(dt.float16, dt.float32), (dt.bfloat16, dt.float32)] * 3,
    *[(operand, dt.float32) for operand in (dt.tfloat32, dt.float32, *FP8)],
    *[(dt.float16, dt.float16), (dt.float8_e4m3fn, dt.float16), (dt.float64, dt.float64)],
    *[(dt.int8, dt.int32), (dt.uint8, dt.int32)],
]
_START = 7  # the reach of an accumulator's first value


def _operand_reach(operand: DType, result: DType, terms: int) -> int:
    """How large operands may be for a sum to be exact. Tensor cores sum fp8 products in few bits."""
    limit = 2**11 if operand in FP8 else min(exact_range(result)[1], 2**20)
    return min(math.isqrt((limit - _START) // terms), 7)


@move(4)
def product(w: Writer) -> Tile | None:
    a, (operand, result) = w.tile(), w.choice(_TYPES)
    a = a if a.rank in (2, 3) else a.reshaped(w.shape(a.size, 2))
    *batch, rows, depth = a.shape
    if not (reach := _operand_reach(operand, result, depth)):
        return None
    columns = w.side(min(4 * w.largest // (math.prod(batch) * max(rows, depth)), 128))
    b = w.partner((*w.choice([batch, []]), depth, columns), w.dtype())
    a, b = (tile.within(*small_range(operand, reach)).to(operand) for tile in (a, b))
    shape = (*batch, rows, columns)
    start = w.mostly(f"ct.zeros({shape}, ct.{result})", w.partner(shape, result).within(-_START, _START).text)
    bound = _START + depth * reach**2
    return Tile(f"ct.mma({a}, {b}, {start})", result, shape, -bound, bound)


def _operand(w: Writer, dtype: DType, reach: int, shape: Shape, axis: int, depth: int, k: str) -> str:
    """Step `k` along `axis` of an array that is `depth` long there."""
    tiles = w.mostly(1, 2, 3)
    extents, index = [depth] * 2, [k] * 2
    extents[1 - axis], index[1 - axis] = w.extent(shape[1 - axis], tiles), w.index(tiles)
    stored = dt.float32 if dtype is dt.tfloat32 else w.mostly(dtype, dtype, dtype, dt.float32, dt.int8)
    values = small_range(dtype, reach)
    form = w.choices(["plain", "transposed", "ordered", "batched", "gathered"], [6, 2, 2, 1, 1])[0]
    if form in ("transposed", "ordered"):
        array = w.input(stored, (extents[1], extents[0]), values)
        text = f"ct.load({array}, {tuple_text(index[::-1])}, {shape[::-1]}, {ZERO}).transpose()"
        text = text if form == "transposed" else f"ct.load({array}, {tuple_text(index)}, {shape}, {ZERO}, order='F')"
    elif form == "batched":
        array, index = w.input(stored, (2, *extents), values), [w.index(2), *index]
        text = f"ct.load({array}, {tuple_text(index)}, {(1, *shape)}, {ZERO}).reshape({shape})"
    elif form == "gathered":
        rows, columns = (f"(({at}) * {side} + ct.arange({side}, dtype=ct.int32))" for at, side in zip(index, shape))
        text = f"ct.gather({w.input(stored, tuple(extents), values)}, ({rows}[:, None] ^ 1, {columns}[None, :]))"
    else:
        array = w.input(stored, tuple(extents), values)
        text = f"ct.load({array}, {tuple_text(index)}, {shape}, {ZERO}{w.access_options()})"
    return text if stored is dtype else f"{text}.astype(ct.{dtype})"


@move(5)
def product_loop(w: Writer) -> None:
    if w.depth > 1:
        return
    operand, result = w.choice(_TYPES)
    rows, columns = (w.choice([w.side(32), 16, 32, 64, 64, 64, 128]) for _ in "mn")
    step, trips, k = w.choice([w.side(16), 16, 32, 32, 64, 64]), w.choice([1, 2, 3, 4, 5, 7]), w.name("k")
    depth, reach = w.extent(step, trips), _operand_reach(operand, result, 2 * step * trips)
    bound, shape = _START + 2 * step * trips * reach**2, (rows, columns)
    totals = []
    for _ in range(w.mostly(1, 2)):
        start = w.mostly(f"ct.zeros({shape}, ct.{result})", w.fresh(shape, result).text)
        totals.append(w.define(Tile(start, result, shape, -bound, bound), stand_ins=False))

    def loaded(shape: Shape, axis: int) -> Tile:
        text = _operand(w, operand, reach, shape, axis, depth, k)
        if operand is dt.tfloat32:  # which no array holds, so it cannot be a variable that is stored
            return Tile(text, operand, shape, -reach, reach)
        return w.define(Tile(text, operand, shape, *small_range(operand, reach)))

    invariant = w.chance(0.15) and operand is not dt.tfloat32
    left = w.define(w.fresh((rows, step), operand, small_range(operand, reach))) if invariant else None
    count = w.mostly(w.argument("n", trips), str(trips), w.index(trips + 1))
    with w.suite(Tile(k, dt.int32, (), 0, trips - 1), repeats=trips) as body:
        left = left or loaded((rows, step), 1)
        for total in totals + w.mostly([], [], totals[:1]):
            right = loaded((step, columns), 0)
            update = f"{total} = ct.mma({left}, {right}, {w.mostly(total, total, f'-{total}')})"
            w.write(f"if {w.condition()}:\n    {update}" if w.chance(0.08) else update)
        w.go_on(w.mostly(0, 1, 2))
    w.write(f"for {k} in range({count}):", body=tuple(body))
    for total in totals:
        if w.chance(0.7):
            w.write(w.storing(total.to(w.mostly(result, dt.float32))))
        else:
            w.define(total.reshaped(w.shape(total.size)))
