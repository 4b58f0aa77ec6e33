"""Runs the printed source of a one-thread kernel on the CPU, with C++ in place of its inline PTX."""

import ctypes
import re
import subprocess
from pathlib import Path

_ASM = re.compile(r'asm(?: volatile)?\("(.*?)"(.*)\);')
_OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)(?=, "| :|$)')
_GUARD = re.compile(r"\{\.reg \.pred p; setp\.ne\.u32 p, (%\d+), 0; @p (.*)\}")
_CHOICE = re.compile(r"\{\.reg \.pred p; setp\.(lt|gt)\.s32 p, %0, %1; selp\.b32 %0, %0, %1, p;\}")
_MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_FORMULAS = {
    **{"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "fma": "fma(a, b, c)"},
    **{"sqrt": "sqrt(a)", "ex2": "exp2(a)", "and": "a & b", "or": "a | b", "xor": "a ^ b", "exch": "b"},
    **{"rcp": "1 / a", "min": "least(a, b)", "max": "greatest(a, b)", "cas": "a == b ? c : a"},
}
_TYPES = {"f16": "_Float16", "s32": "i32", "s64": "i64", "b16": "u16", "b32": "u32", "b64": "u64"}


def _instruction(text):
    if chooses := _CHOICE.fullmatch(text):
        return f"%0 = {'min' if chooses[1] == 'lt' else 'max'}((i32)%0, (i32)%1);"
    opcode, _, rest = text.rstrip(";").partition(" ")
    (name, *words), args = opcode.split("."), re.findall(r"%\d+", rest)
    type = _TYPES.get(words[-1], words[-1])
    if name in ("ld", "st"):
        address, data = (args[-1], args[:-1]) if name == "ld" else (args[0], args[1:])
        return f"{name}<{type}>({address}, {', '.join(data)});"
    if name in ("atom", "red"):
        result, (address, *given) = (f"{args[0]}", args[1:]) if name == "atom" else ("", args)
        named = "".join(f", {letter} = as<{type}>({arg})" for letter, arg in zip("bc", given))
        keep = f"ld<{type}>({address}, {result}); " * bool(result)
        cell = f"*({type}*)({address})"
        return f"{{ {type} a = {cell}{named}; {keep}{cell} = {_FORMULAS[words[3]]}; }}"
    rounding = f"Rounded mode({next((_MODES[word[:2]] for word in words if word[:2] in _MODES), 'FE_TONEAREST')});"
    if name == "cvt":
        target = _TYPES.get(words[-2], words[-2])
        value = f"saturated<{target}>(nearbyint(x))" if words[0].endswith("i") else f"({target})x"
        body = f"volatile {type} x = as<{type}>({args[1]}); volatile {target} y = {value};"
        return f"{{ {rounding} {body} {args[0]} = as<decltype({args[0]})>(({target})y); }}"
    formula = re.sub(r"\b([abc])\b", r"\1_", _FORMULAS[name])
    if type == "f16x2":
        named = f"a_ = as<Halves>({args[1]}), b_ = as<Halves>({args[2]})"
        return f"{{ Halves {named}; {args[0]} = as<u32>({formula}); }}"
    flush = "ftz" if "ftz" in words else ""
    named = ", ".join(f"{letter}_ = {flush}({arg})" for letter, arg in zip("abc", args[1:]))
    return f"{{ {rounding} volatile {type} {named}, y = {formula}; {args[0]} = {flush}(y); }}"


def _statement(match):
    code, operands = match[1], _OPERAND.findall(match[2])
    guarded = _GUARD.fullmatch(code)
    text = f"if ({guarded[1]}) {_instruction(guarded[2])}" if guarded else _instruction(code)
    return re.sub(r"%(\d+)", lambda number: operands[int(number[1])], text)


def run(source, symbol, memory, folder):
    """Returns the memory after the kernel, whose one argument is its address."""
    shim = Path(__file__).with_name("host.h")
    library = folder / f"{symbol}.so"
    options = ["-std=c++17", "-w", "-frounding-math", "-shared", "-fPIC", "-include", shim]
    translated = _ASM.sub(_statement, source)
    subprocess.run(["g++", *options, "-xc++", "-", "-o", library], input=translated, text=True, check=True)
    buffer = ctypes.create_string_buffer(bytes(memory))
    getattr(ctypes.CDLL(str(library)), symbol)(buffer)
    return buffer.raw
