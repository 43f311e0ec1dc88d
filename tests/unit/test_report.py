"""The report's status, required actions, diagrams and output formats, from constructed data."""

import re
import time

import pytest
from markdown_it import MarkdownIt

from swarm_report import (
    RequestState,
    combine_actions,
    compute_totals,
    describe_family_status,
    format_markdown_report,
    format_pull_request,
    format_text_report,
    list_required_actions,
    render_family_tree,
    render_mermaid_graph,
    render_timeline,
)
from swarm_task import ORCHESTRATOR, AlertKind, FailureKind, Task, WaitReason, encode_failure_reason

FAMILY = "00000000-family"


def format_id(index):
    return f"{index:08}-task"


def build_task(index=0, **fields):
    defaults = {
        "task_id": format_id(index),
        "from_ws": ".",
        "to_ws": "a",
        "family": FAMILY,
        "reclaimed": 1,
    }
    return Task(**defaults | fields)


def build_status(scheduler_state="running", **fields):
    return {
        "scheduler": {"state": scheduler_state},
        "paused": False,
        "paused_families": {},
        "holds": [],
        "running": [],
        "pending": [],
        "alerts": [],
        "questions": [],
        "messages": [],
    } | fields


def build_pending_row(wait_reason, wait_subject=""):
    return {
        "task_id": format_id(0),
        "family": FAMILY,
        "to_ws": "a",
        "state": "pending",
        "outcome": None,
        "started_at": None,
        "wait_reason": wait_reason.value,
        "wait_subject": wait_subject,
        "waiting_for": "<description>",
    }


def build_hold(provider):
    return {"agent": provider, "kind": "auth", "reason": "expired", "until": None}


def build_report_task(index, workspace, parent_index=None, **fields):
    return {
        "task_id": format_id(index),
        "transfer_send_to": "" if parent_index is None else format_id(parent_index),
        "to_ws": workspace,
        "state": "done",
        "reason": "",
        "out_head": "",
        "title": "",
        "agent": "argv",
        "fallback_from": None,
        "resume_failure": None,
        "isolated": None,
        "usage_unknown": False,
        "started_at": None,
        "ended_at": None,
    } | fields


def build_failure(index, reason, retried_as="", stderr=()):
    return {
        "task_id": format_id(index),
        "to_ws": "a",
        "reason": reason,
        "retried_as": retried_as,
        "stderr": list(stderr),
    }


def build_request(title="Build it", **fields):
    return {
        "family": FAMILY,
        "title": title,
        "request": title,
        "issue_number": None,
        "closes_issue": False,
        "omitted": False,
        "state": "done",
        "review": None,
        "verification": None,
        "shortstat": "",
        "unchanged": False,
        "merge": "no_changes",
        "totals": compute_totals([]),
        "needs_a_person": [],
    } | fields


def build_report(**fields):
    totals = compute_totals([build_task(state="done")])
    return {
        "family": FAMILY,
        "scope": "family",
        "title": "Build it",
        "request": "Build it",
        "requests": [build_request()],
        "others": [],
        "limits": [],
        "diffstat": "",
        "verification": None,
        "why": "Finished.",
        "needs_a_person": [],
        "work": None,
        "began_at": 100,
        "seconds": 10,
        "totals": totals,
        "workspaces": {"a": totals},
        "sends": [{"from": ".", "to": "a", "tasks": 1}],
        "failures": [],
        "denied": [],
        "last": None,
        "tasks": [build_report_task(0, "a")],
    } | fields


def parse_sections(text):
    """Return the lines of each section of a text report, by title."""
    _, *paragraphs = text.split("\n\n")
    return {title: lines for title, *lines in (paragraph.split("\n  ") for paragraph in paragraphs)}


def test_totals_count_superseded_tasks_separately():
    withdrawn_reason = encode_failure_reason("", FailureKind.WITHDRAWN)
    tasks = [
        build_task(state="closed", ledger_state="done"),
        build_task(state="failed", retried_as=format_id(9)),
        build_task(state="cancelled", reason=withdrawn_reason),
        build_task(state="cancelled", reason="cancelled"),
    ]
    expected = {"done": 1, "retried": 1, "withdrawn": 1, "cancelled": 1}
    assert compute_totals(tasks)["states"] == expected


def test_totals_sum_run_time_and_count_hops_without_a_cost():
    totals = compute_totals(
        [
            build_task(started_at=10, ended_at=13, tokens=100, cost_usd=0.5),
            build_task(started_at=11, ended_at=15, tokens=20),
            build_task(),
        ]
    )
    assert totals["busy_s"] == 7
    assert (totals["tokens"], totals["cost_usd"], totals["unpriced"]) == (120, 0.5, 1)


@pytest.mark.parametrize(
    ("task_fields", "status", "expected_prefix"),
    [
        ({"state": "running"}, build_status("stopped", paused=True), "Interrupted"),
        ({"state": "pending"}, build_status(paused=True), "Paused"),
        ({"state": "pending"}, build_status(paused_families={FAMILY: "paused"}), "Paused"),
        ({"state": "running"}, build_status(), "Still running"),
        ({"state": "pending"}, build_status(), "Waiting"),
        ({"state": "cancelled", "reason": "cancelled"}, build_status(), "Cancelled."),
        ({"state": "cancelled", "reason": "obsolete"}, build_status(), "Cancelled: obsolete"),
        (
            {"state": "failed", "reason": encode_failure_reason("", FailureKind.STOPPED)},
            build_status(),
            "Stopped",
        ),
        ({"state": "failed", "reason": "exit 3"}, build_status(), "Ended with 1 failed task"),
        ({"state": "failed", "reclaimed": 0}, build_status(), "Still running"),
        ({"state": "failed", "reclaimed": 0}, build_status("stopped"), "Interrupted"),
        ({"state": "closed", "ledger_state": "done"}, build_status("stopped"), "Finished"),
    ],
)
def test_family_status_begins_with_the_cause(task_fields, status, expected_prefix):
    assert describe_family_status([build_task(**task_fields)], status).startswith(expected_prefix)


def test_family_with_a_failed_orchestrator_is_not_reported_as_cancelled():
    tasks = [
        build_task(state="failed", job=ORCHESTRATOR),
        build_task(1, state="cancelled", transfer_send_to=format_id(0)),
    ]
    assert describe_family_status(tasks, build_status()).startswith("Ended with 1 failed task")


def test_required_action_for_a_hand_off_has_its_command_once():
    reason = encode_failure_reason("run `onlyne-swarm retry 00000000`", FailureKind.HANDED_OFF)
    tasks = [build_task(state="failed", reason=reason)]
    [action] = list_required_actions(tasks, build_status(), 0, 1)
    assert action.count("onlyne-swarm retry") == 1


def test_required_actions_include_only_the_hold_that_a_pending_task_waits_for():
    status = build_status(
        holds=[build_hold("pi (first)"), build_hold("pi (second)")],
        pending=[build_pending_row(WaitReason.HOLD, "pi (second)")],
    )
    [action] = list_required_actions([build_task()], status, 0, 1)
    assert "pi (second)" in action


def test_required_actions_include_the_hold_on_an_agent_that_failed_in_the_family():
    task = build_task(state="failed", agent="pi", fault="auth")
    status = build_status(holds=[build_hold("claude"), build_hold("pi (first)")])
    hold_action, retry_action = list_required_actions([task], status, 0, 1)
    assert "pi (first)" in hold_action
    assert "`onlyne-swarm retry 00000000`" in retry_action


@pytest.mark.parametrize("wait_reason", WaitReason)
def test_required_actions_include_a_wait_only_if_the_user_can_end_it(wait_reason):
    status = build_status(pending=[build_pending_row(wait_reason)])
    is_expected = wait_reason in (
        WaitReason.WORKSPACE_MISSING,
        WaitReason.WORKSPACE_DISABLED,
        WaitReason.DAILY_BUDGET,
    )
    actions = list_required_actions([build_task()], status, 0, 1)
    assert len(actions) == int(is_expected)


def test_required_actions_include_a_running_hop_with_no_recent_output():
    row = build_pending_row(WaitReason.WORKER) | {
        "state": "running",
        "started_at": time.time() - 3600,
    }
    [action] = list_required_actions(
        [build_task(state="running")], build_status(running=[row]), 0, 1
    )
    assert "00000000" in action
    assert "1h00m" in action


def test_required_actions_include_only_lost_message_alerts_from_the_family_interval():
    alerts = [
        {"kind": AlertKind.BAD_HEADER.value, "at": 99, "message": "too early"},
        {"kind": AlertKind.BAD_HEADER.value, "at": 105, "message": "lost"},
        {"kind": AlertKind.SPOOL.value, "at": 106, "message": "lost"},
        {"kind": AlertKind.NOTIFY.value, "at": 105, "message": "other kind"},
        {"kind": AlertKind.SPOOL.value, "at": 112, "message": "too late"},
    ]
    tasks = [build_task(state="done")]
    assert list_required_actions(tasks, build_status(alerts=alerts), 100, 110) == ["lost"]


def test_family_tree_draws_one_line_for_each_task_of_a_small_family():
    tasks = [
        build_report_task(0, "planner", out_head="planned"),
        build_report_task(1, "coder", 0, state="failed", reason="exit 3"),
        build_report_task(2, "coder", 0, state="pending", title="Write it"),
        build_report_task(3, "planner", 1),
    ]
    assert render_family_tree(tasks) == [
        "planner 00000000 done  planned",
        "├ coder 00000001 failed  exit 3",
        "│ └ planner 00000003 done",
        "└ coder 00000002 pending  Write it",
    ]


def test_family_tree_folds_the_cycles_of_a_large_family():
    workspaces = ["planner", "coder"]
    tasks = [build_report_task(index, workspaces[index % 2], index - 1) for index in range(30)]
    assert render_family_tree(tasks) == [
        "planner ×15: 15 done",
        "└ coder ×15: 15 done  ↺ planner ×14",
    ]


def test_family_tree_truncates_a_wide_family():
    children = [build_report_task(index, f"w{index}", 0) for index in range(1, 40)]
    lines = render_family_tree([build_report_task(0, "planner"), *children])
    assert len(lines) == 25
    assert "16 more" in lines[-1]


def test_timeline_scales_each_hop_to_the_family_duration():
    tasks = [
        build_report_task(0, "a", started_at=100, ended_at=110),
        build_report_task(1, "b", started_at=140),
        build_report_task(2, "c"),
    ]
    ended_bar, running_bar, axis = render_timeline(tasks, started_at=100, duration_s=50)
    assert ended_bar == f"│{'█' * 10 + '░':<50}│ a 00000000"
    assert running_bar == f"│{'█' * 10:>50}│ b 00000001"
    assert axis.split() == ["0", "50s"]


def test_timeline_shows_a_hop_of_zero_duration():
    tasks = [build_report_task(0, "a", started_at=150, ended_at=150)]
    bar, _ = render_timeline(tasks, started_at=100, duration_s=50)
    assert bar.count("░") == 1


def test_timeline_groups_many_hops_by_workspace():
    tasks = [
        build_report_task(index, "ab"[index % 2], started_at=100 + index, ended_at=101 + index)
        for index in range(20)
    ]
    *bars, _ = render_timeline(tasks, started_at=100, duration_s=20)
    assert [bar.rpartition("│ ")[2] for bar in bars] == ["a", "b"]


def test_timeline_is_empty_if_no_task_started():
    assert render_timeline([build_report_task(0, "a")], started_at=100, duration_s=1) == []


def test_mermaid_graph_orders_edges_by_task_count_and_escapes_labels():
    sends = [{"from": ".", "to": "a", "tasks": 1}, {"from": "a", "to": 'b"]', "tasks": 5}]
    assert render_mermaid_graph(sends).splitlines() == [
        "flowchart LR",
        '  n0["a"]',
        '  n1["b#34;#93;"]',
        '  n2["root"]',
        "  n0 -->|5| n1",
        "  n2 -->|1| n0",
    ]


def test_text_report_omits_empty_sections():
    sections = parse_sections(format_text_report(build_report()))
    assert list(sections) == ["Outcome", "Totals", "Family tree"]


def test_text_report_truncates_long_text_and_removes_control_characters():
    request = "\x1b[2Jfirst\n" + "x" * 500 + "\n3\n4\n5\n6"
    sections = parse_sections(format_text_report(build_report(request=request)))
    assert sections["Request"] == ["first", "x" * 400 + "…", "3", "4", "[2 more lines]"]


def test_text_report_groups_failures_with_the_same_reason_and_retry_flag():
    failures = [
        build_failure(0, "exit 1", stderr=["first stderr"]),
        build_failure(1, "exit 1", stderr=["second stderr"]),
        build_failure(2, "exit 1", retried_as=format_id(3)),
    ]
    sections = parse_sections(format_text_report(build_report(failures=failures)))
    group_line, stderr_line, retried_line = sections["Failures"]
    assert group_line.startswith("a 00000000 and 1 ")
    assert stderr_line == "  | first stderr"
    assert retried_line.startswith("a 00000002, ")


def test_text_report_keeps_the_end_of_a_long_failure_reason():
    reason = f"the MCP server did not start; its stderr ends with: {'a frame ' * 60}KeyError"
    text = format_text_report(build_report(failures=[build_failure(0, reason)]))
    assert parse_sections(text)["Failures"][-1].endswith("KeyError")


def test_totals_table_has_spend_columns_only_if_tokens_were_used():
    totals = compute_totals([build_task(state="done", tokens=1200)])
    report = build_report(totals=totals, workspaces={"a": totals})
    header, row, _ = parse_sections(format_text_report(report))["Totals"]
    assert header.split()[-2:] == ["tokens", "cost"]
    assert row.split()[-2:] == ["1,200", "unknown"]
    assert "tokens" not in format_text_report(build_report())


def test_markdown_report_escapes_markup_except_swarm_commands():
    action = "<b>`rm`</b> then `onlyne-swarm retry 1234`"
    markdown = format_markdown_report(build_report(needs_a_person=[action]))
    assert r"- \<b\>\`rm\`\</b\> then `onlyne-swarm retry 1234`" in markdown.splitlines()


def test_markdown_report_uses_a_fence_that_the_content_cannot_close():
    markdown = format_markdown_report(build_report(request="a ```` b"))
    assert "\n`````text\na ```` b\n`````\n" in markdown


def test_totals_mark_an_estimated_cost_and_a_model_hop_without_usage():
    tasks = [
        build_task(state="done", agent="codex", tokens=9, cost_usd=1.2, cost_estimated=1),
        build_task(state="failed", agent="gemini", started_at=1, ended_at=2),
    ]
    totals = compute_totals(tasks)
    text = format_text_report(build_report(totals=totals, workspaces={"a": totals}))
    assert parse_sections(text)["Totals"][1].endswith("~$1.20 + unknown  codex, gemini")


def test_totals_count_no_unknown_usage_for_a_hop_that_the_provider_refused():
    task = build_task(state="failed", agent="claude", fault="quota", started_at=1, ended_at=2)
    assert compute_totals([task])["unpriced"] == 0


def test_request_table_has_the_verdict_tests_changes_cost_and_merge_state():
    request = build_request(
        issue_number=7,
        review={"status": "rejected"},
        verification={"status": "passed", "tests_run": 1200},
        shortstat=" 1 file changed, 12 insertions(+), 1 deletion(-)",
        merge="needs_force",
        totals=compute_totals([build_task(tokens=9, cost_usd=0.5)]),
    )
    _, row = parse_sections(format_text_report(build_report(requests=[request])))["Outcome"]
    assert " ".join(row.split()) == (
        "00000000 #7 Build it rejected 1,200 passed 1 file +12 -1 $0.50 needs --force"
    )


def test_request_table_keeps_the_rows_that_need_an_action_when_it_is_truncated():
    requests = [build_request("oldest", needs_a_person=["x"]), *[build_request()] * 99]
    text = format_text_report(build_report(scope="period", requests=requests))
    _, first_row, *_, last_row = parse_sections(text)["Requests"]
    assert "oldest" in first_row
    assert last_row.strip() == "... and 60 more"


def test_notes_give_the_overshoot_the_fallback_agent_and_the_hops_without_isolation():
    limit = {
        "family": FAMILY,
        "name": "cost_usd",
        "limit": 2,
        "used": 2.31,
        "reached_at": 9,
        "daily": False,
    }
    tasks = [
        build_report_task(0, "a", isolated=True, agent="codex", fallback_from="claude"),
        build_report_task(1, "b", 0, isolated=False, resume_failure="no such session"),
    ]
    sections = parse_sections(format_text_report(build_report(limits=[limit], tasks=tasks)))
    limit_note, *hop_notes = sections["Notes"]
    assert "limit of $2.00" in limit_note
    assert limit_note.endswith("passed it by $0.31")
    assert hop_notes == [
        "- 1 hop ran isolated",
        "- a 00000000: run by codex while claude was held",
        "- b 00000001: not isolated; `onlyne-swarm doctor` gives the cause",
        "- b 00000001: started from scratch, as the session could not be resumed (no such session)",
    ]
    assert sections["Family tree"][0] == "a 00000000 done (codex)"


def test_denied_call_is_shown_with_the_entry_that_allows_it():
    denied = [{"to_ws": "a", "call": "Bash ruff check .", "permission": '"allow": ["ruff check"]'}]
    [line] = parse_sections(format_text_report(build_report(denied=denied)))["Denied tool calls"]
    assert line == 'a: Bash ruff check .  (to permit it: "allow": ["ruff check"])'


def test_combined_actions_put_questions_first_and_list_a_shared_action_once():
    rows = [
        build_request("One", needs_a_person=["retry", "log in", "merge"]),
        build_request("Two", state=RequestState.QUESTION, needs_a_person=["answer", "log in"]),
    ]
    assert combine_actions(rows, ["merge"]) == ["Two: answer", "log in", "One: retry", "merge"]


def test_pull_request_closes_only_the_issues_that_are_complete():
    requests = [
        build_request("Add *it*", issue_number=1, closes_issue=True, merge="ready"),
        build_request("Half", issue_number=2, state="failed", merge="ready"),
        build_request("Bad", issue_number=3, review={"status": "rejected"}, merge="excluded"),
    ]
    assert format_pull_request(build_report(scope="backlog", requests=requests)).splitlines() == [
        *("## Changes", "", r"- Add \*it\* (#1): done", "- Half (#2): failed", ""),
        *("## Not included", "", "- Bad (#3): rejected", "", "Closes #1"),
    ]


@pytest.mark.parametrize("scope", ["family", "backlog"])
@pytest.mark.parametrize(
    "title", ["Fixes #9 @all", "`` closes: a/b#9", "RESOLVED https://example.invalid/a/b/issues/9"]
)
def test_pull_request_text_closes_no_issue_and_is_rendered_as_code(scope, title):
    text = format_pull_request(build_report(scope=scope, requests=[build_request(title)]))
    assert re.search(r"(?i)(fixes|closes|resolved) \(ref\):? \S*9", text)
    html_without_code = re.sub(r"(?s)<code.*?</code>", "", MarkdownIt().render(text))
    assert not re.search("[9@]", html_without_code)
