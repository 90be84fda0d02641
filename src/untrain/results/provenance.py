"""The results of `verify` and `purge`."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from untrain.errors import format_count, format_values
from untrain.results import UNDEFINED, Document, Estimate, TabularDocument
from untrain.results.audit import Verdict
from untrain.results.exactness import Recipe, TensorSource
from untrain.results.receipt import FIRST_RECEIPT_FORMAT, Receipt
from untrain.results.unlearning import ResidualArtifact

SAVED_CONFIG_SOURCE = "config.json"  # as the source of `model`: the result directory defines the architecture
SOURCE_FLAGS = {
    "model": "--model FILE.py:FUNCTION",
    "train": "--train FILE",
    "base": "--base MODEL",
    "fit": "--model FILE.py:FUNCTION",
}


def list_required_sources(recipe: Recipe) -> list[str]:
    """Return the arguments of `verify` that a reproduction needs, from the caller or from `recipe.sources`."""
    is_required = {
        "model": recipe.sources.get("model") != SAVED_CONFIG_SOURCE,
        "train": True,
        "base": recipe.base_digest is not None and recipe.trainer != "fit",
        "fit": recipe.trainer == "fit",
    }
    return [name for name in is_required if is_required[name]]


def list_missing_flags(recipe: Recipe) -> list[str]:
    """Return the flags that `verify --reproduce` needs, because the request received those inputs as objects."""
    missing = (name for name in list_required_sources(recipe) if name not in recipe.sources)
    return list(dict.fromkeys(SOURCE_FLAGS[name] for name in missing))


def explain_irreproducible(receipt: Receipt) -> str | None:
    """Return why the weights of `receipt` cannot be trained again without the original model, or None."""
    if receipt.recipe is not None:
        names = [name for name, source in receipt.tensor_sources.items() if source is TensorSource.CARRIED_OVER]
        if not names:
            return None
        return (
            f"The tensors {format_values(names, 3)} were carried over from the original model, so no recipe gives them."
        )
    if receipt.format == FIRST_RECEIPT_FORMAT:
        return f"The receipt has the format {receipt.format}, which stores no recipe. Run the request again to get one."
    if receipt.method.name == "sisa":
        return "The method sisa stores no recipe. To check the ensemble, run `train_shards` on the retain set."
    return (
        f"The method {receipt.method.name} is approximate: its weights were computed from the original model, and "
        "cannot be trained again without it. The evidence for this result is its audit."
    )


@dataclass(frozen=True)
class RequestSummary(Document):
    """One request of a lineage.

    Attributes:
        number, id_column: Its number from 1, and its id column, which is None if ids were indices.
        verdict: The verdict of its own audit.
        settled_by: The number of a later request whose exact retraining was without these records too.
    """

    number: int
    method: str
    created: str
    verdict: Verdict
    records: int
    id_column: str | None
    settled_by: int | None = None


class IdStatus(StrEnum):
    """What a chain of requests shows about an id or a selected value.

    Attributes:
        COVERED: A request named every row with it, and no later request retained one.
        UNCONFIRMED: A request named every row with it, but later training may have used such rows.
        NOT_REQUESTED: No request named it.
        PARTIAL: The last request that named it retained other rows with it.
        NEWER_ROWS: A later request retained rows with it.
        NO_ROWS: A request named it without any row, and no exact retraining followed.
        AMBIGUOUS: It is covered in one column, but may also denote retained rows. The lookup needs `column`.
    """

    COVERED = "covered"
    UNCONFIRMED = "unconfirmed"
    NOT_REQUESTED = "not-requested"
    PARTIAL = "partial"
    NEWER_ROWS = "newer-rows"
    NO_ROWS = "no-rows"
    AMBIGUOUS = "ambiguous"


@dataclass(frozen=True)
class IdCoverage(Document):
    """The answer for one id.

    Attributes:
        covered: Whether `status` is `covered` or `unconfirmed`. Whether the rows were unlearned is `verdict`.
        request: The latest request with the id; or an earlier one that named other rows of it, if that ended worse.
        copy_retained: Whether that request retained a duplicate of one of the rows.
        column: The column in which the id was found. None for a row index.
        verdict, settled_by: The verdict of `request`; or `exact`, and the number of the request that settled it.
        has_rows: False if `request` named the id after its rows had been erased from the data.
        reason: A clause that explains a status other than `covered`, `not-requested` and `partial`.
    """

    id: str
    covered: bool
    request: int | None
    copy_retained: bool | None
    status: IdStatus = IdStatus.NOT_REQUESTED
    column: str | None = None
    verdict: Verdict | None = None
    settled_by: int | None = None
    has_rows: bool = False
    reason: str | None = None


class SignatureStatus(StrEnum):
    """How a receipt or a statement was authenticated.

    Attributes:
        PUBLIC_KEY: Its signature is valid under the given public key.
        LOCAL_KEY: It was made with the key in UNTRAIN_HOME.
        UNCHECKED: Only its self-consistency was checked, since neither key was available.
        REJECTED: It is unsigned, or its signature is invalid under the given public key.
    """

    PUBLIC_KEY = "public-key"
    LOCAL_KEY = "local-key"
    UNCHECKED = "unchecked"
    REJECTED = "rejected"


@dataclass(frozen=True)
class PublicKeyExport(Document):
    """The result of `export_public_key`.

    Attributes:
        path, fingerprint: The PEM file, and the SHA-256 digest of the key's DER encoding.
        is_new: Whether UNTRAIN_HOME had no key before, so that no existing receipt is signed with this one.
    """

    path: str
    fingerprint: str
    is_new: bool


class ReproductionStatus(StrEnum):
    """The outcome of training a result again.

    Attributes:
        REPRODUCED: Every saved tensor came out bit for bit.
        FAILED: The data or `base` is not the recorded one, or the recorded environment gives other weights.
        INCONCLUSIVE: The weights differ, and the environment or a nondeterministic training can explain that; or
            the retain set cannot be identified.
        UNAVAILABLE: The result has no recipe that gives its weights.
    """

    REPRODUCED = "reproduced"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class Reproduction(Document):
    """A comparison of the saved weights with those of a new training run. Its figures are None if nothing was trained.

    Attributes:
        status, finding: The outcome, and its explanation.
        tensor_count, identical_count: The number of saved tensors, and of those that came out bit for bit.
        base_count: The number of saved tensors that equal `base`, which holds on any hardware.
        relative_distance: ‖saved − reproduced‖ / ‖reproduced − base‖, where a tensor outside `base` starts at zero.
        agreement: If the weights differ, the fraction of equal predictions on a sample of the retain set.
        differences: How the hardware and the versions differ from the recorded ones.
    """

    status: ReproductionStatus
    finding: str
    tensor_count: int | None = None
    identical_count: int | None = None
    base_count: int | None = None
    relative_distance: float | None = None
    agreement: Estimate = UNDEFINED
    differences: list[str] = field(default_factory=list)


REPRODUCTION_HEADLINES = {
    ReproductionStatus.REPRODUCED: "and its weights were reproduced",
    ReproductionStatus.FAILED: "but its reproduction failed",
    ReproductionStatus.INCONCLUSIVE: "but its reproduction is inconclusive",
    ReproductionStatus.UNAVAILABLE: "but it has nothing to reproduce",
}


@dataclass(frozen=True)
class VerificationResult(TabularDocument):
    """The result of `verify`.

    Attributes:
        kind, problems: What was verified, and each integrity failure.
        settled: False if verification is inconclusive: a receipt's key is missing, or a ledger is truncated.
        chain, ids: The requests of the lineage, and the coverage of each queried id.
        reproduction: With `reproduce`, and if there are no `problems`: the outcome of training again.
        signature, digest, signer: How the receipt or statement was authenticated, the digest of the receipt, and the
            fingerprint of the public key, which is None unless a signature was checked and is valid.
    """

    MAIN_TABLE = "chain"

    kind: Literal["result", "ledger", "statement"]
    problems: list[str]
    settled: bool
    chain: list[RequestSummary]
    ids: list[IdCoverage]
    notes: list[str]
    reproduction: Reproduction | None = None
    signature: SignatureStatus | None = None
    digest: str | None = None
    signer: str | None = None

    @property
    def intact(self) -> bool:
        return not self.problems

    @property
    def exit_code(self) -> int:
        if self.problems or not all(entry.covered for entry in self.ids):
            return 1
        status = self.reproduction and self.reproduction.status
        if status is ReproductionStatus.FAILED:
            return 1
        # Reproduced weights need no signature.
        is_confirmed = self.settled if status is None else status is ReproductionStatus.REPRODUCED
        return 0 if is_confirmed and all(entry.status is IdStatus.COVERED for entry in self.ids) else 3

    @property
    def headline(self) -> str:
        suffix = f", {REPRODUCTION_HEADLINES[self.reproduction.status]}" if self.reproduction else ""
        if self.signature is SignatureStatus.REJECTED:
            return f"The {self.kind} is not authenticated by the public key."
        if self.signature is SignatureStatus.UNCHECKED and self.intact:
            return f"The {self.kind} is self-consistent (its signature was not checked){suffix}."
        return f"The {self.kind} is {'' if self.intact else 'not '}as it was written{suffix}."

    def __repr__(self) -> str:
        parts = [self.headline, *self.problems]
        if self.reproduction:
            parts.append(self.reproduction.finding)
        if self.ids:
            parts.append(
                f"Covered: {sum(entry.covered for entry in self.ids):,} of {format_count(len(self.ids), 'id')}."
            )
        return f"<verify: {' '.join(parts)}>"


@dataclass(frozen=True)
class PurgeResult(TabularDocument):
    """The result of `purge`.

    Attributes:
        own, deleted: The residual artifacts that untrain wrote, and whether their deletion was requested.
        others: The residual artifacts that the user must delete.
        losses: What deleting `own` makes impossible.
    """

    MAIN_TABLE = "own"
    DISPLAY_COLUMNS = ("what", "path")

    own: list[ResidualArtifact]
    others: list[ResidualArtifact]
    deleted: bool
    losses: list[str]

    @property
    def headline(self) -> str:
        count = format_count(len(self.own), "artifact")
        if not self.own:
            return "Nothing was deleted: no file that untrain manages holds these records."
        return (
            f"Deleted {count}." if self.deleted else f"Nothing was deleted. untrain manages {count} with these records."
        )

    def __repr__(self) -> str:
        others = "; ".join(artifact.what for artifact in self.others)
        return f"<purge: {self.headline} Yours to deal with: {others}.>"
