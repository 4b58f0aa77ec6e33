"""A small language that targets Tilewright's tile IR: one-dimensional stencils, such as `(x[-1] + x[1]) / 2`.

`x[k]` is the element k places to the right, or 0 beyond the ends. There are numbers, + - * / and a few functions.
"""

import ast

import numpy as np

import tilewright as ct
from tilewright.compilation import ir

TILE = 256
OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
FUNCTIONS = ("abs", "exp", "max", "min", "sqrt")


def translate(formula: str) -> ir.Function:
    """A function of two float32 vectors, `x` and `out`, in which each block computes TILE elements."""
    vector = ir.ArraySpec(ct.float32, extents=(ir.Size(),), strides=(ir.Size(),))
    slots = tuple(ir.Value(ir.Type(dtype)) for dtype in vector.slots * 2)
    function = ir.Function("stencil", (ir.Parameter("x", vector), ir.Parameter("out", vector)), ir.Block(slots))
    build = ir.Builder(function.body)
    x, out = (
        build.emit(ir.View(address, (extent,), (stride,)), ir.Handle(ct.float32, (0,)))[0]
        for _, (address, extent, stride) in function.slots()
    )
    start = build.apply("mul", build.value(ir.BlockId(0), ct.int32), TILE)

    def evaluate(node: ast.expr) -> ir.Value:
        match node:
            case ast.Constant(int() | float() as number):
                return build.constant(number, ct.float32, (TILE,))
            case ast.Subscript(ast.Name("x"), offset):
                first = build.apply("add", start, ast.literal_eval(offset))
                return build.value(ir.Load(x, (first,), steps=(1,), padding=ct.PaddingMode.ZERO), ct.float32, (TILE,))
            case ast.UnaryOp(ast.USub(), operand):
                return build.apply("neg", evaluate(operand))
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return build.apply(OPERATORS[type(operator)], evaluate(left), evaluate(right))
            case ast.Call(ast.Name(name), args) if name in FUNCTIONS:
                return build.apply(name, *map(evaluate, args))
        raise SyntaxError(f"a stencil cannot have `{ast.unparse(node)}`")

    build.emit(ir.Store(out, (start,), steps=(1,), tile=evaluate(ast.parse(formula, mode="eval").body)))
    build.emit(ir.Yield())
    return function


if __name__ == "__main__":
    blur = translate("(x[-1] + 2 * x[0] + x[1]) / 4")
    print(ir.format_function(blur))
    signal = np.random.default_rng(0).random(1000, np.float32)
    blurred = np.empty_like(signal)
    ct.launch(None, (ct.cdiv(signal.size, TILE),), ir.kernel_of(blur), (signal, blurred))
    np.testing.assert_allclose(blurred, np.convolve(signal, [0.25, 0.5, 0.25], "same"), rtol=1e-6)
    print("It agrees with numpy.convolve.")
