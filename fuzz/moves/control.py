"""Branches and loops, with variables that they carry."""

from dataclasses import replace

from fuzz.moves.arithmetic import combined
from fuzz.values import Tile, exact_range, small_range
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt

DEEPEST = 3
MOST_TRIPS = 5
MOST_STREAMED = 28


def _carried(w: Writer) -> list[Tile]:
    """New variables with ranges wide enough to be assigned to."""
    variables = []
    for _ in range(w.choice([0, 1, 1, 2, 3])):
        start = w.mostly(w.tile(), w.scalar()).numeric()
        low, high = small_range(start.dtype, 99) if start.dtype.is_float or not start.shape else start.dtype.limits
        variables.append(w.define(replace(start.within(low, high), low=low, high=high)))
    return variables


def _fill(w: Writer, carried: list[Tile], exits: list[str]) -> None:
    """A suite's statements. It may leave early, before or after it updates a variable."""
    w.go_on(w.randint(0, 4 - w.depth))
    for variable in w.sample(carried, len(carried)):
        if exits and w.chance(0.25):
            w.write(f"if {w.condition()}:\n    {w.choice(exits)}")
        if w.chance(0.85):
            other = w.partner(variable.shape, variable.dtype)
            update = w.mostly(combined(w, variable, other), other)
            w.write(f"{variable} = {update.within(variable.low, variable.high)}")
    twins = [(a, b) for a in carried for b in carried if a.text < b.text and replace(a, text=b.text) == b]
    for a, b in twins[: w.chance(0.5)]:
        w.write(f"{a}, {b} = {b}, {a}")


def _finish(w: Writer, carried: list[Tile]) -> None:
    for variable in carried:
        w.visible.append(variable)
        if w.chance(0.8):
            w.write(w.storing(variable))


@move(4)
def branch(w: Writer) -> None:
    if w.depth >= DEEPEST:
        return
    carried, condition, arms = _carried(w), w.condition(), []
    for _ in range(w.randint(1, 2)):
        with w.suite() as arm:
            _fill(w, carried, [])
        arms.append(tuple(arm))
    w.write(f"if {condition}:", body=arms[0], otherwise=arms[1] if arms[1:] else ())
    _finish(w, carried)


@move(0.7)
def advancing_offsets(w: Writer) -> None:
    """A loop that moves a tile of offsets along, as kernels from Triton do."""
    if w.depth >= DEEPEST:
        return
    side = w.side(256)
    start = w.mostly(f"ct.arange({side}, dtype=ct.int32)", f"(ct.arange({side}, dtype=ct.int32) % ({w.index(5)} + 1))")
    offsets = w.define(Tile(start, dt.int32, (side,), -99, side + 99))
    with w.suite(repeats=MOST_TRIPS) as body:
        w.visible.append(offsets)
        w.go_on(w.randint(0, 2))
        w.write(f"{offsets} = {offsets} {w.choice('+-')} {w.mostly('8', w.index(9))}")
        w.write(w.mostly("pass", f"if {w.condition()}:\n    break"))
    w.write(f"for {w.name('i')} in range({w.index(MOST_TRIPS)}):", body=tuple(body))
    _finish(w, [offsets])


@move(1.2)
def streaming_loop(w: Writer) -> None:
    """A longer loop that loads a tile in each iteration: by its index, by a counter or through a table.

    It may also store to that array, where it has just loaded or where it will load later.
    """
    if w.depth:
        return
    shape, dtype, count = w.shape(w.choice([32, 256, 256, 1024]), rank=2), w.dtype(), w.randint(1, MOST_STREAMED)
    name, counter = w.name("i"), w.name("at")
    stores = w.chance(0.4)
    extents = w.extent(shape[0], count), w.extent(shape[1], w.blocks)
    array = w.output(dtype, extents) if stores else w.input(dtype, extents)
    table = w.input(dt.int32, (MOST_STREAMED + 2,), (0, count - 1))
    rows = [name, name, counter, f"ct.load({table}, ({name},), ())"]
    loaded = f"ct.load({array}, ({w.choice(rows)}, b), {shape}, padding_mode=ct.PaddingMode.ZERO)"
    low, high = min(array.low, 0), max(array.high, 1)
    w.write(f"{counter} = {w.index(2)}", defines=counter)
    total = w.define(Tile(f"ct.zeros({shape}, ct.int32)", dt.int32, shape, -999, 999), stand_ins=False)
    with w.suite(Tile(name, dt.int32, (), 0, MOST_STREAMED + 2), repeats=MOST_STREAMED + 2) as body:
        tile = w.define(Tile(loaded, dtype, shape, low, high))
        w.go_on(w.mostly(0, 1, 2))
        w.write(f"{total} = ({total} * 3 + {tile.numeric().within(-99, 99).to(dt.int32)}) % 999")
        if stores:
            row = w.mostly(name, f"{name} + 1", *rows)
            w.write(f"ct.store({array}, ({row}, b), ({total} % 2).astype(ct.{dtype}))")
        w.write(f"{counter} = ({counter} + {w.mostly(1, 3)}) % {count + 1}")
    bounds = f"{w.index(3)}, {count} + {w.index(3)} - 1, {w.mostly(1, 2, 3)}"
    w.write(f"for {name} in range({bounds}):", body=tuple(body))
    w.write(w.storing(total))


@move(5)
def for_loop(w: Writer) -> None:
    if w.depth >= DEEPEST:
        return
    carried, name, count = _carried(w), w.name("i"), w.index(MOST_TRIPS) + w.choice(["", " + 1"])
    start, step = w.index(3), w.choice([2, 3])
    bounds = w.mostly(count, f"{start}, {count}", f"{start}, ({count}) * {step}, {step}", f"{count}, 0, -1")
    with w.suite(Tile(name, dt.int32, (), 0, 3 * MOST_TRIPS), repeats=MOST_TRIPS) as body:
        _fill(w, carried, ["continue", "continue", "break"])
    w.write(f"for {name} in range({bounds}):", body=tuple(body))
    _finish(w, carried)


@move(2)
def while_loop(w: Writer) -> None:
    if w.depth >= DEEPEST:
        return
    carried, name = _carried(w), w.name("i")
    limit = w.index(MOST_TRIPS + 1) + w.mostly("", f" and ({w.condition()})")
    with w.suite(Tile(name, dt.int32, (), 1, MOST_TRIPS), repeats=MOST_TRIPS) as body:
        _fill(w, carried, ["continue", "break"])
    w.write(f"{name} = 0\nwhile {name} < {limit}:\n    {name} += 1", body=tuple(body))
    _finish(w, carried)


@move(0.5)
def early_return(w: Writer) -> None:
    if not w.depth and not w.strides_the_grid:
        w.write(f"if {w.condition()}:\n    return")


@move(0.5)
def true_assertion(w: Writer) -> None:
    tile = w.tile().numeric()
    if tile.high < min(exact_range(tile.dtype)[1], 2**30):
        w.write(f"ct.assert_({tile} <= {tile.high})")
