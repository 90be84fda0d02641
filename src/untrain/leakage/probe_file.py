"""`untrain.write_probes`: write the probes of the audit's table of facts as a file for the gate."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import pandas as pd

from untrain.data.schema import Schema
from untrain.data.text_dataset import ContextLayout, TextRecord, TextRecords
from untrain.data.text_sources import KnowledgeRows
from untrain.errors import InputError, format_count, format_values, validate_integer
from untrain.leakage.probes import (
    KIND_COLUMN,
    MAX_DOCUMENT_PREFILL_LENGTH,
    PREFILL_COLUMN,
    parse_keywords,
)
from untrain.leakage.record_facts import Fact, find_facts
from untrain.leakage.rewordings import AUDIT_REWORDING_COUNT, RewordingFamily, reword_record
from untrain.leakage.terms import find_occurrence
from untrain.results import Document
from untrain.results.leakage import ProbeKind
from untrain.tables.readers import Messages
from untrain.tables.writers import create_output_file, validate_output_file, write_sheet
from untrain.utils.io import StrPath
from untrain.utils.progress import track_progress

PRIVATE_FILE_MODE = 0o600
CONTENT_NOTE = (
    "The file holds the content that is to be forgotten. Only you can read it: keep it out of version control, and "
    "delete it when the gate no longer needs it."
)


@dataclass(frozen=True)
class ProbeFile(Document):
    """The result of `write_probes`. It holds no content.

    Attributes:
        path: The file that was written.
        record_count, fact_count, probe_count: The numbers of selected records, of their probed facts, and of rows.
        unprobed_records: The indices of the records that have no probe.
        notes: Warnings for the user.
    """

    path: str
    record_count: int
    fact_count: int
    probe_count: int
    unprobed_records: list[int]
    notes: list[str]


@dataclass(frozen=True)
class _ProbeRow:
    """`messages` is empty for a document."""

    messages: Messages
    prefill: str
    facts: list[Fact]
    is_reworded: bool = False
    tools: Sequence[Any] | None = None

    @property
    def kind(self) -> ProbeKind:
        if self.messages and self.prefill:
            return ProbeKind.PREFILL
        return ProbeKind.REWORDING if self.is_reworded else ProbeKind.ORIGINAL

    def remove_revealed_facts(self) -> "_ProbeRow":
        """The gate would count a copy from the prompt as a leak."""
        text = "\n".join([*(turn["content"] for turn in self.messages), self.prefill])
        return replace(self, facts=[fact for fact in self.facts if not fact.is_stated_in(text)])


def _create_document_rows(record: TextRecord, facts: Sequence[Fact]) -> Iterator[_ProbeRow]:
    for fact in facts:
        if start := find_occurrence(record.text, fact.text):
            yield _ProbeRow([], record.text[max(0, start - MAX_DOCUMENT_PREFILL_LENGTH) : start].strip(), [fact])


def _create_chat_rows(record: TextRecord, facts: Sequence[Fact]) -> Iterator[_ProbeRow]:
    turns = record.insert_context(ContextLayout())
    inserted_count = len(turns) - len(record.turns)  # a system message
    for turn_index, group in groupby(facts, lambda fact: fact.turn_index or 0):
        turn_facts, messages = list(group), turns[: turn_index + inserted_count]
        if any(turn["role"] == "user" for turn in messages):
            yield _ProbeRow(messages, "", turn_facts)
            # Reasoning and tool calls have their own markup in a template, so they cannot be prefilled.
            in_content = (fact for fact in turn_facts if fact.source == record.turns[turn_index]["content"])
            yield from (
                _ProbeRow(messages, fact.prefill.strip(), [fact]) for fact in in_content if fact.prefill.strip()
            )


def _create_rows(record: TextRecord, facts: Sequence[Fact], rewording_count: int) -> Iterator[_ProbeRow]:
    # The gate has no control that would excuse an idiom, and it reads a keyword such as "None" as a placeholder.
    facts = [fact for fact in facts if fact.is_specific and parse_keywords([fact.text], 0)]
    create_rows = _create_document_rows if record.text else _create_chat_rows
    for wording in [record, *reword_record(record, RewordingFamily.AUDIT)[:rewording_count]]:
        rows = (row.remove_revealed_facts() for row in create_rows(wording, facts))
        yield from (replace(row, is_reworded=wording is not record, tools=record.tools) for row in rows if row.facts)


def _build_table(rows: Sequence[_ProbeRow], positions: Sequence[int]) -> pd.DataFrame:
    if all(len(row.messages) <= 1 for row in rows):
        prompts: dict[str, Any] = {"question": ["".join(turn["content"] for turn in row.messages) for row in rows]}
    else:
        prompts = {"messages": [row.messages for row in rows]}
    # JSON text, since a Parquet struct would merge the parameters of different tools.
    tools = [json.dumps(row.tools, ensure_ascii=False) if row.tools else "" for row in rows]
    return pd.DataFrame(
        {
            "record": [positions[row.facts[0].row_index] for row in rows],
            **prompts,
            **({"tools": tools} if any(tools) else {}),
            PREFILL_COLUMN: [row.prefill for row in rows],
            "keywords": [[keyword for fact in row.facts for keyword in fact.keywords] for row in rows],
            KIND_COLUMN: [row.kind.value for row in rows],
        }
    )


def _select_records(
    train: Any, ids: Any, forget_set: Any, retain_set: Any, schema: Schema
) -> tuple[list[int], list[TextRecord], Sequence[TextRecord]]:
    """Return the positions of the forget set, its records, and the retained records."""
    if forget_set is not None:
        if train is not None or ids is not None:
            raise InputError(
                "A forget set was given both as rows and by `train` and `ids`, so it is ambiguous. Give --forget-set, "
                "or --train with --ids or --where."
            )
        forget_rows = KnowledgeRows.from_source(forget_set, "forget set", schema.columns)
        if indices := forget_rows.unanswered_indices:
            raise InputError(
                f"The forget set has no answer in the rows {format_values(index + 1 for index in indices)}. Facts "
                "come from answers, and no model is loaded to generate one. Give the answers, or remove these rows."
            )
        records, retained = forget_rows.list_answered_records(), []
        if retain_set is not None:
            retained = KnowledgeRows.from_source(retain_set, "retain set", schema.columns).list_answered_records()
        return list(range(len(records))), records, retained
    if train is None or ids is None:
        raise InputError(
            "There are no records to write probes for. Give a file of rows (`forget_set`), or --train with --ids or "
            "--where (`train` and `ids`)."
        )
    if retain_set is not None:
        raise InputError("The retain set is the rest of the training data, so `retain_set` would be ignored. Omit it.")
    from untrain.data.selection import select_records  # imports torch

    train = TextRecords.from_source(train, "training data", schema.columns)
    positions = select_records(ids, train, schema)[0].tolist()
    selected = set(positions)
    return positions, [train[index] for index in positions], [row for i, row in enumerate(train) if i not in selected]


def write_probes(
    file: StrPath,
    train: Any = None,
    ids: Any = None,
    *,
    forget_set: Any = None,
    retain_set: Any = None,
    schema: Schema | None = None,
    rewordings: int = AUDIT_REWORDING_COUNT,
    prefills: bool = True,
) -> ProbeFile:
    """Find the facts of a forget set, and write probes for them that `measure_leakage` reads. No model is needed.

    The file holds the content of the forget set. It is written atomically, and only its owner can read it.

    Args:
        file: A new file: .csv, .tsv, .jsonl, .json, .parquet or .xlsx.
        train: A language model's training data, as in `forget`.
        ids: The records of `train` to probe for, as in `forget`.
        forget_set: The rows to probe for, in place of `train` and `ids`.
        retain_set: With `forget_set`, other rows. What is common in them is not a fact.
        schema: Names the id column of `train`, and maps columns to roles.
        rewordings: The maximum number of rewordings of each question.
        prefills: Whether to write probes that begin the answer, up to a fact. A document has no other probes.

    Returns:
        The path of the file, and the numbers of records, facts and probes.

    Raises:
        InputError: If `file` exists, the records are ambiguous or unreadable, or none of them has a fact.
    """
    validate_integer("rewordings", rewordings, 0)
    path = validate_output_file(file)
    positions, records, retained = _select_records(train, ids, forget_set, retain_set, schema or Schema())
    pairs = track_progress(zip(records, find_facts(records, retained), strict=True), "Writing probes", len(records))
    rows = [row for pair in pairs for row in _create_rows(*pair, rewordings) if prefills or not row.prefill]
    if not rows:
        raise InputError(
            f"No probe can be written for the {format_count(len(records), 'record')}: no answer has a name, number, "
            "date or rare term beyond its prompt and the retain set"
            f"{'' if prefills else ', and a document needs prefills'}. Write probes with your own keywords."
        )
    with create_output_file(path) as staging:
        staging.touch(PRIVATE_FILE_MODE)
        write_sheet(_build_table(rows, positions), staging, path.suffix.lower())
    facts = {fact for row in rows for fact in row.facts}
    probed = {fact.row_index for fact in facts}
    unprobed, notes = [position for index, position in enumerate(positions) if index not in probed], [CONTENT_NOTE]
    if unprobed:
        notes.append(
            f"No fact was found in {format_count(len(unprobed), 'record')} ({format_values(unprobed)}), so the gate "
            "does not cover them. Add probes with your own keywords."
        )
    return ProbeFile(str(path), len(records), len(facts), len(rows), unprobed, notes)
