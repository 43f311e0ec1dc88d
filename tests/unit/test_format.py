"""Tables, status phrases and the output of `wait`."""

import time

import pytest

from swarm_format import (
    LONG_IDLE_S,
    WaitProgress,
    build_verdict_error,
    format_idle_time,
    format_run_time,
    format_state_counts,
    format_summary,
    format_table,
    format_verdict,
    get_display_state,
)
from swarm_queries import describe_hold, describe_pause, describe_wait
from swarm_task import WaitReason, WaitStatus

TASK_ID = "12345e12-0000-4000-8000-000000000000"


def build_row(**fields):
    defaults = {
        "task_id": TASK_ID,
        "to_ws": "a",
        "state": "running",
        "outcome": None,
        "title": "title",
        "reason": "",
        "out_head": "",
        "terminal": "",
        "started_at": time.time(),
        "ended_at": None,
    }
    return defaults | fields


def build_event(event_type, family="family", **data):
    return {"type": event_type, "data": {"family": family, "task_id": TASK_ID, "to": "a", **data}}


def test_state_counts_include_closed_in_done_and_omit_zero():
    counts = {"closed": 1000, "done": 1, "failed": 0, "running": 2}
    assert format_state_counts(counts) == "2 running, 1,001 done"


def test_table_keeps_numeric_id_as_text():
    assert format_table([["12345e12", "00123456"]]).split() == ["12345e12", "00123456"]


def test_table_truncates_last_column_and_strips_control_characters(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    _, line = format_table([["id", "\x1b[2Ja\nb" + "x" * 200]], ["ID", "TEXT"]).splitlines()
    assert len(line) <= 60
    assert line.split()[:2] == ["id", "a"]
    assert line.endswith("x…")


def test_queued_cluster_job_has_no_run_time_or_idle_time():
    row = build_row(slurm={"queued": True}, started_at=1)
    assert get_display_state(row) == "queued"
    assert format_run_time(row) == ""
    assert format_idle_time(row) == ""


def test_idle_time_is_measured_from_last_activity():
    started_at = time.time() - 2 * LONG_IDLE_S
    assert "20m" in format_idle_time(build_row(started_at=started_at))
    assert format_idle_time(build_row(started_at=started_at, last_activity=time.time())) == ""


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "title"),
        ({"state": "pending", "waiting_for": "X"}, "waits for X: title"),
        ({"slurm": {"queued": False}, "terminal": "job 7"}, "job 7: title"),
        ({"state": "closed", "out_head": "result"}, "result"),
        ({"state": "failed", "out_head": "result", "reason": "exit 1"}, "exit 1"),
    ],
)
def test_summary_shows_most_relevant_field(fields, expected):
    assert format_summary(build_row(**fields)) == expected


def test_each_wait_reason_has_distinct_description():
    descriptions = {describe_wait(WaitStatus(reason, TASK_ID)) for reason in WaitReason}
    assert len(descriptions) == len(WaitReason)


def test_progress_counts_only_outcomes_of_its_family(capsys):
    progress = WaitProgress("family")
    progress.handle_event(build_event("task_running"))
    assert capsys.readouterr().err.endswith("0 ended, 1 running (a)")
    progress.handle_event(build_event("task_done", family="other"))
    progress.handle_event(build_event("task_closed"))
    assert capsys.readouterr().err == ""
    progress.handle_event(build_event("task_closed", reason="cancelled"))
    outcome_line, status_line = capsys.readouterr().err.split("\n")
    assert "cancelled" in outcome_line
    assert status_line.endswith("1 ended, 0 running")


def test_progress_limits_draw_rate(capsys, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    progress = WaitProgress("family")
    for _ in range(100):
        progress.handle_event(build_event("task_done"))
    assert capsys.readouterr().err.count("\n") == 40
    monkeypatch.setattr(time, "monotonic", lambda: 1)
    progress.draw()
    assert "100 ended" in capsys.readouterr().err


def test_verdict_with_failure_names_failed_task():
    verdict = {
        "task_id": "parent00",
        "ended": True,
        "all_done": False,
        "outcomes": {"done": 1, "failed": 1},
        "not_done": [build_row(state="failed", reason="exit 3")],
        "last": {"to_ws": "b", "result": "partial\n", "result_file": "result.txt"},
        "review": None,
    }
    text = format_verdict(verdict)
    for expected in ("1 done, 1 failed", "12345e12  a  failed: exit 3", "partial", "result.txt"):
        assert expected in text
    assert "show 12345e12" in str(build_verdict_error(verdict))
    assert build_verdict_error(verdict | {"all_done": True}) is None


def test_paused_verdict_names_resume_command():
    verdict = {"task_id": "child", "family": TASK_ID, "ended": False, "open": 2, "paused": "budget"}
    verdict["needs_person"] = [describe_pause(TASK_ID, "budget: the limit was reached")]
    assert "is paused, with 2 tasks" in format_verdict(verdict)
    assert "resume 12345e12" in str(build_verdict_error(verdict))


@pytest.mark.parametrize(("kind", "expected_text"), [("auth", "log in"), ("billing", "add credit")])
def test_indefinite_hold_names_the_action_for_its_kind(kind, expected_text):
    assert expected_text in describe_hold({"agent": "a", "kind": kind, "reason": "", "until": None})
