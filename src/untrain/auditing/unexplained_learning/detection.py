"""Collect the evidence that the original model learned from other data than `train`.

Each finding states its evidence and the fix, and holds no content of any record. A false finding costs the user an
exact result, so each test allows for what honest training can produce, and abstains where it cannot tell.
"""

from typing import Any

import numpy as np
from torch import nn

from untrain.auditing.unexplained_learning import classifier
from untrain.auditing.unexplained_learning.training_log import TRAINER_STATE_FILE, TrainingLog, read_training_log
from untrain.ledger.reader import Ledger
from untrain.parallel.distributed import get_distributed_context
from untrain.results.exactness import OriginalTraining
from untrain.tasks.base import Request
from untrain.tasks.classifier.request import ClassifierRequest

TOLERATED_ROW_FRACTION = 0.05  # of the rows of `train`; routine deletions this small do not change a model's quality
MISSING_ROWS_FIX = "Retraining would drop the rest. Give all of them as `train`, or your whole training as `fit`."
PREFERENCE_FINDING = (
    f"The model's {TRAINER_STATE_FILE} has the reward metrics of preference tuning or reinforcement learning, which "
    "retraining on `train` would drop. Give your whole training as `fit`, or remove the rows from the model from "
    "before that stage and repeat it."
)


def _get_original_module(request: Request) -> nn.Module:
    module: nn.Module = request.model.module if isinstance(request, ClassifierRequest) else request.model
    return module


def _count_deleted_rows(request: Request) -> int:
    """Return the number of rows that earlier requests removed, and that `train` no longer has."""
    history = request.split.history
    return max(0, sum(len(link.records) for link in history.chain) - len(history.removed_indices))


def _exceeds_rows(trained_count: int, explained_count: float) -> bool:
    return trained_count > (1 + TOLERATED_ROW_FRACTION) * explained_count


def _inspect_log(log: TrainingLog, request: Any, deleted_count: int) -> list[str]:
    findings = [PREFERENCE_FINDING] if log.has_preference_metrics else []
    if log.example_count_range is None:
        return findings
    (low, high), row_count = log.example_count_range, len(request.train)
    if isinstance(request, ClassifierRequest):
        examples_per_row, class_sizes = 1.0, np.bincount(request.train.labels)
        balanced_count = int(class_sizes.max() * np.count_nonzero(class_sizes))
        if not _exceeds_rows(low, balanced_count + deleted_count) and not _exceeds_rows(balanced_count, high):
            return findings  # every class was oversampled to the size of the largest
    else:
        from untrain.auditing.unexplained_learning.causal_lm import estimate_examples_per_row  # imports transformers

        examples_per_row = estimate_examples_per_row(request)
    if _exceeds_rows(low, examples_per_row * (row_count + deleted_count)):
        findings.append(
            f"The model's {TRAINER_STATE_FILE} shows at least {low:,} training examples, and `train` has "
            f"{row_count:,} rows. {MISSING_ROWS_FIX}"
        )
    return findings


def _inspect_ledger(ledger: Ledger, row_count: int, deleted_count: int) -> list[str]:
    trained_count = len(np.unique(np.concatenate([np.empty(0), *(segment.records for segment in ledger.segments)])))
    if not _exceeds_rows(trained_count, row_count + deleted_count):
        return []
    return [f"The ledger shows {trained_count:,} training records, and `train` has {row_count:,}. {MISSING_ROWS_FIX}"]


def _inspect_original_model(request: Any, ledger: Ledger | None, deleted_count: int) -> list[str]:
    log = read_training_log(_get_original_module(request))
    findings = _inspect_log(log, request, deleted_count) if log else []
    if ledger is not None:
        findings += _inspect_ledger(ledger, len(request.train), deleted_count)
    if isinstance(request, ClassifierRequest):
        findings += classifier.find_absent_classes(request, deleted_count)
        return findings + classifier.find_absent_tokens(request, deleted_count)
    from untrain.auditing.unexplained_learning import causal_lm  # imports transformers

    return findings + causal_lm.find_absent_tokens(request, deleted_count)


def _compare_with_retrained_model(request: Any, retrained: Any, deleted_count: int) -> list[str]:
    if isinstance(request, ClassifierRequest):
        return []  # the utility report compares the two on the holdout
    from untrain.auditing.unexplained_learning import causal_lm  # imports transformers

    return causal_lm.find_memorized_passages(request, retrained, deleted_count)


def find_unexplained_learning(request: Request, retrained: Any | None, ledger: Ledger | None = None) -> list[str]:
    """Return the findings that need no retrained model if `retrained` is None, and otherwise those that need it."""
    deleted_count = _count_deleted_rows(request)
    if retrained is None:
        findings = _inspect_original_model(request, ledger, deleted_count)
    else:
        findings = _compare_with_retrained_model(request, retrained, deleted_count)
    return get_distributed_context().broadcast_object(findings)  # another rank may not have the log


def read_original_training(request: Request, ledger: Ledger | None) -> OriginalTraining | None:
    """Return the cost of the original model's training, as far as its log or `ledger` recorded it."""
    log = read_training_log(_get_original_module(request))
    if log and (log.epochs or log.seconds):
        return OriginalTraining(log.epochs, log.seconds, TRAINER_STATE_FILE)
    return OriginalTraining(ledger.passes, None, "the ledger") if ledger and ledger.passes else None
