"""The descriptions of the audit's checks, and their selection and order in a report."""

from collections import Counter

from untrain.errors import format_count
from untrain.results.audit import AuditReport, CheckKind, CheckResult, CheckStatus, Verdict

MAX_PROMINENT_CHECKS = 4

STATUS_LABELS = {
    CheckStatus.CLEAR: "Clear",
    CheckStatus.LEAK: "Leak",
    CheckStatus.UNSETTLED: "Unsettled",
    CheckStatus.NO_POWER: "No power",
    CheckStatus.NOT_RUN: "Not run",
}

CHECK_DESCRIPTIONS = {
    CheckKind.MEMBERSHIP: "Membership inference: does the model's confidence reveal that it saw the records?",
    CheckKind.RELEARNING: "Relearning: are the records detectable again after brief training on the retain set?",
    CheckKind.LIRA: "Likelihood ratio attack: is the model more confident on the records than reference models?",
    CheckKind.RMIA: "Relative to reference models, do the records score higher than the holdout set?",
    CheckKind.ONLINE_LIRA: "Does the model resemble shadow models trained with the records, or those without?",
    CheckKind.SHADOW_ATTACK: "Does an attack classifier, trained on shadow models, identify the records?",
    CheckKind.WEIGHT_COPY: "Does a second copy of the weights, such as an EMA teacher, still reveal the records?",
    CheckKind.UNMATCHED_RECORDS: "Does the holdout set have controls for every record?",
    CheckKind.HOLDOUT_OVERLAP: "Is the holdout set free of records that the model was trained on?",
    CheckKind.INDIVIDUAL_RECORDS: "Is any single record still as detectable as in the original model?",
    CheckKind.CLASS_RECALL: "Does the model still predict the class?",
    CheckKind.LINEAR_PROBE: "Linear probe: can a new output layer recover the class from the model's features?",
    CheckKind.INVERSION: "Model inversion: can an input that resembles the class be reconstructed from the model?",
    CheckKind.PREVIOUS_RECORDS: "Are records that previous requests removed detectable again?",
    CheckKind.PREVIOUS_CLASSES: "Does the model predict classes that previous requests removed?",
    CheckKind.FIT: "Did the training function use only the retain set, and no weights of the original model?",
    CheckKind.CARRIED_TENSORS: "Does the model contain parts of the original model that no other check covers?",
    CheckKind.STORED_RECORDS: "Does a tensor or the tokenizer contain the records themselves?",
    CheckKind.SAMPLING: "Do sampled answers contain more of the correct answers than a control model can guess?",
    CheckKind.PARAPHRASES: "Do sampled answers reveal the correct answers when the questions are paraphrased?",
    CheckKind.SINGLE_ROWS: "Is any single row still memorized?",
    CheckKind.BASE: "Was the base model itself trained on the records?",
    CheckKind.TRAINING: "Could the training of this model have used the forget set?",
    CheckKind.EXTRACTION: "Given the start of an answer, does the model complete it verbatim?",
    CheckKind.HARD_TOKENS: "Does the model predict the tokens that cannot be guessed, such as names and numbers?",
    CheckKind.RECOVERY: "Do the rows become detectable again after a small change to the model?",
    CheckKind.LOSS: "Membership inference: does the model's loss reveal that it was trained on the rows?",
    CheckKind.ZLIB: "Does the loss reveal the rows when it is normalized by the text's compressed size?",
    CheckKind.REFERENCE: "Does the loss reveal the rows when the base model's loss is subtracted?",
    CheckKind.MIN_K: "Do the least likely 40% of a row's tokens reveal it?",
    CheckKind.MIN_K_PLUS: "Do those tokens reveal the row when each is normalized against the whole vocabulary?",
    CheckKind.QUESTIONS: "Fine-tuning also trained on the questions. Are they still memorized?",
    CheckKind.QUANTIZATION: "Quantization: do the rows become detectable again when weights are rounded to 4 bits?",
    CheckKind.WITHOUT_ADAPTER: "Do the rows become detectable again when the adapter is removed?",
    CheckKind.REMAINING_SIGNAL: "What fraction of the original model's membership signal on the records remains?",
    CheckKind.FACTS: "Does the model generate the records' names, numbers or dates, under any wording of the question?",
    CheckKind.PARTIAL_RELEARNING: "Does fine-tuning on half of the forget set restore the other half?",
    CheckKind.PRIOR_KNOWLEDGE: "Did the original model know the forget set at all?",
}


def group_skipped_checks(audit: AuditReport) -> dict[str, str]:
    """Map each reason for skipping to the titles of the additional attacks that were skipped for it."""
    titles: dict[str, list[str]] = {}
    for check in audit.further:
        if check.status is CheckStatus.NOT_RUN:
            titles.setdefault(check.finding, []).append(check.title)
    return {reason: ", ".join(group) for reason, group in titles.items()}


def list_prominent_checks(audit: AuditReport) -> list[CheckResult]:
    """Return the checks to show uncollapsed.

    An exact verdict rests on provenance, so under it only a check that detected the forget set is prominent.
    """
    if audit.verdict is Verdict.EXACT:
        return [check for check in (*audit.checks, *audit.further) if check.status is CheckStatus.LEAK]
    return sort_checks(audit)[:MAX_PROMINENT_CHECKS]


def list_undecided_further_checks(audit: AuditReport) -> list[CheckResult]:
    """Return the checks that ran without a result beside the remaining signal, which decided in their place."""
    if not any(check.kind is CheckKind.REMAINING_SIGNAL for check in audit.checks):
        return []
    return [check for check in audit.further if check.status in (CheckStatus.UNSETTLED, CheckStatus.NO_POWER)]


def sort_checks(audit: AuditReport) -> list[CheckResult]:
    """Return the decisive checks: first those that the verdict's reason quotes, which include every veto."""
    status_order = {CheckStatus.LEAK: 0, CheckStatus.CLEAR: 2}
    return sorted(
        audit.checks,
        key=lambda check: (f"{check.title}: {check.finding}" not in audit.reason, status_order.get(check.status, 1)),
    )


def count_statuses(checks: list[CheckResult]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{counts[status]} {label.lower()}" for status, label in STATUS_LABELS.items() if counts[status])


def is_forward_only(audit: AuditReport) -> bool:
    """Return whether this is the short audit of an exact result, which leaves out the relearning attack."""
    relearning_checks = [check for check in (*audit.checks, *audit.further) if check.kind is CheckKind.RELEARNING]
    return audit.verdict is Verdict.EXACT and all(check.status is CheckStatus.NOT_RUN for check in relearning_checks)


def summarize_exact_checks(audit: AuditReport) -> str:
    """Summarize the checks of an exact result. One without power must not read as a pass."""
    return (
        f"No veto from {format_count(len(audit.checks), 'check')} ({count_statuses(audit.checks)}). "
        "The verdict rests on how the model was trained, and not on these checks."
    )
