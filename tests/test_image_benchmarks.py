"""The CIFAR benchmarks: their reader, the published definitions, and resuming from the cache directory."""

import numpy as np
import pytest
import torch
from benchmarks import amnesiac, resumable, salun
from benchmarks.cifar import read_image_datasets
from benchmarks.resnet import ResNet18
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import untrain
from untrain.utils.seeding import use_seed


def write_binary_file(path, labels, seed, coarse_label=None):
    """Write noise whose brightness depends on the label, and return the images."""
    images = np.random.default_rng(seed).integers(0, 128, (len(labels), 3, 32, 32)) + 40 * labels[:, None, None, None]
    prefix = b"" if coarse_label is None else bytes([coarse_label])
    rows = zip(labels.tolist(), images.astype(np.uint8), strict=True)
    path.write_bytes(b"".join(prefix + bytes([label]) + image.tobytes() for label, image in rows))
    return images


@pytest.mark.parametrize(
    ("names", "coarse_label"),
    [(["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"], None), (["train.bin", "test.bin"], 19)],
)
def test_binary_files_are_read_in_order_with_fine_labels(tmp_path, names, coarse_label):
    labels = np.array([2, 0, 3])
    images = [write_binary_file(tmp_path / name, labels, seed, coarse_label) for seed, name in enumerate(names)]
    train, test = read_image_datasets(tmp_path, test_record_count=2)
    assert np.allclose(train.tensors[0], np.concatenate(images[:-1]) / 255)
    assert np.allclose(test.tensors[0], images[-1][:2] / 255)
    assert (train.tensors[1].tolist(), test.tensors[1].tolist()) == ([2, 0, 3] * (len(names) - 1), [2, 0])
    with pytest.raises(SystemExit, match="Cannot select 7 images"):
        read_image_datasets(tmp_path, 7)
    with pytest.raises(SystemExit, match="Unpack the binary version"):
        read_image_datasets(tmp_path / "missing")


def test_full_size_has_the_published_parameter_counts_and_schedule():
    with torch.device("meta"):
        models = ResNet18(1000), ResNet18(10, has_small_stem=True)
    assert [sum(map(torch.numel, model.parameters())) for model in models] == [11_689_512, 11_173_962]
    assert salun.list_learning_rates(182) == pytest.approx([0.1] * 91 + [0.01] * 45 + [0.001] * 46)


def test_salun_metrics_follow_their_definitions():
    def create_split(*probabilities):
        values = torch.tensor(probabilities)
        return torch.stack([values, 1 - values], 1).log(), torch.zeros(len(values), dtype=torch.long)

    forget = create_split(*[0.99] * 6, *[0.55] * 3, 0.4)
    retain, test = create_split(*[0.99] * 99, 0.1), create_split(*[0.55] * 30, *[0.4] * 10)
    metrics = salun.compute_metrics(forget, retain, test)
    assert metrics == pytest.approx({"UA": 10, "RA": 99, "TA": 75, "MIA": 40})


def test_gap_of_the_published_rows_is_the_published_one():
    reference, method = (
        [dict(zip((*salun.METRICS, "seconds", "epochs", "verdict"), (*values, 1, "–"), strict=True))]
        for values in ((5.24, 100, 94.26, 12.88, 43.3), (2.85, 99.62, 93.93, 14.39, 2.7))
    )
    assert "| 14.39 | 1.15 | 1.0 | 3 (6.2%) |" in salun.format_row("salun", method, reference)


@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, torch.optim.SGD])
def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch, optimizer_type):
    dataset = TensorDataset(torch.linspace(-1, 1, 96).reshape(24, 4), torch.arange(24) % 3)
    options, train_epoch = {"momentum": 0.9} if optimizer_type is torch.optim.SGD else {}, resumable.train_epoch

    def train_model(directory, max_epoch_count):
        def train_limited_epoch(*arguments):
            if next(remaining_epochs, None) is None:
                raise TimeoutError
            train_epoch(*arguments)

        remaining_epochs = iter(range(max_epoch_count))
        monkeypatch.setattr(resumable, "train_epoch", train_limited_epoch)
        with use_seed(0):
            model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).to(resumable.DEVICE)
        optimizer, loader = optimizer_type(model.parameters(), **options), DataLoader(dataset, 8, shuffle=True)
        cache = resumable.BenchmarkCache(tmp_path / directory, {}, [dataset])
        cache.resume_training("model", model, optimizer, loader, [0.1, 0.1, 0.01], seed=0)
        return model.state_dict()

    expected = train_model("uninterrupted", 3)
    with pytest.raises(TimeoutError):
        train_model("interrupted", 2)
    for max_epoch_count in (1, 0):
        torch.testing.assert_close(train_model("interrupted", max_epoch_count), expected, rtol=0, atol=0)


def test_cache_measures_again_for_other_settings_data_or_source(tmp_path, monkeypatch):
    monkeypatch.setattr(untrain, "__file__", str(tmp_path / "__init__.py"))
    values = iter(range(10))

    def load_value(width=1, size=1, **options):
        cache = resumable.BenchmarkCache(tmp_path, {"width": width}, [TensorDataset(torch.ones(size))])
        return cache.load_or_measure("value", values.__next__, **options)

    assert [load_value(), load_value(), load_value(width=2), load_value(size=2)] == [0, 0, 1, 2]
    assert load_value(runs_untrain=False) == 3
    (tmp_path / "__init__.py").write_text("changed = True")
    assert [load_value(), load_value(runs_untrain=False)] == [4, 3]


@pytest.mark.parametrize(
    ("module", "arguments", "expected_text"),
    [
        (salun, "--width 2 --epochs 1 --trials 1 --records 40 --methods retrain", "| retrain: exact"),
        (amnesiac, "--epochs 1 --shadows 2 --inversion-steps 2", "Fraction of steps removed, and accuracy: 0.0%"),
    ],
)
def test_second_run_prints_the_same_results_without_training(
    tmp_path, monkeypatch, capsys, module, arguments, expected_text
):
    for seed, (name, count) in enumerate({"train.bin": 256, "test.bin": 40}.items()):
        write_binary_file(tmp_path / name, np.arange(count) % 4, seed, coarse_label=0)
    argv = [str(tmp_path), "-o", str(tmp_path / "cache"), *arguments.split()]
    with use_seed(0):
        module.main(argv)
    assert expected_text in (output := capsys.readouterr().out)
    monkeypatch.delattr(torch.Tensor, "backward")
    module.main(argv)
    assert capsys.readouterr().out == output
