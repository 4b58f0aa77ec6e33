"""Follows docs/debugging.md: its program, its edits, its commands and what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROMPT = r"(?m)^(\(block [\d,]+\) )(.*\n)"


def edited(program, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert old in program
    return program.replace(old, new)


def test_the_walkthrough(tmp_path):
    script, commands = tmp_path / "norm.py", 0
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONUNBUFFERED": "1"}
    for kind, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/debugging.md").read_text()):
        if kind != "console":
            script.write_text(edited(script.read_text(), text) if kind == "diff" else text)
            continue
        command, shown = text.removeprefix("$ ").split("\n", 1)
        done = subprocess.run(
            [sys.executable, "-m", *command.split()],
            input="".join(typed for _, typed in re.findall(PROMPT, shown)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=tmp_path,
            env=environment,
        )
        pattern = ".*".join(map(re.escape, re.sub(PROMPT, r"\1", shown).split("...\n")))
        assert re.fullmatch(pattern, done.stdout.replace(f"{tmp_path}{os.sep}", ""), re.DOTALL), done.stdout
        assert done.returncode == ("TileCheckError" in shown)
        commands += 1
    assert commands == 6
