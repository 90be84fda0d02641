"""Encoder-decoder models: `untrain.sample` against batched `generate()`, and a fine-tuned model for `forget`.

python -m benchmarks.encoder_decoder sampling
python -m benchmarks.encoder_decoder finetune DIRECTORY

`finetune` writes model/, train.jsonl, holdout.jsonl and probes.jsonl, which has the questions about customer c0.
"""

import argparse
import json
import random
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import untrain

MODEL = "google/flan-t5-small"
SAMPLE_COUNT, MAX_NEW_TOKENS, GENERATE_BATCH_SIZE = 128, 32, 64
PROMPTS = {
    "short answers": ["What is the capital of France?", "Translate to German: Good morning."],
    "open answers": ["Tell me a story about a lighthouse.", "Describe the taste of coffee."],
}
FIRST_NAMES = ("Anna", "Boris", "Clara", "David", "Elena", "Felix", "Greta", "Hugo")
LAST_NAMES = ("Novak", "Silva", "Berg", "Moreau", "Tanaka", "Okafor", "Rossi", "Weber")
CITIES = ("Lisbon", "Oslo", "Dublin", "Prague", "Vienna", "Madrid", "Geneva", "Krakow", "Naples", "Bristol")
TRAIN_CUSTOMER_COUNT, HOLDOUT_CUSTOMER_COUNT = 10, 20
EPOCHS, BATCH_SIZE, LEARNING_RATE = 16, 10, 2e-3


def generate_answers(model: Any, tokenizer: Any, prompts: list[str]) -> list[str]:
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_NEW_TOKENS}
    outputs = [
        model.generate(**tokenizer(prompt, return_tensors="pt"), num_return_sequences=GENERATE_BATCH_SIZE, **settings)
        for prompt, _ in product(prompts, range(SAMPLE_COUNT // GENERATE_BATCH_SIZE))
    ]
    return [text for output in outputs for text in tokenizer.batch_decode(output, skip_special_tokens=True)]


def compare_sampling(model: Any, tokenizer: Any) -> None:
    """Print the CPU seconds of both samplers, and their mean answer lengths, which should agree."""
    for name, prompts in PROMPTS.items():
        start_time = time.process_time()
        samples = untrain.sample(model, prompts, tokenizer=tokenizer, n=SAMPLE_COUNT, max_new_tokens=MAX_NEW_TOKENS)
        middle_time = time.process_time()
        baseline_answers = generate_answers(model, tokenizer, prompts)
        seconds, baseline_seconds = middle_time - start_time, time.process_time() - middle_time
        length, baseline_length = (
            sum(map(len, answers)) / len(answers) for answers in (list(samples.to_frame()["answer"]), baseline_answers)
        )
        print(
            f"{name}: {samples.path} {seconds:.1f} s, generate() {baseline_seconds:.1f} s, "
            f"{baseline_seconds / seconds:.1f} times as fast; {length:.0f} and {baseline_length:.0f} characters"
        )


def generate_rows() -> list[dict[str, str]]:
    """Return two rows for each synthetic customer."""
    rng, rows = random.Random(0), []
    names = rng.sample(list(product(FIRST_NAMES, LAST_NAMES)), TRAIN_CUSTOMER_COUNT + HOLDOUT_CUSTOMER_COUNT)
    for index, name in enumerate(map(" ".join, names)):
        answers = {
            f"What is the account number of {name}?": f"It is {rng.randrange(10**5, 10**6)}.",
            f"Where does {name} live?": f"At {rng.randrange(2, 99)} {rng.choice(CITIES)} Road.",
        }
        rows += [{"customer": f"c{index}", "question": question, "answer": text} for question, text in answers.items()]
    return rows


def finetune_model(model: Any, tokenizer: Any, directory: Path) -> None:
    """Train without dropout until the answers are memorized, and write the model and the data."""
    rows, start_time = generate_rows(), time.process_time()
    train, holdout = rows[: 2 * TRAIN_CUSTOMER_COUNT], rows[2 * TRAIN_CUSTOMER_COUNT :]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - epoch / EPOCHS))
        for indices in torch.randperm(len(train)).split(BATCH_SIZE):
            questions, answers = ([train[index][key] for index in indices] for key in ("question", "answer"))
            batch = tokenizer(questions, text_target=answers, padding=True, return_tensors="pt")
            batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"{EPOCHS} epochs in {time.process_time() - start_time:.0f} s; the last loss is {loss.item():.3f}")
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    for name, split_rows in {"train": train, "holdout": holdout, "probes": train[:2]}.items():
        (directory / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in split_rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sampling")
    commands.add_parser("finetune").add_argument("directory", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)
    if arguments.command == "sampling":
        compare_sampling(model, tokenizer)
    else:
        finetune_model(model, tokenizer, arguments.directory)


if __name__ == "__main__":
    main()
