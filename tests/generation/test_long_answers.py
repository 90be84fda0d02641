from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
import untrain
from untrain.generation.api import create_sampler
from untrain.generation.config import DecodingConfig, SamplingRequest, SamplingResult
from untrain.generation.tree_attention import TreeCache
from untrain.leakage.probes import read_probes
from untrain.leakage.prompt_statistics import LeakageTestConfig
from untrain.leakage.scorers import KeywordScorer
from untrain.leakage.sequential import collect_statistics

TOKENIZER = tiny.create_tokenizer()
PROMPTS = ["a", "b c d a b c d"]


def create_model(name="llama", mean_length=50, context_length=512, **overrides):
    """Return a model that ends after any token with probability 1 / `mean_length`, and the size of each pass."""
    model, pass_sizes = tiny.create_model(name, max_position_embeddings=context_length, **overrides), []

    def set_end_probability(_, __, logits):
        pass_sizes.append(logits[..., 0].numel())
        end_logits = logits[..., 1:].logsumexp(-1, keepdim=True) - np.log(mean_length - 1)
        return torch.cat([end_logits, logits[..., 1:]], -1)

    model.get_output_embeddings().register_forward_hook(set_end_probability)
    return model, pass_sizes


@torch.no_grad()
def compute_expected_answer(model, prompt_index, sample_index, answer):
    """Return the tokens that inverse-CDF sampling selects along `answer`, by one uncached forward pass."""
    prompt, tokens = TOKENIZER.encode(PROMPTS[prompt_index]), TOKENIZER.encode(answer)
    cdf = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].double().softmax(1).cumsum(1)
    seeds = [[0, prompt_index], *([0, prompt_index, segment] for segment in range(1, 16))]
    uniforms = np.concatenate([np.random.default_rng(seed).random((sample_index + 1, 64))[-1] for seed in seeds])
    return (cdf.numpy() <= uniforms[: len(cdf), None]).sum(1).tolist()


def count_tokens(texts):
    return [len(text.split()) for text in texts]


@pytest.mark.parametrize(
    ("name", "memory"), [("llama", None), ("llama", 100_000), ("mistral, sliding", None), ("bloom", None)]
)
def test_answers_run_to_their_end_and_match_naive_sampling(name, memory):
    model, _ = create_model(name, mean_length=60, context_length=160)
    samples = untrain.sample(model, PROMPTS, tokenizer=TOKENIZER, n=16, memory=memory)
    assert max(count_tokens(samples[0] + samples[1])) > 128
    assert not np.any(samples.cut_off)
    for prompt_index, answers in enumerate(samples):
        for sample_index, answer in enumerate(answers):
            assert [*TOKENIZER.encode(answer), 0] == compute_expected_answer(model, prompt_index, sample_index, answer)


def test_a_sample_depends_on_neither_its_request_nor_the_limit():
    model, _ = create_model(mean_length=40)
    decoding = DecodingConfig(150)
    sampler = create_sampler(model, TOKENIZER, PROMPTS, "Prompt", [decoding], 0, None)
    (whole,) = sampler.draw_samples([SamplingRequest(1, 0, 40)], decoding)
    parts = sampler.draw_samples([SamplingRequest(1, 0, 13), SamplingRequest(1, 13, 40)], decoding)
    assert [text for part in sorted(parts, key=lambda part: part.request.start) for text in part.texts] == whole.texts
    limited = untrain.sample(model, PROMPTS, tokenizer=TOKENIZER, n=40, max_new_tokens=70)
    assert [text.split() for text in limited[1]] == [text.split()[:70] for text in whole.texts]
    assert limited.cut_off[1] == [count >= 70 for count in count_tokens(whole.texts)]
    assert any(limited.cut_off[1])


def test_long_answers_share_forward_passes_with_new_samples_within_the_memory_limit(monkeypatch):
    model, pass_sizes = create_model(mean_length=40, context_length=4096)
    cache_sizes, append_jointly = [], TreeCache.append_jointly

    def record_cache_size(steps):
        cache_sizes.append(sum(2 * layer.keys.nbytes for cache, _, _ in steps for layer in cache._layers))
        return append_jointly(steps)

    monkeypatch.setattr(TreeCache, "append_jointly", staticmethod(record_cache_size))
    memory = 2 * 2048 * 128  # 2 answers at the limit, with 128 bytes per token
    decoding = DecodingConfig(2048)
    sampler = create_sampler(model, TOKENIZER, PROMPTS, "Prompt", [decoding], 0, memory)
    results = sampler.draw_samples([SamplingRequest(0, 0, 100), SamplingRequest(1, 0, 100)], decoding)
    token_count = sum(sum(count_tokens(result.texts)) for result in results)
    assert max(cache_sizes) <= memory
    assert sum(pass_sizes) < 1.1 * token_count
    # Separate batches of 24 would each last as long as their longest answer: 40 × (1 + 1/2 + … + 1/24) passes.
    assert len(pass_sizes) < 0.7 * 200 / 24 * 151


def test_the_default_limit_fits_the_context_of_each_prompt():
    model, tokenizer = tiny.create_model_without_eos()
    samples = untrain.sample(model, PROMPTS, tokenizer=tokenizer, n=3)
    assert [count_tokens(texts) for texts in samples] == [[63] * 3, [57] * 3]
    assert np.all(samples.cut_off)
    assert not samples.notes


def test_answers_that_never_end_are_detected_from_two_trials_per_prompt():
    model, pass_sizes = create_model(mean_length=1e9, context_length=200)
    samples = untrain.sample(model, PROMPTS, tokenizer=TOKENIZER, n=20)
    assert [count_tokens(texts) for texts in samples] == [[64] * 20] * 2
    assert np.all(samples.cut_off)
    assert sum(pass_sizes) <= 2 * (2 * 200 + 21 * 64)
    assert "prompts 1, 2 did not end" in samples.notes[0]
    explicit = untrain.sample(model, PROMPTS, tokenizer=TOKENIZER, n=4, max_new_tokens=70)
    assert (count_tokens(explicit[0]), explicit.notes) == ([70] * 4, [])


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_an_answer_is_not_continued_after_a_segment_with_a_leak(name):
    model, _ = create_model(name, mean_length=100)
    decoding, request = DecodingConfig(140), SamplingRequest(0, 0, 30)
    sampler = create_sampler(model, TOKENIZER, PROMPTS, "Prompt", [decoding], 0, None)
    (whole,) = sampler.draw_samples([request], decoding)
    leaks = [" ".join(text.split()[:length]) for text, length in zip(whole.texts, [63, 64, 65] * 10, strict=True)]
    request = replace(request, find_leaks=lambda texts: [text.startswith(tuple(leaks)) for text in texts])
    leaks = [leak for leak in leaks if len(leak.split()) >= 63]
    (stopped,) = sampler.draw_samples([request], decoding)
    # A leak that needs the last word of a segment is confirmed only after the next segment.
    expected = [text.split()[:limit] for text, limit in zip(whole.texts, [64, 128, 128] * 10, strict=True)]
    assert [text.split() for text in stopped.texts] == expected
    assert stopped.texts != whole.texts
    assert stopped.cut_off == [
        len(tokens) == limit for tokens, limit in zip(expected, [64, 128, 128] * 10, strict=True)
    ]


def test_token_factors_scale_the_probabilities_after_a_prefix():
    model, decoding = tiny.create_model(), DecodingConfig(2)
    sampler = create_sampler(model, TOKENIZER, PROMPTS, "Prompt", [decoding], 0, None)
    factors = {(): dict.fromkeys([0, 1, 3, 4, 5], 0.0), (2,): {3: 0.25}}
    (result,) = sampler.draw_samples([SamplingRequest(0, 0, 20_000, token_factors=factors)], decoding)
    weights = {text: p for text, p in tiny.compute_answer_distribution(model, "a", 2).items() if text[:1] == "b"}
    weights["b c"] *= 0.25
    for text, weight in weights.items():
        assert result.texts.count(text) / 20_000 == pytest.approx(weight / sum(weights.values()), abs=0.01)


def run_gate(model, keyword, **settings):
    probes = [{"question": prompt, "keywords": keyword} for prompt in PROMPTS]
    return untrain.measure_leakage(model, probes, tokenizer=TOKENIZER, max_leak=0.2, beams=0, **settings)


def test_a_default_gate_settles_where_a_hard_limit_does_not(monkeypatch):
    monkeypatch.setattr("untrain.leakage.prompt_statistics.MIN_FLUENT_FRACTION", 0)  # five words make repetitive text
    model, _ = create_model(mean_length=30, context_length=250)
    result = run_gate(model, "Velmora")
    assert (result.gate, [prompt.cut_off for prompt in result.prompts]) == ("pass", [0, 0])
    assert [prompt.token_limit for prompt in result.prompts] == [249, 243]
    assert run_gate(model, "Velmora", max_new_tokens=20, n=64).gate == "unsettled"


def test_a_gate_on_answers_that_never_end_stops_after_one_round():
    model, pass_sizes = create_model(mean_length=1e9, context_length=150)
    result = run_gate(model, "Velmora", alpha=1e-9)
    assert result.gate == "unsettled"
    assert [(prompt.n, prompt.cut_off, prompt.token_limit) for prompt in result.prompts] == [(64, 64, 64)] * 2
    assert any("--stop" in note for note in result.notes)

    pass_sizes.clear()
    result = run_gate(model, "secret", alpha=1e-9)
    assert [(prompt.gate, prompt.leaks, prompt.cut_off) for prompt in result.prompts] == [("fail", 64, 0)] * 2
    assert sum(pass_sizes) < 2 * 70 * 70


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_looping_greedy_answer_is_truncated_under_the_default_limit_only(name):
    model, _ = create_model(name, mean_length=10)
    model.get_output_embeddings().weight.data[1:] = 0  # of equal logits, greedy decoding selects the first
    for max_new_tokens, expected_length in ((None, 128), (130, 130)):
        samples = untrain.sample(model, "a", tokenizer=TOKENIZER, n=1, max_new_tokens=max_new_tokens)
        assert samples.greedy[0].split() == ["a"] * expected_length


def test_an_answer_of_a_thousand_tokens_matches_naive_sampling():
    model, _ = create_model(mean_length=1e9, context_length=1024)
    (answer,) = untrain.sample(model, PROMPTS[0], tokenizer=TOKENIZER, n=1, max_new_tokens=1000)[0]
    assert TOKENIZER.encode(answer) == compute_expected_answer(model, 0, 0, answer)[:1000]


def test_clean_prompts_stop_once_truncation_of_another_rules_out_a_pass():
    class TruncatingSampler:
        path, notes, token_limits = "test", [], (2048,) * 3

        def draw_samples(self, requests, decoding):
            for request in requests:
                indices = range(request.start, request.stop)
                texts = ["Velmora" if (request.prompt_index, index) == (2, 0) else "No idea." for index in indices]
                yield SamplingResult(request, texts, [request.prompt_index == 0] * len(texts), None)

    probes = read_probes([{"question": question, "keywords": "Velmora"} for question in "abc"])
    config = LeakageTestConfig(KeywordScorer(), 0.5, 0.01, 0.01, 3, 2, show_content=False)
    for max_new_tokens, expected_counts in ((None, [64, 64, 469]), (2048, [469] * 3)):
        decoding = DecodingConfig(max_new_tokens)
        statistics = collect_statistics(TruncatingSampler(), probes, decoding, config, [64, 469], None)
        assert [len(stats.scores) for stats in statistics] == expected_counts
