"""The decoder's operators. tests/models compares whole models with transformers."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from trainworks.config.model import ModelSpec
from trainworks.data.batch import Batch, Span
from trainworks.data.example import Example, Segment
from trainworks.model.attention import Rule, TiledAttention, VarlenAttention, segment_attention
from trainworks.model.blockwise import Blocks
from trainworks.model.head import Head, summed_logprobs, target_terms
from trainworks.model.mlp import GatedMlp
from trainworks.model.norms import OffsetRmsNorm, RmsNorm

CPU = torch.device("cpu")


def test_a_pack_restarts_positions_and_predicts_nothing_across_documents():
    batch = Batch([Example(tuple(Segment.of(t, trained=True) for t in ([10, 11, 12], [20, 21])))])
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert (batch.sources.tolist(), batch.targets.tolist()) == ([0, 1, 3], [11, 12, 21])


def plain_varlen(q, k, v, q_offsets, k_offsets, max_q, max_k, rule):
    """What a variable-length flash kernel computes: causal, and aligned with the last key."""
    assert (q_offsets.diff().max(), k_offsets.diff().max()) == (max_q, max_k)
    keys, values = (x.repeat_interleave(2, 1).split(k_offsets.diff().tolist()) for x in (k, v))
    mixed = []
    for query, key, value in zip(q.split(q_offsets.diff().tolist()), keys, values, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query, key) / q.shape[-1] ** 0.5
        scores = (scores / rule.cap).tanh() * rule.cap if rule.cap else scores
        behind = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
        unseen = (behind < 0) | (behind >= (rule.window or len(key)))
        weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
        mixed.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(mixed)


SPANS = [Span(0, 5, None), Span(5, 3, 0), Span(8, 9, 0), Span(17, 4, None)]
LONG = [Span(0, 600, None), Span(600, 3, 0), Span(603, 530, 0), Span(1133, 4, None)]


@pytest.mark.parametrize("rule", [Rule(), Rule(window=4), Rule(cap=1.5), Rule(550, 1.5)])
@pytest.mark.parametrize("spans", [SPANS, LONG])
def test_the_flash_layout_expresses_the_same_attention(spans, rule):
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(span.length for span in spans), heads, 8) for heads in (4, 2, 2))
    expected = TiledAttention(spans, CPU, torch.float32)(0, q, k, v, rule)
    assert_close(VarlenAttention(spans, CPU, plain_varlen)(0, q, k, v, rule), expected)


@pytest.mark.parametrize("seed", range(8))
def test_blockwise_attention_matches_the_formula_forwards_and_backwards(seed):
    chance, examples = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(chance.randint(1, 6)):
        most = chance.choice([3, 40, 300])
        replies = [[0] * chance.randint(0, most) for _ in range(chance.randint(0, 3))]
        examples.append(Example.group([0] * chance.randint(1, most), replies))
    batch = Batch(examples)
    qkv = [torch.randn(len(batch.tokens), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    ours = Blocks(batch.spans, CPU)(*qkv)
    plain = VarlenAttention(batch.spans, CPU, plain_varlen)(0, *qkv, Rule())
    assert_close(ours, plain)
    above = torch.randn_like(plain)
    assert_close(torch.autograd.grad(ours, qkv, above), torch.autograd.grad(plain, qkv, above))


@pytest.mark.parametrize("rule", [Rule(), Rule(4), Rule(1129), Rule(1130), Rule(cap=1.5)])
def test_the_cpu_back_end_follows_windows_and_caps(rule):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1137, heads, 8) for heads in (4, 2, 2))
    expected = VarlenAttention(LONG, CPU, plain_varlen)(0, q, k, v, rule)
    assert_close(segment_attention(LONG, CPU, torch.float32)(0, q, k, v, rule), expected)


def kept_for_backward(function):
    """The result, and the elements of the tensors that autograd holds for it."""
    kept = {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return function(), sum(kept.values())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: RmsNorm(16, 1e-5), (50, 16)),
        (lambda: OffsetRmsNorm(16, 1e-5), (50, 3, 16)),
        (lambda: RmsNorm(16, 1e-5).requires_grad_(False), (50, 16)),
        (lambda: GatedMlp(ModelSpec(hidden_size=16, activation="silu"), 24), (50, 16)),
    ],
)
def test_norms_and_swiglu_match_their_plain_forms_and_keep_no_more(make, shape):
    torch.manual_seed(0)
    module, x, above = make(), (torch.randn(shape) + 2).requires_grad_(), torch.randn(shape) + 1
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    inputs, found, sizes = [x, *(p for p in module.parameters() if p.requires_grad)], [], []
    for module.fast in (True, False):
        result, size = kept_for_backward(lambda: module(x))
        found.append([result, *torch.autograd.grad(result, inputs, above)])
        sizes.append(size)
    assert_close(*found, atol=1e-5, rtol=1e-5)
    assert sizes[0] <= sizes[1] - x.numel() * len(inputs[1:2])


def test_a_prompts_keys_are_kept_once_for_all_of_its_children():
    spans = Batch([Example.group([0] * 200, [[0] * 10] * 30)]).spans
    qkv = [torch.randn(500, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    attend = segment_attention(spans, CPU, torch.float32)
    assert kept_for_backward(lambda: attend(0, *qkv, Rule()))[1] == sum(x.numel() for x in qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [Rule(), Rule(window=4), Rule(cap=1.5)])
def test_flash_attention_matches_sdpa_forwards_and_backwards(rule):
    cuda, results = torch.device("cuda"), []
    qkv = [
        torch.randn(21, heads, 64, device=cuda).bfloat16().requires_grad_() for heads in (4, 2, 2)
    ]
    for backend in (segment_attention, TiledAttention):
        mixed = backend(SPANS, cuda, torch.bfloat16)(0, *qkv, rule)
        results.append([mixed, *torch.autograd.grad(mixed.float().square().sum(), qkv)])
    assert_close(*results, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("cap", [None, 4.0])
def test_the_chunked_head_matches_full_logits(cap):
    torch.manual_seed(0)
    inputs = [torch.randn(s, requires_grad=True) for s in ((1300, 16), (50, 16), (50,), (2, 16))]
    (hidden, weight, bias, rows), ids = inputs, torch.tensor([3, 40])
    targets, weights = torch.randint(50, (1300,)), torch.randn(1300) / 100
    head = Head(weight, bias, rows, ids, cap)
    picked, normalizers, entropy = target_terms(hidden, head, targets, 0.7, entropy=True)
    ours = picked - normalizers
    logits = F.linear(hidden, weight.index_add(0, ids, rows), bias)
    logits = ((logits / cap).tanh() * cap if cap else logits) / 0.7
    plain = -F.cross_entropy(logits, targets, reduction="none")
    assert_close(ours, plain, atol=2e-5, rtol=1e-5)
    assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy())
    expected = torch.autograd.grad(plain @ weights, inputs, retain_graph=True)
    assert_close(torch.autograd.grad(ours @ weights, inputs), expected)
    # Without entropies the last chunk is kept, for the first backward pass to use up.
    picked, normalizers, _ = target_terms(hidden, head, targets, 0.7)
    for _ in range(2):
        found = torch.autograd.grad((picked - normalizers) @ weights, inputs, retain_graph=True)
        assert_close(found, expected)
    mean = summed_logprobs(hidden, head, targets, 0.7)[0] / 1300
    assert_close(mean, plain.mean())
    assert_close(torch.autograd.grad(mean, inputs), torch.autograd.grad(plain.mean(), inputs))


def test_scoring_uses_the_sampling_temperature():
    head = Head(torch.tensor([[2.0], [0.0]]))
    picked, normalizer, _ = target_terms(torch.ones(1, 1), head, torch.tensor([0]), 0.5)
    assert (picked - normalizer).item() == pytest.approx(-0.01815, abs=1e-5)
