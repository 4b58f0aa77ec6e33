"""Runs a sample of the tests on another system or Python.

    python tests/platforms/emulate.py PLACE [arguments for pytest]

PLACE is `windows` (under Wine), `arm` (under QEMU), a version of Python such as `3.14`, or `oldest`: the oldest Python
and packages that pyproject.toml allows. The first run puts them into .venv, with micromamba or conda, and pip.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PACKAGES = [*PROJECT["dependencies"], "pytest", "pytest-timeout", "hypothesis"]
ON_ARM = [  # QEMU is far slower than the host
    "tests/conformance/test_cases.py::test_cpu",
    "tests/cpu/test_launch.py",
    "tests/runtime/test_arguments.py",
    "tests/runtime/test_deadline.py",
]
AT_FULL_SPEED = [
    *ON_ARM,
    "tests/cli/test_commands.py",
    "tests/driver/test_mocked.py",
    "tests/platforms",
    *(f"tests/runtime/test_{name}.py" for name in ("cache", "forking", "launch")),
]
ON_WINDOWS = [
    *AT_FULL_SPEED,
    "tests/cli/test_doctor.py",
    "tests/conformance/test_cases.py::test_sim_sm_90",
    "tests/runtime/test_explain.py",
    "tests/tune",
]
ON_OTHER_PYTHONS = [*AT_FULL_SPEED, "tests/frontend", "tests/ir", "tests/lang"]


def tool(*names, package):
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    sys.exit(f"This needs {names[0]}: install {package}.")


def install(home, conda_platform, python, conda_packages, site, wheel_platforms, packages):
    """A Python, for this system unless `conda_platform` names another. Neither installer runs what it installs."""
    stamp, wanted = home / "installed", repr((python, conda_packages, packages))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(home, ignore_errors=True)
    conda = tool("micromamba", "mamba", "conda", package="it from https://mamba.readthedocs.io")
    create = [conda, "create", "-qy", "-p", home, "--override-channels", "-c", "conda-forge"]
    foreign = {"CONDA_SUBDIR": conda_platform, "CONDA_OVERRIDE_GLIBC": "2.36"} if conda_platform else {}
    subprocess.run([*create, f"python={python}", *conda_packages], env=os.environ | foreign, check=True)
    options = ["--only-binary=:all:", "--no-compile", "--upgrade", "--python-version", python, "--target", home / site]
    platforms = [f"--platform={name}" for name in wheel_platforms]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *platforms, *packages], check=True)
    stamp.write_text(wanted)


def windows(home):
    """Python 3.11, since later ones call functions that Wine 8 lacks."""
    wine = tool("wine", "wine64", package="Debian's wine and wine64")
    compiler = tool("x86_64-w64-mingw32-gcc", package="Debian's gcc-mingw-w64-x86-64")
    packages = [*PACKAGES, "colorama", *PROJECT["optional-dependencies"]["cu13"]]
    install(home, "win-64", "3.11", [], "Lib/site-packages", ["win_amd64"], packages)
    cross_compile(compiler, home)
    prefix = home / "wine"
    os.environ.update(WINEPREFIX=str(prefix), WINEDEBUG="-all", WINEDLLOVERRIDES="mscoree=;mshtml=")
    if not prefix.exists():
        subprocess.run([wine, "winecfg", "-v", "win10"], check=True)
    os.environ["WINEDLLOVERRIDES"] += ";ucrtbase=n"  # Wine's own C runtime lacks what NumPy calls
    os.environ["PYTHONPATH"] = f"Z:{ROOT / 'src'}"
    return [wine, home / "python.exe"], ON_WINDOWS


def cross_compile(compiler, home):
    """Builds the native launch path for Windows, as a wheel has it, and the mock driver that it is tested against."""
    fastpath, driver = ROOT / "src/tilewright/runtime/fastpath", home / "mock" / "nvcuda.dll"
    driver.parent.mkdir(exist_ok=True)
    build = [compiler, "-O2", "-shared", "-static-libgcc"]
    native = ["-DPy_LIMITED_API=0x030B0000", "-DMS_WIN64", "-I", home / "include", fastpath / "_native.c"]
    subprocess.run([*build, *native, home / "libs" / "python3.lib", "-o", fastpath / "_native.pyd"], check=True)
    subprocess.run([*build, ROOT / "tests/driver/mock_libcuda.c", "-o", driver], check=True)
    os.environ["MOCK_DRIVER"] = f"Z:{driver}"


def arm(home):
    """A script stands in for Python, so that the processes which the tests start are emulated too."""
    qemu = tool("qemu-aarch64", package="Debian's qemu-user and libc6-arm64-cross")
    wheels = [f"manylinux{release}_aarch64" for release in ("_2_28", "_2_27", "2014")]
    install(home, "linux-aarch64", "3.12", ["libstdcxx"], "lib/python3.12/site-packages", wheels, PACKAGES)
    libraries = os.environ.get("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu")
    command = shlex.join([qemu, "-cpu", "neoverse-n1", "-L", libraries])
    script = home / "bin" / "emulated-python"
    script.write_text(f'#!/bin/sh\nexec {command} -0 "$0" {shlex.quote(str(home / "bin" / "python3.12"))} "$@"\n')
    script.chmod(0o755)
    os.environ["PYTHONPATH"] = str(ROOT / "src")
    return [script], ON_ARM


def other_python(home, version, packages):
    """What differs between versions is the syntax tree, the bytecode, threads and the C interface."""
    install(home, "", version, [], f"lib/python{version}/site-packages", [], packages)
    os.environ["PYTHONPATH"] = str(ROOT / "src")
    return [home / "bin" / "python"], ON_OTHER_PYTHONS


def main(place="", *arguments):
    home = ROOT / ".venv" / "others" / place  # One folder higher, python.exe would take .venv for its own.
    packages = [*PACKAGES, *PROJECT["optional-dependencies"]["cu13"]]
    if place == "windows":
        python, sample = windows(home)
    elif place == "arm":
        python, sample = arm(home)
    elif place == "oldest":
        pinned = [re.sub(r">=([\d.]+).*", r"==\1", package) for package in packages]
        python, sample = other_python(home, PROJECT["requires-python"].removeprefix(">="), pinned)
    elif re.fullmatch(r"3\.\d+", place):
        python, sample = other_python(home, place, packages)
    else:
        sys.exit(__doc__)
    os.environ.setdefault("CONFORMANCE", "3")
    command = [
        *python,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--timeout=600",
        "--tb=short",
        *(arguments or sample),
    ]
    # Python under Wine needs its standard streams to be pipes.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, **streams) as tests:
        while output := tests.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
