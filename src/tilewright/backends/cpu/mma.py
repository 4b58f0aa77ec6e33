"""The rule for matrix products.

`b` is packed into panels a few vectors wide. The microkernel holds some rows of one panel of the
result in registers, and for each k adds a row of the panel times an element of `a` to each. The loops
run over the real sides, so the padding costs at most the rest of one panel.
"""

from tilewright.backends.cpu import casts
from tilewright.backends.cpu.lowering import Lowering, row_of, rules
from tilewright.backends.cpu.tiles import At, Formula, Lanes, Stored, Tile, bits_of, log2
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import DType, float32, float64, tfloat32
from tilewright.tile import ops


def _converted(low: Lowering, tile: Tile, dtype: DType) -> Tile:
    if tile.dtype is dtype:
        return tile
    return Formula(low.code, dtype, tile.bits, lambda at: casts.cast(tile.read(at), dtype), tile.grain, tile.light)


@rules(ops.Mma)
def _mma(op: ops.Mma, low: Lowering) -> Stored:
    code, machine = low.code, low.code.machine
    dtype = op.acc.dtype if op.acc.dtype is float64 or op.acc.dtype.is_integer else float32
    (m, k), n = op.a.shape[-2:], op.b.shape[-1]
    batches, real_m, real_n, real_k = (1, *op.multiplied)[-4:]
    lanes = min(n, machine.vector_bytes // dtype.bytes)
    vectors = min(n // lanes, machine.vector_registers // 8)
    height = min(real_m, machine.vector_registers * 3 // 4 // vectors, 8)
    panel, n_bits, k_bits = log2(lanes * vectors), log2(n), log2(k)

    a = low[op.a]
    if not (isinstance(a, Stored) and a.dtype in (dtype, tfloat32)):
        a = low.copy_of(_converted(low, a, dtype), row_of(op.a), a.grain if a.is_crooked else ())
    b = low.copy_of(_converted(low, low[op.b], dtype), row_of(op.b), [*range(panel), *range(n_bits, n_bits + k_bits)])
    acc, result = low.straight(op.acc), low.room_for(op.result)
    if not acc.light:
        acc = low.fill(result, acc, row_of(op.acc))
    lane_bits = bits_of(Lanes(lanes), log2(lanes))

    def microkernel(batch: At, strip: At, top: Vec, count: int) -> None:
        rows = [bits_of(top + row, log2(m)) + batch for row in range(count)]
        columns = [lane_bits + bits_of(vector, log2(vectors)) + strip for vector in range(vectors)]
        cells = [column + row for row in rows for column in columns]

        def step(index: Vec, *sums: Vec) -> list[Vec]:
            depth = bits_of(index, k_bits)
            rights = [b.read(column + depth + batch) for column in columns]
            lefts = (casts.widen(a.read(depth + row)) for row in rows)
            products = (left * right for left in lefts for right in rights)
            return [product + total for product, total in zip(products, sums)]

        with code.region():
            initial = [casts.cast(acc.read(cell), dtype).splat(lanes) for cell in cells]
            for cell, total in zip(cells, code.repeat(real_k, step, initial)):
                result.write(cell, casts.cast(total, result.dtype))

    def one_panel(batch: At, strip: At) -> None:
        groups, rest = divmod(real_m, height)
        code.repeat(groups, lambda group: microkernel(batch, strip, group * height, height))
        if rest:
            microkernel(batch, strip, code.int64(real_m - rest), rest)

    def one_matrix(batch: At) -> None:
        panels = -(-real_n // (lanes * vectors))
        code.repeat(panels, lambda strip: one_panel(batch, bits_of(strip, n_bits - panel)))

    with code.region():
        code.repeat(batches, lambda batch: one_matrix(bits_of(batch, log2(op.acc.size // (m * n)))))
    return result
