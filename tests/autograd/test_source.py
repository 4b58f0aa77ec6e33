"""The printed backward kernels: that they run, what form they have, and what the GPU compiler makes of them."""

import math
import runpy

import pytest
from autograd import variants
from autograd.checking import leaf, torch
from autograd.test_workloads import CASES

import tilewright as ct
from tilewright import cli
from tilewright.autograd.planning import H100, Request, plan_for
from tilewright.bench import gradient_rows
from tilewright.bench.inputs import miniature
from tilewright.bench.kernels import classic, field_attention, field_memory
from tilewright.bench.kernels.windowed import windowed_attention
from tilewright.runtime import arrays
from tilewright.runtime.arguments import bind


def loaded(text, folder):
    (path := folder / "derived.py").write_text(text)
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", ["windowed", "rms_norm", "gated_matmul", "recurrence", "matmul_ported", "embedding"])
def test_the_module_runs_by_itself(name, tmp_path):
    kernel, grid, make, rest, reference, *_ = CASES[name]
    inputs = make()
    out = torch.zeros_like(reference(*inputs))
    module = loaded(ct.autograd.source(kernel, (*inputs, out, *rest), grid=grid), tmp_path)
    passed = [
        each
        for each, declared in zip(rest, kernel._parameters.declarations[len(inputs) + 1 :])
        if not declared.constant
    ]
    with torch.no_grad():
        got = module["backward"](upstream := torch.randn_like(out), **module["forward"](*inputs, out, *passed))
    ct.autograd.launch(None, grid, kernel, (*inputs, again := torch.zeros_like(out), *rest))
    want = torch.autograd.grad(again, [each for each in inputs if each.requires_grad], upstream)
    assert torch.equal(out, again)
    torch.testing.assert_close(tuple(got.values()), want)


def test_it_can_be_edited_and_tuned(tmp_path):
    x, out = leaf(20), torch.empty(20)
    text = ct.autograd.source(classic.add, (x, torch.ones(20), out, 8))
    assert "the grid (3, 1, 1)" in text
    edited = loaded(text.replace("ct.store(d_x, (block_x,), ", "ct.store(d_x, (block_x,), 2 * "), tmp_path)["add_d_x"]
    tuned = ct.tune.autotune([{"occupancy": 1}, {"occupancy": 2}], grid=lambda: (3,))(edited)
    tuned.launch(None, (x.detach(), out))
    assert torch.equal(out, 2 * x)


def test_the_command(capsys, tmp_path):
    (tmp_path / "forward_matmul.py").write_text("from tilewright.bench.kernels.classic import matmul")
    subject = f"{tmp_path / 'forward_matmul.py'}:matmul"
    assert cli.main(["backward", subject, *["bfloat16[512,512]"] * 3, "128", "128", "64"]) == 0
    assert "the grid (16, 1, 1)" in (text := capsys.readouterr().out) and "def matmul_d_b(a, d_out, d_b" in text
    assert cli.main(["backward", subject, "bfloat16[512,512]"]) == 2
    assert "takes 6 arguments" in capsys.readouterr().err


# ---- At full size, without memory


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def full_size(name, length=4096):
    square, rows = [meta(length, length) for _ in range(4)], [meta(length, 5120) for _ in range(2)]
    heads, tiles = [meta(2, length, 128) for _ in range(4)], length // 128
    return {
        "causal": (classic.attention, (tiles, 2), (*(each[None] for each in heads), 0.1, 128, 128, 128, True)),
        "plain": (field_attention.attention, (tiles, 2), (*heads, 0.1, 128, 128, 128)),
        "windowed": (windowed_attention, (tiles, 2), (*heads, 0.1, 30.0, 1024, 128, 128, 128)),
        "padded": (
            variants.padded_attention,
            (tiles, 2),
            (*heads[:3], meta(2, dtype=torch.int32), heads[3], 128, 128, 128),
        ),
        "matmul": (classic.matmul, (tiles * tiles // 2,), (*square[:3], 128, 256, 64)),
        "gated": (classic.gated_matmul, (tiles * tiles,), (*square, 128, 128, 64)),
        "softmax": (classic.softmax, (length,), (*rows, 1, 8192)),
        "rms_norm": (classic.rms_norm, (length,), (rows[0], meta(5120), rows[1], 1e-5, 1, 8192)),
        "cross_entropy": (
            field_memory.cross_entropy,
            (length,),
            (rows[0], meta(length, dtype=torch.int32), meta(length, dtype=torch.float32), 1024),
        ),
    }[name]


def plan_of(kernel, grid, args):
    binding = bind(kernel, arrays.with_examples(args))
    wanted = Request(kernel, binding, (1, 1, 1), (), H100).usage.read
    return plan_for(Request(kernel, binding, (*grid, 1, 1)[:3], wanted, H100))


def extra_memory(kernel, grid, args):
    """What the plan allocates, gradients included, over what the arguments take."""
    plan = plan_of(kernel, grid, args)
    allocated = sum(
        math.prod(each.shapes[0]) * each.dtype.bytes for each in plan.forward.allocations + plan.backward.allocations
    )
    assert not any("atomic" in launch.source.text for launch in plan.backward.launches)
    given = sum(each.nbytes for each in args if isinstance(each, torch.Tensor))
    return (allocated + sum(table.nbytes for table in plan.tables.values())) / given


@pytest.mark.parametrize(
    "name", ["causal", "plain", "windowed", "padded", "matmul", "gated", "softmax", "rms_norm", "cross_entropy"]
)
def test_memory_grows_as_the_arguments_do(name):
    length = 512 if name in ("matmul", "gated") else 4096
    small, large = (extra_memory(*full_size(name, each)) for each in (length, 10 * length))
    assert large <= min(1.01 * small, 1.8)


@pytest.mark.parametrize("name", gradient_rows.ROWS)
def test_the_benchmarks_rows_in_miniature(name):
    with miniature():
        row = gradient_rows.ROWS[name]()
    for got, want in zip(row.operation(), row.reference()):
        assert (got - want).norm() < row.tolerance * want.norm()


def test_other_shapes_share_the_kernels():
    first, second = (
        [each.source.text for each in plan_of(*full_size("causal", n)).backward.launches] for n in (2048, 3072)
    )
    assert first == second


@pytest.mark.parametrize(
    ("name", "instructions"), [("causal", ["m64n128k16", "m64n64k16"]), ("matmul", ["m64n256k16"] * 2)]
)
def test_matmuls_run_on_wgmma_from_tma_without_spills(name, instructions, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    kernel, grid, args = full_size(name)
    module, launches = loaded(ct.autograd.source(kernel, args, grid=grid), tmp_path), []
    monkeypatch.setattr(ct, "launch", lambda stream, grid, kernel, args: launches.append((kernel, args)))
    passed = [each for each, declared in zip(args, kernel._parameters.declarations) if not declared.constant]
    module["backward"](torch.empty_like(args[0]), **module["forward"](*passed))
    for launch, instruction in zip(launches[-2:], instructions):
        report = ct.explain(*launch, gpu_code="sm_90")
        assert instruction in report.ptx and "cp.async.bulk.tensor" in report.ptx and report.spill_bytes == 0
        assert "ptxas" not in str(report) and "in 2 parts" not in str(report)
