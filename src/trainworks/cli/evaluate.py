"""`trainworks evaluate`: the eval stage by itself, on any model."""

import argparse
import json
from typing import Any

from trainworks.cli import run
from trainworks.cli.models import MODEL_HELP, locate


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="score a model, and write a report",
        description="Run the eval stage alone. Overrides such as eval.samples=8 set the rest.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--data", metavar="FILE", help="questions with answers, chats or text")
    add("--pairs", metavar="FILE", help="preference pairs")
    add("--task", action="append", default=[], metavar="NAME[=FILE]", help="hellaswag, gsm8k, ...")
    add("--lm-eval", action="append", default=[], metavar="NAME", help="a task of lm-eval")
    add("--limit", type=int, metavar="N", help="score only the first N rows of each")
    add("--run", metavar="ID", help="the run whose stage is meant (default: the latest with it)")
    run.add_run_arguments(parser)
    parser.set_defaults(handler=evaluate)


def evaluate(args: argparse.Namespace) -> int:
    tasks = [dict(zip(("name", "data"), task.split("=", 1), strict=False)) for task in args.task]
    given = {
        "model.pretrained": locate(args.model, args.run),
        "eval.data": args.data,
        "eval.pairs": args.pairs,
        "eval.tasks": tasks or None,
        "eval.lm_eval.tasks": args.lm_eval or None,
        "eval.limit": args.limit,
    }
    settings = [f"{key}={_spelt(value)}" for key, value in given.items() if value is not None]
    args.overrides = ["recipe=finetune", "pipeline=[eval]", *settings, *args.overrides]
    return run.run(args)


def _spelt(value: Any) -> str:
    """In Hydra's grammar, where a file's name must not be read as a sweep or a reference."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'").replace("${", "\\${") + "'"
    return json.dumps(value)
