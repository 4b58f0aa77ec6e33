"""The choices that shape a whole kernel: its threads, and how each product uses them."""

from dataclasses import dataclass, field

from tilewright.core.target import Target
from tilewright.gpu.survey import Survey, origin
from tilewright.gpu.tiling import Tiling, Unit, suits_wgmma
from tilewright.ir.arith import Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Handle
from tilewright.layout.linear import log2
from tilewright.thread.kernel import Decision, TensorMap
from tilewright.tile import foreign, ops

REGISTER_FILE = 65536
BOOKKEEPING = 32  # registers for addresses, counters and temporaries


@dataclass
class Plan:
    """What is common to the teams of a kernel."""

    target: Target
    disabled: frozenset[str]
    tensor_maps: list[TensorMap] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def allows(self, optimisation: str) -> bool:
        return optimisation not in self.disabled

    def explain(self, op: Op | None, text: str) -> None:
        decision = Decision(op.loc if op else None, text)
        if decision not in self.decisions:
            self.decisions.append(decision)

    def tensor_map(self, description: TensorMap) -> int:
        if description not in self.tensor_maps:
            self.tensor_maps.append(description)
        return self.tensor_maps.index(description)


@dataclass(frozen=True)
class Crew:
    """The threads that compute."""

    threads: int
    registers: int  # an estimate of what each needs
    tilings: dict[Op, Tiling]

    @property
    def uses_wgmma(self) -> bool:
        return any(tiling.unit is Unit.WGMMA for tiling in self.tilings.values())


def overflows(survey: Survey) -> bool:
    """Whether the tiles leave too few registers for anything else, or without products, for a second block."""
    blocks = 1 if survey.mmas else resident_blocks(survey) or 4
    return _peak_words(survey, survey.function.body, set()) > min(REGISTER_FILE // blocks, 256 * 200)


def is_lighter(halved: Survey, whole: Survey) -> bool:
    """Whether halving has helped. What it leaves whole is done again for each half, and still needs its registers."""
    if whole.mmas:
        return _peak_words(halved, halved.function.body, set()) < _peak_words(whole, whole.function.body, set())
    return _largest_tile(halved) < _largest_tile(whole)


def _largest_tile(survey: Survey) -> int:
    tiles = (result for op in survey.ops for result in op.results if not isinstance(result.type, Handle))
    return max((tile.size for tile in tiles), default=1)


def resident_blocks(survey: Survey) -> int | None:
    """How many blocks share a multiprocessor, in a kernel whose small grid strides over the work."""
    varying = survey.downstream({op.result for op in survey.ops if isinstance(op, ops.BlockId)})
    loops = (op for op in survey.function.body.walk() if isinstance(op, For))
    strides = any(op.start in varying and op.stop not in varying and constant_of(op.step) != 1 for op in loops)
    return survey.function.hints.occupancy or 1 if strides else None


def choose_crew(survey: Survey, plan: Plan) -> Crew:
    live = _peak_words(survey, survey.function.body, set())
    wgmma = plan.target.has_hopper and plan.allows("wgmma") and any(map(suits_wgmma, survey.mmas))
    if survey.mmas:
        rows = max(op.acc.shape[-2] for op in survey.mmas)
        threads = 256 if live > 128 * (136 if wgmma else 80) or (wgmma and rows >= 128) else 128
        if live > 256 * 240:  # more than the registers hold: it spills whatever we do
            threads, wgmma = 512, False
    else:
        threads = _streaming_threads(survey, live)
    if fixed := foreign.required_threads(survey.function):
        threads, wgmma = fixed, wgmma and fixed in (128, 256)

    fed_by_products = survey.downstream({op.result for op in survey.mmas})
    by_rows = survey.has(ops.Reduce) or any(op.a in fed_by_products for op in survey.mmas)
    tilings: dict[Op, Tiling] = {}
    for op in survey.mmas:
        tiling = tilings[op] = Tiling.choose(op, plan.target, log2(threads), wgmma, by_rows)
        shape = "" if tiling.unit is Unit.FMA else " m{}n{}k{}".format(*tiling.instruction)
        plan.explain(op, f"{op.a.dtype} product by {tiling.unit.value}{shape}, on {threads // 32} warps")
    fragments = 48 if any(tiling.unit is not Unit.WGMMA for tiling in tilings.values()) else 0
    return Crew(threads, live // threads + fragments + BOOKKEEPING, tilings)


def _streaming_threads(survey: Survey, live: int) -> int:
    """Enough elements per thread to keep many bytes in flight, and few enough to leave room for more blocks."""
    warps, resident = survey.function.hints.num_worker_warps or 0, resident_blocks(survey)
    if warps and live <= 32 * warps * 200 and warps * (resident or 16) >= 16:  # fewer would leave memory idle
        return min(32 << log2(warps), 1024)
    largest = _largest_tile(survey)
    least = max(512 // (resident or 4), 128)
    wanted = max(min(largest // 8, least), largest // 32, live // 96, 32)
    return min(1 << log2(wanted), 512 if largest <= 512 * 64 and survey.has(ops.Reduce) else 1024)


def _peak_words(survey: Survey, block: Block, after: set[Value]) -> int:
    """The most 32-bit words that tiles occupy at once. What only tensor cores read stays in shared memory."""

    def held(op: Op) -> set[Value]:
        tiles = {origin(operand) for inner in op.walk() for operand in inner.operands() if operand.size > 1}
        return {tile for tile in tiles if tile not in survey.formulas and not only_multiplied(survey, tile)}

    live, peak = set(after), 0
    for op in reversed(block.ops):
        live -= set(op.results)
        inside = {v for inner in op.walk() for b in inner.regions() for v in b.args}
        inside |= {v for inner in op.walk() for v in inner.results}
        needed = held(op) - inside
        if isinstance(op, For | Loop):
            invariant = set().union(*map(held, op.body.ops)) - inside
            peak = max(peak, _peak_words(survey, op.body, live | invariant))
        elif not isinstance(op, ops.Reduce | ops.Scan):
            peak = max([peak, *(_peak_words(survey, region, live) for region in op.regions())])
        live |= needed
        if survey.mmas and isinstance(op, Elementwise | Cast | Select | ops.Broadcast | Constant):
            continue  # ptxas works through a chain of these a few elements at a time
        peak = max(peak, sum(tile.size * tile.dtype.bytes for tile in live) // 4)
    return peak


def only_multiplied(survey: Survey, tile: Value) -> bool:
    """Whether `tile` comes from memory and goes, at most converted, into products."""

    def multiplied(value: Value) -> bool:
        return all(
            (isinstance(op, ops.Mma) and origin(op.acc) is not value)
            or (isinstance(op, Cast) and multiplied(op.result))
            for op in survey.readers(value)
        )

    source = origin(tile.op.source) if isinstance(tile.op, Cast) else tile
    return isinstance(source.op, ops.Load | ops.Gather) and multiplied(tile)
