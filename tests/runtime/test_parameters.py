"""What authors expect of a launch: names, defaults, absent arrays, functions as constants and wide floats."""

import copy
import functools
import pickle

import numpy as np
import pytest

import tilewright as ct
import tilewright.simt as cl


def first(kernel, *args):
    ct.launch(None, (1,), kernel, (out := np.zeros(4, np.int32), *args))
    return out[0]


@ct.kernel
def digits(out, hundreds, tens=2, *, UNITS: ct.Constant[int] = 3):
    ct.store(out, 0, 100 * hundreds + 10 * tens + UNITS)


def test_names_and_defaults():
    assert [first(digits, *args) for args in ((1,), (4, 5, 6), (1, {"UNITS": 9}))] == [123, 456, 129]
    ct.launch(None, (1,), digits, {"tens": 0, "hundreds": 7, "out": (out := np.zeros(1, np.int32))})
    assert out[0] == 703


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ((), "`hundreds` is missing"),
        ((1, 2, 3, 4), "takes 4 arguments, but was given 5"),
        ((1, {"ten": 2}), "no parameter 'ten'"),
        ((1, {"hundreds": 2}), "`hundreds` twice"),
    ],
)
def test_wrong_names_and_counts(args, text):
    with pytest.raises(TypeError, match=text):
        first(digits, *args)


def test_parameters_that_no_order_can_reach_are_refused():
    for function, text in (
        (lambda *rest, last: None, "`last` by keyword only"),
        (lambda **named: None, "`named` by keyword only"),
    ):
        with pytest.raises(TypeError, match=text):
            ct.kernel(function)


def test_a_simt_kernel_takes_the_same():
    @cl.kernel
    def kernel(out, bias=None, *, step: ct.ScalarFloat64 = 0.1):
        out[0] = step if bias is None else step + bias[0]

    cl.launch(None, (1,), (1,), kernel, {"out": (out := np.zeros(1))})
    assert out[0] == 0.1


def test_an_array_may_be_absent():
    @ct.kernel
    def kernel(out, bias: ct.IndexedWithInt64 | None):
        ct.store(out, 0, 1 if bias is None else ct.load(bias, 0, ()) + bias.shape[0].dtype.bitwidth)

    assert (first(kernel, None), first(kernel, np.full(1, 9, np.int32))) == (1, 73)
    with pytest.raises(ct.TileTypeError, match="None"):
        first(digits, None)


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
def test_a_float_may_have_64_bits(backend):
    @ct.kernel
    def kernel(out, step: ct.ScalarFloat64):
        ct.store(out, 0, step / 3)

    for step in 0.1, 1e300, 1 << 40:
        with ct.backend(backend):
            ct.launch(None, (1,), kernel, (out := np.zeros(1), step))
        assert out[0] == step / 3


@ct.kernel
def applying(out, EPILOGUE: ct.Constant):
    ct.store(out, 0, EPILOGUE(ct.bid(0) + 3))


def scaling(factor):
    return lambda x: x * factor


def test_a_function_may_be_a_constant():
    functions = scaling(3), ct.negative, functools.partial(ct.maximum, 7), abs, lambda x, k=5: x + k
    assert [first(applying, function) for function in functions] == [9, -3, 7, 3, 8]


def test_a_function_is_compiled_once_for_each_meaning(translations):
    assert [first(applying, scaling(factor)) for factor in (4, 5, 4, 5)] == [12, 15, 12, 15]
    assert len(translations) == 2


def test_a_function_whose_variable_has_changed_stands_for_no_other():
    def changeable():
        def change(value):
            nonlocal factor
            factor = value

        factor = 6
        return (lambda x: x * factor), change

    (one, change), (other, _) = changeable(), changeable()
    assert first(applying, one) == 18
    change(7)
    assert (first(applying, other), first(applying, one)) == (18, 21)


@ct.tune.autotune([{"TILE": 1 << 30}, {"TILE": 4}], grid=lambda: (1,))
@ct.kernel
def tuned(out, TILE: ct.Constant[int], EPILOGUE: ct.Constant = ct.negative):
    ct.store(out, 0, EPILOGUE(ct.ones(TILE, ct.int32)))


renamed = ct.tune.autotune([{"UNITS": 1}], grid=lambda: (1,))(digits)


def test_tuned_kernels_pickle():
    for each in tuned, renamed, tuned.kernel:
        assert pickle.loads(pickle.dumps(each)) is each is copy.deepcopy(each)
    nameless = pickle.loads(pickle.dumps(ct.tune.autotune([{"UNITS": 8}], grid=one)(digits)))
    nameless.launch(None, {"out": (out := np.zeros(1, np.int32)), "hundreds": 1})
    assert out[0] == 128


def one():
    return (1,)


def test_a_tuned_kernel_is_explained_and_takes_functions():
    out = np.zeros(4, np.int32)
    assert "{'TILE': 4}, the first that compiles" in str(ct.explain(tuned, (out,))) and not out.any()
    for _ in range(2):
        tuned.launch(None, (out, scaling(2)))
    assert out[0] == 2 and len(tuned._winners) == 1
    assert "{'TILE': 4}, which won" in str(ct.explain(tuned, (out, scaling(2))))
