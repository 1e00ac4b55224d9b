"""Checkpoints: asynchronous, atomic, checksummed, free of pickles, and readable in any layout.

A checkpoint is a folder `step-N` with `rank-R.safetensors` and `rank-R.json` for each rank that
wrote it. torch.distributed.checkpoint is not used, as reading its metadata unpickles it.
"""

import logging
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from trainworks.errors import DamagedFile, UserError
from trainworks.files import file_digest, read_versioned, sync_folder, write_versioned
from trainworks.train.optimizer import Piece, Updater
from trainworks.train.pieces import read_pieces, write_pieces

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1


class Checkpoints:
    """Every rank must make the same calls. `saved` hears of each checkpoint once it is whole.

    The learning rate, the data position and every random number follow from the step and from
    `course`, so those two are what is stored of them.
    """

    def __init__(
        self,
        folder: Path,
        optimizer: Updater,
        course: dict[str, Any],
        keep: int,
        saved: Callable[[int, Path], None],
    ) -> None:
        self.folder, self.optimizer, self.world = folder, optimizer, optimizer.policy.world
        self.course, self.keep, self.saved = course, keep, saved
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: tuple[int, Future[None]] | None = None
        self._reads_live_state = False

    def save(self, step: int) -> None:
        """Begin to save. What is on a GPU is copied first; what is on the host is not."""
        self.finish()
        pieces = self.optimizer.pieces()
        pieces = {name: p for name, p in pieces.items() if p.saved and p.values.numel()}
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # offloaded state may still be on its way to the host
        self._reads_live_state = any(piece.values.is_cpu for piece in pieces.values())
        pieces = {name: p._replace(values=p.values.cpu()) for name, p in pieces.items()}
        self._pending = step, self._writer.submit(self._write, step, pieces)

    def hold_still(self) -> None:
        """Wait until the state may change."""
        if self._pending and self._reads_live_state:
            wait([self._pending[1]])

    def poll(self) -> None:
        """Finish a checkpoint if every rank has written its part."""
        if self._pending and not self.world.any(not self._pending[1].done()):
            self.finish()

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, and only then drop older ones."""
        if self._pending is None:
            return
        (step, writing), self._pending = self._pending, None
        writing.result()
        self.world.barrier()
        if self.world.leads:
            sync_folder(self._path(step, "draft"))
            self._path(step, "draft").rename(self._path(step))
            for old in self._steps()[self.keep :]:
                shutil.rmtree(self._path(old))
        self.world.barrier()
        self.saved(step, self._path(step))

    def resume(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 if there is none."""
        steps, drafts = self._steps(), self._steps("draft")
        self.world.barrier()
        for step in drafts if self.world.leads else ():
            log.warning("The checkpoint of step %d was not finished, so it is dropped.", step)
            shutil.rmtree(self._path(step, "draft"))
        self.world.barrier()
        for step in steps:
            files = self._verified(self._path(step))
            if not self.world.any(not files):
                self._load(step, files)
                return step
            if self.world.leads:
                log.warning("The checkpoint of step %d is damaged, so it is dropped.", step)
                shutil.rmtree(self._path(step))
        return 0

    def _path(self, step: int, kind: str = "step") -> Path:
        return self.folder / f"{kind}-{step}"

    def _steps(self, kind: str = "step") -> list[int]:
        names = (re.fullmatch(f"{kind}-([1-9][0-9]*)", path.name) for path in self.folder.glob("*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def _write(self, step: int, pieces: dict[str, Piece]) -> None:
        path = self._path(step, "draft") / f"rank-{self.world.rank}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        index = {"step": step, "ranks": self.world.size, "course": self.course}
        index["sha256"] = write_pieces(path, pieces)
        pieces.clear()
        write_versioned(path.with_suffix(".json"), CHECKPOINT_VERSION, index)

    def _verified(self, path: Path) -> list[Path]:
        """Each writer's file, or none if one that this rank checks is damaged."""
        try:
            ranks = read_versioned(path / "rank-0.json", CHECKPOINT_VERSION)["ranks"]
            if ranks != len(list(path.glob("rank-*.json"))):
                return []
            files = [path / f"rank-{rank}.safetensors" for rank in range(ranks)]
            for file in self.world.share(files):
                index = read_versioned(file.with_suffix(".json"), CHECKPOINT_VERSION)
                if file_digest(file) != index["sha256"] or self._path(index["step"]) != path:
                    return []
        except (FileNotFoundError, DamagedFile, KeyError, TypeError):
            return []
        return files

    def _load(self, step: int, files: list[Path]) -> None:
        stored = read_versioned(files[0].with_suffix(".json"), CHECKPOINT_VERSION).get("course")
        remedy = f"Put the settings back, or delete {self.folder} to start over."
        for key, value in self.course.items():
            if (then := stored.get(key) if isinstance(stored, dict) else None) != value:
                raise UserError(
                    f"The checkpoint of step {step} has {key} {then}, and this run has {value}. "
                    + remedy
                )
        missing = self.optimizer.restore(lambda pieces: read_pieces(files, pieces))
        if missing := set().union(*self.world.gather(missing)):
            raise UserError(f"The checkpoint of step {step} lacks {min(missing)}. {remedy}")
        log.info("Resuming after step %d.", step)
