"""A Prefect worker for the workspace's deployment, with a server if the user has none."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import yaml

from trainworks.errors import UserError
from trainworks.flows.server import configure_prefect, is_healthy, private_server
from trainworks.store.artifacts import Store

PREFECT_YAML = Path("prefect.yaml")
_PREFECT = [sys.executable, "-P", "-m", "prefect", "--no-prompt"]


def serve_deployment(store: Store, port: int, announce: Callable[[str], None]) -> int:
    """Runs until it is interrupted. Returns the worker's exit status."""
    try:
        pool = yaml.safe_load(PREFECT_YAML.read_text())["deployments"][0]["work_pool"]["name"]
    except (OSError, LookupError, TypeError, yaml.YAMLError):
        raise UserError(
            f"{PREFECT_YAML} names no work pool here. `trainworks init` writes one."
        ) from None
    configure_prefect(store)
    from prefect.settings import PREFECT_API_URL

    theirs = PREFECT_API_URL.value()
    with nullcontext(theirs) if theirs else private_server(port) as url:
        environment = os.environ | {"PREFECT_API_URL": url, "TRAINWORKS_HOME": str(store.home)}
        environment |= {"PWD": str(Path.cwd()), "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}
        for command in (
            ["work-pool", "create", pool, "--type=process", "--overwrite"],
            ["deploy", "--all"],
        ):
            done = subprocess.run(
                [*_PREFECT, *command], env=environment, capture_output=True, text=True
            )
            if done.returncode:
                cause = "" if is_healthy(url) else f"{url} doesn't answer.\n"
                last = (done.stdout + done.stderr).strip().splitlines()[-3:]
                raise UserError(f"`prefect {command[0]}` failed. {cause}" + "\n".join(last))
        announce(url)
        worker = subprocess.Popen([*_PREFECT, "worker", "start", "--pool", pool], env=environment)
        try:
            return worker.wait()
        finally:
            worker.terminate()
            worker.wait()
