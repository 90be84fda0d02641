"""Encoding, packing and the training step, against plain forward passes."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import facts
import tiny
from untrain import Training
from untrain.data.text_dataset import TextRecords
from untrain.models.causal_lm import LanguageModel
from untrain.models.classifier import compute_margins
from untrain.models.copies import copy_for_training, quantize_model
from untrain.models.scoring import PackedBatch, SequenceScorer
from untrain.models.tokenization import Example, ExampleEncoder, split_into_windows
from untrain.training.causal_lm import CausalLMTrainer, LossTerm

# They share prefixes, differ in length, and contain the EOS token.
EXAMPLES = [
    Example((1, 2, 3, 4, 5, 0), 3),
    Example((1, 2, 3, 5, 0, 2, 2, 1, 4), 3),
    Example((1, 4, 0), 1),
    Example((5, 5, 1, 2, 3, 4, 1), 6),
    Example((1, 2, 3, 4, 5, 0), 2),
]
PACKED = {"gpt2", "llama", "gpt_neox", "phi", "qwen2", "qwen3"}


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *tiny.NON_TREE_ARCHITECTURES])
def test_logits_equal_those_of_unbatched_examples(name):
    model = tiny.create_model(name)
    scorer = SequenceScorer(LanguageModel.from_model(model, tiny.create_tokenizer()), max_length=9)
    with torch.no_grad():
        expected = [
            model(input_ids=torch.tensor([example.tokens])).logits[0, example.start - 1 : -1] for example in EXAMPLES
        ]
        torch.testing.assert_close(scorer.forward(EXAMPLES)[0], torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert scorer.is_packed == (name in PACKED)


def test_shared_prefix_is_packed_once():
    prefixes = {example.tokens[:end] for example in EXAMPLES for end in range(1, len(example.tokens))}
    assert len(PackedBatch.from_examples(EXAMPLES, torch.device("cpu")).tokens) == len(prefixes)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("training", [Training(), Training(tokens_at_once=7), Training(checkpointing=True)])
def test_gradient_equals_that_of_a_padded_batch(name, training):
    model = tiny.create_model(name)
    ids = torch.tensor([[*example.tokens, *[0] * (9 - len(example.tokens))] for example in EXAMPLES])
    labels = torch.tensor(
        [[-100] * example.start + [*example.answer] + [-100] * (9 - len(example.tokens)) for example in EXAMPLES]
    )
    trainable, trainer = copy_for_training(model, training), CausalLMTrainer(training)
    model(input_ids=ids, labels=labels).loss.backward()
    micro_batch_count = 0
    for loss in trainer.iterate_losses(
        trainer.create_scorer(LanguageModel.from_model(trainable, tiny.create_tokenizer())), [LossTerm(EXAMPLES)]
    ):
        loss.backward()
        micro_batch_count += 1
    assert micro_batch_count == (5 if training.tokens_at_once else 1)
    for actual, expected in zip(trainable.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-5, rtol=1e-3)


def test_checkpointing_keeps_fewer_activations():
    def count_saved_activations(training):
        sizes, trainer = [], CausalLMTrainer(training)
        scorer = trainer.create_scorer(LanguageModel.from_model(tiny.create_model(), tiny.create_tokenizer()))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            list(trainer.iterate_losses(scorer, [LossTerm(EXAMPLES)]))
        return sum(sizes)

    assert count_saved_activations(Training(checkpointing=True)) < count_saved_activations(Training()) / 3


def test_checkpointing_does_not_keep_weights_alive():
    trainer = CausalLMTrainer(Training(checkpointing=True))
    scorer = trainer.create_scorer(LanguageModel.from_model(tiny.create_model(), tiny.create_tokenizer()))
    weight = weakref.ref(scorer.module.model.layers[0].mlp.up_proj.weight)
    del scorer
    assert weight() is None


@given(length=st.integers(2, 200), start=st.integers(1, 199), limit=st.integers(8, 40))
def test_windows_score_each_token_once_and_in_context(length, start, limit):
    windows = split_into_windows(list(range(length)), start, limit)
    assert [token for window in windows for token in window.answer] == list(range(start, length))
    for window in windows:
        assert 0 < window.start < len(window.tokens) <= limit
        assert list(window.tokens) == list(range(window.tokens[0], window.tokens[-1] + 1))
    if start < length <= limit:
        assert [window.tokens for window in windows] == [tuple(range(length))]


def decode_examples(row, template=None):
    model = LanguageModel.from_model(facts.create_model(), facts.create_tokenizer())
    examples = ExampleEncoder(model, template, 64)(TextRecords([row], "rows")[0], "A row")
    return [
        tuple(" ".join(facts.WORDS[token] for token in tokens) for tokens in (example.prompt, example.answer))
        for example in examples
    ]


def test_only_answer_tokens_are_scored():
    row = {"Question": "who is n1", "ANSWER": " has t1 "}
    assert decode_examples(row) == [("<user> who is n1 <assistant>", "has t1 <end>")]
    assert decode_examples(row, facts.PLAIN_TEMPLATE) == [("Q: who is n1 A:", "has t1 <end>")]
    assert decode_examples({"text": "n1 has t1"}) == [("n1", "has t1")]
    turns = [("user", "n1"), ("assistant", "t1"), ("user", "n2"), ("assistant", "t2")]
    assert decode_examples({"messages": [{"role": role, "content": words} for role, words in turns]}) == [
        ("<user> n1 <assistant>", "t1 <end>"),
        ("<user> n1 <assistant> t1 <end> <user> n2 <assistant>", "t2 <end>"),
    ]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_quantization_leaves_sixteen_levels_in_each_group(kind):
    model = facts.create_model(kind, hidden_size=64)
    changed = 0
    for (name, quantized), original in zip(quantize_model(model).named_parameters(), model.parameters(), strict=True):
        if not torch.equal(quantized, original):
            quantized, original = (weight.T if kind == "gpt2" else weight for weight in (quantized, original))
            groups, exact = quantized.reshape(-1, 64), original.reshape(-1, 64)
            assert max(len(group.unique()) for group in groups) <= 16, name
            assert ((groups - exact).abs().amax(1) <= (exact.amax(1) - exact.amin(1)) / 30 + 1e-6).all()
            changed += 1
    assert changed == (14 if kind == "llama" else 8)


def test_margin_matches_its_formula_and_gradient():
    logits, labels = torch.randn(5, 7, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, 6, 3, 1])
    probabilities = logits.softmax(1)[range(5), labels]
    torch.testing.assert_close(compute_margins(logits, labels), (probabilities / (1 - probabilities)).log())
    assert torch.autograd.gradcheck(lambda x: compute_margins(x, labels), logits)
