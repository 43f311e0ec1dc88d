"""Each real agent against the scripted model server: the recorded usage equals the served usage."""

import json
import time

import pytest

from harness import wait_until
from model_server import ErrorResponse, Reply, ToolCall
from real_agents import (
    AGENT_CONFIGURATORS,
    SUB_AGENT_CALLS,
    build_shell_call,
    use_agent,
    write_home_file,
)

pytestmark = pytest.mark.interop

PRICED_MODEL = "gpt-4o"  # $2.50, $1.25 and $10 for a million input, cached and output tokens


def start_swarm(swarm, model, agent, /, **values):
    use_agent(swarm, model, agent)
    swarm.write_template("a", agent, **values)
    return swarm.start()


def wait_until_reclaimed(swarm, task_id):
    """Return the task's row once its agent has exited, when its usage is final."""
    return wait_until(lambda: swarm.list_tasks("task_id = ? AND reclaimed", task_id), 120)[0]


@pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)
def test_usage_covers_sub_agents_failed_launch_and_resume(swarm, model, agent):
    """pi has no sub-agents. The outage ends the first launch, and the retry resumes its session."""
    shell_call = build_shell_call(agent, "git status")

    def choose_action(turn):
        if "SUBTASK" in turn.prompt and "<subagent_notification>" not in turn.prompt:
            if agent == "gemini":
                return ToolCall("complete_task", {"result": {"response": "found"}})
            return "found"
        if turn.step == 0:
            return SUB_AGENT_CALLS.get(agent, shell_call)
        if turn.step == 1 and agent == "codex":
            targets = [json.loads(turn.results[0])["agent_id"]]
            return ToolCall("wait_agent", {"targets": targets}, "multi_agent_v1")
        return shell_call if turn.step < 3 else "done"

    def script(turn):
        if turn.step == 3 and len(swarm.list_tasks()) == 1:
            return ErrorResponse(500, "down", {"retry-after-ms": "1"})
        return Reply(choose_action(turn), 1000 + len(model.turns), cached_tokens=400)

    model.script = script
    start_swarm(swarm, model, agent)
    wait_until_reclaimed(swarm, swarm.submit("a"))
    first_tokens = model.served_tokens
    swarm.run_cli("resume")
    wait_until_reclaimed(swarm, swarm.list_tasks()[1]["task_id"])
    first, retry = swarm.list_tasks()
    assert (first["fault"], retry["ledger_state"]) == ("outage", "done")
    assert any("SUBTASK" in turn.prompt for turn in model.turns) == (agent in SUB_AGENT_CALLS)
    assert (first["tokens"], retry["tokens"]) == (first_tokens, model.replies[-1].total_tokens)
    assert first["tokens"] + retry["tokens"] == model.served_tokens


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
def test_cancelled_hop_keeps_usage_cost_and_denied_calls(swarm, model, agent):
    """These agents report their totals only when they exit normally."""
    command = f"touch {swarm.base}/home/outside"

    def script(turn):
        if turn.step == 2:
            wait_until(lambda: not swarm.list_tasks("state = 'running'"))
            return ErrorResponse(400, "cancelled")
        return Reply(build_shell_call(agent, command), 1000, cached_tokens=400)

    model.script = script
    task_id = start_swarm(swarm, model, agent, model={"model": PRICED_MODEL}).submit("a")
    wait_until(lambda: len(model.turns) == 3, 120)
    wait_until(lambda: swarm.get_task(task_id)["tokens"] == 2040)
    assert swarm.get_task(task_id)["cost_usd"] == pytest.approx(0.0044)
    swarm.run_cli("cancel", task_id)
    task = wait_until_reclaimed(swarm, task_id)
    assert (task["tokens"], bool(task["cost_usd"])) == (2040, True)
    assert task["cost_estimated"] == (agent != "claude")  # it saves its totals on SIGTERM
    assert [call.partition(" ")[2] for call in task["denied"].splitlines()] == [command]


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode", "pi"])
def test_usage_covers_compaction(swarm, model, agent):
    """The fourth call nearly fills the context, so the agent summarizes it in a further call."""
    context_tokens = {"claude": 990_000, "codex": 255_000}.get(agent, 127_000)

    def script(turn):
        if len(model.turns) > 4:
            return "<summary>done</summary>"
        call = build_shell_call(agent, "seq 1 1500")
        return Reply(call, context_tokens if len(model.turns) == 4 else 100)

    model.script = script
    use_agent(swarm, model, agent)
    if agent == "pi":
        settings = {"defaultProvider": "mock", "defaultModel": "small"}
        settings["compaction"] = {"keepRecentTokens": 500}
        write_home_file(swarm, ".pi/agent/settings.json", settings)
    if agent == "opencode":
        model_limits = {"small": {"limit": {"context": 128_000, "output": 4000}}}
        config = {"provider": {"mock": {"models": model_limits}}}
        write_home_file(swarm, ".config/opencode/config.json", config)
    swarm.write_template("a", agent, allow=["seq"])
    task = wait_until_reclaimed(swarm, swarm.start().submit("a"))
    assert len(model.turns) > 5
    assert task["tokens"] == model.served_tokens


def test_usage_covers_model_routing_of_gemini(swarm, model):
    """With `auto`, an internal call chooses the model. Its session file omits that call."""
    routing = {"complexity_reasoning": "easy", "complexity_score": 1}
    routing |= {"reasoning": "easy", "model_choice": "flash"}
    model.script = lambda turn: "done" if turn.tools else json.dumps(routing)
    start_swarm(swarm, model, "gemini", model={"model": "auto"})
    task = wait_until_reclaimed(swarm, swarm.submit("a"))
    assert [bool(turn.tools) for turn in model.turns] == [False, True]
    assert (task["tokens"], task["cost_estimated"]) == (model.served_tokens, 1)


@pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)
def test_truncated_answer_fails_only_its_task(swarm, model, agent):
    model.script = lambda turn: Reply("The plan is, first", is_truncated=True)
    task = wait_until_reclaimed(swarm, start_swarm(swarm, model, agent).submit("a"))
    assert (task["state"], task["fault"]) == ("failed", "")
    assert "output" in task["reason"]
    assert task["tokens"] == model.served_tokens


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_subscription_window_is_read_from_agent(swarm, model, agent):
    reset_at = int(time.time()) + 7200
    prefix, fields = {
        "claude": (
            "anthropic-ratelimit-unified-",
            {"status": "allowed", "5h-utilization": 0.85, "5h-reset": reset_at},
        ),
        "codex": (
            "x-codex-primary-",
            {"used-percent": 85, "window-minutes": 300, "reset-at": reset_at},
        ),
    }[agent]
    headers = {prefix + name: str(value) for name, value in fields.items()}
    model.script = lambda turn: Reply("done", headers=headers)
    use_agent(swarm, model, agent)
    if agent == "claude":  # a fake subscription; the proxy keeps its other requests on loopback
        swarm.env["CLAUDE_CODE_OAUTH_TOKEN"] = swarm.env.pop("ANTHROPIC_API_KEY")
        swarm.env |= {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"}
    swarm.write_template("a", agent, limits={"quota_percent": 80})
    swarm.start().submit("a")
    [hold] = wait_until(lambda: swarm.call("status")["holds"], 120)
    assert (hold["kind"], hold["until"]) == ("quota", pytest.approx(reset_at, abs=5))


@pytest.mark.parametrize("agent", AGENT_CONFIGURATORS)
def test_empty_balance_holds_agent_until_resume(swarm, model, agent):
    message = "You exceeded your current quota, please check your plan and billing details."
    openai_error = {"message": message, "type": "insufficient_quota", "code": "insufficient_quota"}
    model.script = lambda turn: {
        "claude": ErrorResponse(400, "Your credit balance is too low to access the API."),
        "gemini": ErrorResponse(402, "Payment required"),
    }.get(agent, ErrorResponse(429, "", {"retry-after-ms": "1"}, body={"error": openai_error}))
    start_swarm(swarm, model, agent).submit("a")
    [hold] = wait_until(lambda: swarm.call("status")["holds"], 120)
    assert (hold["kind"], hold["until"]) == ("billing", None)
