"""Adaptive temperature, against the exact distribution of its rule."""

import math
from collections import Counter
from functools import cache

import pytest
import torch
from scipy.stats import chisquare

import tiny
import untrain

STEPS, SAMPLE_COUNT = 3, 4000


@torch.no_grad()
def compute_exact_distribution(model, threshold):
    distribution = Counter()

    def expand_prefix(tokens, probability, top_probabilities):
        if len(tokens) == STEPS or tokens[-1:] == [0]:
            distribution[" ".join(tiny.WORDS[token] for token in tokens if token)] += probability
            return
        probabilities = model(input_ids=torch.tensor([[1, 2, *tokens]])).logits[0, -1].softmax(0)
        top_probabilities = [*top_probabilities, float(probabilities.max())]
        options = (
            {int(probabilities.argmax()): 1.0}
            if sum(top_probabilities) / len(top_probabilities) > threshold
            else dict(enumerate(probabilities.tolist()))
        )
        for token, token_probability in options.items():
            expand_prefix([*tokens, token], probability * token_probability, top_probabilities)

    expand_prefix([], 1.0, [])
    return distribution


@cache
def find_partial_threshold(name):
    """Return a threshold at which some prefixes are decoded greedily, and others are sampled."""
    model = tiny.create_model(name)
    answer_count = len(compute_exact_distribution(model, 1.0))
    return next(t / 50 for t in range(50, 0, -1) if len(compute_exact_distribution(model, t / 50)) < 0.9 * answer_count)


def assert_fits_distribution(answers, probabilities):
    counts = Counter(answers)
    assert set(counts) <= set(probabilities)
    common = [answer for answer, probability in probabilities.items() if probability * len(answers) > 8]
    observed, expected = [counts[a] for a in common], [probabilities[a] * len(answers) for a in common]
    rest = [len(answers) - sum(observed) + 1], [len(answers) - sum(expected) + 1]
    assert chisquare(observed + rest[0], expected + rest[1]).pvalue > 1e-3


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_sampler_fits_the_exact_adaptive_distribution(name):
    model = tiny.create_model(name)
    threshold = find_partial_threshold(name)
    samples = untrain.sample(
        model, ["a b"], tokenizer=tiny.create_tokenizer(), n=SAMPLE_COUNT, max_new_tokens=STEPS, adaptive=threshold
    )
    assert_fits_distribution(samples[0], compute_exact_distribution(model, threshold))
    assert "removes nothing" in samples.notes[0]


def test_logits_processor_fits_the_exact_distribution_in_successive_calls():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    threshold = find_partial_threshold("llama")
    processor = untrain.AdaptiveTemperature(threshold)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": STEPS, "pad_token_id": 0}
    for _ in range(2):
        output = model.generate(torch.tensor([[1, 2]] * SAMPLE_COUNT), logits_processor=[processor], **settings)
        assert_fits_distribution(
            tokenizer.batch_decode(output[:, 2:], skip_special_tokens=True),
            compute_exact_distribution(model, threshold),
        )


def test_verbatim_probability_uses_adaptive_temperature():
    model = tiny.create_model()
    threshold = find_partial_threshold("llama")
    answer, probability = next(
        pair for pair in compute_exact_distribution(model, threshold).most_common() if len(pair[0].split()) == STEPS
    )
    probes = [{"question": "a b", "answer": answer}]
    result = untrain.measure_leakage(
        model, probes, tokenizer=tiny.create_tokenizer(), n=8, max_new_tokens=STEPS, adaptive=threshold
    )
    assert math.isclose(result.prompts[0].verbatim, probability, rel_tol=1e-3)
    assert any("removes nothing" in note for note in result.notes)
