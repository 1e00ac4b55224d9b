"""The output head, run on targets only and in chunks, so that full logits never exist."""

from typing import Any

import torch
from torch import Tensor


def target_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log softmax(hidden @ weight.T / temperature) at `targets`, in fp32.

    hidden: [targets, size] and weight: [vocab, size], both in the compute type.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden, weight, targets, temperature)


def _chunks(hidden: Tensor) -> list[slice]:
    # With as many rows as the model is wide, a chunk's logits are the size of the head's gradient.
    rows = min(max(hidden.shape[1], 512), 2048)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _ChunkedHead(torch.autograd.Function):
    """Keeps each target's log-normalizer, and makes a chunk's logits again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        picked, normalizers = hidden.new_empty(2, len(targets), 1, dtype=torch.float32)
        for chunk in _chunks(hidden):
            logits = _logits(hidden[chunk], weight, temperature)
            picked[chunk] = logits.gather(1, targets[chunk, None])
            top = logits.amax(1, keepdim=True)
            normalizers[chunk] = logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top
            del logits
        ctx.save_for_backward(hidden, weight, targets, normalizers)
        ctx.temperature = temperature
        return picked[:, 0] - normalizers[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, normalizers = ctx.saved_tensors
        grad = grad[:, None] / ctx.temperature
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(hidden):
            # d logprob / d logits = one-hot(target) - softmax
            slope = _logits(hidden[chunk], weight, ctx.temperature).sub_(normalizers[chunk]).exp_()
            slope.mul_(-grad[chunk]).scatter_add_(1, targets[chunk, None], grad[chunk])
            slope = slope.to(hidden.dtype)
            grad_hidden[chunk] = slope @ weight
            if grad_weight is not None and slope.dtype == grad_weight.dtype:
                grad_weight.addmm_(slope.T, hidden[chunk])
            elif grad_weight is not None:
                grad_weight += slope.T @ hidden[chunk]
            del slope
        return grad_hidden, grad_weight, None, None
