"""The same work on transformers' model, as its Trainer and TRL do it: padded, with fused AdamW."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.cases import DPO_BETA, GROUP, LR, Case, alternating, random_weight
from trainworks.data.example import Example
from trainworks.model.families import complete, family_of
from trainworks.model.layout import layout


class Baseline:
    def __init__(self, case: Case, device: torch.device, compile: bool, recompute: bool) -> None:
        self.case, self.device, spec = case, device, complete(case.spec)
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        config = AutoConfig.for_model(**family_of(spec).config(spec) | {"eos_token_id": None})
        with device:
            self.model = model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for group in layout(spec):
            parts = {n: random_weight(n, s, spec.init_std, device) for n, s in group.parts.items()}
            for name, weight in group.store(parts).items():
                model.get_parameter(name).data.copy_(weight)
        if case.work in ("generation", "choice"):
            self._lower(model)
        self.reference = self._lower(copy.deepcopy(model)) if case.work == "dpo" else None
        if recompute:
            model.train().gradient_checkpointing_enable()
        for layer in model.model.layers if compile else ():
            layer.compile()
        self.settings = f"{case.at_once} rows a pass" + ", compiled" * compile
        self.settings += ", gradient checkpointing" * recompute
        self.optimizer = torch.optim.AdamW(
            model.parameters(), LR, (0.9, 0.95), weight_decay=0, fused=True
        )

    def step(self, _: int, examples: list[Example]) -> float:
        """Returns the loss, or what stands for it."""
        if self.case.work in ("grpo", "generation"):
            examples = self._sampled(examples)
        targets = sum(example.targets for example in examples)
        if self.case.work == "generation":
            return targets
        total, trains = torch.zeros((), device=self.device), self.case.work != "choice"
        for start in range(0, len(examples), self.case.at_once):
            with torch.set_grad_enabled(trains):
                loss = self._loss(examples[start : start + self.case.at_once])
            loss = loss / (len(examples) if self.case.work == "dpo" else targets)
            if trains:
                loss.backward()
            total += loss.detach()
        if trains:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return targets if self.case.work == "grpo" else total.item()

    def _loss(self, examples: list[Example]) -> Tensor:
        logprobs = self._logprobs(self.model, examples)
        if self.case.work == "dpo":
            with torch.no_grad():
                reference = self._logprobs(self.reference, examples)
            chosen, rejected = (logprobs - reference).view(-1, 2).T
            return -F.logsigmoid(DPO_BETA * (chosen - rejected)).sum()
        if self.case.work == "grpo":
            return -logprobs @ (2 * logprobs.new_tensor(alternating([""] * len(logprobs))) - 1)
        return -logprobs.sum()

    def _logprobs(self, model: torch.nn.Module, examples: list[Example]) -> Tensor:
        """Of each sequence. Padding is on the right, where causal attention needs no mask."""
        sequences, labels = zip(*_sequences(examples), strict=True)
        first = max(1, min(int((row < 0).sum()) for row in labels))
        tokens = pad_sequence(sequences, batch_first=True).to(self.device)
        wanted = pad_sequence(labels, True, -100)[:, first:].to(self.device)
        with self._autocast():
            logits = model(tokens, use_cache=False, logits_to_keep=wanted.shape[1] + 1).logits
        wanted = F.pad(wanted, (0, 1), value=-100)
        losses = F.cross_entropy(logits.float().flatten(0, 1), wanted.flatten(), reduction="none")
        return -losses.view_as(wanted).sum(1)

    def _sampled(self, examples: list[Example]) -> list[Example]:
        prompts = [example.segments[0].tokens for example in examples]
        tokens = torch.stack(list(map(torch.from_numpy, prompts))).to(self.device)
        with self._autocast():
            written = self.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=self.case.reply,
                num_return_sequences=GROUP,
                do_sample=True,
                top_k=0,
            )
        groups = written[:, tokens.shape[1] :].unflatten(0, (-1, GROUP)).tolist()
        return list(map(Example.group, prompts, groups))

    def _lower(self, model: torch.nn.Module) -> torch.nn.Module:
        """The weights only: rotary frequencies must stay in fp32."""
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.dtype)
        return model.eval()

    def _autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)


def _sequences(examples: list[Example]) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens and labels, with a copy of its prompt before each reply."""
    for example in examples:
        first, *replies = (torch.from_numpy(segment.tokens) for segment in example.segments)
        if not replies:
            yield first, first
        for reply in replies:
            yield torch.cat([first, reply]), F.pad(reply, (len(first), 0), value=-100)
