"""The profiler on a card: it names planted bottlenecks, costs little, and changes no bit."""

import pytest
from profiler import planted

import tilewright as ct
from tilewright.backends.cuda import driver

pytestmark = pytest.mark.gpu


def cases(torch):
    def random(*shape, dtype=torch.float16):
        return torch.randn(shape, device="cuda", dtype=dtype)

    side, count = 4096, 1 << 24
    a, b, out = random(3, side, side)
    x, y, z = random(3, count, dtype=torch.float32)
    links, counts = torch.randperm(1 << 26, device="cuda").int(), torch.zeros(256, device="cuda", dtype=torch.int32)
    tiles = (side // 128, side // 128)
    return {
        "matmul_with_a_chase": (tiles, (a, b, links, out), "load"),
        "matmul_with_a_heavy_epilogue": (tiles, (a[:, :512], b[:512], out), "arithmetic"),
        "waves": ((count // 2048,), (x, y * 1e9, z), "arithmetic"),
        "histogram": ((count // 1024,), (x, z, counts), "atomic"),
    }


@pytest.mark.parametrize("name", ["matmul_with_a_chase", "matmul_with_a_heavy_epilogue", "waves", "histogram"])
def test_a_planted_bottleneck_is_named(name):
    grid, args, activity = cases(pytest.importorskip("torch"))[name]
    kernel = getattr(planted, name)
    with ct.backend("cuda"):
        top = ct.profile(None, grid, kernel, args).lines[0]
    assert (top.loc.line, top.activity) == (planted.planted_line(kernel), activity)


@pytest.mark.parametrize("name", ["matmul_4k", "attention_d128", "attention_causal"])
def test_probes_cost_little_and_keep_the_bits(name):
    torch = pytest.importorskip("torch")
    if driver.device().target.capability != 90:
        pytest.skip("the rows' first configurations are for Hopper")
    from tilewright.bench.gpu_rows import ROWS
    from tilewright.bench.running import Kernels, results

    row = ROWS[name]()
    _, call = Kernels("tilewright").candidates(row)[0]
    expected, plain = results(row, call)[0].clone(), ct.tune.benchmark(call)
    with ct.profile() as result:
        found, probed = results(row, call)[0], ct.tune.benchmark(call)
    (kernel,) = result.kernels
    assert torch.equal(found, expected) and not kernel.notes
    assert probed < 1.1 * plain and kernel.microseconds == pytest.approx(probed, rel=0.15)
    assert kernel.work.flops == pytest.approx(row.work * 1e12, rel=0.03) and 0.5 < kernel.share_of_peak_flops < 1
