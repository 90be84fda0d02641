"""Which task a model gets, and which arguments each task rejects."""

import subprocess
import sys
from dataclasses import fields

import pytest
import torch
import transformers

import facts
import untrain
from untrain import InputError, Options, Schema, Training
from untrain.tasks.options import RequestConfig, TaskKind

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

KINDS = (TaskKind.CLASSIFIER, TaskKind.CAUSAL_LM)
OPTION_VALUES = {
    "training": Training(lora=4),
    "template": "Q: {prompt}",
    "samples": 4,
    "entailment_model": "name",
    "reference": torch.nn.Identity(),
    "general": {"facts": []},
    "by": "user",
    "class_weights": torch.ones(4),
    "loss": torch.nn.CrossEntropyLoss(),
    "shadows": 4,
    "workers": 2,
    "inversion_steps": 0,
}
SCHEMA_VALUES = {"label": 0, "inputs": ["x"], "collate": list, "columns": {"system": "persona"}}
ARGUMENTS = {
    **{name: {"options": Options(**{name: value})} for name, value in OPTION_VALUES.items()},
    **{name: {"schema": Schema(**{name: value})} for name, value in SCHEMA_VALUES.items()},
    "ledger": {"ledger": "runs/v1"},
}
SHARED_OPTIONS = {"references", "take_copies", "drop_overlap", "show_content", "branch", "checks", "audit", "cache"}


def test_every_option_is_shared_or_listed_as_unsupported():
    unsupported = set().union(*(kind.unsupported_arguments for kind in KINDS))
    assert {field.name for field in fields(Options)} - unsupported == SHARED_OPTIONS
    assert unsupported == set(ARGUMENTS)


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in sorted(kind.unsupported_arguments)]
)
def test_unsupported_argument_is_rejected_before_the_data_is_read(kind, name):
    tokenizer = object() if kind is TaskKind.CAUSAL_LM else None
    for function in [untrain.forget] if name == "ledger" else [untrain.forget, untrain.audit]:
        with pytest.raises(InputError, match=f"`{name}` is for .* would be ignored for a {kind}"):
            function(torch.nn.Identity(), None, None, tokenizer=tokenizer, **ARGUMENTS[name])


@pytest.mark.parametrize("kind", KINDS)
def test_supported_arguments_and_explicit_defaults_are_accepted(kind):
    for name in ARGUMENTS.keys() - kind.unsupported_arguments - {"ledger"}:
        RequestConfig.from_arguments(kind, **ARGUMENTS[name])
    RequestConfig.from_arguments(kind, options=Options(training=Training(), general={}, shadows=0, cache=True))


def test_compare_methods_rejects_custom_checks(small):
    with pytest.raises(InputError, match="`checks` would be ignored"):
        untrain.compare_methods(
            small.model, small.train, [0], fit=small.fit, holdout=small.holdout, options=Options(checks=[object()])
        )


def test_audit_loads_a_classifier_and_its_original_from_directories(tmp_path):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config, tokenizer = (
        transformers.BertConfig(vocab_size=len(facts.WORDS), **shape),
        facts.create_tokenizer(chat=False),
    )
    for seed, name in enumerate(("before", "after")):
        torch.manual_seed(seed)
        transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    rows = [{"text": row["answer"], "label": index % 2} for index, row in enumerate(facts.generate_rows(20))]
    report = untrain.audit(tmp_path / "after", rows, [0], before=tmp_path / "before", tokenizer=tokenizer).result
    assert report.language is None
    assert report.model_before not in (None, report.model_after)


def test_plain_classifier_does_not_import_transformers():
    code = (
        "import sys, torch, untrain\n"
        "train = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)\n"
        "for method in ('auto', 'approximate'):\n"
        "    untrain.forget(torch.nn.Linear(4, 2), train, [0], method=method)\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)
