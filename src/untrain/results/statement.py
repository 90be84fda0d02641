"""The statement of one deletion request, for its data subject. No field describes the other requests of its batch."""

from dataclasses import dataclass
from enum import StrEnum

from untrain.results import Document
from untrain.results.audit import Verdict
from untrain.results.receipt import Receipt

STATEMENT_FORMAT = "untrain.statement/1"


class StatementOutcome(StrEnum):
    REMOVED = "removed"
    NOT_FOUND = "not-found"
    ALREADY_REMOVED = "already-removed"
    OPEN = "open"


class OpenReason(StrEnum):
    """Why a request is still open.

    Attributes:
        PENDING: No run has finished it.
        UNCONFIRMED_ID: The subject id may be mistyped.
        ROWS_ERASED: The subject's rows have left the training data, and the model has yet to be trained again.
        LEAKS, INCONCLUSIVE: The verdict of the last attempt, for the batch or for the subject's rows.
        DAMAGED: The last attempt passed its audit, and lost too much utility.
    """

    PENDING = "pending"
    UNCONFIRMED_ID = "unconfirmed-id"
    ROWS_ERASED = "rows-erased"
    LEAKS = "leaks"
    INCONCLUSIVE = "inconclusive"
    DAMAGED = "damaged"


class ResidualKind(StrEnum):
    """A category of residual artifacts. Their descriptions and paths can reveal other requests, and are left out.

    Attributes:
        EARLIER_MODELS: The original model, with its checkpoints, exports and backups.
        TRAINING_DATA: The training data, which untrain does not change.
        WORKING_FILES: A ledger, a cache, or the checkpoint of a shard.
        NEW_MODEL: A part of the unlearned model.
    """

    EARLIER_MODELS = "earlier-models"
    TRAINING_DATA = "training-data"
    WORKING_FILES = "working-files"
    NEW_MODEL = "new-model"


@dataclass(frozen=True)
class StatementInput:
    """What `write_statements` needs to know of one request.

    Attributes:
        ticket, received, outcome: The request's reference, its ISO date of receipt, and its outcome.
        row_count: The number of the subject's rows. None if unknown, as when they were erased before the request.
        receipt: The saved receipt of the removal. Only `removed` and `already-removed` use it.
        unconfirmed_row_count: The number of the subject's rows whose outcome in the audit is not `removed`.
        open_reason: Only `open` uses it.
        verdict: The evidence for this subject, where `receipt` may be that of a later request. By default its verdict.
    """

    ticket: str
    received: str
    outcome: StatementOutcome
    row_count: int | None = None
    receipt: Receipt | None = None
    unconfirmed_row_count: int = 0
    open_reason: OpenReason = OpenReason.PENDING
    verdict: Verdict | None = None


@dataclass(frozen=True)
class RemovalSummary(Document):
    """The part of a receipt that a data subject may see.

    Attributes:
        created: As in the receipt.
        verdict: That of the subject's request, which is the receipt's own or an earlier one in its chain.
        residuals: What still contains the records.
        receipt_digest, model_digest: The digests of the receipt and of the unlearned weights.
    """

    created: str
    verdict: Verdict
    residuals: list[ResidualKind]
    receipt_digest: str
    model_digest: str


@dataclass(frozen=True)
class Statement(Document):
    """The signed document beside a statement's page.

    Attributes:
        ticket, received, outcome, row_count, unconfirmed_row_count: As in `StatementInput`.
        open_reason, removal: Why the request is open; or what completed it. Both are None if no record was found.
        signer: The fingerprint of the public key that verifies `signature`.
        page_digest: The SHA-256 digest of the HTML page.
        signature: The Ed25519 signature of all other fields.
    """

    format: str
    created: str
    ticket: str
    received: str
    outcome: StatementOutcome
    row_count: int | None
    unconfirmed_row_count: int
    open_reason: OpenReason | None
    removal: RemovalSummary | None
    signer: str
    page_digest: str = ""
    signature: str = ""
