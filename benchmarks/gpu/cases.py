"""What is timed on a GPU. Weights and tokens are random, and the same for both sides."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainworks.config.model import ModelSpec, RopeSpec
from trainworks.data.example import Example, Segment

LR, DPO_BETA = 1e-5, 0.1
GROUP = 8

# Written out, as the presets are YAML and the engine reads none.
_LLAMA = {"vocab_size": 128256, "heads": 32, "kv_heads": 8, "max_positions": 8192}
_LLAMA |= {"norm_eps": 1e-5, "rope": RopeSpec(theta=500_000)}
MODELS = {
    "1B": ModelSpec(
        **_LLAMA, layers=16, hidden_size=2048, mlp_size=8192, head_size=64, tie_embeddings=True
    ),
    "8B": ModelSpec(
        **_LLAMA, layers=32, hidden_size=4096, mlp_size=14336, head_size=128, tie_embeddings=False
    ),
}
TINY = ModelSpec(vocab_size=64, layers=2, hidden_size=32, mlp_size=48, kv_heads=2, init_std=0.2)


@dataclass(frozen=True)
class Case:
    """A step has `rows` examples, of which the baseline takes `at_once` in a pass.

    Outside pretraining, a prompt and a reply have from half to all of their given lengths.
    """

    title: str
    work: str
    model: str
    rows: int
    at_once: int
    prompt: int
    reply: int = 0

    @property
    def spec(self) -> ModelSpec:
        return MODELS.get(self.model, TINY)

    def tiny(self) -> "Case":
        sizes = {"rows": min(self.rows, 3), "prompt": 12, "reply": min(self.reply, 6)}
        return replace(self, model="tiny", at_once=min(self.at_once, 2), **sizes)

    def examples(self, step: int) -> list[Example]:
        chance = np.random.default_rng(step)

        def tokens(most: int, least: int | None = None) -> np.ndarray:
            length = chance.integers(least or most // 2, most, endpoint=True)
            return chance.integers(self.spec.vocab_size, size=length)

        def example() -> Example:
            if self.work == "pretrain":
                return Example((Segment.of(tokens(self.prompt, self.prompt), trained=True),))
            if self.work in ("grpo", "generation"):
                prompt = Segment.of(tokens(self.prompt, self.prompt), trained=False)
                return Example((prompt,), messages=[{"role": "user", "content": ""}])
            prompt, count = tokens(self.prompt), {"sft": 1, "dpo": 2, "choice": 4}[self.work]
            return Example.group(prompt, [tokens(self.reply) for _ in range(count)])

        return [example() for _ in range(self.rows)]


CASES = {
    "pretrain-1b": Case("Pretraining", "pretrain", "1B", 16, 2, 4096),
    "pretrain-8b": Case("Pretraining", "pretrain", "8B", 12, 1, 4096),
    "sft": Case("SFT", "sft", "1B", 64, 16, 256, 256),
    "dpo": Case("DPO", "dpo", "1B", 32, 8, 512, 128),
    "grpo": Case("GRPO", "grpo", "1B", 8, 2, 384, 64),
    "generation": Case("Generation", "generation", "1B", 8, 8, 384, 64),
    "choice": Case("Multiple choice", "choice", "1B", 256, 32, 96, 8),
}


def random_weight(name: str, shape: torch.Size, std: float, device: torch.device) -> torch.Tensor:
    """Drawn on the device, as a host would take minutes over billions."""
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(std=std, generator=generator)


def alternating(completions: list[str], **_: object) -> list[float]:
    """A reward that costs nothing."""
    return [float(index % 2) for index in range(len(completions))]
