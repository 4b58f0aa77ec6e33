"""Small numbers that are packed into wider integers, and the spellings that take them out."""

from fuzz.moves.memory import ZERO
from fuzz.values import Shape, Tile, tuple_text
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt
from tilewright.core.dtypes import DType

_CONTAINERS = [dt.uint8, dt.uint8, dt.int8, dt.int16, dt.int32, dt.int32, dt.uint32]
_FLOATS = [dt.float16, dt.bfloat16, dt.float32]


def _field(w: Writer, words: str, container: DType, shift: str, width: int, signed: bool) -> str:
    """The `width` bits of `words` from `shift` up."""
    top = container.bitwidth - width
    if signed and container.is_signed and w.chance(0.7):
        return f"(({words} << ({top} - {shift})) >> {top})"
    count = 1 << width
    field = f"({words} >> {shift})"
    if width < container.bitwidth - container.is_signed:
        field = f"({field} {w.mostly(f'& {count - 1}', f'& {count - 1}', f'% {count}')})"
    else:
        field = f"({field}.astype(ct.int32) & {count - 1})"
    return f"(({field}.astype(ct.int32) ^ {count // 2}) - {count // 2})" if signed else field


def _unpacked(w: Writer, words: str, container: DType, shape: Shape, axis: int, count: int, width: int) -> Tile:
    """A tile of `shape`, of which `words` holds `count` elements along `axis` in each of its own."""
    signed, pitch = w.chance(0.3), container.bitwidth // count
    at = axis + w.mostly(1, 1, 0)  # neighbours share a word, or else elements that lie far apart
    spread = f"ct.expand_dims({words}, {at})"
    if count == 2 and w.chance(0.7):
        halves = [_field(w, spread, container, str(shift), width, signed) for shift in w.mostly((0, pitch), (pitch, 0))]
        text = f"ct.cat(({halves[0]}.astype(ct.int32), {halves[1]}.astype(ct.int32)), {at})"
    else:
        i, half = f"ct.arange({count}, dtype=ct.int32)", max(count // 2, 1)
        order = w.mostly(i, f"({i} // 2 + {i} % 2 * {half})", f"({count - 1} - {i})", f"(({i} + 1) % {count})")
        sides = tuple(count if each == at else 1 for each in range(len(shape) + 1))
        shifts = f"({order} * {pitch}).astype(ct.{container}).reshape({sides})"
        text = _field(w, spread, container, shifts, width, signed)
    low = -(signed << width - 1)
    return Tile(f"{text}.reshape({shape})", container, shape, low, low + (1 << width) - 1)


def packed_tile(w: Writer, dtype: DType, shape: Shape, extents: list[int], index: list[str], width: int) -> Tile | None:
    """Floats that are less than `1 << width` from zero, from the tile at `index` of a packed array of `extents`."""
    container, axis, least = w.choice(_CONTAINERS), w.randrange(2), 1 << (width - 1).bit_length()
    count = container.bitwidth // w.choice([pitch for pitch in (2, 4, 4, 4, 8) if pitch >= least])
    if shape[axis] % count:
        return None
    sides, extents = list(shape), list(extents)
    sides[axis], extents[axis] = shape[axis] // count, -(-extents[axis] // count)
    order = w.choice([1, -1])
    array = w.input(container, tuple(extents[::order]), container.limits)
    words = f"ct.load({array}, {tuple_text(index[::order])}, {tuple(sides[::order])}, {ZERO})"
    codes = _unpacked(w, words if order == 1 else f"{words}.transpose()", container, shape, axis, count, width)

    reach = (1 << width) - 1
    if w.chance(0.25):
        table = w.input(w.mostly(dtype, dt.float32, dt.int8), (w.mostly(reach + 1, w.randint(1, 40)),), (-1, 1))
        index = f"{codes}.astype(ct.int32) + {w.mostly(-codes.low, 0, 3)}"
        padding = ", padding_value=1" * w.chance(0.3)
        return Tile(f"ct.gather({table}, {index}{padding}).astype(ct.{dtype})", dtype, shape, -1, 1)
    zero = "0"
    if codes.low == 0:
        row = w.input(w.choice([dt.uint8, dt.int32]), (1, shape[1]), (0, reach))
        zero = w.choice(["0", str(w.randint(0, reach)), f"ct.load({row}, (0, 0), {(1, shape[1])}).astype(ct.int32)"])
    between = w.mostly(dtype, dt.float32)
    if w.chance(0.5):
        text = f"({codes}.astype(ct.int32) - {zero}).astype(ct.{between})"
    else:
        text = f"({codes}.astype(ct.{between}) - {zero if zero.isdigit() else f'{zero}.astype(ct.{between})'})"
    return Tile(f"{text}.astype(ct.{dtype})", dtype, shape, -reach, reach)


@move(1)
def packed_numbers(w: Writer) -> Tile | None:
    shape = w.side(128), w.side(128)
    return packed_tile(w, w.choice(_FLOATS), shape, list(shape), ["0", "0"], w.choice([1, 2, 3, 4, 4, 4, 7, 8]))
