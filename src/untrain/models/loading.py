"""Load a Hugging Face model or a PEFT adapter, by Hub name or from a directory."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from untrain.errors import InputError, format_values
from untrain.models.adapters import PEFT_PREFIX
from untrain.models.checkpoints import is_multimodal, read_json_object
from untrain.models.weights import set_weights_source
from untrain.parallel import launcher

HEAD_WEIGHT = re.compile(r"(^|\.)(classifier|score)(\.out_proj|\.\d+)?\.weight$")
WRAPPED_LAYER = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)")
WRAPPER_TENSOR = re.compile(r"\.(modules_to_save|token_adapter)\.")
FULL_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")

# Takes a name and keyword arguments for `from_pretrained`. Returns the model and the names of its random tensors.
BaseLoader = Callable[..., tuple[Any, list[str]]]


@dataclass(frozen=True)
class StoredAdapter:
    """`tensors` are keyed by their names in the base model, without PEFT's prefix and `base_layer`."""

    name: str
    config: Any
    tensors: dict[str, Tensor]

    @property
    def label_count(self) -> int | None:
        """The number of outputs of the classification head that the adapter stores, if it stores one."""
        return next((len(tensor) for name, tensor in self.tensors.items() if HEAD_WEIGHT.search(name)), None)

    def load_model_config(self) -> Any:
        """Prefer a config.json beside the adapter, which has the class names of a fine-tuned classifier.

        One without `model_type`, which may hold only `id2label`, overrides entries of the base model's config.
        """
        entries = read_json_object(path) if (path := Path(self.name, CONFIG_NAME)).is_file() else {}
        if "model_type" in entries:
            return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if "id2label" in entries:
            entries["id2label"] = {int(index): label for index, label in entries["id2label"].items()}
            entries["label2id"] = {label: index for index, label in entries["id2label"].items()}
        config = self.load_base_config()
        config.update(entries)
        return config

    def load_base_config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(
            self.config.base_model_name_or_path, revision=self.config.revision, trust_remote_code=False
        )


def read_adapter(name: str) -> StoredAdapter | None:
    """Return None unless `name` holds an adapter whose base weights are stored elsewhere."""
    has_full_weights = any(any(Path(name).glob(pattern)) for pattern in FULL_WEIGHT_PATTERNS)
    if (has_full_weights and Path(name, CONFIG_NAME).is_file()) or find_adapter_config_file(name) is None:
        return None
    config = peft.PeftConfig.from_pretrained(name)
    if not config.base_model_name_or_path:
        raise ValueError("its adapter_config.json has no `base_model_name_or_path`. Set that to the base model.")
    tensors = peft.load_peft_weights(name, device="cpu")
    renamed = {WRAPPED_LAYER.sub("", key.removeprefix(PEFT_PREFIX)): value for key, value in tensors.items()}
    return StoredAdapter(name, config, renamed)


def _get_embedding_layers(model: Any) -> dict[str, Any]:
    """Return the token embedding and the output head by the name of their weight."""
    if model.main_input_name != "input_ids":
        return {}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {f"{name}.weight": layer for name, layer in model.named_modules() if layer in layers}


def _count_tokens(name: str) -> int:
    """Return the length of the tokenizer stored under `name`, or 0 if there is none."""
    if cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False) is None:
        return 0
    return len(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))


def _infer_vocabulary_size(adapter: StoredAdapter, base_size: int) -> int:
    """Return the number of embedding rows that an adapter needs if it stores no embeddings."""
    indices = getattr(adapter.config, "trainable_token_indices", None) or getattr(adapter.config, "token_indices", [])
    highest_index = max(map(max, indices.values()) if isinstance(indices, dict) else indices, default=0)
    token_count = _count_tokens(adapter.name)
    # Some base models have fewer rows than tokens themselves, as Gemma 3 does.
    has_added_tokens = token_count > base_size and token_count > _count_tokens(adapter.config.base_model_name_or_path)
    return max(token_count if has_added_tokens else base_size, highest_index + 1)


@torch.no_grad()
def resize_vocabulary(model: Any, new_size: int) -> None:
    """Resize the embeddings in place. Added rows get the mean row, so the result depends on no random state."""
    old_size = len(model.get_input_embeddings().weight)
    if new_size != old_size:
        model.resize_token_embeddings(new_size, mean_resizing=False)
        for layer in _get_embedding_layers(model).values():
            for tensor in layer.parameters(recurse=False):
                tensor[old_size:] = tensor[:old_size].mean(0)


def _resize_for_adapter(model: Any, adapter: StoredAdapter) -> None:
    """Resize to the stored embeddings, or else to cover the added tokens."""
    if layers := _get_embedding_layers(model):
        old_size = len(model.get_input_embeddings().weight)
        stored_sizes = [len(adapter.tensors[name]) for name in layers if name in adapter.tensors]
        resize_vocabulary(model, max(stored_sizes) if stored_sizes else _infer_vocabulary_size(adapter, old_size))


def _find_trained_embeddings(model: Any, adapter: StoredAdapter, base_size: int) -> list[Any]:
    """Return the embedding layers whose stored rows differ from the base model's."""
    return [
        layer
        for name, layer in _get_embedding_layers(model).items()
        if name in adapter.tensors
        and not torch.equal(adapter.tensors[name][:base_size].to(layer.weight), layer.weight[:base_size])
    ]


@contextmanager
def _suppress_loading_report() -> Iterator[None]:
    """The report lists the head that the adapter supplies as missing. The caller checks the missing tensors."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_other_record(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    logger.addFilter(is_other_record)
    try:
        yield
    finally:
        logger.removeFilter(is_other_record)


def _load_base(adapter: StoredAdapter, load_base: BaseLoader, *, is_classifier: bool) -> tuple[Any, list[str]]:
    config = adapter.load_base_config()
    settings: dict[str, Any] = {"revision": adapter.config.revision}
    if is_classifier:
        trained_config = adapter.load_model_config()
        for attribute in ("id2label", "label2id", "problem_type", "pad_token_id"):
            if hasattr(trained_config, attribute):
                setattr(config, attribute, getattr(trained_config, attribute))
        if adapter.label_count not in (None, config.num_labels):
            config.num_labels = adapter.label_count
        settings |= {"config": config, "ignore_mismatched_sizes": True}
    elif any(name.startswith(("model.layers.", "model.embed_tokens.")) for name in adapter.tensors):
        settings["text_only"] = True  # it was trained on what AutoModelForCausalLM loads
    with _suppress_loading_report():
        return load_base(adapter.config.base_model_name_or_path, **settings)


def load_adapted_model(adapter: StoredAdapter, load_base: BaseLoader, *, is_classifier: bool) -> tuple[Any, list[str]]:
    """Return a PeftModel, and the names of the tensors that neither the base model nor the adapter stores."""
    base, missing_names = _load_base(adapter, load_base, is_classifier=is_classifier)
    base_size = min((len(layer.weight) for layer in _get_embedding_layers(base).values()), default=0)
    _resize_for_adapter(base, adapter)
    trained_embeddings = _find_trained_embeddings(base, adapter, base_size)
    if Path(adapter.name, GENERATION_CONFIG_NAME).is_file() and base.can_generate():
        base.generation_config = transformers.GenerationConfig.from_pretrained(adapter.name)
    if is_classifier and not adapter.config.is_prompt_learning:
        adapter.config.task_type = None  # SEQ_CLS would require a stored head, though the base model may have it
    model: Any = peft.get_peft_model(base, adapter.config)
    loading_info = model.load_adapter(
        adapter.name, "default", torch_device=str(base.device), strict_adapter_check="ignore"
    )
    # With resized embeddings PEFT stores their wrappers a second time, under names that it never loads.
    if ignored_names := [name for name in loading_info.unexpected_keys if not WRAPPER_TENSOR.search(name)]:
        raise ValueError(f"its base model has no layer for the adapter's tensors {format_values(ignored_names, 3)}.")
    wrapped_layers = [getattr(layer, "original_module", None) for layer in model.modules()]
    for layer in trained_embeddings:
        layer.requires_grad_(layer not in wrapped_layers)
    return model, [*(name for name in missing_names if name not in adapter.tensors), *loading_info.missing_keys]


def resolve_device(name: str | None) -> torch.device:
    """Return the device called `name`. Under a launcher, "cuda" means the GPU of the local rank."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and launcher.get_world_size() > 1 and torch.cuda.is_available():
        # A scheduler may expose only one GPU to each process.
        name = f"cuda:{launcher.get_local_rank() % torch.cuda.device_count()}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {name!r} on this machine. Pass cpu, or a GPU such as cuda:0.") from error


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        if not Path(name).exists():
            cause = f"there is no such directory, and loading it as a Hugging Face name fails with: {cause}"
        raise InputError(f"Cannot load the model {name!r}: {cause} Pass a Hub name or a model directory.") from error


def get_language_model_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _get_model_class(name: str, auto_class: str, revision: str | None, *, text_only: bool) -> Any:
    """Return the class that loads a whole language model. AutoModelForCausalLM may drop its towers or its encoder."""
    if auto_class == "AutoModelForCausalLM":
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        saved_class = getattr(transformers, (config.architectures or [""])[0], None)
        has_towers = is_multimodal(config) and not config.is_encoder_decoder and not text_only
        if has_towers and saved_class and saved_class.can_generate():
            return saved_class
        return get_language_model_class(config)
    return getattr(transformers, auto_class)


def from_pretrained(
    name: str, auto_class: str, dtype: str | None, device: str | None, *, text_only: bool = False
) -> tuple[Any, list[str]]:
    """Return a model and the names of the tensors that its files lack. No remote code runs.

    An adapter is loaded onto its base model. `text_only` allows the towers of a multimodal model to be dropped.
    """
    device = str(resolve_device(device))
    dtype = dtype or ("float32" if device == "cpu" else "auto")  # most CPUs are far slower in half precision
    common_settings = {"dtype": dtype, "device_map": device, "trust_remote_code": False}

    def load_checkpoint(source: str, *, text_only: bool = text_only, **settings: Any) -> tuple[Any, list[str]]:
        model_class = _get_model_class(source, auto_class, settings.get("revision"), text_only=text_only)
        model, info = model_class.from_pretrained(source, output_loading_info=True, **common_settings, **settings)
        return model, sorted({*info["missing_keys"], *(mismatch[0] for mismatch in info["mismatched_keys"])})

    with _translate_load_errors(name):
        if adapter := read_adapter(name):
            model, missing = load_adapted_model(adapter, load_checkpoint, is_classifier="Classification" in auto_class)
        else:
            model, missing = load_checkpoint(name)
    set_weights_source(model, name)
    return model.eval(), missing


def load_complete_model(
    name: str, auto_class: str, dtype: str | None, device: str | None, *, text_only: bool = False
) -> Any:
    model, missing = from_pretrained(name, auto_class, dtype, device, text_only=text_only)
    if missing:
        raise InputError(
            f"{name} lacks the weights {format_values(missing, 3)}, which would be random, so the results would be "
            "meaningless. Pass a model that was trained for this task."
        )
    return model


def _find_preprocessor_source(name: str, model: Any, file_names: tuple[str, ...]) -> str:
    """An adapter without its own tokenizer or image processor uses that of its base model."""
    base_name = str(model.config.name_or_path)
    if base_name == name:
        return name
    has_files = any(cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in file_names)
    return name if has_files else base_name


def load_pretrained(name: str, auto_class: str, dtype: str | None = None, device: str | None = None) -> tuple[Any, Any]:
    """Return a model and its tokenizer or image processor."""
    model = load_complete_model(name, auto_class, dtype, device)
    with _translate_load_errors(name):
        if "Image" in auto_class:
            source = _find_preprocessor_source(name, model, ("preprocessor_config.json", "processor_config.json"))
            return model, transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        source = _find_preprocessor_source(name, model, ("tokenizer_config.json",))
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # transformers' placeholder for missing files
        raise InputError(f"{name} has no tokenizer files, so every word would be unknown. Save the tokenizer there.")
    return model, tokenizer
