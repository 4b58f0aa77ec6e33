"""Matrix products: single ones between any tiles, and the loops that back ends pipeline."""

import math

from fuzz.moves.memory import ZERO
from fuzz.moves.packing import packed_tile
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
_SCALED_TYPES = [  # of the elements and of the scales, and the elements that share a scale
    *[(operand, dt.float8_e8m0fnu, 32) for operand in (*FP8, dt.float4_e2m1fn)],
    *[(dt.float4_e2m1fn, scale, 16) for scale in (dt.float8_e4m3fn, dt.float8_e8m0fnu)],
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


@move(1)
def contraction(w: Writer) -> Tile:
    """A matmul that is written as a broadcast and a reduction, over any functions and along any axis."""
    rows, depth, columns = w.near(w.choice([32, 64])), w.side(8), w.near(w.choice([32, 64]))
    dtype, order = w.choice([dt.float32, dt.int32, dt.float64]), w.permutation(3)
    a, b = (
        w.partner(tuple(sides[axis] for axis in order), dtype).within(-7, 7)
        for sides in [(rows, depth, 1), (1, depth, columns)]
    )
    term = w.choice([f"{a} * {b}", f"{a} + {b}", f"ct.abs({a} - {b})", f"ct.where({a} < {b}, {a}, 3)"])
    shape = tuple((rows, depth, columns)[axis] for axis in order if axis != 1)
    return Tile(
        f"ct.{w.choice(['sum', 'min', 'max'])}({term}, {order.index(1)})", dtype, shape, -49 * depth, 49 * depth
    )


@move(0.5)
def shallow_loop(w: Writer) -> None:
    """Of float32 matmuls, or of their like over min and plus, whose K tiles can be merged."""
    rows, depth, columns, most = w.choice([32, 64]), w.choice([2, 4, 8]), w.choice([32, 64]), w.randint(1, 40)
    k, bound = w.name("i"), 49 * depth * most
    a, b = (
        _operand(w, dt.float32, 7, shape, axis, w.extent(depth, most), k)
        for shape, axis in [((rows, depth), 1), ((depth, columns), 0)]
    )
    zeros = Tile(f"ct.zeros({(rows, columns)}, ct.float32)", dt.float32, (rows, columns), -bound, bound)
    acc = w.define(zeros)
    least = f"ct.minimum({acc}, ct.min(({a})[:, :, None] + ({b})[None], 1))"
    with w.suite(repeats=most) as body:
        w.write(f"{acc} = {w.choice([f'ct.mma({a}, {b}, {acc})', least])}")
    w.write(f"for {k} in range({_trips(w, _trip_count(w, most))}):", body=tuple(body))
    w.write(w.storing(acc))


@move(0.4)
def scaled_product(w: Writer) -> Tile:
    rows, columns, groups, (operand, scale, run) = w.side(128), w.side(128), w.side(8), w.choice(_SCALED_TYPES)
    a, b = (
        f"{w.partner(shape, operand if operand in FP8 else dt.float32).within(-2, 2)}.astype(ct.{operand})"
        for shape in [(rows, run * groups), (run * groups, columns)]
    )
    reach, rounding = ((-2, 2), "RN") if scale in FP8 else ((1, 2), "RZ")
    left, right = (
        f"{w.fresh(shape, dt.float32, reach)}.astype(ct.{scale}, rounding_mode=ct.RoundingMode.{rounding})"
        for shape in [(rows, groups), (groups, columns)]
    )
    start, bound = w.partner((rows, columns), dt.float32).within(-_START, _START), _START + run * groups * 16
    return Tile(f"ct.mma_scaled({a}, {left}, {b}, {right}, {start})", dt.float32, start.shape, -bound, bound)


def _operand(w: Writer, dtype: DType, reach: int, shape: Shape, axis: int, depth: int, k: str) -> str:
    """Step `k` along `axis` of an array that is `depth` long there."""
    tiles = w.mostly(1, 2, 3)
    extents, index = [depth] * 2, [k] * 2
    extents[1 - axis], index[1 - axis] = w.extent(shape[1 - axis], tiles), w.index(tiles)
    stored = dt.float32 if dtype is dt.tfloat32 else w.mostly(dtype, dtype, dtype, dt.float32, dt.int8)
    values = small_range(dtype, reach)
    is_packed = dtype in (dt.float16, dt.bfloat16) and reach and w.chance(0.15)
    if is_packed and (packed := packed_tile(w, dtype, shape, extents, index, width=(reach + 1).bit_length() - 1)):
        return packed.text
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
    if dtype.is_float and w.chance(0.15):  # as in dequantising, a factor for each row or column
        scale, along = w.choice([dt.float16, dt.bfloat16, dt.float32]), w.mostly(1, 0)
        factors = w.input(scale, (-(-extents[1 - along] // shape[1 - along]), extents[along]), (-1, 1))
        row = f"ct.load({factors}, {tuple_text([index[-1 - along], index[along - 2]])}, {(1, shape[along])}, {ZERO})"
        text, stored = f"({text}.astype(ct.{scale}) * {row}{'' if along else '.transpose()'})", scale
    return text if stored is dtype else f"{text}.astype(ct.{dtype})"


def _trip_count(w: Writer, most: int) -> str:
    return w.mostly(w.argument("n", most), str(most), w.index(most + 1), f"min(b + 1, {most})")


def _trips(w: Writer, count: str) -> str:
    return w.mostly(count, f"{w.index(3)}, {count}", f"{w.index(2)}, {count}, {w.choice(['2', f'{w.index(2)} + 1'])}")


def _trip_test(w: Writer, k: str, most: int, count: str) -> str:
    """Mostly a condition that changes once in the course of the loop, which can then be split."""
    relation = w.choice(["<", "<=", ">", ">=", ">="])
    test = w.mostly(f"{k} {relation} {w.index(most)}", f"{k} == 0", f"{k} != {count} - 1", w.condition())
    return w.mostly(test, f"not ({test})", f"b > 0 and ({test})", f"b == 1 or ({test})")


def _loop_header(w: Writer, k: str, most: int, count: str) -> str:
    """Mostly a plain `for`. Or else a loop whose body lies under a branch."""
    plain = f"for {k} in range({_trips(w, count)}):"
    if w.chance(0.75):
        return plain
    test = w.choice([_trip_test(w, k, most, count), f"({k} + b) % 3 == {w.randrange(3)}"])
    counter = w.name("i")
    counted = f"{counter} = 0\nwhile {counter} {w.choice(['<', '+ 1 <='])} {count}:"
    counted += f"\n    {k} = {counter}\n    {counter} += 1"
    return w.choice([counted, *(f"{plain}\n    if {test}:\n        {leave}" for leave in ("break", "continue"))])


@move(4)
def product_loop(w: Writer) -> None:
    if w.depth > 1:
        return
    operand, result = w.choice(_TYPES)
    rows, columns = (w.choice([w.side(32), *map(w.near, [16, 32, 64, 64, 64, 128, w.mostly(128, 256)])]) for _ in "mn")
    step = w.choice([w.side(16), *map(w.near, [16, 32, 32, 64, 64])])
    trips, k = w.choice([1, 2, 3, 4, 5, 7]), w.name("k")
    if w.is_full and result is not dt.float16 and operand not in FP8:
        step, trips = w.mostly(step, 128), trips * w.choice([1, 3, 5])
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
    count = _trip_count(w, trips)
    with w.suite(Tile(k, dt.int32, (), 0, trips - 1), repeats=trips) as body:
        left = left or loaded((rows, step), 1)
        for total in totals + w.mostly([], [], totals[:1]):
            right = loaded((step, columns), 0)
            update = f"{total} = ct.mma({left}, {right}, {w.mostly(total, total, f'-{total}')})"
            if operand.bitwidth > 8 and result is not dt.float16 and w.chance(0.15):
                update = f"{total} += ct.mma({left}, {right}, ct.zeros({shape}, ct.{result}))"
            elif step % 2 == 0 and w.chance(0.1):
                parts = (
                    f"ct.extract({left}, (0, 1), {(rows, step // 2)})",
                    f"ct.extract({right}, (1, 0), {(step // 2, columns)})",
                )
                update = f"{total} = ct.mma({parts[0]}, {parts[1]}, {total})"
            w.write(f"if {_trip_test(w, k, trips, count)}:\n    {update}" if w.chance(0.12) else update)
        w.go_on(w.mostly(0, 1, 2))
    w.write(_loop_header(w, k, trips, count), body=tuple(body))
    for total in totals:
        if w.chance(0.7):
            w.write(w.storing(total.to(w.mostly(result, dt.float32))))
        else:
            w.define(total.reshaped(w.shape(total.size)))


@move(0.7)
def products_of_results(w: Writer) -> Tile:
    """A chain in which each matmul may take any earlier results as its operands, whose buffers are then reused."""
    operand, side = w.choice([dt.float16, dt.bfloat16]), w.choice([64, 64, 128])
    shape = (side, side)
    tiles = [w.define(w.fresh(shape, operand, (-1, 1)), stand_ins=False)]
    for _ in range(w.randint(3, 7)):
        left, right = (w.mostly(tiles[-1], *tiles).text + w.mostly("", ".transpose()") for _ in "ab")
        result = f"ct.mma({left}, {right}, ct.zeros({shape}, ct.float32))"
        tiles.append(w.define(Tile(f"({result} % 3 - 1).astype(ct.{operand})", operand, shape, -1, 1), stand_ins=False))
    return tiles[-1]


@move(1)
def chained_products(w: Writer) -> None:
    """Attention's shape in whole numbers: a product, a running maximum along its rows, and a product of the result."""
    if w.depth > 1:
        return
    operand = w.mostly(w.choice([dt.float16, dt.bfloat16]), dt.tfloat32, dt.float8_e4m3fn, dt.float32)
    rows, keys = w.near(w.choice([16, 64, 64, 128, 128])), w.near(w.choice([16, 32, 64, 64, 128]))
    depth, width = (w.near(w.choice([16, 32, 64, 64, 128])) for _ in "kn")
    trips, k, bound = w.randint(1, 5), w.name("k"), depth + 2

    def variable(text: str, shape: Shape, reach: int) -> Tile:
        return w.define(Tile(text, dt.float32, shape, -reach, reach), stand_ins=False)

    def zeros(shape: Shape) -> str:
        return f"ct.zeros({shape}, ct.float32)"

    w.write(f"{(left := w.name('q'))} = {_operand(w, operand, 1, (rows, depth), 1, depth, '0')}", defines=left)
    peak = variable(f"ct.full({(rows, 1)}, {-bound}, ct.float32)", (rows, 1), bound)
    total, result = (variable(zeros((rows, side)), (rows, side), 2 * keys * trips) for side in (1, width))
    length, count = w.extent(keys, trips), _trip_count(w, trips)
    with w.suite(Tile(k, dt.int32, (), 0, trips - 1), repeats=trips) as body:
        right = _operand(w, operand, 1, (depth, keys), 1, length, k)
        scores = variable(f"ct.mma({left}, {right}, {zeros((rows, keys))})", (rows, keys), bound)
        if w.chance(0.6):
            row, column = (f"ct.arange({side}, dtype=ct.int32)" for side in (rows, keys))
            edge = w.choice([f"b * {rows} + {row}[:, None]", str(length - 1)])
            masking = f"{scores} = ct.where({k} * {keys} + {column} <= {edge}, {scores}, {-bound})"
            when = w.mostly(_trip_test(w, k, trips, count), "True")
            w.write(f"if {when}:\n    {masking}")
        higher = variable(f"ct.maximum({peak}, ct.max({scores}, 1, keepdims=True))", peak.shape, bound)
        weights = variable(f"ct.maximum({scores} - {higher} + 2, 0)", scores.shape, 2)
        decay = variable(f"ct.where({higher} > {peak}, -1.0, 1.0)", peak.shape, 1)
        w.write(f"{total} = {total} * {decay} + ct.sum({weights}, 1, keepdims=True)")
        values = _operand(w, operand, 1, (keys, width), 0, length, k)
        start = w.mostly(f"{result} * {decay}", result.text)
        w.write(f"{result} = ct.mma({weights}.astype(ct.{operand}), {values}, {start})\n{peak} = {higher}")
        w.go_on(w.chance(0.1))
    w.write(_loop_header(w, k, trips, count), body=tuple(body))
    w.write(w.storing(result.moved(f"({result} + {total})", result.shape)))
