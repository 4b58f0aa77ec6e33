"""The example's training, on two ranks. Run by torchrun, this file is also each rank's program."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def test_two_ranks_train_as_one_stock_model_does():
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", __file__]
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "src", "tests"))
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = os.environ | loopback | {"PYTHONPATH": paths, "TILEWRIGHT_CPU_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 4


def main():
    from ops.test_patch import batch, build

    from examples import finetune
    from tilewright import ops

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    halves = batch(), batch()  # Each rank then needs only kernels that the tests of `patch` have left in the cache.
    stock, batches = build(), [{name: torch.cat([half[name] for half in halves]) for name in halves[0]}] * 3
    expected = list(finetune.train(copy.deepcopy(stock), batches, 1e-2))
    assert expected[2] < expected[0] - 0.5
    for parallel in "ddp", "fsdp":
        model = finetune.distribute(ops.patch(copy.deepcopy(stock)), parallel, torch.device("cpu"))
        losses = list(finetune.train(model, batches, 1e-2, dist.get_rank(), dist.get_world_size()))
        assert losses == pytest.approx(expected, rel=1e-4)
        print(parallel, "agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
