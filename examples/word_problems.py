"""Write train.jsonl and test.jsonl: one-step word problems, with no pair of numbers in both."""

import itertools
import json
import random
from pathlib import Path

NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "tickets")


def problem(a: int, b: int, chance: random.Random) -> dict[str, str]:
    start = f"{chance.choice(NAMES)} has {a} {chance.choice(THINGS)}"
    if a > b and chance.random() < 0.5:
        question, answer = f"{start} and loses {b}. How many are left?", a - b
    else:
        question, answer = f"{start} and gets {b} more. How many now?", a + b
    return {"prompt": f"Question: {question}\nAnswer:", "answer": str(answer)}


chance = random.Random(0)
pairs = list(itertools.product(range(2, 50), range(2, 10)))
chance.shuffle(pairs)
for name, part in (("test", pairs[:150]), ("train", pairs[150:])):
    lines = (json.dumps(problem(a, b, chance)) + "\n" for a, b in part)
    Path(f"{name}.jsonl").write_text("".join(lines))
