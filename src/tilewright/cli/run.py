"""Run a Python program, with `import cuda.tile` giving Tilewright.

The same holds in the Python processes that the program starts.
"""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tilewright.cli import UsageError
from tilewright.interop import alias
from tilewright.runtime.choice import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="sets TILEWRIGHT_BACKEND")
    add_program_arguments(parser)


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    """What `run_program` takes. All that follows the program's name belongs to the program."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as for python -m")
    parser.add_argument("program", metavar="PROGRAM ARGUMENT", nargs=argparse.REMAINDER, help="what to run")


def run(options: argparse.Namespace) -> int:
    if options.backend:
        os.environ["TILEWRIGHT_BACKEND"] = options.backend
    return run_program(options.program, options.is_module)


def run_program(command: Sequence[str], is_module: bool = False) -> int:
    """Behaves as `python` would, in its exit status and its tracebacks too."""
    if not command:
        raise UsageError("name a program to run")
    if not is_module:
        _find(command[0])
    sys.argv = list(command)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])))
    alias.install()
    try:
        with alias.inherited():
            if is_module:
                runpy.run_module(command[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def import_file(path: str) -> dict[str, Any]:
    """The names that a file defines when it is imported, not run."""
    _find(path)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    alias.install()
    name = os.path.splitext(os.path.basename(path))[0]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        if "no known parent package" not in str(error):
            raise
        return vars(_import_from_package(path))
    return vars(module)


def _import_from_package(path: str) -> ModuleType:
    """Imports a file by its dotted name, which its relative imports need."""
    folder, name = os.path.split(os.path.splitext(os.path.realpath(path))[0])
    while os.path.exists(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if "." not in name:
        raise UsageError(f"{path} has a relative import, but its folder has no __init__.py")
    sys.path.insert(0, folder)
    return importlib.import_module(name)


def _find(path: str) -> None:
    if not os.path.exists(path):
        raise UsageError(f"there is no file {path}")
