"""The GPU IR prints, parses and verifies after every pass, and its verifier misses no broken protocol."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gpu import test_workloads as workloads
from gpu.ir_text import HOPPER, tile_ir
from gpu.running import distance, empty

import tilewright as ct
from fuzz.arrays import allocate
from fuzz.harness import Case, _on_host
from fuzz.moves import generate
from tilewright.compilation import ir
from tilewright.core.errors import TileInternalError
from tilewright.core.target import Target
from tilewright.gpu.compile import TILE_PASSES, lower, texts_after_each_pass
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.text import format_module, parse_module
from tilewright.gpu.options import Options
from tilewright.gpu.verify import verify


def function_of(workload, target=HOPPER):
    kernel, _, args, *_ = workload
    return tile_ir(kernel, args, target)


def round_trips(function, target):
    for name, text in texts_after_each_pass(function, target).items():
        if text.startswith("tilewright gpu"):
            assert format_module(parse_module(text)) == text, name


@pytest.mark.parametrize("name", ["matmul in pairs", "matmul in tfloat32", "causal attention"])
def test_a_workload_after_every_pass(name):
    round_trips(function_of(workloads.ON_HOPPER[name]()), HOPPER)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_after_every_pass(seed):
    case, target = Case(str(generate(seed))), Target((90, 80)[seed % 2])
    with _on_host(allocate(case.arrays)) as view:
        round_trips(tile_ir(case.kernel, case.bound(view), target), target)


@pytest.mark.parametrize("name", ["matmul in halves", "matmul in float8", "causal attention"])
def test_the_interpreter_runs_what_the_tiling_passes_leave(name):
    _, grid, args, out, expected, tolerance = workload = workloads.ON_HOPPER[name]()
    text = texts_after_each_pass(function_of(workload), HOPPER)[TILE_PASSES[-1].__name__]
    with ct.backend("interp"):
        ct.launch(None, grid, ir.kernel_of(ir.parse_function(text)), [a for a in args if not isinstance(a, int)])
    assert distance(out, expected) <= tolerance


def test_a_matmuls_text_is_short_and_shows_who_waits_for_what():
    pytest.importorskip("cuda.bindings")
    kernel, _, args, *_ = workloads.matmul(128, 256)
    text = ct.explain(kernel, args, gpu_code="sm_90").gpu_ir
    assert len(text.splitlines()) <= 150
    steps = re.findall(r"g\.(?:wait|wgmma|wgmma_wait|release|acquire|tma_load|commit)\b", text)
    assert " ".join(steps).replace("g.", "") == (
        "wait wgmma wgmma_wait release wgmma_wait release acquire tma_load tma_load commit"
    )


@ct.kernel
def scaled_matmul(a, b, out):
    """Threads read `b` from its stage, and write it back to shared memory for wgmma."""
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        acc = ct.mma(ct.load(a, (0, k), (64, 64)), 2 * ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)
    ct.store(out, (1, 0), ct.load(out, (0, 0), (64, 64)).transpose())


KERNELS = {
    "matmul": lambda: workloads.matmul(128, 128),
    "small matmul": lambda: workloads.matmul(32, 64),
    "matmul by cp.async": lambda: workloads.matmul(64, 64),
    "matmul by threads": lambda: workloads.matmul(64, 64, k=201),
    "attention": lambda: workloads.attention(64, 64, 64, False, length=128),
    "staged operand": lambda: (scaled_matmul, None, (empty(64, 128), empty(128, 64), empty(128, 64, dtype=np.float32))),
}
UNSWAPPED = frozenset({"swapped_operands"})
"""With their operands swapped, threads would neither read the small matmul's stages nor stage the scaled operand."""
ORDERS = g.Barrier | g.ProxyFence | g.Release | g.Commit


def places(module):
    blocks = [region for op in module.body.walk() for region in op.regions()]
    return [(block, position, op) for block in blocks for position, op in enumerate(block.ops)]


@pytest.mark.parametrize("name", KERNELS)
def test_no_barrier_fence_release_or_commit_can_be_left_out(name):
    options = Options(UNSWAPPED, arrays_suit_tma="cp.async" not in name)
    module = lower(function_of(KERNELS[name]()), HOPPER, options).module
    needed = [place for place in places(module) if isinstance(place[2], ORDERS)]
    assert len(needed) >= 2
    for block, position, op in needed:
        del block.ops[position]
        with pytest.raises(TileInternalError):
            verify(module)
        block.ops.insert(position, op)
    verify(module)


def first(module, kind):
    return next(place for place in places(module) if isinstance(place[2], kind))


def wait_for_less(module):
    first(module, g.WgmmaWait)[2].pending += 1


def release_before_the_wait(module):
    block, position, _ = first(module, g.Release)
    wait = next(i for i in range(position, -1, -1) if isinstance(block.ops[i], g.WgmmaWait))
    block.ops.insert(wait, block.ops.pop(position))


def release_twice(module):
    block, position, op = first(module, g.Release)
    block.ops.insert(position, op.clone({}))


def acquire_before_the_commit(module):
    block, position, _ = [place for place in places(module) if isinstance(place[2], g.Commit)][-2]
    later = next(i for i in range(position, len(block.ops)) if isinstance(block.ops[i], g.Acquire))
    block.ops.insert(later, block.ops.pop(position))


def have_one_stage(module):
    module.pipelines[0].stages = 1


def expect_too_few_bytes(module):
    first(module, g.Acquire)[2].bytes //= 2


def load_once_more(module):
    loop = next(op for op in module.partitions[1].walk() if op.mnemonic == "for")
    loop.start = loop.step


def overlap_the_stages(module):
    first(module, g.Alloc)[2].offset = 0


def write_one_copy(module):
    first(module, g.ToShared)[2].copies = 1


def pair_the_blocks(module):
    module.config = replace(module.config, paired=True)


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("matmul", wait_for_less, "retires nothing"),
        ("matmul", release_before_the_wait, "a wgmma in flight still reads the stage"),
        ("matmul", release_twice, "not this block's to hand on"),
        ("attention", acquire_before_the_commit, "not committed"),
        ("matmul", have_one_stage, "holds every stage itself"),
        ("matmul", expect_too_few_bytes, "TMA brings"),
        ("matmul", load_once_more, "in step"),
        ("matmul", overlap_the_stages, "overlaps"),
        ("staged operand", write_one_copy, "may still be reading"),
        ("small matmul", pair_the_blocks, "the other block's TMA"),
    ],
)
def test_a_broken_protocol_is_named(name, damage, complaint):
    module = lower(function_of(KERNELS[name]()), HOPPER, Options(UNSWAPPED)).module
    damage(module)
    with pytest.raises(TileInternalError, match=complaint):
        verify(module)


def test_an_operand_in_the_wrong_layout_is_refused():
    text = format_module(lower(function_of(workloads.transpose()), HOPPER).module)
    converted, source = re.search(r"(%\S+): .* = g.convert_layout (%\S+)", text).groups()
    head, _, tail = text.rpartition(converted)
    with pytest.raises(TileInternalError, match="must have the layout"):
        verify(parse_module(head + source + tail))
