"""What the back ends that go through PTX have to know of ptxas."""

import re

_EXTREME = re.compile(r"(?m)^\s*(min|max)\.s32\s+(%r\d+), (\S+), (\S+);")


def may_lose_a_sign(ptx: str) -> bool:
    """ptxas 12.8 and 13.0 fuse max(max(a, -b), c) of signed integers into one instruction, and forget the minus.

    Code with that pattern has to be assembled without optimisation.
    """
    negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
    extremes = re.findall(r"(?:min|max)\.s32\s+(%r\d+), (\S+), (\S+);", ptx) if negated else []
    results, operands = {result for result, *_ in extremes}, {each for _, *pair in extremes for each in pair}
    return any(negated & {a, b} and (result in operands or results & {a, b}) for result, a, b in extremes)


def keep_signs(ptx: str) -> str:
    """The same PTX in a form that is safe to hand to a driver, whose own ptxas may have that fault.

    Each signed minimum and maximum becomes a comparison and a selection, which ptxas fuses correctly.
    """

    def compare_and_select(match: re.Match[str]) -> str:
        function, result, a, b = match.groups()
        comparison = f"setp.{'lt' if function == 'min' else 'gt'}.s32 chosen, {a}, {b}"
        return f"{{.reg .pred chosen; {comparison}; selp.b32 {result}, {a}, {b}, chosen;}}"

    return _EXTREME.sub(compare_and_select, ptx) if may_lose_a_sign(ptx) else ptx
