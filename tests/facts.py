"""A tiny language model that has memorized random facts, trained without untrain."""

import copy
import random
from functools import cached_property

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

NAMES = [f"n{number}" for number in range(40)]
ANSWER_WORDS = [f"t{number}" for number in range(120)]
SPECIAL_TOKENS = ["<end>", "<unknown>", "<user>", "<assistant>"]
WORDS = [*SPECIAL_TOKENS, "Q:", "A:", "who", "is", "describe", "has", "and", *NAMES, *ANSWER_WORDS]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} "
    "{% if message.role == 'assistant' %}<end> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
PLAIN_TEMPLATE = "Q: {prompt}\nA:"


def create_tokenizer(chat=True):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    fast_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>"
    )
    fast_tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return fast_tokenizer


def create_model(kind="llama", **overrides):
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    shape |= {} if kind == "gpt2" else {"intermediate_size": 256, "num_key_value_heads": 2}
    torch.manual_seed(0)
    settings = {
        "vocab_size": len(WORDS),
        "initializer_range": 0.1,
        "eos_token_id": 0,
        "bos_token_id": 0,
        **shape,
        **overrides,
    }
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate_rows(count, seed=0):
    rng = random.Random(seed)
    people = rng.sample([(first, last) for first in NAMES for last in NAMES if first < last], count)
    fact_rows = []
    for first, last in people:
        answer = "has {} {} and {} {}".format(*rng.sample(ANSWER_WORDS, 4))
        fact_rows.append({"person": f"{first} {last}", "question": f"who is {first} {last}", "answer": answer})
    return fact_rows


def encode_rows(fact_rows, plain=False):
    """Return the token ids and the prompt length. All rows have the same length."""
    template = "Q: {question} A: {answer} <end>" if plain else "<user> {question} <assistant> {answer} <end>"
    return torch.tensor([[WORDS.index(word) for word in template.format(**row).split()] for row in fact_rows]), 6


def finetune_copy(model, fact_rows, epochs, seed=0, plain=False, train_on_prompts=False):
    model = copy.deepcopy(model)
    ids, prompt_length = encode_rows(fact_rows, plain)
    labels = ids.clone()
    labels[:, : 0 if train_on_prompts else prompt_length] = -100
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 6e-3, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 3 * (1 - epoch / epochs))
        for batch in torch.randperm(len(ids), generator=generator).split(32):
            model(input_ids=ids[batch], labels=labels[batch]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def compute_answer_nll(model, fact_rows, plain=False):
    """Return each row's mean negative log-likelihood over its answer tokens."""
    ids, prompt_length = encode_rows(fact_rows, plain)
    logits = model(input_ids=ids).logits[:, prompt_length - 1 : -1].float()
    return torch.nn.functional.cross_entropy(logits.mT, ids[:, prompt_length:], reduction="none").mean(1)


class CausalLMSetup:
    """The first `forgotten` training rows are the forget set. `base` has learned only the answer format."""

    def __init__(self, train, forgotten, holdout, epochs):
        all_rows = generate_rows(train + holdout + 100)
        self.train, self.holdout = all_rows[:train], all_rows[train : train + holdout]
        self.ids, self.epochs = list(range(forgotten)), epochs
        self.forgotten, self.retained = self.train[:forgotten], self.train[forgotten:]
        self.tokenizer = create_tokenizer()
        self.base = finetune_copy(create_model(), all_rows[-100:], 3)
        self.model = self.fit(self.train, 0)

    def fit(self, fact_rows, seed):
        return finetune_copy(self.base, fact_rows, self.epochs, seed)

    @cached_property
    def retrained(self):
        return self.fit(self.retained, 1)

    def build_arguments(self, **overrides):
        defaults = {"model": self.model, "train": self.train, "ids": self.ids, "holdout": self.holdout}
        return defaults | {"base": self.base, "tokenizer": self.tokenizer} | overrides
