"""Vector addition. Each block loads one tile of each input, adds them and stores the sum."""

import numpy as np

import tilewright as ct


@ct.kernel
def add_kernel(x, y, out, TILE: ct.Constant[int]):
    block = ct.bid(0)
    total = ct.load(x, block, TILE) + ct.load(y, block, TILE)
    ct.store(out, block, total)  # the part of the last tile that lies past the end is dropped


def add(stream, x, y, out):
    """The arrays may come from NumPy, PyTorch or CuPy. The kernel runs where they live."""
    tile = 2048
    ct.launch(stream, (ct.cdiv(out.shape[0], tile),), add_kernel, (x, y, out, tile))


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    out = np.empty_like(x)
    add(None, x, y, out)
    np.testing.assert_array_equal(out, x + y)
    print("vector add matches NumPy")
