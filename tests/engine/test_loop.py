import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tiny import CONFIGS, train, train_on_ranks, weights
from trainworks.config.model import ModelSpec
from trainworks.data.shards import Shard
from trainworks.errors import Interrupted
from trainworks.parallel.world import World
from trainworks.train.loop import Trainer
from trainworks.train.metrics import TIMINGS, read_metrics

SCRATCH = ModelSpec(vocab_size=291, layers=2, hidden_size=16, mlp_size=24, heads=2, kv_heads=1)
# Rounding can move a draw to the next token, and few candidates make that rare. Rewards must
# differ in every step, or the gradient is only rounding, which Adam magnifies.
SAMPLING = {"top_k": 4, "rewards": [{"name": "keyword", "options": {"words": list("aeiot123")}}]}


def make(tiny, stage, folder, plan=None, **settings):
    # With 10 rows, batches of 3 end an epoch on one row, which leaves a second rank none.
    start = SCRATCH if stage == "pretrain" else None
    defaults = {"steps": 5, "batch_size": 3} | (SAMPLING if stage == "grpo" else {})
    return tiny.run(stage, folder, plan, start, **defaults | settings)


def curve(run):
    lines = read_metrics(run.out / "metrics.jsonl")
    return [{k: v for k, v in line.items() if k not in TIMINGS} for line in lines]


def assert_same_training(run, expected, tolerance):
    for ours, theirs in zip(curve(run), curve(expected), strict=True):
        ours.pop("reward_accuracy", None), theirs.pop("reward_accuracy", None)  # signs of ~0
        assert ours == pytest.approx(theirs, abs=tolerance, rel=tolerance)
    assert_close(weights(run.out), weights(expected.out), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def straight(tiny, tmp_path_factory):
    runs = {stage: make(tiny, stage, tmp_path_factory.mktemp(stage)) for stage in CONFIGS}
    for run in runs.values():
        assert min(line["grad_norm"] for line in train(run)) > 0.01
    return runs


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    plan = {"micro_batch_tokens": 1, "parallel": {"dp": 2}}
    runs = {
        (stage, way): make(tiny, stage, tmp_path_factory.mktemp(stage), plan)
        for stage in CONFIGS
        for way in ("straight", "resumed", "stopped", "grown")
    }
    for stage in CONFIGS:
        with pytest.raises(Interrupted):
            train(make(tiny, stage, runs[stage, "grown"].work.parent), stop_after=2)
    first = [(run, 2 if way in ("resumed", "stopped") else None) for (_, way), run in runs.items()]
    train_on_ranks(2, *first, *((runs[stage, "resumed"], None) for stage in CONFIGS))
    return runs


@pytest.mark.parametrize("stage", CONFIGS)
def test_micro_batches_change_nothing_beyond_rounding(tiny, tmp_path, straight, stage):
    run = make(tiny, stage, tmp_path, {"micro_batch_tokens": 1, "rollout_prompts": 1})
    train(run)
    assert_same_training(run, straight[stage], 1e-5)


@pytest.mark.parametrize("stage", CONFIGS)
def test_two_ranks_change_nothing_beyond_rounding(on_two_ranks, straight, stage):
    assert_same_training(on_two_ranks[stage, "straight"], straight[stage], 1e-5)


@pytest.mark.parametrize("stage", CONFIGS)
def test_a_resumed_run_ends_with_the_same_bits(tiny, tmp_path, straight, on_two_ranks, stage):
    run = make(tiny, stage, tmp_path)
    with pytest.raises(Interrupted):
        train(run, stop_after=3)
    train(run)
    assert_same_training(run, straight[stage], 0)
    assert_same_training(on_two_ranks[stage, "resumed"], on_two_ranks[stage, "straight"], 0)


@pytest.mark.parametrize("stage", CONFIGS)
def test_a_checkpoint_resumes_on_another_number_of_ranks(tiny, straight, on_two_ranks, stage):
    shrunk = make(tiny, stage, on_two_ranks[stage, "stopped"].work.parent)
    before = read_metrics(shrunk.work / "metrics.jsonl")
    assert len(before) == 2 and train(shrunk)[:2] == before
    assert_same_training(shrunk, straight[stage], 1e-5)
    assert_same_training(on_two_ranks[stage, "grown"], straight[stage], 1e-5)


def test_steps_match_a_plain_loop_over_transformers(tiny, tmp_path):
    optimizer = {"lr": 1e-2, "weight_decay": 0.3, "clip": 0.5, "eps": 1e-4}
    run = tiny.run("sft", tmp_path, batch_size=1, shuffle=False, optimizer=optimizer)
    lines = train(run)
    model = AutoModelForCausalLM.from_pretrained(tiny.model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.3), (1, 0.0))
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-4)
    for row, line in enumerate(lines):
        (segment,) = Shard(run.data / "train")[row].segments
        ids = torch.tensor(segment.tokens).long()[None]
        loss = model(ids, labels=ids.masked_fill(~torch.tensor(segment.trained), -100)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in adam.param_groups:
            group["lr"] = line["lr"]
        adam.step(), adam.zero_grad()
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-5
        )
        assert line["tokens"] == ids.numel() and line["step"] == row + 1
    assert_close(weights(run.out), dict(model.state_dict()), atol=1e-5, rtol=0)


def test_bf16_keeps_master_weights_that_small_updates_move(tiny, tmp_path, straight):
    run = make(tiny, "sft", tmp_path, {"precision": "bf16"}, optimizer={"lr": 1e-5})
    loss = train(run)[0]["loss"]
    assert 0 < abs(loss - curve(straight["sft"])[0]["loss"]) < 0.05
    start = AutoModelForCausalLM.from_pretrained(tiny.model).model.norm.weight
    assert 0 < (weights(run.out)["model.norm.weight"] - start).abs().max() < 1e-4


def test_the_engine_trains_with_torch_numpy_and_safetensors_alone(tiny, tmp_path):
    run = make(tiny, "dpo", tmp_path)
    run.save(tmp_path / "run.json")
    absent = "transformers tokenizers hydra omegaconf prefect mlflow dvc datasets pyarrow rich"
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        "runpy.run_module('trainworks.train', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "run.json"], check=True)
    assert len(curve(run)) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo", "grpo"])
def test_bf16_training_on_cuda_follows_the_cpu(tiny, tmp_path, straight, stage):
    run = make(tiny, stage, tmp_path, {"device": "cuda", "precision": "bf16"})
    Trainer(run, World(device=torch.device("cuda"))).train()
    assert curve(run)[0]["loss"] == pytest.approx(curve(straight[stage])[0]["loss"], abs=0.15)
