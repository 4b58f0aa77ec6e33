"""A kernel, compiled once more with probes. That code is kept in memory only, and apart from the kernel's own."""

from dataclasses import dataclass, replace

from tilewright.backends.cuda import compiler
from tilewright.core.errors import located
from tilewright.core.target import WARP_THREADS, Target
from tilewright.gpu.compile import Lowered
from tilewright.gpu.emit import emit
from tilewright.gpu.estimate.residency import room_for_blocks
from tilewright.gpu.options import Options
from tilewright.gpu.passes.insert_probes import Manner, Probes, insert_probes
from tilewright.tile.function import Function

MANNERS = [Manner(is_coarse, has_plain_copy) for has_plain_copy in (True, False) for is_coarse in (False, True)]
HARMLESS_SPILL = 16
"""Bytes: the probes' own cursor and a few counters, which stay in L1."""


@dataclass(frozen=True)
class Probed:
    plain: Lowered
    """What runs when nobody profiles."""
    lowered: Lowered
    probes: Probes
    stages: compiler.Stages | None = None
    """For a GPU."""
    notes: tuple[str, ...] = ()
    """How else than by their own instructions the probes disturb the kernel."""


def for_simulator(function: Function, target: Target, options: Options) -> Probed:
    return _with_probes(compiler.shipping(function, target, options), MANNERS[0])


def for_gpu(function: Function, target: Target, options: Options, is_one_wave: bool) -> Probed:
    """Takes the first of the `MANNERS` that spills little, or else the one that spills least.

    A launch of one wave lasts as long as the blocks that record, so a plain copy would gain it nothing.
    """
    plain = compiler.compile_stages(function, target, options)
    assert plain.module is not None
    bearable = compiler.spilled(plain) + compiler.BEARABLE_SPILL
    tried = []
    for manner in (each for each in MANNERS if not (is_one_wave and each.has_plain_copy)):
        probed = _with_probes(Lowered(plain.module, plain.kernel), manner)
        tried.append((manner, probed, compiler.compile_lowered(probed.lowered, options)))
        if compiler.spilled(tried[-1][2]) <= bearable:
            break
    manner, probed, stages = min(tried, key=lambda attempt: compiler.spilled(attempt[2]))

    if _resident(stages) < _resident(plain):  # ptxas may be able to do with fewer registers than it took
        capped = replace(probed.lowered, kernel=replace(stages.kernel, min_blocks=_resident(plain)))
        if compiler.spilled(tighter := compiler.compile_lowered(capped, options)) <= bearable:
            stages = tighter
    notes = ["registers are short, so loads and stores were timed together with their arithmetic"] * manner.is_coarse
    return replace(probed, stages=stages, notes=(*notes, *_disturbances(plain, stages)))


def _with_probes(plain: Lowered, manner: Manner) -> Probed:
    module = replace(plain.module, body=plain.module.body.clone({}))
    with located(module.loc):
        probes = insert_probes(module, manner)
        return Probed(plain, Lowered(module, emit(module, [])), probes)


def _disturbances(plain: compiler.Stages, probed: compiler.Stages) -> list[str]:
    notes = []
    if (spilled := probed.compiled.spill_bytes - plain.compiled.spill_bytes) > HARMLESS_SPILL:
        notes.append(f"the probes make a thread spill {spilled} bytes of registers")
    if len(probed.compiled.diagnostics) > len(plain.compiled.diagnostics):
        notes.append(f"with the probes, ptxas says: {probed.compiled.diagnostics[-1]}")
    if _resident(probed) < _resident(plain):
        notes.append(
            f"the probes' registers leave room for {_resident(probed)} blocks on a multiprocessor, "
            f"in place of {_resident(plain)}"
        )
    return notes


def _resident(stages: compiler.Stages) -> int:
    kernel = stages.kernel
    limits = room_for_blocks(
        kernel.target, kernel.threads // WARP_THREADS, stages.compiled.registers, kernel.shared_bytes
    )
    return min(limits.values())
