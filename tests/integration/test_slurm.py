"""The terminal `slurm` on a real cluster of two nodes. test_terminals.py also runs on it."""

import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, Screen, build_shell_argv, wait_until
from slurm_cluster import OLDEST_VERSION, Cluster

pytestmark = pytest.mark.interop

PRINT_NODE = 'echo "$SLURMD_NODENAME"'
RECORD_CHECK = 'echo "$SLURM_JOB_ID $SLURMD_NODENAME" >>"$HOME/checks"'
EXIT_0_ON_SIGTERM = "trap 'exit 0' TERM"
AUDIT_MODULE = """
import os, sys
def record(event):
    with open(os.environ["HOME"] + "/audit", "a") as file:
        file.write(event + "\\n")
if "SLURMD_NODENAME" in os.environ:
    record("started")
    sys.addaudithook(lambda event, _: record(event) if event == "socket.connect" else None)
"""


@pytest.fixture
def slurm_swarm(swarm, cluster):
    """Return a swarm whose workspace `a` waits at the barrier, and prints its node."""
    swarm.write(".onlyne/config.toml", '[swarm]\nterminal = "slurm"\n')
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, PRINT_NODE))
    return swarm


def install_wrapper(swarm, cluster, program, *lines):
    """Replace the Slurm command `program` with the shell `lines`, which can call it as `real`."""
    script = "\n".join(["#!/bin/sh", f'real() {{ "{cluster.bin}/{program}" "$@"; }}', *lines])
    swarm.write(f"../bin/{program}", script + "\n").chmod(0o755)


def record_squeue_calls(swarm, cluster):
    install_wrapper(swarm, cluster, "squeue", 'real "$@" || exit', 'echo >>"$HOME/squeue_calls"')


def count_squeue_calls(swarm):
    return len(swarm.read_lines("../home/squeue_calls"))


def list_check_runs(swarm):
    """Return the job id and the node of each check that ran `RECORD_CHECK`."""
    return [tuple(line.split()) for line in swarm.read_lines("../home/checks")]


def wait_for_job(swarm, task_id, **expected_fields):
    """Return the task's field `slurm`, once it has a job id and `expected_fields`."""

    def get_matching_job():
        job = swarm.get_task(task_id).get("slurm", {})
        return job if job.get("job") and expected_fields.items() <= job.items() else None

    return wait_until(get_matching_job)


def wait_for_job_state(cluster, job_id, expected_state):
    wait_until(lambda: cluster.get_job_states()[job_id] == expected_state)


def format_cli_calls(commands):
    """Return shell lines that print the output of each command, and then `=== <exit status>`."""
    return [f'onlyne-swarm {command} 2>&1; echo "=== $?"' for command in commands]


def start_with_sandbox(swarm, agent, verify_script, **template_values):
    swarm.commit_files({"README": ""})
    sandbox = {"verify": build_shell_argv(verify_script)}
    swarm.write_template("a", agent, sandbox=sandbox, **template_values)
    return swarm.start()


@contextmanager
def assert_nodes_use_no_socket(swarm):
    """Check that Python processes ran on a node, and that none connected to a socket."""
    swarm.write("../audit/sitecustomize.py", AUDIT_MODULE)
    swarm.env["PYTHONPATH"] = str(swarm.base / "audit")
    yield
    assert set(swarm.read_lines("../home/audit")) == {"started"}


# Hops and their commands


def test_fan_out_runs_each_hop_once_on_both_nodes_across_a_restart(slurm_swarm, cluster):
    swarm = slurm_swarm
    fan_out = "for n in $(seq 40); do onlyne-swarm send coder $n; done"
    join = "onlyne-swarm send join all --after sent"
    swarm.write_template("planner", build_shell_argv(fan_out, join))
    wait_unless_first_8 = "until [ -e ../../barrier ] || [ $n -le 8 ]; do sleep 0.2; done"
    complete = 'onlyne-swarm complete "$n on $SLURMD_NODENAME"'
    swarm.write_template(
        "coder", build_shell_argv("read n", RECORD_START, wait_unless_first_8, complete)
    )
    swarm.write_template("join", ["cat"], terminal="local")
    record_squeue_calls(swarm, cluster)
    started_at = time.monotonic()

    with assert_nodes_use_no_socket(swarm):
        family = swarm.start().submit("planner")
        wait_until(lambda: len(swarm.list_tasks("state = 'closed'")) == 9)
        assert len(swarm.wait_for_starts(24)) == 24  # 8 have ended, and 16 fill the cluster
        swarm.kill()
    swarm.release_barrier()
    wait_until(lambda: list(swarm.root.glob(".onlyne/spool/*.request")))
    with assert_nodes_use_no_socket(swarm):
        summary = swarm.start().wait(family)

    assert summary["outcomes"] == {"done": 42}
    coder_task_ids = [task["task_id"] for task in swarm.list_tasks("to_ws = 'coder'")]
    assert Counter(swarm.wait_for_starts()) == Counter(coder_task_ids)
    lines = summary["last"]["result"].splitlines()
    results = [line.split(" on ") for line in lines if " on n" in line]
    assert sorted(int(number) for number, _ in results) == list(range(1, 41))
    assert {node for _, node in results} == {"n1", "n2"}
    assert count_squeue_calls(swarm) <= 2 * (time.monotonic() - started_at) + 4


def test_hop_commands_return_results_and_errors_through_the_spool(slurm_swarm):
    swarm = slurm_swarm
    expected_statuses = {
        "board goal 'the goal'": 0,
        "board stake g1 mine": 0,
        "board": 0,
        "peers": 0,
        "tell a hello": 0,
        "inbox": 0,
        "status --self -q": 0,
        "list -q": 0,
        "show $ONLYNE_SWARM_TASK -q": 0,
        "send nobody x": 1,
        "board stake g9 x": 1,
        "pause": 1,
        "prune --older-than 1d": 1,
        "quit enough": 0,
    }
    swarm.write_template("a", build_shell_argv(*format_cli_calls(expected_statuses)))
    with assert_nodes_use_no_socket(swarm):
        task = swarm.start().run_task("a")
    output = (swarm.get_hop_directory(task["task_id"]) / "stdout").read_text()
    statuses = [int(line[4:]) for line in output.splitlines() if line.startswith("=== ")]
    assert statuses == list(expected_statuses.values()), output
    for expected_text in ("You hold g1", "to a: hello", "unknown workspace", "scheduler's host"):
        assert expected_text in output
    assert task["reason"] == "quit: enough"


def test_commands_that_read_the_ledger_are_relayed_to_the_scheduler(slurm_swarm):
    commands = [
        "diff $ONLYNE_SWARM_TASK",
        "report --format md",
        "logs $ONLYNE_SWARM_TASK",
        "diff 0x",
    ]
    agent = build_shell_argv("echo line >new", *format_cli_calls(commands))
    output = start_with_sandbox(slurm_swarm, agent, "true").run_task("a")["result"]
    assert "Still running" in output
    assert output.count("+line") == 2  # from `diff`, and again from `logs`
    assert "`onlyne-swarm list`" in output.splitlines()[-2]
    assert output.endswith("=== 1\n")


def test_hop_without_a_scheduler_can_send_but_not_query(slurm_swarm):
    swarm = slurm_swarm
    commands = ("onlyne-swarm status 2>&1", "onlyne-swarm send b x")
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, *commands))
    swarm.write_template("b", ["cat"], terminal="local")
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.send_signal(signal.SIGHUP)
    swarm.process.wait()
    swarm.release_barrier()
    wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    assert swarm.start().wait(task_id)["outcomes"] == {"done": 2}
    assert "no scheduler responded" in swarm.get_task(task_id)["result"]


def test_job_spec_runs_on_a_node_with_shell_metacharacters_in_the_root_path(base, slurm_swarm):
    swarm = slurm_swarm
    swarm.root = swarm.root.rename(base / "a'b %j $(touch injected) \\ 根")
    spec = {"command": build_shell_argv(PRINT_NODE), "user_prompt": "x", "model": "cmd"}
    result = swarm.start().run_job(spec)
    assert result["ok"], result
    assert result["steps"][0]["stdout_head"] in ("n1\n", "n2\n")
    assert not any("injected" in file_names for _, _, file_names in os.walk(base))


def test_hop_succeeds_with_quiet_sbatch_and_an_agent_that_signals_its_group(slurm_swarm):
    agent = build_shell_argv("trap '' TERM; kill 0; echo result")
    slurm_swarm.write_template("a", agent, terminal_args=["--quiet"])
    assert slurm_swarm.start().run_task("a")["result"] == "result\n"


# The gate


@pytest.mark.parametrize("final_command", ["onlyne-swarm complete", "true"])
def test_checks_and_baseline_run_in_the_job_of_the_hop(slurm_swarm, cluster, final_command):
    swarm = slurm_swarm
    agent = build_shell_argv("onlyne-swarm complete 2>&1", "touch fixed", final_command)
    start_with_sandbox(swarm, agent, f"{RECORD_CHECK}; ls fixed", terminal_args=["--nodelist=n2"])
    task = swarm.run_task("a")
    assert task["outcome"] == "done"
    assert task["verification"]["status"] == "passed"
    assert task["tries_left"] == 2
    assert "ls: " in (swarm.get_hop_directory(task["task_id"]) / "stdout").read_text()
    job_id = task["slurm"]["job"]
    # The failing baseline, which is also the first submission; its rerun; the fixed tree.
    assert list_check_runs(swarm) == [(job_id, "n2")] * 3
    wait_for_job_state(cluster, job_id, "COMPLETED")
    swarm.run_cli("merge", task["task_id"])
    assert (swarm.root / "fixed").exists()


def test_setup_runs_on_a_node(slurm_swarm, cluster):
    swarm = slurm_swarm
    swarm.commit_files({".gitignore": "node\n"})
    sandbox = {"setup": build_shell_argv(f"{PRINT_NODE} >node"), "read_only": True}
    swarm.write_template("a", ["cat", "node"], sandbox=sandbox, terminal_args=["--nodelist=n2"])
    assert swarm.start().run_task("a")["result"] == "n2\n"
    wait_until(lambda: not cluster.list_running_jobs())


def test_check_runs_again_in_a_new_job_after_its_node_fails(slurm_swarm, cluster):
    swarm = slurm_swarm
    block_first_run = f'{RECORD_CHECK}; [ $(wc -l <"$HOME/checks") -gt 1 ] || sleep 600'
    start_with_sandbox(swarm, build_shell_argv(RECORD_START, "touch new"), block_first_run)
    task_id = swarm.submit("a")
    [(first_job_id, first_node)] = wait_until(lambda: list_check_runs(swarm))
    cluster.fail_node(first_node)
    assert swarm.wait(task_id)["outcomes"] == {"done": 1}
    _, repeated_run, baseline_run = list_check_runs(swarm)
    assert repeated_run == baseline_run
    assert repeated_run[0] != first_job_id
    task = swarm.get_task(task_id)
    assert task["verification"]["status"] == "passed"
    assert task["tries_left"] == 3
    assert swarm.wait_for_starts() == [task_id]
    wait_until(lambda: not cluster.list_running_jobs())


def test_cancel_kills_a_check_on_the_node(slurm_swarm, cluster):
    swarm = slurm_swarm
    start_with_sandbox(swarm, build_shell_argv("touch new"), f"{RECORD_CHECK}; sleep 600")
    task_id = swarm.submit("a")
    wait_until(lambda: list_check_runs(swarm))
    swarm.run_cli("cancel", task_id)
    assert swarm.wait(task_id)["outcomes"] == {"cancelled": 1}
    assert not cluster.list_running_jobs()
    wait_until(lambda: not swarm.list_hop_processes())


def test_gated_hop_finishes_after_delayed_output_while_its_job_is_running(slurm_swarm):
    swarm = slurm_swarm
    agent = build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "echo result; touch new")
    task_id = start_with_sandbox(swarm, agent, "true").submit("a")
    stdout_file = swarm.get_hop_directory(task_id) / "stdout"
    swarm.wait_for_starts(1)
    swarm.send_signal(signal.SIGSTOP)
    swarm.release_barrier()
    [notification_file] = wait_until(lambda: list(swarm.root.glob(".onlyne/spool/news/*.ended")))
    stdout_file.write_text("")
    swarm.send_signal(signal.SIGCONT)
    wait_until(lambda: not notification_file.exists() and swarm.call("ping"))
    stdout_file.write_text("result\n")
    assert swarm.wait(task_id)["last"]["result"] == "result\n"


# Jobs that Slurm ends


@pytest.mark.parametrize("job_state", ["NODE_FAIL", "PREEMPTED"])
def test_interrupted_hop_is_retried_by_the_scheduler_and_not_requeued_by_slurm(
    slurm_swarm, cluster, job_state
):
    swarm = slurm_swarm
    agent = build_shell_argv(EXIT_0_ON_SIGTERM, RECORD_START, WAIT_AT_BARRIER)
    swarm.write_template("a", agent, terminal_args=["--requeue"])
    task_id = swarm.start().submit("a")
    job = wait_for_job(swarm, task_id, queued=False)
    swarm.wait_for_starts(1)
    if job_state == "NODE_FAIL":
        cluster.fail_node(job["node"])
    else:
        whole_node = ("-w", job["node"], "-c", "8")
        cluster.run_command("sbatch", "-p", "urgent", *whole_node, "-o", "/dev/null", "--wrap=true")
    swarm.wait_for_starts(2)
    swarm.release_barrier()
    assert swarm.wait(task_id)["all_done"]
    attempts = [(task["attempt"], task["state"]) for task in swarm.list_tasks()]
    assert attempts == [(1, "failed"), (2, "closed")]
    assert job_state in swarm.get_task(task_id)["reason"]
    assert cluster.get_job_states()[job["job"]] == job_state
    assert len(swarm.wait_for_starts()) == 2


def test_exit_0_is_not_done_if_the_node_was_lost_before_slurm_confirmed_it(slurm_swarm, cluster):
    """The launcher gets no signal before it reports, as when Slurm signals the agent first."""
    swarm = slurm_swarm
    agent = build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "touch new")
    task_id = start_with_sandbox(swarm, agent, "true").submit("a")
    job = wait_for_job(swarm, task_id, queued=False)
    swarm.wait_for_starts(1)
    swarm.send_signal(signal.SIGSTOP)
    swarm.release_barrier()
    wait_until(lambda: list(swarm.root.glob(".onlyne/spool/news/*.ended")))
    cluster.fail_node(job["node"])
    swarm.send_signal(signal.SIGCONT)
    swarm.wait(task_id)
    assert "NODE_FAIL" in swarm.get_task(task_id)["reason"]


def test_time_limit_fails_the_hop_although_its_agent_exits_0(slurm_swarm, cluster):
    swarm = slurm_swarm
    agent = build_shell_argv(EXIT_0_ON_SIGTERM, RECORD_START, WAIT_AT_BARRIER)
    swarm.write_template("a", agent, terminal_args=["--time=5"])
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    job_id = wait_for_job(swarm, task_id)["job"]
    cluster.run_command("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    assert swarm.wait(task_id)["outcomes"] == {"failed": 1}
    task = swarm.get_task(task_id)
    assert task["failure_kind"] == "timed_out"
    assert "--time" in task["reason"]
    assert len(swarm.list_tasks()) == 1


@pytest.mark.parametrize("script", ["kill -KILL $$", "sh -c 'kill -KILL $$'; true"])
def test_memory_limit_fails_the_hop(slurm_swarm, cluster, script):
    """The cluster has no cgroups to enforce a limit, so a wrapper changes the state in squeue."""
    substitution = "sed -E 's/FAILED|COMPLETED/OUT_OF_MEMORY/'"
    install_wrapper(slurm_swarm, cluster, "squeue", f'real "$@" | {substitution}')
    slurm_swarm.write_template("a", build_shell_argv(script))
    task = slurm_swarm.start().run_task("a")
    assert task["outcome"] == "failed"
    assert "--mem" in task["reason"]


def test_external_scancel_fails_the_hop(slurm_swarm, cluster):
    swarm = slurm_swarm
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    cluster.run_command("scancel", wait_for_job(swarm, task_id)["job"])
    assert swarm.wait(task_id)["outcomes"] == {"failed": 1}
    assert "cancelled outside" in swarm.get_task(task_id)["reason"]


# Versions


def test_oldest_supported_slurm_runs_queues_and_fails_hops(swarm):
    swarm.write_template("a", build_shell_argv("read status; exit $status"), terminal="slurm")
    swarm.write_template("held", ["true"], terminal="slurm", terminal_args=["--hold"])
    with Cluster(OLDEST_VERSION, SchedulerParameters="batch_sched_delay=0") as old_cluster:
        old_cluster.add_to_swarm(swarm)
        task_ids = [swarm.start().submit("a", "0\n"), swarm.submit("a", "7\n")]
        held_job_id = wait_for_job(swarm, swarm.submit("held"), queued=True)["job"]
        assert [swarm.wait(task_id)["all_done"] for task_id in task_ids] == [True, False]
        assert swarm.get_task(task_ids[1])["reason"] == "exit 7"
        assert OLDEST_VERSION in swarm.run_cli("doctor", status=None).stdout
        swarm.stop("--now")
        assert old_cluster.get_job_states()[held_job_id] == "CANCELLED"


def test_unreadable_squeue_output_is_reported_and_ends_no_hop(slurm_swarm, cluster):
    swarm = slurm_swarm
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.kill()
    record_call = 'echo >>"$HOME/squeue_calls"'
    install_wrapper(swarm, cluster, "squeue", 'real "$@" | tr : /', record_call)
    assert "cannot parse" in swarm.start().wait_for_alert("slurm")["message"]
    wait_until(lambda: count_squeue_calls(swarm) > 1)
    assert "cannot parse" in swarm.run_cli("doctor", status=1).stdout
    (swarm.bin / "squeue").unlink()
    swarm.release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"done": 1}
    assert swarm.wait_for_starts() == [task_id]


# Submission


def test_sbatch_receives_terminal_args_and_no_secret(slurm_swarm, cluster):
    swarm = slurm_swarm
    secret = "a-long-secret"
    terminal_args = ["-p", "urgent", "--cpus-per-task=3", "--mem=100", "--time=7", "--export=NONE"]
    env = {"KEY": {"file": str(swarm.write("key", secret))}}
    agent = build_shell_argv(RECORD_START, WAIT_AT_BARRIER, 'onlyne-swarm complete "${#KEY}"')
    swarm.write_template("a", agent, terminal_args=terminal_args, env=env)
    task_id = swarm.start(env={"SQUEUE_PARTITION": "main", "SLURM_JOB_ID": "7"}).submit("a")
    job_id = wait_for_job(swarm, task_id, queued=False)["job"]
    assert (
        cluster.run_command("squeue", "-hj", job_id, "-o", "%P %C %m %l") == "urgent 3 100M 7:00\n"
    )
    state_files = [path for path in (cluster.directory / "state").rglob("*") if path.is_file()]
    assert not [path for path in state_files if secret.encode() in path.read_bytes()]
    swarm.release_barrier()
    assert swarm.wait(task_id)["last"]["result"] == str(len(secret))


@pytest.mark.parametrize(
    ("template_values", "expected_text"),
    [
        ({"terminal_args": ["-p", "nowhere"]}, "Invalid partition name"),
        ({"terminal_args": ["--arr=1-2"]}, "unsupported option --arr=1-2"),
        ({"agent": "pi-onlyne"}, "socket"),
    ],
)
def test_invalid_template_is_reported_by_doctor_and_fails_the_hop(
    slurm_swarm, template_values, expected_text
):
    swarm = slurm_swarm
    swarm.write_template("a", **{"agent": ["true"]} | template_values)
    swarm.write("../bin/pi", "#!/bin/sh\n").chmod(0o755)
    assert expected_text in swarm.run_cli("doctor", status=1).stdout
    assert expected_text in swarm.start().run_task("a")["reason"]
    assert "ok       terminal slurm (." in swarm.run_cli("doctor", status=1).stdout


def test_submit_limit_defers_tasks(slurm_swarm, cluster):
    """A submit limit needs Slurm's accounting database, so a wrapper prints its error."""
    swarm = slurm_swarm
    error_text = (
        "sbatch: error: QOSMaxSubmitJobPerUserLimit\\nsbatch: error: Batch job submission failed"
    )
    reject = f'echo >>"$HOME/rejections"; printf "{error_text}" >&2; exit 1'
    install_wrapper(
        swarm, cluster, "sbatch", f'[ ! -e "$HOME/limit" ] || {{ {reject}; }}', 'real "$@"'
    )
    limit_file = swarm.write("../home/limit", "")
    swarm.release_barrier()
    family = swarm.start().submit("a", count=12)
    assert "QOSMaxSubmitJobPerUserLimit" in swarm.wait_for_alert("postponed")["message"]
    wait_until(lambda: len(swarm.read_lines("../home/rejections")) > 8)
    limit_file.unlink()
    assert swarm.wait(family)["outcomes"] == {"done": 12}
    assert len(swarm.wait_for_starts()) == 12
    assert not swarm.call("status")["alerts"]


def test_failed_prolog_and_full_queue_defer_tasks(swarm):
    prolog_file = swarm.write("../prolog", f"#!/bin/sh\n! /bin/mkdir {swarm.base}/failed\n")
    prolog_file.chmod(0o755)  # it fails once
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER), terminal="slurm")
    with Cluster(Prolog=prolog_file, MaxJobCount=3, MinJobAge=2) as small_cluster:
        small_cluster.add_to_swarm(swarm)
        family = swarm.start().submit("a", count=4)
        assert "queue is full" in swarm.wait_for_alert("postponed")["message"]
        wait_until(lambda: swarm.list_tasks("false_starts = 1 AND state IN ('pending', 'running')"))
        assert not swarm.list_tasks("state = 'failed'")
        swarm.run_cli("cancel", family)
        swarm.wait(family)


def test_job_of_a_timed_out_sbatch_is_cancelled_and_never_runs_the_hop(slurm_swarm, cluster):
    swarm = slurm_swarm
    install_wrapper(
        swarm,
        cluster,
        "sbatch",
        'mkdir "$HOME/first_call" 2>/dev/null || { real "$@"; exit; }',
        'real --hold "$@" >"$HOME/job_id"',
        "echo Socket timed out on send/recv >&2",
        "exit 1",
    )
    swarm.release_barrier()
    assert swarm.start().run_task("a")["outcome"] == "done"
    assert len(swarm.wait_for_starts()) == 1
    [job_id] = swarm.read_lines("../home/job_id")
    wait_for_job_state(cluster, job_id, "CANCELLED")


def test_queued_hop_is_shown_as_queued_and_its_timeouts_start_with_the_job(slurm_swarm, cluster):
    swarm = slurm_swarm
    limits = {"timeout_s": 3, "silence_s": 3}
    swarm.write_template(
        "a", build_shell_argv(PRINT_NODE), terminal_args=["--hold", "--nodelist=n2"], limits=limits
    )
    swarm.write_template("timer", ["sleep", "600"], terminal="local", limits=limits)
    task_id = swarm.start("--ready-timeout", "2s").submit("a")
    job_id = wait_for_job(swarm, task_id, queued=True)["job"]
    follower = swarm.popen("logs", "-f", task_id, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for arguments in (["status"], ["show", task_id], ["attach"]):
        with Screen(swarm, *arguments, size=(180, 40)) as screen:
            screen.wait_for_text(f"Slurm job {job_id}, queued")
    assert "timeout_s" in swarm.run_task("timer")["reason"]  # so the limits have elapsed

    swarm.send_signal(signal.SIGSTOP)  # the output exists before the scheduler sees the start
    cluster.run_command("scontrol", "release", job_id)
    wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    assert swarm.run_cli("logs", "--raw", task_id).stdout == "n2\n"
    swarm.send_signal(signal.SIGCONT)

    assert swarm.wait(task_id)["outcomes"] == {"done": 1}
    task = swarm.get_task(task_id)
    assert task["terminal"] == f"Slurm job {job_id} on n2"
    assert task["started_at"] - task["queued_at"] > 3 > task["ended_at"] - task["started_at"]
    follower_output = follower.communicate()[0].decode()
    assert follower_output.startswith(f"[Slurm job {job_id}, queued")
    assert follower_output.endswith(f"[Slurm job {job_id} on n2]\nn2\n")


def test_cancel_removes_a_queued_job(slurm_swarm, cluster):
    swarm = slurm_swarm
    swarm.write_template("a", ["true"], terminal_args=["--hold"])
    task_id = swarm.start().submit("a")
    job_id = wait_for_job(swarm, task_id, queued=True)["job"]
    swarm.run_cli("cancel", task_id)
    wait_for_job_state(cluster, job_id, "CANCELLED")
    assert swarm.get_task(task_id)["slurm"]["job"] == job_id


# Recovery


def test_hops_survive_a_restart_of_the_controller(slurm_swarm, cluster):
    swarm = slurm_swarm
    fail_on_request = "until [ -e ../../fail ]; do sleep 0.05; done; exit 7"
    swarm.write_template("failing", build_shell_argv(RECORD_START, fail_on_request))
    running_id = swarm.start().submit("a")
    failing_id = swarm.submit("failing")
    swarm.wait_for_starts(2)

    cluster.stop_controller()
    swarm.write("fail", "")
    deferred_id = swarm.submit("a")
    for alert_kind in ("postponed", "slurm"):
        assert "Unable to contact slurm controller" in swarm.wait_for_alert(alert_kind)["message"]
    assert swarm.get_task(running_id)["state"] == "running"

    cluster.start_controller()
    swarm.wait_for_starts(3)
    swarm.release_barrier()
    assert swarm.wait(running_id)["all_done"]
    assert swarm.wait(deferred_id)["all_done"]
    assert not swarm.wait(failing_id)["all_done"]
    assert swarm.get_task(failing_id)["reason"] == "exit 7"
    assert sorted(swarm.wait_for_starts()) == sorted([running_id, failing_id, deferred_id])


@pytest.mark.parametrize("is_submitted", [False, True])
def test_crash_during_sbatch_runs_the_hop_once_and_keeps_other_jobs(
    slurm_swarm, cluster, is_submitted
):
    swarm = slurm_swarm
    unrelated_job_id = cluster.run_command(
        "sbatch", "--parsable", "-o", "/dev/null", "--wrap=/bin/sleep 600"
    ).strip()
    submit = 'real "$@"' if is_submitted else ":"
    install_wrapper(swarm, cluster, "sbatch", submit, "kill -KILL $PPID")
    task_id = swarm.start().submit("a")
    swarm.process.wait()
    (swarm.bin / "sbatch").unlink()
    job_id = wait_for_job(swarm.start(), task_id, queued=False)["job"]
    swarm.wait_for_starts(1)
    assert len(cluster.list_running_jobs()) == 2
    swarm.stop("--now")
    assert swarm.wait_for_starts() == [task_id]
    job_states = cluster.get_job_states()
    assert job_states[job_id] == "CANCELLED"
    assert job_states[unrelated_job_id] == "RUNNING"


def test_hop_waits_for_output_that_becomes_visible_after_its_job_ends(slurm_swarm, cluster):
    """Truncating the output while no scheduler runs simulates a slow network filesystem."""
    swarm = slurm_swarm
    task_id = swarm.start().submit("a")
    job = wait_for_job(swarm, task_id, queued=False)
    swarm.kill()
    swarm.release_barrier()
    wait_for_job_state(cluster, job["job"], "COMPLETED")
    stdout_file = swarm.get_hop_directory(task_id) / "stdout"
    full_output = stdout_file.read_text()
    stdout_file.write_text("")
    record_squeue_calls(swarm, cluster)
    swarm.start()
    wait_until(lambda: count_squeue_calls(swarm) > 1)
    assert swarm.get_task(task_id)["state"] == "running"
    stdout_file.write_text(full_output)
    assert swarm.wait(task_id)["last"]["result"] == job["node"] + "\n"


def test_renamed_job_is_adopted(slurm_swarm, cluster):
    swarm = slurm_swarm
    task_id = swarm.start().submit("a")
    job_id = wait_for_job(swarm, task_id, queued=False)["job"]
    swarm.kill()
    cluster.run_command("scontrol", "update", f"JobId={job_id}", "Name=renamed")
    record_squeue_calls(swarm, cluster)
    swarm.start()
    wait_until(lambda: count_squeue_calls(swarm) > 1)
    assert swarm.get_task(task_id)["state"] == "running"
    swarm.stop("--now")
    assert cluster.get_job_states()[job_id] == "CANCELLED"


def test_next_scheduler_cancels_a_job_after_scancel_failed(slurm_swarm, cluster):
    swarm = slurm_swarm
    swarm.write_template("a", ["true"], terminal_args=["--hold"])
    task_id = swarm.start().submit("a")
    job_id = wait_for_job(swarm, task_id)["job"]
    install_wrapper(swarm, cluster, "scancel", "exit 1")
    swarm.run_cli("cancel", task_id)
    swarm.stop()
    assert cluster.get_job_states()[job_id] == "PENDING"
    (swarm.bin / "scancel").unlink()
    swarm.start()
    wait_for_job_state(cluster, job_id, "CANCELLED")
