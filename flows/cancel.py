"""Cancelling a run from another process."""

import time

from trainworks.flows.run import Run
from trainworks.flows.supervise import POLL_SECONDS, stop_unless_shared
from trainworks.store.runs import ENDED, RunRecord, is_driven


def cancel(run: Run) -> RunRecord:
    """Stop a run, and those of its jobs that no other run wants. Returns its last record."""
    run.request_cancel()
    while is_driven(run.store, run.record.id):  # a live driver sees the request and acts on it
        time.sleep(POLL_SECONDS)
    run.record = RunRecord.load(run.store, run.record.id)
    for name, stage in run.record.stages.items():
        if stage.state not in ENDED and stage.key is not None:
            detail = stop_unless_shared(run, run.store.work(name, stage.key))
            run.note(name, state="cancelled", detail=detail)
    run.close()
    return run.record
