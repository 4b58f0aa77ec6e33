"""Runs on every rank under torchrun, with the device as its argument. Every rank makes all the ranks' inputs."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tilewright as ct
from tilewright import distributed


def assert_product(ours, theirs, inputs, others):
    """`theirs` gives every rank's result from every rank's operands."""
    leaves = [each[rank].clone().requires_grad_() for each in (inputs, others)]
    everyones = theirs(inputs.requires_grad_(), others.requires_grad_())
    upstream, result = torch.randn_like(everyones), ours(*leaves)
    everyones.backward(upstream)
    result.backward(upstream[rank])
    expected = everyones[rank], inputs.grad[rank], others.grad[rank]
    torch.testing.assert_close((result, *(leaf.grad for leaf in leaves)), expected, rtol=1e-4, atol=1e-4)


def products():
    assert_product(
        distributed.all_gather_matmul,
        lambda x, w: torch.einsum("mbk,rkn->rmbn", x.flatten(0, 1), w),
        torch.randn(size, 7, 3, 33),
        torch.randn(size, 33, 21),
    )
    assert_product(
        distributed.matmul_reduce_scatter,
        lambda x, w: (x @ w).sum(0).unflatten(0, (size, 21)),
        torch.randn(size, size * 21, 33),
        torch.randn(size, 33, 21),
    )
    with pytest.raises(ValueError, match=r"`input` is \[2, 3\], `other` is \[4, 5\]"):
        distributed.all_gather_matmul(torch.ones(2, 3), torch.ones(4, 5))
    if size > 1:
        with pytest.raises(ValueError, match=f"the {size} ranks must get equal shares"):
            distributed.matmul_reduce_scatter(torch.ones(size + 1, 3), torch.ones(3, 5))


def all_reduce():
    reduce = distributed.AllReduce(9000, torch.float32, device)
    for step in range(40):
        terms = torch.randint(1000, (size, (9000, 1001)[step % 3 == 0])).float()
        time.sleep(0.002 * (step % (size + 1) == rank))
        assert torch.equal(reduce(terms[rank]), terms.sum(0))
    with pytest.raises(ValueError, match="the capacity is 9000"):
        reduce(torch.ones(9001))


@ct.kernel
def publish(everyones_rows, everyones_count, rows, count, out, rank, ranks):
    ct.multicast_store(everyones_rows, (rank, 0), ct.full((1, 128), rank + 1, ct.float32))
    ct.multicast_atomic_store_add(everyones_count, 0, 1, memory_order=ct.MemoryOrder.RELEASE)
    distributed.wait(count, 0, ranks)
    ct.store(out, (0, 0), ct.load(rows, (0, 0), (8, 128)))


def multicast():
    rows = distributed.symmetric_zeros((size, 100), torch.float32, device)
    count, out = distributed.symmetric_zeros((1,), torch.int32, device), torch.zeros(size, 100)
    ct.launch(None, (1,), publish, (rows.multicast, count.multicast, rows.local, count.local, out, rank, size))
    assert torch.equal(out, torch.arange(1.0, size + 1)[:, None].expand(size, 100))
    if size > 1:
        with pytest.raises(ValueError, match="the ranks ask for different tensors"):
            distributed.symmetric_zeros((rank + 1,), torch.int32, device)


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=120))
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    for check in products, all_reduce, multicast:
        with device:
            check()
        os.write(1, f"rank {rank} passed {check.__name__}\n".encode())
    dist.barrier()
    dist.destroy_process_group()
