"""Time per hop in a ring and a fan-out, compared with Huey, LangGraph and a bare `posix_spawn`."""

import os
import subprocess
import sys
from functools import partial

from harness import PROJECT
from measurement import create_swarm, measure_interleaved, print_table, time_call
from workload import (
    FAN_OUT_CONCURRENCY,
    FAN_OUT_HOP_COUNT,
    HOP_ARGV,
    RING_HOP_COUNT,
    build_payload,
    spawn_hop,
    start_ring_scheduler,
)

ROUND_COUNT = 7
LOWER_BOUND = "lower bound"
DEVNULL_FD = os.open(os.devnull, os.O_WRONLY)
DURABILITY = {
    LOWER_BOUND: "nothing stored",
    "onlyne-swarm": "WAL; each submit and start is synced, the rest survives a kill; files",
    "onlyne-swarm, concurrency 1": "the same",
    "Huey": "WAL, every commit synced; a kill loses the running task",
    "LangGraph": "WAL, every commit synced; durability sync",
    "Huey, fsync off": "WAL, never synced; not its default, and not counted as a peer",
}


def run_bare_ring():
    for hop_count in range(RING_HOP_COUNT, 0, -1):
        os.waitpid(spawn_hop(build_payload(hop_count), DEVNULL_FD), 0)


def run_bare_fan_out():
    for index in range(FAN_OUT_HOP_COUNT):
        if index >= FAN_OUT_CONCURRENCY:
            os.wait()
        spawn_hop(build_payload(1), DEVNULL_FD)
    for _ in range(FAN_OUT_CONCURRENCY):
        os.wait()


def time_swarm(ring_length, ring_count, **template):
    """Time one `submit` of `ring_count` rings of `ring_length` hops, after a warm-up hop."""
    with create_swarm() as swarm:
        swarm.write_template("a", HOP_ARGV, **template)
        start_ring_scheduler(swarm)
        swarm.run_task("a", build_payload(1))
        payload = build_payload(ring_length)
        elapsed_s = time_call(lambda: swarm.wait(swarm.submit("a", payload, count=ring_count)))
        assert swarm.call("status")["tasks_by_state"] == {"closed": ring_length * ring_count + 1}
        return elapsed_s


def time_peer(benchmark_name, *flags):
    with create_swarm() as swarm:  # only for its temporary directory
        argv = [sys.executable, PROJECT / "bench/peers.py", benchmark_name, swarm.base, *flags]
        return float(subprocess.check_output(argv))


def build_peer_measurements(topology):
    return {
        "Huey": partial(time_peer, f"huey_{topology}"),
        "LangGraph": partial(time_peer, f"langgraph_{topology}"),
        "Huey, fsync off": partial(time_peer, f"huey_{topology}", "--no-fsync"),
    }


def compare_schedulers(title, hop_count, measurements):
    """Print a table, and return the milliseconds per hop of each entry of `measurements`."""
    elapsed_s = measure_interleaved(measurements, ROUND_COUNT)
    hop_times_ms = {name: total_s * 1000 / hop_count for name, total_s in elapsed_s.items()}
    lower_bound_ms = hop_times_ms[LOWER_BOUND]
    best_peer_overhead_ms = min(hop_times_ms["Huey"], hop_times_ms["LangGraph"]) - lower_bound_ms
    rows = []
    for name, hop_ms in hop_times_ms.items():
        overhead_ms = hop_ms - lower_bound_ms
        overhead_ratio = overhead_ms / best_peer_overhead_ms
        rows.append(
            (name, hop_ms, hop_ms / lower_bound_ms, overhead_ms, overhead_ratio, DURABILITY[name])
        )
    headers = ("", "ms per hop", "x lower bound", "overhead ms", "x best peer's", "durability")
    print_table(title, rows, headers)
    return hop_times_ms


def run_benchmarks():
    """Run the ring and the fan-out, and return the milliseconds per hop of each, by title."""
    ring_title = f"Ring of {RING_HOP_COUNT}"
    time_ring = partial(time_swarm, ring_length=RING_HOP_COUNT, ring_count=1)
    ring_measurements = {
        LOWER_BOUND: partial(time_call, run_bare_ring),
        "onlyne-swarm": time_ring,
        "onlyne-swarm, concurrency 1": partial(time_ring, limits={"concurrency": 1}),
        **build_peer_measurements("ring"),
    }
    fan_out_title = f"Fan-out of {FAN_OUT_HOP_COUNT:,}, concurrency {FAN_OUT_CONCURRENCY}"
    time_fan_out = partial(time_swarm, ring_length=1, ring_count=FAN_OUT_HOP_COUNT)
    fan_out_measurements = {
        LOWER_BOUND: partial(time_call, run_bare_fan_out),
        "onlyne-swarm": partial(time_fan_out, limits={"concurrency": FAN_OUT_CONCURRENCY}),
        **build_peer_measurements("fan_out"),
    }
    return {
        ring_title: compare_schedulers(ring_title, RING_HOP_COUNT, ring_measurements),
        fan_out_title: compare_schedulers(fan_out_title, FAN_OUT_HOP_COUNT, fan_out_measurements),
    }


if __name__ == "__main__":
    run_benchmarks()
