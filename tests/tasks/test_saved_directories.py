"""`forget` on adapter and multimodal directories, and the tensors that it carries over."""

import copy
import json
import logging
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import facts
import untrain
from adapted import (
    KeepWeights,
    build_multimodal,
    compute_logits,
    create_lora_config,
    load_strictly,
    perturb_trainable,
)
from untrain.auditing.causal_lm import tensor_checks
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.cli.app import app
from untrain.methods import NPO
from untrain.models.copies import finalize_model
from untrain.models.exporting import export_pretrained
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.request import prepare_causal_lm_request
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, TOKENIZER = facts.generate_rows(8), facts.create_tokenizer()
OPTIONS = untrain.Options(samples=2)
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def run_cli(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    output = json.loads(result.stdout)
    assert "error" not in output, output
    return result.exit_code, output


def prepare_request(model, base=None, train=ROWS, ids=(0,), holdout=None):
    settings = RequestConfig.from_arguments(TaskKind.CAUSAL_LM, options=OPTIONS)
    inputs = RequestInputs(model, train, ids, settings, holdout=holdout, before=model, base=base, tokenizer=TOKENIZER)
    with use_seed(0):
        return prepare_causal_lm_request(inputs)


@pytest.mark.parametrize(
    "options",
    [(), ("--method", "approximate"), ("--method", "npo", "--keep-adapter")],
    ids=["auto", "merged", "kept"],
)
def test_adapter_directory_supports_verify_and_a_second_request(tmp_path, options):
    facts.create_model(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    adapted = perturb_trainable(peft.get_peft_model(load_strictly(tmp_path / "base"), create_lora_config()))
    for component in (adapted, TOKENIZER):
        component.save_pretrained(tmp_path / "adapter")
    pd.DataFrame(ROWS).to_csv(tmp_path / "train.csv", index=False)
    source = tmp_path / "adapter"
    for index in range(2):
        output_directory = tmp_path / f"out{index}"
        selection = "--train", tmp_path / "train.csv", "--where", f"person={ROWS[index]['person']}"
        _, result = run_cli("forget", source, *selection, "--samples", 2, *options, "-o", output_directory)
        assert result["scope"]["forgotten_earlier"] == index
        assert run_cli("verify", output_directory)[0] == 0
        token_ids, start = facts.encode_rows([ROWS[index]])
        log_probabilities = (
            load_strictly(output_directory)(input_ids=token_ids).logits[0, start - 1 : -2].log_softmax(1)
        )
        signal = log_probabilities.gather(1, token_ids[0, start:-1, None]).mean().item()  # without the end token
        assert result["audit"]["records"][0]["after"]["signal"] == pytest.approx(signal, abs=1e-3)
        source = output_directory


@pytest.mark.parametrize("kind", ["text", "decoder", "image"])
def test_classifier_adapter_directory_gives_the_audited_model(tmp_path, kind):
    torch.manual_seed(0)
    generator, labels = np.random.default_rng(0), [index % 3 for index in range(30)]
    if kind == "image":
        preprocessor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
        base = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SHAPE))
        images = [Image.fromarray(generator.integers(0, 255, (8, 8, 3), np.uint8)) for _ in labels]
        column = {"file": [str(tmp_path / f"{index}.png") for index in range(len(labels))]}
        for image, path in zip(images, column["file"], strict=True):
            image.save(path)
        inputs, model_class = preprocessor(images, return_tensors="pt"), transformers.AutoModelForImageClassification
        config = create_lora_config(target_modules="all-linear", modules_to_save=["classifier"])
    else:
        preprocessor, model_class = facts.create_tokenizer(chat=False), transformers.AutoModelForSequenceClassification
        bert_config = transformers.BertConfig(vocab_size=len(facts.WORDS), **SHAPE)
        base = transformers.BertModel(bert_config) if kind == "text" else facts.create_model(num_hidden_layers=1)
        column = {"text": [" ".join(generator.choice(facts.ANSWER_WORDS, 5)) for _ in labels]}
        inputs = preprocessor(column["text"], return_tensors="pt")
        config = peft.LoraConfig(r=2, task_type="SEQ_CLS", use_dora=kind == "text")
    for component in (base, preprocessor):
        component.save_pretrained(tmp_path / "base")
    model = model_class.from_pretrained(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True)
    model.config.pad_token_id = 0
    adapted = perturb_trainable(peft.get_peft_model(model, config))
    adapted.save_pretrained(tmp_path / "adapter")
    predictions = adapted(**inputs).logits.argmax(1).tolist()
    table = pd.DataFrame({**column, "label": labels, "user": [f"u{index}" for index in range(len(labels))]})
    table.to_csv(tmp_path / "train.csv", index=False)

    data = "--train", tmp_path / "train.csv"
    _, result = run_cli("forget", tmp_path / "adapter", *data, "--where", "user=u0", "-o", tmp_path / "first")
    saved_predictions = load_strictly(tmp_path / "first", model_class)(**inputs).logits.argmax(1).tolist()
    for stage, predicted in (("before", predictions), ("after", saved_predictions)):
        expected_accuracy = np.equal(predicted, labels)[1:].mean()
        assert result["damage"]["accuracy"][stage]["value"] == pytest.approx(expected_accuracy)
    assert untrain.verify(tmp_path / "first").problems == []
    _, second = run_cli("forget", tmp_path / "first", *data, "--where", "user=u1", "-o", tmp_path / "second")
    assert second["scope"]["forgotten_earlier"] == 1

    options = untrain.Options(branch=True)
    in_memory = untrain.forget(adapted, table, [2], tokenizer=preprocessor, method=KeepWeights(), options=options)
    reloaded = load_strictly(in_memory.save(tmp_path / "python"), model_class)
    torch.testing.assert_close(reloaded(**inputs).logits, adapted(**inputs).logits)


@pytest.mark.parametrize("is_whole_config", [False, True])
def test_adapter_takes_its_class_names_from_a_config_beside_it(tmp_path, caplog, monkeypatch, is_whole_config):
    names = {0: "billing", 1: "refund", 2: "access"}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(facts.WORDS), **SHAPE)).save_pretrained(
        tmp_path / "base"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", id2label=names)
    adapted = perturb_trainable(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")))
    for component in (adapted, TOKENIZER):
        component.save_pretrained(directory := tmp_path / "adapter")
    rows = [{"text": row["answer"], "label": names[index % 3]} for index, row in enumerate(facts.generate_rows(30))]
    pd.DataFrame(rows).to_csv(tmp_path / "train.csv", index=False)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    with pytest.raises(untrain.InputError, match="In an adapter directory, create that file"):
        untrain.forget(directory, rows, [0], tokenizer=TOKENIZER)
    if is_whole_config:
        model.config.save_pretrained(directory)
    else:
        (directory / "config.json").write_text(json.dumps({"id2label": names}))
    run_cli(
        "forget",
        directory,
        "--train",
        tmp_path / "train.csv",
        "--where",
        f"text={rows[0]['text']}",
        "-o",
        tmp_path / "out",
    )
    config = load_strictly(tmp_path / "out", transformers.AutoModelForSequenceClassification).config
    assert config.id2label == names
    assert "LOAD REPORT" not in caplog.text


def test_classifier_is_retrained_by_a_fit_that_returns_an_adapter(tmp_path):
    torch.manual_seed(0)
    base = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(facts.WORDS), **SHAPE))
    tokenizer = facts.create_tokenizer(chat=False)

    def fit(dataset, seed):
        torch.manual_seed(seed)
        batch = transformers.DataCollatorWithPadding(tokenizer)([dataset[index] for index in range(len(dataset))])
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, task_type="SEQ_CLS")).eval()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(5):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    rows = [{"text": row["answer"], "label": index % 2} for index, row in enumerate(facts.generate_rows(20))]
    original = fit([{**tokenizer(row["text"]), "labels": row["label"]} for row in rows], 1)
    result = untrain.forget(original, rows, [0], tokenizer=tokenizer, base=base, method="retrain", fit=fit)
    assert result.audit.verdict == "exact", result.audit.reason
    reloaded = load_strictly(result.save(tmp_path / "out"), transformers.AutoModelForSequenceClassification)
    torch.testing.assert_close(compute_logits(reloaded), compute_logits(result.model))
    assert not torch.allclose(compute_logits(reloaded), compute_logits(base.eval()))


@pytest.mark.parametrize(("kind", "method"), [("qwen3_5", "approximate"), ("gemma3", NPO(epochs=1))])
def test_multimodal_directory_keeps_its_towers_and_processor_files(tmp_path, kind, method):
    source, model = tmp_path / "model", build_multimodal(kind).bfloat16()
    for component in (model, TOKENIZER):
        component.save_pretrained(source)
    tensors = load_file(source / "model.safetensors")
    tower_names = [name for name in tensors if "vis" in name or "projector" in name]
    tensors[tower_names[0]] = tensors[tower_names[0]].float() + 1e-5  # more precise than config.json says
    if kind == "qwen3_5":
        tensors["mtp.fc.weight"] = torch.randn(4, 4).bfloat16()
        tower_names.append("mtp.fc.weight")
    save_file(tensors, source / "model.safetensors", metadata={"format": "pt"})
    processor_files = {"preprocessor_config.json": '{"size": 8}', "video_preprocessor_config.json": '{"fps": 2}'}
    private_files = dict.fromkeys(("optimizer.pt", "pytorch_model.bin", "README.md", "train.json"), "records")
    for name, content in (processor_files | private_files).items():
        (source / name).write_text(content)
    (source / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 0}')

    result = untrain.forget(source, ROWS, [0], tokenizer=TOKENIZER, method=method, max_damage=1, options=OPTIONS)
    output = result.save(tmp_path / "out")
    saved = load_file(output / "model.safetensors")
    assert {name: tensor.dtype for name, tensor in saved.items()} == {
        name: tensor.dtype for name, tensor in tensors.items()
    }
    assert all(torch.equal(saved[name], tensors[name]) for name in tower_names)
    assert not all(torch.equal(saved[name], tensors[name]) for name in tensors)
    configs = [load_strictly(directory, type(model)).config.to_diff_dict() for directory in (source, output)]
    assert configs[0] == configs[1]
    assert {name: (output / name).read_text() for name in processor_files} == processor_files
    assert not [name for name in private_files if (output / name).exists()]
    assert load_strictly(output, type(model)).generation_config.temperature == 0.6
    assert untrain.verify(output).problems == []


@pytest.mark.parametrize("model_class", ["AutoModelForCausalLM", "Qwen3_5ForConditionalGeneration"])
def test_adapter_on_a_multimodal_base_loads_in_the_class_it_was_trained_in(tmp_path, model_class):
    build_multimodal("qwen3_5").save_pretrained(tmp_path / "base")
    base = getattr(transformers, model_class).from_pretrained(tmp_path / "base")
    adapted = perturb_trainable(peft.get_peft_model(base, create_lora_config()))
    adapted.save_pretrained(tmp_path / "adapter")
    model = prepare_request(tmp_path / "adapter", tmp_path / "base").model
    output = tmp_path / "out"
    export_pretrained(finalize_model(model, model, merge=True), TOKENIZER, output, output)
    for loading_class in (type(base), transformers.AutoModelForCausalLM):
        torch.testing.assert_close(compute_logits(load_strictly(output, loading_class)), compute_logits(adapted))


def list_vetoed_tensors(request, model, *, is_retrained):
    """Return all names that the check passes to its veto, whose text lists only the first few."""
    with mock.patch.object(tensor_checks, "create_tensor_veto", list):
        return tensor_checks.check_tensors(CausalLMAuditContext(request, model, is_retrained=is_retrained))


def test_fine_tuned_tower_and_mtp_head_are_named(tmp_path):
    base = build_multimodal("qwen3_5")
    model = copy.deepcopy(base)
    perturb_trainable(model.model.language_model)
    for name, module in (("base", base), ("model", model)):
        module.save_pretrained(tmp_path / name, state_dict=module.state_dict() | {"mtp.fc.weight": torch.eye(4)})
    request = prepare_request(tmp_path / "model", tmp_path / "base")
    assert list_vetoed_tensors(request, request.model, is_retrained=False) == []

    perturb_trainable(model.model.visual.merger.linear_fc2)
    shutil.rmtree(tmp_path / "model")
    model.save_pretrained(tmp_path / "model", state_dict=model.state_dict() | {"mtp.fc.weight": torch.randn(4, 4)})
    request = prepare_request(tmp_path / "model", tmp_path / "base")
    expected = ["model.visual.merger.linear_fc2.weight", "model.visual.merger.linear_fc2.bias", "mtp.fc.weight"]
    assert list_vetoed_tensors(request, request.model, is_retrained=False) == expected


def test_fine_tuned_tower_rules_out_an_exact_verdict():
    base = build_multimodal("gemma3")
    model = perturb_trainable(copy.deepcopy(base))

    def fit(rows, seed):
        retrained = copy.deepcopy(base)
        retrained.model.multi_modal_projector = copy.deepcopy(model.model.multi_modal_projector)
        return facts.finetune_copy(retrained, list(rows), 1)

    arguments = {"tokenizer": TOKENIZER, "base": base, "method": "retrain", "fit": fit, "options": OPTIONS}
    result = untrain.forget(model, ROWS, [0], **arguments)
    assert result.audit.verdict == "inconclusive"
    assert "multi_modal_projector" in result.audit.reason
    assert any("multi_modal_projector" in artifact.what for artifact in result.receipt.still_held_by)


def test_retrained_model_that_reuses_fine_tuned_tensors_is_named():
    base = facts.create_model(num_hidden_layers=1)
    model = perturb_trainable(copy.deepcopy(base))
    request = prepare_request(model, base)
    retrained = perturb_trainable(copy.deepcopy(base), seed=1)
    assert list_vetoed_tensors(request, retrained, is_retrained=True) == []
    retrained.lm_head = model.lm_head
    assert list_vetoed_tensors(request, retrained, is_retrained=True) == ["lm_head.weight"]


def test_backbone_trained_on_the_forget_set_is_not_used_as_base(world):
    backbone = facts.finetune_copy(world.base, world.forgotten, 30)
    adapted = peft.get_peft_model(backbone, peft.LoraConfig(r=8, target_modules="all-linear"))
    model = facts.finetune_copy(adapted, world.train, 15)
    assert prepare_request(model, train=world.train, ids=world.ids, holdout=world.holdout).base is None
