"""Stopping at a step boundary when a scheduler or the user asks."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test for whether a stop signal has come.

    The handler only takes note: ranks get a signal at different moments, and must agree on the
    step that they save.
    """
    received: list[int] = []
    heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = [signal.signal(s, lambda number, _: received.append(number)) for s in heeded]
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in zip(heeded, before, strict=True):
            signal.signal(number, handler)
