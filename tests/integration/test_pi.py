"""The real pi, both headless and with the real pi-onlyne, against the scripted model server."""

import json
import threading

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_message, get_installed_path, wait_until
from model_server import ErrorResponse, ToolCall
from real_agents import use_agent

pytestmark = pytest.mark.interop

SPECIAL_CHARACTERS = "C:\\new $$ $& 汉字"


def build_bash_call(command):
    return ToolCall("bash", {"command": command})


def build_cli_send_call(target, text):
    return build_bash_call(f"onlyne-swarm send {target} '{text}'")


def build_send_call(target, text):
    return ToolCall("swarm_send", {"to": target, "text": text})


def build_complete_call(text):
    return ToolCall("swarm_complete", {"text": text})


def write_team_templates(swarm):
    swarm.write_template(".", model={"provider": "mock", "model": "small"})
    swarm.write_template(
        "planner",
        role="ROLE-planner",
        back_edges=["coder"],
        model={"model": "large", "effort": "high"},
    )
    swarm.write_template("coder", role="ROLE-coder", back_edges=["reviewer"])
    swarm.write_template("reviewer", role="ROLE-reviewer", back_edges=["planner"])


def configure_headless_pi(swarm, model):
    use_agent(swarm, model, "pi")
    write_team_templates(swarm)


def configure_pi_onlyne(swarm, model):
    """List the plugin in each workspace's settings, as a user of the Rust scheduler does."""
    use_agent(swarm, model, "pi")
    swarm.link_programs("onlyne", "tools/bin/tmux")
    settings = {"packages": [str(get_installed_path("pi-onlyne/src/index.ts"))], "theme": "light"}
    for path in ("planner", "coder", "reviewer"):
        swarm.write(f".ws/{path}/.pi/settings.json", json.dumps(settings))
    write_team_templates(swarm)


def build_team_script(swarm, build_send, build_final_response):
    """Return a model script for six hops: planner, two coders, two reviewers, planner.

    The last word of a task selects its actions.
    """
    actions_by_keyword = {
        "plan": [
            build_send("coder", f"{SPECIAL_CHARACTERS} one"),
            build_send("coder", f"{SPECIAL_CHARACTERS} two"),
        ],
        "one": [
            ToolCall("write", {"path": f"{swarm.root}/one.txt", "content": "1"}),
            build_send("reviewer", "approve"),
        ],
        "two": [build_bash_call(f"echo 2 >{swarm.root}/two.txt"), build_send("reviewer", "review")],
        "approve": [],
        "review": [build_send("planner", "summarize")],
        "summarize": [],
    }

    def get_response(turn):
        keyword = turn.prompt.split()[-1]
        final_response = build_final_response(f"finished {keyword}")
        return [*actions_by_keyword[keyword], final_response, "unexpected request"][turn.step]

    return get_response


def assert_team_completed(swarm, verdict):
    assert verdict["outcomes"] == {"done": 6}, verdict
    assert (swarm.root / "one.txt").read_text() == "1"
    assert (swarm.root / "two.txt").read_text() == "2\n"
    hops = [(row["from"], row["to"], row["out_head"].strip()) for row in swarm.read_ledger_file()]
    assert ("reviewer", "planner", "finished summarize") in hops
    assert not swarm.list_hop_processes()


def read_session_log(swarm, task_id):
    return "".join(path.read_text() for path in swarm.get_hop_directory(task_id).glob("session/*"))


def script_blocked_response(model, response):
    """Make `model` return `response` only after the returned event is set."""
    unblocked = threading.Event()

    def get_response(turn):
        assert unblocked.wait(60)
        return response

    model.script = get_response
    return unblocked


def test_headless_pi_completes_the_team_cycle(swarm, model):
    configure_headless_pi(swarm, model)
    model.script = build_team_script(swarm, build_cli_send_call, str)
    task_id = swarm.start().submit("planner", "/mcp FIRST-REQUEST plan")
    assert_team_completed(swarm, swarm.wait(task_id))
    planner_turn = model.turns[0]
    assert planner_turn.body["model"] == "large"
    assert planner_turn.body["reasoning_effort"] == "high"
    coder_turn = next(turn for turn in model.turns if turn.prompt.endswith("one"))
    assert coder_turn.body["model"] == "small"
    assert SPECIAL_CHARACTERS in coder_turn.prompt
    for text in ("You are coder", "ROLE-coder", "`reviewer`", "FIRST-REQUEST", "onlyne-swarm send"):
        assert text in coder_turn.system
    assert "> bash onlyne-swarm send coder" in swarm.run_cli("logs", task_id).stdout


@pytest.mark.parametrize(
    ("configure_agent", "response", "expected_reason"),
    [
        (configure_headless_pi, ErrorResponse(401, "invalid key"), "401"),
        (configure_headless_pi, "", "no result"),
        (configure_pi_onlyne, ErrorResponse(401, "invalid key"), "401"),
        (
            configure_pi_onlyne,
            ToolCall("swarm_quit", {"reason": "invalid"}),
            "swarm-recycled: quit:invalid",
        ),
    ],
)
def test_model_failure_fails_the_hop_although_pi_exits_0_or_keeps_running(
    swarm, model, configure_agent, response, expected_reason
):
    configure_agent(swarm, model)
    model.script = lambda turn: response
    task_id = swarm.start().submit("coder")
    swarm.run_cli("wait", task_id, status=1)
    task = swarm.get_task(task_id)
    assert task["outcome"] == "failed"
    assert bool(task["retried_as"]) == (task["fault"] == "auth")  # that retry waits for `resume`
    assert expected_reason in task["reason"]
    assert len(model.turns) == 1


@pytest.mark.parametrize("terminal", ["local", "tmux"])
@pytest.mark.parametrize("channel", ["embedded", "onlyne"])
def test_pi_onlyne_completes_the_team_cycle(swarm, model, channel, terminal):
    configure_pi_onlyne(swarm, model)
    model.script = build_team_script(swarm, build_send_call, build_complete_call)
    swarm.start("--channel", channel, "--terminal", terminal)
    task_id = swarm.submit("planner", f"{SPECIAL_CHARACTERS} plan")
    assert_team_completed(swarm, swarm.wait(task_id))
    first_turns = [turn for turn in model.turns if turn.step == 0]
    assert len(first_turns) == 6
    assert sum(SPECIAL_CHARACTERS in turn.prompt for turn in first_turns) == 3
    for turn in model.turns:
        assert turn.prompt.count("## role: ") == turn.prompt.count("ROLE-") == 1
        assert "swarm_send" in turn.tools
        assert "onlyne_daemon_stop" not in turn.tools
    assert len(model.turns) == 13  # no model request follows swarm_complete
    assert swarm.get_task(task_id)["tokens"] == 3 * 120


@pytest.mark.parametrize("completes_before_restart", [False, True])
@pytest.mark.parametrize(("channel", "terminal"), [("embedded", "local"), ("onlyne", "tmux")])
def test_pi_onlyne_hop_survives_a_killed_scheduler(
    swarm, model, channel, terminal, completes_before_restart
):
    configure_pi_onlyne(swarm, model)
    unblocked = script_blocked_response(model, build_complete_call("survived"))
    flags = ("--channel", channel, "--terminal", terminal)
    task_id = swarm.start(*flags).submit("coder")
    wait_until(lambda: model.turns)
    swarm.kill()
    if completes_before_restart:
        unblocked.set()
        wait_until(lambda: "toolResult" in read_session_log(swarm, task_id))
    swarm.start(*flags)
    unblocked.set()
    assert swarm.wait(task_id)["last"]["result"].strip() == "survived"
    assert len(model.turns) == len(swarm.list_tasks()) == 1
    assert not swarm.list_hop_processes()


def test_template_model_overrides_the_stale_model_in_an_edited_overlay(swarm, model):
    configure_pi_onlyne(swarm, model)
    swarm.run_cli("workspace", "sync")
    overlay_path = swarm.get_workspace_directory("planner") / ".onlyne/swarm.workspace.jsonc"
    overlay_path.write_text(overlay_path.read_text().replace("ROLE-planner", "edited role"))
    swarm.write_template("planner", model={"effort": "low"})
    model.script = lambda turn: build_complete_call("ok")
    swarm.start().run_task("planner")
    [turn] = model.turns
    assert turn.body["model"] == "small"
    assert turn.body["reasoning_effort"] == "low"
    assert "edited role" in turn.prompt


def test_payload_that_contains_a_header_is_not_split(swarm, model):
    configure_pi_onlyne(swarm, model)
    payload = f"Fix the parser for:\n{build_message('an example')}\nand add a test"

    def get_response(turn):
        if "ROLE-planner" in turn.prompt and turn.step == 0:
            return build_send_call("coder", payload)
        return build_complete_call("ok")

    model.script = get_response
    [child] = swarm.start().run_task("planner")["sent"]
    assert swarm.get_task(child["task_id"])["payload"] == payload
    turn_after_send = next(turn for turn in model.turns if turn.step > 0)
    assert child["task_id"] in turn_after_send.results[0]
    assert len(swarm.list_tasks()) == 2


def test_delivery_outside_the_history_window_reaches_only_its_own_hop(swarm, model):
    configure_pi_onlyne(swarm, model)
    model.script = lambda turn: build_complete_call(turn.prompt.split()[-1])
    pi_path = swarm.bin / "pi"
    real_pi_path = pi_path.rename(swarm.bin / "real-pi")
    pi_path.write_text(f'#!/bin/sh\n{RECORD_START}\n{WAIT_AT_BARRIER}\nexec {real_pi_path} "$@"\n')
    pi_path.chmod(0o755)
    task_id = swarm.start("--channel", "onlyne").submit("coder", "OWN-TASK")
    swarm.wait_for_starts(1)
    swarm.run_cli("pause")
    with swarm.connect_channel("coder") as channel:
        for _ in range(35):  # pi-onlyne reads the last 30 rows of the history
            channel.request("loopback", text=build_message("OTHER-TASK"))
    swarm.release_barrier()
    assert swarm.wait(task_id)["last"]["result"].strip() == "OWN-TASK"
    assert not any("OTHER-TASK" in turn.prompt for turn in model.turns)


def test_quit_reason_is_kept_while_no_scheduler_is_running(swarm, model):
    configure_pi_onlyne(swarm, model)
    unblocked = script_blocked_response(model, ToolCall("swarm_quit", {"reason": "no premise"}))
    task_id = swarm.start().submit("coder")
    wait_until(lambda: model.turns)
    swarm.kill()
    unblocked.set()
    wait_until((swarm.get_hop_directory(task_id) / "exit").exists)
    assert swarm.start().wait(task_id)["not_done"][0]["reason"] == "quit: no premise"
