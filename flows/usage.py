"""Samples of what a job's leading rank uses, for the tracker's system metrics."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trainworks.files import append_line

EVERY_SECONDS = 10


@contextmanager
def record_usage(path: Path) -> Iterator[None]:
    process, done = psutil.Process(), threading.Event()

    def sample() -> None:
        line = {
            "time": time.time(),
            "cpu_percent": process.cpu_percent(),
            "memory_megabytes": process.memory_info().rss / 1e6,
        }
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is not None and hasattr(cuda, "memory_reserved") and cuda.is_initialized():
            line["gpu_memory_megabytes"] = cuda.memory_reserved() / 1e6
        with suppress(OSError):
            append_line(path, line)

    def keep_sampling() -> None:
        while not done.wait(EVERY_SECONDS):
            sample()

    process.cpu_percent()  # the first call only starts its clock
    threading.Thread(target=keep_sampling, daemon=True).start()
    try:
        yield
        sample()
    finally:
        done.set()
