"""A profile as a printed report."""

import textwrap
from collections.abc import Iterator, Sequence

from tilewright.profiler import findings
from tilewright.profiler.findings import rate
from tilewright.profiler.results import KernelProfile

LEAST_SHARE = 0.01
"""Of a line that is listed."""
WIDTH = 120


def report(kernels: Sequence[KernelProfile], remarks: Sequence[str]) -> str:
    parts = ["\n".join(_kernel(each)) for each in kernels] or ["No kernel was profiled."]
    if len(kernels) > 1 and any(each.microseconds for each in kernels):
        parts.insert(0, "\n".join(_overview(kernels)))
    return "\n\n".join([*parts, *(textwrap.fill(remark, WIDTH) for remark in remarks)])


def _overview(kernels: Sequence[KernelProfile]) -> Iterator[str]:
    times = {each: each.microseconds for each in kernels if each.microseconds is not None}
    total = sum(each.launches * time for each, time in times.items())
    yield "share  launches     us each  kernel"
    for each, time in times.items():
        yield f"{each.launches * time / total:5.0%}  {each.launches:8,}  {time:10,.1f}  {findings.heading(each)}"


def _kernel(kernel: KernelProfile) -> Iterator[str]:
    yield from _head(kernel)
    source = {(row.file, row.line): row.text.strip() for row in kernel._listing}
    listed = [line for line in kernel.lines if line.share >= LEAST_SHARE]
    width = max((len(findings.place(line.loc)) for line in listed), default=0)
    for role in dict.fromkeys(line.role for line in listed):
        yield f"\n  {role} warps"
        for line in (line for line in listed if line.role == role):
            share = f"{'~' * line.is_apportioned}{line.share:.0%}"
            text = source.get((line.loc.file, line.loc.line), "") if line.loc else ""
            row = f"  {share:>6}  {line.activity:13}  {findings.place(line.loc):>{width}}  {text}"
            yield row.rstrip() if len(row) <= WIDTH else f"{row[: WIDTH - 3]}..."
    if any(line.is_apportioned for line in listed):
        yield "       ~  timed together with its neighbours, and given its part by the estimate"
    yield ""
    for text in (*findings.findings(kernel), *(f"Note: {note}." for note in kernel.notes)):
        yield textwrap.fill(text, WIDTH, initial_indent="  ", subsequent_indent="    ")


def _head(kernel: KernelProfile) -> Iterator[str]:
    work, estimate = kernel.work, kernel.estimate
    which = f", in the last of {kernel.launches:,} launches" * (kernel.launches > 1)
    if not kernel.microseconds:
        yield f"{findings.heading(kernel)}: on the simulator{which}. Shares are of instructions, and waits are free"
    else:
        seconds, units = kernel.microseconds * 1e-6, "tensor cores" if work.on_tensor_cores else "arithmetic"
        yield f"{findings.heading(kernel)}: {kernel.microseconds:,.1f} us on the {estimate.card}{which}"
        yield f"  {units:12}  {rate(work.flops / seconds, 'FLOP/s')}, {kernel.share_of_peak_flops:.0%} of the peak"
        yield f"  {'memory':12}  {rate(work.bytes / seconds, 'B/s')}, {kernel.share_of_peak_bytes:.0%} of the peak"
    yield f"  {'estimate':12}  {estimate.microseconds:,.1f} us on the {estimate.card}, bound by {estimate.bound}"
