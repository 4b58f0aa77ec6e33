"""A benchmark's results, as a Markdown table and as an SVG chart."""

import json
import math
import statistics
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

FORMAT = 1
OURS, CUTILE, TWIN = "tilewright", "cuda.tile", "twin"
CALLS = "calls/s"  # a unit that tables show as the time of one call
_TITLES = {OURS: "Tilewright", CUTILE: "cuTile", TWIN: "Twin", "triton": "Triton", "library": "Library"}


@dataclass
class Report:
    """A row has a `unit`, and by entrant a `rate`, the `config` that reached it and any `faults`."""

    device: str
    rows: dict[str, dict] = field(default_factory=dict)
    host: dict[str, dict[str, float]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **vars(self)}, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Report":
        try:
            stored = json.loads(path.read_text("utf-8"))
            if (found := stored.pop("format", FORMAT)) != FORMAT:
                raise ValueError(f"its format is {found}, not {FORMAT}")
            report = Report(**stored)
            report.markdown()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} does not hold results of `tilewright bench`: {error}") from None
        return report

    @property
    def entrants(self) -> list[str]:
        seen = {name for row in self.rows.values() for name in (*row["rate"], *row["faults"])}
        return [name for name in _TITLES if name in seen] + sorted(seen - _TITLES.keys())

    @property
    def baseline(self) -> str:
        return next((name for name in (CUTILE, TWIN) if name in self.entrants), "library")

    def speedups(self, over: str | None) -> dict[str, float]:
        """Tilewright's rate over one entrant's, or over the best other's, on the rows that both have."""
        found = {}
        for name, row in self.rows.items():
            others = [rate for who, rate in row["rate"].items() if who != OURS and over in (who, None)]
            if others and OURS in row["rate"]:
                found[name] = row["rate"][OURS] / max(others)
        return found

    def table(self) -> list[list[str]]:
        """The heading, the rows, and their geometric means."""
        ratios = {f"vs {title(self.baseline)}": self.speedups(self.baseline)}
        if len(self.entrants) > 2:
            ratios["vs best"] = self.speedups(None)
        lines = [["Workload", "Unit", *map(title, self.entrants), *ratios]]
        for name, row in self.rows.items():
            speeds = [f"{column[name]:.2f}" if name in column else "" for column in ratios.values()]
            lines.append([name, _unit(row), *(_rate(row, who) for who in self.entrants), *speeds])
        means = [f"{statistics.geometric_mean(each.values()):.2f}" if each else "" for each in ratios.values()]
        return [*lines, ["geometric mean", "", *[""] * len(self.entrants), *means]]

    def summary(self, name: str) -> str:
        """One row on a line."""
        row = self.rows[name]
        rates = (f"{title(who)} {_rate(row, who)}" for who in row["rate"] | row["faults"])
        return f"{name:24}{_unit(row):9}{', '.join(rates)}"

    def host_table(self) -> list[list[str]]:
        lines = [["On the host", "Unit", *map(title, self.host)]]
        for cost in next(iter(self.host.values())):
            what, _, unit = cost.rpartition("_")
            figures = (_figure(costs[cost]) for costs in self.host.values())
            lines.append([what.replace("_", " "), unit.replace("us", "µs"), *figures])
        return lines

    def tables(self) -> list[list[list[str]]]:
        return ([self.table()] if self.rows else []) + ([self.host_table()] if self.host else [])

    def faults(self) -> list[str]:
        return [
            f"{name}, {title(who)}: {len(found)} failed; first, {found[0]}"
            for name, row in self.rows.items()
            for who, found in row["faults"].items()
        ]

    def markdown(self) -> str:
        parts = [", ".join([self.device, *(f"{name} {version}" for name, version in self.versions.items())])]
        for heading, *lines in self.tables():
            rule = ["---", "---", *["---:"] * (len(heading) - 2)]
            parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *lines)))
        return "\n\n".join(parts) + "\n"

    def chart(self) -> str:
        """A bar for Tilewright's speed over the baseline on each row, and a tick for the best of the rest."""
        ours, over_best = self.speedups(self.baseline), self.speedups(None)
        if not ours:
            raise ValueError("there is nothing to chart: no row has both Tilewright and its baseline")
        rivals = {name: ours[name] / over_best[name] for name in ours if len(self.rows[name]["rate"]) > 2}
        most = max(1.0, *ours.values(), *rivals.values())
        step = next(size for size in (0.25, 0.5, 1, 2, 5, 10, math.ceil(most / 8)) if most <= 8 * size)
        ticks = math.ceil(most / step)
        left, top, pitch, scale = 190, 70, 22, 500 / (ticks * step)
        bottom = top + pitch * len(ours)

        def text(x: float, y: float, words: str, style: str = "") -> str:
            return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'

        def upright(value: float, start: float, stop: float, style: str) -> str:
            return f'<path d="M{left + value * scale:.1f} {start}V{stop}" {style}/>'

        mean = statistics.geometric_mean(ours.values())
        baseline = {CUTILE: "cuTile", TWIN: "each kernel's twin"}.get(self.baseline, "the library")
        heading = f"Tilewright's speed relative to {baseline}: {mean:.2f}× as a geometric mean"
        note = self.device + ". Ticks mark the fastest other entrant." * bool(rivals)
        shapes = [text(16, 28, heading, 'font-size="16" font-weight="600"'), text(16, 48, note, 'fill="#59636e"')]
        for value in (step * n for n in range(ticks + 1)):
            shapes.append(upright(value, top - 4, bottom + 4, 'stroke="#e1e4e8"'))
            shapes.append(text(left + value * scale, bottom + 20, f"{value:g}×", 'text-anchor="middle"'))
        for number, (name, speed) in enumerate(ours.items()):
            y, colour = top + pitch * number, "#2f6fde" if round(speed, 2) >= 1 else "#d9822b"
            shapes.append(text(left - 10, y + 15, name, 'text-anchor="end"'))
            shapes.append(f'<rect x="{left}" y="{y + 4}" width="{speed * scale:.1f}" height="14" fill="{colour}"/>')
            shapes.append(text(left + 550, y + 15, f"{speed:.2f}", 'text-anchor="end"'))
            if name in rivals:
                shapes.append(upright(rivals[name], y + 1, y + 21, 'stroke="#1f2328" stroke-width="2"'))
        shapes.append(upright(1, top - 4, bottom + 4, 'stroke="#59636e" stroke-dasharray="3 3"'))
        size = f'width="760" height="{bottom + 36}"'
        frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 760 {bottom + 36}" role="img"'
        style = 'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">'
        backdrop = f'<title>{escape(heading)}</title><rect {size} rx="6" fill="#fff"/>'
        return "\n".join([f"{frame} {style}", backdrop, *shapes, "</svg>\n"])


def title(entrant: str) -> str:
    return _TITLES.get(entrant, entrant)


def _unit(row: dict) -> str:
    return "µs" if row["unit"] == CALLS else row["unit"]


def _rate(row: dict, entrant: str) -> str:
    if entrant not in row["rate"]:
        return "failed" if entrant in row["faults"] else ""
    rate = row["rate"][entrant]
    return _figure(1e6 / rate if row["unit"] == CALLS else rate) + (
        f" ({row['config'][entrant]})" if entrant == "library" else ""
    )


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"
