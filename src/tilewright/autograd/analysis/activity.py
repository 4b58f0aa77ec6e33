"""Which values need a cotangent, and where a derivative must be guarded against NaN."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from tilewright.autograd.ops import Array, Custom, Known, Scalar, Size, StopGradient, array_of, written_tile
from tilewright.autograd.structure import applies, closure, free_in, refusal
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile.ops import (
    Access,
    Broadcast,
    Extract,
    Gather,
    Insert,
    Load,
    NumBlocks,
    Reduce,
    Reshape,
    Scan,
    Take,
)

_STEPS = ("floor", "ceil")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
_SINGULAR = ("log", "log2", "log1p", "sqrt", "rsqrt", "pow", "atan2", "mod", "rem")
_CHOICES = ("min", "max", "nan_min", "nan_max")


def is_uniform(value: Value) -> bool:
    """Whether it is one number for the whole launch."""
    op = value.op
    if isinstance(op, Constant | Scalar | NumBlocks) or (isinstance(op, Size) and op.item is None):
        return True
    return isinstance(op, Elementwise | Cast | Select | Broadcast | Reshape) and all(map(is_uniform, op.operands()))


def combining_function(op: Reduce | Scan) -> str | None:
    """The elementwise function that a reduction or a scan applies, if it is just one."""
    result = op.body.yielded[0]
    is_plain = len(op.sources) == 1 and isinstance(result.op, Elementwise) and set(result.op.args) == {*op.body.args}
    return result.op.function if is_plain and isinstance(result.op, Elementwise) else None


def _edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of an operand and a result that varies with it, other than in steps."""
    if isinstance(op, If | For | Loop):
        yield from ((source, joined) for joined, sources in joins(op) for source in sources)
    elif isinstance(op, Reduce | Scan):
        count = len(op.sources)
        for at, (source, combined, result) in enumerate(zip(op.sources, op.body.yielded, op.results)):
            for argument in op.body.args[at::count]:
                yield from ((source, argument), (combined, argument))
            yield from ((source, result), (combined, result))
    elif isinstance(op, Custom):
        yield from ((source, result) for source in op.inputs for result in op.results)
    elif isinstance(op, Gather):
        yield op.fill, op.result
    elif isinstance(op, Known | Take | Extract):
        yield op.source, op.result
    elif isinstance(op, Cast) and op.source.dtype.is_float and not op.result.dtype.is_float:
        return
    elif not (isinstance(op, Access | StopGradient) or (op.results and applies(op.results[0], *_STEPS))):
        yield from ((operand, result) for operand in op.operands() for result in op.results)


class _Graph:
    def __init__(self, edges: Iterable[tuple[Value, Value]]) -> None:
        self.later: dict[Value, list[Value]] = defaultdict(list)
        self.earlier: dict[Value, list[Value]] = defaultdict(list)
        for source, result in edges:
            self.later[source].append(result)
            self.earlier[result].append(source)

    def downstream(self, seeds: Iterable[Value], stops: Collection[Value] = ()) -> set[Value]:
        return closure(seeds, lambda value: (each for each in self.later[value] if each not in stops))

    def upstream(self, seeds: Iterable[Value]) -> set[Value]:
        return closure(seeds, self.earlier.__getitem__)


def varied_values(body: Block, seeds: Iterable[Value]) -> set[Value]:
    """The floats that vary with one of the `seeds`."""
    edges = (edge for op in body.walk() for edge in _edges(op))
    graph = _Graph(edge for edge in edges if edge[0].dtype.is_float and edge[1].dtype.is_float)
    return graph.downstream(seed for seed in seeds if seed.dtype.is_float)


class Activity:
    """A value is *varied* if it depends on one of the `inputs`, and *active* if an output also depends on it."""

    def __init__(self, body: Block, inputs: Collection[Array], unused: Collection[Array] = ()) -> None:
        """The `unused` outputs have no gradient, and so do not count."""
        self.body = body
        accesses = [op for op in body.walk() if isinstance(op, Access)]
        writes = [op for op in accesses if not isinstance(op, Load | Gather) and array_of(op) not in unused]
        self.writes = [op for op in writes if array_of(op).dtype.is_float]
        loaded = [op.result for op in accesses if isinstance(op, Load | Gather) and array_of(op) in inputs]
        edges = [edge for op in body.walk() for edge in _edges(op)]
        self.graph = _Graph(edge for edge in edges if edge[0].dtype.is_float and edge[1].dtype.is_float)
        self.varied = self.graph.downstream(loaded)
        useful = self.graph.upstream(map(written_tile, self.writes))
        self.active = self.varied & useful
        self._refuse_bits(_Graph(edge for edge in edges if _has_bits(*edge)), useful, writes)
        self._refuse_captures()

    def _refuse_bits(self, graph: _Graph, useful: set[Value], writes: Collection[Access]) -> None:
        """A float that is rebuilt from a varied float's bits has a derivative, but none that can be found.

        Bits that are stored may be such a float too, since an array of integers may be a view of one of floats.
        """
        for op in self.body.walk():
            if not (isinstance(op, Bitcast) and op.source in self.varied):
                continue
            reached = graph.downstream(op.results)
            if reached & useful:
                cause = "a float that is computed from another's bits"
                raise refusal(cause, "use ct.autograd.stop_gradient or ct.autograd.custom_gradient", op.loc)
            for write in writes:
                if written_tile(write) in reached:
                    cause = f"a float whose bits are stored in `{array_of(write).name}`, where no gradient can follow"
                    raise refusal(cause, "store it to an array of floats, or use ct.autograd.stop_gradient", op.loc)

    def _refuse_captures(self) -> None:
        for op in self.body.walk():
            if isinstance(op, Custom) and self.varied.intersection(op.outputs):
                cause = "a helper with a custom gradient that loads or captures a value which needs one"
                raise refusal(cause, "pass that tile to the helper as an argument", op.loc)


def _has_bits(source: Value, result: Value) -> bool:
    """Whether an edge passes on more than the outcome of a comparison."""
    return all(value.dtype.is_float or value.dtype.is_integer for value in (source, result))


class Hazards:
    """Where `cotangent * derivative` could be `0 * inf` or `0 * NaN`, although the output never saw that element.

    The padding of a tile and the side of a `where` that was not chosen may hold anything. Their cotangents are zero,
    and must stay zero. A guard costs a selection, so it goes only where the cotangent may be *masked* and the
    derivative may be *wild*. Arrays are taken to hold finite numbers.
    """

    def __init__(self, activity: Activity, partial: Collection[Array], bounded: Collection[Value]) -> None:
        """`partial` outputs drop parts of tiles. `bounded` exponentials are at most 1, even of an infinity."""
        self.wild = wild_values(activity.body, bounded)
        dropped = [written_tile(op) for op in activity.writes if array_of(op) in partial]
        ignored = [value for op in activity.body.walk() for value in self._may_ignore(op)]
        self.masked = activity.graph.upstream([*dropped, *ignored])
        self.vanishing = {
            op
            for op in activity.body.walk()
            if isinstance(op, Select) and -math.inf in map(constant_of, (op.if_true, op.if_false))
            if _ends_in(op.result, bounded, activity)
        }
        """Masks of scores, whose cotangent is zero already wherever they give -inf, since the weight is."""

    def _may_ignore(self, op: Op) -> Iterable[Value]:
        """The operands of which an element may have no effect at all."""
        if isinstance(op, Select | Extract | Insert | Take | Gather | Custom):
            return op.operands()
        if isinstance(op, If | For):
            return [*op.operands(), *free_in(*op.regions())]
        if isinstance(op, Reduce | Scan):
            return () if combining_function(op) == "add" else op.operands()
        if isinstance(op, Elementwise):
            if op.function in (*_CHOICES, "tanh", "erf", *_EXPONENTIALS):
                return op.args if op.function in _CHOICES or op.args[0] in self.wild else ()
            return op.args[1:] if op.function == "div" else ()
        return ()


def _ends_in(value: Value, exponentials: Collection[Value], activity: Activity) -> bool:
    """Whether every active use of a value is in the argument of one of these exponentials, where -inf stays -inf."""
    for later in filter(activity.active.__contains__, activity.graph.later[value]):
        factors = [each for each in applies(later, "mul", "div") if each is not value]
        is_scaled = bool(factors) and is_uniform(factors[0]) and applies(later, "div")[1:] != (value,)
        is_shifted = bool(applies(later, "add")) or applies(later, "sub")[:1] == (value,)
        keeps = is_scaled or is_shifted or isinstance(later.op, If | Reshape | Cast | Select)
        if later not in exponentials and not (keeps and _ends_in(later, exponentials, activity)):
            return False
    return value not in map(written_tile, activity.writes)


def wild_values(body: Block, bounded: Collection[Value] = ()) -> set[Value]:
    """The values that may be infinite or NaN, or have such a derivative."""
    ops = list(body.walk())
    edges = (edge for op in ops for edge in (*_edges(op), *_value_edges(op)))
    graph = _Graph(edge for edge in edges if edge[0].dtype.is_float and edge[1].dtype.is_float)
    infinite = graph.downstream((op.result for op in ops if _makes_infinity(op)), bounded)
    return infinite | graph.downstream(op.result for op in ops if _is_singular(op) and op.result not in bounded)


def _value_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """The ways of a value that no gradient takes."""
    if isinstance(op, Custom):
        yield from zip(op.outputs, op.results)
    elif isinstance(op, StopGradient) or (isinstance(op, Elementwise) and op.function in _STEPS):
        yield next(op.operands()), op.result


def _makes_infinity(op: Op) -> bool:
    if isinstance(op, Load):
        return not math.isfinite(op.padding.fill)
    return isinstance(op, Constant) and not math.isfinite(op.value)


def _is_singular(op: Op) -> bool:
    """Whether finite operands can give a result or a derivative that is not."""
    if not isinstance(op, Elementwise) or not op.result.dtype.is_float or is_uniform(op.result):
        return False
    if op.function == "div":
        return not is_uniform(op.args[1])
    return op.function in _SINGULAR or op.function in _EXPONENTIALS
