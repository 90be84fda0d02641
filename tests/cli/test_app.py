import subprocess
import sys

HELP_SCRIPT = """
import sys
from untrain.cli.app import app

for command in ([], ["forget"], ["leakage"], ["data", "value"]):
    app([*command, "--help"], standalone_mode=False)
print("Imported:", [name for name in ("jinja2", "msgspec", "numpy", "rich", "torch") if name in sys.modules])
"""


def test_help_imports_no_slow_library():
    output = subprocess.check_output([sys.executable, "-c", HELP_SCRIPT], text=True)
    assert all(flag in output for flag in ("--max-damage", "--top-p", "--draws", "--ray", "--encoding", "--json"))
    assert output.endswith("Imported: []\n")
