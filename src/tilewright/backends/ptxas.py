"""What the back ends that go through PTX have to know of ptxas."""

import re


def may_lose_a_sign(ptx: str) -> bool:
    """ptxas 12.8 and 13.0 fuse max(max(a, -b), c) of signed integers into one instruction, and forget the minus.

    Code with that pattern has to be assembled without optimisation.
    """
    negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
    extremes = re.findall(r"(?:min|max)\.s32\s+(%r\d+), (\S+), (\S+);", ptx) if negated else []
    results, operands = {result for result, *_ in extremes}, {each for _, *pair in extremes for each in pair}
    return any(negated & {a, b} and (result in operands or results & {a, b}) for result, a, b in extremes)
