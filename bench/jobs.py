"""The latency of a trivial command job and of killing a job, and the cost of starting model jobs."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import build_shell_argv, generate_id, is_alive
from measurement import create_swarm, measure_interleaved, print_table, time_call
from model_server import ModelServer

HIVE_POLL_INTERVAL_S = 1.0
POLL_INTERVAL_S = 0.0005
TRIVIAL_SPEC = {"model": "cmd", "user_prompt": "x", "command": ["true"]}
MODEL_SPEC = {"model": "m", "user_prompt": "x"}
MODEL_JOB_COUNT = 8
WORKER_COUNT = 4
BARE_REQUEST_CODE = (
    "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], sys.argv[2].encode()).read()"
)


def poll_until(condition):
    """Like `wait_until`, but with an interval that is short enough to measure milliseconds."""
    while not condition():
        time.sleep(POLL_INTERVAL_S)


def run_job_by_socket(swarm):
    swarm.wait(swarm.submit_job(TRIVIAL_SPEC))


def run_job_by_command(swarm):
    swarm.run_cli("submit", "--spec", "-", "--wait", stdin=json.dumps(TRIVIAL_SPEC).encode())


def run_job_by_directory(swarm):
    spec_path = swarm.write(f".onlyne/jobs/{generate_id()}/spec.json", json.dumps(TRIVIAL_SPEC))
    spec_path.with_name("status.json").write_text('{"state": "pending"}')
    result_path = spec_path.with_name("result.json")
    poll_until(lambda: result_path.exists() and "task_id" in result_path.read_text())


def kill_job_by_socket(swarm, task_id):
    swarm.call("cancel", task_id=task_id)


def kill_job_by_file(swarm, task_id):
    (swarm.get_hop_directory(task_id) / "kill").touch()


def time_kill(swarm, kill_job):
    """Start a job, and return the seconds from `kill_job` until its process has exited."""
    pid_path = swarm.base / generate_id()
    argv = build_shell_argv(f"echo $$ >{pid_path}; exec sleep 600")
    task_id = swarm.submit_job(TRIVIAL_SPEC | {"command": argv})
    poll_until(lambda: pid_path.exists() and pid_path.read_text().strip())
    pid = int(pid_path.read_text())
    assert is_alive(pid)

    def kill_and_wait():
        kill_job(swarm, task_id)
        poll_until(lambda: not is_alive(pid))

    elapsed_s = time_call(kill_and_wait)
    swarm.wait(task_id)
    return elapsed_s


def run_model_jobs(swarm):
    for task_id in [swarm.submit_job(MODEL_SPEC) for _ in range(MODEL_JOB_COUNT)]:
        assert swarm.wait(task_id)["all_done"]


def run_bare_requests(swarm, model):
    """Make the same requests, each from a new interpreter, with as many workers."""
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "x"}]})
    argv = [sys.executable, "-c", BARE_REQUEST_CODE, f"{model.url}/chat/completions", body]
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        list(pool.map(partial(subprocess.check_call, env=swarm.env), [argv] * MODEL_JOB_COUNT))


def measure_model_jobs(repeat_count=7):
    with ModelServer() as model, create_swarm() as swarm:
        swarm.env |= {"HIVE_API_KEY": "fake-key", "HIVE_API_BASE": model.url}
        swarm.start(env={"HIVE_WORKERS": str(WORKER_COUNT)})
        measurements = {
            "bare urllib processes": partial(time_call, run_bare_requests, swarm, model),
            "model jobs": partial(time_call, run_model_jobs, swarm),
        }
        times_s = measure_interleaved(measurements, repeat_count)
    lower_bound_s = times_s["bare urllib processes"]
    rows = [(name, time_s * 1000, time_s / lower_bound_s) for name, time_s in times_s.items()]
    print_table(f"{MODEL_JOB_COUNT} calls of a fake model", rows, ("", "ms", "x the lower bound"))


def measure_command_jobs():
    with create_swarm() as swarm:
        swarm.start()
        measurements = {
            "submit to result, socket": partial(time_call, run_job_by_socket, swarm),
            "submit to result, command line": partial(time_call, run_job_by_command, swarm),
            "submit to result, job directory": partial(time_call, run_job_by_directory, swarm),
            "kill to exit, socket": partial(time_kill, swarm, kill_job_by_socket),
            "kill to exit, kill file": partial(time_kill, swarm, kill_job_by_file),
        }
        times_s = measure_interleaved(measurements, 21)
    rows = [
        (name, elapsed_s * 1000, elapsed_s / HIVE_POLL_INTERVAL_S)
        for name, elapsed_s in times_s.items()
    ]
    print_table("Jobs", rows, ("", "ms", "x hive's poll interval"))


if __name__ == "__main__":
    measure_command_jobs()
    measure_model_jobs()
