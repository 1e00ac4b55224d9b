"""Preprocess's part in eval's tasks: their rows are read and checked before anything trains."""

from dataclasses import replace

from trainworks.config.data import Data
from trainworks.config.evaluation import TaskConfig
from trainworks.config.root import Config
from trainworks.stages.job import Job


def _tasks(config: Config) -> list[TaskConfig]:
    return config.eval.benchmarks if "eval" in config.pipeline else []


def task_data(config: Config) -> dict[str, Data]:
    return {
        f"eval.tasks[{index}].{key}": sources
        for index, task in enumerate(_tasks(config))
        for key, sources in (("data", task.sources), ("shots_from", task.shot_sources))
        if sources
    }


def task_code(config: Config) -> list[str]:
    """The user's files that may define a task."""
    named = [task.name.rpartition(":")[0] for task in _tasks(config)]
    return list(dict.fromkeys(filter(None, [*config.plugins, *named]))) if named else []


def prepare_tasks(job: Job) -> dict[str, int]:
    counts = {}
    for task in _tasks(job.config):
        from trainworks.evaluate.benchmark import prepare_task

        shots = job.outside.data(task.shot_sources) if task.shots else None
        found = replace(task, data=job.outside.data(task.sources), shots_from=shots)
        name = f"tasks/{task.title}"
        counts[f"{name}/kept"] = prepare_task(found, job.config.eval.limit, job.out / name)
    return counts
