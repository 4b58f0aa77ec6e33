"""Tells which configurations compute something else than most do."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.core.dtypes import DType, float64
from tilewright.ir.numerics import cast, host_dtype
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.launch import Launch
from tilewright.tune.rig import Rig

_MOST_COMPARED = 1 << 20
_EDGE = 4096
_POISON = 0xFF
# By width in bits. A float32 result may have come through 16-bit products, rounded in another order.
_TOLERANCES = {4: 0.25, 8: 0.1, 16: 2e-2, 32: 1e-2, 64: 1e-6}


def poison_outputs(launch: Launch, rig: Rig) -> None:
    """Spoils the dense arrays that are only written, so that a result left from before counts for nothing."""
    usage, arguments = launch.compiled.usage, launch.binding.arguments
    inputs = [buffer.bounds for number in usage.read for buffer in arguments[number].buffers]
    for buffer in (buffer for number in usage.stores for buffer in arguments[number].buffers):
        start, stop = buffer.bounds
        is_read = any(start < input_stop and input_start < stop for input_start, input_stop in inputs)
        if not is_read and 0 < stop - start == buffer.size * buffer.dtype.bytes:
            rig.fill(start, stop - start, _POISON)


@dataclass
class _Party:
    """Candidates that agree with the first of them."""

    values: np.ndarray
    members: list[int]


class Poll:
    """Each output is voted on by itself, among the candidates in which it has one name, dtype and shape."""

    def __init__(self) -> None:
        self._parties: dict[tuple, list[_Party]] = defaultdict(list)

    def record(self, candidate: int, launch: Launch, rig: Rig) -> None:
        """Notes what a launch that has just run has written."""
        for argument in (launch.binding.arguments[number] for number in launch.compiled.usage.stores):
            for position, buffer in enumerate(each for each in argument.buffers if each.size):
                values = _sample(buffer, rig)
                parties = self._parties[argument.name, position, buffer.dtype, buffer.shape]
                if party := next((p for p in parties if _agree(p.values, values, buffer.dtype)), None):
                    party.members.append(candidate)
                else:
                    parties.append(_Party(values, [candidate]))

    def outcome(self) -> tuple[dict[int, str], list[str]]:
        """The outvoted candidates, each with the output in question; and the outputs without a majority."""
        outvoted: dict[int, str] = {}
        undecided = []
        for (name, *_), parties in self._parties.items():
            largest, *others = sorted((party.members for party in parties), key=len, reverse=True)
            dissenters = [member for members in others for member in members]
            if len(largest) > len(dissenters):
                outvoted |= dict.fromkeys(dissenters, name)
            elif name not in undecided:
                undecided.append(name)
        return outvoted, undecided


def _sample(buffer: Buffer, rig: Rig) -> np.ndarray:
    """All of a small array. Of a large one, both ends and evenly spaced elements that visit every column."""
    start, stop = buffer.bounds
    item = buffer.dtype.bytes
    first = rig.read(start, stop)[buffer.address - start :].view(f"u{item}")
    flat = as_strided(first, buffer.shape, [stride * item for stride in buffer.strides]).reshape(-1)
    if flat.size > _MOST_COMPARED:
        step = flat.size // _MOST_COMPARED + 1
        while math.gcd(step, flat.size) > 1:
            step += 1
        flat = np.concatenate([flat[:_EDGE], flat[::step], flat[-_EDGE:]])
    return flat


def _agree(first: np.ndarray, second: np.ndarray, dtype: DType) -> bool:
    """Integers must be equal. Floats must be finite in the same places, and close in the Euclidean norm."""
    if (same := np.array_equal(first, second)) or not dtype.is_float:
        return same
    with np.errstate(all="ignore"):
        x, y = (cast(bits.view(host_dtype(dtype)), dtype, float64) for bits in (first, second))
        finite = np.isfinite(x) & np.isfinite(y)
        if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return False
        x, y = x[finite], y[finite]
        return bool(np.linalg.norm(x - y) <= _TOLERANCES[dtype.bitwidth] * np.linalg.norm(x))
