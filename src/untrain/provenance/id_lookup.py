"""Look up ids and selected values in a chain of requests. Like all of `verify`, it does not import torch."""

from collections.abc import Iterable
from dataclasses import replace

from untrain.provenance.receipts import ReceiptKey
from untrain.provenance.settlement import find_settling_index, is_settled_by
from untrain.results.audit import Verdict
from untrain.results.provenance import IdCoverage, IdStatus
from untrain.results.receipt import PreviousRequest, RecordDigest
from untrain.tables.names import EMAIL_PATTERN, normalize_column_name, normalize_value

INDEX_COLUMN = "position"  # as `column`: the row indices of the requests that had no id column
VERDICTS_WORST_FIRST = (Verdict.LEAKS, Verdict.INCONCLUSIVE, Verdict.NO_LEAK_FOUND, Verdict.EXACT)


def list_case_variants(name: str) -> set[str]:
    return {name, name.casefold(), name.lower(), name.upper(), name.title(), name.capitalize()}


def fold_email(value: str) -> str:
    """An email address matches in any letter case, and any other value only as it is spelled."""
    return value.casefold() if EMAIL_PATTERN.fullmatch(value) else value


def list_columns(chain: list[PreviousRequest]) -> list[str]:
    """Return the id columns of `chain` and the columns that it selected by, each once, oldest first."""
    names = (name for link in chain for name in (link.id_column, *(subject.column for subject in link.subjects)))
    return list(dict.fromkeys(name for name in names if name is not None))


def _get_column_key(column: str | None) -> str | None:
    return None if column is None else normalize_column_name(column)


def _group_records(link: PreviousRequest) -> dict[tuple[str | None, str], list[RecordDigest]]:
    """Return the records of `link` by column key and value digest. The key of row indices is None."""
    groups: dict[tuple[str | None, str], list[RecordDigest]] = {}
    id_key = _get_column_key(link.id_column)
    for record in link.records:
        groups.setdefault((id_key, record.id), []).append(record)
    for subject in link.subjects:
        records = groups.setdefault((_get_column_key(subject.column), subject.id), [])
        records += (link.records[index] for index in subject.records)
    return groups


class _ChainIndex:
    """Hash tables over a chain, so that a lookup does not depend on the number of records."""

    def __init__(self, chain: list[PreviousRequest]) -> None:
        self.chain = chain
        self._groups = list(map(_group_records, chain))
        self._retained = [
            {_get_column_key(name): set(digests) for name, digests in link.retained_digests.items()} for link in chain
        ]
        self._settling_indices = [find_settling_index(chain, index) for index in range(len(chain))]

    def is_retained(self, index: int, column: str | None, digests: set[str]) -> bool | None:
        """Return whether the retain set of `chain[index]` had the value in `column`, or None if it was not searched."""
        retained = self._retained[index].get(_get_column_key(column))
        return None if retained is None else not retained.isdisjoint(digests)

    def _find_later_risk(self, index: int, column: str | None, digests: set[str]) -> tuple[IdStatus, str] | None:
        """Return why training after the request `chain[index]` used, or may have used, the value's rows."""
        risk = None
        for later, link in enumerate(self.chain[index + 1 :], index + 1):
            is_retained = self.is_retained(later, column, digests)
            is_excluded = column is None or self.chain[index].id_column == link.id_column == column
            is_absent = is_retained is False or (is_retained is None and is_excluded)
            if is_retained:
                risk = IdStatus.NEWER_ROWS, f"request {later + 1} retained other rows with it"
            elif is_absent and is_settled_by(self.chain, index, later):
                risk = None
            elif risk is not None:
                continue
            elif not is_absent and link.has_training_data:
                risk = IdStatus.UNCONFIRMED, f"request {later + 1} does not record whether it retained rows with it"
            elif self.chain[later - 1].changed_since:
                risk = IdStatus.UNCONFIRMED, f"the weights were changed outside untrain before request {later + 1}"
            elif link.may_restore_records:
                risk = IdStatus.UNCONFIRMED, f"request {later + 1} had a `base` or a training that may have seen it"
        return risk

    def _describe_removal(self, value: str, column: str | None, index: int, records: list[RecordDigest]) -> IdCoverage:
        link, has_copy = self.chain[index], any(record.copy_retained for record in records)
        settling_index = None if has_copy or link.verdict is Verdict.EXACT else self._settling_indices[index]
        coverage = IdCoverage(
            id=value,
            covered=True,
            request=index + 1,
            copy_retained=has_copy,
            status=IdStatus.COVERED,
            column=column,
            verdict=link.verdict if settling_index is None else Verdict.EXACT,
            settled_by=None if settling_index is None else settling_index + 1,
            has_rows=bool(records),
        )
        if records or link.retrained_from is not None or settling_index is not None:
            return coverage
        return _set_status(coverage, IdStatus.NO_ROWS, "no exact retraining followed, so nothing removed it")

    def look_up(self, value: str, column: str | None, digests: set[str]) -> IdCoverage | None:
        """Return None if no request named `value` in `column`."""
        keys = [(_get_column_key(column), digest) for digest in sorted(digests)]
        matches = {
            index: [record for key in keys for record in groups.get(key, ())]
            for index, groups in enumerate(self._groups)
            if any(key in groups for key in keys)
        }
        if not matches:
            return None
        # Each row has the verdict of the last request that named it, and the value has the worst of its rows.
        last_index = max(matches)
        index_by_row = {record.row: index for index, records in matches.items() for record in records}
        indices = sorted({last_index, *index_by_row.values()}, reverse=True)
        coverage = min((self._describe_removal(value, column, index, matches[index]) for index in indices), key=_rank)
        is_id_column = _get_column_key(self.chain[last_index].id_column) == _get_column_key(column)
        has_retained_id = is_id_column and any(record.id_retained for record in matches[last_index])
        if has_retained_id or self.is_retained(last_index, column, digests):
            return _set_status(replace(coverage, request=last_index + 1), IdStatus.PARTIAL, None)
        risk = self._find_later_risk(last_index, column, digests)
        return _set_status(coverage, *risk) if risk and coverage.covered else coverage

    def find_other_meaning(self, coverage: IdCoverage, digests: set[str], columns: list[str]) -> str | None:
        """Return what else the value may denote, which was not removed. `columns` are those of the chain."""
        assert coverage.request is not None
        is_id = self.chain[coverage.request - 1].id_column == coverage.column
        later_links = list(enumerate(self.chain))[coverage.request - 1 :]
        for index, link in later_links:
            for column in columns if is_id else link.retained_digests:
                if _get_column_key(column) != _get_column_key(coverage.column) and self.is_retained(
                    index, column, digests
                ):
                    return f"a value of the column {column!r} in the retain set"
        has_index_request = any(link.id_column is None and not link.subjects for link in self.chain)
        return "a row index" if not is_id and has_index_request and coverage.id.isdecimal() else None


def _set_status(coverage: IdCoverage, status: IdStatus, reason: str | None) -> IdCoverage:
    return replace(coverage, status=status, covered=status is IdStatus.UNCONFIRMED, reason=reason)


def _rank(coverage: IdCoverage) -> tuple[bool, bool, int, bool]:
    """The sort key that puts the least favorable answer first."""
    verdict_rank = VERDICTS_WORST_FIRST.index(coverage.verdict or Verdict.LEAKS)
    return coverage.covered, coverage.status is IdStatus.COVERED, verdict_rank, not coverage.copy_retained


def resolve_columns(chain: list[PreviousRequest], column: str | None) -> list[str | None]:
    """Return the columns of `chain` that a lookup in `column` searches. None stands for row indices.

    Without `column`, row indices are searched only if the chain names no column, so that the index 7 is not mistaken
    for the id 7.
    """
    columns = {normalize_column_name(name): name for name in list_columns(chain)}
    if column is None:
        return [*columns.values()] or [None]
    if (key := normalize_column_name(column)) in columns:
        return [columns[key]]
    return [None] if key == INDEX_COLUMN else []


def look_up_ids(
    values: Iterable[object], chain: list[PreviousRequest], key: ReceiptKey, column: str | None = None
) -> list[IdCoverage]:
    """Return the coverage of each of `values` by the requests of `chain`, whose digests were made with `key`.

    Args:
        column: The column that `values` belong to. By default every column that the chain named is searched, and a
            value that also denotes retained rows is `ambiguous`.
    """
    index, columns, chain_columns = _ChainIndex(chain), resolve_columns(chain, column), list_columns(chain)

    def look_up_value(value: str) -> IdCoverage:
        spellings = list_case_variants(value) if EMAIL_PATTERN.fullmatch(value) else {value}
        digests = {digest for spelling in spellings for digest in key.list_value_digests(spelling)}
        if not (matches := list(filter(None, (index.look_up(value, name, digests) for name in columns)))):
            return IdCoverage(value, False, None, None)
        coverage = min(matches, key=_rank)
        if column is not None or coverage.column is None or not coverage.covered:
            return coverage
        meaning = index.find_other_meaning(coverage, digests, chain_columns)
        return _set_status(coverage, IdStatus.AMBIGUOUS, f"it is also {meaning}") if meaning else coverage

    return [look_up_value(normalize_value(value)) for value in values]
