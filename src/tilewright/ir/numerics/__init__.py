"""What the operations of `ir.arith` compute, on NumPy arrays of any shape.

The interpreter, the simulator and constant folding all use these, so they cannot disagree. No
function changes its arguments, but a result may share memory with one.
"""

from tilewright.ir.numerics.conversions import bitcast, cast, constant, number_of
from tilewright.ir.numerics.formats import Array, bits_of, host_dtype
from tilewright.ir.numerics.functions import elementwise, implementation

__all__ = [
    "Array",
    "bitcast",
    "bits_of",
    "cast",
    "constant",
    "elementwise",
    "host_dtype",
    "implementation",
    "number_of",
]
