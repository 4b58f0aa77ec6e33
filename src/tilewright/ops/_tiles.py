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


def grouped(block, rows, columns):
    """A tile's position for a block's number: eight rows of tiles at a time, so that operands stay in L2."""
    first = block // (8 * columns) * 8
    height = min(rows - first, 8)
    within = block % (8 * columns)
    return first + within % height, within // height
