"""Whether the unlearning of a language model trained on the holdout set.

The test counts top-1 predictions, which unlike the NLL do not depend on a model's temperature. It skips the tokens that
`base` or a control predicts, so a model that only moved toward one of them gains nothing.
"""

import math

import numpy as np

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.decision import CheckOutcomes, create_trained_holdout_veto
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.scorer import CausalLMScorer

MIN_ACCURACY_GAIN, MIN_GAIN_SCORE = 0.02, 3.0  # over the original model; the latter in standard errors over rows


def check_holdout_training(context: CausalLMAuditContext) -> CheckOutcomes:
    """Return a veto if the model predicts significantly more of the holdout set's hard tokens than the original did."""
    if context.is_exact or context.original is None or not context.workload.can_calibrate:
        return CheckOutcomes()

    def list_hits(model: CausalLMScorer) -> list[Floats]:
        return [row.is_top_token for row in model.compute_token_statistics(context.holdout_sample)]

    controls = [list_hits(model) for model in (*context.control_models, context.base) if model]
    rows = zip(list_hits(context.unlearned), list_hits(context.original), *controls, strict=True)
    counts = []  # [rows, 3]: the hard tokens, and those that the audited and the original model predict
    for after, before, *control_hits in rows:
        is_hard = sum(control_hits, np.zeros(len(after))) == 0
        counts.append((is_hard.sum(), after[is_hard].sum(), before[is_hard].sum()))
    token_counts, after_counts, before_counts = np.transpose(counts)
    gains, token_count = after_counts - before_counts, token_counts.sum()
    # Under the null hypothesis the gain of each row is symmetric around 0.
    if gains.sum() <= max(MIN_ACCURACY_GAIN * token_count, MIN_GAIN_SCORE * math.hypot(*gains)):
        return CheckOutcomes()
    evidence = (
        f"The model predicts {after_counts.sum() / token_count:.0%} of the holdout set's tokens that no control "
        f"predicts, and the original model {before_counts.sum() / token_count:.0%}."
    )
    return CheckOutcomes([create_trained_holdout_veto(evidence)])
