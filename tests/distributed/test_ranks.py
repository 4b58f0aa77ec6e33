import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torchrun(device):
    """Two CPU ranks, or one for each GPU, which talk over the loopback interface."""
    ranks = min(torch.cuda.device_count(), 8) if device == "cuda" else 2
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment["PYTHONPATH"] = str(Path(tilewright.__file__).parents[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = [*torchrun, Path(__file__).with_name("ranks.py"), device]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            process.terminate()  # torchrun passes this on to its ranks
    assert (process.returncode, output.count(" passed ")) == (0, 3 * ranks), output
