"""`untrain.load`: read a saved result into its typed dataclass."""

from pathlib import Path
from typing import Any

from untrain.errors import InputError
from untrain.provenance.receipts import read_receipt
from untrain.results import evaluation, leakage, method_comparison, receipt, unlearning, valuation
from untrain.utils.io import RESULT_FILE, StrPath, read_format, read_json

RESULT_TYPES: dict[str, type] = {
    **dict.fromkeys(unlearning.RESULT_FORMATS, unlearning.UnlearningReport),
    **dict.fromkeys(leakage.LEAKAGE_FORMATS, leakage.LeakageReport),
    method_comparison.METHODS_FORMAT: method_comparison.MethodTable,
    evaluation.EVALUATION_FORMAT: evaluation.EvaluationResult,
    evaluation.COMPARISON_FORMAT: evaluation.ComparisonResult,
    evaluation.SPLIT_FORMAT: evaluation.SplitResult,
    valuation.VALUES_FORMAT: valuation.ValuesResult,
    valuation.DIAGNOSIS_FORMAT: valuation.DiagnosisResult,
    valuation.IMPROVEMENT_FORMAT: valuation.ImprovementResult,
}


def load(path: StrPath) -> Any:
    """Load a saved result or receipt. No model is loaded.

    Args:
        path: A directory that untrain saved, or its result.json or receipt.json.

    Returns:
        The dataclass from `untrain.results` that the file's `format` names.

    Raises:
        InputError: If the file cannot be read, has an unknown format, or is a receipt that was changed.
    """
    file = source / RESULT_FILE if (source := Path(path).expanduser()).is_dir() else source
    if (file_format := read_format(file)) in receipt.RECEIPT_FORMATS:
        return read_receipt(file)
    if file_format not in RESULT_TYPES:
        raise InputError(f"{file} has the format {file_format!r}, which this version cannot load. Upgrade untrain.")
    return read_json(file, RESULT_TYPES[file_format], file_format)
