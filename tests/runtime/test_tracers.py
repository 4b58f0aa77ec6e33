"""A launch under each of PyTorch's tracers."""

import functools
import os
import subprocess
import sys
from typing import Annotated

import pytest

import tilewright as ct
import tilewright.simt as cl
from tilewright.runtime import recipes

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OFFSET = 0


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@ct.kernel
def times(x, out, factor, count, EPILOGUE: ct.Constant = None):
    tile = ct.load(x, ct.bid(0), 4) * factor + count + OFFSET
    ct.store(out, ct.bid(0), tile if EPILOGUE is None else EPILOGUE(tile))


def model(x, factor=2.0, *rest):
    out = torch.zeros_like(x)
    ct.launch(None, (ct.cdiv(x.shape[0], 4),), times, (x, out, factor, x.shape[0], *rest))
    return out + 1


def expected(x, factor=2.0):
    return x * factor + len(x) + 1


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, **options):
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    return torch.export.export(Module(function), (x,), dynamic_shapes=shapes, **options)


TRACERS = {
    "make_fx": lambda x: make_fx(lambda x: model(x))(x),
    "make_fx fake": lambda x: make_fx(lambda x: model(x), tracing_mode="fake")(x),
    "make_fx before dispatch": lambda x: make_fx(lambda x: model(x), pre_dispatch=True)(x),
    "dynamic make_fx": lambda x: make_fx(lambda x: model(x), tracing_mode="symbolic")(x),
    "dynamic jit.trace": lambda x: torch.jit.trace(Module(model), x),
    "dynamic export": lambda x: exported(model, x).module(),
    "dynamic strict export": lambda x: exported(model, x, strict=True).module(),
    "dynamic functional export": lambda x: exported(model, x).run_decompositions().module(),
}


@pytest.fixture
def as_another_process(monkeypatch):
    """Calling this forgets the kernels that graphs were traced from."""
    return lambda: [monkeypatch.setattr(recipes, name, {}) for name in ("_local", "_portable")]


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_the_launch_and_its_kernel(tracer, device, as_another_process):
    model(torch.ones(8, device=device))  # a warm launch must not slip past the tracer
    graph = TRACERS[tracer](torch.ones(8, device=device))
    x = torch.arange(21.0 if tracer.startswith("dynamic") else 8.0, device=device)
    assert torch.equal(graph(x), expected(x))
    as_another_process()
    assert torch.equal(graph(x), expected(x))


@cl.kernel
def reverse(x, out):
    room = cl.shared_array(x.shape[0], cl.float32, dynamic=True)
    room[cl.thread_index(0)] = x[cl.thread_index(0)]
    cl.barrier_sync_block()
    out[cl.thread_index(0)] = room[3 - cl.thread_index(0)]


@ct.kernel
def sum_list(parts, out, scale: ct.ScalarFloat64, flag, TILE: ct.Constant[int]):
    total = ct.load(parts[0], ct.bid(0), TILE) + ct.load(parts[1], ct.bid(0), TILE)
    ct.store(out, ct.bid(0), (total * scale + flag).astype(out.dtype))


tuned = ct.tune.autotune([{"TILE": 1 << 30}, {"TILE": 4}], grid=lambda out, TILE: (ct.cdiv(out.shape[0], TILE),))(
    sum_list
)


def mixed(x):
    head, out = x.new_zeros(4), torch.empty_like(x)
    cl.launch(None, (1,), (4,), reverse, (x[:4], head))
    tuned.launch(None, ([x, model(x, 2.0, ct.negative)], out, 0.5, True))
    return torch.cat([head, out])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("imports", ["tilewright, torch", "torch, tilewright"])
def test_saved_graphs_run_in_another_process(tmp_path, imports, device):
    torch.export.save(exported(mixed, torch.ones(8, device=device)), tmp_path / "model.pt2")
    torch.jit.trace(Module(mixed), torch.ones(8, device=device)).save(tmp_path / "model.pt")
    x = torch.arange(21.0, device=device)
    torch.save((x, mixed(x)), tmp_path / "example.pt")
    code = (
        f"import {imports}; x, want = torch.load('example.pt'); assert torch.equal(torch.jit.load('model.pt')(x), want)"
    )
    if imports.startswith("torch"):
        code += "; assert torch.equal(torch.export.load('model.pt2').module()(x), want)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_a_carried_kernel_refuses_what_it_was_not_exported_for(as_another_process):
    @ct.kernel
    def kernel(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))]):
        ct.store(x, 0, ct.ones(x.shape[0] * x.strides[0], x.dtype))

    graph = make_fx(lambda x: ct.launch(None, (1,), kernel, (x,)))(torch.zeros(4))
    as_another_process()
    graph(x := torch.zeros(4))
    assert x.all()
    for wrong in torch.zeros(8), torch.zeros(8)[::2], torch.zeros(4).double():
        with pytest.raises(ct.TileTypeError, match="was exported for `x` as a 1-D float32 array"):
            graph(wrong)


def test_recipes_of_other_versions_and_processes_are_refused():
    for recipe, text in (
        ("tilewright-launch 2 k#0\n{}", "reads `tilewright-launch 1`"),
        ("tilewright-launch 1 k", "carry"),
    ):
        with pytest.raises(ct.TileUnsupportedFeatureError, match=text):
            torch.ops.tilewright.launch([torch.zeros(1)], [], [], recipe)


def test_a_traced_graph_keeps_the_globals_that_it_saw(monkeypatch):
    x = torch.ones(4)
    before = TRACERS["make_fx"](x)
    monkeypatch.setitem(globals(), "OFFSET", 10)
    assert torch.equal(TRACERS["make_fx"](x)(x), expected(x) + 10) and torch.equal(before(x), expected(x))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_changing_float_does_not_recompile(device, backend):
    counter = CompileCounterWithBackend("inductor" if (device, backend) == ("cuda", "aot_eager") else backend)
    compiled, x = torch.compile(model, backend=counter, fullgraph=True), torch.ones(4, device=device)
    for step in range(12):
        assert torch.equal(compiled(x, step + 0.5), expected(x, step + 0.5))
    assert counter.frame_count <= 2


def test_sizes_and_numbers_that_depend_on_data():
    def positive(x):
        return model(x[x > 0], x.max().item())

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(positive, backend=counter, fullgraph=True)
    for shift in 2, 7, 20:
        x = torch.arange(12.0) - shift
        assert torch.equal(compiled(x), positive(x))
    assert counter.frame_count == 1


def scaling(factor):
    return lambda tile: tile * factor


def test_compile_tells_functions_and_constants_apart():
    @ct.kernel
    def fill(out, VALUE: ct.Constant[float]):
        ct.store(out, 0, ct.full(4, VALUE, out.dtype))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x, epilogue, value):
        ct.launch(None, (1,), fill, {"out": x, "VALUE": value})
        return model(x, 1.0, epilogue), model(x, 1.0, lambda tile: -tile), model(x, 1.0, functools.partial(ct.sub, 0))

    for factor, value in (2, 1.0), (3, 1.0), (3, 2.0), (2, 3.0):
        results = compiled(torch.zeros(4), scaling(factor), value)
        assert [each[0].item() for each in results] == [(value + 4) * factor + 1, -value - 3, -value - 3]


def test_fake_and_meta_tensors_are_checked_and_not_run():
    with FakeTensorMode() as mode:
        assert mixed(torch.ones(8)).shape == (12,)
    assert mixed(torch.ones(8, device="meta")).shape == (12,)
    fake = mode.from_tensor(torch.ones(2, 4))
    with pytest.raises(ct.TileTypeError):
        ct.launch(None, (1,), times, (fake, fake, 2.0, 0))


def test_explain_takes_meta_tensors():
    x, out = torch.empty(2, 65, device="meta")[0], torch.empty(64, device="meta")
    report = str(ct.explain(times, (x[1:], out, 2.0, 0), gpu_code="sm_90"))
    assert "starts 4 bytes past" in report and "overlaps" not in report
    assert "overlaps" in str(ct.explain(times, (x, x[4:], 2.0, 0), gpu_code="sm_90"))


def test_a_launch_bumps_no_version_and_a_watching_mode_leaves_it_alone():
    from torch.utils.flop_counter import FlopCounterMode

    out = torch.zeros(4)
    with FlopCounterMode(display=False), torch.device("cpu"):
        ct.launch(None, (1,), times, (torch.ones(4), out, 2.0, 0))
    assert out[0] == 2 and out._version == 0


def test_compile_sees_a_closure_inside_a_lambda_change():
    @torch.compile(backend="aot_eager")
    def compiled(x, inner):
        return model(x, 1.0, lambda tile: inner(tile) + 1)

    assert [compiled(torch.zeros(4), scaling(factor))[0].item() for factor in (2, 3)] == [10, 14]


def test_jit_traces_a_tuned_kernel_that_has_never_run():
    configs = [{"TILE": 4, "opt_level": 0}, {"TILE": 4096}]
    fresh = ct.tune.autotune(configs, grid=lambda out, TILE: (ct.cdiv(out.shape[0], TILE),))(sum_list)

    def doubled(x):
        fresh.launch(None, ([x, x], out := torch.empty_like(x), 1.0, x.shape[0]))
        return out

    x = torch.ones(1 << 16)
    assert torch.equal(torch.jit.trace(doubled, x)(x), 2 * x + len(x))
