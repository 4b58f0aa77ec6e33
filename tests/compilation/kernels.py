"""Kernels to export, and their signatures."""

import io

import tilewright as ct
from tilewright.compilation import ArrayConstraint, CallingConvention, KernelSignature, export_kernel

ZERO = ct.PaddingMode.ZERO


@ct.kernel
def scale(x, out, factor, TILE: ct.Constant[int]):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE) * factor)


@ct.kernel
def matmul(a, b, out):
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((128, 128), ct.float32)
    for k in range(ct.num_tiles(a, 1, (128, 64))):
        left, right = ct.load(a, (i, k), (128, 64), padding_mode=ZERO), ct.load(b, (k, j), (64, 128), padding_mode=ZERO)
        total = ct.mma(left, right, total)
    ct.store(out, (i, j), total)


@ct.kernel
def matmul_of_first_rows(a, b, out, rows, column):
    total = ct.mma(ct.load(a, (0, 0), (128, 64)), ct.load(b, (0, 0), (64, 128)), ct.zeros((128, 128), ct.float32))
    ct.store(out.slice(0, 0, rows).slice(1, 128 * column, 128 * column + 128), (0, 0), total)


def array(dtype, ndim, **facts):
    usual = {"index_dtype": ct.int32, "stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    return ArrayConstraint(dtype, ndim, **usual | facts)


def signature(*parameters, symbol=None):
    return KernelSignature(parameters, CallingConvention.cutile_python_v3(), symbol)


def scaling(tile=256, **facts):
    vector = array(ct.float32, 1, **facts)
    return signature(vector, vector, ct.compilation.ScalarConstraint(ct.float32), tile, symbol=f"scale_{tile}")


ROWS = {"stride_constant": (None, 1), "stride_divisible_by": (16, 1), "base_addr_divisible_by": 16}
PRODUCT = signature(
    *(array(dtype, 2, shape_divisible_by=16, **ROWS) for dtype in (ct.float16, ct.float16, ct.float32)),
    symbol="product",
)
FIRST_ROWS = signature(*PRODUCT.parameters, *[ct.compilation.ScalarConstraint(ct.int32)] * 2, symbol="first_rows")


def exported(kernel, signatures, output_format, **options):
    file = io.BytesIO()
    export_kernel(kernel, signatures, file, output_format=output_format, **options)
    return file.getvalue()
