"""Find the `base` of a model that was fine-tuned with an adapter, and check that it never saw the training rows."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from scipy.stats import mannwhitneyu
from transformers.utils import CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from untrain.errors import InputError
from untrain.models.adapters import get_transformers_model
from untrain.models.causal_lm import LanguageModel
from untrain.models.checkpoints import is_multimodal
from untrain.models.copies import clone_model, copy_for_inference, copy_without_adapter, get_trainable_names
from untrain.models.loading import load_complete_model
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import TokenizedDataset
from untrain.models.weights import get_tensor_shapes, has_same_weights, locate_source
from untrain.parallel.distributed import get_distributed_context
from untrain.results.exactness import Recipe
from untrain.stats.intervals import Floats
from untrain.tasks.causal_lm.prompt_format import compute_mean_nll
from untrain.tasks.causal_lm.validation import match_vocabulary_size, validate_same_architecture

BACKBONE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")  # values of `init_lora_weights`
MIN_BACKBONE_NLL_RATIO = 1.1  # times the adapted model's NLL on the retain set; below it, the backbone was fine-tuned
TEST_ROW_COUNT, SIGNIFICANCE_LEVEL = 32, 0.005
# The backbone's NLL on training rows, divided by that on unseen rows.
FAMILIAR_RATIO, MEMORIZED_RATIO = 0.85, 0.5
TRAINED_BACKBONE_NOTE = (
    "The weights under the adapter may have been fine-tuned on the training rows, so they cannot serve as `base`. "
    "Give the model from before fine-tuning."
)


def _locate_checkpoint(name: str, revision: str | None) -> Path | None:
    """Return the local or cached directory of a model without an adapter."""
    directory = locate_source(name)
    if revision and not Path(name).exists():
        directory = None
        with suppress(ValueError):  # `name` is no valid repository id
            if isinstance(config_file := try_to_load_from_cache(name, CONFIG_NAME, revision=revision), str):
                directory = Path(config_file).parent
    return None if directory is None or (directory / ADAPTER_CONFIG_NAME).exists() else directory


def _load_named_base(model: Any) -> tuple[Any, str] | None:
    """Load the checkpoint that the adapter's configuration names, on the CPU. Nothing is downloaded.

    That may be a path on another machine, so the checkpoint that the backbone was loaded from is tried next.
    """
    inner = get_transformers_model(model)
    config, text_only = next(iter(inner.peft_config.values())), not is_multimodal(model.config)
    for name in dict.fromkeys(filter(None, [config.base_model_name_or_path, inner.name_or_path])):
        if directory := _locate_checkpoint(name, config.revision):
            with suppress(InputError):
                base = load_complete_model(str(directory), "AutoModelForCausalLM", "auto", "cpu", text_only=text_only)
                validate_same_architecture(base, model, "`base`")
                return base, str(directory) if config.revision else name  # a name alone would give another revision
    return None


def _select_backbone(model: Any, previous_recipe: Recipe | None) -> tuple[Any, str | None]:
    """Prefer the named checkpoint, since fine-tuning may also have changed biases or embeddings under the adapter."""
    backbone, named = copy_without_adapter(model), _load_named_base(model)
    if all(get_distributed_context().all_gather_object(named is not None)):
        assert named is not None
        base, name = named
        if get_tensor_shapes(base) == get_tensor_shapes(backbone) and has_same_weights(backbone, base):
            return backbone, name  # it shares the caller's memory
        return clone_model(base, lambda weight: weight.to(model.device)).to(model.device), name
    configs = get_transformers_model(model).peft_config.values()
    initializations = (getattr(config, "init_lora_weights", True) for config in configs)
    is_preserved = all(name in BACKBONE_PRESERVING_INITIALIZATIONS for name in initializations)
    was_retrained = previous_recipe is not None and previous_recipe.settings.get("trains_embeddings")
    return backbone if is_preserved and not (was_retrained or get_trainable_names(backbone)) else None, None


def _has_lower_nll(member_nll: Floats, control_nll: Floats) -> bool:
    """Return whether `member_nll` is below `control_nll` by more than the variation between rows explains."""
    ratio = member_nll.mean() / control_nll.mean()
    is_significant = mannwhitneyu(member_nll, control_nll, alternative="less").pvalue < SIGNIFICANCE_LEVEL
    return bool(ratio < MEMORIZED_RATIO or (ratio < FAMILIAR_RATIO and is_significant))


def _has_seen_rows(
    scorer: SequenceScorer, retain_set: TokenizedDataset, forget_set: TokenizedDataset, holdout_set: TokenizedDataset
) -> bool:
    """Return whether a model has a lower NLL on the forget set or the retain set than on comparable rows."""
    forget_nll, retain_nll = (compute_mean_nll(scorer, rows, TEST_ROW_COUNT) for rows in (forget_set, retain_set))
    if not holdout_set:
        return _has_lower_nll(forget_nll, retain_nll)
    holdout_nll = compute_mean_nll(scorer, holdout_set, TEST_ROW_COUNT)
    return _has_lower_nll(forget_nll, holdout_nll) or _has_lower_nll(retain_nll, holdout_nll)


def find_adapter_base(
    model: Any,
    tokenizer: Any,
    forget_set: TokenizedDataset,
    retain_set: TokenizedDataset,
    holdout_set: TokenizedDataset,
    previous_recipe: Recipe | None,
) -> tuple[Any, str | None]:
    """Return the model under the adapter and its name. The former is None if it was fine-tuned on the training rows."""

    def create_scorer(module: Any) -> SequenceScorer:
        language_model = LanguageModel.from_model(copy_for_inference(module), tokenizer)
        return SequenceScorer(language_model, retain_set.encoder.window_length)

    base, name = _select_backbone(model, previous_recipe)
    if base is None:
        return None, None
    scorer = create_scorer(match_vocabulary_size(base, model))
    retain_nll, adapted_nll = (compute_mean_nll(item, retain_set) for item in (scorer, create_scorer(model)))
    if retain_nll.mean() <= MIN_BACKBONE_NLL_RATIO * adapted_nll.mean():
        return None, None
    # A Hub checkpoint is trusted as if it were passed as `base`: the audit of an exact result still tests it.
    is_from_hub = name is not None and not Path(name).exists()
    if not is_from_hub and _has_seen_rows(scorer, retain_set, forget_set, holdout_set):
        return None, None
    return base, name
