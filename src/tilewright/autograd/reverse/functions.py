"""The derivative of each elementwise function. At ties and at zero they are PyTorch's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.structure import applies
from tilewright.core.dtypes import float32, float64
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value

_ROUNDING = {float32: 2.0**-23, float64: 2.0**-52}
"""What rounding two constants may have done to their product."""


def _is_moderate(factor: float) -> bool:
    """Whether a constant is far from overflow and underflow."""
    return 2.0**-64 < abs(factor) < 2.0**64


@dataclass(frozen=True, eq=False)
class Term:
    """A tile with operators, so that derivatives can be written as formulas."""

    emitter: Emitter
    value: Value
    division: RoundingMode | None = None
    """How exactly it is divided by: as exactly as the forward kernel did."""

    def apply(self, function: str, *args: "Term | float") -> "Term":
        operands = [arg.value if isinstance(arg, Term) else arg for arg in args]
        rounding = self.division if function == "div" else None
        return Term(self.emitter, self.emitter.apply(function, *operands, rounding=rounding), self.division)

    def __call__(self, function: str) -> "Term":
        return self.apply(function, self)

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return self.apply("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        """Constant factors are gathered, as `ln 2` and `log2 e` are behind an exponential to base 2."""
        factor = constant_of(other.value) if isinstance(other, Term) else other
        earlier = applies(self.value, "mul")
        if factor is None or not earlier or (first := constant_of(earlier[1])) is None:
            return self.apply("mul", self, other)
        unscaled, product = replace(self, value=earlier[0]), first * factor
        if math.isclose(product, 1, rel_tol=_ROUNDING[self.value.dtype]):
            return unscaled
        return unscaled.apply("mul", unscaled, product) if _is_moderate(product) else self.apply("mul", self, other)

    def __truediv__(self, other: "Term") -> "Term":
        """By the reciprocal, which is computed only once for a divisor that is broadcast."""
        return self * other.apply("div", 1.0, other)

    def __neg__(self) -> "Term":
        return self("neg")

    def equals(self, other: "Term | float") -> "Term":
        return self.apply("eq", self, other)

    def choose(self, if_true: "Term | float", if_false: "Term | float") -> "Term":
        first, second = (side.value if isinstance(side, Term) else side for side in (if_true, if_false))
        return Term(self.emitter, self.emitter.where(self.value, first, second), self.division)


def _extremum(g: Term, out: Term, x: Term, y: Term) -> tuple[Term, ...]:
    share = x.equals(y).choose(g * 0.5, g)
    return out.equals(x).choose(share, 0.0), out.equals(y).choose(share, 0.0)


def _absolute(g: Term, out: Term, x: Term) -> tuple[Term, ...]:
    return (x.equals(0.0).choose(0.0, x.apply("lt", x, 0.0).choose(-g, g)),)


def _power(g: Term, out: Term, x: Term, y: Term) -> tuple[Term, ...]:
    is_flat = x.apply("and", x.equals(0.0), y.apply("le", 0.0, y))
    return y.equals(0.0).choose(0.0, g * y * x.apply("pow", x, y - 1.0)), is_flat.choose(0.0, g * out * x("log"))


def _angle(g: Term, out: Term, y: Term, x: Term) -> tuple[Term, ...]:
    squared = x * x + y * y
    scaled = squared.equals(0.0).choose(0.0, g / squared)
    return scaled * x, -(scaled * y)


DERIVATIVES: dict[str, Callable[..., tuple[Term, ...]]] = {
    "add": lambda g, out, x, y: (g, g),
    "sub": lambda g, out, x, y: (g, -g),
    "mul": lambda g, out, x, y: (g * y, g * x),
    "div": lambda g, out, x, y: (g / y, -(g / y * out)),
    "mod": lambda g, out, x, y: (g, -(g * x.apply("div", x, y)("floor"))),
    "fma": lambda g, out, x, y, z: (g * y, g * x, g),
    "neg": lambda g, out, x: (-g,),
    "abs": _absolute,
    **dict.fromkeys(("min", "max", "nan_min", "nan_max"), _extremum),
    "pow": _power,
    "atan2": _angle,
    "sqrt": lambda g, out, x: (g * 0.5 / out,),
    "rsqrt": lambda g, out, x: (g * out * out * out * -0.5,),
    "exp": lambda g, out, x: (g * out,),
    "exp2": lambda g, out, x: (g * out * math.log(2),),
    "expm1": lambda g, out, x: (g * (out + 1.0),),
    "log": lambda g, out, x: (g / x,),
    "log2": lambda g, out, x: (g / x * math.log2(math.e),),
    "log1p": lambda g, out, x: (g / (x + 1.0),),
    "erf": lambda g, out, x: (g * (-(x * x))("exp") * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, out, x: (g * x("cos"),),
    "cos": lambda g, out, x: (-(g * x("sin")),),
    "tan": lambda g, out, x: (g * (out * out + 1.0),),
    "sinh": lambda g, out, x: (g * x("cosh"),),
    "cosh": lambda g, out, x: (g * x("sinh"),),
    "tanh": lambda g, out, x: (g * (1.0 - out * out),),
}
"""From the result's cotangent, the result and the operands, the cotangent of each operand.

`floor` and `ceil` have no row, since nothing is active through them.
"""

NEVER_MULTIPLY = frozenset(["add", "sub", "neg", "abs", "min", "max", "nan_min", "nan_max"])
"""The functions whose derivative makes no NaN of a zero cotangent."""
