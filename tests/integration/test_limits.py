"""Budgets for a family, limits for a hop, and the machine's own limits."""

import resource
import signal
import time

import psutil
import pytest

from harness import (
    RECORD_START,
    WAIT_AT_BARRIER,
    build_message,
    build_shell_argv,
    format_fifo_send,
    generate_id,
    wait_until,
)

RING = build_shell_argv(RECORD_START, "read n", format_fifo_send("a", "$((n + 1))"))


@pytest.mark.slow
def test_family_pauses_at_its_budget_and_resumes_with_a_higher_one(swarm):
    swarm.write_template("a", RING, budget={"hops": 4})
    family = generate_id()
    swarm.start().write_fifo("a", build_message("1\n", family))
    wait_until(swarm.list_tasks)
    assert "used 4 of 4 (hops); raise it with --max-hops" in swarm.run_cli_expecting_error(
        "wait", family
    )
    swarm.kill()
    assert "would pause again" in swarm.start().run_cli_expecting_error("resume", family)
    assert [task["state"] for task in swarm.list_tasks()] == ["closed"] * 4 + ["pending"]
    swarm.run_cli("resume", family, "--max-hops", "6")
    swarm.run_cli("wait", family, status=1)
    assert len(swarm.wait_for_starts()) == 6
    swarm.run_cli("submit", "--to", "a", "100\n", "--max-hops", "2", "--wait", status=1)
    assert len(swarm.wait_for_starts()) == 8


@pytest.mark.slow
def test_burst_starts_no_hop_past_the_budget(swarm):
    swarm.write_template(
        "top", build_shell_argv("for n in $(seq 40); do", format_fifo_send("a"), "done")
    )
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    family = swarm.start().submit("top", max_hops=11)
    wait_until(lambda: swarm.call("status")["paused_families"])
    assert not swarm.call("wait", task_id=family, timeout_s=0)["paused"]
    swarm.release_barrier()
    swarm.run_cli("wait", family, status=1)
    assert swarm.call("status")["tasks_by_state"] == {"closed": 11, "pending": 30}
    swarm.run_cli("cancel", family)
    assert swarm.call("status")["paused_families"] == {}


@pytest.mark.slow
def test_time_budget_pauses_and_an_unenforceable_limit_is_rejected(swarm):
    swarm.write_template("a", RING)
    swarm.start()
    assert "(time_s)" in swarm.run_cli_expecting_error(
        "submit", "--to", "a", "1\n", "--max-time", "0.3s", "--wait"
    )
    assert "reports no cost" in swarm.run_cli_expecting_error(
        "submit", "--to", "a", "1\n", "--max-cost", "5"
    )
    assert "--max-hops must be" in swarm.run_cli_expecting_error(
        "submit", "--to", "a", "1\n", "--max-hops", "0", status=2
    )


@pytest.mark.parametrize(
    ("limit", "script", "outcome"),
    [
        ("timeout_s", "while sleep 0.05; do echo busy; done", "failed"),
        ("silence_s", "echo once; sleep 600", "failed"),
        ("silence_s", "for n in $(seq 50); do sleep 0.05; echo busy >&2; done", "done"),
    ],
)
@pytest.mark.slow
def test_hop_timeout_fails_the_hop_and_names_the_key(swarm, limit, script, outcome):
    swarm.write_template("a", build_shell_argv(script), limits={limit: 1.5})
    task = swarm.start().run_task("a")
    assert (task["outcome"], task["retried_as"]) == (outcome, "")
    assert (f"limits.{limit} (1.5 s)" in task["reason"]) == (outcome == "failed")
    assert not swarm.list_hop_processes()


@pytest.mark.slow
def test_time_while_the_scheduler_is_suspended_counts_toward_no_timeout(swarm):
    swarm.write_template(
        "a",
        build_shell_argv(RECORD_START, WAIT_AT_BARRIER),
        limits={"timeout_s": 4, "silence_s": 4},
    )
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.send_signal(signal.SIGSTOP)
    time.sleep(4.5)  # the freeze itself
    swarm.send_signal(signal.SIGCONT)
    assert swarm.get_task(task_id)["state"] == "running"
    swarm.release_barrier()
    assert swarm.wait(task_id)["all_done"]


@pytest.mark.parametrize("terminal", ["local", pytest.param("tmux", marks=pytest.mark.interop)])
def test_reading_the_controlling_terminal_fails_quickly(swarm, terminal):
    if terminal == "tmux":
        swarm.link_programs("tools/bin/tmux")
    swarm.write_template("a", build_shell_argv("read password </dev/tty"), terminal=terminal)
    assert swarm.start().run_task("a")["outcome"] == "failed"


@pytest.mark.slow
def test_cancel_stops_an_exponentially_growing_family_and_no_other(swarm):
    swarm.write_template(
        "a",
        build_shell_argv(
            "read d", "for n in $((d * 2)) $((d * 2 + 1)); do", format_fifo_send("a", "$n"), "done"
        ),
    )
    swarm.write_template("other", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    other = swarm.start().submit("other")
    family = swarm.submit("a", "1\n")
    wait_until(lambda: sum(swarm.call("status")["tasks_by_state"].values()) > 500)
    swarm.run_cli("cancel", family)
    assert "cancelled" in swarm.wait(family)["outcomes"]
    swarm.release_barrier()
    assert swarm.wait(other)["all_done"]
    assert not swarm.list_hop_processes()


@pytest.mark.slow
def test_high_hop_rate_raises_an_alert_and_continues(swarm):
    swarm.write_template("a", RING)
    family = swarm.start().submit("a", "1\n")
    assert f"cancel {family[:8]}" in swarm.wait_for_alert("fast_loop")["message"]
    swarm.wait_for_starts(len(swarm.wait_for_starts()) + 20)


def prepare_blocking_tasks(swarm, task_count):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    return lambda: [swarm.submit("a") for _ in range(task_count)]


def test_low_memory_runs_one_task_at_a_time(swarm):
    swarm.write(".onlyne/config.toml", "[swarm]\nmin_free_mb = 1e9\n")
    submit_all = prepare_blocking_tasks(swarm, 4)
    swarm.start()
    task_ids = submit_all()
    assert "min_free_mb" in swarm.wait_for_alert("shortage")["message"]
    swarm.wait_for_starts(1)
    assert swarm.call("status")["tasks_by_state"] == {"running": 1, "pending": 3}
    swarm.release_barrier()
    assert all(swarm.wait(task_id)["all_done"] for task_id in task_ids)


@pytest.mark.parametrize("is_limited_at_start", [True, False])
@pytest.mark.slow
def test_descriptor_shortage_defers_tasks(swarm, is_limited_at_start):
    submit_all = prepare_blocking_tasks(swarm, 30)
    swarm.start(
        preexec_fn=lambda: (
            is_limited_at_start and resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
        )
    )
    swarm.run_cli("pause")
    task_ids = submit_all()
    with swarm.connect() as client:
        client.request("subscribe")
        if not is_limited_at_start:
            scheduler = psutil.Process(swarm.process.pid)
            scheduler.rlimit(resource.RLIMIT_NOFILE, (scheduler.num_fds() + 8,) * 2)
        client.request("resume")
        alert = client.wait_for_event(lambda event: event["type"] == "alert")["data"]
        assert "deferred" in alert["message"]
        swarm.release_barrier()
        assert all(
            client.request("wait", task_id=task_id)["data"]["all_done"] for task_id in task_ids
        )
    assert sorted(swarm.wait_for_starts()) == sorted(task_ids)


@pytest.mark.slow
def test_large_output_uses_no_scheduler_memory(swarm):
    swarm.write_template(
        "a", build_shell_argv("head -c 300000000 /dev/zero", "head -c 100000000 /dev/zero >&2")
    )
    (swarm.bin / "pi").write_text("#!/bin/sh\nhead -c 300000000 /dev/zero")
    (swarm.bin / "pi").chmod(0o755)
    swarm.write_template("preset", "pi")
    swarm.start()
    assert [swarm.run_task(path)["outcome"] for path in ("a", "preset")] == ["done", "failed"]
    peak_line = next(
        line for line in swarm.read_lines(f"/proc/{swarm.process.pid}/status") if "VmHWM" in line
    )
    assert int(peak_line.split()[1]) < 120_000


def test_retry_of_an_unstarted_task_has_the_templates_budget(swarm):
    swarm.write_template("a", build_shell_argv("onlyne-swarm send a x"), budget={"hops": 3})
    swarm.start().call("pause")
    family = swarm.submit("a")
    swarm.call("cancel", task_id=family)
    swarm.call("retry", task_id=family)
    swarm.call("resume")
    assert swarm.call("wait", task_id=family, timeout_s=20)["paused"]
    assert len(swarm.list_tasks("started_at")) == 3


def test_resolved_shortage_blocks_nothing_and_clears_its_alert(swarm):
    swarm.write(".onlyne/config.toml", "[swarm]\nmin_free_mb = 1e9\n")
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    family = swarm.start().submit("a", count=500)
    swarm.wait_for_alert("shortage")
    swarm.call("cancel", task_id=family)
    swarm.release_barrier()
    assert swarm.wait(swarm.call("retry", task_id=family)["task_id"])["all_done"]
    assert not swarm.call("status")["alerts"]
