"""Constraints, and their symbols. Each symbol here is the one that cuTile 1.9.0 gave."""

import contextlib
import dataclasses
import io
import re
from typing import Annotated

import numpy as np
import pytest
from compilation.strategies import Mode, Pair, signatures
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as ct
from tilewright import compilation
from tilewright.compilation import (
    ArrayConstraint,
    CallingConvention,
    ConstantConstraint,
    DataclassConstraint,
    KernelSignature,
    ListConstraint,
    MulticastArrayConstraint,
    ScalarConstraint,
    demangle_kernel_name,
    mangle_kernel_name,
)

V1, V2, V3 = map(CallingConvention.from_code, ("t1", "t2", "t3"))
ALLOWED = {"allowed_dataclasses": [Pair], "allowed_enums": [Mode]}
QUICK = settings(max_examples=40, deadline=None, database=None, derandomize=True)


def array(ndim=2, **facts):
    usual = {
        "index_dtype": ct.int32,
        "stride_lower_bound_incl": None,
        "alias_groups": (),
        "may_alias_internally": False,
    }
    return ArrayConstraint(ct.float32, ndim, **usual | facts)


SYMBOLS = {
    "": [],
    "_Sb8_Sbf16_Sf8m3fn_Sf8m2": map(ScalarConstraint, (ct.bool_, ct.bfloat16, ct.float8_e4m3fn, ct.float8_e5m2)),
    "_A0f32_A12f32_A2f32_w": [array(0), array(12), array(index_dtype=ct.int64)],
    "_A2f32_3l0_A2f32_1l_3_2l20": [array(stride_lower_bound_incl=0), array(stride_lower_bound_incl=(-3, 20))],
    "_A6f32_ai8v8_10v4_25v16_35i16": [
        array(6, stride_divisible_by=(16, 8, 16, 8, 4, 16), shape_divisible_by=(16, 8, 16, 8, 16, 16))
    ],
    "_A3f32_1v16_2s32v8_3l0_4t1_5i16_p16g0iw_A2f32_g0": [
        array(
            3,
            stride_divisible_by=(16, 8, 1),
            shape_divisible_by=(16, 1, 16),
            stride_constant=(None, None, 1),
            shape_constant=(None, 32, None),
            stride_lower_bound_incl=0,
            base_addr_divisible_by=16,
            may_alias_internally=True,
            index_dtype=ct.int64,
            alias_groups=["q"],
        ),
        array(alias_groups=["q"]),
    ],
    "_Lg0A2f32_g1_Lg0A2f32_g1": [
        ListConstraint(array(alias_groups=["e"]), alias_groups=["s"], elements_may_alias=False)
    ]
    * 2,
    "_Am2f32_p16": [MulticastArrayConstraint(array(base_addr_divisible_by=16))],
    "_B1_I_5_F8000000000000000_F7ff8000000000000": [True, -5, -0.0, float("nan")],
    "_Cn__Cs__z_Cs_a__b_20c_z_Cs__e9_u20ac_w0001f600_z_Cs__k_z_Cd_f32": [None, "", "a_b c", "é€😀", "K", ct.float32],
    "_T0_T2I1I2_T2T2A2f32Si32I3": [(), (1, 2), ((array(), ScalarConstraint(ct.int32)), 3)],
    "_Dcompilation_2estrategies_zPair_z2I1Ce_compilation_2estrategies_zMode_zvery__slow_z": [
        DataclassConstraint.create(Pair, second=Mode.very_slow, first=1)
    ],
}


@pytest.mark.parametrize("suffix", SYMBOLS)
def test_symbols_are_cutiles(suffix):
    assert mangle_kernel_name("f", KernelSignature(SYMBOLS[suffix], V3)) == f"f_Kt3{suffix}"


@QUICK
@given(signatures(ct), st.sampled_from(["f", "a_Kt1_I1", "é"]))
def test_demangling_undoes_mangling(signature, name):
    signature = signature.with_mangled_symbol(name)
    assert demangle_kernel_name(signature.symbol, **ALLOWED) == (name, signature)


@QUICK
@given(signatures(ct), st.data())
def test_a_damaged_symbol_is_refused_or_means_what_it_spells(signature, data):
    symbol = mangle_kernel_name("f", signature)
    at = data.draw(st.integers(0, len(symbol)))
    symbol = symbol[:at] + data.draw(st.text("_09afgzATDK", max_size=2)) + symbol[at + 1 :]
    with contextlib.suppress(ValueError):
        assert mangle_kernel_name(*demangle_kernel_name(symbol, **ALLOWED)) == symbol


def test_classes_come_only_from_the_allowed_ones():
    symbol = mangle_kernel_name("f", KernelSignature([Mode.fast], V3))
    with pytest.raises(ValueError, match="Mode is not among the allowed_enums"):
        demangle_kernel_name(symbol, allowed_dataclasses=[Mode])


def test_constants_of_different_types_differ():
    assert len({ConstantConstraint(value) for value in (1, 1.0, True, 0.0, -0.0, 1)}) == 5


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: array(stride_constant=(8, 1), stride_divisible_by=4), ValueError, "[1] is 1, which is not divisible"),
        (lambda: array(stride_constant=(8, 1), stride_lower_bound_incl=4), ValueError, "below its lower bound 4"),
        (lambda: array(shape_constant=(1,)), ValueError, "has 1 entries, but ndim is 2"),
        (lambda: array(shape_constant=1 << 31), ValueError, "does not fit"),
        (lambda: array(stride_divisible_by=0), ValueError, "at least 1"),
        (lambda: array(index_dtype=ct.int8), ValueError, "int32 or int64"),
        (lambda: array(alias_groups="ab"), TypeError, "sequence of strings"),
        (lambda: ScalarConstraint(float), TypeError, "DType"),
        (lambda: DataclassConstraint.create(Pair, first=1), TypeError, "are first, second, not first"),
        (lambda: KernelSignature([[1]], V3), TypeError, "not [1]"),
        (lambda: KernelSignature([], "v1"), TypeError, "expected a convention"),
        (lambda: KernelSignature([(1,)], V1), ValueError, "tuples need cutile_python_v2"),
        (lambda: KernelSignature([array(shape_constant=4)], V1), ValueError, "constant extents need"),
        (lambda: KernelSignature([("a",)], V2), ValueError, "str constants need cutile_python_v3"),
        (lambda: KernelSignature([array(alias_groups=["a"])], V1), ValueError, "has one member"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()


def aligned(shape, dtype):
    room = np.zeros(np.prod(shape) + 64, dtype)
    return room[-room.ctypes.data % 16 // room.itemsize :][: np.prod(shape)].reshape(shape)


@ct.kernel
def anything(*arguments): ...


MATRIX = aligned((64, 32), np.float32)


@pytest.mark.parametrize(
    ("arguments", "suffix"),
    [
        ((MATRIX, aligned(8, np.float32)[1:]), "A2f32_1v4l0_2t1_3i16_p16_A1f32_1t1"),
        ((aligned((8, 4), np.float16), 32), "A2f16_1l0_2t1_p16_Si32"),
        ((aligned((16, 1, 24), np.float16), (1, 2.0)), "A3f16_1i16_2s1_3v8l0_4t1_p16_T2Si32Sf32"),
        (([MATRIX, aligned((6, 32), np.float32)], True), "LiA2f32_1v4l0_2i16t1_p16_Sb8"),
    ],
)
def test_examples_give_cutiles_symbols(arguments, suffix):
    assert KernelSignature.from_kernel_args(anything, arguments, V3).symbol == f"anything_Kt3_{suffix}"


def test_examples_promise_nothing_false():
    first, second = KernelSignature.from_kernel_args(anything, (MATRIX, MATRIX[::-1]), V1).parameters
    assert first.alias_groups == second.alias_groups != ()
    assert (first.stride_lower_bound_incl, second.stride_lower_bound_incl) == ((0, None), (None, None))


def test_annotations_shape_the_signature():
    @ct.kernel
    def annotated(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))], n: ct.Constant[int]): ...

    signature = KernelSignature.from_kernel_args(annotated, (MATRIX, 4), V2, symbol="mine")
    assert signature.symbol == "mine" and signature.parameters[0].shape_constant == (64, None)
    assert signature.parameters[1] == ConstantConstraint(4)


def test_a_signature_takes_unsigned_indices_and_an_instance_of_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Source:
        array: object
        side: int

    @ct.kernel
    def shift(source):
        ct.static_assert(source.array.shape[0].dtype == ct.uint32)
        ct.store(source.array, 0, ct.load(source.array, ct.num_tiles(source.array, 0, source.side) - 1, source.side))

    unknown = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    array = compilation.ArrayConstraint(ct.float32, 1, index_dtype=ct.uint32, **unknown)
    convention = compilation.CallingConvention.cutile_python_v3()
    symbol = compilation.mangle_kernel_name("k", compilation.KernelSignature([array], convention))
    assert symbol == "k_Kt3_A1f32_1l0_u" and compilation.demangle_kernel_name(symbol)[1].parameters == (array,)

    signature = compilation.KernelSignature([Source(array, 4)], convention, "shift")
    assert signature.parameters == (compilation.DataclassConstraint(Source, [array, 4]),)
    compilation.export_kernel(shift, [signature], io.BytesIO(), gpu_code="sm_90", output_format="cubin")
    compilation.export_kernel(shift, [signature], file := io.BytesIO(), output_format="tileir_bytecode")
    x = np.arange(12, dtype=np.float32)
    with ct.backend("interp"):
        ct.launch(None, (1,), compilation.load_kernels(file.getvalue())["shift"], (x, 12, 1))
    assert x[:4].tolist() == [8, 9, 10, 11]
