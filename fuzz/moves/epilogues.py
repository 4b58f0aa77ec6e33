"""Plain matmuls, with epilogues that load tiles of their own."""

from fuzz.moves.memory import ZERO
from fuzz.values import Shape, Tile
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt

_REACH = 2  # of every element that is loaded
_MOST_ACCUMULATED = 128 * 256  # elements. A larger matmul runs in parts
_STORED = [dt.float16, dt.bfloat16, dt.float32, dt.float32, dt.int8]


def _own_tile(w: Writer, shape: Shape) -> str:
    """A tile or a row, of an array that has one for each block or one for all."""
    tiles, index = w.mostly((w.blocks, "b"), (1, "0"))
    array = w.input(w.choice(_STORED), (w.extent(shape[0], tiles), w.extent(shape[1], 1)), (-_REACH, _REACH))
    return f"ct.load({array}, ({index}, 0), {shape}, {ZERO}).astype(ct.float32)"


def _add_atomically(w: Writer, tile: Tile) -> None:
    """To the block's own tile, since the sum of all blocks' might be rounded. Perhaps it then counts itself."""
    rows, columns = tile.shape
    array = w.output(dt.float32, (rows * w.blocks, columns))
    w.write(f"{array}.tiled_view({tile.shape}).atomic_store_add((b, 0), {tile})")
    if w.chance(0.3):
        w.write(f"ct.atomic_add({w.output(dt.int32, (1,))}, 0, 1)")


@move(0.7)
def matmul_with_epilogue(w: Writer) -> None:
    """Its loop may go round the pipeline, which is when warpgroups finish it in turn."""
    if w.depth > 1:
        return
    rows, columns = w.mostly(128, 64, 192, 256), w.near(w.choice([32, 64, 128, w.mostly(128, 256)]))
    if w.chance(0.08):
        rows = columns = 256
    step, iterations, operand = w.choice([16, 32, 64]), w.choice([1, 3, 5, 9, 10]), w.choice([dt.float16, dt.bfloat16])
    depth, shape, k = w.extent(step, iterations), (rows, columns), w.name("k")
    left = w.input(operand, (w.extent(rows, w.blocks), depth), (-_REACH, _REACH))
    right = w.input(operand, (depth, w.extent(columns, 1)), (-_REACH, _REACH))
    bound, latency = depth * _REACH**2, w.choice(["", ", latency=4"])

    early = w.define(Tile(_own_tile(w, shape), dt.float32, shape, -_REACH, _REACH)) if w.chance(0.2) else None
    total = w.define(Tile(f"ct.zeros({shape}, ct.float32)", dt.float32, shape, -bound, bound), stand_ins=False)
    with w.suite(Tile(k, dt.int32, (), 0, iterations - 1), repeats=iterations) as body:
        a = f"ct.load({left}, (b, {k}), {(rows, step)}, {ZERO}{latency})"
        w.write(f"{total} = ct.mma({a}, ct.load({right}, ({k}, 0), {(step, columns)}, {ZERO}{latency}), {total})")
    w.write(f"for {k} in range({w.mostly(0, 1, 2)}, {w.argument('n', iterations)}):", body=tuple(body))

    text = total.text if early is None else f"({total} + {early})"
    for _ in range(w.randint(0, 3)):
        loaded = _own_tile(w, w.choice([shape, shape, (1, columns), (rows, 1)]))
        text = w.choice([f"({text} - {loaded})", f"({text} * {loaded})", f"ct.maximum({text}, {loaded})"])
    reach = (bound + _REACH) * _REACH**3
    result = Tile(text, dt.float32, shape, -reach, reach)
    if w.chance(0.5 if rows * columns > _MOST_ACCUMULATED else 0.1):
        _add_atomically(w, result)
    elif w.chance(0.2):
        array = w.output(dt.float32, (rows * w.blocks, columns))
        w.write(f"ct.store({array}, (b, 0), {result} + ct.load({array}, (b, 0), {shape}))")
    elif w.chance(0.8):
        w.write(w.storing(result.to(w.choice([dt.float32, dt.float16]))))
    else:
        w.define(result)
