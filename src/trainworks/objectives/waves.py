"""Training a group in waves: its prompt runs forward and backward once, around all of them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from trainworks.data.batch import Batch, split_by_tokens
from trainworks.data.example import FILLER, Example
from trainworks.model.attention import Attend, Rule, TiledAttention
from trainworks.model.decoder import Scores
from trainworks.parallel.replica import Replica

Take = Callable[[Scores, Batch, list[Example]], Tensor]


@dataclass(frozen=True)
class Waves:
    """A wave has up to `size` completions, or without that, what the plan's budget leaves room for.

    The loss must be a sum over targets, and a group's values must be per target.
    """

    policy: Replica
    size: int | None

    def cut(self, group: Example) -> list[range]:
        """The completions of each wave. A group that can run whole has no waves."""
        prompt, *lengths = (len(segment.tokens) for segment in group.segments)
        if self.size is not None:
            starts = list(range(0, len(lengths), self.size))
        else:
            starts, room = [], 0
            for index, length in enumerate(lengths):
                if length > room:
                    starts.append(index)
                    room = self.policy.plan.micro_batch_tokens - prompt
                room -= length
        return list(map(range, starts, [*starts[1:], len(lengths)])) if starts[1:] else []

    def needed(self, groups: Sequence[Example]) -> bool:
        """On any rank. Every rank must call this."""
        staged = self.policy.plan.parallel.pp > 1  # a pipeline keeps its own order of passes
        return not staged and self.policy.world.any(any(map(self.cut, groups)))

    def run(
        self, groups: Sequence[Example], take: Take, temperature: float, **wanted: bool
    ) -> None:
        """As `Replica.run`. A rank makes up for fewer groups or waves than another with filler."""
        policy, world = self.policy, self.policy.world
        rounds = [([group], waves) for group in groups if (waves := self.cut(group))]
        whole = [group for group in groups if not self.cut(group)]
        rounds += [(run, []) for run in split_by_tokens(whole, policy.plan.micro_batch_tokens)]
        rounds += [([], [])] * (world.max(len(rounds)) - len(rounds))

        def forward(run: list[Example], batch: Batch, attend: Attend | None = None) -> Tensor:
            scores = policy.scores(batch, temperature, attend=attend, filler=not run, **wanted)
            return take(scores, batch, run) if run else scores.logprobs.sum() * 0

        for number, (run, waves) in enumerate(rounds, start=1):
            prompt = _Prompt()
            if waves:
                batch = Batch.opening(run[0], world.device)
                attend = policy.model.attention(batch.spans, policy.dtype)
                opening = forward(run, batch, prompt.recording(attend))
            else:
                opening = forward(run, Batch(run or [FILLER], world.device))
            for _, members in zip_longest(range(world.max(len(waves))), waves):
                if members:
                    batch = Batch.wave(run[0], members, world.device)
                    loss = forward(run, batch, prompt.continuing(batch, policy.dtype))
                else:
                    loss = forward([], Batch([FILLER], world.device))
                if torch.is_grad_enabled():
                    with policy.deferring():
                        loss.backward()
            if torch.is_grad_enabled():
                with policy.deferring() if number < len(rounds) else nullcontext():
                    prompt.backward(opening)
        policy.release()


class _Prompt:
    """A prompt's keys and values, and stand-ins for them at which a wave's backward pass ends."""

    def __init__(self) -> None:
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        self.stand_ins: dict[int, list[Tensor]] = {}

    def recording(self, attend: Attend) -> Attend:
        def record(slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            self.states.setdefault(slot, (k, v))  # a recomputed block comes here again
            return attend(slot, q, k, v, rule)

        return record

    def continuing(self, wave: Batch, dtype: torch.dtype) -> Attend:
        # In fp32, where the gradients of many waves add up without rounding away.
        self.stand_ins = self.stand_ins or {
            slot: [state.detach().float().requires_grad_(state.requires_grad) for state in pair]
            for slot, pair in self.states.items()
        }
        tiles = TiledAttention([], wave.tokens.device, dtype)
        lengths = [span.length for span in wave.spans]

        def attend(slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            keys, values = self.stand_ins[slot]
            mixed = []
            for query, key, value in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):
                key = torch.cat([keys.to(k.dtype), key])
                value = torch.cat([values.to(v.dtype), value])
                mixed += tiles.trailing(query, key, value, rule)
            return torch.cat(mixed)

        return attend

    def backward(self, loss: Tensor) -> None:
        """One pass for the prompt's own loss and for all that the waves left on the stand-ins."""
        roots = [(loss, torch.ones_like(loss))] + [
            (state, stand_in.grad.to(state.dtype))
            for slot, pair in self.states.items()
            for state, stand_in in zip(pair, self.stand_ins.pop(slot), strict=True)
            if stand_in.grad is not None
        ]
        torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        self.states.clear()
