"""Bounds the number of specialisations that a process keeps, over all its kernels and back ends.

A constant that changes at every launch would otherwise fill the process's memory, or its table of mappings. Eviction
only drops references: a launch that is under way holds its own, and each back end frees code that nothing holds. An
evicted specialisation comes back from the disk cache.

The policy is the clock algorithm of virtual memory. The native launch path marks nothing as used, so when the hand
clears a mark it also drops the kernel's native entries; the next launch then passes through Python, which marks it.
"""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from tilewright.jobs import forking
from tilewright.runtime.kernel import kernel

CAPACITY = 4096
"""A kernel for the CPU takes two mappings, of the 65,530 that Linux gives a process by default."""


@dataclass(slots=True)
class _Resident:
    function: weakref.ref[kernel]
    key: Any
    is_used: bool = True


_clock: OrderedDict[int, _Resident] = OrderedDict()
"""By the address of what is kept. The hand is at the first."""
_pinned: dict[int, object] = {}
_lock = forking.Lock()


def admit(function: kernel, key: Any, kept: object) -> None:
    """Notes that `function._compiled[key]` is now `kept`, and evicts whatever has to make room."""
    with _lock:
        _clock.pop(id(kept), None)  # that of an object that has gone
        while len(_clock) >= CAPACITY:
            _advance()
        _clock[id(kept)] = _Resident(weakref.ref(function), key)


def touch(kept: object) -> None:
    """Marks a specialisation as used."""
    if resident := _clock.get(id(kept)):
        resident.is_used = True


def pin(kept: object) -> None:
    """Keeps a specialisation alive for as long as the process, evicted or not."""
    _pinned[id(kept)] = kept


def _advance() -> None:
    address, resident = _clock.popitem(last=False)
    function = resident.function()
    if function is None or id(function._compiled.get(resident.key)) != address:
        return
    function._fastpath = None
    if resident.is_used:
        resident.is_used = False
        _clock[address] = resident
    else:
        function._compiled.pop(resident.key, None)
        if len(function._captures) > CAPACITY:  # as functions that were constants have left theirs behind
            function._compiled, function._captures = {}, ()
