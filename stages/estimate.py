"""Estimate: a plan that fits in memory for each training stage, or a refusal before any queues."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainworks.config.extensions import code_sources
from trainworks.config.launcher import Request
from trainworks.config.parse import parse
from trainworks.config.plan import Plan, choose_precision
from trainworks.config.root import Config
from trainworks.config.section import plain
from trainworks.files import read_versioned, write_versioned
from trainworks.memory import host
from trainworks.stages.devices import rank_memory, stage_device
from trainworks.stages.job import Job
from trainworks.stages.outside import Reads
from trainworks.stages.stage import DATA_FIELDS, Input, Stage, keys_of
from trainworks.stages.start import check_positions, starting_spec

PLAN_VERSION = 1

# Settings that change what is learnt, but not how much memory it takes.
_NO_MEMORY = (
    *DATA_FIELDS,
    *("steps", "epochs", "shuffle", "validate_every", "schedule", "temperature", "rewards"),
    "router",
    *(f"optimizer.{name}" for name in ("lr", "betas", "eps", "weight_decay", "clip")),
)


class Estimate(Stage):
    name = "estimate"
    version = 1

    def inputs(self, config: Config) -> dict[str, Input]:
        parts = ("tokenizer", *config.training)
        return {part: Input("preprocess", part) for part in parts}

    def keys(self, config: Config) -> list[str]:
        keys = ["precision", "model.pretrained", "model.spec", "model.operators"]
        keys += keys_of(config, "estimate")
        for name in config.training:
            keys += keys_of(config, name, (*_NO_MEMORY, "beta") if name == "dpo" else _NO_MEMORY)
            fixed = ("parallel", "micro_batch_tokens", "recompute", "offload", "compile")
            keys += [f"{name}.{key}" for key in fixed]
        return [*keys, "launcher"]

    def reads(self, config: Config) -> Reads:
        return Reads(models={config.model.pretrained: False} if config.model.pretrained else {})

    def code(self, config: Config) -> list[str]:
        return code_sources(config, config.training)

    def facts(self, config: Config) -> dict[str, Any]:
        if config.launcher.name != "local":
            return {}
        return {"memory": host.memory_bytes(), "gpus": sorted(host.gpus().values())}

    def request(self, config: Config) -> Request:
        """Unless it is told a GPU's memory, it asks for one GPU to look at."""
        on_gpus = [name for name in config.training if config.request(name).gpus_per_node]
        if config.estimate.memory_gb is not None or not on_gpus:
            return super().request(config)
        own = config.launcher.stages.get(self.name)
        resources = replace(config.request(on_gpus[0]).resources, minutes=None)
        return Request(replace(resources, **own.given() if own else {}))  # type: ignore[arg-type]

    def run(self, job: Job) -> dict[str, Any]:
        from trainworks.data.shards import Shard
        from trainworks.memory.planner import choose_plan, usable_bytes
        from trainworks.memory.trace import Workload
        from trainworks.train.run import OBJECTIVES

        config, spec, metrics = job.config, starting_spec(job), {}
        for name, stage in config.training.items():
            stage = replace(stage, parallel=config.parallel(name))
            shards = [job.input(name) / "train", *job.input(name).glob("validation/*")]
            largest = max((Shard(path).largest() for path in shards), key=lambda row: row.size)
            worst = OBJECTIVES[type(stage)].worst_case(stage, largest)
            check_positions(name, spec, worst)
            told = config.estimate.memory_gb is not None
            device = stage_device(config, config.request(name), look=not told)
            precision = choose_precision(config.precision, device)
            limit = usable_bytes(rank_memory(config, name, device), config.estimate.margin, device)
            chosen = choose_plan(
                name,
                Workload(spec, stage, worst, job.input("tokenizer")),
                Plan.of(
                    stage,
                    device=device,
                    precision=precision,
                    operators=config.model.operators,
                ),
                limit,
            )
            content = {"plan": plain(chosen.plan), "phases": chosen.phases, "usable_bytes": limit}
            write_versioned(job.out / name / "plan.json", PLAN_VERSION, content)
            metrics[f"{name}/peak_bytes"] = chosen.peak
            metrics[f"{name}/micro_batch_tokens"] = chosen.plan.micro_batch_tokens
        return metrics


def read_plan(folder: Path) -> Plan:
    return parse(Plan, read_versioned(folder / "plan.json", PLAN_VERSION)["plan"])
