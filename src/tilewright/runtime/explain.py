"""`explain`: what the compiler makes of a kernel, and why."""

import linecache
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.core.target import Target
from tilewright.core.tracebacks import hiding_our_frames
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import pipeline, specialise
from tilewright.runtime.arguments import Binding, bind
from tilewright.runtime.arrays import with_examples
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.specialise import VECTOR_BYTES
from tilewright.runtime.tracing import Tuned
from tilewright.thread.kernel import Decision
from tilewright.tile.text import format_function

_INDENT = " " * 6
_WARP = 32
_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_UNIT = 4, 16384, 256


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
    _arrays: tuple[str, ...]
    gpu_ir: str = ""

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
        architecture = Target.parse(self.gpu_code).architecture
        return architecture.resident_warps, architecture.resident_blocks

    def _limits(self) -> dict[str, int]:
        """How many blocks each resource of a multiprocessor has room for."""
        target = Target.parse(self.gpu_code)
        reserved = target.architecture.reserved_bytes
        warp_registers = -(-max(self.registers, 1) * _WARP // _REGISTER_UNIT) * _REGISTER_UNIT
        return {
            "threads": self._resident[0] // self._warps,
            "blocks": self._resident[1],
            "registers": _PARTITION_REGISTERS // warp_registers * _PARTITIONS // self._warps,
            "shared memory": (target.shared_bytes + reserved) // max(self.shared_bytes + reserved, 1),
        }

    def __repr__(self) -> str:
        blocks = self.blocks_per_multiprocessor
        limit = " and ".join(name for name, room in self._limits().items() if room == blocks)
        spills = f"{self.spill_bytes} bytes spilled" if self.spill_bytes else "no spills"
        return "\n".join(
            [
                f"{self.name}, for {self.gpu_code}",
                f"  block          {self.threads} threads{self._launch_shape}",
                f"  registers      {self.registers} a thread, {spills}",
                f"  shared memory  {self.shared_bytes:,} bytes",
                f"  occupancy      {self.occupancy:.0%}: {blocks} block{'s' * (blocks != 1)} a multiprocessor, "
                f"limited by {limit}",
                *["\nArrays"] * bool(self._arrays),
                *(f"  {line}" for line in self._arrays),
                *_by_line(self.decisions),
            ]
        )


@hiding_our_frames
def explain(kernel: Kernel | Tuned, args: Arguments, gpu_code: str | None = None) -> Explanation:
    """Compiles a kernel for a GPU without running it. This needs NVRTC, but no GPU.

    `args` are examples, and may be host arrays or meta tensors: their types, alignment and constants decide the code.
    An autotuned kernel is shown in the configuration that is known to win, or else in the first that compiles.
    `gpu_code`, such as "sm_80", is by default `TILEWRIGHT_ARCH`, else the arrays' GPU, else "sm_90".
    Print the result for a report, or read its `tile_ir`, `gpu_ir`, `thread_ir`, `cuda` and `ptx`.

    >>> @ct.kernel
    ... def copy(x, out):
    ...     ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 1024))
    >>> report = ct.explain(copy, (np.ones(4096), np.ones(4096)), gpu_code="sm_80")
    >>> report.spill_bytes, ".target sm_80" in report.ptx
    (0, True)
    """
    args = with_examples(args)
    if isinstance(kernel, Tuned):
        return _explain_tuned(kernel, args, gpu_code)
    binding = bind(kernel, args)
    name = gpu_code or settings.current().arch
    if name is None and binding.device is not None and binding.device.kind == "cuda":
        name = driver.device(binding.device.ordinal).target.name
    return explain_binding(kernel, binding, Target.parse(name or HOST_ARCH))


def _explain_tuned(tuned: Tuned, args: Arguments, gpu_code: str | None) -> Explanation:
    calls, winner = tuned._calls(args), tuned._known_winner(args)
    standing = "the first that compiles, as none has won yet" if winner is None else "which won the search"
    errors = []
    for call in calls if winner is None else [calls[winner]]:
        try:
            report = explain(call.function, call.args, gpu_code)
        except TileError as error:
            errors.append(error)
        else:
            note = Decision(None, f"autotuned: this is the configuration {call.config}, {standing}")
            return replace(report, decisions=(note, *report.decisions))
    raise errors[0]


def explain_binding(function: Kernel, binding: Binding, target: Target) -> Explanation:
    from tilewright.gpu.ir.text import format_module
    from tilewright.thread.text import format_kernel

    ir, stages = Deadline(function.__name__).run(pipeline.compiler_of(function).stages, binding.specs, target)
    lowered, compiled = stages.kernel, stages.compiled
    traits = {
        f"in clusters of {lowered.cluster}": lowered.cluster > 1,
        "persistent": lowered.persistent,
        "cooperative": lowered.cooperative,
    }
    return Explanation(
        name=function.__name__,
        gpu_code=target.name,
        tile_ir=format_function(ir) if ir else "",
        gpu_ir=format_module(stages.module) if stages.module else "",
        thread_ir=format_kernel(lowered),
        cuda=stages.cuda,
        ptx=compiled.ptx,
        threads=lowered.threads,
        registers=compiled.registers,
        shared_bytes=lowered.shared_bytes,
        spill_bytes=compiled.spill_bytes,
        decisions=(*lowered.decisions, *(Decision(None, f"ptxas: {text}") for text in compiled.diagnostics)),
        _launch_shape="".join(f", {trait}" for trait, holds in traits.items() if holds),
        _arrays=tuple(_described(binding)),
    )


def _described(binding: Binding) -> Iterator[str]:
    """The arrays, with the facts about them that can stand in the way of wide accesses and of TMA."""
    width = max((len(argument.name) for argument in binding.arguments if argument.buffers), default=0)
    groups = specialise.alias_groups([argument.buffers for argument in binding.arguments])
    for argument, group in zip(binding.arguments, groups):
        if argument.buffers:
            first = argument.buffers[0]
            count = f"{len(argument.buffers)} arrays such as " * isinstance(argument.value, list)
            facts = dict.fromkeys(fact for buffer in argument.buffers for fact in _hindrances(buffer))
            others = [each.name for each, g in zip(binding.arguments, groups) if g == group and each is not argument]
            overlaps = [f"overlaps {', '.join(others) or 'itself'}"] * (group is not None)
            heading = f"{argument.name:{width}}  {count}{first.dtype}{list(first.shape)}"
            yield "; ".join([heading, *facts, *overlaps])


def _hindrances(array: Buffer) -> Iterator[str]:
    if offset := array.address % VECTOR_BYTES:
        yield f"starts {offset} bytes past a multiple of {VECTOR_BYTES}"
    if array.strides and 1 not in array.strides:
        yield "no axis is contiguous"
        return
    for axis, stride in enumerate(array.strides):
        if stride != 1 and (distance := stride * array.dtype.bytes) % VECTOR_BYTES:
            what = "rows" if axis == len(array.shape) - 2 else f"steps along axis {axis}"
            yield f"{what} are {distance} bytes apart, not a multiple of {VECTOR_BYTES}"
    if specialise.is_huge(array):
        yield "needs 64-bit offsets"


def _by_line(decisions: Sequence[Decision]) -> Iterator[str]:
    """The decisions under their source lines, and a helper's lines under the line that calls it."""
    texts: dict[tuple[tuple[str, int], ...], dict[str, None]] = {}
    for decision in decisions:
        chain = tuple((place.file, place.line) for place in decision.loc.chain()) if decision.loc else ()
        texts.setdefault(chain, {})[decision.text] = None
    shown: set[tuple] = set()
    for chain, found in sorted(texts.items()):
        if (heading := (chain[0][0] if chain else "The whole kernel",)) not in shown:
            shown.add(heading)
            yield f"\n{heading[0]}"
        for depth, (file, line) in enumerate(chain):
            if chain[: depth + 1] not in shown:
                shown.add(chain[: depth + 1])
                place = str(line) if file == chain[0][0] else f"{os.path.basename(file)}:{line}"
                yield f"{_INDENT * depth}{place:>5} | {linecache.getline(file, line).strip()}"
        yield from (f"{_INDENT * max(len(chain), 1)}- {text}" for text in found)
