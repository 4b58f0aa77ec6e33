"""The hand-written helpers in `library.cuh`, of which a kernel gets those that it uses."""

import functools
import re
from pathlib import Path

_WORD = re.compile(r"[A-Za-z_]\w*")


@functools.cache
def _paragraphs() -> list[tuple[str, set[str], set[str]]]:
    """Each paragraph with the name that it defines and the words that it uses, without the comments."""
    found = []
    for text in Path(__file__).with_name("library.cuh").read_text().split("\n\n"):
        if code := re.sub(r"//.*", "", text).strip():
            heads = re.sub(r"(?m)^template <.*?>\s|__(shared|align)__\S* ", "", code)
            defined = re.findall(r"(?m)^(?:#define|struct|enum|(?:DEVICE|extern|__device__) \w+) (\w+)", heads)
            found.append((text.strip(), set(defined), set(_WORD.findall(code))))
    return found


def needed_by(source: str) -> str:
    """The first paragraph, and those that define what `source` names, directly or not."""
    (preamble, _, _), *rest = _paragraphs()
    words, chosen = set(_WORD.findall(source)), []
    for text, defined, used in reversed(rest):
        if defined & words:
            chosen.append(text)
            words |= used
    return "\n\n".join([preamble, *reversed(chosen)])
