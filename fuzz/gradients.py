"""Checks derived gradients against finite differences, on random kernels in float64.

    python -m fuzz.gradients --count 500 --backend interp

The kernels are free of races and keep their values moderate. Otherwise they mix all that differentiation tells apart:
loads that are private, shared, overlapping or chosen by data; sums, recurrences and online softmaxes; branches; and
outputs that are partly written, overwritten, added to, raised to a maximum, read again, or not used. Some treat all
rows of blocks alike, or nearly so, and are launched again with more rows, where they may get the same plan.
"""

import argparse
import linecache
import math
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import tilewright as ct
from tilewright.autograd.passes import depth

INPUTS = ("x", "y", "w")
OUTPUTS = ("out", "sums", "peaks")
_SLOTS = 3
"""The tiles of `out` that each block has to itself."""
_STEP = 1e-6
_TOLERANCE = 1e-6

_UNARY = (
    "ct.tanh({})", "ct.sin({})", "ct.cos({})", "ct.erf({})", "ct.sigmoid({})", "-{}", "ct.abs({} + 0.123)",
    "ct.exp(ct.sin({}))", "ct.exp2(ct.cos({}))", "ct.expm1(ct.tanh({}))", "ct.log(2 + ct.sin({}))",
    "ct.log2(2 + ct.cos({}))", "ct.log1p({} ** 2)", "ct.sqrt(1 + {} ** 2)", "ct.rsqrt(1 + {} ** 2)",
    "ct.tan(ct.tanh({}))", "ct.sinh(ct.sin({}))", "ct.cosh(ct.sin({}))", "ct.floor({} + 0.123)",
    "ct.clamp({}, -0.55, 0.65)", "ct.where({0} > 0.1, ct.sqrt({0}), 0.5)", "ct.where({0} > 0.2, ct.log({0}), {0})",
    "({} * scale)",
)  # fmt: skip
_BINARY = (
    "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + ct.sin({})))", "ct.maximum({}, {} + 0.011)",
    "ct.minimum({}, {} - 0.013)", "ct.atan2({}, 2 + ct.sin({}))", "(2 + ct.sin({})) ** ct.cos({})",
    "ct.fma({0}, {1}, {0})", "ct.where({0} > 0.05, {1}, {0})", "(({} + 0.123) % (2 + ct.sin({})))",
)  # fmt: skip
_OF_TILES = (
    "ct.sum({0}, {axis}, keepdims=True)", "ct.sum({0})", "ct.max({0} + ramp, {axis}, keepdims=True)",
    "ct.min({0} + ramp)", "ct.prod(ct.tanh({0}), {axis}, keepdims=True)", "{0}.transpose()",
    "ct.cumsum({0}, {axis}, reverse={flag})", "ct.cumprod(ct.tanh({0}), {axis}, reverse={flag})",
    "({0} @ {1} * 0.3)", "ct.mma({0}.transpose(), ct.tanh({1}), {0})", "ct.flip({0}, {axis})",
    "ct.roll({0}, 1 + i, {axis})", "ct.sort({0} + ramp, {axis})", "ct.topk({0} + ramp, 1, {axis})[0]",
    "ct.take_along_axis({0}, rows * columns + 1, {axis})", "ct.extract({0}, (j % T, 0), (1, T))",
    "ct.insert({0}, (0, i % T), ct.sum({1}, 1, keepdims=True))", "ct.cat(({0}, {1}), 0)[1 : T + 1]",
    "ct.scan((ct.tanh({0}), {1}), {axis}, affine, (1.0, 0.0), reverse={flag})[1]",
    "ct.reduce((ct.tanh({0}), {1}), {axis}, affine, (1.0, 0.0), keepdims=True)[1]",
    "ct.scan(ct.tanh({0}), {axis}, lambda a, b: a + b + a * b * coupling, 0.0)", "softmax({0}, {axis})",
)  # fmt: skip
_PRELUDE = """\
import math

import tilewright as ct

ZERO, F64 = ct.PaddingMode.ZERO, ct.float64


def affine(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


def softmax(tile, axis):
    weights = ct.exp(tile - ct.max(tile, axis, keepdims=True))
    return weights / ct.sum(weights, axis, keepdims=True)


@ct.kernel
def random_kernel(x, y, w, ids, out, sums, peaks, scale, T: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    block = i + j * ct.num_blocks(0)
    rows, columns = ct.arange(T, dtype=ct.int32)[:, None], ct.arange(T, dtype=ct.int32)[None, :]
    ramp = (rows * 0.0173 + columns * 0.0031).astype(F64)
    coupling = 0.2 * ct.tanh(ct.load(w, 0, ()))
"""


class Writer:
    """Writes a kernel's body. Every variable is a tile of T x T."""

    def __init__(self, rng: random.Random, is_batched: bool) -> None:
        self.rng = rng
        self.lines: list[str] = []
        self.tiles: list[str] = []
        self.is_batched = is_batched
        """Whether `i` mostly serves only to choose a block's own rows."""
        self.indices = ["j"] if is_batched and rng.random() < 0.8 else ["i", "j"]
        self.depth = 1
        self.count = 0
        self.is_plain = rng.random() < 0.5
        """Whether it keeps to the stores that allow the fast schedules."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def name(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    @contextmanager
    def suite(self, header: str, *indices: str) -> Iterator[None]:
        self.line(header)
        outer = self.tiles, self.indices
        self.tiles, self.indices, self.depth = [*self.tiles], [*self.indices, *indices, *indices], self.depth + 1
        yield
        (self.tiles, self.indices), self.depth = outer, self.depth - 1

    # ---- Expressions

    def index(self) -> str:
        first, second = self.rng.choices(self.indices, k=2)
        irregular = [f"({first} + {second})", f"({first} * 2 + {second}) % 3", f"{first} // 2", "0", "1"]
        return self.rng.choice([first] * 8 + irregular + [f"ct.load(ids, {first} % 8, ())"])

    def load(self) -> str:
        array, row, column = self.rng.choice("xxy"), self.index(), self.index()
        if self.is_batched and self.rng.random() < 0.9:
            own = [f"ct.load(x, (i, {column}), (T, T), padding_mode=ZERO)", "ct.gather(x, (i * T + rows, columns))"]
            shared = [f"ct.load(w, {row}, T, padding_mode=ZERO)", "ct.gather(y, (ct.gather(ids, rows + i), columns))"]
            return self.rng.choice([own[0]] * 4 + own + shared)
        tile = f"({row}, {column}), (T, T), padding_mode=ZERO"
        elements = f"({row} * T + rows, {column} * T + columns)"
        return self.rng.choice(
            [
                *[f"ct.load({array}, {tile})"] * 8,
                f"ct.load({array}, {tile}, order='F')",
                f"ct.load({array}.slice(0, 1, {array}.shape[0] - 1), {tile})",
                f"ct.load({array}[::2], {tile})",
                f"ct.load({array}[{row} % 2, :], {column}, T, padding_mode=ZERO)",
                f"{array}.tiled_view((T, T), padding_mode=ZERO, traversal_steps=(1, T)).load(({row}, {column}))",
                f"ct.load(w, {row}, T, padding_mode=ZERO)",
                f"ct.load(w, {row}, (), padding_mode=ZERO)",
                f"ct.gather({array}, {elements})",
                f"ct.gather({array}, {elements}, mask=rows >= columns, padding_value=coupling)",
                f"ct.gather({array}, ({row} * T + rows - 1, ({column} + columns * 2) % 5))",
                f"ct.gather({array}, (ct.gather(ids, rows + {row}), columns))",
                f"w.get_raw_memory().load_offset(({row} + columns) % T)",
            ]
        )

    def tile(self) -> str:
        return self.rng.choice(self.tiles[-4:] + self.tiles) if self.tiles else self.full(self.load())

    def full(self, expression: str) -> str:
        return f"ct.broadcast_to({expression}, (T, T))"

    def expression(self, depth: int = 2) -> str:
        rng = self.rng
        kind = rng.choice(["tile", "load"] if depth == 0 else ["load", "unary", "binary", "binary", "tiles"])
        if kind == "unary":
            return rng.choice(_UNARY).format(f"({self.expression(depth - 1)})")
        if kind == "binary":
            return rng.choice(_BINARY).format(*(f"({self.expression(depth - 1)})" for _ in "ab"))
        if kind == "tiles":
            return rng.choice(_OF_TILES).format(
                self.tile(), self.tile(), axis=rng.randrange(2), flag=rng.random() < 0.5
            )
        return self.tile() if kind == "tile" else self.load()

    def condition(self) -> str:
        first, second = self.rng.choices(self.indices, k=2)
        by_data = [f"ct.sum({self.tile()}) > 0.1234", f"ct.load(ids, {first} % 8, ()) > 1"]
        return self.rng.choice(
            [f"{first} % 2 == 0", f"{first} >= {second}", f"{first} + {second} < 2", f"{first} != 1", *by_data]
        )

    # ---- Statements

    def statements(self, count: int) -> None:
        for _ in range(count):
            nested: list[Callable[[], Any]] = [self.branch, self.loop, self.loop, self.online_softmax]
            effects: list[Callable[[], Any]] = [self.add] if self.is_plain else [self.add, self.store, self.reread]
            effects += [self.contend] * (self.rng.random() < 0.4)
            self.rng.choice([self.define] * 3 + effects + (nested if self.depth < 3 else []))()

    def define(self, expression: str = "") -> str:
        self.line(f"{(name := self.name('t'))} = {self.full(expression or self.expression())}")
        self.tiles.append(name)
        return name

    def place(self, slot: str = "") -> tuple[str, str]:
        """The index of one of this block's own tiles of `out`."""
        slot = slot or f"{self.index()} % {_SLOTS}"
        return ("i", f"(j * {_SLOTS} + {slot})") if self.is_batched else ("block", slot)

    def store(self, slot: str = "") -> None:
        row, column = self.place(slot)
        if self.rng.random() < 0.7:
            self.line(f"ct.store(out, ({row}, {column}), {self.tile()})")
        else:
            mask = self.rng.choice(["None", "rows != columns"])
            self.line(f"ct.scatter(out, ({row} * T + rows, {column} * T + columns), {self.tile()}, mask={mask})")

    def add(self) -> None:
        self.line(f"ct.atomic_add(sums, ({self.index()} + rows, columns // 2), {self.tile()})")

    def contend(self) -> None:
        self.line(f"ct.atomic_max(peaks, ({self.index()} + rows, columns // 2), {self.tile()} + ramp)")

    def reread(self) -> None:
        self.define(f"ct.load(out, ({', '.join(self.place())}), (T, T), padding_mode=ZERO)")

    def branch(self) -> None:
        result = self.define()
        for header in (f"if {self.condition()}:", "else:")[: self.rng.randint(1, 2)]:
            with self.suite(header):
                self.statements(self.rng.randint(1, 2))
                self.line(f"{result} = {self.full(self.expression(1))}")

    @contextmanager
    def iterations(self) -> Iterator[None]:
        rng, index = self.rng, self.name("k")
        stop = rng.choice(["2", "3", "3", f"{self.indices[-1]} + 1", self.indices[0], "ct.load(ids, j, ())"])
        kind = rng.choice(["for"] * 5 + ["stepped", "down", "while", "break"])
        if kind == "while":
            self.line(f"{index} = 0")
        ranges = {"stepped": f"j, {stop} + 2, 2", "down": f"{stop}, 0, -1"}
        header = f"while {index} < {stop}:" if kind == "while" else f"for {index} in range({ranges.get(kind, stop)}):"
        with self.suite(header, index):
            if kind == "break":
                with self.suite(f"if {self.condition()}:"):
                    self.line(rng.choice(["break", "continue"]))
            yield
            if kind == "while":
                self.line(f"{index} += 1")

    def loop(self) -> None:
        carried = [self.define(self.rng.choice(["", "ct.zeros((), F64)"])) for _ in range(self.rng.randint(1, 2))]
        is_sum = self.rng.random() < 0.6
        hidden = [self.tiles.pop() for _ in carried] if is_sum else []
        with self.iterations():
            self.statements(self.rng.randint(1, 2))
            for name in carried:
                term, other = self.tile(), self.tile()
                sums = [f"{name} + {term}", f"{name} - {term} * scale", f"ct.mma({term}, ct.tanh({other}), {name})"]
                recurrences = [f"ct.tanh({name}) * {term}", f"ct.maximum({name}, {term} + 0.017)", other]
                self.line(f"{name} = {self.rng.choice(sums if is_sum else sums + recurrences * 2)}")
        self.tiles += hidden

    def online_softmax(self) -> None:
        """In the forms that users write, and in some that only look like them."""
        rng = self.rng
        peak, total, acc, new, weights, decay = map(self.name, ("peak", "total", "acc", "new", "weights", "decay"))
        exp, factor = rng.choice([("ct.exp", "1.0"), ("ct.exp2", "scale"), ("ct.exp", "(1 + coupling)")])
        start = rng.choice(["ct.full((T, 1), -30.0, F64)", f"ct.sum({self.tile()}, 1, keepdims=True)"])
        self.line(f"{peak}, {total}, {acc} = {start}, ct.ones((T, 1), F64), ct.zeros((T, T), F64)")
        for _ in range(rng.choice([1, 1, 2])):
            with self.iterations():
                scores, values = self.define(), self.define(self.load())
                if rng.random() < 0.3:
                    self.line(f"{scores} = ct.where(rows >= columns, {scores}, -math.inf)")
                with self.suite(f"if {rng.choice(['True', 'True', self.condition()])}:"):
                    self.line(f"{new} = ct.maximum({peak}, ct.max({scores} + ramp, 1, keepdims=True))")
                    self.line(f"{weights} = {exp}(({scores} + ramp - {new}) * {factor})")
                    self.line(f"{decay} = {exp}(({peak} - {new}) * {rng.choice([factor] * 7 + ['0.5'])})")
                    self.line(f"{total} = {total} * {decay} + ct.sum({weights}, 1, keepdims=True)")
                    gate = rng.choice(["1.0"] * 7 + [f"ct.tanh({values})"])
                    self.line(f"{acc} = ct.mma({weights}, {values}, {acc} * {decay} * {gate})")
                    self.line(f"{peak} = {new}")
        logarithm = "ct.log" if exp == "ct.exp" else "ct.log2"
        invariant = [
            f"{acc} / {total}",
            f"{acc} / ct.maximum({total}, 1e-30)",
            f"{peak} * {factor} + {logarithm}({total})",
        ]
        self.define(rng.choice([*invariant, *invariant, f"{acc} / ({total} + 0.5)", f"{peak} * 0.1 + {acc}"]))

    def matmuls(self) -> None:
        """A plain matmul, or a chain of two as in attention, on tiles that blocks share."""
        rng, acc = self.rng, self.define("ct.zeros((), F64)")
        outer = self.define("ct.load(x, (i, 2), (T, T), padding_mode=ZERO)")
        with self.iterations():
            index, side = self.indices[-1], rng.choice(["j", "j", "0"])
            left = self.define(f"ct.load(x, (i, {index}), (T, T), padding_mode=ZERO)")
            right = self.define(f"ct.load(y, ({index}, {side}), (T, T), padding_mode=ZERO)")
            if rng.random() < 0.5:
                left = self.define(f"ct.tanh({outer} @ {right}.transpose() * scale)")
                with self.suite(f"if {self.condition()}:"):
                    self.line(f"{left} = ct.where(rows + i >= columns + {index}, {left}, 0.5)")
                left = self.define(f"ct.exp({left} * 0.5) * ct.load(w, {index}, T, padding_mode=ZERO)")
            self.line(f"{acc} = ct.mma({left}, {right}, {acc})")
        self.tiles.append(acc)

    def kernel(self) -> str:
        if self.rng.random() < 0.3:
            self.matmuls()
        self.statements(self.rng.randint(0 if self.tiles else 2, 2 if self.tiles else 5))
        for slot in range(self.rng.randint(1, _SLOTS)):
            self.define(f"{self.tiles[-1] if self.tiles else self.tile()} + {self.tile()}")
            self.store(str(slot))
        return _PRELUDE + "\n".join(self.lines) + "\n"


@dataclass
class Case:
    seed: int
    text: str
    grid: tuple[int, int]
    side: int
    arrays: dict[str, torch.Tensor]
    wanted: list[str]
    used: list[str]
    is_batched: bool

    @staticmethod
    def of(seed: int, more_rows: int = 0) -> "Case":
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        side, grid = rng.choice([2, 3, 4, 4]), (rng.choice([1, 2, 3, 9]), rng.randint(1, 3))
        grid, is_batched = (grid[0] + more_rows, grid[1]), rng.random() < 0.3
        ragged = [rng.choice([0, 0, 1]) for _ in range(4)]
        shapes = {
            "x": (max(grid[0], 2) * side - ragged[0], 3 * side - ragged[1]),
            "y": (3 * side, 2 * side - ragged[2]),
            "w": (3 * side,),
            "out": (grid[0] * grid[1] * side - ragged[3], rng.randint(1, _SLOTS) * side),
            "sums": (side + 1, side),
        }
        shapes["peaks"] = shapes["sums"]
        if is_batched:
            shapes["x"] = grid[0] * side - ragged[0], shapes["x"][1]
            shapes["out"] = grid[0] * side - ragged[3], grid[1] * shapes["out"][1]
        arrays = {name: torch.randn(shape, dtype=torch.float64, generator=generator) for name, shape in shapes.items()}
        arrays["ids"] = torch.randint(0, 4, (8,), dtype=torch.int32, generator=generator)
        wanted = [name for name in (*INPUTS, *OUTPUTS) if rng.random() < 0.75] or ["x"]
        used = [name for name in OUTPUTS if rng.random() < 0.85] or ["out"]
        return Case(seed, Writer(rng, is_batched).kernel(), grid, side, arrays, wanted, used, is_batched)

    def compiled(self) -> Any:
        file = f"<gradient fuzz {self.seed}>"
        linecache.cache[file] = (len(self.text), None, self.text.splitlines(keepends=True), file)
        scope: dict[str, Any] = {"__name__": "fuzzed"}
        exec(compile(self.text, file, "exec"), scope)
        return scope["random_kernel"]


def check(case: Case, device: str = "cpu") -> bool:
    """Raises AssertionError if a gradient is wrong. Gives False if a kink or an overflow left nothing to compare."""
    kernel, cases = case.compiled(), [case, *[Case.of(case.seed, more_rows=1)] * case.is_batched]
    if case.seed % 2:
        return any([_compare(kernel, each, device) for each in cases])
    with mock.patch.multiple(depth, _STAGE_DEPTH_BYTES=16, _MOST_LIVE=0):  # so that even these tiles are split
        return any([_compare(kernel, each, device) for each in cases])


def _compare(kernel: Any, case: Case, device: str) -> bool:
    generator = torch.Generator().manual_seed(case.seed)
    arrays = {name: array.to(device) for name, array in case.arrays.items()}

    def noise(name: str) -> torch.Tensor:
        return torch.randn(arrays[name].shape, dtype=torch.float64, generator=generator).to(device)

    weights = {name: noise(name) for name in OUTPUTS}

    def loss(launch: Callable[..., None], given: dict[str, torch.Tensor]) -> torch.Tensor:
        given = given | {name: given[name].clone() for name in OUTPUTS}
        launch(None, case.grid, kernel, (*(given[name] for name in (*INPUTS, "ids", *OUTPUTS)), 0.75, case.side))
        return torch.stack([(given[name] * weights[name]).sum() for name in case.used]).sum()

    leaves = {name: arrays[name].clone().requires_grad_() for name in case.wanted}
    recorded, plain = loss(ct.autograd.launch, arrays | leaves), loss(ct.launch, arrays)
    if not plain.abs() < 1e6:
        return False
    torch.testing.assert_close(recorded.detach(), plain, rtol=1e-11, atol=1e-11)
    gradients = torch.autograd.grad(recorded, [*leaves.values()], allow_unused=True) if recorded.requires_grad else ()
    compared = False
    for name, gradient in zip(leaves, gradients or [None] * len(leaves)):
        direction = noise(name)
        up, down = (loss(ct.launch, arrays | {name: arrays[name] + step * direction}) for step in (_STEP, -_STEP))
        slope, bend = float(up - down) / (2 * _STEP), float(up + down - 2 * plain) / _STEP
        scale = 1 + abs(slope) + abs(float(plain)) / 100
        if abs(bend) < 1e-3 * scale:
            derived = 0.0 if gradient is None else float((gradient * direction).sum())
            assert abs(derived - slope) <= _TOLERANCE * scale + abs(bend), f"d {name} is {derived}, and not {slope}"
            compared = True
    return compared


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first kernel's")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--backend", default="interp", help="interp, cpu, sim or cuda")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    tried = agreed = failed = 0
    while tried < options.count and time.monotonic() < deadline:
        case = Case.of(seed := options.seed + tried)
        tried += 1
        try:
            with ct.backend(options.backend):
                agreed += check(case, "cuda" if options.backend == "cuda" else "cpu")
        except Exception:
            failed += 1
            shown = case.text[len(_PRELUDE) :] if options.count == 1 else ""
            print(f"Seed {seed}, grid {case.grid}:\n{shown}{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{agreed} agreed, {failed} failed, {tried - agreed - failed} had nothing to compare")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
