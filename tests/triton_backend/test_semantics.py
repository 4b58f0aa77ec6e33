"""Where Triton's own rules differ from a kernel's, and what it has to refuse."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from sampling import sample
from triton.backends.compiler import GPUTarget

import tilewright as ct
from fuzz.harness import examine
from fuzz.moves import generate
from tilewright import cli
from tilewright.backends.triton.executable import compile_for
from tilewright.backends.triton.writer import rules
from tilewright.core.errors import TileAssertionError
from tilewright.ir.nodes import OPERATIONS


def test_every_operation_has_a_rule():
    homes = ("tilewright.tile.ops", "tilewright.ir.arith", "tilewright.ir.control")
    declared = {cls for cls in OPERATIONS.values() if cls.__module__ in homes}
    assert {cls.mnemonic for cls in declared - set(rules.table)} == {"yield"}


def test_division_of_a_range_that_starts_below_zero(device):
    @ct.kernel
    def divide(out):
        numbers = ct.arange(1024, dtype=ct.int32) - 512
        ct.store(out, (0,), numbers // 16)
        ct.store(out, (1,), numbers % 16)

    out, numbers = torch.zeros(2048, dtype=torch.int32, device=device), np.arange(-512, 512)
    ct.launch(None, (1,), divide, (out,))
    assert out.tolist() == [*(numbers // 16), *(numbers % 16)]


def test_a_scalar_comparison_of_floats_meets_a_tile(device):
    @ct.kernel
    def both(out, scale: float):
        ct.store(out, (0,), (ct.arange(4, dtype=ct.int32) > 1) & (scale > 0))

    out = torch.zeros(4, dtype=torch.bool, device=device)
    ct.launch(None, (1,), both, (out, 0.5))
    assert out.tolist() == [False, False, True, True]


def test_a_block_reads_what_it_has_just_written(device):
    @ct.kernel
    def mirror(x):
        places = ct.arange(2048, dtype=ct.int32)
        for _ in range(5):
            ct.scatter(x, places, ct.gather(x, 2047 - places) + 1)

    x = torch.arange(2048, dtype=torch.int32, device=device)
    ct.launch(None, (1,), mirror, (x,))
    assert x.tolist() == list(range(2052, 4, -1))


def test_a_fold_keeps_the_order_of_its_operands(device):
    def compose(b, a, d, c):
        return b * c + d, a * c

    @ct.kernel
    def horner(digits, out):
        pair = ct.load(digits, (0,), (256,)), ct.full((256,), 3, ct.int32)
        ct.store(out, (0,), ct.scan(pair, 0, compose, (0, 1))[0])
        ct.store(out, (256,), ct.reduce(pair, 0, compose, (0, 1), keepdims=True)[0])

    digits, out = (torch.arange(count, dtype=torch.int32, device=device) for count in (256, 257))
    ct.launch(None, (1,), horner, (digits, out))
    expected = [ct.int32.wrap(sum(d * 3 ** (last - d) for d in range(last + 1))) for last in (*range(256), 255)]
    assert out.tolist() == expected


def test_variables_that_begin_alike_and_change_places(device):
    @ct.kernel
    def rotate(x, trips: int):
        first = second = ct.load(x, (0,), (16,))
        for _ in range(trips):
            first, second = second + 1, first
        ct.store(x, (0,), first)

    x = torch.zeros(16, dtype=torch.int32, device=device)
    ct.launch(None, (1,), rotate, (x, 5))
    assert x.tolist() == [3] * 16


@pytest.mark.parametrize("name", ["swapped", "regrouped", "negated"])
def test_compiled_code_avoids_known_faults(name, sources):
    def swapped(x):
        first = second = ct.load(x, (0,), (512,))
        for _ in range(x.shape[0]):
            first, second = second + 1, first
        ct.store(x, (0,), first)

    def regrouped(x):
        tile = ct.load(x, (0,), (512,)).reshape((8, 32, 2)).permute((2, 0, 1)).reshape((16, 32))
        ct.store(x, (0,), ct.sum(tile, 0))

    def negated(x):
        ct.store(x, (0,), ct.max(-ct.load(x, (0,), (2048,)), 0, keepdims=True))

    ct.launch(None, (1,), ct.kernel(locals()[name]), (np.zeros(2048, np.int32),))
    kernel = compile_for(sources[0], GPUTarget("cuda", 90, 32))
    if name == "swapped":
        assert ":2 = scf.for" in kernel.asm["ttir"]
    elif name == "regrouped":
        assert re.findall(r"\}\) : \(tensor<16x32xi32, #([a-z]+)", kernel.asm["ttgir"]) == ["blocked"] * 2
    else:
        assert kernel.metadata.ptx_options == "-O0"


def test_a_loop_near_the_greatest_integer_ends(device):
    @ct.kernel
    def count(out, start: int, step: int):
        trips = 0
        for _ in range(start, 2**31 - 1, step):
            trips += 1
        ct.store(out, (0,), trips)

    out = torch.zeros(1, dtype=torch.int32, device=device)
    ct.launch(None, (1,), count, (out, 2**31 - 20, 7))
    assert out.item() == 3


def test_blocks_may_wait_for_later_ones(device):
    @ct.kernel
    def wait_for_next(flags):
        i, spins = ct.bid(0), 0
        while ct.atomic_add(flags, i + 1, 0) == 0 and spins < 1_000_000:
            spins += 1
        ct.atomic_xchg(flags, i, ct.atomic_add(flags, i + 1, 0) + 1)

    flags = torch.tensor([0] * 4 + [1], dtype=torch.int32, device=device)
    ct.launch(None, (4,), wait_for_next, (flags,))
    assert flags.tolist() == [5, 4, 3, 2, 1]


@pytest.mark.gpu
def test_a_grid_taller_than_the_hardware_allows():
    @ct.kernel
    def number(out):
        ct.store(out, (ct.bid(1), ct.bid(0)), ct.bid(1) * ct.num_blocks(0) + ct.bid(0))

    out = torch.zeros(70_000, 2, dtype=torch.int32, device="cuda")
    ct.launch(None, (2, 70_000), number, (out,))
    assert out.flatten().tolist() == list(range(140_000))


def test_a_failed_assertion_names_its_line():
    @ct.kernel
    def positive(x):
        ct.assert_(ct.load(x, (0,), (4,)) > 0, "x must be positive")

    ct.launch(None, (1,), positive, (np.ones(4),))
    with pytest.raises(TileAssertionError, match=r"test_semantics\.py:\d+.*x must be positive"):
        ct.launch(None, (1,), positive, (np.arange(4.0),))


def rounds_up(x):
    ct.store(x, (0,), ct.add(ct.load(x, (0,), (4,)), 0.1, rounding_mode=ct.RoundingMode.RP))


def prints(x):
    print(ct.load(x, (0,), (4,)))


def is_huge(x):
    ct.store(x, (0,), ct.load(x, (0,), (1 << 21,)) + 1)


@pytest.mark.parametrize(
    ("function", "name"),
    [(rounds_up, "`add` with the rounding mode RP"), (prints, "`print`"), (is_huge, "a tile of more than 1048576")],
)
def test_refusals_name_the_cause_and_the_line(function, name):
    x = np.ones(4, np.float32)
    with pytest.raises(ct.TileUnsupportedFeatureError, match=f"Triton cannot express {name}") as caught:
        ct.launch(None, (1,), ct.kernel(function), (x,))
    assert f"test_semantics.py:{function.__code__.co_firstlineno + 1}" in str(caught.value)
    assert (x == 1).all()


def awkward(tl, inside):
    """Its names are those that the generated module needs for itself."""
    range = ct.load(tl, (0,), (4,))
    triton = range // 3
    ct.store(inside, (0,), triton)


def test_a_process_can_both_interpret_and_compile(request):
    x, out = np.array([-4, -1, 3, 8], np.int32), np.zeros(4, np.int32)
    ct.launch(None, (1,), ct.kernel(awkward), (x, out))
    assert out.tolist() == [-2, -1, 1, 2]
    sources = request.getfixturevalue("sources")
    ct.launch(None, (1,), ct.kernel(awkward), (x, out))
    assert ".entry awkward" in compile_for(sources[0], GPUTarget("cuda", 90, 32)).asm["ptx"]


@pytest.mark.timeout(120, method="thread")
def test_a_loop_that_transposes_its_tile_compiles(sources):
    @ct.kernel
    def churn(x, trips: int):
        tile = first = ct.load(x, (0, 0), (32, 32))
        for _ in range(trips):
            tile = tile.transpose() - first
        ct.store(x, (0, 0), tile @ tile)

    ct.launch(None, (1,), churn, (np.zeros((32, 32), np.float16), 3))
    assert "while trip < count:" in sources[0].text
    assert "mma" in compile_for(sources[0], GPUTarget("cuda", 90, 32)).asm["ptx"]


KERNEL = """import tilewright as ct
@ct.kernel
def third(x, out):
    ct.store(out, (0,), ct.load(x, (0,), (4,)) // 3)
"""
USE = """
import sys, torch
x, out = torch.tensor([-4, -1, 3, 8], dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
third[(1,)](x, 4, 1, out, 4, 1)
print(out.tolist(), "tilewright" in sys.modules)
"""


def test_exported_source_stands_alone_and_quotes_the_kernel(tmp_path):
    source, exported = tmp_path / "thirds.py", tmp_path / "exported.py"
    source.write_text(KERNEL)
    subject = [f"{source}:third", "int32[4]", "int32[4]"]
    assert cli.main(["compile", "-o", str(source), *subject]) != 0 and source.read_text() == KERNEL
    assert cli.main(["compile", "-o", str(exported), "--symbol", "third", *subject]) == 0
    assert "# thirds.py:4 ct.store(out, (0,), ct.load(x, (0,), (4,)) // 3)" in exported.read_text()
    exported.write_text(exported.read_text() + USE)
    printed = subprocess.check_output([sys.executable, exported], env=os.environ | {"TRITON_INTERPRET": "1"})
    assert printed == b"[-2, -1, 1, 2] False\n"


@pytest.mark.parametrize("seed", sample(range(20), 3))
def test_random_kernel(seed):
    failure = examine(str(generate(seed)), "triton")
    assert failure is None or "Triton cannot express" in failure.detail, failure.detail
