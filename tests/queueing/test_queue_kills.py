import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
def test_kill_at_any_write_loses_no_request_and_marks_none_as_done_early(tmp_path):
    script = Path(__file__).parents[1] / "queue_kills.py"
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-3000:]
    assert {"killed, unrecorded", "killed, pending", "killed, removed"} <= json.loads(process.stdout).keys()
