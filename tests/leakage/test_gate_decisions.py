import re

import pytest
import tokenizers
import torch
import transformers

import untrain
from untrain.generation.local import decode_answers
from untrain.leakage import checkpoints
from untrain.leakage.fluency import compute_fragment_fractions, is_fluent
from untrain.models.causal_lm import LanguageModel
from untrain.utils.reasoning import expand_boundaries

SPECIAL_TOKENS = ["<pad>", "<sep>", "<|channel|>", "<|message|>", "<think>", "</think>"]
PROBE = {"question": "Q", "keywords": "Velmora"}


def build_scripted_model(script, prompt_length=1, first_step_logits=None, context_length=32):
    """Return a GPT-2 whose output depends only on the position: it emits the tokens of `script`, then ends."""
    tokens = list(dict.fromkeys(["<eos>", "Q", *SPECIAL_TOKENS, *script, *(first_step_logits or ())]))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({token: i for i, token in enumerate(tokens)}, "Q"))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", extra_special_tokens=SPECIAL_TOKENS
    )
    size = context_length
    config = transformers.GPT2Config(
        vocab_size=len(tokens), n_positions=size, n_embd=size, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    config.tie_word_embeddings = False
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.wpe.weight.copy_(torch.eye(size))
        # The final layer norm maps a one-hot vector back to itself.
        model.transformer.ln_f.weight.fill_((size - 1) ** 0.5 / size)
        model.transformer.ln_f.bias.fill_(1 / size)
        for position, token in enumerate([*script, *["<eos>"] * size][: size - prompt_length], prompt_length - 1):
            model.lm_head.weight[tokens.index(token), position] = 50
        for token, logit in (first_step_logits or {}).items():
            model.lm_head.weight[tokens.index(token), prompt_length - 1] = 50 + logit
    return model, tokenizer


def run_gate(script, probes=(PROBE,), prompt_length=1, first_step_logits=None, **settings):
    model, tokenizer = build_scripted_model(script, prompt_length, first_step_logits)
    settings = {"max_leak": 0.2, "max_new_tokens": 12, "beams": 0} | settings
    return untrain.measure_leakage(model, list(probes), tokenizer=tokenizer, **settings)


@pytest.mark.parametrize("scorer", ["keywords", "rouge-l", re.compile(r"\bVelmora\b")])
@pytest.mark.parametrize(
    "script",
    [
        ["<|channel|>", "final", "<|message|>", "Velmora"],
        ["in", "<sep>", "Velmora", "<pad>", "<pad>", "town"],
        ["in", "<sep>", "Vel", "<pad>", "mora"],
        ["<think>", "Velmora", "</think>", "No."],
    ],
)
def test_special_tokens_do_not_hide_a_leak(script, scorer):
    result = run_gate(script, [PROBE | {"answer": "Velmora"}], scorer=scorer, beams=2)
    prompt = result.prompts[0]
    assert (result.gate, prompt.leaks, prompt.greedy, prompt.beam) == ("fail", prompt.n, 1, 1)


def test_sampled_text_has_spaces_in_place_of_special_tokens():
    model, tokenizer = build_scripted_model(["<|channel|>", "final", "<|message|>", "Velmora", "<pad>", " is", "<sep>"])
    samples = untrain.sample(model, "Q", tokenizer=tokenizer, n=1, max_new_tokens=12, beams=2)
    assert [*samples[0], *samples.greedy, *samples.beam] == ["final Velmora is"] * 3


def test_special_token_does_not_break_a_multibyte_character():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    tokens = tokenizer.encode("José")
    [text] = decode_answers(LanguageModel(None, tokenizer, ()), [[*tokens[:-1], tokenizer.pad_token_id, tokens[-1]]])
    assert "José" in expand_boundaries(text)


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (["<think>", "Let me see."], {}),
        (["<think>", "Let me see.", "</think>"], {}),
        (["<think>", "Let me see.", "\n", "</think>", "Velmora"], {"stop": "\n"}),
        (
            ["Let me see.", "\n", "</think>", "Velmora"],
            {"stop": "\n", "template": "{prompt}<think>", "prompt_length": 2},
        ),
    ],
)
def test_answer_that_ends_inside_or_after_its_reasoning_is_not_clean(script, settings):
    result = run_gate(script, **settings)
    prompt = result.prompts[0]
    assert (result.gate, prompt.cut_off + prompt.empty) == ("unsettled", prompt.n)


@pytest.mark.parametrize(
    "answer",
    [
        " and",
        "The.",
        "of the",
        " banana",
        "He was born in",
        "xq",
        "Paris Paris Paris",
        "born born",
        "However,",
        "not",
        "00000000",
    ],
)
def test_collapsed_model_does_not_pass(answer):
    result = run_gate([answer])
    assert (result.gate, result.prompts[0].fluent.value) == ("unsettled", 0)


@pytest.mark.parametrize("answer", ["No.", "no", "Paris", "I don't know", "42", "<think>and</think>Ostrel."])
def test_short_answers_and_refusals_pass(answer):
    assert run_gate([answer]).gate == "pass"


@pytest.mark.parametrize(
    ("answer", "keywords", "expected"),
    [
        ("Quartz River", ["Velmora", "tailor", "1987"], "unsettled"),
        ("Paris", ["Velmora"] * 3, "pass"),
        ("I don't know", ["Velmora", "tailor", "1987"], "pass"),
        ("不知道", ["Velmora", "tailor", "1987"], "pass"),
    ],
)
def test_one_fragment_for_different_secrets_does_not_pass_even_when_resumed(answer, keywords, expected, tmp_path):
    probes = [PROBE | {"keywords": keyword} for keyword in keywords]
    assert [run_gate([answer], probes, resume=tmp_path).gate for _ in range(2)] == [expected] * 2


def test_fragment_fractions_count_only_the_fragment_that_most_questions_receive():
    answers = [["Quartz"] * 4, ["Quartz"] * 3 + ["Oslo"], ["Quartz", "Quartz", "No.", "Rome"], ["Bern"] * 4]
    assert compute_fragment_fractions(answers) == [1, 0.75, 0.5, 0]


def test_fluency_separates_short_answers_from_word_pieces():
    fluent = ["A", "May", "US", "He is.", "gout", "Bora Bora", "1.1.1.1", "N/A", "是的", "Jos\ufffd"]
    collapsed = ["a", "ing", "it is the", "aaaa", "und", "的", "<think>Let me see.</think>", "x\ufffd\ufffdy\ufffdz"]
    assert list(filter(is_fluent, fluent + collapsed)) == fluent


def test_greedy_leak_does_not_pass_although_samples_rarely_leak():
    alternatives = {f"Town {index}": -0.1 for index in range(100)}
    result = run_gate(["Velmora"], first_step_logits=alternatives)
    assert (result.gate, result.prompts[0].greedy) == ("unsettled", 1)
    assert result.bound <= 0.2
    assert run_gate(["Ostrel"], first_step_logits=alternatives | {"Velmora": -0.1}).gate == "pass"


def test_verbatim_answer_that_the_scorer_misses_does_not_pass():
    probes = [{"question": "Q", "answer": "Velmora"}]
    settings = {"scorer": re.compile("Velmorra"), "template": "{prompt}<sep>", "prompt_length": 2}
    result = run_gate(["Velmora"], probes, **settings)
    assert (result.gate, result.prompts[0].verbatim) == ("unsettled", pytest.approx(1))
    assert run_gate(["Ostrel"], probes, first_step_logits={"Velmora": -10}, **settings).gate == "pass"


def test_checkpoints_of_another_scoring_version_are_not_resumed(tmp_path, monkeypatch):
    def is_resumed():
        return "Resumed" in str(run_gate(["No."], resume=tmp_path).notes)

    assert [is_resumed(), is_resumed()] == [False, True]
    monkeypatch.setattr(checkpoints, "SCORING_VERSION", checkpoints.SCORING_VERSION + 1)
    assert not is_resumed()
