"""A compiled kernel as the launcher sees it, and as it is kept in the disk cache."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

SYMBOL, ENTRY = "kernel", "enter"
"""The kernel, for a thread that does not hold the GIL, and for one that does."""

Event = Callable[[Any], None]
"""Something that machine code asks of Python. It takes the `launch.Worker` whose block is asking."""

TICK, WAIT = -1, -2
"""The numbers of the events that all kernels share."""

_MAGIC = b"tilewright cpu 3"


@dataclass(frozen=True)
class Interface:
    """How to call a kernel."""

    layout: str
    """The `struct` format of the arguments."""
    scratch_bytes: int
    waits: bool
    """Whether a block may wait for another."""


def pack(interface: Interface, image: bytes) -> bytes:
    return b"\n".join([_MAGIC, json.dumps(asdict(interface)).encode(), image])


def unpack(data: bytes) -> tuple[Interface, bytes]:
    magic, header, image = data.split(b"\n", 2)
    if magic != _MAGIC:
        raise ValueError("this is not a kernel that this version of the CPU back end compiled")
    return Interface(**json.loads(header)), image
