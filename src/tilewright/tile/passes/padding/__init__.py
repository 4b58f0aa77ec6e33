"""Tiles of any size, for back ends whose layouts are maps of index bits.

`pad_sides` rounds every side up to a power of two. The real elements keep their coordinates, so they
fill the leading corner. Here a tile of 3 x 3 is held as 4 x 4:

    a b c .
    d e f .        The padding `.` holds anything, NaNs included. Elementwise operations compute on
    g h i .        it freely, and it never reaches a real element, an assertion, a print or memory.
    . . . .

Most operations are kept from the padding by a mask, `iota < side`. Loads, stores, matmuls and prints
get the attribute `sides` instead, because a back end can do better than a mask there: it need not
move or multiply the padding at all. For a back end that does not read it, `remove_sides` takes it away.
"""

from tilewright.tile.passes.padding.legalise import pad_sides
from tilewright.tile.passes.padding.sides import remove_sides

__all__ = ["pad_sides", "remove_sides"]
