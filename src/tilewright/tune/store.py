"""Winners on disk: one JSON file for each question that a search has answered.

Nothing here depends on Tilewright's version, so that results outlive an upgrade. Whatever changes
how a question is spelled needs a new `_FORMAT`, and must keep looking for the files of the old ones.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.errors import TileSyntaxError
from tilewright.core.settings import Settings
from tilewright.frontend.source import source_of
from tilewright.lang.annotations import ByTarget
from tilewright.runtime import arrays
from tilewright.runtime.arguments import is_record
from tilewright.runtime.buffers import Device
from tilewright.runtime.callables import Callables, representative
from tilewright.runtime.captures import is_literal
from tilewright.runtime.parameters import Declaration, fields_of
from tilewright.tune.naming import named_by

_FORMAT = 1
_FILE_NAME = re.compile(r"\w+-[0-9a-f]{32}\.json")
_ALIGNED_BYTES = 16


@dataclass(frozen=True)
class Question:
    """Which of `configs` is the fastest? Everything is `spelled`."""

    kernel: str
    code: str
    device: str
    arguments: dict[str, Any]
    configs: list[Any]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def default(settings: Settings) -> "Store":
        return Store(settings.cache_dir / "tuning")

    def get(self, question: Question) -> int | None:
        """The winner's place in `configs`. A damaged file is no answer."""
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            record = json.loads(self._path(question).read_bytes())
            if record["format"] == _FORMAT:
                return question.configs.index(record["winner"])
        return None

    def put(self, question: Question, winner: int, microseconds: float) -> None:
        """The file appears whole or not at all. Raises OSError."""
        answer = {"winner": question.configs[winner], "microseconds": round(microseconds, 2)}
        text = json.dumps({"format": _FORMAT, **vars(question), **answer}, indent=1)
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f".{uuid.uuid4().hex}.part"
        try:
            partial.write_text(text + "\n")
            os.replace(partial, self._path(question))
        finally:
            partial.unlink(missing_ok=True)

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.json") if _FILE_NAME.fullmatch(path.name))

    def _path(self, question: Question) -> Path:
        name = re.sub(r"\W", "_", question.kernel, flags=re.ASCII)[:64]
        return self.folder / f"{name}-{_digest([_FORMAT, vars(question)])}.json"


def code_of(kernel: FunctionType, hints: Mapping[str, Any]) -> str:
    """A digest of the source of a kernel and its helpers, the numbers and strings they name, and its hints."""
    functions, bindings = named_by(kernel)
    literals = [repr((name, value)) for name, value in bindings if is_literal(value)]
    return _digest([sorted(set(map(_text_of, functions))), sorted(set(literals)), spelled(hints)])


def _text_of(function: FunctionType) -> str:
    try:
        source = source_of(function)
    except TileSyntaxError:  # a helper that only `static_eval` calls needs no source
        return function.__name__
    return "\n".join(line.rstrip() for line in source.lines[source.node.lineno - 1 : source.node.end_lineno])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class _ArrayClass(NamedTuple):
    dtype: DType
    extents: tuple[int, ...]
    contiguous_axis: int | None
    is_aligned: bool
    device: Device

    def __str__(self) -> str:
        """As in `float16[4096,1024:1]`. Which of a machine's GPUs holds the array makes no difference."""
        axes = ",".join(f"{n}:1" if axis == self.contiguous_axis else str(n) for axis, n in enumerate(self.extents))
        return f"{self.dtype.name}[{axes}]{'' if self.is_aligned else ' unaligned'}"


def class_of(value: Any, declared: Declaration, stream: int | None, sized: bool = True) -> Any:
    """Arguments of one class share a winner.

    Extents and integers are rounded up to a power of two or, unless `sized`, count as 0.
    """
    rounded = _rounded if sized else lambda number: 0
    if isinstance(value, np.generic):
        value = value.item()
    if is_record(value):
        cls: Any = type(value)
        fields = fields_of(cls, declared).items()
        return tuple(class_of(getattr(value, name), field, stream, sized) for name, field in fields)
    if isinstance(value, tuple | list):
        return tuple(class_of(*pair, stream, sized) for pair in zip(value, declared.of_items(len(value))))
    if isinstance(value, Callables):
        return representative(value)
    if declared.constant or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return rounded(value) if isinstance(value, int) else "float"
    if buffer := arrays.describe(value, stream):
        axes = list(enumerate(zip(buffer.shape, buffer.strides)))
        contiguous = max((axis for axis, (_, stride) in axes if stride == 1), default=None)
        steps = [stride * buffer.dtype.bytes for axis, (n, stride) in axes if n > 1 and axis != contiguous]
        is_aligned = not any(each % _ALIGNED_BYTES for each in (buffer.address, *steps))
        return _ArrayClass(buffer.dtype, tuple(map(rounded, buffer.shape)), contiguous, is_aligned, buffer.device)
    return type(value).__name__


def _rounded(number: int) -> int:
    return 1 << (number - 1).bit_length() if number > 0 else 0


def spelled(value: Any) -> Any:
    """A configuration, a constant or a class as JSON data that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, _ArrayClass | DType):
        return str(value)
    if isinstance(value, FunctionType):
        return f"{value.__name__}:{_digest([code_of(value, {}), spelled(value.__defaults__)])}"
    if isinstance(value, functools.partial):
        return spelled((value.func, value.args, value.keywords))
    if isinstance(value, ByTarget):
        value = value._values
    if isinstance(value, Mapping):
        return {name: spelled(item) for name, item in value.items()}
    if isinstance(value, Sequence):
        return list(map(spelled, value))
    if is_record(value):
        return {field.name: spelled(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return str(arrays.foreign_dtype(value) or value)
