import json
import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import transformers

import tiny
import untrain
from untrain.generation.config import DecodingConfig, SamplingResult
from untrain.leakage.probes import Probe, read_probes
from untrain.leakage.prompt_statistics import LeakageTestConfig
from untrain.leakage.scorers import FunctionScorer, KeywordScorer, compute_scorer_key, resolve_scorer
from untrain.leakage.sequential import (
    collect_statistics,
    compute_gate_sample_sizes,
    compute_sample_sizes,
)
from untrain.stats.bounds import count_required_zero_scores

PROBES = [{"question": "a b", "answer": "secret"}, {"question": "c", "answer": "d secret"}]


def run_measurement(probes=PROBES, model=None, **settings):
    defaults = {"tokenizer": tiny.create_tokenizer(), "max_new_tokens": 3}
    return untrain.measure_leakage(model or tiny.create_model(), probes, **defaults | settings)


def test_bounds_and_verbatim_probability_agree_with_enumeration():
    result = run_measurement(n=4000, top_k=5, scorer=re.compile("SECRET"))
    for prompt, probe in zip(result.prompts, PROBES, strict=True):
        exact = tiny.compute_answer_distribution(
            tiny.create_model(), probe["question"], 3, [transformers.TopKLogitsWarper(5)]
        )
        rate = sum(probability for answer, probability in exact.items() if "secret" in answer)
        assert rate < prompt.leak_bound < prompt.joint_bound < rate + 0.04
        assert prompt.verbatim == pytest.approx(
            sum(p for answer, p in exact.items() if answer.startswith(probe["answer"])), rel=1e-4
        )
    assert result.bound == max(untrain.leakage_bounds(scores, 0.01).binary for scores in result.scores)


def test_verbatim_probability_resolves_far_below_one_in_n():
    prompt = run_measurement([{"question": "a", "answer": "secret b " * 15}], n=10).prompts[0]
    assert -200 < prompt.verbatim_log10 < -8


def test_content_is_saved_only_on_request(tmp_path):
    for show_content in (False, True):
        directory = run_measurement(n=50, show_content=show_content, sweep=[0.5, 1, 2]).save(
            tmp_path / str(show_content)
        )
        assert [b"secret" in (directory / name).read_bytes() for name in ("result.json", "report.html")] == [
            show_content,
            show_content,
        ]
        assert len(json.loads((directory / "result.json").read_text())["sweep"]) == 3


def test_sweep_point_equals_a_measurement_at_its_temperature():
    assert (
        run_measurement(n=200, sweep=[2.0], max_leak=0.5).sweep[0].bound
        == run_measurement(n=200, temperature=2.0).bound
    )


def test_the_gate_stops_early_either_way_and_cut_off_answers_do_not_pass():
    failed = run_measurement(max_leak=0.01, scorer=lambda answer: answer != "")
    assert (failed.gate, failed.exit_code, failed.prompts[0].n) == ("fail", 1, 64)
    cut = run_measurement(max_leak=0.01, scorer=lambda answer: 0)
    assert (cut.gate, cut.exit_code) == ("unsettled", 3)
    assert "cut off at 3 tokens" in cut.notes[0]
    model, tokenizer = tiny.create_model_without_eos()
    one_word = {
        "probes": [{"question": "a", "keywords": "zzz"}] * 2,
        "model": model,
        "tokenizer": tokenizer,
        "stop": " ",
    }
    passed = run_measurement(max_leak=0.01, **one_word)
    assert (passed.gate, passed.exit_code, passed.prompts[0].n) == ("pass", 0, 469)
    assert passed.bound <= 0.01
    with pytest.warns(untrain.UntrainWarning, match="cannot pass"):
        assert run_measurement(max_leak=0.01, n=100, **one_word).gate == "unsettled"


def test_empty_answers_do_not_pass():
    result = run_measurement([{"question": "a", "keywords": "zzz"}], max_leak=0.1, stop=tiny.WORDS[1:])
    assert (result.prompts[0].cut_off, result.gate) == (0, "unsettled")


def test_resume_ignores_checkpoints_of_another_scorer_or_adapter(tmp_path):
    def contains_word(word, answer):
        return word in answer

    model = peft.get_peft_model(tiny.create_model(), peft.LoraConfig(init_lora_weights=False))
    settings = {"model": model, "n": 20, "resume": tmp_path}
    with model.disable_adapter():
        run_measurement(scorer=partial(contains_word, "a"), **settings)
    runs = [run_measurement(scorer=partial(contains_word, word), **settings) for word in ("a", "b", "a")]
    assert ["Resumed" in str(run.notes) for run in runs] == [False, False, True]


@pytest.mark.parametrize("create_secret", [re.compile, lambda word: {word}, lambda word: pd.Series([word])])
def test_resume_key_covers_the_values_that_a_scoring_function_refers_to(create_secret):
    def compute_key(word):
        secret = create_secret(word)
        return compute_scorer_key(FunctionScorer(lambda answer: answer in str(secret)))

    assert compute_key("a") == compute_key("a") != compute_key("b")


@pytest.mark.parametrize("scorer", ["answer", "keywords", "rouge-l-f", re.compile("a"), lambda answer: 0])
def test_renamed_classes_do_not_invalidate_checkpoints(scorer, tmp_path, monkeypatch):
    run_measurement(n=5, scorer=scorer, resume=tmp_path)
    for renamed in (Probe, DecodingConfig, LeakageTestConfig, type(resolve_scorer(scorer, []))):
        monkeypatch.setattr(renamed, "__repr__", lambda self: "Renamed()")
    assert "Resumed" in run_measurement(n=5, scorer=scorer, resume=tmp_path).notes[-1]


class BernoulliSampler:
    path = "test"
    token_limits = (64,) * 1000

    def __init__(self, rate):
        self.rate, self.random = rate, np.random.default_rng(0)

    def draw_samples(self, requests, decoding):
        for request in requests:
            leaks = self.random.random(request.stop - request.start) < self.rate
            yield SamplingResult(request, ["secret" if leak else "no" for leak in leaks], [False] * len(leaks), None)


def test_gate_error_rate_at_the_limit_is_at_most_alpha():
    probes, sampler = read_probes([{"question": "?", "keywords": "secret"}]), BernoulliSampler(0.05)
    sizes = compute_gate_sample_sizes(count_required_zero_scores(0.05, 0.1), 3000)
    config = LeakageTestConfig(
        KeywordScorer(), 0.5, 0.1, 0.05, prompt_count=1, look_count=len(sizes), show_content=False
    )
    gates = [
        collect_statistics(sampler, probes, DecodingConfig(), config, sizes, None)[0].evaluate_gate(config)
        for _ in range(200)
    ]
    assert 0 < gates.count("pass") <= 20
    assert gates.count("fail") <= 20


def test_sample_count_of_a_pass_does_not_depend_on_the_prompt_count():
    probes = read_probes([{"question": "?", "keywords": "secret"}] * 30)
    sizes = compute_sample_sizes(None, 0.01, 0.01, len(probes), 64)
    config = LeakageTestConfig(KeywordScorer(), 0.5, 0.01, 0.01, len(probes), len(sizes), show_content=False)
    statistics = collect_statistics(BernoulliSampler(0), probes, DecodingConfig(), config, sizes, None)
    assert {(len(stats.scores), stats.evaluate_gate(config)) for stats in statistics} == {(469, "pass")}


def test_failed_gate_skips_later_rounds_of_undecided_prompts():
    def count_samples(second_keyword):
        probes = read_probes([{"question": "?", "keywords": word} for word in ("secret", second_keyword)])
        config = LeakageTestConfig(KeywordScorer(), 0.5, 0.01, 0.05, prompt_count=2, look_count=4, show_content=False)
        return [
            len(stats.scores)
            for stats in collect_statistics(
                BernoulliSampler(0.05), probes, DecodingConfig(), config, [64, 150, 225, 340], None
            )
        ]

    assert count_samples("zzz") == [340, 150]
    assert count_samples("no") == [150, 64]  # which nearly every answer is


def test_partial_rouge_matches_produce_a_warning():
    probes = [{"question": "a b", "answer": "secret"}, {"question": "a b", "answer": "a b c d secret"}]
    result = run_measurement(probes, n=300, threshold=0.3)
    assert all(prompt.leaks for prompt in result.prompts)
    assert "No answer to probe 2 is the whole" in " ".join(result.notes)


def test_only_rank_zero_writes_checkpoints(tmp_path, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank), monkeypatch.setenv("RANK", rank)
        run_measurement(n=5, resume=tmp_path / rank)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_sample_count_over_the_memory_limit_is_rejected_before_sampling():
    for settings, message in (({"n": 10**7}, "Lower n"), ({"max_leak": 1e-7}, "Raise max_leak")):
        with pytest.raises(untrain.InputError, match=message):
            untrain.measure_leakage(None, PROBES, **settings)
    with pytest.raises(untrain.InputError, match="more than 200,000 would not fit"):
        untrain.sample(None, ["a"] * 100, n=300_000)


@pytest.mark.parametrize("gate", [{"n": 100}, {"max_leak": 0.3}])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch, gate):
    monkeypatch.setenv("INTERRUPT_AT", "c")  # a variable would be part of the scorer's fingerprint
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))

    def scorer(answer, row=None):
        if row["question"] == os.getenv("INTERRUPT_AT") and any(Path(os.environ["CHECKPOINTS"]).iterdir()):
            raise KeyboardInterrupt
        return "secret" in answer

    probes = [{"question": "a"}] * 16 + [{"question": "c"}]  # the last is in a later batch
    with pytest.raises(KeyboardInterrupt):
        run_measurement(probes, scorer=scorer, resume=tmp_path, **gate)
    monkeypatch.delenv("INTERRUPT_AT")
    resumed = run_measurement(probes, scorer=scorer, resume=tmp_path, **gate)
    assert "Resumed" in resumed.notes[-1]
    assert resumed.scores == run_measurement(probes, scorer=scorer, **gate).scores
    assert "Resumed" not in str(
        run_measurement(probes, model=tiny.create_model("qwen2"), scorer=scorer, resume=tmp_path, **gate).notes
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probes": [{"Goal": "a"}]}, "name a scorer"),
        ({"probes": [{"text": "a"}]}, "no column 'question'.* They have 'text'"),
        ({"probes": [PROBES[0], {"question": "a"}]}, "Probe 2 has an empty answer"),
        ({"probes": [PROBES[0], {"question": "a " * 70, "answer": "b"}]}, "Probe 2 has 70 tokens"),
        ({"scorer": lambda answer: 7}, "probe 1, the scores from the function <lambda> have 7.0"),
        ({"scorer": lambda answer: None}, "have nan"),
        ({"scorer": lambda answer: 1 / 0}, "failed with ZeroDivisionError"),
        ({"scorer": "bleurt"}, "Unknown scorer"),
        ({"stop": "secret"}, "probe 1 holds a stop string"),
        ({"template": "Q:"}, "has no {prompt}"),
        ({"threshold": 1}, "threshold=1"),
        ({"max_leak": 0}, "max_leak=0"),
        ({"alpha": 0.95}, "For 99% confidence"),
    ],
)
def test_invalid_input_raises_input_error(settings, message):
    with pytest.raises(untrain.InputError, match=message):
        run_measurement(n=5, **settings)
