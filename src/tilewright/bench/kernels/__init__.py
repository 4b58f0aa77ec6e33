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
LOG2_E = math.log2(math.e)
