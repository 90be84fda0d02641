"""A finalized and reloaded model has the outputs that PEFT computes for the adapted one."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import facts
from adapted import ATTENTION_MODULES, compute_logits, create_lora_config, load_strictly, perturb_trainable
from untrain.models.copies import copy_with_merged_adapter, finalize_model
from untrain.models.exporting import export_pretrained
from untrain.models.weights import compute_weights_digest, get_tensor_state
from untrain.tasks.causal_lm.validation import compute_model_digest, prepare_model
from untrain.tasks.reloading import check_pretrained_directory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENIZER = facts.create_tokenizer()
CONFIGS = {
    "lora": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "tied embedding": {"target_modules": ["embed_tokens", *ATTENTION_MODULES]},
    "tied head": {"target_modules": ["lm_head"]},
    "tied embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "trainable tokens": {"trainable_token_indices": [6, 170]},
}


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    facts.create_model(tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(directory)
    return directory


def add_adapter(model, name, *, wrapped, **settings):
    config = create_lora_config(**settings)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        model.set_adapter(name)
    elif wrapped:
        model = peft.get_peft_model(model, config, name)
    else:
        model.add_adapter(config, name)
    return perturb_trainable(model, seed=len(name))


def export_and_reload(model, directory, *, merge=True):
    """Take the path of `forget` with a method that changes nothing."""
    digest = compute_weights_digest(get_tensor_state(model)) if isinstance(model, torch.nn.Module) else None
    checked = prepare_model(model, TOKENIZER, "model")
    result = finalize_model(checked, checked, merge=merge)
    export_pretrained(result, TOKENIZER, directory, directory)
    check_pretrained_directory(directory, result, None)
    assert digest is None or digest == compute_weights_digest(get_tensor_state(model))
    return load_strictly(directory)


def assert_logits_equal(model, expected):
    torch.testing.assert_close(compute_logits(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("source", "merge"), [("PeftModel", True), ("add_adapter", False), ("directory", True)])
@pytest.mark.parametrize("kind", CONFIGS)
def test_adapter_outputs_survive_saving(base_directory, tmp_path, kind, source, merge):
    model = add_adapter(load_strictly(base_directory), "default", wrapped=source != "add_adapter", **CONFIGS[kind])
    expected = compute_logits(model)
    if source == "directory":
        model.save_pretrained(tmp_path / "adapter")
        model = tmp_path / "adapter"
    reloaded = export_and_reload(model, tmp_path / "out", merge=merge)
    assert_logits_equal(reloaded, expected)
    assert (tmp_path / "out/adapter_config.json").exists() is not merge
    if merge:
        is_untied = kind.startswith("tied") or kind == "modules_to_save"
        assert reloaded.config.tie_word_embeddings is not is_untied
    else:
        assert_logits_equal(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), expected)
        assert (tmp_path / "out/model.safetensors").exists() is (kind == "pissa")


@pytest.mark.parametrize(("wrapped", "merge"), [(True, False), (False, True)])
@pytest.mark.parametrize("state", ["both active", "both DoRA", "one active", "disabled", "merged", "merged, disabled"])
def test_only_applied_adapters_reach_the_output(base_directory, tmp_path, state, wrapped, merge):
    use_dora = state == "both DoRA"
    unused = {
        "target_modules": ["k_proj", "q_proj"],
        "modules_to_save": ["lm_head"] if wrapped else None,
        "use_dora": use_dora,
    }
    model = add_adapter(load_strictly(base_directory), "other", wrapped=wrapped, **unused)
    targets = ATTENTION_MODULES if use_dora else ["embed_tokens", *ATTENTION_MODULES]
    model = add_adapter(model, "main_task", wrapped=wrapped, target_modules=targets, use_dora=use_dora)
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        if state.startswith("both"):
            layer.set_adapter(["other", "main_task"])
        if state.startswith("merged"):
            layer.merge()
        if state.endswith("disabled"):
            layer.enable_adapters(False)
    reloaded = export_and_reload(model, tmp_path, merge=merge)
    assert_logits_equal(reloaded, compute_logits(model))
    stored = {name: tensor for path in tmp_path.rglob("*.safetensors") for name, tensor in load_file(path).items()}
    if not state.startswith("both"):
        assert not [name for name in stored if "k_proj.lora" in name]
        assert not [name for name in prepare_model(model, TOKENIZER, "model").state_dict() if ".other." in name]


@pytest.mark.parametrize(("is_tied", "merge"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("size_change", "settings"),
    [
        (3, {}),
        (3, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (3, {"target_modules": ["embed_tokens", "lm_head"]}),
        (3, {"trainable_token_indices": [len(facts.WORDS) + 5]}),
        (-3, {}),
    ],
)
def test_resized_adapter_directory_loads(tmp_path, size_change, settings, is_tied, merge):
    size = len(facts.WORDS) + 4
    facts.create_model(vocab_size=size, tie_word_embeddings=is_tied, num_hidden_layers=1).save_pretrained(
        tmp_path / "base"
    )
    model = load_strictly(tmp_path / "base")
    model.resize_token_embeddings(size + size_change, mean_resizing=False)
    model = add_adapter(model, "default", wrapped=True, **settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_logits_equal(export_and_reload(tmp_path / "adapter", tmp_path / "out", merge=merge), compute_logits(model))


def test_added_token_without_stored_embeddings_gets_a_row(base_directory, tmp_path):
    tokenizer, model = facts.create_tokenizer(), load_strictly(base_directory)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = add_adapter(model, "default", wrapped=True)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    logits = compute_logits(export_and_reload(tmp_path / "adapter", tmp_path / "out"))
    torch.testing.assert_close(logits[..., :-1], compute_logits(model)[..., :-1], atol=1e-4, rtol=1e-4)


def test_kept_adapter_includes_a_base_that_changed_in_memory(base_directory, tmp_path):
    model = add_adapter(perturb_trainable(load_strictly(base_directory)), "default", wrapped=True)
    export_and_reload(model, tmp_path / "out", merge=False)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert_logits_equal(load_strictly(moved), compute_logits(model))
    assert compute_model_digest(prepare_model(moved, TOKENIZER, "model")) == compute_weights_digest(
        get_tensor_state(model)
    )


@pytest.mark.parametrize("settings", [{"hidden_act": "relu"}, {"dtype": "float64"}])
def test_kept_adapter_includes_a_base_that_was_loaded_with_other_settings(base_directory, tmp_path, settings):
    base = transformers.AutoModelForCausalLM.from_pretrained(base_directory, **settings)
    model = add_adapter(base, "default", wrapped=True)
    assert_logits_equal(export_and_reload(model, tmp_path, merge=False), compute_logits(model))


def test_adapter_loaded_for_inference_is_trainable(base_directory, tmp_path):
    add_adapter(load_strictly(base_directory), "default", wrapped=True, modules_to_save=["lm_head"]).save_pretrained(
        tmp_path
    )
    plain = copy_with_merged_adapter(
        prepare_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), TOKENIZER, "model")
    )
    trainable = {name.split(".")[-2] for name, weight in plain.named_parameters() if weight.requires_grad}
    assert trainable == {"q_proj", "v_proj", "lm_head"}


@pytest.mark.parametrize("merge", [True, False])
def test_bfloat16_adapter_is_saved_in_bfloat16(tmp_path, merge):
    model = add_adapter(facts.create_model().bfloat16(), "default", wrapped=True)
    reloaded = export_and_reload(model, tmp_path, merge=merge)
    assert {weight.dtype for weight in reloaded.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(model), atol=0.15, rtol=0)
