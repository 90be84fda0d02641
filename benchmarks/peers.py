"""Timing against another library: each job runs in a fresh process on one thread, on the same input."""

import multiprocessing
import os
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
MAX_REPEAT_SECONDS = 3  # a job is not repeated once its runs have taken this long


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float
    result: object


def get_peak_megabytes():
    """Read VmHWM, since getrusage would also count the parent process's peak."""
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _get_cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _measure(prepare, arguments):
    warnings.simplefilter("ignore")
    function, times = prepare(*arguments), []
    while len(times) < 5 and sum(times) < MAX_REPEAT_SECONDS:
        start_time = _get_cpu_seconds()
        result = function()
        times.append(_get_cpu_seconds() - start_time)
    return Timing(min(times), get_peak_megabytes(), result)


def time_in_subprocess(prepare, *arguments):
    """Time the function that `prepare(*arguments)` returns: the minimum CPU time of up to five runs."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, arguments).result()


def print_row(job, peer, peer_timing, untrain_timing):
    cells = (f"{timing.seconds:.3g} s, {timing.megabytes:,.0f} MB" for timing in (peer_timing, untrain_timing))
    print(
        f"| {job} | {peer}: {next(cells)} | {next(cells)} | {peer_timing.seconds / untrain_timing.seconds:.3g}× |",
        flush=True,
    )
