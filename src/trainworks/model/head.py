"""The output head, run on targets only and in chunks, so that full logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each target's logit and log-normalizer, whose difference is its log-probability; and, if asked
# for, the entropies, with no gradient.
Terms = tuple[Tensor, Tensor, Tensor | None]


class Head(NamedTuple):
    """What turns a hidden state into logits. `rows` is added to the rows `ids` of `weight`."""

    weight: Tensor  # [vocab, size]
    bias: Tensor | None = None
    rows: Tensor | None = None
    ids: Tensor | None = None
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32. Nothing is done in place that a backward pass would need."""
        logits = (hidden @ self.weight.T).float()
        if self.bias is not None:
            logits += self.bias
        if self.rows is not None and self.ids is not None:
            logits.index_add_(1, self.ids, (hidden @ self.rows.T).float())
        return logits if self.cap is None else logits.div_(self.cap).tanh_() * self.cap


def target_terms(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, *, entropy: bool = False
) -> Terms:
    """Of logits / temperature. hidden: [targets, size], in the type of the head's weight."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden, *head, targets, temperature, entropy)


def plain_terms(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, *, entropy: bool = False
) -> Terms:
    """The same, from full logits."""
    logits = head.logits(hidden) / temperature
    entropies = torch.special.entr(logits.detach().softmax(1)).sum(1) if entropy else None
    return logits.gather(1, targets[:, None])[:, 0], logits.logsumexp(1), entropies


def _chunks(hidden: Tensor) -> list[slice]:
    # With as many rows as the model is wide, a chunk's logits are the size of the head's gradient.
    rows = min(max(hidden.shape[1], 512), 2048)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _logits(hidden: Tensor, head: Head, temperature: float) -> Tensor:
    logits = head.logits(hidden)
    return logits if temperature == 1 else logits.div_(temperature)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is not None and left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total is not None:
        total += left @ right


class _ChunkedHead(torch.autograd.Function):
    """Keeps each target's log-normalizer, and makes a chunk's logits again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *rest: Any) -> Terms:
        head, (targets, temperature, entropy) = Head(*rest[:-3]), rest[-3:]
        picked, normalizers = hidden.new_empty(2, len(targets), 1, dtype=torch.float32)
        entropies = torch.empty_like(picked[:, 0]) if entropy else None
        for chunk in _chunks(hidden):
            logits = _logits(hidden[chunk], head, temperature)
            picked[chunk] = logits.gather(1, targets[chunk, None])
            top = logits.amax(1, keepdim=True)
            total = logits.sub_(top).exp_().sum(1, keepdim=True)
            normalizers[chunk] = total.log() + top
            if entropies is not None:
                entropies[chunk] = torch.special.entr(logits.div_(total), out=logits).sum(1)
            del logits
        ctx.save_for_backward(hidden, targets, normalizers, *head[:-1])
        ctx.temperature, ctx.cap = temperature, head.cap
        if entropies is not None:
            ctx.mark_non_differentiable(entropies)
        return picked[:, 0].clone(), normalizers[:, 0].clone(), entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, spread: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        hidden, targets, normalizers, *parts = ctx.saved_tensors
        head, temperature = Head._make([*parts, ctx.cap]), ctx.temperature
        grad, spread = grad[:, None] / temperature, spread[:, None] / temperature
        grad_hidden = torch.empty_like(hidden)
        grad_weight, grad_bias, grad_rows = (
            torch.zeros_like(part, dtype=torch.float32) if needed else None
            for part, needed in zip(parts[:3], ctx.needs_input_grad[1:4], strict=True)
        )
        for chunk in _chunks(hidden):
            slope = _logits(hidden[chunk], head, temperature)
            # d (cap tanh(x / cap)) / dx = 1 - tanh squared
            bend = head.cap and (slope * (temperature / head.cap)).square_().neg_().add_(1)
            # The normalizer's slope is the softmax, and the picked logit's is one-hot.
            slope.sub_(normalizers[chunk]).exp_()
            slope.mul_(spread[chunk]).scatter_add_(1, targets[chunk, None], grad[chunk])
            if bend is not None:
                slope.mul_(bend)
            if grad_bias is not None:
                grad_bias += slope.sum(0)
            slope = slope.to(hidden.dtype)
            grad_hidden[chunk] = slope @ head.weight
            _add_product(grad_weight, slope.T, hidden[chunk])
            if head.rows is not None and head.ids is not None:
                slope = slope.index_select(1, head.ids)
                grad_hidden[chunk] += slope @ head.rows
                _add_product(grad_rows, slope.T, hidden[chunk])
            del slope, bend
        return grad_hidden, grad_weight, grad_bias, grad_rows, *(None,) * 5
