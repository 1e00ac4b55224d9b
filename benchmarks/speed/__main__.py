"""Trainworks against its peers on a CPU. docs/performance.md has the method."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.cases import CASES, make_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = (*CASES, "command", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/ and shakespeare/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=5, help="timed ones, after one that is not")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument(
        "--stock",
        action="store_true",
        help="don't lend the peers Trainworks' choice of matrix products and its malloc settings",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    for name in ("gsm8k/train.jsonl", "gsm8k/preferences.jsonl", "shakespeare/plays.txt"):
        if not (options.data / name).is_file():
            parser.error(f"{options.data / name} is missing.")

    # Each side's process imports this module again, and should load no more than it needs.
    from benchmarks.speed import tables

    model = _folder_of(options.model)
    with tempfile.TemporaryDirectory() as root:
        make = partial(
            make_job, model=model, data=options.data, root=Path(root), stock=options.stock
        )
        if cases := [CASES[name] for name in options.only if name in CASES]:
            tables.against_peers(make(case, 1 + options.steps) for case in cases)
        if "command" in options.only:
            tables.whole_command(make(CASES["sft"], 10))
        if "scaling" in options.only:
            tables.scaling(make)


def _folder_of(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


if __name__ == "__main__":
    main()
