"""Running one pass over the text of the GPU IR or the tile IR, and checking what it leaves."""

import re
import textwrap

from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.gpu.compile import GPU_PASSES, TILE_PASSES, texts_after_each_pass
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.text import format_module, parse_module
from tilewright.gpu.options import Context, Options
from tilewright.gpu.passes.from_tile_ir import from_tile_ir
from tilewright.gpu.verify import verify
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.text import format_function, parse_function
from tilewright.tile.verifier import verify as verify_tile_ir

HOPPER = Target(90)


def tile_ir(kernel, args, target=HOPPER):
    """The function that the GPU lowering starts from."""
    return pipeline.optimized(pipeline.translate(kernel, bind(kernel, args).specs, target), settings.current())


def text_before(a_pass, kernel, args, target=HOPPER):
    """The IR of a Python kernel, as the passes before `a_pass` leave it. The pass must be in the compiler's lists."""
    function = tile_ir(kernel, args, target)
    texts = [format_function(function), *texts_after_each_pass(function, target).values()]
    return texts[[*TILE_PASSES, from_tile_ir, *GPU_PASSES].index(a_pass)]


class Result:
    """The module or function that a pass has left, its text, and what the pass reported."""

    def __init__(self, module, context):
        self.module = module
        self.text = format_module(module) if isinstance(module, Module) else format_function(module)
        self.report = "\n".join(decision.text for decision in context.decisions)

    def has_in_order(self, expected):
        """Each line of `expected` is part of a later line of the body than the one before. `…` matches anything."""
        lines = iter(self.text[self.text.index("\nbody") :].splitlines())
        for wanted in textwrap.dedent(expected).strip().splitlines():
            pattern = ".*".join(map(re.escape, wanted.strip().split("…")))
            assert any(re.search(pattern, line) for line in lines), f"no `{wanted.strip()}` there, in\n{self.text}"
        return True

    def count(self, mnemonic):
        return sum(op.mnemonic == mnemonic for op in self.module.body.walk())


def run_pass(a_pass, text, disabled=()):
    """Parses and verifies the text, runs the pass alone, and verifies again."""
    module = parse_module(textwrap.dedent(text))
    verify(module)
    context = Context(module.target, Options(frozenset(disabled)))
    a_pass(module, context)
    verify(module)
    return Result(module, context)


def run_tile_pass(a_pass, text, target=HOPPER):
    """The same for a pass of `gpu/tiling`, or for `from_tile_ir`."""
    function, context = parse_function(textwrap.dedent(text)), Context(target)
    verify_tile_ir(function)
    if module := a_pass(function, context):
        verify(module)
    else:
        verify_tile_ir(function)
    return Result(module or function, context)
