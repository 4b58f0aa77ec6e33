"""Opening a page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


def visit(page, script, tmp_path):
    """What the script leaves in the body of the page, as JSON."""
    if BROWSER is None:
        pytest.skip("needs Chromium")
    (path := tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{script}</script></body>"), "utf-8")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += [f"--disable-{it}" for it in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run([BROWSER, *flags, path.as_uri()], capture_output=True, encoding="utf-8", timeout=120).stdout
    return json.loads(html.unescape(re.search(r"(?s)<body>(.*)</body>", dom)[1]))
