"""Keep a queue on its lineage when a result is saved elsewhere, by `forget` or by another queue."""

from pathlib import Path

from untrain.errors import InputError, warn_user
from untrain.provenance.id_lookup import VERDICTS_WORST_FIRST
from untrain.provenance.lineage import BRANCH_DETAIL
from untrain.provenance.receipts import RECEIPT_FILE, read_receipt
from untrain.provenance.saved_index import collect_row_digests, read_index
from untrain.provenance.settlement import compute_current_verdict
from untrain.provenance.supersession import LineagePosition
from untrain.queueing.state import QueueStore, read_model_receipt
from untrain.results.audit import Verdict
from untrain.results.receipt import Receipt
from untrain.results.requests import SavedModel


def find_superseding_directories(receipt: Receipt) -> list[Path]:
    """Return the saved results, newest first, that removed records which the model of `receipt` may still hold."""
    chain = receipt.build_request_chain()
    origins = frozenset([*receipt.output_model_digests, *(link.model_before for link in chain)])
    position = LineagePosition(origins, frozenset([receipt.method.details.get(BRANCH_DETAIL)]))
    unmet = position.find_unmet(read_index().requests.values(), collect_row_digests(chain), frozenset())
    return list(dict.fromkeys(Path(request.directory) for request in reversed(unmet)))


def _rank_removed_rows(receipt: Receipt) -> dict[str, int]:
    """Return the best verdict of each removed row for the model of `receipt`, as an index in `VERDICTS_WORST_FIRST`."""
    chain = receipt.build_request_chain()
    ranks: dict[str, int] = {}
    for index, link in enumerate(chain):
        rank = VERDICTS_WORST_FIRST.index(compute_current_verdict(chain, index))
        ranks |= {row: max(rank, ranks.get(row, rank)) for row in collect_row_digests([link])}
    return ranks


def _read_successor(directory: Path, current: Receipt) -> Receipt | None:
    """Return the receipt in `directory` if it has removed every record that `current` has, with no weaker verdict."""
    if not (directory / RECEIPT_FILE).is_file():
        return None
    receipt = read_receipt(directory / RECEIPT_FILE)
    ranks = _rank_removed_rows(receipt)
    is_superset = all(ranks.get(row, -1) >= rank for row, rank in _rank_removed_rows(current).items())
    has_passed = receipt.verdict in (Verdict.EXACT, Verdict.NO_LEAK_FOUND)
    return receipt if is_superset and has_passed else None


def update_current_model(store: QueueStore, requested: Path | None) -> None:
    """Make the result in `requested` the current model, or else the newest undamaged result that supersedes it."""
    if store.state.current is None:
        return
    current = read_model_receipt(store.directory, store.state.current)
    if requested is not None and (directory := requested.expanduser().resolve()) != store.get_current_directory():
        if (receipt := _read_successor(directory, current)) is None:
            raise InputError(
                f"The queue's current model is {store.get_current_directory()}, and {requested} is not a passing "
                "result that has removed the same records, with no weaker verdict. Omit it. For a newly trained model, "
                "start a new queue."
            )
        store.update(current=SavedModel(str(directory), receipt.model_after))
        return
    for directory in find_superseding_directories(current):
        if (receipt := _read_successor(directory, current)) is not None and not receipt.damaged:
            warn_user(f"The result in {directory} continues the queue's lineage, so it is the current model now.")
            store.update(current=SavedModel(str(directory), receipt.model_after))
            return
