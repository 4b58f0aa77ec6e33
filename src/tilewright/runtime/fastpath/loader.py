"""Finds the C extension that the installer built, or builds it into the cache directory."""

import contextlib
import hashlib
import importlib.util
import logging
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from tilewright.core import system

_INTERFACE = 8  # as in _native.c; it keeps out an extension that was built from other sources
_NAME = f"{__package__}._native"
_SOURCES = [Path(__file__).with_name(name) for name in ("_native.c", "arguments.h", "portable.h", "xla.h")]


def load(cache_dir: Path) -> Any:
    """The extension, or None if it cannot be had."""
    with contextlib.suppress(ImportError):
        if (installed := importlib.import_module(_NAME)).INTERFACE == _INTERFACE:
            return installed
    try:
        digest = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:16]
        path = cache_dir / "native" / f"fastpath-{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
        if not _is_whole(path):
            _build(path)
        spec = importlib.util.spec_from_file_location(_NAME, path)
        return spec and importlib.util.module_from_spec(spec)
    except (OSError, ImportError, subprocess.SubprocessError) as error:
        details = getattr(error, "stderr", None) or error
        logging.getLogger("tilewright").info("launches stay in Python, without the C extension: %s", details)
        return None


def _build(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        built = Path(directory) / path.name
        command = system.extension_command(_SOURCES[0], built)
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
        image = built.read_bytes()
        built.write_bytes(image + hashlib.sha256(image).digest())
        built.replace(path)


def _is_whole(path: Path) -> bool:
    """Loading a truncated library would crash the process, so each ends in its own checksum."""
    data, size = path.read_bytes() if path.exists() else b"", hashlib.sha256().digest_size
    return hashlib.sha256(data[:-size]).digest() == data[-size:]
