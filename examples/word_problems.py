"""Write train.jsonl and test.jsonl: questions that ask for one of three counts in a sentence."""

import json
import random
from pathlib import Path

NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
# No thing is in both files.
THINGS = {
    "train": ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "tickets"),
    "test": ("cards", "cups", "hats", "keys", "maps", "nails", "socks", "toys"),
}


def problem(things: list[str], chance: random.Random) -> dict[str, str]:
    counts, asked = chance.sample(range(2, 100), 3), chance.randrange(3)
    a, b, c = (f"{count} {thing}" for count, thing in zip(counts, things, strict=True))
    question = f"{chance.choice(NAMES)} has {a}, {b} and {c}. How many {things[asked]}?"
    return {"prompt": f"{question}\nAnswer:", "answer": str(counts[asked])}


chance = random.Random(0)
for name, size in (("train", 120), ("test", 100)):
    rows = (problem(chance.sample(THINGS[name], 3), chance) for _ in range(size))
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
