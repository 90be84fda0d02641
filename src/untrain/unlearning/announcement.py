"""Say what a request is about to run, and about how long that will take."""

from typing import Any

from untrain.auditing.duration import DurationEstimator, format_duration
from untrain.errors import format_count
from untrain.methods import Method
from untrain.methods.approximate import Approximate
from untrain.methods.base import Job
from untrain.methods.baselines import Retrain
from untrain.methods.retraining import estimate_classifier_cost
from untrain.utils.progress import report_status


def _estimate_retraining_cost(job: Any) -> float:
    if isinstance(job, Job):
        return estimate_classifier_cost(job)
    from untrain.methods.causal_lm.cost import estimate_retraining_cost  # imports transformers

    return estimate_retraining_cost(job)


def _describe_method(estimator: DurationEstimator, method: Method, job: Any) -> str:
    """An approximate method stops by the utility that it measures, so only a budget bounds its duration."""

    def describe_cost(cost: float) -> str:
        return format_duration(estimator.estimate_training_seconds(cost))

    if isinstance(method, Retrain):
        if job.fit is not None:
            return f"one run of `fit` on {format_count(len(estimator.request.split.retain_indices), 'row')}"
        return f"the built-in retraining ({describe_cost(_estimate_retraining_cost(job))}, more with further rounds)"
    if job.budget is not None and not method.exact:
        return f"the method {method.name} ({describe_cost(job.allowance)} at most)"
    if isinstance(method, Approximate) and not estimator.request.split.has_training_data:
        from untrain.methods.causal_lm.knowledge.editing import estimate_removal_cost

        return f"the method {method.name} ({describe_cost(estimate_removal_cost(job))})"
    if isinstance(method, Approximate) and not isinstance(job, Job):
        from untrain.methods.causal_lm.cost import estimate_approximate_cost

        return f"the method {method.name} ({describe_cost(estimate_approximate_cost(job))}, with its audit)"
    return f"the method {method.name} ({describe_cost(estimator.epoch_cost)} for each pass over the training data)"


def announce_method(estimator: DurationEstimator, method: Method, job: Any) -> None:
    report_status(
        lambda: (
            f"Plan: {_describe_method(estimator, method, job)}, then {estimator.describe_audit(is_exact=method.exact)}."
        )
    )
