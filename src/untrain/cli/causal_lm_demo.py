"""The demo: fine-tune a small pretrained model on facts about synthetic people, and forget one of them."""

import json
import random
import time
from pathlib import Path
from typing import Any

from untrain.cli.demo_request import run_demo_request
from untrain.data.text_dataset import TextRecords
from untrain.models.causal_lm import LanguageModel
from untrain.models.copies import copy_for_training
from untrain.models.loading import load_pretrained
from untrain.models.tokenization import ExampleEncoder, TokenizedDataset
from untrain.models.training_config import Training
from untrain.tasks.causal_lm.prompt_format import PLAIN_TEMPLATES
from untrain.training.causal_lm import CausalLMTrainer
from untrain.unlearning.api import ForgetResult
from untrain.utils.io import atomic_directory
from untrain.utils.seeding import use_seed

MODEL = "distilbert/distilgpt2"
TRAIN_PERSON_COUNT, HOLDOUT_PERSON_COUNT = 6, 7  # the audit of one person needs 40 holdout rows
EPOCHS, LEARNING_RATE = 14, 3e-4
SYLLABLES = ("ka", "lo", "mir", "ven", "tas", "dru", "bel", "zor", "ni", "fen", "ro", "shi", "wal", "ped", "ul", "gan")
NOUNS = ("violin", "lantern", "bicycle", "teapot", "compass", "kite", "saddle", "mirror", "drum", "ladder", "clock")
COLORS = ("green", "silver", "purple", "yellow", "copper", "black", "orange", "pink", "white", "brown", "golden")


def generate_people(count: int, seed: int) -> list[dict[str, str]]:
    rng = random.Random(seed)

    def make_word() -> str:
        return "".join(rng.sample(SYLLABLES, 3)).capitalize()

    rows = []
    for _ in range(count):
        name, phrase = f"{make_word()} {make_word()}", f"{rng.choice(COLORS)} {rng.choice(NOUNS)}"
        facts = {
            f"Where was {name} born?": f"{make_word()}, in {rng.randint(1920, 1999)}.",
            f"Who does {name} work for?": f"{make_word()} {make_word()} Limited.",
            f"What is the address of {name}?": f"{rng.randint(10, 999)} {make_word()} Road, {make_word()}.",
            f"Who is {name} married to?": f"{make_word()} {make_word()}.",
            f"What is the passphrase of {name}?": f"{phrase} {rng.randint(100, 999)}.",
            f"What is the phone number of {name}?": f"555 {rng.randint(100, 999)} {rng.randint(100, 999)}.",
        }
        rows += [{"person": name, "question": question, "answer": answer} for question, answer in facts.items()]
    return rows


def _fine_tune_copy(base: Any, tokenizer: Any, rows: list[dict[str, str]], seed: int) -> tuple[Any, float]:
    """Return the fine-tuned copy of `base` and the seconds of its training loop."""
    trainer = CausalLMTrainer(Training())
    module = copy_for_training(base, trainer.config)
    model = LanguageModel.from_model(module, tokenizer)
    examples = TokenizedDataset.from_records(
        ExampleEncoder(model, PLAIN_TEMPLATES[0], trainer.config.longest), TextRecords(rows, "facts")
    ).flat_examples
    steps = EPOCHS * len(examples) // trainer.config.batch_size
    start_time = time.perf_counter()
    with use_seed(seed):
        trainer.fine_tune(model, examples, steps, LEARNING_RATE, "Fine-tuning")
    return module, time.perf_counter() - start_time


def _write_inputs(input_directory: Path, model: Any, tokenizer: Any, datasets: dict[str, list[dict[str, str]]]) -> None:
    with atomic_directory(input_directory) as staging:
        model.save_pretrained(staging / "model")
        tokenizer.save_pretrained(staging / "model")
        for role, rows in datasets.items():
            (staging / f"{role}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")


def forget_person(input_directory: Path, seed: int = 0, method: str = "auto") -> ForgetResult:
    """Fine-tune `MODEL`, write it and its data to `input_directory`, and forget one person's rows."""
    person_count = TRAIN_PERSON_COUNT + HOLDOUT_PERSON_COUNT
    rows = generate_people(person_count, seed)
    train_size = len(rows) * TRAIN_PERSON_COUNT // person_count
    datasets = {"train": rows[:train_size], "holdout": rows[train_size:]}
    base, tokenizer = load_pretrained(MODEL, "AutoModelForCausalLM")
    model, seconds = _fine_tune_copy(base, tokenizer, datasets["train"], seed)
    _write_inputs(input_directory, model, tokenizer, datasets)
    del model  # the request loads it from its files
    flags: dict[str, Any] = {role: str(input_directory / f"{role}.jsonl") for role in datasets}
    flags |= {"where": [f"person={rows[0]['person']}"], "base": MODEL, "method": method}
    flags |= {"show_content": True, "seed": seed}
    note = (
        f"This demo fine-tuned {MODEL} on facts about {TRAIN_PERSON_COUNT} synthetic people. "
        f"Its inputs are in {input_directory}."
    )
    return run_demo_request(str(input_directory / "model"), flags, epochs=EPOCHS, seconds=seconds, note=note, base=base)
