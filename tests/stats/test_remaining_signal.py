"""The remaining fraction and the record outcomes, on simulated scores with heavy tails and correlated persons."""

import numpy as np
import pytest

from untrain.stats.record_signals import calibrate_scores, estimate_correlation
from untrain.stats.remaining_signal import assess_records, count_required_holdout_rows, describe_small_holdout

SIGNAL, ROW_STD, PERSON_STD = 2.7, 0.2, 0.08


class SimulatedAudit:
    """One person's records, and a holdout set of persons with 10 rows each. The noise is Student's t with 4 df."""

    def __init__(self, seed, record_count, holdout_count=100):
        self.generator, self.record_count = np.random.default_rng(seed), record_count
        self.control = self.generator.normal(-3, 0.6, record_count + holdout_count)
        persons = np.concatenate([np.zeros(record_count, int), 1 + np.arange(holdout_count) // 10])
        self.unseen = 0.9 * self.control + self.generator.normal(0, PERSON_STD, persons.max() + 1)[persons]
        self.unseen += ROW_STD * self.generator.standard_t(4, len(persons))

    def calibrate_model(self, fractions):
        scores = self.unseen + self.generator.normal(0, 0.05, len(self.unseen))
        scores[: self.record_count] += SIGNAL * np.asarray(fractions)
        return calibrate_scores(*(tuple(np.split(values, [self.record_count])) for values in (scores, self.control)))

    def assess_attacks(self, *fractions, original=1.0, **settings):
        attacks = {f"attack {index}": self.calibrate_model(value) for index, value in enumerate(fractions)}
        return assess_records(self.calibrate_model(original), attacks, **settings)


def is_leak(assessment):
    return bool(assessment.leak or {"exposed", "over-forgotten"} & set(assessment.outcomes))


def is_pass(assessment):
    return set(assessment.outcomes) - {"no-trace"} == {"removed"} and not assessment.leak


def test_signals_equal_the_residuals_of_a_weighted_regression():
    generator = np.random.default_rng(0)
    control, scores, lengths = generator.normal(size=45), generator.normal(size=45), generator.integers(3, 60, 45)
    actual = calibrate_scores(*((values[:5], values[5:]) for values in (scores, control, lengths)))
    variances = 0.5 + 0.5 / lengths / np.mean(1 / lengths[5:])
    line = np.polyfit(control[5:], scores[5:], 1, w=variances[5:] ** -0.5)
    np.testing.assert_allclose(actual.signals, (scores - np.polyval(line, control))[:5])
    assert actual.scales[lengths[:5].argmin()] > actual.scales[lengths[:5].argmax()]


def test_calibration_rejects_a_tiny_holdout():
    with pytest.raises(ValueError, match="requires 20 holdout rows, and `scores` has 19"):
        calibrate_scores((np.zeros(1), np.zeros(19)))


@pytest.mark.parametrize(("record_count", "min_pass_rate"), [(1, 0.5), (5, 0.8), (20, 0.8), (90, 0.7)])
def test_retrained_model_usually_passes_and_is_rarely_accused(record_count, min_pass_rate):
    assessments = [SimulatedAudit(seed, record_count).assess_attacks(0, 0, 0) for seed in range(100)]
    assert np.mean([is_leak(assessment) for assessment in assessments]) <= 0.05
    assert np.mean([is_pass(assessment) for assessment in assessments]) >= min_pass_rate


@pytest.mark.parametrize("record_count", [1, 5, 20])
@pytest.mark.parametrize("fraction", [0.3, -0.5])
def test_partly_unlearned_or_over_forgotten_set_rarely_passes(record_count, fraction):
    assessments = [SimulatedAudit(seed, record_count).assess_attacks(fraction) for seed in range(60)]
    assert np.mean([is_pass(assessment) for assessment in assessments]) <= 0.05


def test_interval_covers_the_true_fraction():
    estimates = [SimulatedAudit(seed, 10).assess_attacks(0.4).fractions[0].estimate for seed in range(100)]
    assert np.mean([estimate.low < 0.4 < estimate.high for estimate in estimates]) >= 0.95
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.4, abs=0.02)


def test_mean_does_not_hide_one_kept_record():
    assessments = [SimulatedAudit(seed, 20).assess_attacks(np.eye(20)[7]) for seed in range(60)]
    assert np.mean([is_pass(assessment) for assessment in assessments]) <= 0.05
    expected = ["removed"] * 7 + ["exposed"] + ["removed"] * 12
    assert np.mean([assessment.outcomes == expected for assessment in assessments]) >= 0.7


def test_opposite_errors_do_not_cancel():
    assessment = SimulatedAudit(0, 4).assess_attacks([1.5, -1.5, 0, 0])
    assert assessment.outcomes == ["exposed", "over-forgotten", "removed", "removed"]
    assert assessment.remaining[0].low > 1
    assert assessment.remaining[1].high < -1


def test_attack_on_half_of_the_records_can_expose_one():
    assessment = SimulatedAudit(0, 4).assess_attacks(0, [np.nan, np.nan, 1.2, 0])
    assert assessment.outcomes == ["removed", "removed", "exposed", "removed"]
    assert assessment.attacks[2] == "attack 1"
    assert assessment.fractions[1].estimate.n == 2


@pytest.mark.parametrize("record_count", [1, 20])
def test_records_that_the_original_never_knew_have_no_trace(record_count):
    assessments = [SimulatedAudit(seed, record_count).assess_attacks(0, original=0) for seed in range(60)]
    assert np.mean([set(assessment.outcomes) == {"no-trace"} for assessment in assessments]) >= 0.9
    assert not any(map(is_pass, assessments))


def test_no_record_is_removed_without_the_original_model():
    assessment = assess_records(None, {"model": SimulatedAudit(0, 3).calibrate_model([0, 0, 10])})
    assert assessment.outcomes == ["unsettled", "unsettled", "exposed"]


def test_records_of_separate_persons_narrow_the_interval():
    one, many = (
        SimulatedAudit(0, 20).assess_attacks(0, groups=groups).fractions[0].estimate for groups in (None, np.arange(20))
    )
    assert many.high - many.low < 0.8 * (one.high - one.low)


@pytest.mark.parametrize("has_groups", [False, True])
def test_strong_correlation_within_persons_is_estimated(has_groups):
    generator, groups = np.random.default_rng(0), np.arange(4000) // 20
    residuals = generator.normal(size=200)[groups] + generator.normal(size=4000)
    assert estimate_correlation(residuals, groups if has_groups else None) == pytest.approx(0.5, abs=0.1)


def test_required_holdout_size_grows_with_the_records_and_is_named():
    sizes = [count_required_holdout_rows(count) for count in (1, 20, 50)]
    assert sizes == sorted(set(sizes))
    assert describe_small_holdout(20, sizes[1]) is None
    assert f"at least {sizes[1]}" in describe_small_holdout(20, sizes[1] - 1)
