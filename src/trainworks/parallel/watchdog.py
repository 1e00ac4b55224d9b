"""Ending a job whose ranks wait for ever, with the name of the one that they wait for.

A thread on each rank counts the collectives that its rank has entered, and reports in a shared
folder: the channels between the ranks may be just what is stuck.
"""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainworks.errors import UserError
from trainworks.files import read_versioned, write_versioned
from trainworks.parallel.world import World

REPORT_VERSION = 1
_TICKS = 20  # in a wait. Counting these, and not time, forgives a job that was suspended whole.
_TORCH = str(Path(torch.__file__).parent)

Report = dict[str, Any]


@contextmanager
def watched(world: World, folder: Path, seconds: float) -> Iterator[None]:
    """After a wait of `seconds`, hands a `UserError` to `sys.excepthook` and ends the process."""
    if world.size == 1:
        yield
        return
    done = threading.Event()
    arguments = world, folder, seconds, threading.get_ident(), done
    thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
    for group in _groups():  # or the back end gives up first, and names no one
        group.set_timeout(timedelta(seconds=max(3600, 2 * seconds)))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _watch(world: World, folder: Path, seconds: float, main: int, done: threading.Event) -> None:
    last, still = None, 0
    earlier: list[Report | None] = []
    while not done.wait(seconds / _TICKS):
        counts = {group.group_name: _entered(group) for group in _groups()}
        last, still = counts, still + 1 if counts == last else 0
        report = {"counts": counts, "still": still, "time": time.time(), **_whereabouts(main)}
        with suppress(OSError):
            write_versioned(folder / f"rank-{world.rank}.json", REPORT_VERSION, report)
        if not still or still % (_TICKS // 2):
            continue
        now = _reports(folder, world.size)
        if still >= _TICKS and now[world.rank] != earlier[world.rank]:
            alive = [None if new == old else new for new, old in zip(now, earlier, strict=True)]
            if verdict := diagnose(alive, seconds):
                try:
                    sys.excepthook(UserError, UserError(verdict), None)
                    sys.stderr.flush()
                finally:
                    os._exit(1)
        earlier = now


def diagnose(reports: list[Report | None], seconds: float) -> str | None:
    """A rank waits if it is further in some group than another, or is blocked on a channel.

    Returns nothing if a rank still moves, or if none waits, as when all sample for a long time.
    """
    if any(report and report["still"] < _TICKS * 3 // 4 for report in reports):
        return None
    least: dict[str, int] = {}
    for counts in (report["counts"] for report in reports if report):
        least |= {group: min(count, least.get(group, count)) for group, count in counts.items()}

    def waits(report: Report) -> bool:
        return report["blocked"] or any(n > least[group] for group, n in report["counts"].items())

    suspects = [rank for rank, report in enumerate(reports) if not (report and waits(report))]
    silent = [rank for rank, report in enumerate(reports) if report is None]
    if len(suspects) == len(reports) and not silent:
        return None
    named = [
        f"Rank {rank} on {report['host']} hangs at {report['place']}."
        if (report := reports[rank])
        else f"Rank {rank} hangs: its process doesn't respond."
        for rank in (silent or suspects)[:8]
    ]
    return (
        f"{' '.join(named) or 'Every rank waits for another, so the network may be at fault.'} "
        f"The job was ended after a wait of {seconds / 60:g} minutes (health.hang_minutes). "
        "Run it again to resume."
    )


def _groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def _entered(group: Any) -> int:
    backends = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def _whereabouts(thread: int) -> Report:
    stack = traceback.extract_stack(sys._current_frames()[thread])
    top, outside = stack[-1], [frame for frame in stack if not frame.filename.startswith(_TORCH)]
    blocked = top.filename.endswith(("distributed_c10d.py", "parallel/pipeline.py"))
    place = f"{outside[-1].filename}:{outside[-1].lineno} in {outside[-1].name}"
    return {"host": socket.gethostname(), "place": place, "blocked": blocked}


def _reports(folder: Path, ranks: int) -> list[Report | None]:
    reports: list[Report | None] = [None] * ranks
    for rank in range(ranks):
        with suppress(OSError, UserError):
            reports[rank] = read_versioned(folder / f"rank-{rank}.json", REPORT_VERSION)
    return reports
