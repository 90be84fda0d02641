"""Carry the column mapping of the previous request over, since its digests are of rows that were read with it."""

from dataclasses import replace
from typing import Any

from untrain.data.column_mapping import COLUMNS_DETAIL, RecordedMapping
from untrain.data.schema import Schema
from untrain.data.text_dataset import TextRecords
from untrain.errors import InputError, format_count, format_values
from untrain.provenance.receipts import ReceiptKey, shorten_digest
from untrain.provenance.saved_index import collect_row_digests
from untrain.results.receipt import Receipt


def get_recorded_mapping(receipt: Receipt) -> RecordedMapping:
    return RecordedMapping.from_detail(receipt.method.details.get(COLUMNS_DETAIL))


def inherit_mapping(schema: Schema, receipt: Receipt | None) -> Schema:
    """Return `schema` with the column mapping of `receipt`, unless it has its own."""
    return schema if receipt is None or schema.columns else replace(schema, columns=get_recorded_mapping(receipt))


def validate_mapping_change(request: Any, receipt: Receipt | None) -> None:
    """Raise InputError if the retain set has a removed row, which only the previous mapping would recognize."""
    train, split = getattr(request, "train", None), request.split
    if receipt is None or not isinstance(train, TextRecords) or not split.history.chain:
        return
    if (recorded := get_recorded_mapping(receipt)) == train.mapping:
        return
    key, removed_digests = ReceiptKey(), collect_row_digests(split.history.chain)
    fingerprints = train.compute_mapped_fingerprints(split.retain_indices.tolist(), recorded)
    indices = [index for index, value in fingerprints.items() if shorten_digest(key.hash_row(value)) in removed_digests]
    if indices:
        raise InputError(
            f"The previous request removed {format_count(len(indices), 'row')}, at {format_values(indices)}, under the "
            f"column mapping {dict(recorded)}. Under {dict(train.mapping)} they would be trained on again. Use the "
            "previous mapping, add these rows to the request, or delete them from the data."
        )
