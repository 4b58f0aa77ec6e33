"""One table of arguments, good and bad, that the native launch path and the Python one must treat alike.

Each row is an ordinary argument that warms the native path, and one that differs from it as little as it can. The
rows are made on a device, so that they serve both with the mock driver and on a GPU.
"""

import numpy as np
import torch


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


class Subclass(torch.Tensor):
    pass


def rows(device):
    """By name: the argument that warms, the argument to try, and the class of its error or None."""

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape or (64,), dtype=dtype, device=device)

    def batched():
        escaped = []
        torch.vmap(lambda row: escaped.append(row) or row)(zeros(2, 64))
        return escaped[0]

    octets = zeros(dtype=torch.uint8)
    return {
        "plain": (zeros(), zeros(), None),
        "parameter": (zeros(), torch.nn.Parameter(zeros()), None),
        "subclass": (zeros(), zeros().as_subclass(Subclass), None),
        "offset": (zeros(), zeros(128)[64:], None),
        "unaligned": (zeros(), zeros(65)[1:], None),
        "strided": (zeros(), zeros(128)[::2], None),
        "empty": (zeros(), zeros(0), None),
        "empty view": (zeros(0), zeros(128)[64:64], None),
        "empty and freed": (zeros(0), freed(zeros(128)[64:64]), None),
        "freed": (zeros(), freed(zeros()), TypeError),
        "freed view": (zeros(), freed(zeros(128)[64:]), TypeError),
        "freed parameter": (zeros(), freed(torch.nn.Parameter(zeros())), TypeError),
        "freed in a list": ([zeros(), zeros()], [zeros(), freed(zeros(128)[64:])], TypeError),
        "freed in a tuple": ((zeros(),), (freed(zeros()),), TypeError),
        "zeros without storage": (zeros(), torch._efficientzerotensor(64, device=device), TypeError),
        "four-bit integers": (octets, octets.view(torch.uint4), TypeError),
        "complex": (zeros(dtype=torch.float64), zeros(dtype=torch.complex64), TypeError),
        "negated": (zeros(), torch._neg_view(zeros()), ValueError),
        "sparse": (zeros(), zeros().to_sparse(), TypeError),
        "meta beside real": ((zeros(), zeros()), (zeros(), zeros().to("meta")), ValueError),
        "absent": (zeros(), None, None),
        "escaped from vmap": (zeros(), batched(), RuntimeError),
        "empty list": ([zeros()], [], TypeError),
        "mixed list": ([zeros(), zeros()], [zeros(), zeros(dtype=torch.int32)], TypeError),
        "number in a list": ([zeros(), zeros()], [zeros(), 1], TypeError),
        "least integer": (16, -(1 << 31), None),
        "wide integer": (16, 1 << 31, OverflowError),
        "huge integer": (16, 1 << 64, OverflowError),
        "NumPy integer": (16, np.int64(32), None),
        "truth": (1, True, None),
        "huge float": (1.0, 1e300, None),
        "NaN": (1.0, float("nan"), None),
        "string": (1.0, "1", TypeError),
    }
