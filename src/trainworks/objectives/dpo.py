"""Direct preference optimization (Rafailov et al. 2023), with the sigmoid loss."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from trainworks.config.alignment import DpoConfig
from trainworks.data.batch import Batch
from trainworks.data.example import Example
from trainworks.data.shards import Shard
from trainworks.files import read_versioned, write_versioned
from trainworks.objectives.objective import Objective

log = logging.getLogger(__name__)

REFERENCE_VERSION = 1


def preference(pair: Example, logprobs: NDArray[np.float32]) -> float:
    """log p(chosen) - log p(rejected), from the log-probabilities of a pair's targets."""
    chosen, rejected = np.split(logprobs.astype(np.float64), [pair.segments[1].targets])
    return float(chosen.sum() - rejected.sum())


class Dpo(Objective[DpoConfig]):
    """The reference's preferences are taken once, before training, so no second model is kept."""

    metrics = ("margin", "reward_accuracy")

    def count(self, example: Example) -> int:
        return 1

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        _, chosen, rejected = batch.sum_by_segment(logprobs).view(-1, 3).T
        margins = self.config.beta * (chosen - rejected - batch.values["reference"])
        totals = {"margin": margins.sum(), "reward_accuracy": (margins > 0).sum()}
        return -F.logsigmoid(margins).sum(), totals

    def open(self, shard: Shard, rows: Iterable[int]) -> Callable[[int], Example]:
        wanted, world = sorted(set(rows)), self.setting.policy.world
        path = self.setting.work / f"reference-{shard.fingerprint[:16]}.json"
        if world.any(not path.exists()):
            log.info("Scoring %d pairs with the reference model.", len(wanted))
            preferences = self._score(shard, wanted)
            if world.leads:
                write_versioned(path, REFERENCE_VERSION, {"preferences": preferences})
        else:
            preferences = read_versioned(path, REFERENCE_VERSION)["preferences"]
        reference = dict(zip(wanted, preferences, strict=True))
        return lambda row: replace(shard[row], values={"reference": np.array([reference[row]])})

    def _score(self, shard: Shard, rows: list[int]) -> list[float]:
        policy, preferences = self.setting.policy, []
        chunk = 256 * policy.world.size
        for start in range(0, len(rows), chunk):
            found = dict.fromkeys(rows[start : start + chunk], 0.0)
            pairs = {row: shard[row] for row in policy.world.share(list(found))}
            for row, logprobs in zip(pairs, policy.score(list(pairs.values())), strict=True):
                found[row] = preference(pairs[row], logprobs)
            preferences += policy.world.sum(list(found.values()))
        return preferences

    @classmethod
    def worst_case(cls, config: DpoConfig, largest: Example) -> Example:
        return replace(largest, values={"reference": np.zeros(1)})
