"""The models of a classifier's audit, each trained and scored once."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from untrain.attacks.calibration import MarginSignals, SplitLogits
from untrain.attacks.likelihood_ratio import ShadowOutputs
from untrain.auditing.base import AuditContext, Split, is_forward_only
from untrain.auditing.classifier.input_shift import measure_input_shift
from untrain.auditing.classifier.reference_models import ReferenceModels, load_or_train_shadows
from untrain.auditing.decision import ControlValidity, ExactTraining
from untrain.auditing.seeds import derive_positive_control_seed, derive_reference_seed
from untrain.auditing.tensor_accounting import TensorAccounting
from untrain.data.dataset import RecordIndices, Records
from untrain.data.fingerprints import map_tensors
from untrain.models.classifier import Classifier, copy_module
from untrain.models.logit_cache import LogitCache
from untrain.models.tensor_sources import collect_tensors
from untrain.models.weight_similarity import MIN_STRUCTURE, compute_structure, extract_blocks, swap_copies
from untrain.models.weights import StateDict, compute_weight_similarity, compute_weights_digest, get_tensor_state
from untrain.stats.intervals import Floats
from untrain.tasks.checkpoint import restore_or_train
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.tasks.classifier.tensor_inventory import TensorInventory
from untrain.tasks.classifier.training import create_audit_trainer, iterate_relearned_models, train_proxy_model
from untrain.training.classifier import ClassifierTrainer
from untrain.training.retraining.base import Retraining
from untrain.training.user_fit import CONTAMINATION, Evidence

COLLAPSE_ACCURACY_DROP = 0.10
MIN_PROXY_SKILL, MIN_PROXY_REFERENCE_SKILL = 0.5, 0.9  # fractions of the original's accuracy above chance
WARM_START_COSINE = 0.9
WEAK_PROXY_REASON = "The proxy model, briefly trained on the retain set, learned too little to be a control."


@dataclass(frozen=True, eq=False)
class ClassifierScorer:
    """A classifier with cached outputs."""

    model: Classifier
    request: ClassifierRequest
    logit_cache: LogitCache | None = None
    _signals: dict[bytes, MarginSignals] = field(default_factory=dict, init=False)

    @property
    def module(self) -> nn.Module:
        return self.model.module

    @cached_property
    def weights_digest(self) -> str:
        return compute_weights_digest(get_tensor_state(self.module))

    def _predict_logits(self, records: Records, indices: RecordIndices) -> Tensor:
        if self.logit_cache is None:
            return self.model.predict_logits(records, indices)
        return self.logit_cache.predict_logits(self.model, records, indices)

    @cached_property
    def forget_logits(self) -> Tensor:
        return self.model.predict_logits(self.request.train, self.request.forget_indices)

    @cached_property
    def holdout_logits(self) -> Tensor:
        holdout = self.request.holdout
        return (
            torch.empty(0, self.model.class_count)
            if holdout is None
            else self._predict_logits(holdout, np.arange(len(holdout)))
        )

    def get_signals(self, rows: RecordIndices) -> MarginSignals:
        """Return the margins of the forget set's `rows` and of the holdout set, which must exist."""
        request, key = self.request, rows.tobytes()
        assert request.holdout is not None
        if key not in self._signals:
            logits = SplitLogits(self.forget_logits[rows], self.holdout_logits)
            labels = request.train.labels[request.forget_indices[rows]]
            self._signals[key] = MarginSignals.from_logits(logits, labels, request.holdout.labels)
        return self._signals[key]

    @cached_property
    def predictions(self) -> RecordIndices:
        """The predicted labels of `request.utility_rows`."""
        records, indices = self.request.utility_rows
        is_holdout = records is self.request.holdout
        logits = self.holdout_logits[indices] if is_holdout else self._predict_logits(records, indices)
        return logits.argmax(1).numpy()

    @cached_property
    def accuracy(self) -> float:
        records, indices = self.request.utility_rows
        return float(np.mean(self.predictions == records.labels[indices]))

    @cached_property
    def balanced_skill(self) -> float:
        """Balanced accuracy minus that of a constant prediction."""
        records, indices = self.request.utility_rows
        labels = records.labels[indices]
        recalls = [np.mean(self.predictions[labels == label] == label) for label in np.unique(labels)]
        return float(np.mean(recalls) - 1 / len(recalls))


@dataclass(frozen=True)
class _CopyingDataset(Dataset[Any]):
    """Clones the tensors of each record, so that a custom check cannot modify the caller's data."""

    dataset: Any

    def __getitem__(self, index: Any) -> Any:
        return map_tensors(torch.clone, self.dataset[index])


class ClassifierAuditContext(AuditContext[ClassifierScorer]):
    """`seed` overrides the request's."""

    def __init__(
        self,
        request: ClassifierRequest,
        model: Classifier,
        original: Classifier | None,
        *,
        is_retrained: bool,
        retraining: Retraining | None = None,
        seed: int | None = None,
    ) -> None:
        # Logits from other batches differ in the last bits, and a longer audit must give the same ones when resumed.
        cache = request.logit_cache if is_forward_only(request.settings.options, is_exact=is_retrained) else None
        original_scorer = None if original is None else ClassifierScorer(original, request, cache)
        scorer = ClassifierScorer(model, request, cache)
        super().__init__(request.split, scorer, original_scorer, is_retrained=is_retrained, retraining=retraining)
        self.request = request
        self.seed = self.seed if seed is None else seed
        self.forget_labels = request.train.labels[request.forget_indices]
        self.membership_rows = np.flatnonzero(~np.isin(self.forget_labels, request.removed_classes))
        self.training_indices = np.union1d(request.retain_indices, request.forget_indices)
        self.ignores_seed = False  # set with `reference_models`

    def _select_records(self, split: Split) -> tuple[Records, RecordIndices]:
        if split == "holdout" and self.request.holdout is not None:
            return self.request.holdout, np.arange(len(self.request.holdout))
        return self.request.train, self.request.forget_indices if split == "forget" else np.empty(0, np.int64)

    def copy_module(self, model: ClassifierScorer) -> nn.Module:
        return copy_module(model.module).eval()

    def read_records(self, split: Split) -> Subset[Any]:
        records, indices = self._select_records(split)
        return Subset(_CopyingDataset(records.dataset), indices.tolist())

    def compute_losses(self, module: nn.Module, split: Split) -> Floats:
        records, indices = self._select_records(split)
        if len(indices) == 0:
            return np.empty(0)
        logits = self.unlearned.model.with_module(module).predict_logits(records, indices).double()
        return nn.functional.cross_entropy(logits, torch.from_numpy(records.labels[indices]), reduction="none").numpy()

    @cached_property
    def reference_models(self) -> list[ClassifierScorer]:
        if self.request.fit is None or self.request.holdout is None or self.is_forward_only:
            return []
        with self.use_seed_stream("reference models"):
            references = ReferenceModels(self.request)
        if self.request.fit.evidence & CONTAMINATION:  # they would hide a leak; `check_fit` reports why
            return []
        self.notes += references.notes
        self.ignores_seed = references.ignores_seed
        return [ClassifierScorer(model, self.request) for model in references.models]

    @cached_property
    def positive_control(self) -> ClassifierScorer | None:
        if self.original or self.request.fit is None or not self.reference_models:
            return self.original
        self.notes.append("`before` was not given, so `fit` trained a model with the forget set to test for power.")
        with self.use_seed_stream("positive control"):
            model = self.request.fit(self.training_indices, derive_positive_control_seed(self.seed))
        return ClassifierScorer(model, self.request)

    @cached_property
    def shadow_outputs(self) -> tuple[ShadowOutputs, RecordIndices] | None:
        is_needed = self.request.settings.options.shadows and len(self.membership_rows) and self.reference_models
        return load_or_train_shadows(self.request, self.notes) if is_needed else None

    @cached_property
    def fit_evidence(self) -> set[Evidence]:
        """What was observed in all runs of `fit`, including those that no check has requested yet."""
        _ = self.reference_models, self.positive_control, self.shadow_outputs
        return self.request.fit.evidence if self.request.fit else set()

    @property
    def exact_training(self) -> ExactTraining | None:
        """The audited model may equal one reference model. If it equals several, `fit` may simply return it."""
        if self.is_retrained:
            return super().exact_training
        digests = [model.weights_digest for model in self.reference_models]
        return ExactTraining.FIT if digests and digests.count(self.unlearned.weights_digest) == 1 else None

    @property
    def fit_seed(self) -> int | None:
        """The seed with which `fit` trained `fitted_model`, or None if `fit` trained no such model."""
        if self.fitted_model is None or self.exact_training is ExactTraining.SHARDS:
            return None
        return self.seed if self.is_retrained else derive_reference_seed(self.seed, 0)

    @property
    def has_base(self) -> bool:
        return bool(self.request.initializer.base)

    def create_accounting(self, model: ClassifierScorer) -> TensorAccounting:
        """Without the original model, an approximate result stands in for it."""
        original = self.original or (None if self.is_exact else self.unlearned)
        original_tensors = collect_tensors(original.module) if original else {}
        base = self.request.initializer.base
        return TensorAccounting(model.module, collect_tensors(model.module), original_tensors, base)

    def find_external_tensors(self, tensors: StateDict) -> list[str]:
        """The shards that did not hold the forget set are the original's, which their checkpoints' names attest."""
        request, seed = self.request, self.fit_seed
        if request.fit is None or seed is None:
            return []
        return request.fit.find_external_tensors(tensors, request.retain_indices, seed)

    @cached_property
    def input_shift_score(self) -> float:
        return measure_input_shift(self.request)

    @cached_property
    def inventory(self) -> TensorInventory:
        return TensorInventory(self.unlearned.model, self.request)

    @cached_property
    def weight_copy_models(self) -> dict[str, ClassifierScorer]:
        """The audited model run with each second copy of its weights, such as an EMA teacher, by the copy's name."""
        models = {}
        for copies in self.inventory.weight_copies:
            module = copy_module(self.unlearned.module)
            swap_copies(module, copies)
            model = ClassifierScorer(self.unlearned.model.with_module(module), self.request)
            if model.weights_digest != self.unlearned.weights_digest:
                models[os.path.commonprefix(list(copies)).rpartition(".")[0] or min(copies)] = model  # noqa: RUF071
        return models

    @cached_property
    def shared_tensors(self) -> list[str]:
        """The frozen matrices that a proxy model would inherit, and that may hold the forget set. Noise is exempt."""
        parameters = dict(self._trainable_model.module.named_parameters(remove_duplicate=False))
        inventory, paired = self.inventory, {name for copies in self.inventory.weight_copies for name in copies}
        names = [
            name for name in inventory.unexplained_names if name not in parameters or not parameters[name].requires_grad
        ]
        blocks = extract_blocks({name: inventory.tensors[name].squeeze() for name in names if name not in paired})
        return [
            name
            for name, block in blocks.items()
            if name not in inventory.unused_names and (name in parameters or compute_structure(block) > MIN_STRUCTURE)
        ]

    @cached_property
    def warm_started_model(self) -> ClassifierScorer | None:
        """A model from `fit` whose weights are as close to the original's as after a warm start."""
        original, retrained = self.original or self.unlearned, self.fitted_model
        if self.request.fit is None or retrained is None or retrained is original:
            return None
        return retrained if compute_weight_similarity(retrained.module, original.module) >= WARM_START_COSINE else None

    @property
    def collapse_reason(self) -> str | None:
        original = self.positive_control
        if original is None or original.accuracy - self.unlearned.accuracy <= COLLAPSE_ACCURACY_DROP:
            return None
        return f"Accuracy fell from {original.accuracy:.1%} to {self.unlearned.accuracy:.1%}."

    @property
    def reference_validity(self) -> ControlValidity:
        if self.reference_models and self.ignores_seed:
            # Reference models that share their initial weights underestimate the variance across training runs.
            return ControlValidity(bias_interval=(-0.35, 0.35), remedy="Make `fit` use its `seed` argument.")
        return ControlValidity()

    @property
    def weak_control_validity(self) -> ControlValidity | None:
        return None if self.control_models else ControlValidity(invalid_reason=WEAK_PROXY_REASON)

    @cached_property
    def _trainer(self) -> ClassifierTrainer:
        original = self.original or self.unlearned
        return create_audit_trainer(self.request, self._trainable_model, original.model, original.holdout_logits)

    @cached_property
    def _trainable_model(self) -> Classifier:
        """An attacker can fine-tune even a model that is entirely frozen for inference."""
        model = self.unlearned.model.trainable_copy()
        if not model.trainable():
            for weight in model.module.parameters():
                weight.requires_grad_(weight.is_floating_point())
        return model

    def _restore_or_train(self, name: str, train: Callable[[], Classifier | None]) -> ClassifierScorer | None:
        """Run `train` in the seed stream `name`, unless an interrupted audit has already stored its model."""
        template = self._trainable_model

        def train_module() -> nn.Module | None:
            return None if (model := train()) is None else model.module

        with self.use_seed_stream(name):
            module = restore_or_train(name, train_module, lambda: template.trainable_copy().module)
        return None if module is None else ClassifierScorer(template.with_module(module), self.request)

    @cached_property
    def relearned_model(self) -> ClassifierScorer | None:
        """The audited model after fine-tuning on the retain set, or None if every learning rate collapses it."""
        max_drop = COLLAPSE_ACCURACY_DROP / 2

        def train() -> Classifier | None:
            for model in iterate_relearned_models(self._trainable_model, self._trainer, self.request.retain_indices):
                if self.unlearned.accuracy - ClassifierScorer(model, self.request).accuracy <= max_drop:
                    return model
            return None

        return self._restore_or_train("relearned model", train)

    def _train_proxy_model(self, index: int, length: int) -> ClassifierScorer | None:
        request, template = self.request, self._trainable_model
        return self._restore_or_train(
            f"proxy model {index}",
            lambda: train_proxy_model(template, self._trainer, request.initializer, request.retain_indices, length),
        )

    def _has_relative_skill(self, proxy: ClassifierScorer | None, fraction: float) -> bool:
        """Return whether `proxy` reaches `fraction` of the original model's accuracy above chance."""
        chance, original = self.request.majority_class_accuracy, self.positive_control or self.unlearned
        if proxy is None:
            return False
        if original.accuracy <= chance:  # as after training with class weights
            return proxy.balanced_skill >= fraction * original.balanced_skill
        return proxy.accuracy - chance >= fraction * (original.accuracy - chance)

    @cached_property
    def proxy_model(self) -> ClassifierScorer | None:
        """None if it is below MIN_PROXY_SKILL, since it would then not detect an atypical forget set."""
        proxy = self._train_proxy_model(0, length=1) if self.allows_proxy_model else None
        return proxy if self._has_relative_skill(proxy, MIN_PROXY_SKILL) else None

    @cached_property
    def proxy_references(self) -> list[ClassifierScorer]:
        """Substitutes for reference models. Their lengths differ, so that drift with training widens the intervals."""
        if self.shared_tensors or self.proxy_model is None:
            return []
        longer = self._train_proxy_model(1, length=2)
        if not self._has_relative_skill(longer, MIN_PROXY_REFERENCE_SKILL):
            return []
        proxies = [self.proxy_model, longer, self._train_proxy_model(2, length=1), self._train_proxy_model(3, length=2)]
        return [proxy for proxy in proxies if proxy] if all(proxies) else []
