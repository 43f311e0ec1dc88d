"""Swarms that released code stored in format 1, continued by the current code.

Each release is extracted from this repository's history and runs for real. The upgrade replaces
its files in place, as a package manager does.
"""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from harness import COMMAND, PROJECT, RECORD_START, WAIT_AT_BARRIER, build_shell_argv, wait_until
from swarm_ledger import FORMAT_VERSION

pytestmark = pytest.mark.interop

RELEASE_COMMIT = "4c0817b"  # 0.8.0
LAST_FORMAT_1_COMMIT = "dac7fa0"
with_both_releases = pytest.mark.parametrize(
    "released_swarm", [RELEASE_COMMIT, LAST_FORMAT_1_COMMIT], indirect=True
)
# A restart appends sections to the payload, which are not part of the script.
RUN_PAYLOAD = build_shell_argv('eval "$(sed "/^## /,\\$d" "$ONLYNE_SWARM_HOP_DIR/prompt.md")"')
# While `block_tests` exists in the test's directory, a run records its pid and does not end.
CHECK_SCRIPT = """\
if [ -e "$SWARM_TEST_BASE/block_tests" ]; then
    echo $$ >"$SWARM_TEST_BASE/blocked_pid"
    exec sleep 600
fi
test -e node_modules/dependency/index.js || exit
! grep BROKEN ./*.txt
"""
DEPENDENCY_PATH = "node_modules/dependency/index.js"
DEPENDENCY_SOURCE = "module.exports = 1\n"


@pytest.fixture
def released_swarm(swarm, request):
    """Return a swarm in a git repository, with a running scheduler of 0.8.0 or of the parameter."""
    commit = getattr(request, "param", RELEASE_COMMIT)
    product_directory = swarm.base / "product"
    product_directory.mkdir()
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=PROJECT).returncode:
        pytest.skip(f"the commit {commit} is absent, as in a shallow clone")
    archive = subprocess.check_output(["git", "archive", commit], cwd=PROJECT)
    subprocess.run(["tar", "-x", "-C", product_directory], input=archive, check=True)
    swarm.command = [sys.executable, str(product_directory / "onlyne_swarm.py")]
    swarm.commit_files(
        {"base.txt": "base\n", "check.sh": CHECK_SCRIPT, ".gitignore": "node_modules/\n*.local\n"}
    )
    swarm.write(DEPENDENCY_PATH, DEPENDENCY_SOURCE)
    swarm.write_template("coder", RUN_PAYLOAD, sandbox={"verify": ["sh", "check.sh"]})
    return swarm.start()


def upgrade_product(swarm):
    product_directory = swarm.base / "product"
    shutil.rmtree(product_directory)
    shutil.copytree(PROJECT / "swarm_data", product_directory / "swarm_data")
    for module_path in PROJECT.glob("*.py"):
        shutil.copy(module_path, product_directory)


def merge_and_list_paths(swarm, task_id):
    """Run `merge task_id`, and return the paths that it changed on the user's branch."""
    previous_head = swarm.run_git("rev-parse", "main")
    swarm.run_cli("merge", task_id)
    return swarm.run_git("diff", "--name-only", previous_head, "main").splitlines()


def stop_and_assert_no_leaks(swarm):
    swarm.stop()
    wait_until(lambda: not swarm.list_processes())
    assert list(swarm.root.glob(".git/worktrees/*")) == []
    assert list(swarm.root.glob(".onlyne/sandboxes/*")) == []
    assert swarm.run_git("status", "--porcelain", "--untracked-files=no") == ""
    assert (swarm.root / DEPENDENCY_PATH).read_text() == DEPENDENCY_SOURCE


def test_command_asks_to_restart_a_scheduler_of_an_earlier_release(released_swarm):
    swarm = released_swarm
    swarm.command = COMMAND
    assert "earlier release" in swarm.run_cli_expecting_error("status")
    swarm.stop()
    swarm.start().run_cli("status")


def read_all_rows(swarm):
    tables = swarm.query_ledger("SELECT name FROM sqlite_master WHERE type = 'table'")
    return {table["name"]: swarm.query_ledger(f"SELECT * FROM {table['name']}") for table in tables}


@with_both_releases
def test_upgrade_keeps_every_row_and_continues_pending_work(released_swarm):
    swarm = released_swarm
    swarm.write_template("echo", ["cat"])
    swarm.write_template("failing", ["false"])
    swarm.run_cli("workspace", "sync")
    large_payload = "é" * 10_000
    swarm.run_task("coder", "echo work >new.txt")
    swarm.run_job({"command": ["true"]})
    failed_id = swarm.run_task("failing", large_payload)["task_id"]
    swarm.run_cli("board", "goal", "a goal")
    swarm.call("tell", to=".", text="read")
    swarm.call("inbox")
    swarm.call("tell", to=".", text="unread")
    swarm.write_fifo("echo", "a message without a header")
    wait_until(lambda: swarm.call("list_messages"))
    swarm.call("pause")
    pending_id = swarm.submit("echo", large_payload, max_hops=5)
    join_id = swarm.submit("echo", "join", after=[pending_id])
    swarm.stop()
    with closing(sqlite3.connect(swarm.root / ".onlyne/swarm.db")) as connection, connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        connection.execute("UPDATE tasks SET tokens = 70, cost_usd = 0.5 WHERE to_ws = 'failing'")
    released_rows = read_all_rows(swarm)
    released_lines = swarm.read_ledger_file()
    upgrade_product(swarm)

    assert swarm.run_cli_json("show", pending_id)["payload"] == large_payload
    assert read_all_rows(swarm) == released_rows  # a query does not upgrade the file
    swarm.start()
    upgraded_rows = read_all_rows(swarm)
    for table, rows in released_rows.items():
        for row in rows:
            if row.get("key") not in ("alerts", "clock"):
                assert any(row.items() <= new.items() for new in upgraded_rows[table]), table
    assert swarm.query_ledger("PRAGMA user_version") == [{"user_version": FORMAT_VERSION}]
    assert swarm.call("status")["spend"].items() >= {"tokens": 70, "cost_usd": 0.5}.items()
    inbox_text = swarm.run_cli("inbox").stdout
    assert inbox_text.count("read") == inbox_text.count("unread") == 1

    swarm.call("resume")
    assert swarm.wait(join_id)["all_done"]
    assert swarm.get_task(pending_id)["result"] == large_payload
    retry_id = swarm.call("retry", task_id=failed_id)["task_id"]
    assert swarm.get_task(retry_id)["payload"] == large_payload
    assert swarm.read_ledger_file()[: len(released_lines)] == released_lines


@with_both_releases
@pytest.mark.parametrize("last_command", ["true", "onlyne-swarm complete"])
def test_running_hop_finishes_and_merges_after_the_upgrade(released_swarm, last_command):
    swarm = released_swarm
    script = f"""echo old >before.txt; {RECORD_START}; {WAIT_AT_BARRIER}; echo new >after.txt
        onlyne-swarm send coder 'cat before.txt after.txt >later.txt'; {last_command}"""
    task_id = swarm.submit("coder", script)
    swarm.wait_for_starts(1)
    swarm.kill()
    upgrade_product(swarm)
    assert swarm.start().get_task(task_id)["state"] == "running"
    swarm.release_barrier()

    assert swarm.wait(task_id)["outcomes"] == {"done": 2}
    assert swarm.wait_for_starts() == [task_id]
    assert swarm.get_task(task_id)["verification"]["status"] == "passed"
    assert merge_and_list_paths(swarm, task_id) == ["after.txt", "before.txt", "later.txt"]
    assert swarm.read_lines("later.txt") == ["old", "new"]
    stop_and_assert_no_leaks(swarm)


def test_running_hop_with_a_defect_is_rejected_and_restarted_with_its_work(released_swarm):
    swarm = released_swarm
    script = f"""{RECORD_START}
        if [ -e new.txt ]; then sed -i s/BROKEN/corrected/ new.txt; exit; fi
        echo BROKEN >new.txt; {WAIT_AT_BARRIER}"""
    task_id = swarm.submit("coder", script)
    swarm.wait_for_starts(1)
    swarm.kill()
    upgrade_product(swarm)
    swarm.start().release_barrier()

    assert swarm.wait(task_id)["outcomes"] == {"done": 1}
    assert swarm.wait_for_starts() == [task_id, task_id]
    assert merge_and_list_paths(swarm, task_id) == ["new.txt"]
    assert swarm.read_lines("new.txt") == ["corrected"]
    stop_and_assert_no_leaks(swarm)


@pytest.mark.parametrize("last_command", ["true", "onlyne-swarm complete"])
def test_interrupted_gate_runs_again_and_keeps_ignored_files(released_swarm, last_command):
    swarm = released_swarm
    block_file = swarm.write("../block_tests", "")
    script = f"{RECORD_START}; echo work >new.txt; echo only copy >notes.local; {last_command}"
    task_id = swarm.submit("coder", script)
    wait_until(lambda: swarm.read_lines("../blocked_pid"))
    swarm.kill()
    worktree = swarm.root / ".onlyne/sandboxes" / task_id / task_id
    assert (worktree / "node_modules").is_symlink()
    assert not (worktree / "notes.local").exists()  # 0.8.0 moves it away while the tests run
    block_file.unlink()
    upgrade_product(swarm)

    assert swarm.start().wait(task_id)["outcomes"] == {"done": 1}
    assert swarm.wait_for_starts() == [task_id]
    assert swarm.get_task(task_id)["verification"]["status"] == "passed"
    assert merge_and_list_paths(swarm, task_id) == ["new.txt"]
    stop_and_assert_no_leaks(swarm)
    assert (swarm.get_hop_directory(task_id) / "ignored/notes.local").read_text() == "only copy\n"


@pytest.mark.parametrize("has_new_commit", [False, True])
def test_ended_family_is_reported_diffed_and_merged(released_swarm, has_new_commit):
    swarm = released_swarm
    script = "echo one >first.txt; onlyne-swarm send coder 'echo two >second.txt'"
    [sent] = swarm.run_task("coder", script)["sent"]
    family = swarm.list_tasks()[0]["family"]
    released_diffs = [
        swarm.run_cli("diff", task_id).stdout for task_id in (family, sent["task_id"])
    ]
    swarm.stop()
    upgrade_product(swarm)
    if has_new_commit:
        swarm.commit_files({"user.txt": "a later commit\n"})

    assert f"merge {family[:8]}" in swarm.run_cli("report", family).stdout
    assert swarm.run_cli_json("show", family)["verification"]["status"] == "passed"
    diffs = [swarm.run_cli("diff", task_id).stdout for task_id in (family, sent["task_id"])]
    assert diffs == released_diffs
    assert merge_and_list_paths(swarm, family) == ["first.txt", "second.txt"]
    assert merge_and_list_paths(swarm, family) == []
    stop_and_assert_no_leaks(swarm.start())


def test_family_that_the_release_merged_is_not_merged_again(released_swarm):
    swarm = released_swarm
    family = swarm.run_task("coder", "echo line >>base.txt")["family"]
    swarm.commit_files({"user.txt": "a later commit\n"})  # so the merged commit gets a new id
    assert merge_and_list_paths(swarm, family) == ["base.txt"]
    swarm.stop()
    upgrade_product(swarm)
    head = swarm.run_git("rev-parse", "main")

    swarm.run_cli("merge", family)
    assert swarm.run_git("rev-parse", "main") == head
    stop_and_assert_no_leaks(swarm.start())


def test_failed_hop_is_retried_from_its_saved_work(released_swarm):
    swarm = released_swarm
    script = """if [ -e "$SWARM_TEST_BASE/upgraded" ]; then rm defect.txt; exit; fi
        echo saved >saved.txt; echo BROKEN >defect.txt"""
    failed_task = swarm.run_task("coder", script)
    assert failed_task["outcome"] == "failed"
    swarm.stop()
    upgrade_product(swarm)
    swarm.write("../upgraded", "")

    retry_id = swarm.start().run_cli("retry", "-q", failed_task["task_id"]).stdout.strip()
    swarm.wait(retry_id)
    assert swarm.get_task(retry_id)["verification"]["status"] == "passed"
    assert merge_and_list_paths(swarm, failed_task["family"]) == ["saved.txt"]
    stop_and_assert_no_leaks(swarm)
