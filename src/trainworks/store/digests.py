"""Digests of users' files, remembered so that a large unchanged file is read once."""

import time
from pathlib import Path

from trainworks.files import file_digest, value_digest, write_atomic

_WORTH_REMEMBERING = 8 * 2**20
_SETTLED_SECONDS = 2  # a second write within a timestamp's resolution would go unseen


def remembered_digest(path: Path, memory: Path) -> str:
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return file_digest(path)
    # Unlike the modification time, the change time can't be set back.
    state = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    note = memory / value_digest(state)
    if not note.exists():
        write_atomic(note, file_digest(path))
    return note.read_text()
