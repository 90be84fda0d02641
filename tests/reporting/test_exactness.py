"""The cost, the provenance and the reproduce command, in the HTML report and in the terminal."""

import html
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from sample_reports import VERSION_1_RESULT, render_terminal
from untrain.reporting.exactness import describe_original_cost, format_reproduce_command
from untrain.reporting.unlearning import METHOD_DESCRIPTIONS, render_unlearning_report
from untrain.results.audit import CheckResult, CheckStatus, Verdict
from untrain.results.exactness import OriginalTraining, Recipe, TensorSource
from untrain.results.unlearning import MethodRun

MEMBERSHIP_CHECK, RELEARNING_CHECK = VERSION_1_RESULT.audit.checks  # neither has power
EXACT_RESULT = replace(
    VERSION_1_RESULT,
    audit=replace(VERSION_1_RESULT.audit, verdict=Verdict.EXACT, reason="Retrained.", checks=[MEMBERSHIP_CHECK]),
    method=MethodRun("retrain", {}, passes=2.0, budget=None, details={}),
    model_before="other weights",
    seconds={"forget": 8.0, "audit": 2.0},
    tensor_sources={"body.weight": TensorSource.BASE, "head.weight": TensorSource.RETAIN_SET},
    recipe=Recipe("classifier", {"rounds": 2}, 0, 60, sources={"model": "mine.py:request", "train": "train.npz"}),
)


def render_uncollapsed_html(result):
    """Return the report without the content of its closed <details> elements."""
    first, *elements = render_unlearning_report(result).replace("</details>", "<details/>").split("<details")
    visible, is_open = [first], []
    for element in elements:
        if element.startswith("/"):
            is_open.pop()
        else:
            is_open.append(element.startswith(" open"))
        if all(is_open):
            visible.append(element)
    return html.unescape("".join(visible))


@pytest.fixture(params=[render_terminal, render_uncollapsed_html])
def render(request):
    return request.param


def test_exact_result_shows_cost_and_provenance_and_no_attack_table(render):
    text = render(EXACT_RESULT)
    assert "10.0 s (forget 8.0 s, audit 2.0 s), and 2 passes" in text
    assert "2 tensors: 1 trained on the retain set; 1 equal to the base model's." in text
    assert "--reproduce" in text
    assert "No veto from 1 check (1 no power)" in text
    assert "AUC" not in text
    assert "original training" not in text


@pytest.mark.parametrize(
    ("epochs", "seconds", "expected"),
    [
        (3, 50.0, "took 50.0 s and 3 passes, according to a log. This request took 20% of that time"),
        (None, 4.0, "took 4.0 s, according to a log. This request took 2.5 times that time"),
        (None, 36_000.0, "took 10.0 h, according to a log. This request took under 1% of that time"),
        (8, None, "took 8 passes, according to a log. This request took 25% of that compute"),
    ],
)
def test_cost_is_compared_with_the_recorded_training(render, epochs, seconds, expected):
    assert expected in render(replace(EXACT_RESULT, original_training=OriginalTraining(epochs, seconds, "a log")))


def test_no_ratio_is_given_without_a_common_unit():
    result = replace(EXACT_RESULT, method=replace(EXACT_RESULT.method, passes=None))
    assert describe_original_cost(replace(result, original_training=OriginalTraining(0, None, "a log"))) is None
    description = describe_original_cost(replace(result, original_training=OriginalTraining(1, None, "a log")))
    assert description == "The original training took 1 pass, according to a log."


def test_veto_is_visible_behind_many_unsettled_attacks():
    attack = replace(MEMBERSHIP_CHECK, status=CheckStatus.UNSETTLED)
    attacks = [replace(attack, name=f"attack {number}") for number in range(8)]
    veto = CheckResult("tensors", CheckStatus.UNSETTLED, "The veto's finding.", "AUC")
    audit = replace(VERSION_1_RESULT.audit, checks=[*attacks, veto], reason="Tensors: The veto's finding.")
    assert "<h3>Tensors " in render_uncollapsed_html(replace(EXACT_RESULT, audit=audit))


def test_terminal_lists_the_attacks_of_a_full_audit():
    audit = replace(EXACT_RESULT.audit, checks=[MEMBERSHIP_CHECK, RELEARNING_CHECK])
    assert "relapse (AUC)" in render_terminal(replace(EXACT_RESULT, audit=audit))


def test_exact_result_shows_a_check_that_detected_the_forget_set(render):
    leak = CheckResult("custom attack", CheckStatus.LEAK, "It detects them.", "AUC")
    assert "ustom attack" in render(replace(EXACT_RESULT, audit=replace(EXACT_RESULT.audit, further=[leak])))


def test_carried_over_tensor_is_named_and_not_offered_for_reproduction(render):
    sources = EXACT_RESULT.tensor_sources | {"scaler.mean": TensorSource.CARRIED_OVER}
    text = render(replace(EXACT_RESULT, audit=VERSION_1_RESULT.audit, tensor_sources=sources))
    assert "Carried over: 'scaler.mean'." in text
    assert "No tensor comes from the original" not in text
    assert "--reproduce" not in text


def test_inexact_reason_precedes_the_request(render):
    text = render(replace(VERSION_1_RESULT, inexact_reason="There is no clean start."))
    assert text.index("There is no clean start.") < text.index("Request")


@pytest.mark.parametrize(("accuracy_change", "expected"), [(0.0, "within the allowed"), (-0.1, "past the allowed")])
def test_unexplained_learning_is_reported_apart_from_accuracy(render, accuracy_change, expected):
    damage = EXACT_RESULT.damage
    accuracy = replace(damage.accuracy, change=replace(damage.accuracy.change, value=accuracy_change))
    damage = replace(damage, accuracy=accuracy, damaged=True, unexplained_learning=["It knew other data."])
    text = render(replace(EXACT_RESULT, damage=damage))
    assert text.index("It knew other data.") < text.index("Request")
    assert expected in text


def test_insignificant_loss_past_the_limit_is_not_called_within_it(render):
    accuracy = EXACT_RESULT.damage.accuracy
    damage = replace(EXACT_RESULT.damage, accuracy=replace(accuracy, change=replace(accuracy.change, value=-0.05)))
    assert "past the allowed loss of 2 points, but not significant" in render(replace(EXACT_RESULT, damage=damage))


@pytest.mark.parametrize("directory", ["out", "my out; rm x", "it's $HOME", "-o"])
def test_reproduce_command_keeps_the_directory_as_one_argument(directory):
    program, command, argument, flag = shlex.split(format_reproduce_command(EXACT_RESULT, Path(directory)))
    assert (program, command, Path(argument), flag) == ("untrain", "verify", Path(directory), "--reproduce")
    assert not argument.startswith("-")


def test_reproduce_command_names_the_inputs_that_the_recipe_lacks(render):
    text = render(replace(EXACT_RESULT, recipe=replace(EXACT_RESULT.recipe, sources={"model": "mine.py:request"})))
    assert "--reproduce --train FILE" in text


def test_version_1_result_of_auto_is_described_as_approximate():
    method = replace(VERSION_1_RESULT.method, name="auto")
    page = render_unlearning_report(replace(VERSION_1_RESULT, method=method, model_before="other weights"))
    assert METHOD_DESCRIPTIONS["approximate"] in page
    assert not any(text in page for text in ("Provenance", "--reproduce"))


def test_user_text_is_escaped():
    markup = "<script>alert(1)</script>"
    result = replace(
        EXACT_RESULT,
        tensor_sources={markup: TensorSource.CARRIED_OVER, "head.weight": TensorSource.RETAIN_SET},
        recipe=Recipe("fit", {markup: markup}, 0, 1, environment={markup: markup}, sources={markup: markup}),
        inexact_reason=markup,
        original_training=OriginalTraining(1, 1, markup),
        damage=replace(EXACT_RESULT.damage, damaged=True, unexplained_learning=[markup]),
    )
    page = render_unlearning_report(result)
    assert "<script" not in page
    assert page.count(html.escape(markup)) == 12
