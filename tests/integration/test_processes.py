"""Which processes a scheduler kills, and which code its children run after an upgrade."""

import shutil
import subprocess
import sys
from importlib.metadata import distribution

import gevent
import psutil
import pytest

from harness import PROJECT, RECORD_START, WAIT_AT_BARRIER, build_shell_argv, is_alive, wait_until
from swarm_paths import Root
from swarm_process import DescendantTracker, Sweeper


@pytest.mark.parametrize(
    ("env", "is_killed"),
    [
        ({"ONLYNE_SWARM_ID": "ours", "ONLYNE_SWARM_ROOT": "/former/path"}, True),
        ({"ONLYNE_SWARM_ID": "theirs"}, False),
        ({}, True),
        ({"ONLYNE_SWARM_ROOT": "/other/path"}, False),
    ],
)
def test_sweep_identifies_a_swarm_by_its_id_or_else_by_its_path(swarm, env, is_killed):
    root = Root(str(swarm.root))
    root.swarm_id = "ours"
    task_id = swarm.base.name
    env = swarm.env | {"ONLYNE_SWARM_TASK": task_id, "ONLYNE_SWARM_ROOT": root.path} | env
    script = "env -u ONLYNE_SWARM_TASK sh -c 'echo $$; exec sleep 600' & wait"
    with subprocess.Popen(["sh", "-c", script], env=env, stdout=subprocess.PIPE) as orphan:
        child_pid = int(orphan.stdout.readline())
        Sweeper(root, print).sweep({task_id})
        if is_killed:
            wait_until(lambda: not is_alive(child_pid))
        assert is_alive(orphan.pid) is is_alive(child_pid) is not is_killed
        swarm.close()


@pytest.mark.parametrize("killed_process", [None, "fork_server", "scheduler"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_orphan_with_no_task_id_in_its_environment_is_killed(swarm, is_cancelled, killed_process):
    orphan = """sh -c 'echo $$ >"$0/starts"; exec sleep 600' "$ONLYNE_SWARM_ROOT" """
    detach = f'(env -i SWARM_TEST_BASE="$SWARM_TEST_BASE" setsid {orphan} &)'
    swarm.write_template("a", build_shell_argv("trap '' TERM", detach, WAIT_AT_BARRIER))
    task_id = swarm.start().submit("a")
    [orphan_pid] = swarm.wait_for_starts(1)
    if killed_process == "scheduler":
        swarm.kill()
        swarm.start()
    elif killed_process:  # it exits once no hop has started for a few seconds
        children = psutil.Process(swarm.process.pid).children()
        [fork_server] = [child for child in children if "fifos" not in child.cmdline()]
        fork_server.kill()
        wait_until(lambda: not fork_server.is_running())
    if is_cancelled:
        swarm.run_cli("cancel", task_id, "--force")
    else:
        swarm.release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"cancelled" if is_cancelled else "done": 1}
    assert not is_alive(int(orphan_pid))


def test_cancel_kills_an_agent_that_leads_its_own_process_group(swarm):
    swarm.write_template("a", ["timeout", "600", *build_shell_argv(RECORD_START, "sleep 600")])
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.run_cli("cancel", task_id, "--force")
    wait_until(lambda: not swarm.list_hop_processes())


def test_tracker_kills_a_detached_descendant_after_its_parent_has_exited(swarm):
    tracker = DescendantTracker(interval_s=0)
    script = "setsid sleep 600 >/dev/null & echo $!; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], env=swarm.env, **pipes) as parent:
        descendant = psutil.Process(int(parent.stdout.readline()))
        tracker.watch(parent.pid)
        for _ in range(3):  # the tracker starts, and scans at least once
            gevent.sleep(0)
    assert is_alive(descendant.pid)
    tracker.kill_descendants(parent.pid)
    wait_until(lambda: not is_alive(descendant.pid))


@pytest.mark.slow
def test_replacing_the_package_under_a_running_scheduler_fails_no_task(swarm):
    installation = swarm.base / "installation"
    shutil.copytree(PROJECT / "swarm_data", installation / "swarm_data")
    for module in PROJECT.glob("*swarm*.py"):
        shutil.copy(module, installation)
    # A fake of an installation that has one of the libraries, which is imported only on demand.
    for file in distribution("markdown-it-py").files:
        if file.parts[0] != "..":
            swarm.write(installation / file, file.read_binary())
    swarm.write(installation / "onlyne_swarm-0.dist-info/METADATA", "Requires-Dist: markdown-it-py")
    swarm.command = [sys.executable, str(installation / "onlyne_swarm.py")]
    swarm.commit_files({"README": ""})
    sends = ("onlyne-swarm send gated x", "onlyne-swarm send preset x")
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, "set -e", *sends))
    swarm.write_template("gated", ["touch", "new"], sandbox={"verify": ["true"]})
    swarm.write_template("preset", "claude")
    result = '{"type": "result", "subtype": "success", "result": "finished"}'
    swarm.write("../bin/claude", f"#!/bin/sh\necho '{result}'\n").chmod(0o755)  # a fake
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)

    for path in list(installation.rglob("*")):
        if path.is_file():
            path.unlink()
            path.write_text("raise SystemExit('$incompatible')\n")
    swarm.release_barrier()

    assert swarm.wait(task_id)["outcomes"] == {"done": 3}
    assert swarm.run_job({"command": ["true"], "user_prompt": "x", "model": "cmd"})["ok"]
    backlog = swarm.call("submit_backlog", to="preset", backlog="- [ ] one\n")
    assert swarm.wait(backlog["task_id"])["ended"]
