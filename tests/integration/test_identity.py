"""A swarm's directory is moved, copied or deleted, or its `.onlyne/` replaced, while it runs."""

import os
import shutil
import signal
import subprocess

import pytest

from harness import RECORD_START, Swarm, build_shell_argv, wait_until
from swarm_process import LaunchSpec, build_launch_script
from swarm_runner import read_input_version

# These lines do not use the root's path, which changes.
RECORD_START_OUTSIDE = 'echo "$ONLYNE_SWARM_TASK" >>"$SWARM_TEST_BASE/starts"'
WAIT_OUTSIDE = 'until [ -e "$SWARM_TEST_BASE/barrier" ]; do sleep 0.02; done'


@pytest.fixture
def busy_swarm(swarm):
    """Return a swarm with the task `running` at a barrier, and the task `pending` behind it."""
    agent = build_shell_argv(
        RECORD_START_OUTSIDE, WAIT_OUTSIDE, "cd /; onlyne-swarm send b onward >&2 && echo kept"
    )
    swarm.write_template("a", agent, limits={"concurrency": 1})
    swarm.write_template("b", ["cat"])
    swarm.running = swarm.start().submit("a")
    swarm.pending = swarm.submit("a")
    wait_until(lambda: swarm.read_lines("../starts"))
    return swarm


def copy_directory(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)


def wait_for_restart(swarm):
    """Wait until the scheduler, and not the ledger, reports the new root."""

    def has_restarted():
        status = swarm.run_cli_json("status", status=None)
        return status["scheduler"] and status["root"] == str(swarm.root)

    wait_until(has_restarted)


def assert_both_tasks_run_once(swarm):
    (swarm.base / "barrier").touch()
    for task_id in (swarm.running, swarm.pending):
        assert swarm.run_cli("wait", task_id).returncode == 0
        assert swarm.get_task(task_id)["result"] == "kept\n"
    assert (swarm.base / "starts").read_text().split() == [swarm.running, swarm.pending]
    assert [line["state"] for line in swarm.read_ledger_file()] == ["done"] * 4


@pytest.mark.parametrize("is_scheduler_alive", [True, False])
@pytest.mark.slow
def test_moved_swarm_continues_at_its_new_path(busy_swarm, is_scheduler_alive):
    swarm = busy_swarm
    if not is_scheduler_alive:
        swarm.kill()
    old_root = swarm.root
    swarm.root = old_root.rename(swarm.base / "new name")
    if is_scheduler_alive:
        wait_for_restart(swarm)
        assert swarm.call("ping")["pid"] == swarm.process.pid
    else:
        swarm.start()
    assert "already running" in swarm.run_cli_expecting_error("run")
    assert_both_tasks_run_once(swarm)
    swarm.stop()
    assert not old_root.exists()


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.slow
def test_move_keeps_the_last_version_of_an_invalid_or_deleted_template(busy_swarm, is_deleted):
    swarm = busy_swarm
    swarm.send_signal(signal.SIGSTOP)
    if is_deleted:
        shutil.rmtree(swarm.root / ".agents/.schedule/b")
    else:
        swarm.write(".agents/.schedule/b/template.workspace.jsonc", "{")
    swarm.root = swarm.root.rename(swarm.base / "moved")
    swarm.send_signal(signal.SIGCONT)
    wait_for_restart(swarm)
    assert_both_tasks_run_once(swarm)
    assert "b/template.workspace.jsonc" in swarm.wait_for_alert("template")["message"]


@pytest.mark.slow
def test_move_keeps_the_settings_of_an_invalid_config(busy_swarm):
    swarm = busy_swarm
    swarm.send_signal(signal.SIGSTOP)
    for path in (".onlyne/config.toml", ".ws/b/.onlyne/config.toml"):
        swarm.write(path, "[swarm")
    swarm.root = swarm.root.rename(swarm.base / "moved")
    swarm.send_signal(signal.SIGCONT)
    wait_for_restart(swarm)
    assert_both_tasks_run_once(swarm)
    assert swarm.wait_for_alert("config")["subject"] == ".onlyne/config.toml"


@pytest.mark.slow
def test_hop_survives_a_deletion_and_then_a_move_with_no_other_command_on_its_path(swarm):
    swarm.env["PATH"] = "/usr/bin:/bin"
    agent = build_shell_argv(
        RECORD_START_OUTSIDE, WAIT_OUTSIDE, "cd /; onlyne-swarm --version >&2 && echo kept"
    )
    swarm.write_template("a", agent)
    task_id = swarm.start().submit("a")
    wait_until(lambda: swarm.read_lines("../starts"))
    swarm.kill()
    shutil.rmtree(swarm.get_hop_directory(task_id))
    swarm.root = swarm.root.rename(swarm.base / "moved")
    (swarm.base / "barrier").touch()
    wait_until(lambda: not swarm.list_processes())
    assert swarm.start().wait(task_id)["last"]["result"] == "kept\n"


def test_hop_whose_output_is_deleted_before_it_is_read_is_not_done(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START_OUTSIDE, WAIT_OUTSIDE, "echo lost"))
    task_id = swarm.start().submit("a")
    wait_until(lambda: swarm.read_lines("../starts"))
    swarm.send_signal(signal.SIGSTOP)
    (swarm.base / "barrier").touch()
    wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    shutil.rmtree(swarm.get_hop_directory(task_id))
    swarm.send_signal(signal.SIGCONT)
    assert swarm.wait(task_id)["outcomes"] == {"failed": 1}
    assert swarm.read_lines("../starts") == [task_id]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.slow
def test_git_clean_keeps_the_ledger_the_logs_and_the_settings(swarm, is_running):
    swarm.commit_files({".agents/.schedule/a/template.workspace.jsonc": '{"agent": ["cat"]}'})
    ended_id = swarm.start().run_task("a", "logged")["task_id"]
    swarm.call("toggle_swarm", workspace="a", enabled=False)
    pending_id = swarm.submit("a")
    if not is_running:
        swarm.kill()
    swarm.run_git("clean", "-xfd")
    swarm.run_git("add", "-A")
    assert swarm.run_git("status", "--porcelain", "--", ".onlyne", ".ws") == ""
    if not is_running:
        swarm.start()
    wait_until((swarm.root / "onlyne_in/a").exists)
    assert swarm.get_task(pending_id)["wait_reason"] == "workspace_disabled"
    assert swarm.run_cli("logs", ended_id).stdout.strip() == "logged"
    swarm.stop()

    wait_until(lambda: not swarm.list_processes())
    shutil.rmtree(swarm.root / ".onlyne")
    assert swarm.start().list_tasks() == []


def test_gitfile_of_the_user_is_not_overwritten(swarm):
    swarm.commit_files({".agents/.schedule/a/template.workspace.jsonc": '{"agent": ["cat"]}'})
    gitfile_path = swarm.write(".onlyne/.git", "gitdir: ../.git/modules/state\n")
    swarm.run_cli("workspace", "sync")
    assert gitfile_path.read_text() == "gitdir: ../.git/modules/state\n"
    assert (swarm.root / ".ws/a/.onlyne/.git").exists()


@pytest.mark.slow
def test_agent_does_not_start_with_the_partial_prompt_of_a_backup(swarm):
    swarm.write_template("a", build_shell_argv("cat", "echo $PPID >&2"))
    first_id = swarm.start().run_task("a", "first")["task_id"]
    runner_pid = int((swarm.root / f".onlyne/hops/{first_id}/stderr").read_text())
    os.kill(runner_pid, signal.SIGSTOP)  # the next hop reuses this runner
    try:
        task_id = swarm.submit("a", "the whole prompt")
        wait_until(lambda: swarm.get_task(task_id)["state"] == "running")
        hop_directory = swarm.root / f".onlyne/hops/{task_id}"
        hop_directory.rename(swarm.base / "replaced")
        swarm.write(f".onlyne/hops/{task_id}/prompt.md", "the wh")
    finally:
        os.kill(runner_pid, signal.SIGCONT)
    assert swarm.wait(task_id)["last"]["result"] == "the whole prompt"


def test_launch_script_is_not_built_for_a_rewritten_prompt(tmp_path):
    (tmp_path / "prompt.md").write_text("the whole prompt")
    directory = str(tmp_path)
    version = read_input_version(directory)
    launch = LaunchSpec(["cat"], directory, {}, directory, "", "prompt.md", version)
    (tmp_path / "prompt.md").write_text("the wh")
    with pytest.raises(OSError, match="Stale"):
        build_launch_script(launch, None, "", "")


def test_tracked_config_can_still_be_staged(swarm):
    swarm.commit_files({".onlyne/config.toml": "[swarm]\nenabled = true\n"})
    swarm.write_template("a", ["cat"])
    swarm.run_cli("workspace", "sync")
    swarm.write(".onlyne/config.toml", "[swarm]\nworkers = 2\n")
    swarm.run_git("add", ".onlyne/config.toml")


@pytest.mark.slow
def test_copy_neither_runs_nor_signals_the_tasks_of_its_original(busy_swarm):
    swarm = busy_swarm
    copy_directory(swarm.root, swarm.base / "copy")
    copy = Swarm(swarm.base, "copy").start()
    assert "2 tasks" in copy.wait_for_alert("identity")["message"]
    assert [task["state"] for task in copy.list_tasks()] == ["cancelled", "cancelled"]
    assert copy.run_task("b", "its own")["result"] == "its own"
    copy.stop("--now")
    assert_both_tasks_run_once(swarm)


@pytest.mark.slow
def test_copy_without_its_original_is_paused_with_its_pending_tasks(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START))
    swarm.start().call("toggle_swarm", workspace="a", enabled=False)
    task_id = swarm.submit("a")
    swarm.stop()
    copy_directory(swarm.root, swarm.base / "copy")  # as `mv` does between filesystems
    shutil.rmtree(swarm.root)

    copy = Swarm(swarm.base, "copy").start()
    assert "1 pending task" in copy.wait_for_alert("identity")["message"]
    copy.call("toggle_swarm", workspace="a", enabled=True)
    assert copy.get_task(task_id)["wait_reason"] == "swarm_paused"
    copy.call("resume")
    assert copy.wait(task_id)["all_done"]
    copy.stop()


@pytest.mark.slow
def test_copy_starts_no_item_of_the_backlog_of_its_original(busy_swarm):
    swarm = busy_swarm
    swarm.call("submit_backlog", to="a", backlog="- [ ] one\n- [ ] two\n", parallel=1)
    wait_until(lambda: len(swarm.list_tasks()) == 3)
    copy_directory(swarm.root, swarm.base / "copy")
    copy = Swarm(swarm.base, "copy").start()
    assert "backlog" in copy.wait_for_alert("identity")["message"]
    [next_item] = wait_until(lambda: copy.list_tasks("state = 'pending'"))
    assert copy.get_task(next_item["task_id"])["wait_reason"] == "swarm_paused"
    copy.stop()


@pytest.mark.parametrize("operation", ["move", "copy"])
@pytest.mark.slow
def test_sandboxed_hop_keeps_its_work(swarm, operation):
    swarm.commit_files({"base.txt": "base\n"})
    agent = build_shell_argv("echo work >new.txt", RECORD_START_OUTSIDE, WAIT_OUTSIDE)
    swarm.write_template("coder", agent, sandbox={"verify": ["test", "-e", "new.txt"]})
    task_id = swarm.start().submit("coder")
    wait_until(lambda: swarm.read_lines("../starts"))
    if operation == "move":
        swarm.root = swarm.root.rename(swarm.base / "moved")
    else:
        copy_directory(swarm.root, swarm.base / "copy")
        for arguments in (["prune", "--older-than", "0s"], ["stop", "--now"]) * 2:
            swarm.run_cli(*arguments, cwd=swarm.base / "copy")
    (swarm.base / "barrier").touch()
    swarm.run_cli("wait", task_id)
    swarm.run_cli("merge", task_id)
    assert swarm.read_lines("new.txt") == ["work"]
    assert swarm.read_lines("../starts") == [task_id]


@pytest.mark.slow
def test_command_after_deleting_the_state_directory_starts_no_second_scheduler(busy_swarm):
    swarm = busy_swarm
    swarm.send_signal(signal.SIGSTOP)
    shutil.rmtree(swarm.root / ".onlyne")
    assert "already running" in swarm.run_cli_expecting_error("run")
    command = swarm.popen("list", "-q", stdout=subprocess.PIPE, text=True)
    swarm.send_signal(signal.SIGCONT)
    assert sorted(command.communicate()[0].split()) == sorted([swarm.running, swarm.pending])
    assert_both_tasks_run_once(swarm)


@pytest.mark.parametrize("deleted_paths", [".onlyne .ws", ".onlyne/config.toml"])
@pytest.mark.slow
def test_deleted_configuration_is_restored_with_its_settings(swarm, deleted_paths):
    config = swarm.write(".onlyne/config.toml", "[swarm]\ndaily_budget = { tokens = 5 } # mine\n")
    swarm.write_template("a", ["cat"])
    swarm.start().call("toggle_swarm", workspace="a", enabled=False)
    content = config.read_text()
    task_id = swarm.submit("a")
    swarm.send_signal(signal.SIGSTOP)
    subprocess.run(["rm", "-r", *deleted_paths.split()], cwd=swarm.root, check=True)
    swarm.send_signal(signal.SIGCONT)
    wait_until(lambda: config.exists() and (swarm.root / ".ws/a/.onlyne/config.toml").exists())
    assert config.read_text() == content
    assert swarm.run_cli_json("show", task_id)["wait_reason"] == "workspace_disabled"


@pytest.mark.slow
def test_state_directory_replaced_by_a_backup_repeats_no_task(busy_swarm):
    swarm = busy_swarm
    state_directory = swarm.root / ".onlyne"
    copy_directory(state_directory, swarm.base / "backup")
    assert_both_tasks_run_once(swarm)
    swarm.send_signal(signal.SIGSTOP)
    shutil.rmtree(state_directory)
    (swarm.base / "backup").rename(state_directory)
    swarm.send_signal(signal.SIGCONT)

    swarm.run_cli("status")
    wait_until(lambda: len(swarm.read_ledger_file()) == 4)
    assert (state_directory / "swarm.db.replaced").exists()
    swarm.kill()
    assert swarm.start().call("status")["tasks_by_state"] == {"closed": 4}


@pytest.mark.slow
def test_command_that_a_suspended_scheduler_does_not_answer_is_not_applied_later(swarm):
    swarm.write_template("a", ["true"])
    swarm.start().send_signal(signal.SIGSTOP)
    assert "suspended" in swarm.run_cli_expecting_error("pause")
    swarm.send_signal(signal.SIGCONT)
    assert swarm.run_task("a")["outcome"] == "done"


def test_deleting_only_the_wal_file_loses_no_later_task(busy_swarm):
    swarm = busy_swarm
    (swarm.root / ".onlyne/swarm.db-wal").unlink()
    task_id = swarm.submit("a")
    swarm.kill()
    assert [task["task_id"] for task in swarm.list_tasks()] == [
        swarm.running,
        swarm.pending,
        task_id,
    ]


@pytest.mark.slow
def test_deleting_the_root_terminates_the_scheduler_and_its_hops(busy_swarm):
    swarm = busy_swarm
    swarm.send_signal(signal.SIGSTOP)
    shutil.rmtree(swarm.root)
    swarm.send_signal(signal.SIGCONT)
    assert swarm.process.wait() == 1
    wait_until(lambda: not swarm.list_processes())
    assert "was deleted" in (swarm.base / "stderr").read_text()
    assert not swarm.root.exists()
