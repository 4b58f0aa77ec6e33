"""Properties of the layout algebra, with NumPy's indexing and plain enumeration as the references."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.layout import linear, shared
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout

quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)

shapes = st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=4).map(tuple)
elements = st.sampled_from([1, 2, 4, 8])


def maps(length):
    return st.lists(st.integers(0, 63), min_size=length, max_size=length).map(tuple)


def orders(count):
    return st.permutations(linear.identity(count)).map(tuple)


@st.composite
def layouts(draw, count, thread_bits=7):
    """Any layout of a tile of 2**count elements, with replicas or without."""
    bits = draw(orders(count))
    spread = min(count, thread_bits - draw(st.sampled_from([0, 0, 0, 1, 3])))
    threads = draw(st.permutations([*bits[:spread], *[0] * (thread_bits - spread)]))
    return Layout(bits[spread:], tuple(threads))


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def held(layout):
    """The element in each register (column) of each thread (row)."""
    return np.bitwise_xor.outer(linear.span(layout.threads), linear.span(layout.registers))


# ---- Linear maps


@quickly
@given(maps(6), st.integers(0, 63), st.integers(0, 63))
def test_a_map_is_linear_and_span_tabulates_it(bases, x, y):
    assert linear.apply(bases, x ^ y) == linear.apply(bases, x) ^ linear.apply(bases, y)
    assert linear.span(bases)[x] == linear.apply(bases, x)


@quickly
@given(maps(6), maps(4))
def test_composing_applies_one_map_after_the_other(outer, inner):
    assert linear.span(linear.compose(outer, inner)) == [linear.span(outer)[x] for x in linear.span(inner)]


@quickly
@given(orders(7))
def test_positions_inverts_from_both_sides(bases):
    inverse = linear.positions(bases, linear.identity(7))
    assert linear.compose(inverse, bases) == linear.compose(bases, inverse) == linear.identity(7)


@quickly
@given(shapes, st.data())
def test_permuting_is_numpys_transpose(shape, data):
    axes = tuple(data.draw(st.permutations(range(len(shape)))))
    sources = numbered(shape).transpose(axes).ravel()
    assert linear.span(linear.unpermute(shape, axes)) == sources.tolist()
    assert linear.span(linear.permute(shape, axes)) == sources.argsort().tolist()


@quickly
@given(shapes, shapes)
def test_embedding_is_slicing_and_projecting_is_tiling(large, sides):
    small = tuple(min(side, sides[axis % len(sides)]) for axis, side in enumerate(large))
    corner = numbered(large)[tuple(map(slice, small))]
    repeated = np.tile(numbered(small), np.floor_divide(large, small))
    assert linear.span(linear.embed(small, large)) == corner.ravel().tolist()
    assert linear.span(linear.project(large, small)) == repeated.ravel().tolist()


@quickly
@given(shapes)
def test_coordinates_are_numpys_indices(shape):
    for axis, expected in enumerate(np.indices(shape)):
        assert linear.span(linear.coordinate(shape, axis)) == expected.ravel().tolist()


# ---- Registers


@quickly
@given(st.integers(0, 12).flatmap(orders), st.integers(0, 4), st.integers(5, 9), st.integers(0, 12))
def test_a_blocked_layout_holds_each_element_and_coalesces(order, vector, thread_bits, split):
    layout, size = Layout.blocked(order, vector, thread_bits, order[split:]), 1 << len(order)
    table = held(layout)
    assert table.shape == (1 << thread_bits, max(size >> thread_bits, 1))
    owners = [thread for thread in range(len(table)) if not thread & layout.replicas]
    assert sorted(table[owners].ravel()) == list(range(size))
    first_access = table[:32, : 1 << vector].ravel()[:size]
    assert first_access.tolist() == linear.span(order)[: first_access.size]


@quickly
@given(shapes, st.data())
def test_a_layout_follows_a_permutation_without_moving_data(shape, data):
    layout = data.draw(layouts(len(linear.index_bits(shape))))
    axes = tuple(data.draw(st.permutations(range(len(shape)))))
    permuted = numbered(shape).transpose(axes).ravel()
    assert (permuted[held(layout.through(linear.permute(shape, axes)))] == held(layout)).all()


@quickly
@given(shapes, st.data())
def test_a_layout_follows_a_reduction_to_the_threads_that_contribute(shape, data):
    layout = data.draw(layouts(len(linear.index_bits(shape))))
    axis = data.draw(st.integers(0, len(shape) - 1))
    reduced = (*shape[:axis], 1, *shape[axis + 1 :])
    result_of = np.broadcast_to(numbered(reduced), shape).ravel()
    for before, after in zip(held(layout), held(layout.through(linear.project(shape, reduced))), strict=True):
        assert sorted(set(result_of[before])) == sorted(after)


# ---- Shared memory


@quickly
@given(st.integers(0, 8), st.integers(0, 4), elements)
def test_panels_have_the_hardwares_swizzle(inner, outer, element):
    """It XORs the offset's bits from 7 up into those from 4 up."""
    layout = SharedLayout.panels(linear.identity(inner), linear.identity(outer, 1 << inner), element)
    row, column = np.indices((1 << outer, 1 << inner))
    width = min(element << inner, 128)
    panel, within = np.divmod(column * element, width)
    plain = (panel << outer | row) * width + within
    assert linear.span(layout.offsets) == (plain ^ (plain >> 7) % max(width // 16, 1) << 4).ravel().tolist()
    assert layout.bytes == element << inner + outer


def conversions():
    return st.integers(1, 12).flatmap(lambda count: st.tuples(layouts(count), layouts(count), elements, st.booleans()))


@quickly
@given(conversions())
def test_a_conversion_gives_each_element_its_own_place(conversion):
    source, _, element, _ = conversion
    _, layout = shared.between(*conversion)
    assert layout.bytes == element << len(source.bits)
    assert sorted(linear.span(layout.offsets)) == list(range(0, layout.bytes, element))


@quickly
@given(conversions())
def test_a_transfer_by_vectors_is_aligned_and_consecutive(conversion):
    *sides, element, _ = conversion
    _, layout = shared.between(*conversion)
    offsets = np.array(linear.span(layout.offsets))
    for side in sides:
        move = shared.transfer(side, layout, matrices=False)
        assert sorted(move.inner + move.outer) == sorted(side.registers)
        vectors = offsets[held(Layout(move.inner, move.outer + move.threads))]
        width = vectors.shape[1] * element
        assert width <= 16 and not (vectors[:, 0] % width).any()
        assert (vectors - vectors[:, :1] == np.arange(0, width, element)).all()


@quickly
@given(st.integers(10, 12), st.sampled_from([2, 4, 8]), st.data())
def test_a_transposition_has_no_bank_conflict(count, element, data):
    bits, columns = linear.identity(count), data.draw(st.integers(4, count - 4))
    vector = linear.log2(16 // element)
    sides = [Layout.blocked(order, vector, 7) for order in (bits, bits[columns:] + bits[:columns])]
    _, layout = shared.between(*sides, element, False)
    offsets = np.array(linear.span(layout.offsets))
    for side, matrices in zip(sides, (False, True)):
        move = shared.transfer(side, layout, matrices)
        width = 16 if move.matrices else element << len(move.inner)
        together = offsets[linear.span(move.threads)[: min(128 // width, 32)]]
        words = np.unique(np.add.outer(together, np.arange(width)) // 4)
        assert len(set(words % 32)) == len(words)
