"""Optimisations that are valid in both IRs. Each changes a block in place."""

from tilewright.ir.passes.common import merge_common
from tilewright.ir.passes.dead import remove_dead
from tilewright.ir.passes.folding import fold
from tilewright.ir.passes.motion import hoist

__all__ = ["fold", "hoist", "merge_common", "remove_dead"]
