"""Trainworks' side: the trainer's own step, under the first plan that is estimated to fit."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.cases import DPO_BETA, GROUP, LR, Case, alternating, random_weight
from trainworks.config.alignment import DpoConfig, GrpoConfig
from trainworks.config.parse import parse
from trainworks.config.plan import Plan, choose_precision
from trainworks.config.training import PretrainConfig, SftConfig, TrainConfig
from trainworks.data.example import Example
from trainworks.generate.sampler import Sampler
from trainworks.memory.estimator import estimate
from trainworks.memory.machine import Machine, visible_gpu
from trainworks.memory.workload import Workload, blank_tokenizer
from trainworks.model.layout import skeleton
from trainworks.objectives.objective import Setting
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import World
from trainworks.plugins import REWARDS
from trainworks.train.optimizer import Updater
from trainworks.train.run import OBJECTIVES
from trainworks.train.speed import Flops
from trainworks.train.step import accumulate, collect

CONFIGS = {"pretrain": PretrainConfig, "sft": SftConfig, "dpo": DpoConfig, "grpo": GrpoConfig}
REWARDS.register("alternating")(alternating)


class Ours:
    """`tokens` and `flops` are those of the latest step."""

    def __init__(self, case: Case, device: torch.device, steps: int, compile: bool) -> None:
        self.case, self.tokens, self.flops = case, 0, 0.0
        precision = choose_precision("auto", device.type)
        plan = Plan(device=device.type, precision=precision, compile=compile)
        plan, config = replace(plan, micro_batch_tokens=16384), _config(case)
        if case.work == "pretrain" and device.type == "cuda":
            plan, config = _fitted(case, plan, config)
        self.settings = f"{plan.micro_batch_tokens} tokens a pass" + ", compiled" * compile
        self.settings += f", {plan.recompute} recomputation" * bool(plan.recompute)
        self.settings += ", bf16 moments" * bool(config and config.optimizer.state == "bf16")
        self.policy = Replica(case.spec, plan, World(device=device), frozen=config is None)
        for name, weight in self.policy.allocate().named_parameters():
            weight.data.copy_(random_weight(name, weight.shape, case.spec.init_std, device))
        self.count = Flops(skeleton(case.spec))
        if config is not None:
            setting = Setting(self.policy, blank_tokenizer(), Path(), 0, lambda _, make: make())
            self.objective = OBJECTIVES[type(config)](config, setting)
            self.optimizer = Updater(self.policy, config.optimizer)
        if case.work == "dpo":  # the reference must be the starting model in every step
            self.reference = self.objective.open(_Rows(case, steps), range(steps * case.rows))

    def step(self, step: int, examples: list[Example]) -> float:
        """Returns the loss, or what stands for it."""
        work: Callable[..., tuple[float, list[Example], float]]
        work = {"generation": self._generate, "choice": self._choose}.get(
            self.case.work, self._train
        )
        value, done, passes = work(step, examples)
        self.tokens, self.flops = sum(e.size for e in done), passes * self.count(done)
        return value

    def _train(self, step: int, examples: list[Example]) -> tuple[float, list[Example], float]:
        if self.case.work == "dpo":
            self.policy.score(examples)  # this step's share of the reference pass, to be timed
            examples = [self.reference(step * len(examples) + at) for at in range(len(examples))]
        work = collect(self.objective, examples.__getitem__, range(len(examples)), (0, step))
        loss = accumulate(self.objective, work)["loss"] / work.divisor
        self.optimizer.step(LR, loss)
        value = work.divisor if self.case.work == "grpo" else loss.item()
        return value, work.examples, 4 / 3 if self.case.work in ("dpo", "grpo") else 1

    def _generate(self, step: int, examples: list[Example]) -> tuple[float, list[Example], float]:
        prompts = [example.segments[0].tokens for example in examples]
        sampler = Sampler((), self.case.reply, GROUP, temperature=1.0)
        drawn = sampler.sample(self.policy.model, prompts, [(step, n) for n in range(len(prompts))])
        groups = list(map(Example.group, prompts, ([c.tokens for c in group] for group in drawn)))
        return sum(group.targets for group in groups), groups, 1 / 3

    def _choose(self, _: int, examples: list[Example]) -> tuple[float, list[Example], float]:
        total = sum(float(logprobs.sum()) for logprobs in self.policy.score(examples))
        return -total / sum(example.targets for example in examples), examples, 1 / 3


class _Rows(list[Example]):
    """In place of a shard."""

    fingerprint = ""

    def __init__(self, case: Case, steps: int) -> None:
        super().__init__(example for step in range(steps) for example in case.examples(step))


def _config(case: Case) -> Any:
    if case.work not in CONFIGS:
        return None
    own = {
        "dpo": {"beta": DPO_BETA},
        "grpo": {"group_size": GROUP, "max_new_tokens": case.reply, "rewards": ["alternating"]},
    }
    shared = {"batch_size": case.rows, "max_length": case.prompt + case.reply}
    shared["optimizer"] = {"lr": LR, "weight_decay": 0}
    return parse(CONFIGS[case.work], shared | own.get(case.work, {}))


def _fitted(case: Case, plan: Plan, config: TrainConfig) -> tuple[Plan, TrainConfig]:
    room = Machine("cuda", visible_gpu()[1], margin=0.04).usable
    for state, rows, recompute in [
        *(("fp32", rows, None) for rows in (4, 1)),
        *(("bf16", 1, recompute) for recompute in (None, "selective", "full")),
    ]:
        config = replace(config, optimizer=replace(config.optimizer, state=state))
        plan = replace(plan, micro_batch_tokens=rows * case.prompt, recompute=recompute)
        if estimate(Workload.full(case.spec, config), plan).peak <= room:
            return plan, config
    raise torch.OutOfMemoryError
