"""The veto on a `base` that was trained on the training data, and the evidence for it that all tasks share.

Provenance makes a result only as clean as its `base`. A few forget records rarely stand out, so the evidence comes
from the retained records, which such a base has seen too (docs/audit.md).
"""

from typing import Any

from untrain.auditing.base import AuditContext, ModelScorer
from untrain.auditing.decision import CLEAN_BASE_REMEDY, CheckOutcomes, create_veto
from untrain.auditing.unexplained_learning.training_log import is_earlier_checkpoint
from untrain.models.weight_similarity import is_noisy_copy
from untrain.models.weights import StateDict
from untrain.results.audit import CheckKind
from untrain.results.receipt import REJECTED_BASE_DESCRIPTION
from untrain.results.unlearning import ResidualArtifact

GAIN_SCORE = 2.0  # a z-score above it shows that fine-tuning fitted the retained records better than `base` did
SEPARATION_SCORE = 2.5  # a z-score above it shows that `base` tells retained records from holdout records

BASE_ARTIFACT = ResidualArtifact(REJECTED_BASE_DESCRIPTION, None)

REJECTED_FINDING = "The audit of the previous request found that this `base` had seen the training data."
ANCESTOR_FINDING = "`base` is an earlier model of this lineage, which was trained on the forget set."
CHECKPOINT_FINDING = "`base` is a checkpoint of the run that trained the original model, as its Trainer log shows."
NOISY_COPY_FINDING = "`base` differs from the original model by noise and not by training, so it is a copy of it."
NO_GAIN_FINDING = "`base` already fits the retained records as well as the original model, which was trained on them."
SEPARATION_FINDING = "`base` fits the retained records significantly better than the holdout set, so it has seen them."


def find_weight_evidence(
    context: AuditContext[Any],
    base: ModelScorer,
    base_name: str | None,
    base_tensors: StateDict,
    original_tensors: StateDict,
) -> str | None:
    """Return a finding if the weights, files or history of `base` show that it saw the training data."""
    if context.split.history.is_base_rejected:
        return REJECTED_FINDING
    if (ancestors := context.split.history.model_digests) and base.weights_digest in ancestors:
        return ANCESTOR_FINDING
    if base_name and context.original and is_earlier_checkpoint(base_name, context.original.module):
        return CHECKPOINT_FINDING
    return NOISY_COPY_FINDING if is_noisy_copy(base_tensors, original_tensors) else None


def create_base_veto(finding: str | None) -> CheckOutcomes:
    if finding is None:
        return CheckOutcomes()
    return CheckOutcomes([create_veto(CheckKind.BASE, finding, CLEAN_BASE_REMEDY)], residual_artifacts=[BASE_ARTIFACT])
