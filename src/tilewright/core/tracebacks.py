"""Tracebacks for a fault in a kernel. Its message has the kernel's lines, so the compiler's frames only bury them."""

import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from tilewright.core.errors import TileError, TileInternalError

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_our_frames(error: Exception) -> None:
    """Leaves the user's frames, in the error and in its causes. A fault of the compiler keeps them all.

    A bare `raise` after this does not add the current frame again.
    """
    if isinstance(error, TileInternalError) or os.environ.get("TILEWRIGHT_TRACEBACK") == "full":
        return
    link: BaseException | None = error
    seen: list[BaseException] = []
    while link is not None and link not in seen:
        link.__traceback__ = _users_frames(link.__traceback__)
        seen.append(link)
        link = link.__cause__ or link.__context__


def hiding_our_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Applies `hide_our_frames` to what a public function raises."""

    @functools.wraps(function)
    def public(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except TileError as error:
            hide_our_frames(error)
            raise

    return public


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        if not _is_machinery(traceback):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _is_machinery(entry: TracebackType) -> bool:
    """Ours, or of the standard library's plumbing between two of our frames."""
    module = str(entry.tb_frame.f_globals.get("__name__"))
    is_plumbing = module.partition(".")[0] in ("concurrent", "contextlib", "functools", "threading")
    return is_plumbing or entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)
