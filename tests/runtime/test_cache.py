import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as ct
from tilewright.core import settings
from tilewright.runtime import pipeline
from tilewright.runtime.cache import Cache, key_of


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cpu")
    monkeypatch.delenv("CUDA_TILE_CACHE_SIZE", raising=False)
    return Cache(settings.current())


@pytest.fixture
def builds(monkeypatch):
    found, optimized = [], pipeline.optimized
    monkeypatch.setattr(pipeline, "optimized", lambda ir, *rest: (found.append(ir), optimized(ir, *rest))[1])
    return found


OFFSET = 0


def filled(helper=lambda x: x):
    """Runs a kernel that nothing is known of in memory."""

    @ct.kernel
    def fill(out):
        ct.store(out, 0, helper(ct.ones(4, ct.int32)) + OFFSET)

    out = np.zeros(4, np.int32)
    ct.launch(None, (1,), fill, (out,))
    return out[0]


def test_a_second_start_compiles_nothing(cache, builds):
    assert (filled(), filled(), len(builds)) == (1, 1, 1)


WARM_START = """
import sys
import numpy as np
from tilewright.cli.examples.vector_add import add_kernel
from tilewright.core import settings, target
from tilewright.runtime import arguments, choice, pipeline
specs = arguments.bind(add_kernel, (*np.zeros((3, 64), np.float32), 64)).specs
pipeline.compiled(add_kernel, specs, choice.BACKENDS["cuda"], target.Target(90), settings.current())
print(*(name in sys.modules for name in ("tilewright.tile.passes", "tilewright.gpu.compile", "cuda.bindings.nvrtc")))
"""


def test_a_second_process_does_not_even_load_the_compiler(cache):
    pytest.importorskip("nvidia.cu13")
    starts = [subprocess.check_output([sys.executable, "-c", WARM_START], text=True) for _ in range(2)]
    assert starts == ["True True True\n", "False False False\n"]


def test_the_key_covers_helpers_globals_and_settings(cache, builds, monkeypatch):
    assert (filled(), filled(lambda x: 3 * x)) == (1, 3)
    monkeypatch.setitem(globals(), "OFFSET", 10)
    assert filled() == 11
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "fold")
    assert (filled(), len(builds)) == (11, 4)


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:-99] + bytes([d[-99] ^ 1]) + d[-98:]])
def test_damaged_entries_are_replaced(cache, builds, damage):
    filled()
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert (filled(), filled(), len(builds)) == (1, 1, 2)


def test_an_entry_serves_only_its_own_key(cache):
    cache.put(key_of(1), b"one")
    os.rename(cache.folder / key_of(1), cache.folder / key_of(2))
    assert cache.get(key_of(2)) is None


def test_a_folder_that_cannot_be_made_costs_only_time(cache):
    cache.folder.write_text("in the way")
    assert (filled(), cache.entries(), cache.folder.read_text()) == (1, [], "in the way")


def test_a_failed_write_leaves_nothing(cache, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache.put(key_of(1), b"one")
    assert os.listdir(cache.folder) == []


def test_the_least_recently_used_make_room(cache):
    cache.limit = 10_000
    for number in range(40):
        cache.put(key_of(number), bytes(1000))
        os.utime(cache.folder / key_of(number), (number, number))
        assert cache.get(key_of(0)) is not None
        assert sum(entry.size for entry in cache.entries()) <= cache.limit
    assert cache.get(key_of(38)) is not None and cache.get(key_of(1)) is None


def test_clearing_spares_other_files(cache):
    cache.put(key_of(1), b"one")
    (cache.folder / "notes.txt").write_text("mine")
    assert len(cache.clear()) == 1 and os.listdir(cache.folder) == ["notes.txt"]


WRITER = """
from tilewright.core import settings
from tilewright.runtime.cache import Cache
cache = Cache(settings.current())
while True:
    cache.put("0" * 64, b"p" * 1_000_000)
"""


def test_readers_see_whole_entries_while_writers_race_and_die(cache):
    key, whole = "0" * 64, {b"p" * 1_000_000, b"t" * 1000}
    with subprocess.Popen([sys.executable, "-c", WRITER]) as writer:
        try:
            while cache.get(key) is None and writer.poll() is None:
                time.sleep(0.02)
            with ThreadPoolExecutor(4) as pool:
                seen = list(pool.map(lambda _: (cache.put(key, b"t" * 1000), cache.get(key))[1], range(60)))
            assert writer.poll() is None
        finally:
            writer.kill()
    if sys.platform == "win32":  # where a file that is being replaced cannot be opened, which is a miss
        seen = [entry for entry in seen if entry]
    assert seen and {*seen, cache.get(key)} <= whole


def test_a_truncated_native_launcher_is_built_again(tmp_path):
    code = f"""
import pathlib, sys
from tilewright.runtime.fastpath import loader
sys.modules[loader._NAME] = None
sys.exit(loader.load(pathlib.Path({str(tmp_path)!r})) is None)
"""
    if subprocess.run([sys.executable, "-c", code]).returncode:
        pytest.skip("needs a C compiler")
    (library,) = (tmp_path / "native").iterdir()
    os.truncate(library, 5000)
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_cutiles_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_TILE_CACHE_SIZE", "1000")
    assert (settings.current().cache_dir, settings.current().cache_bytes) == (tmp_path / "tilewright", 1000)
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "off")
    assert settings.current().cache_bytes == 0
    monkeypatch.setenv("CUDA_TILE_COMPILER_TIMEOUT_SEC", "soon")
    with pytest.raises(ValueError, match="CUDA_TILE_COMPILER_TIMEOUT_SEC"):
        settings.current()


def test_logs_and_crash_reports(cache, tmp_path, monkeypatch, capsys):
    def crash(*args):
        raise ct.TileInternalError("broken pass")

    monkeypatch.setattr(pipeline, "optimized", crash)
    monkeypatch.setenv("CUDA_TILE_LOGS", "CUTILEIR")
    monkeypatch.setenv("CUDA_TILE_ENABLE_CRASH_DUMP", "1")
    monkeypatch.setenv("CUDA_TILE_TEMP_DIR", str(tmp_path))
    with pytest.raises(ct.TileInternalError, match="A report"):
        filled()
    (report,) = tmp_path.glob("tilewright-crash-*")
    assert "broken pass" in report.read_text() and "store" in capsys.readouterr().err
