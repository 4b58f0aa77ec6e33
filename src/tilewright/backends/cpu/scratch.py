"""Room for tiles in the memory that each thread has to itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

LINE = 64


@dataclass(eq=False)
class Buffer:
    scratch: "Scratch"
    size: int
    born: int
    dies: int
    offset: int = 0

    def touch(self) -> None:
        self.dies = self.scratch.now


class Scratch:
    """Notes when buffers are used while code is written, then lets those that never meet share room."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.now = 0

    def allocate(self, size: int) -> Buffer:
        # The extra line keeps large buffers from falling into the same cache sets.
        self.buffers.append(Buffer(self, (size // LINE + 1) * LINE, self.now, self.now))
        return self.buffers[-1]

    @contextmanager
    def loop(self) -> Iterator[None]:
        """What a loop uses from outside has to last for all of its trips."""
        start = self.now
        self.now += 1
        yield
        for buffer in self.buffers:
            if buffer.born <= start < buffer.dies:
                buffer.touch()

    def arrange(self) -> int:
        """Gives each buffer the lowest offset that is free during its life. Returns the bytes needed."""
        live: list[Buffer] = []
        for buffer in self.buffers:
            live = sorted((other for other in live if other.dies >= buffer.born), key=lambda b: b.offset)
            for other in live:
                if buffer.offset + buffer.size > other.offset:
                    buffer.offset = other.offset + other.size
            live.append(buffer)
        return max((buffer.offset + buffer.size for buffer in self.buffers), default=0)
