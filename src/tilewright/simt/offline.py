"""Compiling a SIMT kernel without launching it, and without a GPU."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import located
from tilewright.core.signature import Spec
from tilewright.core.target import Target
from tilewright.core.tracebacks import hiding_our_frames
from tilewright.jobs.deadline import Deadline
from tilewright.runtime.arguments import bind
from tilewright.runtime.choice import HOST_ARCH
from tilewright.simt.geometry import Geometry
from tilewright.simt.kernels import CompilerOptions, geometry_of, kernel
from tilewright.thread.text import format_kernel

_STAGES = ("hir", "final_ir", "ir", "mlir", "nvvm", "ptx", "timings")
_DEFAULTS = CompilerOptions()


@dataclass(frozen=True)
class CompilationResult:
    """Machine code, and the forms that led to it."""

    cubin: bytes
    symbol: str
    ptx: str
    cuda: str
    final_ir: str
    """The thread IR."""
    shared_bytes: int
    """What a launch must ask for as dynamic shared memory, without the arrays that arguments give a shape."""
    registers: int
    spill_bytes: int
    diagnostics: tuple[str, ...]
    """ptxas's complaints that it serialised wgmma, or ignored setmaxnreg."""
    seconds: float


@hiding_our_frames
def compile_simt(
    function: Any,
    signatures: Sequence[Any],
    gpu_name: str | None = None,
    arch: str | None = None,
    compute_capability: tuple[int, int] | int | None = None,
    compiler_options: CompilerOptions = _DEFAULTS,
    ctx: None = None,
    *,
    thread_count: Sequence[int] | None = None,
    block_in_cluster_count: Sequence[int] | None = None,
    **stages: bool,
) -> CompilationResult:
    """Compiles a kernel for one signature: a `KernelSignature`, or a tuple of example arguments.

    The GPU is by default the one that is present, or else sm_90. With a `thread_count`, the code is
    that of such a launch, and needs its threads and its clusters' blocks along x alone; without,
    it suits any block. Every form is kept, so `keep_ptx` and its kin change nothing; `log_ir`,
    `log_ptx` and `log_timings` print.
    """
    from tilewright.backends.cuda import nvrtc, source

    if unknown := stages.keys() - {f"{verb}_{stage}" for verb in ("keep", "log") for stage in _STAGES}:
        raise TypeError(f"compile_simt() has no option {min(unknown)!r}")
    if not isinstance(function, kernel | FunctionType):
        raise TypeError(f"compile_simt() takes a SIMT kernel or a Python function, not {function!r}")
    function = function if isinstance(function, kernel) else kernel(function)
    if compiler_options is not _DEFAULTS:
        function = function.replace_hints(**vars(compiler_options))
    if thread_count is None and block_in_cluster_count is not None:
        raise TypeError("block_in_cluster_count needs a thread_count")
    geometry = Geometry() if thread_count is None else geometry_of(function, thread_count, block_in_cluster_count, True)

    start, target = time.perf_counter(), _target(gpu_name or arch, compute_capability)
    specs, symbol = _specs(function, signatures)
    deadline = Deadline(function.__name__)
    is_example = isinstance(signatures[0], tuple | list)
    translation = deadline.run(function._to_threads, specs, geometry, target, False, is_example)
    lowered = translation.kernel
    with located(translation.signature.loc):
        text = deadline.run(source.emit, lowered, settings.current().watchdog)
        if symbol:
            text = text.replace(f"\n{source.symbol(lowered)}(", f"\n{symbol}(")
        compiled = deadline.run(nvrtc.compile, text, target)
    result = CompilationResult(
        compiled.cubin,
        symbol or source.symbol(lowered),
        compiled.ptx,
        source.emit(lowered, directives=False),
        format_kernel(lowered),
        lowered.shared_bytes,
        compiled.registers,
        compiled.spill_bytes,
        compiled.diagnostics,
        time.perf_counter() - start,
    )
    logs = {"log_ir": result.final_ir, "log_ptx": result.ptx, "log_timings": f"{result.seconds:.3f} s"}
    for log in (log for option, log in logs.items() if stages.get(option)):
        print(log, file=sys.stderr)
    return result


def _target(name: str | None, capability: tuple[int, int] | int | None) -> Target:
    if capability is not None:
        name = f"sm_{capability}" if isinstance(capability, int) else "sm_{}{}".format(*capability)
    if name is None and driver.available():
        return driver.device().code_path(settings.current().arch)
    return Target.parse((name or settings.current().arch or HOST_ARCH).replace("compute_", "sm_"))


def _specs(function: kernel, signatures: Sequence[Any]) -> tuple[tuple[Spec, ...], str | None]:
    from tilewright.compilation import KernelSignature
    from tilewright.compilation._specs import Specs

    if not isinstance(signatures, tuple | list) or len(signatures) != 1:
        raise ValueError("compile_simt() takes a list of exactly one signature")
    if isinstance(signature := signatures[0], KernelSignature):
        return Specs(function, signature.parameters).specs, signature.symbol
    return bind(function, signature).specs, None
