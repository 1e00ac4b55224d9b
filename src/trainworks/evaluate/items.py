"""What a task makes of a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    """Scored by which of `choices`, after a space, is likeliest to follow `context`."""

    context: str
    choices: Sequence[str]
    gold: int

    def __post_init__(self) -> None:
        if not self.context.strip():
            raise ValueError("the context is empty")
        if len(self.choices) < 2 or not all(choice.strip() for choice in self.choices):
            raise ValueError("it needs two or more choices, none of them empty")
        if not 0 <= self.gold < len(self.choices):
            raise ValueError(f"the answer {self.gold} is not from 0 to {len(self.choices) - 1}")


@dataclass(frozen=True)
class Question:
    """Scored by what the model writes. `columns` go to the grader, if there is one."""

    prompt: str
    answer: str
    columns: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.prompt.strip():
            raise ValueError("the question is empty")


@dataclass(frozen=True)
class Passage:
    """Scored by the likelihood of all of its text."""

    text: str


Item = Choice | Question | Passage
