"""A classifier's loss of utility, from the predictions before and after unlearning.

A retrained model differs from the original as any two training runs do. So its loss of accuracy must also be
significant, and a common class may trade more recall with the classes that it is confused with.
"""

import numpy as np

from untrain.auditing.classifier.context import ClassifierScorer
from untrain.data.dataset import RecordIndices
from untrain.evaluation.labels import merge_classes
from untrain.evaluation.paired import PairedPredictions
from untrain.evaluation.predictions import parse_predictions
from untrain.evaluation.slices import SliceFinder
from untrain.results.damage import UtilityReport
from untrain.results.evaluation import SliceChange, format_class_slice_name
from untrain.stats.intervals import compute_mcnemar_p_value
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.classifier.training import select_validation_set
from untrain.training.class_balance import ValidationSet

ACCURACY_ALPHA = 0.05  # two-sided, as the reported confidence interval
MEMORIZATION_NOTE = (
    "Accuracy was measured on training records, which the original model may have memorized, so the loss on new "
    "records may be smaller. Give `holdout` to measure it."
)


def _format_class_name(request: ClassifierRequest, label: str) -> str:
    """A removed class may be named after a person, so only its index is reported."""
    has_name = request.class_names and int(label) not in request.removed_classes
    return f"{label} {request.class_names[int(label)]}" if has_name else label


def _pair_predictions(labels: RecordIndices, *predictions: RecordIndices) -> PairedPredictions:
    runs = [parse_predictions(labels, predicted) for predicted in predictions]
    classes = merge_classes(*(run.classes for run in runs))
    return PairedPredictions(*(run.remap_classes(classes) for run in runs))


def _compare_slices(request: ClassifierRequest, pair: PairedPredictions, notes: list[str]) -> list[SliceChange]:
    if request.groups is None:
        return []
    indices, settings = request.utility_rows[1], request.settings
    if not (is_reported := request.groups.is_reported[indices]).any():
        notes.append("No group of `by` has retained training records, so `max_damage` applies only overall.")
        return []
    pair = PairedPredictions(pair.before[is_reported], pair.after[is_reported])
    groups = request.groups.columns.iloc[indices[is_reported]]
    finder = SliceFinder(groups, seed=int(settings.seed), has_explicit_columns=True)
    return pair.compare_slices(groups, finder, float(settings.max_damage), notes)


def _predict_labels(scorer: ClassifierScorer, rows: ValidationSet) -> RecordIndices:
    supplement = rows[np.flatnonzero(rows.is_supplement)]
    return np.concatenate(
        [scorer.predictions, supplement.score(scorer.model, cache=scorer.logit_cache).argmax(1).numpy()]
    )


def find_class_damage(
    before: ClassifierScorer, after: ClassifierScorer, *, is_exact: bool = False
) -> list[SliceChange]:
    """Return a slice for each group of classes that lost significant recall, the largest loss first."""
    request = after.request
    rows = select_validation_set(request)
    predictions = _predict_labels(before, rows), _predict_labels(after, rows)
    max_damage, slices = float(request.settings.max_damage), []
    for group in rows.find_damaged_groups(*predictions, max_damage, is_retrained=is_exact):
        members = np.isin(rows.labels, group)
        if len(group) > 1:
            members &= ~rows.is_supplement
            name = format_class_slice_name(f"the {len(group):,} rarest classes")
        else:
            name = format_class_slice_name(f"class {_format_class_name(request, str(group[0]))}")
        if rows.records is request.holdout and rows.is_supplement[members].any():
            name += " on holdout and retained training records"
        pair = _pair_predictions(rows.labels[members], *(predicted[members] for predicted in predictions))
        recall = pair.compare_accuracy()
        slices.append(SliceChange(name, found=False, size=int(members.sum()), accuracy=recall, damaged=True))
    return sorted(slices, key=lambda entry: entry.accuracy.change.value or 0.0)


def _is_significant_loss(pair: PairedPredictions) -> bool:
    return compute_mcnemar_p_value(int(pair.is_broken.sum()), int(pair.is_fixed.sum())) < ACCURACY_ALPHA


def measure_damage(
    before: ClassifierScorer, after: ClassifierScorer, notes: list[str], *, is_exact: bool = False
) -> UtilityReport:
    """`is_exact` means that `after` was retrained, and is not a modification of `before`."""
    request = after.request
    records, indices = request.utility_rows
    retained = overall = _pair_predictions(records.labels[indices], before.predictions, after.predictions)
    is_holdout = records is request.holdout
    if is_holdout and len(indices) < len(records):
        predictions = (model.holdout_logits.argmax(1).numpy() for model in (before, after))
        overall = _pair_predictions(records.labels, *predictions)
    max_damage = float(request.settings.max_damage)
    slices = [*find_class_damage(before, after, is_exact=is_exact), *_compare_slices(request, retained, notes)]
    has_lost_accuracy = retained.has_accuracy_drop(max_damage)
    if is_exact and has_lost_accuracy:
        if not (has_lost_accuracy := _is_significant_loss(retained)):
            notes.append(
                f"Accuracy fell by more than max_damage={max_damage:g}, but on {len(indices):,} records that may be "
                "variation between training runs, so it does not count as damage. A larger `holdout` would settle it."
            )
        elif not is_holdout:
            notes.append(MEMORIZATION_NOTE)
    return UtilityReport(
        measured_on="holdout" if is_holdout else "retained training records",
        accuracy=retained.compare_accuracy(),
        classes={_format_class_name(request, label): change for label, change in overall.compare_classes().items()},
        max_damage=max_damage,
        damaged=has_lost_accuracy or any(entry.damaged for entry in slices),
        slices=slices,
    )
