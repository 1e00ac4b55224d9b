"""A KV cache that holds each prompt once, however many completions continue it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainworks.config.model import ModelSpec
from trainworks.model.attention import Attend, Rule


class GroupCache:
    """Keys and values for `len(lengths)` prompts with `group` completions each.

    Sequence `s` continues prompt `s // group`. `live` lists the unfinished sequences, which are
    the only ones that go through the model's layers.
    """

    def __init__(
        self, spec: ModelSpec, lengths: Sequence[int], group: int, new_tokens: int, like: Tensor
    ) -> None:
        self.prompts, self.group, longest = len(lengths), group, max(lengths)
        start = (spec.slots, 2, self.prompts, spec.kv_heads)
        self.shared = like.new_zeros(*start, longest, spec.head_size)
        self.own = like.new_zeros(*start, group, new_tokens, spec.head_size)
        self.lengths = torch.tensor(lengths, device=like.device)
        self.absent = torch.arange(longest, device=like.device) >= self.lengths[:, None]
        self.places = torch.tensor(
            [(prompt, at) for prompt, length in enumerate(lengths) for at in range(length)],
            device=like.device,
        ).T
        self.live = torch.arange(self.prompts * group, device=like.device)
        self.filled = 0

    @property
    def positions(self) -> Tensor:
        return self.lengths[self.live // self.group] + self.filled

    def recording(self, attend: Attend) -> Attend:
        """`attend`, also keeping the keys and values of the prompts that pass through it."""

        def record(slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            prompt, position = self.places
            keys, values = self.shared[slot]
            keys[prompt, :, position], values[prompt, :, position] = k, v
            return attend(slot, q, k, v, rule)

        return record

    def __call__(self, slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """Attend from one new token of each live sequence."""
        prompt, member = self.live // self.group, self.live % self.group
        shared_keys, shared_values = self.shared[slot]  # [prompts, kv, longest, size]
        keys, values = self.own[slot, ..., : self.filled + 1, :]  # [prompts, kv, group, new, size]
        keys[prompt, :, member, -1], values[prompt, :, member, -1] = k, v

        kv_heads, size = k.shape[1:]
        queries = q.new_zeros(self.prompts, kv_heads, self.group, q.shape[1] // kv_heads, size)
        queries[prompt, :, member] = q.unflatten(1, (kv_heads, -1)) * size**-0.5
        # All of a group's queries meet the prompt's keys in one matrix product.
        on_prompt = queries.flatten(2, 3) @ shared_keys.mT
        scores = torch.cat([on_prompt, (queries @ keys.mT).flatten(2, 3)], dim=-1)
        if rule.cap:
            scores = (scores / rule.cap).tanh() * rule.cap
        scores.masked_fill_(self._hidden(rule.window)[:, None, None], -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
        to_prompt, to_own = weights.split([on_prompt.shape[-1], self.filled + 1], dim=-1)
        mixed = to_own.unflatten(2, (self.group, -1)) @ values
        mixed += (to_prompt @ shared_values).view_as(mixed)
        return mixed[prompt, :, member].flatten(1, 2)

    def _hidden(self, window: int | None) -> Tensor:
        """[prompts, keys]: which of a prompt's keys, and then of its own, a new token can't see."""
        longest, device = self.absent.shape[1], self.absent.device
        own = torch.arange(self.filled + 1, device=device).expand(self.prompts, -1)
        shared = torch.arange(longest, device=device) - self.lengths[:, None]
        behind = self.filled - torch.cat([shared, own], dim=1)
        absent = torch.cat([self.absent, own < 0], dim=1)
        return absent | (behind >= window) if window else absent
