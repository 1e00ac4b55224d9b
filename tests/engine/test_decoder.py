import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tiny import SMOLLM, gradients, hub_gradients, llama
from trainworks.data.batch import Batch, Span
from trainworks.data.example import Example, Segment
from trainworks.errors import UserError
from trainworks.model import export as exporting
from trainworks.model.attention import TiledAttention, VarlenAttention, segment_attention
from trainworks.model.head import target_logprobs
from trainworks.model.weights import load_model
from trainworks.store.hub import resolve

CPU = torch.device("cpu")


def documents(*sequences):
    return Example(tuple(Segment.of(tokens, trained=True) for tokens in sequences))


def logits(model, example):
    batch = Batch([example])
    attend = segment_attention(batch.spans, CPU, torch.float32)
    return model.logits(model.hidden(batch.tokens, batch.positions, attend))


def pair_of_models(folder, **settings):
    theirs = llama(**settings)
    theirs.save_pretrained(folder)
    return load_model(folder), theirs


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 97, count).tolist()


@pytest.mark.hub
@torch.no_grad()
def test_smollm2_logits_match_transformers():
    folder = resolve(SMOLLM, weights=True)
    chat = [{"role": "user", "content": "Tom has 3 boxes of 14 pens. How many pens has he?"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor([ids])).logits[0]
    assert_close(logits(load_model(folder), documents(ids)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 1, "head_dim": 16},
        {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ],
)
def test_logits_match_transformers(tmp_path, settings):
    ours, theirs = pair_of_models(tmp_path, **settings)
    expected = theirs(torch.tensor([tokens(40)])).logits[0]
    assert_close(logits(ours, documents(tokens(40))), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lengths", [(3, 2), (300, 2), (3, 300)])
def test_packed_documents_do_not_see_each_other(tmp_path, lengths):
    model, _ = pair_of_models(tmp_path)
    first, second = tokens(lengths[0], 1), tokens(lengths[1], 2)
    packed = logits(model, documents(first, second))[len(first) :]
    assert_close(packed, logits(model, documents(second)), atol=1e-5, rtol=0)


def test_a_pack_restarts_positions_and_predicts_nothing_across_documents():
    batch = Batch([documents([10, 11, 12], [20, 21])])
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert (batch.sources.tolist(), batch.targets.tolist()) == ([0, 1, 3], [11, 12, 21])


@pytest.mark.parametrize("prompt_length", [6, 300])
def test_shared_prompts_give_the_gradients_of_separate_sequences(tmp_path, prompt_length):
    ours, theirs = pair_of_models(tmp_path)
    groups = [
        (tokens(prompt_length, seed), [tokens(n, seed + n) for n in (1, 7, 4)]) for seed in (10, 20)
    ]
    logprobs = ours(Batch([Example.group(*group) for group in groups]))
    expected = []
    for prompt, completions in groups:
        for completion in completions:
            scores = theirs(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            expected.append(-F.cross_entropy(scores, torch.tensor(completion), reduction="none"))
    weights = torch.linspace(-1, 1, len(logprobs)) / len(logprobs)
    for values in (logprobs, torch.cat(expected)):
        (values @ weights).backward()
    assert_close(logprobs, torch.cat(expected), atol=1e-4, rtol=0)
    assert_close(gradients(ours), hub_gradients(theirs), atol=1e-5, rtol=1e-4)


def plain_varlen(q, k, v, q_offsets, k_offsets, max_q, max_k):
    """What a variable-length flash kernel computes: causal, and aligned with the last key."""
    assert (q_offsets.diff().max(), k_offsets.diff().max()) == (max_q, max_k)
    keys, values = (x.repeat_interleave(2, 1).split(k_offsets.diff().tolist()) for x in (k, v))
    mixed = []
    for query, key, value in zip(q.split(q_offsets.diff().tolist()), keys, values, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query, key) / q.shape[-1] ** 0.5
        future = torch.ones(len(query), len(key)).triu(len(key) - len(query) + 1).bool()
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        mixed.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(mixed)


SPANS = [Span(0, 5, None), Span(5, 3, 0), Span(8, 9, 0), Span(17, 4, None)]


def test_the_flash_layout_expresses_the_same_attention():
    q, k, v = torch.randn(21, 4, 8), torch.randn(21, 2, 8), torch.randn(21, 2, 8)
    expected = TiledAttention(SPANS, CPU, torch.float32)(0, q, k, v)
    assert_close(VarlenAttention(SPANS, CPU, plain_varlen)(0, q, k, v), expected)


@pytest.mark.gpu
def test_flash_attention_matches_sdpa_forwards_and_backwards():
    cuda, results = torch.device("cuda"), []
    qkv = [
        torch.randn(21, heads, 64, device=cuda).bfloat16().requires_grad_() for heads in (4, 2, 2)
    ]
    for backend in (segment_attention, TiledAttention):
        mixed = backend(SPANS, cuda, torch.bfloat16)(0, *qkv)
        results.append([mixed, *torch.autograd.grad(mixed.float().square().sum(), qkv)])
    assert_close(*results, atol=0.1, rtol=0.05)


def test_the_chunked_head_matches_full_logits():
    torch.manual_seed(0)
    inputs = torch.randn(1300, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    targets, weights = torch.randint(50, (1300,)), torch.randn(1300) / 100
    ours = target_logprobs(*inputs, targets, 0.7)
    plain = -F.cross_entropy(F.linear(*inputs) / 0.7, targets, reduction="none")
    assert_close(ours, plain)
    assert_close(
        torch.autograd.grad(ours @ weights, inputs), torch.autograd.grad(plain @ weights, inputs)
    )


def test_scoring_uses_the_sampling_temperature():
    logprob = target_logprobs(
        torch.ones(1, 1), torch.tensor([[2.0], [0.0]]), torch.tensor([0]), 0.5
    )
    assert logprob.item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("file_bytes", [2**30, 20_000])
@pytest.mark.parametrize("tied", [False, True])
def test_an_export_loads_in_transformers_and_again_here(
    tmp_path, tiny, monkeypatch, tied, file_bytes
):
    monkeypatch.setattr(exporting, "FILE_BYTES", file_bytes)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    ours, theirs = pair_of_models(tmp_path / "in", tie_word_embeddings=tied, rope_parameters=rope)
    exporting.export(ours, tiny.tokenizer, tmp_path / "out")
    ids = torch.tensor([tokens(30)])
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(reloaded(ids).logits, theirs(ids).logits, atol=0, rtol=0)
    assert_close(load_model(tmp_path / "out").state_dict(), ours.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"rope_parameters": {"rope_type": "novel"}}, "novel"),
        ({"hidden_act": "sine"}, "hidden_act"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused_by_name(tmp_path, change, named):
    llama().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=named):
        load_model(tmp_path)
