"""A window of steps under `torch.profiler`."""

import logging
from collections.abc import Generator, Iterable
from pathlib import Path

import torch

from trainworks.config.execution import ProfileConfig

log = logging.getLogger(__name__)


def profiled(
    steps: Iterable[int], config: ProfileConfig, rank: int, work: Path
) -> Generator[int, None, None]:
    """Yields `steps`, and writes a Chrome trace of what the caller does for those in the window."""
    start = config.start if rank in config.ranks else None
    window = range(start, start + config.steps) if start else range(0)
    profiler, folder = None, work / "profile"

    def write() -> None:
        assert profiler is not None
        profiler.stop()
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank-{rank}.json"))
        log.info("The profile is in %s.", folder)

    try:
        for step in steps:
            if step in window and profiler is None:
                profiler = torch.profiler.profile(record_shapes=True, profile_memory=True)
                profiler.start()
            elif step not in window and profiler is not None:
                write()
                profiler = None
            yield step
    finally:
        if profiler is not None:
            write()
