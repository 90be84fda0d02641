"""Infer how a model was fine-tuned from its NLL on a few rows: the prompt format, and which text it memorized.

With the wrong prompt format, a model would seem to know less than it does.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import islice

import numpy as np

from untrain.data.messages import is_answer
from untrain.data.text_dataset import ContextLayout, TextRecord
from untrain.errors import InputError
from untrain.models.scoring import SequenceScorer
from untrain.models.tokenization import INSTRUCTION_TEMPLATES, Example, ExampleEncoder, TokenizedDataset
from untrain.stats.intervals import Floats
from untrain.tables.readers import validate_template

PLAIN_TEMPLATES = (
    "Question: {prompt}\nAnswer:",
    "Q: {prompt}\nA:",
    "{prompt}",
    "{prompt}\n",
    "User: {prompt}\nAssistant:",
    "### Question: {prompt}\n### Answer:",
    "### Instruction:\n{prompt}\n\n### Response:\n",
)
ENCODER_DECODER_TEMPLATES = tuple(
    dict.fromkeys(("{prompt}", "question: {prompt}", "summarize: {prompt}", *PLAIN_TEMPLATES))
)
INPUT_SEPARATOR = "\n\n### Input:\n"
CONTEXT_LAYOUTS = tuple(
    ContextLayout(separator, is_reversed, has_system_message)
    for has_system_message in (True, False)
    for is_reversed in (False, True)
    for separator in ("\n\n", "\n", " ", INPUT_SEPARATOR)
)
TRIAL_ROW_COUNT, TRIAL_TOKEN_COUNT = 4, 12  # the prompt format affects the first tokens of an answer most
MAX_CANDIDATE_NLL_RATIO = 0.8  # times the NLL of the first candidate
MIN_ENCODER_DECODER_GAIN = 0.05  # nats per token; memorized answers have an NLL near 0 under any task prefix
MIN_CONTEXT_GAIN = 0.5  # nats per token; if the context gains less, the model knows the answers without it
MEMORIZATION_ROW_COUNT = 10
TYPICAL_TOKEN_NLL = 3.0  # of unseen text
MIN_PROMPT_AUC, MAX_PROMPT_NLL_RATIO = 0.8, 0.5  # of forget prompts against holdout prompts


def _extract_first_exchange(record: TextRecord) -> TextRecord | None:
    """Return `record` up to its first answer, or None if a plain template cannot show that answer."""
    for index, turn in enumerate(record.turns):
        if is_answer(turn):
            turns = record.turns[: index + 1]
            is_usable = turn["content"].strip() and any(other["role"] == "user" for other in turns)
            return replace(record, turns=turns, variants=()) if is_usable else None
    return None


def _select_trial_rows(records: Iterable[TextRecord]) -> list[TextRecord]:
    return list(islice(filter(None, map(_extract_first_exchange, records)), TRIAL_ROW_COUNT))


def _compute_trial_losses(
    scorer: SequenceScorer, encoders: Sequence[ExampleEncoder], trial_rows: Sequence[TextRecord]
) -> Floats:
    """Return the mean NLL of the answers' first tokens under each encoder."""

    def encode_prefix(encoder: ExampleEncoder, record: TextRecord) -> Example:
        example = encoder(record, "A row")[0].strip_eos_token(scorer.model.eos_token_ids)
        return Example(example.tokens[: example.start + TRIAL_TOKEN_COUNT], example.start)

    examples = [encode_prefix(encoder, record) for encoder in encoders for record in trial_rows]
    token_counts = [len(example.answer) for example in examples]
    return np.asarray((scorer.compute_answer_nll(examples) / token_counts).reshape(len(encoders), -1).mean(1))


def _select_best_encoder(
    scorer: SequenceScorer, encoders: Sequence[ExampleEncoder], trial_rows: Sequence[TextRecord]
) -> ExampleEncoder:
    """Return the first encoder, unless the answers have a clearly lower NLL under another."""
    if not trial_rows or len(encoders) == 1:
        return encoders[0]
    losses = _compute_trial_losses(scorer, encoders, trial_rows)
    min_gain = MIN_ENCODER_DECODER_GAIN if scorer.model.is_encoder_decoder else 0.0
    return encoders[int(losses.argmin()) if losses.min() < MAX_CANDIDATE_NLL_RATIO * losses[0] - min_gain else 0]


def _select_layout(scorer: SequenceScorer, encoder: ExampleEncoder, trial_rows: Sequence[TextRecord]) -> ExampleEncoder:
    """Return `encoder` with the layout of context columns that the model predicts the answers best with."""
    candidates: dict[str, ExampleEncoder] = {}  # layouts that give the same messages are tried once
    for layout in (*CONTEXT_LAYOUTS, None) if trial_rows else ():
        key, candidate = repr([row.insert_context(layout) for row in trial_rows]), replace(encoder, layout=layout)
        with suppress(InputError):  # some chat templates reject a system message
            if key not in candidates and all(candidate(row, "A row") for row in trial_rows):
                candidates[key] = candidate
    return _select_best_encoder(scorer, list(candidates.values()) or [encoder], trial_rows)


def select_encoder(
    scorer: SequenceScorer,
    retain_records: Sequence[TextRecord],
    forget_records: Sequence[TextRecord],
    template: str | None,
    max_length: int,
    previous_template: str | None = None,
) -> ExampleEncoder:
    """Return the encoder whose prompt format, unless `template` fixes it, and context layout fit the model best.

    `previous_template`, with which the previous request retrained the model, is the first candidate.
    """
    model, records = scorer.model, [*retain_records, *forget_records]
    if template is not None:
        validate_template(template)
    plain_templates = ENCODER_DECODER_TEMPLATES if model.is_encoder_decoder else PLAIN_TEMPLATES
    default_templates: list[str | None] = [None] if model.tokenizer.chat_template else []
    default_templates += plain_templates
    if any(record.is_instruction for record in records):
        default_templates += INSTRUCTION_TEMPLATES
    if previous_template is not None:
        default_templates = list(dict.fromkeys([previous_template, *default_templates]))
    templates = [template] if template else default_templates  # None is the chat template
    # A system message that no retained row has is specific to the forget set.
    shared_texts = {text for record in retain_records for text in record.system_texts}
    is_personal = any(record.system_texts - shared_texts for record in forget_records)
    context_rows = _select_trial_rows(record for record in records if record.context.texts)
    initial = _select_layout(
        scorer, ExampleEncoder(model, templates[0], max_length, scores_system_messages=is_personal), context_rows
    )
    candidates = [replace(initial, template=candidate) for candidate in templates]
    # Only rows with an input distinguish the instruction templates, and only in the layout that goes with them.
    input_rows = [row for row in context_rows if row.is_instruction]
    if input_rows and not template:
        layout = ContextLayout(INPUT_SEPARATOR, is_reversed=not input_rows[0].context.trailing)
        candidates += [replace(initial, template=candidate, layout=layout) for candidate in INSTRUCTION_TEMPLATES]
    best = _select_best_encoder(scorer, candidates, [*_select_trial_rows(records), *input_rows])
    if best.template != initial.template:
        best = _select_layout(scorer, best, context_rows)
    if not context_rows or best.layout is None:
        return best
    nll_with, nll_without = _compute_trial_losses(scorer, [best, replace(best, layout=None)], context_rows)
    return replace(best, scores_without_context=bool(nll_without < nll_with + MIN_CONTEXT_GAIN))


def describe_prompt_format(encoder: ExampleEncoder) -> str:
    if encoder.template is None:
        return "the chat template"
    if encoder.template in INSTRUCTION_TEMPLATES:
        return "the Alpaca template"
    return repr(encoder.template) if encoder.template in ENCODER_DECODER_TEMPLATES else "your own template"


class PromptMemorization(Enum):
    """How low the NLL of the forget prompts is."""

    UNKNOWN = auto()  # like that of holdout prompts
    FAMILIAR = auto()  # lower, as when the model has learned a name from the answers
    LEARNED = auto()  # memorized, since the fine-tuning loss included the prompts


def compute_mean_nll(scorer: SequenceScorer, rows: TokenizedDataset, row_count: int = MEMORIZATION_ROW_COUNT) -> Floats:
    """Return the NLL per token of each example in the first `row_count` rows."""
    examples = rows.take_first(row_count).flat_examples
    return np.asarray(scorer.compute_answer_nll(examples) / [len(example.answer) for example in examples])


def detect_prompt_memorization(
    scorer: SequenceScorer, forget_set: TokenizedDataset, holdout_set: TokenizedDataset
) -> PromptMemorization:
    forget_prompts, holdout_prompts = (
        rows.take_evenly_spaced(MEMORIZATION_ROW_COUNT).prompt_dataset for rows in (forget_set, holdout_set)
    )
    if not forget_prompts:
        return PromptMemorization.UNKNOWN
    forget_nll = compute_mean_nll(scorer, forget_prompts)
    if not holdout_prompts:
        return PromptMemorization.LEARNED if forget_nll.mean() < TYPICAL_TOKEN_NLL / 2 else PromptMemorization.UNKNOWN
    holdout_nll = compute_mean_nll(scorer, holdout_prompts)
    if (forget_nll[:, None] < holdout_nll).mean() < MIN_PROMPT_AUC:
        return PromptMemorization.UNKNOWN
    is_memorized = forget_nll.mean() < min(TYPICAL_TOKEN_NLL, MAX_PROMPT_NLL_RATIO * holdout_nll.mean())
    return PromptMemorization.LEARNED if is_memorized else PromptMemorization.FAMILIAR
