"""Helpers for the benchmarks. `make bench` runs all of them, and `make bench ONLY=hops` runs one."""

import atexit
import shutil
import statistics
import tempfile
import time
from contextlib import contextmanager

import psutil
from tabulate import tabulate

from harness import Swarm

BYTES_PER_MB = 2**20


@contextmanager
def create_swarm():
    """Yield a swarm in a new temporary directory, and kill its processes afterwards."""
    swarm = Swarm(tempfile.mkdtemp(prefix="bench", dir="/tmp"))
    try:
        yield swarm
    finally:
        swarm.close()
        # Deletion is deferred because ext4 creates files slowly just after many deletions.
        atexit.register(shutil.rmtree, swarm.base)


def time_call(function, /, *args, **kwargs):
    """Call `function` with the remaining arguments, and return the elapsed seconds."""
    started_at = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - started_at


def get_cpu_time_s(pid):
    """Return the user and system time of process `pid`, excluding its children."""
    cpu_times = psutil.Process(pid).cpu_times()
    return cpu_times.user + cpu_times.system


def measure_interleaved(measurements, round_count):
    """Call each function in the dict `measurements` `round_count` times, and return its median.

    The functions alternate, so that a period of high system load affects all of them equally.
    """
    samples = {name: [] for name in measurements}
    for _ in range(round_count):
        for name, measure in measurements.items():
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def print_table(title, rows, headers):
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt='.2f')}", flush=True)
