"""What the lanes of a warp do together. A `mask` has a bit for each lane that must make the same call."""

from typing import Any

from tilewright import lang
from tilewright.core.dtypes import bool_, int32, uint32
from tilewright.core.errors import TileValueError
from tilewright.core.target import Feature
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.lang.operands import as_integer, as_member, as_tile, constant, constant_flag, constant_int, convert
from tilewright.simt.context import blackwell_only, require_feature
from tilewright.simt.enums import MatrixLoadShape, MatrixLoadSourceFormat, MatrixStoreShape
from tilewright.simt.pointers import address_in
from tilewright.simt.position import lane_index
from tilewright.simt.values import Scalar, Vector, adopt, emit, flag, integer, intrinsic, join, reinterpret
from tilewright.thread import ops, simt

FULL_MASK = 0xFFFFFFFF


@intrinsic
def full_mask() -> Any:
    """The mask of all 32 lanes, as a uint32."""
    return constant(FULL_MASK, uint32)


@intrinsic
def syncwarp(mask: Any = FULL_MASK) -> None:
    """Waits for the lanes of the mask, which then see what each of them has written."""
    builder().emit(simt.LaneSync(integer(mask, "The mask")))


def _shuffle(mode: str, value: Any, lane: Any, width: Any, mask: Any) -> Any:
    if isinstance(value, Vector):
        return join([_shuffle(mode, element, lane, width, mask) for element in value])
    if (segment := constant_int(width, "The width")) not in (1, 2, 4, 8, 16, 32):
        raise TileValueError(f"A shuffle's width is a power of two up to 32, not {segment}")
    source = ir(as_tile(value, "The shuffled value"))
    return emit(
        simt.LaneShuffle(mode, source, integer(lane, "The lane"), integer(mask, "The mask"), segment), source.dtype
    )


@intrinsic
def shfl_sync(value: Any, src_lane: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    """The `value` of the lane `src_lane` in this lane's segment of `width` lanes."""
    return _shuffle("idx", value, src_lane, width, mask)


@intrinsic
def shfl_up_sync(value: Any, delta: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    """The `value` of the lane `delta` below, or this lane's own if that is outside its segment."""
    return _shuffle("up", value, delta, width, mask)


@intrinsic
def shfl_down_sync(value: Any, delta: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    """The `value` of the lane `delta` above, or this lane's own if that is outside its segment."""
    return _shuffle("down", value, delta, width, mask)


@intrinsic
def shfl_xor_sync(value: Any, lane_mask: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    """The `value` of the lane whose index differs in the bits of `lane_mask`."""
    return _shuffle("bfly", value, lane_mask, width, mask)


@intrinsic
def vote_ballot_sync(predicate: Any, mask: Any = FULL_MASK) -> Scalar:
    """A uint32 with the bits of the lanes in which the predicate holds."""
    return emit(simt.Ballot(flag(predicate, "The predicate"), integer(mask, "The mask")), int32).bitcast(uint32)


@intrinsic
def vote_any_sync(predicate: Any, mask: Any = FULL_MASK) -> Any:
    """Whether the predicate holds in any lane."""
    return vote_ballot_sync(predicate, mask) != 0


@intrinsic
def vote_all_sync(predicate: Any, mask: Any = FULL_MASK) -> Any:
    """Whether the predicate holds in every lane."""
    return vote_ballot_sync(~convert(as_tile(predicate), bool_), mask) == 0


@intrinsic
def vote_uniform_sync(predicate: Any, mask: Any = FULL_MASK) -> Any:
    """Whether the predicate is the same in every lane."""
    return vote_all_sync(predicate, mask) | ~vote_any_sync(predicate, mask)


@intrinsic
def elect_sync(membermask: Any = FULL_MASK, /) -> Any:
    """True in one of the lanes, always the same one."""
    members = convert(as_integer(membermask, "The mask"), int32)
    if known(members) == -1:
        return emit(ops.Elect(), bool_)
    present = vote_ballot_sync(True, members).bitcast(int32)
    return lang.equal(present & -present, 1 << lane_index())


def _matrices(count: int) -> int:
    if count not in (1, 2, 4):
        raise TileValueError(f"A warp moves 1, 2 or 4 matrices at once, not {count}")
    return count


@intrinsic
def load_matrix(
    src: Any,
    /,
    *,
    shape: MatrixLoadShape,
    count: Any = 1,
    transpose: bool = False,
    source_format: MatrixLoadSourceFormat | None = None,
) -> Any:
    """ldmatrix: reads 8x8 matrices of 16-bit elements from shared memory, and gives an int32 of each.

    Lanes `8 * i` to `8 * i + 7` point to the rows of matrix `i`. Lane `l` gets two elements of row `l // 4`.
    """
    if as_member(shape, MatrixLoadShape, "`shape`") is not MatrixLoadShape.M8N8 or source_format:
        raise blackwell_only(source_format or shape)
    rows, number = address_in(src, "`src`", ops.Space.SHARED), _matrices(constant_int(count, "`count`"))
    load = ops.LoadMatrix(rows, number, constant_flag(transpose, "`transpose`"))
    return emit(load, uint32, (number,) if number > 1 else ()).bitcast(int32)


@intrinsic
def store_matrix(dst: Any, values: Any, /, *, shape: MatrixStoreShape, transpose: bool = False) -> None:
    """stmatrix, the reverse of `load_matrix`. `values` holds 32 bits for each matrix, in any dtype."""
    if as_member(shape, MatrixStoreShape, "`shape`") is not MatrixStoreShape.M8N8:
        raise blackwell_only(shape)
    require_feature(Feature.STMATRIX, "store_matrix()")
    data = adopt(as_tile(values, "`values`"))
    count = _matrices(ir(data).size * data.dtype.bitwidth // 32)
    rows, words = address_in(dst, "`dst`", ops.Space.SHARED), ir(reinterpret(data, uint32, (count,)))
    builder().emit(ops.StoreMatrix(rows, words, count, constant_flag(transpose, "`transpose`")))
