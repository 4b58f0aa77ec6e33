"""A kernel that `tileiras` compiled. It is loaded and launched as the CUDA back end's kernels are."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.backends.cuda import driver, executable
from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.launcher import Launcher
from tilewright.backends.tileir import assembler
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError, located
from tilewright.core.signature import ArraySpec, ListSpec, Size
from tilewright.core.target import Target
from tilewright.jobs.deadline import Deadline
from tilewright.tile.function import Function
from tilewright.tile.ops import Scan

_PORTABLE_CLUSTER = 8


class Executable(executable.Executable):
    def _launcher(self) -> Launcher:
        target, device = self.binary.target, driver.device()
        if target.imitated or target.capability // 10 != device.target.capability // 10:
            raise TileUnsupportedFeatureError(
                f"tileiras's code for {target.name} does not run on {device.name}; unset TILEWRIGHT_ARCH"
            )
        return super()._launcher()

    def _variant(self, function: Function, arrays_suit_tma: bool = True, lists_suit_tma: bool = True) -> "Executable":
        return Executable(Deadline(function.name).run(compile_binary, function, self.binary.target), lambda: function)


def compile_binary(function: Function, target: Target) -> Binary:
    """The cubin fixes its own threads, shared memory and clusters, and is launched as blocks of one thread."""
    symbol = re.sub(r"^[0-9]|[^A-Za-z0-9]", "_", function.name) + "_kernel"
    hints = replace(function.hints, num_ctas=min(function.hints.num_ctas or 0, _PORTABLE_CLUSTER) or None)
    with located(function.loc):
        cubin = compile_cubin(
            [replace(function, name=symbol, hints=hints)], target, {symbol: backward_parameters(function)}
        )
    return Binary(
        name=function.name,
        symbol=symbol,
        target=target,
        toolkit=assembler.release(),
        disabled=frozenset(),
        cubin=cubin,
        ptx=b"",
        arguments=tuple(arg.dtype for arg in function.body.args),
        tensor_maps=(),
        threads=1,
        shared_bytes=0,
        cluster=1,
        persistent=False,
        cooperative=False,
    )


def compile_cubin(
    functions: Sequence[Function], target: Target, backward: Mapping[str, Collection[str]], debug: bool = False
) -> bytes:
    from tilewright.backends.tileir.scans import without_scans  # a start from the disk cache needs neither
    from tilewright.backends.tileir.writer import write

    def attempt(functions: Sequence[Function]) -> bytes:
        bytecode = write(functions, assembler.bytecode_version(), target, backward=backward)
        return assembler.assemble(bytecode, target, min(each.hints.opt_level for each in functions), debug)

    try:
        return attempt(functions)
    except TileCompilerExecutionError:
        if not any(isinstance(op, Scan) for each in functions for op in each.body.walk()):
            raise
    return attempt([without_scans(each) for each in functions])


def backward_parameters(function: Function) -> list[str]:
    """The arrays that may have a negative stride, since a launch states nothing about such a one."""
    arrays = {p.name: p.spec.element if isinstance(p.spec, ListSpec) else p.spec for p in function.parameters}
    return [name for name, spec in arrays.items() if isinstance(spec, ArraySpec) and Size() in spec.strides]
