"""Random nests of branches, loops, jumps, helpers and context managers, against Python itself."""

import contextlib
import io
import os
import random

import pytest
from frontend.snippets import kernel_of, printed

PROGRAMS = int(os.environ.get("CONTROL_FLOW_PROGRAMS", 100))
OUTSIDE = """\
@contextlib.contextmanager
def traced(n):
    print("enter", n)
    yield (n + 1) % 7
    print("exit", n)
---
"""


class Writer:
    def __init__(self, seed):
        self.random, self.serial = random.Random(seed), 0

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def pick(self, *choices):
        return self.random.choice(choices)

    def atom(self):
        return self.pick("a", "b", "c", "pair[0]", "pair[1]", str(self.random.randrange(4)))

    def number(self):
        x, y = self.atom(), self.atom()
        return self.pick(x, f"({x} + {y} + 1) % 7", f"({x} * 3 - {y}) % 5", f"({x} if {self.test()} else {y})")

    def test(self):
        x, y, z = self.atom(), self.atom(), self.atom()
        return self.pick(f"{x} < {y}", f"{x} % 2", f"{x} != {y} and {z}", f"not {x} or {y} > {z}", f"{x} <= {y} < {z}")

    def block(self, depth, jumps):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, jumps)]
        if self.random.random() < 0.3:
            lines.append(self.pick(*jumps).format(self.number()))
        return [f"    {line}" for line in lines]

    def statement(self, depth, jumps):
        def body(jumps=jumps):
            return self.block(depth - 1, jumps)

        in_loop, name = (jumps[0], "break", "continue"), self.pick("a", "b", "c")
        match self.random.randrange(12 if depth else 5):
            case 0 | 1:
                return [f"{name} = {self.number()}"]
            case 2:
                return [self.pick(f"pair = {self.number()}, pair[0]", f"a, b = b, {self.number()}")]
            case 3:
                return ["print(a, b, c, pair)"]
            case 4:
                return [f"if {self.test()}: {self.pick(*jumps).format(self.number())}"]
            case 5:
                return [f"if {self.test()}:", *body()]
            case 6:
                return [f"if {self.test()}:", *body(), self.pick("else:", f"elif {self.test()}:"), *body()]
            case 7:
                bounds = self.pick("{}", "{}, {}", "{}, {}, -1", "{}, {}, 2", "{}, {}, 2 * {} - 3")
                return [f"for {name} in range({bounds.format(self.atom(), self.atom(), self.atom())}):", *body(in_loop)]
            case 8:
                fuel = self.fresh("fuel")
                head = [f"{fuel} = 3", f"while {self.pick('True', self.test())}:", f"    {fuel} -= 1"]
                return [*head, f"    if {fuel} < 0: break", *body(in_loop)]
            case 9:
                return [f"with traced({self.number()}) as {name}:", *body()]
            case 10:
                return [f"for {name} in ({self.atom()}, {self.atom()}):", *body(jumps[:1])]
        helper = self.fresh("helper")
        definition = [f"def {helper}(a, b, c, pair):", *body(("return {}",)), f"    return {self.number()}"]
        return [*definition, f"{name} = {helper}(b, c, {self.atom()}, pair)"]

    def program(self):
        lines = [line for _ in range(4) for line in self.statement(3, ("return",))]
        return OUTSIDE + "\n".join(["c, pair = 1, (a, 2)", *lines, "print(a, b, c, pair)"])


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program_prints_what_python_prints(seed):
    source = Writer(seed).program()
    kernel = kernel_of(source, "a, b")
    for args in ((1, 2), (2, 5), (3, 1), (6, 4), (5, 5)):
        with contextlib.redirect_stdout(io.StringIO()) as expected:
            kernel._pyfunc(*args)
        assert printed(kernel, *args) == expected.getvalue(), f"{args}\n{source}"


def test_what_every_break_agrees_on_is_a_constant():
    source = """
        sizes, scale = (0, 0), 0.0
        while True:
            if n > 5:
                sizes, scale = (2, n), 0.5
                break
            if n < 0:
                sizes, scale = (2, 1), 0.5
                break
            n += 1
            sizes = (n, n)
        print(ct.full(sizes[0], sizes[1], ct.int32), (ct.ones(1, ct.float16) * scale).dtype)"""
    assert [printed(kernel_of(source, "n"), n) for n in (3, -1)] == ["[6, 6] float16\n", "[1, 1] float16\n"]


def test_a_loop_s_own_test_counts_as_a_break():
    source = "width = 1\nwhile n < 4:\n  width = 2\n  if n > 2: break\n  n += 1\nprint(width)"
    assert [printed(kernel_of(source, "n"), n) for n in (0, 9)] == ["2\n", "1\n"]
