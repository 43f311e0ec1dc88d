"""The TUI's latency and CPU cost with 100,000 tasks, 500 workspaces and a ring at full speed."""

import os
import pty
import select
import statistics
import termios
import time
from functools import partial

from ledger_generator import fill_ledger
from measurement import create_swarm, get_cpu_time_s, measure_interleaved, print_table, time_call
from workload import HOP_ARGV, UNBOUNDED_HOP_COUNT, build_payload, start_ring_scheduler

RING_HOP_COUNT = 600
SCREEN_SIZE = (50, 200)  # rows, columns
READ_SIZE_BYTES = 2**16
KEY_PRESS_COUNT = 40
KEY_INTERVAL_S = 0.07
IDLE_DURATION_S = 10
MAIN_SCREEN_TEXT = b"Workspaces"
HELP_PAGE_TEXT = b"Keys"


class TuiProcess:
    """`attach` on a pseudo-terminal that responds to no queries."""

    def __init__(self, swarm):
        self._master_fd, slave_fd = pty.openpty()
        termios.tcsetwinsize(slave_fd, SCREEN_SIZE)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
        self.process = swarm.popen("attach", env={"TERM": "xterm-256color"}, **streams)
        os.close(slave_fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master_fd)

    def wait_for_output(self, expected):
        output = b""
        while expected not in output:
            output += os.read(self._master_fd, READ_SIZE_BYTES)

    def press_key(self, key, expected_output):
        os.write(self._master_fd, key)
        self.wait_for_output(expected_output)

    def discard_output(self, duration_s):
        deadline = time.monotonic() + duration_s
        remaining_s = duration_s
        while remaining_s > 0:
            readable_fds, _, _ = select.select([self._master_fd], [], [], remaining_s)
            if readable_fds:
                os.read(self._master_fd, READ_SIZE_BYTES)
            remaining_s = deadline - time.monotonic()


def time_first_frame(swarm):
    with TuiProcess(swarm) as tui:
        return time_call(tui.wait_for_output, MAIN_SCREEN_TEXT)


def time_key_presses(swarm):
    """Open and close the help page repeatedly, and return the latency of each key in seconds."""
    latencies_s = []
    with TuiProcess(swarm) as tui:
        tui.wait_for_output(MAIN_SCREEN_TEXT)
        for _ in range(KEY_PRESS_COUNT // 2):
            for expected_output in (HELP_PAGE_TEXT, MAIN_SCREEN_TEXT):
                tui.discard_output(KEY_INTERVAL_S)
                latencies_s.append(time_call(tui.press_key, b"?", expected_output))
    return latencies_s


def measure_idle_cpu_fraction(swarm):
    with TuiProcess(swarm) as tui:
        tui.discard_output(2)  # start-up
        initial_cpu_s = get_cpu_time_s(tui.process.pid)
        tui.discard_output(IDLE_DURATION_S)
        return (get_cpu_time_s(tui.process.pid) - initial_cpu_s) / IDLE_DURATION_S


def measure_ring_cpu_s(swarm, sleep=time.sleep):
    """Return the scheduler's CPU time for one ring. `sleep(seconds)` waits between polls."""
    initial_cpu_s = get_cpu_time_s(swarm.process.pid)
    family = swarm.submit("a", build_payload(RING_HOP_COUNT))
    while not swarm.call("verdict", task_id=family)["ended"]:
        sleep(0.5)
    return get_cpu_time_s(swarm.process.pid) - initial_cpu_s


def measure_ring_cpu_s_with_tui(swarm):
    with TuiProcess(swarm) as tui:
        tui.wait_for_output(MAIN_SCREEN_TEXT)
        return measure_ring_cpu_s(swarm, sleep=tui.discard_output)


def main():
    with create_swarm() as swarm:
        paths = [f"w{index}" for index in range(499)]
        for path in paths:
            swarm.write_template(path, ["true"], back_edges=["a"])
        swarm.write_template("a", HOP_ARGV, limits={"concurrency": 1})
        fill_ledger(swarm, 100_000, paths)
        start_ring_scheduler(swarm)

        idle_cpu_fraction = measure_idle_cpu_fraction(swarm)
        measurements = {
            "without TUI": partial(measure_ring_cpu_s, swarm),
            "with TUI": partial(measure_ring_cpu_s_with_tui, swarm),
        }
        ring_cpu_s = measure_interleaved(measurements, 5)
        swarm.submit("a", build_payload(UNBOUNDED_HOP_COUNT))
        first_frame_s = statistics.median(time_first_frame(swarm) for _ in range(5))
        key_latencies_s = time_key_presses(swarm)
    cpu_overhead = ring_cpu_s["with TUI"] / ring_cpu_s["without TUI"] - 1
    rows = [
        ("first frame, ms", first_frame_s * 1000),
        ("key press, median, ms", statistics.median(key_latencies_s) * 1000),
        (f"key press, maximum of {KEY_PRESS_COUNT}, ms", max(key_latencies_s) * 1000),
        ("scheduler CPU overhead for a ring, %", cpu_overhead * 100),
        ("idle TUI, % of a core", idle_cpu_fraction * 100),
    ]
    print_table("The TUI", rows, ("", ""))


if __name__ == "__main__":
    main()
