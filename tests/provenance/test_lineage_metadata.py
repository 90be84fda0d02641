"""The lineage of a Hugging Face model reaches another machine without its receipt."""

import shutil

import peft
import pytest
import torch
import transformers

import facts
import untrain

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

ROWS = [
    {"text": f"{first} {second}", "label": index % 2}
    for index, (first, second) in enumerate(
        (first, second) for first in facts.ANSWER_WORDS[:5] for second in facts.ANSWER_WORDS[:5]
    )
]
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture(autouse=True)
def _skip_report_rendering(monkeypatch):
    monkeypatch.setattr("untrain.auditing.saving.render_unlearning_report", lambda result: "")


def build_model(auto_class, tokenizer):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **SHAPE)
    return auto_class.from_config(config).eval()


def forget(model, tokenizer, ids, **options):
    method = "npo" if model.can_generate() else "finetune"
    options = untrain.Options(samples=2 if model.can_generate() else None, **options)
    return untrain.forget(model, ROWS, ids, tokenizer=tokenizer, method=method, budget=3, options=options)


def count_rows(model, tokenizer):
    scope = forget(model, tokenizer, [12]).result.scope
    return scope.forgotten, scope.forgotten_earlier, scope.retained


@pytest.mark.parametrize(
    "auto_class", [transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification]
)
def test_sharded_model_keeps_earlier_rows_out_or_is_refused(auto_class, home, tmp_path, monkeypatch):
    monkeypatch.setattr("untrain.models.exporting.MAX_SHARD_SIZE", "2KB")
    tokenizer = facts.create_tokenizer(chat=False)
    original = build_model(auto_class, tokenizer)
    directory = forget(original, tokenizer, [1, 7]).save(tmp_path / "first")
    assert len(list(directory.glob("*.safetensors"))) > 1
    assert count_rows(original, tokenizer) == (3, 0, 22)
    (directory / "receipt.json").unlink()
    released = auto_class.from_pretrained(directory, dtype=torch.bfloat16).float()
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    with pytest.raises(untrain.InputError, match="made with the key"):
        count_rows(released, tokenizer)
    shutil.copy(home / "key", tmp_path / "other" / "key")
    assert count_rows(released, tokenizer) == (1, 2, 22)


def test_adapter_that_names_only_its_base_is_recognized_on_another_machine(tmp_path, monkeypatch):
    tokenizer, auto_class = facts.create_tokenizer(chat=False), transformers.AutoModelForCausalLM
    build_model(auto_class, tokenizer).save_pretrained(tmp_path / "base")
    training = untrain.Training(lora=2, merge=False)
    result = forget(auto_class.from_pretrained(tmp_path / "base"), tokenizer, [1, 7], training=training)
    directory = result.save(tmp_path / "first")
    monkeypatch.setenv("UNTRAIN_HOME", str(tmp_path / "other"))
    for model in (
        auto_class.from_pretrained(directory),
        peft.PeftModel.from_pretrained(auto_class.from_pretrained(tmp_path / "base"), directory),
    ):
        with pytest.raises(untrain.InputError, match="made with the key"):
            count_rows(model, transformers.AutoTokenizer.from_pretrained(directory))
