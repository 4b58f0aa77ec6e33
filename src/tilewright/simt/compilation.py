"""Signatures for `compile_simt`: what `cuda.lang.compilation` resolves to."""

from collections.abc import Sequence
from typing import Any

from tilewright import compilation
from tilewright.compilation import (
    ArrayConstraint,
    CallingConvention,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)

__all__ = [
    "ArrayConstraint",
    "CallingConvention",
    "ConstantConstraint",
    "DataclassConstraint",
    "KernelSignature",
    "ListConstraint",
    "ParameterConstraint",
    "ScalarConstraint",
    "TupleConstraint",
]


class KernelSignature(compilation.KernelSignature):
    """A tile kernel's signature, but for the calling convention, which is by default the newest."""

    def __init__(
        self, parameters: Sequence[Any], calling_convention: CallingConvention | None = None, symbol: str | None = None
    ) -> None:
        super().__init__(parameters, calling_convention or CallingConvention.cutile_python_v3(), symbol)
