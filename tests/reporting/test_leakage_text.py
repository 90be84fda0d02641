from dataclasses import replace
from pathlib import Path

import pytest

import untrain
from untrain.reporting.leakage import (
    describe_decoding,
    format_headline,
    format_lower_bound,
    format_rate,
    render_leakage,
    sort_prompts_by_leakage,
    summarize_leakage,
)
from untrain.results.leakage import GateStatus, PromptContent, ServerDecoding


@pytest.fixture
def version_1_result():
    return untrain.load(Path(__file__).parents[1] / "fixtures/leakage-1")


def replace_prompts(result, *changes):
    """Return a result without a gate, which has one clean prompt for each of `changes`."""
    clean = replace(result.prompts[0], leaks=0, cut_off=0, gate=None)
    prompts = [replace(clean, number=number, **change) for number, change in enumerate(changes, 1)]
    return replace(result, prompts=prompts, max_leak=None, gate=None, bound=0.01)


@pytest.mark.parametrize(
    ("rate", "expected_bound", "expected_estimate"),
    [(0.9999, "99.9%", "100.0%"), (0.004, "1 in 250", "1 in 250"), (1 / 121_000, "1 in 130,000", "1 in 120,000")],
)
def test_lower_bound_is_rounded_down(rate, expected_bound, expected_estimate):
    assert (format_lower_bound(rate), format_rate(rate)) == (expected_bound, expected_estimate)


def test_version_1_result_renders_without_the_newer_sections(version_1_result):
    assert {(prompt.kind, prompt.source) for prompt in version_1_result.prompts} == {("original", None)}
    assert "By kind" not in render_leakage(version_1_result)


def test_leak_that_only_the_search_found_is_in_the_headline_and_summary(version_1_result):
    result = replace_prompts(version_1_result, {}, {"lower_bound": 1 / 121_000, "estimated_rate": 1e-5})
    assert format_headline(result) == "Sampling and search found a leak on 1 of 2 prompts"
    assert summarize_leakage(result).startswith(
        "Probe 2 leaked most: in no sampled answer, but certainly in 1 in 130,000 or more (estimate: 1 in 100,000)."
    )
    assert 'class="banner bad"' in render_leakage(result)


def test_negligible_lower_bound_does_not_outrank_a_leak_or_an_unsettled_prompt(version_1_result):
    changes = {"lower_bound": 1e-8}, {"gate": GateStatus.UNSETTLED}, {"lower_bound": 1e-9, "estimated_rate": 1e-5}
    prompts = sort_prompts_by_leakage(replace_prompts(version_1_result, *changes).prompts)
    assert [prompt.number for prompt in prompts] == [3, 2, 1]


def test_missing_greedy_answer_is_not_shown_as_clean(version_1_result):
    content = PromptContent("Where?", None, None, [])
    page = render_leakage(replace_prompts(version_1_result, {"greedy": None, "content": content}))
    assert "Greedy decoding against sampling" not in page
    assert "<dt>Greedy" not in page


def test_summary_names_the_lowest_limit_at_which_an_answer_was_cut_off(version_1_result):
    changes = {"token_limit": 32}, {"token_limit": 64, "cut_off": 1}, {"token_limit": 2048, "cut_off": 1}
    assert "within their first 64 tokens" in summarize_leakage(replace_prompts(version_1_result, *changes))


def test_decoding_names_the_settings_that_a_server_may_override(version_1_result):
    result = replace(version_1_result, path="server", server=ServerDecoding("openai", {"top_p": 1.0}, ["top_k"]))
    assert describe_decoding(result).endswith("possibly the server's own top_k")
    assert "<code>top_p=1.0</code>" in render_leakage(result)
