"""Each optimisation is seen to fire: switching it off changes the code, says so, and keeps the result."""

from functools import partial

import numpy as np
import pytest
from gpu import test_alignment as alignment
from gpu import test_atomics as atomics
from gpu import test_chains as chains
from gpu import test_contractions as contractions
from gpu import test_epilogues as epilogues
from gpu import test_handshakes as handshakes
from gpu import test_loop_spellings as loop_spellings
from gpu import test_operand_buffers as buffers
from gpu import test_overlap as overlap
from gpu import test_packed as packed
from gpu import test_realignment as realignment
from gpu import test_register_pipeline as register_pipeline
from gpu import test_resources as resources
from gpu import test_schedules as schedules
from gpu import test_tables as tables
from gpu import test_work_queues as work_queues
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import HOPPER, empty, normal
from gpu.test_workloads import add, attention, check, matmul, softmax

import tilewright as ct
from tilewright.gpu.compile import lower
from tilewright.gpu.options import OPTIMISATIONS, Options
from tilewright.thread.text import format_kernel

f32, f64 = np.float32, np.float64


def centred_rows(width):
    x, out = normal(2, width, dtype=f32), empty(2, width, dtype=f32)
    return resources.centre_rows, (2,), (x, out, width), out, x - x.mean(1, keepdims=True), 1e-6


def sentinel():
    x, out = normal(1024, dtype=f32), empty(1024, dtype=f32)
    return resources.copy_some, (1,), (x, out, 601, -1), out[16:601], x[16:601], 0


@ct.kernel
def matmul_of_scaled_columns(a, gain, b, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 128):
        left = ct.load(a, (0, k), (64, 128)) * ct.load(gain, k, 128)
        acc = ct.mma(left, ct.load(b, (k, 0), (128, 64)), acc)
    ct.store(out, (0, 0), acc)


def scaled_columns():
    a, gain, b, out = normal(64, 256), normal(256), normal(256, 64), empty(64, 64, dtype=f32)
    return matmul_of_scaled_columns, (1,), (a, gain, b, out), out, (a * gain).astype(f64) @ b.astype(f64), 1e-5


def split_matmul():
    a, b, out = normal(64, 128), normal(128, 64), normal(64, 64, dtype=f32)
    return atomics.split_sum, (1, 1, 2), (a, b, out, 0), out, a.astype(f64) @ b.astype(f64), 1e-5


def added_rows():
    table, rows, olds = (normal(4, 512, dtype=f32, seed=seed) for seed in range(3))
    return atomics.add_to_rows, (1,), (table, np.arange(4, dtype=np.int32), rows, olds, False), table, rows, 0


@ct.kernel
def matmul_of_biased_steps(a, b, bias, out):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        product = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        total = ct.maximum(total, product + ct.load(bias, (0, k), (64, 64)).astype(ct.float32))
    ct.store(out, (0, 0), total)


def biased_steps():
    a, b, bias, out = normal(64, 128), normal(128, 64), normal(64, 128), empty(64, 64, dtype=f32)
    steps = [a[:, k].astype(f64) @ b[k].astype(f64) + bias[:, k] for k in (slice(0, 64), slice(64, 128))]
    return matmul_of_biased_steps, (1,), (a, b, bias, out), out, np.maximum(0, np.maximum(*steps)), 1e-5


@ct.kernel
def matmul_of_narrow_weights(a, weights, out):
    acc = ct.zeros((16, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        right = ct.load(weights, (k, 0), (64, 64)).astype(a.dtype)
        acc = ct.mma(ct.load(a, (0, k), (16, 64)), right, acc)
    ct.store(out, (0, 0), acc)


def narrow_weights():
    a, weights, out = normal(16, 192), (normal(192, 64) * 20).astype(np.int8), empty(16, 64, dtype=f32)
    return matmul_of_narrow_weights, (1,), (a, weights, out), out, a.astype(f64) @ weights.astype(f64), 1e-5


def queued_matmul():
    a, b, out, *_ = args = work_queues.arguments()
    return work_queues.queue, (2,), args, out, a.astype(f64) @ b.astype(f64), 1e-5


@ct.kernel
def sum_columns(x, out):
    total = ct.zeros((64,), ct.float32)
    for row in range(x.shape[0] // 64):
        total += ct.sum(ct.load(x, (row, 0), (64, 64)), 0)
    ct.store(out, 0, total)


def column_sums():
    x, out = normal(192, 64, dtype=f32), empty(64, dtype=f32)
    return sum_columns, (1,), (x, out), out, x.astype(f64).sum(0), 1e-5


@ct.kernel
def like_a_backward_pass(k, q, grads, out):
    zeros, key = ct.zeros((64, 64), ct.float32), ct.load(k, (0, 0), (64, 64))
    dvalue = zeros
    for m in range(q.shape[0] // 64):
        weight = ct.tanh(ct.mma(key, ct.load(q, (m, 0), (64, 64)), zeros))
        grad = ct.load(grads, (m, 0), (64, 64))
        dvalue = ct.mma(weight.astype(q.dtype), grad, dvalue)
        dscore = (weight * ct.mma(key, grad, zeros)).astype(q.dtype)
        ct.store(out, (1 + m, 0), ct.mma(dscore, key, zeros))
    ct.store(out, (0, 0), dvalue)


def backward_pass():
    k, q, grads, out = normal(64, 64), normal(192, 64), normal(192, 64, seed=1), empty(256, 64, dtype=f32)
    key, queries, grad = (x.astype(f64).reshape(-1, 64, 64) for x in (k, q, grads))
    weights = np.tanh(key @ queries)
    expected = np.concatenate([(weights @ grad).sum(0), *(weights * (key @ grad) @ key)])
    return like_a_backward_pass, (1,), (k, q, grads, out), out, expected, 1e-2


def appended_operand():
    a, cache, new, out = normal(64, 64), normal(128, 64), normal(64, 32), empty(128, 64, dtype=f32)
    expected = np.block([[cache[:64]], [cache[64:, :32], new]]).astype(f64) @ a.astype(f64)
    return handshakes.append_and_multiply, (2,), (a, cache, new, out), out, expected, 1e-5


def deep_matmul():
    kernel, grid, (*args, _), *rest = matmul(64, 128, k=264)
    return kernel, grid, (*args, 256), *rest


small_matmul = partial(matmul, 64, 64, k=80)
causal_attention = partial(attention, 64, 128, 64, True, length=128)
CASES = {
    "vectors": add,
    "aligned_gathers": alignment.convolution,
    "realigned_loads": alignment.odd_rows,
    "realigned_stores": partial(realignment.odd_copy, np.float16, margin=0),
    "merged_k_tiles": contractions.min_plus,
    "scalar_inductions": alignment.advancing_offsets,
    "contractions": contractions.min_plus,
    "strip_mining": partial(matmul, 256, 256, k=16),
    "cluster_tiles": partial(softmax, 65000, 1, 65536, rows=1),
    "strip_loops": partial(softmax, 100, 1, 65536, rows=1),
    "counted_loops": loop_spellings.counting,
    "unrolling": partial(centred_rows, 3000),
    "split_k_tile": deep_matmul,
    "sentinels": sentinel,
    "prefetch": partial(centred_rows, 9216),
    "register_pipeline": register_pipeline.recurring,
    "wgmma": small_matmul,
    "three_warpgroups": partial(matmul, 192, 48, k=64),
    "pipeline": small_matmul,
    "tma": small_matmul,
    "pipelined_rows": scaled_columns,
    "pipelined_tiles": biased_steps,
    "early_atomics": queued_matmul,
    "handshakes": appended_operand,
    "swapped_operands": narrow_weights,
    "split_loads": partial(packed.packed_case, "halves"),
    "packed_arithmetic": partial(packed.packed_case, "gptq"),
    "packed_conversions": narrow_weights,
    "table_lookups": tables.matmul_case,
    "early_loads": partial(packed.packed_case, "fp4"),
    "packed_reads": narrow_weights,
    "late_operands": overlap.prepared_case,
    "transposed_chains": chains.keys_as_rows,
    "short_exponentials": chains.keys_as_rows,
    "deferred_reductions": column_sums,
    "tma_stores": small_matmul,
    "tma_reductions": split_matmul,
    "vector_atomics": added_rows,
    "in_flight": small_matmul,
    "sunk_loads": loop_spellings.masked,
    "reciprocals": loop_spellings.divisions,
    "own_stages": causal_attention,
    "reused_buffers": buffers.powers,
    "late_reductions": causal_attention,
    "matmul_order": backward_pass,
    "pingpong": causal_attention,
    "epilogue_loads": partial(epilogues.residual, 64, 64, rows=64),
    "staggered_epilogues": partial(epilogues.residual, tn=16),
    "grouped_blocks": schedules.periodic,
    "persistence": small_matmul,
    "multicast": partial(matmul, 64, 64, k=72),
    "longest_first": causal_attention,
}
NOT_IN_THE_WORKLOADS = [
    "cluster_tiles",
    "strip_loops",
    "table_lookups",
    "split_k_tile",
    "pipelined_rows",
    "pipelined_tiles",
    "handshakes",
    "counted_loops",
    "reciprocals",
    "sunk_loads",
    "reused_buffers",
    "swapped_operands",
    "transposed_chains",
    "deferred_reductions",
]
ON_HOPPER = [name for name, each in OPTIMISATIONS.items() if TARGET.has(each.needs)]
"""test_block_scaling.py has the other."""
ONLY_WITHOUT = {"own_stages": {"in_flight"}, "strip_loops": {"cluster_tiles"}}
"""What must be off too for an optimisation to make a difference."""


def lowered(name, *disabled):
    kernel, _, args, *_ = CASES[name]()
    options = Options(frozenset({*disabled, *ONLY_WITHOUT.get(name, ())}))
    result = lower(tile_ir(kernel, args), TARGET, options).kernel
    report = [decision.text for decision in result.decisions]
    result.decisions = []
    return format_kernel(result), report


@pytest.mark.parametrize("name", ON_HOPPER)
def test_switching_it_off_changes_the_code_and_is_reported(name):
    (with_it, quiet), (without_it, report) = lowered(name), lowered(name, name)
    assert with_it != without_it
    assert sum("switched off" in line for line in report) > sum("switched off" in line for line in quiet)
    if alias := OPTIMISATIONS[name].alias:
        assert lowered(name, alias)[0] == without_it


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", ON_HOPPER)
def test_the_result_is_right_without_it(name, place, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DISABLE", ",".join([name, *ONLY_WITHOUT.get(name, ())]))
    check(place, CASES[name], start=0 if CASES[name] in (split_matmul, added_rows) else np.nan)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", NOT_IN_THE_WORKLOADS)
def test_the_result_is_right_with_it(name, place):
    check(place, CASES[name], start=0 if CASES[name] in (split_matmul, added_rows) else np.nan)


def test_the_names_of_the_first_release_are_all_known():
    names = """vectors halving unrolling thinning sentinels prefetch wgmma pipeline tma row_streams tma_stores in_flight
        own_rings late_folds pingpong persistence multicast longest_first"""
    assert set(names.split()) <= {name for key, each in OPTIMISATIONS.items() for name in (key, each.alias)}
