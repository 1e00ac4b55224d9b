"""metrics.jsonl: a line per step, written as the step ends. Nothing here imports torch."""

import json
from pathlib import Path

from trainworks.files import write_atomic

Metrics = dict[str, float]


def read_metrics(path: Path) -> list[Metrics]:
    """The whole lines of a file that may be missing, or cut short by a kill."""
    return MetricsTail(path).read()


def rewind(path: Path, step: int) -> None:
    """Forget the steps after `step`, which a resumed run is about to take again."""
    kept = (line for line in read_metrics(path) if line["step"] <= step)
    write_atomic(path, "".join(json.dumps(line) + "\n" for line in kept))


def append(path: Path, metrics: Metrics) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(metrics) + "\n")


class MetricsTail:
    """Follows a metrics file as it grows, and starts over when `rewind` replaces it."""

    def __init__(self, path: Path) -> None:
        self.path, self._inode, self._offset = path, -1, 0

    def read(self) -> list[Metrics]:
        try:
            inode = self.path.stat().st_ino
            if inode != self._inode:
                self._inode, self._offset = inode, 0
            with self.path.open("rb") as file:
                file.seek(self._offset)
                text = file.read()
        except OSError:
            return []
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        lines = []
        for line in text.splitlines():
            try:
                lines.append(json.loads(line))
            except ValueError:
                continue  # a full disk or a power cut can tear a line
        return lines


def summarize(lines: list[Metrics]) -> Metrics:
    """The last step's measures, with tokens and seconds added up over all steps."""
    last = {name: v for name, v in lines[-1].items() if name not in ("step", "lr", "grad_norm")}
    tokens, seconds = (sum(line[name] for line in lines) for name in ("tokens", "seconds"))
    return last | {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
