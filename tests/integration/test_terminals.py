"""The behaviour that all terminals share, and then that of tmux and Orca alone.

tmux and Slurm are the real programs. Orca is `fixtures/fake_orca.py`.
"""

import json
import subprocess

import pytest

from harness import FIXTURES, RECORD_START, WAIT_AT_BARRIER, Screen, build_shell_argv, wait_until

TMUX = pytest.param("tmux", marks=pytest.mark.interop)
SLURM = pytest.param("slurm", marks=pytest.mark.interop)


def configure_terminal(swarm, terminal_name):
    """Select the terminal, and add a workspace `a` that waits at the barrier and sends to `b`."""
    if terminal_name == "tmux":
        swarm.link_programs("tools/bin/tmux")
        # The scheduler's tmux server must ignore the user's configuration.
        swarm.write(
            "../home/.tmux.conf", "set -g remain-on-exit on\nset -g default-command false\n"
        )
    if terminal_name == "orca":
        swarm.install_program("orca", FIXTURES / "fake_orca.py")
        swarm.env["TERM_PROGRAM"] = "Orca"  # makes it the default terminal
        (swarm.base / "home/orca").mkdir()
    else:
        swarm.write(".onlyne/config.toml", f'[swarm]\nterminal = "{terminal_name}"\n')
    send = "onlyne-swarm send b x >&2"
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER, send, "echo result"))
    swarm.write_template("b", ["cat"])
    return swarm


@pytest.fixture(params=["local", "orca", TMUX, SLURM])
def terminal_name(request):
    return request.param


@pytest.fixture
def terminal_swarm(request, swarm, terminal_name):
    if terminal_name == "slurm":
        request.getfixturevalue("cluster")
    return configure_terminal(swarm, terminal_name)


@pytest.fixture
def orca_swarm(swarm):
    return configure_terminal(swarm, "orca")


def assert_no_leaked_resources(swarm):
    """Check that no hop process or tab is left, and that no process outlives the scheduler."""
    assert not swarm.list_hop_processes()
    assert not list(swarm.base.glob("home/orca/tab-*"))
    swarm.stop()
    wait_until(lambda: not swarm.list_processes())


def list_orca_calls(swarm, verb):
    calls = [json.loads(line) for line in swarm.read_lines("../home/orca/calls")]
    return [call for call in calls if call["arguments"][:2] == ["terminal", verb]]


def enable_orca_fault(swarm, name):
    return swarm.write(f"../home/orca/{name}", "")


def wait_for_orca_handle(swarm, task_id):
    wait_until(lambda: swarm.get_task(task_id)["terminal"].startswith("term_"))
    return swarm.get_task(task_id)["terminal"]


def test_hop_receives_stdin_cwd_and_environment_and_reports_its_exit_status(
    terminal_swarm, terminal_name
):
    swarm = terminal_swarm
    workspace = "a#(touch injected)b $x;"
    swarm.write_template(workspace, build_shell_argv('echo "$(cat) $PWD $CUSTOM $TMUX"'))
    swarm.write_template("failing", build_shell_argv("exit 7"))
    swarm.start(env={"CUSTOM": "it's\n$literal", "invalid-name": "x"})
    expected_result = f"input {swarm.get_workspace_directory(workspace)} it's\n$literal \n"
    assert swarm.run_task(workspace, "input")["result"] == expected_result
    assert swarm.run_task("failing")["reason"] == "exit 7"
    assert json.loads(swarm.list_tasks()[0]["place"])["kind"] == terminal_name
    assert not list(swarm.base.rglob("injected"))
    assert_no_leaked_resources(swarm)


@pytest.mark.parametrize("flags", [[], ["--force"]])
@pytest.mark.slow
def test_cancel_kills_a_hop_that_ignores_signals(terminal_swarm, flags):
    swarm = terminal_swarm
    agent = build_shell_argv("trap '' TERM HUP", "sleep 600 &", RECORD_START, WAIT_AT_BARRIER)
    swarm.write_template("a", agent)
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.run_cli("cancel", task_id, *flags)
    assert swarm.wait(task_id)["outcomes"] == {"cancelled": 1}
    assert_no_leaked_resources(swarm)


@pytest.mark.parametrize("exits_before_restart", [False, True])
@pytest.mark.slow
def test_restarted_scheduler_adopts_the_hop(terminal_swarm, exits_before_restart):
    swarm = terminal_swarm
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.kill()
    if exits_before_restart:
        swarm.release_barrier()
        wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    swarm.start().release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"done": 2}
    assert swarm.get_task(task_id)["result"] == "result\n"
    assert swarm.wait_for_starts() == [task_id]
    assert_no_leaked_resources(swarm)


@pytest.mark.parametrize("moved_name", [".", ".onlyne/hops"])
@pytest.mark.slow
def test_hop_runs_once_if_its_directory_is_moved(terminal_swarm, moved_name):
    swarm = terminal_swarm
    barrier = 'until [ -e "$HOME/barrier" ]; do sleep 0.02; done'
    swarm.write_template("a", build_shell_argv(RECORD_START, barrier, "echo result"))
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.kill()
    destination = (swarm.root / moved_name).rename(swarm.base / "moved")
    if moved_name == ".":
        swarm.root = destination
    swarm.write("../home/barrier", "")
    wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    assert swarm.start().wait(task_id)["last"]["result"] == "result\n"
    assert swarm.wait_for_starts() == [task_id]


def test_hop_is_retried_if_its_terminal_dies(terminal_swarm):
    swarm = terminal_swarm
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    swarm.kill_wrapper(task_id)
    swarm.wait_for_starts(2)
    swarm.release_barrier()
    assert swarm.wait(task_id)["all_done"]
    attempts = [(task["attempt"], task["state"]) for task in swarm.list_tasks("to_ws = 'a'")]
    assert attempts == [(1, "failed"), (2, "closed")]
    assert_no_leaked_resources(swarm)


@pytest.mark.parametrize("terminal_name", ["local", "orca", TMUX])
def test_concurrent_pi_onlyne_hops_each_claim_their_own_task(terminal_swarm, terminal_name):
    swarm = terminal_swarm
    swarm.install_program("pi", FIXTURES / "fake_pi_onlyne.py")
    swarm.write_template("a", "pi-onlyne")
    task_id = swarm.start().submit("a", {"send": [["a", {"gate": True}]] * 3})
    swarm.wait_for_starts(4)
    swarm.release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"done": 4}
    claims = [json.loads(line) for line in swarm.read_lines("claims")]
    expected_claims = {(task["task_id"], task["terminal"]) for task in swarm.list_tasks()}
    assert {(claim["own"], claim["handle"]) for claim in claims} == expected_claims
    assert ("rpc" in claims[0]["argv"]) == (terminal_name == "local")
    assert_no_leaked_resources(swarm)


@pytest.mark.interop
def test_attach_shows_a_tmux_hop_from_inside_another_tmux(swarm):
    configure_terminal(swarm, "tmux")
    swarm.write_template("a", build_shell_argv("echo agent output", RECORD_START, WAIT_AT_BARRIER))
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    with Screen(swarm, "attach", task_id[:8]) as screen:
        screen.wait_for_text("agent output", f"swarm_a_{task_id[:8]}")
        screen.press_keys("C-c", "x")
        screen.wait_for_text("^Cx")
        swarm.release_barrier()
        screen.wait_for_text("exit 0")
    assert swarm.wait(task_id)["all_done"]


@pytest.mark.interop
def test_next_scheduler_stops_the_tmux_server_of_a_killed_one(swarm):
    def is_tmux_running():
        return any("tmux" in name for name in swarm.get_process_attributes("name").values())

    configure_terminal(swarm, "tmux").start().run_task("b")
    swarm.kill()
    assert is_tmux_running()
    swarm.start().stop()
    wait_until(lambda: not is_tmux_running())


@pytest.mark.parametrize("focus", ["", "all"])
def test_orca_tab_has_a_title_and_is_focused_only_on_request(orca_swarm, focus):
    task_id = orca_swarm.start(env={"SWARM_FOCUS": focus}).submit("a")
    wait_for_orca_handle(orca_swarm, task_id)
    [create_call] = list_orca_calls(orca_swarm, "create")
    assert f"swarm:a:{task_id[:8]}" in create_call["arguments"]
    assert ("--focus" in create_call["arguments"]) == bool(focus)
    assert create_call["cwd"] == str(orca_swarm.root)


def test_orca_hop_fails_if_the_root_is_in_no_worktree(orca_swarm):
    enable_orca_fault(orca_swarm, "no_worktree")
    assert "add the project to Orca" in orca_swarm.start().run_task("b")["reason"]


def test_attach_switches_to_the_orca_tab(orca_swarm):
    task_id = orca_swarm.start().submit("a")
    handle = wait_for_orca_handle(orca_swarm, task_id)
    orca_swarm.run_cli("attach", task_id)
    assert handle in list_orca_calls(orca_swarm, "switch")[0]["arguments"]


@pytest.mark.slow
def test_orca_hop_survives_an_outage_and_a_stale_handle(orca_swarm):
    swarm = orca_swarm
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    wait_for_orca_handle(swarm, task_id)
    swarm.kill()
    fault_file = enable_orca_fault(swarm, "down")
    assert swarm.start().get_task(task_id)["state"] == "running"
    fault_file.rename(fault_file.with_name("restarted"))
    swarm.run_cli("toggle", "b", "off")
    swarm.release_barrier()
    wait_until(lambda: swarm.get_task(task_id)["state"] == "closed")
    assert list_orca_calls(swarm, "close")[-1]["arguments"][3].endswith("-new")
    assert_no_leaked_resources(swarm)


@pytest.mark.slow
def test_task_stays_pending_while_orca_is_down(orca_swarm):
    fault_file = enable_orca_fault(orca_swarm, "down")
    task_id = orca_swarm.start().submit("b")
    assert "runtime_unavailable" in orca_swarm.wait_for_alert("postponed")["message"]
    wait_until(lambda: len(list_orca_calls(orca_swarm, "create")) > 3)
    fault_file.unlink()
    assert orca_swarm.wait(task_id)["outcomes"] == {"done": 1}


@pytest.mark.parametrize("fault", ["drop_command", "delay_command"])
@pytest.mark.slow
def test_task_runs_once_if_orca_drops_or_delays_the_command(orca_swarm, fault):
    swarm = orca_swarm
    fault_file = enable_orca_fault(swarm, fault)
    swarm.release_barrier()
    task_id = swarm.start("--ready-timeout", "2s").submit("a")
    assert "never ran the command" in swarm.wait_for_alert("ready_timeout")["message"]
    fault_file.unlink(missing_ok=True)
    assert swarm.wait(task_id)["outcomes"] == {"done": 2}
    assert swarm.wait_for_starts() == [task_id]
    assert_no_leaked_resources(swarm)


def test_sync_removes_only_stale_orca_setups(orca_swarm):
    swarm = orca_swarm
    (swarm.root / ".ws/clone/.onlyne").mkdir(parents=True)
    subprocess.run(["git", "init", "-q", ".ws/clone"], cwd=swarm.root, env=swarm.env, check=True)
    kind_by_path = {
        ".ws/a": "folder",
        ".ws/deleted": "folder",
        ".ws/b": "git",
        ".ws/clone": "folder",
        ".": "folder",
        "../x": "folder",
    }
    setups = [
        {"id": path, "path": str(swarm.root / path), "kind": kind}
        for path, kind in kind_by_path.items()
    ]
    setups_file = swarm.write("../home/orca/setups.json", json.dumps(setups))
    assert swarm.run_cli_json("workspace", "sync")["hierarchy"] == [".ws/a", ".ws/deleted"]
    assert json.loads(setups_file.read_text()) == setups[2:]
