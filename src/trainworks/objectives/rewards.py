"""Rewards. Each scores a completion against its row, or gives None if it finds nothing to score."""

from collections.abc import Callable, Mapping
from typing import Any

from trainworks.errors import UserError
from trainworks.objectives.answers import as_number, final_answer, gold_answer

Reward = Callable[[str, Mapping[str, Any]], float | None]


def math_reward(completion: str, row: Mapping[str, Any]) -> float | None:
    """1 if the completion's final answer equals the row's `answer`, and 0 if it doesn't."""
    if row.get("answer") is None:
        raise UserError("The math reward needs an answer column in every row of grpo.data.")
    gold, found = gold_answer(row["answer"]), final_answer(completion)
    if found is None:
        return None
    expected, given = as_number(gold), as_number(found)
    if expected is not None and given is not None:
        return float(expected == given)
    # Only expressions need math-verify, which takes seconds to import.
    from math_verify import parse, verify

    parsed = parse(found if "$" in found else f"${found}$")
    return float(verify(parse(gold if "$" in gold else f"${gold}$"), parsed)) if parsed else None


REWARDS: dict[str, Reward] = {"math": math_reward}
