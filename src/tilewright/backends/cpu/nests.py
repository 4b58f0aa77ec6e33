"""Loops over the positions of a tile."""

from collections.abc import Callable, Sequence

from tilewright.backends.cpu.code import Code
from tilewright.backends.cpu.tiles import At, Bit, Lanes, Stored, Tile, bits_of, log2
from tilewright.backends.cpu.vectors import Vec


def placed(at: At, places: Sequence[int], word: Vec | int | Lanes) -> At:
    """`at` with the bits of `word` in these places."""
    bits = dict(zip(places, bits_of(word, len(places))))
    return tuple([bits.get(place, bit) for place, bit in enumerate(at)])


def sweep(
    code: Code,
    bits: int,
    lanes: Sequence[int],
    body: Callable[[At], object],
    row: int = 0,
    skip: Sequence[int] = (),
) -> None:
    """Runs `body` over all positions, with the lanes in some places, and zeros in those to `skip`.

    The lowest `row` places get a loop of their own, so that what a row shares is computed once.
    """
    rest = [place for place in range(bits) if place not in lanes and place not in skip]

    def nest(at: At, *groups: list[int]) -> None:
        if not groups:
            body(at)
        elif not groups[0]:
            nest(at, *groups[1:])
        else:
            code.repeat(1 << len(groups[0]), lambda index: nest(placed(at, groups[0], index), *groups[1:]))

    with code.region():
        start = placed((Bit(0, 0),) * bits, lanes, Lanes(1 << len(lanes)))
        nest(start, [place for place in rest if place >= row], [place for place in rest if place < row])


def copy(code: Code, target: Stored, source: Tile, row: int = 0) -> None:
    """Evaluates `source` into `target`, transposing in registers where their grains cross."""
    width = min(log2(code.machine.lanes), source.bits)
    crossing = min(width, len(source.grain), len(target.grain))
    reading, writing = list(source.grain[:crossing]), list(target.grain[:crossing])
    leaving, entering = [p for p in reading if p not in writing], [p for p in writing if p not in reading]
    if not (leaving and source.light):
        lanes = list(dict.fromkeys([*target.grain, *range(source.bits)]))[:width]
        sweep(code, source.bits, lanes, lambda at: target.write(at, source.read(at)), row)
        return

    def transpose(at: At) -> None:
        count = 1 << crossing
        vectors = [source.read(placed(at, entering, k)).splat(count) for k in range(1 << len(entering))]
        for step, place in enumerate(leaving):  # Exchange a bit of the lane with a bit of the vector's number.
            bit, other = 1 << reading.index(place), 1 << step
            lows = [(lane & ~bit) + (count if lane & bit else 0) for lane in range(count)]
            vectors = [
                vectors[k & ~other].shuffle([low + (bit if k & other else 0) for low in lows], vectors[k | other])
                for k in range(len(vectors))
            ]
        exchanged = dict(zip(leaving, entering))
        at = placed(at, [exchanged.get(place, place) for place in reading], Lanes(count))
        for k, vector in enumerate(vectors):
            target.write(placed(at, leaving, k), vector)

    sweep(code, source.bits, reading, transpose, row, skip=entering)
