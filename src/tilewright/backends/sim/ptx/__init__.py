"""Foreign code in the simulator: inline PTX, and CUDA C++ by way of NVRTC's PTX, are rewritten as thread IR.

So their accesses and barriers are checked as any others are, and blamed on the line that calls them.
"""

import functools
import re
from dataclasses import replace

from tilewright.backends.sim.ptx import arithmetic, memory  # noqa: F401 (each adds its rules)
from tilewright.backends.sim.ptx.lifter import Lifter
from tilewright.backends.sim.ptx.syntax import (
    Declared,
    Function,
    Scope,
    Unsupported,
    parse_body,
    parse_module,
    without_comments,
)
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, uint64
from tilewright.core.errors import TileUnsupportedFeatureError, located
from tilewright.core.target import Target
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.passes import remove_dead
from tilewright.ir.passes.rewriter import Rewriter
from tilewright.ir.types import Type
from tilewright.jobs.deadline import Deadline
from tilewright.thread import simt
from tilewright.thread.kernel import Kernel

_ENTRY = "foreign_kernel"


def without_foreign_code(kernel: Kernel) -> Kernel:
    """What PTX is left in the result cannot be simulated."""
    if not any(isinstance(op, simt.Ptx | simt.Call) for op in kernel.body.walk()):
        return kernel
    twin = replace(kernel, body=kernel.body.clone({}))
    _Expander(twin).run()
    remove_dead(twin.body)
    return twin


class _Expander(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.body)
        self.kernel = kernel
        self.shared: dict[Declared, int] = {}

    def rewrite_Ptx(self, op: simt.Ptx) -> Values:
        named = len(op.args) - op.updated
        operands = (*op.results, *op.args[:named])
        registers = {f"${n}": Declared("reg", f"b{value.dtype.bitwidth}") for n, value in enumerate(operands)}
        lifter = self.lifter({})
        cells = [lifter.cell(declared, name) for name, declared in registers.items()]
        for cell, value in (*zip(cells, op.args[named:]), *zip(cells[len(op.results) :], op.args)):
            lifter.put(cell, value)
        try:
            lifter.run(parse_body(without_comments(op.code), Scope(registers), []))
        except Unsupported as fault:
            raise TileUnsupportedFeatureError(f"the simulator cannot read this PTX: {fault}", op.loc) from None
        return self.adopt(lifter, cells, op.results)

    def rewrite_Call(self, op: simt.Call) -> Values:
        types = tuple(arg.dtype for arg in op.args), tuple(result.dtype for result in op.results)
        with located(op.loc):
            functions = _compiled(op.source, op.function, op.pointees, *types, self.kernel.target)
        lifter, entry = self.lifter(functions), functions[_ENTRY]
        *parameters, returned = (lifter.cell(declared, 0) for declared in entry.parameters)
        for cell, value in zip(parameters, op.args):
            lifter.put(cell, value)
        lifter.run(entry)
        return self.adopt(lifter, [returned], op.results)

    def lifter(self, functions: dict[str, Function]) -> Lifter:
        lifter = Lifter(self.kernel, functions, self.shared)
        lifter.loc = self.loc
        return lifter

    def adopt(self, lifter: Lifter, cells: list[Value], results: Values) -> Values:
        values = tuple(lifter.as_type(lifter.get(cell), result.dtype) for cell, result in zip(cells, results))
        self.block.ops += lifter.finish().ops
        return values


@functools.lru_cache(64)
def _compiled(
    source: str,
    name: str,
    pointees: tuple[DType | None, ...],
    arguments: tuple[DType, ...],
    results: tuple[DType, ...],
    target: Target,
) -> dict[str, Function]:
    """A kernel that only makes the call, as a GPU would. Its last parameter is where it leaves the result."""
    from tilewright.backends.cuda import nvrtc
    from tilewright.backends.cuda.source import emit

    b = Builder(Block(tuple(Value(Type(dtype)) for dtype in (*arguments, uint64))))
    for result in b.emit(simt.Call(name, source, b.block.args[:-1], pointees), *map(Type, results)):
        bits = b.bitcast(result, dtypes.unsigned(result.dtype.bitwidth)) if result.dtype.is_float else result
        b.emit(simt.Ptx("// tilewright returns $0\n", (b.cast(bits, uint64),)))
    b.emit(Yield())
    ptx = Deadline(name).run(nvrtc.compile, emit(Kernel(_ENTRY, target, b.block, 1024)), target).ptx
    return parse_module(
        re.sub(r"// tilewright returns (\S+)", rf"st.param.u64 [{_ENTRY}_param_{len(arguments)}], \1;", ptx)
    )
