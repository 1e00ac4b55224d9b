"""Normalization layers. Each is made from a width and an epsilon."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from trainworks.config.model import ModelSpec
from trainworks.plugins import NORMS


class _CpuNorm(torch.autograd.Function):
    """Keeps its input and each row's scale. torch's has no fused form on a CPU, and keeps more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # That is layer norm's fused kernel at a mean of zero. Its term for the mean is taken back.
        return grad_x.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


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
        # Sampling, in inference mode, has so few rows that only the number of calls counts.
        eager = not is_compiling() and not torch.is_inference_mode_enabled()
        if eager and x.is_cpu and x.dtype == weight.dtype == torch.float32:
            return _CpuNorm.apply(x, weight, self.eps)
        common = torch.promote_types(x.dtype, weight.dtype)
        return F.rms_norm(x.to(common), x.shape[-1:], weight.to(common), self.eps).to(x.dtype)


class OffsetRmsNorm(RmsNorm):
    """Scales by 1 + weight."""

    offset = 1.0


def layer_norm(size: int, eps: float) -> nn.Module:
    return nn.LayerNorm(size, eps)


def build_norm(spec: ModelSpec, size: int) -> nn.Module:
    return NORMS.get(str(spec.norm))(size, spec.norm_eps)
