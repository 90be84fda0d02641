"""The inputs of a statement for every outcome and verdict, built from a stored receipt."""

from dataclasses import replace
from pathlib import Path

from untrain.results.audit import Verdict
from untrain.results.receipt import RECEIPT_FORMATS, Receipt
from untrain.results.statement import OpenReason, StatementInput, StatementOutcome
from untrain.results.unlearning import ResidualArtifact
from untrain.utils.io import read_document

EXACT_RECEIPT = read_document(Path(__file__).parent / "fixtures/result-2/receipt.json", Receipt, *RECEIPT_FORMATS)[0]
EDITED_RECEIPT = replace(
    EXACT_RECEIPT,
    verdict=Verdict.NO_LEAK_FOUND,
    method=replace(EXACT_RECEIPT.method, name="approximate"),
    recipe=None,
    still_held_by=[
        *EXACT_RECEIPT.still_held_by,
        ResidualArtifact("A ledger, with the records of each step, 4817 checkpoints", "/srv/private/ledger"),
        ResidualArtifact("The new model, through retained copies of 4817 records", None),
    ],
)


def create_input(outcome, receipt=None, row_count=None, unconfirmed_row_count=0, ticket="DSR-1042"):
    return StatementInput(ticket, "2026-03-02", StatementOutcome(outcome), row_count, receipt, unconfirmed_row_count)


INPUTS = {
    "exact": create_input("removed", EXACT_RECEIPT, 3),
    "erased": create_input("removed", EXACT_RECEIPT),
    "edited": create_input("removed", EDITED_RECEIPT, 3),
    "unconfirmed": create_input("removed", EDITED_RECEIPT, 3, 2),
    "not-found": create_input("not-found"),
    "repeated": create_input("already-removed", EXACT_RECEIPT),
    "repeated-unconfirmed": create_input("already-removed", EDITED_RECEIPT, 3, 2),
    **{str(reason): replace(create_input("open", row_count=3), open_reason=reason) for reason in OpenReason},
}
TICKETS = [
    "dsr-1",
    "DSR-1",
    "../../outside",
    "C:\\tickets\\7",
    "-rf",
    "CON",
    "<img src=x onerror=alert(1)>`<b>bold</b>` {{ 7 * 7 }}",
    "طلب حذف رقم 17",
    "שלום-17",
    "\u202e71-RSD\x00\n",
    "W" * 5000,
    "W" * 5000 + "2",
    "\ufdfd" * 200,
]
