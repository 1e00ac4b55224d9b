"""Stopping at a step boundary when a scheduler or the user asks."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)


class Interrupted(Exception):
    """Training stopped early on request, with its last step saved."""


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test for whether a stop signal has come.

    The handler only takes note: ranks get a signal at different moments, and must agree on the
    step that they save.
    """
    received: list[int] = []
    before = [signal.signal(s, lambda number, _: received.append(number)) for s in SIGNALS]
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            signal.signal(number, handler)
