"""Messages in a FIFO that the scheduler has not stored when it is killed."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from harness import PROJECT, Swarm, build_message, generate_id, wait_until
from swarm_runner import JOURNAL_HEADER_BYTES, count_unread_bytes


@pytest.fixture
def echo_swarm(swarm):
    swarm.write_template("a", ["cat"])
    return swarm.start()


def assert_result(swarm, task_id, expected_result):
    wait_until(lambda: swarm.list_tasks("task_id = ?", task_id))
    assert swarm.wait(task_id)["last"]["result"] == expected_result


@pytest.mark.slow
def test_unread_messages_survive_a_kill_and_do_not_run_in_a_copy(echo_swarm):
    swarm = echo_swarm
    payloads = {generate_id(): "first\n", generate_id(): "no final newline"}
    swarm.send_signal(signal.SIGSTOP)
    for task_id, payload in payloads.items():
        swarm.write_fifo("a", build_message(payload, task_id))
    swarm.kill()
    wait_until(lambda: not swarm.list_processes())
    subprocess.run(["cp", "-a", swarm.root, swarm.base / "copy"], check=True)

    copy = Swarm(swarm.base, "copy").start()
    copy.stop()
    assert copy.list_tasks() == []
    swarm.start()
    for task_id, payload in payloads.items():
        assert_result(swarm, task_id, payload)


@pytest.mark.parametrize("last_payload", ["complete\n", "cut o"])
@pytest.mark.slow
def test_message_of_an_open_writer_is_stored_once_after_a_kill(echo_swarm, last_payload):
    swarm = echo_swarm
    task_id = generate_id()
    with open(swarm.root / "onlyne_in/a", "wb", buffering=0) as fifo:
        fifo.write(("ordinary\n" + build_message(last_payload, task_id)).encode())
        wait_until(lambda: swarm.call("list_messages"))
        swarm.kill()
        swarm.start()
    if last_payload.endswith("\n"):
        assert_result(swarm, task_id, last_payload)
        assert "may be incomplete" in swarm.wait_for_alert("bad_header")["message"]
    else:
        assert "started no task" in swarm.wait_for_alert("bad_header")["message"]
    swarm.stop()
    swarm.start()
    expected_task_count = int(last_payload.endswith("\n"))
    assert len(swarm.list_tasks()) == expected_task_count
    assert len(swarm.call("list_messages")) == 2 - expected_task_count


def test_message_that_waits_for_a_locked_ledger_survives_a_kill(echo_swarm):
    swarm = echo_swarm
    task_id = generate_id()
    with closing(sqlite3.connect(swarm.root / ".onlyne/swarm.db", timeout=20)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with open(swarm.root / "onlyne_in/a", "wb", buffering=0) as fifo:
            fifo.write(build_message("kept", task_id).encode())
            wait_until(lambda: count_unread_bytes(fifo.fileno()) == 0)
        swarm.kill()
    assert_result(swarm.start(), task_id, "kept")


@pytest.mark.slow
def test_message_that_the_guard_saved_partially_starts_no_task(echo_swarm):
    swarm = echo_swarm
    swarm.stop()
    wait_until(lambda: not swarm.list_processes())
    first_part = build_message("first line\n", generate_id()).encode()
    max_file_bytes = JOURNAL_HEADER_BYTES + len(first_part)
    read_fd, write_fd = os.pipe()
    os.write(write_fd, first_part + b"second line\n")
    os.close(write_fd)
    script = (
        "import resource, sys, swarm_runner\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes}, {max_file_bytes}))\n"
        "while not swarm_runner.save_unread_bytes(sys.argv[1], 0): pass"
    )
    argv = [sys.executable, "-Bc", script, (swarm.root / "onlyne_in/a").resolve()]
    result = subprocess.run(argv, stdin=read_fd, cwd=PROJECT, capture_output=True, check=False)
    os.close(read_fd)
    assert b"No space left" in result.stderr
    swarm.start().wait_for_alert("bad_header")
    assert swarm.list_tasks() == []
