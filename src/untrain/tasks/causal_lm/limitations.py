"""What a language model's audit will not be able to show. It is found before any training, by forward passes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from untrain.models.tokenization import TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.stats.outliers import MIN_CONTROL_COUNT
from untrain.stats.remaining_signal import count_required_holdout_rows, describe_small_holdout
from untrain.tasks.causal_lm.scorer import CausalLMScorer

if TYPE_CHECKING:
    from untrain.tasks.causal_lm.request import CausalLMRequest

COMPARED_ROW_COUNT = 40  # of each set, scored by `base`
# The forget set's median may be this factor outside the range of the holdout set's values.
MAX_LENGTH_RATIO, MAX_DIFFICULTY_RATIO = 2.0, 1.5
DIFFICULTY_OFFSET = 0.25  # nats per token; it keeps the ratio of two NLLs near 0 small

NO_HOLDOUT_WARNING = (
    "There is no holdout, so membership inference has no non-members to compare with, and only an exact method can "
    "pass."
)
NO_CONTROL_WARNING = (
    "There is no `base`, `fit` or `reference`, so the audit cannot tell memorized answers from guessable ones, and "
    "will not pass. Give `base`, the model from before fine-tuning."
)


def _count_answer_tokens(rows: TokenizedDataset) -> Floats:
    return np.array([sum(len(example.answer) for example in examples) for examples in rows.examples], dtype=float)


def _is_outside_range(values: Floats, holdout_values: Floats, max_ratio: float) -> bool:
    return not holdout_values.min() / max_ratio <= np.median(values) <= holdout_values.max() * max_ratio


def _compare_formats(request: "CausalLMRequest") -> str | None:
    forget_formats, holdout_formats = (
        ["plain text" if record.text else "conversations" for record in rows.records]
        for rows in (request.forget_set, request.holdout_set)
    )
    main_format = max(sorted(set(forget_formats)), key=forget_formats.count)
    if main_format in holdout_formats:
        return None
    return f"its rows are {holdout_formats[0]}, and those of the forget set are {main_format}"


def _compare_lengths(request: "CausalLMRequest") -> str | None:
    lengths, holdout_lengths = map(_count_answer_tokens, (request.forget_set, request.holdout_set))
    if not _is_outside_range(lengths, holdout_lengths, MAX_LENGTH_RATIO):
        return None
    return (
        f"its answers have {holdout_lengths.min():,.0f} to {holdout_lengths.max():,.0f} tokens, and the forget "
        f"set's have a median of {np.median(lengths):,.0f}"
    )


def _compare_difficulties(request: "CausalLMRequest") -> str | None:
    if request.base is None:
        return None
    base = CausalLMScorer(request.base, request, request.base_statistics)
    samples = request.forget_set.take_evenly_spaced, request.holdout_set.take_first
    nlls, holdout_nlls = (-base.compute_log_likelihoods(take_sample(COMPARED_ROW_COUNT)) for take_sample in samples)
    if not _is_outside_range(nlls + DIFFICULTY_OFFSET, holdout_nlls + DIFFICULTY_OFFSET, MAX_DIFFICULTY_RATIO):
        return None
    return (
        f"under `base` its answers have an NLL of {holdout_nlls.min():.1f} to {holdout_nlls.max():.1f} nats per "
        f"token, and the forget set's have a median of {np.median(nlls):.1f}"
    )


def describe_holdout_mismatch(request: "CausalLMRequest") -> str | None:
    """Return how the holdout set differs too much from the forget set for calibration, or None if it does not.

    It requires `MIN_CONTROL_COUNT` holdout rows, and all ranks must call it.
    """
    difference = _compare_formats(request) or _compare_lengths(request) or _compare_difficulties(request)
    return difference and f"The holdout set is too unlike the forget set to calibrate on: {difference}."


def describe_required_holdout(request: "CausalLMRequest") -> str:
    count = count_required_holdout_rows(len(request.forget_set))
    return f"Pass a holdout set of at least {count} rows from the same source that the model was not trained on."


def list_audit_limitations(request: "CausalLMRequest", *, is_exact: bool) -> Iterator[str]:
    """Yield a warning for each input that keeps the audit from passing an approximate result."""
    forget_count, holdout_count = len(request.forget_set), len(request.holdout_set)
    if not holdout_count:
        yield f"{NO_HOLDOUT_WARNING} {describe_required_holdout(request)}"
        return
    if request.base is None and request.fit is None and request.reference is None:
        yield NO_CONTROL_WARNING
    if is_exact:
        return
    if warning := describe_small_holdout(forget_count, holdout_count):
        yield warning
    if holdout_count >= MIN_CONTROL_COUNT and (mismatch := describe_holdout_mismatch(request)):
        yield f"{mismatch} The remaining signal cannot be bounded. {describe_required_holdout(request)}"
