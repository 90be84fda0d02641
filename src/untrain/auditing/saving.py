"""Write the result directory of `forget` or `audit`."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from untrain.errors import InputError
from untrain.provenance.lineage import embed_lineage
from untrain.provenance.receipts import RECEIPT_FILE, ReceiptKey, sign_receipt
from untrain.provenance.store import resolve_fingerprint
from untrain.reporting.unlearning import render_unlearning_report
from untrain.results.receipt import Receipt
from untrain.results.unlearning import UnlearningReport
from untrain.tasks.model_format import MODEL_FILE, ModelFormat
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, compute_file_digest, write_json


def _list_fingerprints(models: Iterable[Any], model_format: ModelFormat, receipt: Receipt) -> list[str]:
    """Return the cast fingerprints of `models`, except those that the original model has too."""
    fingerprints = {fingerprint for model in models for fingerprint in model_format.compute_fingerprints(model)}
    return sorted(value for value in fingerprints if resolve_fingerprint(value) in receipt.output_model_digests)


def write_result_directory(
    directory: StrPath,
    report: UnlearningReport,
    *,
    model: Any = None,
    retrained: Any,
    receipt: Receipt | None,
    model_format: ModelFormat,
) -> None:
    """Write `directory` atomically, after reloading each staged model and comparing it with the audited one.

    The lineage of `receipt` goes into the metadata of safetensors files. receipt.json is written only with `model`.
    """
    models: dict[str, Any] = {}  # by path in the output directory
    for audited, digest, is_reference in (
        (model, report.model_after, False),
        (retrained, report.model_retrained, True),
    ):
        if audited is None:
            continue
        models[name := model_format.get_path(is_reference=is_reference)] = audited
        if model_format.compute_digest(audited) != digest:
            raise InputError(
                f"The weights for {name or MODEL_FILE} changed after the audit, so its findings no longer describe "
                "them. Save before you train, cast or run the model in train mode, or work on a copy."
            )
    output_directory = Path(directory).expanduser().resolve()
    with atomic_directory(directory) as staging:
        for name, audited in models.items():
            model_format.write_model(audited, staging / name, output_directory / name)
        if receipt is not None:
            embed_lineage(staging, receipt, _list_fingerprints(models.values(), model_format, receipt))
        for name, audited in models.items():
            model_format.check_saved_model(audited, staging / name)
        write_json(staging / RESULT_FILE, report)
        for path in staging.rglob("*.safetensors"):  # safetensors creates files with mode 600
            shutil.copymode(staging / RESULT_FILE, path)
        (staging / REPORT_FILE).write_text(render_unlearning_report(report), encoding="utf-8")
        if receipt is not None and model is not None:
            files = sorted(path for path in staging.rglob("*") if path.is_file())
            digests = {path.relative_to(staging).as_posix(): compute_file_digest(path) for path in files}
            write_json(staging / RECEIPT_FILE, sign_receipt(replace(receipt, files=digests), ReceiptKey()))
