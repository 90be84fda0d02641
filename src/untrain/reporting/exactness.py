"""Describe what a request cost beside retraining, where its tensors come from, and how to reproduce them."""

import json
import shlex
from pathlib import Path

from untrain.errors import format_count, format_values
from untrain.results.audit import Verdict
from untrain.results.exactness import OriginalTraining, Recipe, TensorSource, get_part_noun
from untrain.results.provenance import list_missing_flags
from untrain.results.unlearning import UnlearningReport

# In display order: the source that rules out `exact` comes first.
SOURCE_DESCRIPTIONS = {
    TensorSource.CARRIED_OVER: "carried over or derived from the original model",
    TensorSource.RETAIN_SET: "trained on the retain set",
    TensorSource.BASE: "equal to the base model's",
    TensorSource.INITIALIZATION: "freshly initialized",
    TensorSource.CONSTANT: "determined by the architecture",
}
TRAINER_DESCRIPTIONS = {
    "classifier": "untrain's built-in training for classifiers",
    "causal_lm": "untrain's built-in training for language models",
    "estimator": "fitting a clone of the estimator",
    "fit": "your training function, `fit`",
}
MAX_NAMED_TENSORS = 4


def describe_trainer(recipe: Recipe) -> str:
    return TRAINER_DESCRIPTIONS.get(recipe.trainer, "untrain's built-in training")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _format_passes(passes: float) -> str:
    number = f"{passes:,.1f}" if passes >= 0.1 else f"{passes:.1g}"
    return f"{number.removesuffix('.0')} {'pass' if number == '1.0' else 'passes'}"


def _format_ratio(ratio: float) -> str:
    if ratio < 0.01:
        return "under 1% of"
    return f"{ratio:.0%} of" if ratio < 1.5 else f"{ratio:,.1f} times"


def describe_cost(result: UnlearningReport) -> str:
    """Return the time of the whole request, and its compute where that was counted."""
    stages = ", ".join(f"{stage} {format_duration(seconds)}" for stage, seconds in result.seconds.items())
    total = format_duration(sum(result.seconds.values()))
    description = f"{total} ({stages})" if len(result.seconds) > 1 else total
    if result.method and result.method.passes is not None:
        data = "the training data" if result.scope.has_training_data else "the forget and retain sets"
        description += f", and {_format_passes(result.method.passes)} over {data}"
    return f"{description}."


def describe_original_cost(result: UnlearningReport) -> str | None:
    """Compare the request with the recorded cost of the original training. Return None if nothing recorded it."""
    original = result.original_training or OriginalTraining(None, None, "")
    costs = [format_duration(original.seconds)] if original.seconds else []
    costs += [_format_passes(original.epochs)] if original.epochs else []
    if not costs:
        return None
    description = f"The original training took {' and '.join(costs)}, according to {original.source}."
    if original.seconds:
        ratio = _format_ratio(sum(result.seconds.values()) / original.seconds)
        return f"{description} This request took {ratio} that time, audit included."
    if original.epochs and result.method and result.method.passes is not None:
        ratio = _format_ratio(result.method.passes / original.epochs)
        return f"{description} This request took {ratio} that compute, without the audit."
    return description


def group_tensors_by_source(result: UnlearningReport) -> dict[TensorSource, list[str]]:
    groups: dict[TensorSource, list[str]] = {source: [] for source in SOURCE_DESCRIPTIONS}
    for name, source in result.tensor_sources.items():
        groups[source].append(name)
    return {source: names for source, names in groups.items() if names}


def summarize_tensor_sources(result: UnlearningReport) -> str | None:
    """Count the tensors of each source, and name the carried-over ones if not all are. None if none was stored."""
    groups = group_tensors_by_source(result)
    if not groups:
        return None
    counts = "; ".join(f"{len(names):,} {SOURCE_DESCRIPTIONS[source]}" for source, names in groups.items())
    if len(groups) == 1:
        counts = f"all {SOURCE_DESCRIPTIONS[next(iter(groups))]}"
    noun = get_part_noun(result.recipe)
    summary = f"{format_count(len(result.tensor_sources), noun)}: {counts}."
    if len(groups) > 1 and (carried_names := groups.get(TensorSource.CARRIED_OVER)):
        return f"{summary} Carried over: {format_values(carried_names, MAX_NAMED_TENSORS)}."
    is_retrained = result.audit.verdict is Verdict.EXACT and result.recipe is not None  # SISA keeps its other shards
    return f"{summary} No {noun} comes from the original model." if is_retrained else summary


def format_recipe_settings(recipe: Recipe) -> dict[str, str]:
    """Return each setting as the JSON that the receipt stores."""
    return {name: json.dumps(value, ensure_ascii=False) for name, value in recipe.settings.items()}


def format_reproduce_command(result: UnlearningReport, directory: Path = Path()) -> str | None:
    """Return the POSIX shell command that trains the model in `directory` again, or None if no recipe gives it.

    An input that the request received as an object has a placeholder, such as `--train FILE`.
    """
    if result.recipe is None or TensorSource.CARRIED_OVER in result.tensor_sources.values():
        return None
    path = str(directory)
    argument = f"./{path}" if path.startswith("-") else path  # quoting would not keep it from being read as an option
    return " ".join(["untrain verify", shlex.quote(argument), "--reproduce", *list_missing_flags(result.recipe)])
