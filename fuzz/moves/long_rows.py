"""Rows that no block's registers hold, with several levels of reductions."""

from fuzz.moves.memory import ZERO
from fuzz.values import Tile
from fuzz.writer import Writer
from tilewright.core import dtypes as dt

_REACH = 2  # of every element that is loaded


def centre_long_row(w: Writer) -> None:
    """On a GPU without clusters it is taken in strips, and so it is on any if an element is extracted."""
    shape = w.mostly(1, 2), w.near(w.mostly(1 << 16, 1 << 17))
    array = w.output(dt.int32, (shape[0] * w.blocks, w.extent(shape[1], 1)))
    row = w.define(Tile(f"ct.load({array}, (b, 0), {shape}, {ZERO})", dt.int32, shape, array.low, array.high), False)
    for _ in range(w.randint(1, 3)):
        centre = w.choice(
            [
                f"ct.{w.choice(['sum', 'max', 'min', 'argmax'])}({row}, 1, keepdims=True)",
                f"ct.extract({row}, (0, {w.index(shape[1])}), {(shape[0], 1)})",
                f"ct.cumsum({row}, 1, reverse={w.chance(0.3)})",
            ]
        )
        row = w.define(Tile(f"({row} - {centre}) % {_REACH + 1}", dt.int32, shape, 0, _REACH), False)
    w.write(f"ct.store({array}, (b, 0), {row})" if w.chance(0.5) else w.storing(row))
