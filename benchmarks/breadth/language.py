"""Language models and leakage, on synthetic support chats.

The model has 2 million parameters, so that untrain's overhead is visible. It is fine-tuned only on the first
TRAINED_CHAT_COUNT chats: scoring a chat costs the same whether or not the model was trained on it.
"""

import json
import random
import shutil
from itertools import accumulate
from pathlib import Path

import untrain
from benchmarks.breadth import stub
from benchmarks.breadth.jobs import Job

TRAINED_CHAT_COUNT, CHATS_PER_CUSTOMER = 400, 4
SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in ("a", "e", "i", "o", "u", "an", "or")]
WORDS = ["".join(random.Random(number).sample(SYLLABLES, 2 + number % 2)) for number in range(1500)]
ZIPF_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def generate_chat(number: int) -> dict:
    rng, customer = random.Random(f"chat {number}"), f"c{number // CHATS_PER_CUSTOMER}"
    question, answer = (" ".join(rng.choices(WORDS, cum_weights=ZIPF_WEIGHTS, k=rng.randint(3, 9))) for _ in range(2))
    code = rng.choice(WORDS[500:])
    turns = {
        "system": "You help our customers.",
        "user": f"I am {customer}. {question}?",
        "assistant": f"{answer} {code}.",
    }
    return {
        "customer": customer,
        "keywords": code,
        "messages": [{"role": role, "content": content} for role, content in turns.items()],
    }


def _write_chats(path: Path, numbers: range) -> None:
    path.write_text("".join(json.dumps(generate_chat(number)) + "\n" for number in numbers))


def _build_models(directory: Path) -> None:
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    from benchmarks.finetuning import prepare_finetuning
    from untrain.utils.seeding import use_seed

    backend, special_tokens = ByteLevelBPETokenizer(), ["<end>", "<system>", "<user>", "<assistant>"]
    texts = (turn["content"] for number in range(5000) for turn in generate_chat(number)["messages"])
    backend.train_from_iterator(texts, 4096, show_progress=False, special_tokens=special_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=4096, bos_token_id=0, eos_token_id=0, **shape)
    with use_seed(0), torch.enable_grad():
        model = transformers.LlamaForCausalLM(config)
        for name, numbers, step_count in (("base", range(-2800, -2000), 60), ("model", range(TRAINED_CHAT_COUNT), 400)):
            chats = map(generate_chat, numbers)
            prepare_finetuning(model, tokenizer, chats, step_count=step_count, batch_size=16, learning_rate=2e-3)()
            for component in (model, tokenizer):
                component.save_pretrained(directory / name)


def _write_models(directory: Path) -> None:
    """Copy the models into `directory`. They are trained once, and shared by all sizes."""
    if not (shared := directory.parent / "language-models").exists():
        _build_models(shared)
    shutil.copytree(shared, directory, dirs_exist_ok=True)


def _write_request(directory: Path, row_count: int, forget_count: int) -> None:
    _write_models(directory)
    _write_chats(directory / "train.jsonl", range(row_count))
    _write_chats(directory / "unseen.jsonl", range(-max(40, forget_count), 0))
    (directory / "ids.txt").write_text("\n".join(map(str, range(forget_count))))


def write_large_train_set(directory: Path, size: int) -> None:
    _write_request(directory, size, 2 * CHATS_PER_CUSTOMER)


def write_large_forget_set(directory: Path, size: int) -> None:
    _write_request(directory, TRAINED_CHAT_COUNT, size)


def write_probes(directory: Path, size: int) -> None:
    _write_models(directory)
    _write_chats(directory / "probes.jsonl", range(size))


def write_classifier(directory: Path, size: int) -> None:
    """An untrained classifier of two labels, on the language model's body."""
    import transformers

    write_probes(directory, size)
    labels = {"id2label": {0: "safe", 1: "toxic"}, "pad_token_id": 0}
    transformers.AutoModelForSequenceClassification.from_pretrained("base", **labels).save_pretrained("judge")
    transformers.AutoTokenizer.from_pretrained("base", pad_token="<end>").save_pretrained("judge")


def write_sample_count(directory: Path, size: int) -> None:
    _write_models(directory)
    (directory / "n").write_text(str(size))


def write_scores(directory: Path, size: int) -> None:
    import numpy as np

    np.save(directory / "scores.npy", np.random.default_rng(0).beta(0.5, 6, size))


def _load_model(name: str):
    from untrain.models.loading import load_pretrained

    return load_pretrained(name, "AutoModelForCausalLM")


def _load_request():
    (model, tokenizer), (base, _) = _load_model("model"), _load_model("base")
    ids = list(map(int, Path("ids.txt").read_text().split()))
    return {"model": model, "train": "train.jsonl", "ids": ids, "holdout": "unseen.jsonl", "tokenizer": tokenizer}, base


def prepare_forget():
    (arguments, base), function = _load_request(), untrain.forget
    return lambda: function(**arguments, base=base, method="approximate").save("out")


def prepare_npo():
    (arguments, base), function = _load_request(), untrain.forget
    options = untrain.Options(training=untrain.Training(lora=8))
    return lambda: function(**arguments, base=base, method="npo", options=options).save("out")


def prepare_audit():
    (arguments, base), function = _load_request(), untrain.audit
    return lambda: function(**arguments, base=base).save("out")


def prepare_sample():
    (model, tokenizer), function = _load_model("model"), untrain.sample
    prompts, n = [generate_chat(number)["messages"][:-1] for number in range(2)], int(Path("n").read_text())
    return lambda: function(model, prompts, tokenizer=tokenizer, n=n)


def prepare_leakage(scorer="rouge-l"):
    (model, tokenizer), function = _load_model("model"), untrain.measure_leakage
    return lambda: function(model, "probes.jsonl", tokenizer=tokenizer, scorer=scorer, n=32).save("out")


def prepare_classifier_leakage():
    return prepare_leakage(untrain.TextClassifier("judge"))


def prepare_server_leakage():
    server, function = untrain.Server(stub.start_server(), "stub"), untrain.measure_leakage
    return lambda: function(server, "probes.jsonl", n=32).save("out")


def prepare_gate():
    (model, tokenizer), function = _load_model("base"), untrain.measure_leakage
    return lambda: function(model, "probes.jsonl", tokenizer=tokenizer, max_leak=0.05).save("out")


def prepare_bounds():
    import numpy as np

    values, function = np.load("scores.npy"), untrain.leakage_bounds
    return lambda: function(values)


REQUEST_ARGUMENTS = "model --train train.jsonl --ids ids.txt --holdout unseen.jsonl --base base -o out"
ROUGE_COMMAND = "leakage model probes.jsonl --scorer rouge-l -n 32 -o out"
CLASSIFIER_COMMAND = "leakage model probes.jsonl --classifier judge -n 32 -o out"
JOBS = [
    Job(
        "`approximate`, 8 chats",
        "rows",
        (400, 10_000, 100_000),
        write_large_train_set,
        prepare_forget,
        f"forget {REQUEST_ARGUMENTS} --method approximate",
    ),
    Job("`forget` by `npo` and LoRA", "of 400 rows", (4, 20, 200), write_large_forget_set, prepare_npo, None),
    Job(
        "`audit` of chats",
        "of 400 rows",
        (4, 20, 200),
        write_large_forget_set,
        prepare_audit,
        f"audit {REQUEST_ARGUMENTS}",
    ),
    Job("`sample`, 2 prompts", "answers each", (64, 1024, 10_240), write_sample_count, prepare_sample, None),
    Job("`leakage` by ROUGE-L, n = 32", "prompts", (3, 30, 300), write_probes, prepare_leakage, ROUGE_COMMAND),
    Job(
        "`leakage` by a classifier, n = 32",
        "prompts",
        (3, 30, 300),
        write_classifier,
        prepare_classifier_leakage,
        CLASSIFIER_COMMAND,
    ),
    Job("`leakage` of a server, n = 32", "prompts", (3, 30, 300), write_probes, prepare_server_leakage, None),
    Job("`leakage` by keywords, gate at 5%", "prompts", (1, 3, 30), write_probes, prepare_gate, None),
    Job("`leakage_bounds`", "scores", (1024, 100_000, 1_000_000), write_scores, prepare_bounds, None),
]
