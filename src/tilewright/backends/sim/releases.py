"""The releases of a launch, and who may synchronise with each.

In the PTX ISA a release synchronises with an acquire if the acquire observes the released write,
or an atomic's update of it, and the scope of each includes the thread of the other. Here every
release gets a number, and an address holds a *message*: the set of releases that a strong read of
it observes, as an int with a bit for each.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tilewright.backends.sim.clocks import FENCED_GLOBAL, SEEN, Clock
from tilewright.backends.sim.faults import Place
from tilewright.core.modes import MemoryScope
from tilewright.ir.numerics import Array

PREVIOUS_LAUNCH = 1
"""The first release stands for the launch before. `griddepcontrol.wait` acquires it."""


class Reach(enum.IntEnum):
    """A memory scope. Only one device is simulated, so `sys` reaches no further than `gpu`."""

    BLOCK = 0
    CLUSTER = 1
    DEVICE = 2

    @staticmethod
    def of(scope: MemoryScope) -> "Reach":
        return {MemoryScope.BLOCK: Reach.BLOCK, MemoryScope.CLUSTER: Reach.CLUSTER}.get(scope, Reach.DEVICE)


class Releases:
    def __init__(self, beginning: Clock) -> None:
        self._clocks = [Clock(beginning.times, PREVIOUS_LAUNCH)]  # each knows its own release
        self._by_block: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._by_cluster: defaultdict[int, int] = defaultdict(int)
        self._reaching = dict.fromkeys(Reach, PREVIOUS_LAUNCH)  # those that reach at least so far

    def publish(self, place: Place, clock: Clock, reach: Reach) -> int:
        """Numbers a release of all that `clock` knows. Gives the message that holds it alone."""
        message = 1 << len(self._clocks)
        self._clocks.append(Clock(clock.times, clock.releases | message, clock.fenced_releases))
        self._by_block[place.cluster, place.rank] |= message
        self._by_cluster[place.cluster] |= message
        for wide in (Reach.CLUSTER, Reach.DEVICE)[:reach]:
            self._reaching[wide] |= message
        return message

    def in_scope(self, message: int, place: Place, reach: Reach) -> int:
        """The releases of a message that are morally strong with an operation of that reach at `place`."""
        allowed = self._by_block[place.cluster, place.rank]
        if reach >= Reach.CLUSTER:
            allowed |= self._by_cluster[place.cluster] & self._reaching[Reach.CLUSTER]
        if reach >= Reach.DEVICE:
            allowed |= self._reaching[Reach.DEVICE]
        return message & allowed

    def acquired(self, clock: Clock, message: int, place: Place) -> Clock:
        """`clock`, after synchronising with the releases of a message."""
        times, releases, fenced_releases = clock.times, clock.releases, clock.fenced_releases
        for release in self._latest(message & ~releases):
            releases |= release.releases
            fenced_releases |= release.fenced_releases
        for release in self._latest(releases & ~clock.releases & self._by_cluster[place.cluster]):
            times = np.maximum(times, release.times)
        return Clock(times, releases, fenced_releases)

    def seen_of(self, cluster: int, clock: Clock, fenced: bool) -> Array:
        """What another cluster's `clock` knows of this one's agents; if `fenced`, through a proxy fence."""
        theirs, known = self._by_cluster[cluster], np.zeros_like(clock.seen())
        for release in self._latest(clock.releases & theirs):
            np.maximum(known, release.times[FENCED_GLOBAL if fenced else SEEN], out=known)
        for release in self._latest(clock.fenced_releases & theirs):
            np.maximum(known, release.times[SEEN], out=known)
        return known

    def _latest(self, message: int) -> Iterator[Clock]:
        """The clocks of a message's releases, less those that a later one knows."""
        while message:
            release = self._clocks[message.bit_length() - 1]
            yield release
            message &= ~release.releases


class Mailboxes:
    """The message at each address of one memory."""

    def __init__(self) -> None:
        self._messages: dict[int, int] = {}

    def addresses(self) -> Array:
        """Those that hold a release."""
        return np.array([address for address, message in self._messages.items() if message], np.int64)

    def read(self, addresses: Array) -> int:
        """What strong reads of all the addresses observe between them."""
        observed = 0
        if self._messages:
            for message in self._distinct(addresses.tolist()).values():
                observed |= message
        return observed

    def write(self, addresses: Array, message: int, kept: int) -> None:
        """A strong write that carries `message`. Of the releases that were there, those in `kept` stay."""
        if message or self._messages:
            places = addresses.tolist()
            updated = {key: old & kept | message for key, old in self._distinct(places).items()}
            self._messages.update({place: updated[id(self._messages.get(place, 0))] for place in places})

    def _distinct(self, addresses: Iterable[int]) -> dict[int, int]:
        """By identity, since a tile's addresses mostly share one message, which may be long."""
        return {id(message): message for message in (self._messages.get(address, 0) for address in addresses)}
