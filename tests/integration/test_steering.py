"""Controlling a swarm: `pause`, `resume`, `retry`, `prune`, and the `notify` setting."""

import json
import os
import signal

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, wait_until

SEND_AFTER_BARRIER = build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "onlyne-swarm send b x")


@pytest.mark.slow
def test_family_pause_blocks_only_its_pending_tasks_across_restart(swarm):
    swarm.write_template("a", SEND_AFTER_BARRIER)
    swarm.write_template("b", ["true"])
    task_id = swarm.start().submit("a")
    short_id = task_id[:8]
    swarm.wait_for_starts(1)
    swarm.run_cli("pause", short_id)
    swarm.release_barrier()
    wait_until(lambda: swarm.get_task(task_id)["state"] == "closed")
    swarm.kill()

    assert swarm.start().run_task("b")["outcome"] == "done"
    [child] = swarm.get_task(task_id)["sent"]
    assert child["wait_reason"] == "family_paused"
    assert child["waiting_for"] == f"`resume {short_id}`"
    assert f"{short_id} is paused by you" in swarm.run_cli("resume").stdout
    swarm.run_cli("resume", task_id)
    assert swarm.wait(task_id)["outcomes"] == {"done": 2}


@pytest.mark.slow
def test_swarm_pause_without_scheduler_lasts_until_user_resumes(swarm):
    swarm.write_template("a", ["true"])
    swarm.run_cli("pause")
    task_id = swarm.start().submit("a")
    task = swarm.get_task(task_id)
    assert task["wait_reason"] == "swarm_paused"
    assert task["waiting_for"] == "`resume`"

    error = swarm.run_cli_expecting_error("resume", env={"ONLYNE_SWARM_TASK": task_id})
    assert "a hop cannot resume" in error
    swarm.run_cli("resume")
    assert swarm.wait(task_id)["all_done"]


@pytest.mark.slow
def test_retry_of_cancelled_task_stays_in_family_and_can_send(swarm):
    swarm.write_template("a", SEND_AFTER_BARRIER)
    swarm.write_template("b", ["true"])
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    assert f"{task_id[:8]} is running" in swarm.run_cli_expecting_error("retry", task_id)

    swarm.run_cli("cancel", task_id)
    retry_id = swarm.run_cli("retry", task_id, "-q").stdout.strip()
    assert f"latest attempt is {retry_id[:8]}" in swarm.run_cli_expecting_error("retry", task_id)
    swarm.release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"done": 2}
    rows = swarm.run_cli_json("list", "--family", retry_id)
    assert [(row["to_ws"], row["attempt"]) for row in rows] == [("b", 1), ("a", 2), ("a", 1)]


@pytest.mark.slow
def test_prune_removes_only_old_unreferenced_hop_directories(swarm):
    swarm.write_template("a", ["cat"])
    swarm.write_template("slow", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.start()
    ended_id = swarm.run_task("a", "result")["task_id"]
    dependency_id = swarm.run_task("a")["task_id"]
    running_id = swarm.submit("slow")
    swarm.submit("a", after=[dependency_id, running_id])
    swarm.wait_for_starts(1)

    assert "unit" in swarm.run_cli_expecting_error("prune", "--older-than", "0", status=2)
    assert swarm.run_cli_json("prune", "--older-than", "1h")["removed"] == []
    stdout = swarm.run_cli("prune", "--older-than", "0s").stdout
    assert f"removed .onlyne/hops/{ended_id}\nFreed" in stdout
    assert not swarm.get_hop_directory(ended_id).exists()
    assert swarm.get_hop_directory(dependency_id).exists()
    assert swarm.get_hop_directory(running_id).exists()
    assert swarm.get_task(ended_id)["result"] == "result"
    assert "pruned" in swarm.run_cli_expecting_error("logs", ended_id)


@pytest.mark.slow
def test_child_processes_do_not_inherit_ignored_or_blocked_signals(swarm):
    def disable_signals():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    script = f"""
import os, signal
numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGCHLD)
ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
is_new_session = os.getsid(0) != os.getsid(int(os.environ['TEST_PID']))
print(ignored + blocked, is_new_session, file=open({str(swarm.root / "signals")!r}, 'a'))
"""
    argv = ["python3", "-c", script]
    swarm.write(".onlyne/config.toml", f"[swarm]\nnotify = {json.dumps(argv)}\n")
    swarm.write_template("a", argv)
    swarm.start(preexec_fn=disable_signals, env={"TEST_PID": str(os.getpid())})
    swarm.send_signal(signal.SIGHUP)
    swarm.run_task("a")
    swarm.stop()
    assert swarm.read_lines("signals") == ["[] True", "[] True"]  # the hop, and `notify`


def test_notify_command_receives_each_failure_pause_and_end_once(swarm):
    swarm.write(".onlyne/config.toml", '[swarm]\nnotify = ["sh", "-c", "cat >>events; exit 4"]\n')
    send_three = build_shell_argv("for n in 1 2 3; do onlyne-swarm send b $n; done")
    swarm.write_template("a", send_three, budget={"hops": 3})
    swarm.write_template("b", build_shell_argv("test $(cat) != 1"), limits={"concurrency": 1})
    task_id = swarm.start().submit("a")
    swarm.run_cli("wait", task_id, status=1)
    swarm.run_cli("resume", task_id, "--max-hops", "9")
    swarm.wait(task_id)
    assert "exit 4" in swarm.wait_for_alert("notify")["message"]
    swarm.stop()

    events = [json.loads(line) for line in swarm.read_lines("events")]
    event_names = sorted(event["event"] for event in events)
    assert event_names == ["family_ended", "family_paused", "hop_failed"]
    assert events[-1]["text"] == f"{task_id[:8]} has ended: 3 done, 1 failed"
    assert {event["family"] for event in events} == {task_id}
