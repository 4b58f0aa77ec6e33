"""Operations that move elements about or fold them, which is where layouts change."""

import math

from fuzz.values import Shape, Tile, exact_range, small_range, tuple_text
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt


def _with_side(shape: Shape, axis: int, *side: int) -> Shape:
    return (*shape[:axis], *side, *shape[axis + 1 :])


@move(7)
def reshape(w: Writer) -> Tile:
    a = w.tile()
    return a.reshaped(w.shape(a.size))


@move(7)
def permute(w: Writer) -> Tile:
    a = w.tile()
    a = a.reshaped(w.shape(a.size, 2)) if a.rank == 1 else a
    axes = (1, 0) if a.rank == 2 else w.permutation(a.rank)
    return a.moved(f"{a}.permute({axes})", tuple(a.shape[axis] for axis in axes))


@move(3)
def broadcast(w: Writer) -> Tile:
    a = w.tile()
    if 1 not in a.shape:
        axis = w.randint(0, a.rank)
        a = a.moved(f"ct.expand_dims({a}, {axis})", (*a.shape[:axis], 1, *a.shape[axis:]))
    shape = _with_side(a.shape, a.shape.index(1), w.side(w.largest // a.size))
    return a.moved(f"ct.broadcast_to({a}, {shape})", shape)


@move(3)
def cat(w: Writer) -> Tile | None:
    a = w.tile()
    if a.size >= w.largest:
        return None
    axis = w.randrange(a.rank)
    length = w.choice([a.shape[axis], w.side(2 * a.shape[axis])]) if w.has_any_sides else a.shape[axis]
    b, shape = w.partner(_with_side(a.shape, axis, length), a.dtype), _with_side(a.shape, axis, a.shape[axis] + length)
    return a.computed(f"ct.cat(({a}, {b}), {axis})", a.low, a.high, b.low, b.high, shape=shape)


@move(6)
def extract_or_insert(w: Writer) -> Tile:
    a = w.tile()
    part = tuple(w.choice([side, max(side // 2, 1), w.side(side)]) for side in a.shape)
    index = tuple_text([w.index(side // length) for side, length in zip(a.shape, part)])
    if w.chance(0.6):
        return a.moved(f"{a}.extract({index}, {part})", part)
    b = w.partner(part, a.dtype)
    return a.computed(f"{a}.insert({index}, {b})", a.low, a.high, b.low, b.high)


@move(2)
def counting(w: Writer) -> Tile:
    shape, dtype = w.shape(), w.dtype()
    value = w.randint(*small_range(dtype))
    if w.chance(0.3):
        return Tile(f"ct.full({shape}, {value}, ct.{dtype})", dtype, shape, value, value)
    return counted(shape).to(dtype)


def counted(shape: Shape) -> Tile:
    size = math.prod(shape)
    return Tile(f"ct.arange({size}, dtype=ct.int32)", dt.int32, (size,), 0, size - 1).reshaped(shape)


def _summable(a: Tile, count: int) -> Tile:
    """`a`, in a type and range in which any sum of `count` elements is exact."""
    a = a.to(dt.float32) if a.dtype.is_float and exact_range(a.dtype)[1] < count else a
    return a.bounded(exact_range(a.dtype)[1] // count)


@move(8)
def reduce(w: Writer) -> Tile:
    a, keep = w.tile().numeric(), w.chance(0.5)
    function = w.choice(["sum", "sum", "max", "min", "argmax", "argmin"])
    axes = w.permutation(a.rank)[: w.mostly(1, a.rank, 1 if function.startswith("arg") else 2)]
    axis = axes[0] if len(axes) == 1 else None if len(axes) == a.rank else axes
    count = math.prod(a.shape[at] for at in axes)
    shape = tuple(1 if at in axes else side for at, side in enumerate(a.shape) if keep or at not in axes)
    a = _summable(a, count) if function == "sum" else a
    text = f"ct.{function}({a}, {axis}, keepdims={keep})"
    if function.startswith("arg"):
        return Tile(text, dt.int32, shape, 0, count - 1)
    if function == "sum":
        return a.computed(text, 0, a.low * count, a.high * count, shape=shape)
    return a.moved(text, shape)


@move(4)
def scan(w: Writer) -> Tile:
    a = w.tile().numeric()
    axis, reverse = w.randrange(a.rank), w.chance(0.3)
    if w.chance(0.2):
        a = a.within(-1, 1)
        return a.computed(f"ct.cumprod({a}, {axis}, reverse={reverse})", a.low, 1)
    a = _summable(a, count := a.shape[axis])
    return a.computed(f"ct.cumsum({a}, {axis}, reverse={reverse})", 0, a.low * count, a.high * count)


@move(2)
def ordered_fold(w: Writer) -> Tile:
    """Composes affine maps, which is associative but not commutative."""
    a = w.tile().to(dtype := w.choice([dt.int32, dt.uint32, dt.int64, dt.int16]))
    axis, pair = w.randrange(a.rank), f"({w.partner(a.shape, dtype)} | 1, {a})"
    arguments = f"{pair}, {axis}, lambda p, q, r, s: (p * r, q * r + s), (1, 0)"
    if w.chance(0.5):
        return Tile(f"ct.reduce({arguments})[1]", dtype, _with_side(a.shape, axis), *dtype.limits)
    return Tile(f"ct.scan({arguments}, reverse={w.chance(0.3)})[1]", dtype, a.shape, *dtype.limits)


@move(3)
def rearrange(w: Writer) -> Tile:
    a = w.tile()
    axis = w.randrange(a.rank)
    side = a.shape[axis]
    length = w.side(side)
    start, shorter = w.randint(0, side - length), _with_side(a.shape, axis, length)
    match w.choice(["flip", "roll", "slice", "take", "sort"]):
        case "flip":
            return a.moved(f"ct.flip({a}, {axis})", a.shape)
        case "roll":
            return a.moved(f"ct.roll({a}, {w.index(side)}, {axis})", a.shape)
        case "slice":
            return a.moved(f"{a}[{':, ' * axis}{start}:{start + length}]", shorter)
        case "sort" if side <= 32:
            return (a := a.numeric()).moved(f"ct.sort({a}, {axis}, descending={w.chance(0.5)})", a.shape)
    indices = f"({w.partner(shorter, dt.int32)} * 5) % {side}"
    return a.moved(f"ct.take_along_axis({a}, {indices}, {axis})", shorter)


@move(0.5)
def histogram(w: Writer) -> Tile:
    a, bins = w.tile().to(dt.int32), w.side(16)
    return Tile(f"ct.histogram({a.within(-2, 20)}, {bins})", dt.int32, (bins,), 0, a.size)
