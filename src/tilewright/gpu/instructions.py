"""The tensor cores' instructions on each target, and how a matmul is dealt out to warps for them."""

from dataclasses import dataclass

from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.target import Feature, Target
from tilewright.layout.linear import log2, twos
from tilewright.layout.mma import (
    ACCUMULATOR_LANES,
    NOWHERE,
    WARPGROUP_BITS,
    WIDE_LANES,
    Labels,
    MmaTiling,
    Unit,
    labels,
)
from tilewright.layout.registers import LANE_BITS
from tilewright.layout.shared import aligned
from tilewright.tile.contraction import Contract
from tilewright.tile.ops import Mma

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Form:
    """One form of mma.sync."""

    operands: tuple[DType, ...]
    shape: Shape
    needs: Feature = Feature.NONE


_INT8 = dtypes.int8, dtypes.uint8
MMA_SYNC = (
    Form((dtypes.float16, dtypes.bfloat16), (16, 8, 16), Feature.ASYNC_COPY),
    Form((dtypes.float16,), (16, 8, 8)),
    Form((dtypes.bfloat16, dtypes.tfloat32), (16, 8, 8), Feature.ASYNC_COPY),
    Form((dtypes.tfloat32,), (16, 8, 4), Feature.ASYNC_COPY),
    Form((dtypes.float64,), (16, 8, 8), Feature.WIDE_FP64_MMA),
    Form((dtypes.float64,), (16, 8, 4), Feature.WIDE_FP64_MMA),
    Form((dtypes.float64,), (8, 8, 4), Feature.ASYNC_COPY),
    Form(_INT8, (16, 8, 32), Feature.ASYNC_COPY),
    Form(_INT8, (16, 8, 16), Feature.ASYNC_COPY),
    Form(_INT8, (8, 8, 16)),
    Form((dtypes.float8_e4m3fn, dtypes.float8_e5m2), (16, 8, 32), Feature.FP8),
)
"""The fastest first."""

SCALED_DEPTH_BYTES = 32
SCALED_RUNS = {
    (dtypes.float8_e4m3fn, dtypes.float8_e8m0fnu): 32,
    (dtypes.float8_e5m2, dtypes.float8_e8m0fnu): 32,
    (dtypes.float4_e2m1fn, dtypes.float8_e8m0fnu): 32,
    (dtypes.float4_e2m1fn, dtypes.float8_e4m3fn): 16,
}
"""For elements and scales that a block-scaled mma.sync takes, the elements that share a scale.

PTX also has runs of 16 with float8_e8m0fnu scales, but ptxas 13.0 does not assemble them.
"""

WGMMA_ROWS = 64
WGMMA_COLUMNS = range(8, 257, 8)
WGMMA_DEPTH_BYTES = 32
THREE_WARPGROUPS_ROWS = 3 * WGMMA_ROWS
THREE_WARPGROUPS_COLUMNS = 192
"""Beside a producer they are launched with 128 registers, which must hold a wgmma's accumulator and 26 more."""

FMA_RUN_BITS = 2
"""Four float32 values make one 16-byte load from shared memory, along N or along K."""
MOST_UNROLLED_FMAS = 2048
"""In each thread, for one matmul: 32 KiB of instructions, beyond which the instruction caches miss."""

LARGEST_ACCUMULATOR = 1 << 17
"""Elements. Twice the register file: beyond it, unrolled instructions only spill, and take minutes to compile."""
LARGEST_OPERANDS = 384 * 1024
"""Bytes. Half as much again as shared memory or the register file holds, for the same reason."""


def shape_of(op: Mma) -> tuple[int, int, int, int]:
    """The batch, M, N and K."""
    batch, m, n = (1, *op.acc.shape)[-3:]
    return batch, m, n, op.a.shape[-1]


def depth_granule(dtype: DType) -> int:
    """What K must be a multiple of, for each instruction to sum only real elements or only padding."""
    return 8 if dtype is dtypes.float64 else WGMMA_DEPTH_BYTES // dtype.bytes  # float64's steps are interleaved


def column_granule(dtype: DType) -> int:
    """What wgmma's N may be any multiple of."""
    return 16 if dtype.is_integer else WGMMA_COLUMNS.step


def mma_sync_shape(op: Mma, target: Target) -> Shape | None:
    """The shape of the mma.sync for these operands, if the target has one that K can fill."""
    if isinstance(op, Contract):
        return None
    forms = (form for form in MMA_SYNC if op.a.dtype in form.operands and target.has(form.needs))
    return next((form.shape for form in forms if form.shape[2] <= op.a.shape[-1]), None)


def is_oversized(op: Mma) -> bool:
    return op.acc.size > LARGEST_ACCUMULATOR or (op.a.size + op.b.size) * op.a.dtype.bytes > LARGEST_OPERANDS


def wgmma_obstacle(op: Mma) -> str | None:
    """Why wgmma cannot do this matmul."""
    batch, m, n, k = shape_of(op)
    if isinstance(op, Contract):
        return "it only multiplies and adds"
    if op.a.dtype in (dtypes.float32, dtypes.float64):
        return f"it does not take {op.a.dtype}"
    if batch > 1 and op.sides:
        return "the tiles have a batch axis, and sides that are not powers of two"
    if m < WGMMA_ROWS or n < WGMMA_COLUMNS.start:
        return f"the result is smaller than {WGMMA_ROWS} x {WGMMA_COLUMNS.start}"
    if k * op.a.dtype.bytes < WGMMA_DEPTH_BYTES:
        return f"the operands are less than {WGMMA_DEPTH_BYTES} bytes deep"
    return None


def choose_tiling(op: Mma, target: Target, thread_bits: int, wgmma: bool, by_rows: bool) -> MmaTiling:
    """The fastest instruction for a matmul. `by_rows` keeps each row of the result within a warp where it can."""
    shape, element, warp_bits = shape_of(op), op.a.dtype.bytes, thread_bits - LANE_BITS
    batch, m, n, _ = shape
    batches, real_m, real_n, real_k = (1, *op.multiplied)[-4:]
    real = batches, real_m, real_n, real_k
    if wgmma and not wgmma_obstacle(op):
        # Each warp has 16 rows. Warpgroups that find no more rows split the columns, down to one swizzled panel.
        rows = labels("m", 4, log2(m)) + labels("b", 0, log2(batch))
        columns = labels("n", 6, twos(real_n))[::-1]
        warps = (*rows, *columns, *[NOWHERE] * warp_bits)[:warp_bits]
        split = len(set(columns) & set(warps))
        width = min(1 << (twos(real_n) - split) if split else n, WGMMA_COLUMNS[-1])
        warpgroup_bits = thread_bits - WARPGROUP_BITS
        if warpgroup_bits < 2:
            real = batches, min(aligned(real_m, WGMMA_ROWS << warpgroup_bits), m), real_n, real_k
        elif min(width, real_n) > THREE_WARPGROUPS_COLUMNS:
            width //= 2
        instruction = WGMMA_ROWS, width, WGMMA_DEPTH_BYTES // element
        return MmaTiling(Unit.WGMMA, shape, instruction, element, ACCUMULATOR_LANES + warps, real if op.sides else None)
    if not is_oversized(op) and (found := mma_sync_shape(op, target)):
        lanes = WIDE_LANES if op.a.dtype is dtypes.float64 else ACCUMULATOR_LANES
        warps = _deal(real, found, warp_bits, by_rows)
        return MmaTiling(Unit.MMA, shape, found, element, lanes + warps, real if op.sides else None)
    threads = _deal_to_threads(shape, real_m, real_n, thread_bits)
    return MmaTiling(Unit.FMA, shape, (1, 1, 1), element, threads, real if op.sides else None)


def _deal_to_threads(shape: tuple[int, int, int, int], real_m: int, real_n: int, count: int) -> Labels:
    """Gives each thread a nearly square share, of runs of four columns.

    A warp's lanes then make 8 rows by 4 runs, in the order in which neighbours share their 16-byte loads.
    Threads take the lowest bits of a side, so most of its padding lies in registers that nothing computes.
    """
    _, m, n, _ = shape
    dealt = _deal(shape, (1, 1, 1), count, by_rows=False)
    row_bits, column_bits = (sum(label[0] == dimension for label in dealt) for dimension in "mn")

    def computed(split: tuple[int, int]) -> int:
        """The elements that all threads compute, if they have so many bits of the rows and of the columns."""
        return aligned(real_m, 1 << split[0]) * min(aligned(real_n, 1 << FMA_RUN_BITS + split[1]), n)

    splits = [(row_bits + moved, column_bits - moved) for moved in (0, 1, -1)]
    possible = [(rows, columns) for rows, columns in splits if 0 <= rows <= log2(m) and 0 <= columns <= log2(n)]
    row_bits, column_bits = min(possible, key=computed)
    run_bits = min(FMA_RUN_BITS, log2(n) - column_bits)
    rows, columns = labels("m", 0, row_bits), labels("n", run_bits, run_bits + column_bits)
    return *columns[:1], *rows[:3], *columns[1:], *rows[3:], *(label for label in dealt if label[0] not in "mn")


def _deal(sides: tuple[int, int, int, int], instruction: Shape, count: int, by_rows: bool) -> Labels:
    """Halves the accumulator `count` times: by batch, then so that the parts stay nearly square.

    A side of odd x 2^k is halved by its lowest k bits first, which gives all parts the same share of its padding.
    """
    left, spare = dict(zip("bmn", sides)), {}
    for dimension, least in zip("bmn", (1, *instruction)):
        side = aligned(left[dimension], least)
        evenly = labels(dimension, log2(least), twos(side))[::-1]
        spare[dimension] = [*evenly, *labels(dimension, twos(side), (side - 1).bit_length())]
    dealt = []
    for _ in range(count):
        preferred = "bmn" if by_rows or left["m"] > left["n"] else "bnm"
        if halved := next((each for each in preferred if spare[each]), None):
            left[halved] //= 2
            dealt.append(spare[halved].pop(0))
        else:
            dealt.append(NOWHERE)
    return tuple(dealt)
