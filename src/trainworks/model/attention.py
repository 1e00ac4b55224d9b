"""Attention over segments: each attends to its parent and, causally, to itself."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainworks.data.batch import Span
from trainworks.errors import UserError
from trainworks.model.blockwise import Blocks
from trainworks.model.masks import additive, runs_of_families, visible
from trainworks.model.transfer import sent

# Up to this many tokens, one masked call costs less than a call for each segment.
TILE_TOKENS = 256


class Rule(NamedTuple):
    """A token sees the last `window` positions, its own included. `cap` bounds scores by tanh."""

    window: int | None = None
    cap: float | None = None


class Attend(Protocol):
    """Mixes tokens. q and the result: [tokens, heads, size]; k, v: kv_heads instead.

    `slot` counts layers through all loops. Scores are scaled by size ** -0.5.
    """

    def __call__(self, slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor: ...


def segment_attention(
    spans: Sequence[Span], device: torch.device, dtype: torch.dtype, *, fast: bool = True
) -> Attend:
    backend = attention_backend(device, dtype, None, fast)
    tiled = functools.cache(lambda: TiledAttention(spans, device, dtype))
    if backend == "sdpa":
        return tiled()
    if backend == "blockwise":
        blocks = Blocks(spans, device)
        return lambda slot, q, k, v, rule: (
            tiled()(slot, q, k, v, rule)
            if rule.cap or blocks.longest > (rule.window or len(k)) or not blocks.suit(q.shape[1])
            else blocks(q, k, v)
        )
    flash = VarlenAttention(spans, device, _checked_flash_kernel(device))
    if attention_backend(device, dtype, 1.0, fast) != "plain":
        return flash
    return lambda slot, q, k, v, rule: (tiled() if rule.cap else flash)(slot, q, k, v, rule)


def attention_backend(
    device: torch.device, dtype: torch.dtype, cap: float | None = None, fast: bool = True
) -> str:
    """Flash kernels need half precision and an Ampere or later GPU. Only flash-attn has caps."""
    if fast and device.type == "cpu" and dtype == torch.float32 and not cap:
        return "blockwise"
    usable = fast and device.type == "cuda" and dtype != torch.float32
    name = _flash_kernel()[0] if usable and torch.cuda.get_device_capability(device)[0] >= 8 else ""
    return "plain" if cap and name != "flash-attn" else name or "sdpa"


class _Tile(NamedTuple):
    length: int
    parent: int | None  # the tile whose keys go before this one's
    run: tuple[int, ...] = ()  # its spans, if it has several


class TiledAttention:
    """SDPA calls over tiles: a run of short families under one mask, or one long segment.

    Cost stays linear in the number of segments, as no mask spans the batch. Masks are made once
    and in the compute type, so that all layers save the same tensor for the backward pass.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        self.spans, self.device, self.dtype = spans, device, dtype
        self.masks: dict[object, Tensor] = {}
        self.tiles: list[_Tile] = []
        for run in runs_of_families(spans, TILE_TOKENS):
            length = sum(spans[index].length for index in run)
            if len(run) > 1 and length <= TILE_TOKENS:
                self.tiles.append(_Tile(length, None, tuple(run)))
                continue
            root = len(self.tiles)
            self.tiles.append(_Tile(spans[run[0]].length, None))
            self.tiles += [_Tile(spans[i].length, root) for i in run[1:] if spans[i].length]

    def __call__(self, slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        # One split has one concatenation as its backward; a slice per tile would fill a
        # batch-sized gradient for each.
        lengths = [tile.length for tile in self.tiles]
        queries, keys, values = (x.split(lengths) for x in (q, k, v))
        mixed = []
        for tile, query, key, value in zip(self.tiles, queries, keys, values, strict=True):
            if tile.parent is not None:
                key = torch.cat([keys[tile.parent], key])
                value = torch.cat([values[tile.parent], value])
            if tile.run:
                mixed.append(_mix(query, key, value, self._run_mask(tile, rule.window), rule.cap))
            else:
                mixed += self.trailing(query, key, value, rule)
        return torch.cat(mixed)

    def trailing(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> list[Tensor]:
        """Attention of one sequence's last tokens, in parts, given the keys of all its tokens.

        With a window or a cap, queries go in blocks, so that memory stays linear in the length.
        """
        window = rule.window if rule.window and rule.window < len(k) else None
        if window is None and rule.cap is None:
            mask = None if len(q) == len(k) else self._band(len(q), len(k), None)
            return [_mix(q, k, v, mask, None)]
        parts, end = [], len(k) - len(q)
        for block in q.split(2 * TILE_TOKENS):
            start = max(0, end + 1 - window) if window else 0
            end += len(block)
            mask = self._band(len(block), end - start, window)
            parts.append(_mix(block, k[start:end], v[start:end], mask, rule.cap))
        return parts

    def _band(self, queries: int, keys: int, window: int | None) -> Tensor:
        if (key := (queries, keys, window)) not in self.masks:
            allowed = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
            allowed.tril_(keys - queries).triu_(keys - queries + 1 - (window or keys))
            self.masks[key] = additive(allowed, self.dtype)
        return self.masks[key]

    def _run_mask(self, tile: _Tile, window: int | None) -> Tensor:
        if (key := (tile.run, window)) not in self.masks:
            allowed = visible(self.spans, tile.run, window, self.device)
            self.masks[key] = additive(allowed, self.dtype)
        return self.masks[key]


def _mix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cap: float | None) -> Tensor:
    """With no mask, plain causal attention."""
    if cap is not None:
        return checkpoint(
            _capped, q, k, v, mask, cap, use_reentrant=False, preserve_rng_state=False
        )
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return out.transpose(1, 2).squeeze(0)


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float) -> Tensor:
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k).float()
    scores = (scores * (q.shape[-1] ** -0.5 / cap)).tanh() * cap + mask
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).to(v.dtype), v).flatten(1, 2)


class VarlenKernel(Protocol):
    """Takes q, k, v, the offsets of queries and of keys, and the longest run of each."""

    def __call__(self, *arguments: Tensor | int, rule: Rule) -> Tensor: ...


class VarlenAttention:
    """One variable-length flash call, with each parent's keys gathered before its child's.

    Flash kernels align a causal mask with the last key, which lets a child see all of its parent
    and makes a window count positions.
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
            sent([0, *accumulate(lengths)], device).int() for lengths in (queries, keys)
        )
        self.gather = None
        if keys != queries:
            ranges = [torch.arange(p.start, p.start + p.length) for parts in seen for p in parts]
            self.gather = torch.cat(ranges).to(device, non_blocking=True)

    def __call__(self, slot: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if self.gather is not None:
            k, v = k.index_select(0, self.gather), v.index_select(0, self.gather)
        return self.kernel(q, k, v, self.query_offsets, self.key_offsets, *self.longest, rule=rule)


@functools.cache
def _flash_kernel() -> tuple[str, VarlenKernel]:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return "torch-flash", _torch_flash

    def kernel(*arguments: Tensor | int, rule: Rule) -> Tensor:
        window = (rule.window - 1, 0) if rule.window else (-1, -1)
        return flash_attn_varlen_func(
            *arguments, causal=True, window_size=window, softcap=rule.cap or 0.0
        )

    return "flash-attn", kernel


def _torch_flash(*arguments: Any, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v, *layout = arguments
    # torch 2.11 has no grouped-query form of this call.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    mixed = varlen_attn(q, k, v, *layout, window_size=((rule.window or 0) - 1, 0))
    assert isinstance(mixed, Tensor)
    return mixed


@functools.cache
def _checked_flash_kernel(device: torch.device) -> VarlenKernel:
    """The flash kernel, once it has matched SDPA: a mask aligned otherwise raises no error."""
    name, kernel = _flash_kernel()
    spans = [Span(0, 5, None), Span(5, 3, 0), Span(8, 4, 0), Span(12, 4, None)]
    seeded = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 16, 2, 64, generator=seeded).to(device, torch.bfloat16)
    tiled, flash = TiledAttention(spans, device, q.dtype), VarlenAttention(spans, device, kernel)
    for rule in (Rule(), Rule(window=3)):
        if not torch.allclose(flash(0, q, k, v, rule), tiled(0, q, k, v, rule), atol=0.05):
            raise UserError(
                f"{name} disagrees with plain attention on shared prompts. "
                "Install flash-attn 2.7 or later, or set model.operators=plain."
            )
    return kernel
