"""Gathers from small tables, such as NF4's, which become shuffles."""

import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, bf16, empty, run
from gpu.test_packed import assert_same_bits, operations, random_bits, whole_numbers

import tilewright as ct
from tilewright.gpu.ir import ops as g
from tilewright.ir.control import For

How = ct.Constant[str]
f32 = np.float32


def levels(count, dtype):
    table = empty(count, dtype=dtype)
    table[...] = np.random.default_rng(count).permutation(count) - 7
    return table


@ct.kernel
def every_code(x, table, out, size: ct.Constant[int]):
    byte = ct.load(x, 0, size)
    signed, wide = byte.astype(ct.int8), byte.astype(ct.int32)
    indices = (byte & 15, byte >> 3, byte >> 7, signed >> 4, (signed >> 5) + 4, (wide & 3) + 20, wide * wide % 23)
    for row, index in ct.static_iter(enumerate(indices)):
        ct.store(out, (row, 0), ct.gather(table, index, padding_value=99)[None])


@pytest.mark.parametrize(("dtype", "size"), [(bf16, 1024), (f32, 256), (np.int8, 2048), (np.float16, 8)])
@pytest.mark.parametrize("place", PLACES)
def test_entries_and_padding_are_the_interpreters(place, dtype, size):
    out = empty(7, size, dtype=dtype)
    args = random_bits(size, dtype=np.uint8), levels(22, dtype), out, size
    assert len(operations(every_code, args, g.LookUp)) == 7
    assert_same_bits(place, every_code, args, out)
    assert (out == 99).any()


@ct.kernel
def table_matmul(x, packed, table, scales, out):
    acc = ct.zeros((16, 128), ct.float32)
    for k in range(x.shape[1] // 64):
        both = ct.load(packed, (0, k), (128, 32))[:, :, None]
        codes = ct.cat((both >> 4, both & 15), 2).reshape((128, 64))
        weights = ct.gather(table, codes) * ct.load(scales, (k, 0), (1, 128)).transpose()
        acc = ct.mma(ct.load(x, (0, k), (16, 64)), weights.astype(x.dtype).transpose(), acc)
    ct.store(out, (0, 0), acc)


def matmul_arguments(dtype):
    packed, scales = random_bits(128, 96, dtype=np.uint8), whole_numbers(3, 128, dtype=dtype)
    return whole_numbers(16, 192), packed, levels(16, dtype), scales, empty(16, 128, dtype=f32)


def matmul_case():
    """For the tests of optimisations."""
    *_, out = args = matmul_arguments(bf16)
    run("interp", table_matmul, (1,), args)
    return table_matmul, (1,), args, out, out.astype(np.float64), 0


@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("place", HOPPER)
def test_weights_from_a_table_keep_the_path_of_packed_operands(place, dtype):
    *_, out = args = matmul_arguments(dtype)
    loop = operations(table_matmul, args, For)[0]
    assert not any(isinstance(op, g.Load | g.ToShared | g.ConvertLayout | g.Barrier) for op in loop.walk())
    assert_same_bits(place, table_matmul, args, out)


@ct.kernel
def other_gather(x, table, out, how: How):
    byte = ct.load(x, 0, 256)
    if how == "written":
        ct.store(table, 0, ct.full((16,), 3, table.dtype))
    if how == "masked":
        found = ct.gather(table, byte & 15, mask=byte > 99)
    elif how == "padded by data":
        found = ct.gather(table, byte & 31, padding_value=byte.astype(table.dtype))
    else:
        found = ct.gather(table, byte & (63 if how == "long" else 15))
    ct.store(out, 0, found)


@pytest.mark.parametrize("how", ["written", "masked", "padded by data", "long"])
def test_other_gathers_stay_loads(how):
    assert not operations(other_gather, (empty(256, dtype=np.uint8), levels(16, f32), levels(256, f32), how), g.LookUp)


@pytest.mark.parametrize("first", [2**32, -(2**32)])
@pytest.mark.parametrize("place", HOPPER)
def test_indices_beyond_32_bits_do_not_wrap_into_the_table(place, first):
    @ct.kernel
    def kernel(x, table, out):
        indices = (ct.load(x, 0, 256) & 15).astype(ct.int64) + first
        ct.store(out, 0, ct.gather(table, indices, padding_value=99))

    out = empty(256, dtype=f32)
    run(place, kernel, (1,), (random_bits(256, dtype=np.uint8), levels(16, f32), out))
    assert (out == 99).all()
