"""A save fails, and leaves nothing, when its files do not reproduce the audited model."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import facts
import support
import untrain
from adapted import KeepWeights, compute_logits, load_strictly, perturb_trainable
from untrain.models.checkpoints import read_unloaded_tensors
from untrain.models.copies import finalize_model
from untrain.models.exporting import export_pretrained
from untrain.provenance import verification
from untrain.provenance.receipts import ReceiptKey, read_receipt, sign_receipt
from untrain.tasks.model_format import resolve_weights_file
from untrain.tasks.reloading import ReloadError, check_pretrained_directory
from untrain.utils.io import compute_file_digest, write_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INPUTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
TRAIN = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())


class StatefulClassifier(nn.Module):
    """Its output depends on three values that a safetensors file does not hold."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.scale, self.temperature = torch.ones(4), 2.0

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def forward(self, inputs):
        return self.linear(inputs * self.scale + self.shift) / self.temperature


def forget_in_classifier(wrap=lambda module: module):
    torch.manual_seed(0)
    return untrain.forget(wrap(StatefulClassifier()), TRAIN, [0], method=KeepWeights())


def forget_in_language_model():
    options = untrain.Options(samples=2)
    model, method = facts.create_model(num_hidden_layers=1), untrain.methods.GD(epochs=1)
    return untrain.forget(
        model, facts.generate_rows(4), [0], tokenizer=facts.create_tokenizer(), method=method, options=options
    )


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, metadata={"format": "pt"})


def prefix_names(tensors):
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}


def edit_config(directory):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda module: torch.compile(module, backend="eager")])
def test_wrapped_classifier_with_unsaved_state_is_saved(tmp_path, wrap):
    assert (forget_in_classifier(wrap).save(tmp_path / "out") / "model.safetensors").is_file()


@pytest.mark.parametrize("attribute", ["shift", "scale", "temperature"])
def test_state_that_the_file_cannot_hold_fails_the_save(tmp_path, attribute):
    result = forget_in_classifier()
    setattr(result.model, attribute, 3 * getattr(result.model, attribute))
    with pytest.raises(ReloadError, match="outputs differ"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("forget", [forget_in_classifier, forget_in_language_model])
def test_corrupted_files_fail_the_save(tmp_path, monkeypatch, forget):
    result = forget()
    format_class = type(result.audit.model_format)
    write_model = format_class.write_model
    edits = {
        "does not load|ignores the tensors": prefix_names,
        "the tensors .* differ": lambda tensors: {name: tensor.half().float() for name, tensor in tensors.items()},
    }
    for message, edit in edits.items():

        def write_corrupted_model(self, module, path, final_path, edit=edit):
            write_model(self, module, path, final_path)
            edit_tensors(resolve_weights_file(path), edit)

        monkeypatch.setattr(format_class, "write_model", write_corrupted_model)
        with pytest.raises(ReloadError, match=message):
            result.save(tmp_path / "out")
        assert not list(tmp_path.iterdir())


def test_config_that_changes_the_outputs_is_detected(tmp_path):
    model = facts.create_model()
    export_pretrained(model, facts.create_tokenizer(), tmp_path, tmp_path)
    edit_config(tmp_path)
    with pytest.raises(ReloadError, match="outputs differ"):
        check_pretrained_directory(tmp_path, model, None)


def test_rounded_buffers_and_mixed_dtypes_are_saved_without_loss(tmp_path):
    model = facts.create_model().bfloat16()  # which also rounds the rotary frequencies
    model.model.norm.float().weight.data += 1e-4
    export_pretrained(model, facts.create_tokenizer(), tmp_path, tmp_path)
    check_pretrained_directory(tmp_path, model, None)
    assert torch.equal(load_strictly(tmp_path).model.norm.weight, model.model.norm.weight)
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight"].dtype == torch.bfloat16


def test_verify_rejects_a_signed_directory_whose_tensors_are_ignored(tmp_path):
    result = forget_in_language_model()
    output = result.save(tmp_path / "out")
    assert untrain.verify(output).problems == []
    edit_tensors(output / "model.safetensors", prefix_names)
    receipt = read_receipt(output / "receipt.json")
    files = receipt.files | {"model.safetensors": compute_file_digest(output / "model.safetensors")}
    write_json(output / "receipt.json", sign_receipt(replace(receipt, files=files), ReceiptKey()))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(output)
    assert not torch.allclose(compute_logits(loaded), compute_logits(result.model))
    [problem] = untrain.verify(output).problems
    assert "ignores the tensors 'base_model.model.lm_head.weight'" in problem


def export_and_check(model, directory):
    export_pretrained(model, facts.create_tokenizer(), directory, directory)
    check_pretrained_directory(directory, model, None)
    return load_strictly(directory)


def test_model_tuned_from_a_checkpoint_without_the_prefix_keeps_its_own_biases(tmp_path):
    facts.create_model("gpt2").save_pretrained(tmp_path / "base")
    edit_tensors(
        tmp_path / "base/model.safetensors",
        lambda tensors: {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()},
    )
    model = perturb_trainable(load_strictly(tmp_path / "base"))
    assert read_unloaded_tensors(model) == {}
    assert torch.equal(compute_logits(export_and_check(model, tmp_path / "out")), compute_logits(model))


def test_ties_that_the_config_does_not_declare_are_saved(tmp_path):
    model = facts.create_model()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[1].mlp = model.model.layers[0].mlp
    assert torch.equal(compute_logits(export_and_check(model, tmp_path)), compute_logits(model))


def test_subclass_with_its_own_constructor_arguments_is_saved(tmp_path):
    class WeightedLossModel(transformers.LlamaForCausalLM):
        def __init__(self, config, loss_weight):
            super().__init__(config)
            self.register_buffer("loss_weight", torch.tensor(loss_weight))

    model = WeightedLossModel(facts.create_model().config, 2.0).eval()
    export_pretrained(model, facts.create_tokenizer(), tmp_path, tmp_path)
    check_pretrained_directory(tmp_path, model, None)
    assert torch.equal(compute_logits(WeightedLossModel.from_pretrained(tmp_path, 2.0)), compute_logits(model))


def test_verify_names_the_missing_base_of_an_adapter(tmp_path):
    peft.LoraConfig(base_model_name_or_path=str(tmp_path / "base")).save_pretrained(tmp_path)
    [problem] = verification.find_loading_problems(tmp_path)
    assert f"its base model {tmp_path / 'base'} is missing. Restore it." in problem


@pytest.mark.parametrize(
    "config",
    [
        peft.AdaLoraConfig(init_r=2, target_r=1, total_step=9, target_modules=["q_proj"]),
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
    ],
    ids=["adalora", "vera"],
)
def test_adapter_that_cannot_be_restored_is_merged(tmp_path, config):
    model = perturb_trainable(peft.get_peft_model(facts.create_model(), config))
    reloaded = export_and_check(finalize_model(model, model, merge=False), tmp_path)
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(model))


def test_classifier_that_modifies_its_inputs_is_saved(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 2))
    directory = untrain.forget(model, TRAIN, [0], method=KeepWeights()).save(tmp_path / "out")
    torch.testing.assert_close(load_file(directory / "model.safetensors"), dict(model.state_dict()))


def test_retrained_model_is_checked_too(tmp_path):
    def fit(dataset, seed):
        torch.manual_seed(seed)
        return support.train_in_place(StatefulClassifier(), *dataset.tensors, 3)

    audit = untrain.audit(fit(TRAIN, 9), TRAIN, [0], holdout=TensorDataset(-INPUTS, 1 - TRAIN.tensors[1]), fit=fit)
    assert (audit.save(tmp_path / "first") / "retrained.safetensors").is_file()
    audit.retrained.temperature = 5.0
    with pytest.raises(ReloadError, match="outputs differ"):
        audit.save(tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_every_member_of_an_ensemble_is_checked(tmp_path):
    def build_member(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def update_member(model, dataset, seed):
        torch.manual_seed(seed)
        support.train_in_place(model, *dataset.tensors, 1)

    ensemble = untrain.train_shards(build_member, update_member, TRAIN, tmp_path / "shards", shards=2, slices=1)
    result = untrain.forget(ensemble, TRAIN, [0])
    assert untrain.verify(result.save(tmp_path / "first")).problems == []
    [layer for layer in result.model.modules() if isinstance(layer, nn.BatchNorm1d)][-1].eps = 10.0
    with pytest.raises(ReloadError, match="outputs differ"):
        result.save(tmp_path / "second")


def test_verify_needs_transformers_only_for_weights_without_a_reload_check(tmp_path, monkeypatch):
    output = forget_in_language_model().save(tmp_path / "out")
    for module in (verification, untrain.errors):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    assert untrain.verify(output).problems == []
    edit_tensors(output / "model.safetensors", dict)  # which drops the lineage metadata
    with pytest.raises(untrain.UntrainError, match="needs transformers"):
        verification.find_loading_problems(output)


def test_deeply_nested_config_is_an_input_error(tmp_path):
    facts.create_model("gpt2").save_pretrained(tmp_path)
    model = load_strictly(tmp_path)
    (tmp_path / "config.json").write_text("[" * 200_000)
    with pytest.raises(untrain.InputError, match="nested more than"):
        read_unloaded_tensors(model)
    assert "nested more than" in verification.find_loading_problems(tmp_path)[0]
