"""Many hops: chains, fan-outs, cycles, fairness, cancelling, switching and stopping."""

import signal
from concurrent.futures import ThreadPoolExecutor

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
from swarm_task import WaitReason


def assert_each_ran_once(swarm, expected):
    task_ids = [task["task_id"] for task in swarm.list_tasks()]
    assert len(task_ids) == expected
    assert (
        sorted(swarm.wait_for_starts())
        == sorted(task_ids)
        == sorted(line["task_id"] for line in swarm.read_ledger_file())
    )
    assert not swarm.list_hop_processes()


def test_chain_runs_through_nested_workspaces_and_the_root(swarm):
    for path, target in (("a", "a/b"), ("a/b", "no"), ("no", ".")):
        swarm.write_template(path, build_shell_argv(RECORD_START, f"onlyne-swarm send {target} x"))
    swarm.write_template(".", build_shell_argv(RECORD_START, "echo the end"))
    swarm.start()
    assert "the end" in swarm.run_cli("wait", swarm.submit("a")).stdout
    assert [(t["from_ws"], t["to_ws"]) for t in swarm.list_tasks()] == [
        (".", "a"),
        ("a", "a/b"),
        ("a/b", "no"),
        ("no", "."),
    ]
    assert_each_ran_once(swarm, 4)


@pytest.mark.slow
def test_fan_out_of_200_runs_each_task_once(swarm):
    swarm.write_template(
        "top",
        build_shell_argv(RECORD_START, "for n in $(seq 200); do", format_fifo_send("leaf"), "done"),
    )
    swarm.write_template("leaf", build_shell_argv(RECORD_START))
    assert swarm.start().wait(swarm.submit("top"))["outcomes"] == {"done": 201}
    assert_each_ran_once(swarm, 201)


@pytest.mark.slow
def test_fifo_is_read_again_after_an_idle_period(swarm):
    swarm.write_template(
        "a",
        build_shell_argv(
            "n=1", format_fifo_send("b"), "sleep 1.5; n=2", format_fifo_send("b"), WAIT_AT_BARRIER
        ),
    )
    swarm.write_template("b", build_shell_argv(RECORD_START))
    swarm.start().submit("a")
    assert len(set(swarm.wait_for_starts(2))) == 2


@pytest.mark.slow
def test_concurrent_fifo_writers_lose_no_message(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, "cat"))
    swarm.start()
    sent = {generate_id(): f"C:\\new {n} " + "x" * (n * 15) for n in range(200)}  # no final newline
    with ThreadPoolExecutor(20) as pool:
        list(
            pool.map(
                lambda task_id: swarm.write_fifo("a", build_message(sent[task_id], task_id)), sent
            )
        )
    wait_until(lambda: len(swarm.list_tasks("state = 'closed'")) == 200)
    assert {task_id: swarm.get_task(task_id)["result"] for task_id in sent} == sent
    assert_each_ran_once(swarm, 200)


@pytest.mark.slow
def test_cancel_ends_an_endless_ring(swarm):
    swarm.write_template(
        "a", build_shell_argv(RECORD_START, "read n", format_fifo_send("a", "$((n + 1))"))
    )
    family = swarm.start().submit("a", "1\n")
    swarm.wait_for_starts(100)
    swarm.run_cli("cancel", family[:8], "--reason", "enough")
    assert "cancelled" in swarm.run_cli_expecting_error("wait", family)
    assert len(set(swarm.wait_for_starts())) == len(swarm.wait_for_starts())
    assert sorted(line["task_id"] for line in swarm.read_ledger_file()) == sorted(
        t["task_id"] for t in swarm.list_tasks()
    )
    assert "swarm-cancelled: enough" in [line["reason"] for line in swarm.read_ledger_file()]
    assert not swarm.list_hop_processes()


@pytest.mark.slow
def test_cancel_affects_one_branch_and_blocks_its_new_children(swarm):
    swarm.write_template(
        "top", build_shell_argv("onlyne-swarm send mid 1", "onlyne-swarm send mid 2")
    )
    swarm.write_template("mid", build_shell_argv("onlyne-swarm send leaf x"))
    swarm.write_template("leaf", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    family = swarm.start().submit("top")
    swarm.wait_for_starts(2)
    wait_until(lambda: len(swarm.list_tasks("to_ws = 'mid' AND state = 'closed'")) == 2)
    branch = swarm.get_task(swarm.list_tasks("to_ws = 'mid'")[0]["task_id"])
    assert swarm.run_cli_json("cancel", branch["task_id"])["cancelled"] == [
        branch["sent"][0]["task_id"]
    ]
    late_id = generate_id()
    swarm.write_fifo("leaf", build_message("late", late_id, parent=branch["task_id"]))
    wait_until(lambda: swarm.list_tasks("task_id = ? AND state = 'cancelled'", late_id))
    swarm.release_barrier()
    assert swarm.wait(family)["outcomes"] == {"done": 4, "cancelled": 2}


def test_fifo_send_counts_while_another_writer_holds_the_fifo(swarm):
    swarm.write_template("a", build_shell_argv("n=1", format_fifo_send("b")))
    swarm.write_template("b", ["true"])
    swarm.start()
    with open(swarm.root / "onlyne_in/b", "wb"):
        assert swarm.wait(swarm.submit("a"))["outcomes"] == {"done": 2}


@pytest.mark.parametrize(("flags", "limits"), [(["--workers", "1"], {}), ([], {"concurrency": 1})])
def test_small_family_is_not_starved_by_a_large_one(swarm, flags, limits):
    swarm.write_template(
        "top", build_shell_argv("for n in $(seq 20); do", format_fifo_send("a"), "done")
    )
    swarm.write_template(
        "a",
        build_shell_argv("mkdir busy || exit 1", RECORD_START, WAIT_AT_BARRIER, "rmdir busy"),
        limits=limits,
    )
    large = swarm.start(*flags).submit("top")
    wait_until(lambda: len(swarm.list_tasks("to_ws = 'a'")) == 20 and swarm.wait_for_starts())
    small = swarm.submit("a")
    assert swarm.get_task(small)["wait_reason"] == (
        WaitReason.CONCURRENCY if limits else WaitReason.WORKER
    )
    swarm.release_barrier()
    assert swarm.wait(large)["outcomes"] == {"done": 21}
    assert swarm.wait_for_starts().index(small) <= 2


def test_repeated_task_id_is_dropped_and_logged(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START))
    task_id = generate_id()
    swarm.start().write_fifo("a", build_message("x", task_id) * 2)
    wait_until(
        lambda: (
            f"ignored duplicate task {task_id}"
            in "".join(swarm.read_lines(".onlyne/logs/swarm.log"))
        )
    )
    swarm.wait(task_id)
    assert_each_ran_once(swarm, 1)


def test_invalid_header_is_stored_and_raises_an_alert(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().write_fifo("a", "just words")
    wait_until(lambda: swarm.call("list_messages"))
    invalid_message = build_message("x", "42")
    swarm.write_fifo("a", invalid_message)
    assert "task_id must be a UUID" in swarm.wait_for_alert("bad_header")["message"]
    swarm.stop()
    assert [m["text"] for m in swarm.run_cli_json("list", "--what", "messages")] == [
        invalid_message,
        "just words",
    ]
    assert len(swarm.run_cli_json("status", status=1)["alerts"]) == 1
    assert not swarm.list_tasks()


@pytest.mark.slow
def test_toggle_drains_then_kills_and_survives_a_restart(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    running_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    assert swarm.run_cli_json("toggle", "a", "off")["swarm"] == "draining"
    pending_id = swarm.submit("a")
    assert swarm.get_task(running_id)["state"] == "running"
    assert "Terminating 1 hop" in swarm.run_cli("toggle", "a", "off").stdout
    assert swarm.wait(running_id)["not_done"][0]["reason"] == "stopped"
    swarm.stop()
    assert (
        "[swarm]\nenabled = false"
        in (swarm.get_workspace_directory("a") / ".onlyne/config.toml").read_text()
    )
    assert swarm.start().get_task(pending_id)["wait_reason"] == WaitReason.WORKSPACE_DISABLED
    swarm.release_barrier()
    swarm.run_cli("toggle", "a", "on")
    assert swarm.wait(pending_id)["all_done"]


def test_unsaved_toggle_raises_an_alert_and_a_saved_one_keeps_crlf(swarm):
    swarm.write_template("a", ["true"])
    config = swarm.start().write(".ws/a/.onlyne/config.toml", "[swarm\n")
    assert "a is off, but the enabled state of a is not saved" in swarm.run_cli_expecting_error(
        "toggle", "a", "off"
    )
    config.write_bytes(b"# mine\r\nx = 1\r\n")
    swarm.run_cli("toggle", "a", "off")
    assert config.read_bytes() == b"# mine\r\nx = 1\r\n\r\n[swarm]\r\nenabled = false\r\n"
    assert not swarm.call("status")["alerts"]


@pytest.mark.parametrize("method", ["stop", "ctrl-c"])
def test_graceful_stop_lets_hops_finish_and_keeps_their_sends_pending(swarm, method):
    swarm.write_template(
        "a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "onlyne-swarm send b x")
    )
    swarm.write_template("b", ["true"])
    family = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    stopper = swarm.popen("stop") if method == "stop" else swarm.send_signal(signal.SIGINT)
    wait_until(lambda: swarm.call("status")["scheduler"]["state"] == "stopping")
    swarm.release_barrier()
    assert swarm.process.wait() == 0
    assert not stopper or stopper.wait() == 0
    assert [task["state"] for task in swarm.list_tasks()] == ["closed", "pending"]
    assert not (swarm.root / ".onlyne/run/swarm.sock").exists()
    assert swarm.start().wait(family)["outcomes"] == {"done": 2}


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_sigterm_or_second_sigint_kills_running_hops(swarm, signals):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.start().submit("a")
    swarm.wait_for_starts(1)
    for index in signals[:-1]:
        swarm.send_signal(index)
        wait_until(lambda: swarm.call("status")["scheduler"]["state"] == "stopping")
    swarm.send_signal(signals[-1])
    assert swarm.process.wait() == 0
    assert [line["reason"] for line in swarm.read_ledger_file()] == ["swarm-failed: stopped"]
    assert not swarm.list_hop_processes()
    wait_until(lambda: not swarm.list_processes())


@pytest.mark.slow
def test_second_scheduler_and_nested_root_are_rejected(swarm):
    swarm.write_template("a")
    swarm.start()
    for flags in ([], ["--force"], ["--detach"]):
        assert "already running" in swarm.run_cli_expecting_error("run", *flags)
    subdirectory = swarm.root / "src"
    subdirectory.mkdir()
    assert f"inside the swarm at {swarm.root}" in swarm.run_cli_expecting_error(
        "run", cwd=subdirectory
    )
    assert swarm.run_cli_json("status", cwd=subdirectory)["root"] == str(swarm.root)
    swarm.run_cli("run", "--force", "--detach", cwd=subdirectory)
    assert swarm.run_cli_json("status", cwd=subdirectory)["root"] == str(subdirectory)


def test_invalid_header_inside_a_payload_raises_an_alert(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().write_fifo("a", build_message("one\n") + build_message("two\n", attempt="x"))
    assert "a second header that is malformed" in swarm.wait_for_alert("bad_header")["message"]


def test_stop_stores_the_content_of_a_fifo_with_an_open_writer(swarm):
    for path in "ab":
        swarm.write_template(path, ["true"])
    swarm.start()
    with open(swarm.root / "onlyne_in/a", "wb"), open(swarm.root / "onlyne_in/b", "wb"):
        swarm.write_fifo("a", build_message("whole\n"))
        swarm.write_fifo("b", build_message("cut o"))
        swarm.stop()
    assert [(t["payload"], t["state"]) for t in swarm.list_tasks()] == [("whole\n", "pending")]
    assert swarm.run_cli_json("list", "--what", "messages")[0]["text"].endswith("cut o")


@pytest.mark.slow
def test_scheduler_serves_more_workspaces_than_select_can_watch(swarm):
    for index in range(520):
        swarm.write_template(f"w{index}", ["cat"])
    swarm.write_template(
        "a", build_shell_argv("rm ../../.onlyne/run/swarm.sock", "onlyne-swarm send w519 across")
    )
    family = swarm.start().submit("a")
    wait_until(lambda: len(swarm.list_tasks("family = ? AND state = 'closed'", family)) == 2)


@pytest.mark.parametrize("reason", ["its sender's work did not pass the gate", "it ran past noon"])
def test_cancel_reason_is_never_read_as_a_failure_kind(swarm, reason):
    swarm.write_template("a", ["true"])
    swarm.start().call("pause")
    task_id = swarm.submit("a")
    swarm.run_cli("cancel", task_id, "--reason", reason)
    task = swarm.get_task(task_id)
    assert reason in task["reason"]
    assert task["failure_kind"] is None
    assert "1 cancelled" in swarm.run_cli_expecting_error("wait", task_id)
