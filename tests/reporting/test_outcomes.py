"""Record outcomes, facts and whole-answer damage, in the report, the terminal, the repr and the notebook view."""

import html
import re
from dataclasses import replace

import pytest

import untrain
from sample_reports import FIXTURES, create_change, create_leaking_result, create_record, render_terminal, replace_audit
from untrain.reporting import unlearning_plots
from untrain.reporting.damage import summarize_utility_change
from untrain.reporting.unlearning import render_unlearning_report, summarize_verdict
from untrain.results.audit import CheckStatus, Verdict

RESULT = create_leaking_result()


def render_page_text(result):
    body = render_unlearning_report(result).partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def get_section(result, section_id):
    return re.search(rf'<section[^>]* id="{section_id}">.*?</section>', render_unlearning_report(result), re.S)[0]


def replace_utility(**fields):
    return replace(RESULT, damage=replace(RESULT.damage, language=replace(RESULT.damage.language, **fields)))


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    """Drawing them takes most of the time of a page, and these tests read only its text."""
    for name in ("plot_checks", "plot_records", "plot_percentiles"):
        monkeypatch.setattr(unlearning_plots, name, lambda audit: None)


@pytest.fixture(params=[render_terminal, render_page_text])
def render(request):
    return request.param


@pytest.mark.parametrize("render", [render_terminal, summarize_verdict, lambda result: get_section(result, "verdict")])
def test_verdict_identifies_the_records_and_facts_that_leak(render):
    text = render(RESULT)
    assert "1 exposed (index 17); 1 over-forgotten (index 19); 1 no-trace (index 16); 2 removed." in text
    assert "3 probed: 1 still generated (a date at index 17); 1 removed; 1 guessable." in text
    assert "signal is 14% (−2% to 30%), n = 5; its one-sided 95% bound is 28%." in text  # 27.2%, rounded up


def test_remaining_fraction_is_not_repeated_after_a_reason_that_states_it(render):
    check = replace(RESULT.audit.checks[1], status=CheckStatus.CLEAR, finding="14% remains.")
    assert "remaining fraction of" in render(replace_audit(RESULT, checks=[check]))
    assert "remaining fraction of" not in render(replace_audit(RESULT, checks=[check], reason="Passed. 14% remains."))


def test_relearning_is_shown_beside_the_control(render):
    assert "the other half's probability is 0.23, against 0.21 for the control (clear; n = 6)." in render(RESULT)


def test_terminal_moves_only_undecided_further_checks_out_of_the_table():
    further = [replace(RESULT.audit.checks[2], name=f"attack {status}", status=status) for status in CheckStatus]
    text = render_terminal(replace_audit(RESULT, further=further))
    assert re.findall(r"also: attack (\S+)", text) == ["clear", "leak"]
    assert "Also run: attack unsettled, attack no-power." in text


def test_records_are_listed_worst_first():
    expected = ["17", "19", "16", "18", "15"]
    assert re.findall(r"<tr>\s*<td>(\d+)", get_section(RESULT, "records")) == expected
    assert re.findall(r"^ index (\d+)", render_terminal(RESULT), re.M) == expected
    assert re.findall(r"<td>(\d+)</td>", RESULT._repr_html_()) == [*expected, "17", "15", "18"]  # then the facts


def test_fact_table_rounds_its_bound_up_and_never_shows_a_positive_probability_as_zero(render):
    text = " ".join(render(RESULT).split())
    assert "generated 90.0% 62.1% 0.2%" in text
    assert "removed 90.0% <0.1% 0.2%" in text


def test_output_is_bounded_for_20000_records_and_still_names_the_exposed_one():
    records = [create_record(index, "unsettled" if index < 500 else "removed", 0.1) for index in range(19_999)]
    facts = [RESULT.audit.facts[0]] * 20_000
    result = replace_audit(RESULT, records=[*records, create_record(19_999, "exposed", 0.05)], facts=facts)
    page, terminal, view = render_unlearning_report(result), render_terminal(result), result._repr_html_()
    for text, max_length in ((page, 400_000), (terminal, 5_000), (view, 15_000), (summarize_verdict(result), 500)):
        assert "19999" in text
        assert len(text) < max_length
    assert "500 unsettled (indices 0, 1, 2, 3, 4, 5, 6, 7 and 492 more); 19,499 removed." in terminal
    assert len(result.to_frame("records")) == 20_000


def test_fact_content_is_displayed_as_text():
    content = "<script>x</script>`a`\x1b[2J"
    result = create_leaking_result(content, prompt="<img src=x>")
    page, view = render_unlearning_report(result), result._repr_html_()
    assert f"<bdi>{html.escape(content)}</bdi>" in page
    assert "&lt;img src=x&gt;" in page
    assert "&lt;script&gt;x" in view
    assert not any(markup in page + view for markup in ("<script", "<img src=x", "<code>a</code>"))
    assert repr(content) in render_terminal(result)
    assert "\x1b" not in render_terminal(result) + summarize_verdict(result)


def test_report_claims_to_hold_no_content_only_if_it_holds_none():
    claim = "contains none of their content"
    assert claim in render_page_text(RESULT)
    assert claim not in render_page_text(create_leaking_result("1 May 1980"))


def test_request_without_training_data_mentions_neither_training_data_nor_a_holdout(render):
    scope = replace(RESULT.scope, holdout=0, has_training_data=False, is_retain_set_generated=True)
    pattern = "(?i)holdout|training (data|rows|records)"
    assert re.findall(pattern, render(RESULT))
    text = render(replace(RESULT, scope=scope))
    assert re.findall(pattern, text) == []
    assert "generated by the original model" in text


def test_relearning_that_counts_facts_is_not_described_as_a_probability(render):
    check = replace(RESULT.audit.checks[2], measure="fraction", finding="No fact is back.")
    text = " ".join(render(replace_audit(RESULT, checks=[check])).split())
    assert re.search("Relearning:? No fact is back", text)
    assert "the other half's" not in text


def test_forget_set_without_a_trace_is_the_headline(render):
    records = [create_record(index, "no-trace", 0.0) for index in range(2)]
    result = replace_audit(RESULT, verdict=Verdict.INCONCLUSIVE, records=records, facts=[])
    assert "shows no trace of the forget set" in render(result)
    assert "shows no trace" not in render(replace_audit(result, records=[*records, create_record(2, "unsettled", 0.3)]))


@pytest.mark.parametrize("name", ["result-1", "result-2"])
def test_stored_result_without_outcomes_renders_and_claims_none(name):
    result = untrain.load(FIXTURES / name)
    text = render_page_text(result) + render_terminal(result) + summarize_verdict(result) + result._repr_html_()
    assert "Record by record" in text
    assert re.findall(r"Outcome|Remaining|Records:|Fact by fact|None(?! to set)", text) == []


def test_frame_of_facts_has_the_same_columns_when_it_is_empty():
    frame, empty_frame = RESULT.to_frame("facts"), replace_audit(RESULT, facts=[]).to_frame("facts")
    assert frame.query("status == 'generated'")[["position", "after"]].to_numpy().tolist() == [[17, 0.6201]]
    assert (list(empty_frame), len(empty_frame)) == (list(frame), 0)
    assert RESULT.to_frame("records").query("outcome == 'exposed'")["remaining"].tolist() == [0.81]


def test_whole_answers_are_the_headline_of_damage(render):
    text = render(RESULT)
    assert "whole retained answer went from 71.0% to 68.0%: −3.0 points (−5.0 to −1.0), n = 40." in text
    assert "General ability went from 43.0% to 42.0%" in text
    expected = "Whole retained answers 71.0% to 68.0%; general ability 43.0% to 42.0%."
    assert summarize_utility_change(RESULT.damage) == expected


@pytest.mark.parametrize("whole_answer", [None, create_change(0.001, 0.0)])
def test_utility_is_the_headline_where_whole_answers_cannot_show_a_loss(render, whole_answer):
    result = replace_utility(whole_answer=whole_answer, general_ability=None)
    assert "Utility on the retain set went from 99.0% to 97.0%" in render(result)
    assert "General ability: not measured." in render(result)
    assert summarize_utility_change(result.damage) == "Utility 99.0% to 97.0%."


def test_damage_of_a_language_model_precedes_the_tables(render):
    result = replace_utility(harms=["General ability fell."])
    result = replace(result, damage=replace(result.damage, damaged=True))
    text = render(result)
    assert text.index("General ability fell.") < text.index("Control")
    assert "No significant loss" not in text
    assert summarize_utility_change(result.damage) == "General ability fell."
