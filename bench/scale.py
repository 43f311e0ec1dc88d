"""Many workspaces, many running hops, and a ledger of one million ended tasks."""

import time
from contextlib import ExitStack
from functools import partial

import psutil

from harness import wait_until
from ledger_generator import fill_ledger
from measurement import (
    BYTES_PER_MB,
    create_swarm,
    get_cpu_time_s,
    measure_interleaved,
    print_table,
    time_call,
)

RUNNING_HOP_COUNT = 1000
WORKSPACES_PER_TEAM = 50
IDLE_DURATION_S = 60
SETTLE_DELAY_S = 6  # longer than the timeout of an idle runner process
WORKSPACE_COUNTS = (100, 1000)
LEDGER_TASK_COUNTS = (2, 10**6)


def add_workspaces(swarm, workspace_count):
    """Write templates that each have a back edge to the next one, and return their paths."""
    paths = [f"team{index // WORKSPACES_PER_TEAM}/w{index}" for index in range(workspace_count)]
    for index, path in enumerate(paths):
        next_path = paths[(index + 1) % workspace_count]
        swarm.write_template(path, ["sleep", "600"], role=f"Part {index}", back_edges=[next_path])
    return paths


def measure_idle_cpu_fraction(pid):
    time.sleep(SETTLE_DELAY_S)
    initial_cpu_s = get_cpu_time_s(pid)
    time.sleep(IDLE_DURATION_S)
    return (get_cpu_time_s(pid) - initial_cpu_s) / IDLE_DURATION_S


def list_runners(swarm):
    argv_by_process = swarm.get_process_attributes("cmdline")
    return [
        process
        for process, argv in argv_by_process.items()
        if "swarm_runner" in " ".join(argv) and "fifos" not in argv
    ]


def benchmark_running_hops():
    with create_swarm() as swarm:
        paths = add_workspaces(swarm, RUNNING_HOP_COUNT)
        swarm.start()
        for path in paths:
            swarm.submit(path)
        expected_counts = {"running": RUNNING_HOP_COUNT}
        wait_until(lambda: swarm.call("status")["tasks_by_state"] == expected_counts, 120)
        times_s = measure_interleaved({"status": partial(time_call, swarm.call, "status")}, 21)
        idle_cpu_fraction = measure_idle_cpu_fraction(swarm.process.pid)
        scheduler = psutil.Process(swarm.process.pid)
        runner = list_runners(swarm)[-1]
        rows = [
            ("scheduler RSS, MB", scheduler.memory_info().rss / BYTES_PER_MB),
            ("runner process USS, MB", runner.memory_full_info().uss / BYTES_PER_MB),
            ("status on the socket, ms", times_s["status"] * 1000),
            ("idle, % of a core", idle_cpu_fraction * 100),
            ("stop --now, s", time_call(swarm.stop, "--now")),
        ]
    print_table(f"{RUNNING_HOP_COUNT:,} workspaces with one running hop each", rows, ("", ""))


def time_first_start(workspace_count):
    with create_swarm() as swarm:
        add_workspaces(swarm, workspace_count)
        return time_call(swarm.start)


def time_later_start(swarm):
    elapsed_s = time_call(swarm.start)
    swarm.stop()
    return elapsed_s


def benchmark_start():
    with ExitStack() as stack:
        swarms = {count: stack.enter_context(create_swarm()) for count in WORKSPACE_COUNTS}
        for workspace_count, swarm in swarms.items():
            add_workspaces(swarm, workspace_count)
            swarm.start().stop()
        measurements_by_name = {
            "first": {count: partial(time_first_start, count) for count in swarms},
            "later": {count: partial(time_later_start, swarm) for count, swarm in swarms.items()},
        }
        rows = []
        for name, measurements in measurements_by_name.items():
            small_s, large_s = measure_interleaved(measurements, 5).values()
            rows.append((name, small_s, large_s, large_s / small_s))
    headers = ("", *(f"{count:,} workspaces, s" for count in WORKSPACE_COUNTS), "ratio")
    print_table("Start and sync", rows, headers)


def restart_scheduler(swarm):
    swarm.stop()
    swarm.start()


def benchmark_large_ledger():
    with ExitStack() as stack:
        families_by_swarm = {}
        for task_count in LEDGER_TASK_COUNTS:
            swarm = stack.enter_context(create_swarm())
            swarm.write_template("a", ["true"])
            families_by_swarm[swarm] = fill_ledger(swarm, task_count, ["a"], failure_interval=1000)
            swarm.start().run_cli("toggle", "a", "off")
        actions = {
            "status": lambda swarm: swarm.run_cli("status"),
            "list": lambda swarm: swarm.run_cli("list"),
            "show": lambda swarm: swarm.run_cli("show", families_by_swarm[swarm][:13]),
            "submit": lambda swarm: swarm.run_cli("submit", "--to", "a", "x"),
            "restart": restart_scheduler,
        }
        rows = []
        for name, action in actions.items():
            measurements = {swarm: partial(time_call, action, swarm) for swarm in families_by_swarm}
            small_s, large_s = measure_interleaved(measurements, 21).values()
            rows.append((name, small_s * 1000, large_s * 1000, large_s / small_s))
    headers = ("", *(f"{count:,} tasks, ms" for count in LEDGER_TASK_COUNTS), "ratio")
    print_table("Ended tasks in the ledger", rows, headers)


if __name__ == "__main__":
    benchmark_running_hops()
    benchmark_start()
    benchmark_large_ledger()
