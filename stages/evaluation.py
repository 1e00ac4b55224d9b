"""Eval: the same scores for the starting model and for each stage's model."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from trainworks.config.launcher import Request
from trainworks.config.plan import Plan, choose_precision
from trainworks.config.root import Config
from trainworks.stages.devices import stage_device
from trainworks.stages.job import Job
from trainworks.stages.outside import Reads
from trainworks.stages.stage import DATA_FIELDS, Input, Stage, keys_of

log = logging.getLogger(__name__)

# With no eval data, each stage's own rows stand in, up to this many unless eval.limit is set.
BORROWED_ROWS = 64


class Eval(Stage):
    name = "eval"
    version = 1

    def inputs(self, config: Config) -> dict[str, Input]:
        parts = ["eval"] if _has_data(config) else list(config.training)
        return (
            {"tokenizer": Input("preprocess", "tokenizer")}
            | {f"data/{part}": Input("preprocess", part) for part in parts}
            | {f"model/{name}": Input(name, "model") for name in config.training}
        )

    def keys(self, config: Config) -> list[str]:
        own = keys_of(config, "eval", (*DATA_FIELDS, "pairs"))
        return ["seed", "precision", "model.pretrained", *own]

    def reads(self, config: Config) -> Reads:
        return Reads(models={config.model.pretrained: True} if config.model.pretrained else {})

    def request(self, config: Config) -> Request:
        return Request(config.launcher.resources(self.name))

    def run(self, job: Job) -> dict[str, Any]:
        config, inputs = job.config, job.identity["inputs"]
        if not _has_data(config):
            log.warning(
                "eval.data is not set, so models are scored on each stage's own rows. "
                "Scores with `train` in their names come from rows that were trained on."
            )
        models = {
            name: (job.input(f"model/{name}"), inputs[f"model/{name}"]) for name in config.training
        }
        if config.model.pretrained:
            base = job.outside.folder(config.model.pretrained), job.identity["reads"]
            models = {"base": base, **models}
        data = {name: digest for name, digest in inputs.items() if not name.startswith("model/")}
        metrics: dict[str, float] = {}
        for name, (folder, content) in models.items():
            log.info("Scoring the %s model.", name)
            identity = [content, data, job.identity["settings"]]
            scores = job.piece(name, identity, partial(self._score, job, folder))
            metrics |= {f"{name}/{score}": value for score, value in scores.items()}
        return metrics

    def _score(self, job: Job, model: Path, out: Path) -> dict[str, float]:
        from trainworks.data.shards import Shard
        from trainworks.evaluate.scores import Scorer
        from trainworks.parallel.world import join

        config = job.config
        device = stage_device(config, self.request(config))
        plan = Plan(device=device, precision=choose_precision(config.precision, device))
        limit = config.eval.limit or (None if _has_data(config) else BORROWED_ROWS)
        scores: dict[str, float] = {}
        with join(device) as world:
            scorer = Scorer(model, job.input("tokenizer"), config.eval, plan, world, config.seed)
            for prefix, path in _shards(job):
                scores |= {prefix + k: v for k, v in scorer.score(Shard(path), limit).items()}
        (out / "scores.json").write_text(json.dumps(scores, indent=1) + "\n")
        if scorer.answers:
            lines = (json.dumps(answer, ensure_ascii=False) + "\n" for answer in scorer.answers)
            (out / "answers.jsonl").write_text("".join(lines), encoding="utf-8")
        return scores


def _has_data(config: Config) -> bool:
    return config.eval.data is not None or config.eval.pairs is not None


def _shards(job: Job) -> list[tuple[str, Path]]:
    """Each shard to score, with the prefix of its scores' names."""
    if _has_data(job.config):
        return [("", path) for path in sorted(job.input("data/eval").glob("*/train"))]
    shards = []
    for stage in job.config.training:
        held_out = sorted(job.input(f"data/{stage}").glob("validation/*"))
        for path in held_out:
            shards.append((f"{stage}_val_{path.name + '_' if held_out[1:] else ''}", path))
        if not held_out:
            shards.append((f"{stage}_train_", job.input(f"data/{stage}") / "train"))
    return shards
