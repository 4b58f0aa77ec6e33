"""Constants, promotion and printing, where the recorded cases do not reach."""

import pytest
from frontend.snippets import kernel_of, printed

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
    "ct.scan(t ^ 1, 0, lambda a, b: a if a > b else b, 0)": "[1, 1, 3, 3]",
}


@pytest.mark.parametrize("arguments", SHOWN)
def test_print_shows(arguments):
    assert printed(kernel_of(f"{START}print({arguments})")) == SHOWN[arguments] + "\n"
