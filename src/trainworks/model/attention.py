"""Attention over segments: each attends to its parent and, causally, to itself."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from trainworks.data.batch import Span
from trainworks.errors import UserError

# Up to this many tokens, one masked call costs less than a call for each segment.
TILE_TOKENS = 256


class Attend(Protocol):
    """Mixes a layer's tokens. q and the result: [tokens, heads, size]; k, v: kv_heads instead."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def segment_attention(spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> Attend:
    if attention_backend(device, dtype) == "sdpa":
        return TiledAttention(spans, device, dtype)
    return VarlenAttention(spans, device, _checked_flash_kernel(device))


def attention_backend(device: torch.device, dtype: torch.dtype) -> str:
    """Flash kernels need half precision and an Ampere or later GPU."""
    if device.type != "cuda" or dtype == torch.float32:
        return "sdpa"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "sdpa"
    return _flash_kernel()[0]


class _Tile(NamedTuple):
    length: int
    parent: int | None  # the tile whose keys go before this one's
    mask: Tensor | None  # None for plain causal attention


class TiledAttention:
    """SDPA calls over tiles: a run of short families under one mask, or one long segment.

    Cost stays linear in the number of segments, as no mask spans the batch. Masks are made once
    and in the compute type, so that all layers save the same tensor for the backward pass.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        def additive(allowed: Tensor) -> Tensor:
            return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)

        self.tiles: list[_Tile] = []
        for run in _runs_of_families(spans):
            length = sum(spans[index].length for index in run)
            if len(run) > 1 and length <= TILE_TOKENS:
                self.tiles.append(_Tile(length, None, additive(_visible(spans, run, device))))
                continue
            root, prefix = len(self.tiles), spans[run[0]].length
            self.tiles.append(_Tile(prefix, None, None))
            for own in (spans[index].length for index in run[1:] if spans[index].length):
                allowed = torch.ones(own, prefix + own, dtype=torch.bool, device=device)
                self.tiles.append(_Tile(own, root, additive(allowed.tril_(prefix))))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # One split has one concatenation as its backward; a slice per tile would fill a
        # batch-sized gradient for each.
        lengths = [tile.length for tile in self.tiles]
        queries, keys, values = (x.split(lengths) for x in (q, k, v))
        mixed = []
        for tile, query, key, value in zip(self.tiles, queries, keys, values, strict=True):
            if tile.parent is not None:
                key = torch.cat([keys[tile.parent], key])
                value = torch.cat([values[tile.parent], value])
            query, key, value = (x[None].transpose(1, 2) for x in (query, key, value))
            out = F.scaled_dot_product_attention(
                query, key, value, tile.mask, is_causal=tile.mask is None, enable_gqa=True
            )
            mixed.append(out.transpose(1, 2).squeeze(0))
        return torch.cat(mixed)


def _runs_of_families(spans: Sequence[Span]) -> list[list[int]]:
    """Span indices in runs: families (a root and its children) that fill a tile, or one family."""
    families: list[list[int]] = []
    for index, span in enumerate(spans):
        if span.parent is None:
            families.append([])
        families[-1].append(index)
    runs: list[list[int]] = []
    room = 0
    for family in families:
        length = sum(spans[index].length for index in family)
        if length > room:
            runs.append([])
            room = TILE_TOKENS
        runs[-1].extend(family)
        room -= length
    return runs


def _visible(spans: Sequence[Span], run: list[int], device: torch.device) -> Tensor:
    """[tokens, tokens]: which keys of a run each of its queries may see."""
    own = [index for index in run for _ in range(spans[index].length)]
    parents = [-1 if (parent := spans[index].parent) is None else parent for index in own]
    segment, parent_of = torch.tensor([own, parents], device=device)
    return ((segment[:, None] == segment) | (parent_of[:, None] == segment)).tril_()


# (q, k, v, query offsets, key offsets, longest query run, longest key run) -> mixed
VarlenKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int], Tensor]


class VarlenAttention:
    """One variable-length flash call, with each parent's keys gathered before its child's.

    Flash kernels align a causal mask with the last key, which lets a child see all of its parent.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device, kernel: VarlenKernel) -> None:
        seen = [
            [span] if span.parent is None else [spans[span.parent], span]
            for span in spans
            if span.length
        ]
        queries = [parts[-1].length for parts in seen]
        keys = [sum(part.length for part in parts) for parts in seen]
        self.kernel = kernel
        self.longest = max(queries), max(keys)
        self.query_offsets, self.key_offsets = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (queries, keys)
        )
        self.gather = None
        if keys != queries:
            ranges = [torch.arange(p.start, p.start + p.length) for parts in seen for p in parts]
            self.gather = torch.cat(ranges).to(device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.gather is not None:
            k, v = k.index_select(0, self.gather), v.index_select(0, self.gather)
        return self.kernel(q, k, v, self.query_offsets, self.key_offsets, *self.longest)


@functools.cache
def _flash_kernel() -> tuple[str, VarlenKernel]:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return "torch-flash", _torch_flash
    return "flash-attn", functools.partial(flash_attn_varlen_func, causal=True)


def _torch_flash(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, max_q: int, max_k: int
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no grouped-query form of this call.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    mixed = varlen_attn(q, k, v, q_offsets, k_offsets, max_q, max_k, window_size=(-1, 0))
    assert isinstance(mixed, Tensor)
    return mixed


@functools.cache
def _checked_flash_kernel(device: torch.device) -> VarlenKernel:
    """The flash kernel, once it has matched SDPA: a mask aligned otherwise raises no error."""
    name, kernel = _flash_kernel()
    spans = [Span(0, 5, None), Span(5, 3, 0), Span(8, 4, 0), Span(12, 4, None)]
    seeded = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 16, 2, 64, generator=seeded).to(device, torch.bfloat16)
    expected = TiledAttention(spans, device, q.dtype)(0, q, k, v)
    if not torch.allclose(VarlenAttention(spans, device, kernel)(0, q, k, v), expected, atol=0.05):
        raise UserError(
            f"{name} disagrees with plain attention on shared prompts. "
            "Install flash-attn 2.7 or later, or set precision=fp32."
        )
    return kernel
