"""`TILEWRIGHT_STRICT` refuses each extension by name. That it takes what cuTile does, the conformance cases show."""

import collections
import linecache

import numpy as np
import pytest
from frontend.snippets import kernel_of, printed

import tilewright as ct
import tilewright.simt as cl
from tilewright.core.extensions import Extension
from tilewright.simt import language

RECORD = "@dataclasses.dataclass(frozen=True)\nclass R:\n  a: tuple = "
BODIES = {
    "FUNCTION": ["ct.erf(u)", "ct.reduce(t, 0, lambda a, b: ct.clamp(a, b), 0)"],
    "SIDES": ["ct.zeros(3, ct.int32)"],
    "TILE_SUBSCRIPT": ["t[0]", "t[0:4]"],
    "ARRAY_SUBSCRIPT": ["x[1:]"],
    "CAT": ["ct.cat((t, t, t, t), 0)", "ct.cat((t, ct.zeros(2, t.dtype)), 0)"],
    "ROUNDED_TO_INTEGER": ["u.astype(ct.int32, rounding_mode=ct.RoundingMode.RN)"],
    "ATOMIC_MASK": ["ct.atomic_add(x, t, u, mask=t > 0)"],
    "ATOMIC_FLOAT_EXTREMUM": ["ct.atomic_max(x, t, u)", "x.tiled_view(4).atomic_store_min(0, u)"],
    "MIXED_BITWISE": ["t & ct.int64(z)", "t |= t > 0", "ct.bitwise_lshift(t, True)"],
    "FLOAT_DIVMOD": ["divmod(u, 2)", "ct.divmod(z, 2.0)"],
    "NARROW_SIGN": ["-u.astype(ct.float8_e5m2)"],
    "COMBINER": ["ct.scan(t, 0, lambda a, b: a if a > b else b, 0)"],
    "CONVERSION": ["float(z)"],
    "UNSIGNED_INDEX": ["ct.load(x, ct.uint32(z), 4)", "for i in range(ct.uint32(z)): pass",
                       "x.tiled_view(4).atomic_store_add(ct.uint32(z), u)", "t.extract(ct.uint32(z), 2)",
                       "ct.insert(t, index=ct.uint32(z), value=t)"],
    "DESCENDING_RANGE": ["for i in range(z, 0, -1): pass"],
    "SYNTAX": ["[z]", "a, *b = 1, 2", "(a := 1)", "del z", "if False: assert z", "f'{z!r}'"],
    "BUILTIN": ["zip((1,), (2,))", "math.sqrt(2)", "max(z, 1, 2)", "len('ab')"],
    "ITERATION": ["for i in (1, 2): pass", "tuple(i for i in range(2))", "a, b = range(2)"],
    "UNROLLED_RETURN": ["for i in ct.static_iter((1,)): return"],
    "LONG_UNROLLING": ["for i in ct.static_iter(range(1001)): pass"],
    "RETYPING": ["for i in range(z): t = 1.5"],
    "OBJECT": ["SIZES = [1]\n---\nSIZES[0]", "ct.static_eval({})"],
    "HUGE_INTEGER": ["2**70 >> 60"],
    "NAMED_TUPLE": ["Pair = collections.namedtuple('Pair', 'a b')\n---\nPair(1, z)"],
    "TUPLE_ORDER": ["(1, z) < (1, 2)"],
    "OPERATOR": ["(1,) * 2", "t.dtype is ct.int32", "z == None", "not ()", "'a' in 'ab'", "'ab'[0]"],
    "ATTRIBUTE": ["t.T", "t.dtype.bitwidth", "'a'.upper()"],
    "DATACLASS": [f"{RECORD}dataclasses.field(default_factory=tuple)\n---\nR()",
                  f"{RECORD}()\n  def __neg__(self): return 1\n---\n-R()"],
    "FORMAT": ["print(f'{1000:,}')", "f'{(1, 2):3}'"],
}  # fmt: skip
ARGUMENTS = [
    ("VARIADIC", "*rest", (1,)),
    ("NAMED_ARGUMENT", "n", ({"n": 1},)),
    ("NAMED_ARGUMENT", "n=1", ()),
    ("ABSENT_ARGUMENT", "bias", (None,)),
    ("FUNCTION_ARGUMENT", "F: ct.Constant", ((1, abs),)),
    ("FLOAT64_ARGUMENT", "step: ct.ScalarFloat64", (0.5,)),
    ("NAMED_TUPLE", "pair", (collections.namedtuple("Pair", "a b")(1, 2),)),
]


def refusal(name, monkeypatch, start):
    """Runs `start` as usual, and then under the strict mode, which must not be served the code from before."""
    start()
    monkeypatch.setenv("TILEWRIGHT_STRICT", "1")
    with pytest.raises(ct.TileTypeError) as caught:
        start()
    assert Extension[name].value in caught.value.message and isinstance(caught.value, ct.TileSyntaxError)
    return caught.value


@pytest.mark.parametrize(("name", "body"), [(name, body) for name, bodies in BODIES.items() for body in bodies])
def test_in_a_kernel(name, body, monkeypatch):
    outside, rule, line = body.rpartition("---\n")
    start = "z, t, u = ct.bid(0), ct.arange(4, dtype=ct.int32), ct.load(x, 0, 4)"
    kernel = kernel_of(f"{outside}{rule}{start}\n{line}", "x")
    place = refusal(name, monkeypatch, lambda: printed(kernel, np.ones(4, np.float32))).loc
    assert linecache.getline(place.file, place.line).strip() == line


@pytest.mark.parametrize(("name", "parameters", "args"), ARGUMENTS)
def test_in_a_launch(name, parameters, args, monkeypatch):
    kernel = kernel_of("pass", parameters)
    refusal(name, monkeypatch, lambda: printed(kernel, *args))


@pytest.mark.parametrize("marker", ["stop_gradient", "custom_gradient"])
def test_the_markers_of_gradients(marker, monkeypatch):
    made = "stop_gradient" if marker == "stop_gradient" else "custom_gradient(lambda gradient, t: gradient)(ct.floor)"
    kernel = kernel_of(f"helper = ct.autograd.{made}\n---\nhelper(ct.load(x, 0, 4))", "x")
    error = refusal("FUNCTION", monkeypatch, lambda: printed(kernel, np.ones(4, np.float32)))
    assert error.message.endswith(f"autograd.{marker}()") and "helper(" in str(error)


def test_in_per_thread_code(monkeypatch):
    @cl.kernel
    def kernel(x):
        with cl.local_array(1, cl.int32) as room:
            room[0] = cl.fma(2.0, 3.0, 1.0)
            x[0] = (x.get_base_pointer() + 1).load() + room[0]
        cl.full_vector(2, 0, cl.int32)

    error = refusal("FUNCTION", monkeypatch, lambda: cl.launch(None, (1,), (1,), kernel, (np.ones(2, np.int32),)))
    assert error.message.endswith("full_vector()") and set(language.EXTENSIONS) < set(cl.__all__)


def test_every_extension_is_tried():
    assert {*BODIES, *(name for name, *_ in ARGUMENTS)} == set(Extension.__members__)
