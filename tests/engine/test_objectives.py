import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tiny import gradients, hub_gradients, train
from trainworks.data.example import Example
from trainworks.data.shards import Shard
from trainworks.model.weights import load_weights
from trainworks.objectives.grpo import advantages
from trainworks.parallel.world import World
from trainworks.train.loop import Trainer


def backward(trainer, examples):
    """The loss of one step over `examples`, leaving its gradients on the model."""
    count = sum(map(trainer.objective.count, examples))
    return trainer.objective.accumulate(examples, count)[0].item() / count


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
        by_token = torch.tensor(group.values["advantages"]).split(list(map(len, completions)))
        for completion, advantage in zip(completions, by_token, strict=True):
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


def test_a_group_holds_its_prompt_once():
    assert Example.group([1, 2, 3], [[4], [5, 6]]).size == 6
