"""The class of tiles. Its operators and methods are the package's functions."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tilewright.lang as lang
from tilewright.core.dtypes import DType
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.modes import RoundingMode
from tilewright.frontend.values import Symbol, is_numeric
from tilewright.ir.builder import Number
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape, Type, padded

MAX_ELEMENTS = 1 << 24
"""The size of the largest tile, with each side rounded up to a power of two."""
MAX_RANK = 32


_Operator = Callable[["Tile", "Tile | float"], "Tile"]


def _operator(name: str, reflected: bool = False) -> _Operator:
    def method(self: "Tile", other: Any) -> Any:
        if not is_numeric(other):
            return NotImplemented
        return getattr(lang, name)(*((other, self) if reflected else (self, other)))

    return method


def _operators(name: str) -> tuple[_Operator, _Operator]:
    return _operator(name), _operator(name, reflected=True)


class Tile(Symbol):
    """An immutable block of elements, whose sides are constants. A scalar has no sides.

    Arithmetic, comparison and bitwise operators work element by element, with NumPy's
    broadcasting, and `@` is `matmul`. A subscript adds axes with None. As an extension, it also
    takes integers, and constant slices.

    >>> t = ct.arange(4, dtype=ct.int32)
    >>> t[:2, None] * 10 + t[::-1]
    [[3, 2, 1, 0], [13, 12, 11, 10]]
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators

    def __init__(self, type: Type, computed: Value | None = None, constant: Number | None = None) -> None:
        if type.shape and math.prod(held := padded(type.shape)) > MAX_ELEMENTS:
            note = "" if held == type.shape else f", since it is held as {held}"
            raise TileValueError(f"A tile of shape {type.shape} is over the limit of {MAX_ELEMENTS:,} elements{note}")
        if len(type.shape) > MAX_RANK:
            raise TileValueError(f"A tile of rank {len(type.shape)} is over the limit of {MAX_RANK} axes")
        super().__init__(type, computed, constant)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._type.dtype

    @property
    def shape(self) -> Shape:
        """The length of each side."""
        return self._type.shape

    @property
    def ndim(self) -> int:
        """The number of sides."""
        return len(self._type.shape)

    @property
    def T(self) -> "Tile":
        """The tile with its axes reversed, as in NumPy. An extension."""
        return lang.permute(self, tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any, *, rounding_mode: RoundingMode | None = None) -> "Tile":
        """The same as the function `astype`.

        >>> ct.load(vector, 0, 2).astype(ct.float32)
        [0.000000, 1.000000]
        """
        return lang.astype(self, dtype, rounding_mode=rounding_mode)

    def extract(self, index: Any, shape: Any) -> "Tile":
        """The same as the function `extract`.

        >>> ct.load(vector, 0, 8).extract(2, 2)
        [4, 5]
        """
        return lang.extract(self, index, shape)

    def insert(self, index: Any, value: Any) -> "Tile":
        """The same as the function `insert`.

        >>> ct.load(vector, 0, 4).insert(2, -1)
        [0, 1, -1, 3]
        """
        return lang.insert(self, index, value)

    def item(self) -> "Tile":
        """The only element, as a scalar.

        >>> ct.load(vector, 5, 1).item()
        5
        """
        return lang.reshape(self, ())

    def permute(self, axes: Any) -> "Tile":
        """The same as the function `permute`.

        >>> ct.load(matrix, (0, 0), (1, 2)).permute((1, 0))
        [[0], [1]]
        """
        return lang.permute(self, axes)

    def reshape(self, shape: Any) -> "Tile":
        """The same as the function `reshape`.

        >>> ct.load(vector, 0, 4).reshape((2, 2))
        [[0, 1], [2, 3]]
        """
        return lang.reshape(self, shape)

    def transpose(self, axis0: Any = None, axis1: Any = None) -> "Tile":
        """The same as the function `transpose`.

        >>> ct.load(matrix, (1, 1), (2, 2)).transpose()
        [[10, 14], [11, 15]]
        """
        return lang.transpose(self, axis0, axis1)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_lshift")
    __rshift__, __rrshift__ = _operators("bitwise_rshift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")

    def __eq__(self, other: Any) -> "Tile":  # type: ignore[override]
        return lang.equal(self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> "Tile":  # type: ignore[override]
        return lang.not_equal(self, other) if is_numeric(other) else NotImplemented

    def __divmod__(self, other: "Tile | float") -> tuple["Tile", "Tile"]:
        return lang.divmod(self, other) if is_numeric(other) else NotImplemented

    def __rdivmod__(self, other: float) -> tuple["Tile", "Tile"]:
        return lang.divmod(other, self) if is_numeric(other) else NotImplemented

    def __neg__(self) -> "Tile":
        return lang.negative(self)

    def __pos__(self) -> "Tile":
        return lang.operands.counted(self)

    def __abs__(self) -> "Tile":
        return lang.abs(self)

    def __round__(self, ndigits: int | None = None) -> "Tile":
        return lang.round(self, ndigits)

    def __invert__(self) -> "Tile":
        return lang.bitwise_not(self)

    def __getitem__(self, key: Any) -> "Tile":
        return lang.shapes.subscript(self, key)

    def __iter__(self) -> Iterator[NoReturn]:
        raise TileTypeError("A tile cannot be iterated over; use extract() or a reduction")

    def _number(self) -> Number:
        if self._constant is None or self.shape:
            raise TileTypeError(f"Expected a compile-time constant, not {self!r}")
        return self._constant

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise TileTypeError(f"Expected an integer, not {self!r}")
        return int(self)

    def __hash__(self) -> int:
        return hash(self._number())

    def __format__(self, spec: str) -> str:
        return repr(self) if self._constant is None or self.shape else format(self._constant, spec)

    def __repr__(self) -> str:
        constant = "" if self._constant is None or self.shape else f" = {self._constant}"
        return f"<tile[{self.dtype}, {self.shape}]{constant}>"


Scalar = int | float | Tile
"""A number: one of Python's, or a tile without sides."""
