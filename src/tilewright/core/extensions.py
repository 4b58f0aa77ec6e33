"""All that Tilewright accepts and cuTile 1.9 does not. `TILEWRIGHT_STRICT=1` refuses each by its name here.

docs/from-cutile.md lists them in the same words.
"""

import enum
from typing import NoReturn

from tilewright.core.errors import TileExtensionError


class Extension(enum.Enum):
    # Tiles and arrays
    FUNCTION = "a function that cuTile lacks"
    SIDES = "a side that is no power of two"
    TILE_SUBSCRIPT = "an index or a partial slice of a tile"
    ARRAY_SUBSCRIPT = "a subscript of an array"
    CAT = "`cat` of more than two tiles, or of unequal ones"
    ROUNDED_TO_INTEGER = "a rounding mode from a float to an integer"
    ATOMIC_MASK = "a mask on an atomic function"
    ATOMIC_FLOAT_EXTREMUM = "an atomic minimum or maximum of floats"
    MIXED_BITWISE = "a bitwise operation on mixed types, or a shift of bools"
    FLOAT_DIVMOD = "`divmod` of floats"
    NARROW_SIGN = "unary `-` or `+` of a float that has no arithmetic"
    COMBINER = "a branch or a reduction in the function of `reduce` or `scan`"
    CONVERSION = "`int` or `float` of a run-time scalar"
    UNSIGNED_INDEX = "an unsigned bound of a range, or index of a tile"
    DESCENDING_RANGE = "a range that counts down"

    # Arguments
    VARIADIC = "`*args` as a kernel's parameter"
    NAMED_ARGUMENT = "an argument that is passed by name, or left to its default"
    ABSENT_ARGUMENT = "None for a parameter that is not a constant"
    FUNCTION_ARGUMENT = "a function as a constant argument"
    FLOAT64_ARGUMENT = "`ScalarFloat64`"

    # Python
    SYNTAX = "syntax that cuTile lacks"
    BUILTIN = "a built-in or a method that cuTile lacks"
    ITERATION = "iterating without `static_iter`, or unpacking what is no tuple"
    UNROLLED_RETURN = "`return` in an unrolled loop"
    LONG_UNROLLING = "unrolling more than 1,000 iterations"
    RETYPING = "a variable that changes its type in a loop"
    OBJECT = "a constant of a class that cuTile lacks"
    HUGE_INTEGER = "an integer of more than 64 bits"
    NAMED_TUPLE = "a named tuple"
    TUPLE_ORDER = "ordering tuples"
    OPERATOR = "an operator that cuTile has only for other operands"
    ATTRIBUTE = "an attribute that cuTile lacks"
    DATACLASS = "a feature of dataclasses that cuTile lacks"
    FORMAT = "a format that only Python has"

    def refuse(self, instance: str = "") -> NoReturn:
        """`instance` says what the kernel has, where the extension's name leaves that open."""
        detail = f": {instance}" if instance else ""
        raise TileExtensionError(f"TILEWRIGHT_STRICT refuses an extension to cuTile, {self.value}{detail}")
