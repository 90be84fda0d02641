"""Attacks on a class that was removed entirely: its recall, a linear probe, and model inversion.

Inversion (Fredrikson et al., 2015) follows Graves, Nagisetty and Ganesh (2021). A reconstruction's similarity is its
correlation with the class mean minus the dataset mean, so that this score does not depend on the model.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from untrain.attacks.membership import Measurement
from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import iterate_leaves, map_tensors
from untrain.models.classifier import Classifier, enable_eval_gradients, extract_features
from untrain.results import Estimate
from untrain.stats.differences import compute_rate_difference
from untrain.stats.intervals import Floats, estimate_proportion
from untrain.utils.progress import track_progress

PROBE_RECORD_COUNT = 2000
RIDGE = 0.1  # of the mean variance of a feature


def measure_recall(hits: Floats, references: list[Floats]) -> Measurement:
    """Without `references` the control is 0, since a model does not predict a class that it was not trained on."""
    n, control = len(hits), Estimate(0.0, 0.0, 0.0, len(hits))
    if references:
        control = estimate_proportion(float(np.mean(references, axis=0).sum()), n)
    gap = compute_rate_difference(hits, np.array(references) if references else 0.0)
    return Measurement(estimate_proportion(float(hits.sum()), n), control, gap, gap)


def sample_balanced_indices(train: Records, indices: RecordIndices) -> RecordIndices:
    """Return about `PROBE_RECORD_COUNT` of `indices`, equally many of each class. It uses the global generator."""
    labels = train.labels[indices]
    classes = np.unique(labels)
    class_size = max(5, PROBE_RECORD_COUNT // len(classes))
    return np.concatenate([np.random.permutation(indices[labels == label])[:class_size] for label in classes])


def fit_ridge_head(
    features: Tensor, labels: Tensor, class_count: int, ridge: float = RIDGE
) -> Callable[[Tensor], Tensor]:
    """Regress one-hot `labels` on `features`. Return the function from features to scores of shape [rows, classes]."""
    weights = (1 / labels.bincount()[labels].double())[:, None]  # [sample, 1]: the classes have equal weight
    weights /= weights.sum()
    mean = (weights * features).sum(0)
    x = features - mean  # [sample, features]
    covariance = x.T @ (weights * x)
    penalty = ridge * covariance.diagonal().mean().clamp_min(1e-12) * torch.eye(len(covariance))
    targets = torch.nn.functional.one_hot(labels, class_count).double()
    head = torch.linalg.solve(covariance + penalty, x.T @ (weights * targets))  # [features, classes]
    return lambda rows: (rows - mean) @ head + (weights * targets).sum(0)


class LinearProbe:
    """A new linear head on the frozen features, fitted by ridge regression to a class-balanced sample.

    It detects a class whose logit was suppressed while the features still encode it. It uses the global generator.
    """

    def __init__(self, train: Records, indices: RecordIndices, holdout: Records, test_rows: RecordIndices) -> None:
        self._train, self._holdout, self._test_indices = train, holdout, test_rows
        self._train_indices = sample_balanced_indices(train, indices)

    def predict_labels(self, model: Classifier) -> RecordIndices | None:
        """Return the probe's labels for the test rows, or None if the model has no feature layer."""
        train_features = extract_features(model, self._train, self._train_indices)
        test_features = extract_features(model, self._holdout, self._test_indices)
        if train_features is None or test_features is None:
            return None
        labels = torch.from_numpy(self._train.labels[self._train_indices])
        return np.asarray(fit_ridge_head(train_features, labels, model.class_count)(test_features).argmax(1))


RESTART_COUNT, MAX_INVERSION_STEPS = 12, 1000
INITIAL_NOISE_STD, TOTAL_STEP_LENGTH = 0.02, 4.0  # in standard deviations of the inputs
SHARPEN_INTERVAL = 500
CLASS_SAMPLE_SIZE, DATASET_SAMPLE_SIZE = 256, 1024
MAX_IMAGE_SIZE = 128


def get_inversion_skip_reason(records: Records) -> str | None:
    """Return why gradient ascent cannot reconstruct these inputs, or None if it can."""
    inputs = list(iterate_leaves(records.batch(np.zeros(1, np.int64)).inputs))
    if not all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in inputs):
        return "The inputs are integers, such as token ids, which have no gradient."
    if len(inputs) > 1 or inputs[0].is_sparse or len(np.unique(records.lengths)) > 1:
        return "Inversion requires a single dense input of a fixed size."
    return None


def _blur_images(images: Tensor) -> Tensor:
    planes = nn.functional.pad(images.reshape(-1, 1, *images.shape[-2:]), (1, 1, 1, 1), mode="replicate")
    taps = images.new_tensor([0.25, 0.5, 0.25])
    return nn.functional.conv2d(planes, (taps * taps[:, None])[None, None]).view_as(images)


def _sharpen_images(images: Tensor) -> Tensor:
    """Denoise the images, then apply an unsharp mask."""
    smooth = _blur_images(images)
    return 2 * smooth - _blur_images(smooth)


@dataclass(frozen=True)
class Reconstruction:
    inputs: Tensor  # [restarts, *a record's shape]
    similarities: Floats  # [restarts]


class InversionAttack:
    """Reconstructs the class `label`. All models start from the same noise, drawn from the global generator."""

    def __init__(self, records: Records, indices: RecordIndices, label: int, steps: int) -> None:
        def sample_inputs(candidates: RecordIndices, max_count: int) -> Tensor:
            batch = records.batch(np.random.permutation(candidates)[:max_count])
            inputs: Tensor = next(iter(iterate_leaves(batch.inputs)))
            return inputs.float().cpu()

        class_inputs = sample_inputs(indices[records.labels[indices] == label], CLASS_SAMPLE_SIZE)
        all_inputs = sample_inputs(indices, DATASET_SAMPLE_SIZE)
        self._input_template, self._label, self._steps = records.batch(indices[:1]).inputs, label, steps
        self._is_image = all_inputs.ndim > 2 and min(all_inputs.shape[-2:]) >= 8
        self._dataset_mean = all_inputs.mean(0)
        self._class_direction = class_inputs.mean(0) - self._dataset_mean
        # An image has one range and scale; each column of a table has its own.
        columns = all_inputs.reshape(-1, 1) if self._is_image else all_inputs
        self._low, self._high, self._scale = columns.amin(0), columns.amax(0), columns.std(0).clamp_min(1e-6)
        # Steps are scaled by each pixel's standard deviation, or they would concentrate on the empty borders.
        std = all_inputs.std(0)
        relative_std = std / std.square().mean().sqrt().clamp_min(1e-6) if self._is_image else 1
        self._step_scale = self._scale * relative_std
        self._background = columns.median(0).values.expand_as(self._dataset_mean)
        noise = torch.randn(RESTART_COUNT, *self._dataset_mean.shape)
        self._initial_inputs = self._background + INITIAL_NOISE_STD * self._scale * noise

    def reconstruct_class(self, model: Classifier) -> Reconstruction | None:
        """Return None if the logits have no gradient with respect to the input."""
        try:
            return self._run_gradient_ascent(model)
        except (RuntimeError, IndexError):  # for example, if it converts the input to NumPy or uses it as an index
            return None

    def _run_gradient_ascent(self, model: Classifier) -> Reconstruction | None:
        x, low, high, scale = (
            tensor.to(model.device) for tensor in (self._initial_inputs, self._low, self._high, self._step_scale)
        )
        labels = torch.full((RESTART_COUNT,), self._label, device=model.device)
        with model.use_fastest_precision(), enable_eval_gradients(model):
            for step in track_progress(range(self._steps), "Inverting a class", self._steps):
                x = x.detach().requires_grad_()
                logits = model.logits(map_tensors(lambda _, x=x: x.clone(), self._input_template))
                # The margin's gradient is parallel to that of the class's loss, and does not saturate.
                other_logits = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
                margin = (logits[:, self._label] - other_logits).sum()
                gradient = torch.autograd.grad(margin, x, allow_unused=True)[0] if margin.requires_grad else None
                if gradient is None:
                    return None
                direction = gradient.nan_to_num() * scale
                norm = direction.square().mean(tuple(range(1, x.ndim)), keepdim=True).sqrt().clamp_min(1e-20)
                x = x.detach() + TOTAL_STEP_LENGTH / self._steps * scale * direction / norm
                if self._is_image and (self._steps - 1 - step) % SHARPEN_INTERVAL == 0:
                    x = _sharpen_images(x)
                x = x.clamp(low, high)
        return Reconstruction(x.cpu(), self._compute_similarities(x.cpu()))

    def _compute_similarities(self, inputs: Tensor) -> Floats:
        def normalize(values: Tensor) -> Tensor:
            values = (values / self._scale).flatten(1).double()
            return values - values.mean(1, keepdim=True) if self._is_image else values

        actual, expected = normalize(inputs - self._background), normalize(self._class_direction[None])
        return nn.functional.cosine_similarity(actual, expected).numpy()

    def render_png(self, reconstruction: Reconstruction) -> bytes | None:
        """Return the mean of the restarts as a PNG file, or None unless the inputs are images."""
        mean = reconstruction.inputs.mean(0)
        if not self._is_image or mean.ndim > 3:
            return None
        mean = mean if mean.ndim == 2 else mean.permute(1, 2, 0) if len(mean) == 3 else mean.mean(0)
        pixels = 255 * (mean - mean.min()) / (mean.max() - mean.min()).clamp_min(1e-12)
        image, file = Image.fromarray(pixels.round().byte().numpy()), io.BytesIO()
        image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        image.save(file, "PNG")
        return file.getvalue()
