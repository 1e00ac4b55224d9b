"""How long a fully reused pipeline takes to answer, against importing torch and Prefect.

    python benchmarks/reuse.py [OVERRIDE ...]

Run it in a folder where that pipeline has been run; if it hasn't, it is run first.
"""

import json
import statistics
import subprocess
import sys
import time

ROUNDS = 5
RUN = [sys.executable, "-m", "trainworks", "run", "--json", *sys.argv[1:]]
IMPORT = [sys.executable, "-c", "import torch, prefect"]


def timed(command: list[str]) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return time.perf_counter() - started, done.stdout


def main() -> None:
    timed(RUN), timed(IMPORT)
    rounds = []
    for _ in range(ROUNDS):
        seconds, output = timed(RUN)
        if not all(stage["cached"] for stage in json.loads(output)["stages"].values()):
            raise SystemExit("A stage ran again, so this is not a reused pipeline.")
        rounds.append((seconds, timed(IMPORT)[0]))
    ratios = [run / imports for run, imports in rounds]
    run, imports = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"reused pipeline {run:.2f} s, imports {imports:.2f} s")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
