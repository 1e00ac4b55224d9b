"""Greedy and sampled completions that don't depend on how prompts are batched."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainworks.data.batch import Batch
from trainworks.data.example import Example, Segment, Tokens
from trainworks.generate.cache import GroupCache
from trainworks.model.decoder import Decoder


@dataclass(frozen=True)
class Sampler:
    """Makes `group` completions for each prompt, for `batch` prompts at a time.

    A temperature of 0 is greedy. A completion ends with its stop token, unless it was cut off.
    """

    stop_ids: Collection[int]
    max_new_tokens: int
    group: int = 1
    temperature: float = 0.0
    batch: int = 32

    @torch.no_grad()
    def complete(
        self, model: Decoder, prompts: Sequence[Tokens], seeds: Sequence[Sequence[int]]
    ) -> list[list[list[int]]]:
        """Tokens by prompt and completion. A prompt's draws come from its own seed alone."""
        groups = []
        for start in range(0, len(prompts), self.batch):
            part = slice(start, start + self.batch)
            groups += self._complete_batch(model, prompts[part], seeds[part])
        return groups

    def _complete_batch(
        self, model: Decoder, prompts: Sequence[Tokens], seeds: Sequence[Sequence[int]]
    ) -> list[list[list[int]]]:
        shape = (self.group, self.max_new_tokens)
        draws = np.concatenate([np.random.default_rng(seed).random(shape) for seed in seeds])
        cache, logits = self.prefill(model, prompts)
        uniform = torch.from_numpy(draws).to(logits.device)
        completions: list[list[int]] = [[] for _ in draws]
        for step in range(self.max_new_tokens):
            tokens = self.pick(logits, uniform[cache.live, step])
            picked = tokens.tolist()
            for sequence, token in zip(cache.live.tolist(), picked, strict=True):
                completions[sequence].append(token)
            going = [index for index, token in enumerate(picked) if token not in self.stop_ids]
            if not going or step + 1 == self.max_new_tokens:
                break
            cache.live = cache.live[going]
            logits = self.advance(model, cache, tokens[going])
        return [completions[at : at + self.group] for at in range(0, len(draws), self.group)]

    def prefill(self, model: Decoder, prompts: Sequence[Tokens]) -> tuple[GroupCache, Tensor]:
        """Run each prompt once. Returns the cache, and each sequence's first logits."""
        weight = model.head_weight
        batch = Batch([Example((Segment.of(p, trained=False),)) for p in prompts], weight.device)
        lengths = [span.length for span in batch.spans]
        cache = GroupCache(model.spec, lengths, self.group, self.max_new_tokens, weight)
        attend = cache.recording(model.attention(batch.spans, weight.dtype))
        last = model.hidden(batch.tokens, batch.positions, attend, cache.lengths.cumsum(0) - 1)
        return cache, model.logits(last).repeat_interleave(self.group, dim=0)

    def advance(self, model: Decoder, cache: GroupCache, tokens: Tensor) -> Tensor:
        logits = model.logits(model.hidden(tokens, cache.positions, cache))
        cache.filled += 1
        return logits

    def pick(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Inverts each row's distribution at its uniform draw."""
        if self.temperature == 0:
            return logits.argmax(-1)
        # In fp32, a running sum near 1 would round the vocabulary's rare tokens away.
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        return chosen.squeeze(1).clamp_(max=logits.shape[-1] - 1)
