"""Which checks decide a small request, and that the records' outcomes agree with the verdict."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri

from untrain.attacks.membership import SplitScores, rank_membership_scores
from untrain.auditing.decision import (
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    ExactTraining,
    create_skipped_outcome,
    create_veto,
    decide_verdict,
    evaluate_check,
    select_decisive_checks,
)
from untrain.auditing.record_outcomes import assign_record_outcomes, evaluate_remaining_signal
from untrain.results import UNDEFINED
from untrain.results.audit import CheckResult, CheckStatus
from untrain.results.records import FactKind, FactResult, FactStatus, RecordRank, RecordResult
from untrain.stats.record_signals import RecordSignals


def create_normal_sample(count):
    return np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))


HOLDOUT = create_normal_sample(400)


def run_checks(after, before=10.0, tolerance=0.1, **settings):
    """Return the remaining signal and one AUC check, for records with the z-scores `after` and `before`."""
    after = np.asarray(after, float)
    before, positions = np.broadcast_to(before, after.shape), np.arange(len(after))
    signals = [RecordSignals(scores, np.ones(len(scores)), HOLDOUT) for scores in (before, after)]
    ranks = [rank_membership_scores(SplitScores(scores, HOLDOUT), []).to_measurement() for scores in (before, after)]
    records = [RecordResult(int(row), len(HOLDOUT), None, RecordRank(0, None, None, None), 0) for row in positions]
    outcomes = CheckOutcomes([evaluate_check("loss", "AUC", *ranks, tolerance)], records=records)
    return outcomes + evaluate_remaining_signal(signals[0], {"the model": signals[1]}, positions, tolerance, **settings)


def decide_request(outcomes, training=None, duplicated_count=0, collapse_reason=None):
    outcomes = select_decisive_checks(outcomes)
    verdict, reason, _ = decide_verdict(
        outcomes, training=training, duplicated_count=duplicated_count, collapse_reason=collapse_reason
    )
    records = assign_record_outcomes(outcomes, verdict, is_collapsed=collapse_reason is not None)
    return verdict, [record.outcome for record in records], reason


def create_fact(position, status):
    return CheckOutcomes(facts=[FactResult(position, FactKind.NAME, status, 3, UNDEFINED, UNDEFINED)])


@pytest.mark.parametrize("record_count", [1, 5, 50, 51, 90, 130, 131, 400])
def test_clean_request_of_any_size_passes(record_count):
    verdict, outcomes, _ = decide_request(run_checks(create_normal_sample(record_count)))
    assert (verdict, set(outcomes)) == ("no-leak-found", {"removed"})


@pytest.mark.parametrize("shift", [0.3, 0.8])
def test_large_request_with_weak_traces_passes_by_auc(shift):
    sample = create_normal_sample(400)
    outcomes = run_checks(sample, before=sample[::-1] + shift)
    assert [outcome.check.name for outcome in select_decisive_checks(outcomes).decisive] == ["loss"]
    verdict, record_outcomes, _ = decide_request(outcomes)
    assert verdict == "no-leak-found"
    assert "removed" in record_outcomes
    verdict, record_outcomes, _ = decide_request(run_checks(sample + shift, before=sample + shift))
    assert (verdict, set(record_outcomes)) == ("leaks", {"unsettled"})


@pytest.mark.parametrize(("z_score", "expected"), [(10, "exposed"), (-10, "over-forgotten")])
@pytest.mark.parametrize("record_count", [5, 400])
def test_one_record_makes_the_verdict_leaks(record_count, z_score, expected):
    verdict, outcomes, reason = decide_request(run_checks([z_score, *create_normal_sample(record_count - 1)]))
    assert (verdict, outcomes[0], set(outcomes[1:])) == ("leaks", expected, {"removed"})
    assert reason.endswith("at 0.")


def test_partly_remaining_set_leaks_and_no_record_is_removed():
    checks = run_checks(np.full(20, 2.6))
    verdict, outcomes, _ = decide_request(checks)
    assert (verdict, set(outcomes)) == ("leaks", {"unsettled"})
    assert "26% of the membership signal remains" in checks.decisive[1].check.finding


def test_records_without_a_trace_are_never_reported_as_removed():
    verdict, outcomes, reason = decide_request(run_checks([0, 0, 0], before=0.0))
    assert (verdict, set(outcomes)) == ("inconclusive", {"no-trace"})
    assert "never knew these" in reason
    assert decide_request(run_checks([0, 0], before=[10.0, 0.0]))[:2] == ("no-leak-found", ["removed", "no-trace"])


def test_smaller_tolerance_lowers_the_limit_of_the_remaining_fraction():
    assert decide_request(run_checks([0, 0, 0], tolerance=0.02))[:2] == ("inconclusive", ["unsettled"] * 3)


@pytest.mark.parametrize(
    "blocker",
    [
        create_veto("tensors", "A tensor is carried over.", "Pass `base`."),
        create_skipped_outcome("overlap", "AUC", "It could not run."),
        CheckOutcome(CheckResult("zlib", CheckStatus.UNSETTLED, "Within the bias.", "AUC"), is_significant=True),
        CheckOutcome(CheckResult("custom x", CheckStatus.NO_POWER, "No power.", "AUC"), is_underpowered=True),
        CheckOutcome(CheckResult("probe of class 1", CheckStatus.NO_POWER, "None.", "recall"), is_underpowered=True),
    ],
    ids=lambda blocker: blocker.check.name,
)
def test_other_check_blocks_the_pass_and_the_outcome_removed(blocker):
    assert decide_request(run_checks([0, 0]) + CheckOutcomes([blocker]))[:2] == ("inconclusive", ["unsettled"] * 2)


def test_collapse_and_duplicates_block_the_outcome_removed():
    outcomes = run_checks([0, 0])
    assert decide_request(outcomes, collapse_reason="Accuracy fell.")[:2] == ("inconclusive", ["unsettled"] * 2)
    outcomes.records[1] = replace(outcomes.records[1], retained_copies=1)
    assert decide_request(outcomes, duplicated_count=1)[:2] == ("inconclusive", ["removed", "unsettled"])


@pytest.mark.parametrize(
    ("status", "verdict", "outcome"),
    [
        (FactStatus.GENERATED, "leaks", "exposed"),
        (FactStatus.UNSETTLED, "inconclusive", "unsettled"),
        (FactStatus.GUESSABLE, "no-leak-found", "removed"),
    ],
)
def test_fact_decides_its_record(status, verdict, outcome):
    assert decide_request(run_checks([0, 0]) + create_fact(1, status))[:2] == (verdict, ["removed", outcome])


def test_control_that_cannot_support_a_status_leaves_the_records_unsettled():
    outcomes = run_checks([0, 0], validity=ControlValidity(no_pass_reason="It is weak."))
    assert decide_request(outcomes)[:2] == ("inconclusive", ["unsettled"] * 2)
    outcomes = run_checks([10, 0], no_leak_reason="It is biased.")
    assert decide_request(outcomes)[:2] == ("inconclusive", ["unsettled", "removed"])


def test_exact_result_removes_every_record_by_provenance():
    assert decide_request(run_checks([0, 0], before=0.0), ExactTraining.FIT)[:2] == ("exact", ["removed"] * 2)
