"""The conformance cases, run from bytecode instead of from Python."""

from conformance.test_cases import CASES

import tilewright as ct
from tilewright.cli.doctor.conformance import Host, compare, kernel_of
from tilewright.core.signature import ConstantSpec, TupleSpec
from tilewright.core.target import Target
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.passes import optimize

VALID = [case for case in CASES if "raises" not in case]
HOPPER = Target(90)


def arguments_of(case, home=None):
    return tuple(map((home or Host()).argument, case["args"]))


def function_of(case):
    kernel = kernel_of(case)
    return optimize(pipeline.translate(kernel, bind(kernel, arguments_of(case)).specs, HOPPER))


def without_constants(argument, spec):
    if isinstance(spec, TupleSpec):
        return tuple(map(without_constants, argument, spec.items))
    return () if isinstance(spec, ConstantSpec) else argument


def check(case, bytecode, backend="interp"):
    original, home = kernel_of(case), Host()
    arguments = arguments_of(case, home)
    passed = map(without_constants, original._parameters.grouped(arguments), bind(original, arguments).specs)
    (kernel,) = ct.compilation.load_kernels(bytecode).values()
    with ct.backend(backend):
        ct.launch(None, tuple(case["grid"]), kernel, tuple(passed))
    compare(home.results(), case)


EARLY_RETURNS = {
    "name": "extra/early_returns",
    "source": """
@ct.kernel
def kernel(x, out):
    block, row, total = ct.bid(0), 0, 0
    while row < 3:
        column = 0
        while True:
            value = ct.load(x, (block, 2 * row + column), ()).item()
            if value < 0:
                ct.store(out, block, -total)
                return
            total, column = total + value, column + 1
            if column == 2:
                break
        if total > 20:
            return
        row += 1
    ct.store(out, block, total)
""",
    "grid": [3],
    "args": [
        {
            "dtype": "int32",
            "shape": [3, 6],
            "values": (_ROWS := [1, 2, 3, 4, 5, 0, 1, 2, 3, -1, 5, 6, 9, 9, 9, 9, 9, 9]),
        },
        {"dtype": "int32", "shape": [3], "values": [7]},
    ],
    "after": [{"values": _ROWS}, {"values": [15, -6, 7]}],
}
VALID.append(EARLY_RETURNS)
