"""Where a request's reference models and shadow scores are cached, and their eviction."""

import shutil
from pathlib import Path

from untrain.provenance.store import get_cache_directory
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.classifier.request import ClassifierRequest

KEY_LENGTH = 24


def get_lineage_key(request: ClassifierRequest) -> str:
    """Return a digest of the first model in the lineage, from which all later requests descend."""
    ancestors = request.split.history.model_digests
    return (ancestors[0] if ancestors else request.original_digest or request.split.model_digest)[:KEY_LENGTH]


def get_reference_directory(request: ClassifierRequest) -> Path:
    return get_cache_directory() / "references" / request.train.compute_digest(request.retain_indices)[:KEY_LENGTH]


def get_shadow_directory(request: ClassifierRequest) -> Path:
    return get_cache_directory() / "shadows" / get_lineage_key(request)


def evict_reference_models(request: ClassifierRequest | None) -> None:
    """Delete all cached reference models, except those that were trained on the retain set of `request`."""
    directories = set(get_cache_directory().glob("references/*"))
    if request and directories:
        directories.discard(get_reference_directory(request))
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def list_cached_artifacts(request: ClassifierRequest) -> list[ResidualArtifact]:
    directory = get_shadow_directory(request)
    description = "The scores that shadow models gave the records, in untrain's cache"
    return [ResidualArtifact(description, str(directory))] if directory.exists() else []
