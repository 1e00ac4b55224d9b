"""Perplexity, exact match and preference scores of one model on prepared shards."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainworks.config.evaluation import EvalConfig
from trainworks.config.plan import Plan
from trainworks.data.example import Example
from trainworks.data.shards import Shard
from trainworks.data.tokenizer import load_decoder, read_tokens
from trainworks.generate.sampler import Sampler
from trainworks.model.families import read_spec
from trainworks.model.weights import load_weights
from trainworks.objectives.answers import exact_match
from trainworks.objectives.dpo import preference
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import World

Scores = dict[str, float]


class Scorer:
    """Scores one model. `answers` collects what the model wrote."""

    def __init__(
        self, model: Path, tokenizer: Path, config: EvalConfig, plan: Plan, world: World, seed: int
    ) -> None:
        self.replica = Replica(read_spec(model), plan, world, frozen=True)
        load_weights(self.replica.allocate(), model)
        self.config, self.seed = config, seed
        self.stop_ids, self.decode = read_tokens(tokenizer).stop_ids, load_decoder(tokenizer)
        self.answers: list[dict[str, Any]] = []

    def score(self, shard: Shard, limit: int | None = None) -> Scores:
        """The scores that suit the shard's kind, on its first `limit` rows."""
        methods = {"preference": self.preferences, "prompts": self.accuracy}
        rows = (shard[row] for row in range(len(shard))[:limit])
        return methods.get(shard.kind, self.perplexity)(rows)

    def perplexity(self, examples: Iterator[Example]) -> Scores:
        total, count = 0.0, 0
        for _, logprobs in self._logprobs(examples):
            total, count = total + logprobs.sum(dtype=np.float64), count + len(logprobs)
        return {"perplexity": math.exp(-total / count)}

    def preferences(self, examples: Iterator[Example]) -> Scores:
        """How often, and by how many nats, the chosen answer is likelier than the rejected one."""
        margins = np.array([preference(*scored) for scored in self._logprobs(examples)])
        return {
            "preference_accuracy": float((margins > 0).mean()),
            "preference_margin": float(margins.mean()),
        }

    def accuracy(self, examples: Iterator[Example]) -> Scores:
        """Exact match of the greedy answer, and of answers sampled at temperature 1 if asked."""
        rows = [row for row in examples if row.columns.get("answer") is not None]
        if not rows:
            return {}
        greedy = self._complete(rows, group=1, temperature=0)
        right = _matches(rows, greedy)
        self.answers += [
            {
                "prompt": self.decode(row.segments[0].tokens.tolist()),
                "completion": texts[0],
                "answer": row.columns["answer"],
                "correct": correct[0],
            }
            for row, texts, correct in zip(rows, greedy, right, strict=True)
        ]
        scores = {"accuracy": float(np.mean(right))}
        if self.config.samples:
            sampled = self._complete(rows, self.config.samples, temperature=1)
            scores["sampled_accuracy"] = float(np.mean(_matches(rows, sampled)))
        return scores

    def _complete(self, rows: Sequence[Example], group: int, temperature: float) -> list[list[str]]:
        config = self.config
        sampler = Sampler(
            self.stop_ids, config.max_new_tokens, group, temperature, config.batch_size
        )
        prompts = [row.segments[0].tokens for row in rows]
        seeds = [(self.seed, index) for index in range(len(rows))]
        groups = sampler.complete(self.replica.model, prompts, seeds)
        return [[self.decode(tokens) for tokens in completions] for completions in groups]

    def _logprobs(self, examples: Iterator[Example]) -> Iterator[tuple[Example, NDArray[Any]]]:
        while chunk := list(islice(examples, 256)):
            yield from zip(chunk, self.replica.score(chunk), strict=True)


def _matches(rows: Sequence[Example], groups: list[list[str]]) -> list[list[bool]]:
    return [
        [exact_match(text, row.columns["answer"]) for text in texts]
        for row, texts in zip(rows, groups, strict=True)
    ]
