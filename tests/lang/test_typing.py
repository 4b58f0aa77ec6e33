"""Constants, promotion and printing, where the recorded cases do not reach."""

import pytest
from frontend.snippets import define, kernel_of, printed

START = "z = ct.bid(0)\nt = ct.arange(4, dtype=ct.int32)\nhalf = ct.float16(z)\n"
SHOWN = {
    "(2.5 * half).dtype, (ct.float32(2.5) * half).dtype, (np.float32(2) * half).dtype": "float16 float32 float32",
    "(ct.astype(2.5, ct.float32) * half).dtype, (2.5.astype(ct.float64) * half).dtype": "float16 float64",
    "(ct.sqrt(2.0) * half).dtype, (ct.atan2(1, 2) * half).dtype": "float16 float16",
    "f'{(ct.float64(z) + 0.1) * ct.sqrt(2.0):.16f}'": f"{0.1 * 2**0.5:.16f}",
    "ct.zeros(ct.int32(2) ** 2, ct.int8), ct.zeros(ct.int32(2) if z else 2, ct.int8)": "[0, 0, 0, 0] [0, 0]",
    "max(3, 2.0), ct.bitwise_not(True), 0 or 5": "3 False True",
    "-t.astype(ct.float8_e5m2)[2:]": "[-2.000000, -3.000000]",
    "True, z == 0, 0.5, z + 0.5, f'{0.5}', ct.float16(0.1)": "True 1 0.5 0.500000 0.500000 0.0999755859375",
    "(t[:2], 'a', 1.5), ct.float32, ct.uint32(z - 1)": "([0, 1], 'a', 1.5) float32 4294967295",
    "ct.reduce(t, 0, lambda a, b: (a + b) % (ct.num_blocks(0) + ct.max(t)), 0)": "2",
    "7 in (7, t), 7 not in (z, 7, t), 0 in (1, z)": "True False 1",
    "(ct.float32, f\"it's\\n{z}\", f'{z}')": """(<DType 'float32'>, "it's\\n0", '0')""",
    "ct.scan(t ^ 1, 0, lambda a, b: a if a > b else b, 0)": "[1, 1, 3, 3]",
}


@pytest.mark.parametrize("arguments", SHOWN)
def test_print_shows(arguments):
    assert printed(kernel_of(f"{START}print({arguments})")) == SHOWN[arguments] + "\n"


def test_enums_print_as_in_python():
    shown = "Mode.A, Level.A, Name.A, (Mode.A, Level.A, Name.A), f'{Mode.A} {Level.A:3} {Name.A} {Mode.A!r}'"
    classes = "class Mode(enum.Enum): A = 1\nclass Level(enum.IntEnum): A = 1\nclass Name(str, enum.Enum): A = 'a'\n"
    expected = " ".join(map(str, eval(shown, vars(define(classes)))))
    assert printed(kernel_of(f"{classes}---\nprint({shown})")) == expected + "\n"


def test_keyword_only_parameters_are_passed_in_order():
    assert printed(kernel_of("print(a, b, C)", "a, /, *, b, C: ct.Constant[str]"), 1, 2, "c") == "1 2 c\n"
