"""The examples in the README and in the pages on classifiers, and the names, defaults and links that the pages list."""

import copy
import inspect
import re
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import facts
import loops
import support
import untrain
from manual import PAGES, ROOT, find_code_blocks, run_examples
from untrain.cli import classifier_demo
from untrain.methods import CLASSIFIER_METHODS, resolve_method
from untrain.results.exactness import TensorSource
from untrain.training.retraining.causal_lm_recipe import CausalLMRecipe

USER_CODE = """
import support
import torch
import untrain


def request():
    small = support.SmallClassifierSetup()
    torch.save(small.model.state_dict(), "net.pt"), torch.save(small.fit(small.train, 1).state_dict(), "unlearned.pt")
    table = {"user": [f"u{index % 40}" for index in range(400)], "uid": range(4700, 5100)}
    return vars(small) | {"schema": untrain.Schema(table=table)}
"""


@pytest.fixture
def namespace(small, tmp_path, monkeypatch):
    """Create the files, and return the variables, that the pages assume."""
    monkeypatch.chdir(tmp_path)
    for name, text in {"mine.py": USER_CODE, "ids.txt": "1\n2", "week1.txt": "4711"}.items():
        Path(name).write_text(text)
    names = {"ids": [1, 2], "torch": torch, "earlier_model": small.model, "Net": lambda: support.create_mlp(32)}
    return vars(small) | names | {"model": copy.deepcopy(small.model)}


def test_readme_examples(namespace, monkeypatch):
    monkeypatch.setattr(classifier_demo, "EPOCHS", 10)
    assert run_examples("README.md", namespace)["result"].result.scope.forgotten == 2
    assert untrain.verify("untrain-demo").exit_code == 0


@pytest.mark.parametrize("page", ["docs/audit.md", "docs/attacks.md"])
def test_audit_examples(namespace, page):
    assert run_examples(page, namespace)["audit"].control == "reference models"


def test_reference_lists_every_export(namespace):
    assert run_examples("docs/reference.md", namespace)["result"].receipt.verdict == untrain.load("out").audit.verdict
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|([^|]*)", (ROOT / "docs/reference.md").read_text(), re.M)))
    assert set(listed) == {*dir(untrain), "methods"} - {"__version__"}
    assert all(inspect.getdoc(getattr(untrain, name)) for name in listed)


def test_custom_method_runs_and_is_compared(namespace):
    namespace["MyMethod"] = run_examples("docs/forgetting.md", namespace)["Noise"]
    assert untrain.load("out").audit.verdict == "exact"
    namespace |= {"ids": range(20), "fit": lambda dataset, seed: support.fit(dataset, seed, epochs=20, width=32)}
    table = run_examples("docs/comparing.md", namespace)["table"]
    assert (table["noise"].u_lira.n, table["noise"].failures) == (20, [])


def test_exact_removal_example_reproduces(namespace, capsys):
    run_examples("docs/exact.md", namespace)
    assert capsys.readouterr().out.endswith("reproduced\n")


def test_exact_page_lists_every_source_and_recipe_setting(namespace):
    result = untrain.forget(namespace["model"], namespace["train"], [1], holdout=namespace["holdout"])
    page = (ROOT / "docs/exact.md").read_text()
    names = [*TensorSource, *result.receipt.recipe.settings, *(field.name for field in fields(CausalLMRecipe))]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_method_table_lists_the_defaults():
    rows = dict(re.findall(r"^\| `([\w+]+)` \|.*\|(.*)\|$", (ROOT / "docs/forgetting.md").read_text(), re.M))
    for name in CLASSIFIER_METHODS:
        documented = dict(re.findall(r"`(\w+)` ?(None|[\d./]*)", rows[name]))
        assert {key: eval(value or "True") for key, value in documented.items()} == asdict(resolve_method(name))


def test_sisa_examples(namespace):
    names = run_examples(
        "docs/sisa.md", namespace | {"train_one_epoch": lambda net, data: support.train_in_place(net, *data.tensors, 1)}
    )
    assert support.have_equal_weights(names["later"], names["result"].model)


def test_recording_examples(namespace):
    optimizer = torch.optim.Adam(namespace["model"].parameters())
    hf_trainer = loops.create_hf_trainer("scratch", [{"x": x, "labels": y} for x, y in loops.create_dataset()])
    trainers = iter([hf_trainer, loops.create_lightning_trainer()])

    def before_each(code):
        return code.replace("with untrain.record_", "trainer = next(trainers)\nwith untrain.record_")

    namespace |= {"optimizer": optimizer, "loader": DataLoader(namespace["train"], 50), "trainers": trainers}
    namespace |= {
        "module": loops.LightningClassifier(),
        "data": DataLoader(TensorDataset(*loops.create_indexed_blobs()), 25),
    }
    namespace["train_step"] = lambda x, y: support.train_epochs(namespace["model"], optimizer, [(x, y)], 1)
    run_examples("docs/recording.md", namespace, before_each=before_each)
    assert [untrain.Ledger(f"runs/v{number}").steps for number in (1, 2, 3)] == [80, 14, 4]


def test_verification_examples(namespace):
    run_examples("docs/verifying.md", namespace)
    assert [id_status.request for id_status in untrain.verify("out2", [4711, "u7"]).ids] == [1, 2]


def test_command_line_examples(namespace, monkeypatch):
    monkeypatch.setattr(classifier_demo, "EPOCHS", 10)
    classifier_demo.forget_contributor(Path("untrain-demo-inputs"))
    names = run_examples("docs/command-line.md", namespace | {"train_set": list, "test_set": list})
    assert (untrain.load("no-threes").audit.verdict, untrain.load("no-threes").scope.whole_classes) == ("exact", [3])
    assert untrain.load("out/2").scope.forgotten_earlier == 10
    assert set(names["request"]()) <= set(inspect.signature(untrain.forget).parameters)


def test_hugging_face_examples(namespace, home):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    shape["id2label"], tokenizer = {0: "cat", 1: "dog"}, facts.create_tokenizer(chat=False)
    text = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=len(facts.WORDS), **shape))
    images = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **shape))
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    for name, model, preprocessor in (("intents", text, tokenizer), ("vit", images, processor)):
        type(model.base_model)(model.config).save_pretrained(f"{name}-base")
        model.save_pretrained(name), preprocessor.save_pretrained(name)
    words = [f"{a} {b}" for a in facts.ANSWER_WORDS[:8] for b in facts.ANSWER_WORDS[:8]]
    rows = pd.DataFrame(
        {"text": words, "label": ["cat", "dog"] * 32, "user": [f"u{index % 20}" for index in range(64)]}
    )
    rows[:40].to_csv("train.csv", index=False), rows[40:].to_csv("test.csv", index=False)
    for index, label in enumerate(rows.label):
        (directory := Path("photos", "train" if index < 40 else "test", label)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (3 * index, 0, 200 * (label == "cat"))).save(directory / f"{index}.png")

    def substitute_base_models(code):
        shutil.rmtree("out", ignore_errors=True)
        return re.sub(r"forget \./(\w+)(.*)--base \S+", r"forget ./\1\2--base \1-base --budget 4", code)

    namespace |= {"model": text, "tokenizer": tokenizer, "base": "intents-base"}
    run_examples("docs/hugging-face.md", namespace, before_each=substitute_base_models)
    assert len(list(home.glob("saved/*/*"))) == 2


def test_every_page_with_an_example_is_run():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    pages = [page.relative_to(ROOT).as_posix() for page in PAGES]
    assert [page for page in pages if find_code_blocks(page) and f'"{page}"' not in tests] == []


def test_every_link_resolves():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, anchor)


def test_regression_example():
    assert run_examples("docs/regression.md", {})["result"].audit.verdict == "exact"
