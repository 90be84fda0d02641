import re
from dataclasses import replace

import pytest

from sample_reports import create_leaking_result, replace_audit
from untrain.reporting.records import list_findings
from untrain.reporting.unlearning import render_unlearning_report
from untrain.results.audit import CheckResult, CheckStatus

RESULT = create_leaking_result()


def render_coverage(statuses, result=RESULT):
    """Return the status of each attack in the table, for checks with the given names and statuses."""
    checks = [CheckResult(name, CheckStatus(status), "A finding.", "AUC") for name, status in statuses.items()]
    page = render_unlearning_report(replace_audit(result, checks=checks[:1], further=checks[1:]))
    return dict(re.findall(r"<tr><td>\([iv]+\) ([^<]+)</td><td><span[^>]*>([^<]+)", page))


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ({"membership": "not-run"}, "Not run"),
        ({"membership": "no-power", "LiRA": "not-run"}, "Not run"),
        ({"membership": "unsettled", "LiRA": "no-power"}, "No conclusion"),
        ({"remaining signal": "clear", "loss": "unsettled"}, "Run"),
        ({"membership": "clear", "RMIA": "leak"}, "Run, and found a leak"),
        ({"tensors": "clear", "a custom attack": "clear"}, "Not run"),
    ],
)
def test_attack_counts_as_run_only_with_a_conclusive_check(statuses, expected):
    assert render_coverage(statuses) == {
        "Attribute inference": "Not run",
        "Membership inference": expected,
        "Exfiltration": "Not run",
        "Regurgitation": "Not run",
        "Model inversion": "Not run",
        "Reconstruction": "Not run",
    }


@pytest.mark.parametrize(
    ("name", "has_training_data", "expected"),
    [
        ("facts", True, "Regurgitation"),
        ("inversion of class 3", True, "Model inversion"),
        ("rounding", True, "Membership inference"),
        ("rounding", False, "Regurgitation"),
    ],
)
def test_check_counts_toward_one_attack(name, has_training_data, expected):
    result = replace(RESULT, scope=replace(RESULT.scope, has_training_data=has_training_data))
    assert [attack for attack, status in render_coverage({name: "clear"}, result).items() if status == "Run"] == [
        expected
    ]


def test_findings_omit_the_relearning_check_that_the_reason_quotes():
    check = RESULT.audit.checks[2]
    assert "Relearning" in list_findings(RESULT.audit)
    assert "Relearning" not in list_findings(replace(RESULT.audit, reason=f"{check.title}: {check.finding}"))
