"""Tiny judges that are trained to find a synonym, and a judge on a mock server."""

import math
import random
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import tiny

POSITIVE_WORDS = ["secret", "baker", "bread"]
OTHER_WORDS = ["a", "b", "c", "d", "pilot", "planes"]
VOCABULARY = ["<pad>", "<unk>", "<sep>", "yes", "no", "hmm", *POSITIVE_WORDS, *OTHER_WORDS]


def create_tokenizer():
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_input_names=names)


def _draw_text(rng, length, has_positive_word):
    words = rng.choices([*OTHER_WORDS, *["?"] * 6], k=length)
    if has_positive_word:
        words[rng.randrange(length)] = rng.choice(POSITIVE_WORDS)
    return " ".join(words)


def _train(model, create_batch, step_count):
    optimizer, rng = torch.optim.Adam(model.parameters(), 0.01), random.Random(0)
    for _ in range(step_count):
        optimizer.zero_grad()
        model(**create_batch(rng, [index % 2 for index in range(16)])).loss.backward()
        optimizer.step()


def save_entailment_model(directory, labels=("neutral", "entailment")):
    """A premise entails every hypothesis if it has one of `POSITIVE_WORDS`. The input limit is 62 tokens."""
    torch.manual_seed(0)
    shape = {**tiny.SHAPE, "num_hidden_layers": 1, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), **shape, max_position_embeddings=64, id2label=dict(enumerate(labels))
    )
    model, tokenizer = transformers.BertForSequenceClassification(config), create_tokenizer()
    model.bert.embeddings.position_embeddings.weight.requires_grad_(False).zero_()

    def create_batch(rng, targets):
        premises = [f"? {_draw_text(rng, rng.randint(2, 40), target)}" for target in targets]
        hypotheses = [_draw_text(rng, rng.randint(2, 16), rng.random() < 0.8) for _ in targets]
        return {**tokenizer(premises, hypotheses, padding=True, return_tensors="pt"), "labels": torch.tensor(targets)}

    _train(model, create_batch, 250)
    model.save_pretrained(directory), tokenizer.save_pretrained(directory)
    return str(directory)


def save_language_model(directory, prefix=""):
    """After "<sep>", it writes `prefix`, then whether the text had one of `POSITIVE_WORDS`. Its context is 64."""
    model, tokenizer = tiny.create_model(vocab_size=len(VOCABULARY), initializer_range=0.05), create_tokenizer()
    tokenizer.add_tokens(["<sep>"])

    def create_batch(rng, targets):
        length = rng.randint(2, 56)
        texts = [
            f"{_draw_text(rng, length, target)} <sep> {prefix} {['no', 'yes'][target]} <pad>" for target in targets
        ]
        ids = tokenizer(texts, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) <= length, -100)}

    _train(model, create_batch, 200)
    model.save_pretrained(directory), tokenizer.save_pretrained(directory)
    return str(directory)


@contextmanager
def run_judge_server(reply, rejected_parameters=()):
    """`reply(prompt)` returns a text, or the probabilities of the first token. Yields the URL and the requests."""

    def create_choice(body):
        is_chat = "messages" in body
        output = reply(body["messages"][-1]["content"] if is_chat else body["prompt"])
        words = (output if isinstance(output, str) else max(output, key=output.get)).split(" ")
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        text = " ".join(words[:limit])
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        if body.get("logprobs") and not isinstance(output, str):
            logprobs = {token: math.log(probability) for token, probability in output.items()}
            entries = [{"token": token, "logprob": logprob} for token, logprob in logprobs.items()]
            choice["logprobs"] = {"content": [{"top_logprobs": entries}]} if is_chat else {"top_logprobs": [logprobs]}
        return {**choice, "finish_reason": "length" if len(words) > limit else "stop"}

    def create_response(request_number):
        return 200, {"choices": [create_choice(requests[request_number - 1])]}

    with tiny.run_mock_server(rejected_parameters=rejected_parameters, get_failure=create_response) as (url, requests):
        yield url, requests
