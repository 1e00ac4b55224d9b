"""The model that a pipeline starts from."""

import logging
from dataclasses import replace

from trainworks.config.model import ModelSpec
from trainworks.data.example import Example
from trainworks.data.tokenizer import read_tokens
from trainworks.errors import UserError
from trainworks.model.families import complete, read_spec
from trainworks.stages.job import Job

log = logging.getLogger(__name__)


def starting_spec(job: Job) -> ModelSpec:
    """The architecture, with room for every token of the job's tokenizer."""
    model, tokens = job.config.model, read_tokens(job.input("tokenizer")).vocab_size
    if model.pretrained:
        return read_spec(job.outside.folder(model.pretrained), tokens)
    spec = model.spec
    assert spec is not None
    if spec.vocab_size is None:
        return replace(spec, vocab_size=tokens)
    if spec.vocab_size < tokens:
        raise UserError(
            f"The tokenizer has {tokens} tokens, but the model has embeddings for "
            f"{spec.vocab_size}. Raise model.spec.vocab_size, or set it to null."
        )
    return spec


def check_positions(name: str, spec: ModelSpec, worst: Example) -> None:
    """Refuse a stage whose rows a model with a last position can't take."""
    prompt, *replies = (len(segment.tokens) for segment in worst.segments)
    shared = any(segment.parent is not None for segment in worst.segments)
    length = prompt + max(replies) if shared else worst.size  # a document may fill a pack
    if length <= spec.max_positions:
        return
    problem = f"{name} has rows of {length} tokens, and the model {spec.max_positions} positions."
    if complete(spec).position_limit:
        raise UserError(f"{problem} Set {name}.max_length={spec.max_positions}.")
    log.warning("%s", problem)
