"""Bytecode from cuTile, whole and damaged."""

import contextlib
import json
import lzma
import random
import time
from pathlib import Path

import pytest
from conformance.test_cases import each
from sampling import sample
from tileir.cases import EARLY_RETURNS, VALID, check

import tilewright as ct
from tilewright.backends.tileir.bytecode import decode, encode, tables
from tilewright.backends.tileir.reader import RULES, read
from tilewright.tile.text import format_function

with lzma.open(Path(__file__).with_name("cutile.jsonl.xz"), "rt") as lines:
    HEADER, *RECORDS = map(json.loads, lines)
assert HEADER["version"] == 1
CUTILE = {name: bytes.fromhex(digits) for name, digits in RECORDS}
RECORDED = [case for case in VALID if case["name"] in CUTILE]
REFUSALS = (ct.TileValueError, ct.TileUnsupportedFeatureError)


@each(sample(RECORDED, 4))
def test_cutiles_bytecode_on_the_interpreter(case):
    check(case, CUTILE[case["name"]])


@pytest.mark.parametrize("backend", ["cpu", "sim"])
@each(sample(RECORDED, 97))
def test_cutiles_bytecode_on_compiling_back_ends(case, backend):
    check(case, CUTILE[case["name"]], backend)


@each(sample(RECORDED, 23))
def test_encoding_what_was_decoded_keeps_the_program(case):
    data = CUTILE[case["name"]]
    (before,), (after,) = read(data), read(encode(decode(data)))
    assert format_function(after) == format_function(before)
    assert [op.loc for op in after.body.walk()] == [op.loc for op in before.body.walk()]


def test_operations_keep_their_python_lines():
    case = next(case for case in RECORDED if case["name"].startswith("binary/"))
    (function,) = read(CUTILE[case["name"]])
    store = next(op for op in function.body.walk() if op.mnemonic == "store")
    assert store.loc.file.endswith(f"{case['name']}.py")
    assert "ct.store" in case["source"].splitlines()[store.loc.line - 4]


def test_every_operation_of_the_format_is_read():
    structure = {"if", "for", "loop", "break", "continue", "return", "yield"}
    assert RULES.keys() | structure == tables.OPERATIONS.keys()


def test_every_truncation_is_refused():
    data = CUTILE["language/for_swap"]
    for length in range(len(data)):
        with pytest.raises(ct.TileValueError, match=r"damaged at byte|magic number"):
            read(data[:length])


def test_a_later_version_is_refused_by_its_number():
    data = bytearray(CUTILE["language/for_swap"])
    data[len(tables.MAGIC)] = 14
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"Tile IR 14\.\d; Tilewright reads 13\.1 to 13\.5"):
        read(bytes(data))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data))
        near, huge = (data[at] + rng.choice([-1, 1])) % 256, b"\xff" * rng.randrange(2, 9) + b"\x7f"
        new = rng.choice([bytes([near]), bytes([near]), bytes([rng.choice(data)]), rng.randbytes(1), huge])
        data[at : at + len(new)] = new
    return bytes(data)


@pytest.mark.parametrize("seed", sample(range(200), 50))
def test_damage_only_ever_gets_an_error_of_ours_and_quickly(seed):
    rng, accepted = random.Random(seed), 0
    for data in rng.choices(list(CUTILE.values()), k=200):
        start = time.process_time()
        with contextlib.suppress(*REFUSALS):
            accepted += bool(read(damaged(data, rng)))
        assert time.process_time() - start < 2
    assert 0 < accepted < 150


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
def test_returns_from_inside_nested_loops(backend):
    check(EARLY_RETURNS, CUTILE[EARLY_RETURNS["name"]], backend)
