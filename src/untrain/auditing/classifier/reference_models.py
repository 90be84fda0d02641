"""The reference models and shadow models that the user's `fit` trains, and their cache under UNTRAIN_HOME.

Reference models are cached for the latest request only: they were trained on every other record, so they must not
outlive a request for any of those. Of shadow models only the outputs are cached, which serve every request.
"""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from untrain.attacks.likelihood_ratio import ShadowOutputs, sample_membership_masks
from untrain.auditing.seeds import derive_reference_seed, derive_shadow_seeds
from untrain.data.dataset import RecordIndices
from untrain.models.classifier import Classifier
from untrain.models.weights import StateDict, compute_weights_digest, get_tensor_state, save_weights
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.store import get_cache_directory, record_seen_rows
from untrain.results import get_versions
from untrain.tasks.classifier import cache
from untrain.tasks.classifier.request import ClassifierRequest
from untrain.training.fit_fingerprint import compute_code_fingerprint
from untrain.training.user_fit import CONTAMINATION, EVIDENCE_KEY
from untrain.utils.io import digest_to_int
from untrain.utils.seeding import use_seed

CACHE_HIT_NOTE = (
    "{} came from the cache of an earlier audit of this model. To retrain, pass `cache=False` or --no-cache."
)


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[: cache.KEY_LENGTH]


def compute_record_keys(request: ClassifierRequest, indices: RecordIndices) -> torch.Tensor:
    """Return keyed hashes that identify the records at any index, and reveal nothing without the receipt key."""
    key, train = ReceiptKey(), request.train
    digests = (key.hash_row(train.fingerprints[index] + str(train.labels[index]).encode()) for index in indices)
    return torch.tensor(list(map(digest_to_int, digests)))


class ModelCache:
    """Tensors that one `fit` and one seed computed from the records at `indices`. An unreadable file is a miss."""

    def __init__(self, request: ClassifierRequest, directory: Path, indices: RecordIndices) -> None:
        self._request, self._directory, self._unrecorded_indices = request, directory, indices
        self._is_enabled = request.fit_fingerprint is not None
        self._fit_key = self._compute_key(request.fit_fingerprint)

    def _compute_key(self, fit_fingerprint: str | None) -> str:
        request, lineage = self._request, cache.get_lineage_key(self._request)
        return compute_cache_key(
            fit_fingerprint, lineage, request.settings.seed, request.model.device.type, get_versions()
        )

    def load_tensors(self, name: str) -> dict[str, torch.Tensor] | None:
        for marker in self._directory.glob(f"*/{self._fit_key}") if self._is_enabled else ():
            with suppress(OSError, SafetensorError):
                return load_file(marker.with_name(f"{name}.safetensors"))
        return None

    def save_tensors(self, name: str, tensors: StateDict) -> None:
        if not self._is_enabled:
            return
        request, entry = self._request, self._directory / self._fit_key
        with suppress(OSError, SafetensorError):
            get_cache_directory().mkdir(0o700, parents=True, exist_ok=True)
            entry.mkdir(parents=True, exist_ok=True)
            if len(self._unrecorded_indices):
                record_seen_rows(entry, [request.train.fingerprints[index] for index in self._unrecorded_indices])
                self._unrecorded_indices = self._unrecorded_indices[:0]
            save_weights(tensors, entry / f"{name}.safetensors")
            # A `fit` that appends to a log changes its own fingerprint, so the entry gets a marker for both.
            for key in (self._fit_key, self._compute_key(compute_code_fingerprint(request.fit and request.fit.fit))):
                (entry / key).touch()

    def evict_other_entries(self) -> None:
        for entry in self._directory.glob("*"):
            if not (entry / self._fit_key).exists():
                shutil.rmtree(entry, ignore_errors=True)


class ReferenceModels:
    """Loads or trains the reference models."""

    def __init__(self, request: ClassifierRequest) -> None:
        assert request.fit is not None
        cache.evict_reference_models(request)
        self._request, self._fit = request, request.fit
        self._cache = ModelCache(request, cache.get_reference_directory(request), request.retain_indices)
        self._cache.evict_other_entries()
        self.notes: list[str] = []
        self.models = self._load_or_train(range(request.settings.options.references), shuffled=False)
        digests = {compute_weights_digest(get_tensor_state(model.module)) for model in self.models[-2:]}
        self.ignores_seed = len(digests) == 1
        if self.ignores_seed:
            self.models[1:] = self._load_or_train(range(1, len(self.models)), shuffled=True)
            self.notes.append(
                "`fit` gives one model for every seed, so the reference models differ only in data order."
            )

    def _load_or_train(self, indices: range, *, shuffled: bool) -> list[Classifier]:
        request, models = self._request, dict[int, Classifier]()
        names = {index: f"{'shuffled' if shuffled else 'reference'}-{index}" for index in indices}
        for index, name in names.items():
            state = self._cache.load_tensors(name)
            if state and EVIDENCE_KEY in state and (model := self._fit.deserialize_model(state)):
                models[index] = model
        if models and not self.notes:
            self.notes.append(CACHE_HIT_NOTE.format("Reference models"))
        seeds = {index: derive_reference_seed(request.settings.seed, index) for index in indices if index not in models}
        jobs = [
            (
                np.random.default_rng(seed).permutation(request.retain_indices)
                if shuffled
                else request.retain_indices.copy(),
                seed,
            )
            for seed in seeds.values()
        ]
        trained = self._fit.train_models(jobs, request.settings.options.workers, "Training reference models")
        for index, model in zip(seeds, trained, strict=True):
            models[index] = model
            self._cache.save_tensors(names[index], self._fit.serialize_model(model))
        return [models[index] for index in indices]


def load_or_train_shadows(request: ClassifierRequest, notes: list[str]) -> tuple[ShadowOutputs, RecordIndices]:
    """Return the shadow models' outputs, and the index of each forget record in them."""
    assert request.fit is not None
    options, indices = request.settings.options, np.union1d(request.retain_indices, request.forget_indices)
    shadow_cache = ModelCache(request, cache.get_shadow_directory(request), indices)
    name, forget_keys = f"{options.shadows}-shadows", compute_record_keys(request, request.forget_indices).tolist()
    if (cached := shadow_cache.load_tensors(name)) is not None:
        index_by_key = {key: index for index, key in enumerate(cached.pop("rows").tolist())}
        if index_by_key.keys() >= set(forget_keys):
            notes.append(CACHE_HIT_NOTE.format("The shadow models' scores"))
            return ShadowOutputs(**cached), np.array([index_by_key[key] for key in forget_keys])
    mask_seed, *fit_seeds = derive_shadow_seeds(request.settings.seed, options.shadows)
    with use_seed(mask_seed):
        is_member = sample_membership_masks(options.shadows, len(indices))
        jobs = [(indices[mask], seed) for mask, seed in zip(is_member, fit_seeds, strict=True)]
        models = request.fit.train_models(jobs, options.workers, "Training shadow models")
        shadows = ShadowOutputs.from_models(models, is_member, request.train, indices, request.model.class_count)
    tensors = {field.name: getattr(shadows, field.name) for field in fields(shadows)}
    if not request.fit.evidence & CONTAMINATION:
        shadow_cache.save_tensors(name, {**tensors, "rows": compute_record_keys(request, indices)})
    return shadows, indices.searchsorted(request.forget_indices)
