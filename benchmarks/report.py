"""Markdown tables, a row at a time."""

from collections.abc import Sequence
from statistics import median


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the least and the most."""
    middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({least} to {most})"
