"""The output head, run on targets only and in chunks, so that full logits never exist."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainworks.model.products import linear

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
        logits = linear(hidden, self.weight).float()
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


def summed_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> Tensor:
    """[1]: the sum over all targets, for a backward pass that then needs no logits."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _SummedHead.apply(hidden, *head, targets, temperature)


def chunk_rows(width: int) -> int:
    """With as many rows as the model is wide, a chunk's logits are as large as the head."""
    return min(max(width, 512), 2048)


def _chunks(hidden: Tensor) -> list[slice]:
    """Only the first may be short."""
    rows = chunk_rows(hidden.shape[1])
    return [slice(max(0, end - rows), end) for end in range(len(hidden), 0, -rows)][::-1]


def _logits(hidden: Tensor, head: Head, temperature: float) -> Tensor:
    logits = head.logits(hidden)
    return logits if temperature == 1 else logits.div_(temperature)


def _normalize(logits: Tensor) -> Tensor:
    """In place."""
    return torch.log_softmax(logits, 1, out=logits)


def _bend(logits: Tensor, head: Head, temperature: float) -> Tensor | None:
    """d (cap tanh(x / cap)) / dx = 1 - tanh squared."""
    return (logits * (temperature / head.cap)).square_().neg_().add_(1) if head.cap else None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is not None and left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total is not None:
        total += left @ right


class _Gradients:
    """Of the hidden states, and of those among the head's weight, bias and rows that train."""

    def __init__(self, hidden: Tensor, head: Head, needed: Sequence[bool]) -> None:
        self.states, self.head, self.hidden = hidden, head, torch.empty_like(hidden)
        self.weight, self.bias, self.rows = (
            torch.zeros_like(part, dtype=torch.float32) if wanted and part is not None else None
            for part, wanted in zip(head[:3], needed[1:4], strict=True)
        )

    def add(self, chunk: slice, slope: Tensor, bend: Tensor | None) -> None:
        """`slope` is the gradient of a chunk's logits."""
        head, states = self.head, self.states[chunk]
        if bend is not None:
            slope.mul_(bend)
        if self.bias is not None:
            self.bias += slope.sum(0)
        slope = slope.to(states.dtype)
        self.hidden[chunk] = slope @ head.weight
        _add_product(self.weight, slope.T, states)
        if head.rows is not None and head.ids is not None:
            slope = slope.index_select(1, head.ids)
            self.hidden[chunk] += slope @ head.rows
            _add_product(self.rows, slope.T, states)

    def all(self) -> tuple[Tensor | None, ...]:
        return self.hidden, self.weight, self.bias, self.rows


class _ChunkedHead(torch.autograd.Function):
    """The backward pass makes each chunk's logits again, but for the last, which is still there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *rest: Any) -> Terms:
        head, (targets, temperature, entropy) = Head(*rest[:-3]), rest[-3:]
        picked, normalizers = hidden.new_empty(2, len(targets), 1, dtype=torch.float32)
        entropies = torch.empty_like(picked[:, 0]) if entropy else None
        for chunk in _chunks(hidden):
            logits = _logits(hidden[chunk], head, temperature)
            picked[chunk] = logits.gather(1, targets[chunk, None])
            normalizers[chunk] = picked[chunk] - _normalize(logits).gather(1, targets[chunk, None])
            if entropies is not None:
                entropies[chunk] = torch.special.entr(logits.exp_(), out=logits).sum(1)
            elif chunk.stop == len(hidden) and not head.cap:
                ctx.last = logits
            del logits
        ctx.save_for_backward(hidden, targets, *head[:-1])
        ctx.temperature, ctx.cap = temperature, head.cap
        if entropies is not None:
            ctx.mark_non_differentiable(entropies)
        return picked[:, 0].clone(), normalizers[:, 0].clone(), entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, spread: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        hidden, targets, *parts = ctx.saved_tensors
        head, temperature = Head._make([*parts, ctx.cap]), ctx.temperature
        grad, spread = grad[:, None] / temperature, spread[:, None] / temperature
        gradients = _Gradients(hidden, head, ctx.needs_input_grad)
        for chunk in reversed(_chunks(hidden)):
            slope, bend = vars(ctx).pop("last", None), None
            if slope is None:
                slope = _logits(hidden[chunk], head, temperature)
                bend = _bend(slope, head, temperature)
                _normalize(slope)
            # The normalizer's slope is the softmax, and the picked logit's is one-hot.
            slope.exp_().mul_(spread[chunk]).scatter_add_(1, targets[chunk, None], grad[chunk])
            gradients.add(chunk, slope, bend)
            del slope, bend
        return *gradients.all(), *(None,) * 5


class _SummedHead(torch.autograd.Function):
    """A sum's gradients are known but for a factor, so each chunk's are taken while it is there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *rest: Any) -> Tensor:
        head, (targets, temperature) = Head(*rest[:-2]), rest[-2:]
        gradients = _Gradients(hidden, head, ctx.needs_input_grad)
        logprobs = hidden.new_empty(len(targets), 1, dtype=torch.float32)
        for chunk in _chunks(hidden):
            slope, wanted = _logits(hidden[chunk], head, temperature), targets[chunk, None]
            bend = _bend(slope, head, temperature)
            logprobs[chunk] = _normalize(slope).gather(1, wanted)
            slope.exp_().scatter_add_(1, wanted, torch.full_like(logprobs[chunk], -1))
            gradients.add(chunk, slope, bend)
            del slope, bend
        ctx.save_for_backward(*gradients.all())
        ctx.temperature, ctx.dtype = temperature, hidden.dtype
        return logprobs.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows = ctx.saved_tensors
        factor = -grad[0] / ctx.temperature
        weight = None if weight is None else weight.to(ctx.dtype)  # before a copy is made of it
        scaled = (None if part is None else part * factor for part in (hidden, weight, bias, rows))
        return *scaled, *(None,) * 4
