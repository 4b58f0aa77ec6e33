"""From the tile IR to machine code, which needs no GPU."""

import warnings
from dataclasses import dataclass

from tilewright.backends.cuda import nvrtc, source
from tilewright.backends.cuda.binary import Binary
from tilewright.core import settings
from tilewright.core.errors import TileCompilerExecutionError, located
from tilewright.core.target import Target
from tilewright.gpu.lower import lower
from tilewright.thread.kernel import Decision, Kernel
from tilewright.tile.function import Function

_DEMANDING = frozenset({"wgmma", "pipeline"})  # what ptxas may find too few registers for
_BEARABLE_SPILL = 128  # bytes


@dataclass(frozen=True)
class Stages:
    """Every form that a kernel takes on its way."""

    kernel: Kernel
    cuda: str
    compiled: nvrtc.Compiled
    disabled: frozenset[str]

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


def compile_stages(function: Function, target: Target, disabled: frozenset[str] | None = None) -> Stages:
    """If ptxas refuses the code, plainer code takes its place, with a warning."""
    disabled = settings.current().disabled if disabled is None else disabled
    try:
        return _attempt(function, target, disabled)
    except TileCompilerExecutionError as refusal:
        if disabled >= _DEMANDING or "ptxas" not in refusal.message:
            raise
        reason = next((line for line in refusal.message.splitlines() if "ptxas" in line), "")
    stages = _attempt(function, target, disabled | _DEMANDING)
    text = f"compiled without wgmma and pipelining, since the faster code was refused: {reason}"
    stages.kernel.decisions.append(Decision(function.loc, text))
    warnings.warn(f"kernel {function.name} was {text}", RuntimeWarning, stacklevel=2)
    return stages


def _attempt(function: Function, target: Target, disabled: frozenset[str]) -> Stages:
    """Only ptxas knows whether the registers suffice. If they do not, smaller parts may do better."""

    def printed(cramped: bool) -> tuple[Kernel, str]:
        kernel = lower(function.clone(), target, disabled, cramped)
        return kernel, source.emit(kernel, watchdog=settings.current().watchdog)

    with located(function.loc):
        kernel, cuda = printed(cramped=False)
        tried = [Stages(kernel, cuda, nvrtc.compile(cuda, target), disabled)]
        if _strain(tried[0]) > _BEARABLE_SPILL:
            kernel, cuda = printed(cramped=True)
            if cuda != tried[0].cuda:
                tried.append(Stages(kernel, cuda, nvrtc.compile(cuda, target), disabled))
        return min(tried, key=_strain)


def _strain(stages: Stages) -> int:
    """The bytes that a thread spills. Wgmmas that were serialised for want of registers count as a great many."""
    serialised = any("insufficient register" in line for line in stages.compiled.diagnostics)
    return stages.compiled.spill_bytes + 1024 * serialised
