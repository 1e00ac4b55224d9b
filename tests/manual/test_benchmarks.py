"""The speed benchmarks run, on toy models, and find that both sides did the same work."""

import subprocess
import sys
from pathlib import Path

import pytest

from tiny import SHARED

ROOT = Path(__file__).parents[2]


def table(*words):
    call = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(call, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]


def test_the_gpu_benchmark_agrees_with_transformers_on_a_cpu():
    rows = table("benchmarks.gpu", "--tiny", "--steps", 2)
    assert [len(row) for row in rows] == [8] * 7


@pytest.mark.skipif(not SHARED.exists(), reason="needs GSM8K")
def test_the_cpu_benchmark_agrees_with_trl(tiny):
    rows = table("benchmarks.speed", SHARED, "--model", tiny.model, "--steps", 1, "--only", "sft")
    assert [row[:2] for row in rows] == [["| SFT", "TRL"]]


def test_sides_that_disagree_stop_the_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.speed.tables import difference
    from benchmarks.speed.turns import Step

    assert difference([Step(1, [2.001], 0, 0)], [Step(1, [2], 0, 0)], "") == pytest.approx(5e-4)
    for values in ([2.01], [float("nan")], [2, 2]):
        with pytest.raises(SystemExit, match="SFT did other work"):
            difference([Step(1, values, 0, 0)], [Step(1, [2], 0, 0)], "SFT")
