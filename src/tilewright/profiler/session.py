"""Takes over the program's launches, and runs each with the recorder for its kind."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

from tilewright.core.errors import TileError, TileInternalError, TileUnsupportedFeatureError
from tilewright.core.location import listing
from tilewright.gpu.estimate import launch as estimated
from tilewright.gpu.estimate.report import estimate
from tilewright.profiler import reading
from tilewright.profiler.recorders import GpuRecorder, Recorder, SimulatedRecorder
from tilewright.profiler.results import KernelProfile, Profile
from tilewright.profiler.work import work_of
from tilewright.runtime import devices, estimating, fastpath, pipeline
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.prepared import Launch

MOST_KINDS = 16
"""Of launches of one compiled kernel. Each has a log of up to 8 MiB, and a sequence that grows would never end them."""


@dataclass
class Kind:
    """Launches of the same code, on one stream, with the same grid and shapes."""

    recorder: Recorder
    arrays: tuple[str, ...]
    described: estimated.Launch
    integers: tuple[int, ...]
    """The scalar arguments with which it was described."""
    launches: int = 0


class Session:
    """If it `is_strict`, a launch that cannot be profiled is an error. Otherwise it runs as usual."""

    def __init__(self, is_strict: bool = False) -> None:
        self.is_strict = is_strict
        self.kinds: dict[tuple, Kind] = {}
        self.left_out: Counter[tuple[str, str]] = Counter()
        """For each kernel's name and reason, the launches."""
        self._lock = threading.Lock()
        self._is_over = False

    def run(self, function: Kernel, launch: Launch, dependent: bool) -> None:
        with self._lock:
            is_recorded = not self._is_over and self._record(function, launch)
        if not is_recorded:
            launch.run(dependent)

    def _record(self, function: Kernel, launch: Launch) -> bool:
        shapes = tuple(buffer.shape for buffer in launch.binding.buffers)
        key = launch.compiled.ir, launch.grid, shapes, launch.stream
        if reason := _obstacle(function, launch) or self._lack_of_room(key):
            if self.is_strict:
                raise TileUnsupportedFeatureError(f"{function.__name__} cannot be profiled: {reason}")
            self.left_out[function.__name__, reason] += 1
            return False
        kind = self._kind(key, launch)
        replace(launch, compiled=replace(launch.compiled, executable=kind.recorder)).run()
        kind.launches += 1
        return True

    def _lack_of_room(self, key: tuple) -> str | None:
        if key in self.kinds or sum(other[0] is key[0] for other in self.kinds) < MOST_KINDS:
            return None
        return f"it already has profiles for {MOST_KINDS} other grids, shapes or streams"

    def _kind(self, key: tuple, launch: Launch) -> Kind:
        """To describe a launch reads its small arrays of integers, and so waits for the stream. That is done rarely."""
        binding, choice = launch.binding, launch.choice
        integers = tuple(argument.value for argument in binding.arguments if isinstance(argument.value, int))
        kind = self.kinds.get(key)
        if kind and kind.integers == integers:
            return kind
        described = estimating.launch_of(binding, launch.grid, choice.target)
        if kind:
            kind.described, kind.integers = described, integers
            return kind
        if choice.backend.on_host:
            recorder: Recorder = SimulatedRecorder(launch.compiled.ir, choice.target)
        else:
            recorder = GpuRecorder(launch.compiled.ir, choice.target, choice.device.ordinal)
        arrays = (
            f"{argument.name}: {buffer.dtype.name}[{', '.join(map(str, buffer.shape))}]"
            for argument in binding.arguments
            for buffer in argument.buffers[:1]
        )
        return self.kinds.setdefault(key, Kind(recorder, tuple(arrays), described, integers))

    def profiles(self) -> list[KernelProfile]:
        """Waits for the launches to finish. Any that another thread has yet to start runs as usual."""
        with self._lock:
            self._is_over = True
        return [_profile_of(kind) for kind in self.kinds.values() if kind.launches]

    def close(self) -> None:
        for kind in self.kinds.values():
            kind.recorder.close()


@contextmanager
def recording(result: Profile) -> Iterator[None]:
    """Fills in `result` at the end, even if the program fails."""
    with closing(Session()) as session:
        try:
            with fastpath.intercepted(session.run):
                yield
        except BaseException:
            with suppress(TileError):  # After a fault on the GPU, no log can be fetched.
                result._complete(session.profiles(), session.left_out)
            raise
        result._complete(session.profiles(), session.left_out)
    if not result.kernels and session.left_out:
        (name, reason), _ = session.left_out.most_common(1)[0]
        raise TileUnsupportedFeatureError(f"nothing was profiled. {name} could not be: {reason}")


def recording_one(launch: Callable[[], None]) -> KernelProfile:
    """The profile of what `launch` starts. Other threads' launches run as usual."""
    session, thread = Session(is_strict=True), threading.get_ident()

    def run(function: Kernel, prepared: Launch, dependent: bool) -> None:
        if threading.get_ident() == thread:
            session.run(function, prepared, dependent)
        else:
            prepared.run(dependent)

    with closing(session):
        with fastpath.intercepted(run):
            launch()
        if not session.kinds:
            raise TileUnsupportedFeatureError(
                "a launch that is traced, or whose tensors have no memory, has no profile"
            )
        return session.profiles()[0]


def _obstacle(function: Kernel, launch: Launch) -> str | None:
    backend = launch.choice.backend.name
    if backend not in ("cuda", "sim"):
        return (
            f"it runs on the {backend} back end, and the profiler times the code of `cuda`. That takes arrays on "
            'an NVIDIA GPU. Without one, the simulator counts its instructions: `with ct.backend("sim")`, or '
            "TILEWRIGHT_BACKEND=sim"
        )
    if not isinstance(pipeline.compiler_of(function), pipeline.TileCompiler):
        return "it is a per-thread kernel, whose waits are its own. It can time them with `clock()`"
    if 0 in launch.grid:
        return "its grid is empty"
    if backend == "cuda":
        with devices.using(launch.choice.device):
            if devices.is_capturing(launch.choice.device, launch.stream):
                return "it is being captured into a CUDA graph, which may be replayed after the profile has ended"
    return None


def _profile_of(kind: Kind) -> KernelProfile:
    recorder, launch = kind.recorder, kind.described
    probed, records, grid = recorder.probed, recorder.fetch(), launch.grid
    assert probed is not None
    if recorder.is_flattened:
        launch = replace(launch, grid=(launch.blocks, 1, 1), slots=(*launch.slots, *grid))
    tracks = sorted(reading.tracks_in(records, probed.probes, recorder.blocks), key=lambda track: track.block)
    if not tracks:
        raise TileInternalError(f"the probes of {probed.plain.module.name} recorded nothing")
    is_timed = isinstance(recorder, GpuRecorder)
    notes = list(probed.notes)
    if cut := [track for track in tracks if track.is_cut]:
        notes.append(f"the log was full, so a warp's shares are those of its first {cut[0].cycles.size:,} stretches")
    return KernelProfile(
        name=probed.plain.module.name,
        grid=grid,
        launches=kind.launches,
        microseconds=reading.nanoseconds_of(records, tracks) / 1000 if is_timed else None,
        lines=tuple(reading.lines_of(tracks, probed.probes)),
        work=work_of(probed.plain.module, launch),
        estimate=estimate(probed.plain.module, launch),
        notes=tuple(notes),
        _arrays=kind.arrays,
        _listing=tuple(listing(recorder.ir.loc, *(op.loc for op in recorder.ir.body.walk()))),
        _decisions=tuple(probed.plain.kernel.decisions),
        _tracks=tuple(tracks),
        _stretches=probed.probes.stretches,
        _megahertz=reading.megahertz_of(tracks, launch.card.megahertz) if is_timed else None,
    )
