"""The model that a pipeline starts from."""

from dataclasses import replace

from trainworks.config.model import ModelSpec
from trainworks.data.tokenizer import read_tokens
from trainworks.errors import UserError
from trainworks.model.families import read_spec
from trainworks.stages.job import Job


def starting_spec(job: Job) -> ModelSpec:
    """The architecture, with room for every token of the job's tokenizer."""
    model, tokens = job.config.model, read_tokens(job.input("tokenizer")).vocab_size
    spec = read_spec(job.outside.folder(model.pretrained)) if model.pretrained else model.spec
    assert spec is not None
    if spec.vocab_size is None:
        return replace(spec, vocab_size=tokens)
    if spec.vocab_size < tokens:
        raise UserError(
            f"The tokenizer has {tokens} tokens, but the model has embeddings for "
            f"{spec.vocab_size}. Use the model's own tokenizer, or raise model.spec.vocab_size."
        )
    return spec
