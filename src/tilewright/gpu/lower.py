"""From a function in the tile IR to a kernel in the thread IR."""

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.gpu.assembly import Assembly
from tilewright.gpu.plan import Plan
from tilewright.gpu.rewrites import rewrite
from tilewright.gpu.streams import load_late
from tilewright.ir.passes import fold, merge_common, remove_dead
from tilewright.thread.kernel import Kernel
from tilewright.tile.function import Function
from tilewright.tile.passes.padding import remove_sides

OPTIMISATIONS = {
    "vectors": "accesses of up to 16 bytes",
    "halving": "a block whose tiles overflow the registers, run in parts",
    "unrolling": "short loops over small tiles, written out",
    "thinning": "a loop of products over deep tiles, in more trips over shallower ones",
    "sentinels": "an index that is replaced to put it outside the array, as a mask",
    "prefetch": "asking L2 for the tile that the next trip or a later block will load",
    "wgmma": "products by warpgroups, instead of mma.sync",
    "pipeline": "a producer warpgroup that loads ahead, into rings in shared memory",
    "tma": "loads and stores by TMA",
    "row_streams": "a row that each trip repeats across an operand, loaded ahead too",
    "tma_stores": "stores by TMA",
    "in_flight": "a wgmma that overlaps the next trip of its loop",
    "own_rings": "with `in_flight`, separate buffers for the operands that a trip reads one after another",
    "late_folds": "a row's sum finished while the next product runs",
    "pingpong": "two warpgroups taking turns at the tensor cores",
    "persistence": "resident blocks that run many of the grid's blocks",
    "multicast": "pairs of blocks sharing their loads",
    "longest_first": "blocks with more trips starting first",
}
"""What `disabled` may name."""

RETREATS = ("tma_stores", "in_flight", "own_rings", "pipeline", "wgmma")
"""What is given up, step by step, until a kernel fits in shared memory."""


def lower(function: Function, target: Target, disabled: frozenset[str] = frozenset(), cramped: bool = False) -> Kernel:
    """If `cramped`, ptxas found too few registers for this function, whatever the estimates say."""
    function = remove_sides(function)
    first = Plan(target, disabled)
    survey = rewrite(function, first, cramped)
    for retreat in (RETREATS[:count] for count in range(len(RETREATS) + 1)):
        plan = Plan(target, disabled.union(retreat), decisions=list(first.decisions))
        if retreat:
            plan.explain(None, f"without {', '.join(retreat)}: shared memory is too small")
        if retreat[-1:] == ("own_rings",):
            survey = load_late(survey)
        assembly = Assembly(survey, plan)
        if (needed := assembly.kernel.shared_bytes) <= target.shared_bytes:
            kernel = _trade(assembly, first).kernel
            for tidy in (fold, merge_common, remove_dead):
                tidy(kernel.body)
            return kernel
    message = f"the kernel needs {needed} bytes of shared memory; {target.name} has {target.shared_bytes}"
    raise TileUnsupportedFeatureError(message, function.loc)


def _trade(assembly: Assembly, first: Plan) -> Assembly:
    """Gives up an optimisation if the shared memory that it takes is worth more."""
    if assembly.idles:
        name, gain = "in_flight", "a second block fits and works in this one's pauses"
    elif assembly.starves:
        name, gain = "tma_stores", "a third stage fits"
    else:
        return assembly
    leaner = Plan(first.target, assembly.plan.disabled | {name}, decisions=list(first.decisions))
    leaner.explain(None, f"without {name}, so that {gain}")
    choices = assembly, Assembly(assembly.survey, leaner)
    return max(choices, key=lambda each: (each.kernel.min_blocks, not each.starves))
