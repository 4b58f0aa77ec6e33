"""Taking tiles apart with `tl.split`, which is right whatever layout Triton has chosen."""

from collections.abc import Sequence

from tilewright.backends.triton.writer import Writer
from tilewright.ir.types import Shape


def with_sides(shape: Shape, axis: int, *sides: int) -> Shape:
    """`shape` with one axis replaced."""
    return (*shape[:axis], *sides, *shape[axis + 1 :])


def halves(w: Writer, tile: str, shape: Shape, axis: int, interleaved: bool) -> tuple[str, str]:
    """The even and the odd places along an axis, or else its first and its second half."""
    half, pair = shape[axis] // 2, axis + interleaved
    text = f"tl.reshape({tile}, {with_sides(shape, axis, *((half, 2) if interleaved else (2, half)))})"
    if pair != len(shape):
        text = f"tl.permute({text}, {(*range(pair), *range(pair + 1, len(shape) + 1), pair)})"
    first, second = map(w.fresh, ("even", "odd") if interleaved else ("low", "high"))
    w.line(f"{first}, {second} = tl.split({text})")
    return first, second


def fold(w: Writer, tiles: Sequence[str], shape: Shape, axis: int, template: str) -> list[str]:
    """Combines neighbours until the axis has one place. `template` takes the earlier tiles, then the later."""
    while shape[axis] > 1:
        evens, odds = zip(*[halves(w, tile, shape, axis, interleaved=True) for tile in tiles])
        tiles, shape = [w.fresh("folded") for _ in tiles], with_sides(shape, axis, shape[axis] // 2)
        w.line(f"{', '.join(tiles)} = {template.format(*evens, *odds)}")
    return list(tiles)


def total(w: Writer, tile: str, shape: Shape, axis: int) -> str:
    """The sum along an axis, which stays."""
    return fold(w, [tile], shape, axis, "{} + {}")[0] if w.regroups else f"tl.sum({tile}, {axis}, keep_dims=True)"
