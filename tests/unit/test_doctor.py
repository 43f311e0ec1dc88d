"""The warnings that `doctor` derives from a swarm's status."""

import time

import pytest

from swarm_doctor import Severity, diagnose_status
from swarm_task import AlertKind, WaitReason


def list_findings(**fields):
    status = {
        "paused": False,
        "paused_families": {},
        "holds": [],
        "questions": [],
        "scheduler": None,
        "running": [],
        "pending": [],
        "alerts": [],
    }
    return list(diagnose_status(status | fields))


def build_pending_row(workspace, wait_reason):
    return {"to_ws": workspace, "wait_reason": wait_reason, "waiting_for": "any text"}


def test_idle_swarm_has_no_findings():
    assert list_findings() == []


def test_disabled_workspace_is_reported_once_with_its_fix():
    rows = [build_pending_row("coder", WaitReason.WORKSPACE_DISABLED) for _ in range(3)]
    [finding] = list_findings(pending=rows)
    assert finding["level"] is Severity.WARNING
    assert "`onlyne-swarm toggle coder on`" in finding["text"]


@pytest.mark.parametrize(
    ("wait_reason", "expected_count"),
    [
        (WaitReason.WORKSPACE_MISSING, 1),
        (WaitReason.NO_SCHEDULER, 1),
        (WaitReason.DEPENDENCIES, 0),
        (WaitReason.CONCURRENCY, 0),
    ],
)
def test_pending_task_is_reported_only_if_the_user_must_act(wait_reason, expected_count):
    assert len(list_findings(pending=[build_pending_row("coder", wait_reason)])) == expected_count


@pytest.mark.parametrize(
    ("kind", "age_s", "expected_count"),
    [
        (AlertKind.BAD_HEADER, 0, 1),
        (AlertKind.BAD_HEADER, 2 * 86400, 0),
        (AlertKind.ORPHAN_INSTANCE, 0, 0),
        (AlertKind.DANGLING_LINK, 0, 0),
    ],
)
def test_alert_is_reported_if_recent_and_not_covered_by_another_check(kind, age_s, expected_count):
    alert = {"kind": kind, "message": "text", "count": 1, "at": time.time() - age_s}
    assert len(list_findings(alerts=[alert])) == expected_count
