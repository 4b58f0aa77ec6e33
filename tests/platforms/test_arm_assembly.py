"""Ordered accesses become the Arm instructions that order them.

Arm reorders what x86-64 does not, and an emulator on x86-64 would not show it. So these tests read the assembly.
"""

import re
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilewright as ct
from tilewright.backends.cpu import kernel as translator
from tilewright.backends.cpu import machine
from tilewright.core.target import Target
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.passes import optimize

ORDER, SYS = ct.MemoryOrder, ct.MemoryScope.SYS
EXCLUSIVES = machine.Machine("aarch64-unknown-linux-gnu", "generic")
LSE = machine.Machine("aarch64-unknown-linux-gnu", "neoverse-n1")
APPLE = machine.Machine("arm64-apple-darwin", "apple-m1")
SUFFIXES = {ORDER.RELAXED: "", ORDER.ACQUIRE: "a", ORDER.RELEASE: "l", ORDER.ACQ_REL: "al"}


def listing(assembly, processor, optimises=True):
    with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
        generator = machine._generator(processor, optimises)
        module.triple, module.data_layout = processor.triple, str(generator.target_data)
        return generator.emit_assembly(module)


def compiled(kernel, args, processor, optimises=True):
    ir = optimize(pipeline.translate(kernel, bind(kernel, args).specs, Target(90)))
    return listing(translator.translate(ir, processor).assembly, processor, optimises)


def on_words(text, opcodes):
    """The instructions on 32-bit registers. The kernels' arrays have 32-bit elements, and the launch's counters 64."""
    return re.findall(rf"(?m)^\s+({opcodes})\s+(?:w\d+, )?w(?:\d+|zr), \[", text)


@ct.kernel
def update(x, function: ct.Constant[str], order: ct.Constant[ORDER]):
    operands = (1, 2) if function == "atomic_cas" else (1,)
    ct.static_eval(getattr(ct, function))(x, 0, *operands, memory_order=order, memory_scope=SYS)


@pytest.mark.parametrize("order", SUFFIXES, ids=lambda order: order.name)
@pytest.mark.parametrize(
    ("function", "dtype", "opcode"),
    [
        ("atomic_add", np.int32, "ldadd"),
        ("atomic_max", np.uint32, "ldumax"),
        ("atomic_or", np.int32, "ldset"),
        ("atomic_xchg", np.int32, "swp"),
        ("atomic_cas", np.int32, "cas"),
        ("atomic_add", np.float32, "cas"),
    ],
)
def test_an_atomic_keeps_its_order_though_its_result_is_unused(function, dtype, opcode, order):
    args = np.zeros(1, dtype), function, order
    text = compiled(update, args, LSE)
    assert set(on_words(text, f"{opcode}a?l?")) == {opcode + SUFFIXES[order]}
    assert not re.search(rf"{opcode}al?\s+w\d+, wzr", text), "an acquire into the zero register orders nothing"
    load, store = "ldaxr" if order.acquires else "ldxr", "stlxr" if order.releases else "stxr"
    assert set(on_words(compiled(update, args, EXCLUSIVES), "lda?xr|stl?xr")) == {load, store}


@ct.kernel
def relay(data, ready, done, out):
    while ct.load(ready, 0, (), memory_order=ORDER.ACQUIRE, memory_scope=SYS) == 0:
        pass
    tile = ct.load(data, 0, 4)
    ct.store(done, 0, 1, memory_order=ORDER.RELEASE, memory_scope=SYS)
    ct.store(out, 0, tile)


@pytest.mark.parametrize("optimises", [True, False])
@pytest.mark.parametrize("processor", [EXCLUSIVES, LSE, APPLE], ids=lambda processor: processor.cpu)
def test_flags_are_acquired_and_released(processor, optimises):
    text = compiled(relay, tuple(np.zeros(4, np.int32) for _ in range(4)), processor, optimises)
    assert on_words(text, "ldar|ldapr") and on_words(text, "stlr")


@pytest.mark.parametrize("processor", [LSE, APPLE], ids=lambda processor: processor.cpu)
def test_helper_threads_hand_over_jobs_in_order(processor):
    """Going to sleep needs a store to stay before a load of another word, which `ldar` ensures and `ldapr` does not."""
    source = Path(machine.__file__).with_name("helpers.ll").read_text().replace("RELAX", "")
    _, *bodies = re.split(r"(?m)^_?(serve|tell|settle|observe):", listing(source, processor))
    ordered = {
        name: set(re.findall(r"\b(?:ldap?r|stlr|swp\w*|cas\w*)\b", body))
        for name, body in zip(bodies[::2], bodies[1::2])
    }
    assert ordered.pop("observe") in ({"ldar"}, {"ldapr"})
    assert ordered == {
        "serve": {"ldar", "stlr", "swpal", "casal"},
        "tell": {"stlr", "swpal"},
        "settle": {"ldar", "casal"},
    }


def test_a_claim_of_blocks_is_a_release():
    text = compiled(ct.kernel(lambda: None), (), LSE)
    assert re.findall(r"(?m)^\s+((?:ld|st)adda?l?)\s+x", text).count("ldaddl") == 1
