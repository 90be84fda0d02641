"""The return value of `measure_leakage`."""

from dataclasses import dataclass, field
from pathlib import Path

from untrain.errors import format_count
from untrain.leakage.checkpoints import CheckpointStore
from untrain.reporting.leakage import render_leakage
from untrain.results import ExtendedResult
from untrain.results.leakage import LeakageReport
from untrain.utils.io import REPORT_FILE, RESULT_FILE, StrPath, atomic_directory, write_json


@dataclass(frozen=True, repr=False)
class LeakageResult(ExtendedResult[LeakageReport], LeakageReport):
    """The result of `measure_leakage`. It also has every field of `untrain.results.leakage.LeakageReport`.

    Attributes:
        scores: For each prompt, the scores of its answers in sampling order.
    """

    scores: list[list[float]] = field(compare=False)
    _checkpoint_store: CheckpointStore | None = field(compare=False)

    def save(self, folder: StrPath) -> Path:
        """Write result.json and report.html atomically, and delete the checkpoints for resuming.

        Args:
            folder: The output directory, which must be new or empty.

        Returns:
            The path of `folder`.

        Raises:
            InputError: If `folder` is not empty.
        """
        with atomic_directory(folder) as staging:
            write_json(staging / RESULT_FILE, self.result)
            (staging / REPORT_FILE).write_text(render_leakage(self.result), encoding="utf-8")
        if self._checkpoint_store:
            self._checkpoint_store.delete_checkpoints()
        return Path(folder)

    def __repr__(self) -> str:
        gate = f", gate {self.gate}" if self.gate else ""
        return f"<leakage of {format_count(len(self.prompts), 'prompt')}: at most {self.bound:.4g} each{gate}>"
