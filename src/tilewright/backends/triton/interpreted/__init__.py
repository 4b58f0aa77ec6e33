"""The triton back end on host memory: the same source, run by Triton's interpreter."""

from tilewright.backends.base import Executable
from tilewright.backends.triton import require_triton
from tilewright.core.target import Target
from tilewright.tile.function import Function


def build(function: Function, target: Target) -> Executable:
    require_triton()
    from tilewright.backends.triton.interpreted.launch import Interpreted
    from tilewright.backends.triton.source import translate

    return Interpreted(translate(function, target))
