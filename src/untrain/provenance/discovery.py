"""Find the lineage of the weights that a request starts from."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from untrain.errors import InputError
from untrain.models.weights import compute_cast_fingerprints, get_weights_sources, locate_source, unwrap_module
from untrain.provenance.lineage import FINGERPRINTS_KEY, Lineage, decode_lineage, read_lineage, read_metadata
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, read_receipt
from untrain.provenance.store import find_receipt, resolve_fingerprint
from untrain.results.receipt import Receipt

MAX_SEARCH_DEPTH = 3
MAX_SEARCH_DIRECTORIES = 1000
MAX_ROOT_ENTRIES = 20_000
MAX_SUBDIRECTORY_ENTRIES = 200


@dataclass(frozen=True)
class LineageQuery:
    """What `forget` and `audit` pass on as `previous`.

    Attributes:
        previous: The user's argument.
        models: The model, and then the earlier one if it was given, as modules or paths.
        extends_request: Whether rows that saved requests removed are added to the request, as in `forget`.
        tokenizer: Its directory is searched too, since a model that transformers loaded from an adapter directory
            names only its base.
    """

    previous: Any
    models: tuple[Any, ...] = ()
    extends_request: bool = False
    tokenizer: Any = None

    @cached_property
    def fingerprints(self) -> list[str]:
        """The cast fingerprints of the first model. Read it only after the model has been validated."""
        model = self.models[0] if self.models else None
        return compute_cast_fingerprints(model) if isinstance(model, nn.Module) else []

    def is_ancestor_in(self, lineage: Lineage, model_digest: str) -> bool:
        """Return whether the first model, whose digest this is, is an ancestor in `lineage` or a cast of one."""
        if model_digest in lineage.models:
            return False
        digests = [model_digest, *filter(None, map(resolve_fingerprint, self.fingerprints[:1]))]
        return any(map(lineage.is_ancestor, digests))


def _read_previous(previous: Any) -> Lineage:
    if isinstance(previous, str | os.PathLike):
        if (lineage := read_lineage(Path(previous).expanduser())) is None:
            raise InputError(
                f"Cannot read an earlier request from previous={os.fspath(previous)!r}: it has no {RECEIPT_FILE} and "
                "no lineage metadata. Pass the result directory or the safetensors file that `forget` saved."
            )
        return lineage
    receipt = getattr(previous, "receipt", previous)
    if not isinstance(receipt, Receipt):
        raise InputError(
            f"`previous` is a {type(previous).__name__}. Pass the earlier request's result, directory or weights file."
        )
    return Lineage.from_receipt(receipt)


def _find_stored(model_digest: str | None) -> Iterator[Lineage]:
    if model_digest and (receipt := find_receipt(model_digest)):
        yield Lineage.from_receipt(receipt)


def _find_by_model(model: Any) -> Iterator[Lineage]:
    sources = [os.fspath(model)] if isinstance(model, str | os.PathLike) else []
    if isinstance(model, nn.Module):
        for fingerprint in compute_cast_fingerprints(model)[:1]:
            yield from _find_stored(resolve_fingerprint(fingerprint))
        sources = [*get_weights_sources(model), *get_weights_sources(unwrap_module(model))]
    for path in filter(None, map(locate_source, dict.fromkeys(sources))):
        if lineage := read_lineage(path):
            yield lineage


def _find_nearby_weights_files(tokenizer: Any) -> Iterator[Path]:
    """Yield the safetensors files under the tokenizer's, the working and the script's directory, breadth first."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    source = str(getattr(tokenizer, "name_or_path", None) or "")
    roots = filter(None, [locate_source(source), Path(), Path(script).parent if script else None])
    queue = deque((root, 1) for root in dict.fromkeys(map(os.path.realpath, roots)))
    for _ in range(MAX_SEARCH_DIRECTORIES):
        if not queue:
            return
        directory, depth = queue.popleft()
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in islice(entries, MAX_ROOT_ENTRIES if depth == 1 else MAX_SUBDIRECTORY_ENTRIES):
                if entry.name.startswith((".", "__")):
                    continue
                if entry.name.endswith(".safetensors") and entry.is_file():
                    yield Path(entry.path)
                elif depth < MAX_SEARCH_DEPTH and entry.is_dir():
                    queue.append((entry.path, depth + 1))


def _find_nearby(query: LineageQuery, model_digest: str) -> Iterator[Lineage]:
    """`load_state_dict` drops the metadata, so look for a saved file of these weights, as they are or before a cast."""
    for path in _find_nearby_weights_files(query.tokenizer):
        if (value := read_metadata(path)) is None:
            continue
        is_cast = not set(query.fingerprints[:1]).isdisjoint((read_metadata(path, FINGERPRINTS_KEY) or "").split())
        if is_cast or model_digest in value:
            lineage = decode_lineage(value, path)
            is_result = is_cast or model_digest in lineage.models
            if is_result and all(link.model_before != model_digest for link in lineage.chain):
                yield read_lineage(path) or lineage


def _find_candidates(query: LineageQuery, model_digests: list[str]) -> Iterator[Lineage]:
    """Yield lineages in order of the strength of their evidence."""
    for model_digest in model_digests:
        yield from _find_stored(model_digest)
    for model in query.models:
        # A recorded source is stale if the earlier weights were loaded into the module afterward.
        yield from (lineage for lineage in _find_by_model(model) if not query.is_ancestor_in(lineage, model_digests[0]))
    if query.models and query.previous is None:
        yield from _find_nearby(query, model_digests[0])


def _restore_chain(lineage: Lineage, explicit: list[Lineage]) -> Lineage:
    """Replace metadata that was too large for its chain by the receipt of the same result, if there is one."""
    if lineage.chain:
        return lineage
    complete = (other for other in (*explicit, *_find_stored(lineage.models[0])) if other.chain)
    return next((other for other in complete if other.models == lineage.models), lineage)


def find_lineages(query: LineageQuery, model_digests: list[str]) -> list[Lineage]:
    """Return the lineage of `previous`, if given, and then that of the weights, which may be a newer one."""
    explicit = [] if query.previous is None else [_read_previous(query.previous)]
    for lineage in explicit:
        if set(lineage.models).isdisjoint(model_digests) and query.is_ancestor_in(lineage, model_digests[0]):
            raise InputError(
                "The model is from before the previous request, so it still holds that request's records. "
                "Load the weights from the previous result."
            )
    discovered = islice(_find_candidates(query, model_digests), 1)
    return [_restore_chain(lineage, explicit) for lineage in (*explicit, *discovered)]


def _iterate_receipts(source: Any) -> Iterator[Receipt | None]:
    if isinstance(source, nn.Module):
        digests = map(resolve_fingerprint, compute_cast_fingerprints(source)[:1])
        yield from map(find_receipt, filter(None, digests))
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        yield read_receipt((path if path.is_dir() else path.parent) / RECEIPT_FILE)
    elif isinstance(receipt := getattr(source, "receipt", source), Receipt):
        yield receipt


def find_previous_receipt(query: LineageQuery) -> Receipt | None:
    """Return the receipt of the first model, or of `previous`, if the local key made it. Neither is validated yet."""
    for source in (*query.models[:1], query.previous):
        with suppress(InputError, RuntimeError, ValueError):  # preparing the request reports a bad argument
            for receipt in filter(None, _iterate_receipts(source)):
                if receipt.key_id == ReceiptKey().id:
                    return receipt
    return None
