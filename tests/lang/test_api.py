"""The public names: their signatures against cuTile's, and the examples in their docstrings."""

import ast
import doctest
import functools
import inspect
import re
import typing
from pathlib import Path

import numpy as np
import pytest
from frontend.snippets import kernel_of, printed

import tilewright as ct
from tilewright import lang
from tilewright.lang.views import RawArrayMemory

LISTED = [line for line in Path(__file__).with_name("api.txt").read_text().splitlines() if line[:1].isalpha()]


def spelled(default):
    if isinstance(default, ct.DType):
        return default.name
    return str(default) if hasattr(type(default), "__members__") else repr(default)


class Spelled(str):
    __repr__ = str.__str__


def signature_of(function, wanted):
    """Less what a program for cuTile cannot notice: annotations, further optional keywords, the name after `**`."""
    parameters = [
        p.replace(
            name="keywords" if p.kind is p.VAR_KEYWORD else p.name,
            annotation=p.empty,
            default=p.default if p.default is p.empty else Spelled(spelled(p.default)),
        )
        for p in inspect.signature(function).parameters.values()
        if p.kind is not p.KEYWORD_ONLY or p.default is p.empty or p.name in wanted
    ]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("line", LISTED, ids=lambda line: line.split("(")[0])
def test_cutile_name_exists_with_its_signature(line):
    name, parameters = re.fullmatch(r"([\w.]+)(.*)", line).groups()
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, ct)
    assert [*path, last][0] in {*ct.__all__, "compilation", "tune"}
    assert hasattr(owner, last) or last in owner.__dataclass_fields__
    if parameters:
        wanted = re.sub(r"\*\*\w+", "**keywords", parameters).replace("UNSPECIFIED", "None")
        assert signature_of(getattr(owner, last), wanted) == wanted


def documented():
    """Every public function, class and method of the language."""
    for name, found in [*((name, getattr(lang, name)) for name in lang.__all__), ("RawArrayMemory", RawArrayMemory)]:
        if inspect.isfunction(found) or (inspect.isclass(found) and not issubclass(found, Exception)):
            yield name, found
        if inspect.isclass(found):
            methods = inspect.getmembers(found, inspect.isfunction)
            yield from ((f"{name}.{key}", method) for key, method in methods if not key.startswith("_"))


DOCUMENTED = dict(documented())


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_example(name):
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(DOCUMENTED[name]))
    assert name.split(".")[-1] in "".join(example.source for example in examples) or inspect.isclass(DOCUMENTED[name])
    assert examples
    lines = []
    for example in examples:
        is_shown = example.want and isinstance(ast.parse(example.source).body[0], ast.Expr)
        is_shown = is_shown and not example.source.startswith("ct.print")
        lines.append(f"_ = {example.source}print(f'{{_}}')\n" if is_shown else example.source)
    vector = np.arange(8, dtype=np.int32)
    arrays = vector, ct.MulticastArray((vector.copy(), vector)), np.arange(16, dtype=np.int32).reshape(4, 4)
    assert printed(kernel_of("".join(lines), "vector, vectors, matrix"), *arrays) == "".join(it.want for it in examples)


def test_type_checkers_see_the_modules_that_load_on_demand():
    statements = ast.parse(inspect.getsource(ct)).body
    (guard,) = (each for each in statements if isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")
    named = {alias.name for each in guard.body for alias in each.names}
    assert named == set(ct._ON_DEMAND)


def test_type_checkers_know_what_each_operation_gives():
    owners = ct, ct.autograd, ct.DType, ct.Tile, ct.Array, ct.TiledView, ct.lang.views.RawArrayMemory
    vague = set()
    for owner in owners:
        for name in getattr(owner, "__all__", None) or vars(owner):
            member = getattr(owner, name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and (name[0] != "_" or name in ("__call__", "__getitem__")):
                first, *_ = typing.get_overloads(function) or [function]
                if re.search(r"\bAny\b", str(first.__annotations__.get("return", "Any"))):
                    vague.add(name)
    assert not vague
