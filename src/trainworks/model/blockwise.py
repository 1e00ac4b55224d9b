"""Segment attention for a CPU in fp32, as batched products over blocks of queries.

torch's CPU kernel computes three quarters of a long causal square, in products too small to be
quick, and would keep a copy of a prompt's keys for each child. This computes little more than the
triangle, takes the heads that share keys in one product, and keeps only its inputs.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainworks.data.batch import Span
from trainworks.model.masks import additive, runs_of_families, visible

ROWS = 128  # queries in a block, at most
# For each query, over all heads. With more, a block leaves the cache, and torch's kernel is faster.
_MOST_SCORES = 30_000


class _Block(NamedTuple):
    """Queries `first` to `end` see their parent's tokens, and their own segment's from `start`."""

    parent_start: int
    parent_end: int
    start: int
    first: int
    end: int

    @property
    def keys(self) -> int:
        return self.parent_end - self.parent_start + self.end - self.start

    def seen(self, states: Tensor) -> Tensor:
        """Of [kv_heads, tokens, size]."""
        parent = states[:, self.parent_start : self.parent_end]
        return torch.cat([parent, states[:, self.start : self.end]], dim=1)

    def add_seen(self, total: Tensor, part: Tensor) -> None:
        if inherited := self.parent_end - self.parent_start:
            total[:, self.parent_start : self.parent_end].add_(part[:, :inherited])
        total[:, self.start : self.end].add_(part[:, inherited:])

    def rows(self, states: Tensor) -> Tensor:
        """Of [kv_heads, tokens, heads of each, size], as [kv_heads, rows, size]."""
        return states[:, self.first : self.end].flatten(1, 2)

    def put(self, states: Tensor, rows: Tensor) -> None:
        states[:, self.first : self.end] = rows.unflatten(1, (self.end - self.first, -1))


class Blocks:
    """A batch's blocks, each with the mask among its own queries. Short families share a block."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.table: list[int] = []  # the blocks' fields in a row: an operator takes no structure
        self.masks: list[Tensor] = []
        causal = torch.full((ROWS, ROWS), -torch.inf, device=device).triu_(1)
        for run in runs_of_families(spans, ROWS):
            start, length = spans[run[0]].start, sum(spans[index].length for index in run)
            if len(run) > 1 and 0 < length <= ROWS:
                self.table += _Block(0, 0, start, start, start + length)
                self.masks.append(additive(visible(spans, run, None, device), causal.dtype))
                continue
            for block in (block for index in run for block in _cut(spans, index)):
                self.table += block
                self.masks.append(causal)
        self.longest = max(block.keys for block in _blocks(self.table))

    def suit(self, heads: int) -> bool:
        return heads * self.longest <= _MOST_SCORES

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _Attention.apply(q, k, v, self)


def workspace(q: Tensor, k: Tensor, v: Tensor, table: list[int], *_: Any, backward: bool) -> int:
    """About the most bytes that a pass takes besides its results."""
    heads, size = q.shape[1:]
    return q.itemsize * max(
        (1 + backward) * (block.end - block.first) * heads * (block.keys + size)
        + (1 + backward) * block.keys * k.shape[1] * size
        for block in _blocks(table)
    )


def _cut(spans: Sequence[Span], index: int) -> Iterator[_Block]:
    """A segment, in blocks of about one size."""
    start, length, parent = spans[index]
    above, count = Span(0, 0, None) if parent is None else spans[parent], -(-length // ROWS)
    for at in range(count):
        first, end = (start + length * edge // count for edge in (at, at + 1))
        yield _Block(above.start, above.start + above.length, start, first, end)


def _blocks(table: list[int]) -> Iterator[_Block]:
    fields = len(_Block._fields)
    return (_Block(*table[at : at + fields]) for at in range(0, len(table), fields))


def _by_kv_head(k: Tensor, *states: Tensor) -> list[Tensor]:
    return [x.unflatten(1, (k.shape[1], -1)).transpose(0, 1) for x in states]


def _chances(block: _Block, queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    count, scores = block.end - block.first, queries @ keys.mT
    scores.unflatten(1, (count, -1))[..., -count:].add_(mask[:count, None, :count])
    return torch.softmax(scores, -1, out=scores)


def _forward(q: Tensor, k: Tensor, v: Tensor, table: list[int], masks: list[Tensor]) -> Tensor:
    result, scale = q.new_empty(q.shape), q.shape[-1] ** -0.5
    q, mixed = _by_kv_head(k, q, result)
    k, v = k.transpose(0, 1), v.transpose(0, 1)
    for block, mask in zip(_blocks(table), masks, strict=True):
        chances = _chances(block, block.rows(q) * scale, block.seen(k), mask)
        block.put(mixed, chances @ block.seen(v))
        del chances
    return result


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, table: list[int], masks: list[Tensor]
) -> list[Tensor]:
    results = [q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)]
    scale = q.shape[-1] ** -0.5
    grad, q, grad_q = _by_kv_head(k, grad, q, results[0])
    k, v, grad_k, grad_v = (x.transpose(0, 1) for x in (k, v, *results[1:]))
    for block, mask in zip(_blocks(table), masks, strict=True):
        queries, keys, above = block.rows(q) * scale, block.seen(k), block.rows(grad)
        chances = _chances(block, queries, keys, mask)
        block.add_seen(grad_v, chances.mT @ above)
        slopes = above @ block.seen(v).mT
        torch._softmax_backward_data(slopes, chances, -1, slopes.dtype, grad_input=slopes)
        block.put(grad_q, (slopes @ keys).mul_(scale))
        block.add_seen(grad_k, slopes.mT @ queries)
        del chances, slopes
    return results


# As operators, each pass is one step to a memory trace and to selective recomputation.
_LIBRARY = torch.library.Library("trainworks", "FRAGMENT")
_INPUTS = "Tensor q, Tensor k, Tensor v, int[] table, Tensor[] masks"
_LIBRARY.define(f"attention({_INPUTS}) -> Tensor")
_LIBRARY.define(f"attention_backward(Tensor grad, {_INPUTS}) -> Tensor[]")
_LIBRARY.impl("attention", _forward, "CPU")
_LIBRARY.impl("attention_backward", _backward, "CPU")
_LIBRARY.impl("attention", lambda q, *_: q.new_empty(q.shape), "Meta")
_LIBRARY.impl("attention_backward", lambda *xs: [x.new_empty(x.shape) for x in xs[1:4]], "Meta")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout = blocks.table, blocks.masks
        return torch.ops.trainworks.attention(q, k, v, *ctx.layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.trainworks.attention_backward(grad, *ctx.saved_tensors, *ctx.layout), None
