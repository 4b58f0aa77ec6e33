"""Compiling kernels ahead of time, and running kernels that other front ends made. See docs/export.md."""

from tilewright.compilation import ir
from tilewright.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    ConstantValue,
    DataclassConstraint,
    ListConstraint,
    MulticastArrayConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)
from tilewright.compilation._export import export_kernel
from tilewright.compilation._foreign import load_kernels
from tilewright.compilation._signature import (
    CallingConvention,
    KernelSignature,
    demangle_kernel_name,
    mangle_kernel_name,
)

__all__ = [
    "ArrayConstraint",
    "CallingConvention",
    "ConstantConstraint",
    "ConstantValue",
    "DataclassConstraint",
    "KernelSignature",
    "ListConstraint",
    "MulticastArrayConstraint",
    "ParameterConstraint",
    "ScalarConstraint",
    "TupleConstraint",
    "demangle_kernel_name",
    "export_kernel",
    "ir",
    "load_kernels",
    "mangle_kernel_name",
]
