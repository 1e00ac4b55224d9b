"""A mixture of experts that drops no token."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from trainworks.config.model import ModelSpec, MoeSpec
from trainworks.model.mlp import build_mlp, gated
from trainworks.plugins import ACTIVATIONS


@dataclass(frozen=True)
class Segments:
    """Which tokens belong together, for the balance loss."""

    index: Tensor  # [tokens]
    count: int

    def losses(self, logits: Tensor, scores: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The balance loss and the z-loss, summed over tokens; and each expert's tokens.

        The first is the Switch loss of each token's segment, which is 1 a token when even. Shares
        are taken per segment: those of a micro-batch would depend on how a step is split.
        """
        experts = scores.shape[1]
        cells = (self.index[:, None] * experts + chosen).flatten()
        counts = scores.new_zeros(self.count * experts)
        counts = counts.scatter_add_(0, cells, scores.new_ones(len(cells))).view(-1, experts)
        counted, counts = counts.sum(0), self.total(counts)
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
        probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
        balance = experts * (probabilities * shares.index_select(0, self.index)).sum()
        return torch.stack([balance, logits.logsumexp(-1).square().sum()]), counted

    def total(self, counts: Tensor) -> Tensor:
        """Where a segment's tokens lie on several ranks, this adds up their counts."""
        return counts


class Router(nn.Module):
    """`bias` shifts which experts are chosen but not their weights. It has no gradient."""

    bias: Tensor | None

    def __init__(self, moe: MoeSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec, self.starts_at = moe, {"bias": 0.0}
        self.weight = nn.Parameter(torch.empty(moe.experts, hidden_size))
        self.register_buffer("bias", torch.zeros(moe.experts) if moe.bias else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Logits and scores, [tokens, experts]; chosen experts and weights, [tokens, top_k]."""
        with torch.autocast(x.device.type, enabled=False):  # near ties are common
            logits = F.linear(x.float(), self.weight.float())
        scores = logits.softmax(-1) if self.spec.router == "softmax" else logits.sigmoid()
        chosen = (scores if self.bias is None else scores + self.bias).topk(self.spec.top_k).indices
        weights = scores.gather(1, chosen)
        if self.spec.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return logits, scores, chosen, weights * self.spec.scale


class Experts(nn.Module):
    """Gated MLPs, stacked. Takes tokens that are sorted by expert, and how many each has."""

    fast = True

    def __init__(self, spec: ModelSpec, moe: MoeSpec, limit: float | None) -> None:
        super().__init__()
        self.activation, self.limit = ACTIVATIONS.get(str(spec.activation)), limit
        self.gate = nn.Parameter(torch.empty(moe.experts, moe.size, spec.hidden_size))
        self.up = nn.Parameter(torch.empty(moe.experts, moe.size, spec.hidden_size))
        self.down = nn.Parameter(torch.empty(moe.experts, spec.hidden_size, moe.size))

    def groups(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether one grouped product stands in for a product per expert."""
        aligned = not any(size * dtype.itemsize % 16 for size in self.gate.shape[1:])
        if device.type == "cuda":
            aligned &= dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 9
        return self.fast and aligned

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # A trace has no counts to read, and any split takes the same memory.
        traced = is_fake(x)
        if self.groups(x.device, x.dtype) and (not traced or x.dtype == torch.bfloat16):
            ends = counts.cumsum(0, dtype=torch.int32)

            def product(rows: Tensor, weights: Tensor) -> Tensor:
                return F.grouped_mm(rows, weights.to(rows.dtype).mT, offs=ends)
        else:
            share, extra = divmod(len(x), len(counts))
            sizes = [share + (i < extra) for i in range(len(counts))] if traced else counts.tolist()

            def product(rows: Tensor, weights: Tensor) -> Tensor:
                return torch.cat(list(map(F.linear, rows.split(sizes), weights.to(rows.dtype))))

        inner = gated(self.activation, product(x, self.gate), product(x, self.up), self.limit)
        return product(inner, self.down)


class Moe(nn.Module):
    """Its auxiliary losses add their own gradients, so they need no way out of the model.

    The trainer sets `loss_weights` before a step, and takes `tally` after it.
    """

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.index, layer = index, spec.layer(index)
        assert spec.moe is not None
        self.router = Router(spec.moe, spec.hidden_size)
        self.experts = Experts(spec, spec.moe, layer.expert_limit)
        shared = spec.moe.shared_size
        self.shared = build_mlp(spec, shared, layer.mlp_limit) if shared else None
        self.loss_weights = (0.0, 0.0)  # of a token's balance loss and z-loss
        self.tally: Tensor | None = None  # the sums of those two, then each expert's tokens

    def forward(self, x: Tensor, segments: Segments | None = None) -> Tensor:
        logits, scores, chosen, weights = self.router(x)
        flat, top_k = chosen.flatten(), chosen.shape[1]
        counts = flat.new_zeros(scores.shape[1]).scatter_add_(0, flat, torch.ones_like(flat))
        if segments is not None:
            weights = _WithLosses.apply(weights, *segments.losses(logits, scores, chosen), self)
        # Rows only ever move by permutations, whose gradients need no unordered additions.
        order = flat.argsort(stable=True)
        routed = self.experts(x.repeat_interleave(top_k, dim=0).index_select(0, order), counts)
        routed = routed.index_select(0, order.argsort()).unflatten(0, (-1, top_k))
        mixed = (routed * weights[..., None].to(routed.dtype)).sum(1).to(routed.dtype)
        return mixed if self.shared is None else mixed + self.shared(x)


class _WithLosses(torch.autograd.Function):
    """Passes `weights` on. The tally is kept in the backward pass, which is never repeated."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, losses: Tensor, counts: Tensor, moe: Moe) -> Tensor:
        ctx.save_for_backward(torch.cat([losses.double(), counts.double()]))
        ctx.moe = moe
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        moe, (tally,) = ctx.moe, ctx.saved_tensors
        moe.tally = tally if moe.tally is None else moe.tally + tally
        return grad, torch.stack([grad.new_full((), w) for w in moe.loss_weights]), None, None
