"""`trace`: the page of `tilewright trace`, for the launches in a block of Python."""

import html
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.core import settings
from tilewright.runtime import choice

if TYPE_CHECKING:
    from tilewright.backends.interp.trace import Trace


class TracePage:
    """What `trace` has recorded so far. A notebook shows it as the page."""

    def __init__(self, recorded: "Trace", title: str) -> None:
        self._recorded = recorded
        self._title = title

    @property
    def html(self) -> str:
        """The page, which needs no other file and no network."""
        from tilewright.backends.interp.trace import render

        names = dict.fromkeys(launch.function.name for launch in self._recorded.launches)
        return render(self._recorded, self._title or ", ".join(names) or "no kernel")

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


@contextmanager
def trace(path: str | os.PathLike | None = None, *, title: str = "") -> Iterator[TracePage]:
    """Records which block reads and writes which elements, in the launches inside the `with` statement.

    They run on the interpreter, under the sanitizer if that is the chosen back end. The page is
    written to `path`, if there is one, even when a launch fails.

    >>> @ct.kernel
    ... def clear(x):
    ...     ct.store(x, ct.bid(0), ct.zeros(4, x.dtype))
    >>> with ct.trace() as page:
    ...     ct.launch(None, (2,), clear, (np.ones(8),))
    >>> "clear" in page.html
    True
    """
    from tilewright.backends.interp.trace import recording

    file = None if path is None else Path(path).absolute()
    if file and file.suffix == ".py":
        raise ValueError(f"{file.name} is no name for a page; use one that ends in .html")
    if file and (file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK)):
        raise OSError(f"cannot write {file}")
    is_checking = (choice.override.get() or settings.current().backend) == "check"
    with recording() as recorded, choice.backend("check" if is_checking else "interp"):
        page = TracePage(recorded, title)
        try:
            yield page
        finally:
            if file:
                file.write_text(page.html, "utf-8")
