"""Loads, stores and atomics.

Blocks never race: an array is only read, or is written by tile at the block's own index, or is
*scratch*, of which each block has its own rows, or is only updated by one commutative atomic.
"""

from dataclasses import replace

from fuzz.values import FLOATS, Shape, Tile, exact_range, small_range, tuple_text
from fuzz.writer import Memory, Writer, move
from tilewright.core import dtypes as dt

ZERO = "padding_mode=ct.PaddingMode.ZERO"
_ATOMIC_INTEGERS = [dt.int32, dt.uint32, dt.int64, dt.uint64]


def _read(array: Memory, text: str, shape: Shape) -> Tile:
    """With room in its range for padding."""
    return Tile(text, array.dtype, shape, min(array.low, 0), max(array.high, 1))


def _tile_index(w: Writer, extents: Shape, steps: Shape) -> str:
    """Now and then, of a tile that is wholly outside."""
    counts = [max(-(-extent // step), 1) for extent, step in zip(extents, steps)]
    strays = [" + 1", " - 1", f" {w.choice('+-')} {1 << w.randint(26, 30)}"]  # the last is 0 again in 32-bit offsets
    return tuple_text([w.index(count) + w.choice(strays) * w.chance(0.05) for count in counts])


def _sliced(w: Writer, array: Memory) -> Memory:
    axis = w.randrange(len(array.shape))
    length = w.randint(1, array.shape[axis])
    start = w.index(array.shape[axis] - length + 1)
    text = f"{array}.slice({axis}, {start}, {start} + {length})"
    if w.chance(0.4):
        step = w.mostly(1, 2, 3)
        text, length = f"{array}[{':, ' * axis}{start}:{start} + {length}:{step}]", -(-length // step)
    return replace(array, text=text, shape=(*array.shape[:axis], length, *array.shape[axis + 1 :]))


def _load_from(w: Writer, array: Memory, shape: Shape) -> Tile:
    if w.chance(0.15):
        steps = tuple(w.choice([side, w.randint(1, side + 2)]) for side in shape)
        view = f"{array}.tiled_view({shape}, {ZERO}, traversal_steps={steps})"
        return _read(array, f"{view}.load({_tile_index(w, array.shape, steps)})", shape)
    order = w.mostly(tuple(range(len(shape))), w.permutation(len(shape)))
    extents, shape = (tuple(sides[axis] for axis in order) for sides in (array.shape, shape))
    index, options = _tile_index(w, extents, shape), w.access_options(order)
    if array.dtype in FLOATS and w.chance(0.15):
        padded = f"ct.load({array}, {index}, {shape}, padding_mode=ct.PaddingMode.{w.choice(['NEG_INF', 'NAN'])})"
        return _read(array, f"ct.maximum({padded}, {array.low})", shape)
    if w.chance(0.04):
        options += (
            f", memory_order=ct.MemoryOrder.{w.choice(['RELAXED', 'ACQUIRE'])}, memory_scope=ct.MemoryScope.DEVICE"
        )
    return _read(array, f"ct.load({array}, {index}, {shape}, {ZERO}{options})", shape)


@move(9)
def load(w: Writer) -> Tile:
    shape, dtype = w.shape(), w.dtype()
    array = w.input(dtype, tuple(w.extent(side, w.mostly(1, 2, 3)) for side in shape))
    if w.chance(0.08):
        items = [w.layout(dtype, tuple(w.extent(side, 1) for side in shape), small_range(dtype)) for _ in range(3)]
        array = replace(array, text=f"{w.argument('l', items)}[{w.index(3)}]", shape=shape)
    elif w.chance(0.06):
        other = w.input(dtype, array.shape)
        if w.annotations.get(array.text) == w.annotations.get(other.text):
            array = replace(array, text=f"({array} if {w.condition()} else {other})")
    elif w.chance(0.02):
        array = w.input(dtype, (0, *shape[1:]))
    elif w.chance(0.2):
        array = _sliced(w, array)
    return _load_from(w, array, shape)


@move(2)
def load_unchecked(w: Writer) -> Tile:
    shape, count = w.mostly(w.shape(), ()), w.randint(1, 4)
    array = w.input(w.dtype(), (shape[0] * count, *shape[1:]) if shape else (count,))
    index = tuple_text([w.index(count), *["0"] * (len(shape) - 1)])
    return _read(array, f"ct.load({array}, {index}, {shape}, check_bounds=False)", shape)


@move(1)
def copy_without_padding(w: Writer) -> None:
    shape, dtype = w.shape(), w.dtype()
    extents = tuple(w.extent(side, w.blocks if axis == 0 else 1) for axis, side in enumerate(shape))
    index = tuple_text(["b", *["0"] * (len(shape) - 1)])
    w.write(f"ct.store({w.output(dtype, extents)}, {index}, ct.load({w.input(dtype, extents)}, {index}, {shape}))")


def _counting(w: Writer, shape: Shape, axis: int) -> str:
    """Distinct indices along one axis, most of them small."""
    sides = tuple(side if at == axis else 1 for at, side in enumerate(shape))
    ramp = f"ct.arange({shape[axis]}, dtype=ct.{w.mostly('int32', 'int64')}).reshape({sides})"
    shift = w.index(4)
    return w.mostly(ramp, f"({ramp} + {shift} - 1)", f"({ramp} * 2 - {shift})", f"({ramp} ^ {shape[axis] // 3})")


def _any_indices(w: Writer, extents: Shape, shape: Shape) -> str:
    """Indices that broadcast to `shape`, repeat, and stray past both ends."""
    indices = []
    for axis, extent in enumerate(extents):
        seed = w.partner(shape, dt.int32, broadcasts=axis > 0).within(-999, 999)
        scrambled = f"(({seed} * 7 + {_counting(w, shape, w.randrange(len(shape)))}) % {extent + 2} - 1)"
        regular = len(extents) == len(shape) and axis > 0 and w.chance(0.6)
        indices.append(_counting(w, shape, axis) if regular else scrambled)
    return tuple_text(indices)


def _distinct_indices(w: Writer, shape: Shape) -> str:
    return tuple_text([_counting(w, shape, axis) for axis in range(len(shape))])


def _masking(w: Writer, shape: Shape) -> str:
    return f", mask={w.mask(shape)}" if w.chance(0.4) else ""


def _gather_from(w: Writer, array: Memory, shape: Shape) -> Tile:
    regular = len(shape) == len(array.shape) and w.chance(0.4)
    indices = _distinct_indices(w, shape) if regular else _any_indices(w, array.shape, shape)
    padding = ", padding_value=1" * (array.dtype is not dt.bool_ and w.chance(0.5))
    return _read(array, f"ct.gather({array}, {indices}{_masking(w, shape)}{padding})", shape)


@move(4)
def gather(w: Writer) -> Tile:
    shape = w.tile().shape
    sides = w.mostly(shape, w.shape(64))
    return _gather_from(w, w.input(w.dtype(), tuple(w.extent(side, 1) for side in sides)), shape)


@move(1.5)
def gather_taps(w: Writer) -> Tile:
    """The sum of gathers whose indices differ by constants, as in a convolution."""
    rows, columns = shape = w.power_of_two(8), w.mostly(256, 16, 1024)
    array = w.input(w.mostly(dt.int16, dt.int8, dt.int32, dt.int64), (rows, w.extent(columns, 2)), (-9, 9))
    row = f"ct.arange({rows}, dtype=ct.int32)[:, None]"
    column = f"{w.index(2)} * {columns} + ct.arange({columns}, dtype=ct.int32)[None, :]"
    options = _masking(w, shape) + ", padding_value=1" * w.chance(0.3)
    taps = [f"ct.gather({array}, ({row}, {column} + {w.randint(-20, 20)}){options})" for _ in range(w.randint(1, 3))]
    return Tile(f"({' + '.join(taps)})", array.dtype, shape, -27, 27)


@move(1)
def gather_rows(w: Writer) -> Tile:
    rows, columns = shape = w.shape(rank=2)
    array = w.input(w.dtype(), (w.randint(1, 8), w.extent(columns, 2)))
    picked, start = w.partner((rows,), dt.int32).within(0, 7), w.choice([0, 1, columns])
    return _read(array, f"ct.load_advanced_indexing({array}, ({picked}, ct.Slice({start}, {columns})), {ZERO})", shape)


@move(1)
def gather_raw(w: Writer) -> Tile:
    shape, dtype, length = w.shape(rank=1), w.favourite, w.randint(1, 99)
    array = w.memory(replace(w.layout(dtype, (length,), small_range(dtype)), strides=(1,)))
    offsets = w.define(Tile(f"{_counting(w, shape, 0)}.astype(ct.int32)", dt.int32, shape, -4, 2 * shape[0] + 4))
    mask = f"({offsets} >= 0) & ({offsets} < {length})"
    return _read(array, f"{array}.get_raw_memory().load_offset({offsets}, mask={mask})", shape)


@move(2)
def store(w: Writer) -> None:
    w.write(w.storing(w.tile()))


def _scratch(w: Writer) -> Memory:
    """Memory that this block alone uses. It comes through two arguments that overlap."""
    if not w.scratches or w.chance(0.15):
        dtype, (rows, *rest) = w.mostly(w.dtype(), *_ATOMIC_INTEGERS), w.shape(rank=w.choice([2, 2, 3]))
        rest = [w.extent(side, 1) + 1 for side in rest]
        whole = w.layout(dtype, (w.blocks * rows, *rest), small_range(dtype, 7))
        shifted = replace(whole, shape=(*whole.shape[:-1], rest[-1] - 1), offset=whole.offset + whole.strides[-1])
        group = []
        for array in map(w.memory, [whole, w.choice([whole, shifted])]):
            own = f"{array}.slice(0, b * {rows}, b * {rows} + {rows})" if w.blocks > 1 else array.text
            group.append(replace(array, text=own, shape=(rows, *array.shape[1:])))
        w.scratches.append(group)
    return w.choice(w.choice(w.scratches))


def _window(w: Writer, array: Memory) -> Shape:
    return tuple(w.choice([w.side(extent), w.near(1 << extent.bit_length() - 1)]) for extent in array.shape)


def _store_into(w: Writer, array: Memory, tile: Tile) -> str:
    shape, index = tile.shape, _tile_index(w, array.shape, tile.shape)
    match w.choices(["tile", "scatter", "ordered", "stepped", "rows"], [6, 3, 1, 1, 1])[0]:
        case "scatter":
            return f"ct.scatter({array}, {_distinct_indices(w, shape)}, {tile}{_masking(w, shape)})"
        case "ordered":
            order, scope = w.choice(["RELAXED", "RELEASE"]), w.choice(["BLOCK", "DEVICE", "SYS"])
            options = f"memory_order=ct.MemoryOrder.{order}, memory_scope=ct.MemoryScope.{scope}"
            return f"ct.store({array}, {index}, {tile}, {options})"
        case "stepped":
            steps = tuple(w.randint(1, side + 2) for side in shape)
            view = f"{array}.tiled_view({shape}, traversal_steps={steps})"
            return f"{view}.store({_tile_index(w, array.shape, steps)}, {tile})"
        case "rows":
            indices = [_counting(w, shape[:1], 0), *(f"ct.Slice({w.index(2)}, {side})" for side in shape[1:])]
            return f"ct.store_advanced_indexing({array}, {tuple_text(indices)}, {tile})"
    return f"ct.store({array}, {index}, {tile}{w.access_options()})"


@move(5)
def through_scratch(w: Writer) -> Tile | None:
    """Reads and writes that overlap, in different shapes: they must keep their order."""
    for _ in range(w.randint(1, 3)):
        array = _scratch(w)
        shape = _window(w, array)
        if w.chance(0.3):
            w.define(_load_from(w, array, shape))
        tile = w.partner(shape, array.dtype).within(array.low, array.high)
        w.write(_store_into(w, array, tile))
    array = _scratch(w)
    return w.mostly(_load_from, _gather_from)(w, array, _window(w, array))


@move(2)
def exchange(w: Writer) -> Tile | None:
    """Atomics on distinct elements of scratch, so that the old values are determined."""
    array = _scratch(w)
    if array.dtype not in _ATOMIC_INTEGERS:
        return None
    shape = tuple(w.side(extent) for extent in array.shape)
    ramps = [
        f"ct.arange({n}, dtype=ct.int32).reshape({(n, *[1] * (len(shape) - at - 1))})" for at, n in enumerate(shape)
    ]
    function = w.choice(["xchg", "min", "max", "cas"])
    operands = [w.partner(shape, array.dtype).within(array.low, array.high) for _ in range(1 + (function == "cas"))]
    return _read(array, f"ct.atomic_{function}({array}, {tuple_text(ramps)}, {', '.join(map(str, operands))})", shape)


@move(3)
def accumulate(w: Writer) -> None:
    """Every block updates the same elements."""
    tile, dtype = w.tile(), w.choice([*_ATOMIC_INTEGERS, *FLOATS, dt.float32])
    by_tile = w.chance(0.4)
    updates = w.blocks * w.repeats * (1 if by_tile else tile.size)
    if dtype.is_float and exact_range(dtype)[1] < 4 * updates:
        dtype = dt.int32
    function = "add" if dtype.is_float else w.choice(["add", "add", "min", "max", "and", "or", "xor"])
    tile = tile.to(dtype).bounded(exact_range(dtype)[1] // (4 * updates))
    if by_tile:
        array = w.output(dtype, tuple(w.extent(side, 1) for side in tile.shape))
        w.write(f"{array}.tiled_view({tile.shape}).atomic_store_{function}({(0,) * tile.rank}, {tile})")
        return
    array = w.output(dtype, tuple(w.randint(1, 20) for _ in range(w.randint(1, 2))))
    order = w.choice(["", ", memory_order=ct.MemoryOrder.RELAXED"])
    w.write(f"ct.atomic_{function}({array}, {_any_indices(w, array.shape, tile.shape)}, {tile}{order})")


@move(0.7)
def critical_section(w: Writer) -> None:
    tile = w.tile().to(dt.int32)
    total, origin = w.output(dt.int32, tuple(w.extent(side, 1) for side in tile.shape)), (0,) * tile.rank
    lock = w.memory(w.layout(dt.int32, (1,), (0, 0)))
    w.write(
        f"while ct.atomic_cas({lock}, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:\n    pass\n"
        f"ct.store({total}, {origin}, ct.load({total}, {origin}, {tile.shape}) + {tile})\n"
        f"ct.atomic_xchg({lock}, 0, 0, memory_order=ct.MemoryOrder.RELEASE)"
    )


@move(0.4)
def from_the_next_block(w: Writer) -> Tile | None:
    """Only where every block is sure to arrive, and all are resident at once."""
    returns = any("return" in statement.text for statement in w.statements)
    if w.depth or w.strides_the_grid or returns or w.is_full or w.launches > 1:
        return None
    tile = w.tile().numeric()
    tile = tile.within(*small_range(tile.dtype))
    shape, rest = (w.blocks * tile.shape[0], *tile.shape[1:]), ["0"] * (tile.rank - 1)
    array = w.memory(w.layout(tile.dtype, shape, small_range(tile.dtype)))
    w.write(f"ct.store({array}, {tuple_text(['b', *rest])}, {tile})\nct.grid_barrier()")
    return _read(array, f"ct.load({array}, {tuple_text([f'(b + 1) % {w.blocks}', *rest])}, {tile.shape})", tile.shape)
