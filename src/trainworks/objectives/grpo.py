"""Group relative policy optimization (Shao et al. 2024): on-policy, averaged over tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainworks.config.alignment import GrpoConfig
from trainworks.data.batch import Batch
from trainworks.data.example import Example
from trainworks.data.tokenizer import load_decoder, read_tokens
from trainworks.generate.sampler import Sampler
from trainworks.objectives.objective import Averages, Objective, Setting
from trainworks.objectives.rewards import REWARDS


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """A group's rewards, standardized. Equal rewards give exact zeros, not amplified rounding."""
    if np.ptp(rewards) == 0:
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)


class Grpo(Objective[GrpoConfig]):
    def __init__(self, config: GrpoConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        self.temperature = config.temperature
        self.reference = setting.policy.frozen_copy() if config.beta else None
        self.decode = load_decoder(setting.tokenizer)
        self.sampler = Sampler(
            read_tokens(setting.tokenizer).stop_ids,
            config.max_new_tokens,
            config.group_size,
            config.temperature,
            setting.policy.plan.rollout_prompts,
        )
        self.metrics = ("kl",) if config.beta else ()

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = (logprobs - logprobs.detach()).exp()  # 1, with the policy's gradient
        loss = -(ratio * batch.values["advantages"][batch.owners]).sum()
        if self.reference is None:
            return loss, {}
        gap = batch.values["reference"] - logprobs
        kl = (gap.exp() - gap - 1).sum()
        return loss + self.config.beta * kl, {"kl": kl}

    def collect(
        self, rows: Sequence[Example], seeds: Sequence[Sequence[int]]
    ) -> tuple[list[Example], Averages]:
        prompts = [row.segments[0].tokens for row in rows]
        groups = self.sampler.complete(self.setting.policy.gathered(), prompts, seeds)
        scores = np.array(
            [[self._score(c, row) for c in group] for row, group in zip(rows, groups, strict=True)]
        ).reshape(len(rows), self.config.group_size, len(self.config.rewards))
        rewards = np.nansum(scores, axis=2)
        examples = [
            replace(Example.group(prompt, group), values={"advantages": np.r_[0, advantages(r)]})
            for prompt, group, r in zip(prompts, groups, rewards, strict=True)
        ]
        if self.reference is not None:
            scored = zip(examples, self.reference.score(examples, self.temperature), strict=True)
            examples = [replace(e, values={**e.values, "reference": s}) for e, s in scored]
        flat = [completion for group in groups for completion in group]
        return examples, {
            "reward": (rewards.sum(), len(flat)),
            "completion_length": (sum(map(len, flat)), len(flat)),
            "truncated": (sum(c[-1] not in self.sampler.stop_ids for c in flat), len(flat)),
            "unparsed": (np.isnan(scores).any(axis=2).sum(), len(flat)),
            "zero_variance": ((np.ptp(rewards, axis=1) == 0).sum(), len(rows)),
        }

    def _score(self, completion: list[int], row: Example) -> list[float]:
        text = self.decode(completion)
        scores = (REWARDS[name](text, row.columns) for name in self.config.rewards)
        return [np.nan if score is None else score for score in scores]

    def concern(self, metrics: dict[str, float]) -> str | None:
        if metrics["zero_variance"] == 1 and metrics["reward"] == 0:
            return (
                f"Every reward was zero ({metrics['truncated']:.0%} of completions were cut off), "
                "so the step had no signal. Raise grpo.max_new_tokens, or use easier prompts."
            )
        return None

    @classmethod
    def worst_case(cls, config: GrpoConfig, largest: Example) -> Example:
        completions = [[0] * config.max_new_tokens] * config.group_size
        group = Example.group(largest.segments[0].tokens, completions)
        sizes = {"advantages": len(group.segments), "reference": group.targets}
        return replace(group, values={name: np.zeros(size) for name, size in sizes.items()})

    @torch.no_grad()
    def rehearse(self, worst: Example, prompts: int) -> None:
        model = self.setting.policy.gathered()
        cache, logits = self.sampler.prefill(model, [worst.segments[0].tokens] * prompts)
        cache.filled = self.config.max_new_tokens - 1
        tokens = self.sampler.pick(logits, logits.new_zeros(len(logits), dtype=torch.float64))
        self.sampler.advance(model, cache, tokens)
