"""From the tile IR to machine code, which needs no GPU."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.backends.cuda import nvrtc, source
from tilewright.backends.cuda.binary import Binary
from tilewright.core import settings
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError, located
from tilewright.core.target import Target
from tilewright.gpu.compile import Lowered, lower
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Options
from tilewright.thread.kernel import Decision, Kernel
from tilewright.tile.function import Function

BEARABLE_SPILL = 128
"""Bytes. So little is addresses and counters outside the inner loop, which smaller tiles would not win back."""
SERIALISATION = 1024
"""What it counts as, in spilled bytes, if ptxas serialised wgmmas for want of registers."""


@dataclass(frozen=True)
class Stages:
    """Every form that a kernel takes on its way. A SIMT kernel has no `module`."""

    kernel: Kernel
    cuda: str
    compiled: nvrtc.Compiled
    disabled: frozenset[str]
    module: Module | None = None

    def binary(self) -> Binary:
        kernel = self.kernel
        return Binary(
            name=kernel.name,
            symbol=source.symbol(kernel),
            target=kernel.target,
            toolkit=nvrtc.version(),
            disabled=self.disabled,
            cubin=self.compiled.cubin,
            ptx=self.compiled.ptx.encode(),
            arguments=tuple(arg.dtype for arg in kernel.body.args),
            tensor_maps=tuple(kernel.tensor_maps),
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            cluster=kernel.cluster,
            persistent=kernel.persistent,
            cooperative=kernel.cooperative,
            parts=kernel.parts,
        )


def compile_stages(function: Function, target: Target, options: Options | None = None) -> Stages:
    """Only ptxas knows for sure whether the registers suffice, so a kernel near the limit may take more tries."""
    options = options or Options(settings.current().disabled)
    return _settled(function, options, lower(function, target, options))


def shipping(function: Function, target: Target, options: Options) -> Lowered:
    """The IR that `compile_stages` ends with, for the simulator. It asks NVRTC only where that could matter."""
    first = lower(function, target, options)
    if not first.is_near_register_limit or not _has_nvrtc(target):
        return first
    settled = _settled(function, options, first)
    assert settled.module is not None
    return Lowered(settled.module, settled.kernel)


def _settled(function: Function, options: Options, first: Lowered) -> Stages:
    target = first.kernel.target
    try:
        tried = [compile_lowered(first, options)]
    except TileCompilerExecutionError as refusal:
        reason = next((line for line in refusal.message.splitlines() if "ptxas" in line), None)
        if reason is None or not (first.module.config.wgmma or first.module.config.pipelined):
            raise
        stages = compile_stages(function, target, replace(options, refused=True))
        text = f"compiled without wgmma and pipelining, since the faster code was refused: {reason}"
        stages.kernel.decisions.append(Decision(function.loc, text))
        warnings.warn(f"kernel {function.name} was {text}", RuntimeWarning, stacklevel=2)
        return stages

    if first.is_near_register_limit and first.module.config.has_hinted_warps and spilled(tried[0]) > BEARABLE_SPILL:
        return compile_stages(function, target, replace(options, hinted_warps_spilled=True))
    for retry in _retries(first, options):
        if spilled(tried[-1]) <= BEARABLE_SPILL:
            break
        lowered = lower(function, target, retry)
        if lowered.module.config != first.module.config:
            tried.append(compile_lowered(lowered, options))
    return min(tried, key=spilled)


def _retries(first: Lowered, options: Options) -> Iterator[Options]:
    """What to try in turn while a kernel spills: fewer blocks on a multiprocessor, and then smaller tiles."""
    if not first.is_near_register_limit:
        return
    config = first.module.config
    if config.pipelined and config.occupancy > 1 and not first.module.hints.occupancy:
        yield replace(options, most_blocks=config.occupancy - 1)
    yield replace(options, spilled=True)


def compile_lowered(lowered: Lowered, options: Options) -> Stages:
    kernel = lowered.kernel
    with located(lowered.module.loc):
        cuda = source.emit(kernel, watchdog=settings.current().watchdog)
        return Stages(kernel, cuda, nvrtc.compile(cuda, kernel.target), options.disabled, lowered.module)


def spilled(stages: Stages) -> int:
    """The bytes that a thread spills."""
    is_serialised = any("insufficient register" in line for line in stages.compiled.diagnostics)
    return stages.compiled.spill_bytes + (SERIALISATION if is_serialised else 0)


def _has_nvrtc(target: Target) -> bool:
    try:
        return target.capability in nvrtc.capabilities()
    except TileUnsupportedFeatureError:
        return False
