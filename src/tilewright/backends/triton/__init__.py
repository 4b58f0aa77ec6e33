"""The triton back end: tile IR to Triton source, for GPUs that Tilewright does not drive itself.

Nothing is imported here, so that `devices` costs a launch on another back end nothing.
"""

import importlib.util

from tilewright.backends.base import Executable
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.tile.function import Function


def build(function: Function, target: Target) -> Executable:
    require_triton()
    from tilewright.backends.triton.executable import Compiled

    return Compiled(function, target)


def source_of(function: Function, target: Target) -> str:
    """The Python module that `build` hands to Triton. Writing it needs no Triton."""
    from tilewright.backends.triton.source import translate

    return translate(function, target).text


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise TileUnsupportedFeatureError("the triton back end needs Triton: pip install 'tilewright[triton]'")
