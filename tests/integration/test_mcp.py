"""`onlyne-swarm mcp`, through the official client."""

import anyio
import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv
from mcp_client import connect_mcp


@pytest.mark.slow
def test_supervisor_tools_start_scheduler_and_control_tasks(swarm):
    swarm.write_template("quick", ["cat"])
    swarm.write_template("slow", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))

    async def run_client():
        async with connect_mcp(swarm) as client:
            assert list(client.tools) == [
                "swarm_submit",
                "swarm_spawn",
                *("swarm_poll", "swarm_submit_backlog", "swarm_resume", "swarm_retry"),
                *("swarm_wait", "swarm_answer", "swarm_kill", "swarm_tell", "swarm_inbox"),
                *("swarm_logs", "swarm_diff", "swarm_merge", "swarm_report", "swarm_doctor"),
            ]
            hints = {name: tool.annotations.destructive_hint for name, tool in client.tools.items()}
            assert hints == dict.fromkeys(client.tools, False) | {"swarm_kill": True}
            submit_schema = client.tools["swarm_submit"].input_schema
            assert submit_schema["required"] == ["to", "payload_markdown"]
            overview = await client.call_tool("swarm_poll")
            assert overview["workspaces"] == [".", "quick", "slow"]

            quick_task = await client.call_tool("swarm_submit", to="quick", payload_markdown="汉字")
            verdict = await client.call_tool("swarm_wait", **quick_task)
            assert verdict["last"]["result"] == "汉字"
            detail = await client.call_tool("swarm_poll", **quick_task)
            assert detail["payload"] == "汉字"

            slow_task = await client.call_tool(
                "swarm_submit", to="slow", payload_markdown="x", max_hops=5
            )
            verdict = await client.call_tool("swarm_wait", timeout_s=0, **slow_task)
            assert not verdict["ended"]
            kill_result = await client.call_tool("swarm_kill", **slow_task)
            assert kill_result == {"cancelled": [slow_task["task_id"]]}
            await client.call_tool("swarm_wait", **slow_task)
            overview = await client.call_tool("swarm_poll")
            assert [task["outcome"] for task in overview["tasks"]] == ["cancelled", "done"]

            assert "Cancelled." in await client.call_tool("swarm_report")
            findings = await client.call_tool("swarm_doctor")
            assert findings[0]["level"] == "ok"

    anyio.run(run_client)
    assert swarm.call("ping")["pong"]  # the scheduler outlives the client


@pytest.mark.slow
def test_supervisor_takes_a_task_from_its_question_to_the_merge(swarm):
    script = build_shell_argv(
        'prompt=$(cat); echo "working"',
        'case "$prompt" in *"use oil"*) seq 20000 >painted; exit;; *magenta*) exit 1;; esac',
        "onlyne-swarm tell . 'a message'; onlyne-swarm ask 'Which colour?'",
    )
    swarm.write_template("coder", script, sandbox={"verify": ["true"]})
    swarm.commit_files({"README": "x\n"})
    swarm.start()

    async def run_client():
        async with connect_mcp(swarm) as client:
            task = await client.call_tool("swarm_submit", to="coder", payload_markdown="paint")
            verdict = await client.call_tool("swarm_wait", **task)
            assert "Which colour?" in verdict["needs_person"][0]
            overview = await client.call_tool("swarm_poll")
            assert overview["questions"][0]["task_id"] == task["task_id"]
            inbox = await client.call_tool("swarm_inbox")
            assert inbox["messages"][0]["text"] == "a message"
            note = await client.call_tool("swarm_tell", text="be quick", **task)
            assert note["notified"] == [task["task_id"]]

            await client.call_tool("swarm_answer", text="magenta", **task)
            verdict = await client.call_tool("swarm_wait", **task)
            assert verdict["outcomes"] == {"failed": 1}
            assert "working" in (await client.call_tool("swarm_logs", **task))["stdout"]
            assert "passed the gate" in await client.call_tool_expecting_error(
                "swarm_merge", **task
            )

            swarm.call("pause")
            await client.call_tool("swarm_retry", text="use oil", **task)
            await client.call_tool("swarm_resume")
            assert (await client.call_tool("swarm_wait", **task))["all_done"]
            assert (await client.call_tool("swarm_diff", **task)).endswith("pass offset 40000]")
            assert (await client.call_tool("swarm_diff", offset=120_000, **task)).endswith(
                "+20000\n"
            )
            assert (await client.call_tool("swarm_merge", **task))["commits"] == 1

    anyio.run(run_client)
    assert swarm.run_git("ls-files").split() == ["README", "painted"]


@pytest.mark.slow
def test_supervisor_submits_a_backlog_and_merges_it(swarm):
    swarm.write_template("coder", build_shell_argv('touch "$(cat)"'), sandbox={"verify": ["true"]})
    swarm.commit_files({"README": "x\n"})
    arguments = {"to": "coder", "backlog": "- [ ] one\n- [x] old\n- [ ] two\n", "parallel": 1}

    async def run_client():
        async with connect_mcp(swarm) as client:
            task_id = (await client.call_tool("swarm_submit_backlog", **arguments))["task_id"]
            verdict = await client.call_tool("swarm_wait", task_id=task_id)
            assert [item["state"] for item in verdict["items"]] == ["integrated"] * 2
            assert "2 requests" in await client.call_tool("swarm_report", task_id=task_id)
            assert (await client.call_tool("swarm_merge", task_id=task_id))["commits"] == 2
            repeated = await client.call_tool("swarm_submit_backlog", **arguments)
            assert repeated["task_id"] == task_id
            assert "no open item" in await client.call_tool_expecting_error(
                "swarm_submit_backlog", to="coder", backlog="text"
            )

    anyio.run(run_client)
    assert swarm.run_git("ls-files").split() == ["README", "one", "two"]


def test_invalid_tool_argument_returns_error_with_suggestion(swarm):
    swarm.write_template("slow", ["true"])

    async def run_client():
        async with connect_mcp(swarm) as client:
            error = await client.call_tool_expecting_error("swarm_wait", task_id="a", timeout=1)
            assert "unknown argument timeout; did you mean timeout_s?" in error
            error = await client.call_tool_expecting_error(
                "swarm_submit", to="slo", payload_markdown=""
            )
            assert "did you mean slow?" in error

    anyio.run(run_client)


@pytest.mark.slow
def test_hop_tools_act_on_current_task_and_spool_without_scheduler(swarm):
    swarm.write_template("a", build_shell_argv(RECORD_START, WAIT_AT_BARRIER))
    swarm.write_template("b", ["cat"])
    task_id = swarm.start().submit("a")
    swarm.wait_for_starts(1)

    async def run_client():
        async with connect_mcp(swarm, ONLYNE_SWARM_TASK=task_id) as client:
            hand_off_tools = ["swarm_send", "swarm_complete", "swarm_quit", "swarm_ask"]
            assert list(client.tools)[:4] == hand_off_tools
            error = await client.call_tool_expecting_error("swarm_quit", task_id=task_id)
            assert "unknown argument task_id" in error

            child = await client.call_tool("swarm_send", to="b", text="one")
            detail = await client.call_tool("swarm_status")
            assert detail["sent"][0]["task_id"] == child["task_id"]

            goal = await client.call_tool("swarm_board_goal", text="goal text")
            await client.call_tool("swarm_board_stake", text="hypothesis", **goal)
            board = await client.call_tool("swarm_board")
            assert board["stakes"][0]["by"] == task_id

            swarm.kill()
            join = await client.call_tool("swarm_send", to="b", text="two", after=["sent"])
            assert join["spooled"]
            await client.call_tool("swarm_complete", text="by tool")

    anyio.run(run_client)
    swarm.start().release_barrier()
    assert swarm.wait(task_id)["outcomes"] == {"done": 3}
    assert swarm.get_task(task_id)["result"] == "by tool"


@pytest.mark.slow
def test_spawn_tool_applies_hive_defaults_and_rejects_cli_only_fields(swarm, model):
    swarm.write_template(".", name="root")
    swarm.write("notes.md", "the notes")
    spec = {"model": "m", "user_prompt": "hi", "context_files": ["notes.md"]}

    async def run_client():
        async with connect_mcp(swarm, HIVE_API_KEY="k", HIVE_API_BASE=model.url) as client:
            assert len(client.tools["swarm_spawn"].input_schema["properties"]) == 15
            job = await client.call_tool("swarm_spawn", **spec, timeout_s=30)
            assert job["spec_defaults"] == {
                "context_budget_tokens": 200000,
                "timeout_s": 30,
            }
            await client.call_tool("swarm_wait", job_id=job["job_id"])
            detail = await client.call_tool("swarm_poll", job_id=job["job_id"])
            assert detail["result"] == "ok"
            assert detail["job_result"]["ok"] is True

            for field in ("command", "commands", "orchestrate", "workdir"):
                error = await client.call_tool_expecting_error(
                    "swarm_spawn", **spec, **{field: "x"}
                )
                assert field in error
                assert "submit --spec" in error

    anyio.run(run_client)
    assert "the notes" in model.turns[0].prompt
    assert "reasoning_effort" not in model.turns[0].body
