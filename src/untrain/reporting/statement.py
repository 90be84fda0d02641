"""The page of a statement. Its reader is a data subject, so its text avoids technical terms."""

import re

from untrain.errors import format_count
from untrain.reporting.base import render_page
from untrain.results.audit import Verdict
from untrain.results.statement import OpenReason, ResidualKind, Statement, StatementOutcome

MAX_DISPLAYED_TICKET_LENGTH = 100
# Control characters, and the directional formatting characters that would reorder the displayed ticket.
INVISIBLE_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

RESIDUAL_DESCRIPTIONS = {
    ResidualKind.NEW_MODEL: "Parts of the new model itself, which the removal did not cover.",
    ResidualKind.EARLIER_MODELS: "Earlier versions of the model, with their copies and backups.",
    ResidualKind.TRAINING_DATA: "The training data and its copies, unless your records were erased there separately.",
    ResidualKind.WORKING_FILES: "Logs and working files from training or testing the model.",
}
VERDICT_DESCRIPTIONS = {
    Verdict.EXACT: "The new model was trained without your records. This follows from how it was built, and does not "
    "depend on a statistical test.",
    Verdict.NO_LEAK_FOUND: "Tests that detected the removed data in the earlier model no longer detect it in the new "
    "one. This is evidence, not proof: a stronger test might find a trace.",
}
UNCONFIRMED_DESCRIPTION = (
    "The model passed its tests overall, but they could not confirm the result for every record of yours. That happens "
    "when a record left too weak a trace to measure. Training the model again would settle it."
)
OPEN_REASON_DESCRIPTIONS = {
    OpenReason.PENDING: "Your request is recorded, and has not been carried out yet.",
    OpenReason.UNCONFIRMED_ID: "The identifier in your request could not be matched with certainty, and must be "
    "confirmed. Please check it with the sender.",
    OpenReason.ROWS_ERASED: "Records of yours are no longer in the training data, but the model has not yet been "
    "trained again without them.",
    OpenReason.LEAKS: "A removal was attempted, but a test still detected data that was to be removed. The result "
    "was not accepted.",
    OpenReason.INCONCLUSIVE: "A removal was attempted, but its checks showed neither that your data is gone nor that "
    "it remains.",
    OpenReason.DAMAGED: "A removal was attempted, but the new model worked too poorly, and was not accepted for use.",
}


def format_ticket(ticket: str) -> str:
    """Return `ticket` with its invisible characters escaped, and truncated so that the statement fits one page."""
    text = INVISIBLE_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], ticket)
    return text if len(text) <= MAX_DISPLAYED_TICKET_LENGTH else f"{text[:MAX_DISPLAYED_TICKET_LENGTH]}…"


def describe_outcome(statement: Statement) -> tuple[str, str]:
    """Return the headline of `statement`, and its explanation."""
    if statement.outcome is StatementOutcome.NOT_FOUND:
        return (
            "No training records were found for your request",
            "The identifier in your request matches no record in the training data that was supplied for this model. "
            "A misspelled identifier gives the same result, and so can records that were erased after training. "
            "Please check both with the sender.",
        )
    if statement.outcome is StatementOutcome.OPEN or statement.removal is None:
        return "Your request is still open", "Your records do not count as removed from the model yet."
    is_earlier = statement.outcome is StatementOutcome.ALREADY_REMOVED
    prefix = "An earlier request already covered your records. " if is_earlier else ""
    if statement.removal.verdict is Verdict.EXACT:
        headline = f"Your records {'had already been' if is_earlier else 'were'} removed from the model"
        return headline, f"{prefix}There is a new version of the model, which was trained without them."
    if statement.unconfirmed_row_count:
        records = format_count(statement.unconfirmed_row_count, "record")
        return (
            "The model was changed, but tests cannot confirm the removal",
            f"{prefix}For {records} of yours, the tests found no leak, but also no evidence of removal.",
        )
    return (
        "Tests no longer detect your records in the model",
        f"{prefix}There is a new version of the model, which was changed to remove what it had learned from them.",
    )


def describe_records(statement: Statement) -> str:
    if statement.outcome is StatementOutcome.NOT_FOUND:
        return "Nothing was removed for this request."
    if statement.row_count:
        return f"{format_count(statement.row_count, 'training record')} with the identifier in your request."
    if statement.outcome is StatementOutcome.REMOVED:
        return (
            "Any training records with the identifier in your request. The data had none left when the model was "
            "trained again, so their number is unknown."
        )
    return "Any training records with the identifier in your request."


def describe_status(statement: Statement) -> str | None:
    """Explain the verdict of a completed request, or why a request is open."""
    if statement.removal is None:
        return OPEN_REASON_DESCRIPTIONS[statement.open_reason] if statement.open_reason else None
    if statement.removal.verdict is not Verdict.EXACT and statement.unconfirmed_row_count:
        return UNCONFIRMED_DESCRIPTION
    return VERDICT_DESCRIPTIONS[statement.removal.verdict]


def list_signed_facts(statement: Statement) -> list[str]:
    """Return the content of `statement` as sentences, which a reader can compare with a printed page."""
    ticket, received = statement.ticket, statement.received
    facts = [f"Ticket {ticket!r}, received {received!r}: {describe_outcome(statement)[0]}."]
    facts.append(f"Records: {describe_records(statement)}")
    if statement.open_reason:
        facts.append(OPEN_REASON_DESCRIPTIONS[statement.open_reason])
    if removal := statement.removal:
        facts.append(
            f"Verdict {removal.verdict} on {removal.created[:10]!r}, in the receipt {removal.receipt_digest!r}."
        )
    return facts


def render_statement(statement: Statement, document_name: str) -> str:
    """Return the HTML page of `statement`, whose signed document is the file `document_name`."""
    headline, explanation = describe_outcome(statement)
    removal = statement.removal
    residuals = removal.residuals if removal else [ResidualKind.EARLIER_MODELS, ResidualKind.TRAINING_DATA]
    return render_page(
        "statement.html",
        statement,
        headline=headline,
        explanation=explanation,
        ticket=format_ticket(statement.ticket),
        is_ticket_truncated=len(statement.ticket) > MAX_DISPLAYED_TICKET_LENGTH,
        records_description=describe_records(statement),
        status_description=describe_status(statement),
        residual_descriptions=[text for kind, text in RESIDUAL_DESCRIPTIONS.items() if kind in residuals],
        document_name=document_name,
    )
