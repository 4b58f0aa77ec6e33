"""The example's training, on two ranks. Run as a program, this file starts them, by forking to import only once."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ops.test_patch import batch, build

from examples import finetune
from tilewright import ops

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_two_ranks_train_as_one_stock_model_does(tmp_path):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "src", "tests"))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, (tmp_path / "meeting").as_uri()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 4


def train_on_one_rank(rank, meeting, stock, batches):
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    expected = list(finetune.train(copy.deepcopy(stock), batches, 1e-2))
    assert expected[2] < expected[0] - 0.5
    for parallel in "ddp", "fsdp":
        model = finetune.distribute(ops.patch(copy.deepcopy(stock)), parallel, torch.device("cpu"))
        assert list(finetune.train(model, batches, 1e-2, rank, 2)) == pytest.approx(expected, rel=1e-4)
        print(parallel, "agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    halves = batch(), batch()  # Each rank then needs only kernels that the tests of `patch` have left in the cache.
    whole = {name: torch.cat([half[name] for half in halves]) for name in halves[0]}
    arguments = sys.argv[1], build(), [whole] * 3
    torch.multiprocessing.start_processes(train_on_one_rank, arguments, nprocs=2, start_method="fork")
