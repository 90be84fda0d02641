"""The built-in retraining of language models: its weights depend on `base`, the retain set, the seed and the recipe."""

import copy
import random
from dataclasses import replace
from types import MethodType

import peft
import pytest
import torch
import transformers

import facts
import tiny
import untrain
from adapted import build_multimodal, perturb_trainable
from untrain import Options, Training
from untrain.data.text_dataset import TextRecords
from untrain.errors import InputError
from untrain.methods import Retrain
from untrain.methods.causal_lm.retraining import find_causal_lm_obstacle, retrain_causal_lm
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.task import TASK
from untrain.tasks.options import RequestConfig
from untrain.training.retraining.causal_lm import retrain_from_base
from untrain.training.retraining.causal_lm_recipe import CausalLMRecipe

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def assert_same_weights(first, second):
    left, right = first.state_dict(), second.state_dict()
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name], right[name])] == []


def finetune_adapter(base, rows, epochs, seed=0, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM", **settings)
    return facts.finetune_copy(peft.get_peft_model(copy.deepcopy(base), config), rows, epochs, seed)


def compute_probability(model, rows):
    return float((-facts.compute_answer_nll(model, rows)).exp().mean())


def create_settings(preconditioned_rounds=2, adam_rounds=1, **training):
    recipe = CausalLMRecipe(
        template=None,
        layout=None,
        scores_system_messages=False,
        scores_without_context=False,
        trains_prompts=False,
        training=Training(**{"precision": "float32", "longest": 64} | training),
        frozen_names=(),
        trains_embeddings="lora" not in training,
        preconditioned_rounds=preconditioned_rounds,
        adam_rounds=adam_rounds,
    )
    return recipe.to_dict()


def create_job(setup, budget=None, options=None, **overrides):
    """Prepare a request as `forget` does, for tests that need no audit."""
    arguments = setup.build_arguments(**overrides)
    settings = RequestConfig.from_arguments(TASK.kind, seed=0, options=options)
    request = TASK.prepare_request(RequestInputs(settings=settings, before=arguments["model"], **arguments))
    return TASK.create_job(request, Retrain(), budget, None)


@pytest.fixture(scope="module")
def setup():
    return facts.CausalLMSetup(train=40, forgotten=4, holdout=24, epochs=20)


@pytest.fixture(scope="module")
def records(setup):
    return list(TextRecords(setup.retained, "rows"))


def test_consecutive_requests_are_exact_and_reproducible_and_keep_the_utility(setup, records):
    original, base, result = copy.deepcopy(setup.model), copy.deepcopy(setup.base), None
    for ids in ([0], [1], [2, 3]):
        model = setup.model if result is None else result.model
        result = untrain.forget(**setup.build_arguments(model=model, ids=ids, previous=result))
        assert (result.audit.verdict, result.result.method.name, result.damage.damaged) == ("exact", "retrain", False)
    assert compute_probability(result.model, setup.retained) > 0.95 * compute_probability(original, setup.retained)
    forget_probability = compute_probability(result.model, setup.forgotten)
    assert forget_probability < 0.2 * compute_probability(original, setup.forgotten)
    assert_same_weights(setup.model, original)
    assert_same_weights(setup.base, base)

    shuffled, recipe = random.Random(0).sample(records, len(records)), result.result.recipe
    reproduced = retrain_from_base(facts.create_model(), setup.tokenizer, base, shuffled, recipe.seed, recipe.settings)
    assert_same_weights(reproduced, result.model)


@pytest.mark.parametrize(
    ("finetune", "settings"),
    [
        (facts.finetune_copy, create_settings()),
        (finetune_adapter, create_settings(lora=16)),
        (finetune_adapter, create_settings(0, 2, lora=16, merge=False)),
    ],
    ids=["full", "merged adapter", "kept adapter"],
)
def test_originals_with_other_forgotten_rows_and_seeds_give_identical_weights(setup, finetune, settings):
    models, merge = [], settings["training"]["merge"]
    for seed, rows in enumerate([setup.train, [*setup.retained[::-1], *setup.holdout[:7]]]):
        result = untrain.forget(
            finetune(setup.base, rows, 10, seed),
            rows,
            [index for index, row in enumerate(rows) if row not in setup.retained],
            holdout=setup.holdout[7:],
            base=None if finetune is finetune_adapter else setup.base,
            tokenizer=setup.tokenizer,
            method=Retrain(recipe=settings),
            options=Options(training=Training(merge=merge)),
        )
        assert result.audit.verdict == "exact"
        assert isinstance(result.model, peft.PeftModel) != merge
        models.append(result.model)
    assert_same_weights(*models)
    assert compute_probability(models[0], setup.retained) > 2 * compute_probability(setup.base, setup.retained)


def test_a_kept_adapter_regains_the_utility_and_leaves_base_unchanged(setup):
    model, options = finetune_adapter(setup.base, setup.train, 25), Options(training=Training(merge=False))
    outcome = retrain_causal_lm(create_job(setup, model=model, base=None, options=options), None)
    assert compute_probability(outcome.model, setup.retained) > 0.95 * compute_probability(model, setup.retained)
    assert_same_weights(outcome.model.unload(), setup.base)


def test_the_cache_and_checkpointing_leave_the_weights_unchanged(setup, records, monkeypatch):
    base = facts.create_model(num_hidden_layers=6)  # two blocks are below the trained ones
    cached = retrain_from_base(base, setup.tokenizer, base, records, 0, create_settings(2, 0))
    monkeypatch.setattr("untrain.models.activation_cache.MAX_CACHE_BYTES", 0)
    plain = retrain_from_base(base, setup.tokenizer, base, records, 0, create_settings(2, 0, checkpointing=True))
    assert_same_weights(cached, plain)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("gpt2", "gpt_neox", "gemma2, sliding and capped", "bloom", "gpt_oss")),
        ("llama", "bfloat16"),
    ],
)
def test_preconditioned_rounds_lower_the_loss_of_each_architecture(setup, records, name, dtype):
    base = tiny.create_model(name, vocab_size=len(facts.WORDS)).to(getattr(torch, dtype))
    model = retrain_from_base(base, setup.tokenizer, base, records[:4], 0, create_settings(6, 0, precision=dtype))
    before, after = (facts.compute_answer_nll(item, setup.retained[:4]).mean() for item in (base, model))
    assert after < 0.9 * before
    assert model.dtype == base.dtype


def test_training_uses_all_retained_rows_when_the_request_samples_them(setup, records, monkeypatch):
    monkeypatch.setattr("untrain.tasks.causal_lm.request.MAX_RETAIN_ROWS", 10)
    job, settings = create_job(setup), create_settings(1, 0)
    assert len(job.retained) == 10
    expected = retrain_from_base(setup.model, setup.tokenizer, setup.base, records, 0, settings)
    assert_same_weights(retrain_causal_lm(job, settings).model, expected)


def test_added_tokens_are_learned_and_the_generation_settings_are_kept(setup):
    smaller_base = copy.deepcopy(setup.base)
    smaller_base.resize_token_embeddings(len(facts.WORDS) - 30)
    model = copy.deepcopy(setup.model)
    model.generation_config.max_new_tokens = 7
    result = untrain.forget(**setup.build_arguments(model=model, base=smaller_base))
    assert result.audit.verdict == "exact"
    assert compute_probability(result.model, setup.retained) > 0.95 * compute_probability(model, setup.retained)
    assert result.model.generation_config.max_new_tokens == 7


def test_frozen_weights_keep_the_values_of_base(setup):
    start = copy.deepcopy(setup.base)
    start.model.layers[0].requires_grad_(False)
    job = create_job(setup, model=facts.finetune_copy(start, setup.train, 12))
    outcome = retrain_causal_lm(job, None)
    assert (find_causal_lm_obstacle(job), outcome.retraining.shortfall) == (None, None)
    assert_same_weights(outcome.model.model.layers[0], setup.base.model.layers[0])


def test_an_adapter_with_trained_biases_takes_its_base_from_the_named_checkpoint(setup, tmp_path):
    facts.create_model(mlp_bias=True).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = finetune_adapter(base, setup.train, 10, bias="all")
    assert_same_weights(create_job(setup, model=model, base=None).base, base)
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "missing")
    assert_same_weights(create_job(setup, model=model, base=None).base, base)
    model.get_base_model().name_or_path = ""
    assert create_job(setup, model=model, base=None).base is None


@pytest.mark.parametrize(
    "settings", [{"base_model_name_or_path": "/missing"}, {"revision": "main"}], ids=["other machine", "revision"]
)
def test_embeddings_that_were_loaded_with_an_adapter_do_not_become_part_of_base(setup, tmp_path, settings):
    setup.base.save_pretrained(tmp_path)
    model = finetune_adapter(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), setup.train, 10)
    vars(model.peft_config["default"]).update(settings)
    # Loading an adapter that stores trained embeddings overwrites those of the backbone, and leaves them frozen.
    model.get_input_embeddings().weight.data[facts.encode_rows(setup.forgotten)[0]] += 0.01
    assert_same_weights(create_job(setup, model=model, base=None).base, setup.base)


def test_the_model_that_an_adapter_was_injected_into_is_rejected_as_base(setup):
    model = finetune_adapter(setup.base, setup.train, 1)
    with pytest.raises(InputError, match="changes a model in place"):
        create_job(setup, model=model, base=model.get_base_model())


def test_a_cast_of_the_original_does_not_round_the_rotary_frequencies_of_the_result(setup, records):
    architectures = setup.model, copy.deepcopy(setup.model).bfloat16().float()
    settings = create_settings(1, 0)
    assert_same_weights(
        *(retrain_from_base(a, setup.tokenizer, setup.base, records, 0, settings) for a in architectures)
    )


def test_the_autocast_of_mixed_precision_training_does_not_reach_the_result(setup, records, tmp_path):
    model = copy.deepcopy(setup.model)
    model._original_forward = model.forward  # as accelerate's `prepare`, which would also set global state
    model.forward = MethodType(torch.autocast("cpu", torch.bfloat16)(type(model).forward), model)
    settings = create_settings(1, 1)
    result = untrain.forget(**setup.build_arguments(model=model, method=Retrain(recipe=settings)))
    result.save(tmp_path / "out")
    assert_same_weights(result.model, retrain_from_base(setup.model, setup.tokenizer, setup.base, records, 0, settings))


@pytest.mark.parametrize(("longest", "has_note"), [(8, True), (16, False)])
def test_retained_rows_that_are_split_into_windows_get_a_note(setup, longest, has_note):
    outcome = retrain_causal_lm(create_job(setup), create_settings(1, 0, longest=longest))
    assert any("longest=N" in note for note in outcome.notes) == has_note
    assert "larger `budget`" not in outcome.retraining.shortfall  # a given recipe ignores the budget


@pytest.mark.parametrize("budget", [3.8, 4.5])
def test_a_rejected_retraining_leaves_approximate_a_part_of_the_budget(setup, budget):
    result = untrain.forget(**setup.build_arguments(budget=budget, options=Options(samples=2))).result
    assert (result.method.name, result.method.budget) == ("approximate", budget)
    assert 2 < result.method.passes <= budget
    assert f"stopped at the budget of {budget}" in result.inexact_reason


def test_a_budget_too_small_for_the_fallback_names_the_fix(setup):
    with pytest.raises(InputError, match=r"(?s)stopped at the budget of 3\.2.*Raise or omit `budget`"):
        untrain.forget(**setup.build_arguments(budget=3.2))


def test_a_later_request_keeps_the_template_and_the_half_precision_base_of_the_first(setup, tmp_path):
    setup.base.save_pretrained(tmp_path)
    base, template = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16(), "describe {prompt} and"
    arguments = setup.build_arguments(method="retrain", max_damage=0.999)
    method = Retrain(recipe=create_settings(2, 2) | {"template": template})
    first = untrain.forget(**arguments | {"base": base, "method": method}, options=Options(template=template))
    second = untrain.forget(**arguments | {"model": first.model, "ids": [9], "base": None})
    assert second.receipt.recipe.settings["template"] == template


def test_each_obstacle_names_the_option_that_removes_it(setup):
    assert "--base NAME" in find_causal_lm_obstacle(create_job(setup, base=None))
    with pytest.raises(InputError, match="--base NAME"):
        retrain_causal_lm(create_job(setup, base=None), None)
    assert "budget=3" in find_causal_lm_obstacle(create_job(setup, budget=1))
    assert find_causal_lm_obstacle(create_job(setup, budget=3)) is None
    model = copy.deepcopy(setup.model)
    model.lm_head.requires_grad_(False)
    assert "'lm_head.weight' differ from `base`" in find_causal_lm_obstacle(create_job(setup, model=model))


def test_a_tower_comes_from_base_and_a_changed_tower_or_mtp_head_is_an_obstacle(setup, tmp_path):
    def save_model(name, module, mtp_weight):
        module.save_pretrained(tmp_path / name, state_dict=module.state_dict() | {"mtp.fc.weight": mtp_weight})
        return tmp_path / name

    base = build_multimodal("qwen3_5")
    model = copy.deepcopy(base)
    perturb_trainable(model.model.language_model)
    arguments = {"train": setup.train[:8], "holdout": None, "base": save_model("base", base, torch.eye(4))}
    job = create_job(setup, model=save_model("text", model, torch.eye(4)), **arguments)
    assert find_causal_lm_obstacle(job) is None
    assert_same_weights(retrain_causal_lm(job, create_settings(1, 0)).model.model.visual, base.model.visual)

    perturb_trainable(model.model.visual.merger.linear_fc2)
    job = create_job(setup, model=save_model("all", model, torch.ones(4, 4)), **arguments)
    assert "linear_fc2.bias', 'mtp.fc.weight' differ from `base`" in find_causal_lm_obstacle(job)


def test_a_large_retain_set_is_an_obstacle_unless_a_budget_covers_it(setup):
    rows, options = [setup.forgotten[0], *setup.retained * 30], Options(training=Training(batch_size=1))
    job = create_job(setup, train=rows, ids=[0], options=options)
    assert "--method retrain" in find_causal_lm_obstacle(job)
    assert find_causal_lm_obstacle(replace(job, budget=5)) is None


def test_retraining_stops_at_the_budget_and_reports_the_shortfall(setup):
    job = create_job(setup, budget=3)
    outcome = retrain_causal_lm(job, None)
    assert 1 < TASK.count_passes(job) <= 3
    assert "larger `budget`" in outcome.retraining.shortfall


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (create_settings() | {"epochs": 3}, "unknown settings 'epochs'"),
        (create_settings() | {"adam_rounds": "3"}, "adam_rounds"),
        (create_settings() | {"adam_rounds": -1}, "0 or more"),
        (create_settings(0, 1, lora=4, merge=False), "merge=False"),
    ],
)
def test_an_invalid_recipe_is_rejected(setup, settings, message):
    with pytest.raises(InputError, match=message):
        retrain_causal_lm(create_job(setup), settings)
