"""Kernels that take only the documented parameters, and that state their own threads and shared memory."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda import nvrtc
from tilewright.backends.cuda.source import emit
from tilewright.backends.cuda.source.device_maps import can_describe_arrays
from tilewright.backends.cuda.source.simt import foreign_sources
from tilewright.core import VERSION, settings
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.target import Feature, Target
from tilewright.gpu.compile import lower
from tilewright.gpu.options import Options
from tilewright.ir.nodes import Block
from tilewright.thread.kernel import Kernel
from tilewright.tile.function import Function

EXPORT_VERSION = 1
_ADVICE = 'The format "c" has no such limit.'
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl const const_cast constexpr
    continue decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename union unsigned using virtual void volatile while
    xor xor_eq
""".split()  # noqa: SIM905


def banner(what: str) -> str:
    return f"// {what}. Tilewright {VERSION}, export format {EXPORT_VERSION}.\n"


def check_symbol(symbol: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", symbol) or symbol in _KEYWORDS:
        raise ValueError(f"the symbol {symbol!r} is not a C identifier; give the signature another")


def source(functions: Sequence[Function], target: Target, directives: bool) -> str:
    """Each kernel has its helpers in a namespace of its own, so files of them can be linked together."""
    for function in functions:
        check_symbol(function.name)
    kernels = [_lowered(function, target) for function in functions]
    parts = [banner(f"CUDA C++ for {nvrtc.architecture(target)}") + _users_code(kernels)]
    for kernel in kernels:
        code = emit(kernel, directives=directives, exported=True).removeprefix(foreign_sources(kernel))
        parts.append(f"namespace tilewright_{kernel.name} {{\n\n{code}\n}}\n")
    return "\n".join(parts)


def _users_code(kernels: Sequence[Kernel]) -> str:
    """The CUDA C++ that any of the kernels calls, which must stand once, and outside the namespaces."""
    everything = Block()
    everything.ops += [op for kernel in kernels for op in kernel.body.ops]
    return foreign_sources(replace(kernels[0], body=everything))


def compiled(functions: Sequence[Function], target: Target) -> nvrtc.Compiled:
    try:
        return nvrtc.compile(source(functions, target, directives=True), target)
    except TileCompilerExecutionError as error:
        for name in (function.name for function in functions):
            if re.search(rf'incompatible with .*\b{name}\b|"{name}" has already|macro "{name}"', error.message):
                raise ValueError(f"the symbol {name!r} is taken in CUDA C++; give the signature another") from None
        raise


def _lowered(function: Function, target: Target) -> Kernel:
    disabled = settings.current().disabled
    if not target.has(Feature.WGMMA):  # the code is for several cards, whose maps and resident blocks may differ
        disabled |= {"tma", "persistence"}
    options = Options(disabled, has_launcher=False, arrays_suit_tma=can_describe_arrays(function))
    try:
        kernel = lower(function, target, options).kernel
    except TileUnsupportedFeatureError as error:
        if "shared memory" in error.message and not target.has(Feature.WGMMA):
            error.add_note(f"That is how much a kernel for {target.name} can declare itself. {_ADVICE}")
        raise
    if kernel.cooperative:
        raise TileUnsupportedFeatureError(
            f"a barrier over the grid needs a cooperative launch. {_ADVICE}", function.loc
        )
    return kernel
