"""Gets a differentiated launch past Dynamo, as `runtime.pytorch.dynamo` does a plain one.

AOTAutograd then traces through it, so the graphs hold the forward and the backward kernels as plain launches.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.autograd import pytorch
from tilewright.runtime.pytorch.dynamo import _read, _spell
from tilewright.runtime.tracing import DEFINED, Hinted


def traced_launch(grid: Sequence[int] | None, function: Any, args: Any, dependent: bool) -> None:
    hinted = function if isinstance(function, Hinted) else Hinted(function._token, {})
    _launch_in_graph(_spell((hinted.token, hinted.hints, grid, args, dependent)))


@torch.compiler.allow_in_graph
def _launch_in_graph(spelled: tuple) -> None:
    token, hints, grid, args, dependent = _read(spelled)
    pytorch.launch(None, grid, DEFINED[token].replace_hints(**hints) if hints else DEFINED[token], args, dependent)
