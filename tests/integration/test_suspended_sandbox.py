"""A sandbox outlives its agent while the task is pending, and holds no secret afterwards."""

import json
import subprocess

import pytest

from harness import wait_until
from projects import (
    CHECK,
    RUN_PAYLOAD,
    assert_no_leaked_resources,
    create_project,
    list_integrated_files,
    list_sandbox_states,
)

SECRET = "fake-0123456789-abcdef"
WRITE_STATE = "mkdir -p node_modules; pwd >node_modules/path; echo b >b.txt; echo t >$TMPDIR/t"
HAS_STATE = '[ "$(cat node_modules/path)" = "$PWD" -a -e b.txt -a -e $TMPDIR/t ]'
ASK_ONCE = f"""if [ -e b.txt ]; then {HAS_STATE} && git log -1 >&2 && cat >$HOME/prompt
    else {WRITE_STATE}; onlyne-swarm send viewer x; onlyne-swarm ask Which; fi\n"""


@pytest.fixture
def project(swarm):
    return create_project(swarm)


def start_question(swarm):
    task_id = swarm.start().submit("coder", ASK_ONCE)
    swarm.run_cli("wait", task_id, status=1)
    wait_until(lambda: swarm.run_git("for-each-ref", f"refs/swarm/hops/{task_id}"))
    return task_id


@pytest.mark.slow
def test_task_continues_in_its_untouched_sandbox_after_a_kill_and_a_move(project):
    task_id = start_question(project)
    project.stop()
    project.root = project.root.rename(project.base / "moved")
    project.start().kill()
    project.start().run_task("coder", "echo other >c.txt")
    assert project.list_tasks("to_ws = 'viewer'")[0]["state"] == "pending"
    project.run_cli("answer", task_id, "blue")
    assert project.wait(task_id)["outcomes"] == {"done": 1}
    assert list_integrated_files(project, task_id) == {"b.txt"}
    assert "send them again" in (project.base / "home/prompt").read_text()
    assert_no_leaked_resources(project)


def test_cancel_of_a_suspended_task_saves_its_work_and_frees_its_sandbox(project):
    task_id = start_question(project)
    project.run_cli("cancel", task_id)
    wait_until(lambda: task_id not in list_sandbox_states(project))
    assert project.run_cli("diff", task_id, "-q").stdout.split() == ["b.txt"]
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_retry_after_a_hold_keeps_the_sandbox_the_sends_and_gets_feedback_in_its_session(project):
    """The program `claude` is a fake. Its launches meet a limit, fail the gate, and pass."""
    init = json.dumps({"type": "system", "subtype": "init", "session_id": "a" * 8})
    error = {"is_error": True, "result": "API Error: 429 rate limit", "usage": {"input_tokens": 9}}
    limit = json.dumps({"type": "result", **error})
    result = json.dumps({"type": "result", "is_error": False, "result": "ok"})
    script = f"""#!/bin/sh
        echo >>$HOME/launches; n=$(wc -l <$HOME/launches); cat >$HOME/prompt$n; echo '{init}'
        case $n in
        1) {WRITE_STATE}; onlyne-swarm send viewer x >&2; echo '{limit}'; exit 1;;
        2) {HAS_STATE} || exit 1; echo BROKEN >b.txt;;
        3) echo fixed >b.txt;;
        esac
        echo '{result}'"""
    project.write("../bin/claude", script).chmod(0o755)
    project.write_template("coder", "claude", sandbox={"verify": CHECK})
    family = project.start().submit("coder", "the request")
    wait_until(lambda: project.call("status")["holds"])
    project.run_cli("resume")
    verdict = project.wait(family)
    assert verdict["outcomes"] == {"done": 2}
    [viewer] = project.list_tasks("to_ws = 'viewer'")
    assert project.get_task(viewer["task_id"])["result"].endswith("fixed\n")
    feedback = (project.base / "home/prompt3").read_text()
    assert "b.txt:BROKEN" in feedback
    assert "the request" not in feedback
    assert_no_leaked_resources(project)
    assert project.run_cli_json("prune", "--older-than", "1d")["sessions"] == 0
    assert project.run_cli_json("prune", "--older-than", "0s")["sessions"] == 1
    assert not list((project.root / ".onlyne/sessions").iterdir())


def add_coder_with_secret(swarm):
    swarm.write("../home/token", SECRET)
    env = {"TOKEN": {"file": "~/token"}}
    swarm.write_template("coder", RUN_PAYLOAD, env=env, sandbox={"verify": CHECK})


def list_files_with_secret(swarm):
    argv = ["grep", "-rlD", "skip", SECRET, swarm.base]
    return subprocess.run(argv, capture_output=True, text=True, check=False).stdout.split()


@pytest.mark.parametrize(
    "leak",
    [
        "echo ++$TOKEN >leak",
        r"printf '\0%s' $TOKEN >leak",
        "echo x$TOKEN | base64 >leak",
        "touch leak$TOKEN",
    ],
)
@pytest.mark.slow
def test_gate_rejects_an_added_secret_and_names_it(project, leak):
    add_coder_with_secret(project)
    script = f"""echo b >b.txt; {leak}; onlyne-swarm complete no 2>$HOME/feedback && exit 1
        rm leak*; onlyne-swarm complete "used $TOKEN" """
    task = project.start().run_task("coder", script)
    assert "adds the secret value of TOKEN to leak" in (project.base / "home/feedback").read_text()
    assert list_integrated_files(project, task["task_id"]) == {"b.txt"}
    assert SECRET not in project.run_git("log", "-p", "--all")
    assert list_files_with_secret(project) == [f"{project.base}/home/token"]


@pytest.mark.slow
def test_secret_that_the_user_committed_may_be_moved(project):
    project.commit_files({"old": f"key {SECRET}\n"})
    add_coder_with_secret(project)
    assert project.start().run_task("coder", "sed s/key/KEY/ old >new; rm old")["outcome"] == "done"


@pytest.mark.slow
def test_secret_of_a_failed_hop_remains_only_under_its_saved_ref(project):
    project.commit_files({".gitignore": ".env\n"})
    add_coder_with_secret(project)
    script = """echo $TOKEN >a.txt; git -c user.name=a -c user.email=a@b stash -q
        echo $TOKEN | tee .env >b.txt; exit 1"""
    task_id = project.start().run_task("coder", script)["task_id"]
    assert list_files_with_secret(project) == [f"{project.base}/home/token"]
    assert SECRET not in project.run_git("log", "-p", "-m", "--exclude=refs/swarm/hops/*", "--all")
    assert len(project.run_git("for-each-ref", "refs/swarm/hops/").splitlines()) == 2
    assert (project.get_hop_directory(task_id) / "ignored/.env").exists()
