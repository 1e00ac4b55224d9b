"""Normalization layers. Each is made from a width and an epsilon."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainworks.config.model import ModelSpec
from trainworks.plugins import NORMS


class RmsNorm(nn.Module):
    offset = 0.0
    fast = True

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.starts_at = {"weight": 1.0 - self.offset}
        self.weight = nn.Parameter(torch.full((size,), 1.0 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        # In bf16, 1 + weight would round most of a small weight away.
        weight = self.weight.float() + self.offset if self.offset else self.weight
        if not self.fast:
            wide = x.float()
            scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
            return (wide * scale * weight).to(x.dtype)
        common = torch.promote_types(x.dtype, weight.dtype)
        return F.rms_norm(x.to(common), x.shape[-1:], weight.to(common), self.eps).to(x.dtype)


class OffsetRmsNorm(RmsNorm):
    """Scales by 1 + weight."""

    offset = 1.0


def layer_norm(size: int, eps: float) -> nn.Module:
    return nn.LayerNorm(size, eps)


def build_norm(spec: ModelSpec, size: int) -> nn.Module:
    return NORMS.get(str(spec.norm))(size, spec.norm_eps)
