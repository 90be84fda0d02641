"""Check the integrity of a result, a ledger or a statement, and list the requests behind a model."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from untrain.errors import InputError, format_count, format_values, validate_llm_extra
from untrain.ledger.format import MANIFEST_FILE
from untrain.provenance.id_lookup import INDEX_COLUMN, list_columns, look_up_ids, resolve_columns
from untrain.provenance.lineage import BRANCH_DETAIL, BRANCH_NOTE, read_metadata
from untrain.provenance.receipts import (
    RECEIPT_FILE,
    find_local_key,
    find_receipt_key,
    get_home_directory,
    read_receipt_document,
)
from untrain.provenance.settlement import compute_current_verdict, find_settling_index
from untrain.provenance.signing import compute_key_fingerprint, find_signature_problem
from untrain.results.audit import Verdict
from untrain.results.provenance import RequestSummary, SignatureStatus, VerificationResult
from untrain.results.receipt import PreviousRequest, Receipt
from untrain.results.statement import STATEMENT_FORMAT, Statement
from untrain.tables.names import normalize_column_name
from untrain.utils.io import StrPath, compute_file_digest, read_document

CONFIG_FILES = ("config.json", "adapter_config.json")
WEIGHT_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".skops", ".ubj", ".pkl", ".joblib")
RETRAINED_DIRECTORY = "retrained"  # for a Hugging Face model
UNSIGNED_NOTE = "A receipt of version 1 or 2 has no public-key signature. Only its secret key can authenticate it."
RERUN_HINT = "Run the request again on the original model"


def summarize_error(error: Exception) -> str:
    return textwrap.shorten(str(error), 300) or repr(error)


def describe_loading_info(loading_info: Mapping[str, Any]) -> str | None:
    """Return what is wrong in the result of `output_loading_info=True`, or None if every tensor was loaded."""
    actions = {"missing_keys": "initializes {} randomly", "unexpected_keys": "ignores {}"}
    problems = [
        action.format(f"the tensors {format_values(sorted(loading_info[key]), 3)}")
        for key, action in actions.items()
        if loading_info[key]
    ]
    return f"from_pretrained {' and '.join(problems)}" if problems else None


def _check_model_directory(directory: Path) -> str | None:
    if find_spec("transformers") is None and any(map(read_metadata, directory.glob("*.safetensors"))):
        return None  # weights with lineage metadata passed the reload check when they were saved
    validate_llm_extra()
    import transformers

    from untrain.models.checkpoints import read_architectures, read_json_object
    from untrain.models.loading import load_complete_model
    from untrain.utils.seeding import use_seed

    try:
        with use_seed(0):  # a missing tensor is drawn from the global generator
            if not (directory / "config.json").is_file():
                base_name = read_json_object(directory / "adapter_config.json")["base_model_name_or_path"]
                if Path(base_name).is_absolute() and not Path(base_name).is_dir():
                    return f"its base model {base_name} is missing. Restore it"
                load_complete_model(str(directory), "AutoModelForCausalLM", "auto", "cpu")
                return None
            architectures = read_architectures(directory) or [""]
            model_class = getattr(transformers, architectures[0], None)
            if model_class is None:
                return None  # only the user's own code can load their subclass
            _, loading_info = model_class.from_pretrained(
                str(directory), output_loading_info=True, device_map="meta", use_kernels=False
            )
    except Exception as error:
        return f"from_pretrained fails ({summarize_error(error)}). {RERUN_HINT}"
    problem = describe_loading_info(loading_info)
    return problem and f"{problem}. {RERUN_HINT}"


def find_loading_problems(directory: Path) -> list[str]:
    """Return a problem for each Hugging Face model in a result directory that does not load completely."""
    return [
        f"The model in {path} does not load as it was audited: {problem}."
        for path in (directory, directory / RETRAINED_DIRECTORY)
        if any((path / name).is_file() for name in CONFIG_FILES) and (problem := _check_model_directory(path))
    ]


def _find_file_problems(paths: dict[str, Path], receipt: Receipt) -> Iterator[str]:
    if not receipt.files:
        yield f"{RECEIPT_FILE} lists no files, so it covers no weights."
    for name, digest in receipt.files.items():
        if name not in paths:
            yield f"{name} is missing."
        elif compute_file_digest(paths[name]) != digest:
            yield f"{name} was changed."
    for name in sorted(set(paths) - set(receipt.files)):
        if name.endswith(WEIGHT_FILE_SUFFIXES):  # a loader might prefer these to the audited weights
            yield f"{name} holds weights that the receipt does not cover."


def _verify_ledger(path: Path) -> VerificationResult:
    from untrain.ledger.reader import Ledger  # which imports torch

    try:
        (ledger := Ledger(path)).verify()
    except InputError as error:
        return VerificationResult("ledger", [str(error)], False, [], [], [])
    ending = "It is cut short, after" if ledger.cut_short else "Its run ended after"
    notes = [f"{ending} {format_count(ledger.steps, 'step')}."]
    return VerificationResult("ledger", [], not ledger.cut_short, [], [], notes)


def _summarize_request(chain: list[PreviousRequest], index: int) -> RequestSummary:
    link, settling_index = chain[index], find_settling_index(chain, index)
    is_settled = link.verdict is not Verdict.EXACT and compute_current_verdict(chain, index) is Verdict.EXACT
    settled_by = settling_index + 1 if is_settled and settling_index is not None else None
    return RequestSummary(
        index + 1, link.method, link.created, link.verdict, len(link.records), link.id_column, settled_by
    )


def _iterate_chain_notes(chain: list[PreviousRequest], requests: list[RequestSummary]) -> Iterator[str]:
    for link, request in zip(chain, requests, strict=True):
        number = request.number
        if link.changed_since:
            yield f"Request {number + 1} did not begin with the weights that request {number} had audited."
        if link.may_restore_records and number > 1:
            yield f"Request {number} had a `base` or a training that may have seen the records of earlier requests."
        if not link.has_training_data and any(later.retrained_from for later in chain[number:]):
            yield f"Request {number} had no training data, so no retraining settles it."
    for number in sorted({request.settled_by for request in requests if request.settled_by}):
        if chain[number - 1].retrained_from == "base":
            yield f"Request {number} settles earlier ones provided that its starting weights never saw their records."


def _iterate_lookup_notes(chain: list[PreviousRequest], columns: list[str | None]) -> Iterator[str]:
    names = [name for name in columns if name is not None]
    keys = set(map(normalize_column_name, names))
    for number, link in enumerate(chain, 1):
        if names and keys.isdisjoint(map(normalize_column_name, list_columns([link]))):
            yield f"Request {number} had no id column {format_values(names)}, so no id was looked up in it."
        if link.selection is None:
            yield (
                f"Request {number} had a receipt of version 1 or 2, which does not record the values of --where. It "
                f"can answer only for {'row indices' if link.id_column is None else repr(link.id_column)}."
            )
    if not names:
        yield "These ids are row indices from 0, in the training data as it was at each request."


def _validate_column(chain: list[PreviousRequest], column: str | None) -> None:
    if not resolve_columns(chain, column):
        raise InputError(
            f"No request in this chain named the column {column!r}, so its values cannot be looked up. Give one of "
            f"{format_values([*list_columns(chain), INDEX_COLUMN])}; the last means row indices."
        )


def _verify_result(
    directory: Path, values: list[Any], column: str | None, public_key: Ed25519PublicKey | None
) -> VerificationResult:
    try:
        receipt, content = read_receipt_document(directory / RECEIPT_FILE)
    except InputError as error:
        return VerificationResult("result", [str(error)], False, [], [], [])
    if public_key is not None and (problem := find_signature_problem(receipt, content, public_key)):
        notes = [] if receipt.signature else [UNSIGNED_NOTE]
        problems = [f"{RECEIPT_FILE} {problem}."]
        return VerificationResult("result", problems, False, [], [], notes, signature=SignatureStatus.REJECTED)

    key = find_receipt_key(receipt)
    key_note = f"The receipt was made with the key {receipt.key_id}, which is not in {get_home_directory()}"
    if values and key is None:
        raise InputError(f"{key_note}, so no id can be looked up: a public key cannot. Point UNTRAIN_HOME at that key.")
    chain, notes = receipt.build_request_chain(), []
    if values:
        _validate_column(chain, column)
        notes += _iterate_lookup_notes(chain, resolve_columns(chain, column))
    signer: str | None
    if public_key is not None:
        signature, signer = SignatureStatus.PUBLIC_KEY, compute_key_fingerprint(public_key)
    elif key is not None:
        signature, signer = SignatureStatus.LOCAL_KEY, receipt.signer or None
    else:
        signature, signer = SignatureStatus.UNCHECKED, None
        hint = "Give the signer's public key with --public-key." if receipt.signature else UNSIGNED_NOTE
        notes.append(f"{key_note}. Its signature was not checked, so it and the files may have been replaced. {hint}")
    if BRANCH_DETAIL in receipt.method.details:
        notes.append(BRANCH_NOTE)
    requests = [_summarize_request(chain, index) for index in range(len(chain))]
    notes += _iterate_chain_notes(chain, requests)

    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    problems = list(_find_file_problems(paths, receipt)) or find_loading_problems(directory)
    if not problems and (other_names := sorted(paths.keys() - receipt.files.keys() - {RECEIPT_FILE})):
        notes.append(f"The receipt does not cover {format_values(other_names)}.")
    return VerificationResult(
        kind="result",
        problems=problems,
        settled=signature is not SignatureStatus.UNCHECKED,
        chain=requests,
        ids=look_up_ids(values, chain, key, column) if key is not None and values else [],
        notes=notes,
        signature=signature,
        digest=receipt.digest,
        signer=signer,
    )


def _verify_statement_file(path: Path, public_key: Ed25519PublicKey | None) -> VerificationResult:
    """Without `public_key`, use the local key's if the statement names that."""
    from untrain.provenance.statements import verify_statement  # which imports the page templates

    document_path = path.with_suffix(".json") if path.suffix == ".html" else path
    try:
        statement, content = read_document(document_path, Statement, STATEMENT_FORMAT)
    except InputError:
        return verify_statement(path, public_key)  # which reports the error
    signature = SignatureStatus.PUBLIC_KEY
    if public_key is None:
        local_key, signature = find_local_key(), SignatureStatus.LOCAL_KEY
        public_key = None if local_key is None else local_key.signing_key.public_key()
        if public_key is None or compute_key_fingerprint(public_key) != statement.signer:
            return replace(verify_statement(path, None), signature=SignatureStatus.UNCHECKED)
    result = verify_statement(path, public_key)
    if find_signature_problem(statement, content, public_key):
        return replace(result, signature=SignatureStatus.REJECTED)
    return replace(result, signature=signature, signer=statement.signer)


def check_integrity(
    directory: StrPath, ids: Any, column: str | None, public_key: Ed25519PublicKey | None
) -> VerificationResult:
    """All of `untrain.verify` but the reproduction."""
    path, values = Path(directory).expanduser(), list([ids] if np.isscalar(ids) else ids)
    if column is not None and not values:
        raise InputError(f"The column {column!r} would be ignored without ids. Give the values to look up in it.")
    if path.is_file() and path.name != RECEIPT_FILE:
        if values:
            raise InputError(f"{directory} is a file, and ids are looked up in a result directory. Give that instead.")
        return _verify_statement_file(path, public_key)
    if (path / RECEIPT_FILE).is_file():
        return _verify_result(path, values, column, public_key)
    if values or not (path / MANIFEST_FILE).exists():
        raise InputError(
            f"There is no {RECEIPT_FILE} in {directory}. Give a directory that `forget` wrote, or a statement's file."
        )
    if public_key is not None:
        raise InputError(f"{directory} is a ledger, which has no signature to check. Verify it without a public key.")
    return _verify_ledger(path)
