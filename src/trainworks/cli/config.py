"""`trainworks config`: show the resolved settings, and check them."""

import argparse
import json
from typing import Any

from trainworks.errors import ConfigError, suggestion


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("config", help="show and check the resolved settings")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY|OVERRIDE", help="a subtree to show, and key=value"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of YAML")
    parser.set_defaults(handler=show)


def show(args: argparse.Namespace) -> int:
    from trainworks.config.compose import compose, to_yaml
    from trainworks.config.section import plain

    overrides, key = list(args.overrides), ""
    if overrides and "=" not in overrides[0] and not overrides[0].startswith("~"):
        key = overrides.pop(0)
    tree, walked = plain(compose(overrides)), ""
    for part in filter(None, key.split(".")):
        if not isinstance(tree, dict) or part not in tree:
            known = [walked + name for name in tree] if isinstance(tree, dict) else []
            raise ConfigError(key, f"there is no such setting.{suggestion(walked + part, known)}")
        tree, walked = tree[part], f"{walked}{part}."
    if args.json:
        print(json.dumps(tree))
    elif isinstance(tree, dict | list):
        print(to_yaml(tree), end="")
    else:
        print(tree if isinstance(tree, str) else json.dumps(tree))
    return 0
