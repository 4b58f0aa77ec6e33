"""Calling code that is not Python: inline PTX, and `__device__` functions in CUDA C++."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import DType, uint32, uint64
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.frontend.session import builder
from tilewright.frontend.values import Formatted, computed, describe, ir, leaves
from tilewright.ir.nodes import Value
from tilewright.ir.types import Type
from tilewright.lang import operands
from tilewright.lang.operands import as_dtype, as_scalar, as_tile, constant_flag, constant_int, expected
from tilewright.lang.tiles import Tile
from tilewright.simt.context import context
from tilewright.simt.copies import TensorMap
from tilewright.simt.pointers import Array, Pointer, PointerType, address_in, as_pointer, from_bits, to_bits
from tilewright.simt.values import Scalar, emit, integer, intrinsic, reinterpret, wrap
from tilewright.thread import ops, simt

_REGISTERS = {"h": dtypes.uint16, "r": uint32, "l": uint64, "f": dtypes.float32, "d": dtypes.float64}
_PLACEHOLDER = re.compile(r"%%|[%$](\d+)")

# ---- Inline PTX


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | Formatted) or any(map(computed, leaves(value))):
        raise expected(what, "a constant string", value)
    return str(value)


def _check_geometry(code: str) -> None:
    """Foreign code asks the hardware where it is, which has blocks and clusters of one axis."""
    geometry = context().geometry
    threads = geometry.block and geometry.block[1:] != (1, 1) and re.search(r"%n?tid\b|threadIdx|blockDim|cub::", code)
    blocks = geometry.cluster[1:] != (1, 1) and re.search(r"%\w*(ctaid|clusterid)\b|blockIdx|gridDim", code)
    if found := threads or blocks:
        raise TileUnsupportedFeatureError(
            f"Foreign code that uses `{found[0]}` needs {'blocks' if threads else 'clusters'} of one axis; "
            "launch it so, or pass it the position as an argument"
        )


def _in_register(value: Any, letter: str) -> Value:
    register = _REGISTERS[letter]
    if isinstance(value, Pointer) and not isinstance(value._home, TensorMap):
        value = wrap(address_in(value, "A pointer in inline PTX", *ops.Space))
    value = as_scalar(value._address if isinstance(value, Pointer) else value, "An operand of inline PTX")
    if not isinstance(value, Tile) or value.dtype is dtypes.bool_:
        if isinstance(value, float) and not register.is_float:
            raise TileTypeError(f"The constraint `{letter}` does not take the float {value}")
        return ir(operands.convert(value, register))
    _check_width(value.dtype, letter)
    return ir(reinterpret(value, register, ()))


def _check_width(dtype: DType, letter: str) -> None:
    if dtype.bitwidth != _REGISTERS[letter].bitwidth or dtype.is_pointer:
        raise TileTypeError(
            f"The constraint `{letter}` is for numbers of {_REGISTERS[letter].bitwidth} bits, not {dtype}"
        )


@intrinsic
def inline_ptx(ptx_code: str, *constraint_pairs: tuple[str, Any], pure: bool = False) -> tuple[Any, ...]:
    """Runs PTX, as `asm volatile` does in CUDA C++, and gives a tuple of its outputs.

    `%0`, `%1`... name the pairs in order. An output is `("=r", dtype)`, an input `("r", value)`, and
    `("+r", value)` is both. The letters are h, r and l for 16, 32 and 64 bits, f and d for floats,
    n for a constant integer, and p for a pointer or, with a bool, a predicate. Code that is `pure`
    may be moved, merged or dropped.
    """
    code, pairs = _text(ptx_code, "The PTX"), list(enumerate(constraint_pairs))
    _check_geometry(code)
    for _, pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and re.fullmatch(r"[=+]?[hrlfdp]|n", str(pair[0]))):
            raise expected("Each operand of inline PTX", 'a pair such as ("=r", int32) or ("f", x)', pair)
    if any(constraint.endswith("p") for constraint, _ in constraint_pairs):
        return _with_p_resolved(code, constraint_pairs, pure)
    updated, written, read = ([(n, *pair) for n, pair in pairs if pair[0][:-1] == mode] for mode in ("+", "=", ""))
    names = {n: str(constant_int(value, "An operand for `n`")) for n, constraint, value in read if constraint == "n"}
    read = [each for each in read if each[0] not in names]
    names |= {n: f"${place}" for place, (n, _, _) in enumerate(updated + written + read)}

    def rename(match: re.Match[str]) -> str:
        if match[1] and int(match[1]) not in names:
            raise TileValueError(f"The PTX names {match[0]}, but has only {len(names)} operands")
        return names[int(match[1])] if match[1] else "%"

    args = tuple(_in_register(value, constraint[-1]) for _, constraint, value in read + updated)
    wanted = {n: as_tile(value).dtype for n, _, value in updated} | {n: as_dtype(dtype) for n, _, dtype in written}
    for n, constraint, _ in updated + written:
        _check_width(wanted[n], constraint[-1])
    op = simt.Ptx(_PLACEHOLDER.sub(rename, code), args, len(updated), constant_flag(pure, "`pure`"))
    results = builder().emit(op, *(Type(_REGISTERS[constraint[-1]]) for _, constraint, _ in updated + written))
    outputs = dict(zip(wanted, results))
    return tuple(reinterpret(wrap(outputs[n]), wanted[n], ()) for n in sorted(outputs))


def _with_p_resolved(code: str, pairs: Sequence[tuple[str, Any]], pure: bool) -> tuple[Any, ...]:
    """Passes each pointer as its address, and each predicate through an integer, which is all that CUDA C++ has."""
    plain: list[tuple[str, Any]] = []
    restorers: list[Callable[[Any], Any]] = []
    predicates: dict[int, str] = {}
    for number, (constraint, given) in enumerate(pairs):
        mode = constraint[:-1]
        pair, restore = _resolved(mode, given) if constraint.endswith("p") else ((constraint, given), _unchanged)
        plain.append(pair)
        if mode:
            restorers.append(restore)
        if restore is _is_set:
            predicates[number] = mode

    def rename(match: re.Match[str]) -> str:
        return f"operand{match[1]}" if match[1] and int(match[1]) in predicates else match[0]

    before = "".join(f".reg .pred operand{n}; " for n in predicates)
    before += "".join(f"setp.ne.u32 operand{n}, %{n}, 0; " for n, mode in predicates.items() if mode != "=")
    after = "".join(f"selp.u32 %{n}, 1, 0, operand{n}; " for n, mode in predicates.items() if mode)
    if predicates:
        code = f"{{ {before}{_PLACEHOLDER.sub(rename, code)}\n{after}}}"
    return tuple(restore(output) for restore, output in zip(restorers, inline_ptx(code, *plain, pure=pure)))


def _resolved(mode: str, given: Any) -> tuple[tuple[str, Any], Callable[[Any], Any]]:
    """The ordinary operand that stands for one with the letter p, and what turns its output back."""
    dtype = as_dtype(given) if mode == "=" else given.dtype if isinstance(given, Pointer) else as_tile(given).dtype
    if dtype is dtypes.bool_:
        return (f"{mode}r", uint32 if mode == "=" else operands.convert(given, uint32)), _is_set
    if not isinstance(dtype, PointerType):
        raise TileTypeError(f"The constraint `p` is for pointers and bools, not {dtype}")
    letter = "l" if dtype.bitwidth == 64 else "r"
    if mode == "=":
        given = _REGISTERS[letter]
    elif not isinstance(given._home, TensorMap):
        given = to_bits(given, _REGISTERS[letter])
    return (mode + letter, given), lambda bits: from_bits(bits, dtype)


def _unchanged(output: Any) -> Any:
    return output


def _is_set(output: Any) -> Any:
    return output != 0


@intrinsic
def ptx_comment(comment: str) -> None:
    """Leaves a comment in the PTX."""
    lines = _text(comment, "The comment").replace("$", " ").splitlines()
    builder().emit(simt.Ptx("".join(f"// {line.encode('ascii', 'replace').decode()}\n" for line in lines)))


@intrinsic
def clock(dtype: Any = uint32) -> Scalar:
    """The multiprocessor's count of cycles, as an integer of 32 or 64 bits."""
    if not (wanted := as_dtype(dtype)).is_integer or wanted.bitwidth < 32:
        raise expected("A clock's dtype", "an integer of 32 or 64 bits", dtype)
    return emit(simt.Clock(), uint64).astype(wanted)


@intrinsic
def nanosleep(nanoseconds: Any) -> None:
    """Lets the thread sleep, for at most twice this long."""
    builder().emit(simt.Ptx("nanosleep.u32 $0;", (integer(nanoseconds, "`nanoseconds`"),)))


# ---- CUDA C++


@dataclass(frozen=True)
class DeviceFunction:
    """A `__device__` function in CUDA C++, which per-thread code can call. An extension.

    `name` is how `source` would call it, with any namespace and template arguments. Numbers arrive
    as the C++ types of their dtypes, and pointers and arrays as pointers. `returns` is a dtype, or
    None for `void`. The source may include CUDA's and CUB's headers if they are installed.
    """

    source: str
    name: str
    returns: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not re.fullmatch(r"[A-Za-z_][\w:]*(<[^;{}]*>)?", str(self.name)):
            raise TypeError(f"DeviceFunction takes CUDA C++ source and a function's name, not {describe(self.name)}")
        if self.returns is not None and not isinstance(operands.adopt(self.returns), DType):
            raise TypeError(f"`returns` must be a dtype or None, not {self.returns!r}")

    def __call__(self, *args: Any) -> Scalar | None:
        context(f"{self.name}()")
        _check_geometry(self.source)
        values, pointees = zip(*map(_cpp_argument, args)) if args else ((), ())
        op = simt.Call(self.name, self.source, values, pointees)
        if self.returns is None:
            builder().emit(op)
            return None
        return emit(op, as_dtype(self.returns))

    def __repr__(self) -> str:
        return f"<CUDA C++ function {self.name}>"


vars(DeviceFunction.__call__)["_emits_ir"] = True


def _cpp_argument(value: Any) -> tuple[Value, DType | None]:
    if not isinstance(value, Pointer | Array):
        return ir(as_tile(as_scalar(value, "An argument for CUDA C++"))), None
    pointer = as_pointer(value, "An argument for CUDA C++")
    address, pointee = (
        address_in(pointer, "A pointer for CUDA C++", ops.Space.GLOBAL, ops.Space.SHARED),
        pointer.dtype.pointee,
    )
    return address, pointee if pointee in dtypes.ALL else dtypes.uint8 if pointee is None else uint64
