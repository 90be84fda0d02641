import json
from pathlib import Path

import pytest

from untrain.reporting.checks import CHECK_DESCRIPTIONS
from untrain.results.audit import CheckKind, CheckResult, CheckStatus, format_check_name

STORED_RESULT = Path(__file__).parents[1] / "fixtures" / "result-1" / "result.json"


def parse_kind(name: str) -> CheckKind | None:
    return CheckResult(name, CheckStatus.CLEAR, "", "AUC").kind


def test_every_kind_has_a_description() -> None:
    assert set(CHECK_DESCRIPTIONS) == set(CheckKind)


@pytest.mark.parametrize("qualifier", ["", "of class 2", "by online LiRA"])
def test_kind_is_the_inverse_of_format_check_name(qualifier: str) -> None:
    assert [parse_kind(format_check_name(kind, qualifier)) for kind in CheckKind] == list(CheckKind)


def test_stored_check_names_resolve_to_a_kind() -> None:
    audit = json.loads(STORED_RESULT.read_text())["audit"]
    kinds = {check["name"]: parse_kind(check["name"]) for check in audit["checks"] + audit["further"]}
    assert kinds["relapse"] is CheckKind.RELEARNING
    assert None not in kinds.values()


@pytest.mark.parametrize("name", ["custom loss", "fitness", "earlier", ""])
def test_user_defined_check_has_no_kind(name: str) -> None:
    assert parse_kind(name) is None
