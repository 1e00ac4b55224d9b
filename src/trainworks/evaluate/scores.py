"""The scores that suit prepared shards, or a task's items."""

from pathlib import Path

from trainworks.config.evaluation import TaskConfig
from trainworks.data.shards import Shard
from trainworks.evaluate import likelihood
from trainworks.evaluate.answers import answers, questions
from trainworks.evaluate.benchmark import load_task
from trainworks.evaluate.items import Choice, Question
from trainworks.evaluate.results import Result
from trainworks.evaluate.subject import Subject


def score_shard(subject: Subject, shard: Shard, limit: int | None = None) -> Result:
    count = min(len(shard), limit or len(shard))
    if not count:
        return Result()
    if shard.kind == "prompts":
        return answers(subject, [shard[row] for row in range(count)])
    if shard.kind == "preference":
        return likelihood.preferences(subject, shard, count)
    return likelihood.perplexity(subject, shard, count)


def score_task(subject: Subject, task: TaskConfig, folder: Path) -> Result:
    items, shots = load_task(task, folder)
    if isinstance(items[0], Choice):
        return likelihood.choices(subject, items, shots)
    if isinstance(items[0], Question):
        return questions(subject, items, shots)
    return likelihood.passages(subject, items)
