"""Multicast and signalling within one process, where arrays and blocks stand for the ranks."""

import io

import numpy as np
import pytest
import torch

import tilewright as ct
from tilewright import distributed
from tilewright.distributed._reduction import all_reduce

UPDATES = {
    "multicast_store": lambda old, new: new,
    "multicast_atomic_store_add": torch.add,
    "multicast_atomic_store_max": torch.maximum,
    "multicast_atomic_store_min": torch.minimum,
    "multicast_atomic_store_and": torch.bitwise_and,
    "multicast_atomic_store_or": torch.bitwise_or,
    "multicast_atomic_store_xor": torch.bitwise_xor,
}
WRITERS = tuple(getattr(ct, name) for name in UPDATES)


@pytest.fixture(params=["interp", "cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with ct.backend(request.param):
        yield "cuda" if request.param == "cuda" else "cpu"


@ct.kernel
def write_rows(everyone, updates):
    for row in ct.static_iter(range(len(WRITERS))):
        tile = ct.load(updates, (row, ct.bid(0)), (1, 64))
        WRITERS[row](everyone, (row, ct.bid(0)), tile.astype(everyone.dtype))


def test_every_copy_is_written(device):
    before = torch.randint(-99, 99, (4, 7, 101), dtype=torch.int32, device=device)
    after = before.clone()
    *copies, updates = after[..., :100]
    ct.launch(None, (2,), write_rows, (ct.MulticastArray(tuple(copies)), updates))
    for row, update in enumerate(UPDATES.values()):
        before[:3, row, :100] = update(before[:3, row, :100], updates[row])
    assert torch.equal(after, before)


@pytest.mark.parametrize("dtype, bits", [(np.int32, 32), (np.uint64, 64)])
def test_a_multicast_address_is_written_once_by_multimem(dtype, bits):
    *copies, switched, updates = (np.zeros((7, 100), dtype) for _ in range(4))
    args = ct.MulticastArray(tuple(copies), (switched,)), updates
    ptx = ct.explain(write_rows, args, gpu_code="sm_90").ptx
    assert f"multimem.st.relaxed.sys.global.b{bits}" in ptx and f"multimem.red.relaxed.sys.global.xor.b{bits}" in ptx
    assert ptx.count(".sys.global") == ptx.count("multimem.")
    with pytest.raises(ct.TileUnsupportedFeatureError, match="needs sm_90"):
        ct.explain(write_rows, args, gpu_code="sm_80")


def test_a_kernel_with_a_multicast_address_can_be_exported():
    tools, cubin = ct.compilation, io.BytesIO()
    layout = {"index_dtype": ct.int32, "stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    array = tools.ArrayConstraint(ct.int32, 2, **layout)
    parameters = [tools.MulticastArrayConstraint(array), array]
    signature = tools.KernelSignature(parameters, tools.CallingConvention.cutile_python_v3())
    tools.export_kernel(write_rows, [signature], cubin, gpu_code="sm_90", output_format="cubin")
    assert cubin.getvalue().startswith(b"\x7fELF") and b"write_rows" in cubin.getvalue()


def test_narrow_elements_go_to_each_copy():
    @ct.kernel
    def add_rank(everyone):
        ct.multicast_atomic_store_add(everyone, 0, ct.full(everyone.ndim * 4, everyone.shape[0], ct.float16))

    first, second, switched = np.zeros((3, 3), np.float16)
    ct.launch(None, (2,), add_rank, (ct.MulticastArray((first, second), (switched,)),))
    assert (first.tolist(), second.tolist(), switched.tolist()) == ([6] * 3, [6] * 3, [0] * 3)


def test_misuse():
    @ct.kernel
    def acquire(everyone):
        ct.multicast_store(everyone, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE)

    @ct.kernel
    def read(everyone):
        ct.load(everyone, 0, 1)

    x = np.zeros((7, 100), np.int32)
    with pytest.raises(ct.TileTypeError, match="must be a MulticastArray"):
        ct.launch(None, (1,), write_rows, (x, x))
    with pytest.raises(ct.TileTypeError, match="RELAXED, RELEASE, not ACQUIRE"):
        ct.launch(None, (1,), acquire, (ct.MulticastArray((x[0],)),))
    with pytest.raises(ct.TileTypeError, match="must be an array"):
        ct.launch(None, (1,), read, (ct.MulticastArray((x[0],)),))
    with pytest.raises(ValueError, match="one dtype and shape"):
        ct.MulticastArray((x, x[0]))
    with pytest.raises(TypeError, match="symmetric memory"):
        ct.multicast_array_from_torch_symmetric_memory(torch.zeros(4), "0")


@ct.kernel
def relay(rows, counters, polls):
    """Each block adds one to the row of the block before it."""
    block = ct.bid(0)
    if block > 0:
        distributed.wait(counters, block, 1, polls)
        ct.store(rows, (block, 0), ct.load(rows, (block - 1, 0), (1, 1024)) + 1)
    distributed.signal(counters, block + 1)


def test_a_signal_carries_the_stores_before_it(device):
    rows, counters = torch.zeros(6, 1024, device=device), torch.zeros(6, dtype=torch.int32, device=device)
    ct.launch(None, (6,), relay, (rows, counters, 1 << 30 if device == "cpu" else 1 << 22))
    assert torch.equal(rows.cpu(), torch.arange(6.0)[:, None].expand(6, 1024))


def test_a_bounded_wait_fails():
    with pytest.raises(ct.TileAssertionError, match="a signal did not arrive"):
        ct.launch(None, (2,), relay, (torch.zeros(2, 1024), torch.tensor([0, -1], dtype=torch.int32), 100))


def test_all_reduce_with_a_rank_that_has_published(device):
    x, out = torch.ones(5000, device=device), torch.zeros(5000, device=device)
    stages = tuple(torch.full((2, 6144), 10.0 * rank, device=device) for rank in range(2))
    counters = tuple(torch.tensor([[0, 0], [1, 1]], device=device) for _ in range(2))
    ct.launch(None, (2,), all_reduce, (x, out, stages, counters, 0))
    assert torch.equal(out, x + 10) and torch.equal(stages[0][1, :5000], x) and counters[1].eq(1).all()
