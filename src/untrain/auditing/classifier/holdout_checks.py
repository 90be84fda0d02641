"""Whether the unlearning of a classifier trained on the holdout set."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.decision import CheckOutcomes, create_trained_holdout_veto

MAX_CORRECTED_FRACTION, SIGNIFICANCE_LEVEL = 0.5, 0.001


def check_holdout_training(context: ClassifierAuditContext) -> CheckOutcomes:
    """Return a veto if the model corrects most holdout errors that the original model shares with the controls.

    Removing poisoned records corrects errors too, but only those that a control model does not make.
    """
    holdout = context.request.holdout
    if holdout is None or not len(context.membership_rows) or context.is_exact or context.positive_control is None:
        return CheckOutcomes()

    def find_errors(model: ClassifierScorer) -> NDArray[np.bool_]:
        return np.asarray(model.holdout_logits.argmax(1).numpy() != holdout.labels)

    def is_mostly_corrected(rows: NDArray[np.bool_]) -> bool:
        corrected_count = int(is_correct[rows].sum())
        return bool(bdtrc(corrected_count - 1, int(rows.sum()), MAX_CORRECTED_FRACTION) < SIGNIFICANCE_LEVEL)

    is_correct = ~find_errors(context.unlearned)
    is_error = find_errors(context.positive_control) & ~np.isin(holdout.labels, context.request.removed_classes)
    if not is_mostly_corrected(is_error):  # tested first, since a control model may have to be trained
        return CheckOutcomes()
    for control in context.control_models:
        is_error &= find_errors(control)
    if not (context.control_models and is_mostly_corrected(is_error)):
        return CheckOutcomes()
    evidence = (
        f"The model is correct on {is_correct[is_error].sum():,} of the {is_error.sum():,} holdout records that the "
        "original model and the control models all misclassify."
    )
    return CheckOutcomes([create_trained_holdout_veto(evidence)])
