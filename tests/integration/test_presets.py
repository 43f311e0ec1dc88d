"""Each real agent program against the scripted model server."""

import json
import time
from dataclasses import replace

import pytest

from harness import wait_until
from model_server import ErrorResponse, ToolCall
from real_agents import (
    AGENT_CONFIGURATORS,
    SUB_AGENT_CALLS,
    build_shell_call,
    build_write_call,
    use_agent,
)

pytestmark = pytest.mark.interop
parametrize_agents = pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)

# The variables that a scheduler inherits if Claude Code or Codex starts it.
PARENT_AGENT_ENV = {
    "CLAUDECODE": "1",
    "CLAUDE_CODE_ENTRYPOINT": "cli",
    "CODEX_SANDBOX_NETWORK_DISABLED": "1",
}


def start_swarm(swarm, model, agent, **values):
    """Start `swarm` with a workspace `a` that runs `agent`, and has the template `values`."""
    use_agent(swarm, model, agent)
    swarm.write_template("a", agent, **values)
    return swarm.start()


def test_family_runs_through_every_preset(swarm, model):
    route = ["pi", "claude", "codex", "gemini", "opencode", "pi"]
    for agent in AGENT_CONFIGURATORS:
        use_agent(swarm, model, agent)
        model_config = {"model": "large", "effort": "high"}
        if agent != "claude":
            model_config["provider"] = "mock"
        swarm.write_template(agent, agent, role=f"ROLE-{agent}", model=model_config)

    def script(turn):
        hop_index = int(turn.prompt.rpartition("HOP-")[2][0])
        agent = route[hop_index]
        run_directory = next(swarm.root.glob(".onlyne/runs/*"))
        actions = [
            build_write_call(
                agent, swarm.get_workspace_directory(agent) / f"hop{hop_index}", "mine"
            ),
            build_write_call(agent, run_directory / f"hop{hop_index}", "ours"),
        ]
        if hop_index + 1 < len(route):
            actions.append(
                build_shell_call(
                    agent, f"onlyne-swarm send {route[hop_index + 1]} HOP-{hop_index + 1}"
                )
            )
        assert f"ROLE-{agent}" in turn.system + turn.prompt
        assert turn.body.get("model", "large") == "large"
        return [*actions, f"{agent} is done; I hit no rate limit, and no 429"][turn.step]

    model.script = script
    task_id = swarm.start(env=PARENT_AGENT_ENV).submit("pi", "HOP-0")
    assert swarm.run_cli_json("wait", task_id)["outcomes"] == {"done": 6}
    for hop_index, (agent, task) in enumerate(zip(route, swarm.list_tasks(), strict=True)):
        assert (task["to_ws"], task["tokens"]) == (agent, 120 * (4 if hop_index < 5 else 3))
        assert task["out_head"].startswith(f"{agent} is done")
        assert (task["cost_usd"] is None) == (agent in ("codex", "gemini"))
        assert (swarm.get_workspace_directory(agent) / f"hop{hop_index}").read_text() == "mine"
        assert (swarm.root / f".onlyne/runs/{task_id}/hop{hop_index}").read_text() == "ours"
        transcript = swarm.run_cli("logs", task["task_id"]).stdout
        assert f"{agent} is done" in transcript
        assert "\n> " in transcript
        assert '"type"' not in transcript
    efforts = {str(t.body.get("output_config") or t.body.get("reasoning")) for t in model.turns}
    assert sum("high" in effort for effort in efforts) == 2  # claude's and codex's
    assert "2,760 tokens" in swarm.run_cli("report").stdout
    assert "+ unknown" in swarm.run_cli("show", task_id).stdout
    assert swarm.call("status")["holds"] == []


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode"])
def test_disallowed_command_is_denied_and_reported(swarm, model, agent):
    outside = swarm.base / "home/outside"
    forbidden = f"python3 -c \"open('{outside}', 'w')\""
    actions = [
        build_shell_call(agent, "python3 --version"),
        build_shell_call(agent, forbidden),
        "finished",
    ]
    model.script = lambda turn: actions[turn.step]
    task = start_swarm(swarm, model, agent, allow=["python3 --version"]).run_task("a")
    assert (task["outcome"], outside.exists()) == ("done", False)
    assert "Python 3" in model.turns[-1].results[0]
    if agent != "codex":  # its stream omits a command that its sandbox stops immediately
        assert "python3 -c" in swarm.run_cli("report").stdout.partition("Denied tool calls")[2]


@parametrize_agents
def test_note_reaches_the_next_model_call_once_and_prune_frees_the_session(swarm, model, agent):
    note = 'NOTE "é" $HOME'

    def script(turn):
        if turn.step == 0:
            swarm.run_cli("tell", swarm.list_tasks()[0]["task_id"], note)
        return build_shell_call(agent, "git --version") if turn.step < 2 else "finished"

    def list_files_with_conversation():
        files = [*(swarm.base / "home").rglob("*"), *swarm.root.glob(".onlyne/sessions/**/*")]
        return [file for file in files if file.is_file() and b"THE-REQUEST" in file.read_bytes()]

    model.script = script
    task = start_swarm(swarm, model, agent, allow=["git"]).run_task("a", "THE-REQUEST")
    encoded_note = json.dumps(note)[1:-1]
    assert [json.dumps(turn.body).count(encoded_note) for turn in model.turns] == [0, 1, 1]
    assert not (swarm.get_hop_directory(task["task_id"]) / "resume.md").exists()
    assert list_files_with_conversation()
    swarm.run_cli("prune", "--older-than", "0s")
    assert [file for file in list_files_with_conversation() if "sqlite" not in file.name] == []


def test_note_that_no_hook_delivered_resumes_the_session(swarm, model):
    def script(turn):
        if "THE-NOTE" in turn.prompt:
            return "noted"
        swarm.run_cli("tell", swarm.list_tasks()[0]["task_id"], "THE-NOTE")
        return "finished without a tool call"

    model.script = script
    assert start_swarm(swarm, model, "pi").run_task("a", "THE-REQUEST")["result"] == "noted"
    assert "THE-REQUEST" in model.turns[1].prompt


@pytest.mark.parametrize("agent", SUB_AGENT_CALLS)
def test_note_goes_to_the_main_agent_while_a_sub_agent_runs(swarm, model, agent):
    def script(turn):
        if "SUBTASK" in turn.prompt and "THE-REQUEST" not in turn.prompt:
            if turn.step == 0:
                swarm.run_cli("tell", swarm.list_tasks()[0]["task_id"], "THE-NOTE")
                return build_shell_call(agent, "git status")
            sub_agent_requests.append(json.dumps(turn.body))
            if agent == "gemini":
                return ToolCall("complete_task", {"result": {"response": "found"}})
            return "found"
        if turn.step == 0:
            call = SUB_AGENT_CALLS[agent]
            overrides = {"claude": {"run_in_background": False}, "codex": {"fork_context": False}}
            return replace(call, arguments=call.arguments | overrides.get(agent, {}))
        if turn.step == 1 and agent == "codex":
            targets = [json.loads(turn.results[0])["agent_id"]]
            return ToolCall("wait_agent", {"targets": targets}, "multi_agent_v1")
        return "noted" if "THE-NOTE" in json.dumps(turn.body) else "no note"

    sub_agent_requests = []
    model.script = script
    task = start_swarm(swarm, model, agent).run_task("a", "THE-REQUEST")
    assert ["THE-NOTE" in request for request in sub_agent_requests] == [False]
    assert task["result"] == "noted"


def test_codex_sandbox_sends_through_spool_exactly_once(swarm, model):
    swarm.write_template("b", ["cat"])
    connect_command = (
        "python3 -c \"import socket; socket.socket(1).connect('../../.onlyne/run/swarm.sock')\""
    )
    commands = [
        connect_command,
        "onlyne-swarm send b across",
        "onlyne-swarm send bb x",
        "onlyne-swarm complete spooled",
    ]
    actions = [*(build_shell_call("codex", command) for command in commands), "late"]
    model.script = lambda turn: actions[turn.step]
    task = start_swarm(swarm, model, "codex").run_task("a")
    assert "PermissionError" in model.turns[1].results[0]
    assert "unknown workspace: bb" in model.turns[3].results[2]
    assert (task["result"], [sent["out_head"] for sent in task["sent"]]) == ("spooled", ["across"])


@parametrize_agents
def test_auth_error_fails_hop_and_holds_queue_until_resume(swarm, model, agent):
    model.script = lambda turn: ErrorResponse(401, "the login expired")
    start_swarm(swarm, model, agent, limits={"concurrency": 1})
    task_id = swarm.submit("a")
    waiting_task_id = swarm.submit("a")
    swarm.run_cli("wait", task_id, status=1)
    reason = swarm.get_task(task_id)["reason"]
    assert "401" in reason
    assert "the login expired" in reason
    waiting_task = swarm.get_task(waiting_task_id)
    assert waiting_task["wait_reason"] == "hold"
    assert agent in waiting_task["waiting_for"]
    swarm.kill()
    assert swarm.start().call("status")["holds"][0]["until"] is None
    model.script = lambda turn: "fine"
    assert f"hold on {agent}" in swarm.run_cli("resume").stdout
    assert swarm.call("status")["holds"] == []
    assert swarm.wait(waiting_task_id)["all_done"]
    assert swarm.wait(task_id)["all_done"]


@parametrize_agents
@pytest.mark.parametrize(("status", "kind"), [(429, "quota"), (503, "outage")])
def test_quota_error_or_outage_is_retried_after_hold_without_using_attempt(
    swarm, model, agent, status, kind
):
    model.script = lambda turn: (
        "fine"
        if len(swarm.list_tasks()) > 1
        else ErrorResponse(status, "later", {"retry-after": "1"})
    )
    task_id = start_swarm(swarm, model, agent).submit("a")
    [hold] = wait_until(lambda: swarm.call("status")["holds"], 80)
    assert (hold["agent"], hold["kind"]) == (agent, kind)
    assert swarm.wait(task_id)["outcomes"] == {"done": 1}
    retried_task = swarm.list_tasks()[1]
    assert retried_task["attempt"] == 1
    assert retried_task["started_at"] >= hold["until"]


@pytest.mark.parametrize("agent", ["pi", "claude", "codex", "gemini"])
def test_unreachable_provider_is_outage(swarm, model, agent):
    model.__exit__()
    start_swarm(swarm, model, agent).submit("a")
    assert wait_until(lambda: swarm.call("status")["holds"])[0]["kind"] == "outage"


@pytest.mark.parametrize("agent", ["pi", "claude"])
def test_missing_login_is_auth_error(swarm, model, agent):
    use_agent(swarm, model, agent)
    swarm.env.pop("ANTHROPIC_API_KEY", None)
    (swarm.base / "home/.pi/agent/models.json").unlink(missing_ok=True)
    swarm.write_template("a", agent)
    task_id = swarm.start().submit("a")
    swarm.run_cli("wait", task_id, status=1)
    assert swarm.get_task(task_id)["fault"] == "auth"


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_hold_lasts_until_reported_reset_time(swarm, model, agent):
    reset_at = int(time.time()) + 7200
    rate_limit = {"status": "rejected", "reset": str(reset_at), "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in rate_limit.items()}
    model.script = lambda turn: ErrorResponse(
        429, "limit", headers, {"type": "usage_limit_reached", "resets_at": reset_at}
    )
    use_agent(swarm, model, agent)
    if agent == "claude":  # only a subscription has such limits
        swarm.env["CLAUDE_CODE_OAUTH_TOKEN"] = swarm.env.pop("ANTHROPIC_API_KEY")
    swarm.write_template("a", agent)
    swarm.start().submit("a")
    assert (
        reset_at <= wait_until(lambda: swarm.call("status")["holds"])[0]["until"] <= reset_at + 62
    )


@parametrize_agents
def test_cancel_kills_tool_subprocesses(swarm, model, agent):
    model.script = lambda turn: build_shell_call(agent, "python3 tool.py")
    swarm.write(
        ".ws/a/tool.py",
        "import signal, time\nsignal.signal(15, 1)\nopen('up', 'w')\ntime.sleep(600)",
    )
    task_id = start_swarm(swarm, model, agent, allow=["python3"]).submit("a")
    wait_until((swarm.get_workspace_directory("a") / "up").exists)
    swarm.run_cli("cancel", task_id)
    swarm.wait(task_id)
    assert not swarm.list_hop_processes()


def test_cost_limit_suspends_a_running_hop_and_is_rejected_for_an_unpriced_model(swarm, model):
    model.script = lambda turn: (
        "sent"
        if turn.step
        else build_shell_call("pi", "onlyne-swarm send $ONLYNE_SWARM_WORKSPACE again")
    )
    swarm.write_template("free", "pi", model={"model": "unpriced"})
    start_swarm(swarm, model, "pi")
    assert "of $0.50 (cost_usd)" in swarm.run_cli_expecting_error(
        "submit", "--to", "a", "go", "--max-cost", "0.5", "--wait"
    )
    assert [task["state"] for task in swarm.list_tasks()] == ["closed", "pending"]
    assert "--max-tokens" in swarm.run_cli_expecting_error(
        "submit", "--to", "free", "go", "--max-cost", "9", "--wait"
    )


def test_starter_templates_run_with_detected_agent(swarm, model):
    use_agent(swarm, model, "claude")
    swarm.write("Makefile", "test:\n\t@test -e feature.txt && echo the tests pass\n")
    init_output = swarm.run_cli("init").stdout
    assert "The agent is claude." in init_output
    assert "Each request pauses at $50 or 50,000,000 tokens" in init_output
    assert "All work pauses at $200 or 200,000,000 tokens" in init_output
    plans = {
        "# You are planner": [
            build_shell_call("claude", "onlyne-swarm send coder 'add it'"),
            build_shell_call("claude", "onlyne-swarm send reviewer 'check it' --after sent"),
            "planned",
        ],
        "# You are coder": [
            build_write_call("claude", swarm.root / "feature.txt", "x"),
            "CODER-RESULT",
        ],
        "# You are reviewer": [
            build_shell_call("claude", "make test"),
            build_shell_call("claude", "onlyne-swarm complete --verdict approve approved"),
            "finished",
        ],
    }
    model.script = lambda turn: next(plan for role, plan in plans.items() if role in turn.system)[
        turn.step
    ]
    swarm.run_cli("run", "--detach")
    assert (
        swarm.run_cli_json("submit", "--to", "planner", "a feature", "--wait")["last"]["result"]
        == "approved"
    )
    assert "CODER-RESULT" in model.turns[-1].prompt
    assert "the tests pass" in model.turns[-1].results[0]
    swarm.run_cli("doctor")
