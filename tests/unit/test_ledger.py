"""The stored form of format 1, and the conversion of database errors."""

import json
import math
import sqlite3
from contextlib import closing

import gevent
import pytest

import swarm_ledger
from swarm_errors import StorageError
from swarm_ledger import DaemonCursor, Ledger
from swarm_task import (
    AgentSession,
    Alert,
    AlertKind,
    ChallengeEntry,
    Family,
    GoalEntry,
    GraveyardEntry,
    Hold,
    LockEntry,
    MessageEntry,
    PauseKind,
    ProposalEntry,
    ProviderErrorKind,
    ReadReceiptEntry,
    ReleaseEntry,
    StakeEntry,
    Task,
    TerminalAddress,
    VerifiedEntry,
)

TASK = Task(task_id="t", from_ws=".", to_ws="a", family="t")
ENTRY_FIELDS = {"author": "t", "created_at": 1.5}
ENTRY_KEYS = {"by": "t", "at": 1.5}


@pytest.fixture
def ledger(tmp_path):
    with closing(Ledger(str(tmp_path / "swarm.db"), writable=True)) as instance:
        yield instance


@pytest.fixture
def database(ledger, tmp_path):
    """Return a second connection to the ledger's file, which bypasses its encoding."""
    with closing(sqlite3.connect(tmp_path / "swarm.db", isolation_level=None)) as connection:
        yield connection


def read_notes(database):
    return {key: json.loads(value) for key, value in database.execute("SELECT * FROM notes")}


@pytest.mark.parametrize(
    ("address", "stored_form"),
    [
        (
            TerminalAddress(kind="local", started_uptime_s=0, pid=12, process_marker="m"),
            {"kind": "local", "began": 0, "pid": 12, "mark": "m"},
        ),
        (
            TerminalAddress(
                kind="orca",
                process_marker="m",
                handle="h",
                tab_id="7",
                ready_handle="",
                is_delivered=True,
            ),
            {
                "kind": "orca",
                "mark": "m",
                "handle": "h",
                "tab": "7",
                "ready": "",
                "delivered": True,
            },
        ),
        (
            TerminalAddress(
                kind="slurm", is_queued=True, queue_reason="Priority", terminal_args=("-N1",)
            ),
            {"kind": "slurm", "queued": True, "reason": "Priority", "args": ["-N1"]},
        ),
        (
            TerminalAddress(kind="slurm", job_id="41", node="n1"),
            {"kind": "slurm", "job": "41", "node": "n1", "queued": False, "args": []},
        ),
    ],
)
def test_terminal_address_round_trips_through_format_1(ledger, database, address, stored_form):
    ledger.add_task(TASK, b"")
    ledger.update_task("t", {"state": "running", "agent": "argv", "terminal_address": address})
    [(stored_text,)] = database.execute("SELECT place FROM tasks")
    assert json.loads(stored_text) == stored_form
    assert ledger.get_task("t").terminal_address == address


def test_null_in_stored_address_decodes_to_default(ledger, database):
    ledger.add_task(TASK, b"")
    database.execute(
        "UPDATE tasks SET place = ?", ['{"kind": "tmux", "handle": null, "tab": null}']
    )
    assert ledger.get_task("t").terminal_address == TerminalAddress(kind="tmux")


@pytest.mark.parametrize("state", ["running", "done"])
def test_started_row_without_address_decodes_as_rust_hop(ledger, state):
    ledger.add_task(TASK._replace(state=state, terminal="term_1"), b"")
    task = ledger.get_task("t")
    assert task.agent == "pi-onlyne"
    assert task.terminal_address == TerminalAddress(
        kind="orca", handle="term_1", ready_handle="term_1", is_delivered=True, is_from_rust=True
    )


def test_rust_hop_is_recognized_after_its_address_is_stored(ledger):
    ledger.add_task(TASK._replace(state="running", terminal="term_1"), b"")
    task = ledger.get_task("t")
    ledger.update_task("t", {"terminal_address": task.terminal_address})
    assert ledger.get_task("t") == task


@pytest.mark.parametrize("state", ["pending", "failed", "cancelled"])
def test_unstarted_row_has_no_address_or_agent(ledger, state):
    task = TASK._replace(state=state)
    ledger.add_task(task, b"")
    assert ledger.get_task("t") == task


@pytest.mark.parametrize(
    ("pause_kind", "pause_detail", "stored_reason"),
    [(None, "", ""), (PauseKind.USER, "", "paused by you"), (PauseKind.BUDGET, "x", "budget: x")],
)
def test_family_round_trips_through_format_1(
    ledger, database, pause_kind, pause_detail, stored_reason
):
    family = Family({"hops": 3}, 2, 1.5, pause_kind, pause_detail)
    ledger.set_family("t", family)
    rows = database.execute("SELECT * FROM families").fetchall()
    assert rows == [("t", '{"hops": 3}', stored_reason, 2, 1.5)]
    assert ledger.get_family("t") == family


def test_indefinite_hold_is_stored_as_null(ledger, database):
    holds = [Hold("claude", ProviderErrorKind.AUTH, "401", math.inf)]
    ledger.set_holds(holds)
    stored_form = {"agent": "claude", "kind": "auth", "reason": "401", "until": None}
    assert read_notes(database) == {"holds": [stored_form]}
    assert ledger.list_holds() == holds


def test_alert_round_trips_through_format_1(ledger, database):
    alerts = [Alert(AlertKind.HOP_DIRECTORY, "t", "deleted", 1.5, 2)]
    ledger.set_alerts(alerts)
    stored_form = {
        "kind": "hop_folder",
        "subject": "t",
        "message": "deleted",
        "at": 1.5,
        "count": 2,
    }
    assert read_notes(database) == {"alerts": [stored_form]}
    assert ledger.list_alerts() == alerts


def test_stored_alert_of_unknown_kind_is_skipped(ledger, database):
    stored_form = {"kind": "unknown", "subject": "", "message": "x", "at": 1.5, "count": 1}
    database.execute("INSERT INTO notes VALUES ('alerts', ?)", [json.dumps([stored_form])])
    assert ledger.list_alerts() == []


def test_scheduler_state_round_trips_through_format_1(ledger, database):
    ledger.set_swarm_paused(True)
    ledger.set_uptime_s(2.5)
    ledger.set_draining_workspaces({"b", "a"})
    ledger.set_output_cursor("a", 7)
    ledger.set_daemon_cursor("a", DaemonCursor(3, "m"))
    assert read_notes(database) == {
        "paused": True,
        "clock": 2.5,
        "draining": ["a", "b"],
        "out:a": 7,
        "daemon:a": [3, "m"],
    }
    assert ledger.is_swarm_paused()
    assert ledger.get_uptime_s() == 2.5
    assert ledger.get_draining_workspaces() == {"a", "b"}
    assert ledger.get_output_cursor("a") == 7
    assert ledger.get_daemon_cursor("a") == DaemonCursor(3, "m")


@pytest.mark.parametrize(
    ("entry", "stored_kind", "stored_keys"),
    [
        (
            GoalEntry(**ENTRY_FIELDS, goal="g2", text="x", verify=["true"], after=["g1"]),
            "goal",
            {"goal": "g2", "text": "x", "verify": ["true"], "after": ["g1"]},
        ),
        (
            StakeEntry(**ENTRY_FIELDS, goal="g1", text="x", ttl_s=9, workspace="a"),
            "stake",
            {"goal": "g1", "text": "x", "ttl_s": 9, "workspace": "a"},
        ),
        (ReleaseEntry(**ENTRY_FIELDS, goal="g1"), "release", {"goal": "g1"}),
        (
            ProposalEntry(**ENTRY_FIELDS, goal="g1", text="x"),
            "propose",
            {"goal": "g1", "text": "x"},
        ),
        (
            ChallengeEntry(**ENTRY_FIELDS, goal="g1", text="x"),
            "challenge",
            {"goal": "g1", "text": "x"},
        ),
        (
            VerifiedEntry(**ENTRY_FIELDS, goals=["g1"], text="x", patch="p"),
            "verified",
            {"goals": ["g1"], "text": "x", "patch": "p"},
        ),
        (
            GraveyardEntry(**ENTRY_FIELDS, goals=[], text="x", summary="s", evidence="e"),
            "buried",
            {"goals": [], "text": "x", "gist": "s", "evidence": "e"},
        ),
        (LockEntry(**ENTRY_FIELDS, text="x"), "lock", {"text": "x"}),
        (MessageEntry(**ENTRY_FIELDS, to="a", text="x"), "message", {"to": "a", "text": "x"}),
        (
            ReadReceiptEntry(
                **ENTRY_FIELDS,
                to="a",
                last_seq=4,
                messages=[MessageEntry(**ENTRY_FIELDS, to="a", text="x")],
            ),
            "read",
            {"to": "a", "up_to": 4, "messages": [{**ENTRY_KEYS, "to": "a", "text": "x"}]},
        ),
    ],
)
def test_board_entry_round_trips_through_format_1(
    ledger, database, entry, stored_kind, stored_keys
):
    ledger.add_board_entry(entry, "request")
    [(kind, addressee, stored_text)] = database.execute("SELECT kind, addressee, entry FROM board")
    assert kind == stored_kind
    assert addressee == stored_keys.get("to", "")
    assert json.loads(stored_text) == ENTRY_KEYS | stored_keys
    assert ledger.get_board_entry("request") == entry


def test_write_to_locked_database_raises_storage_error(ledger, database):
    database.execute("BEGIN IMMEDIATE")
    with pytest.raises(StorageError) as raised, ledger.transaction():
        ledger.add_task(TASK, b"")
    assert raised.value.is_locked


def test_rollback_discards_changes_and_commit_callbacks(ledger):
    calls = []
    with pytest.raises(OSError, match="unrelated"), ledger.transaction():
        ledger.add_task(TASK, b"")
        ledger.after_commit(lambda: calls.append("rolled back"))
        raise OSError("unrelated")
    with ledger.transaction():
        ledger.after_commit(lambda: calls.append("committed"))
    assert calls == ["committed"]
    assert ledger.get_task("t") is None


def test_constraint_violation_is_not_a_storage_error(ledger):
    entry = LockEntry(**ENTRY_FIELDS, text="x")
    ledger.add_board_entry(entry, "request")
    with pytest.raises(RuntimeError, match="UNIQUE"):
        ledger.add_board_entry(entry, "request")


def test_callers_that_arrive_during_a_sync_share_the_next_one(ledger, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(swarm_ledger, "sync_file", synced_paths.append)
    gevent.joinall([gevent.spawn(ledger.sync) for _ in range(20)], raise_error=True)
    assert [path.rpartition("/")[2] for path in synced_paths] == ["swarm.db-wal"] * 2


def test_replacing_the_root_path_changes_only_paths_inside_it(ledger, database):
    directories = ["/é/old", "/é/old/a", "/é/older", "/other/é/old/a"]
    for directory in directories:
        session = AgentSession(
            agent="pi",
            session_id="s",
            directory=directory,
            state_directory="",
            working_directory="",
            started_at=0,
        )
        ledger.set_record(directory, "t", session)
        database.execute("INSERT INTO jobs VALUES (?, '{}', ?)", (directory, directory.encode()))
    ledger.replace_root_path("/é/old", '/"new"')
    expected = ['/"new"', '/"new"/a', "/é/older", "/other/é/old/a"]
    assert [session.directory for session in ledger.list_records(AgentSession).values()] == expected
    rows = database.execute("SELECT folder FROM jobs ORDER BY rowid")
    assert [directory.decode() for (directory,) in rows][1:] == expected[1:]


def test_job_directory_name_takes_precedence_over_an_id_prefix(ledger, database):
    for task_id in ("ab12", "first", "second"):
        ledger.add_task(TASK._replace(task_id=task_id), b"")
    for task_id in ("first", "second"):
        database.execute("INSERT INTO jobs VALUES (?, '{}', ?)", (task_id, b"/jobs/ab"))
    assert [ledger.resolve_task(name).task_id for name in ("ab", "ab1")] == ["second", "ab12"]
