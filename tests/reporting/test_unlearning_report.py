from dataclasses import replace
from pathlib import Path

import untrain
from untrain.reporting.checks import CHECK_DESCRIPTIONS
from untrain.reporting.unlearning import render_unlearning_report
from untrain.results.audit import CheckKind, CheckResult, CheckStatus

STORED_RESULT = Path(__file__).parents[1] / "fixtures" / "result-1"


def test_only_a_built_in_check_has_a_description():
    result = untrain.load(STORED_RESULT)
    checks = [
        CheckResult("probe of class 2", CheckStatus.CLEAR, "Built-in finding.", "recall"),
        CheckResult("custom loss", CheckStatus.CLEAR, "Custom finding.", "AUC"),
    ]
    page = render_unlearning_report(replace(result, audit=replace(result.audit, checks=checks)))
    assert f"{CHECK_DESCRIPTIONS[CheckKind.LINEAR_PROBE]}</span> Built-in finding." in page.replace("&#39;", "'")
    assert "<p>Custom finding.</p>" in page


def test_additional_check_without_an_estimate_is_not_reported_as_skipped():
    result = untrain.load(STORED_RESULT)
    checks = [
        CheckResult("individual records", CheckStatus.CLEAR, "No record is exposed.", "AUC"),
        CheckResult("inversion", CheckStatus.NOT_RUN, "No class was removed.", "likeness"),
    ]
    page = render_unlearning_report(replace(result, audit=replace(result.audit, further=checks)))
    assert "No record is exposed.</small></td><td>Clear</td>" in page
    assert page.count("Not run.") == page.count("Not run. No class was removed.") == 1
