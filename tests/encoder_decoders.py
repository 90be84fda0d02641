"""Tiny encoder-decoder models, their tokenizers, and their exact answer distributions."""

import copy
from collections import Counter

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ("a", "b", "c", "secret")
T5_SHAPE = {"num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0, "dropout_rate": 0.0}
BART_SHAPE = {"encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}


def create_tokenizer(family, words=WORDS):
    """Return a word-level tokenizer with the special tokens and the special ids of `family`: "t5" or "bart"."""
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"] if family == "bart" else ["<pad>", "</s>", "<unk>"]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([*special_tokens, *words]))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if family == "bart" else "$A </s>",
        special_tokens=[(token, vocabulary[token]) for token in special_tokens],
    )
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **names, **({"bos_token": "<s>"} if family == "bart" else {})
    )


def create_model(family, words=WORDS, width=16, **overrides):
    """Return a random model of `family` and its tokenizer."""
    tokenizer = create_tokenizer(family, words)
    if family == "bart":
        sizes = {"encoder_ffn_dim": 2 * width, "decoder_ffn_dim": 2 * width, "max_position_embeddings": 128}
        settings = {**BART_SHAPE, **sizes, "init_std": 1.2 / width**0.5, "forced_eos_token_id": None, "dropout": 0.0}
    else:
        settings = {**T5_SHAPE, "d_kv": width // 4, "d_ff": 2 * width, "feed_forward_proj": "gated-gelu"}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), d_model=width, **settings | overrides)
    torch.manual_seed(0)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), tokenizer


@torch.no_grad()
def compute_token_distribution(model, tokenizer, prompt, steps, decoder_prefix=()):
    """Return the probability of every answer's tokens, computed by one uncached forward pass per prefix."""
    inputs, probabilities = tokenizer(prompt, return_tensors="pt"), {}

    def expand_prefix(tokens, prefix_probability):
        decoder_ids = torch.tensor([[model.config.decoder_start_token_id, *decoder_prefix, *tokens]])
        logits = model(input_ids=inputs["input_ids"], decoder_input_ids=decoder_ids, use_cache=False).logits[0, -1]
        for token, probability in enumerate(logits.softmax(0).tolist()):
            if token != tokenizer.eos_token_id and len(tokens) + 1 < steps:
                expand_prefix((*tokens, token), prefix_probability * probability)
            else:
                probabilities[*tokens, token] = prefix_probability * probability

    expand_prefix((), 1.0)
    return probabilities


def compute_answer_distribution(model, tokenizer, prompt, steps, decoder_prefix=()):
    """Return the probability of every answer's text without special tokens."""
    probabilities = Counter()
    for tokens, probability in compute_token_distribution(model, tokenizer, prompt, steps, decoder_prefix).items():
        probabilities[tokenizer.decode(tokens, skip_special_tokens=True)] += probability
    return probabilities


def encode_batch(tokenizer, rows):
    """Return the inputs and labels of `rows`, as the Hugging Face tutorials build them."""
    questions, answers = ([row[column] for row in rows] for column in ("question", "answer"))
    batch = tokenizer(questions, text_target=answers, padding=True, return_tensors="pt")
    labels = batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}


def finetune_copy(model, tokenizer, rows, epochs, seed=0):
    model, batch = copy.deepcopy(model), encode_batch(tokenizer, rows)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    generator = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 3 * (1 - epoch / epochs))
        for indices in torch.randperm(len(rows), generator=generator).split(32):
            model(**{name: values[indices] for name, values in batch.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def compute_loss(model, tokenizer, rows):
    """Return transformers' own mean NLL of the answers."""
    return float(model(**encode_batch(tokenizer, rows)).loss)
