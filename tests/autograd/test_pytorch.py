"""A differentiated launch as an in-place write, in all the ways that PyTorch knows of one."""

import dataclasses

import numpy as np
import pytest
from autograd.checking import ZERO, Int, assert_gradients, leaf, torch

import tilewright as ct
from tilewright.autograd import planning


@ct.kernel
def product(x, y, out, T: Int):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), T) * ct.sin(ct.load(y, ct.bid(0), T)))


@ct.kernel
def polar(radius, angle, real, imaginary, sign):
    r, a = ct.load(radius, 0, 8), ct.load(angle, 0, 8)
    ct.store(real, 0, r * ct.cos(a))
    ct.store(imaginary, 0, r * ct.sin(a))
    ct.store(sign, 0, r > 0)


@ct.kernel
def scaled_rows(x, weight, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 8), padding_mode=ZERO)
    ct.store(out, (ct.bid(0), 0), row * ct.load(weight, 0, 8) * ct.rsqrt(ct.sum(row * row)))


def normalised(x, weight):
    out = torch.empty_like(x)
    ct.autograd.launch(None, (len(x),), scaled_rows, (x, weight, out))
    return out


def normalised_by_torch(x, weight):
    return x * weight / x.norm(dim=1, keepdim=True)


def test_a_sum_of_a_fresh_output():
    x, y, out = leaf(10), leaf(10), torch.empty(10)
    ct.autograd.launch(None, (3,), product, (x, y, out, 4))
    out.sum().backward()
    torch.testing.assert_close((x.grad, y.grad), (y.sin(), x * y.cos()))


def test_a_plain_launch_records_nothing():
    ct.launch(None, (3,), product, (leaf(10), leaf(10), out := torch.empty(10), 4))
    assert not out.requires_grad and out._version == 0


def test_strided_broadcast_and_repeated_inputs():
    base, one, out = leaf(10, 2), leaf(1), torch.empty(10)
    ct.autograd.launch(None, (3,), product, (base[:, 1], one.expand(10), out, 4))
    assert_gradients(out, base[:, 1] * one.sin(), [base, one])
    ct.autograd.launch(None, (3,), product, (x := leaf(10), x, out := torch.empty(10), 4))
    assert_gradients(out, x * x.sin(), [x])


def test_several_outputs_that_are_views_of_one_tensor():
    radius, angle, both, sign = leaf(8), leaf(8), torch.empty(8, 2), torch.empty(8, dtype=torch.bool)
    ct.autograd.launch(None, (1,), polar, (radius, angle, both[:, 0], both[:, 1], sign))
    assert_gradients(both, torch.stack([radius * angle.cos(), radius * angle.sin()], 1), [radius, angle])
    assert sign._version == 1 and not sign.requires_grad


@ct.kernel
def square_and_root(x, square, root):
    tile = ct.load(x, 0, 4)
    ct.store(square, 0, tile * tile)
    ct.store(root, 0, ct.sqrt(tile))


@pytest.mark.parametrize("are_views", [False, True])
def test_an_output_that_is_not_used_is_left_out(are_views):
    x = torch.arange(4.0, requires_grad=True)
    square, root = (torch.empty(1, 4)[0] if are_views else torch.empty(4) for _ in range(2))
    ct.autograd.launch(None, (1,), square_and_root, (x, square, root))
    if not are_views:
        (launch,) = square.grad_fn.wiring.plan.for_gradients_of(["square"]).backward.launches
        assert "sqrt" not in launch.source.text
    assert torch.equal(*torch.autograd.grad(square.sum(), x, retain_graph=True), 2 * x)
    assert torch.equal(*torch.autograd.grad((square, root), x, (torch.ones(4), torch.zeros(4))), 2 * x)


@pytest.mark.parametrize("used", [0, 1])
def test_recurrences_of_which_one_is_used(used):
    @ct.kernel
    def iterate(x, y, first, second):
        a, b = ct.load(x, 0, 4), ct.load(y, 0, 4)
        total = ct.zeros(4, ct.float32)
        for _ in range(2):
            a, b, total = ct.sin(a), ct.cos(b), total + ct.autograd.stop_gradient(b) * ct.load(x, 0, 4)
        ct.store(first, 0, total)
        ct.store(second, 0, a + b)

    x, y, outputs = leaf(4), leaf(4), (torch.empty(4), torch.empty(4))
    ct.autograd.launch(None, (1,), iterate, (x, y, *outputs))
    want = (y + y.cos()).detach() * x + 0 * y, x.sin().sin() + y.cos().cos()
    assert_gradients(outputs[used], want[used], [x, y])


def test_an_empty_batch_has_gradients_of_zero():
    x, weight = leaf(0, 8), leaf(8)
    normalised(x, weight).sum().backward()
    assert x.grad.shape == (0, 8) and weight.grad.tolist() == [0] * 8


@pytest.mark.parametrize("blocks", [0, 2, 3])
def test_what_is_not_overwritten_keeps_its_history(blocks):
    x, y, earlier = leaf(10), leaf(10), leaf(10)
    ct.autograd.launch(None, (blocks,), product, (x, y, out := earlier.exp().clone(), 4))
    want = torch.where(torch.arange(10) < 4 * blocks, x * y.sin(), earlier.exp())
    assert_gradients(out + 0 * (x + y + earlier), want, [x, y, earlier])


def test_launches_that_fill_one_tensor_and_read_its_earlier_rows():
    x, y, rows = leaf(8), leaf(8), torch.zeros(3, 8)
    ct.autograd.launch(None, (2,), product, (x, y, rows[0], 4))
    ct.autograd.launch(None, (2,), product, (rows[0], y, rows[2], 4))
    assert_gradients(rows, torch.stack([x * y.sin(), 0 * x, x * y.sin() ** 2]), [x, y])


def test_an_update_in_place_through_two_names():
    x, y = leaf(10), leaf(10)
    ct.autograd.launch(None, (2,), product, (state := y * 1, state, state, 4))
    ct.autograd.launch(None, (3,), product, (x, state, state, 4))
    assert_gradients(state, x * torch.cat([y[:8] * y[:8].sin(), y[8:]]).sin(), [x, y])


def test_an_accumulated_output():
    @ct.kernel
    def add_squares(x, total):
        ct.atomic_add(total, 0, ct.sum(ct.load(x, ct.bid(0), 4, padding_mode=ZERO) ** 2))

    x, start = leaf(10), leaf(1)
    total = start * 3
    for _ in range(2):
        ct.autograd.launch(None, (3,), add_squares, (x, total))
    assert_gradients(total, start * 3 + 2 * x.square().sum(), [x, start])


def test_arguments_in_records_lists_and_by_name():
    @dataclasses.dataclass(frozen=True)
    class Line:
        slope: torch.Tensor
        offset: float

    @ct.kernel
    def lines(line, sources, results, T: Int = 4):
        source = sources[ct.bid(0)]
        for i in range(ct.cdiv(source.shape[0], T)):
            ct.store(results[ct.bid(0)], i, ct.load(source, i, T) ** 2 * ct.load(line.slope, (), ()) + line.offset)

    slope, sources, results = leaf(), [leaf(5), leaf(9)], [torch.empty(5), torch.empty(9)]
    ct.autograd.launch(None, (2,), lines, {"results": results, "line": Line(slope, 0.5), "sources": sources})
    assert_gradients(torch.cat(results), torch.cat(sources) ** 2 * slope + 0.5, [slope, *sources])


def test_the_work_for_a_frozen_input_is_dropped():
    args = leaf(10), torch.randn(10), torch.empty(10), 4
    text = ct.autograd.source(product, args)
    assert "d_y" not in text and "ct.cos" not in text and "def product_d_x(y, d_out, d_x)" in text


def test_version_counters():
    x, y, out = leaf(10), leaf(10) * 1, torch.empty(10)
    ct.autograd.launch(None, (3,), product, (x, y, out, 4))
    with torch.no_grad():
        ct.autograd.launch(None, (3,), product, (x, x, y, 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    saved_by_exp = x.exp()
    loss = saved_by_exp.sum()
    ct.autograd.launch(None, (3,), product, (x, x, saved_by_exp, 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_arguments_change_nothing():
    x, target = leaf(10), leaf(10)
    before = target.detach().clone()
    with pytest.raises(ct.TileValueError, match=r"(?s)`out`, a leaf that requires a gradient.*ct\.store"):
        ct.autograd.launch(None, (3,), product, (x, x, target, 4))
    with pytest.raises(TypeError, match="`y` is a ndarray"):
        ct.autograd.launch(None, (3,), product, (x, np.ones(10, np.float32), target.detach(), 4))
    with pytest.raises(ct.autograd.NotDifferentiableError, match="`out`, which overlaps `y`"):
        ct.autograd.launch(None, (2,), product, (x, target.detach()[1:], target.detach()[:9], 4))
    assert torch.equal(target, before)


def test_an_output_whose_elements_share_memory_is_refused():
    with pytest.raises(ct.autograd.NotDifferentiableError, match=r"(?s)write to `out`, whose elements.*ct\.store"):
        ct.autograd.launch(None, (3,), scaled_rows, (leaf(3, 8), leaf(8), torch.zeros(10).unfold(0, 8, 1)))


def test_a_tuned_kernel_is_launched_in_its_best_configuration():
    tuned = ct.tune.autotune([{"T": 4}], grid=lambda x, T: (ct.cdiv(len(x), T),), measure=0)(product)
    x, y, out = args = leaf(10), leaf(10), torch.empty(10)
    with pytest.raises(TypeError, match=r"a grid for each configuration; pass None in place of \(3,\)"):
        ct.autograd.launch(None, (3,), tuned, args)
    ct.autograd.launch(None, None, tuned, args)
    assert_gradients(out, x * y.sin(), [x, y])
    assert "ct.launch(None, (3,), product_d_" in ct.autograd.source(tuned, args)


def test_arguments_like_an_earlier_launchs_may_overlap_differently():
    x, y = leaf(10), leaf(10)
    for is_in_place in (False, True, False):
        state, other = y * 1, x * 1
        ct.autograd.launch(None, (3,), product, (x, state, out := state if is_in_place else other, 4))
        assert_gradients(out, x * y.sin(), [x, y])


def test_a_second_derivative_is_refused():
    (gradient,) = torch.autograd.grad(normalised(x := leaf(4, 8), leaf(8)).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_a_penalty_on_the_gradient_of_a_sum_is_refused():
    x, weight = leaf(4, 8), leaf(8)
    (gradient,) = torch.autograd.grad(normalised(x, weight * 2).sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(normalised_by_torch(x, weight * 2).sum(), x)[0])
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(gradient.square().sum() + weight.sum(), weight)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.functional.hessian(lambda x: normalised(x, weight).sum(), x)


def test_forward_mode_is_refused():
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        normalised(x := torch.ones(2, 8), x[0])
        with pytest.raises(NotImplementedError, match="forward-mode"):
            normalised(forward_ad.make_dual(x, torch.ones(2, 8)), x[0])


def test_an_outputs_gradient_may_be_sparse():
    x, weight, picked = leaf(4, 8), leaf(8), torch.tensor([1, 3])
    rows = torch.nn.functional.embedding(picked, normalised(x, weight), sparse=True)
    assert_gradients(rows, normalised_by_torch(x, weight)[picked], [x, weight])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    x, weight = leaf(20, 8), leaf(8)
    checkpoint(lambda x, w: normalised(normalised(x, w), w), x, weight, use_reentrant=reentrant).sum().backward()
    want = torch.autograd.grad(normalised_by_torch(normalised_by_torch(x, weight), weight).sum(), [x, weight])
    torch.testing.assert_close((x.grad, weight.grad), want)


def test_torch_compile_with_a_dynamic_batch():
    def layer(x, weight):
        rows = torch.zeros(2, *x.shape)
        ct.autograd.launch(None, (len(x),), scaled_rows, (x.tanh(), weight, rows[1]))
        return normalised(rows.sum(0) + x, weight)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (19, 6):
        x, weight = leaf(rows, 8), leaf(8)
        want = normalised_by_torch(normalised_by_torch(x.tanh(), weight) + x, weight)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_gradients(compiled(x, weight), want, [x, weight])


def test_torch_compile_with_an_output_from_outside():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def update(x, y, out):
        ct.autograd.launch(None, (2,), product, (x, y, out, 4))

    x, y, earlier = leaf(10), leaf(10), leaf(10)
    update(x, y, out := earlier * 2)
    assert_gradients(out, torch.where(torch.arange(10) < 8, x * y.sin(), earlier * 2), [x, y, earlier])


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match="trace under no_grad"):
        torch.jit.trace(normalised, (leaf(2, 8), leaf(8)))


def test_torch_func_is_refused():
    with pytest.raises(NotImplementedError, match="hide the tensors"):
        torch.func.grad(lambda x: normalised(x, torch.ones(8)).sum())(torch.ones(2, 8))


@pytest.fixture
def derived(monkeypatch):
    """Gets an item for each derivation."""
    problems, derive = [], planning.derive
    monkeypatch.setattr(planning, "derive", lambda *args: problems.append(args[0]) or derive(*args))
    return problems


def test_one_derivation_serves_a_batch_of_any_length(derived):
    own = ct.kernel(product._pyfunc)
    for length, count in ((3, 2), (1, 2), (10, 2), (37, 2), (8, 3), (4, 3), (40, 3)):
        ct.autograd.launch(None, (ct.cdiv(length, 4),), own, (x := leaf(length), x, out := torch.empty(length), 4))
        assert_gradients(out, x * x.sin(), [x])
        assert len(derived) == count


def test_a_shared_weight_is_summed_over_a_batch_of_any_length(derived):
    own = ct.kernel(scaled_rows._pyfunc)
    for rows, count in ((16, 1), (9, 1), (13, 1), (8, 2), (5, 2)):
        ct.autograd.launch(None, (rows,), own, (x := leaf(rows, 8), weight := leaf(8), out := torch.empty(rows, 8)))
        assert_gradients(out, normalised_by_torch(x, weight), [x, weight])
        assert len(derived) == count


def test_a_branch_holds_for_all_of_a_longer_batch():
    @ct.kernel
    def project(x, weight, out):
        for j in range(2):
            product = ct.load(x, (ct.bid(0), 0), (2, 2)) @ ct.load(weight, (0, j), (2, 2))
            if j == 0:
                product = ct.sin(product) @ product
            ct.store(out, (ct.bid(0), j), product)

    for blocks in (3, 4):
        x, weight, out = leaf(2 * blocks, 2), leaf(2, 4), torch.empty(2 * blocks, 4)
        ct.autograd.launch(None, (blocks,), project, (x, weight, out))
        first, second = (x @ weight).view(blocks, 2, 4).chunk(2, 2)
        assert_gradients(out, torch.cat([first.sin() @ first, second], 2).flatten(0, 1), [x, weight])


def test_a_constant_function_may_change_what_it_holds():
    @ct.kernel
    def mapped(x, out, function: ct.Constant):
        ct.store(out, 0, function(ct.load(x, 0, 4)))

    def power(exponent):
        return lambda tile: tile**exponent

    first, second = power(2.0), power(2.0)
    for function, exponent in ((first, 2.0), (second, 2.0), (second, 3.0)):
        function.__closure__[0].cell_contents = exponent
        ct.autograd.launch(None, (1,), mapped, (x := leaf(4), out := torch.empty(4), function))
        assert_gradients(out, x**exponent, [x])


@pytest.mark.parametrize(
    "index",
    [lambda i, n: i % 3, lambda i, n: n - 1 - i, lambda i, n: i + 3, lambda i, n: ct.minimum(i, 2), lambda i, n: 2 * i],
)
def test_an_index_that_only_looks_like_a_batch_gets_a_plan_for_each_length(index):
    @ct.kernel
    def moved(x, out):
        ct.store(out, ct.bid(0), ct.load(x, index(ct.bid(0), ct.num_blocks(0)), 1, padding_mode=ZERO) ** 2)

    for length in (3, 5):
        ct.autograd.launch(None, (length,), moved, (x := leaf(length), out := torch.empty(length)))
        (gradient,) = torch.autograd.grad(out.sum(), x)
        torch.testing.assert_close(gradient, 2 * x * torch.isclose(x[:, None] ** 2, out).sum(1))


def test_plans_are_shared_unless_an_index_depends_on_what_differs(derived):
    @ct.kernel
    def noisy_shift(x, out, seed, shift):
        noise = ct.random_uniform(seed, ct.arange(4, dtype=ct.int32))
        ct.store(out, ct.bid(0), ct.load(x, ct.bid(0) * shift, 4) * noise)

    for seed, shift, count in ((2, 0, 1), (3, 0, 1), (4, 2, 2), (5, 0, 2)):
        ct.autograd.launch(None, (2,), noisy_shift, (x := leaf(12), out := torch.empty(8), seed, shift))
        read = torch.cat([x[:4], x[4 * shift :][:4]])
        assert_gradients(out, read * (out / read).detach(), [x])
        assert len(derived) == count


def test_a_rebound_global_is_seen():
    @ct.kernel
    def power(x, out):
        ct.store(out, 0, ct.load(x, 0, 4) ** exponent)

    for exponent in (3.0, 5.0):
        ct.autograd.launch(None, (1,), power, (x := leaf(4), out := torch.empty(4)))
        assert_gradients(out, x**exponent, [x])


@pytest.mark.gpu
def test_a_cuda_graph_and_a_side_stream():
    x, weight = leaf(5000, 8, device="cuda"), leaf(8, device="cuda")
    graphed = torch.cuda.make_graphed_callables(normalised, (x, weight))
    for _ in range(2):
        x, weight = leaf(5000, 8, device="cuda"), leaf(8, device="cuda")
        assert_gradients(graphed(x, weight), normalised_by_torch(x, weight), [x, weight])
    side, out = torch.cuda.Stream(), torch.empty_like(x)
    side.wait_stream(torch.cuda.current_stream())
    ct.autograd.launch(side, (len(x),), scaled_rows, (x, weight, out))
    torch.cuda.current_stream().wait_stream(side)
    assert_gradients(out, normalised_by_torch(x, weight), [x, weight])
