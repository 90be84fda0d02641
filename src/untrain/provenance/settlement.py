"""Settlement: when a later exact retraining makes the verdict of an earlier request exact."""

from untrain.results.audit import Verdict
from untrain.results.receipt import PreviousRequest


def is_settled_by(chain: list[PreviousRequest], index: int, later_index: int) -> bool:
    """Return whether the weights of `chain[later_index]` were trained without the records of `chain[index]`.

    The audit of `base` compares it with the training data of the later request. That is evidence about the earlier
    records only if no training on other data came between, and no audit since has rejected a `base`.
    """
    start = chain[later_index].retrained_from
    if start is None or not chain[index].has_training_data:  # a `forget_set` is not part of the training data
        return False
    return start == "scratch" or all(
        link.is_base_rejected is False and not link.changed_since for link in chain[index:later_index]
    )


def find_settling_index(chain: list[PreviousRequest], index: int) -> int | None:
    """Return the index of the first later request that settles `chain[index]`, apart from its retained copies."""
    return next((later for later in range(index + 1, len(chain)) if is_settled_by(chain, index, later)), None)


def compute_current_verdict(chain: list[PreviousRequest], index: int) -> Verdict:
    """Return the verdict of `chain[index]` as it applies to the weights of the chain's last request."""
    verdict = chain[index].verdict
    has_copies = any(record.copy_retained for record in chain[index].records)
    for later in range(index + 1, len(chain)):
        if is_settled_by(chain, index, later) and not has_copies:
            verdict = Verdict.EXACT
        elif (chain[later - 1].changed_since or chain[later].may_restore_records) and verdict is not Verdict.LEAKS:
            verdict = Verdict.INCONCLUSIVE
    return verdict
