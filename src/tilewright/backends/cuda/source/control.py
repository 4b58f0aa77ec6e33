"""Rules for branches and loops."""

from collections.abc import Sequence

from tilewright.backends.cuda.source.syntax import c_type, signed
from tilewright.backends.cuda.source.vectors import Array, Uniform, Vector
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import bool_
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Values
from tilewright.ir.rules import Rules
from tilewright.thread.ops import MbarrierWait, Wgmma

rules = Rules(__name__)

_UNROLLED_WORK = 256
"""A loop is unrolled if all of its iterations together compute no more elements than this."""

Variables = Sequence[Array | Uniform]


def _hand_over(out: Writer, variables: Variables, values: Values) -> None:
    """Assigns all the variables at once: a value may read any of them."""
    moves = [(to, out[value]) for to, value in zip(variables, values) if out[value] is not to]
    written = {to for to, _ in moves}
    staged = [(to, out.copy(held, to.size) if held.root in written else held) for to, held in moves]
    for to, held in staged:
        out.assign(to, held)


def _branch(out: Writer, head: str, block: Block, results: Variables) -> None:
    with out.nested(head):
        out.block(block)
        _hand_over(out, results, block.yielded)


@rules(If)
def _if(out: Writer, op: If) -> Sequence[Vector]:
    results = [out.declare(result.dtype, result.size, result.name) for result in op.results]
    _branch(out, f"if ({out.scalar(op.condition)})", op.then, results)
    if results or len(op.otherwise.ops) > 1:
        _branch(out, "else", op.otherwise, results)
    return results


def _carry(out: Writer, op: For | Loop) -> Variables:
    variables = [out.take(first, arg.size, arg.name) for first, arg in zip(op.initial, op.carried)]
    out.values.update(zip(op.carried, variables))
    return variables


def _is_short(op: For) -> bool:
    indices = op.constant_range
    if indices is None or any(isinstance(each, For | Loop) for each in op.body.walk()):
        return False
    work = sum(max((value.size for value in (*each.results, *each.operands())), default=1) for each in op.body.walk())
    return len(indices[: _UNROLLED_WORK + 1]) * work <= _UNROLLED_WORK


@rules(For)
def _for(out: Writer, op: For) -> Sequence[Vector]:
    variables, dtype, index = _carry(out, op), op.index.dtype, out.fresh(op.index.name or "index")
    out.values[op.index] = Uniform(dtype, index)
    start, stop, step = map(out.scalar, (op.start, op.stop, op.step))
    last, stride = constant_of(op.stop), constant_of(op.step)
    if stride == 1 or (last is not None and stride is not None and last + stride <= dtype.limits[1]):
        advance = f"{index} += {step}"
    else:
        advance = f"{index} = {c_type(dtype)}({stop} - {index}) > {step} ? {index} + {step} : {stop}"
    pragma = '_Pragma("unroll") ' if _is_short(op) else '_Pragma("unroll 1") '
    if out.kernel.handwritten and not any(isinstance(each, Wgmma | MbarrierWait) for each in op.walk()):
        pragma = ""
    test = f"{signed(dtype, index)} < {signed(dtype, stop)}"
    _branch(out, f"{pragma}for ({c_type(dtype)} {index} = {start}; {test}; {advance})", op.body, variables)
    return variables


@rules(Loop)
def _loop(out: Writer, op: Loop) -> Sequence[Vector]:
    variables = _carry(out, op)
    again = out.declare(bool_, 1, "again")
    _branch(out, '_Pragma("unroll 1") do', op.body, [again, *variables])
    out.line(f"while ({again.element(0)});")
    return variables
