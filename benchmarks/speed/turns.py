"""Each side lives in a process of its own, and takes a step when it is told to.

Sides take turns step by step, so a machine that changes speed changes it for both.
"""

import importlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.speed.cases import Job
from trainworks.memory.host import KEEP_HEAP


class Step(NamedTuple):
    """`values` are what the sides must agree on. `resident` is the process's most so far."""

    seconds: float
    values: list[float]
    flops: float
    resident: int


class Turns:
    """The side's end. The clock runs from one turn's start to its `end`."""

    def __init__(self, line: Connection) -> None:
        self.line, self.started = line, time.perf_counter()

    def end(self, values: Sequence[float], flops: float = 0, earlier: float = 0) -> None:
        """`earlier` is the time of work that was done for this step before the first."""
        seconds = time.perf_counter() - self.started + earlier
        self.line.send(Step(seconds, list(values), flops, _resident()))
        self.wait()

    def wait(self) -> None:
        try:
            self.line.recv()
        except EOFError:
            sys.exit()
        self.started = time.perf_counter()


class Side:
    """The benchmark's end. `function` takes a job and its turns, and is named as module:name."""

    def __init__(self, function: str, job: Job) -> None:
        self.function, self.log = function, job.folder / f"{function.partition(':')[2]}.log"
        context = multiprocessing.get_context("spawn")
        self.line, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, job, theirs, str(self.log)))
        kept = function.startswith("ours:") or not job.stock
        with patch.dict(os.environ, {"GLIBC_TUNABLES": KEEP_HEAP} if kept else {}):
            self.process.start()
        self.steps: list[Step] = []

    def step(self) -> None:
        self.line.send(None)
        try:
            self.steps.append(self.line.recv())
        except (EOFError, ConnectionError):
            self.process.join()
            cause = f"ended with status {self.process.exitcode}:\n{self.log.read_text()[-3000:]}"
            raise SystemExit(f"{self.function} {cause}") from None

    def close(self) -> None:
        self.line.close()
        self.process.join(30)
        self.process.kill()
        self.process.join()


def _serve(function: str, job: Job, line: Connection, log: str) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    (turns := Turns(line)).wait()
    module, _, name = function.partition(":")
    getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(job, turns)


def _resident() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
