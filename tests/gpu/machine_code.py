"""Looks in SASS for registers that are written while a wgmma may still be reading its left operand from them."""

import re
from typing import NamedTuple

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);", re.MULTILINE)
_REGISTER = re.compile(r"R(\d+)")
_OPERAND_REGISTERS = 4
_MOST_GROUPS = 8  # beyond which the oldest are taken for one


class Instruction(NamedTuple):
    is_predicated: bool
    opcode: str
    operands: list[str]


def overwritten_operands(sass):
    """The instructions that do so, on any path."""
    code, labels = _parse(sass)
    found, seen = set(), set()
    pending = [(0, (frozenset(),))]  # the registers that each group in flight reads. The last is not yet committed.
    while pending:
        if (state := pending.pop()) in seen or state[0] == len(code):
            continue
        seen.add(state)
        position, groups = state
        instruction = code[position]
        if any(not group.isdisjoint(_written(instruction)) for group in groups):
            found.add(f"{instruction.opcode} {', '.join(instruction.operands)}")
        groups = _in_flight_after(instruction, groups)
        pending += [(following, groups) for following in _successors(instruction, position, labels)]
    return sorted(found)


def reads_registers(sass):
    return any(map(_left_operand, _parse(sass)[0]))


def _parse(sass):
    code, labels = [], {}
    for label, predicate, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(bool(predicate), opcode, [each.strip() for each in operands.split(",")]))
    return code, labels


def _successors(instruction, position, labels):
    is_jump = instruction.opcode.split(".")[0] in ("BRA", "EXIT", "RET")
    targets = [labels[name] for name in re.findall(r"\.L\w+", instruction.operands[-1])] if is_jump else []
    may_go_on = not is_jump or instruction.is_predicated or len(instruction.operands) > 1
    return [*targets, position + 1] if may_go_on else targets


def _in_flight_after(instruction, groups):
    *committed, open_group = groups
    if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        left = int(instruction.operands[1], 16)
        return *committed[max(len(committed) - left, 0) :], open_group
    if "GMMA" not in instruction.opcode:
        return groups
    groups = *committed, open_group | _left_operand(instruction)
    if instruction.operands[-1] == "gsb0":
        groups = *groups, frozenset()
    return groups if len(groups) <= _MOST_GROUPS else (groups[0] | groups[1], *groups[2:])


def _left_operand(instruction):
    return _run(instruction.operands[1], _OPERAND_REGISTERS) if "GMMA" in instruction.opcode else frozenset()


def _written(instruction):
    """The destination comes first, or behind a predicate that is one too. A store starts with its address."""
    name, *modifiers = instruction.opcode.split(".")
    operands = instruction.operands
    has_two = re.fullmatch(r"P\w", operands[0]) and name in ("SHFL", "LOP3", "ATOMG")
    if name.endswith("GMMA"):
        count = int(modifiers[0].split("x")[1]) // 2
    elif name == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    elif name == "HMMA" or "128" in modifiers:
        count = 4
    else:
        count = 2 if {"64", "WIDE"} & set(modifiers) or (name == "CS2R" and "32" not in modifiers) else 1
    return _run(operands[1 if has_two else 0], count)


def _run(operand, count):
    first = _REGISTER.fullmatch(operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()
