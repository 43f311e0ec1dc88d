"""`start`, and `wait` with verdicts, questions, backlogs, several ids and a timeout."""

import json
import subprocess

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, Screen, build_shell_argv, wait_until

ASK_THEN_PRINT_PROMPT = build_shell_argv(
    'prompt=$(cat); case "$prompt" in *magenta*) echo "$prompt"; exit;; esac',
    "onlyne-swarm ask 'Which colour?' --option red --option blue",
)


@pytest.mark.slow
def test_start_with_wait_prints_the_report_and_stops_its_own_scheduler(swarm):
    swarm.write_template("planner", ["cat"])
    assert "Add a flag" in swarm.run_cli("start", "--wait", stdin=b"Add a flag").stdout
    assert [task["state"] for task in swarm.list_tasks()] == ["closed"]
    swarm.run_cli("status", status=1)


@pytest.mark.slow
def test_start_leaves_a_scheduler_that_it_did_not_start_for_wait(swarm):
    swarm.write_template("planner", build_shell_argv("umask >&2; exit 1"))
    assert swarm.run_cli("start", "-q", umask=0o027).stdout == ""
    pid = swarm.call("ping")["pid"]
    result = swarm.run_cli_json("start", "go", "--wait", status=1)
    assert result["verdict"]["outcomes"] == {"failed": 1}
    assert result["verdict"]["not_done"][0]["reason"].endswith("027")
    assert swarm.call("ping")["pid"] == pid


@pytest.mark.interop
def test_start_opens_the_tui_and_quitting_leaves_the_work_running(swarm):
    swarm.write_template("planner", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    with Screen(swarm, "start", "Add a flag") as screen:
        screen.wait_for_text("Add a flag", "running")
        screen.press_keys("q")
        screen.wait_for_text("The scheduler is running", "exit 0")
    assert swarm.call("status")["tasks_by_state"] == {"running": 1}


def test_start_runs_init_and_submits_nothing_if_the_agent_is_missing(swarm):
    result = swarm.run_cli("start", "--agent", "codex", "go", status=1)
    assert (swarm.root / ".agents/.schedule/planner").is_dir()
    assert "submitted nothing" in result.stderr
    assert "codex" in result.stderr
    assert swarm.run_cli_json("status", status=1)["tasks_by_state"] == {}


def test_start_with_wait_terminates_its_hops_on_sigterm(swarm):
    swarm.write_template("planner", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    process = swarm.popen("start", "go", "--wait", stdout=subprocess.DEVNULL)
    swarm.wait_for_starts(1)
    process.terminate()
    assert process.wait() == 130
    assert [task["reason"] for task in swarm.list_tasks()] == ["stopped"]
    wait_until(lambda: not swarm.list_processes())


@pytest.mark.slow
def test_wait_reports_each_id_and_times_out_without_cancelling(swarm):
    swarm.write_template("quick", ["true"])
    swarm.write_template("slow", build_shell_argv(WAIT_AT_BARRIER))
    quick_id = swarm.start().run_task("quick")["task_id"]
    slow_id = swarm.submit("slow")
    assert "unknown task" in swarm.run_cli_expecting_error("wait", slow_id, "missing")
    assert "nothing to pause" in swarm.run_cli_expecting_error("pause", quick_id)
    result = swarm.run_cli("wait", slow_id, quick_id, "--timeout", "0.1", "--json", status=1)
    assert [verdict["ended"] for verdict in json.loads(result.stdout)["data"]] == [False, True]
    assert f"{slow_id[:8]} has not ended within --timeout" in result.stderr
    swarm.release_barrier()
    assert swarm.run_cli("wait", "-q", slow_id[:8], quick_id).stdout.split() == [slow_id, quick_id]


def test_wait_continues_during_a_pause_by_the_user(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().call("toggle_swarm", workspace="a", enabled=False)
    task_id = swarm.submit("a")
    swarm.call("pause", task_id=task_id)
    swarm.call("toggle_swarm", workspace="a", enabled=True)
    assert "within --timeout" in swarm.run_cli_expecting_error("wait", task_id, "--timeout", "0.3")


@pytest.mark.parametrize(("verdict", "exit_status"), [("approve", 0), ("reject", 1)])
def test_wait_exit_status_follows_the_verdict(swarm, verdict, exit_status):
    swarm.write_template("planner", build_shell_argv("onlyne-swarm send reviewer check"))
    command = f"echo 'the reasons' | onlyne-swarm complete --verdict {verdict}"
    swarm.write_template("reviewer", build_shell_argv(command), reviewer=True)
    task_id = swarm.start().submit("planner")
    output = swarm.run_cli("wait", task_id, status=exit_status).stdout
    assert f"Review: {'rejected' if exit_status else 'approved'}. the reasons" in output


@pytest.mark.slow
def test_question_ends_the_wait_and_an_offline_answer_continues_the_task(swarm):
    swarm.write_template("planner", build_shell_argv("onlyne-swarm send coder paint"))
    swarm.write_template("coder", ASK_THEN_PRINT_PROMPT)
    family = swarm.start().submit("planner")
    error = swarm.run_cli_expecting_error("wait", family)
    [question] = swarm.run_cli_json("list", "--what", "questions")
    task_id = question["task_id"]
    assert question["options"] == ["red", "blue"]
    assert f"Which colour? (options: red | blue); run `onlyne-swarm answer {task_id[:8]}" in error
    hop_env = {"ONLYNE_SWARM_TASK": family}
    assert "a hop cannot answer" in swarm.run_cli_expecting_error(
        "answer", task_id, "x", env=hop_env
    )

    swarm.stop()
    assert "Which colour?" in swarm.run_cli_expecting_error("wait", family)
    assert "next `onlyne-swarm run`" in swarm.run_cli("answer", family, "magenta").stdout
    assert "Which colour?" in swarm.start().run_cli("wait", family).stdout
    assert "Answer: magenta" in swarm.run_cli("show", task_id).stdout
    assert "no open question" in swarm.run_cli_expecting_error("answer", task_id, "again")


def test_tell_to_an_ended_task_reaches_its_open_descendants(swarm):
    swarm.write_template("planner", build_shell_argv("onlyne-swarm send coder paint"))
    swarm.write_template("coder", ["false"])
    swarm.start().call("toggle_swarm", workspace="coder", enabled=False)
    family = swarm.submit("planner")
    wait_until(lambda: swarm.list_tasks("state = 'closed'"))
    [coder_id] = swarm.run_cli("tell", family, "use oil", "-q").stdout.split()
    assert "Note from user (not delivered)\n  use oil" in swarm.run_cli("show", coder_id).stdout
    swarm.call("toggle_swarm", workspace="coder", enabled=True)
    swarm.wait(family)
    assert f"retry {coder_id[:8]} TEXT" in swarm.run_cli_expecting_error("tell", coder_id, "late")
    retry_id = swarm.run_cli_json("retry", coder_id, "use water")["task_id"]
    assert "use water" in [note["text"] for note in swarm.get_task(retry_id)["notes"]]


@pytest.mark.slow
def test_backlog_id_works_in_every_command(swarm):
    script = build_shell_argv(WAIT_AT_BARRIER, "echo 1 >$(grep -o 'file[0-9]' | head -n 1)")
    swarm.write_template("planner", script, sandbox={"verify": ["true"]})
    swarm.commit_files({"TODO.md": "- [ ] Add file1\n- [x] Add file2\n- [ ] Add file3\n"})
    submit_arguments = ("submit", "--to", "planner", "--backlog", "TODO.md", "--parallel", "1")
    result = swarm.start().run_cli_json(*submit_arguments)
    assert (result["items"], result["skipped"]) == (2, 0)
    backlog_id = result["task_id"][:8]
    assert swarm.run_cli_json("pause", backlog_id)["family"] == result["task_id"]
    assert list(swarm.call("status")["paused_families"]) == [result["task_id"]]
    assert "is a backlog" in swarm.run_cli_expecting_error("show", backlog_id)
    swarm.run_cli("resume", backlog_id)
    swarm.release_barrier()
    assert "2 integrated" in swarm.run_cli("wait", backlog_id).stdout
    assert "Add file3" in swarm.run_cli("report", backlog_id).stdout
    assert swarm.run_cli("diff", backlog_id, "-q").stdout.split() == ["file1", "file3"]
    assert swarm.run_cli_json("merge", backlog_id)["commits"] == 2
    assert swarm.run_cli_json(*submit_arguments)["skipped"] == 2

    swarm.call("pause")
    second_id = swarm.run_cli(
        "submit", "--to", "planner", "--backlog", "-", "-q", stdin=b"- [ ] file4"
    ).stdout.strip()
    swarm.run_cli("cancel", second_id)
    assert "1 cancelled" in swarm.run_cli("wait", second_id, status=1).stdout
