"""Kernels from strings, defined the way a notebook defines them."""

import contextlib
import io
import itertools
import linecache
import sys
import textwrap
from types import ModuleType
from unittest import mock

import tilewright as ct
from tilewright.core.signature import Hints
from tilewright.core.target import Target
from tilewright.lang.translate import to_ir
from tilewright.tile.verifier import verify

IMPORTS = "import collections, contextlib, dataclasses, enum, functools, math, operator; import numpy as np; "
_serials = itertools.count()


def define(source):
    """A module with this source, in which `ct`, `np` and some of the standard library are imported."""
    file, module = f"<cell {next(_serials)}>", ModuleType("cell")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    with mock.patch.dict(sys.modules, cell=module) if "dataclass" in source else contextlib.nullcontext():
        exec(IMPORTS + "import tilewright as ct", vars(module))
        exec(compile(source, file, "exec"), vars(module))
    return module


def kernel_of(snippet, parameters=""):
    """The kernel with this body. What stands above a line of `---` is defined outside it."""
    outside, _, body = textwrap.dedent(snippet).strip().rpartition("---\n")
    return define(f"{outside}@ct.kernel\ndef kernel({parameters}):\n{textwrap.indent(body, '    ')}\n").kernel


def printed(kernel, *args):
    """What one block prints on the interpreter, whose IR must be valid."""
    with contextlib.redirect_stdout(io.StringIO()) as output, ct.backend("interp"):
        ct.launch(None, (1,), kernel, args)
    for compiled in kernel._compiled.values():
        verify(compiled.ir)
    return output.getvalue()


def translate(kernel, *specs):
    return to_ir(kernel._pyfunc, specs, Hints(), Target(90))
