"""A record is never `removed`, and a request never passes, against evidence that a mean or another record hides."""

import numpy as np
import pytest

from auditing.test_record_outcomes import HOLDOUT, create_normal_sample, decide_request, run_checks
from untrain.auditing.decision import CheckOutcome, CheckOutcomes, create_skipped_outcome, create_veto
from untrain.auditing.record_outcomes import evaluate_remaining_signal
from untrain.results import Estimate
from untrain.results.audit import CheckKind, CheckResult, CheckStatus
from untrain.results.records import FactKind, FactResult, FactStatus
from untrain.stats.record_signals import RecordSignals
from untrain.stats.remaining_signal import assess_records


def create_signals(z_scores, holdout=HOLDOUT):
    return RecordSignals(np.asarray(z_scores, float), np.ones(len(z_scores)), holdout)


def test_record_far_outside_the_unseen_range_blocks_a_pass_with_less_than_half_of_its_signal():
    verdict, outcomes, reason = decide_request(run_checks([9, *create_normal_sample(39)], before=20.0))
    assert (verdict, outcomes[0], set(outcomes[1:])) == ("inconclusive", "unsettled", {"removed"})
    assert reason.endswith("at 0.")


def test_outlier_with_a_fraction_near_the_limit_passes():
    assert decide_request(run_checks([6, *create_normal_sample(39)], before=20.0))[0] == "no-leak-found"


def test_memorized_record_is_not_no_trace_if_before_lacks_it():
    holdout = create_normal_sample(40)
    before, after = [0] * 12 + [12] * 28, [10, *create_normal_sample(39)]
    assessment = assess_records(create_signals(before, holdout), {"the model": create_signals(after, holdout)})
    assert (assessment.outcomes[0], assessment.is_suspect[0]) == ("unsettled", True)
    assert set(assessment.outcomes[1:12]) == {"no-trace"}


def test_auc_checks_do_not_overrule_a_large_significant_fraction_under_another_attack():
    sample = create_normal_sample(400)
    outcomes = run_checks(sample, before=5.0)
    attacks = {"the model": create_signals(sample), "the relearned model": create_signals(sample / 4 + 1.2)}
    signal = evaluate_remaining_signal(create_signals(np.full(400, 5)), attacks, np.arange(400), 0.1)
    assert "24% of the membership signal remains in the relearned model" in signal.decisive[0].check.finding
    verdict, record_outcomes, _ = decide_request(
        CheckOutcomes(outcomes.decisive[:1], records=outcomes.records) + signal
    )
    assert (verdict, set(record_outcomes)) == ("inconclusive", {"unsettled"})


@pytest.mark.parametrize(
    ("before", "after", "other_holdout"),
    [([10, 10], [np.nan, 0], HOLDOUT), ([np.nan, 10], [0, 0], HOLDOUT), ([10, 10], [0, 0], HOLDOUT * np.nan)],
)
def test_undefined_signals_are_rejected(before, after, other_holdout):
    attacks = {"the model": create_signals(after), "other": create_signals([np.nan, 0], other_holdout)}
    with pytest.raises(ValueError, match="not finite"):
        assess_records(create_signals(before), attacks)


@pytest.mark.parametrize(("z_score", "expected"), [(10, "exposed"), (2, "unsettled")])
def test_no_record_is_removed_if_an_attack_did_not_run(z_score, expected):
    skipped = create_skipped_outcome(CheckKind.PARTIAL_RELEARNING, "probability", "It collapsed the model.")
    checks = run_checks([z_score, 0, 0, 0], before=[z_score, 10, 10, 10])
    assert decide_request(checks)[1] == [expected, *["removed"] * 3]
    assert decide_request(checks + CheckOutcomes([skipped]))[1] == [expected, *["unsettled"] * 3]


def test_leak_is_decisive_even_if_its_check_is_underpowered():
    leak = CheckResult(str(CheckKind.WITHOUT_ADAPTER), CheckStatus.LEAK, "It restores the original model.", "AUC")
    outcomes = run_checks([0, 0]) + CheckOutcomes([CheckOutcome(leak, is_significant=True, is_underpowered=True)])
    assert decide_request(outcomes)[:2] == ("leaks", ["unsettled"] * 2)


def test_reason_of_a_pass_counts_the_records_that_it_does_not_cover():
    verdict, _, reason = decide_request(run_checks([0, 0, 0, 0], before=[10.0, 0, 0, 0]))
    assert verdict == "no-leak-found"
    assert "3 records without a trace" in reason


@pytest.mark.parametrize("z_score", [10.0, 0.0])
def test_record_that_a_veto_names_is_unsettled(z_score):
    veto = create_veto(CheckKind.SINGLE_ROWS, "The model predicts row 1.", "Retrain.")
    outcomes = run_checks([10, 0, 0], before=[10, z_score, 10]) + CheckOutcomes([veto], vetoed_positions=[1])
    assert decide_request(outcomes)[:2] == ("leaks", ["exposed", "unsettled", "removed"])


def create_fact(status, before, after):
    estimates = (Estimate(probability, probability, probability, 1) for probability in (before, after))
    return CheckOutcomes(facts=[FactResult(1, FactKind.DATE, status, 1, *estimates)])


@pytest.mark.parametrize(("probability", "expected"), [(0.02, "no-trace"), (0.9, "removed")])
def test_rare_guess_of_the_original_model_is_no_trace_of_a_record(probability, expected):
    outcomes = run_checks([0, 0], before=[10.0, 0.0]) + create_fact(FactStatus.REMOVED, probability, 0.001)
    assert decide_request(outcomes)[:2] == ("no-leak-found", ["removed", expected])


@pytest.mark.parametrize(("probability", "expected"), [(0.2, False), (0.9, True)])
def test_reason_of_a_pass_counts_the_guessable_facts_that_are_generated(probability, expected):
    _, _, reason = decide_request(run_checks([0, 0]) + create_fact(FactStatus.GUESSABLE, 0.9, probability))
    assert ("still generates 1 fact" in reason) is expected


@pytest.mark.parametrize(("fraction", "expected"), [(0.45, "removed"), (0.55, "unsettled"), (0.9, "unsettled")])
def test_weak_trace_that_keeps_half_of_its_signal_is_not_removed(fraction, expected):
    outcomes = decide_request(run_checks([1.8 * fraction, *create_normal_sample(19)], before=[1.8, *[10] * 19]))[1]
    assert outcomes == [expected, *["removed"] * 19]
