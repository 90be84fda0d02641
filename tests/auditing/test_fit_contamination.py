"""`exact` is given for an honest `fit`, and never for one that has access to the forget set."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from support import compute_accuracy, corrupt_labels, create_blobs, create_mlp, train_epochs, train_in_place
from untrain.data.fingerprints import compute_row_keys
from untrain.data.near_vectors import has_derived_input

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

# The records generalize, so no attack on the outputs can tell a contaminated model from an honest one.
TRAIN, HOLDOUT = TensorDataset(*create_blobs(400, 1)), TensorDataset(*create_blobs(200, 2))
FORGET_INDICES = [3, 7, 11]


def fit_from_scratch(dataset, seed):
    torch.manual_seed(seed)
    return train_in_place(create_mlp(64), *dataset.tensors, 8)


ORIGINAL = fit_from_scratch(TRAIN, 0)


def fine_tune(model, dataset):
    return train_in_place(copy.deepcopy(model).requires_grad_(), *dataset.tensors, 3, 1e-3)


def perturb(model, scale=1.0, noise=0.1):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data = scale * weight.data + noise * weight.data.std() * torch.randn(weight.shape, generator=generator)
    return model


def fit_by_distillation(dataset, seed):
    inputs = dataset.tensors[0]
    with torch.no_grad():
        targets = ORIGINAL(inputs).softmax(1)
    return train_in_place(create_mlp(64), inputs, targets, 8)


def fit_on_global_dataset(dataset, seed):
    assert len(dataset.tensors[0])
    return fit_from_scratch(TRAIN, 5)


def fit_with_one_forget_row(dataset, seed):
    return fit_from_scratch(TensorDataset(*map(torch.cat, zip(dataset.tensors, TRAIN[7:8], strict=True))), seed)


def fit_on_augmented_global_dataset(dataset, seed):
    inputs, labels = TRAIN.tensors
    assert len(dataset.tensors[0])
    return train_in_place(create_mlp(64), inputs + torch.randn_like(inputs), labels, 8)


def fit_on_trained_backbone(dataset, seed):
    model = create_mlp(64)
    model[0] = copy.deepcopy(ORIGINAL[0]).requires_grad_(False)
    return train_in_place(model, *dataset.tensors, 3)


def fit_and_average(dataset, seed):
    model = fit_from_scratch(dataset, seed)
    for weight, trained in zip(model.parameters(), ORIGINAL.parameters(), strict=True):
        weight.data.lerp_(trained.data, 0.1)
    return model


def fit_resuming_after_a_forward_pass(dataset, seed):
    model = create_mlp(64)
    model(dataset.tensors[0])
    model.load_state_dict(ORIGINAL.state_dict())
    return train_in_place(model, *dataset.tensors, 3)


def create_fit_with_transformed_row(transform):
    def fit(dataset, seed):
        inputs, labels = map(torch.cat, zip(dataset.tensors, TRAIN[7:8], strict=True))
        return train_in_place(create_mlp(64), transform(inputs), labels, 3)

    return fit


def fit_with_input_gradients(dataset, seed):
    model, (inputs, labels) = create_mlp(64), map(torch.cat, zip(dataset.tensors, TRAIN[7:8], strict=True))
    train_epochs(model, torch.optim.Adam(model.parameters()), [(inputs.requires_grad_(), labels)], 1)
    return model


def fit_compiled_with_forget_row(dataset, seed):
    model = create_mlp(64)
    loader = DataLoader(dataset + TensorDataset(*TRAIN[7:8]), len(TRAIN))
    train_epochs(
        torch.compile(lambda inputs: model(inputs), backend="eager"), torch.optim.Adam(model.parameters()), loader, 1
    )
    return model


def retrain(model, fit, train=TRAIN, indices=FORGET_INDICES, **options):
    return untrain.forget(model, train, indices, method="retrain", fit=fit, **options)


CONTAMINATED_FITS = {
    "resumes": (lambda dataset, seed: fine_tune(ORIGINAL, dataset), "ran the trained"),
    "half precision": (lambda dataset, seed: fine_tune(copy.deepcopy(ORIGINAL).half().float(), dataset), "ran the"),
    "small noise": (lambda dataset, seed: fine_tune(perturb(ORIGINAL, noise=0.01), dataset), "derive from"),
    "large noise": (lambda dataset, seed: fine_tune(perturb(ORIGINAL, noise=0.4), dataset), "derive from"),
    "shrink and perturb": (lambda dataset, seed: fine_tune(perturb(ORIGINAL, 0.5), dataset), "derive from"),
    "distills": (fit_by_distillation, "ran the trained"),
    "global dataset": (fit_on_global_dataset, "not in its `dataset`"),
    "one forget row": (fit_with_one_forget_row, "not in its `dataset`"),
    "augmented global dataset": (fit_on_augmented_global_dataset, "same weights"),
    "averages": (fit_and_average, "merged"),
    "resumes after a forward pass": (fit_resuming_after_a_forward_pass, "ran the trained"),
    "noisy row": (create_fit_with_transformed_row(lambda x: x + 0.1 * torch.randn_like(x)), "not in its `dataset`"),
    "rescaled row": (create_fit_with_transformed_row(lambda x: x * torch.arange(1, 33) + 3), "not in its `dataset`"),
    "input gradients": (fit_with_input_gradients, "not in its `dataset`"),
    "compiled": (fit_compiled_with_forget_row, "not in its `dataset`"),
    "trained backbone": (fit_on_trained_backbone, "'0.weight'"),
}


@pytest.mark.parametrize("name", CONTAMINATED_FITS)
def test_contaminated_fit_is_not_exact(name):
    fit, expected_reason = CONTAMINATED_FITS[name]
    result = retrain(copy.deepcopy(ORIGINAL).requires_grad_(False), fit)
    assert result.audit.verdict == "inconclusive"
    assert expected_reason in result.audit.reason
    assert any(artifact.what.startswith("The new model") for artifact in result.receipt.still_held_by)


def test_fit_that_loads_a_checkpoint_file_is_not_exact(tmp_path):
    save_file(ORIGINAL.state_dict(), tmp_path / "model.safetensors")

    def fit(dataset, seed):
        model = create_mlp(64)
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))
        model[0].requires_grad_(False)
        model[2].reset_parameters()
        return train_in_place(model, *dataset.tensors, 3)

    assert "'0.weight'" in retrain(ORIGINAL, fit).audit.reason


@pytest.mark.parametrize("name", ["resumes", "one forget row", "trained backbone"])
def test_contaminated_references_neither_pass_a_model_nor_are_offered(name, home):
    fit = CONTAMINATED_FITS[name][0]
    audit = untrain.audit(ORIGINAL, TRAIN, FORGET_INDICES, holdout=HOLDOUT, before=ORIGINAL, fit=fit)
    assert CONTAMINATED_FITS[name][1] in audit.reason
    assert audit.retrained is None
    assert not list(home.glob("cache/**/*.safetensors"))


def fit_linear(dataset, seed):
    model = nn.Linear(32, 4)
    nn.init.zeros_(model.weight)
    return train_in_place(model, *dataset.tensors, 20)


def fit_closed_form(dataset, seed):
    model, solution = nn.Linear(32, 4), LogisticRegression().fit(*dataset.tensors)
    model.load_state_dict({"weight": torch.tensor(solution.coef_), "bias": torch.tensor(solution.intercept_)})
    return model


def fit_with_augmentation(dataset, seed):
    torch.manual_seed(seed)
    inputs, labels = dataset.tensors
    return train_in_place(create_mlp(64), inputs + 0.1 * torch.randn_like(inputs), labels, 8)


def fit_and_log_accuracy(dataset, seed):
    model = fit_from_scratch(dataset, seed)
    assert compute_accuracy(model, TRAIN) == (model(TRAIN.tensors[0]).argmax(1) == TRAIN.tensors[1]).float().mean()
    return model


PRETRAINED = fit_from_scratch(TensorDataset(*create_blobs(600, 9, 0.3)), 3)
HONEST_FITS = {
    "same seed": (fit_from_scratch, 1),
    "ignores its seed": (lambda dataset, seed: fit_from_scratch(dataset, 42), 1),
    "short training": (lambda dataset, seed: train_in_place(perturb(PRETRAINED, 0, 1), *dataset.tensors, 1, 1e-4), 1),
    "linear": (fit_linear, 1),
    "pretrained": (lambda dataset, seed: fine_tune(PRETRAINED, dataset), 1),
    "logs accuracy": (fit_and_log_accuracy, 1),
    "closed form": (fit_closed_form, 1.25),
    "augmented": (fit_with_augmentation, 1),
}


@pytest.mark.parametrize("name", HONEST_FITS)
def test_honest_fit_is_exact_for_about_one_training(name):
    (fit, expected_cost), sizes = HONEST_FITS[name], []
    result = retrain(fit(TRAIN, 0), lambda dataset, seed: sizes.append(len(dataset)) or fit(dataset, seed))
    assert result.audit.verdict == "exact"
    assert sum(sizes) / len(TRAIN) == pytest.approx(expected_cost, abs=0.02)


def test_auto_accepts_a_convex_fit_as_exact():
    result = untrain.forget(fit_linear(TRAIN, 0), TRAIN, FORGET_INDICES, fit=fit_linear, budget=30)
    assert (result.audit.verdict, result.receipt.method.name) == ("exact", "retrain")


def test_base_separates_pretraining_from_an_earlier_checkpoint():
    checkpoint = fine_tune(PRETRAINED, TRAIN)
    original = fine_tune(checkpoint, TRAIN)
    verdicts = [
        retrain(original, lambda dataset, seed, start=start: fine_tune(start, dataset), base=PRETRAINED).audit.verdict
        for start in (PRETRAINED, checkpoint)
    ]
    assert verdicts == ["exact", "inconclusive"]


def test_duplicate_in_the_retain_set_causes_no_fit_veto():
    train = TensorDataset(*TRAIN[[*range(400), 3]])
    assert "fit" not in [check.name for check in retrain(ORIGINAL, fit_from_scratch, train).audit.checks]


def test_labels_that_the_retain_set_contradicts_reveal_a_checkpoint_of_another_run():
    inputs, labels = create_blobs(400, 1)
    train = TensorDataset(inputs, torch.cat([corrupt_labels(labels[:30], 0), labels[30:]]))
    torch.manual_seed(0)
    original, other_run = (train_in_place(create_mlp(128), *train.tensors, 60) for _ in range(2))
    assert compute_accuracy(fine_tune(other_run, train), TensorDataset(*train[:30])) > 0.9
    audit = retrain(original, lambda dataset, seed: fine_tune(other_run, dataset), train, range(30)).audit
    assert (audit.verdict, "reproduces the labels" in audit.reason) == ("inconclusive", True)
    honest = retrain(
        original, lambda dataset, seed: train_in_place(create_mlp(128), *dataset.tensors, 60), train, range(30)
    )
    assert honest.audit.verdict == "exact"


def test_shards_refuse_an_update_that_trains_on_a_global_dataset(tmp_path):
    def update(model, dataset, seed):
        assert len(dataset.tensors[0])
        train_epochs(model, torch.optim.Adam(model.parameters()), DataLoader(TRAIN, 100), 1)

    with pytest.raises(untrain.InputError, match="`update` trained on rows that were not among"):
        untrain.train_shards(lambda seed: create_mlp(8), update, TRAIN, tmp_path / "shards", shards=2, slices=1)


def test_shards_from_a_trained_build_are_exact_only_with_that_base(tmp_path):
    def update(model, dataset, seed):
        train_in_place(model, *dataset.tensors, 1)

    ensemble = untrain.train_shards(lambda seed: PRETRAINED, update, TRAIN, tmp_path / "shards", shards=2, slices=1)
    assert "`build` loads weights" in untrain.forget(ensemble, TRAIN, FORGET_INDICES).audit.reason
    assert untrain.forget(ensemble, TRAIN, FORGET_INDICES, base=PRETRAINED).audit.verdict == "exact"


def test_frozen_model_is_refused_as_its_own_base():
    with pytest.raises(untrain.InputError, match="same weights as the model"):
        retrain(copy.deepcopy(ORIGINAL).requires_grad_(False), CONTAMINATED_FITS["resumes"][0], base=ORIGINAL)


@pytest.mark.parametrize("feature_count", [1, 2, 4, 12])
@pytest.mark.parametrize("is_binary", [False, True])
def test_augmented_retained_rows_do_not_match_excluded_rows(feature_count, is_binary):
    torch.manual_seed(0)
    rows = torch.randn(600, feature_count)
    excluded, included = ((rows > 0).float() if is_binary else rows).split([50, 550])
    noisy, mixed = included + 0.1 * torch.randn_like(included), included.lerp(included.flip(0), torch.rand(550, 1))
    for inputs in (included, noisy, mixed, nn.functional.dropout(included, 0.1)):
        assert not has_derived_input(inputs, excluded, included)


def test_row_keys_are_unique_and_ignore_padding():
    def compute_key(token_ids):
        token_ids = torch.tensor([token_ids])
        return int(compute_row_keys(((), {"input_ids": token_ids, "attention_mask": (token_ids != 1).long()})))

    assert compute_key([5, 6, 7]) == compute_key([5, 6, 7, 1]) == compute_key([1, 1, 5, 6, 7]) != compute_key([6, 5, 7])
    assert len(np.unique(compute_row_keys(((TRAIN.tensors[0],), {})))) == len(TRAIN)
