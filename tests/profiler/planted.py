"""Kernels with one planted bottleneck each, on the line that says so."""

import inspect

import tilewright as ct


def planted_line(kernel):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    return first + next(number for number, text in enumerate(lines) if "# planted" in text)


@ct.kernel
def matmul_with_a_chase(a, b, links, out):
    """Each iteration needs the one before's load for its address, so nothing can fetch that ahead."""
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((128, 128), ct.float32)
    rows = ((i + ct.num_blocks(0) * j) * 128 + ct.arange(128, dtype=ct.int32))[:, None]
    for k in range(a.shape[1] // 64):
        left = ct.load(a, (i, k), (128, 64))
        right = ct.load(b, (k, j), (64, 128))
        acc = ct.mma(left, right, acc)
        rows = ct.gather(links, rows)  # planted
        rows = rows ^ k
    ct.store(out, (i, j), (acc + rows % 2).astype(out.dtype))


@ct.kernel
def matmul_with_a_heavy_epilogue(a, b, out):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(a.shape[1] // 64):
        acc = ct.mma(ct.load(a, (i, k), (128, 64)), ct.load(b, (k, j), (64, 128)), acc)
    acc = acc * 0.125 + 1
    acc = ct.log(1 + ct.exp(ct.tanh(acc))) / ct.sqrt(2 + acc * acc)  # planted
    acc = ct.maximum(acc, 0.25)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def waves(small, huge, out):
    """Both sines have the same instructions. Only the data sends one down the slow path, so no estimate can tell."""
    x = ct.load(small, ct.bid(0), 2048)
    y = ct.load(huge, ct.bid(0), 2048)
    near = ct.sin(x)
    far = ct.sin(y)  # planted
    ct.store(out, ct.bid(0), near + far)


@ct.kernel
def histogram(x, out, counts):
    tile = ct.load(x, ct.bid(0), 1024)
    squashed = ct.tanh(tile)
    ct.store(out, ct.bid(0), squashed)
    bins = (squashed * 127 + 128).astype(ct.int32)
    ct.atomic_add(counts, bins, 1, memory_order=ct.MemoryOrder.RELAXED)  # planted
