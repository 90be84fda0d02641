"""What an audit will run, and roughly what that costs. It is estimated from sizes alone, before any model runs."""

from typing import TYPE_CHECKING

from untrain.auditing.base import AuditStep as AuditStep
from untrain.auditing.classifier.plan import plan_classifier_audit
from untrain.tasks.classifier.request import ClassifierRequest

if TYPE_CHECKING:
    from untrain.tasks.causal_lm.request import CausalLMRequest


def plan_audit(request: "ClassifierRequest | CausalLMRequest", *, is_exact: bool) -> list[AuditStep]:
    """Return the steps of the built-in checks. Cached reference models are counted as if they had to be trained."""
    if isinstance(request, ClassifierRequest):
        return plan_classifier_audit(request, is_exact=is_exact)
    from untrain.auditing.causal_lm.knowledge_suite import plan_knowledge_audit
    from untrain.auditing.causal_lm.plan import plan_causal_lm_audit  # imports transformers

    if not request.has_training_data:
        return plan_knowledge_audit(request)
    return plan_causal_lm_audit(request, is_exact=is_exact)
