"""The commands `report` and `doctor`."""

import json
import os
import re
import signal
import time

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
from ledger_generator import fill_ledger


def run_family_with_failure(swarm):
    """Run a family with one failed task, stop the scheduler, and return both short ids."""
    swarm.write_template(
        "top", build_shell_argv("onlyne-swarm send ok x", "onlyne-swarm send bad x", "echo planned")
    )
    swarm.write_template("ok", build_shell_argv("echo '``` <script> \\033[2J'"))
    swarm.write_template(
        "bad", build_shell_argv("echo first line >&2", "echo '<img src=x> | error' >&2", "exit 3")
    )
    family = swarm.start().run_task("top", "Build it")["task_id"]
    swarm.stop()
    [failed_task] = swarm.list_tasks("to_ws = 'bad'")
    return family[:8], failed_task["task_id"][:8]


def run_doctor(swarm, expected_status=0):
    return swarm.run_cli("doctor", status=expected_status).stdout


@pytest.mark.slow
def test_text_report_begins_with_the_status_and_shows_each_failure(swarm):
    family, failed_id = run_family_with_failure(swarm)
    text = swarm.run_cli("report").stdout
    assert text.startswith(f"Build it ({family})\nEnded with 1 failed task")
    expected_in_order = [
        f"retry {failed_id}",
        "Outcome",
        "Totals",
        f"└ bad {failed_id} failed",
        "Timeline",
        "█",
        "| first line",
    ]
    assert sorted(expected_in_order, key=text.index) == expected_in_order
    assert "\x1b" not in text


@pytest.mark.slow
def test_markdown_report_has_a_graph_and_escapes_agent_output(swarm):
    _, failed_id = run_family_with_failure(swarm)
    markdown = swarm.run_cli("report", failed_id, "--format", "md").stdout
    assert '```mermaid\nflowchart LR\n  n0["root"]\n  n1["top"]' in markdown
    assert "n1 -->|1| n3" in markdown
    assert "\\<img src=x\\> \\| error" in markdown
    assert "````text\n``` <script>" in markdown


@pytest.mark.slow
def test_json_report_lists_every_task_and_the_stderr_of_a_failure(swarm):
    _, failed_id = run_family_with_failure(swarm)
    report = swarm.run_cli_json("report")
    assert report["ended"]
    assert len(report["tasks"]) == 3
    assert report["totals"]["states"] == {"done": 2, "failed": 1}
    [failure] = report["failures"]
    assert failure["task_id"].startswith(failed_id)
    assert failure["stderr"][0] == "first line"


@pytest.mark.slow
def test_report_explains_a_paused_or_interrupted_family(swarm):
    swarm.write_template("a", build_shell_argv("read n", format_fifo_send("a", "$((n + 1))")))
    swarm.start().run_cli("submit", "--to", "a", "1\n", "--max-hops", "3", "--wait", status=1)
    text = swarm.run_cli("report").stdout
    assert "Paused, with 0 running and 1 pending" in text
    assert "3 of 3 (hops)" in text
    assert "--max-hops" in text
    swarm.kill()
    assert "Interrupted: no scheduler is running" in swarm.run_cli("report").stdout


@pytest.mark.slow
def test_report_of_10000_hops_is_shorter_than_70_lines(swarm):
    swarm.write_template("a")
    fill_ledger(swarm, 10_000, ["planner", "coder", "reviewer"], failure_interval=7)
    text = swarm.run_cli("report").stdout
    assert len(text.splitlines()) < 70
    assert "planner ×3,334" in text
    assert "↺ planner ×3,333" in text
    assert "1,425 more failures" in text


@pytest.mark.slow
def test_report_without_an_id_names_other_requests_and_since_covers_them(swarm):
    swarm.write_template("bad", ["false"])
    swarm.write_template("ok", ["true"])
    swarm.write_template("teller", build_shell_argv("onlyne-swarm tell . 'Which key order?'"))
    fill_ledger(swarm, 1, ["ok"])  # it ended ten minutes ago
    swarm.start()
    titles = {"bad": "# Break it", "teller": "Ask me", "ok": "\nThe latest\nwith details"}
    bad_id, teller_id, _ = (swarm.run_task(*entry)["task_id"][:8] for entry in titles.items())

    text = swarm.run_cli("report").stdout
    assert text.startswith("The latest (")
    assert f"{teller_id} done: Ask me\n  - {bad_id} failed: Break it\n" in text
    assert "`onlyne-swarm report --since 2h`" in text
    assert "Other requests" not in swarm.run_cli("report", bad_id).stdout

    text = swarm.run_cli("report", "--since", "5m").stdout
    assert "3 requests: 2 done, 1 failed." in text
    assert f"- Break it: bad failed (exit 1); retry it with `onlyne-swarm retry {bad_id}`" in text
    assert f"- Ask me: {teller_id} wrote to you: Which key order?" in text
    assert len(swarm.run_cli_json("report", "--since", "2h")["requests"]) == 4


@pytest.mark.slow
def test_rejection_sets_the_headline_and_replaces_the_merge_advice(swarm):
    swarm.commit_files({"README": "x"})
    coder = build_shell_argv("touch new", "onlyne-swarm send reviewer check")
    swarm.write_template("coder", coder, sandbox={"verify": ["true"]})
    reviewer = ["onlyne-swarm", "complete", "--verdict", "reject", "It has no test"]
    swarm.write_template("reviewer", reviewer, reviewer=True)
    family = swarm.start().run_task("coder", "Add a file")["task_id"][:8]
    report = swarm.run_cli_json("report")
    assert report["why"] == "Rejected by reviewer."
    [action] = report["needs_a_person"]
    assert "It has no test" in action
    assert f"merge {family} --force" in action
    assert "## Review: rejected" in swarm.run_cli("report", "--format", "pr").stdout
    swarm.run_cli("merge", family, "--force")
    report = swarm.run_cli_json("report")
    assert (report["needs_a_person"], report["requests"][0]["merge"]) == ([], "merged")


@pytest.mark.slow
def test_demo_night_is_reported_and_can_be_finished_with_the_commands_of_its_report(swarm):
    def list_outcomes():
        rows = swarm.run_cli_json("report")["requests"]
        return [(row["state"], row["review"]["status"], row["merge"]) for row in rows]

    text = swarm.run_cli("demo", swarm.root, "--example", "night").stdout
    assert "5 requests: 3 approved, 1 rejected, 1 waiting for your answer." in text
    assert len(text.splitlines()) < 24
    [task_id] = re.findall(r"`onlyne-swarm answer (\w+) TEXT`", text)
    [backlog_id] = re.findall(r"`onlyne-swarm merge (\w+)`", text)

    swarm.start().run_cli("answer", task_id, "CSV")
    swarm.run_cli("wait", backlog_id, status=1)
    ready = ("done", "approved", "ready")
    assert list_outcomes() == [ready, ready, ready, ("done", "rejected", "excluded"), ready]
    rows = swarm.run_cli_json("report")["requests"]
    assert [row["shortstat"].split()[0] for row in rows] == ["3", "3", "2", "2", "2"]
    description = swarm.run_cli("report", "--format", "pr").stdout
    assert "Filter words" in description.partition("## Not included")[2]

    swarm.run_cli("merge", backlog_id, "--branch", "night")
    swarm.run_git("merge", "--squash", "night")
    swarm.run_git("commit", "-qm", "The night (#1)")
    assert [merge for _, _, merge in list_outcomes()] == [*["merged"] * 3, "excluded", "merged"]
    assert {"- `count_words`", "- `count_lines`"} <= set(swarm.read_lines("README.md"))
    assert "characters," in swarm.read_lines("textstats/export.py")[1]


def test_description_closes_the_issues_that_a_resubmitted_backlog_carries_over(swarm):
    swarm.commit_files({"README": "x"})
    swarm.write_template(
        "coder", build_shell_argv("read name", "touch $name"), sandbox={"verify": ["true"]}
    )
    issues = [
        {"number": 4, "title": "first", "body": "Fixes #99"},
        {"number": 5, "title": "second"},
    ]
    swarm.start()
    for issue_count in (1, 2):
        backlog = json.dumps(issues[:issue_count])
        swarm.wait(swarm.call("submit_backlog", to="coder", backlog=backlog)["backlog_id"])
    description = swarm.run_cli("report", "--format", "pr").stdout
    assert "- first (#4): done earlier, 1 file\n- second (#5): done, 1 file\n" in description
    assert description.endswith("\n\nCloses #4\nCloses #5\n")
    assert "99" not in description


def test_doctor_names_each_fix_without_printing_secrets_or_creating_files(swarm):
    swarm.write_template(
        "a", "claude", terminal="orca", env={"K": {"env": "SET"}, "T": {"file": "~/none"}}
    )
    swarm.write_template("b", ["./missing.sh"])
    swarm.env["SET"] = "hunter2-secret"
    initial_paths = sorted(swarm.root.rglob("*"))
    output = run_doctor(swarm, expected_status=1)
    assert "npm install -g @anthropic-ai/claude-code" in output
    assert "missing.sh does not exist" in output
    assert "orca-ide" in output
    assert "cannot read ~/none" in output
    assert "run --detach" in output
    assert "hunter2" not in output
    assert sorted(swarm.root.rglob("*")) == initial_paths


def test_doctor_suggests_the_closest_key_for_an_unknown_template_key(swarm):
    swarm.write_template("a", rol="x")
    assert "did you mean role?" in run_doctor(swarm, expected_status=1)


@pytest.mark.slow
def test_doctor_reports_blocked_and_idle_tasks_using_the_scheduler_path(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.write_template("off", ["scheduler-only-program"])
    swarm.write("../scheduler_bin/scheduler-only-program", "").chmod(0o755)
    swarm.start(env={"PATH": f"{swarm.base}/scheduler_bin:{swarm.env['PATH']}"})
    idle_id = swarm.submit("a")
    swarm.run_cli("toggle", "off", "off")
    swarm.write_fifo("off", build_message("x", generate_id()))
    wait_until(lambda: swarm.wait_for_starts() and len(swarm.list_tasks()) == 2)
    one_hour_ago = time.time() - 3600
    for name in ("stdout", "stderr"):
        os.utime(swarm.get_hop_directory(idle_id) / name, (one_hour_ago, one_hour_ago))
    output = run_doctor(swarm)
    assert f"running as process {swarm.process.pid}" in output
    assert "`onlyne-swarm toggle off on`" in output
    assert f"{idle_id[:8]} in a is idle for 1h00m" in output
    assert swarm.get_task(idle_id)["state"] == "running"


@pytest.mark.slow
def test_doctor_detects_an_unresponsive_scheduler(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().send_signal(signal.SIGSTOP)
    assert "holds the lock but does not respond" in run_doctor(swarm, expected_status=1)


def test_doctor_requires_no_agent_for_a_directory_that_only_groups_workspaces(swarm):
    swarm.write_template("team/a", ["true"])
    assert "agent pi" not in run_doctor(swarm)


def get_finding_levels(swarm, **options):
    """Return the level of each finding by its subject, without the part in parentheses."""
    findings = swarm.run_cli_json("doctor", status=None, **options)["findings"]
    return {finding["subject"].partition(" (")[0]: finding["level"] for finding in findings}


def test_doctor_reports_only_the_features_in_use_and_never_a_missing_one_as_ok(swarm):
    swarm.write_template("a", ["true"])
    assert get_finding_levels(swarm).keys().isdisjoint({"jobs", "model jobs", "web search"})
    swarm.commit_files({"README": "x"})
    swarm.write_template("a", "llm", model={"model": "m"}, spec={"tools": ["web_search"]})
    swarm.write_template("b", ["true"], sandbox={"merge": "run"}, fallback=[{"agent": "codex"}])
    levels = get_finding_levels(swarm)
    assert levels["jobs"] == "ok"
    assert levels["model jobs"] == levels["web search"] == levels["tests of b"] == "warning"
    assert levels["agent codex"] == "problem"


def test_doctor_rates_missing_isolation_by_whether_it_is_required(swarm):
    swarm.write_template("a", ["true"], sandbox={"isolate": "auto"})
    swarm.write_template("b", ["true"], sandbox={"isolate": True})
    levels = get_finding_levels(swarm, env={"PATH": str(swarm.bin)})
    assert (levels["isolation"], levels["isolation required"]) == ("warning", "problem")


def test_doctor_rejects_a_pi_onlyne_version_that_cannot_work(swarm):
    for directory, version in (("old-pi-onlyne", "0.6.0"), ("new-pi-onlyne", "0.8.1")):
        swarm.write(
            f"{directory}/package.json", json.dumps({"name": "pi-onlyne", "version": version})
        )
    swarm.write(
        ".ws/w5/.pi/npm/node_modules/pi-onlyne/package.json",
        '{"name": "pi-onlyne", "version": "2.0.0"}',
    )
    expected_levels = {
        "npm:pi-onlyne@0.7.0": "ok",
        "npm:pi-onlyne@^1.2.0": "problem",
        "npm:pi-onlyne": "warning",
        str(swarm.write("old-pi-onlyne/src/index.ts", "")): "problem",
        str(swarm.root / "new-pi-onlyne"): "ok",
        "npm:pi-onlyne@latest": "problem",  # by the installed version
    }
    for index, source in enumerate(expected_levels):
        swarm.write_template(f"w{index}")
        swarm.write(f".ws/w{index}/.pi/settings.json", json.dumps({"packages": [source]}))
    levels = get_finding_levels(swarm)
    assert {source: levels[f"plugin {source}"] for source in expected_levels} == expected_levels
