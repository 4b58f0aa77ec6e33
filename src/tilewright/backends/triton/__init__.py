"""The triton back end: tile IR to Triton source, for GPUs that Tilewright does not drive itself."""

import importlib.util

from tilewright.backends.base import Executable
from tilewright.backends.triton.source import translate
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.target import Target
from tilewright.tile.function import Function


def build(function: Function, target: Target) -> Executable:
    source = translate(function, target)
    if importlib.util.find_spec("triton") is None:
        raise TileUnsupportedFeatureError("the triton back end needs Triton: pip install 'triton>=3.6'")
    import triton

    from tilewright.backends.triton.executable import Executable as Compiled

    if triton.knobs.runtime.interpret:
        from tilewright.backends.triton.interpreted import Interpreted

        return Interpreted(source)
    return Compiled(source, function.loc)
