"""Holds for provider errors, and cost estimates, with a fake pi that prints scripted records."""

import json
import sqlite3
from contextlib import closing

import psutil
import pytest

from harness import wait_until


def build_echo_command(**fields):
    """Return a shell command that prints pi's record of an assistant message with `fields`."""
    message = {"role": "assistant", "content": [], **fields}
    return f"echo '{json.dumps({'type': 'message_end', 'message': message})}'"


@pytest.fixture
def fake_pi_swarm(swarm):
    """Return a running swarm whose pi executes the last line of its task as a shell command."""
    swarm.write("../bin/pi", '#!/bin/sh\neval "$(tail -n 1)"').chmod(0o755)
    swarm.write_template("a", "pi")
    return swarm.start()


def test_outage_is_not_retried_after_one_hour(fake_pi_swarm):
    swarm = fake_pi_swarm
    task_id = swarm.submit("a", build_echo_command(stopReason="error", errorMessage="503: down"))
    wait_until(lambda: swarm.call("status")["holds"])
    with closing(sqlite3.connect(swarm.root / ".onlyne/swarm.db", timeout=9)) as database, database:
        database.execute("UPDATE tasks SET ended_at = ended_at - 3601 WHERE task_id = ?", [task_id])
    swarm.run_cli("resume")
    assert swarm.wait(task_id)["not_done"][0]["reason"] == "503: down"
    assert len(swarm.list_tasks()) == 2


def test_crash_after_model_output_creates_no_hold(fake_pi_swarm):
    print_message = build_echo_command(stopReason="toolUse")
    task = fake_pi_swarm.run_task(
        "a", f"{print_message}; echo 'no api key in config.py' >&2; exit 137"
    )
    assert task["outcome"] == "failed"
    assert not fake_pi_swarm.call("status")["holds"]


@pytest.mark.slow
def test_missing_login_is_auth_error_and_report_suggests_resume(fake_pi_swarm):
    task_id = fake_pi_swarm.submit("a", "echo 'No API key found' >&2; exit 1")
    wait_until(lambda: fake_pi_swarm.call("status")["holds"])
    assert fake_pi_swarm.get_task(task_id)["fault"] == "auth"
    assert "log in again and run `onlyne-swarm resume`" in fake_pi_swarm.run_cli("report").stdout


@pytest.mark.slow
def test_cost_is_estimated_without_loading_price_table_in_scheduler(fake_pi_swarm):
    swarm = fake_pi_swarm
    usage = {"input": 400_000, "cacheRead": 80_000, "output": 10_000}
    task_id = swarm.submit("a", build_echo_command(model="gpt-4o", usage=usage, stopReason="stop"))
    swarm.wait(task_id)
    assert "490,000 tokens, cost ~$1.20" in swarm.run_cli("show", task_id).stdout
    mapped_paths = [region.path for region in psutil.Process(swarm.process.pid).memory_maps()]
    assert not [path for path in mapped_paths if "pydantic" in path]
