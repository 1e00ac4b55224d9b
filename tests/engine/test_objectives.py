import json
import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tiny import SHARED, gradients, hub_gradients, llama, train
from trainworks.data.example import Example
from trainworks.data.shards import Shard
from trainworks.generate.sampler import Sampler
from trainworks.model.weights import load_model, load_weights
from trainworks.objectives.answers import exact_match
from trainworks.objectives.grpo import advantages
from trainworks.objectives.rewards import math_reward
from trainworks.parallel.world import World
from trainworks.train.loop import Trainer
from trainworks.train.step import accumulate


def backward(trainer, examples):
    """The loss of one step over `examples`, leaving its gradients on the model."""
    count = sum(map(trainer.objective.count, examples))
    batches = trainer.policy.micro_batches(examples)
    return accumulate(trainer.policy, trainer.objective, batches, count)[0].item() / count


def moved_away(tiny, trainer, folder):
    """Give the policy other weights than its reference. Returns them as a transformers model."""
    theirs = AutoModelForCausalLM.from_pretrained(tiny.model)
    torch.manual_seed(1)
    for parameter in theirs.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    theirs.save_pretrained(folder)
    load_weights(trainer.policy.model, folder)
    return theirs


@pytest.mark.parametrize("budget", [1, 4096])
def test_sft_loss_and_gradients_match_transformers(tiny, tmp_path, budget):
    trainer = Trainer(tiny.run("sft", tmp_path, {"micro_batch_tokens": budget}), World())
    loss = backward(trainer, [trainer.read(row) for row in range(10)])

    tokenizer, ids, labels = AutoTokenizer.from_pretrained(tiny.model), [], []
    for row in tiny.rows["sft"]:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + "<|im_end|>", add_special_tokens=False).input_ids
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    theirs = AutoModelForCausalLM.from_pretrained(tiny.model)
    expected = theirs(pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_close(gradients(trainer.policy.model), hub_gradients(theirs), atol=1e-5, rtol=1e-4)


def test_dpo_loss_and_gradients_match_trl(tiny, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    trainer = Trainer(tiny.run("dpo", tmp_path, beta=0.3, batch_size=10), World())
    theirs = moved_away(tiny, trainer, tmp_path / "moved")
    loss = backward(trainer, [trainer.read(row) for row in range(10)])

    # Text in place of messages: TRL would also train the newline after the end of a turn.
    rows = [
        {
            "prompt": f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n",
            **{side: row[side] + "<|im_end|>" for side in ("chosen", "rejected")},
        }
        for row in tiny.rows["dpo"]
    ]
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trl = DPOTrainer(
        theirs,
        AutoModelForCausalLM.from_pretrained(tiny.model),
        DPOConfig(str(tmp_path / "trl"), beta=0.3, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(tiny.model, eos_token="<|im_end|>"),
    )
    expected = trl.compute_loss(trl.model, trl.data_collator(list(trl.train_dataset)))
    expected.backward()
    assert abs(loss - math.log(2)) > 0.01
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_close(gradients(trainer.policy.model), hub_gradients(theirs), atol=1e-5, rtol=1e-4)


def test_dpo_starts_at_ln_2(tiny, tmp_path):
    assert train(tiny.run("dpo", tmp_path))[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_grpo_gradients_match_its_formula_on_separate_sequences(tiny, tmp_path):
    trainer = Trainer(tiny.run("grpo", tmp_path, temperature=0.8, beta=0.2), World())
    theirs = moved_away(tiny, trainer, tmp_path / "moved")
    reference = AutoModelForCausalLM.from_pretrained(tiny.model).requires_grad_(False)
    rows = [Shard(tiny.root / "grpo" / "train")[row] for row in range(6)]
    groups, _ = trainer.objective.collect(rows, [(row,) for row in range(6)])
    assert any(group.values["advantages"].any() for group in groups)
    backward(trainer, groups)

    losses = []
    for group in groups:
        prompt, *completions = (torch.tensor(segment.tokens) for segment in group.segments)
        for completion, advantage in zip(completions, group.values["advantages"][1:], strict=True):
            ids = torch.cat([prompt, completion])[None]
            policy, fixed = (
                (model(ids).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)[
                    range(len(completion)), completion
                ]
                for model in (theirs, reference)
            )
            losses.append(-advantage * policy + 0.2 * ((fixed - policy).exp() - fixed + policy - 1))
    torch.cat(losses).mean().backward()
    assert_close(gradients(trainer.policy.model), hub_gradients(theirs), atol=1e-5, rtol=1e-4)


def test_equal_rewards_give_exactly_zero_advantages():
    assert not advantages(np.full(8, 0.7)).any()
    assert 2 < abs(advantages(np.array([0.7] * 7 + [0.0]))).max() < 3


@pytest.fixture
def models(tmp_path):
    theirs = llama()
    theirs.save_pretrained(tmp_path)
    return load_model(tmp_path), theirs


PROMPTS = [[5, 6, 7], [9], [30, 31, 32, 33, 34, 35, 36], [80, 3]]


def test_greedy_completions_match_transformers_and_end_on_any_stop_token(models):
    ours, theirs = models
    stops = list(range(40, 50))
    groups = Sampler(stops, 20, group=2).complete(ours, PROMPTS, [(0,)] * 4)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, eos_token_id=stops)
        assert group == [ids[0, len(prompt) :].tolist()] * 2
    assert len({len(group[0]) for group in groups}) > 1


def test_samples_do_not_depend_on_batching(models):
    seeds = [(7, index) for index in range(4)]
    alone, together = (
        Sampler(range(5), 16, 3, 1.0, batch).complete(models[0], PROMPTS, seeds) for batch in (1, 4)
    )
    assert alone == together
    assert len({tuple(completion) for completion in alone[0]}) == 3


def test_samples_follow_the_tempered_distribution(models):
    ours, theirs = models
    (group,) = Sampler([], 1, 20000, 0.5).complete(ours, PROMPTS[:1], [(0,)])
    expected = (theirs(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.5).softmax(-1)
    seen = torch.tensor(group).flatten().bincount(minlength=97) / 20000
    assert_close(seen, expected.detach(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        ("#### 1250" + "x" * 400, "1250", 1),
        ("#### 1250 " + "and so on " * 40, "Some working.\n#### 1,250", 1),
        (r"so \boxed{1,250}.", 1250, 1),
        ("#### 125", "1250", 0),
        ("unsure", "1250", None),
        ("It costs 3 + 2, so the answer is $5.00.", "5", 1),
        ("From 8-3 she keeps 5 apples", "5", 1),
        ("The result: -5", "5", 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        ("#### 2x", "2", 0),
        ("#### 1/0", "1", 0),
    ],
)
def test_the_math_reward_reads_final_answers(completion, gold, reward):
    assert math_reward(completion, {"answer": gold}) == reward


def test_exact_match_compares_words_when_the_gold_is_no_number():
    assert exact_match(" Paris.", "paris") and exact_match("Hm. The answer is Paris", "Paris")
    assert not exact_match("Not Paris", "Paris")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the GSM8K files")
def test_the_math_reward_agrees_with_the_gsm8k_authors_labels():
    rows = map(json.loads, (SHARED / "gsm8k" / "graded_solutions.jsonl").read_text().splitlines())
    assert [r for r in rows if bool(math_reward(r["solution"], r)) != r["is_correct"]] == []


def test_a_group_holds_its_prompt_once():
    assert Example.group([1, 2, 3], [[4], [5, 6]]).size == 6
