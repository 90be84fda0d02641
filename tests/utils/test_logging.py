"""Warnings and progress stages reach the `untrain` logger, which is silent until the caller configures logging."""

import logging
import subprocess
import sys

import pytest

from untrain import UntrainWarning
from untrain.errors import warn_user
from untrain.utils.progress import track_progress


def test_warning_is_both_issued_and_logged(caplog):
    with pytest.warns(UntrainWarning, match="50% of %s"):
        warn_user("50% of %s")
    assert caplog.record_tuples == [("untrain", logging.WARNING, "50% of %s")]


def test_progress_stage_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "untrain"):
        assert list(track_progress(range(3), "Sampling", 3)) == [0, 1, 2]
    assert caplog.record_tuples == [("untrain", logging.INFO, "Sampling (total: 3)")]


def test_logger_prints_nothing_by_default():
    code = "from untrain.errors import warn_user; warn_user('message')"
    process = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, check=True)
    assert process.stdout + process.stderr == ""
