"""metrics.jsonl: a line per step, written as the step ends. Nothing here imports torch."""

import json
from pathlib import Path

from trainworks.files import Tail, write_atomic

Metrics = dict[str, float]


def read_metrics(path: Path) -> list[Metrics]:
    """The whole lines of a file that may be missing, or cut short by a kill."""
    return Tail(path).read()


def rewind(path: Path, step: int) -> None:
    """Forget the steps after `step`, which a resumed run is about to take again."""
    kept = (line for line in read_metrics(path) if line["step"] <= step)
    write_atomic(path, "".join(json.dumps(line) + "\n" for line in kept))


def summarize(lines: list[Metrics]) -> Metrics:
    """The last step's measures, with tokens and seconds added up over all steps."""
    last = {
        name: v for name, v in lines[-1].items() if name not in ("step", "lr", "grad_norm", "time")
    }
    tokens, seconds = (sum(line[name] for line in lines) for name in ("tokens", "seconds"))
    return last | {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
