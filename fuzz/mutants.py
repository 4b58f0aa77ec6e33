"""Tests the simulator: takes each fence, barrier and wait out of some compiled kernels, one at a time.

The simulator must object, or else the instruction is not needed. `python -m fuzz.mutants` lists every verdict.
"""

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewright as ct
from tilewright.backends.sim.executable import Simulation
from tilewright.bench.kernels import classic
from tilewright.core.errors import TileCheckError
from tilewright.core.modes import MemoryOrder
from tilewright.ir.nodes import Block, Op
from tilewright.runtime.launch import prepare
from tilewright.thread import ops, simt
from tilewright.thread.kernel import Kernel

_REMOVABLE = (
    *(ops.Fence, ops.WarpSync, ops.Barrier, ops.ClusterSync, ops.GridSync, simt.ClusterArrive, simt.ClusterWait),
    *(ops.MbarrierWait, ops.AsyncWait, ops.AsyncCommit, ops.WgmmaFence, ops.WgmmaCommit, ops.WgmmaWait),
)

Launch = tuple[int, tuple[Any, ...]]  # the number of blocks, and the arguments


@dataclass(frozen=True)
class Verdict:
    op: Op
    change: str  # such as "t.fence proxy.async.shared::cta", or "t.atomic acquire" for that half of its order
    where: str  # the operation in the kernel's text, after the one before it
    report: str | None  # the simulator's first line, if it objected


def _remove(body: Block, target: Op) -> None:
    """Its results, if it has any, are the operands that it hands on."""
    for block in [body, *(region for op in body.walk() for region in op.regions())]:
        if target in block.ops:
            block.ops.remove(target)
    handed_on = dict(zip(target.results, target.operands()))
    for op in body.walk():
        op.substitute(handed_on)


def _weaken(order: MemoryOrder) -> Callable[[Block, Any], None]:
    return lambda body, target: setattr(target, "order", order)


def _changes(op: Op) -> Iterator[tuple[str, Callable[[Block, Op], None]]]:
    if isinstance(op, _REMOVABLE):
        yield op.mnemonic + (f" {op.kind}" if isinstance(op, ops.Fence) else ""), _remove
    elif isinstance(op, ops.Load | ops.Store | ops.Atomic):
        if op.order.acquires:
            yield f"{op.mnemonic} acquire", _weaken(MemoryOrder.RELEASE if op.order.releases else MemoryOrder.RELAXED)
        if op.order.releases:
            yield f"{op.mnemonic} release", _weaken(MemoryOrder.ACQUIRE if op.order.acquires else MemoryOrder.RELAXED)


def _mutant(kernel: Kernel, number: int, change: Callable[[Block, Op], None]) -> Kernel:
    body = kernel.body.clone({})
    change(body, list(body.walk())[number])
    return replace(kernel, body=body)


def verdicts(kernel: ct.kernel, launches: list[Launch], schedules: int = 1) -> Iterator[Verdict]:
    """For each mutant of the kernel as it is compiled for `TILEWRIGHT_ARCH`. The kernel itself must run clean.

    One wait can make another needless at some sizes, so a mutant must get through several `launches`.
    """
    arrays = [(arg, arg.copy()) for _, args in launches for arg in args if isinstance(arg, np.ndarray)]
    with ct.backend("sim"):
        prepared = [prepare(None, (blocks,), kernel, args) for blocks, args in launches]
    executable: Any = prepared[0].compiled.executable
    assert all(each.compiled.executable is executable for each in prepared), "the launches must share their code"
    original = executable.simulation

    def run(lowered: Kernel) -> None:
        """On as few resident blocks as there can be, so that each runs several of the grid's."""
        executable.simulation = simulation = Simulation(lowered, seed=None, clusters=1)
        for seed, launch in itertools.product(range(schedules), prepared):
            for array, contents in arrays:
                array[...] = contents
            simulation.seed = seed
            launch.run()

    try:
        run(original.kernel)
        cite, everything = original.program.listing.cite, list(original.kernel.body.walk())
        for number, op in enumerate(everything):
            for name, change in _changes(op):
                report = None
                try:
                    run(_mutant(original.kernel, number, change))
                except TileCheckError as error:
                    report = error.message.partition("\n")[0]
                before = next((each for each in everything[:number][::-1] if each.effect), op)
                yield Verdict(op, name, f"{cite(op)[:60]}, after {before.mnemonic}", report)
    finally:
        executable.simulation = original


# ---- The kernels. Each goes round its pipeline more than once, and reuses its shared memory.


def _numbers(*shape: int, dtype: Any = np.float16) -> np.ndarray:
    """Aligned as a GPU's allocator aligns. The values vary, since a race that changes nothing may pass."""
    count = int(np.prod(shape))
    room = np.empty(count * np.dtype(dtype).itemsize + 256, np.uint8)
    array = room[-room.ctypes.data % 256 :][: room.size - 256].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(count).integers(-8, 9, shape) / 8
    return array


def _matmul(tile: tuple[int, int, int], blocks: int, iterations: int, **hints: int) -> tuple[ct.kernel, list[Launch]]:
    (rows, columns, depth), kernel = tile, classic.matmul.replace_hints(**hints)
    a, b = _numbers(rows * blocks, depth * iterations), _numbers(depth * iterations, columns)
    return kernel, [(blocks, (a, b, _numbers(rows * blocks, columns), *tile))]


def _attention() -> tuple[ct.kernel, list[Launch]]:
    """Many keys go round the pipelines of K and V, and many blocks with few keys go round that of Q."""

    def launch(queries: int, keys: int) -> Launch:
        arrays = (_numbers(1, 1, length, 64) for length in (queries, keys, keys, queries))
        return queries // 128, (*arrays, 0.125, 64, 128, 64, False)

    return classic.attention, [launch(128, 320), launch(384, 64)]


@ct.kernel
def _normalise_and_transpose(x, out):
    for i in range(x.shape[0] // 64):
        tile = ct.load(x, (i, 0), (64, 64))
        ct.store(out, (0, i), (tile - ct.max(tile, axis=0, keepdims=True)).transpose())


@ct.kernel
def _add_under_locks(x, locks, sums):
    """The first lock is one element. The second is a tile, which is taken and left between fences."""
    while ct.atomic_cas(locks, (0, 0), 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:
        pass
    ct.store(sums, (0, 0), ct.load(sums, (0, 0), (1, 1024)) + ct.load(x, (ct.bid(0), 0), (1, 1024)))
    ct.atomic_xchg(locks, (0, 0), 0, memory_order=ct.MemoryOrder.RELEASE)

    both = (1, ct.arange(2, dtype=ct.int32))
    while ct.min(ct.atomic_or(locks, both, 0, memory_order=ct.MemoryOrder.ACQUIRE)) != ct.bid(0):
        pass
    ct.store(sums, (1, 0), ct.load(sums, (1, 0), (1, 1024)) + ct.load(x, (ct.bid(0), 0), (1, 1024)))
    ct.atomic_add(locks, both, 1, memory_order=ct.MemoryOrder.RELEASE)


@ct.kernel
def _multiply_under_lock(state, lock, b):
    """The producer must follow the lock, and is sent the length of its loop."""
    while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:
        pass
    acc = ct.zeros((64, 32), ct.float32)
    for k in range(ct.atomic_or(lock, 1, 0, memory_order=ct.MemoryOrder.RELAXED)):
        acc = ct.mma(ct.load(state, (0, k), (64, 32), latency=1), ct.load(b, (k, 0), (32, 32), latency=1), acc)
    ct.store(state, (0, 0), (acc % 3 - 1).astype(state.dtype))
    ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)


def _handshakes() -> tuple[ct.kernel, list[Launch]]:
    return _multiply_under_lock, [(2, (_numbers(64, 160), np.array([0, 5], np.int32), _numbers(160, 32)))]


def _reduction() -> tuple[ct.kernel, list[Launch]]:
    x, out = _numbers(192, 64, dtype=np.float32), _numbers(64, 192, dtype=np.float32)
    return _normalise_and_transpose, [(1, (x, out))]


def _lock() -> tuple[ct.kernel, list[Launch]]:
    x, sums = _numbers(3, 1024, dtype=np.float32), _numbers(2, 1024, dtype=np.float32)
    return _add_under_locks, [(3, (x, np.zeros((2, 2), np.int32), sums))]


KERNELS: dict[str, Callable[[], tuple[ct.kernel, list[Launch]]]] = {
    "small_matmul": lambda: _matmul((16, 32, 64), blocks=5, iterations=2),
    "cluster_matmul": lambda: _matmul((64, 256, 64), blocks=4, iterations=3, num_ctas=2),
    "attention": _attention,
    "reduction": _reduction,
    "lock": _lock,
    "handshakes": _handshakes,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m fuzz.mutants", description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"by default all: {', '.join(KERNELS)}")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--schedules", type=int, default=3, help="how many a mutant must get through")
    options = parser.parse_args()
    if unknown := set(options.kernels) - KERNELS.keys():
        parser.error(f"there is no kernel {min(unknown)}")
    os.environ["TILEWRIGHT_ARCH"] = options.arch
    for name in options.kernels or KERNELS:
        print(name)
        for verdict in verdicts(*KERNELS[name](), options.schedules):
            print(f"  {verdict.change:40}{verdict.report[:70] if verdict.report else f'NOT NEEDED: {verdict.where}'}")


if __name__ == "__main__":
    main()
