"""Rotary positions, with the scalings that stretch them over a longer context."""

import math

import torch
from torch import Tensor

from trainworks.config.model import RopeSpec


class Rotary:
    """Rotates each pair (i, i + size / 2) of a head's first `size` channels by its position."""

    def __init__(self, rope: RopeSpec, head_size: int, positions: Tensor) -> None:
        self.size = int(head_size * rope.fraction)
        angles = positions[:, None, None].float() * _frequencies(rope, self.size, positions.device)
        cos, sin = angles.cos(), angles.sin()
        if rope.scaling == "yarn":
            gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor or 1, 1))
            cos, sin = cos * gain, sin * gain
        self.cos = torch.cat([cos, cos], dim=-1)  # [tokens, 1, size]
        self.sin = torch.cat([-sin, sin], dim=-1)

    def __call__(self, x: Tensor) -> Tensor:
        if self.size < x.shape[-1]:
            turned, kept = x.split([self.size, x.shape[-1] - self.size], dim=-1)
            return torch.cat([self(turned), kept], dim=-1)
        return torch.addcmul(x * self.cos, x.roll(self.size // 2, -1), self.sin).to(x.dtype)


def _frequencies(rope: RopeSpec, size: int, device: torch.device) -> Tensor:
    """Radians per position for each pair. Dynamic scaling begins past the last position allowed."""
    pairs = torch.arange(size // 2, device=device)
    plain = 1.0 / rope.theta ** (2 * pairs / size)
    if rope.scaling in ("none", "dynamic"):
        return plain
    slowed, context = plain / (rope.factor or 1), rope.original_positions or 0
    if rope.scaling == "linear":
        return slowed
    # Pairs that turn often within the original context keep their speed, and slow ones are slowed.
    if rope.scaling == "llama3":
        low, high = rope.low_freq_factor or 0, rope.high_freq_factor or 0
        kept = (context * plain / math.tau - low) / (high - low)
    else:

        def pair_with(turns: float) -> float:
            return size / 2 * math.log(context / (turns * math.tau), rope.theta)

        first = max(math.floor(pair_with(rope.beta_fast or 32)), 0)
        last = min(math.ceil(pair_with(rope.beta_slow or 1)), size - 1)
        kept = 1 - (pairs - first) / ((last - first) or 1e-3)
    return torch.lerp(slowed, plain, kept.clamp(0, 1))
