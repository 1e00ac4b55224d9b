"""A few layers of real models on hundreds of ranks. The benchmark traces them whole."""

import functools
import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sharding.py"))
LLAMA = BENCHMARK["preset"]("llama3-70b").with_layers([0, 1])
STEP = BENCHMARK["preset"]("step3.5-flash").with_layers([0, 3])
traced = functools.cache(BENCHMARK["traced"])


@pytest.mark.parametrize(
    ("spec", "layout", "shards"),
    [
        (LLAMA, {"dp": 256}, 256),
        (LLAMA, {"dp": 256, "replicas": 32}, 8),
        (LLAMA, {"dp": 256, "sharding": "ddp"}, 1),
        (LLAMA, {"dp": 16, "tp": 8, "cp": 2}, 256),
        (LLAMA, {"dp": 16, "tp": 8, "pp": 2}, 256),
        (STEP, {"dp": 256, "ep": 32}, 256),
    ],
)
def test_a_rank_holds_its_share_of_the_weights_and_moments(spec, layout, shards):
    found = traced(spec, **layout)
    assert found.state == pytest.approx(12 * found.parameters / shards, rel=0.01)


def test_each_zero_stage_keeps_less_whole():
    """Measured as what one more block adds to the peak, in bytes for each of its parameters."""
    for sharding, expected in {"zero1": 6, "zero2": 2, "zero3": 0}.items():
        few, more = (
            traced(LLAMA.with_layers([0] * layers), 2, dp=256, sharding=sharding)
            for layers in (3, 4)
        )
        added = (more.peak - few.peak) / (more.parameters - few.parameters)
        assert added == pytest.approx(expected, abs=0.2), sharding


def test_tensor_and_expert_parallelism_gather_less():
    assert traced(LLAMA, dp=16, tp=8, cp=2).peak < traced(LLAMA, dp=256).peak / 6
    assert traced(STEP, dp=256, ep=32).peak < traced(STEP, dp=256).peak / 3


def test_each_kind_of_recomputation_keeps_less():
    deep = LLAMA.with_layers([0] * 3)
    none, selective, full = (
        traced(deep, recompute=kind, dp=32, tp=8).activations
        for kind in ("none", "selective", "full")
    )
    assert selective < 0.9 * none and full < 0.2 * selective
