"""Prepare a request by `forget_set`, for a language model whose training data is not at hand."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from untrain.data.text_dataset import TextRecord, TextRecords
from untrain.data.text_sources import KnowledgeRows
from untrain.errors import InputError, format_count, format_values, warn_user
from untrain.methods.causal_lm.knowledge.answers import generate_answers
from untrain.methods.causal_lm.knowledge.neighbors import Neighbors, generate_neighbors
from untrain.methods.causal_lm.knowledge.subjects import find_subjects
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_inference
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import ExampleEncoder, TokenizedDataset
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.prompt_format import PromptMemorization, compute_mean_nll, select_encoder
from untrain.tasks.causal_lm.request import (
    MAX_FORGET_ROWS,
    MAX_HOLDOUT_ROWS,
    MAX_RETAIN_ROWS,
    CausalLMRequest,
    create_duplicate_finder,
    list_window_notes,
    prepare_models,
    sample_records,
)
from untrain.tasks.causal_lm.validation import (
    compute_model_digest,
    prepare_control_model,
    validate_memory,
    validate_rank_rows,
    validate_rank_settings,
)
from untrain.tasks.data_split import create_data_split
from untrain.tasks.options import Options
from untrain.utils.seeding import derive_seed

NEIGHBOR_STREAM = 6
OWN_ANSWER_TOKEN_COUNT = 40
MAX_MEMORIZED_NLL = 0.5  # per token; above it, the rows are no evidence of a fine-tuning's prompt format
SUFFICIENT_RETAIN_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class KnowledgeRequest(CausalLMRequest):
    """`train` is the forget set, followed by the given retain set or else by the rows of `method_neighbors`.

    Attributes:
        subjects: The subject of each row of `forget_set`, or an empty string.
        own_answer_rows: The indices of its rows whose answer the original model supplied.
        method_neighbors: What the method may train on.
        audit_neighbors: Rows about other subjects than those, on which the audit measures damage.
    """

    subjects: Sequence[str]
    own_answer_rows: frozenset[int]
    method_neighbors: Neighbors
    audit_neighbors: Neighbors

    @cached_property
    def utility_rows(self) -> TokenizedDataset:
        """The retain set that the user gave, with the audit's neighbors unless it is large enough by itself."""
        neighbors = self.audit_neighbors.records
        retained = [] if self.split.is_retain_set_generated else self.retain_set.records
        if len(retained) >= SUFFICIENT_RETAIN_ROWS or not neighbors:
            return super().utility_rows
        return TokenizedDataset.from_records(self.encoder, [*retained, *neighbors])

    def warn_about_limitations(self, *, is_exact: bool = False) -> None:
        if self.original_model is None:
            warn_user("There is no `before`, so the audit cannot show that the facts were known, and will not pass.")
        self.split.warn_about_copies()


def _select_prompt_format(model: Any, tokenizer: Any, records: list[TextRecord], options: Options) -> ExampleEncoder:
    """A chat model is asked in its chat template, unless it has memorized `records` in another format."""
    max_length = options.training.longest
    scorer = SequenceScorer(LanguageModel.from_model(copy_for_inference(model), tokenizer), max_length)
    encoder = select_encoder(scorer, [], records, options.template, max_length)
    if options.template or encoder.template is None or not tokenizer.chat_template:
        return encoder
    rows = TokenizedDataset.from_records(encoder, [record for record in records if record.turns])
    return encoder if compute_mean_nll(scorer, rows).mean() < MAX_MEMORIZED_NLL else replace(encoder, template=None)


def _read_rows(inputs: RequestInputs) -> tuple[KnowledgeRows, KnowledgeRows | None]:
    columns = inputs.settings.schema.columns
    forget_rows = KnowledgeRows.from_source(inputs.forget_set, "forget set", columns)
    retain_rows = (
        None if inputs.retain_set is None else KnowledgeRows.from_source(inputs.retain_set, "retain set", columns)
    )
    if len(forget_rows.rows) > MAX_FORGET_ROWS:
        raise InputError(
            f"`forget_set` has {len(forget_rows.rows):,} rows, and may have at most {MAX_FORGET_ROWS:,}, since each is "
            "trained on and probed. Split the request."
        )
    for rows in filter(None, (forget_rows, retain_rows)):
        if rows.unanswered_indices and inputs.before is None:
            raise InputError(
                f"The {rows.role} has no answer in the rows {format_values(i + 1 for i in rows.unanswered_indices)}, "
                "and only the original model can supply one. Give the answers, or pass that model as `before`."
            )
    return forget_rows, retain_rows


def _compute_digest(rows: KnowledgeRows | None) -> str:
    return hashlib.sha256(repr(rows).encode(errors="replace")).hexdigest()


def _to_text_records(records: Sequence[TextRecord]) -> TextRecords:
    if not records:
        raise InputError(
            "The model generated no text that is free of the forget set's facts, so there is nothing to keep it "
            "intact with. Give rows that it must keep as `retain_set` or --retain-set."
        )
    return TextRecords([{"messages": row.turns} if row.turns else {"text": row.text} for row in records], "retain set")


def _list_notes(forget_rows: KnowledgeRows, inputs: RequestInputs) -> list[str]:
    notes = []
    if unanswered_count := len(forget_rows.unanswered_indices):
        notes.append(f"The original model's own answer was used for {format_count(unanswered_count, 'question')}.")
    if inputs.holdout is not None or inputs.base is not None:
        notes.append(
            "Without training data there is no membership inference: `holdout` only measures perplexity, and `base` "
            "only sets learning rates."
        )
    return notes


def prepare_knowledge_request(inputs: RequestInputs) -> KnowledgeRequest:
    settings, options, columns = inputs.settings, inputs.settings.options, inputs.settings.schema.columns
    tokenizer = getattr(inputs.tokenizer, "tokenizer", inputs.tokenizer)  # of a multimodal processor
    forget_rows, retain_rows = _read_rows(inputs)
    holdout = None if inputs.holdout is None else TextRecords.from_source(inputs.holdout, "holdout", columns)
    general = {name: TextRecords(rows, f"set {name!r}", columns) for name, rows in options.general.items()}
    model, original = prepare_models(inputs, tokenizer)
    if model.config.is_encoder_decoder:
        raise InputError(
            f"`forget_set` or --forget-set needs a decoder-only model, and {type(model).__name__} is an "
            "encoder-decoder model. To remove fine-tuning records from it, give `train` and `ids`."
        )
    validate_rank_settings(forget_set=_compute_digest(forget_rows), retain_set=_compute_digest(retain_rows))
    models = [model] if original is None or original is model else [model, original]
    validate_memory(model, options.training)
    base = prepare_control_model(inputs.base, "`base`", model, tokenizer, [] if original is None else [original])

    original_encoder = _select_prompt_format(models[-1], tokenizer, forget_rows.list_answered_records(), options)
    generate_own_answers = partial(generate_answers, original_encoder, token_count=OWN_ANSWER_TOKEN_COUNT)
    forgotten = forget_rows.fill_answers(generate_own_answers)
    method_neighbors, audit_neighbors = generate_neighbors(
        original_encoder,
        forgotten,
        find_subjects(forgotten, forget_rows.subjects),
        derive_seed(settings.seed, NEIGHBOR_STREAM),
    )
    if retain_rows is None:
        train = forgotten.concatenate(_to_text_records(method_neighbors.records))
    else:
        train = forgotten.concatenate(retain_rows.fill_answers(generate_own_answers))

    split = create_data_split(
        train,
        np.arange(len(train)) < len(forgotten),
        inputs.previous,
        list(map(compute_model_digest, models)),
        settings,
        create_duplicate_finder(train, options, model.device)
        if retain_rows
        else lambda indices, _: [[] for _ in indices],
        has_training_data=False,
    )
    validate_rank_rows(split, [records for records in (holdout, *general.values()) if records is not None])
    # The encoder needs the vocabulary and the length limits, not a second copy of the weights.
    encoder = replace(original_encoder, model=LanguageModel.from_model(model, tokenizer))
    forget_records = [train[index] for index in split.forget_indices]
    forget_examples = [encoder(train[index], f"Row {index + 1}") for index in split.forget_indices]
    forget_set = TokenizedDataset(forget_records, forget_examples, encoder)
    holdout_records = sample_records(holdout, np.arange(len(holdout)), MAX_HOLDOUT_ROWS) if holdout else []
    split = replace(split, is_retain_set_generated=retain_rows is None)
    return KnowledgeRequest(
        split=split.with_notes(*_list_notes(forget_rows, inputs), *list_window_notes(forget_set)),
        model=model,
        original_model=original,
        base=base,
        reference=None,
        fit=None,
        tokenizer=tokenizer,
        encoder=encoder,
        train=train,
        forget_set=forget_set,
        retain_set=TokenizedDataset.from_records(
            encoder, sample_records(train, split.retain_indices, MAX_RETAIN_ROWS), "A retained row"
        ),
        holdout_set=TokenizedDataset.from_records(encoder, holdout_records, "A row of the holdout"),
        general_sets={
            name: TokenizedDataset.from_records(encoder, rows, f"A row of {name!r}") for name, rows in general.items()
        },
        prompt_memorization=PromptMemorization.UNKNOWN,
        has_training_data=False,
        subjects=find_subjects(forget_records, forget_rows.subjects),
        own_answer_rows=frozenset(forget_rows.unanswered_indices),
        method_neighbors=method_neighbors,
        audit_neighbors=audit_neighbors,
    )
