"""One hop: what it is given, and each way that it can end."""

import hashlib
import json
import os

import pytest

from harness import (
    RECORD_START,
    WAIT_AT_BARRIER,
    Swarm,
    build_message,
    build_shell_argv,
    is_alive,
    wait_until,
)


def test_stdin_is_the_role_then_the_payload(swarm):
    swarm.write_template("a", ["cat"], name="alpha", role="Be brief.")
    swarm.write_template("b", ["cat"])
    swarm.start()
    assert swarm.run_task("a", "x\n")["result"] == "## role: alpha\n\nBe brief.\n\nx\n"
    assert swarm.run_task("b", "x")["result"] == "x"


def test_hop_has_its_directory_process_group_environment_and_umask(swarm):
    script = (
        "import json,os;print(json.dumps([os.getcwd(),os.getpgrp(),os.umask(0),{**os.environ}]))"
    )
    swarm.write_template("a", ["python3", "-c", script])
    swarm.write_template("b", ["pwd"], cwd="root")
    swarm.start(umask=0o027, env={"ONLYNE_SWARM_TASK": "another", "ORCA_TERMINAL_HANDLE": "mine"})
    task = swarm.run_task("a")
    cwd, group, umask, env = json.loads(task["result"])
    assert (cwd, umask) == (str(swarm.get_workspace_directory("a")), 0o027)
    assert group != os.getpgid(swarm.process.pid)
    assert "ORCA_TERMINAL_HANDLE" not in env
    assert env.pop("ONLYNE_SWARM_ID")
    assert {k.removeprefix("ONLYNE_SWARM_"): v for k, v in env.items() if "ONLYNE_SWARM" in k} == {
        "TASK": task["task_id"],
        "ROOT": str(swarm.root),
        "WORKSPACE": "a",
        "HOP_DIR": task["hop_dir"],
        "RUN_DIR": f"{swarm.root}/.onlyne/runs/{task['task_id']}",
    }
    assert os.path.isdir(env["ONLYNE_SWARM_RUN_DIR"])
    assert swarm.run_task("b")["result"] == f"{swarm.root}\n"


@pytest.mark.parametrize(
    ("agent", "outcome", "reason", "result"),
    [
        (build_shell_argv("echo fine"), "done", "", "fine\n"),
        (build_shell_argv("echo oh no >&2", "exit 7"), "failed", "exit 7: oh no", ""),
        (build_shell_argv("onlyne-swarm complete -- -said", "exit 3"), "done", "", "-said"),
        (
            build_shell_argv("onlyne-swarm quit 'no way'", "onlyne-swarm complete late"),
            "failed",
            "quit: no way",
            "",
        ),
        (build_shell_argv("kill -9 $$"), "failed", "exit 137 (SIGKILL)", ""),
        (build_shell_argv("trap '' HUP", "kill -HUP 0", "echo on"), "done", "", "on\n"),
        (["no-such-agent"], "failed", "no-such-agent is not on the scheduler's PATH", ""),
        (["./template.workspace.jsonc"], "failed", "is not executable", ""),
    ],
)
def test_exit_status_and_commands_decide_the_outcome(swarm, agent, outcome, reason, result):
    swarm.write_template("a", agent)
    task = swarm.start().run_task("a")
    assert (task["outcome"], task["result"]) == (outcome, result)
    assert reason in task["reason"]
    assert task["state"] == ("closed" if outcome == "done" else "failed")
    [line] = swarm.read_ledger_file()
    assert line == {
        "ts": int(task["ended_at"]),
        "task_id": task["task_id"],
        "transfer_send_to": "",
        "from": ".",
        "to": "a",
        "state": outcome,
        "out_head": result,
        "reason": task["reason"] and f"swarm-failed: {task['reason']}",
    }


@pytest.mark.slow
def test_process_may_send_after_complete_and_is_then_killed(swarm):
    swarm.write_template(
        "a",
        build_shell_argv("onlyne-swarm complete early", "onlyne-swarm send b late", "sleep 600"),
    )
    swarm.write_template("b", ["cat"])
    assert swarm.start().wait(swarm.submit("a"))["outcomes"] == {"done": 2}
    assert not swarm.list_hop_processes()


def test_dead_terminal_gets_three_attempts_that_list_earlier_sends(swarm):
    swarm.write_template(
        "a",
        build_shell_argv(
            'grep -q "Already sent" || onlyne-swarm send b piece', RECORD_START, WAIT_AT_BARRIER
        ),
    )
    swarm.write_template("b", ["true"])
    first = swarm.start().submit("a")
    for attempt in (1, 2, 3):
        swarm.kill_wrapper(swarm.wait_for_starts(attempt)[-1])
    assert swarm.wait(first)["outcomes"] == {"done": 1, "failed": 1}
    attempts = swarm.list_tasks("to_ws = 'a'")
    assert [(t["attempt"], t["state"], t["family"]) for t in attempts] == [
        (n, "failed", first) for n in (1, 2, 3)
    ]
    [sent] = swarm.list_tasks("to_ws = 'b'")
    assert (
        f"{sent['task_id']} to b"
        in (swarm.get_hop_directory(attempts[2]["task_id"]) / "prompt.md").read_text()
    )


def test_wait_counts_a_retried_task_by_its_latest_attempt(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.write_template("top", build_shell_argv("onlyne-swarm send a x"))
    swarm.start().submit("top")
    [child] = swarm.wait_for_starts(1)
    swarm.kill_wrapper(child)
    swarm.wait_for_starts(2)
    swarm.release_barrier()
    assert swarm.run_cli_json("wait", child[:8])["outcomes"] == {"done": 1}


@pytest.mark.parametrize("method", ["cli", "send", "fifo"])
@pytest.mark.slow
def test_large_payload_with_special_characters_arrives_unchanged(swarm, method):
    chunk = "'\"`$(touch pwned)` C:\\new \\\\ 汉字 %s\r\n---\n---swarm\n".encode() + b"\xff\x00"
    payload = chunk * (2 * 2**20 // len(chunk) + 1)
    swarm.write("payload", payload)
    header = build_message(parent="%s")
    swarm.write_template(
        "sum",
        ["python3", "-c", "import hashlib;print(hashlib.sha256(open(0,'rb').read()).hexdigest())"],
    )
    swarm.write_template("send", build_shell_argv("onlyne-swarm send sum --payload -"))
    swarm.write_template(
        "fifo",
        build_shell_argv(f"{{ printf -- '{header}' $ONLYNE_SWARM_TASK; cat; }} >onlyne_in/sum"),
    )
    swarm.start()
    verdict = swarm.run_cli_json(
        "submit", "--to", "sum" if method == "cli" else method, "--payload", "payload", "--wait"
    )
    assert verdict["last"]["result"].strip() == hashlib.sha256(payload).hexdigest()
    assert not list(swarm.root.rglob("pwned"))


def test_long_result_is_stored_in_a_file(swarm):
    swarm.write_template("a", build_shell_argv("head -c 300000 /dev/zero | tr '\\0' x"))
    swarm.write_template(
        "b",
        build_shell_argv(
            "head -c 300000 /dev/zero | tr '\\0' x | onlyne-swarm complete --payload -"
        ),
    )
    swarm.start()
    for task in (swarm.run_task("a"), swarm.run_task("b")):
        assert os.path.getsize(task["result_file"]) == 300000
        assert (len(task["out_head"]), len(task["result"])) == (200, 65536)


def test_long_root_path_with_spaces_and_quotes_works(base):
    swarm = Swarm(base, "/".join(["it's a $long `name` with 空格"] * 8))
    assert len(os.fsencode(swarm.root)) > 200
    swarm.write_template("a b", build_shell_argv("onlyne-swarm send @x hello"))
    swarm.write_template("@x", ["cat"])
    swarm.run_cli("run", "--detach")
    assert swarm.run_cli_json("submit", "--to", "a b", "go", "--wait")["last"]["result"] == "hello"
    with swarm.connect_channel("@x") as channel:
        assert channel.request("ping")["ok"]
    swarm.run_cli("stop")
    wait_until(lambda: not swarm.list_processes())


@pytest.mark.parametrize("ending", ["done", "failed", "cancel", "stop"])
@pytest.mark.slow
def test_descendant_that_left_the_group_and_ignores_sigterm_is_killed(swarm, ending):
    daemon_script = (
        "import os,signal,time;os.setsid();signal.signal(15,signal.SIG_IGN);"
        "open('up','w');time.sleep(600)"
    )
    lines = [
        f'python3 -c "{daemon_script}" &',
        "until [ -e up ]; do sleep 0.02; done",
        "trap '' TERM",
        "sleep 600 &",
    ]
    swarm.write_template(
        "a",
        build_shell_argv(*lines, RECORD_START, WAIT_AT_BARRIER, f"exit {int(ending == 'failed')}"),
    )
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    if ending == "stop":
        swarm.stop("--now")
    elif ending == "cancel":
        swarm.run_cli("cancel", task_id)
        swarm.wait(task_id)
    else:
        swarm.release_barrier()
        swarm.wait(task_id)
    assert not swarm.list_hop_processes()


@pytest.mark.slow
def test_scheduler_started_by_a_hop_is_not_killed(swarm):
    other = Swarm(swarm.base, "other")
    other.write_template("x", ["true"])
    detached = "python3 -c 'import os,sys;os.setsid();os.execvp(sys.argv[1],sys.argv[1:])'"
    swarm.write_template(
        "a",
        build_shell_argv(
            f"{detached} onlyne-swarm run --root {other.root} >up &",
            "until grep -q running up; do sleep 0.02; done",
        ),
    )
    assert swarm.start().run_task("a")["outcome"] == "done"
    assert other.run_task("x")["outcome"] == "done"


@pytest.mark.slow
def test_hop_cannot_leave_its_family_or_wait(swarm):
    lines = [
        "onlyne-swarm submit --to b x -q",
        "onlyne-swarm wait $ONLYNE_SWARM_TASK",
        "onlyne-swarm send bb x",
    ]
    swarm.write_template(
        "a", build_shell_argv("exec 2>&1", *lines, "onlyne-swarm status --self --json >self")
    )
    swarm.write_template("b", ["true"])
    task = swarm.start().run_task("a")
    assert [(t["to_ws"], t["family"]) for t in task["sent"]] == [("b", task["task_id"])]
    assert "a hop cannot wait" in task["result"]
    assert "unknown workspace: bb" in task["result"]
    assert (
        json.loads((swarm.get_workspace_directory("a") / "self").read_text())["data"]["task_id"]
        == task["task_id"]
    )


@pytest.mark.slow
def test_runner_is_reused_after_idle_runners_have_expired(swarm):
    swarm.write_template("a", build_shell_argv("echo $PPID"))
    first = int(swarm.start().run_task("a")["result"])
    wait_until(lambda: not is_alive(first))
    assert len({swarm.run_task("a")["result"] for _ in range(3)}) == 1
