"""Whether the rejected answers of forgotten preference pairs still show that they were trained on.

Preference training lowers their likelihood, and fine-tuning on both sides raises it, so both directions are tested.
The check can only veto: the other checks, on the chosen answers, must show the removal.
"""

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.decision import ADDITIONAL_ATTACKS_LEVEL, EXACT_REMEDY, CheckOutcomes, create_veto
from untrain.errors import format_count, format_values
from untrain.models.tokenization import TokenizedDataset
from untrain.results.audit import CheckKind, format_check_name
from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_CONTROL_COUNT, find_outliers, standardize_scores
from untrain.tasks.causal_lm.scorer import CausalLMScorer

REJECTED_ANSWERS_CHECK = format_check_name(CheckKind.MEMBERSHIP, "of rejected answers")


def _encode_rejected_answers(rows: TokenizedDataset, max_count: int) -> TokenizedDataset:
    """Earlier turns are the same on both sides of a chat, so only its last answer is scored."""
    records = [record.rejected for record in rows.records if record.rejected][:max_count]
    examples = [rows.encoder(record, "A rejected answer")[0 if record.text else -1 :] for record in records]
    return TokenizedDataset(records, examples, rows.encoder)


def check_rejected_answers(context: CausalLMAuditContext) -> CheckOutcomes:
    """Return a veto if a rejected answer keeps half of its deviation from those of the holdout set."""
    forget_set = context.request.forget_set
    pair_indices = context.split.forget_indices[[record.rejected is not None for record in forget_set.records]]
    if context.is_exact or context.original is None or len(pair_indices) == 0:
        return CheckOutcomes()
    # The pairs come from the whole holdout set, since `holdout_sample` may consist of rows in other formats.
    sets = [
        _encode_rejected_answers(forget_set, len(forget_set)),
        _encode_rejected_answers(context.request.holdout_set, len(context.holdout_sample)),
    ]
    if len(sets[1]) < MIN_CONTROL_COUNT:
        finding = f"The holdout set has {format_count(len(sets[1]), 'preference pair')}, too few to compare them with."
        remedy = f"Pass a holdout set with at least {MIN_CONTROL_COUNT} preference pairs."
        return CheckOutcomes([create_veto(REJECTED_ANSWERS_CHECK, finding, remedy)])
    control = next(iter(context.control_models), None)
    baselines = [control.compute_log_likelihoods(rows) if control else np.zeros(len(rows)) for rows in sets]

    def compute_z_scores(model: CausalLMScorer) -> tuple[Floats, Floats]:
        forget_scores, holdout_scores = map(model.compute_log_likelihoods, sets)
        return standardize_scores(forget_scores, baselines[0], holdout_scores, baselines[1])

    (scores, holdout_scores), (original_scores, _) = map(compute_z_scores, (context.unlearned, context.original))
    for sign, direction in ((-1, "less"), (1, "more")):
        outliers = find_outliers(sign * scores, sign * original_scores, [sign * holdout_scores])
        if outliers.p_value < ADDITIONAL_ATTACKS_LEVEL:
            indices = sorted(pair_indices[outliers.indices].tolist())
            finding = (
                f"In {format_count(len(indices), 'row')}, at {format_values(indices)}, the rejected answer is still "
                f"far {direction} likely than in unseen pairs, as under the original model."
            )
            return CheckOutcomes([create_veto(REJECTED_ANSWERS_CHECK, finding, EXACT_REMEDY)], vetoed_positions=indices)
    return CheckOutcomes()
