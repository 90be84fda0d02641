import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
def test_kills_full_disk_and_concurrent_writers_leave_no_partial_output(tmp_path):
    script = Path(__file__).with_name("kills.py")
    process = subprocess.run([sys.executable, script, tmp_path, "100"], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-3000:]
    outcome_counts = json.loads(process.stdout)
    assert (
        sum(
            count
            for counts in outcome_counts.values()
            for outcome, count in counts.items()
            if outcome.startswith("killed")
        )
        == 100
    )
    assert "killed, truncated" in outcome_counts["recording"]
    assert "killed, half deleted" in outcome_counts["purging"]
    assert "done, truncated" in outcome_counts["full disk, recording_only"]
    assert "refused, nothing" in outcome_counts["full disk, saving"]
    assert outcome_counts["two writers, saving"] == {"done, refused, complete": 3}
    assert all(outcome.endswith("complete") for outcome in outcome_counts["two writers, recording_only"])
