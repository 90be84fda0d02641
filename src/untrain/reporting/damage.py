"""Descriptions of the change in utility, and of the reasons for which a model counts as damaged."""

from untrain.errors import format_values
from untrain.reporting.base import format_interval, format_number
from untrain.results import Change
from untrain.results.damage import CausalLMUtilityReport, MetricChange, UtilityReport
from untrain.results.evaluation import SliceChange

MAX_NAMED_CLASSES = 3
MIN_WHOLE_ANSWER_PROBABILITY = 0.1  # long or unmemorized answers are below it, and cannot show a loss


def describe_class_damage(slices: list[SliceChange]) -> str:
    """Return a sentence that names the damaged classes among `slices`, or "" if there are none."""
    losses = [
        f"{entry.name} fell from {format_number(entry.accuracy.before.value, 'percent')} to "
        f"{format_number(entry.accuracy.after.value, 'percent')} (n = {entry.size:,})"
        for entry in slices
        if entry.damaged and entry.is_class_recall
    ]
    if len(losses) > MAX_NAMED_CLASSES:
        losses[MAX_NAMED_CLASSES:] = [f"it also fell in {len(losses) - MAX_NAMED_CLASSES:,} more"]
    return f"The {'; '.join(losses)}." if losses else ""


def _get_headline_answer_change(language: CausalLMUtilityReport) -> Change | None:
    """Return the change in whole-answer probability, unless it was too low in the original model to be informative."""
    change = language.whole_answer
    return change if change and (change.before.value or 0.0) >= MIN_WHOLE_ANSWER_PROBABILITY else None


def _format_before_and_after(change: Change) -> str:
    return " to ".join(format_number(estimate.value, "percent") for estimate in (change.before, change.after))


def _format_change(change: Change) -> str:
    interval = format_interval(change.change, "points")
    points = f"{format_number(change.change.value, 'points')} points{f' ({interval})' if interval else ''}"
    return f"from {_format_before_and_after(change)}: {points}, n = {change.change.n:,}"


def format_metric(metric: MetricChange, value: float | None, sign: str = "") -> str:
    """An error is in the unit of the target, so it has significant digits rather than decimal places."""
    return (
        "–" if value is None else format(value, f"{sign}z.3f" if metric.is_score else f"{sign}z,.4g").replace("-", "−")
    )


def _describe_metric(metric: MetricChange) -> str:
    before, after, change = metric.value.before, metric.value.after, metric.value.change
    low, high = (format_metric(metric, limit, "+") for limit in (change.low, change.high))
    interval = "" if change.low == change.high else f" (change {low} to {high})"
    return f"{metric.name} {format_metric(metric, before.value)} to {format_metric(metric, after.value)}{interval}"


def _describe_metrics(damage: UtilityReport) -> str:
    dataset = "holdout set" if damage.measured_on == "holdout" else "retain set"
    changes = "; ".join(map(_describe_metric, damage.metrics))
    losses = " ".join(_list_metric_losses(damage)) or f"No significant loss is past the limit of {damage.max_damage:g}."
    return f"On the {dataset} (n = {damage.metrics[0].value.change.n:,}): {changes}. {losses}"


def _list_metric_losses(damage: UtilityReport) -> list[str]:
    losses = [
        f"The model lost more {metric.name} than the allowed {damage.max_damage:g}."
        for metric in damage.metrics
        if metric.damaged
    ]
    return list(filter(None, [*losses, describe_class_damage(damage.slices)]))


def summarize_utility_change(damage: UtilityReport) -> str:
    """Return the change in utility in one line, for a repr."""
    if damage.unexplained_learning:
        return " ".join(damage.unexplained_learning)
    if class_damage := describe_class_damage(damage.slices):
        return class_damage
    if damage.metrics:
        metric = next((metric for metric in damage.metrics if metric.damaged), damage.metrics[0])
        description = _describe_metric(metric)
        return f"{description[0].upper()}{description[1:]}."
    if not (language := damage.language):
        return f"Accuracy {_format_before_and_after(damage.accuracy)}."
    if language.harms:
        return " ".join(language.harms)
    whole_answer = _get_headline_answer_change(language)
    changes = {"Whole retained answers": whole_answer} if whole_answer else {"Utility": language.utility}
    if language.general_ability:
        changes["general ability"] = language.general_ability
    return f"{'; '.join(f'{name} {_format_before_and_after(change)}' for name, change in changes.items())}."


def _has_accuracy_damage(damage: UtilityReport) -> bool:
    """Return whether the measured accuracy exceeds its limit. Unexplained learning sets `damaged` even if not."""
    if not damage.unexplained_learning:
        return damage.damaged
    return -(damage.accuracy.change.value or 0.0) > damage.max_damage or any(entry.damaged for entry in damage.slices)


def describe_damage(damage: UtilityReport | None) -> list[str]:
    """Return each reason for which the model counts as damaged."""
    if damage is None or not damage.damaged:
        return []
    if damage.language:
        return [*damage.unexplained_learning, *damage.language.harms]
    if damage.metrics:
        return [*damage.unexplained_learning, *_list_metric_losses(damage)]
    if not _has_accuracy_damage(damage):
        return damage.unexplained_learning
    accuracy_loss = describe_class_damage(damage.slices) or "The model lost more accuracy than was allowed."
    return [*damage.unexplained_learning, accuracy_loss]


def _compare_with_limit(loss: float, damage: UtilityReport, unit: str, *, is_damage: bool) -> str:
    """A retrained model is damaged only by a significant loss, so a loss can be past the limit and not be damage."""
    limit = f"the allowed loss of {100 * damage.max_damage:g}{unit}"
    if is_damage:
        return f"past {limit}"
    return f"past {limit}, but not significant" if loss > damage.max_damage + 1e-12 else f"within {limit}"


def _describe_language_utility(damage: UtilityReport, language: CausalLMUtilityReport) -> str:
    if whole_answer := _get_headline_answer_change(language):
        sentences = [f"The probability of a whole retained answer went {_format_change(whole_answer)}."]
        if similar := language.similar_whole_answer:
            sentences.append(f"On the rows most similar to the forget set: {_format_before_and_after(similar)}.")
    else:
        sentences = [f"Utility on the retain set went {_format_change(language.utility)}."]
    general = language.general_ability
    sentences.append(
        f"General ability went {_format_change(general)}." if general else "General ability: not measured."
    )
    if language.harms:
        return " ".join([*sentences, "Past its limit:", *language.harms])
    return " ".join([*sentences, f"No significant loss is past the limit of {100 * damage.max_damage:g}%."])


def describe_utility_change(damage: UtilityReport | None) -> str:
    if damage is None:
        return "Not measured: the original model was not given."
    if damage.language:
        return _describe_language_utility(damage, damage.language)
    if damage.metrics:
        return _describe_metrics(damage)
    accuracy, change = damage.accuracy, damage.accuracy.change
    before, after = (format_number(estimate.value, "percent") for estimate in (accuracy.before, accuracy.after))
    dataset = "holdout set" if damage.measured_on == "holdout" else "retain set"
    groups = format_values((entry.name for entry in damage.slices if entry.damaged and not entry.is_class_recall), 3)
    comparison = _compare_with_limit(-(change.value or 0.0), damage, " points", is_damage=_has_accuracy_damage(damage))
    if class_damage := describe_class_damage(damage.slices):
        return (
            f"{class_damage} That is {comparison}{f', as is the loss in {groups}' if groups else ''}. Overall "
            f"accuracy on the {dataset} ({before} before, {after} after; n = {change.n:,}) does not offset it."
        )
    return (
        f"Accuracy on the {dataset} went from {before} to {after}: {format_number(change.value, 'points')} points "
        f"({format_interval(change, 'points')}; n = {change.n:,}), {comparison}{f' in {groups}' if groups else ''}."
    )
