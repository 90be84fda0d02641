"""The deletion requests of a queue, and its stored state. Subject ids appear only as keyed hashes."""

from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum
from typing import Any

from untrain.results import Document, TabularDocument
from untrain.results.audit import Verdict
from untrain.results.statement import OpenReason

QUEUE_FORMAT = "untrain.queue/1"
UNMATCHED_EXIT_CODE = 4


class RequestOutcome(StrEnum):
    """The state of a request. Only the first two count as done, and all after `NOT_FOUND` are open.

    Attributes:
        REMOVED: A saved model that passed its audit is without the subject's rows.
        ALREADY_REMOVED: An earlier result removed the subject, and there is no new row.
        NOT_FOUND: The id is in no training data that the queue has read. It may be mistyped.
        PENDING: The request is recorded, and no run has finished it.
        SIMILAR_ID: The data has an id that differs only in spelling, such as in case or leading zeros.
        ROWS_ERASED: Rows of the subject have left the training data, so the request needs `erased=True`.
        UNCONFIRMED_ID: The model was retrained on data without this id, but nothing shows that the id is correct.
        AUDIT_FAILED: The batch leaked, was inconclusive or damaged the model; or its audit did not settle these rows.
    """

    REMOVED = "removed"
    ALREADY_REMOVED = "already-removed"
    NOT_FOUND = "not-found"
    PENDING = "pending"
    SIMILAR_ID = "similar-id"
    ROWS_ERASED = "rows-erased"
    UNCONFIRMED_ID = "unconfirmed-id"
    AUDIT_FAILED = "audit-failed"

    @property
    def is_done(self) -> bool:
        return self in (RequestOutcome.REMOVED, RequestOutcome.ALREADY_REMOVED)

    @property
    def is_open(self) -> bool:
        return not (self.is_done or self is RequestOutcome.NOT_FOUND)


@dataclass(frozen=True)
class SubjectKeys(Document):
    """Keyed hashes of a subject id.

    Attributes:
        exact: Of the id, as in a receipt.
        folded: Of the id without its case, punctuation and leading zeros.
        loose: Of its letters and digits alone, without a prefix of letters before a number.
    """

    exact: str
    folded: str
    loose: str


@dataclass(frozen=True)
class DeletionRequest(Document):
    """One ticket of a queue.

    Attributes:
        ticket, subject: The request's reference, and the hashes of its subject id.
        received, closed: The dates on which it arrived and stopped being open.
        row_count: The subject's rows that it covers. None if that is unknown.
        unconfirmed_row_count: Those of them for which an approximate method's audit has no evidence of removal.
        result: The result directory that settled it, or the report of the failed attempt.
        verdict: The evidence for this subject once it is done. A later result of the lineage may have another.
        failure: With the outcome `audit-failed`, the reason.
        is_id_confirmed: Whether the user has stated that similar ids belong to other subjects.
    """

    ticket: str
    subject: SubjectKeys
    received: date
    outcome: RequestOutcome = RequestOutcome.PENDING
    closed: date | None = None
    row_count: int | None = None
    unconfirmed_row_count: int = 0
    result: str | None = None
    verdict: Verdict | None = None
    failure: OpenReason | None = None
    is_id_confirmed: bool = False


@dataclass(frozen=True)
class SavedModel(Document):
    """A result `directory`, relative to the queue's directory if it is inside it, and the `digest` of its weights."""

    directory: str
    digest: str


@dataclass(frozen=True)
class PendingBatch(Document):
    """A `model` that is being saved, and the `requests` as they will be once its directory exists."""

    model: SavedModel
    requests: list[DeletionRequest]


@dataclass(frozen=True)
class QueueState(Document):
    """queue.json. A relative `result` of a request is inside the queue's directory.

    Attributes:
        key_id, seal: The id of the key that made the hashes, and its HMAC of the other fields.
        id_column: The column of subject ids in the training data.
        current: The newest model of the lineage. None until a batch has passed.
        batch_count: The number of the last batch that ran to a verdict.
        has_erased_rows: Whether a run has stated that rows are erased from the training data.
        has_trained_ids: Whether a run has listed the ids that the first model was trained on.
        command: The arguments of the last `untrain queue run`, which are the defaults of the next.
        stale_statements: The tickets whose statements have yet to be written.
    """

    format: str
    key_id: str
    id_column: str | None = None
    current: SavedModel | None = None
    batch_count: int = 0
    has_erased_rows: bool = False
    has_trained_ids: bool = False
    command: dict[str, Any] = field(default_factory=dict)
    requests: list[DeletionRequest] = field(default_factory=list)
    pending: PendingBatch | None = None
    stale_statements: list[str] = field(default_factory=list)
    seal: str = ""


@dataclass(frozen=True)
class RequestStatus(Document):
    """A request as it is displayed. `age_days` runs from `received` to `closed`, or to today while it is open."""

    ticket: str
    outcome: RequestOutcome
    received: date
    closed: date | None
    age_days: int
    row_count: int | None
    result: str | None


@dataclass(frozen=True)
class QueueReport(TabularDocument):
    """What `run_queue` and `get_queue_status` return.

    Attributes:
        requests: From a run, those that it was given and those that were open. Otherwise all.
        current_model: The result directory of the lineage's current model. None until a batch has passed.
        statements: The directory of the statements.
        batch, verdict: The directory and the verdict of this run's batch. None if there was nothing to remove.
        notes: What the user must still do.
        exit_code: 1 or 3 if the batch did not pass, as for `forget`; else 4 if a request is not done; else 0.
    """

    MAIN_TABLE = "requests"
    DISPLAY_COLUMNS = ("ticket", "outcome", "received", "age_days", "row_count")

    requests: list[RequestStatus]
    current_model: str | None
    statements: str
    batch: str | None = None
    verdict: Verdict | None = None
    notes: list[str] = field(default_factory=list)
    exit_code: int = 0
