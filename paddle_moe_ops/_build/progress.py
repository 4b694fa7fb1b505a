"""Tells the user what a build is doing."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

HEARTBEAT_SECONDS = 30.0


def say(text: str) -> None:
    print(f"paddle_moe_ops: {text}", file=sys.stderr, flush=True)


@contextmanager
def heartbeat(activity: str) -> Iterator[None]:
    """Reports at intervals that the block still runs, since one CUDA file can take minutes."""
    start, done = time.monotonic(), threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            say(f"still {activity}, after {time.monotonic() - start:.0f} s")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
