"""Read and validate a request on a causal language model, before any training."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from untrain.data.dataset import RecordIndices
from untrain.data.text_dataset import TextRecord, TextRecords, find_generic_questions
from untrain.data.text_overlap import find_near_duplicate_texts
from untrain.errors import InputError, format_count, warn_user
from untrain.leakage.paraphrases import add_paraphrases
from untrain.models.causal_lm import LanguageModel, get_vocabulary_size
from untrain.models.copies import copy_for_inference, get_trainable_names, has_adapter
from untrain.models.entailment import EntailmentModel
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import Example, ExampleEncoder, TokenizedDataset
from untrain.results.exactness import Recipe
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.adapter_base import TRAINED_BACKBONE_NOTE, find_adapter_base
from untrain.tasks.causal_lm.limitations import list_audit_limitations
from untrain.tasks.causal_lm.prompt_format import (
    PromptMemorization,
    detect_prompt_memorization,
    select_encoder,
)
from untrain.tasks.causal_lm.scorer import StatisticsCache
from untrain.tasks.causal_lm.user_fit import CausalLMFitter, FitMonitor
from untrain.tasks.causal_lm.validation import (
    compute_model_digest,
    load_control_model,
    match_vocabulary_size,
    prepare_control_model,
    prepare_model,
    validate_memory,
    validate_rank_devices,
    validate_rank_model,
    validate_rank_rows,
    validate_rank_settings,
    validate_same_architecture,
)
from untrain.tasks.data_split import DataSplit, DuplicateFinder, create_data_split, drop_holdout_overlap
from untrain.tasks.options import Options, RequestConfig

MAX_FORGET_ROWS, MAX_RETAIN_ROWS, MAX_HOLDOUT_ROWS = 20_000, 8192, 1000
MIN_TRUTH_RATIO_ROWS = 32  # rows with wrong answers, for a truth ratio
MAX_UTILITY_ROWS, MAX_CPU_UTILITY_ROWS = 400, 64


@dataclass(frozen=True)
class CausalLMRequest:
    """`retain_set` and `holdout_set` are shuffled samples. `original_model` was trained on the forget set."""

    split: DataSplit
    model: Any
    original_model: Any
    base: Any
    reference: Any
    fit: CausalLMFitter | None
    tokenizer: Any
    encoder: ExampleEncoder
    train: TextRecords
    forget_set: TokenizedDataset
    retain_set: TokenizedDataset
    holdout_set: TokenizedDataset
    general_sets: Mapping[str, TokenizedDataset]
    prompt_memorization: PromptMemorization
    base_name: str | None = None  # the Hugging Face name or the directory of `base`
    base_vocabulary_size: int = 0  # before `base` was resized for added tokens
    previous_recipe: Recipe | None = None
    has_training_data: bool = True  # if not, `train` is the forget set with a given or generated retain set

    @property
    def settings(self) -> RequestConfig:
        return self.split.settings

    @property
    def holdout_size(self) -> int:
        return len(self.holdout_set)

    @property
    def removed_classes(self) -> list[int]:
        return []

    @property
    def has_trainable_weights(self) -> bool:
        return bool(get_trainable_names(self.model))

    @property
    def is_sharded(self) -> bool:
        return False

    @cached_property
    def utility_rows(self) -> TokenizedDataset:
        """A sample of the retain set: of its rows with wrong answers, if they suffice for a truth ratio."""
        rows = self.retain_set.with_wrong_answers
        rows = rows if len(rows) >= MIN_TRUTH_RATIO_ROWS else self.retain_set
        return rows.take_first(MAX_CPU_UTILITY_ROWS if self.model.device.type == "cpu" else MAX_UTILITY_ROWS)

    @cached_property
    def paraphrased_forget_set(self) -> TokenizedDataset:
        records = [record for record in self.forget_set.records if record.paraphrased_question]
        return TokenizedDataset.from_records(
            self.encoder, [record.replace_last_turn("user", record.paraphrased_question) for record in records]
        )

    @cached_property
    def previous_forget_set(self) -> TokenizedDataset:
        """The rows that earlier requests removed, and that are still in the training data."""
        indices = self.split.previous_forget_indices[:MAX_HOLDOUT_ROWS]
        return TokenizedDataset.from_records(self.encoder, [self.train[index] for index in indices])

    @property
    def trains_prompts(self) -> bool:
        return self.prompt_memorization is PromptMemorization.LEARNED

    def get_training_examples(self, rows: TokenizedDataset) -> list[Example]:
        return rows.list_training_examples(includes_prompts=self.trains_prompts)

    @cached_property
    def base_statistics(self) -> StatisticsCache:
        """The rows that `base` has scored, shared by the validation of the holdout set and the audit."""
        return {}

    def warn_about_limitations(self, *, is_exact: bool = False) -> None:
        for message in list_audit_limitations(self, is_exact=is_exact):
            warn_user(message)
        self.split.warn_about_copies()


def sample_records(records: TextRecords, indices: RecordIndices, max_count: int) -> list[TextRecord]:
    return [records[index] for index in np.random.permutation(indices)[:max_count]]


def list_window_notes(rows: TokenizedDataset) -> list[str]:
    """Return a note on the rows that fill the decoder's window, and one on those that fill an encoder's input."""
    length, count_decoder_tokens = rows.encoder.window_length, rows.encoder.model.count_decoder_tokens
    token_counters: dict[str, Callable[[Sequence[int]], int]] = {
        f"Read in windows of up to {length:,} tokens": count_decoder_tokens,
        f"Truncated to {length:,} input tokens": lambda tokens: len(tokens) - count_decoder_tokens(tokens),
    }
    return [
        f"{description}: {format_count(count, 'long row')}."
        for description, count_tokens in token_counters.items()
        if (count := sum(any(count_tokens(example.tokens) >= length for example in row) for row in rows.examples))
    ]


def _find_near_duplicate_rows(
    train: TextRecords, model: EntailmentModel | None, forget_indices: RecordIndices, retain_indices: RecordIndices
) -> list[list[int]]:
    if len(forget_indices) > MAX_FORGET_ROWS:
        raise InputError(
            f"The request names {len(forget_indices):,} rows, and a forget set may have at most {MAX_FORGET_ROWS:,}, "
            "since each row is trained on, scored and searched for. Check the ids, split the request, or fine-tune "
            "again without them."
        )
    rows, candidates = [train[index] for index in forget_indices], [train[index] for index in retain_indices]
    matches = add_paraphrases(rows, candidates, find_near_duplicate_texts(rows, candidates), model)
    return [retain_indices[indices].tolist() for indices in matches]


def create_duplicate_finder(train: TextRecords, options: Options, device: torch.device) -> DuplicateFinder:
    name = options.entailment_model
    model = None if name is None else EntailmentModel(os.fspath(name), str(device))
    return partial(_find_near_duplicate_rows, train, model)


def prepare_models(inputs: RequestInputs, tokenizer: Any) -> tuple[Any, Any]:
    """Return the model and the original model, after checking that every rank has the same ones and settings."""
    settings, options = inputs.settings, inputs.settings.options
    model = prepare_model(inputs.model, tokenizer, "model")
    optional = {"before": inputs.before, "base": inputs.base, "fit": inputs.fit, "reference": options.reference}
    validate_rank_settings(
        **{name: getattr(settings, name) for name in ("seed", "tolerance", "max_damage")},
        **{name: getattr(options, name) for name in ("training", "template", "samples", "references", "show_content")},
        **{name: value is None for name, value in optional.items()},
        entailment_model=options.entailment_model is None,
        checks=[check.name for check in options.checks],
    )
    validate_rank_devices(model)
    validate_rank_model(model, "model")
    if inputs.before is None or inputs.before is inputs.model:
        return model, None if inputs.before is None else model
    original = prepare_model(inputs.before, tokenizer, "original model", model.device, comparison_model=model)
    validate_rank_model(original, "original model")
    validate_same_architecture(original, model, "`before`")
    return model, original


def prepare_causal_lm_request(inputs: RequestInputs) -> CausalLMRequest:
    settings, options, columns = inputs.settings, inputs.settings.options, inputs.settings.schema.columns
    tokenizer = getattr(inputs.tokenizer, "tokenizer", inputs.tokenizer)  # of a multimodal processor
    train = TextRecords.from_source(inputs.train, "training data", columns)
    holdout = None if inputs.holdout is None else TextRecords.from_source(inputs.holdout, "holdout", columns)
    general = {name: TextRecords(rows, f"set {name!r}", columns) for name, rows in options.general.items()}
    model, original = prepare_models(inputs, tokenizer)
    models = [model] if original is None or original is model else [model, original]
    digests = list(map(compute_model_digest, models))

    generic_questions = find_generic_questions(train)
    copy_keys = train.compute_copy_keys(generic_questions)
    find_similar = create_duplicate_finder(train, options, model.device)
    split = create_data_split(train, inputs.ids, inputs.previous, digests, settings, find_similar, copy_keys)
    validate_rank_rows(split, [records for records in (holdout, *general.values()) if records is not None])
    validate_memory(model, options.training)
    base, base_name = None, os.fspath(inputs.base) if isinstance(inputs.base, str | os.PathLike) else None
    if inputs.base is not None:
        base = load_control_model(inputs.base, "`base`", model, tokenizer, [] if original is None else [original])

    forget_records = [train[index] for index in split.forget_indices]
    retain_records, holdout_records = sample_records(train, split.retain_indices, MAX_RETAIN_ROWS), []
    if holdout is not None:
        # Including retained rows keeps the TF-IDF weight of common words low, however small the holdout is.
        similar = set().union(*find_near_duplicate_texts(forget_records, [*holdout, *retain_records]))
        train_keys, holdout_keys = set(copy_keys), holdout.compute_copy_keys(generic_questions)
        is_in_train = np.array([key in train_keys or index in similar for index, key in enumerate(holdout_keys)])
        holdout_indices, notes = drop_holdout_overlap(is_in_train, settings)
        split, holdout_records = split.with_notes(*notes), sample_records(holdout, holdout_indices, MAX_HOLDOUT_ROWS)

    max_length = options.training.longest
    scorer = SequenceScorer(LanguageModel.from_model(copy_for_inference(models[-1]), tokenizer), max_length)
    previous_template = None if inputs.previous_recipe is None else inputs.previous_recipe.settings.get("template")
    encoder = select_encoder(scorer, retain_records, forget_records, options.template, max_length, previous_template)
    # The encoder needs the vocabulary and the length limits, not a second copy of the weights.
    encoder = replace(encoder, model=LanguageModel.from_model(model, tokenizer))
    forget_examples = [encoder(train[index], f"Row {index + 1}") for index in split.forget_indices]
    forget_set = TokenizedDataset(forget_records, forget_examples, encoder)
    retain_set = TokenizedDataset.from_records(encoder, retain_records, "A retained row")
    holdout_set = TokenizedDataset.from_records(encoder, holdout_records, "A row of the holdout")
    split = split.with_notes(*list_window_notes(forget_set))

    if base is None and original is not None and has_adapter(original):
        base, base_name = find_adapter_base(
            original, tokenizer, forget_set, retain_set, holdout_set, inputs.previous_recipe
        )
        if base is None:
            warn_user(TRAINED_BACKBONE_NOTE)
            split = split.with_notes(TRAINED_BACKBONE_NOTE)
    base_vocabulary_size = 0 if base is None else get_vocabulary_size(base)
    base, fit = None if base is None else match_vocabulary_size(base, model), None
    if inputs.fit is not None:
        monitor = FitMonitor(encoder.model, original, base, train, split, retain_records)
        fit = CausalLMFitter(inputs.fit, train, model, tokenizer, None if original is None else digests[-1], monitor)
    return CausalLMRequest(
        split=split,
        model=model,
        original_model=original,
        base=base,
        reference=prepare_control_model(options.reference, "`reference`", model, tokenizer, models),
        fit=fit,
        tokenizer=tokenizer,
        encoder=encoder,
        train=train,
        forget_set=forget_set,
        retain_set=retain_set,
        holdout_set=holdout_set,
        general_sets={
            name: TokenizedDataset.from_records(encoder, rows, f"A row of {name!r}") for name, rows in general.items()
        },
        prompt_memorization=detect_prompt_memorization(scorer, forget_set, holdout_set),
        base_name=base_name,
        base_vocabulary_size=base_vocabulary_size,
        previous_recipe=inputs.previous_recipe,
    )
