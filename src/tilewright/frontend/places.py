"""The places outside a kernel whose values are compiled into it, and how each is read again."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

ABSENT: Any = ...
"""What an empty place holds. That a global is missing matters too: it lets a built-in show through."""


class Access(enum.IntEnum):
    """How a value is found in its holder. The native launch path has the same numbers."""

    ITEM = 0  # of a dict, such as a module's globals
    CELL = 1  # a variable of an enclosing function
    CODE = 2  # a function's `__code__`, which reloaders replace in place
    MEMBER = 3  # of a class or its bases, as it stands in their dicts
    ATTRIBUTE = 4  # one that is stored, and so gives the same object each time
    INDEX = 5  # of a list
    CONTENTS = 6  # a tuple of all that a list or a set holds, or of a dict's keys and values in turn


class Capture(NamedTuple):
    """A place, and what it held. The native launch path reads these too."""

    holder: Any
    key: Any
    value: Any
    access: Access

    @staticmethod
    def of(access: Access, holder: Any, key: Any = None) -> "Capture":
        return Capture(holder, key, _read(access, holder, key), access)

    @property
    def place(self) -> Hashable:
        return id(self.holder), self.key, self.access

    def again(self) -> "Capture":
        """The same place, with what it holds now."""
        return Capture.of(self.access, self.holder, self.key)

    @property
    def is_current(self) -> bool:
        now = _read(self.access, self.holder, self.key)
        if self.access is Access.CONTENTS:
            return len(now) == len(self.value) and all(new is old for new, old in zip(now, self.value))
        return now is self.value


def member(cls: type, name: str) -> Any:
    """What a class or its bases declare under a name, before any descriptor acts."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def _read(access: Access, holder: Any, key: Any) -> Any:
    match access:
        case Access.ITEM:
            return dict.get(holder, key, ABSENT)
        case Access.CELL:
            try:
                return holder.cell_contents
            except ValueError:
                return ABSENT
        case Access.CODE:
            return holder.__code__
        case Access.MEMBER:
            return member(holder, key)
        case Access.ATTRIBUTE:
            return getattr(holder, key, ABSENT)
        case Access.INDEX:
            return holder[key] if -len(holder) <= key < len(holder) else ABSENT
    if isinstance(holder, dict):
        return tuple(part for item in dict.items(holder) for part in item)
    return tuple(holder)
