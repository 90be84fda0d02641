"""Every training method keeps the balance between classes that the original model was trained with."""

import copy
import functools

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from torch import nn
from torch.utils.data import DataLoader

import untrain
from imbalance import LONG_TAIL, RARE, compute_recall, create_dataset, create_network, create_request, train_classifier
from support import have_equal_weights
from untrain.data.dataset import Records
from untrain.methods import resolve_method
from untrain.models.classifier import Objective
from untrain.models.classifier_inspection import inspect_model
from untrain.tasks.classifier.task import create_classifier_job
from untrain.tasks.classifier.training import (
    create_audit_trainer,
    create_trainer_and_guard,
    iterate_relearned_models,
    train_proxy_model,
)
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.training.linear_probing import fit_linear_layer
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

TRAIN, HOLDOUT = create_dataset(3000, RARE, 1), create_dataset(2000, RARE, 2)
TEST = create_dataset(6000, (1, 1), 3)


@functools.cache
def get_original(training, **architecture):
    return train_classifier(TRAIN, training, **architecture)


def run_method(model, method="approximate", budget=None, train=TRAIN, ids=range(20), holdout=HOLDOUT, **arguments):
    """Return the job and the outcome of a method, without the audit."""
    job = create_classifier_job(create_request(model, train, ids, holdout, **arguments), budget, None)
    with use_seed(1):
        return job, resolve_method(method).run(job)


def assert_recall_kept(original, outcome, dataset=TEST, tolerance=0.06):
    assert not have_equal_weights(original, outcome.model.module)
    expected = compute_recall(original, dataset)
    assert compute_recall(outcome.model.module, dataset) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize("training", ["sampler", "weights", "focal", "shifted"])
def test_approximate_keeps_rare_class_recall_on_its_first_attempt(training, budget):
    original = get_original(training)
    job, outcome = run_method(original, budget=budget)
    assert compute_recall(original, TEST)[1] > 0.45
    assert_recall_kept(original, outcome, tolerance=0.08)
    assert len(outcome.details["attempts"]) == 1
    assert job.allowance >= 0


@pytest.mark.parametrize("training", ["sampler", "weights", "focal", "shifted"])
def test_retraining_keeps_rare_class_recall(training):
    outcome = run_method(get_original(training), "retrain")[1]
    assert outcome.retraining.shortfall is None
    assert_recall_kept(get_original(training), outcome, tolerance=0.08)


@pytest.mark.parametrize("method", ["finetune", "restart", "relabel", "neggrad+", "scrub", "salun"])
def test_other_methods_keep_rare_class_recall_within_budget(method):
    job, outcome = run_method(get_original("sampler"), method, 3)
    assert_recall_kept(get_original("sampler"), outcome)
    assert job.allowance >= 0


@pytest.mark.parametrize("method", ["amnesiac", "rewind"])
def test_ledger_methods_keep_rare_class_recall(method, tmp_path):
    torch.manual_seed(0)
    model, criterion = create_network(2), nn.CrossEntropyLoss(torch.tensor([1.0, 24.0]))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    loader = DataLoader(TRAIN, 100, shuffle=True)
    with untrain.record(model, optimizer, loader, tmp_path / "ledger", watch=[0, 1]) as run:
        for _ in range(4):
            for inputs, labels in run.loader:
                optimizer.zero_grad()
                criterion(model(inputs), labels).backward()
                optimizer.step()
    result = untrain.forget(model, TRAIN, [0, 1], holdout=HOLDOUT, method=method, ledger=tmp_path / "ledger", budget=3)
    assert compute_recall(result.model, TEST) == pytest.approx(compute_recall(model, TEST), abs=0.06)
    assert not result.damage.damaged


@pytest.mark.parametrize("architecture", [{"output_count": 1}, {"bias": False}])
@pytest.mark.parametrize("method", ["approximate", "retrain"])
def test_single_logit_and_bias_free_heads_keep_rare_class_recall(architecture, method):
    original = get_original("weights", **architecture)
    assert_recall_kept(original, run_method(original, method)[1])


@pytest.mark.parametrize("holdout", [None, create_dataset(100, RARE, 4), create_dataset(600, (1, 1), 4)])
@pytest.mark.parametrize("method", ["approximate", "retrain"])
def test_balance_is_kept_with_a_missing_small_or_balanced_holdout(holdout, method):
    assert_recall_kept(get_original("weights"), run_method(get_original("weights"), method, holdout=holdout)[1])


@pytest.mark.parametrize("method", ["approximate", "retrain"])
def test_long_tailed_classes_keep_their_recall(method):
    train, holdout = create_dataset(3000, LONG_TAIL, 1), create_dataset(2000, LONG_TAIL, 2)
    original = train_classifier(train, "sampler", epochs=10)
    outcome = run_method(original, method, train=train, holdout=holdout)[1]
    assert_recall_kept(original, outcome, create_dataset(6000, (1,) * len(LONG_TAIL), 3), 0.1)


def test_new_output_layer_on_a_base_keeps_rare_class_recall():
    original = get_original("weights")
    base = copy.deepcopy(original[:2])
    base[0].weight.data *= 0.9
    outcome = run_method(original, "retrain", base=base.state_dict())[1]
    assert_recall_kept(original, outcome)


def create_bayes_classifier(weight):
    """Return the optimal classifier for `RARE` under the class weights (1, `weight`)."""
    model = nn.Sequential(nn.Linear(8, 1))
    nn.init.constant_(model[0].weight, 0.7)
    nn.init.constant_(model[0].bias, -8 * 0.7**2 / 2 + np.log(weight * RARE[1] / RARE[0]))
    return model


@pytest.mark.parametrize(("weight", "temperature"), [(4, 1), (24, 1), (24, 0.4), (24, 3)])
def test_estimated_offsets_equal_the_log_class_weights_at_any_temperature(weight, temperature):
    model = create_bayes_classifier(weight)
    for parameter in model.parameters():
        parameter.data /= temperature
    trainer, _ = create_trainer_and_guard(create_request(model, TRAIN, [0], create_dataset(8000, RARE, 5)), None)
    assert float(trainer.objective.logit_offsets.diff()) == pytest.approx(np.log(weight), abs=0.25)


@pytest.mark.parametrize("rare_fraction_removed", [0.01, 0.9])
def test_unweighted_model_gets_unweighted_loss(rare_fraction_removed):
    rare = np.flatnonzero(TRAIN.tensors[1])
    ids = rare[: int(rare_fraction_removed * len(rare))]
    trainer, _ = create_trainer_and_guard(create_request(create_bayes_classifier(1), TRAIN, ids, HOLDOUT), None)
    assert trainer.objective.is_unweighted


def test_forgotten_label_flips_are_not_mistaken_for_class_weights():
    train, holdout = create_dataset(3000, (1, 1), 1), create_dataset(2000, (1, 1), 2)
    ids = np.flatnonzero(train.tensors[1] == 0)[:600]
    train.tensors[1][ids] = 1
    original = train_classifier(train, "plain")
    job, outcome = run_method(original, train=train, ids=ids, holdout=holdout)
    assert len(outcome.details["attempts"]) == 1
    assert job.trainer.objective.is_unweighted
    assert compute_recall(outcome.model.module, TEST)[0] > compute_recall(original, TEST)[0] + 0.1


def test_forgotten_inputs_do_not_affect_the_result():
    changed = copy.deepcopy(TRAIN)
    changed.tensors[0][:20] += 5
    first, second = (run_method(get_original("weights"), "finetune", 1, train)[1] for train in (TRAIN, changed))
    assert have_equal_weights(first.model.module, second.model.module)


def test_relearned_and_proxy_models_keep_rare_class_recall():
    request = create_request(get_original("weights"), TRAIN, range(20), HOLDOUT)
    model = request.model
    with use_seed(0):
        trainer = create_audit_trainer(request, model, model, model.predict_logits(request.holdout))
        trained = (
            next(iterate_relearned_models(model, trainer, request.retain_indices)),
            train_proxy_model(model, trainer, request.initializer, request.retain_indices),
        )
    for candidate in trained:
        assert compute_recall(candidate.module, TEST) == pytest.approx(compute_recall(model.module, TEST), abs=0.1)


def test_output_layer_with_offsets_matches_weighted_logistic_regression():
    module = nn.Sequential(nn.Linear(8, 2))
    records = Records(TRAIN, "data", untrain.Schema(), module.forward)
    model = inspect_model(module, records, "model")
    fit_linear_layer(model.module[0], *TRAIN.tensors, Objective(torch.tensor([1.0, 24.0]).log()))
    regression = LogisticRegression(class_weight={0: 1, 1: 24}).fit(*(tensor.numpy() for tensor in TRAIN.tensors))
    expected = recall_score(TEST.tensors[1], regression.predict(TEST.tensors[0].numpy()), average=None)
    assert compute_recall(model.module, TEST) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"class_weights": [1, 24]},
        {"class_weights": torch.tensor([1.0, 24.0], requires_grad=True)},
        {"class_weights": {"1": 24.0}},
        {"class_weights": "balanced"},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 24.0], dtype=torch.float64))},
        {"loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor([24.0]))},
        {
            "loss": lambda logits, labels: (
                nn.functional.cross_entropy(logits, labels, reduction="none") * (1 + 23 * labels)
            )
        },
    ],
)
def test_explicit_loss_overrides_the_originals_balance(options):
    outcome = run_method(get_original("plain"), "restart", 4, **options)[1]
    assert compute_recall(get_original("plain"), TEST)[1] < 0.35
    assert_recall_kept(get_original("weights"), outcome, tolerance=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": [1, 2, 3]}, "has 2 classes"),
        ({"class_weights": [1, -1]}, "non-negative"),
        ({"class_weights": [0, 0]}, "positive one"),
        ({"class_weights": [1, float("nan")]}, "finite"),
        ({"class_weights": ["a", "b"]}, "not numeric"),
        ({"class_weights": "auto"}, "balanced"),
        ({"class_weights": {2: 1}}, "from 0 to 1"),
        ({"class_weights": {1: 2, "1": 3}}, "repeat a class"),
        ({"loss": nn.CrossEntropyLoss}, "not a function"),
        ({"loss": nn.CrossEntropyLoss(torch.ones(3))}, "cannot be used"),
        ({"loss": nn.BCELoss()}, "not of probabilities"),
        ({"loss": lambda logits, labels: 1.0}, "instead of a tensor"),
        ({"loss": lambda logits, labels: logits.sum()}, "does not raise"),
        ({"loss": nn.CrossEntropyLoss(), "class_weights": "balanced"}, "only one"),
    ],
)
def test_invalid_loss_options_are_rejected(options, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.forget(get_original("plain"), TRAIN, [0], holdout=HOLDOUT, options=untrain.Options(**options))


@pytest.mark.parametrize("options", [{"class_weights": "balanced"}, {"loss": nn.CrossEntropyLoss()}])
def test_loss_options_are_rejected_for_a_language_model(options):
    with pytest.raises(untrain.InputError, match="is for classifiers"):
        RequestConfig.from_arguments(TaskKind.CAUSAL_LM, options=untrain.Options(**options))
