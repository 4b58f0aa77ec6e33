import dataclasses
import enum
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import tilewright as ct
from tilewright.core.signature import ConstantSpec, ScalarSpec, Size, TupleSpec
from tilewright.runtime import specialise, staging
from tilewright.runtime.arguments import Argument, bind
from tilewright.runtime.buffers import HOST, Buffer, Device


def spec_of(value, annotation=None):
    def probe(x): ...

    probe.__annotations__["x"] = annotation
    return bind(ct.kernel(probe), (value,)).specs[0]


def at(address, shape, strides, dtype=ct.float16, device=HOST):
    return Buffer(address, dtype, shape, strides, device, None)


@pytest.mark.parametrize(("extent", "divisor"), [(0, 16), (1, 1), (4, 1), (24, 8), (48, 16)])
def test_extent_classes(extent, divisor):
    assert spec_of(at(0, (extent,), (1,))).extents == (Size(divisor=divisor),)


@pytest.mark.parametrize(
    ("stride", "size"),
    [(1, Size(1)), (2, Size()), (24, Size(divisor=8)), (48, Size(divisor=16)), (-16, Size()), (-1, Size())],
)
def test_stride_classes(stride, size):
    assert spec_of(at(4096, (4,), (stride,))).strides == (size,)


def test_alignment():
    assert [spec_of(at(address, (4,), (1,))).alignment for address in (32, 16, 8, 2)] == [16, 16, 2, 2]


def test_wide_indices_when_annotated_or_needed():
    assert spec_of(at(0, (2**31 - 1,), (1,))).index_dtype is ct.int32
    for huge in (at(0, (2**16, 2**15), (2**15, 1)), at(0, (2**31,), (0,)), at(0, (1,), (2**31,))):
        assert spec_of(huge).index_dtype is ct.int64
    assert spec_of(at(0, (4,), (1,)), ct.IndexedWithInt64).index_dtype is ct.int64
    listed = Annotated[list, ct.ListAnnotation(element=ct.IndexedWithInt64)]
    assert spec_of([at(0, (4,), (1,))], listed).element.index_dtype is ct.int64


def test_static_axes():
    annotation = Annotated[object, ct.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))]
    spec = spec_of(np.zeros((3, 5)), annotation)
    assert (spec.extents, spec.strides) == ((Size(), Size(5)), (Size(5), Size(1)))
    with pytest.raises(ValueError, match="names axis -1"):
        spec_of(np.zeros(()), annotation)


def test_a_list_keeps_only_what_all_its_arrays_share():
    element = spec_of([at(0, (16, 32), (32, 1)), at(4098, (8, 32), (40, 1))]).element
    assert element.extents == (Size(divisor=8), Size(divisor=16))
    assert (element.strides, element.alignment) == ((Size(divisor=8), Size(1)), 2)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8)), max_size=7))
def test_alias_groups_are_the_connected_overlaps(spans):
    cells = [set(range(start, start + size)) for start, size in spans]
    joined = [{j for j, other in enumerate(cells) if mine & other} for mine in cells]
    for _ in spans:
        joined = [set().union(*(joined[j] for j in each)) for each in joined]
    groups = specialise.alias_groups([[at(start, (size,), (1,), ct.int8)] for start, size in spans])
    assert groups == [min(each) if len(each) > 1 else None for each in joined]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3))
def test_no_self_overlap_is_missed(axes):
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    offsets = [sum(i * stride for i, stride in zip(index, strides)) for index in np.ndindex(shape)]
    assert spec_of(at(4096, shape, strides)).overlaps_itself or len(set(offsets)) == len(offsets)


def test_sliced_and_transposed_arrays_do_not_overlap_themselves():
    assert not spec_of(np.zeros((6, 8, 4))[::-2, 1:, None].T).overlaps_itself


def test_moved_arrays_keep_their_overlaps_and_alignment():
    buffers = [at(1030, (8,), (1,)), at(1044, (4,), (-2,)), at(1046, (4,), (1,)), at(0, (0,), (1,))]
    spans = staging.joined_bounds([Argument("all", buffers)])
    assert spans == [(1030, 1046), (1046, 1054)]
    shifts = {span: staging.aligned_shift(span[0], room) for span, room in zip(spans, (5000, 9000))}
    assert [staging.shifted(buffer, shifts) for buffer in buffers] == [5126, 5140, 9238, 0]


def test_scalars():
    found = [spec_of(value) for value in (True, 7, 32, 0.5, np.int64(7), np.float32(1))]
    kinds = [(ct.bool_, 1), (ct.int32, 1), (ct.int32, 16, True), (ct.float32, 1), (ct.int32, 1), (ct.float32, 1)]
    assert found == [ScalarSpec(*kind) for kind in kinds]
    assert spec_of(2**40 + 1, ct.ScalarInt64) == ScalarSpec(ct.int64)


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    tile: ct.Constant[int]


@dataclasses.dataclass
class Mutable:
    scale: float


def test_constants():
    for value in (None, "text", Mode.FAST, ct.float16, 2**70, (1, (2.0, True))):
        assert spec_of(value, ct.Constant) == ConstantSpec(value)
    assert spec_of(np.float16, ct.Constant) == ConstantSpec(ct.float16)
    assert len({spec_of(value, ct.Constant) for value in (1, 1.0, True)}) == 3


def test_annotations_reach_into_tuples_and_dataclasses():
    mixed = (ScalarSpec(ct.float32), ConstantSpec(4))
    assert spec_of((0.5, 4), tuple[float, ct.Constant[int]]) == TupleSpec(mixed)
    assert spec_of((1, 2), tuple[ct.Constant[int], ...]) == TupleSpec((ConstantSpec(1), ConstantSpec(2)))
    assert spec_of(Config(0.5, 4)) == TupleSpec(mixed, Config)


def test_postponed_annotations_see_enclosing_locals():
    Tile = ct.Constant[int]

    class Holder:
        @ct.kernel
        def nested(size: "Tile"): ...

    assert bind(Holder.nested, (4,)).specs == (ConstantSpec(4),)


@pytest.mark.parametrize(
    ("value", "annotation", "error", "text"),
    [
        (np.zeros(2, np.complex64), None, TypeError, "complex64 is not supported"),
        (np.zeros(2, ">f4"), None, TypeError, "byte order"),
        (np.zeros(9, np.uint8)[1:].view(np.int32), None, ValueError, "address"),
        (as_strided(np.zeros(4, np.int32), (2,), (6,)), None, ValueError, "strides"),
        (2**31, None, OverflowError, "ScalarInt64"),
        (2**63, ct.ScalarInt64, OverflowError, "does not fit in int64"),
        ("text", None, TypeError, "ct.Constant"),
        (np.zeros(2), ct.Constant, TypeError, "cannot be a constant"),
        ([], None, TypeError, "one or more arrays"),
        ([np.zeros(2), np.zeros((2, 2))], None, TypeError, "1-D float64 and 2-D float64"),
        ((1, 2), tuple[int], TypeError, "tuple of 1"),
        (Mutable(1.0), None, TypeError, "frozen"),
    ],
)
def test_refusals_name_the_argument(value, annotation, error, text):
    with pytest.raises(error, match=f"argument `x` of kernel probe: .*{text}"):
        spec_of(value, annotation)


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match=r"`x\[0\]` is on cpu, `x\[1\]` is on cuda:1"):
        spec_of((np.zeros(2), at(0, (2,), (1,), device=Device("cuda", 1))))
