"""Putting a kernel together: its teams, the rings between them, and its share of a multiprocessor."""

from tilewright.core.dtypes import int32
from tilewright.gpu import rules
from tilewright.gpu.budget import Registers, deepen
from tilewright.gpu.emitter import Emitter, register_type
from tilewright.gpu.flight import Turns
from tilewright.gpu.lowering import Lowering
from tilewright.gpu.pipeline import PRODUCER_THREADS, Reader, Writer, allot
from tilewright.gpu.plan import REGISTER_FILE, Plan, choose_crew
from tilewright.gpu.schedule import Schedule
from tilewright.gpu.streams import Ring, Route, Send, find_rings, producer_function
from tilewright.gpu.survey import Survey
from tilewright.gpu.team import SharedMemory, Team
from tilewright.gpu.tiling import Tiling
from tilewright.ir.control import If, Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Type
from tilewright.thread import ops as t
from tilewright.thread.kernel import Kernel
from tilewright.tile import ops


class Assembly:
    """One attempt at a kernel: a crew that computes and, if any loads can run ahead, a producer."""

    def __init__(self, survey: Survey, plan: Plan) -> None:
        self.survey, self.plan, function = survey, plan, survey.function
        self.crew = choose_crew(survey, plan)
        self.rings = rings = find_rings(survey, plan)
        self.producer = Survey(producer_function(function, rings)) if rings else None
        self.scalar_producer = self.producer is not None and _is_scalar(self.producer, rings)
        self.schedule = Schedule.choose(survey, plan, rings, self.scalar_producer)

        self.slots = tuple(Value(Type(register_type(arg.dtype)), name=arg.name) for arg in function.body.args)
        self.grid = tuple(Value(Type(int32), name=f"grid_{axis}") for axis in "xyz" if self.schedule.persistent)
        self.b = b = Emitter(Block(self.slots + self.grid))
        b.loc = function.loc
        self.memory = SharedMemory(b.value(t.SharedBase(), int32))
        self.thread = b.special("tid.x")
        self.warp = b.shuffle("idx", b.apply("shr", self.thread, 5), b.int32(0))
        self.buffers = allot(b, survey, rings, crowded=plan.disabled >= {"own_rings", "in_flight"})
        cooperative = survey.has(ops.GridBarrier)
        self.kernel = Kernel(function.name, plan.target, b.block, self.crew.threads, cooperative=cooperative)
        self._build()

    def _build(self) -> None:
        kernel, plan, schedule = self.kernel, self.plan, self.schedule
        kernel.persistent, kernel.cluster, kernel.parts = schedule.persistent, schedule.cluster, schedule.parts
        if self.producer:
            self._specialise(self.producer)
        else:
            self._consume()
            affordable = REGISTER_FILE // (self.crew.threads * self.crew.registers)
            kernel.min_blocks = min(self.survey.function.hints.occupancy or 0, affordable, 1024 // kernel.threads)
        self.b.emit(Yield())
        kernel.shared_bytes, kernel.tensor_maps, kernel.decisions = (self.memory.used, plan.tensor_maps, plan.decisions)

    @property
    def starves(self) -> bool:
        """Whether the one ring in a loop has two stages: a wgmma holds one, so only one load can be under way."""
        looping = [buffers for buffers in self.buffers if self.survey.in_loop(buffers.rings[0].first)]
        return self.crew.uses_wgmma and [buffers.depth for buffers in looping] == [2]

    @property
    def idles(self) -> bool:
        """Whether, as built, one warpgroup is alone with tensor cores that wait for its work between products."""
        fed = self.survey.downstream({op.result for op in self.survey.mmas})
        alone = self.crew.uses_wgmma and self.crew.threads == 128 and self.kernel.min_blocks == 1
        return alone and any(op.a in fed for op in self.survey.mmas)

    def _lowering(self, survey: Survey, threads: int, barrier: int, tilings: dict[Op, Tiling]) -> Lowering:
        team = Team(self.b, self.plan.target, self.memory, self.thread, self.warp, threads, barrier)
        return Lowering(self.plan, survey, team, tilings, self.slots)

    def _consume(self) -> None:
        b, crew = self.b, self.crew
        lw = self._lowering(self.survey, crew.threads, 1 if self.rings else 0, crew.tilings)
        for buffers in self.buffers:
            Reader(lw, buffers, self.schedule.cluster)
        if self.rings and crew.threads == 256 and self.plan.allows("pingpong") and rules.control.has_turns(lw):
            lw.turns = Turns(b, b.apply("shr", self.warp, 2))
            b.if_(b.apply("ne", lw.turns.warpgroup, 0), lw.turns.give)
        self.schedule.run(lw, self.grid, lambda: self._run(lw))
        if lw.turns:
            b.if_(b.apply("eq", lw.turns.warpgroup, 0), lw.turns.take)
        if lw.team.staging_offset is not None:
            b.emit(t.AsyncWait(0, bulk=True, reads=True))
        lw.team.place_scratch()

    def _produce(self, survey: Survey) -> None:
        """A producer of scalars needs one thread, or one warp to follow both blocks of a pair."""
        b, paired = self.b, self.schedule.cluster > 1

        def work(leader: Value | None) -> None:
            lw = self._lowering(survey, PRODUCER_THREADS, 2, {})
            every = [op for op in survey.ops if isinstance(op, Send)]
            sends = {ring: [send for send in every if send.ring == i] for i, ring in enumerate(self.rings)}
            rank = b.special("cluster_ctarank") if paired else None
            for buffers in self.buffers:
                Writer(lw, buffers, sends, leader, rank)
            self.schedule.run(lw, self.grid, lambda: self._run(lw), b.apply("and", self.thread, 1) if paired else None)
            if any(ring.uses(Route.COPY) for ring in self.rings):
                b.emit(t.AsyncCommit())
                b.emit(t.AsyncWait(0))
            lw.team.place_scratch()

        first_thread, first_warp = (
            b.apply("eq", self.thread, self.crew.threads),
            b.apply("eq", self.warp, self.crew.threads // 32),
        )
        if not self.scalar_producer:
            work(first_thread)
        elif paired:
            b.if_(first_warp, lambda: work(first_thread))
        else:
            b.if_(first_warp, lambda: b.if_(b.elect(), lambda: work(None)))

    @staticmethod
    def _run(lw: Lowering) -> None:
        rules.control.run_to_end(lw, lw.survey.function.body, [])

    def _specialise(self, producer: Survey) -> None:
        b, kernel, crew, schedule = self.b, self.kernel, self.crew, self.schedule
        consuming, producing = b.region(self._consume), b.region(lambda: self._produce(producer))
        kernel.threads += PRODUCER_THREADS
        self.plan.explain(None, f"warp-specialised: {crew.threads // 32} warps compute while 4 load ahead")

        registers = self._budget()
        for buffers in self.buffers:
            buffers.place(self.memory)
            for stream in (stream for ring in buffers.rings for stream in ring.streams):
                self.plan.explain(stream.op, f"loaded ahead by {stream.route.value}, into a ring of {buffers.depth}")

        def initialise() -> None:
            for buffers in self.buffers:
                buffers.initialise(b, self.memory, crew.threads // 32 * schedule.cluster)
            if self.plan.target.has_hopper:
                b.emit(t.Fence("mbarrier_init.release.cluster"))

        b.if_(b.apply("eq", self.thread, 0), initialise)
        b.emit(t.ClusterSync() if schedule.cluster > 1 else t.Barrier(b.int32(0), kernel.threads))
        for role, count in ((consuming, registers.consumer), (producing, registers.producer)):
            if count != registers.launch:
                role.ops.insert(0, t.SetRegisters(count, increase=count > registers.launch))
            if schedule.cluster > 1:  # Neither block may leave while the other can still signal it.
                role.ops.insert(-1, t.ClusterSync())
        b.emit(If(b.apply("lt", self.warp, crew.threads // 32), consuming, producing))

    def _budget(self) -> Registers:
        """Takes the most blocks per multiprocessor that are wanted and fit."""
        survey, target, crew = self.survey, self.plan.target, self.crew
        wanted = 3 if crew.threads == 128 else min(survey.function.hints.occupancy or 1, 2)
        for blocks in range(wanted, 0, -1):
            registers = Registers.share(crew, target, blocks, self.scalar_producer)
            fits = deepen(survey, self.buffers, self.plan, self.memory.used, blocks, self.schedule.persistent)
            if fits and registers.suffice(crew):
                break
        self.kernel.min_blocks = blocks
        return registers


def _is_scalar(producer: Survey, rings: list[Ring]) -> bool:
    """Whether a producer holds no tile: it works out coordinates, and TMA does the rest."""
    sent = {op.tile for op in producer.ops if isinstance(op, Send)}
    tiles = (r for op in producer.ops for r in op.results if r.size > 1 and r not in sent)
    return next(tiles, None) is None and all(s.route is Route.TMA for ring in rings for s in ring.streams)
