"""What a function may read, as far as its bytecode shows. It serves where the front end does not run the source."""

import dis
import functools
import os
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

PACKAGE = __name__.partition(".")[0]


class Key(NamedTuple):
    """A constant subscript in a path."""

    value: Any


Path = tuple[Any, ...]
"""A name, then attributes' names and `Key`s: `config.SIZES[0]` is `("config", "SIZES", Key(0))`."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(1024)
def paths(code: CodeType) -> tuple[Path, ...]:
    """The paths that start at a name which the code loads from outside itself."""
    found: list[Path] = []
    is_open = False  # whether the value of the last path is on top of the stack, or just under `key`
    key = None
    for instruction in dis.get_instructions(code):
        kind, argument = instruction.opname, instruction.argval
        if kind == "EXTENDED_ARG":
            continue
        if is_open and not key and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] += (argument,)
        elif is_open and not key and kind in ("LOAD_CONST", "LOAD_SMALL_INT") and not isinstance(argument, slice):
            key = Key(argument)
        elif is_open and key and _is_subscript(instruction):
            found[-1] += (key,)
            key = None
        else:
            key = None
            is_open = kind in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
            if is_open:
                found.append((argument,))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += paths(constant)
    return tuple(dict.fromkeys(path for path in found if path[0] not in code.co_cellvars))


def _is_subscript(instruction: dis.Instruction) -> bool:
    """Python 3.14 counts it among the binary operators."""
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def mentions(code: CodeType) -> set[str]:
    """Every name that the code may use as an attribute, directly or through `getattr`."""
    return {name for inner in nested(code) for name in (*inner.co_names, *inner.co_consts) if isinstance(name, str)}


def package_of(definition: FunctionType | type) -> str:
    return (definition.__module__ or "").partition(".")[0]


def is_installed(function: FunctionType) -> bool:
    """Whether the function is of the standard library or of an installed package."""
    return function.__code__.co_filename.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
