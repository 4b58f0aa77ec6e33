"""Kernels in which the producer and the warpgroups could end up waiting for each other."""

import numpy as np
import pytest
from gpu.running import HOPPER, empty, run

import tilewright as ct


def signs(*shape, dtype=np.float16):
    array = empty(*shape, dtype=dtype)
    array[...] = np.random.default_rng(shape).integers(-1, 2, shape)
    return array


@ct.kernel
def row_after_inner_loop(a, b, bias, c):
    acc = ct.zeros((64, 64), ct.float32)
    for j in range(bias.shape[0]):
        acc = ct.mma(ct.load(a, (0, j), (64, 64)), ct.load(b, (j, 0), (64, 64)), acc)
        for k in range(a.shape[1] // 64):
            acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
        acc += ct.load(bias, (j, 0), (1, 64))
    ct.store(c, (0, 0), acc)


@pytest.mark.parametrize("place", HOPPER)
def test_a_row_does_not_hold_up_a_stage_across_another_pipelined_loop(place):
    a, b, bias, c = signs(64, 640), signs(640, 64), signs(2, 64, dtype=np.float32), empty(64, 64, dtype=np.float32)
    run(place, row_after_inner_loop, (1,), (a, b, bias, c))
    assert (c == a[:, :128] @ b[:128] + 2 * a @ b + bias.sum(0)).all()


@ct.kernel
def chain_of_summed_operands(q, k, v, out):
    acc = ct.zeros((128, 64), ct.float32)
    for j in range(k.shape[0] // 256):
        total = ct.load(q, (0, j), (128, 256)) * 2
        total += ct.load(q, (1, j), (128, 256))
        total += ct.load(q, (2, j), (128, 256))
        total += ct.load(q, (3, j), (128, 256))
        scores = ct.mma(total, ct.load(k, (j, 0), (256, 64)), ct.zeros((128, 64), ct.float32))
        acc = ct.mma(scores.astype(ct.float16), ct.load(v, (j, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("place", HOPPER)
def test_no_warpgroup_keeps_the_turn_while_it_needs_another_to_release_a_stage(place):
    q, k, v, out = signs(512, 512), signs(512, 64), signs(128, 64), empty(128, 64, dtype=np.float32)
    run(place, chain_of_summed_operands, (1,), (q, k, v, out))
    total = q[:128] + q.reshape(4, 128, 512).sum(0, dtype=np.float32)
    assert (out == total[:, :256] @ k[:256] @ v[:64] + total[:, 256:] @ k[256:] @ v[64:]).all()


@ct.kernel
def row_after_ticket(a, b, bias, c, counter):
    acc, ticket = ct.zeros((64, 64), ct.float32), 0
    for j in range(bias.shape[0]):
        acc = ct.mma(ct.load(a, (0, ticket), (64, 64)), ct.load(b, (ticket, 0), (64, 64)), acc)
        ticket = ct.atomic_add(counter, 0, 1, memory_order=ct.MemoryOrder.RELAXED)
        acc += ct.load(bias, (j, 0), (1, 64))
    ct.store(c, (0, 0), acc)


@pytest.mark.parametrize("place", HOPPER)
def test_a_row_does_not_hold_up_a_stage_across_an_atomic_of_the_producers(place):
    a, b, bias, c = signs(64, 640), signs(640, 64), signs(10, 64, dtype=np.float32), empty(64, 64, dtype=np.float32)
    run(place, row_after_ticket, (1,), (a, b, bias, c, np.ones(1, np.int32)))
    assert (c == a @ b + bias.sum(0)).all()
