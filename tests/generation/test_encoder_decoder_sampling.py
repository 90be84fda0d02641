"""Sampling from T5 and BART, against exact enumeration and `generate()`."""

from collections import Counter

import peft
import pytest
import torch
import transformers
from scipy.stats import chisquare

import untrain
from encoder_decoders import compute_answer_distribution, compute_token_distribution, create_model
from untrain.errors import InputError
from untrain.generation import local
from untrain.generation.config import PrefilledPrompt
from untrain.generation.prefix_tree import TreeSupport

PROMPTS = ["a b c secret a", "c", "b b a"]
MIXED_PROMPTS = ["a b", PrefilledPrompt("c c c", "secret b"), "b", PrefilledPrompt("a b", "c")]
for_each_family = pytest.mark.parametrize("family", ["t5", "bart"])


def compute_fit_p_value(answers, probabilities):
    """Return the chi-squared p-value, with the rare answers pooled."""
    counts, n = Counter(" ".join(answer.split()) for answer in answers), len(answers)
    frequent = [text for text, probability in probabilities.items() if probability * n >= 10]
    observed, expected = [counts[text] for text in frequent], [probabilities[text] * n for text in frequent]
    assert len(frequent) >= 3
    return chisquare([*observed, n - sum(observed)], [*expected, max(n - sum(expected), 1e-3)], sum_check=False).pvalue


def generate_answer(model, tokenizer, prompt, **settings):
    """Return the continuation that transformers generates, for a string or a `PrefilledPrompt`."""
    source, prefix = prompt, []
    if isinstance(prompt, PrefilledPrompt):
        source, prefix = prompt.messages, tokenizer(text_target=prompt.prefill)["input_ids"][:-1]
    decoder_ids = torch.tensor([[model.config.decoder_start_token_id, *prefix]])
    input_ids = torch.tensor([tokenizer.encode(source)])
    output = model.generate(input_ids, decoder_input_ids=decoder_ids, do_sample=False, **settings)
    return tokenizer.decode(output[0, decoder_ids.shape[1] :], skip_special_tokens=True)


@for_each_family
def test_samples_follow_the_exact_distribution(family):
    model, tokenizer = create_model(family)
    samples = untrain.sample(model, PROMPTS, tokenizer=tokenizer, n=4000, max_new_tokens=3)
    assert samples.path == "prefix tree"
    for prompt, answers in zip(PROMPTS, samples, strict=True):
        assert compute_fit_p_value(answers, compute_answer_distribution(model, tokenizer, prompt, 3)) > 1e-3


@for_each_family
def test_greedy_and_beam_answers_equal_those_of_generate(family):
    model, tokenizer = create_model(family)
    samples = untrain.sample(model, MIXED_PROMPTS, tokenizer=tokenizer, n=2, max_new_tokens=6, beams=3)
    for answers, beams in ((samples.greedy, 1), (samples.beam, 3)):
        expected = [generate_answer(model, tokenizer, p, max_new_tokens=6, num_beams=beams) for p in MIXED_PROMPTS]
        assert [" ".join(answer.split()) for answer in answers] == expected
        assert any(expected)


@for_each_family
def test_the_tree_draws_the_tokens_of_the_generate_path_under_any_memory_limit(family, monkeypatch):
    model, tokenizer = create_model(family)
    settings = {"tokenizer": tokenizer, "n": 40, "max_new_tokens": 8, "temperature": 1.5}
    tree = untrain.sample(model, MIXED_PROMPTS, **settings)
    assert untrain.sample(model, MIXED_PROMPTS, **settings, memory=40_000).texts == tree.texts
    monkeypatch.setattr(local, "check_tree_support", lambda *_: TreeSupport(None, "the test disables it"))
    fallback = untrain.sample(model, MIXED_PROMPTS, **settings)
    assert (tree.path, fallback.path) == ("prefix tree", "generate")
    assert fallback.texts == tree.texts


@for_each_family
def test_long_answers_do_not_depend_on_the_memory_limit(family):
    model, tokenizer = create_model(family)
    model.generation_config.eos_token_id = []
    settings = {"tokenizer": tokenizer, "n": 4, "max_new_tokens": 70}
    samples = untrain.sample(model, MIXED_PROMPTS[:2], **settings)
    assert untrain.sample(model, MIXED_PROMPTS[:2], **settings, memory=80_000).texts == samples.texts
    expected = generate_answer(model, tokenizer, MIXED_PROMPTS[1], max_new_tokens=70, eos_token_id=len(tokenizer))
    assert " ".join(samples.greedy[1].split()) == expected


def test_the_encoder_runs_once_per_prompt_and_the_decoder_once_per_prefix():
    model, tokenizer = create_model("t5")
    row_counts = Counter()

    def count_rows(module, args, output):
        row_counts[module.is_decoder] += len(output.last_hidden_state)

    for stack in (model.encoder, model.decoder):
        stack.register_forward_hook(count_rows)
    settings = {"tokenizer": tokenizer, "max_new_tokens": 2, "temperature": 100.0}
    untrain.sample(model, PROMPTS[:1], n=5000, **settings)
    single_prompt_counts = row_counts.copy()
    row_counts.clear()
    untrain.sample(model, PROMPTS, n=5000, **settings)
    # Each further prompt has the empty prefix, and one prefix for each token except EOS.
    assert row_counts - single_prompt_counts == {False: 2, True: 2 * len(tokenizer)}


def test_a_forced_first_token_applies_as_in_generate():
    model, tokenizer = create_model("bart")
    model.generation_config.forced_bos_token_id = tokenizer.bos_token_id
    [answers] = untrain.sample(model, "a b", tokenizer=tokenizer, n=4000, max_new_tokens=2)
    probabilities = compute_answer_distribution(model, tokenizer, "a b", 2, [tokenizer.bos_token_id])
    assert compute_fit_p_value(answers, probabilities) > 1e-3


def test_an_adapter_is_applied():
    model, tokenizer = create_model("t5")
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q", "v"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    samples = untrain.sample(adapted, "a b", tokenizer=tokenizer, n=4000, max_new_tokens=2, beams=2)
    assert (samples.path, samples.notes) == ("prefix tree", [])
    assert compute_fit_p_value(samples[0], compute_answer_distribution(adapted, tokenizer, "a b", 2)) > 1e-3


@for_each_family
def test_the_verbatim_probability_is_exact(family):
    model, tokenizer = create_model(family)
    probes = [{"question": "a b", "answer": "secret c"}]
    result = untrain.measure_leakage(model, probes, tokenizer=tokenizer, n=8, max_new_tokens=3, scorer="rouge-l")
    starts = {tuple(tokenizer.encode("secret c", add_special_tokens=False)), tuple(tokenizer.encode("secret c")[:-1])}
    distribution = compute_token_distribution(model, tokenizer, "a b", 3)
    expected = sum(p for tokens, p in distribution.items() if any(tokens[: len(start)] == start for start in starts))
    assert result.prompts[0].verbatim == pytest.approx(expected, rel=1e-4)


def test_the_source_and_the_answer_each_have_the_whole_context():
    model, tokenizer = create_model("bart", max_position_embeddings=64)
    assert len(untrain.sample(model, "a " * 62, tokenizer=tokenizer, n=2, max_new_tokens=60)[0]) == 2
    with pytest.raises(InputError, match="65 tokens, which is past the encoder's context of 64"):
        untrain.sample(model, "a " * 63, tokenizer=tokenizer, n=2, max_new_tokens=4)
    with pytest.raises(InputError, match="lower max_new_tokens"):
        untrain.sample(model, "a", tokenizer=tokenizer, n=2, max_new_tokens=64)


def test_ambiguous_inputs_are_errors():
    model, tokenizer = create_model("t5")
    with pytest.raises(InputError, match=r"Prompt 2 contains the model's pad token \(id 0\)"):
        untrain.sample(model, ["a", "a <pad> b"], tokenizer=tokenizer)
    model.generation_config.decoder_start_token_id = 3
    with pytest.raises(InputError, match="decoder_start_token_id=0 in its config and 3 in its generation config"):
        untrain.sample(model, "a", tokenizer=tokenizer)
    model.config.decoder_start_token_id = None
    with pytest.raises(InputError, match="has no decoder_start_token_id"):
        untrain.sample(model, "a", tokenizer=tokenizer)
    with torch.device("meta"):
        speech_model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    with pytest.raises(InputError, match="reads input_features"):
        untrain.sample(speech_model, "a", tokenizer=tokenizer)
