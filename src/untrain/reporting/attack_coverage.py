"""The audit's checks, grouped by the attacks that paragraph 55 of EDPB Opinion 28/2024 lists."""

from dataclasses import dataclass
from enum import StrEnum

from untrain.reporting.checks import STATUS_LABELS
from untrain.results.audit import CheckKind, CheckResult, CheckStatus
from untrain.results.unlearning import UnlearningReport

MEMBERSHIP_KINDS = frozenset(
    {
        CheckKind.MEMBERSHIP,
        CheckKind.REMAINING_SIGNAL,
        CheckKind.INDIVIDUAL_RECORDS,
        CheckKind.RELEARNING,
        CheckKind.LIRA,
        CheckKind.RMIA,
        CheckKind.ONLINE_LIRA,
        CheckKind.SHADOW_ATTACK,
        CheckKind.LOSS,
        CheckKind.ZLIB,
        CheckKind.REFERENCE,
        CheckKind.MIN_K,
        CheckKind.MIN_K_PLUS,
        CheckKind.QUESTIONS,
    }
)
REGURGITATION_KINDS = frozenset(
    {
        CheckKind.FACTS,
        CheckKind.EXTRACTION,
        CheckKind.HARD_TOKENS,
        CheckKind.SAMPLING,
        CheckKind.PARAPHRASES,
        CheckKind.SINGLE_ROWS,
    }
)
# These attack a modified model: by membership inference, or without training data by probing for facts.
RECOVERY_KINDS = frozenset(
    {CheckKind.RECOVERY, CheckKind.PARTIAL_RELEARNING, CheckKind.QUANTIZATION, CheckKind.WITHOUT_ADAPTER}
)


class CoverageStatus(StrEnum):
    LEAK = "Run, and found a leak"
    RUN = "Run"
    UNSETTLED = "No conclusion"
    NOT_RUN = "Not run"


@dataclass(frozen=True)
class AttackCoverage:
    """One row of the table. `check_titles` lists the audit's checks of this attack, by the label of their status."""

    attack: str
    status: CoverageStatus
    check_titles: dict[str, list[str]]
    note: str


def _summarize_attack(attack: str, checks: list[CheckResult], note: str = "") -> AttackCoverage:
    """A check that was skipped or had no power does not count as run."""
    titles = {status: [check.title for check in checks if check.status is status] for status in STATUS_LABELS}
    conclusions = {
        CheckStatus.LEAK: CoverageStatus.LEAK,
        CheckStatus.CLEAR: CoverageStatus.RUN,
        CheckStatus.UNSETTLED: CoverageStatus.UNSETTLED,
    }
    coverage = next((conclusions[status] for status in conclusions if titles[status]), CoverageStatus.NOT_RUN)
    labeled_titles = {STATUS_LABELS[status]: group for status, group in titles.items() if group}
    return AttackCoverage(attack, coverage, labeled_titles, note or ("" if checks else "This audit has no such check."))


def list_attack_coverage(result: UnlearningReport) -> list[AttackCoverage]:
    """Return the attacks in the order of the paragraph, whose first item names two."""
    checks = [*result.audit.checks, *result.audit.further]

    def select_checks(kinds: frozenset[CheckKind]) -> list[CheckResult]:
        return [check for check in checks if check.kind in kinds]

    membership_kinds, regurgitation_kinds = MEMBERSHIP_KINDS | RECOVERY_KINDS, REGURGITATION_KINDS
    if not result.scope.has_training_data:
        membership_kinds, regurgitation_kinds = MEMBERSHIP_KINDS, REGURGITATION_KINDS | RECOVERY_KINDS
    inversions = select_checks(frozenset({CheckKind.INVERSION}))
    inversion_note = "It targets a whole class, and not a single record." if inversions else ""
    return [
        _summarize_attack("(i) Attribute inference", []),
        _summarize_attack("(i) Membership inference", select_checks(membership_kinds)),
        _summarize_attack("(ii) Exfiltration", []),
        _summarize_attack("(iii) Regurgitation", select_checks(regurgitation_kinds)),
        _summarize_attack("(iv) Model inversion", inversions, inversion_note),
        _summarize_attack("(v) Reconstruction", []),
    ]
