"""The scheduler's worst `ping` and `cancel`, CPU time and memory under large inputs, at 1x and 10x.

An argument scales every input, so `stalls.py 0.01` is a quick check of the script.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing import get_context
from pathlib import Path

from harness import Connection, wait_until
from measurement import BYTES_PER_MB, create_swarm, get_cpu_time_s, print_table, time_call

PROBE_INTERVAL_S = 0.01
SCALE_FACTORS = (1, 10)


def add_goals(swarm, count):
    with swarm.connect() as client:
        for index in range(count):
            assert client.request("board_goal", text=f"goal {index}")["ok"]


def exchange_messages(swarm, count):
    with swarm.connect() as client:
        for index in range(count):
            assert client.request("tell", to=".", text=f"message {index}")["ok"]
            assert client.request("inbox")["ok"]


def submit_peers(swarm, count):
    swarm.submit("a", "x" * BYTES_PER_MB, count=count)


def drop_spec(swarm, size_bytes):
    spec = {"command": ["true"], "env": {"PADDING": "x" * size_bytes}}
    swarm.write("staging/spec.json", json.dumps(spec))
    swarm.write("staging/status.json", '{"state": "pending"}')
    (swarm.root / ".onlyne/jobs").mkdir(exist_ok=True)
    status_path = (swarm.root / "staging").rename(swarm.root / ".onlyne/jobs/job") / "status.json"
    wait_until(lambda: json.loads(status_path.read_text()) != {"state": "pending"})


def wait_in_clients(swarm, count):
    task_id = swarm.submit("a")
    request = json.dumps({"op": "wait", "task_id": task_id}).encode() + b"\n"
    with ExitStack() as stack:
        clients = [stack.enter_context(swarm.connect()) for _ in range(count)]
        for client in clients:
            client.socket.sendall(request)
        swarm.call("cancel", task_id=task_id)
        assert all(json.loads(client.lines.readline())["ok"] for client in clients)


def send_empty_arrays(swarm, size_bytes):
    line = b'{"op": "ping", "id": [%b[]]}' % (b"[]," * (size_bytes // 3))
    with suppress(ConnectionError), swarm.connect() as client:
        client.request_raw(line)


# name -> the function, and its size at 1x
WORKLOADS = {
    "board goals": (add_goals, 100),
    "`tell` and `inbox`": (exchange_messages, 300),
    "`submit --count` of 1 MiB": (submit_peers, 50),
    "bytes in a dropped spec": (drop_spec, 1_600_000),
    "clients in `wait`": (wait_in_clients, 50),
    "bytes of empty arrays in a request": (send_empty_arrays, 3_000_000),
}


def probe_latency(root_path, task_id):
    """Return the worst seconds of `ping` and of `cancel`, until the file `finished` exists."""
    root = Path(root_path)
    ping_times_s = []
    cancel_times_s = []
    with Connection(root / ".onlyne/run/swarm.sock") as client:
        while not (ping_times_s and (root / "finished").exists()):
            ping_times_s.append(time_call(client.request, "ping"))
            cancel_times_s.append(time_call(client.request, "cancel", task_id=task_id))
            (root / "probing").touch()
            time.sleep(PROBE_INTERVAL_S)
    return max(ping_times_s), max(cancel_times_s)


def read_peak_memory_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_workload(workload, size):
    """Return the worst `ping` and `cancel` in ms, the CPU seconds, and the growth in MB."""
    with create_swarm() as swarm, ProcessPoolExecutor(1, get_context("spawn")) as executor:
        swarm.write_template("a", ["true"])
        swarm.start().call("pause")  # so that only the input is measured, and no hop
        pid = swarm.process.pid
        # The probe has its own process, so that building an input does not delay it.
        latency = executor.submit(probe_latency, str(swarm.root), swarm.submit("a"))
        wait_until((swarm.root / "probing").exists)
        initial_cpu_s = get_cpu_time_s(pid)
        initial_memory_mb = read_peak_memory_mb(pid)
        try:
            workload(swarm, size)
        finally:
            swarm.write("finished", "")
        ping_s, cancel_s = latency.result()
        cpu_s = get_cpu_time_s(pid) - initial_cpu_s
        return ping_s * 1000, cancel_s * 1000, cpu_s, read_peak_memory_mb(pid) - initial_memory_mb


def main():
    scale = float(sys.argv[1]) if sys.argv[1:] else 1
    rows = []
    for name, (workload, base_size) in WORKLOADS.items():
        for factor in SCALE_FACTORS:
            size = max(round(base_size * factor * scale), 1)
            rows.append((name, f"{size:,}", *measure_workload(workload, size)))
    headers = ("input", "size", "worst ping, ms", "worst cancel, ms", "CPU, s", "added memory, MB")
    print_table("Stalls of the event loop", rows, headers)


if __name__ == "__main__":
    main()
