"""`explain`: what the compiler makes of a kernel, and why."""

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.backends import cuda
from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.signature import Spec
from tilewright.core.target import Target
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.thread.kernel import Decision
from tilewright.tile.text import format_function

_WARP = 32
_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_UNIT = 4, 16384, 256
_RESIDENT = {
    75: (32, 16),
    80: (64, 32),
    86: (48, 16),
    87: (48, 16),
    90: (64, 32),
    100: (64, 32),
    103: (64, 32),
}
"""The most warps and blocks on one multiprocessor. Other GPUs have 48 and 24."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """A kernel at each stage of compilation, and the resources that it needs. It prints as a report."""

    name: str
    gpu_code: str
    tile_ir: str
    thread_ir: str
    cuda: str
    ptx: str
    threads: int
    registers: int
    shared_bytes: int
    spill_bytes: int
    decisions: tuple[Decision, ...]
    _launch_shape: str

    @property
    def blocks_per_multiprocessor(self) -> int:
        return min(self._limits().values())

    @property
    def occupancy(self) -> float:
        """The share of a multiprocessor's warps that this kernel can keep resident."""
        return self.blocks_per_multiprocessor * self._warps / self._resident[0]

    @property
    def _warps(self) -> int:
        return -(-self.threads // _WARP)

    @property
    def _resident(self) -> tuple[int, int]:
        return _RESIDENT.get(Target.parse(self.gpu_code).capability, (48, 24))

    def _limits(self) -> dict[str, int]:
        """How many blocks each resource of a multiprocessor has room for."""
        target = Target.parse(self.gpu_code)
        reserved = 1024 if target.capability >= 80 else 0
        warp_registers = -(-max(self.registers, 1) * _WARP // _REGISTER_UNIT) * _REGISTER_UNIT
        return {
            "threads": self._resident[0] // self._warps,
            "blocks": self._resident[1],
            "registers": _PARTITION_REGISTERS // warp_registers * _PARTITIONS // self._warps,
            "shared memory": (target.shared_bytes + reserved) // max(self.shared_bytes + reserved, 1),
        }

    def __repr__(self) -> str:
        limit, blocks = min(self._limits().items(), key=lambda item: item[1])
        spills = f"{self.spill_bytes} bytes spilled" if self.spill_bytes else "no spills"
        return "\n".join(
            [
                f"{self.name}, for {self.gpu_code}",
                f"  block          {self.threads} threads{self._launch_shape}",
                f"  registers      {self.registers} a thread, {spills}",
                f"  shared memory  {self.shared_bytes:,} bytes",
                f"  occupancy      {self.occupancy:.0%}: {blocks} block{'s' * (blocks != 1)} a multiprocessor, "
                f"limited by {limit}",
                *_by_line(self.decisions),
            ]
        )


def explain(kernel: Kernel, args: Sequence[Any], gpu_code: str | None = None) -> Explanation:
    """Compiles a kernel for a GPU without running it. This needs NVRTC, but no GPU.

    `args` are examples, and may be host arrays: their types, alignment and constants decide the code.
    `gpu_code`, such as "sm_80", is by default `TILEWRIGHT_ARCH`, else the arrays' GPU, else "sm_90".
    Print the result for a report, or read its `tile_ir`, `thread_ir`, `cuda` and `ptx`.

    >>> @ct.kernel
    ... def copy(x, out):
    ...     ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 1024))
    >>> report = ct.explain(copy, (np.ones(4096), np.ones(4096)), gpu_code="sm_80")
    >>> report.spill_bytes, ".target sm_80" in report.ptx
    (0, True)
    """
    binding = bind(kernel, args)
    name = gpu_code or settings.current().arch
    if name is None and binding.device is not None and binding.device != HOST:
        name = driver.device(binding.device.ordinal).target.name
    return explain_specs(kernel, binding.specs, Target.parse(name or HOST_ARCH))


def explain_specs(function: Kernel, specs: tuple[Spec, ...], target: Target) -> Explanation:
    from tilewright.thread.text import format_kernel

    ir = pipeline.optimized(pipeline.translate(function, specs, target), settings.current())
    stages = cuda.compile_stages(ir, target)
    lowered, compiled = stages.kernel, stages.compiled
    traits = {
        f"in clusters of {lowered.cluster}": lowered.cluster > 1,
        "persistent": lowered.persistent,
        "cooperative": lowered.cooperative,
    }
    return Explanation(
        name=function.__name__,
        gpu_code=target.name,
        tile_ir=format_function(ir),
        thread_ir=format_kernel(lowered),
        cuda=stages.cuda,
        ptx=compiled.ptx,
        threads=lowered.threads,
        registers=compiled.registers,
        shared_bytes=lowered.shared_bytes,
        spill_bytes=compiled.spill_bytes,
        decisions=(*lowered.decisions, *(Decision(None, f"ptxas: {text}") for text in compiled.diagnostics)),
        _launch_shape="".join(f", {trait}" for trait, holds in traits.items() if holds),
    )


def _by_line(decisions: Sequence[Decision]) -> Iterator[str]:
    """Each source line that has decisions, in order, with the decisions under it."""
    lines: dict[tuple[str, int], dict[str, None]] = {}
    for decision in decisions:
        place = (decision.loc.file, decision.loc.line) if decision.loc else ("", 0)
        lines.setdefault(place, {})[decision.text] = None
    shown = None
    for (file, line), texts in sorted(lines.items()):
        if file != shown:
            yield f"\n{file or 'The whole kernel'}"
            shown = file
        if file:
            yield f"{line:5} | {linecache.getline(file, line).strip()}"
        yield from (f"      - {text}" for text in texts)
