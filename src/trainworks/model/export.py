"""Writing a decoder as a folder that transformers loads."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from trainworks.data.tokenizer import read_tokens
from trainworks.model.decoder import Decoder
from trainworks.model.families import hub_config, hub_name
from trainworks.model.slices import whole

FILE_BYTES = 4 * 2**30


def export(model: Decoder, tokenizer: Path, folder: Path, *, write: bool = True) -> None:
    """Save the fp32 master weights, so that the next stage starts exactly where this one ended.

    Every rank of a sharded model must call this, and one must `write`. That one holds a single
    file's tensors at a time.
    """
    files = _plan_files(model)
    if write:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        _write_configs(model, files, folder)
    for file, parameters in files.items():
        tensors = {}
        for name, parameter in parameters.items():
            tensor = whole(parameter)
            if write:
                tensors[name] = tensor.cpu().contiguous()
        if write:
            save_file(tensors, folder / file, metadata={"format": "pt"})


def _plan_files(model: Decoder) -> dict[str, dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = []
    room = 0
    for name, parameter in model.named_parameters():
        size = parameter.numel() * parameter.element_size()
        if size > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][hub_name(name)] = parameter
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, start=1)
    }


def _write_configs(model: Decoder, files: dict[str, dict[str, Tensor]], folder: Path) -> None:
    tokens = read_tokens(folder)
    ids = {"bos_token_id": tokens.bos_id, "pad_token_id": tokens.pad_id}
    contents: dict[str, dict[str, Any]] = {
        "config.json": hub_config(model.spec)
        | ids
        | {"eos_token_id": tokens.eos_id, "dtype": "float32"},
        "generation_config.json": ids | {"eos_token_id": list(tokens.stop_ids)},
    }
    if len(files) > 1:
        contents["model.safetensors.index.json"] = {
            "metadata": {
                "total_size": sum(p.numel() * p.element_size() for p in model.parameters())
            },
            "weight_map": {name: file for file, group in files.items() for name in group},
        }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
