"""The receipt of `forget`, which records the provenance of a request."""

from dataclasses import dataclass, field
from typing import Literal

from untrain.results import Document
from untrain.results.audit import Verdict
from untrain.results.exactness import Recipe, TensorSource
from untrain.results.unlearning import MethodRun, ResidualArtifact

RECEIPT_FORMAT = "untrain.receipt/3"
FIRST_RECEIPT_FORMAT = "untrain.receipt/1"
RECEIPT_FORMATS = (RECEIPT_FORMAT, "untrain.receipt/2", FIRST_RECEIPT_FORMAT)
# Receipts store these two texts and later requests compare them, so they must not change.
REJECTED_BASE_DESCRIPTION = "`base`, and the new model, which starts from it"
STALE_SHARD_DESCRIPTION = "A shard's checkpoint, which is no longer needed"
RETRAINING_METHODS = ("retrain", "sisa")
SUBTRACTED_SUMS_KEY = "sums_removed"  # in amnesiac's `details`: for each ledger id, the subtracted update sums
TRAINING_DATA_KEY = "has_training_data"  # in a method's `details`: False for a request by `forget_set`
NO_TRAINING_DATA_SUFFIX = " without training data"  # of such a request's `PreviousRequest.method`


@dataclass(frozen=True)
class RecordDigest(Document):
    """Keyed hashes of a record's `id` and `row`, and whether the retain set has the same content or id."""

    id: str
    row: str
    copy_retained: bool
    id_retained: bool = False


@dataclass(frozen=True)
class SubjectDigest(Document):
    """A value that a request selected in `column`.

    Attributes:
        id: The keyed hash of the value.
        records: The indices of its rows in the request's `records`. Empty if they were already erased from the data.
    """

    column: str
    id: str
    records: list[int]


@dataclass(frozen=True)
class Selection(Document):
    """What a request selected by value.

    Attributes:
        subjects: The selected values, except classes and the ids that `records` already has.
        retained: For each column that was searched, the hashes of this or an earlier request's ids and values that
            occur in that column of the retain set.
    """

    subjects: list[SubjectDigest] = field(default_factory=list)
    retained: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class PreviousRequest(Document):
    """A request of the lineage.

    Attributes:
        changed_since: Whether its output was modified before the next request.
        selection: None if the request's receipt had version 1 or 2.
        retrained_from: What an exact retraining of the whole model started from. None for any other result.
        is_base_rejected: Whether its audit found that `base` had seen the training data. None if that is not recorded.
        has_carried_tensors: Whether it retrained, and its audit did not attribute every tensor to the retain set or to
            `base`, as when `fit` reads other rows. None if that is not recorded.
    """

    created: str
    verdict: Verdict
    method: str
    model_before: str
    model_after: str
    changed_since: bool
    id_column: str | None
    records: list[RecordDigest]
    subtracted: dict[str, list[int]]
    selection: Selection | None = None
    retrained_from: Literal["scratch", "base"] | None = None
    is_base_rejected: bool | None = None
    has_carried_tensors: bool | None = None

    @property
    def may_restore_records(self) -> bool:
        """Whether its weights may have been trained on the records of earlier requests."""
        if self.has_carried_tensors is None and self.method in RETRAINING_METHODS:
            return self.verdict is not Verdict.EXACT
        return bool(self.is_base_rejected or self.has_carried_tensors)

    @property
    def subjects(self) -> list[SubjectDigest]:
        return self.selection.subjects if self.selection else []

    @property
    def retained_digests(self) -> dict[str, list[str]]:
        return self.selection.retained if self.selection else {}

    def list_removed_ids(self) -> list[str]:
        """Return the hashes of the values of `id_column` that had no retained row, also of those without any row."""
        retained = set(self.retained_digests.get(self.id_column or "", ()))
        erased_ids = (item.id for item in self.subjects if item.column == self.id_column and item.id not in retained)
        return [*(record.id for record in self.records if not record.id_retained), *erased_ids]

    def list_removed_subjects(self) -> list[SubjectDigest]:
        """Return the values that it selected by a single column other than `id_column`, and retained no row of."""
        subjects = [subject for subject in self.subjects if subject.records]
        if len(columns := {subject.column for subject in subjects}) != 1:
            return []
        retained = set(self.retained_digests.get(columns.pop(), ()))
        return [subject for subject in subjects if subject.id not in retained]

    @property
    def has_training_data(self) -> bool:
        return not self.method.endswith(NO_TRAINING_DATA_SUFFIX)


@dataclass(frozen=True)
class Receipt(Document):
    """receipt.json: the provenance record of a request.

    Attributes:
        verdict, damaged, method, tolerance, max_damage: As in the result.
        model_before, model_after, model_retrained: The digests of the original, unlearned and retrained weights.
        key_id, digest, seal: The key's id, the digest of the receipt, and the HMAC of that digest.
        signer, signature: The fingerprint of the public key, and the Ed25519 signature. Empty before version 3.
        selection: The hashes of the values that the request selected. None before version 3.
        id_column, records: The column of ids (None for indices), and the hashes of the forget set.
        retained_sample: Hashes of retained rows, by which a later request detects re-encoded data.
        earlier: The previous requests of the lineage, oldest first.
        still_held_by, files: The residual artifacts; and the SHA-256 digest of each file saved with the receipt.
        tensor_sources, recipe: As in the result.
    """

    format: str
    created: str
    verdict: Verdict
    damaged: bool
    method: MethodRun
    seed: int
    tolerance: float
    max_damage: float
    model_before: str
    model_after: str
    model_retrained: str | None
    key_id: str
    id_column: str | None
    records: list[RecordDigest]
    retained_sample: list[str]
    earlier: list[PreviousRequest]
    still_held_by: list[ResidualArtifact]
    versions: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    tensor_sources: dict[str, TensorSource] = field(default_factory=dict)
    recipe: Recipe | None = None
    selection: Selection | None = None
    digest: str = ""
    seal: str = ""
    signer: str = ""
    signature: str = ""

    @property
    def output_model_digests(self) -> list[str]:
        return list(filter(None, (self.model_after, self.model_retrained)))

    @property
    def retrained_from(self) -> Literal["scratch", "base"] | None:
        """Without a recipe, as in version 1 and for the model that an audit offers, a `base` cannot be ruled out."""
        if self.verdict is not Verdict.EXACT or (self.recipe is None and self.method.name != "retrain"):
            return None
        return "scratch" if self.recipe is not None and self.recipe.base_digest is None else "base"

    def build_request_chain(self, *, changed_since: bool = False) -> list[PreviousRequest]:
        """Return the previous requests of the lineage, followed by this one."""
        suffix = "" if self.method.details.get(TRAINING_DATA_KEY, True) else NO_TRAINING_DATA_SUFFIX
        is_carried = TensorSource.CARRIED_OVER in self.tensor_sources.values() if self.tensor_sources else None
        request = PreviousRequest(
            created=self.created,
            verdict=self.verdict,
            method=self.method.name + suffix,
            model_before=self.model_before,
            model_after=self.model_after,
            changed_since=changed_since,
            id_column=self.id_column,
            records=self.records,
            subtracted=self.method.details.get(SUBTRACTED_SUMS_KEY, {}),
            selection=self.selection,
            retrained_from=self.retrained_from,
            is_base_rejected=any(artifact.what == REJECTED_BASE_DESCRIPTION for artifact in self.still_held_by),
            has_carried_tensors=self.method.name in RETRAINING_METHODS and is_carried,
        )
        return [*self.earlier, request]
