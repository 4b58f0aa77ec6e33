"""Tile code means what Python means: each snippet prints the same as a kernel and as a plain function."""

import contextlib
import io
import itertools

import pytest
from frontend.snippets import kernel_of, printed

POINT = """
@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int = 2
    note: str = dataclasses.field(default="", compare=False, repr=False)

    @property
    def norm(self): return self.__square(self.x) + self.__square(self.y)
    @staticmethod
    def __square(n): return n * n
    @classmethod
    def diagonal(cls, n): return cls(n, n)
    def moved(self, by): return dataclasses.replace(self, x=self.x + by)
    def __add__(self, other): return Point(self.x + other.x, self.y + other.y)
    def __rmul__(self, factor): return Point(factor * self.x, factor * self.y)
    def __iadd__(self, other): return self.moved(100)
    def __neg__(self): return -1 * self
    def __call__(self, n): return self.x * n
    def __getitem__(self, at): return self.y if at else self.x
    def __setitem__(self, at, value): print("set", at, value)
    def __delitem__(self, at): print("del", at)
    def __bool__(self): return self.x > self.y
"""
MANAGER = """
@contextlib.contextmanager
def traced(n):
    print("enter", n)
    try:
        yield n + 1
    finally:
        print("exit", n)
"""

SNIPPETS = {
    "unpacking": "(p, q), *rest = (a, b), 1, a + b\n[p, q] = q, p\nprint(p, q, *rest, len(rest))",
    "tuples": "t = (a, *(b, 1)) + (2,) * 2\nprint(t, t[1:3], t[::-1], t[-1], ())",
    "tuple_order": "print(int((a, 1) < (b, 2)), int((a, b) >= (a,)), int((a, b) <= (b, a)), int((a, 1) != (b, 1)))",
    "membership": "print(int(a in (1, 3)), int(b not in (a, 0)), None in (1, None))",
    "comprehension": "print(tuple(a * i + j for i in range(3) for j in (b, 1) if i != 1))",
    "comprehension_scope": "i = a\nt = tuple(i for i in range(2))\nprint(i, t)",
    "dicts": "d = {'x': a, **dict(y=b)}\nfor k, v in d.items(): print(k, v)\nprint(d.get('z', 7), 'x' in d)",
    "dict_in_loop": "d = {'n': 0}\nfor i in range(a): d = {'n': d['n'] + i}\nprint(d['n'])",
    "arguments": """
        def f(p, /, q=2, *rest, k=b, **more): return p + 10 * q + len(rest) + k + sum(more.values())
        print(f(a), f(1, 2, 3, 4, k=a, z=5), f(*(a, b), **{"k": 1}))""",
    "builtins": "print(abs(-a), min(a, b), max(a, b, 2), max((a, 1)), divmod(a - 9, 4), sum((a, b), 1), pow(2, 9, 7))",
    "sequences": "for i, (p, q) in enumerate(zip(reversed((a, b)), map(abs, (-1, -b))), 1): print(i, p, q)",
    "any_all": "print(int(any(v > 2 for v in (a, b))), int(all((a, b))))",
    "functools": "print(functools.reduce(operator.mul, (a, b, 2)), functools.partial(max, 2)(a), math.gcd(4, 6))",
    "chained_comparison": "def f(n):\n    print('f')\n    return n\nprint(int(0 < a < f(b) <= 5))",
    "short_circuit": "def f(n):\n    print(n)\n    return n > 1\nprint(int(f(a) and f(b) or not f(7)))",
    "walrus": "if (c := a - b) > 0: print(c)\nprint(c)",
    "constants": "print(True, None, 1.5, 2**70 >> 68, 7 // -2, 'a' + 'b', (1, 'x', 2.0))",
    "f_strings": """print(f"{a:03d}|{b:>4}|{a:<3}|{b:+}|{a=}|{'x':>3}|{'y'!r}|{5:b}|{(a, 'z')}", str(a) + "%d")""",
    "late_binding": "f = lambda: c\nc = a\nif b > 1: c = b\nprint(f())",
    "closure_through_branch": """
        def adder(n): return lambda m: m + n
        print((adder(a) if a > b else adder(b * 2))(1))""",
    "closure_through_loop": """
        def counter(n):
            def value(): return n
            return lambda: value() + 1
        f = counter(b)
        for i in range(a): f = counter(f() * 2)
        print(f())""",
    "closure_out_of_loop": """
        def constant(n): return lambda: n
        while True:
            a += 1
            f = constant(a * 2)
            if a > b: break
        print(f())""",
    "recursive_closure": """
        def power(base):
            def of(n): return 1 if n == 0 else base * of(n - 1)
            return of
        print(power(a)(3))""",
    "decorator": """
        def twice(f):
            @functools.wraps(f)
            def wrapper(n): return f(f(n))
            return wrapper
        @twice
        def bump(n): return n * 2 + 1
        ---
        print(bump(a))""",
    "ranges": """
        for i in range(a, -2, -2): print(i)
        for i in range(a, b + 3) if a == b else range(2): print(i)
        for i in range(b, a, 2 * (a - b) + 1): print(i)
        for i in range(2147483640, 2147483647, 5):
            if a > 9: break
            print(i)""",
    "return_from_loops": """
        def find(n):
            for i in range(1, 5):
                j = 0
                while j < i:
                    if i * j == n: return i, j
                    j += 1
            return -1, -1
        print(find(a), find(b))""",
    "many_guards": "".join(f"if a * b == {n}: return\nprint({n})\n" for n in range(100)),
    "record": POINT + "---\np = Point(a)\nprint(p, p.norm, Point.diagonal(b), p.moved(b), p(b), p[a])",
    "record_operators": POINT + "---\np = 2 * Point(a, b) + -Point(y=1, x=b)\np += p\nprint(p, 1 if p else 0)",
    "record_order": POINT + "---\nprint(int(Point(a, 1, 'x') == Point(b, 1)), int(Point(a, b) < Point(b, a)))",
    "record_items": POINT + "---\ndef at():\n    print('at')\n    return b\np = Point(a)\np[at()] += 1\ndel p[a]",
    "record_in_loop": POINT + "---\np = Point(0)\nfor i in range(a): p = p.moved(i) if i % 2 else p + p\nprint(p)",
    "bound_method": POINT + "---\nf = Point(a).moved if a > b else Point(b).moved\nprint(f(1))",
    "subclass": POINT
    + """
@dataclasses.dataclass(frozen=True)
class Named(Point):
    def __post_init__(self): object.__setattr__(self, "y", self.y + 1)
    def moved(self, by): return super().moved(2 * by)
    def __str__(self): return f"<{self.x}>"
---
p = Named(a).moved(b)
print(p, f"{p}", repr(p), (p,))""",
    "named_tuple": "P = collections.namedtuple('P', 'x y')\n---\np = P(a, y=b)\nprint(p.x, p[1], p._replace(x=1))",
    "enums": """
        Mode = enum.Enum("Mode", "FAST SLOW")
        Level = enum.IntEnum("Level", "LOW HIGH")
        ---
        print(Mode(2), Mode.FAST.value, Mode["FAST"] is Mode.FAST, a * Level.HIGH)
        print(0 + (Level.LOW if a > b else Level.HIGH))""",
    "context_manager": MANAGER
    + """---
for i in range(a):
    with traced(i) as n, traced(b):
        if n == 1: continue
        if n == b: return
        if n == 3: break
        print(n)
print("end")""",
    "context_class": """
        @dataclasses.dataclass(frozen=True)
        class Scope:
            n: int
            def __enter__(self): return self.n
            def __exit__(self, *error): print("exit")
        ---
        with Scope(a) as n, contextlib.nullcontext(b) as m: print(n, m)""",
}


def as_python(kernel, *args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        kernel._pyfunc(*args)
    return output.getvalue()


@pytest.mark.parametrize("name", SNIPPETS)
def test_prints_what_python_prints(name):
    kernel = kernel_of(SNIPPETS[name], "a, b")
    for args in itertools.product((0, 1, 3, 6), repeat=2):
        assert printed(kernel, *args) == as_python(kernel, *args), args
