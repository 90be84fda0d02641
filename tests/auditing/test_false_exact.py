"""Ways in which the original model or the forget set could reach a retrained classifier, and their honest variants."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import facts
import untrain
from support import (
    CLASS_COUNT,
    FEATURE_COUNT,
    create_blobs,
    create_mlp,
    have_equal_weights,
    train_in_place,
    train_with_ledger,
)
from untrain.ledger.reader import Ledger
from untrain.models.constant_tensors import is_data_independent
from untrain.models.initialization import match_base_tensors
from untrain.models.reinitialization import find_model_zoo_layer
from untrain.models.tensor_sources import collect_unsaved_tensors

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN, HOLDOUT, OTHER = (TensorDataset(*create_blobs(400, seed, 0.5)) for seed in (1, 2, 3))
INPUTS, WIDTH = TRAIN.tensors[0], 32


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def train(model, dataset=TRAIN, epochs=8, learning_rate=1e-2):
    return train_in_place(model, *dataset.tensors, epochs, learning_rate)


def retrain(model, ids=(7,), holdout=HOLDOUT, **arguments):
    return untrain.forget(model, TRAIN, list(ids), holdout=holdout, method="retrain", **arguments)


def assert_vetoed(result, expected_text):
    assert result.audit.verdict == "inconclusive"
    assert expected_text in result.audit.reason


def create_backbone(*, norm=False):
    return train(create_mlp(WIDTH, norm), OTHER)[:-1]


def add_head(backbone):
    return nn.Sequential(backbone, nn.Linear(WIDTH, CLASS_COUNT))


def test_backbone_that_was_fine_tuned_in_place_is_no_base():
    backbone = create_backbone()
    pretrained = copy.deepcopy(backbone)
    model = train(add_head(backbone), epochs=30, learning_rate=1e-3)
    for base in (backbone, copy.deepcopy(backbone).state_dict(), add_head(copy.deepcopy(backbone))):
        assert_vetoed(retrain(model, base=base), "fine-tuning in place")
    assert retrain(model, base=pretrained).audit.verdict == "exact"


def test_frozen_backbone_whose_statistics_were_updated_in_place_is_no_base():
    backbone = create_backbone(norm=True).requires_grad_(False)
    pretrained = copy.deepcopy(backbone)
    model = train(add_head(backbone))
    assert not torch.equal(backbone[1].running_mean, pretrained[1].running_mean)
    assert_vetoed(retrain(model, base=backbone), "running statistics")
    assert retrain(model, base=pretrained).audit.verdict == "exact"


def test_frozen_backbone_without_statistics_is_its_own_base():
    backbone = create_backbone().requires_grad_(False)
    assert retrain(train(add_head(backbone)), base=backbone).audit.verdict == "exact"


def test_vetoed_base_stays_vetoed_in_later_requests():
    model = train(create_mlp(WIDTH))
    base = train(copy.deepcopy(model), epochs=3)
    result = retrain(model, base=base, holdout=None)
    assert_vetoed(result, "as well as the original")
    for index in (8, 9):
        result = retrain(result.model, [index], None, base=base, previous=result)
        assert_vetoed(result, "previous request")
    assert retrain(result.model, [10], None, previous=result).audit.verdict == "exact"


def test_new_base_of_a_later_request_is_tested():
    model = train(create_mlp(WIDTH))
    result = retrain(model, holdout=None)
    base = train(copy.deepcopy(model), epochs=30)
    assert_vetoed(retrain(result.model, [8], None, base=base, previous=result), "as well as the original")


class ShiftedNetwork(nn.Module):
    def __init__(self, shift, momentum=0.0):
        super().__init__()
        self.network, self.momentum = create_mlp(WIDTH), momentum
        self.register_buffer("shift", shift.clone())

    def forward(self, inputs):
        if self.training and self.momentum:
            self.shift.lerp_(inputs.mean(0), self.momentum)
        return self.network(inputs - self.shift)


@pytest.mark.parametrize(
    "compute_statistic",
    [lambda inputs: inputs.mean(0), lambda inputs: inputs.std(0), lambda inputs: inputs.mean()],
    ids=["feature means", "feature deviations", "global mean"],
)
def test_statistic_in_base_must_come_from_the_retain_set(compute_statistic):
    model = train(ShiftedNetwork(compute_statistic(INPUTS)))
    assert_vetoed(retrain(model, [0], base=ShiftedNetwork(compute_statistic(INPUTS))), "'shift'")
    assert retrain(model, [0], base=ShiftedNetwork(compute_statistic(INPUTS[1:]))).audit.verdict == "exact"


def test_buffer_that_training_updates_from_the_original_value_is_carried_over():
    model = train(ShiftedNetwork(INPUTS.mean(0), 1e-3))
    result = retrain(model)
    assert_vetoed(result, "'shift'")
    assert result.receipt.tensor_sources["shift"] == "carried over"
    result = retrain(model, base=ShiftedNetwork(torch.zeros(FEATURE_COUNT), 1e-3))
    assert (result.audit.verdict, result.receipt.tensor_sources["shift"]) == ("exact", "retain set")


@pytest.mark.parametrize("layer", [nn.Linear(16, 16), nn.Conv2d(8, 16, 3)], ids=["linear", "convolution"])
@pytest.mark.parametrize("axis", [0, 1])
def test_structured_pruning_mask_depends_on_the_data(layer, axis):
    layer = copy.deepcopy(layer)
    layer.reset_parameters()
    assert not is_data_independent(prune.ln_structured(layer, "weight", 0.4, 2, axis).weight_mask)


def test_repeated_architecture_constant_is_data_independent():
    constants = torch.arange(20).expand(8, 20), torch.ones(9, 9).tril().expand(4, 9, 9), torch.empty(0, 3)
    assert all(map(is_data_independent, constants))


class ScaledNetwork(nn.Module):
    def __init__(self, statistics):
        super().__init__()
        self.network, self.statistics = create_mlp(WIDTH), statistics

    def forward(self, inputs):
        return self.network(inputs / self.statistics[0])


class StatefulNetwork(ScaledNetwork):
    def get_extra_state(self):
        return self.statistics

    def set_extra_state(self, state):
        self.statistics = state


@pytest.mark.parametrize(
    ("model_type", "statistics", "name"),
    [
        (ScaledNetwork, {0: INPUTS.std(0)}, "statistics.0"),
        (ScaledNetwork, [INPUTS.std(0)], "statistics.0"),
        (StatefulNetwork, {0: float(INPUTS.std())}, "_extra_state.0"),
    ],
)
def test_statistic_in_a_container_is_carried_over(model_type, statistics, name):
    assert_vetoed(retrain(train(model_type(statistics))), f"'{name}'")


def test_parameter_list_of_an_rnn_is_not_an_unsaved_tensor():
    assert collect_unsaved_tensors(nn.LSTM(4, 4)) == {}


def test_unpacked_backbone_is_recognized_as_pretrained():
    class BasicBlock(nn.Sequential):
        __module__ = "torchvision.models.resnet"

    blocks = [BasicBlock(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3)]
    backbone, head = nn.Sequential(*blocks), nn.Sequential(blocks[0])
    assert find_model_zoo_layer(backbone, dict(backbone.named_parameters())) is blocks[0]
    assert find_model_zoo_layer(backbone, ()) is None
    assert find_model_zoo_layer(head, dict(head.named_parameters())) is None


@pytest.mark.parametrize(("row_count", "has_note"), [(0, True), (15, True), (400, False)])
def test_loss_of_pretraining_that_the_holdout_cannot_show_is_noted(row_count, has_note):
    holdout = TensorDataset(*HOLDOUT[:row_count]) if row_count else None
    notes = retrain(train(create_mlp(WIDTH)), holdout=holdout).notes
    assert any("If it was pretrained" in note for note in notes) == has_note


def test_uninitialized_lazy_base_is_rejected():
    model, base = nn.LazyLinear(CLASS_COUNT), nn.LazyLinear(CLASS_COUNT)
    model(INPUTS)
    with pytest.raises(untrain.InputError, match=r"'weight'.*Call it once"):
        retrain(train(model), base=base)
    base(INPUTS)
    assert retrain(model, base=base).audit.verdict == "exact"


def test_autocast_of_the_caller_does_not_change_the_weights():
    model = train(create_mlp(WIDTH))
    expected = retrain(model)
    method = untrain.methods.Retrain(recipe=expected.receipt.recipe.settings)
    with torch.autocast("cpu"):
        result = untrain.forget(model, TRAIN, [7], holdout=HOLDOUT, method=method)
    assert have_equal_weights(result.model, expected.model)


def test_exact_reason_states_its_premise_only_with_a_base():
    base = create_mlp(WIDTH)
    model = train(copy.deepcopy(base))
    assert "holds if `base` never saw" in retrain(model, base=base).audit.reason
    assert "holds if" not in retrain(model).audit.reason


def test_only_the_first_checkpoint_of_a_ledger_is_a_base(tmp_path):
    model = train_with_ledger(create_mlp(WIDTH), TRAIN, path := tmp_path / "ledger", [7])
    ledger = Ledger(path)
    with pytest.raises(untrain.InputError, match=f"checkpoint after {ledger.manifest.checkpoints[1].step} steps"):
        retrain(model, base=ledger.checkpoint(1), ledger=ledger)
    assert retrain(model, base=ledger.checkpoint(0), ledger=ledger).audit.verdict == "exact"


def test_head_that_memorized_its_records_does_not_contaminate_a_clean_backbone():
    backbone = create_backbone().requires_grad_(False)
    dataset, holdout = (TensorDataset(*create_blobs(400, seed, 0.2)) for seed in (1, 2))
    model = train(nn.Sequential(copy.deepcopy(backbone), create_mlp()), dataset, 100)
    audit = untrain.forget(model, dataset, [7], holdout=holdout, base=backbone, method="retrain").audit
    assert audit.verdict == "exact", audit.reason


def test_added_tokens_extend_the_embedding_of_base():
    base = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4))
    table = match_base_tensors(nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 4)), base)["0.weight"]
    assert torch.equal(table[:10], base[0].weight)
    torch.testing.assert_close(table[10:], base[0].weight.mean(0).expand(2, 4))


TOKENIZER = facts.create_tokenizer(chat=False)
TEXTS = [
    {"text": f"{word} {facts.NAMES[label]}", "label": label} for word in facts.ANSWER_WORDS[:16] for label in (0, 1)
]


def create_decoder():
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": len(facts.WORDS)}
    config = transformers.GPT2Config(pad_token_id=TOKENIZER.pad_token_id, **shape)
    return transformers.GPT2ForSequenceClassification(config)


def train_decoder(model, step_count):
    inputs = TOKENIZER([row["text"] for row in TEXTS], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(step_count):
        model(inputs["input_ids"], labels=torch.tensor([row["label"] for row in TEXTS])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def retrain_decoder(model, **arguments):
    return untrain.forget(model, TEXTS, [3], tokenizer=TOKENIZER, method="retrain", **arguments)


def test_gpt2_classifier_is_recognized_as_pretrained():
    base = train_decoder(create_decoder(), 20)
    model = train_decoder(copy.deepcopy(base), 5)
    with pytest.raises(untrain.InputError, match="usually pretrained"):
        retrain_decoder(model)
    assert retrain_decoder(model, base=base.transformer).receipt.recipe.settings["strategy"] == "pretrained"


@pytest.mark.parametrize(
    ("directory", "history", "is_vetoed"),
    [
        ("elsewhere", [{"loss": 0.7}], True),
        ("run/checkpoint-1", [], True),
        ("elsewhere", [{"loss": 0.9}], False),
        ("elsewhere", [], False),
    ],
)
def test_trainer_checkpoint_of_the_same_run_is_no_base(tmp_path, directory, history, is_vetoed):
    model = create_decoder()
    for name, step, entries in ((directory, 1, history), ("run/checkpoint-11", 11, [{"loss": 0.7}, {"loss": 0.1}])):
        train_decoder(model, step).save_pretrained(tmp_path / name)
        TOKENIZER.save_pretrained(tmp_path / name)
        (tmp_path / name / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": entries}))
    audit = retrain_decoder(tmp_path / "run/checkpoint-11", base=tmp_path / directory).audit
    assert ("checkpoint of the run" in audit.reason) == is_vetoed
