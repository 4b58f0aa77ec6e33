"""A kernel's constraints together, with the convention that passes its arguments and names it."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compilation import _mangling
from tilewright.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    MulticastArrayConstraint,
    ParameterConstraint,
    TupleConstraint,
    constraints_of,
    walk,
)
from tilewright.compilation._examples import constraints_for
from tilewright.runtime.kernel import kernel as Kernel


@dataclass(frozen=True, repr=False)
class CallingConvention:
    """How arguments are passed and symbols are spelt. Each version allows all that the one before does.

    >>> from tilewright.compilation import CallingConvention
    >>> CallingConvention.from_code("t2") == CallingConvention.cutile_python_v2()
    True
    """

    version: int

    @staticmethod
    def cutile_python_v1() -> "CallingConvention":
        """Scalars, arrays, lists of arrays, and constants that are numbers."""
        return CallingConvention(1)

    @staticmethod
    def cutile_python_v2() -> "CallingConvention":
        """Also tuples and constant extents."""
        return CallingConvention(2)

    @staticmethod
    def cutile_python_v3() -> "CallingConvention":
        """Also dataclasses, and constants of every kind."""
        return CallingConvention(3)

    @staticmethod
    def from_code(code: str) -> "CallingConvention":
        """The convention whose `code` this is."""
        if code not in ("t1", "t2", "t3"):
            raise ValueError(f"there is no calling convention {code!r}; the codes are t1, t2 and t3")
        return CallingConvention(int(code[1:]))

    @property
    def name(self) -> str:
        return f"cutile_python_v{self.version}"

    @property
    def code(self) -> str:
        """What stands for it in a symbol."""
        return f"t{self.version}"

    def __repr__(self) -> str:
        return f"CallingConvention({self.name!r}, {self.code!r})"


@dataclass(frozen=True, init=False)
class KernelSignature:
    """A constraint for each argument of a kernel, and the `symbol` to export it under: by default, a mangled name.

    A plain value stands for a `ConstantConstraint`, a plain tuple for a `TupleConstraint`, and an
    instance of a frozen dataclass for a `DataclassConstraint`.

    >>> from tilewright.compilation import CallingConvention, KernelSignature, ScalarConstraint
    >>> signature = KernelSignature([ScalarConstraint(ct.float32), 128], CallingConvention.cutile_python_v1())
    >>> signature.with_mangled_symbol("scale").symbol
    'scale_Kt1_Sf32_I128'
    """

    parameters: tuple[ParameterConstraint, ...]
    calling_convention: CallingConvention
    symbol: str | None

    def __init__(
        self, parameters: Iterable[Any], calling_convention: CallingConvention, symbol: str | None = None
    ) -> None:
        constraints = constraints_of(parameters)
        for constraint in walk(constraints):
            feature, since = _feature(constraint)
            if _checked(calling_convention).version < since:
                raise ValueError(f"{feature} need cutile_python_v{since} or later, not {calling_convention.name}")
        if not isinstance(symbol, str | None):
            raise TypeError(f"the symbol must be a string or None, not {symbol!r}")
        _check_groups(constraints)
        vars(self).update(parameters=constraints, calling_convention=_checked(calling_convention), symbol=symbol)

    def with_symbol(self, symbol: str | None) -> "KernelSignature":
        """A copy that is exported under `symbol`."""
        return KernelSignature(self.parameters, self.calling_convention, symbol)

    def with_mangled_symbol(self, function_name: str) -> "KernelSignature":
        """A copy whose symbol spells out the function's name and the constraints."""
        return self.with_symbol(mangle_kernel_name(function_name, self))

    @staticmethod
    def from_kernel_args(
        kernel: Kernel, kernel_args: Sequence[Any], calling_convention: CallingConvention, *, symbol: str | None = None
    ) -> "KernelSignature":
        """The signature that example arguments suggest. They may be host arrays.

        It keeps what happens to hold for them, such as alignment, and the exported kernel relies on all of it.
        """
        parameters = constraints_for(kernel, kernel_args, static_ones=_checked(calling_convention).version >= 2)
        signature = KernelSignature(parameters, calling_convention, symbol)
        return signature.with_mangled_symbol(kernel.__name__) if symbol is None else signature


def mangle_kernel_name(function_name: str, kernel_signature: KernelSignature) -> str:
    """The symbol that spells out the signature, as cuTile would.

    >>> from tilewright.compilation import CallingConvention, KernelSignature, mangle_kernel_name
    >>> mangle_kernel_name("fill", KernelSignature([64], CallingConvention.cutile_python_v1()))
    'fill_Kt1_I64'
    """
    return f"{function_name}_K{kernel_signature.calling_convention.code}{_mangling.mangle(kernel_signature.parameters)}"


def demangle_kernel_name(
    symbol: str, *, allowed_dataclasses: Iterable[type] = (), allowed_enums: Iterable[type] = ()
) -> tuple[str, KernelSignature]:
    """The function's name and the signature in a mangled name. Any class that it names must be listed as allowed.

    >>> name, signature = ct.compilation.demangle_kernel_name("fill_Kt1_I64")
    >>> name, signature.parameters[0].value
    ('fill', 64)
    """
    if not (match := re.fullmatch(r"(.*)_K(t[0-9]+)[^K]*", symbol, re.DOTALL)):
        raise ValueError(f"{symbol!r} is not a mangled kernel name")
    parameters = _mangling.demangle(symbol, match.end(2), allowed_dataclasses, allowed_enums)
    signature = KernelSignature(parameters, CallingConvention.from_code(match[2]), symbol)
    if (usual := mangle_kernel_name(match[1], signature)) != symbol:
        raise ValueError(f"{symbol!r} is not a mangled kernel name; its signature is spelt {usual!r}")
    return match[1], signature


def _checked(convention: Any) -> CallingConvention:
    if not isinstance(convention, CallingConvention):
        raise TypeError(f"expected a convention such as CallingConvention.cutile_python_v3(), not {convention!r}")
    return convention


def _feature(constraint: ParameterConstraint) -> tuple[str, int]:
    """What a constraint uses, and the first version that has it."""
    match constraint:
        case TupleConstraint():
            return "tuples", 2
        case ArrayConstraint(shape_constant=extents) if set(extents) - {None}:
            return "constant extents", 2
        case DataclassConstraint():
            return "dataclasses", 3
        case MulticastArrayConstraint():
            return "multicast arrays", 3
        case ConstantConstraint(value) if isinstance(value, enum.Enum) or not isinstance(value, int | float):
            return f"{type(value).__name__} constants", 3
    return "", 1


def _check_groups(constraints: Sequence[ParameterConstraint]) -> None:
    members = defaultdict(list)
    for constraint in walk(constraints):
        for group in getattr(constraint, "alias_groups", ()):
            members[group].append(type(constraint))
    for group, kinds in members.items():
        if len(kinds) == 1:
            raise ValueError(f"the alias group {group!r} has one member; give () for what overlaps nothing")
        if len(set(kinds)) > 1:
            raise ValueError(f"the alias group {group!r} has a list's table and an array, which may not overlap")
