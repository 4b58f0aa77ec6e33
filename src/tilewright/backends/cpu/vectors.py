"""Values in LLVM assembly, with Python's operators.

A scalar or a Python number may stand wherever a vector does, and is then repeated in every lane.
"""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.core.dtypes import DType, bool_, float32, float64, int32, int64, tfloat32, unsigned

if TYPE_CHECKING:
    from tilewright.backends.cpu.code import Code

Number = bool | int | float
_NATIVE = {bool_: "i1", float32: "float", tfloat32: "float", float64: "double"}


def type_name(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for a type. Floats of fewer than 32 bits are held as their bits."""
    element = _NATIVE.get(dtype) or ("ptr" if dtype.is_pointer else f"i{8 * dtype.bytes}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    element = type_name(dtype)
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(value: Number, dtype: DType) -> str:
    if type_name(dtype) == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    if type_name(dtype) in ("float", "double"):
        return "0x" + struct.pack(">d", value).hex()
    return f"inttoptr (i64 {value} to ptr)" if dtype.is_pointer else str(int(value))


def _operator(floats: str, signed: str, others: str = "", neutral: int | None = None, swap: bool = False) -> Any:
    def apply(self: "Vec", other: "Vec | Number") -> "Vec":
        if self.dtype.is_float:
            name = floats
        elif neutral is not None and (other.known if isinstance(other, Vec) else other) == neutral:
            return self
        else:
            name = signed if self.dtype.is_signed else others or signed
        return self.binary(name, other, swap)

    return apply


class Vec:
    """`lanes` elements in registers. One lane is a scalar."""

    __slots__ = ("code", "depth", "dtype", "known", "lanes", "text")

    def __init__(
        self, code: "Code", dtype: DType, lanes: int, text: str, depth: int = 0, known: Number | None = None
    ) -> None:
        self.code = code
        self.dtype = dtype
        self.lanes = lanes
        self.text = text
        self.depth = depth  # of the scope that defines it
        self.known = known  # the number in every lane, if it is a constant

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, other: "Vec | Number") -> "Vec":
        return other if isinstance(other, Vec) else self.code.constant(other, self.dtype)

    def beside(self, *others: "Vec | Number") -> list["Vec"]:
        """This value and the others, all with the same number of lanes."""
        values = [self, *map(self.like, others)]
        lanes = max(value.lanes for value in values)
        return [value.splat(lanes) for value in values]

    def binary(self, instruction: str, other: "Vec | Number", swap: bool = False) -> "Vec":
        a, b = self.beside(other)[:: -1 if swap else 1]
        dtype = bool_ if "cmp" in instruction else self.dtype
        return self.code.pure(dtype, a.lanes, f"{instruction} {a}, {b.text}", a, b)

    __add__ = __radd__ = _operator("fadd contract", "add", neutral=0)
    __sub__ = _operator("fsub contract", "sub", neutral=0)
    __rsub__ = _operator("fsub contract", "sub", swap=True)
    __mul__ = __rmul__ = _operator("fmul contract", "mul", neutral=1)
    __truediv__ = _operator("fdiv", "sdiv", "udiv", neutral=1)  # as in C
    __rtruediv__ = _operator("fdiv", "sdiv", "udiv", swap=True)
    __mod__ = _operator("frem", "srem", "urem")  # as in C
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or", neutral=0)
    __xor__ = _operator("", "xor", neutral=0)
    __lshift__ = _operator("", "shl", neutral=0)
    __rlshift__ = _operator("", "shl", swap=True)
    __rshift__ = _operator("", "ashr", "lshr", neutral=0)
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    eq = _operator("fcmp oeq", "icmp eq")
    ne = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Vec":
        return self.code.pure(self.dtype, self.lanes, f"fneg {self}", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> "Vec":
        return self ^ (True if self.dtype is bool_ else -1)

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs") if self.dtype.is_float else (self < 0).where(-self, self)

    def at_most(self, limit: "Vec | Number") -> "Vec":
        """The lesser of the two; a NaN in `self` stays."""
        return (self > limit).where(self.like(limit), self)

    def at_least(self, limit: "Vec | Number") -> "Vec":
        """The greater of the two; a NaN in `self` stays."""
        return (self < limit).where(self.like(limit), self)

    def is_nan(self) -> "Vec":
        return self.binary("fcmp uno", self)

    def sign_bit(self) -> "Vec":
        return self.bits() >= 1 << self.dtype.bitwidth - 1

    def where(self, if_true: "Vec | Number", if_false: "Vec | Number") -> "Vec":
        """Chooses by this bool. At most one choice is a Python number."""
        model = if_true if isinstance(if_true, Vec) else if_false
        assert isinstance(model, Vec)
        mask, a, b = self.beside(model.like(if_true), model.like(if_false))
        return self.code.pure(a.dtype, a.lanes, f"select {mask}, {a}, {b}", mask, a, b)

    def intrinsic(self, name: str, *others: "Vec | Number") -> "Vec":
        """One of LLVM's functions whose operands and result have one type."""
        args = self.beside(*others)
        lanes = args[0].lanes
        call = self.code.call_text(args[0].type, f"llvm.{name}.{mangled(self.dtype, lanes)}", *args)
        return self.code.pure(self.dtype, lanes, call, *args)

    # ---- Types

    def convert(self, instruction: str, dtype: DType) -> "Vec":
        target = type_name(dtype, self.lanes)
        if target == self.type:
            known = dtype.wrap(int(self.known)) if self.known is not None and dtype.is_integer else None
            return Vec(self.code, dtype, self.lanes, self.text, self.depth, known)
        return self.code.pure(dtype, self.lanes, f"{instruction} {self} to {target}", self)

    def to(self, dtype: DType) -> "Vec":
        """C's conversion between integers, float32 and float64."""
        source = self.dtype
        if self.known is not None and not source.is_float and dtype.is_integer:
            return self.code.constant(dtype.wrap(int(self.known)), dtype, self.lanes)
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype is float64 else "fptrunc", dtype)
        if source.is_float:
            return self.convert("fptosi" if dtype.is_signed else "fptoui", dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", dtype)
        extend = "sext" if source.is_signed else "zext"
        return self.convert("trunc" if dtype.bitwidth < source.bitwidth else extend, dtype)

    def view(self, dtype: DType) -> "Vec":
        """The same bits as another type that takes the same room."""
        return self.convert(
            "ptrtoint" if self.dtype.is_pointer else "inttoptr" if dtype.is_pointer else "bitcast", dtype
        )

    def bits(self) -> "Vec":
        return self.view(unsigned(8 * self.dtype.bytes))

    def offset(self, count: "Vec | int", dtype: DType) -> "Vec":
        """This pointer, moved by `count` elements of `dtype`."""
        count = count if isinstance(count, Vec) else self.code.constant(count, int64)
        if count.known == 0 and count.lanes == 1:
            return self
        text = f"getelementptr i{8 * dtype.bytes}, {self}, {count}"
        return self.code.pure(self.dtype, max(self.lanes, count.lanes), text, self, count)

    # ---- Lanes

    def splat(self, lanes: int) -> "Vec":
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if self.known is not None:
            return self.code.constant(self.known, self.dtype, lanes)
        return self.code.undefined(self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, number: "Vec | int") -> "Vec":
        if self.lanes == 1:
            return self
        at = number if isinstance(number, Vec) else self.code.constant(number, int32)
        return self.code.pure(self.dtype, 1, f"extractelement {self}, {at}", self, at)

    def with_lane(self, number: "Vec | int", element: "Vec") -> "Vec":
        if self.lanes == 1:
            return element
        at = number if isinstance(number, Vec) else self.code.constant(number, int32)
        return self.code.pure(self.dtype, self.lanes, f"insertelement {self}, {element}, {at}", self, element, at)

    def shuffle(self, picks: Sequence[int], other: "Vec | None" = None) -> "Vec":
        """The picked lanes of this vector followed by `other`."""
        if other is None and (self.lanes == 1 or list(picks) == list(range(self.lanes))):
            return self
        if len(picks) == 1:
            return self.lane(picks[0])
        other = other or self.code.undefined(self.dtype, self.lanes)
        text = f"shufflevector {self}, {other}, {self.code.vector(picks, int32)}"
        return self.code.pure(self.dtype, len(picks), text, self, other)

    def any(self) -> "Vec":
        if self.lanes == 1:
            return self
        call = self.code.call_text("i1", f"llvm.vector.reduce.or.v{self.lanes}i1", self)
        return self.code.pure(bool_, 1, call, self)

    def all(self) -> "Vec":
        return ~(~self).any()


def concatenate(parts: Sequence[Vec]) -> Vec:
    """A power of two of equal vectors, end to end."""
    if parts[0].lanes == 1:
        whole = parts[0].code.undefined(parts[0].dtype, len(parts))
        for number, part in enumerate(parts):
            whole = whole.with_lane(number, part)
        return whole
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2])]
    return parts[0]
