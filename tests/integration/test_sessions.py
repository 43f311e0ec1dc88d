"""Limits, resumed sessions, notes and fallbacks, with each real agent and a scripted model."""

import os
import signal
import threading
import time

import pytest

from harness import build_shell_argv, wait_until
from model_server import INPUT_TOKENS, OUTPUT_TOKENS, ErrorResponse, Reply
from real_agents import build_shell_call, build_write_call, use_agent

pytestmark = pytest.mark.interop
AGENTS = ["claude", "codex", "gemini", "opencode", "pi"]
CALL_TOKENS = INPUT_TOKENS + OUTPUT_TOKENS


class Script:
    """Answers the agent's own requests with `reply`, and records them. Others get a plain text."""

    def __init__(self, model, reply):
        self.turns = []
        self.request_count = 0
        self._reply = reply
        model.script = self

    def __call__(self, turn):
        self.request_count += 1
        if not turn.tools:  # a title or a summary
            return "text"
        self.turns.append(turn)
        return self._reply(turn)


def start_agent(swarm, model, agent, **values):
    use_agent(swarm, model, agent)
    swarm.write_template("a", agent, allow=["echo"], **values)
    return swarm.start()


@pytest.mark.parametrize("agent", AGENTS)
def test_limit_is_passed_by_one_call_and_the_session_resumes(swarm, model, agent):
    is_resumed = threading.Event()

    def reply(turn):
        if is_resumed.is_set():
            return "finished"
        return build_shell_call(agent, f"echo step-{turn.step}")

    script = Script(model, reply)
    limit = int(2.5 * CALL_TOKENS)
    task_id = start_agent(swarm, model, agent).submit("a", "the request", max_tokens=limit)
    swarm.run_cli("wait", task_id, status=1)
    assert swarm.get_task(task_id)["state"] == "pending"
    assert limit <= script.request_count * CALL_TOKENS < limit + CALL_TOKENS

    is_resumed.set()
    swarm.run_cli("resume", task_id, "--max-tokens", "100000")
    swarm.run_cli("wait", task_id)
    assert "the request" in script.turns[-1].prompt
    assert "step-0" in script.turns[-1].results[0]
    assert swarm.get_task(task_id)["tokens"] == script.request_count * CALL_TOKENS


@pytest.mark.parametrize("agent", AGENTS)
def test_limited_hop_makes_no_model_call_until_a_scheduler_is_back(swarm, model, agent):
    is_killed = threading.Event()

    def reply(turn):
        is_killed.wait(60)
        return build_shell_call(agent, f"echo step-{turn.step}")

    script = Script(model, reply)
    task_id = start_agent(swarm, model, agent).submit("a", max_tokens=1)
    wait_until(lambda: script.turns)
    swarm.kill()
    is_killed.set()
    wait_until((swarm.get_hop_directory(task_id) / "checkpoint.wait").exists)
    swarm.start().run_cli("wait", task_id, status=1)
    assert (swarm.get_task(task_id)["state"], len(script.turns)) == ("pending", 1)


def test_concurrent_hops_of_two_agents_pass_a_shared_limit_by_one_call_each(swarm, model):
    agents = ["claude", "codex"]
    barrier = threading.Barrier(len(agents), timeout=60)

    def reply(turn):
        if not turn.step:
            barrier.wait()
        agent = "claude" if "Bash" in turn.tools else "codex"
        return build_shell_call(agent, f"echo step-{turn.step}")

    script = Script(model, reply)
    for agent in agents:
        use_agent(swarm, model, agent)
        swarm.write_template(agent, agent, allow=["echo"])
    sends = [f"onlyne-swarm send {agent} go" for agent in agents]
    swarm.write_template("sender", build_shell_argv(*sends))
    limit = int(5.5 * CALL_TOKENS)
    task_id = swarm.start().submit("sender", max_tokens=limit)
    swarm.run_cli("wait", task_id, status=1)
    wait_until(lambda: len(swarm.list_tasks("state = 'pending'")) == len(agents))
    assert limit <= script.request_count * CALL_TOKENS < limit + len(agents) * CALL_TOKENS


@pytest.mark.parametrize("agent", AGENTS)
def test_run_alone_continues_the_conversation_and_files_after_a_reboot(swarm, model, agent):
    is_rebooted = threading.Event()

    def reply(turn):
        if not turn.step:
            return build_write_call(agent, "new.txt", "kept")
        is_rebooted.wait(60)
        return "finished"

    script = Script(model, reply)
    swarm.commit_files({"a.txt": "a\n"})
    start_agent(swarm, model, agent, sandbox={"verify": ["test", "-e", "a.txt"]})
    task_id = swarm.submit("a", "the request")
    wait_until(lambda: len(script.turns) == 2)
    processes = swarm.list_processes()
    swarm.kill()
    for process in processes:
        if process.is_running():
            os.kill(process.pid, signal.SIGKILL)
    is_rebooted.set()
    swarm.start().run_cli("wait", task_id)
    assert [task["task_id"] for task in swarm.list_tasks()] == [task_id]
    assert script.turns[2].step == 1
    assert "new.txt" in swarm.run_cli("diff", task_id).stdout


def test_lost_session_starts_once_from_scratch_and_says_so(swarm, model):
    def reply(turn):
        if "blue" in turn.prompt:
            return "finished"
        return build_shell_call("claude", "onlyne-swarm ask 'Which colour?'")

    script = Script(model, reply)
    task_id = start_agent(swarm, model, "claude").submit("a", "the request")
    swarm.run_cli("wait", task_id, status=1)
    for path in list((swarm.base / "home/.claude/projects").rglob("*.jsonl")):
        path.unlink()
    swarm.run_cli("answer", task_id, "blue")
    swarm.run_cli("wait", task_id)
    assert (script.turns[-1].step, "the request" in script.turns[-1].prompt) == (0, True)
    assert "scratch" in swarm.run_cli("report", task_id).stdout


@pytest.mark.parametrize("agent", ["codex", "opencode"])
def test_note_reaches_an_agent_that_is_waiting_for_its_model(swarm, model, agent):
    def reply(turn):
        if "use tabs" in str(turn.body):
            return "noted"
        if turn.step == 1:
            wait_until(lambda: swarm.read_lines("told"))
        return build_shell_call(agent, f"echo step-{turn.step}")

    script = Script(model, reply)
    task_id = start_agent(swarm, model, agent).submit("a")
    wait_until(lambda: len(script.turns) == 2)
    swarm.run_cli("tell", task_id, "use tabs")
    swarm.write("told", "yes")
    swarm.run_cli("wait", task_id)
    assert "step-0" in script.turns[-1].results[0]
    assert swarm.get_task(task_id)["out_head"] == "noted"


def test_family_goes_from_claude_to_codex_at_a_usage_limit(swarm, model):
    def reply(turn):
        if "exec_command" in turn.tools:
            return "finished" if turn.step else build_write_call("codex", "second.txt", "b")
        if not turn.step:
            return build_write_call("claude", "first.txt", "a")
        headers = {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": str(int(time.time()) + 7200),
        }
        return ErrorResponse(429, "usage limit reached", headers)

    script = Script(model, reply)
    swarm.commit_files({"a.txt": "a\n"})
    use_agent(swarm, model, "codex")
    sandbox = {"verify": ["test", "-e", "a.txt"]}
    start_agent(swarm, model, "claude", sandbox=sandbox, fallback=[{"agent": "codex"}])
    task_id = swarm.submit("a", "the request")
    swarm.run_cli("wait", task_id)
    outcomes = [(task["agent"], task["ledger_state"]) for task in swarm.list_tasks()]
    assert outcomes == [("claude", "failed"), ("codex", "done")]
    assert "first.txt" in script.turns[-1].prompt
    assert all(
        name in swarm.run_cli("diff", task_id).stdout for name in ("first.txt", "second.txt")
    )
    assert "codex" in swarm.run_cli("report", task_id).stdout


@pytest.mark.parametrize(
    ("limits", "window"),
    [
        ({"quota_percent": 80}, {"status": "allowed", "5h-utilization": "0.85"}),
        ({}, {"status": "rejected", "overage-status": "allowed", "5h-utilization": "1.0"}),
    ],
)
def test_subscription_threshold_and_overage_hold_claude_until_the_reset(
    swarm, model, limits, window
):
    reset_at = int(time.time()) + 7200
    window |= {"representative-claim": "five_hour", "reset": reset_at, "5h-reset": reset_at}
    headers = {f"anthropic-ratelimit-unified-{name}": str(value) for name, value in window.items()}
    Script(model, lambda turn: Reply(build_shell_call("claude", "echo x"), headers=headers))
    use_agent(swarm, model, "claude")
    swarm.env["CLAUDE_CODE_OAUTH_TOKEN"] = swarm.env.pop("ANTHROPIC_API_KEY")
    swarm.env |= {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"}
    swarm.write_template("a", "claude", allow=["echo"], limits=limits)
    task_id = swarm.start().submit("a")
    wait_until(lambda: swarm.get_task(task_id).get("wait_reason") == "hold")
    [hold] = swarm.call("status")["holds"]
    assert hold["until"] == pytest.approx(reset_at, abs=5)
