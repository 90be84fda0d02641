"""Write and verify statements: for each request, an HTML page and a signed JSON document with the page's digest."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from untrain.errors import InputError, UntrainError, format_values
from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.signing import compute_key_fingerprint, find_signature_problem, sign_document
from untrain.reporting.statement import list_signed_facts, render_statement
from untrain.results import get_timestamp
from untrain.results.audit import Verdict
from untrain.results.provenance import VerificationResult
from untrain.results.receipt import Receipt
from untrain.results.statement import (
    STATEMENT_FORMAT,
    RemovalSummary,
    ResidualKind,
    Statement,
    StatementInput,
    StatementOutcome,
)
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import compute_file_digest, read_document, to_json

MAX_SLUG_LENGTH = 24
TICKET_DIGEST_LENGTH = 16
# The prefixes of the descriptions that every receipt stores.
RESIDUAL_PREFIXES = {"The earlier model": ResidualKind.EARLIER_MODELS, "The training data": ResidualKind.TRAINING_DATA}


def get_statement_name(ticket: str) -> str:
    """Return a file name stem that is valid on every file system, and distinct even if tickets differ only in case."""
    slug = re.sub("[^a-z0-9]+", "-", ticket.lower())[:MAX_SLUG_LENGTH].strip("-") or "ticket"
    return f"{slug}-{hashlib.sha256(ticket.encode()).hexdigest()[:TICKET_DIGEST_LENGTH]}"


def _classify_residual(artifact: ResidualArtifact) -> ResidualKind:
    """An unknown artifact without a path counts as part of the new model, which is the most cautious category."""
    default = ResidualKind.NEW_MODEL if artifact.path is None else ResidualKind.WORKING_FILES
    return next((kind for prefix, kind in RESIDUAL_PREFIXES.items() if artifact.what.startswith(prefix)), default)


def _summarize_removal(receipt: Receipt, verdict: Verdict) -> RemovalSummary:
    kinds = set(map(_classify_residual, receipt.still_held_by))
    return RemovalSummary(
        created=receipt.created,
        verdict=verdict,
        residuals=[kind for kind in ResidualKind if kind in kinds],
        receipt_digest=receipt.digest,
        model_digest=receipt.model_after,
    )


def _create_statement(request: StatementInput, created: str, signer: str) -> Statement:
    """Raise ValueError if the receipt does not support the outcome."""
    is_completed = request.outcome in (StatementOutcome.REMOVED, StatementOutcome.ALREADY_REMOVED)
    receipt = request.receipt if is_completed else None  # it would reveal that the batch removed another subject
    verdict = None if receipt is None else request.verdict or receipt.verdict
    if is_completed and verdict not in (Verdict.EXACT, Verdict.NO_LEAK_FOUND):
        raise ValueError(f"The outcome {request.outcome} of {request.ticket!r} needs a receipt with a passing verdict.")
    if receipt and not receipt.digest:
        raise ValueError(f"The receipt of {request.ticket!r} has no digest. Read it from the saved result.")
    return Statement(
        format=STATEMENT_FORMAT,
        created=created,
        ticket=request.ticket,
        received=request.received,
        outcome=request.outcome,
        row_count=request.row_count,
        unconfirmed_row_count=request.unconfirmed_row_count,
        open_reason=request.open_reason if request.outcome is StatementOutcome.OPEN else None,
        removal=_summarize_removal(receipt, verdict) if receipt and verdict else None,
        signer=signer,
    )


def _replace_file(path: Path, content: bytes) -> None:
    """Unlike `atomic_file`, skip fsync, which would dominate a large batch. A statement can be written again."""
    staging = path.with_name(f".{path.name}.partial")
    staging.write_bytes(content)
    staging.replace(path)


def write_statements(directory: Path, requests: Iterable[StatementInput]) -> list[Path]:
    """Write the page and the signed document of each request, replacing those of its ticket. Return the pages."""
    signing_key, created = ReceiptKey().signing_key, get_timestamp()
    signer = compute_key_fingerprint(signing_key.public_key())
    statements = [_create_statement(request, created, signer) for request in requests]
    if repeated := [ticket for ticket, count in Counter(item.ticket for item in statements).items() if count > 1]:
        raise ValueError(f"`requests` repeats the tickets {format_values(repeated)}, and a ticket has one statement.")
    page_paths = [directory / f"{get_statement_name(statement.ticket)}.html" for statement in statements]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for statement, page_path in zip(statements, page_paths, strict=True):
            document_path = page_path.with_suffix(".json")
            page = render_statement(statement, document_path.name).encode()
            signed = sign_document(replace(statement, page_digest=hashlib.sha256(page).hexdigest()), signing_key)
            _replace_file(page_path, page)
            _replace_file(document_path, to_json(signed))
    except OSError as error:
        raise UntrainError(f"Cannot write the statements to {directory}: {error}.") from error
    return page_paths


def verify_statement(path: Path, public_key: Ed25519PublicKey | None) -> VerificationResult:
    """Check the signature of a statement, and the digest of its page. `path` is either of the two files."""
    document_path = path.with_suffix(".json") if path.suffix == ".html" else path
    page_path = path.with_suffix(".html")
    if not document_path.is_file():
        raise InputError(f"There is no signed file {document_path}, without which a statement cannot be checked.")
    try:
        statement, content = read_document(document_path, Statement, STATEMENT_FORMAT)
    except InputError as error:
        return VerificationResult("statement", [str(error)], False, [], [], [])
    if public_key and (problem := find_signature_problem(statement, content, public_key)):
        return VerificationResult("statement", [f"{document_path.name} {problem}."], False, [], [], [])
    problems, notes = [], list_signed_facts(statement)
    if public_key is None:
        notes.insert(0, "The signature was not checked, so this statement may be forged. Give --public-key FILE.")
    if not page_path.is_file():
        notes.append(f"The page {page_path.name} is absent, so it was not checked. Compare your copy with the above.")
    elif compute_file_digest(page_path) != statement.page_digest:
        problems.append(f"{page_path.name} is not the page that was signed.")
    return VerificationResult("statement", problems, public_key is not None, [], [], notes)
