"""The decoder. It knows nothing of parallelism, and sees tokens as one flat run."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainworks.config.model import ModelSpec
from trainworks.data.batch import Batch
from trainworks.model.attention import Attend, segment_attention
from trainworks.model.head import target_logprobs


class Rotary:
    """Rotates each pair (i, i + size / 2) of a head's channels by its position's angle."""

    def __init__(self, spec: ModelSpec, positions: Tensor) -> None:
        exponents = torch.arange(0, spec.head_size, 2, device=positions.device) / spec.head_size
        angles = positions[:, None, None].float() * (1.0 / spec.rope_theta**exponents)
        self.cos = torch.cat([angles.cos(), angles.cos()], dim=-1)  # [tokens, 1, size]
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.layer, self.head_size = layer, spec.head_size
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.query = nn.Linear(spec.hidden_size, width, spec.attention_bias)
        self.key = nn.Linear(spec.hidden_size, kv_width, spec.attention_bias)
        self.value = nn.Linear(spec.hidden_size, kv_width, spec.attention_bias)
        self.output = nn.Linear(width, spec.hidden_size, spec.attention_bias)

    def forward(self, x: Tensor, rotate: Rotary, attend: Attend) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size))
            for project in (self.query, self.key, self.value)
        )
        return self.output(attend(self.layer, rotate(q), rotate(k), v).flatten(1))


class Mlp(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.gate = nn.Linear(spec.hidden_size, spec.mlp_size, spec.mlp_bias)
        self.up = nn.Linear(spec.hidden_size, spec.mlp_size, spec.mlp_bias)
        self.down = nn.Linear(spec.mlp_size, spec.hidden_size, spec.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.attention = Attention(spec, layer)
        self.mlp_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = Mlp(spec)

    def forward(self, x: Tensor, rotate: Rotary, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotate, attend)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        assert spec.vocab_size is not None
        self.spec = spec
        self.embedding = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.blocks = nn.ModuleList(Block(spec, layer) for layer in range(spec.layers))
        self.norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.head = (
            None if spec.tie_embeddings else nn.Linear(spec.hidden_size, spec.vocab_size, False)
        )

    @property
    def head_weight(self) -> Tensor:
        return (self.embedding if self.head is None else self.head).weight

    @property
    def compute_dtype(self) -> torch.dtype:
        device = self.head_weight.device.type
        autocast = torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if autocast else self.head_weight.dtype

    def forward(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """The log-probability of each of the batch's targets."""
        dtype = self.compute_dtype
        attend = segment_attention(batch.spans, batch.tokens.device, dtype)
        hidden = self.hidden(batch.tokens, batch.positions, attend, batch.sources).to(dtype)
        return target_logprobs(hidden, self.head_weight.to(dtype), batch.targets, temperature)

    def hidden(
        self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None
    ) -> Tensor:
        """What the head reads, for all tokens or for `rows` of them: [rows, hidden_size]."""
        x, rotate = self.embedding(tokens), Rotary(self.spec, positions)
        for block in self.blocks:
            x = block(x, rotate, attend)
        return self.norm(x if rows is None else x.index_select(0, rows))

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head_weight).float()
