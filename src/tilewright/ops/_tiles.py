"""What the operations share inside kernels."""

import math

import tilewright as ct

Int = ct.Constant[int]
Flag = ct.Constant[bool]
Name = ct.Constant[str]
Shape = ct.Constant[tuple]

ZERO = ct.PaddingMode.ZERO
LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38  # starts a running maximum: unlike -inf, it can be subtracted from -inf
STRIP = 64  # columns: in 16-bit floats, one line of the cache
GROUP = 16  # rows of a matmul's tiles that run side by side: a wave of 128 x 256 tiles is then about square


def read(array, index, shape, padding=ZERO):
    """A tile, widened to float32."""
    return ct.load(array, index, shape, padding_mode=padding).astype(ct.float32)


def write(array, index, tile):
    ct.store(array, index, tile.astype(array.dtype))


def read_matrix(array, index, shape):
    """A 2-D tile from the last two axes of an array. Leading indices that the array has no axis for are ignored."""
    return ct.load(array, index[-array.ndim :], (1,) * (array.ndim - 2) + shape, padding_mode=ZERO).reshape(shape)


def write_matrix(array, index, tile):
    write(array, index[-array.ndim :], tile.reshape((1,) * (array.ndim - 2) + tile.shape))


def exp(x):
    """For exponents that are at most zero or go into a sigmoid, where one instruction is accurate enough."""
    return ct.exp2(x * LOG2_E, flush_to_zero=True)


def positions(index, size):
    """Where along an axis the elements of tile number `index` lie."""
    return index * size + ct.arange(size, dtype=ct.int32)


def row_reader(matrix, shape, whole, padding=ZERO):
    """A function that gives the j-th tile of this block's rows. Rows that fit one tile are read only once."""
    if whole:
        tile = read(matrix, (ct.bid(0), 0), shape, padding)
        return lambda j: tile
    return lambda j: read(matrix, (ct.bid(0), j), shape, padding)


def row_sums(term, count):
    """The sum along each row over the tiles `term(0)` to `term(count - 1)`."""
    total = term(0)
    for j in range(1, count):
        total += term(j)
    return ct.sum(total, axis=1, keepdims=True)


def operand(array, index, shape, tf32):
    """A tile for a matmul. With `tf32`, float32 is rounded so that the tensor cores take it."""
    return read_matrix(array, index, shape).astype(ct.tfloat32 if tf32 else array.dtype)


def matmul_tile(a, b, i, j, tf32, TILE, acc=None):
    """Tile (i, j) of the matmul of two matrices, in float32, added to `acc` if there is one."""
    TM, TN, TK = TILE
    if acc is None:
        acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        acc = ct.mma(operand(a, (i, k), (TM, TK), tf32), operand(b, (k, j), (TK, TN), tf32), acc)
    return acc


def strips(tile, j, width):
    """Cuts the j-th tile along a row into narrower ones, each with its own number along that row.

    An epilogue that works through them in turn needs few registers beside the accumulator's.
    """
    rows, columns = tile.shape
    width = min(width, columns)
    count = columns // width
    return [(j * count + s, ct.extract(tile, (0, s), (rows, width))) for s in ct.static_iter(range(count))]


def own_output_tile(shape, TILE):
    """Which tile of a matmul's result this block computes."""
    return grouped(ct.bid(0), ct.cdiv(shape[0], TILE[0]), ct.cdiv(shape[1], TILE[1]))


def grouped(block, rows, columns):
    """A tile's position for a block's number: a few rows of tiles at a time, so that operands stay in L2."""
    first = block // (GROUP * columns) * GROUP
    height = min(rows - first, GROUP)
    within = block % (GROUP * columns)
    return first + within % height, within // height
