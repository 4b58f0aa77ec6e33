import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright.frontend import source


def test_threads_may_parse_at_once():
    """A collection in the middle of a parse lets another thread in, which Python 3.11's parser does not survive."""
    lines = tuple(Path(source.__file__).read_text().splitlines(keepends=True))

    def parse(depth):
        return parse(depth - 1) if depth else source._parsed.__wrapped__(lines)

    gc.callbacks.append(lambda *_: time.sleep(1e-4))
    try:
        with ThreadPoolExecutor(3) as threads:
            assert all(tree.body for tree in threads.map(parse, range(30)))
    finally:
        gc.callbacks.pop()
