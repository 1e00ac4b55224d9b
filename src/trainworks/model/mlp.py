"""Dense feed-forward layers. Each is made from the spec and a width."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from trainworks.config.model import ModelSpec
from trainworks.model.products import Linear
from trainworks.plugins import ACTIVATIONS, MLPS

Activation = Callable[[Tensor], Tensor]


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gated(activation: Activation, gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is None:
        return activation(gate) * up
    return activation(gate).clamp(max=limit) * up.clamp(-limit, limit)


class _SwiGlu(torch.autograd.Function):
    """Keeps its two inputs, and takes the activation again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class PlainMlp(nn.Module):
    def __init__(self, spec: ModelSpec, size: int) -> None:
        super().__init__()
        self.activation: Activation = ACTIVATIONS.get(str(spec.activation))
        self.up = Linear(spec.hidden_size, size, bool(spec.mlp_bias))
        self.down = Linear(size, spec.hidden_size, bool(spec.mlp_bias))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class GatedMlp(PlainMlp):
    """SwiGLU or GeGLU, according to the activation."""

    limit: float | None = None
    fast = True

    def __init__(self, spec: ModelSpec, size: int) -> None:
        super().__init__(spec, size)
        self.gate = Linear(spec.hidden_size, size, bool(spec.mlp_bias))

    def forward(self, x: Tensor) -> Tensor:
        if self.fast and self.activation is F.silu and self.limit is None and not is_compiling():
            return self.down(_SwiGlu.apply(self.gate(x), self.up(x)))
        return self.down(gated(self.activation, self.gate(x), self.up(x), self.limit))


def build_mlp(spec: ModelSpec, size: int, limit: float | None) -> nn.Module:
    mlp = MLPS.get(str(spec.mlp))(spec, size)
    if isinstance(mlp, GatedMlp):
        mlp.limit = limit
    return mlp
