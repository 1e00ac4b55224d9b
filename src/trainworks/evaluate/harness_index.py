"""Finding lm-evaluation-harness's tasks. It needs no torch, so it can run before any job."""

import functools
from typing import Any

from lm_eval.tasks import TaskManager

from trainworks.config.evaluation import LmEvalConfig
from trainworks.errors import UserError, suggestion


@functools.lru_cache(maxsize=1)
def task_manager(config: LmEvalConfig) -> Any:
    """The harness's index of tasks, once it is known to hold those that are asked for."""
    manager = TaskManager(include_path=config.include, include_defaults=config.include is None)
    if config.include and not set(config.tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=config.include)  # which takes seconds
    for name in config.tasks:
        if name not in manager.all_tasks:
            hint = suggestion(name, manager.all_tasks)
            raise UserError(f"eval.lm_eval.tasks: lm-eval has no task {name!r}.{hint}")
    return manager
