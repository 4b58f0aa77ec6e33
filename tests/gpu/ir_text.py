"""Running one pass over the GPU IR's text, and checking what it leaves."""

import re
import textwrap

from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.gpu.compile import GPU_PASSES, texts_after_each_pass
from tilewright.gpu.ir.text import format_module, parse_module
from tilewright.gpu.options import Context, Options
from tilewright.gpu.verify import verify
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind

HOPPER = Target(90)


def tile_ir(kernel, args, target=HOPPER):
    """The function that the GPU lowering starts from."""
    return pipeline.optimized(pipeline.translate(kernel, bind(kernel, args).specs, target), settings.current())


def text_before(a_pass, kernel, args, target=HOPPER):
    """The GPU IR of a Python kernel, as the passes before `a_pass` leave it."""
    texts = texts_after_each_pass(tile_ir(kernel, args, target), target)
    position = GPU_PASSES.index(a_pass)
    return texts[GPU_PASSES[position - 1].__name__ if position else "from_tile_ir"]


class Result:
    """The module that a pass has left, its text, and what the pass reported."""

    def __init__(self, module, context):
        self.module, self.text = module, format_module(module)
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
