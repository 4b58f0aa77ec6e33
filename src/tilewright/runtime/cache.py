"""The disk cache: one checksummed file for each entry, which appears whole or not at all.

It needs no locks, and no failure of the disk reaches a launch: what cannot be read is a miss, and
what cannot be written is dropped. An entry is a digest, a line of JSON and a payload of plain bytes.
"""

import functools
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.core import VERSION
from tilewright.core.settings import Settings

_MAGIC = b"tilewright cache 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")
_ABANDONED_SECONDS = 3600
_TRIMS_PER_TURNOVER = 128
_TRIMMED_SHARE = 0.9


def key_of(*parts: object) -> str:
    """A key for what this very compiler makes of `parts`, whose text must be the same in every process."""
    return hashlib.sha256(json.dumps([_compiler_identity(), *map(str, parts)]).encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float
    """When it was last read or written."""

    @property
    def is_partial(self) -> bool:
        return self.path.suffix == ".part"


class Cache:
    def __init__(self, settings: Settings) -> None:
        self.folder = settings.cache_dir / "entries"
        self.limit = settings.cache_bytes

    def get(self, key: str) -> bytes | None:
        if not self.limit or (found := self._read(key)) is None:
            return None
        with suppress(OSError):
            os.utime(self.folder / key)
        return found[1]

    def label(self, entry: Entry) -> dict[str, Any] | None:
        """What `put` was told about an entry, or None if the entry is damaged."""
        found = self._read(entry.path.name)
        return json.loads(found[0]) if found else None

    def put(self, key: str, payload: bytes, **label: Any) -> None:
        body = json.dumps(label).encode() + b"\n" + payload
        data = _MAGIC + _digest(key, body) + body
        if len(data) > self.limit:
            return
        with suppress(OSError):
            self._write(key, data)
        # Keys are random, so this lists the folder once for each so many bytes written, by whichever process.
        if int(key, 16) % self.limit < _TRIMS_PER_TURNOVER * len(data):
            self._trim()

    def entries(self) -> list[Entry]:
        """The least recently used come first."""
        found = []
        with suppress(OSError), os.scandir(self.folder) as files:
            for file in (file for file in files if _FILE_NAME.fullmatch(file.name)):
                with suppress(OSError):
                    found.append(Entry(Path(file), file.stat().st_size, file.stat().st_mtime))
        return sorted(found, key=lambda entry: entry.used)

    def clear(self) -> list[Entry]:
        """Removes the entries, and no other file that lies among them."""
        return [entry for entry in self.entries() if _remove(entry.path)]

    def _read(self, key: str) -> tuple[bytes, bytes] | None:
        try:
            data = (self.folder / key).read_bytes()
        except OSError:
            return None
        if data[:_HEADER_BYTES] != _MAGIC + _digest(key, body := data[_HEADER_BYTES:]):
            return None
        label, _, payload = body.partition(b"\n")
        return label, payload

    def _write(self, key: str, data: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries hold code, so they are private
        descriptor, partial = tempfile.mkstemp(".part", f"{key}.", self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(partial, self.folder / key)
        finally:
            _remove(Path(partial))

    def _trim(self) -> None:
        entries = self.entries()
        excess = sum(entry.size for entry in entries) - _TRIMMED_SHARE * self.limit
        for entry in entries[:-1]:
            due = time.time() - entry.used > _ABANDONED_SECONDS if entry.is_partial else excess > 0
            if due and _remove(entry.path):
                excess -= entry.size


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _remove(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        return True
    return False


@functools.cache
def _compiler_identity() -> str:
    """Like a `.pyc` file, it tells by their sizes and times whether the sources have changed."""

    def stamps(folder: str) -> Iterator[tuple[str, int, int]]:
        for file in os.scandir(folder):
            if not file.is_dir():
                yield file.name, file.stat().st_size, file.stat().st_mtime_ns
            elif file.name != "__pycache__":
                yield from stamps(file.path)

    package = os.path.dirname(os.path.dirname(__file__))
    return hashlib.sha256(repr((VERSION, sorted(stamps(package)))).encode()).hexdigest()
