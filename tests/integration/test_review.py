"""Verdicts: what a reviewer is shown, when its verdict is current, and what it allows."""

import json

import pytest

from harness import build_shell_argv, wait_until
from projects import RUN_PAYLOAD, UNITTEST, add_coder, create_project, format_unittest

SAVE_PROMPT = 'cat >>"$HOME/prompts"; echo >>"$HOME/reviews"'


def add_reviewer(swarm, *lines, name="reviewer"):
    agent = build_shell_argv(SAVE_PROMPT, *lines)
    swarm.write_template(name, agent, reviewer=True, sandbox={"read_only": True})


def run_plan(swarm, coder_script, *reviewers, **fields):
    swarm.write("../coder", coder_script)
    lines = [f'onlyne-swarm send coder --payload {swarm.base}/coder >"$HOME/coder_id"']
    lines += [f"onlyne-swarm send {name} check --after sent" for name in reviewers]
    family = swarm.submit("plain", "\n".join([*lines, ""]), **fields)
    return family, swarm.wait(family)["review"]


def count_reviews(swarm):
    return len(swarm.read_lines("../home/reviews"))


@pytest.fixture
def project(swarm):
    return create_project(swarm)


@pytest.mark.slow
def test_rejection_fails_wait_and_blocks_merge_also_through_a_follow_up(project):
    add_reviewer(project, "onlyne-swarm complete --verdict reject 'b is wrong'")
    family, review = run_plan(project.start(), "echo b >b.txt", "reviewer")
    assert (review["status"], review["text"], count_reviews(project)) == (
        "rejected",
        "b is wrong",
        1,
    )
    project.run_cli("wait", family, status=1)
    follow_up = project.run_task("coder", "echo c >c.txt\n", base=family)["task_id"]
    prompt = (project.get_hop_directory(follow_up) / "prompt.md").read_text()
    for expected in (
        "> onlyne-swarm send coder",
        "Its result:\n\n> b is wrong",
        "verdict: rejected",
    ):
        assert expected in prompt
    for task_id in (family, project.read_lines("../home/coder_id")[0], follow_up):
        assert "reviewer rejected the work: b is wrong" in project.run_cli_expecting_error(
            "merge", task_id
        )
    assert project.run_cli_json("merge", family, "--force")["commits"] == 1
    assert project.run_cli_json("merge", follow_up)["commits"] == 1


@pytest.mark.slow
def test_reviewer_sees_changed_tests_and_its_approval_lets_them_merge(project):
    tests = format_unittest(value="self.assertEqual(app.X, 1)")
    project.commit_files({"app.py": "X = 1\n", "test_app.py": tests})
    add_coder(project, verify=UNITTEST)
    add_reviewer(project, "onlyne-swarm complete --verdict approve fine")
    family, review = run_plan(project.start(), "sed -i s/1/22/ app.py test_app.py", "reviewer")
    prompt = (project.base / "home/prompts").read_text()
    for expected in ("verification: tests_changed", "test_app.T.test_value", "M test_app.py"):
        assert expected in prompt
    assert review["status"] == "approved"
    assert project.run_cli_json("merge", family)["verification"]["status"] == "tests_changed"


@pytest.mark.slow
def test_work_integrated_during_the_review_is_reviewed_again(project):
    add_reviewer(
        project,
        'until [ -e "$HOME/integrated" ]; do sleep 0.02; done',
        'onlyne-swarm complete --verdict approve "saw $(echo *.txt)"',
    )
    project.write("../coder", 'until [ -e "$HOME/reviews" ]; do sleep 0.02; done; echo b >b.txt')
    plan = (
        f"onlyne-swarm send reviewer check; onlyne-swarm send coder --payload {project.base}/coder"
    )
    family = project.start().submit("plain", plan)
    wait_until(lambda: project.list_tasks("to_ws = 'coder' AND ledger_state = 'done'"))
    project.write("../home/integrated", "")
    review = project.wait(family)["review"]
    assert (review["status"], review["text"]) == ("approved", "saw a.txt b.txt")
    assert count_reviews(project) == 2


@pytest.mark.slow
def test_reviewer_without_a_verdict_gets_one_more_task_and_every_reviewer_must_approve(project):
    add_reviewer(project, "echo NOT APPROVED")
    add_reviewer(project, "onlyne-swarm complete --verdict approve fine", name="second")
    family, review = run_plan(project.start(), "echo b >b.txt", "reviewer", "second")
    assert (review["status"], review["workspace"]) == ("unreviewed", "reviewer")
    assert len(project.list_tasks("to_ws = 'reviewer'")) == 2
    assert "no verdict of reviewer" in project.run_cli_expecting_error("merge", family)


def test_cancelled_family_gets_no_final_review(project):
    add_reviewer(project, "sleep 600")
    family = project.start().submit("plain", "onlyne-swarm send reviewer check")
    wait_until(lambda: count_reviews(project))
    project.call("cancel", task_id=family)
    assert project.wait(family)["review"]["status"] == "unreviewed"
    assert len(project.list_tasks()) == 2


def test_verdict_is_rejected_from_another_workspace_and_with_another_value(project):
    project.write_template("reviewer", RUN_PAYLOAD, reviewer=True)
    project.start()
    script = "onlyne-swarm complete --verdict {} x 2>&1; true"
    assert '"reviewer": true' in project.run_task("plain", script.format("approve"))["result"]
    assert "approve" in project.run_task("reviewer", script.format("lgtm"))["result"]
    assert not project.query_ledger("SELECT * FROM records WHERE body ->> 'verdict' IS NOT NULL")


@pytest.mark.parametrize("first_ending", [":", 'onlyne-swarm complete ok 2>>"$HOME/prompts"'])
def test_preset_that_omits_its_verdict_is_asked_once_more(project, first_ending):
    """The program `claude` is a fake, which gives a verdict only once it has been reminded."""
    result = json.dumps({"type": "result", "is_error": False, "result": "looks fine"})
    script = f"""#!/bin/sh
        {SAVE_PROMPT}
        grep -q 'gave no verdict' "$HOME/prompts" || {first_ending}
        grep -q 'gave no verdict\\|must give a verdict' "$HOME/prompts" &&
            onlyne-swarm complete --verdict approve reminded >&2
        echo '{result}'"""
    project.write("../bin/claude", script).chmod(0o755)
    project.write_template("reviewer", "claude", reviewer=True)
    family = project.start().submit("reviewer")
    assert project.wait(family)["review"]["text"] == "reminded"
    assert len(project.list_tasks()) == 1


@pytest.mark.parametrize("verdict", ["approve", "reject"])
@pytest.mark.slow
def test_automatic_merge_waits_for_approval(project, verdict):
    add_coder(project, verify=["true"], merge="checkout")
    is_merged = 'test -e "$ONLYNE_SWARM_ROOT/b.txt" && echo early'
    add_reviewer(project, f'onlyne-swarm complete --verdict {verdict} "merged $({is_merged})"')
    family = project.start().submit("coder", "echo b >b.txt; onlyne-swarm send reviewer check")
    assert project.wait(family)["review"]["text"].strip() == "merged"
    assert (project.root / "b.txt").exists() == (verdict == "approve")
