"""`launch` under `torch.compile`. The graph gets the copy of the kernel that has the launch's shape."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.runtime.pytorch import dynamo
from tilewright.runtime.tracing import DEFINED, Hinted
from tilewright.simt.geometry import Geometry
from tilewright.simt.kernels import shaped


def traced_launch(grid: Sequence[int], function: Any, args: Any, shape: tuple, dependent: bool) -> None:
    token = f"{_shaped_token(function._token, *shape)}"  # a copy, since Dynamo cannot guard on the result itself
    cluster = (*(shape[1] or ()), 1, 1, 1)[:3]
    blocks = Geometry(cluster=cluster).hardware_grid((*grid, 1, 1)[:3])  # type: ignore[arg-type]
    dynamo.traced_launch(blocks, Hinted(token, {}), args, dependent)


@torch.compiler.assume_constant_result
def _shaped_token(token: str, *shape: Any) -> str:
    return shaped(DEFINED[token], *shape)._token
