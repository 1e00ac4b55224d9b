"""Filling a decoder's weights, at random or from a Hugging Face folder, one tensor at a time."""

import json
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from trainworks.errors import UserError
from trainworks.model.decoder import Decoder
from trainworks.model.families import hub_name, read_spec
from trainworks.model.slices import local_part, region


def initialize(model: Decoder, seed: int) -> None:
    """Random weights that depend on the seed and each name alone, however they are sharded."""
    for name, parameter in model.named_parameters():
        local, offset = local_part(parameter)
        if parameter.dim() == 1:
            local.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        seeded = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        values = torch.empty(parameter.shape).normal_(std=model.spec.init_std, generator=seeded)
        local.copy_(values[region(offset, local.shape)])


def load_weights(model: Decoder, folder: Path) -> None:
    """Read this rank's part of every parameter."""
    with ExitStack() as stack:
        stored: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} can't be read: {error}.") from None
            stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        head, embedding = (stored.get(hub_name(f"{n}.weight")) for n in ("head", "embedding"))
        if model.head is None and head is not None and embedding is not None:
            if not torch.equal(head[:], embedding[:]):
                raise UserError(
                    f"{folder} ties its embeddings, but holds an output head that differs from "
                    "them. Set tie_word_embeddings to false in its config.json."
                )
            del stored[hub_name("head.weight")]
        for name, parameter in model.named_parameters():
            source = stored.pop(hub_name(name), None)
            if source is None or source.get_shape() != list(parameter.shape):
                raise UserError(
                    f"{folder} has no tensor {hub_name(name)} of shape {list(parameter.shape)}, "
                    "which its config.json calls for."
                )
            local, offset = local_part(parameter)
            if local.numel():
                local.copy_(source[region(offset, local.shape)])
    if unused := [name for name in stored if not name.endswith("rotary_emb.inv_freq")]:
        raise UserError(f"{folder} holds tensors that its config.json doesn't use: {unused[:3]}.")


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def load_model(
    folder: Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Decoder:
    """A whole model in one process."""
    with torch.device("meta"):
        model = Decoder(read_spec(folder)).to(dtype)
    load_weights(model.to_empty(device=device), folder)
    return model
