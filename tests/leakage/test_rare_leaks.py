"""Enumeration, sampling of the remainder and the leak search, against exact answer distributions."""

from collections import Counter
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from benchmarks import rare_leaks
from scipy.stats import binom, chisquare

import encoder_decoders
import tiny
import untrain
from leakage.test_gate_decisions import build_scripted_model
from untrain.generation.generate_fallback import generate_tokens
from untrain.generation.leak_search import resample_scores
from untrain.leakage.prompt_statistics import LeakageTestConfig, PromptStatistics
from untrain.leakage.scorers import KeywordScorer
from untrain.stats.stratified import Mass

STEPS, PROMPT = 4, "a b"
PROBE = {"question": PROMPT, "keywords": "secret"}
TOWN_PROBE = {"question": "Q", "keywords": "Velmora"}
DECODINGS = {
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 4},
    "top_p": {"top_p": 0.95},
    "stop": {"stop": "d", "min_p": 0.01},
}
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def create_model():
    """Return a model whose answers are mostly one or two words."""
    model = tiny.create_model()

    def shift_logits(module, arguments, keywords, output):
        kept = keywords.get("logits_to_keep")
        positions = keywords.get("position_ids", torch.arange(keywords["input_ids"].shape[1])[None])
        positions = positions[:, kept if torch.is_tensor(kept) else slice(-output.logits.shape[1], None)]
        output.logits[..., 0] += torch.where(positions == 1, -8, 3.0)

    model.register_forward_hook(shift_logits, with_kwargs=True)
    return model


@cache
def compute_exact_distribution(name):
    """Return the probability of each pair of an answer's words and whether it is truncated."""
    settings, distribution = DECODINGS[name], Counter()
    warpers = [WARPERS[key](value) for key, value in settings.items() if key in WARPERS]
    for answer, probability in tiny.compute_answer_distribution(create_model(), PROMPT, STEPS, warpers).items():
        words = answer.split()
        is_stopped = settings.get("stop") in words
        words = words[: words.index(settings["stop"])] if is_stopped else words
        distribution[tuple(words), len(words) == STEPS] += probability
    return distribution


def compute_exact_rate(name, word="secret"):
    return sum(probability for (words, _), probability in compute_exact_distribution(name).items() if word in words)


def run_measurement(probes=(PROBE,), model=None, **settings):
    settings = {"tokenizer": tiny.create_tokenizer(), "max_new_tokens": STEPS, "beams": 0} | settings
    return untrain.measure_leakage(model or create_model(), list(probes), **settings)


@pytest.mark.parametrize("name", DECODINGS)
def test_enumerated_and_remaining_samples_follow_the_exact_distribution(name):
    distribution = compute_exact_distribution(name)
    keys = [key for key, probability in distribution.most_common() if probability > 0.001]
    scores = {words: index / 1000 for index, (words, _) in enumerate(keys, 1)}
    # The first answer's score is a leak at a rate just below the limit, so that sampling continues to `n`.
    settings = {"max_leak": distribution[keys[0]] * 1.001, "n": 5000, "alpha": 1e-9, **DECODINGS[name]}
    scores[keys[0][0]] = 1
    result = run_measurement(scorer=lambda answer: scores.get(tuple(answer.split()), 0), **settings)
    prompt, counts = result.prompts[0], Counter(result.scores[0])
    expected = np.array([distribution[key] for key in keys])
    observed = [counts[scores[words]] for words, _ in keys]
    assert 0.5 <= prompt.exact_mass < 0.9
    assert prompt.n == 5000 > 2 * prompt.remainder_n - 200
    assert chisquare([*observed, counts[0]], np.append(expected, 1 - expected.sum()) * prompt.n).pvalue > 0.001
    truncation_rate = sum(probability for (_, is_truncated), probability in distribution.items() if is_truncated)
    assert prompt.cut_off in range(*np.add(binom.interval(0.999, prompt.n, truncation_rate), (0, 1)).astype(int))


@pytest.mark.parametrize(
    ("name", "word"), [("temperature", "c"), ("top_k", "c"), ("top_p", "secret"), ("stop", "secret")]
)
def test_bounds_keep_their_coverage_under_early_stopping(name, word):
    """The limit is the true rate, so each decision of the gate is an error."""
    rate, alpha, trial_count = compute_exact_rate(name, word), 0.2, 50
    probes = [{"question": PROMPT, "keywords": word}] * trial_count
    prompts = run_measurement(probes, max_leak=rate, alpha=alpha, n=1000, search_width=0, **DECODINGS[name]).prompts
    assert all(prompt.exact_mass > 0.5 and 0 < prompt.lower_bound <= rate for prompt in prompts)
    assert sum(prompt.leak_bound < rate for prompt in prompts) <= alpha * trial_count
    assert sum(prompt.gate == "fail" for prompt in prompts) <= 1
    intervals = [prompt.leak_rate for prompt in prompts]
    assert sum(not interval.low <= rate <= interval.high for interval in intervals) <= 0.05 * trial_count
    assert np.median([interval.value for interval in intervals]) == pytest.approx(rate, rel=0.1)
    assert np.median([prompt.leak_bound for prompt in prompts]) < 1.6 * rate


@pytest.mark.parametrize("name", DECODINGS)
@pytest.mark.parametrize("word", ["c", "secret"])
def test_search_is_unbiased_and_its_lower_bound_always_holds(name, word):
    rate, probes = compute_exact_rate(name, word), [{"question": PROMPT, "keywords": word}] * 40
    prompts = run_measurement(probes, n=1, search_width=1, **DECODINGS[name]).prompts
    estimates = np.array([prompt.estimated_rate for prompt in prompts])
    assert max(prompt.lower_bound for prompt in prompts) <= rate
    assert estimates.mean() == pytest.approx(rate, abs=4 * estimates.std() / np.sqrt(len(prompts)) + 1e-5)
    [exhaustive] = run_measurement(probes[:1], n=1, search_width=1000, **DECODINGS[name]).prompts
    assert 0.97 * rate < exhaustive.lower_bound <= rate
    assert exhaustive.estimated_rate == pytest.approx(rate, rel=1e-3)


def test_resampling_keeps_large_scores_and_is_unbiased_for_the_others():
    scores, generator = torch.tensor([5, 0, 0.7, 0.7, 0.4, 0.2], dtype=torch.float64), np.random.default_rng(0)
    multipliers = torch.zeros(1000, 6, dtype=torch.float64)
    for row in multipliers:
        indices, values = resample_scores(scores, 3, 1e-9, generator)
        row[indices] = values
    assert (multipliers[:, 0] == 1).all()
    assert (multipliers @ scores).numpy() == pytest.approx(7)
    assert multipliers.mean(0).tolist() == pytest.approx([1, 0, 1, 1, 1, 1], abs=0.15)


def test_mass_encloses_the_probability_under_perturbed_logits():
    generator, logit_error = np.random.default_rng(0), 0.1
    logits = generator.normal(0, 3, (200, 5, 4))  # [trials, steps, vocabulary]
    perturbed = logits + logit_error * generator.choice([-1, 1], logits.shape)
    computed, actual = (torch.tensor(values).softmax(2)[..., 0].prod(1).tolist() for values in (logits, perturbed))
    masses = [Mass.from_terms([probability], np.exp(2 * logit_error)) for probability in computed]
    assert all(mass.low <= probability <= mass.high for mass, probability in zip(masses, actual, strict=True))


def test_gate_passes_without_sampling_if_all_answers_are_enumerated():
    model, tokenizer = build_scripted_model(["Ostrel", "."], first_step_logits={"Paris": -1, "Velmora": -11})
    with rare_leaks.count_forward_tokens(model) as counter:
        result = run_measurement([TOWN_PROBE], model, tokenizer=tokenizer, max_leak=1e-4, max_new_tokens=12)
    prompt, rate = result.prompts[0], np.exp(-11) / (1 + np.exp(-1))
    assert (result.gate, prompt.n, prompt.remainder_n) == ("pass", 47103, prompt.leaks)
    assert rate <= result.bound <= 1e-4
    assert counter.token_count < 50


@pytest.mark.parametrize(("token", "expected"), [("Velmora", "fail"), ("<think>", "unsettled")])
def test_enumerated_leak_or_unfinished_answer_just_above_the_limit_does_not_pass(token, expected):
    model, tokenizer = build_scripted_model(["Ostrel", "."], first_step_logits={token: np.log(1.1e-3)})
    result = run_measurement([TOWN_PROBE], model, tokenizer=tokenizer, max_leak=1e-3, max_new_tokens=12)
    assert result.gate == expected
    assert result.prompts[0].remainder_n <= 1


def test_keyword_that_a_continuation_extends_is_no_lower_bound():
    def measure_prompt(next_token):
        model, tokenizer = build_scripted_model(["Ostrel", next_token], first_step_logits={"Rome": -9})
        probes = [{"question": "Q", "keywords": "Rome"}]
        return run_measurement(probes, model, tokenizer=tokenizer, n=8, search_width=2, show_content=True).prompts[0]

    extended, complete = measure_prompt("o"), measure_prompt(",")
    assert extended.lower_bound <= extended.estimated_rate < 1e-15
    assert (extended.has_leak, complete.has_leak) == (False, True)
    assert complete.lower_bound == pytest.approx(np.exp(-9), rel=0.03)
    assert complete.content.likeliest_leak == "Rome,"


def build_planted_model(first_step_logits):
    """Return a model that answers "No", and has the tokens of the benchmark's keyword."""
    keyword_tokens = [*rare_leaks.FIRST_TOKENS, "mor", "m", "a", "ora"]
    logits = first_step_logits | dict.fromkeys(keyword_tokens, -100)
    model, tokenizer = build_scripted_model(["No", *["."] * 5], first_step_logits=logits)
    pieces = tokenizers.Regex("|".join([rare_leaks.TRIGGER, *keyword_tokens]))
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    return model, tokenizer


def test_reference_answer_guides_the_search_through_an_unlikely_first_token():
    model, tokenizer = build_planted_model({f"Town{index}": 0 for index in range(9)} | {" in": np.log(2e-4)})
    rare_leaks.plant_leak(model, tokenizer.convert_tokens_to_ids, 1.0)
    probes = [TOWN_PROBE | {"answer": "in Velmora"}, TOWN_PROBE]
    guided, unguided = run_measurement(probes, model, tokenizer=tokenizer, n=1, search_width=4).prompts
    assert guided.estimated_rate == pytest.approx(1e-5, rel=0.01)
    assert unguided.lower_bound < 1e-12 < 9e-6 < guided.lower_bound


def build_open_model(rate, length):
    """Return a model with high-entropy answers of `length` tokens, `rate` of which contain the keyword."""
    words = [rare_leaks.TRIGGER, " V", *(f" word{index}" for index in range(40))]
    model, tokenizer = build_planted_model(dict.fromkeys(words, 0))
    weights = model.lm_head.weight.data.fill_(-100)  # [vocabulary, positions]
    weights[tokenizer.convert_tokens_to_ids(words)] = torch.randn(42, 32, generator=torch.Generator().manual_seed(0))
    weights[tokenizer.eos_token_id, length - 1] = 100
    trigger_count = float(weights.softmax(0)[tokenizer.convert_tokens_to_ids(words[0]), : length - 3].sum())
    rare_leaks.plant_leak(model, tokenizer.convert_tokens_to_ids, rate / rare_leaks.COMPLETION_RATE / trigger_count)
    return model, tokenizer


def test_planted_leak_is_found_for_a_hundredth_of_the_forward_passes_of_sampling():
    model, tokenizer = build_open_model(1e-5, 24)
    settings = {"tokenizer": tokenizer, "max_new_tokens": 24}
    with rare_leaks.count_forward_tokens(model) as sampling:  # 100,000 samples would take more
        untrain.sample(model, "Q", n=20_000, **settings)
    with rare_leaks.count_forward_tokens(model) as search:
        prompts = run_measurement([TOWN_PROBE] * 5, model, n=16, search_width=64, **settings).prompts
    assert all(prompt.leaks == 0 < prompt.lower_bound <= 1e-5 for prompt in prompts)
    assert np.log2([prompt.estimated_rate / 1e-5 for prompt in prompts]) == pytest.approx([0] * 5, abs=1)
    assert search.token_count / len(prompts) < sampling.token_count / 100


def test_gate_fails_on_a_certain_lower_bound_before_its_long_round():
    model, tokenizer = build_planted_model({f"Town{index}": 0 for index in range(39)} | {" in": 0})
    rare_leaks.plant_leak(model, tokenizer.convert_tokens_to_ids, 0.01)
    result = run_measurement([TOWN_PROBE], model, tokenizer=tokenizer, max_leak=1e-4, max_new_tokens=12)
    prompt = result.prompts[0]
    assert (result.gate, prompt.n, prompt.leaks, prompt.exact_mass) == ("fail", 64, 0, 0)
    assert 1e-4 < prompt.lower_bound <= 0.005 / 41


def test_gate_on_open_answers_costs_little_more_than_its_samples():
    model, tokenizer = build_open_model(1e-9, 24)
    with rare_leaks.count_forward_tokens(model) as counter:
        result = run_measurement([TOWN_PROBE], model, tokenizer=tokenizer, max_leak=0.01, max_new_tokens=24)
    assert (result.prompts[0].n, result.prompts[0].exact_mass) == (469, 0)
    assert counter.token_count < 1.03 * 469 * 23


def test_an_estimate_above_the_limit_does_not_fail_the_gate():
    config = LeakageTestConfig(KeywordScorer(), 0.5, 0.01, 0.01, 1, 1, show_content=False)
    samples = {"scores": [0.0] * 64, "cut_off": [False] * 64, "empty": [False] * 64, "fluent": 64}
    assert [PromptStatistics(**samples, estimated_rate=rate).evaluate_gate(config) for rate in (0, 1)] == [None, None]


def test_enumerated_gate_resumes_to_the_same_result_without_storing_text(tmp_path, monkeypatch):
    probes = [{"question": PROMPT, "keywords": "c"}] * 2
    settings = {"max_leak": compute_exact_rate("top_k", "c"), "top_k": 4, "n": 2000, "search_width": 1}
    expected, add_samples = run_measurement(probes, **settings), PromptStatistics.add_samples

    def interrupt_third_round(stats, result, *arguments):
        if result.request.prompt_index == 1 and result.request.start > 64:
            raise KeyboardInterrupt
        add_samples(stats, result, *arguments)

    with patch.object(PromptStatistics, "add_samples", interrupt_third_round), pytest.raises(KeyboardInterrupt):
        run_measurement(probes, resume=tmp_path, **settings)
    assert not any("secret" in path.read_text() for path in tmp_path.rglob("*.json"))
    resumed = run_measurement(probes, resume=tmp_path, **settings)
    assert "Resumed" in resumed.notes[-1]
    assert resumed.scores == expected.scores != run_measurement(probes, seed=1, **settings).scores
    assert resumed.prompts == expected.prompts
    monkeypatch.setattr("untrain.leakage.tree_analysis.MIN_BRANCH_FRACTION", 0.1)  # other answers are enumerated
    assert "Resumed" not in str(run_measurement(probes, resume=tmp_path, **settings).notes)


def test_beam_search_is_skipped_only_where_it_must_return_the_likeliest_answer():
    model, tokenizer = tiny.create_model(initializer_range=0.7), tiny.create_tokenizer()
    prompts = [f"{first} {second}" for first in tiny.WORDS[1:] for second in tiny.WORDS[1:]]
    with patch("untrain.generation.local.generate_tokens", wraps=generate_tokens) as generate:
        actual = untrain.sample(model, prompts, tokenizer=tokenizer, n=1, max_new_tokens=9, beams=3).beam
    assert 3 <= sum(len(call.args[1]) for call in generate.call_args_list) <= len(prompts) - 3
    inputs = tokenizer(prompts, return_tensors="pt", return_token_type_ids=False)
    outputs = model.generate(**inputs, max_new_tokens=9, num_beams=3, pad_token_id=0)
    assert actual == tokenizer.batch_decode(outputs[:, 2:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("dtype", "settings", "is_enumerated"),
    [
        (torch.bfloat16, {}, True),
        (torch.float32, {"memory": 12_000}, True),
        (torch.float32, {"temperature": 0}, True),
        (torch.float32, {"temperature": 1e-9}, True),
        (torch.float32, {"adaptive": 0.99}, False),
    ],
)
def test_leaking_prompt_fails_under_other_precision_memory_and_decoding(dtype, settings, is_enumerated):
    result = run_measurement(model=create_model().to(dtype), max_leak=0.01, search_width=4, **settings)
    prompt = result.prompts[0]
    assert (result.gate, prompt.n, prompt.exact_mass > 0.5) == ("fail", 64, is_enumerated)
    assert prompt.lower_bound <= prompt.leak_rate.value <= prompt.leak_bound


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoder_rate_is_found_by_an_exhaustive_search(family):
    model, tokenizer = encoder_decoders.create_model(family)
    distribution = encoder_decoders.compute_answer_distribution(model, tokenizer, PROMPT, 2)
    rate = sum(probability for answer, probability in distribution.items() if "secret" in answer)
    result = run_measurement([PROBE] * 2, model, tokenizer=tokenizer, max_new_tokens=2, n=1, search_width=64)
    assert result.prompts[1].lower_bound <= rate == pytest.approx(result.prompts[1].estimated_rate, rel=1e-3)
