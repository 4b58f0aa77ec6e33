"""The derivatives of single operations where finite differences cannot tell: ties, zeros, NaNs and padding.

The smooth cases are the fuzzer's.
"""

import math
from typing import Annotated

import pytest
from autograd.checking import F32, ZERO, Int, assert_gradients, check, leaf, torch

import tilewright as ct
from tilewright.autograd.reverse.functions import DERIVATIVES
from tilewright.ir.arith import FUNCTIONS

F = torch.nn.functional


@ct.kernel
def apply(x, y, out, function: ct.Constant):
    ct.store(out, 0, ct.broadcast_to(function(ct.load(x, 0, 8), ct.load(y, 0, 8)), (8,)))


def gradients(function, x, y):
    ct.autograd.launch(None, (1,), apply, (x, y, out := torch.empty(8), function))
    return torch.autograd.grad(out @ torch.arange(1.0, 9), (x, y))


def test_every_float_function_has_a_derivative():
    floating = {name for name, row in FUNCTIONS.items() if "f" in row.kinds and not row.predicate}
    assert floating - DERIVATIVES.keys() == {"floor", "ceil", "rem"}  # steps, and one that only the back ends make


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: ct.maximum(x, y) + 2 * ct.minimum(x, y), lambda x, y: x.maximum(y) + 2 * x.minimum(y)),
        (lambda x, y: ct.max(x) + ct.min(y), lambda x, y: x.amax() + y.amin()),
        (lambda x, y: ct.abs(x) + ct.clamp(y, 0, 2), lambda x, y: x.abs() + y.clamp(0, 2)),
        (lambda x, y: ct.abs(x) ** (y * y), lambda x, y: x.abs() ** (y * y)),
        (lambda x, y: ct.prod(x) + ct.cumprod(y), lambda x, y: x.prod() + y.cumprod(0)),
        (lambda x, y: ct.round(x * 0.7) * y + x // 2, lambda x, y: (x * 0.7).round() * y + (x / 2).floor()),
        (lambda x, y: ct.sigmoid(x * 200) * y, lambda x, y: (x * 200).sigmoid() * y),
        (lambda x, y: x.astype(ct.bfloat16).astype(F32) * y.astype(ct.int32), lambda x, y: x * y.int() + 0 * y),
        (lambda x, y: ct.sort(x) * y, lambda x, y: x.sort(stable=True)[0] * y),
    ],
)
def test_ties_and_zeros_are_as_in_pytorch(ours, theirs):
    x = torch.tensor([0.0, 2, 2, -1, 1, 0.5, -1, 1], requires_grad=True)
    y = torch.tensor([0.0, 2, -1, -1, 3, 0, 2, 1], requires_grad=True)
    want = torch.autograd.grad(theirs(x, y).expand(8) @ torch.arange(1.0, 9), (x, y))
    torch.testing.assert_close(gradients(ours, x, y), want)


def scalar_branch(x, y):
    root = ct.sqrt(x)
    return root * y if ct.min(x) > 0 else x + y


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda x, y: ct.where(x > 0, ct.sqrt(x) * y, y),
            lambda x, y: torch.where(x > 0, (x * (x > 0) + (x <= 0)).sqrt() * y, y),
        ),
        (lambda x, y: ct.where(x != 0, y / x, 0), lambda x, y: y * (x != 0) / (x + (x == 0))),
        (lambda x, y: ct.where(x > 20, x, ct.log1p(ct.exp(x))) * y, lambda x, y: F.softplus(x) * y),
        (scalar_branch, lambda x, y: x + y),
    ],
)
def test_no_nan_comes_from_what_was_not_chosen(ours, theirs):
    x, y = torch.tensor([0.0, -1, 4, 200, -200, 1, 2, 3], requires_grad=True), leaf(8)
    torch.testing.assert_close(gradients(ours, x, y), torch.autograd.grad(theirs(x, y) @ torch.arange(1.0, 9), (x, y)))


def test_no_nan_comes_from_padding():
    @ct.kernel
    def tempered(x, temperature, weight, out):
        scores = ct.load(x, (0, 0), (4, 8), padding_mode=ct.PaddingMode.NEG_INF) * ct.load(temperature, 0, ())
        weights = ct.exp(scores - ct.max(scores, 1, keepdims=True))
        ct.store(
            out,
            (0, 0),
            weights / ct.sum(weights, 1, keepdims=True) @ ct.load(weight, (0, 0), (8, 2), padding_mode=ZERO),
        )

    inputs = leaf(3, 5), torch.tensor([0.7], requires_grad=True), leaf(5, 2)
    check(tempered, (1,), inputs, (), lambda x, t, w: (x * t).softmax(1) @ w)


def logarithm_with_a_floor(x, y):
    weights = ct.exp(x * 9 - ct.max(x * 9))
    return ct.log(weights + 1e-6) - ct.log(ct.sum(weights))


def total_far_below_its_floor(x, y):
    weights = ct.exp(x - ct.max(x) * 9)
    return weights / (ct.sum(weights) + 1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            logarithm_with_a_floor,
            lambda x, e=lambda x: (9 * (x - x.max())).exp(): (e(x) + 1e-6).log() - e(x).sum().log(),
        ),
        (total_far_below_its_floor, lambda x, e=lambda x: (x - 9 * x.max()).exp(): e(x) / (e(x).sum() + 1e-6)),
    ],
)
def test_a_small_constant_that_matters_keeps_the_maximums_gradient(ours, theirs):
    x = torch.linspace(-2, 2, 8).requires_grad_()
    (want,) = torch.autograd.grad(theirs(x) @ torch.arange(1.0, 9), x)
    torch.testing.assert_close(gradients(ours, x, leaf(8))[0], want, rtol=1e-4, atol=1e-5)


def test_empty_arrays():
    from tilewright.bench.kernels.classic import matmul

    a, b, out = leaf(8, 0), leaf(0, 8), torch.empty(8, 8)
    ct.autograd.launch(None, (4,), matmul, (a, b, out, 4, 4, 4))
    assert [each.shape for each in torch.autograd.grad((out + a.sum() + b.sum()).sum(), (a, b))] == [a.shape, b.shape]
    assert not out.any()


def test_a_value_that_several_blocks_store_counts_once():
    @ct.kernel
    def everyone(x, out):
        ct.store(out, 0, ct.exp(ct.load(x, 0, 4)))

    check(everyone, (3,), [leaf(4)], (), torch.exp)


def test_arrays_with_subscripts():
    @ct.kernel
    def parts(x, out):
        plane = x[ct.bid(0)]
        column, odd = ct.load(plane[:, -1], 0, 4), ct.load(plane[None, 1::2], (0, 0, 0), (1, 2, 4), padding_mode=ZERO)
        ct.store(out[ct.bid(0)], (0, 0), odd.reshape((2, 4)) * column + plane[0, 0])

    check(parts, (2,), [leaf(2, 4, 4)], (), lambda x: x[:, 1::2] * x[:, None, :, -1] + x[:, :1, :1])


def test_static_shapes_and_wide_indices():
    @ct.kernel
    def rows(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(1,))], w: ct.IndexedWithInt64, out):
        row = ct.load(x, (ct.bid(0), 0), (1, x.shape[1]))
        ct.store(out, (ct.bid(0), 0), row * ct.load(w, 0, x.shape[1]) / w.shape[0].astype(F32))

    check(rows, (3,), inputs := [leaf(3, 6), leaf(6)], (), lambda x, w: x * w / 6)
    assert ".slice(" not in ct.autograd.source(rows, (*inputs, torch.empty(3, 6)))


def test_a_helper_with_its_own_gradient():
    def backward(gradient, x, bound, steps):
        return ct.where(ct.abs(x) < bound, gradient[0], 0) + gradient[1], None, None

    @ct.autograd.custom_gradient(backward)
    def quantise(x, bound, steps):
        return ct.round(ct.clamp(x, -bound, bound) * steps) / steps, ct.bitcast(ct.bitcast(x, ct.int32) & -256, F32)

    def function(x, y):
        coarse, fine = quantise(x * y, 1.0, 4)
        return coarse + 2 * fine + ct.autograd.stop_gradient(x) * y

    x, y = leaf(8), leaf(8)
    slope = torch.arange(1.0, 9) * (((x * y).abs() < 1) + 2)
    torch.testing.assert_close(gradients(function, x, y), (slope * y, slope * x + torch.arange(1.0, 9) * x))
    ct.launch(None, (1,), apply, (x, y, out := torch.empty(8), function))
    torch.testing.assert_close(out, ((x * y).clamp(-1, 1) * 4).round() / 4 + 3 * x * y, atol=1e-3, rtol=1e-3)


def test_a_loop_whose_length_is_data():
    @ct.kernel
    def halve(x, out):
        tile = ct.load(x, ct.bid(0), 2)
        while ct.max(ct.abs(tile)) > 1:
            tile = tile * 0.5 + 0.1 * ct.sin(tile)
        ct.store(out, ct.bid(0), tile)

    def halved(tile):
        return halved(tile * 0.5 + 0.1 * tile.sin()) if tile.abs().max() > 1 else tile

    for size in (3, 300):
        check(
            halve,
            (3,),
            [(leaf(6) * size).detach().requires_grad_()],
            (),
            lambda x: torch.cat([*map(halved, x.split(2))]),
        )


def test_a_forward_kernel_that_saves_still_prints_and_asserts(capfd):
    @ct.kernel
    def watched(x, out, T: Int):
        tile = ct.load(x, 0, T)
        for _ in range(x.shape[0]):
            tile = ct.sin(tile)
        ct.assert_(tile > -math.inf, "not a number")
        ct.printf("100%% of %d\n", x.shape[0])
        ct.store(out, 0, tile)

    ct.autograd.launch(None, (1,), watched, (x := leaf(2), out := torch.empty(2), 2))
    assert_gradients(out, x.sin().sin(), [x])
    assert capfd.readouterr().out == "100% of 2\n"
    with pytest.raises(ct.TileAssertionError, match="not a number"):
        ct.autograd.launch(None, (1,), watched, (x * math.nan, torch.empty(2), 2))


# ---- Refusals


def lock(x, out, flag):
    while ct.atomic_cas(flag, 0, 0, 1) != 0:  # here
        pass
    ct.store(out, 0, ct.load(out, 0, 4) + ct.load(x, 0, 4))
    ct.atomic_xchg(flag, 0, 0)


def barrier(x, out, flag):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 4))
    ct.grid_barrier()  # here


def message(x, out, flag):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 4))
    ct.store(flag, 0, 1, memory_order=ct.MemoryOrder.RELEASE, memory_scope=ct.MemoryScope.DEVICE)  # here


def neighbour(x, out, flag):
    other = ct.load(out, 1 - ct.bid(0), 4)  # here
    ct.store(out, ct.bid(0), other + ct.load(x, ct.bid(0), 4))


def bits(x, out, flag):
    word = ct.bitcast(ct.load(x, ct.bid(0), 4), ct.int32)  # here
    ct.store(out, ct.bid(0), ct.bitcast(0x5F3759DF - (word >> 1), F32))


def stored_bits(x, out, flag):
    ct.store(flag, ct.bid(0), ct.bitcast(ct.load(x, 0, 1), ct.int32))  # here
    ct.store(out, ct.bid(0), ct.load(x, 0, 4))


def greatest(x, out, flag):
    ct.atomic_max(out, ct.arange(4, dtype=ct.int32), ct.load(x, ct.bid(0), 4))  # here
    ct.atomic_add(out, 0, 1.0)


def pointer(x, out, flag):
    again = ct.Array.from_foreign(x.foreign_pointer, (4,), (2,))
    ct.store(out, ct.bid(0), ct.load(again, 0, 4))  # here


def chosen(x, out, flag):
    ct.store(out, ct.bid(0), ct.load(x if ct.bid(0) else x.slice(0, 1, 5), 0, 4))  # here


def captured(x, out, flag):
    tile = ct.load(x, ct.bid(0), 4)
    ct.store(out, ct.bid(0), with_load(tile, x))  # here


@ct.autograd.custom_gradient(lambda gradient, tile, array: (gradient, None))
def with_load(tile, array):
    return tile * ct.load(array, 0, 4)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lock, "as a lock or a queue of work does; give out the work by ct.bid"),
        (barrier, "across a barrier; make it two launches"),
        (message, "passes data between blocks; make it two launches"),
        (neighbour, "elements of `out` that another block writes; write to another array"),
        (bits, "another's bits; use ct.autograd.stop_gradient"),
        (stored_bits, "bits are stored in `flag`, where no gradient can follow; store it to an array of floats"),
        (greatest, "extremum in `out`, which the kernel also reads or writes in another way; do the rest"),
        (pointer, "through a pointer.*; pass the array as an argument"),
        (chosen, "a branch or a loop chooses; .*inside the branch"),
        (captured, "loads or captures a value which needs one; pass that tile"),
    ],
)
def test_refusals_name_the_line_and_the_way_out(function, words):
    out = torch.zeros(8)
    with pytest.raises(ct.autograd.NotDifferentiableError, match=f"(?s){words}.*# here"):
        ct.autograd.launch(None, (2,), ct.kernel(function), (leaf(8), out, torch.zeros(2, dtype=torch.int32)))
    assert not out.any()


def test_an_atomic_maximum_may_keep_a_statistic():
    @ct.kernel
    def measured(x, out, peak):
        tile = ct.load(x, ct.bid(0), 4)
        ct.store(out, ct.bid(0), tile * tile)
        ct.atomic_max(peak, 0, ct.autograd.stop_gradient(ct.max(ct.abs(tile))))

    check(measured, (2,), [x := leaf(8)], (peak := torch.zeros(1),), torch.square)
    assert peak == x.abs().max() and not peak.requires_grad


@pytest.mark.parametrize(("atomic", "reduction"), [(ct.atomic_max, "amax"), (ct.atomic_min, "amin")])
def test_an_atomic_extremum_shares_its_gradient_among_the_winners(atomic, reduction):
    @ct.kernel
    def pool(x, segments, out):
        for i in range(ct.bid(0), 3, 2):
            atomic(out, ct.load(segments, i, 4), 2 * ct.load(x, i, 4))

    x = torch.tensor([1.0, 1, 0, 5, 1, -3, 2, 2, -3, 7, 0, 0], requires_grad=True)
    segments = torch.tensor([0, 0, 0, 1, 0, 1, 2, 2, 1, 3, 0, 3])
    start = torch.tensor([2.0, 0, 4, 99, 5], requires_grad=True)
    ct.autograd.launch(None, (2,), pool, (x, segments, out := start.clone()))
    assert_gradients(out, start.scatter_reduce(0, segments, 2 * x, reduction), [x, start])


def test_foreign_code_is_refused():
    def thread_code(value):
        while value > 1:
            value = value / 2
        return value

    with pytest.raises(ct.autograd.NotDifferentiableError, match=r"(?s)per-thread code.*per_element"):
        gradients(lambda x, y: ct.simt.per_element(thread_code, x), leaf(8), leaf(8))


def merged_moments(mean, squares, count, other_mean, other_squares, other_count):
    total, distance = count + other_count, other_mean - mean
    share = ct.where(total == 0, 0.0, other_count / total)
    return mean + distance * share, squares + other_squares + distance * distance * count * share, total


@ct.kernel
def welford(x, out, T: Int):
    row = ct.load(x, (ct.bid(0), 0), (1, T), padding_mode=ZERO)
    counts = (ct.arange(T, dtype=ct.int32) < x.shape[1]).astype(F32)[None, :]
    moments = row, ct.zeros((1, T), F32), counts
    mean, squares, count = ct.reduce(moments, 1, merged_moments, (0.0, 0.0, 0.0), keepdims=True)
    ct.store(out, (ct.bid(0), 0), (row - mean) * ct.rsqrt(squares / count))


def test_a_combining_function_with_constants_and_a_guarded_division():
    check(welford, (3,), [leaf(3, 5)], (16,), lambda x: F.layer_norm(x, (5,), eps=0))
