"""Exports a tile kernel as matmul.c and matmul.h, in the current folder. No GPU is needed."""

import sys

import tilewright as ct
from tilewright.compilation import ArrayConstraint, CallingConvention, KernelSignature, export_kernel

TILE_M, TILE_N, TILE_K = 128, 128, 64


@ct.kernel
def matmul(a, b, out):
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((TILE_M, TILE_N), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TILE_K)):
        left = ct.load(a, (i, k), (TILE_M, TILE_K), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, j), (TILE_K, TILE_N), padding_mode=ct.PaddingMode.ZERO)
        total = ct.mma(left, right, total)
    ct.store(out, (i, j), total)


def matrix(dtype):
    """Row-major, with rows that start at multiples of 16 bytes."""
    return ArrayConstraint(
        dtype,
        2,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=(None, 1),
        stride_divisible_by=(8, 1),
        base_addr_divisible_by=16,
    )


SIGNATURE = KernelSignature(
    [matrix(ct.float16), matrix(ct.float16), matrix(ct.float32)], CallingConvention.cutile_python_v1(), "tile_matmul"
)

if __name__ == "__main__":
    (gpu_code,) = sys.argv[1:] or ["sm_90"]
    export_kernel(matmul, [SIGNATURE], "matmul.c", gpu_code=gpu_code, output_format="c")
    export_kernel(matmul, [SIGNATURE], "matmul.h", output_format="c_header")
