"""The checkpoints from which an interrupted leakage measurement resumes."""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from untrain.generation.config import DecodingConfig
from untrain.leakage.probes import Probe
from untrain.leakage.prompt_statistics import STATISTICS_FORMATS, LeakageTestConfig, PromptStatistics
from untrain.leakage.scorers import SCORING_VERSION, compute_scorer_key
from untrain.utils.io import read_document, write_json


def build_resume_key(probes: list[Probe], decoding: DecodingConfig, config: LeakageTestConfig, *inputs: object) -> str:
    """Return a text of plain values, so that renaming a class or a field does not invalidate checkpoints."""
    probe_values = [(probe.prompt, probe.answer, probe.keywords, dict(probe.row)) for probe in probes]
    settings = config.threshold, config.alpha, config.max_leak, config.show_content, config.is_decoding_verified
    return repr((probe_values, astuple(decoding), compute_scorer_key(config.scorer), settings, inputs))


class CheckpointStore:
    """Statistics on disk, under a digest of `resume_key`, so that a run with other inputs never reads them."""

    def __init__(self, directory: Path, resume_key: str) -> None:
        self._directory = directory / hashlib.sha256(f"{SCORING_VERSION} {resume_key}".encode()).hexdigest()[:32]
        self.resumed_sample_count = 0

    def _get_path(self, temperature: float, prompt_index: int) -> Path:
        return self._directory / f"{temperature!r}-{prompt_index}.json"

    def read_statistics(self, temperature: float, prompt_index: int, initial: PromptStatistics) -> PromptStatistics:
        """Return `initial` unless a checkpoint has the same enumerated answers, which rounding can change."""
        path = self._get_path(temperature, prompt_index)
        stats = read_document(path, PromptStatistics, *STATISTICS_FORMATS)[0] if path.exists() else initial
        if (stats.remainder and stats.remainder.digest) != (initial.remainder and initial.remainder.digest):
            return initial
        self.resumed_sample_count += len(stats.scores)
        return replace(stats, format=initial.format)

    def write_statistics(self, temperature: float, prompt_index: int, stats: PromptStatistics) -> None:
        self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_json(self._get_path(temperature, prompt_index), stats)

    def delete_checkpoints(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        with suppress(OSError):
            self._directory.parent.rmdir()  # succeeds only if it is empty
