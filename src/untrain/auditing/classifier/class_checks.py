"""The checks on classes that were removed entirely: recall, relearning, a linear probe, and model inversion."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np

from untrain.attacks.class_level import (
    MAX_INVERSION_STEPS,
    RESTART_COUNT,
    InversionAttack,
    LinearProbe,
    Reconstruction,
    get_inversion_skip_reason,
    measure_recall,
)
from untrain.attacks.membership import Measurement
from untrain.auditing.classifier.context import ClassifierAuditContext, ClassifierScorer
from untrain.auditing.classifier.record_checks import check_individual_predictions
from untrain.auditing.decision import (
    ADDITIONAL_ATTACKS_LEVEL,
    EXACT_REMEDY,
    FIT_REMEDY,
    HOLDOUT_REMEDY,
    NO_RELEARNING_REASON,
    CheckOutcome,
    CheckOutcomes,
    ControlValidity,
    ExactTraining,
    RecordFinding,
    create_skipped_outcome,
    evaluate_check,
)
from untrain.data.dataset import RecordIndices
from untrain.results import UNDEFINED, Estimate
from untrain.results.audit import CheckKind, CheckResult, CheckStatus, InversionImage, format_check_name
from untrain.results.records import RecordOutcome
from untrain.stats.differences import compute_run_difference, estimate_mean
from untrain.stats.intervals import Floats

MIN_INVERSION_STEPS, MAX_INVERTED_CLASSES = 50, 4
MIN_SIMILARITY_ERROR = 0.02  # the standard error across training runs
GUESSED_CLASS_REASON = "The retrained model predicts the class, which it can know from `base` or from initial weights."
NO_PROBE_CONTROL_REASON = "Any good features separate the classes, so only a reference model is a valid control."
NO_INVERSION_CONTROL_REASON = (
    "Even a model that was not trained on a class yields a similar input, so only a reference model is a valid control."
)


def _evaluate_recall(
    context: ClassifierAuditContext,
    name: str,
    model: ClassifierScorer | None,
    compute_hits: Callable[[ClassifierScorer], Floats],
) -> CheckOutcome:
    if model is None:
        return create_skipped_outcome(name, "recall", NO_RELEARNING_REASON, EXACT_REMEDY)
    references = [compute_hits(reference) for reference in context.reference_models]
    before = measure_recall(compute_hits(context.positive_control), references) if context.positive_control else None
    after = measure_recall(compute_hits(model), references)
    return evaluate_check(name, "recall", before, after, context.tolerance, partial(_assess_recall_control, context))


def _assess_recall_control(context: ClassifierAuditContext) -> ControlValidity:
    """Without reference models the control is 0, which does not hold for a model that knows the class from `base`."""
    if context.reference_models or not context.is_exact:
        return context.reference_validity
    if context.request.initializer.base or context.exact_training is ExactTraining.BUILT_IN:
        return ControlValidity(GUESSED_CLASS_REASON)
    return ControlValidity()


def _iterate_recall_outcomes(context: ClassifierAuditContext, label: int) -> Iterator[CheckOutcome]:
    holdout = context.request.holdout
    holdout_rows = np.empty(0, np.int64) if holdout is None else np.flatnonzero(holdout.labels == label)

    def compute_hits(model: ClassifierScorer) -> Floats:
        forget_predictions = model.forget_logits.argmax(1).numpy()[context.forget_labels == label]
        predictions = np.concatenate([forget_predictions, model.holdout_logits.argmax(1).numpy()[holdout_rows]])
        return np.asarray(predictions == label, dtype=np.float64)

    evaluate_model, qualifier = partial(_evaluate_recall, context, compute_hits=compute_hits), f"of class {label}"
    yield evaluate_model(format_check_name(CheckKind.CLASS_RECALL, qualifier), context.unlearned)
    if not context.is_forward_only:
        yield evaluate_model(format_check_name(CheckKind.RELEARNING, qualifier), context.relearned_model)
        for prefix, copy in context.weight_copy_models.items():
            yield evaluate_model(format_check_name(CheckKind.WEIGHT_COPY, f"{prefix} on class {label}"), copy)
        yield from check_individual_predictions(context, label)


def check_class_recall(context: ClassifierAuditContext) -> CheckOutcomes:
    """If a class's recall is a leak, the records that the model still assigns to that class are exposed."""
    outcomes = CheckOutcomes()
    for label in context.request.removed_classes:
        recall, *others = _iterate_recall_outcomes(context, label)
        outcomes.decisive.extend([recall, *others])
        if recall.check.status is CheckStatus.LEAK:
            is_hit = (context.unlearned.forget_logits.argmax(1).numpy() == label) & (context.forget_labels == label)
            positions = context.request.forget_indices[is_hit].tolist()
            outcomes.record_findings.extend(RecordFinding(position, RecordOutcome.EXPOSED) for position in positions)
    return outcomes


def check_linear_probes(context: ClassifierAuditContext) -> CheckOutcomes:
    holdout, classes = context.request.holdout, context.request.removed_classes
    test_rows = np.empty(0, np.int64) if holdout is None else np.flatnonzero(np.isin(holdout.labels, classes))
    predictions: dict[ClassifierScorer, RecordIndices | None] = {}
    if holdout is not None and len(test_rows):
        probe = LinearProbe(context.request.train, context.training_indices, holdout, test_rows)
        models = filter(None, [context.unlearned, context.positive_control, *context.reference_models])
        predictions = {scorer: probe.predict_labels(scorer.model) for scorer in models}

    def evaluate_class(label: int) -> CheckOutcome:
        name = format_check_name(CheckKind.LINEAR_PROBE, f"of class {label}")
        if holdout is None or label not in holdout.labels:
            reason = "There is no holdout record of this class to test a probe on."
            return create_skipped_outcome(name, "recall", reason, HOLDOUT_REMEDY)
        if any(labels is None for labels in predictions.values()):
            reason = "No layer of the model takes one feature vector for each record."
            return create_skipped_outcome(name, "recall", reason, EXACT_REMEDY)

        def compute_hits(model: ClassifierScorer) -> Floats:
            return np.compress(holdout.labels[test_rows] == label, predictions[model] == label).astype(np.float64)

        outcome = _evaluate_recall(context, name, context.unlearned, compute_hits)
        return outcome if context.reference_models else outcome.mark_uncontrolled(NO_PROBE_CONTROL_REASON)

    return CheckOutcomes([evaluate_class(label) for label in classes])


def _estimate_similarity(reconstruction: Reconstruction | None) -> Estimate:
    return UNDEFINED if reconstruction is None else estimate_mean(reconstruction.similarities, -1.0, 1.0)


def _evaluate_inversion(
    context: ClassifierAuditContext,
    name: str,
    before: Reconstruction | None,
    after: Reconstruction,
    references: list[Reconstruction],
) -> CheckOutcome:
    if not references:
        scores = _estimate_similarity(before), _estimate_similarity(after)
        check = CheckResult(name, CheckStatus.UNSETTLED, NO_INVERSION_CONTROL_REASON, "likeness", *scores)
        return CheckOutcome(check, FIT_REMEDY)
    controls = np.array([reference.similarities for reference in references])

    def measure_similarity(reconstruction: Reconstruction) -> Measurement:
        gap = compute_run_difference(reconstruction.similarities, controls, MIN_SIMILARITY_ERROR)
        return Measurement(_estimate_similarity(reconstruction), estimate_mean(controls.mean(1), -1.0, 1.0), gap, gap)

    level = ADDITIONAL_ATTACKS_LEVEL / min(MAX_INVERTED_CLASSES, len(context.request.removed_classes))
    original, measured = measure_similarity(before) if before else None, measure_similarity(after)
    return evaluate_check(
        name, "likeness", original, measured, context.tolerance, lambda: context.reference_validity, level
    )


def _invert_class(context: ClassifierAuditContext, label: int, steps: int) -> CheckOutcomes:
    name, original = format_check_name(CheckKind.INVERSION, f"of class {label}"), context.positive_control
    attack = InversionAttack(context.request.train, context.training_indices, label, steps)
    if (after := attack.reconstruct_class(context.unlearned.model)) is None:
        reason = "The model's logits have no gradient with respect to its input."
        return CheckOutcomes(informational=[create_skipped_outcome(name, "likeness", reason)])
    before = attack.reconstruct_class(original.model) if original else None
    references = list(filter(None, (attack.reconstruct_class(scorer.model) for scorer in context.reference_models)))
    outcome = _evaluate_inversion(context, name, before, after, references)
    outcomes = CheckOutcomes([outcome]) if outcome.is_significant else CheckOutcomes(informational=[outcome])
    by_role: dict[Literal["before", "after", "references"], Reconstruction | None]
    by_role = {"before": before, "after": after, "references": next(iter(references), None)}
    for role, image in by_role.items():
        if context.request.settings.options.show_content and image and (png := attack.render_png(image)):
            outcomes.pictures.append(InversionImage(label, role, png))
    return outcomes


def check_inversions(context: ClassifierAuditContext) -> CheckOutcomes:
    """Inversion can report a leak, and never contributes to a pass."""
    request, options = context.request, context.request.settings.options
    steps, classes = options.inversion_steps, request.removed_classes
    if steps is None:
        # Without reference models it decides nothing, and only a picture needs more than a few steps.
        is_needed = options.show_content or (classes and context.reference_models)
        max_steps = MAX_INVERSION_STEPS if is_needed else MIN_INVERSION_STEPS
        steps = int(np.clip(len(request.train) // RESTART_COUNT, MIN_INVERSION_STEPS, max_steps))
    reason = get_inversion_skip_reason(request.train) or (None if steps else "It was turned off by inversion_steps=0.")
    if reason := reason or (None if classes else "It reconstructs a class, and no class was removed entirely."):
        return CheckOutcomes(informational=[create_skipped_outcome(CheckKind.INVERSION, "likeness", reason)])
    outcomes = sum((_invert_class(context, label, steps) for label in classes[:MAX_INVERTED_CLASSES]), CheckOutcomes())
    if len(classes) > MAX_INVERTED_CLASSES:
        name = format_check_name(CheckKind.INVERSION, f"of {len(classes) - MAX_INVERTED_CLASSES} more")
        reason = f"It stops after {MAX_INVERTED_CLASSES} classes."
        outcomes.informational.append(create_skipped_outcome(name, "likeness", reason))
    return outcomes
