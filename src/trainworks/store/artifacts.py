"""The store: immutable folders under keys, each published by one rename."""

import logging
import os
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from trainworks.errors import DamagedFile
from trainworks.files import (
    file_digest,
    files_under,
    read_versioned,
    sync_folder,
    value_digest,
    write_versioned,
)
from trainworks.store.provenance import provenance

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1


def make_key(identity: Any) -> str:
    return value_digest(identity)[:20]


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Artifact":
        """Raises `DamagedFile` unless each listed file is there, at its size."""
        manifest = read_versioned(path / MANIFEST, MANIFEST_VERSION)
        for name, entry in manifest["files"].items():
            file = path / name
            inside = not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
            if not inside or not file.is_file() or file.stat().st_size != entry["bytes"]:
                raise DamagedFile(f"{file} is missing or has changed.")
        return cls(path, manifest)

    @property
    def id(self) -> str:
        """Tells two makings of one key apart."""
        return self.manifest["id"]

    @property
    def key(self) -> str:
        return self.manifest["key"]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]

    def digest(self, part: str) -> str:
        """The content of a folder in the artifact. Reports about that content don't count."""
        digests = {}
        for name, entry in self.manifest["files"].items():
            path = PurePosixPath(name)
            is_report = path.stem in ("report", "README") or "row.origins" in path.parts
            if path.is_relative_to(part) and not is_report:
                digests[str(path.relative_to(part))] = entry["sha256"]
        return value_digest(digests)

    def verify(self) -> None:
        for name, entry in self.manifest["files"].items():
            if file_digest(self.path / name) != entry["sha256"]:
                raise DamagedFile(f"{self.path / name} has changed since it was made.")


@dataclass(frozen=True)
class Store:
    home: Path

    @classmethod
    def default(cls) -> "Store":
        return cls(Path(os.environ.get("TRAINWORKS_HOME") or ".trainworks").expanduser().resolve())

    def folder(self, *parts: str) -> Path:
        """A folder of the home, made if need be. A new home keeps itself out of git."""
        if not self.home.exists():
            self.home.mkdir(parents=True, exist_ok=True)
            (self.home / ".gitignore").write_text("*\n")
        path = self.home.joinpath(*parts)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def path(self, stage: str, key: str) -> Path:
        return self.home / "artifacts" / stage / key

    def work(self, stage: str, key: str) -> Path:
        """Locks, logs and checkpoints: beside the artifact, where DVC never deletes them."""
        return self.home / "work" / stage / key

    def find(self, stage: str, key: str) -> Artifact | None:
        try:
            return Artifact.open(self.path(stage, key))
        except FileNotFoundError:
            return None
        except DamagedFile as damage:
            log.warning("%s The artifact is set aside, to be made again.", damage)
            self._set_aside(self.path(stage, key), "damaged")
            return None

    def all(self, stage: str) -> list[Artifact]:
        found = (self.find(stage, path.name) for path in self.home.glob(f"artifacts/{stage}/*"))
        return [artifact for artifact in found if artifact is not None]

    def publish(self, draft: Path, stage: str, key: str, facts: dict[str, Any]) -> Artifact:
        """Turn a finished folder into the artifact of `key`, in place of any earlier one."""
        (draft / MANIFEST).unlink(missing_ok=True)
        files = {
            path.relative_to(draft).as_posix(): {
                "bytes": path.stat().st_size,
                "sha256": file_digest(path),
            }
            for path in files_under(draft)
        }
        manifest = {"stage": stage, "key": key, "id": uuid.uuid4().hex, "created": time.time()}
        manifest |= {**provenance(), **facts, "files": files}
        write_versioned(draft / MANIFEST, MANIFEST_VERSION, manifest)
        return self._install(draft, stage, key)

    def adopt(self, outside: Artifact) -> Artifact:
        """Take in an artifact that came from elsewhere, such as `dvc pull`."""
        outside.verify()
        draft = self.folder("drafts") / uuid.uuid4().hex
        link_tree(outside.path, draft)
        return self._install(draft, outside.manifest["stage"], outside.key)

    def _install(self, draft: Path, stage: str, key: str) -> Artifact:
        target = self.folder("artifacts", stage) / key
        if draft.stat().st_dev != target.parent.stat().st_dev:  # work/ may be a link to scratch
            draft = Path(shutil.copytree(draft, self.folder("drafts") / uuid.uuid4().hex))
        for path in files_under(draft):
            path.chmod(0o444)  # hard links share these files, so a write would reach every copy
        sync_folder(draft)
        replaced = self._set_aside(target, "drafts")
        draft.rename(target)
        shutil.rmtree(replaced, ignore_errors=True)
        return Artifact.open(target)

    def _set_aside(self, path: Path, folder: str) -> Path:
        aside = self.folder(folder) / f"{path.name}-{uuid.uuid4().hex[:8]}"
        with suppress(FileNotFoundError):
            path.rename(aside)
        return aside


def link_tree(source: Path, target: Path) -> None:
    """Make `source`'s files appear in `target`, as hard links where the file system allows."""

    def link(old: str, new: str) -> None:
        try:
            os.link(os.path.realpath(old), new)
        except OSError:
            shutil.copyfile(old, new)

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)
