"""`explain`: what the compiler makes of a kernel, why, and what that should cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.core.errors import TileError, TileUnsupportedFeatureError
from tilewright.core.target import WARP_THREADS, Target
from tilewright.core.tracebacks import hiding_our_frames
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import estimating, explain_text, pipeline
from tilewright.runtime.arguments import Binding, bind
from tilewright.runtime.arrays import with_examples
from tilewright.runtime.explain_text import section
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.prepared import checked_grid
from tilewright.runtime.tracing import Tuned
from tilewright.thread.kernel import Decision
from tilewright.tile.function import Function
from tilewright.tile.text import format_function

if TYPE_CHECKING:
    from tilewright.backends.cuda.compiler import Stages
    from tilewright.gpu.estimate.launch import Launch
    from tilewright.gpu.estimate.report import Contents, Estimate

LARGEST_CALL_FRAME = 256
"""Bytes of stack that calls may need: a print passes 32 numbers. More holds tiles, which ptxas counts as no spills."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """A kernel at each stage of compilation, and the resources that it needs. It prints as a report.

    `spill_bytes` counts what ptxas spills, or the tiles that lie in local memory from the start, if those are more.
    Without NVRTC, `ptx` is empty, and `registers` and `spill_bytes` are estimates.
    """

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
    estimate: "Estimate | None" = None
    """Of a tile kernel whose grid is known."""
    _constants: tuple[str, ...] = ()
    _contents: "Contents | None" = None
    _cubin: bytes = b""

    @cached_property
    def sass(self) -> str:
        """The machine code. It is empty unless NVRTC and NVIDIA's `nvdisasm` are installed."""
        from tilewright.backends.cuda import disassembly

        return disassembly.sass(self._cubin)

    @property
    def blocks_per_multiprocessor(self) -> int:
        return min(self._limits().values())

    @property
    def occupancy(self) -> float:
        """The share of a multiprocessor's warps that this kernel can keep resident."""
        return self.blocks_per_multiprocessor * self._warps / Target.parse(self.gpu_code).architecture.resident_warps

    @property
    def _warps(self) -> int:
        return -(-self.threads // WARP_THREADS)

    def _limits(self) -> dict[str, int]:
        from tilewright.gpu.estimate.residency import room_for_blocks

        return room_for_blocks(Target.parse(self.gpu_code), self._warps, self.registers, self.shared_bytes)

    def __repr__(self) -> str:
        from tilewright.backends.cuda.disassembly import spilling_lines

        lines = [*self._summary(), *section("Arrays", self._arrays)]
        lines += section("Constants", [", ".join(self._constants)] * bool(self._constants))
        if self._contents:
            lines += explain_text.contents(self._contents, spilling_lines(self.sass) if self.spill_bytes else {})
        costs = explain_text.costs(self.estimate) if self.estimate else []
        lines += explain_text.by_line([*self.decisions, *costs])
        if self.estimate:
            lines += explain_text.times(self.estimate)
            lines += section("Advice", [f"- {text}" for text in explain_text.remarks(self.estimate.advice)])
        return "\n".join(lines)

    def _summary(self) -> list[str]:
        blocks = self.blocks_per_multiprocessor
        limit = " and ".join(name for name, room in self._limits().items() if room == blocks)
        spills = f"{self.spill_bytes} bytes spilled" if self.spill_bytes else "no spills"
        return [
            f"{self.name}, for {self.gpu_code}",
            f"  block          {self.threads} threads{self._launch_shape}",
            f"  registers      {self.registers} a thread, {spills}{'' if self.ptx else ' (estimated without NVRTC)'}",
            f"  shared memory  {self.shared_bytes:,} bytes",
            f"  occupancy      {self.occupancy:.0%}: {blocks} block{'s' * (blocks != 1)} a multiprocessor, "
            f"limited by {limit}",
        ]


@hiding_our_frames
def explain(
    kernel: Kernel | Tuned, args: Arguments, gpu_code: str | None = None, *, grid: Sequence[int] | None = None
) -> Explanation:
    """Compiles a kernel for a GPU without running it. This needs no GPU, and all but `ptx` and `sass` need no NVRTC.

    `args` are examples, and may be host arrays or meta tensors: their types, alignment and constants decide the code.
    An autotuned kernel is shown in the configuration that is known to win, or else in the first that compiles;
    with `measure`, that is the estimate's first choice.
    `gpu_code`, such as "sm_80", is by default `TILEWRIGHT_ARCH`, else the arrays' GPU, else "sm_90".
    Print the result for a report, or read its `tile_ir`, `gpu_ir`, `thread_ir`, `cuda`, `ptx` and `sass`.

    With a `grid`, or an autotuned kernel's own, there is an `estimate` too: the launch's `microseconds`, the resource
    that is its `bound`, and `advice`.

    >>> @ct.kernel
    ... def copy(x, out):
    ...     ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 1024))
    >>> report = ct.explain(copy, (np.empty(1 << 24), np.empty(1 << 24)), gpu_code="sm_80", grid=(1 << 14,))
    >>> report.spill_bytes, ".target sm_80" in report.ptx, report.estimate.bound
    (0, True, 'memory')
    """
    args = with_examples(args)
    if isinstance(kernel, Tuned):
        return _explain_tuned(kernel, args, gpu_code, grid)
    blocks = None if grid is None else checked_grid(grid)
    binding = bind(kernel, args)
    target = estimating.target_for(binding, gpu_code)
    return explain_binding(kernel, binding, target, blocks and estimating.launch_of(binding, blocks, target))


def _explain_tuned(tuned: Tuned, args: Arguments, gpu_code: str | None, grid: Sequence[int] | None) -> Explanation:
    calls, winner = tuned._calls(args), tuned._known_winner(args)
    numbers: Sequence[int]
    if winner is not None:
        numbers, standing = [winner], "which won the search"
    elif promising := tuned._promising(args):
        numbers, standing = promising, "the estimate's first choice, as none has won yet"
    else:
        numbers, standing = tuned._remaining(args), "the first that compiles, as none has won yet"
    errors = []
    for number in numbers:
        call = calls[number]
        try:
            report = explain(call.function, call.args, gpu_code, grid=tuned._grid_of(call) if grid is None else grid)
        except TileError as error:
            errors.append(error)
        else:
            note = Decision(None, f"autotuned: this is the configuration {call.config}, {standing}")
            return replace(report, decisions=(note, *report.decisions))
    raise errors[0]


def explain_binding(function: Kernel, binding: Binding, target: Target, launch: "Launch | None" = None) -> Explanation:
    from tilewright.gpu.estimate import report
    from tilewright.gpu.ir.text import format_module
    from tilewright.thread.text import format_kernel

    ir, stages = Deadline(function.__name__).run(_stages, function, binding, target)
    lowered, compiled, module = stages.kernel, stages.compiled, stages.module
    held = report.contents(module) if module else None
    registers, spill_bytes = compiled.registers, compiled.spill_bytes
    if held and not compiled.ptx:
        registers, spill_bytes = held.launch_registers, held.spill_bytes
    elif held and compiled.stack_bytes > LARGEST_CALL_FRAME:
        spill_bytes = max(spill_bytes, compiled.stack_bytes)
    traits = {
        f"in clusters of {lowered.cluster}": lowered.cluster > 1,
        "persistent": lowered.persistent,
        "cooperative": lowered.cooperative,
    }
    return Explanation(
        name=function.__name__,
        gpu_code=target.name,
        tile_ir=format_function(ir) if ir else "",
        gpu_ir=format_module(module) if module else "",
        thread_ir=format_kernel(lowered),
        cuda=stages.cuda,
        ptx=compiled.ptx,
        threads=lowered.threads,
        registers=registers,
        shared_bytes=lowered.shared_bytes,
        spill_bytes=spill_bytes,
        decisions=(*lowered.decisions, *(Decision(None, f"ptxas: {text}") for text in compiled.diagnostics)),
        estimate=report.estimate(module, launch) if module and launch else None,
        _launch_shape="".join(f", {trait}" for trait, holds in traits.items() if holds),
        _arrays=tuple(explain_text.arrays(binding)),
        _constants=tuple(explain_text.constants(function._parameters.names, binding.specs)),
        _contents=held,
        _cubin=compiled.cubin,
    )


def _stages(function: Kernel, binding: Binding, target: Target) -> "tuple[Function | None, Stages]":
    """Without NVRTC, a tile kernel's stages end at its CUDA."""
    from tilewright.backends.cuda import compiler, nvrtc, source

    language = pipeline.compiler_of(function)
    try:
        nvrtc.version()
    except TileUnsupportedFeatureError:
        if isinstance(language, pipeline.TileCompiler):
            ir, lowered = estimating.lowered(function, binding, target)
            nothing = nvrtc.Compiled(b"", "", "")
            return ir, compiler.Stages(
                lowered.kernel, source.emit(lowered.kernel), nothing, frozenset(), lowered.module
            )
    return language.stages(binding.specs, target)
