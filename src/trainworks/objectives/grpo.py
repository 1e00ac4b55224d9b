"""Group relative policy optimization (Shao et al. 2024)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainworks.config.alignment import GrpoConfig
from trainworks.config.model import ModelSpec
from trainworks.data.batch import Batch
from trainworks.data.example import Example
from trainworks.data.shards import Shard
from trainworks.objectives.objective import Averages, Objective, Setting
from trainworks.objectives.rewards.panel import Panel
from trainworks.objectives.rollouts import Group, Rollouts, check_rows


def advantages(rewards: NDArray[np.float64], scale: bool = True) -> NDArray[np.float64]:
    """A group's rewards, standardized. Equal rewards give exact zeros, not amplified rounding."""
    if not len(rewards) or np.ptp(rewards) == 0:
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4 if scale else 1)


class Grpo(Objective[GrpoConfig]):
    """All of an example's values are per target."""

    def __init__(self, config: GrpoConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        self.temperature = config.temperature
        self.reference = setting.policy.frozen_copy() if config.beta else None
        self.rollouts = Rollouts(config, setting)
        self.metrics = ("kl",) * bool(config.beta)

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        config, values, totals = self.config, batch.values, {}
        ratio = (logprobs - logprobs.detach()).exp()  # 1, with the policy's gradient
        losses = -ratio * values["advantages"]
        if config.beta:
            gap = values["reference"] - logprobs
            kl = (gap.exp() - gap - 1) * (ratio if config.kl_correction else 1)
            losses, totals["kl"] = losses + config.beta * kl, kl.sum()
        return (values["weights"] * losses).sum(), totals

    def collect(
        self, rows: Sequence[Example], seeds: Sequence[Sequence[int]]
    ) -> tuple[list[Example], Averages]:
        groups, averages = self.rollouts.sample(rows, seeds)
        return self.examples(groups), averages

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """What is trained of sampled groups. Every rank must call this."""
        examples = [example for example in map(self._example, groups) if example.targets]
        examples = self._weighted(examples)
        if self.reference is None:
            return examples
        scores = self.reference.score(examples, self.temperature)
        scored = zip(examples, scores, strict=True)
        return [replace(e, values={**e.values, "reference": s}) for e, s in scored]

    def _example(self, group: Group) -> Example:
        """A completion whose reward failed is left out, of the baseline too."""
        config, scored = self.config, np.flatnonzero(~np.isnan(group.rewards))
        found = advantages(group.rewards[scored], config.scale_advantages)
        kept = [
            (group.completions[index], advantage)
            for index, advantage in zip(scored, found, strict=True)
            if (group.completions[index].stopped or not config.mask_truncated)
            and (found.any() or not config.skip_uniform)
        ]
        values = {
            "advantages": np.array([advantage for c, advantage in kept for _ in c.tokens]),
        }
        return replace(Example.group(group.prompt, [c.tokens for c, _ in kept]), values=values)

    def _weighted(self, examples: list[Example]) -> list[Example]:
        """The loop divides by the step's tokens. Weights turn that into the chosen average."""
        lengths = [np.array([child.targets for child in e.segments[1:]]) for e in examples]
        counts = [sum(example.targets for example in examples), sum(map(len, lengths))]
        tokens, completions = self.setting.policy.world.sum(counts)
        weighted = []
        for example, own in zip(examples, lengths, strict=True):
            mean, size = tokens / completions, example.targets
            divisor = {
                "token": np.full(size, mean),
                "sequence": np.repeat(own, own),
                "constant": np.full(size, self.config.max_new_tokens),
            }[self.config.normalize]
            weighted.append(replace(example, values={**example.values, "weights": mean / divisor}))
        return weighted

    def open(self, shard: Shard, rows: Iterable[int]) -> Callable[[int], Example]:
        return self.rollouts.open(shard, rows)

    def concern(self, metrics: dict[str, float]) -> str | None:
        cut_off = f"{metrics['truncated']:.0%} of completions were cut off"
        if metrics["zero_variance"] == 1 and metrics.get("reward") == 0:
            return (
                f"EVERY REWARD WAS ZERO ({cut_off}, and {metrics['unparsed']:.0%} held nothing "
                "to score), so the step had no signal. Raise grpo.max_new_tokens, use easier "
                "prompts, or try the reward with `trainworks reward test`."
            )
        if self.config.mask_truncated and metrics["truncated"] == 1:
            return f"{cut_off} and masked, so nothing was trained. Raise grpo.max_new_tokens."
        return None

    @classmethod
    def preflight(cls, config: GrpoConfig, spec: ModelSpec, shards: Sequence[Shard]) -> None:
        panel = Panel(config.rewards)
        panel.check()
        for shard in shards:
            check_rows(panel, shard, range(len(shard)))

    @classmethod
    def worst_case(cls, config: GrpoConfig, largest: Example) -> Example:
        completions = [[0] * config.max_new_tokens] * config.group_size
        group = Example.group(largest.segments[0].tokens, completions)
        names = ("advantages", "weights", "reference")
        return replace(group, values={name: np.zeros(group.targets) for name in names})

    def rehearse(self, worst: Example, prompts: int) -> None:
        self.rollouts.rehearse(worst.segments[0].tokens, prompts)
