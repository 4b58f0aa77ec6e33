"""List, measure or empty the disk cache.

The winners that `autotune` has found lie beside it, and are kept unless --tuning is given.
"""

import argparse
import time

from tilewright.cli import UsageError
from tilewright.core import settings
from tilewright.runtime.cache import Cache, Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["log", "size", "clear"], nargs="?", default="size")
    parser.add_argument("--tuning", action="store_true", help="act on the autotuner's results instead")


def run(options: argparse.Namespace) -> int:
    if options.tuning:
        return _run_on_results(options.action)
    cache = Cache(settings.current())
    if options.action == "clear":
        print(f"Removed {_amount(cache.clear())} from {cache.folder}")
        if left := cache.entries():
            print(f"Could not remove {_amount(left)}")
        return int(bool(left))
    if options.action == "log":
        for entry in reversed(cache.entries()):
            print(_describe(cache, entry))
    limit = f"limit {_size(cache.limit)}" if cache.limit else "switched off"
    print(f"{_amount(cache.entries())} in {cache.folder} ({limit})")
    return 0


def _run_on_results(action: str) -> int:
    from tilewright.tune.store import Store

    store = Store.default(settings.current())
    files = store.files()
    for path in files:
        if action == "log":
            print(path)
        elif action == "clear":
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise UsageError(f"cannot remove {path}: {error.strerror}") from None
    amount = f"{len(files)} tuning result{'s' * (len(files) != 1)}"
    print(f"Removed {amount} from {store.folder}" if action == "clear" else f"{amount} in {store.folder}")
    return 0


def _describe(cache: Cache, entry: Entry) -> str:
    label = cache.label(entry)
    what = f"{label['name']}: {label['what']}" if label else "(unfinished or damaged)"
    cost = f", compiled in {label['seconds']} s" if label and "seconds" in label else ""
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
    return f"{used}  {_size(entry.size):>10}  {what}{cost}"


def _amount(entries: list[Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_size(sum(e.size for e in entries))}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"
