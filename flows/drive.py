"""Driving planned runs to their end, side by side."""

import contextvars
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from trainworks.errors import Interrupted, UserError
from trainworks.flows.ensure import ensure, reuse
from trainworks.flows.run import Run
from trainworks.flows.server import configure_prefect
from trainworks.store.sync import tracked

log = logging.getLogger(__name__)


def drive(runs: Sequence[Run], *, prefect: bool = True, prefect_home: Path | None = None) -> None:
    """How each stage ended is in each run's record: one trial's failure doesn't stop the others."""
    store = runs[0].store
    with ExitStack() as stack:
        stack.enter_context(tracked(store, [run.record for run in runs]))
        for run in runs:
            stack.enter_context(run.driven())
        # With nothing to schedule, a private Prefect server would only cost its start-up time.
        pending = [run for run in runs if not _reuse_all(run) or "PREFECT_API_URL" in os.environ]
        if pending and prefect:
            configure_prefect(store, prefect_home)
            _as_flows(pending)
        else:
            for run in pending:
                _in_order(run)


def _reuse_all(run: Run) -> bool:
    for stage in run.stages:
        if all(name in run.artifacts for name in stage.upstream(run.config)):
            reuse(stage, run)
    return len(run.artifacts) == len(run.stages)


def _in_order(run: Run) -> None:
    with suppress(UserError, Interrupted):
        for stage in run.stages:
            ensure(stage, run)


def _as_flows(runs: Sequence[Run]) -> None:
    from trainworks.flows.pipeline import prefect_api, run_as_flow

    with prefect_api(), ThreadPoolExecutor(len(runs)) as pool:
        flows = [pool.submit(contextvars.copy_context().run, run_as_flow, run) for run in runs]
        for run, flow in zip(runs, flows, strict=True):
            error = flow.exception()
            # Prefect only watches, so losing its server is no reason to lose the run.
            if run.record.state == "running" and not run.cancelled:
                log.warning("Prefect failed (%s). The run goes on without it.", error)
                _in_order(run)
