"""Running a case many times on a busy GPU. A race in generated code may show in one run of a hundred."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuzz.arrays import Array, Buffers
from tilewright.bench.neighbour import Neighbour

_neighbour = functools.cache(Neighbour)
ALIGNMENT = 256


def outcomes(
    launch: Callable[[Callable[[Array], Any]], None], fresh: Buffers, runs: int, on_gpu: bool
) -> Iterator[tuple[int, Buffers]]:
    """The buffers after the first run, and after each later one that leaves other bits, with its number.

    All buffers lie in one tensor, so that a run is reset by one copy and compared by one kernel.
    Every other run has a noisy neighbour, since some races need one and others an idle GPU.
    """
    starts, size = {}, 0
    for name, buffer in fresh.items():
        starts[name] = size
        size += buffer.nbytes + -buffer.nbytes % ALIGNMENT

    def split(memory: torch.Tensor) -> Buffers:
        octets = memory.cpu().numpy()
        return {name: octets[starts[name] :][: like.nbytes].view(like.dtype) for name, like in fresh.items()}

    initial = torch.zeros(size, dtype=torch.uint8)
    for name, buffer in split(initial).items():
        buffer[:] = fresh[name]
    initial = initial.cuda() if on_gpu else initial
    memory, first = initial.clone(), None

    @functools.cache
    def view(array: Array) -> Any:
        if on_gpu:
            return array.device_view(memory.data_ptr() + starts[array.buffer], fresh[array.buffer])
        return array.view(split(memory)[array.buffer])

    for run in range(runs):
        memory.copy_(initial)
        if on_gpu and run % 2:
            torch.cuda.synchronize()
            _neighbour().disturb()
        launch(view)
        if first is None or not torch.equal(memory.view(torch.int64), first.view(torch.int64)):
            result = memory.clone()
            first = result if first is None else first
            yield run, split(result)
