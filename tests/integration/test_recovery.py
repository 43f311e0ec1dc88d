"""A scheduler resumes the work of one that exited or was killed."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, is_alive, wait_until
from swarm_task import EXITED_UNOBSERVED_REASON


def finish_hop_without_scheduler(swarm):
    swarm.release_barrier()
    wait_until((swarm.get_hop_directory(swarm.first) / "exit").exists)
    wait_until(lambda: not swarm.list_hop_processes())


def kill_scheduler_and_hop(swarm):
    swarm.kill()
    swarm.kill_wrapper(swarm.first)
    wait_until(lambda: not swarm.list_hop_processes())


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGHUP])
@pytest.mark.parametrize("finishes_before_restart", [False, True])
@pytest.mark.slow
def test_hop_survives_scheduler_exit(
    swarm_with_running_hop, signal_number, finishes_before_restart
):
    swarm = swarm_with_running_hop
    swarm.send_signal(signal_number)
    swarm.process.wait()
    if finishes_before_restart:
        finish_hop_without_scheduler(swarm)
    swarm.start().release_barrier()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}
    results = sorted((record["to"], record["out_head"]) for record in swarm.read_ledger_file())
    assert results == [("a", "kept\n"), ("b", "onward")]
    assert swarm.wait_for_starts() == [swarm.first]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_adopted_hop_is_monitored_with_a_pidfd(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    swarm.kill()
    swarm.start()
    fdinfo_directory = Path(f"/proc/{swarm.process.pid}/fdinfo")
    runner_pid = json.loads(swarm.list_tasks()[0]["place"])["pid"]

    def has_runner_pidfd():
        with suppress(FileNotFoundError):
            descriptions = (path.read_text() for path in fdinfo_directory.iterdir())
            return any(f"Pid:\t{runner_pid}\n" in description for description in descriptions)

    assert wait_until(has_runner_pidfd)


@pytest.mark.slow
def test_duplicate_spooled_request_is_applied_once(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    swarm.kill()
    finish_hop_without_scheduler(swarm)
    [request_file] = (swarm.root / ".onlyne/spool").glob("*.request")
    request_file.with_name("duplicate.request").write_bytes(request_file.read_bytes())
    swarm.start()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}


def test_hop_without_socket_receives_responses_and_errors_through_the_spool(swarm):
    agent = build_shell_argv(
        WAIT_AT_BARRIER,
        'socket="$ONLYNE_SWARM_ROOT/.onlyne/run/swarm.sock"',
        'mv "$socket" "$socket.moved"; touch "$socket"',
        "onlyne-swarm send b x --json",
        "onlyne-swarm quit reason",
        "onlyne-swarm complete late",
        'mv "$socket.moved" "$socket"',
        RECORD_START,
    )
    swarm.write_template("a", agent)
    swarm.write_template("b", ["true"])
    task_id = swarm.start().submit("a")
    swarm.release_barrier()
    swarm.wait_for_starts(1)
    assert swarm.wait(task_id)["outcomes"] == {"done": 1, "failed": 1}
    hop_directory = swarm.get_hop_directory(task_id)
    assert "spooled" not in (hop_directory / "stdout").read_text()
    assert f"{task_id[:8]} is failed" in (hop_directory / "stderr").read_text()


def test_spool_rejects_and_preserves_control_operations_and_corrupt_files(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    swarm.write(".onlyne/spool/1.request", json.dumps({"op": "cancel", "task_id": swarm.first}))
    swarm.write(".onlyne/spool/2.request", '{"op": "sen')
    swarm.release_barrier()
    assert swarm.wait(swarm.first)["all_done"]
    file_names = sorted(path.name for path in (swarm.root / ".onlyne/spool").glob("[12]*"))
    assert file_names == ["1.request.refused", "2.request.damaged"]
    alert = swarm.wait_for_alert("spool")
    assert alert["subject"] == "2.request"
    assert ".damaged" in alert["message"]


def test_hop_killed_without_a_scheduler_fails_and_is_not_retried(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    kill_scheduler_and_hop(swarm)
    swarm.start()
    [task] = swarm.wait(swarm.first)["not_done"]
    assert task["state"] == "failed"
    assert task["reason"] == EXITED_UNOBSERVED_REASON
    assert len(swarm.list_tasks()) == 1


@pytest.mark.slow
def test_hop_that_never_started_is_requeued(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    kill_scheduler_and_hop(swarm)
    # Simulate a kill between the commit of the start and the launch.
    (swarm.get_hop_directory(swarm.first) / "stderr").unlink()
    swarm.release_barrier()
    swarm.start()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}


@pytest.mark.slow
def test_reused_pid_is_not_signalled(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    swarm.kill()
    swarm.kill_wrapper(swarm.first)
    unrelated_process = subprocess.Popen(["sleep", "600"], env=swarm.env, start_new_session=True)
    with closing(sqlite3.connect(swarm.root / ".onlyne/swarm.db")) as connection, connection:
        sql = "UPDATE tasks SET place = json_set(place, '$.pid', ?)"
        connection.execute(sql, [unrelated_process.pid])
    swarm.start().run_cli("cancel", "--force", swarm.first)
    swarm.stop("--now")
    assert is_alive(unrelated_process.pid)
    unrelated_process.kill()
    unrelated_process.wait()


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda content: content[:-30], id="truncated"),
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content + b"\0\0", id="trailing_nul_bytes"),
    ],
)
@pytest.mark.slow
def test_corrupt_ledger_file_is_repaired_at_start(swarm_with_running_hop, corrupt_content):
    swarm = swarm_with_running_hop
    swarm.release_barrier()
    swarm.wait(swarm.first)
    swarm.kill()
    ledger_file = swarm.root / ".onlyne/ledger.jsonl"
    expected_content = ledger_file.read_bytes()
    ledger_file.write_bytes(corrupt_content(expected_content))
    swarm.start()
    assert ledger_file.read_bytes() == expected_content


@pytest.mark.parametrize("command", ["stop", "cancel"])
@pytest.mark.slow
def test_orphaned_hop_is_terminated_without_starting_pending_tasks(swarm_with_running_hop, command):
    swarm = swarm_with_running_hop
    swarm.run_cli("toggle", "b", "off")
    pending_task_id = swarm.submit("b")
    swarm.kill()
    swarm.run_cli("toggle", "b", "on")
    swarm.write_template("b", typo=1)
    assert "left 1 hop" in swarm.run_cli("stop").stdout
    assert "no scheduler is running" in swarm.run_cli_expecting_error("wait", swarm.first)
    swarm.run_cli(command, "--now" if command == "stop" else swarm.first)
    wait_until(lambda: not swarm.list_processes())
    assert [task["task_id"] for task in swarm.list_tasks("reclaimed = 0")] == [pending_task_id]


@pytest.mark.slow
def test_wait_reconnects_after_scheduler_restart(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    client = swarm.popen("wait", swarm.first, stdout=subprocess.DEVNULL)

    def is_client_connected():
        """A socket alone may not be connected yet, but a client that also sleeps is waiting."""
        return any(
            process.pid == client.pid
            and process.net_connections("unix")
            and process.status() == "sleeping"
            for process in swarm.list_processes()
        )

    wait_until(is_client_connected)
    swarm.kill()
    swarm.start().release_barrier()
    assert client.wait() == 0
