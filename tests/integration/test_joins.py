"""`--after`, and `on_failure`."""

import pytest

from harness import (
    RECORD_START,
    WAIT_AT_BARRIER,
    build_shell_argv,
    format_fifo_send,
    generate_id,
    wait_until,
)


@pytest.mark.slow
def test_join_starts_once_with_the_results_of_its_dependencies(swarm):
    sends = [
        "onlyne-swarm send coder small",
        "onlyne-swarm send coder fails",
        "n=1",
        format_fifo_send("coder", "large"),
    ]
    swarm.write_template(
        "planner", build_shell_argv(*sends, "onlyne-swarm send reviewer review --after sent")
    )
    script = "case $(cat) in small) echo tiny;; fails) exit 9;; *) seq 3000; onlyne-swarm send off x >&2;; esac"
    swarm.write_template("coder", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, script))
    swarm.write_template("reviewer", ["cat"])
    swarm.write_template("off", ["true"])
    swarm.start("--workers", "3").run_cli("toggle", "off", "off")
    swarm.submit("planner")
    coders = swarm.wait_for_starts(3)
    [join_row] = wait_until(
        lambda: [row for row in swarm.call("status")["pending"] if row["to_ws"] == "reviewer"]
    )
    assert all(f"{task_id[:8]} (coder)" in join_row["waiting_for"] for task_id in coders)
    swarm.kill()
    swarm.start("--workers", "1").release_barrier()
    prompt = swarm.wait(join_row["task_id"])["last"]["result"]  # though a coder's child is pending
    assert prompt.startswith("review\n\n## The tasks that you waited for")
    assert ": done\n\ntiny\n" in prompt
    assert ": failed\n\nReason: exit 9" in prompt
    assert "\n1000\n" in prompt
    assert "\n1100\n" not in prompt
    assert "3000" in swarm.root.joinpath(prompt.rpartition("is in ")[2].strip("]\n")).read_text()
    assert len(swarm.list_tasks("to_ws = 'reviewer'")) == 1


def test_join_follows_a_retry_and_rejects_an_unknown_id(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "echo second try"))
    swarm.write_template("b", ["cat"])
    first = swarm.start().submit("a")
    assert "unknown task" in swarm.run_cli_expecting_error(
        "submit", "--to", "b", "x", "--after", f"{first},{generate_id()}"
    )
    join = swarm.run_cli_json("submit", "--to", "b", "x", "--after", first[:8])["task_id"]
    swarm.kill_wrapper(swarm.wait_for_starts(1)[0])
    swarm.wait_for_starts(2)
    assert swarm.get_task(join)["state"] == "pending"
    swarm.release_barrier()
    assert "second try" in swarm.wait(join)["last"]["result"]


def test_join_starts_when_its_dependency_is_cancelled_before_starting(swarm):
    for path in "ab":
        swarm.write_template(path, ["cat"])
    swarm.start().run_cli("toggle", "a", "off")
    cancelled_id = swarm.submit("a")
    join = swarm.submit("b", after=[cancelled_id])
    swarm.run_cli("cancel", cancelled_id)
    assert ": cancelled" in swarm.wait(join)["last"]["result"]


@pytest.mark.slow
def test_on_failure_notifies_once_except_for_a_notice_or_a_dependency(swarm):
    swarm.write_template(".", on_failure="medic")
    swarm.write_template(
        "bad", build_shell_argv("echo the clue >&2", "echo last words >&2", "exit 2")
    )
    swarm.write_template("medic", build_shell_argv("cat >>notices", "exit 1"))
    swarm.write_template("missing", ["no-such-program"])
    swarm.write_template(
        "joins",
        build_shell_argv(
            "onlyne-swarm pause", "onlyne-swarm send bad x", "onlyne-swarm send ok x --after sent"
        ),
    )
    swarm.write_template("ok", ["true"])
    task = swarm.start().run_task("bad", "the request")
    assert [(t["from_ws"], t["to_ws"], t["state"], t["family"]) for t in task["sent"]] == [
        ("bad", "medic", "failed", task["task_id"])
    ]
    notice = "\n".join(swarm.read_lines(".ws/medic/notices"))
    for expected in (task["task_id"], "exit 2: last words", "> the clue", "the request"):
        assert expected in notice
    assert len(swarm.run_task("missing")["sent"]) == 1
    first = swarm.submit("joins")
    wait_until(lambda: swarm.get_task(first)["state"] == "closed")
    swarm.run_cli("resume")
    assert swarm.wait(first)["outcomes"] == {"done": 2, "failed": 1}
    assert len(swarm.list_tasks("to_ws = 'medic'")) == 2
