"""Profiles, as their readers see them."""

import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.core.location import SourceLine
from tilewright.gpu.analysis.stretches import Cause
from tilewright.gpu.estimate.report import Estimate
from tilewright.profiler.reading import Line, Track
from tilewright.profiler.work import Work
from tilewright.thread.kernel import Decision


class Report:
    """What prints as a report, shows as a page in a notebook, and can be saved."""

    @property
    def _shown(self) -> "Sequence[KernelProfile]":
        raise NotImplementedError

    @property
    def _remarks(self) -> Sequence[str]:
        return ()

    @property
    def html(self) -> str:
        """A page with the source, a timeline and a roofline, which needs no other file and no network."""
        from tilewright.profiler.page import render

        return render(self._shown, self._remarks)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the page if `path` ends in .html, and a trace that Perfetto opens if it ends in .json."""
        from tilewright.profiler.perfetto import trace_of

        file = checked_path(path)
        file.write_text(json.dumps(trace_of(self._shown)) if file.suffix.lower() == ".json" else self.html, "utf-8")

    def __repr__(self) -> str:
        from tilewright.profiler.text import report

        return report(self._shown, self._remarks)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


@dataclass(frozen=True, eq=False, repr=False)
class KernelProfile(Report):
    """One launch: the last of `launches` that had the same code, stream, grid and shapes."""

    name: str
    grid: tuple[int, int, int]
    launches: int
    microseconds: float | None
    """From the start of the first block to the end of the last, with the probes. The simulator has no time."""
    lines: tuple[Line, ...]
    """For the warps that compute and then for any producer, the largest share first."""
    work: Work
    estimate: Estimate
    notes: tuple[str, ...]
    """Reasons to trust the figures less."""
    _arrays: tuple[str, ...]
    _listing: tuple[SourceLine, ...]
    _decisions: tuple[Decision, ...]
    _tracks: tuple[Track, ...]
    _stretches: tuple[dict[Cause, float], ...]
    _megahertz: float | None

    @property
    def share_of_peak_flops(self) -> float | None:
        return self.microseconds and self.work.flops / self.work.peak_flops / (self.microseconds * 1e-6)

    @property
    def share_of_peak_bytes(self) -> float | None:
        """It can pass 1 if L2 held some of the arrays at the start."""
        return self.microseconds and self.work.bytes / self.work.peak_bytes / (self.microseconds * 1e-6)

    @property
    def _shown(self) -> "Sequence[KernelProfile]":
        return (self,)


@dataclass(eq=False, repr=False)
class Profile(Report):
    """The launches within a `with` statement. It can be read once that has ended."""

    _kernels: tuple[KernelProfile, ...] | None = None
    _left_out: Mapping[tuple[str, str], int] = field(default_factory=dict)

    @property
    def kernels(self) -> tuple[KernelProfile, ...]:
        """A profile for each kind of launch, the one that took most time in all first."""
        if self._kernels is None:
            raise RuntimeError("a profile can be read only after its `with` statement has ended")
        return self._kernels

    def _complete(self, kernels: Sequence[KernelProfile], left_out: Mapping[tuple[str, str], int]) -> None:
        self._kernels = tuple(sorted(kernels, key=lambda each: -each.launches * (each.microseconds or 0)))
        self._left_out = left_out

    @property
    def _shown(self) -> Sequence[KernelProfile]:
        return self.kernels

    @property
    def _remarks(self) -> Sequence[str]:
        return [
            f"{name} ran {'once' if count == 1 else f'{count:,} times'} without a profile: {reason}"
            for (name, reason), count in self._left_out.items()
        ]

    def __repr__(self) -> str:
        return "<a profile that is still being taken>" if self._kernels is None else super().__repr__()


def checked_path(path: str | os.PathLike) -> Path:
    file = Path(path).absolute()
    if file.suffix.lower() not in (".html", ".htm", ".json"):
        raise ValueError(f"cannot tell what to write to {file.name}: a page ends in .html, and a trace in .json")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise OSError(f"cannot write {file}")
    return file
