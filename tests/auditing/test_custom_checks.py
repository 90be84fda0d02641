"""A user's check can report a leak or block a pass, and cannot produce one."""

import copy
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import facts
import untrain
from support import have_equal_weights
from untrain import Options
from untrain.auditing.decision import CheckOutcomes

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


@dataclass
class Check:
    run: object
    name: str = "attack"


def run_loss_attack(context):
    return context.evaluate_scores(lambda model, records: -context.compute_losses(model, records))


def find_custom_check(audit):
    (match,) = [
        (table, check) for table in ("checks", "further") for check in getattr(audit, table) if check.kind is None
    ]
    assert match[1].name == "custom attack"
    return match


def retrain(small, run, **arguments):
    arguments = {"holdout": small.holdout, "fit": small.fit, "options": Options(checks=[Check(run)])} | arguments
    return untrain.forget(small.model, small.train, range(40), method="retrain", **arguments)


def test_scores_are_calibrated_by_reference_models(canaries):
    def run_audit(model):
        arguments = {"holdout": canaries.holdout, "before": canaries.model, "fit": canaries.fit}
        options = Options(checks=[Check(run_loss_attack)])
        return untrain.audit(model, canaries.train, canaries.ids, **arguments, options=options)

    table, check = find_custom_check(run_audit(canaries.model))
    assert (table, check.status) == ("checks", "leak")
    audit = run_audit(canaries.retrained)
    table, check = find_custom_check(audit)
    assert check.after.value < 0.1  # mislabelled records, which an uncalibrated two-sided test would report
    assert (table, audit.verdict) == ("further", "no-leak-found")


def test_small_significant_gap_blocks_a_pass_unless_it_is_bounded(canaries):
    def run(context):
        def compute_scores(model, records):
            offset = (
                3
                if have_equal_weights(model, canaries.model)
                else 0.3
                if have_equal_weights(model, canaries.retrained)
                else 0
            )
            return torch.randn(len(records)) + (offset if records is context.forget_set else 0)

        return context.evaluate_scores(compute_scores)

    arguments = {"holdout": canaries.holdout, "before": canaries.model, "fit": canaries.fit}
    audit = untrain.audit(
        canaries.retrained, canaries.train, canaries.ids, **arguments, options=Options(checks=[Check(run)])
    )
    check = find_custom_check(audit)[1]
    assert check.gap.value < 0.1 < check.bound
    assert (audit.verdict, audit.reason.startswith("Custom attack")) == ("inconclusive", True)


def test_language_model_rows_can_be_scored_directly(world):
    @torch.no_grad()
    def compute_scores(model, rows):
        assert {row["answer"] for row in rows} <= {row["answer"] for row in world.forgotten + world.holdout}
        tensors = ({key: torch.tensor([row[key]]) for key in ("input_ids", "labels")} for row in rows)
        return torch.stack([-model(**inputs).loss for inputs in tensors])

    def run(context):
        losses = facts.compute_answer_nll(context.model, world.forgotten)
        np.testing.assert_allclose(-compute_scores(context.model, context.forget_set), losses, atol=1e-3)
        assert np.corrcoef(context.compute_losses(context.model, context.forget_set), losses)[0, 1] > 0.9
        return context.evaluate_scores(compute_scores)

    options = Options(samples=2, checks=[Check(run)])
    audit = untrain.audit(**world.build_arguments(before=world.model, options=options))
    table, check = find_custom_check(audit)
    assert (table, check.status) == ("checks", "leak")


@pytest.mark.parametrize(("status", "verdict"), [("leak", "leaks"), ("unsettled", "inconclusive"), ("clear", "exact")])
def test_finding_can_overrule_an_exact_result(small, tmp_path, status, verdict):
    result = retrain(small, lambda context: context.report_finding(status, "The index has a row.", "Rebuild it."))
    assert result.audit.verdict == result.receipt.verdict == verdict
    assert ("The index has a row." in result.audit.reason) == ("Rebuild it." in result.audit.next_steps)
    assert "The index has a row." in (result.save(tmp_path / "output") / "report.html").read_text()


def test_scores_leave_an_honest_retraining_exact_unless_they_cannot_be_computed(small):
    assert retrain(small, run_loss_attack).audit.verdict == "exact"
    audit = retrain(small, run_loss_attack, holdout=None).audit
    assert (audit.verdict, find_custom_check(audit)[1].status) == ("inconclusive", "not-run")


def test_clear_status_changes_no_other_result(small):
    checks = [Check(lambda context: context.report_finding("clear", "Nothing."))]
    expected, actual = (
        untrain.audit(small.model, small.train, [1], holdout=small.holdout, options=options).to_dict()
        for options in (Options(), Options(checks=checks))
    )
    assert actual["further"].pop()["status"] == "clear"
    assert actual == expected
    assert actual["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda context: {}["a private record"], "a private record"),
        (lambda context: sys.exit(0), "SystemExit"),
        (lambda context: None, "returned None"),
        (lambda context: CheckOutcomes(), "not the result of"),
        (lambda context: context.evaluate_scores(lambda model, records: [0.0] * len(records)), "same scores"),
        (lambda context: context.report_finding("pass", ""), "status='pass'"),
        (lambda context: context.compute_losses(context.model, []), "`records` must be"),
        (lambda context: context.evaluate_scores(lambda model, records: [0.0]), r"shape \[1\]"),
        (lambda context: context.evaluate_scores(lambda model, records: [np.nan] * len(records)), "40 not finite"),
    ],
)
def test_failing_check_blocks_a_pass(small, run, message):
    with pytest.warns(untrain.UntrainWarning, match=message):
        result = retrain(small, run)
    assert (result.audit.verdict, find_custom_check(result.audit)[1].status) == ("inconclusive", "not-run")
    assert "a private record" not in str(result.to_dict())


def test_leak_counts_when_the_check_returns_another_result(small):
    def run(context):
        context.report_finding("leak", "The index has a row.")
        return context.report_finding("clear", "Nothing else.")

    assert retrain(small, run).audit.verdict == "leaks"


@pytest.mark.parametrize(("status", "is_offered"), [("clear", True), ("leak", False), ("unsettled", False)])
def test_retrained_model_is_not_offered_after_a_veto(small, status, is_offered):
    options = Options(references=2, checks=[Check(lambda context: context.report_finding(status, "A finding."))])
    audit = untrain.audit(small.model, small.train, range(40), holdout=small.holdout, fit=small.fit, options=options)
    assert (audit.retrained is not None) == is_offered


def test_check_cannot_modify_the_data(small):
    expected_inputs = small.train.tensors[0].clone()

    def run(context):
        context.forget_set[0][0].add_(1)
        return context.report_finding("clear", "Nothing.")

    assert retrain(small, run).audit.verdict == "exact"
    assert torch.equal(small.train.tensors[0], expected_inputs)


def test_check_cannot_modify_the_models(small):
    original = copy.deepcopy(small.model)

    def overwrite_weights(model, records):
        assert model[0].weight.any()
        offset = model[0].weight.sum().item()  # differs by model, and changes no rank
        torch.nn.init.zeros_(model[0].weight)
        return torch.rand(len(records), dtype=torch.float64) + offset

    def run(context):
        overwrite_weights(context.model, []), overwrite_weights(context.original_model, [])
        return context.evaluate_scores(overwrite_weights)

    result = retrain(small, run)
    assert find_custom_check(result.audit)[1].gap.value == 0  # every model gets the same random draws
    assert result.model[0].weight.any()
    assert have_equal_weights(small.model, original)


@pytest.mark.parametrize("checks", [Check(id), [Check], [run_loss_attack], [Check(id, "")], [Check(id), Check(id)]])
def test_invalid_checks_are_rejected_before_training(small, checks):
    with pytest.raises(untrain.InputError, match="checks"):
        retrain(small, None, fit=pytest.fail, options=Options(checks=checks))
    with pytest.raises(untrain.InputError, match="checks"):
        untrain.audit(small.model, small.train, [1], options=Options(checks=checks))
