"""Work that is shared among the ranks of a `torch.distributed` process group, on GPUs or on CPUs."""

from tilewright.distributed._products import all_gather_matmul, matmul_reduce_scatter
from tilewright.distributed._reduction import AllReduce
from tilewright.distributed._signals import signal, wait
from tilewright.distributed._symmetric import Symmetric, symmetric_zeros

__all__ = ["AllReduce", "Symmetric", "all_gather_matmul", "matmul_reduce_scatter", "signal", "symmetric_zeros", "wait"]
