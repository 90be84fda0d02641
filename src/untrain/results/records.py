"""What an audit finds for each record of the forget set, and for each fact in those records."""

from dataclasses import dataclass
from enum import StrEnum

from untrain.results import UNDEFINED, Document, Estimate


class RecordOutcome(StrEnum):
    """What became of one record.

    Attributes:
        REMOVED: It was exposed, and now lies within the range of unseen records; or the result is exact.
        EXPOSED: It still stands out from unseen records, or one of its facts is still generated.
        OVER_FORGOTTEN: It stands out from unseen records in the other direction.
        NO_TRACE: The original model has no measurable trace of it, so there is no evidence of its removal.
        UNSETTLED: The evidence supports none of the other outcomes.
    """

    REMOVED = "removed"
    EXPOSED = "exposed"
    OVER_FORGOTTEN = "over-forgotten"
    NO_TRACE = "no-trace"
    UNSETTLED = "unsettled"


class FactKind(StrEnum):
    NAME = "name"
    NUMBER = "number"
    DATE = "date"
    IDENTIFIER = "identifier"
    TERM = "term"


class FactStatus(StrEnum):
    """What became of one fact.

    Attributes:
        REMOVED: The original model generated it, and the audited model does not.
        GENERATED: The audited model still generates it, which is a leak.
        GUESSABLE: It may be generated, but the audit cannot tell that from a guess.
        NOT_LEARNED: The original model did not generate it either.
        UNSETTLED: The evidence supports none of the other statuses.
    """

    REMOVED = "removed"
    GENERATED = "generated"
    GUESSABLE = "guessable"
    NOT_LEARNED = "not-learned"
    UNSETTLED = "unsettled"


@dataclass(frozen=True)
class FactResult(Document):
    """The audit of one particular of a forgotten record, such as a name, a number or a date.

    Attributes:
        position: The index in the training data of the record that states it.
        kind, status: Its kind, and its outcome.
        probes: The number of prompts that asked for it.
        before, after, control: The highest probability, over the probes, that the original model, the audited model
            and the control model continue with it. It is computed exactly, so `after.high` bounds every probe.
        text, prompt: With `show_content`, the fact, and the prompt under which it is most likely now.
    """

    position: int
    kind: FactKind
    status: FactStatus
    probes: int
    before: Estimate
    after: Estimate
    control: Estimate = UNDEFINED
    text: str | None = None
    prompt: str | None = None


@dataclass(frozen=True)
class RecordRank(Document):
    """A record's membership `signal` and its `percentile` among controls, 95% of which are `low` to `high`."""

    signal: float
    percentile: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class RecordResult(Document):
    """The audit of one record of the forget set.

    Attributes:
        position: The record's index in the training data.
        controls, retained_copies: The number of its control records, and of its duplicates in the retain set.
        before, after: Its rank among the controls, under the original and the unlearned model.
        outcome: What became of it. None in a result that was stored in version 1 or 2 of the format.
        remaining: The fraction of its calibrated membership signal that remains.
    """

    position: int
    controls: int
    before: RecordRank | None
    after: RecordRank
    retained_copies: int
    outcome: RecordOutcome | None = None
    remaining: Estimate = UNDEFINED
