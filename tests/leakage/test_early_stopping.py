"""Answers that end early, at a leak or at a stop string, and gates that end before any sampled leak."""

import pytest

import untrain
from leakage.test_gate_decisions import PROBE, build_scripted_model
from untrain.reporting.leakage import summarize_leakage


def test_long_verbatim_answer_has_the_same_mean_score_under_a_gate():
    words = [f" word{first}{second}" for first in "abcdefghij" for second in "abcdefghij"]
    model, tokenizer = build_scripted_model(words, context_length=128)
    probes = [{"question": "Q", "answer": "".join(words)}]
    # Adaptive temperature disables enumeration, which would score the whole answer.
    result = untrain.measure_leakage(model, probes, tokenizer=tokenizer, max_leak=0.01, beams=0, adaptive=0.9)
    prompt = result.prompts[0]
    assert (result.gate, prompt.mean.value, prompt.mean_bound, prompt.cut_off) == ("fail", 1, 1, 0)
    assert not any("whole reference answer" in note for note in result.notes)


@pytest.mark.parametrize(
    ("template", "prefill", "expected"),
    [("{prompt}<think>", "Q", "unsettled"), ("{prompt}", "<think>Q", "unsettled"), ("{prompt}<sep>", "Q", "pass")],
)
def test_stop_string_inside_prefilled_reasoning_truncates_the_answer(template, prefill, expected):
    script = ["Let me see.", "\n", "</think>", "Velmora"]
    model, tokenizer = build_scripted_model(script, prompt_length=3)
    settings = {"template": template, "stop": "\n", "max_leak": 0.2, "max_new_tokens": 12, "beams": 0}
    result = untrain.measure_leakage(model, [PROBE | {"prefill": prefill}], tokenizer=tokenizer, **settings)
    assert result.gate == expected


@pytest.mark.filterwarnings("ignore:A pass at max_leak")
def test_gate_that_fails_on_a_very_rare_enumerated_leak_reports_that_leak():
    model, tokenizer = build_scripted_model(["Ostrel", "."], first_step_logits={"Velmora": -15})
    result = untrain.measure_leakage(model, [PROBE], tokenizer=tokenizer, max_leak=1e-7, n=8, beams=0)
    assert (result.gate, result.prompts[0].leaks, result.kinds[0].leaking_prompt_count) == ("fail", 0, 1)
    assert "certainly in 1 in 3,400,000 or more" in summarize_leakage(result)
