"""How types, numbers, names and inline PTX are spelled in C++.

Every integer is unsigned, so that it wraps, and is cast where its sign matters. Floats of fewer
than 32 bits are held as their bits.
"""

import functools
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.dtypes import DType, bool_, float64
from tilewright.ir import numerics

_CONSTRAINTS = {"bool": "r", "u8": "r", "u16": "h", "u32": "r", "u64": "l", "f32": "f", "f64": "d"}


def c_type(dtype: DType) -> str:
    if dtype is bool_:
        return "bool"
    return f"{'f' if dtype.is_float and dtype.bytes >= 4 else 'u'}{8 * dtype.bytes}"


def ptx_type(dtype: DType) -> str:
    return f"s{dtype.bitwidth}" if dtype.is_signed else dtype.short


def per_word(dtype: DType) -> int:
    """How many elements of a vector share a 32-bit register. Each bool has a predicate of its own."""
    return 1 if dtype is bool_ else max(4 // dtype.bytes, 1)


def signed(dtype: DType, element: str) -> str:
    """An integer with the sign that its type says."""
    return f"(i{dtype.bitwidth}){element}" if dtype.is_signed else element


def to_bits(dtype: DType, element: str) -> str:
    return f"bits({element})" if c_type(dtype)[0] == "f" else element


def from_bits(dtype: DType, bits: str) -> str:
    """The element in the low end of an unsigned integer."""
    if dtype.bitwidth == 4:
        return f"u8(({bits}) & 15)"
    return f"as_{c_type(dtype)}({bits})" if c_type(dtype)[0] == "f" else f"{c_type(dtype)}({bits})"


def literal(value: bool | int | float, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    if dtype.is_float:
        return _float_literal(struct.pack("d", value), dtype)
    if value < 0 or dtype.bytes < 4:
        return f"{c_type(dtype)}({value}{'ull' if value < -(2**31) else ''})"
    return f"{value:{'#x' if value > 0xFFFF else 'd'}}{'u' if dtype.bytes == 4 else 'ull'}"


@functools.lru_cache(1024)
def _float_literal(packed: bytes, dtype: DType) -> str:
    """The number comes as bytes, because 0.0 and -0.0 are one key and a NaN is none."""
    rounded = numerics.constant(struct.unpack("d", packed)[0], dtype)
    if dtype.bytes < 4 or not math.isfinite(rounded):
        bits = f"{int(numerics.bits_of(rounded)):#x}"
        return f"{c_type(dtype)}({bits})" if dtype.bytes < 4 else from_bits(dtype, bits)
    text = repr(float(rounded)) if dtype is float64 else f"{rounded[()]!s}f"
    return f"({text})" if text.startswith("-") else text


def string(text: str) -> str:
    """A string literal that can hold any text."""

    def escape(match: re.Match[bytes]) -> bytes:
        return rb"\n" if match[0] == b"\n" else rb"\%03o" % match[0][0]

    escaped = re.sub(rb'[^ -~]|["\\?]', escape, text.encode(errors="backslashreplace"))
    return f'"{escaped.decode()}"'


def file_name(path: str) -> str:
    """A literal for `#line`. NVVM copies it into the PTX without escapes, and ptxas reads only ASCII."""
    return string(re.sub(r'[^ -~]|"', "_", path.replace("\\", "/")))


def comment(text: str) -> str:
    """A comment that no text can leave, or continue on the next line."""
    return "// " + re.sub(r"[^ -~]", " ", text).replace("??", "? ?").rstrip("\\ ")


def identifier(text: str) -> str:
    """The letters and digits of a name. It may be empty, or a keyword."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", text)).lstrip("0123456789_")


@dataclass(frozen=True, slots=True)
class Register:
    """An operand of inline PTX: a C++ expression of a type. `access` is `=` or `+` for an output."""

    type: str
    text: str
    access: str = ""

    def __str__(self) -> str:
        widened = self.type in ("bool", "u8") and not self.access
        return f'"{self.access}{_CONSTRAINTS[self.type]}"({"(u32)" * widened}{self.text})'


Operand = Register | Sequence[Register] | int


def asm(template: str, *operands: Operand, when: str | None = None, volatile: bool = True) -> str:
    """An asm statement. `$0` in `template` stands for the first operand, and a sequence gets braces.

    With `when`, the last instruction runs only where that C++ condition holds.
    """
    groups = [[each] if isinstance(each, Register) else each for each in operands]
    registers = [register for group in groups if not isinstance(group, int) for register in group]
    if when is not None:
        registers.append(Register("bool", when))
    outputs = [register for register in registers if register.access]
    inputs = [register for register in registers if not register.access]
    numbers = {id(register): f"%{n}" for n, register in enumerate(outputs + inputs)}

    def spell(match: re.Match[str]) -> str:
        operand = operands[int(match[1])]
        if isinstance(operand, int):
            return str(operand)
        if isinstance(operand, Register):
            return numbers[id(operand)]
        return "{" + ", ".join(numbers[id(register)] for register in operand) + "}"

    code = re.sub(r"\$(\d+)", spell, template.replace("%", "%%")) + ";" * (template[-1] != ":")
    if when is not None:
        before, gap, last = code.rpartition("; ")
        code = f".reg .pred p; setp.ne.u32 p, {numbers[id(registers[-1])]}, 0; {before}{gap}@p {last}"
    if code.startswith(".reg"):
        code = f"{{{code}}}"
    lists = [", ".join(map(str, outputs)), ", ".join(map(str, inputs)), '"memory"' * volatile]
    tail = "".join(f" : {each}".rstrip() for each in lists).rstrip(" :").replace(": : :", ":::").replace(": :", "::")
    return f'asm{" volatile" * volatile}("{code}"{tail});'
