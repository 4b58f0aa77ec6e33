"""The benchmark's kernels: plain cuTile, as a user would write it.

This package is loaded once for each implementation, under a name of its own and with `ct` already
set, so all compile the same source. That is why its modules import from it relatively.
"""

import importlib
import math
from typing import Any

ct: Any = globals().get("ct") or importlib.import_module("tilewright")

Int = ct.Constant[int]
Flag = ct.Constant[bool]
ZERO = ct.PaddingMode.ZERO
RELAXED = ct.MemoryOrder.RELAXED
APPROX = ct.RoundingMode.APPROX
F32, I32 = ct.float32, ct.int32
LOG2_E = math.log2(math.e)


def iota(count: int) -> Any:
    return ct.arange(count, dtype=I32)
