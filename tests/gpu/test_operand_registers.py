"""Nothing writes the registers of a wgmma's left operand while it is in flight: in the IR, or in ptxas's code."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER, tile_ir
from gpu.machine_code import overwritten_operands, reads_registers
from gpu.running import run
from gpu.test_handshakes import signs
from ml_dtypes import float8_e4m3fn

import tilewright as ct
from tilewright.backends.cuda import disassembly, nvrtc, source
from tilewright.bench.kernels.field_attention import attention
from tilewright.core.errors import TileInternalError
from tilewright.gpu.analysis import matmuls
from tilewright.gpu.compile import lower


@ct.kernel
def weighted_values(q, k, v, out, how: ct.Constant):
    depth = 8 if how == "after mma.sync" else 32  # 8 is too little for wgmma
    acc, query = ct.zeros((64, 32), ct.float32), ct.load(q, (0, 0), (64, depth))
    for n in range(v.shape[0] // 32):
        early = ct.load(q, (0, n), (64, 32)) * 3
        scores = ct.mma(query, ct.load(k, (0, n), (depth, 32)), ct.zeros((64, 32), ct.float32)).astype(v.dtype)
        if how == "half early":
            acc = ct.mma(ct.cat((scores, early), 1), ct.load(k, (0, n), (64, 32)), acc)
        else:
            acc = ct.mma(early if how == "unchained" else scores, ct.load(v, (n, 0), (32, 32)), acc)
    ct.store(out, (0, 0), acc)


def arguments(how):
    return signs(64, 64), signs(64, 64), signs(64, 32), signs(64, 32, dtype="f"), how


def machine_code(how):
    pytest.importorskip("cuda.bindings")
    kernel = lower(tile_ir(weighted_values, arguments(how)), HOPPER).kernel
    if not (sass := disassembly.sass(nvrtc.compile(source.emit(kernel), HOPPER).cubin)):
        pytest.skip("nvdisasm is not installed")
    assert reads_registers(sass)
    return sass


def test_a_left_operand_from_mma_sync():
    q, k, v, out, _ = args = arguments("after mma.sync")
    run("sim sm_90", weighted_values, (1,), args)
    assert (out == q[:, :8] @ k[:8] @ v).all()


@pytest.mark.parametrize("how", ["chained", "unchained", "half early"])
def test_ptxas_leaves_the_registers_alone(how):
    assert not overwritten_operands(machine_code(how))


def test_each_check_sees_an_operand_that_is_written_too_early(monkeypatch):
    monkeypatch.setattr(matmuls, "_is_written_after_a_wait", lambda *_: True)
    with pytest.raises(TileInternalError, match="a left operand is written"):
        lower(tile_ir(weighted_values, arguments("after mma.sync")), HOPPER)

    monkeypatch.setattr("tilewright.gpu.verify.protocol.require", lambda *_: None)
    with pytest.raises(ct.TileCheckError, match="in-flight operand"):
        run("sim sm_90", weighted_values.replace_hints(occupancy=1), (1,), arguments("after mma.sync"))
    assert overwritten_operands(machine_code("half early"))


def test_ptxas_leaves_a_sum_between_a_wgmma_and_its_wait():
    pytest.importorskip("cuda.bindings")
    q, k, v = (np.zeros((1, 256, 128), float8_e4m3fn) for _ in range(3))
    args = q, k, v.reshape(1, 128, 256).swapaxes(1, 2), np.zeros(q.shape, np.float16), 1.0, 128, 128, 128
    kernel = lower(tile_ir(attention, args), HOPPER).kernel
    if not (sass := disassembly.sass(nvrtc.compile(source.emit(kernel), HOPPER).cubin)):
        pytest.skip("nvdisasm is not installed")
    _, softmax_and_second_matmul, _ = sass.split("WARPGROUP.DEPBAR")
    assert softmax_and_second_matmul.count("FADD") >= 64
    assert not overwritten_operands(sass)
