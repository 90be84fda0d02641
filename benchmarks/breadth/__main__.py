"""Time and peak memory of every feature, through Python and the command line, at three sizes.

python -m benchmarks.breadth [WORD ...]     The words filter the jobs by name and group.
"""

import argparse
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.breadth.jobs import Remark
from benchmarks.peers import THREAD_VARIABLES

GROUPS = ("classifiers", "language", "tables")
COLUMNS = ("size", "python", "command", "peak", "remark")
CLI_CODE = "from untrain.cli.app import main; main()"
ROOT = Path(__file__).parents[2]
# The child reports its own peak memory, since getrusage's value for it would start at the parent's.
REPORT_PEAK_CODE = """
import atexit, pathlib
from benchmarks.peers import get_peak_megabytes
atexit.register(lambda: pathlib.Path("peak").write_text(str(get_peak_megabytes())))
"""


def _run_process(code: str, directory: Path, *arguments: str) -> tuple[float, float]:
    """Run `code` in a new process on one thread, and return its CPU seconds and peak megabytes."""
    for name in ("out", "home"):
        shutil.rmtree(directory / name, ignore_errors=True)
    if (directory / "key").exists():  # the signing key of the stored receipt
        (directory / "home").mkdir()
        shutil.copy(directory / "key", directory / "home")
    environment = dict.fromkeys(THREAD_VARIABLES, "1") | {
        "UNTRAIN_HOME": str(directory / "home"),
        "PYTHONPATH": str(ROOT),
    }
    start_time = sum(os.times()[2:4])
    command = [sys.executable, "-c", REPORT_PEAK_CODE + code, *arguments]
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode not in (0, 1, 3) or "Traceback" in process.stderr:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr[-2000:]}")
    return sum(os.times()[2:4]) - start_time, float((directory / "peak").read_text())


def run_phase(phase: str) -> None:
    """Run the phase "write" or "python" in the child process."""
    warnings.simplefilter("ignore")
    job, size = pickle.loads(Path("job").read_bytes())
    job = next(candidate for candidate in import_module(job[0]).JOBS if candidate.name == job[1])
    if phase == "write":
        return job.write_inputs(Path.cwd(), size)
    function, start_time = job.prepare(), sum(os.times()[2:4]) + time.process_time()
    remark = function()
    Path("seconds").write_text(str(sum(os.times()[2:4]) + time.process_time() - start_time))
    Path("remark").write_text(remark if isinstance(remark, Remark) else "")
    return None


def _measure_job(module: str, job, size: int, root: Path) -> dict[str, str]:
    directory = root / f"{module}-{job.write_inputs.__name__}-{size}"
    is_new, code = not directory.exists(), "from benchmarks.breadth.__main__ import run_phase; run_phase({!r})"
    directory.mkdir(exist_ok=True)
    (directory / "job").write_bytes(pickle.dumps(((module, job.name), size)))
    if is_new:
        _run_process(code.format("write"), directory)
    _, peak = _run_process(code.format("python"), directory)
    cells = {
        "python": f"{float((directory / 'seconds').read_text()):.2f}",
        "remark": (directory / "remark").read_text(),
    }
    if job.command:
        seconds, megabytes = _run_process(CLI_CODE, directory, *shlex.split(job.command))
        cells["command"], peak = f"{seconds:.1f}", max(peak, megabytes)
    return cells | {"size": f"{size:,}", "peak": f"{peak / 1024:.1f}"}


def _format_job_row(module: str, job, size_indices: list[int], root: Path) -> str:
    measurements = [_measure_job(module, job, job.sizes[index], root) for index in size_indices]
    size, *cells = (
        " / ".join(filter(None, (measurement.get(name) for measurement in measurements))) for name in COLUMNS
    )
    return f"| {job.name} | {size} {job.unit} | {' | '.join(cells)} |"


def _format_startup_times(root: Path) -> str:
    jobs = {
        "import untrain": ("import untrain",),
        "untrain --help": (CLI_CODE, "--help"),
    }
    return ", ".join(
        f"`{name}` {min(_run_process(job[0], root, *job[1:])[0] for _ in range(3)):.2f} s" for name, job in jobs.items()
    )


def _format_demo_row(kind: str, root: Path) -> str:
    seconds, megabytes = _run_process(CLI_CODE, root, "demo", kind, "-o", "out")
    return f"| `demo {kind}` | | | {seconds:.0f} | {megabytes / 1024:.1f} | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[0, 1, 2], help="indices of the sizes; 0 is the smallest"
    )
    parser.add_argument("--keep", type=Path, help="a directory that keeps the inputs for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (root := (arguments.keep or Path(temporary_directory)).resolve()).mkdir(exist_ok=True)
        print(
            _format_startup_times(root),
            "| Feature | Sizes | Python, s | Command line, s | Peak, GB | Remark |",
            sep="\n\n",
        )
        print("|---" * 6 + "|")
        names = [word for word in arguments.words if word not in GROUPS] or [""]
        for group in [group for group in GROUPS if group in arguments.words] or GROUPS:
            for job in import_module(module := f"benchmarks.breadth.{group}").JOBS:
                if any(name in job.name for name in names):
                    print(_format_job_row(module, job, arguments.sizes, root), flush=True)
        for kind in ("classifier", "llm") if not arguments.words or "demo" in arguments.words else ():
            print(_format_demo_row(kind, root), flush=True)


if __name__ == "__main__":
    main()
