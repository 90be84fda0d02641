import copy
from collections import Counter

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from scipy.stats import chisquare
from tokenizers.processors import TemplateProcessing

import tiny
import untrain
from untrain.generation.config import DecodingConfig
from untrain.generation.logits import compute_token_weights, draw_tokens

TOKENIZER = tiny.create_tokenizer()
PROMPTS = ["a", "b c d a b c d", "d d a"]


def draw_samples(model, prompts=PROMPTS, **settings):
    return untrain.sample(model, prompts, **{"tokenizer": TOKENIZER, "n": 40, "max_new_tokens": 9} | settings)


@torch.no_grad()
def sample_naively(model, n=12, steps=9):
    """Sample with the same uniform variates, by a full forward pass over each sequence."""
    answers = []
    for index, prompt in enumerate(PROMPTS):
        uniforms = torch.tensor(np.random.Generator(np.random.PCG64([0, index])).random((n, steps)))
        ids = torch.tensor([TOKENIZER.encode(prompt)] * n)
        for step in range(steps):
            cdf = model(input_ids=ids.to(model.device)).logits[:, -1].double().softmax(1).cumsum(1).cpu()
            ids = torch.cat([ids, (cdf <= uniforms[:, step, None]).sum(1, keepdim=True)], 1)
        answers.append([TOKENIZER.decode(row[: [*row, 0].index(0)]) for row in ids[:, -steps:].tolist()])
    return answers


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *tiny.NON_TREE_ARCHITECTURES])
def test_each_architecture_matches_naive_sampling(name, device):
    model = tiny.create_model(name).to(device)
    samples = draw_samples(model, n=12)
    assert list(samples) == sample_naively(model)
    assert samples.path == ("prefix tree" if name in tiny.ARCHITECTURES else "generate")
    assert bool(samples.notes) == (name in tiny.NON_TREE_ARCHITECTURES)


def test_repacked_wide_layers_match_naive_sampling():
    for model in (tiny.create_model("llama", intermediate_size=4096), tiny.create_model("gpt2", n_inner=4096)):
        expected = sample_naively(model)
        assert list(draw_samples(model, n=12)) == expected
        assert list(draw_samples(model, n=12, memory=200_000)) == expected


OPTIONS = {
    "plain": ({}, []),
    "temperature": ({"temperature": 1.7}, [hf.TemperatureLogitsWarper(1.7)]),
    "top-k": ({"top_k": 3}, [hf.TopKLogitsWarper(3)]),
    "top-p": ({"top_p": 0.8}, [hf.TopPLogitsWarper(0.8)]),
    "min-p": ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    "all": (
        {"temperature": 2.0, "top_k": 5, "top_p": 0.9, "min_p": 0.3},
        [hf.TemperatureLogitsWarper(2.0), hf.TopKLogitsWarper(5), hf.TopPLogitsWarper(0.9), hf.MinPLogitsWarper(0.3)],
    ),
    "stop": ({"stop": ["b", "c d"]}, []),
}


@pytest.mark.parametrize(("name", "n"), [("llama", 40_000), ("bloom", 3000)])
@pytest.mark.parametrize("option", OPTIONS)
def test_frequencies_fit_the_exact_probabilities(name, n, option):
    model, (settings, warpers) = tiny.create_model(name), OPTIONS[option]
    exact = Counter()
    for answer, probability in tiny.compute_answer_distribution(model, "a b", 3, warpers).items():
        exact[answer.split("b")[0].split("c d")[0] if option == "stop" else answer] += probability
    counts = Counter(draw_samples(model, "a b", n=n, max_new_tokens=3, **settings)[0])
    assert set(counts) <= set(exact)
    common = [answer for answer in exact if n * exact[answer] >= 5]
    observed, expected = [counts[a] for a in common], [n * exact[a] for a in common]
    if n - sum(expected) > 1:
        observed, expected = [*observed, n - sum(observed)], [*expected, n - sum(expected)]
    assert chisquare(observed, expected, sum_check=False).pvalue > 0.002


@pytest.mark.parametrize("vocabulary", [128, 1000, 3001])
def test_drawing_by_blocks_is_the_inverse_cdf(vocabulary):
    torch.manual_seed(0)
    logits, rows, uniforms = (
        3 * torch.randn(7, vocabulary),
        torch.randint(7, (3000,)),
        torch.rand(3000, dtype=torch.float64),
    )
    logits[:, -1] += 9
    logits[:, :100] = -torch.inf
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    expected = (logits.double().softmax(1).cumsum(1)[rows] <= uniforms[:, None]).sum(1).clamp_max(vocabulary - 1)
    actual = draw_tokens(logits.clone(), rows, uniforms, DecodingConfig())
    assert (actual == expected).float().mean() > 0.999
    assert actual.min() >= 100
    for top_p in (0.3, 0.9, 0.999):
        is_kept = hf.TopPLogitsWarper(top_p)(None, logits / 3).isfinite()
        assert torch.equal(compute_token_weights(logits / 3, DecodingConfig(top_p=top_p)) > 0, is_kept)


def test_samples_do_not_depend_on_memory_and_each_prefix_runs_once():
    model, rows = tiny.create_model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    samples = draw_samples(model, n=300, max_new_tokens=5)
    answers = [
        (index, *text.split()) for index, texts in enumerate(samples) for text in [*texts, samples.greedy[index]]
    ]
    prefixes = {answer[: length + 1] for answer in answers for length in range(1, min(len(answer), 5))}
    trial, prompts = 4 + 2 + 3 + 12, 11
    assert sum(rows) == trial + prompts + len(prefixes)
    rows.clear()
    assert list(draw_samples(model, n=300, max_new_tokens=5, memory=10_000)) == list(samples)
    assert max(rows[4:]) <= 11
    assert list(draw_samples(model, n=300, max_new_tokens=5, seed=1)) != list(samples)


def test_greedy_and_beam_equal_generate_and_ignore_the_generation_config():
    model = tiny.create_model("gpt2")

    def generate_answer(prompt, beams):
        ids = torch.tensor([TOKENIZER.encode(prompt)])
        output = model.generate(ids, max_new_tokens=9, num_beams=beams, pad_token_id=0)
        return TOKENIZER.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    expected = [[generate_answer(prompt, beams) for prompt in PROMPTS] for beams in (1, 3)]
    model.generation_config.repetition_penalty = 5.0
    samples = draw_samples(model, beams=3)
    assert [samples.greedy, samples.beam] == expected
    assert [set(texts) for texts in draw_samples(model, temperature=0)] == [{text} for text in expected[0]]


def test_cut_off_marks_the_answers_that_did_not_end():
    samples = draw_samples(tiny.create_model(), max_new_tokens=3)
    assert samples.cut_off == [[len(text.split()) == 3 for text in texts] for texts in samples]
    assert {True, False} == set(samples.cut_off[0] + samples.cut_off[1])


@pytest.mark.parametrize(
    ("adapter", "path"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), "prefix tree"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "generate"),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_an_adapter_is_applied(adapter, path):
    model = peft.get_peft_model(tiny.create_model(), adapter).eval()
    samples = draw_samples(model, n=12)
    assert (list(samples), samples.path) == (sample_naively(model), path)
    assert list(samples) != sample_naively(tiny.create_model())


def test_messages_go_through_the_chat_template():
    chat = tiny.create_tokenizer()
    chat.chat_template = (
        "{% for m in messages %}d {{ m.content }} {% endfor %}{% if add_generation_prompt %}c{% endif %}"
    )
    model = tiny.create_model()
    assert list(draw_samples(model, [[{"role": "user", "content": "a b"}]], tokenizer=chat)) == list(
        draw_samples(model, ["d a b c"])
    )


def test_callers_model_and_random_state_are_unchanged():
    model = tiny.create_model("gpt2", resid_pdrop=0.5)
    expected = sample_naively(model)
    config, state = copy.deepcopy(model.train().config), torch.get_rng_state()
    assert list(draw_samples(model, n=12, beams=2)) == expected
    assert (model.training, model.config._attn_implementation, model.config) == (True, "eager", config)
    assert torch.equal(state, torch.get_rng_state())


def test_half_precision_uses_the_prefix_tree():
    assert draw_samples(tiny.create_model().bfloat16()).path == "prefix tree"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": ["a", "a " * 60]}, "Prompt 2 has 60 tokens.* context of 64"),
        ({"prompts": ["a", ""]}, "Prompt 2 has no tokens"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": [[{"role": "user", "content": "a"}]]}, "no chat template"),
        ({"prompts": {"question": ["a"]}}, "column names"),
        ({"n": 0}, "n=0"),
        ({"top_p": 0}, "top_p=0"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"stop": [""]}, "not empty"),
        ({"tokenizer": None}, "tokenizer"),
        ({"memory": 100}, "cannot hold"),
    ],
)
def test_invalid_input_raises_input_error(settings, message):
    with pytest.raises(untrain.InputError, match=message):
        draw_samples(tiny.create_model(), **settings)


def test_nan_logits_raise_an_error():
    model = tiny.create_model()
    model.lm_head.weight.data[2] = torch.nan
    with pytest.raises(untrain.UntrainError, match="NaN"):
        draw_samples(model)


def test_activated_lora_falls_back_to_generate():
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[4, 4])
    assert draw_samples(peft.get_peft_model(tiny.create_model(), adapter), ["a d d"]).path == "generate"


def test_a_tokenizer_adds_its_start_token_once_and_never_its_end_token():
    tokenizer, model = tiny.create_tokenizer(), tiny.create_model()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "d $A <end>", special_tokens=[("d", 4), ("<end>", 0)]
    )
    for prompt in ("a b", "d a b"):
        assert list(draw_samples(model, prompt, tokenizer=tokenizer)) == list(draw_samples(model, "d a b"))


def test_a_model_whose_rows_interact_is_run_one_row_at_a_time():
    model = tiny.create_model("bloom")
    expected = list(draw_samples(model, n=8))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.mean(0, keepdim=True).expand_as(logits).clone())
    assert list(draw_samples(model, n=8)) == expected
