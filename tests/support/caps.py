"""Large inputs, and caps on what they may cost."""

import threading
import time
from contextlib import contextmanager, suppress

import psutil


def chain_of_references(length, link):
    """`link` makes each definition from its reference to the next."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


# In llguidance, these overflow the stack or take gigabytes.
HUGE_STRUCTURES = {
    "nested": {"json": chain_of_references(1500, lambda inner: {"items": inner})},
    "chain": {"json": chain_of_references(4000, lambda inner: inner)},
    "optional": {"regex": "a?" * 50_000},
    "rules": {"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(50_000))},
}


@contextmanager
def capped(megabytes, seconds, process_id=None):
    """On what a process and its descendants gain in memory, and on the time. A cap on time is many
    times the need, and only tells bounded work from unbounded. Default: this process."""
    root, done = psutil.Process(process_id), threading.Event()

    def size():
        total = 0
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().uss
        return total

    def watch():
        while not done.wait(0.05):
            sizes.append(size())

    sizes, start, watcher = [size()], time.monotonic(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    gained, taken = (max(*sizes, size()) - sizes[0]) >> 20, time.monotonic() - start
    print(f"{gained} MiB, {taken:.2f} s")
    assert gained <= megabytes
    assert taken <= seconds
