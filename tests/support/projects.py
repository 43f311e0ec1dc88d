"""Small git projects for the sandbox, gate and merge tests. Agents run their payload as a script."""

import os
from pathlib import Path

from harness import RECORD_START, build_shell_argv

# The script ends before the note that a restart appends.
RUN_PAYLOAD = build_shell_argv('eval "$(sed "/^## /,\\$d" "$ONLYNE_SWARM_HOP_DIR/prompt.md")"')
IS_RESTART = 'grep -q "^You were started again" "$ONLYNE_SWARM_HOP_DIR/prompt.md"'
CHECK = build_shell_argv(
    "if grep -r BROKEN --include='*.txt' .; then exit 1; fi", "test ! -e left -o ! -e right"
)
UNITTEST = ["python3", "-m", "unittest"]


def add_coder(swarm, name="coder", **sandbox):
    swarm.write_template(name, RUN_PAYLOAD, sandbox=sandbox)


def create_project(swarm):
    swarm.commit_files({"a.txt": "one\n", ".gitignore": "node_modules/\n"})
    add_coder(swarm, verify=CHECK)
    swarm.write_template("viewer", build_shell_argv("cat - *.txt"), sandbox={"read_only": True})
    swarm.write_template("plain", RUN_PAYLOAD)
    return swarm


def format_unittest(**bodies):
    """Return a test module with one test for each of `bodies`, which may use the module `app`."""
    methods = (f"    def test_{name}(self):\n        {body}\n" for name, body in bodies.items())
    return "import os, unittest, app\nclass T(unittest.TestCase):\n" + "".join(methods)


def list_integrated_files(swarm, family):
    names = swarm.run_git("ls-tree", "-r", "--name-only", f"refs/swarm/runs/{family}").split()
    return set(names) - {"a.txt", ".gitignore"}


def list_sandbox_states(swarm):
    pattern = "home/.local/state/onlyne-swarm/*/*/.state"
    return [os.readlink(path) for path in Path(swarm.base).glob(pattern)]


def assert_no_leaked_resources(swarm):
    assert len(swarm.run_git("worktree", "list").splitlines()) == 1
    assert swarm.run_git("branch") == "* main"
    assert set(list_sandbox_states(swarm)) <= {"idle", "reserved"}
    assert not swarm.list_hop_processes()


def start_coders(swarm, *scripts):
    """Start a hop of one family for each script, all from the same commit, and return the ids.

    The script with index N runs once the file `turnN` exists.
    """
    for index, script in enumerate(scripts):
        barrier = f'until [ -e "$ONLYNE_SWARM_ROOT/turn{index}" ]; do sleep 0.02; done'
        swarm.write(f"../script{index}", f"# Change {index}\n{RECORD_START}\n{barrier}\n{script}")
    sends = (
        f"onlyne-swarm send coder --payload {swarm.base}/script{index}"
        for index in range(len(scripts))
    )
    family = swarm.start().submit("plain", "\n".join(sends))
    swarm.wait_for_starts(len(scripts))
    return family, [task["task_id"] for task in swarm.list_tasks("to_ws = 'coder'")]


def run_coders_in_order(swarm, *scripts):
    family, task_ids = start_coders(swarm, *scripts)
    for index, task_id in enumerate(task_ids):
        swarm.write(f"turn{index}", "")
        swarm.wait(task_id)
    return family, [swarm.get_task(task_id) for task_id in task_ids]
