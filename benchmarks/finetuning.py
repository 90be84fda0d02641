"""Tokenization and fine-tuning for the language-model benchmarks, with untrain's own training loop."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from untrain import Training
from untrain.data.text_dataset import TextRecords
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import Example, ExampleEncoder, TokenizedDataset
from untrain.tasks.causal_lm.prompt_format import PLAIN_TEMPLATES
from untrain.training.causal_lm import CausalLMTrainer

MAX_SEQUENCE_LENGTH = 1024


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def encode_rows(model, tokenizer, rows: Iterable[dict]) -> list[Example]:
    """Tokenize `rows` with the tokenizer's chat template, or else with the default plain template."""
    template = None if tokenizer.chat_template else PLAIN_TEMPLATES[0]
    encoder = ExampleEncoder(LanguageModel.from_model(model, tokenizer), template, MAX_SEQUENCE_LENGTH)
    return TokenizedDataset.from_records(encoder, TextRecords(rows, "rows")).flat_examples


def prepare_finetuning(
    model, tokenizer, rows: Iterable[dict], *, step_count: int, batch_size: int, learning_rate: float
) -> Callable[[], None]:
    """Tokenize `rows`, and return a function that fine-tunes `model` on them in place."""
    trainer, examples = CausalLMTrainer(Training(batch_size=batch_size)), encode_rows(model, tokenizer, rows)
    language_model = LanguageModel.from_model(model, tokenizer)
    return partial(trainer.fine_tune, language_model, examples, step_count, learning_rate, "Fine-tuning")
