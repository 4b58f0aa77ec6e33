"""The text form and the verifiers."""

import contextlib
import dataclasses
import enum
import random
import re
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from passes.programs import HEADER, function_of, random_function

import tilewright.gpu.ir.ops  # noqa: F401  (registers its operations)
from tilewright.core import dtypes
from tilewright.core.errors import TileSyntaxError, TileTypeError
from tilewright.core.location import Location
from tilewright.ir.control import Yield
from tilewright.ir.nodes import OPERATIONS, Block, Value
from tilewright.ir.parser import parse_block
from tilewright.ir.printer import format_block
from tilewright.ir.types import Type
from tilewright.thread.text import format_kernel, parse_kernel
from tilewright.tile.text import format_function, parse_function
from tilewright.tile.verifier import verify

KERNEL = """\
tilewright thread 1
name copy
target Target(90)
threads 128
tensor_maps [
  TensorMap(f16 base=Slot(0) extents=[Slot(1), 4] strides=[64] box=[64, 4] swizzle=128),
]
body (%base: u64, %size: i32) {
  %0: i32 = t.special tid.x
  %1: i32[2] = t.linear [16]
  %2: i32[2] = map add [%0, %1]
  %3: f32[8] = t.load shared %2 width=4
  %4: &f32[8] = t.variable
  t.set %4 %3
  t.tensor_store 0 [%0, %size] %0
}
"""


st.register_type_strategy(dtypes.DType, st.sampled_from(dtypes.ALL))  # also within attributes, such as a tensor map


def held(annotation, values):
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType:
        return st.one_of([held(arg, values) for arg in args])
    if origin is tuple:
        items = held(args[0], values)
        return st.lists(items, max_size=3).map(tuple) if args[-1] is ... else st.tuples(*[items] * len(args))
    if annotation is Block:
        return st.builds(lambda: Block((), [Yield(values)]))
    if annotation is str:
        return st.text(max_size=5) | st.sampled_from(["none", "true", "inf", "else", "a.b", "#"])
    choices = {Value: values, dtypes.DType: dtypes.ALL}.get(annotation)
    return (
        st.sampled_from(choices or annotation)
        if choices or issubclass(annotation, enum.Enum)
        else st.from_type(annotation)
    )


@pytest.mark.parametrize("mnemonic", sorted(OPERATIONS.keys() - {"yield"}))
@settings(max_examples=8, deadline=None, database=None, derandomize=True)
@given(data=st.data())
def test_every_operation_survives_the_text(mnemonic, data):
    cls = OPERATIONS[mnemonic]
    args = tuple(Value(Type(dtypes.int32), name=data.draw(st.text("x1._[", max_size=3))) for _ in range(2))
    op = cls(**{field.name: data.draw(held(field.type, args)) for field in dataclasses.fields(cls)})
    op.loc = Location('a "b".py', 3, 4, 9, "<lambda>", Location("c.py", 1))
    text = format_block(Block(args, [op.define(Type(dtypes.pointer_to(dtypes.int8), (2, 4)))]), True)
    parsed = parse_block(text)
    twin = parsed.ops[0]
    assert (type(twin), repr(twin.attributes()), twin.loc) == (cls, repr(op.attributes()), op.loc)
    assert [parsed.args.index(v) for v in twin.operands()] == [args.index(v) for v in op.operands()]
    assert twin.result.type == op.result.type


@pytest.mark.parametrize("seed", range(10))
def test_functions_survive_the_text(seed):
    text = format_function(random_function(seed))
    assert format_function(parse_function(text)) == text


def test_a_kernel_survives_the_text():
    assert format_kernel(parse_kernel(KERNEL)) == KERNEL


def damage(text, rng):
    words = re.findall(r"[%\w.]+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words))
        words[at : at + rng.randrange(3)] = rng.choice([[], [rng.choice(words)], [chr(rng.randrange(256))], ["-1"]])
    return "".join(words)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_text_only_ever_gets_an_error_of_ours(seed):
    rng = random.Random(seed)
    parse, text = (parse_function, format_function(random_function(seed))) if seed else (parse_kernel, KERNEL)
    refused = 100
    for _ in range(100):
        with contextlib.suppress(TileSyntaxError, TileTypeError):
            parse(damage(text, rng))
            refused -= 1
    assert refused > 50


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("%x: i32 = map neg [%y]", TileSyntaxError, "%y is not defined here"),
        ("%a: i32 = constant 1", TileSyntaxError, "%a is defined twice"),
        ("%x: i33 = constant 1", TileSyntaxError, "expected a type, found `i33`"),
        ("%x: i32 = frobnicate", TileSyntaxError, "expected an operation, found `frobnicate`"),
        ("%x: i32 = assume %a", TileSyntaxError, "`assume` needs `divisor`"),
        ("%x: f32 = cast %a rounding=up", TileSyntaxError, "expected nearest_even or zero"),
        ("loop [] {" * 200, TileSyntaxError, "nests more than"),
        ("%x: i8 = constant 200", TileTypeError, "200 is not an int8"),
        ("%x: i32[0] = iota", TileTypeError, "not positive"),
        ("%x: i32[2] = map add [%a, %b]", TileTypeError, "an operand must be i32[2], not i32"),
        ("%x: i32 = map sqrt [%a]", TileTypeError, "sqrt does not take int32"),
        ("if %a { } else { }", TileTypeError, "the condition must be bool, not i32"),
        ("for %a %b %b [%a] (%i: i32) { }", TileTypeError, "the initial values must be 0 values, not 1"),
        ("%x: i32 = load %data [] steps=[]", TileTypeError, "in place of a handle"),
        ("%x: i32 = t.special tid.x", TileTypeError, "the tile IR has no such operation"),
    ],
)
def test_errors_name_the_cause_and_the_line(body, error, message):
    with pytest.raises(error, match=re.escape(message)) as caught:
        function_of(body + "\n")
    assert caught.value.loc.line == HEADER.count("\n") + 1


def test_another_version_is_refused():
    with pytest.raises(TileSyntaxError, match="has version 2"):
        parse_function(HEADER.replace("tile 1", "tile 2") + "}")


def test_a_use_before_its_definition_is_found():
    function = function_of("%x: i32 = map neg [%a]\n%y: i32 = map neg [%x]\n")
    function.body.ops[:2] = function.body.ops[1::-1]
    with pytest.raises(TileTypeError, match="is not defined here"):
        verify(function)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width=4", "width=8", "at most 16 bytes"),
        ("t.load shared", "t.load global", "`addresses` must be u64[2]"),
        ("t.tensor_store 0", "t.tensor_store 1", "no tensor map 1"),
        ("t.linear [16]", "t.linear [16, 32]", "it must give 4 of int32"),
    ],
)
def test_the_thread_verifier(old, new, message):
    with pytest.raises(TileTypeError, match=re.escape(message)):
        parse_kernel(KERNEL.replace(old, new))
