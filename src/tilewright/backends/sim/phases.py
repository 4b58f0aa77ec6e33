"""An mbarrier's state: it counts arrivals and bytes, phase after phase."""

from tilewright.backends.sim.clocks import Clock, Role
from tilewright.backends.sim.faults import Fault, Place, mention
from tilewright.backends.sim.timeline import Signal
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array

MOST_COUNT = (1 << 20) - 1  # of arrivals, and of bytes


class Mbarrier:
    """It is also an agent, whose time is its number of completed phases. TMA loads are its accesses."""

    def __init__(self, name: str, agent: int, beginning: Clock) -> None:
        self.name, self.agent = name, agent
        self.time = 0
        self.gathered = self.completed = Signal(beginning)  # in this phase, and up to the last
        self.loads_in_flight = 0
        self.last_load: tuple[Place, Op, int] | None = None  # with the time at which it landed

    def __str__(self) -> str:
        return self.name

    def initialise(self, count: int, site: int) -> None:
        self.count = self.missing = count
        self.site = site
        self.phase = self.bytes = 0
        self.users: set[Place] = set()  # that are known to come after the initialisation
        self.waiters: dict[Place, tuple[Op, int]] = {}  # that have passed in this phase, and when

    def state(self) -> str:
        if self.bytes < 0:
            balance = f"has received {-self.bytes} bytes more than expected"
        else:
            balance = f"{self.bytes} bytes"
        return f"phase {self.phase} of {self}, which lacks {self.missing} of {self.count} arrivals and {balance}"

    def arrive(self, signal: Signal, times: int, expect: int = 0) -> None:
        self.gathered |= signal
        for _ in range(times):
            if not self.missing:
                raise Fault(f"one arrival too many in {self.state()}")
            self.missing -= 1
            self.expect(expect)

    def expect(self, count: int) -> None:
        """Changes the number of bytes outstanding."""
        self.bytes += count
        if abs(self.bytes) > MOST_COUNT:
            raise Fault(f"byte count: {self} cannot count {self.bytes} bytes")
        if not self.missing and self.bytes < 0:
            raise Fault(f"byte count: every arrival has come in {self.state()}")
        if not self.missing and not self.bytes:
            self._complete()

    def _complete(self) -> None:
        seen = self.gathered.clock.signalled()
        for place, (op, time) in self.waiters.items():
            if seen[place.agent + Role.PROGRESS] < time:
                raise Fault(
                    f"phase overrun: phase {self.phase} of {self} can complete before {place} has seen the "
                    f"phase before it ({mention(op)}), and that warp would then miss it"
                )
        self.waiters.clear()
        self.phase, self.time, self.missing = self.phase + 1, self.time + 1, self.count
        self.completed = Signal(self.gathered.clock.advanced(self.agent, self.time), self.gathered.message)

    def check_settled(self, seen: Array, block: str) -> None:
        """At the block's exit, where its warps together know `seen`."""
        if self.last_load is not None:
            place, op, time = self.last_load
            if self.loads_in_flight or seen[self.agent] < time:
                raise place.error(op, f"{block} exits without waiting for this TMA load: {self.state()}")
