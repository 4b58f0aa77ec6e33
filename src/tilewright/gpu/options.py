"""What the lowering is told besides the kernel, and what it says back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.core.target import Feature, Target
from tilewright.ir.nodes import Op
from tilewright.thread.kernel import Decision
from tilewright.tile.function import Function

if TYPE_CHECKING:
    from tilewright.gpu.analysis.pipelining import Plan


@dataclass(frozen=True)
class Optimisation:
    what: str
    needs: Feature = Feature.NONE
    alias: str = ""  # another name that switches it off


OPTIMISATIONS = {
    "vectors": Optimisation("accesses of up to 16 bytes"),
    "aligned_gathers": Optimisation("a gather that a constant shifts, cut out of aligned ones"),
    "realigned_loads": Optimisation("rows that start at any address, cut out of aligned loads"),
    "realigned_stores": Optimisation("rows that start at any address, shifted between lanes into aligned stores"),
    "scalar_inductions": Optimisation("a loop's tile of offsets that advance together, carried as one number"),
    "contractions": Optimisation("a reduction of a function of two broadcast tiles, blocked as a matmul is"),
    "strip_mining": Optimisation("a block whose tiles overflow the registers, run in parts", alias="halving"),
    "cluster_tiles": Optimisation("tiles that overflow the registers, spread over a cluster", Feature.CLUSTERS),
    "strip_loops": Optimisation("tiles that would still spill, taken in strips by a loop for each level of reductions"),
    "counted_loops": Optimisation("a `while` loop that only counts, as a `for`"),
    "unrolling": Optimisation("short loops over small tiles, written out"),
    "split_k_tile": Optimisation(
        "a matmul loop over deep tiles, in more iterations over shallow ones", alias="thinning"
    ),
    "merged_k_tiles": Optimisation("a matmul loop over shallow tiles, in fewer iterations over deeper ones"),
    "sentinels": Optimisation("an index that is replaced to put it outside the array, as a mask"),
    "prefetch": Optimisation("asking L2 for the tile that the next iteration or a later block will load"),
    "register_pipeline": Optimisation("the loads of a recurrence or of a loop down columns, made ahead into registers"),
    "wgmma": Optimisation("matmuls by warpgroups, instead of mma.sync", Feature.WGMMA),
    "three_warpgroups": Optimisation("a warpgroup for each 64 of a matmul's 192 rows", Feature.WGMMA),
    "block_scaling": Optimisation("the scales of `mma_scaled`, applied by the tensor cores", Feature.BLOCK_SCALING),
    "pipeline": Optimisation("a producer warpgroup that loads ahead, into shared memory", Feature.ASYNC_COPY),
    "tma": Optimisation("loads and stores by TMA", Feature.TMA),
    "pipelined_rows": Optimisation(
        "a row that a matmul loop loads, such as of scales, loaded ahead too", alias="row_streams"
    ),
    "pipelined_tiles": Optimisation("a tile that a matmul loop loads besides its operands, loaded ahead too"),
    "epilogue_loads": Optimisation("a tile that is needed after a matmul loop, loaded during it", Feature.TMA),
    "early_atomics": Optimisation("an atomic that says which tile to load, made by the producer"),
    "handshakes": Optimisation("loads that follow an acquire, a store or a computed number, loaded ahead from there"),
    "swapped_operands": Optimisation("a matmul transposed, so that its operands suit wgmma", Feature.WGMMA),
    "transposed_chains": Optimisation("two matmuls and the arithmetic between them, transposed", Feature.WGMMA),
    "short_exponentials": Optimisation("an exponential between two matmuls, to 16 bits instead of 22"),
    "split_loads": Optimisation("an operand that is cut from a loaded tile, loaded by itself", Feature.ASYNC_COPY),
    "packed_arithmetic": Optimisation("arithmetic in 16-bit floats, where a wider type would give the same bits"),
    "packed_conversions": Optimisation("numbers of up to 8 bits, unpacked and converted two at a time"),
    "table_lookups": Optimisation("a gather from a table of up to 32 entries, by shuffles"),
    "early_loads": Optimisation("scales of packed weights that no pipeline brings, loaded an iteration early"),
    "packed_reads": Optimisation("a packed operand read in words, with its rows dealt out to suit", Feature.ASYNC_COPY),
    "deferred_reductions": Optimisation("a loop's reduction across threads, made once after the loop"),
    "tma_stores": Optimisation("stores by TMA", Feature.TMA),
    "tma_reductions": Optimisation("atomics on a whole tile, as reductions by TMA", Feature.TMA),
    "vector_atomics": Optimisation("atomic sums of up to 16 bytes", Feature.VECTOR_ATOMICS),
    "in_flight": Optimisation("a wgmma that overlaps the next iteration of its loop", Feature.WGMMA),
    "sunk_loads": Optimisation("a loop's loads, moved into the branch that multiplies them"),
    "reciprocals": Optimisation("a pipelined loop's division by an unchanging number, as a multiplication"),
    "own_stages": Optimisation("with `in_flight`, a pipeline for each operand of an iteration", alias="own_rings"),
    "reused_buffers": Optimisation("shared memory for computed operands, reused along a chain", Feature.WGMMA),
    "late_reductions": Optimisation("a row's sum finished while the next matmul runs", Feature.WGMMA, "late_folds"),
    "late_operands": Optimisation("a left operand prepared while the wgmma on the one before runs", Feature.WGMMA),
    "matmul_order": Optimisation("a loop's matmuls, reordered to overlap the arithmetic between them", Feature.WGMMA),
    "pingpong": Optimisation("warpgroups taking turns at the tensor cores", Feature.WGMMA),
    "staggered_epilogues": Optimisation("one warpgroup's epilogue beside the other's matmuls", Feature.WGMMA),
    "persistence": Optimisation("resident blocks that run many of the grid's blocks"),
    "multicast": Optimisation("pairs of blocks sharing their loads", Feature.MULTICAST),
    "grouped_blocks": Optimisation("blocks that stream the same tiles, run at the same time"),
    "longest_first": Optimisation("blocks with more iterations starting first"),
}
"""What TILEWRIGHT_DISABLE may name."""

NAMES = frozenset(name for key, each in OPTIMISATIONS.items() for name in (key, each.alias) if name)

STATIC_SHARED_BYTES = 48 * 1024  # the most that a kernel may declare itself, except for sm_90a


@dataclass(frozen=True)
class Options:
    disabled: frozenset[str] = frozenset()
    """The optimisations that the user switched off."""
    has_launcher: bool = True
    """Whether our launcher starts the kernel. Only it forms clusters, and asks for shared memory."""
    arrays_suit_tma: bool = True
    """False for the variant that runs when a launch's arrays cannot be encoded as tensor maps."""
    lists_suit_tma: bool = True
    """False where the arrays of a list differ in their strides, and for an exported launcher, which cannot tell."""
    spilled: bool = False
    """Whether ptxas ran out of registers for the first attempt, whatever the estimates said."""
    most_blocks: int | None = None
    """On a multiprocessor, if ptxas ran out of registers with more."""
    hinted_warps_spilled: bool = False
    """Whether ptxas ran out of registers with the warps that `num_worker_warps` asked for."""
    refused: bool = False
    """Whether ptxas refused the first attempt altogether."""
    needs_all_rows: bool = False
    """Whether the first attempt, on three warpgroups, left elements to a fourth."""

    needs_residency: bool = False
    """Whether the first attempt left room for too few blocks, which may be waiting for each other."""

    def obstacle(self, name: str) -> str | None:
        """Why an optimisation may not be used, whatever the kernel and the target."""
        if not self.disabled.isdisjoint((name, OPTIMISATIONS[name].alias)):
            return "it is switched off"
        if not self.has_launcher and name in ("multicast", "cluster_tiles"):
            return "an exported kernel is launched without the host code that this needs"
        if not self.arrays_suit_tma and name == "tma":
            return "an array of this launch cannot be described by a tensor map"
        if self.needs_all_rows and name == "three_warpgroups":
            return "a tile that follows the accumulator's layout needs rows that only a fourth would hold"
        if self.needs_residency and name == "pipeline":
            return "blocks may wait for each other, and fewer would be resident; an `occupancy` hint can ask for fewer"
        if self.refused and name in ("wgmma", "pipeline"):
            return "ptxas refused the code that had it"
        return None


@dataclass
class Context:
    """What every pass gets beside the program: the target, the options, and the report that `ct.explain` prints."""

    target: Target
    options: Options = field(default_factory=Options)
    decisions: list[Decision] = field(default_factory=list)
    plan: "Plan | None" = None
    """What `configure` has chosen to pipeline. It names operations, which stay in place until `pipeline_loads`."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that the kernel may use."""
        if self.options.has_launcher or self.target.has(Feature.WGMMA):
            return self.target.shared_bytes
        return STATIC_SHARED_BYTES

    def obstacle(self, name: str) -> str | None:
        """Why an optimisation may not be used, whatever the kernel."""
        if not self.target.has(OPTIMISATIONS[name].needs):
            return f"the {self.target.name} path does not have it"
        return self.options.obstacle(name)

    def allows(self, name: str, where: Op | Function | None) -> bool:
        """Whether an optimisation that suits `where` may be used. If the options forbid it, the report says so."""
        if self.target.has(OPTIMISATIONS[name].needs) and (reason := self.options.obstacle(name)):
            self.explain(where, f"no `{name}`: {reason}")
        return self.obstacle(name) is None

    def explain(self, where: Op | Function | None, text: str) -> None:
        """Adds to the report: at an operation's line, at the kernel's first line, or for the kernel as a whole."""
        decision = Decision(where.loc if where else None, text)
        if decision not in self.decisions:
            self.decisions.append(decision)

    def retract(self, where: Op, text: str) -> None:
        """Takes from the report what a later pass has undone."""
        if (decision := Decision(where.loc, text)) in self.decisions:
            self.decisions.remove(decision)
