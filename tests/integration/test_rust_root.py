"""Taking over a root from the Rust scheduler.

That scheduler cannot be installed here, so the fixture reproduces the files that its source writes.
"""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from harness import (
    FIXTURES,
    RECORD_START,
    WAIT_AT_BARRIER,
    build_shell_argv,
    generate_id,
    wait_until,
)
from swarm_paths import OVERLAY_BASE_PATH, OVERLAY_PATH

RUST_SCHEMA = """CREATE TABLE tasks (
    task_id TEXT PRIMARY KEY, from_ws TEXT NOT NULL, to_ws TEXT NOT NULL,
    transfer_send_to TEXT NOT NULL DEFAULT '', attempt INTEGER NOT NULL DEFAULT 1,
    state TEXT NOT NULL DEFAULT 'pending', terminal TEXT NOT NULL DEFAULT '',
    payload TEXT NOT NULL DEFAULT '', out_head TEXT NOT NULL DEFAULT '',
    reason TEXT NOT NULL DEFAULT '', ledger_state TEXT NOT NULL DEFAULT '',
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now')), hop_state TEXT NOT NULL DEFAULT '')"""
INSERT_TASK = """INSERT INTO tasks
    (task_id, from_ws, to_ws, transfer_send_to, state, ledger_state, payload, terminal)
    VALUES (?, '.', 'b', ?, ?, ?, '{}', ?)"""
OUTCOME_BY_STATE = {
    "closed": "done",
    "done": "done",
    "failed": "failed",
    "cancelled": "cancelled",
    "running": "",
    "pending": "",
}
# One task in each state. The closed task is the parent of the others.
TASK_IDS = {state: generate_id() for state in OUTCOME_BY_STATE}


def write_rust_instance(swarm, path, *, name, role, back_edges):
    overlay = {
        "name": name,
        "role": role,
        "model": {"provider": "", "model": "", "effort": ""},
        "back_edges": back_edges,
    }
    directory = swarm.get_workspace_directory(path)
    swarm.write(directory / ".onlyne/swarm.workspace.jsonc", json.dumps(overlay, indent=2))
    swarm.write(
        directory / ".onlyne/config.toml",
        '[workspace]\nname = "swarm-node"\n[swarm]\nenabled = true\n',
    )
    (directory / "onlyne_in").mkdir()
    for target in {".", "a", "b"} - {path}:
        link = directory / "onlyne_in" / target.replace(".", "_root")
        link.symlink_to(swarm.get_workspace_directory(target) / ".onlyne/channels/loopback/in")


def write_rust_ledger(swarm):
    with closing(sqlite3.connect(swarm.root / ".onlyne/swarm.db")) as database, database:
        database.execute(RUST_SCHEMA)
        for state, outcome in OUTCOME_BY_STATE.items():
            parent_id = "" if state == "closed" else TASK_IDS["closed"]
            handle = "" if state == "pending" else "term_old"
            database.execute(INSERT_TASK, (TASK_IDS[state], parent_id, state, outcome, handle))
    lines = [
        json.dumps({"task_id": TASK_IDS[state], "state": outcome})
        for state, outcome in OUTCOME_BY_STATE.items()
        if outcome
    ]
    swarm.write(".onlyne/ledger.jsonl", "\n".join(lines) + "\n")


@pytest.fixture
def rust_swarm(swarm):
    swarm.write_template("a", name="alpha", role="old role")
    swarm.write_template("b", back_edges=["."])
    swarm.write_template(".", ["cat"])
    write_rust_instance(swarm, ".", name=".", role="", back_edges=[])
    write_rust_instance(swarm, "a", name="alpha", role="old role", back_edges=[])
    write_rust_instance(swarm, "b", name=".", role="edited by hand", back_edges=[""])
    write_rust_ledger(swarm)
    return swarm


def test_queries_do_not_modify_the_database(rust_swarm):
    database_path = rust_swarm.root / ".onlyne/swarm.db"
    original_content = database_path.read_bytes()
    assert rust_swarm.run_cli_json("status", status=1)["tasks_by_state"] == dict.fromkeys(
        TASK_IDS, 1
    )
    assert len(rust_swarm.run_cli_json("list", "--family", TASK_IDS["pending"])) == 6
    assert database_path.read_bytes() == original_content


def test_migration_keeps_every_row_and_resumes_the_run(rust_swarm):
    original_rows = rust_swarm.list_tasks()
    verdict = rust_swarm.start().wait(TASK_IDS["closed"])
    assert verdict["outcomes"] == {"done": 3, "failed": 2, "cancelled": 1}
    mutable_columns = {"state", "ledger_state", "reason", "out_head", "terminal"}
    for original_row, row in zip(original_rows, rust_swarm.list_tasks(), strict=True):
        for column in original_row.keys() - mutable_columns:
            assert row[column] == original_row[column]
    result = rust_swarm.get_task(TASK_IDS["pending"])["result"]
    assert result == "## role: b\n\nedited by hand\n\n{}"
    recorded_ids = [line["task_id"] for line in rust_swarm.read_ledger_file()]
    assert sorted(recorded_ids) == sorted(TASK_IDS.values())
    assert rust_swarm.call("status")["alerts"] == []
    assert (rust_swarm.get_workspace_directory("a") / "onlyne_in/a").is_fifo()


def test_template_edit_applies_only_to_unmodified_overlay_keys(rust_swarm):
    rust_swarm.run_cli("workspace", "sync")
    rust_swarm.write_template("a", name="alpha", role="new role")
    rust_swarm.write_template("b", role="new role", model={"model": "new"})
    settings_a = rust_swarm.run_cli_json("workspace", "show", "a")["settings"]
    settings_b = rust_swarm.run_cli_json("workspace", "show", "b")["settings"]
    assert settings_a["role"] == "new role"
    assert settings_b["role"] == "edited by hand"
    assert settings_b["model"] == {"model": "new"}


def test_running_hop_of_the_rust_scheduler_is_adopted(rust_swarm):
    task_id = TASK_IDS["running"]
    rust_swarm.write(".ws/b/.pi/onlyne.json", '{"watch": {"autoStart": true}}')
    agent_process = subprocess.Popen(
        ["python3", FIXTURES / "fake_pi_onlyne.py"],
        cwd=rust_swarm.get_workspace_directory("b"),
        env=rust_swarm.env | {"ONLYNE_SWARM_TASK": task_id, "ORCA_TERMINAL_HANDLE": "term_old"},
        stdin=subprocess.PIPE,
    )
    assert rust_swarm.start().get_task(task_id)["state"] == "running"
    result_message = f"---swarm\ntask_id: {task_id}\nfrom: b\nattempt: 1\n---\nlate result"
    with rust_swarm.connect_channel("b") as channel:
        channel.request("send_message", channel_id="loopback", text=result_message)
    assert rust_swarm.wait(task_id)["last"]["result"] == "late result"
    wait_until(lambda: agent_process.poll() is not None)
    agent_process.stdin.close()


def write_root_overlay(swarm, **values):
    swarm.write(".onlyne/swarm.workspace.jsonc", json.dumps({"name": ".", **values}))


@pytest.mark.parametrize(
    ("max_attempts", "kill_count", "expected_outcome"), [(1, 1, "failed"), (0, 3, "done")]
)
def test_max_attempts_limits_retries_unless_it_is_zero(
    swarm, max_attempts, kill_count, expected_outcome
):
    write_root_overlay(swarm, retry={"max_attempts": max_attempts})
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    task_id = swarm.start().submit("a")
    for attempt in range(1, kill_count + 1):
        swarm.kill_wrapper(swarm.wait_for_starts(attempt)[-1])
    swarm.release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {expected_outcome: 1}


def test_dispatched_secs_is_the_ready_timeout(swarm):
    write_root_overlay(swarm, timeouts={"dispatched_secs": 0.05})
    swarm.write_template("a", terminal="none")
    assert "in 0.05 s, no agent signalled ready" in swarm.start().run_task("a")["reason"]


def test_new_workspace_inherits_the_plugin_of_the_root_and_runs_with_it(swarm):
    swarm.install_program("pi", FIXTURES / "fake_pi_onlyne.py")
    swarm.write(".pi/settings.json", '{"packages": ["npm:pi-onlyne@0.8.0"]}')
    swarm.write_template("a")
    task = swarm.start().run_task("a", {})
    assert (task["agent"], task["outcome"]) == ("pi-onlyne", "done")
    settings = json.loads((swarm.root / ".ws/a/.pi/settings.json").read_text())
    assert settings["packages"] == ["npm:pi-onlyne@0.8.0"]


def test_generated_overlay_is_strict_json_and_replaces_one_with_a_comment_header(swarm):
    swarm.write_template("a", role="写")
    for path in (OVERLAY_PATH, OVERLAY_BASE_PATH):
        swarm.write(f".ws/a/{path}", '// Generated from the templates\n{"role": "old"}\n')
    swarm.run_cli("workspace", "sync")
    assert json.loads((swarm.root / ".ws/a" / OVERLAY_PATH).read_text())["role"] == "写"
