"""What `verify(reproduce=True)` takes from `base`: its precision, and the tensors that are not loaded."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import facts
import support
import untrain
from adapted import build_multimodal, perturb_trainable
from untrain.provenance.receipts import ReceiptKey, read_receipt, sign_receipt
from untrain.utils.io import compute_file_digest, write_json

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def load_model(directory, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **settings)


def save_result(world, directory, **overrides):
    arguments = world.build_arguments(train=world.train[:16], ids=[0], **overrides)
    return untrain.forget(**arguments, method="retrain", max_damage=0.999).save(directory)


def test_language_model_whose_base_was_loaded_in_bfloat16_is_reproduced(world, tmp_path):
    world.base.save_pretrained(tmp_path / "base")
    directory = save_result(world, tmp_path / "out", base=load_model(tmp_path / "base", dtype=torch.bfloat16))
    result = untrain.verify(directory, reproduce=True, train=world.train[:16])
    assert result.exit_code == 0, result


def test_classifier_whose_base_was_cast_to_float16_is_reproduced(small, tmp_path):
    base = support.create_mlp(width=32)
    arguments = {"holdout": small.holdout, "method": "retrain", "base": copy.deepcopy(base).half()}
    directory = untrain.forget(small.model, small.train, [0], **arguments).save(tmp_path / "out")
    result = untrain.verify(directory, reproduce=True, train=small.train, model=small.model, base=base)
    assert result.exit_code == 0, result


def test_base_that_was_changed_after_loading_must_be_passed_and_is_no_failure(world, tmp_path):
    world.base.save_pretrained(tmp_path / "base")
    base = facts.finetune_copy(load_model(tmp_path / "base"), facts.generate_rows(8, seed=9), 1)
    directory, rows = save_result(world, tmp_path / "out", base=base), world.train[:16]
    with pytest.raises(untrain.InputError, match="Pass those as `base`"):
        untrain.verify(directory, reproduce=True, train=rows)
    assert untrain.verify(directory, reproduce=True, train=rows, base=tmp_path / "base").exit_code == 1
    assert untrain.verify(directory, reproduce=True, train=rows, base=base).exit_code == 0


def test_tampered_mtp_head_fails(world, tmp_path, monkeypatch):
    # For this architecture AutoTokenizer would replace the word-level tokenizer with a byte-level one.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: world.tokenizer)
    base = build_multimodal("qwen3_5")
    model = copy.deepcopy(base)
    perturb_trainable(model.model.language_model)
    for name, module in (("base", base), ("model", model)):
        module.save_pretrained(tmp_path / name, state_dict=module.state_dict() | {"mtp.fc.weight": torch.eye(4)})
    directory = save_result(world, tmp_path / "out", model=tmp_path / "model", base=tmp_path / "base", holdout=None)
    assert untrain.verify(directory, reproduce=True, train=world.train[:16]).exit_code == 0

    path, receipt = directory / "model.safetensors", read_receipt(directory / "receipt.json")
    save_file(load_file(path) | {"mtp.fc.weight": 2 * torch.eye(4)}, path, {"format": "pt"})
    files = receipt.files | {path.name: compute_file_digest(path)}
    write_json(directory / "receipt.json", sign_receipt(replace(receipt, files=files), ReceiptKey()))
    result = untrain.verify(directory, reproduce=True, train=world.train[:16])
    assert result.exit_code == 1
    assert "mtp.fc.weight" in result.reproduction.finding
