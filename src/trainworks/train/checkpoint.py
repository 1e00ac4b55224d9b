"""Checkpoints: atomic, checksummed, free of pickles, and readable on any number of ranks.

A checkpoint is a folder `step-N` with `rank-R.safetensors` and `rank-R.json` for each rank that
wrote it. The JSON gives the file's SHA-256 and where each of its tensors lies in the whole one.
The schedule, the data order and all sampling follow from the seed and N, so they need no state.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainworks.errors import DamagedFile
from trainworks.files import file_digest, read_versioned, sync_folder, write_versioned
from trainworks.model.slices import local_part, region
from trainworks.parallel.world import World
from trainworks.train.optimizer import allocate_state

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1


class Checkpoints:
    """Every rank must make the same calls."""

    def __init__(
        self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, world: World
    ) -> None:
        self.folder, self.model, self.optimizer, self.world = folder, model, optimizer, world

    def save(self, step: int, keep: int) -> None:
        draft = self.folder / "draft"
        if self.world.leads:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self.world.barrier()
        parts = {name: local_part(tensor) for name, tensor in self._state().items()}
        path = draft / f"rank-{self.world.rank}.safetensors"
        save_file({name: local.contiguous() for name, (local, _) in parts.items()}, path)
        index = {
            "ranks": self.world.size,
            "sha256": file_digest(path),
            "tensors": {
                name: [offset, list(local.shape)] for name, (local, offset) in parts.items()
            },
        }
        write_versioned(path.with_suffix(".json"), CHECKPOINT_VERSION, index)
        self.world.barrier()
        if self.world.leads:
            sync_folder(draft)
            draft.rename(self._path(step))
            for old in self._steps()[keep:]:
                shutil.rmtree(self._path(old))
        self.world.barrier()

    def resume(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 if there is none."""
        for step in self._steps():
            path = self._path(step)
            indexes = self._verified(path)
            if not self.world.any(indexes is None):
                assert indexes is not None
                self._load(path, indexes)
                log.info("Resuming after step %d.", step)
                return step
            if self.world.leads:
                log.warning(
                    "The checkpoint of step %d is damaged, so an earlier one is used.", step
                )
                shutil.rmtree(path)
        return 0

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted((int(name) for name in names if name.isdigit()), reverse=True)

    def _state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": buffer for name, buffer in self.model.named_buffers()}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                state[f"model/{name}"] = parameter
                for key, value in self.optimizer.state[parameter].items():
                    state[f"{key}/{name}"] = value
        return state

    def _verified(self, path: Path) -> list[dict[str, Any]] | None:
        """Each writer's index, or None if a file that this rank checks is damaged."""

        def index(rank: int) -> dict[str, Any]:
            return read_versioned(path / f"rank-{rank}.json", CHECKPOINT_VERSION)

        try:
            indexes = [index(rank) for rank in range(index(0)["ranks"])]
            for rank in self.world.share(range(len(indexes))):
                if file_digest(path / f"rank-{rank}.safetensors") != indexes[rank]["sha256"]:
                    return None
        except (FileNotFoundError, DamagedFile):
            return None
        return indexes

    def _load(self, path: Path, indexes: list[dict[str, Any]]) -> None:
        allocate_state(self.optimizer)
        parts = {name: local_part(tensor) for name, tensor in self._state().items()}
        for rank, index in enumerate(indexes):
            with safe_open(path / f"rank-{rank}.safetensors", "pt") as file:
                for name, (local, offset) in parts.items():
                    _copy_overlap(local, offset, file, name, *index["tensors"][name])


def _copy_overlap(
    local: Tensor, offset: tuple[int, ...], file: Any, name: str, start: list[int], shape: list[int]
) -> None:
    """Copy what a stored piece, which lies at `start`, has in common with this rank's piece."""
    if local.dim() == 0:
        local.copy_(file.get_tensor(name))
        return
    ours, theirs = torch.tensor(offset), torch.tensor(start)
    first = torch.maximum(ours, theirs)
    size = torch.minimum(ours + torch.tensor(local.shape), theirs + torch.tensor(shape)) - first
    if (size > 0).all():
        piece = file.get_slice(name)[region((first - theirs).tolist(), size.tolist())]
        local[region((first - ours).tolist(), size.tolist())] = piece
