"""Errors in the scheduler's environment raise an alert, lose no outcome, and end with their cause."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress

import pytest

from harness import (
    RECORD_START,
    WAIT_AT_BARRIER,
    build_message,
    build_shell_argv,
    generate_id,
    wait_until,
)

NOBODY_ID = 65534


@contextmanager
def lock_database(swarm):
    database_file = swarm.root / ".onlyne/swarm.db"
    with closing(sqlite3.connect(database_file, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def small_disk(swarm):
    """Mount a tmpfs of 4 MiB as the root. List this before any fixture that writes there."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", swarm.root]).returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield
    swarm.close()
    subprocess.run(["umount", "--lazy", swarm.root], check=True)


@contextmanager
def fill_disk(swarm):
    filler_path = swarm.root / "filler"
    with open(filler_path, "wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(4096))
    yield
    filler_path.unlink()


def list_logged_results(swarm):
    return sorted(record["out_head"] for record in swarm.read_ledger_file())


@pytest.mark.slow
def test_locked_database_loses_no_task_or_outcome(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    fifo_task_id = generate_id()
    with lock_database(swarm):
        swarm.release_barrier()
        swarm.write_fifo("b", build_message("by fifo", fifo_task_id))
        wait_until((swarm.get_hop_directory(swarm.first) / "exit").exists)
        assert "another process" in swarm.wait_for_alert("storage")["message"]
        assert "another process" in swarm.run_cli_expecting_error("submit", "--to", "b", "rejected")
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}
    wait_until(lambda: len(swarm.read_ledger_file()) == 3)
    assert list_logged_results(swarm) == ["by fifo", "kept\n", "onward"]
    assert swarm.wait(fifo_task_id)["all_done"]
    assert swarm.wait_for_alert("storage_was")


@pytest.mark.slow
def test_full_disk_loses_no_task_or_outcome(small_disk, swarm):
    swarm.write_template("a", build_shell_argv("echo kept", RECORD_START, WAIT_AT_BARRIER))
    swarm.write_template("b", ["cat"])
    running_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    fifo_task_id = generate_id()
    with fill_disk(swarm):
        swarm.release_barrier()
        swarm.write_fifo("b", build_message("by fifo", fifo_task_id))
        wait_until(lambda: not swarm.list_hop_processes())
        assert "check the disk" in swarm.wait_for_alert("storage")["message"]
        assert "check the disk" in swarm.run_cli_expecting_error("submit", "--to", "b", "x" * 9000)
    assert swarm.wait(running_id)["all_done"]
    wait_until(lambda: len(swarm.read_ledger_file()) == 2)
    assert list_logged_results(swarm) == ["by fifo", "kept\n"]
    assert swarm.wait_for_starts() == [running_id]
    assert swarm.wait_for_alert("storage_was")


@pytest.mark.slow
def test_notification_that_a_kill_interrupts_is_sent_by_the_next_scheduler(swarm):
    script = f'cat >>"{swarm.root}/notified"; [ -e "{swarm.root}/barrier" ] || exec sleep 600'
    swarm.write(".onlyne/config.toml", f"[swarm]\nnotify = {json.dumps(build_shell_argv(script))}")
    swarm.write_template("a", ["false"])
    swarm.start().run_task("a")
    wait_until(lambda: swarm.read_lines("notified"))
    swarm.kill()
    swarm.release_barrier()
    swarm.start().stop()
    swarm.start().stop()
    events = [json.loads(line)["event"] for line in swarm.read_lines("notified")]
    assert events == ["hop_failed", "hop_failed", "family_ended"]


def test_deleted_hop_directory_loses_no_result(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    shutil.rmtree(swarm.get_hop_directory(swarm.first))
    swarm.release_barrier()
    assert swarm.wait(swarm.first)["all_done"]
    assert swarm.get_task(swarm.first)["result"] == "kept\n"
    assert swarm.wait_for_alert("hop_folder")["subject"] == swarm.first[:8]


def test_deleted_workspace_is_recreated(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    shutil.rmtree(swarm.get_workspace_directory("b"))
    swarm.release_barrier()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}
    assert swarm.wait_for_alert("repaired")["subject"] == "b"
    with swarm.connect_channel("b") as channel:
        assert channel.request("ping")["ok"]


def test_message_in_a_regular_file_at_the_fifo_path_is_processed(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    fifo_path = swarm.get_workspace_directory("b") / ".onlyne/channels/loopback/in"
    task_id = generate_id()
    swarm.write("regular_file", build_message("not lost", task_id)).rename(fifo_path)
    wait_until(lambda: swarm.list_tasks("task_id = ? AND state = 'closed'", task_id))
    assert fifo_path.is_fifo()


@pytest.mark.slow
def test_deleting_all_generated_files_loses_no_record(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    earlier_task_id = swarm.run_task("b", "earlier")["task_id"]
    for path in (".onlyne", ".ws/b", "onlyne_in"):
        # Rename first, because the scheduler recreates files during a recursive delete.
        shutil.rmtree((swarm.root / path).rename(swarm.base / path.replace("/", "")))
    wait_until((swarm.root / ".onlyne/run/swarm.sock").exists)
    wait_until((swarm.root / ".onlyne/bin/onlyne-swarm").exists)
    assert "already running" in swarm.run_cli_expecting_error("run")
    swarm.release_barrier()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}
    swarm.kill()
    assert earlier_task_id in swarm.run_cli("list", "-q").stdout
    assert list_logged_results(swarm) == ["earlier", "kept\n", "onward"]


def set_newer_format_version(database_file):
    with closing(sqlite3.connect(database_file)) as connection:
        connection.execute("PRAGMA user_version = 99")


def corrupt_pages(database_file):
    content = database_file.read_bytes()
    database_file.write_bytes(content[:4096] + b"\xa5" * 8192 + content[12288:])


def overwrite_with_text(database_file):
    database_file.write_text("junk" * 99)


@pytest.mark.parametrize(
    ("modify_database", "expected_error"),
    [
        (set_newer_format_version, "upgrade onlyne-swarm"),
        (corrupt_pages, "is corrupt"),
        (overwrite_with_text, "is corrupt"),
    ],
)
@pytest.mark.slow
def test_corrupt_or_newer_database_is_rejected_and_not_modified(
    swarm_with_running_hop, modify_database, expected_error
):
    swarm = swarm_with_running_hop
    swarm.stop("--now")
    database_file = swarm.root / ".onlyne/swarm.db"
    modify_database(database_file)
    content_before = database_file.read_bytes()
    for command in ("run", "list"):
        assert expected_error in swarm.run_cli_expecting_error(command)
    assert expected_error in swarm.run_cli("doctor", status=1).stdout
    assert database_file.read_bytes() == content_before


def test_sync_updates_the_running_scheduler_unless_a_template_is_invalid(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    swarm.write_template("a", build_shell_argv("echo edited"))
    swarm.write_template("new", ["cat"])
    # The scheduler may find the new workspace before the command does.
    assert swarm.run_cli_json("workspace", "sync")["created"] in (["new"], [])
    assert swarm.get_workspace_directory("new").is_dir()

    swarm.write_template("new", agnet="x")
    assert "did you mean agent?" in swarm.run_cli_expecting_error("workspace", "sync")
    assert swarm.run_task("a", "x")["result"] == "edited\n"
    assert swarm.run_task("new", "x")["result"] == "x"

    for workspace in ("a", "new"):
        shutil.rmtree(swarm.root / ".agents/.schedule" / workspace)
    swarm.run_cli("workspace", "sync")
    assert "unknown workspace" in swarm.run_cli_expecting_error("submit", "--to", "a", "x")
    swarm.release_barrier()
    assert swarm.wait(swarm.first)["outcomes"] == {"done": 2}


def test_paths_as_workspace_names_and_task_ids_are_rejected(swarm_with_running_hop):
    swarm = swarm_with_running_hop
    for target in ("..", "../..", "/tmp", "b/../../x"):
        assert "unknown workspace" in swarm.run_cli_expecting_error("submit", "--to", target, "x")
    assert "unknown task" in swarm.run_cli_expecting_error("logs", "../../..")
    with swarm.connect() as connection:
        response = connection.request("submit", to="b", payload_markdown="", task_id="../x")
    assert "UUID" in response["error"]["message"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can run a command as another user")
def test_another_user_cannot_submit_or_read(swarm_with_running_hop):
    swarm = swarm_with_running_hop

    def run_as_nobody(command):
        return subprocess.run(
            ["sh", "-c", command],
            cwd=swarm.root,
            user=NOBODY_ID,
            group=NOBODY_ID,
            capture_output=True,
        )

    for directory in (swarm.base, swarm.root):
        directory.chmod(0o755)
    assert run_as_nobody("ls").returncode == 0
    for command in (
        "cat .onlyne/swarm.db",
        "cat .onlyne/hops/*/prompt.md",
        "echo x >onlyne_in/b",
        "test -w .onlyne/run/swarm.sock",
        "test -w .ws/b/.onlyne/run/s",
    ):
        assert run_as_nobody(command).returncode != 0, command


def test_idle_sandboxes_use_a_bounded_share_of_the_disk(small_disk, swarm):
    """Of the 4 MiB, the file takes 1 in the checkout, and as much in the sandbox."""
    swarm.commit_files({".gitignore": "data\n"})
    swarm.write("data", bytes(2**20))
    swarm.write(".onlyne/config.toml", '[swarm]\nsandbox_directory = ".onlyne/pool"\n')
    swarm.write_template("a", ["test", "-s", "data"], sandbox={"read_only": True})
    assert swarm.start().run_task("a")["outcome"] == "done"
    wait_until(lambda: not list(swarm.root.glob(".onlyne/pool/*/*-*")))
