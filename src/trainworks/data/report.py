"""What was read, kept and dropped, and exactly which tokens will be trained."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainworks.config.data import DataConfig, Kind
from trainworks.data.display import report_lines
from trainworks.data.encode import Dropped
from trainworks.data.ledger import Ledger
from trainworks.data.overlap import ORIGINS, duplicates, overlap, save_keys
from trainworks.data.packing import pieces
from trainworks.data.shards import ShardWriter
from trainworks.data.vocabulary import Vocabulary
from trainworks.files import read_versioned, write_atomic, write_versioned

VERSION = 1
_IN_A_MESSAGE = 5


def rows_read(ledger: Ledger) -> int:
    return len(ledger) + len(ledger.dropped)


def build(
    config: DataConfig,
    tokenizer: Path,
    vocabulary: Vocabulary,
    train: ShardWriter,
    ledgers: list[Ledger],
    in_training: list[NDArray[np.bool_]],
    validation: list[tuple[str, ShardWriter, Ledger | None]],
    samples: int,
) -> dict[str, Any]:
    """`in_training` marks each ledger's rows that are not held out whole."""
    out = train.path.parent
    save_keys(out / ORIGINS / "train", ledgers, in_training)
    held: dict[str, dict[str, Any]] = {}
    for name, shard, ledger in validation:
        held[name] = {"examples": shard.examples, "tokens": shard.tokens}
        if ledger is not None:
            keys = out / ORIGINS / "validation" / name
            save_keys(keys, [ledger], [np.ones(len(ledger), bool)])
            held[name] |= _account([ledger]) | {"overlap": overlap(out, out, name)}
    rows = (
        sample
        for ledger, mask in zip(ledgers, in_training, strict=True)
        for sample in _samples(ledger, mask, vocabulary, config.max_length)
    )
    uses_template = train.kind != "text" and config.prompt_format == "chat"
    return {
        "kind": train.kind,
        "max_length": config.max_length,
        "default_template": uses_template
        and read_versioned(tokenizer / "tokens.json", 1)["default_template"],
        **_account(ledgers),
        "examples": train.examples,
        "tokens": train.tokens,
        "sources": [_source(ledger) for ledger in ledgers],
        "lengths": _histogram(ledgers),
        "notes": dict(sorted(sum((ledger.notes for ledger in ledgers), Counter[str]()).items())),
        "duplicates": duplicates(ledgers),
        "validation": held,
        "rows": list(itertools.islice(rows, samples)),
    }


def save(content: dict[str, Any], out: Path) -> None:
    write_versioned(out / "report.json", VERSION, content)
    write_atomic(out / "report.txt", "".join(f"{line.plain}\n" for line in report_lines(content)))


def summary(content: dict[str, Any]) -> dict[str, float]:
    numbers = {key: content[key] for key in ("read", "kept", "examples", "tokens")}
    numbers |= {"dropped": len(content["dropped"]), "duplicates": content["duplicates"]["count"]}
    if held := content["validation"].values():
        numbers["validation_examples"] = sum(part["examples"] for part in held)
    if compared := [part["overlap"]["count"] for part in held if "overlap" in part]:
        numbers["validation_overlap"] = sum(compared)
    return numbers | content["notes"]


def _account(ledgers: list[Ledger]) -> dict[str, Any]:
    return {
        "read": sum(map(rows_read, ledgers)),
        "kept": sum(map(len, ledgers)),
        "dropped": [row._asdict() for ledger in ledgers for row in ledger.dropped],
    }


def _source(ledger: Ledger) -> dict[str, Any]:
    forms: Counter[str] = Counter()
    unused: dict[str, None] = {}
    for (used, present), count in ledger.forms.items():
        forms[" + ".join(dict.fromkeys(used))] += count
        unused |= dict.fromkeys(key for key in present if key not in used)
    taken = {key for used, _ in ledger.forms for key in used}
    return {
        "name": ledger.name,
        "read": rows_read(ledger),
        "kept": len(ledger),
        "tokens": ledger.tokens,
        "forms": dict(forms.most_common()),
        "other_columns": [key for key in unused if key not in taken][:50],
    }


def _histogram(ledgers: list[Ledger]) -> list[dict[str, int]]:
    """Kept rows by length, in bins that double."""
    edges = 2 ** np.arange(63)
    counts = sum(
        np.bincount(np.searchsorted(edges, ledger.lengths()), minlength=63) for ledger in ledgers
    )
    filled = np.flatnonzero(counts)
    bins = range(filled[0], filled[-1] + 1) if len(filled) else ()
    return [{"up_to": int(edges[index]), "rows": int(np.take(counts, index))} for index in bins]


def _samples(
    ledger: Ledger, included: NDArray[np.bool_], vocabulary: Vocabulary, max_length: int
) -> Iterator[dict[str, Any]]:
    """Rows as they were stored, read back. A long document gives a sample for each piece."""
    kind = ledger.store.kind
    for row in (row for row in range(len(ledger)) if included[row]):
        runs = ledger.segments(ledger.bounds[row], ledger.bounds[row + 1])
        groups = ([run] for run in pieces(runs, max_length)) if kind == "text" else [list(runs)]
        for group in groups:
            stored = [ledger.store.fetch(*run) for run in group]
            segments = [
                _spans(ids.tolist(), mask or bytes([kind == "text"]) * len(ids), vocabulary)
                for ids, mask in stored
            ]
            yield {
                **ledger.place(row),
                "input_ids": stored[0][0].tolist(),
                "trained": [text for spans in segments for text, trained in spans if trained],
                "segments": segments,
            }


def _spans(ids: list[int], mask: bytes, vocabulary: Vocabulary) -> list[tuple[str, bool]]:
    spans, start = [], 0
    for trained, run in itertools.groupby(mask):
        end = start + len(list(run))
        text = vocabulary.backend.decode(ids[start:end], skip_special_tokens=False)
        spans.append((text, bool(trained)))
        start = end
    return spans


def _listed(rows: list[Dropped]) -> str:
    return "".join(f"\n  {row.file}, line {row.line}: {row.reason}" for row in rows[:_IN_A_MESSAGE])


def malformed_message(rows: list[Dropped], kind: Kind) -> str:
    return (
        f"The {kind} data has malformed rows:{_listed(rows)}\n"
        "`trainworks data check` lists them all. Mend them, or set the stage's on_malformed=skip."
    )


def nothing_kept_message(path: str, rows: list[Dropped]) -> str:
    if not rows:
        return f"{path} holds no rows."
    too_long = any(row.reason.startswith("too long") for row in rows)
    remedy = "\nRaise the stage's max_length." if too_long else ""
    return f"All {len(rows):,} rows of {path} were dropped:{_listed(rows)}{remedy}"
