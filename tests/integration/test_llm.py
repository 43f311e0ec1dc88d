"""The agent `llm`, against a scripted fake of the model API."""

import json
import os
import ssl
import struct
import subprocess
import sys
import threading

import pytest

from harness import FIXTURES, PROJECT, build_shell_argv, wait_until
from model_server import ErrorResponse, ModelServer, Reply, ToolCall
from swarm_agent_llm import ApiError, post_json

API_KEY = "hive-key-12345678"
MODEL_SPEC = {"model": "deepseek-flash", "user_prompt": "总结这份文档"}
READER_SPEC = MODEL_SPEC | {"tools": ["read_file"]}
ORCHESTRATOR_SPEC = MODEL_SPEC | {"orchestrate": True}
FAKE_MD_CG_COMMAND = [sys.executable, str(FIXTURES / "fake_md_cg_server.py")]
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 3, 2) + b"\0" * 9


@pytest.fixture
def llm_swarm(swarm, model):
    """A swarm whose environment selects the fake model server."""
    swarm.env |= {"HIVE_API_KEY": API_KEY, "HIVE_API_BASE": model.url}
    return swarm


def build_script(*responses):
    """Return a model script that gives `responses` in order, and then repeats the last one."""
    return lambda turn: responses[min(turn.step, len(responses) - 1)]


def build_orchestrator_script(calls):
    """Return a model script in which an orchestrator makes `calls`, and any other turn ends."""
    return lambda turn: calls if "spawn_subtask" in turn.tools and turn.step == 0 else "done"


def call_read_file(swarm, model, *argument_objects):
    """Run a job in the workdir `allowed`, and return the result of each `read_file` call."""
    calls = [ToolCall("read_file", arguments) for arguments in argument_objects]
    model.script = build_script(calls, "done")
    assert swarm.run_job(READER_SPEC | {"workdir": "allowed"})["ok"]
    return [json.loads(result) for result in model.turns[-1].results]


# Requests and results


def test_request_has_context_files_and_options_and_result_has_hive_fields(llm_swarm, model):
    llm_swarm.write("README.md", "\ufeffone\r\ntwo")
    llm_swarm.write("a.png", PNG)
    options = {
        "reasoning_effort": "low",
        "thinking": {"type": "enabled"},
        "max_tokens": 9,
        "temperature": 0,
    }
    context = {"system_prompt": "be brief", "context_files": ["README.md", "a.png"]}
    result = llm_swarm.start().run_job(MODEL_SPEC | options | context)

    [turn] = model.turns
    assert turn.prompt.startswith('<context path="README.md">\none\ntwo\n</context>')
    assert turn.body["messages"][1]["content"][1]["image_url"]["url"].startswith("data:image/png")
    assert (turn.system, turn.tools) == ("be brief", [])
    assert options.items() <= turn.body.items()
    expected_fields = {
        "ok": True,
        "status": "done",
        "model": "deepseek-flash",
        "content": "ok",
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
        "tool_trace": [],
        "tool_rounds": 0,
    }
    assert expected_fields.items() <= result.items()
    assert result["duration_s"] > 0
    assert llm_swarm.get_task(result["task_id"])["tokens"] == 120


@pytest.mark.parametrize("content", ["文".encode("utf-16"), "文".encode("gbk"), b"%PDF\0"])
def test_unsupported_context_file_fails_the_job_before_any_request(llm_swarm, model, content):
    llm_swarm.write("notes", content)
    result = llm_swarm.start().run_job(MODEL_SPEC | {"context_files": ["notes"]})
    assert result["error"].startswith("context_files: notes ")
    assert model.turns == []


@pytest.mark.slow
def test_unresponsive_api_ends_the_job_at_its_timeout(llm_swarm, model):
    released = threading.Event()

    def respond_after_release(turn):
        released.wait(60)
        return "late"

    model.script = respond_after_release
    assert llm_swarm.start().run_job(MODEL_SPEC | {"timeout_s": 5})["status"] == "timeout"
    assert not llm_swarm.list_hop_processes()
    released.set()


@pytest.mark.slow
def test_job_hands_off_at_its_context_budget_and_retry_continues_it(llm_swarm, model):
    llm_swarm.write("large", "the first finding " + "x" * 8000)
    read_call = ToolCall("read_file", {"path": "large"})
    model.script = lambda turn: "finished" if "the first finding" in turn.prompt else read_call
    result = llm_swarm.start().run_job(READER_SPEC | {"context_budget_tokens": 1000})
    expected_fields = {
        "ok": True,
        "status": "done",
        "completed": False,
        "need_continue": True,
        "handoff_ready": True,
        "tool_rounds": 1,
    }
    assert expected_fields.items() <= result.items()
    expected_handoff = {"reason": "context_budget", "budget_tokens": 1000, "auto_continue": False}
    assert expected_handoff.items() <= result["handoff"].items()
    assert len(llm_swarm.list_tasks()) == 1

    task_id = result["task_id"]
    assert "retry" in llm_swarm.run_cli("wait", task_id, status=1).stdout
    llm_swarm.run_cli("prune", "--older-than", "0s")
    llm_swarm.run_cli("retry", task_id)
    assert llm_swarm.wait(task_id)["last"]["result"] == "finished"


def test_strict_context_budget_fails_the_job(llm_swarm, model):
    llm_swarm.write("large", "x" * 8000)
    model.script = build_script(ToolCall("read_file", {"path": "large"}))
    spec = READER_SPEC | {"context_budget_tokens": 1000, "context_strict": True}
    result = llm_swarm.start().run_job(spec)
    assert result["status"] == "error"
    assert "context_budget_tokens (1,000)" in result["error"]


@pytest.mark.parametrize(
    "error",
    [
        {"code": "context_length_exceeded", "message": "Too many tokens."},
        {"code": "1261", "message": "Prompt 超长"},
    ],
)
@pytest.mark.slow
def test_context_overflow_hands_off_unless_the_prompt_alone_causes_it(llm_swarm, model, error):
    overflow = ErrorResponse(400, "", body={"error": error})
    model.script = build_script(ToolCall("read_file", {"path": "."}), overflow)
    result = llm_swarm.start().run_job(READER_SPEC)
    assert (result["need_continue"], result["handoff"]["reason"]) == (True, "context_window")
    assert result["handoff"]["card"][0].startswith("read_file")

    model.script = build_script(overflow)
    assert "the prompt exceeds the context window" in llm_swarm.run_job(READER_SPEC)["error"]


@pytest.mark.slow
def test_rejected_parameters_are_adapted_but_an_explicit_effort_is_not(llm_swarm, model):
    def respond(turn):
        if "max_tokens" in turn.body:
            return ErrorResponse(400, "Use 'max_completion_tokens' instead.")
        if turn.body.get("reasoning_effort") != "none":
            return ErrorResponse(400, "Function tools with reasoning_effort are not supported.")
        return "done" if turn.step else ToolCall("read_file", {"path": "."})

    model.script = respond
    assert llm_swarm.start().run_job(READER_SPEC | {"max_tokens": 50})["content"] == "done"
    assert [turn.body.get("max_completion_tokens") for turn in model.turns] == [None, 50, 50, 50]
    result = llm_swarm.run_job(READER_SPEC | {"reasoning_effort": "xhigh"})
    assert "reasoning_effort are not supported" in result["error"]


def test_truncated_answer_fails_the_job_and_keeps_its_text(llm_swarm, model):
    model.script = build_script(Reply("The first half", is_truncated=True))
    result = llm_swarm.start().run_job(MODEL_SPEC | {"max_tokens": 20})
    assert (result["status"], result["content"]) == ("error", "The first half")
    assert "truncated at max_tokens (20)" in result["error"]


# Limits, notes and questions


@pytest.mark.slow
def test_token_limit_stops_the_tool_loop_and_resume_continues_the_conversation(llm_swarm, model):
    goal_calls = [ToolCall("swarm_board_goal", {"text": f"goal {index}"}) for index in range(4)]
    model.script = build_script(*goal_calls, "finished")
    job_id = llm_swarm.start().submit_job(MODEL_SPEC | {"tools": ["board"]}, max_tokens=200)
    assert llm_swarm.call("wait", task_id=job_id)["paused"]
    assert (len(model.turns), llm_swarm.get_task(job_id)["tokens"]) == (2, 240)

    llm_swarm.run_cli("resume", job_id, "--max-tokens", "10000")
    assert llm_swarm.wait(job_id)["last"]["result"] == "finished"
    assert [turn.step for turn in model.turns] == [0, 1, 2, 3, 4]
    assert {turn.prompt for turn in model.turns} == {MODEL_SPEC["user_prompt"]}
    goal_texts = [goal["text"] for goal in llm_swarm.call("board")["goals"]]
    assert len(goal_texts) == len(set(goal_texts)) >= 3  # an interrupted call is not repeated
    assert llm_swarm.get_task(job_id)["tokens"] == 600
    assert llm_swarm.read_job_file(job_id, "result")["usage"]["total_tokens"] == 600


@pytest.mark.slow
def test_job_continues_its_conversation_after_every_process_is_killed(llm_swarm, model):
    has_restarted = threading.Event()

    def respond(turn):
        if not turn.step:
            return ToolCall("read_file", {"path": "."})
        has_restarted.wait(60)
        return "finished"

    model.script = respond
    job_id = llm_swarm.start().submit_job(READER_SPEC)
    wait_until(lambda: len(model.turns) == 2)
    llm_swarm.kill()
    llm_swarm.kill_wrapper(job_id)
    llm_swarm.close()
    has_restarted.set()
    assert llm_swarm.start().wait(job_id)["last"]["result"] == "finished"
    assert [turn.step for turn in model.turns] == [0, 1, 1]


@pytest.mark.slow
def test_corrupt_conversation_restarts_the_job_from_its_prompt(llm_swarm, model):
    model.script = build_script(ToolCall("read_file", {"path": "."}), "finished")
    job_id = llm_swarm.start().submit_job(READER_SPEC, max_tokens=100)
    assert llm_swarm.call("wait", task_id=job_id)["paused"]
    [conversation_path] = llm_swarm.root.glob(".onlyne/sessions/*/conversation.json")
    conversation_path.write_text("[")
    llm_swarm.run_cli("resume", job_id, "--max-tokens", "10000")
    assert llm_swarm.wait(job_id)["last"]["result"] == "finished"
    assert [turn.step for turn in model.turns] == [0, 0, 1]


@pytest.mark.slow
def test_note_and_answer_reach_the_model_in_the_same_conversation(llm_swarm, model):
    long_result = "result " * 100

    def respond(turn):
        if "use tabs" not in turn.prompt:
            [task] = llm_swarm.list_tasks()
            llm_swarm.run_cli("tell", task["task_id"], "use tabs")
            return "an answer that the note supersedes"
        if "8080" not in turn.prompt:
            return ToolCall("swarm_ask", {"text": "Which port?"})
        return ToolCall("swarm_complete", {"text": long_result})

    model.script = respond
    llm_swarm.write_template("thinker", "llm", model={"model": "m"})
    task_id = llm_swarm.start().submit("thinker")
    llm_swarm.run_cli("wait", task_id, status=1)
    llm_swarm.run_cli("answer", task_id, "8080")
    llm_swarm.wait(task_id)
    assert [turn.step for turn in model.turns] == [0, 0, 1]
    assert llm_swarm.get_task(task_id)["result"] == long_result


@pytest.mark.slow
def test_failed_hypothesis_is_broadcast_to_a_running_peer(llm_swarm, model):
    failing_agent = build_shell_argv(
        "onlyne-swarm board stake g1 'a linked list'",
        "for attempt in 1 2 3; do echo $attempt >change; onlyne-swarm complete done; done",
    )
    llm_swarm.write_template(
        "first", failing_agent, sandbox={"verify": ["test", "!", "-e", "change"]}
    )
    llm_swarm.write_template("peer", "llm", model={"model": "m"})
    llm_swarm.commit_files({"README": "text"})

    def respond(turn):
        if not turn.step:
            return ToolCall("swarm_board_stake", {"goal": "g2", "text": "a list too"})
        if len(model.turns) == 2:
            llm_swarm.run_task("first")
        return turn.prompt

    model.script = respond
    llm_swarm.start()
    for text in ("the cache", "the queue"):
        llm_swarm.call("board_goal", text=text)
    assert "Failed approach for g1: a linked list" in llm_swarm.run_task("peer")["result"]


# Tools


def test_tool_loop_survives_invalid_calls_and_forces_a_final_answer(llm_swarm, model):
    llm_swarm.write("a.txt", "text")
    calls = [
        ToolCall("read_file", '{"path": '),
        ToolCall("read_file", "[1]"),
        ToolCall("read_file", {"file": "a.txt"}),
        ToolCall("swarm_send", {"to": ".", "text": "x"}),
        ToolCall("read_file", {"path": "a.txt"}),
    ]
    model.script = lambda turn: calls[turn.step] if turn.tools else "final answer"
    result = llm_swarm.start().run_job(READER_SPEC)
    assert result["content"] == "final answer"
    assert (result["forced_final"], result["tool_rounds"]) == (True, 5)
    assert [entry["ok"] for entry in result["tool_trace"]] == [False, False, False, False, True]
    assert set(result["tool_trace"][0]) == {"round", "tool", "args", "ok", "brief", "result"}
    assert result["usage"]["total_tokens"] == 6 * 120
    assert len(llm_swarm.list_tasks()) == 1


def test_deeply_nested_arguments_fail_only_their_call(llm_swarm, model):
    nested_call = ToolCall("read_file", '{"path": ' + "[" * 300 + "]" * 300 + "}")
    model.script = build_script(nested_call, "final answer")
    result = llm_swarm.start().run_job(READER_SPEC)
    assert (result["status"], result["content"]) == ("done", "final answer")
    [entry] = result["tool_trace"]
    assert entry["ok"] is False
    assert "100 levels" in entry["result"]


def test_read_file_pages_text_and_describes_other_files(llm_swarm, model):
    files = {
        "text": "".join(f"行{number}\n" for number in range(1, 10)),
        "image.png": PNG,
        "binary": b"a\0",
        "latin1": b"\xe9",
    }
    for name, content in files.items():
        llm_swarm.write(f"allowed/{name}", content)
    (llm_swarm.root / "allowed/z").mkdir()
    page, truncated_page, directory, image, binary, latin1 = call_read_file(
        llm_swarm.start(),
        model,
        {"path": "text", "offset": 3, "limit": 2},
        {"path": "text", "max_chars": 1},
        {"path": "."},
        {"path": "image.png"},
        {"path": "binary"},
        {"path": "latin1"},
    )
    assert (page["content"], page["next_offset"], page["lines"]) == ("行3\n行4\n", 5, 9)
    assert (truncated_page["content"], truncated_page["truncated"]) == ("行", True)
    assert directory["entries"][:2] == ["z/", "binary"]
    assert (image["kind"], image["width"], image["content"]) == ("image/png", 3, None)
    assert (binary["kind"], binary["bytes"], binary["content"]) == ("binary", 2, None)
    assert "UTF-8" in latin1["note"]


@pytest.mark.slow
def test_read_file_rejects_special_files_and_paths_outside_workdir(llm_swarm, model):
    outside_path = llm_swarm.write("allowed-not/secret", "private")
    (llm_swarm.root / "allowed").mkdir()
    (llm_swarm.root / "allowed/link").symlink_to(outside_path)
    os.mkfifo(llm_swarm.root / "allowed/fifo")
    results = call_read_file(
        llm_swarm.start(),
        model,
        {"path": "fifo"},
        {"path": "link"},
        {"path": "../allowed-not/secret"},
    )
    assert [result["ok"] for result in results] == [False, False, False]


def test_model_receives_no_part_of_any_workspace_secret(llm_swarm, model):
    secret = "correct horse battery"
    secret_path = llm_swarm.write("token", secret)
    llm_swarm.write_template("other", ["cat"], env={"OTHER": {"file": str(secret_path)}})
    calls = [ToolCall("read_file", {"path": "token", "max_chars": size}) for size in (12, 99)]
    model.script = build_script(calls, "done")
    assert llm_swarm.start().run_job(READER_SPEC | {"context_files": ["token"]})["ok"]
    request_text = json.dumps(model.turns[-1].body)
    assert "correct" not in request_text
    assert request_text.count("[secret]") == 3


def test_read_roots_variable_replaces_workdir(llm_swarm, model):
    llm_swarm.write("allowed/text", "public")
    outside_path = llm_swarm.write("other/secret", "private")
    llm_swarm.start(env={"HIVE_READ_ROOTS": str(outside_path.parent)})
    workdir_result, outside_result = call_read_file(
        llm_swarm, model, {"path": "text"}, {"path": "../other/secret"}
    )
    assert workdir_result["ok"] is False
    assert outside_result["content"] == "private"


@pytest.mark.slow
def test_llm_template_sends_tasks_and_calls_only_allowed_mcp_tools(llm_swarm, model):
    server = {
        "command": [sys.executable, str(FIXTURES / "fake_memory_server.py")],
        "tools": ["recall"],
    }
    llm_swarm.write_template(
        "thinker",
        "llm",
        role="You think.",
        model={"model": "m"},
        mcp={"lingshu_cg": server},
        spec={"mdcg_root": "/graph"},
    )
    llm_swarm.write_template("next", ["cat"])
    model.script = build_script(
        ToolCall("lingshu_cg_recall", {"query": "q"}),
        ToolCall("lingshu_cg_forget", {}),
        ToolCall("swarm_board_goal", {"text": "remember this"}),
        ToolCall("swarm_send", {"to": "next", "text": "child task"}),
        ToolCall("swarm_complete", {"text": "final result"}),
    )
    task = llm_swarm.start().run_task("thinker", "go", max_tokens=10**6)
    assert (task["result"], task["tokens"]) == ("final result", 600)
    assert task["sent"][0]["out_head"] == "child task"
    assert "You think." in model.turns[0].system
    recall_result, forget_result, *_ = map(json.loads, model.turns[-1].results)
    assert recall_result["content"] == "q in /graph, key None"
    assert forget_result["ok"] is False
    assert llm_swarm.call("board")["goals"][0]["text"] == "remember this"


@pytest.mark.slow
def test_mcp_tool_has_limited_arguments_and_a_timeout_and_reports_a_crash(llm_swarm, model):
    allowed_operations = ["write", "hang", "crash"]
    server = {
        "command": FAKE_MD_CG_COMMAND,
        "tools": ["cg"],
        "arguments": {"cg": {"op": allowed_operations}},
        "timeout_s": 1,
    }
    llm_swarm.env["MDCG_TOKEN"] = "token-12345678"
    env = {"MDCG_ROOT": "/graph", "MDCG_TOKEN": {"env": "MDCG_TOKEN"}}
    llm_swarm.write_template(".", mcp={"lingshu_cg": server}, env=env)
    arguments = [{"op": "delete"}, {}, {"op": "hang"}, {"op": "write"}, {"op": "crash"}]
    model.script = build_script([ToolCall("lingshu_cg", fields) for fields in arguments], "done")
    assert llm_swarm.start().run_job(MODEL_SPEC | {"tools": ["lingshu_cg"]})["ok"]
    schema = model.turns[0].body["tools"][0]["function"]["parameters"]
    assert (schema["properties"]["op"]["enum"], schema["required"]) == (allowed_operations, ["op"])
    denied, omitted, hung, written, crashed = map(json.loads, model.turns[-1].results)
    assert denied["error"].endswith('not "delete"')
    assert omitted["error"].endswith("not omitted")
    assert "timeout_s of 1 s" in hung["error"]
    assert written["content"] == "ran write"
    assert "the graph is corrupt" in crashed["error"]


@pytest.mark.parametrize(
    ("command", "expected_cause"),
    [
        (FAKE_MD_CG_COMMAND, "MDCG_ROOT is not set"),
        (["no-such-server"], "No such file or directory"),
    ],
)
@pytest.mark.slow
def test_mcp_server_that_does_not_start_fails_the_job_with_the_cause(
    llm_swarm, command, expected_cause
):
    llm_swarm.write_template(".", mcp={"memory": {"command": command, "tools": ["recall"]}})
    error = llm_swarm.start().run_job(MODEL_SPEC | {"tools": ["memory"]})["error"]
    assert expected_cause in error
    assert "TaskGroup" not in error


def test_agent_imports_no_scheduler_or_optional_tool_at_start():
    code = "import sys, swarm_agent_llm; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=PROJECT, capture_output=True, text=True, check=True
    )
    loaded_modules = set(process.stdout.split())
    assert "urllib.request" in loaded_modules
    assert not loaded_modules & {"swarm_scheduler", "swarm_tools", "swarm_config", "swarm_task"}
    assert not loaded_modules & {"gevent", "mcp", "ddgs", "truststore"}


# API errors


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [("", "returned no content"), (ErrorResponse(400, f"bad {API_KEY}"), "bad [secret]")],
)
@pytest.mark.slow
def test_empty_or_rejected_response_fails_the_job_and_keeps_the_trace(
    llm_swarm, model, response, expected_error
):
    model.script = build_script(ToolCall("read_file", {"path": "."}), response)
    result = llm_swarm.start().run_job(READER_SPEC)
    assert (result["status"], result["ok"], len(result["tool_trace"])) == ("error", False, 1)
    assert expected_error in result["error"]
    assert len(llm_swarm.list_tasks()) == 1


FILTERED_CHOICE = {"message": {"content": [{"text": "ha"}]}, "finish_reason": "content_filter"}


@pytest.mark.parametrize(
    ("status", "body", "expected_error"),
    [
        (422, {"detail": "Unexpected fields"}, "Unexpected fields"),
        (404, {"error": "no such model"}, "no such model"),
        (403, {"error": {"message": "no access to model x"}}, "no access to model x"),
        (403, {"error": {"message": "Request blocked: injection"}}, "Request blocked"),
        (429, {"error": {"message": "Request too large for m on TPM"}}, "too large"),
        (200, {"choices": [FILTERED_CHOICE]}, "finish_reason: content_filter"),
    ],
)
def test_request_error_fails_one_job_with_the_api_message(
    llm_swarm, model, status, body, expected_error
):
    model.script = build_script(ErrorResponse(status, "", body=body))
    assert expected_error in llm_swarm.start().run_job(MODEL_SPEC)["error"]
    assert not llm_swarm.call("status")["holds"]
    assert len(model.turns) == 1


@pytest.mark.slow
def test_outage_inside_a_200_is_retried_and_its_tokens_are_counted(llm_swarm, model):
    aborted = {
        "choices": [{"message": {"content": "par"}, "finish_reason": "network_error"}],
        "usage": {"prompt_tokens": 7, "completion_tokens": 1},
    }
    responses = iter(
        [
            ErrorResponse(200, "", body={"error": {"code": 502, "message": "upstream failed"}}),
            ErrorResponse(200, "", body=aborted),
            "recovered",
        ]
    )
    model.script = lambda turn: next(responses)
    result = llm_swarm.start().run_job(MODEL_SPEC)
    assert result["content"] == "recovered"
    assert llm_swarm.get_task(result["task_id"])["tokens"] == 128


@pytest.mark.slow
def test_retry_after_a_hold_continues_the_conversation(llm_swarm, model):
    read_call = ToolCall("read_file", {"path": "."})
    model.script = build_script(read_call, ErrorResponse(429, "slow down", {"retry-after": "900"}))
    job_id = llm_swarm.start().submit_job(READER_SPEC)
    wait_until(lambda: llm_swarm.call("status")["holds"])
    model.script = build_script(read_call, "finished")
    llm_swarm.run_cli("prune", "--older-than", "0s")
    llm_swarm.call("resume")
    assert llm_swarm.wait(job_id)["last"]["result"] == "finished"
    assert [turn.step for turn in model.turns] == [0, 1, 1]
    assert [task["tokens"] for task in llm_swarm.list_tasks()] == [120, 120]


@pytest.mark.parametrize(("status", "expected_kind"), [(429, "quota"), (500, "outage")])
@pytest.mark.slow
def test_provider_error_holds_only_model_jobs_and_is_retried(
    llm_swarm, model, status, expected_kind
):
    model.script = build_script(ErrorResponse(status, "unavailable", {"retry-after": "900"}))
    task_id = llm_swarm.start().submit_job(MODEL_SPEC)
    [hold] = wait_until(lambda: llm_swarm.call("status")["holds"])
    assert (hold["agent"], hold["kind"]) == ("llm", expected_kind)
    assert llm_swarm.run_job({"command": ["true"]})["ok"]

    model.script = build_script("recovered")
    llm_swarm.call("resume")
    assert llm_swarm.wait(task_id)["last"]["result"] == "recovered"
    retry_id = llm_swarm.get_task(task_id)["retried_as"]
    assert llm_swarm.read_job_file(task_id, "status")["retried_as"] == retry_id


# API keys


@pytest.mark.slow
def test_api_key_is_sent_only_to_its_own_endpoint(swarm, model):
    with ModelServer() as other_server:
        swarm.env |= {
            "OPENAI_API_KEY": "openai-key",
            "OPENAI_ORG_ID": "org",
            "OPENAI_BASE_URL": other_server.url,
        }
        url_env = {"HIVE_API_BASE": model.url, "HIVE_WEB_SEARCH_BASE": other_server.url}
        model_key_env = url_env | {"HIVE_API_KEY": API_KEY}
        swarm.write_template("no_key", env=url_env)
        swarm.write_template("model_key", env=model_key_env)
        swarm.write_template("both_keys", env=model_key_env | {"HIVE_WEB_SEARCH_KEY": "s"})
        model.script = build_script(ToolCall("web_search", {"query": "蜂巢"}), "done")
        spec = MODEL_SPEC | {"tools": ["web_search"]}
        swarm.start()

        assert "HIVE_API_KEY is not set" in swarm.run_job(spec, to="no_key")["error"]
        [failed_search] = swarm.run_job(spec, to="model_key")["tool_trace"]
        assert failed_search["ok"] is False
        assert "HIVE_WEB_SEARCH_KEY is not set" in failed_search["result"]
        [successful_search] = swarm.run_job(spec, to="both_keys")["tool_trace"]
        assert "蜂巢" in successful_search["result"]
        assert [authorization for authorization, _ in other_server.searches] == ["Bearer s"]
        assert {turn.headers["authorization"] for turn in model.turns} == {f"Bearer {API_KEY}"}
        assert not any("openai-organization" in turn.headers for turn in model.turns)

        assert swarm.run_job(MODEL_SPEC)["ok"]
        [turn] = other_server.turns
        assert turn.headers["authorization"] == "Bearer openai-key"
        doctor_output = swarm.run_cli("doctor", env={"OPENAI_API_KEY": ""}, status=None).stdout
        assert f"through {other_server.url}" in doctor_output


@pytest.mark.slow
def test_template_endpoint_does_not_inherit_scheduler_credentials(llm_swarm, model):
    with ModelServer() as other_server:
        llm_swarm.write_template("no_key", env={"HIVE_API_BASE": other_server.url})
        llm_swarm.write_template(
            "local", env={"OPENAI_API_KEY": "local", "OPENAI_BASE_URL": other_server.url}
        )
        assert (
            "HIVE_API_KEY is not set" in llm_swarm.start().run_job(MODEL_SPEC, to="no_key")["error"]
        )
        assert llm_swarm.run_job(MODEL_SPEC, to="local")["ok"]
        assert [turn.headers["authorization"] for turn in other_server.turns] == ["Bearer local"]
    assert not model.turns


@pytest.mark.slow
def test_https_endpoint_needs_a_trusted_certificate(swarm, model, monkeypatch):
    pem_path = swarm.base / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=fake -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", pem_path, "-out", pem_path], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem_path)
    model.socket = context.wrap_socket(model.socket, server_side=True)
    url = model.url.replace("http:", "https:")
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(ApiError, match="certificate verify failed"):
        post_json(url, API_KEY, "/chat/completions", {}, timeout_s=30, headers={})
    swarm.env |= {"HIVE_API_KEY": API_KEY, "HIVE_API_BASE": url, "SSL_CERT_FILE": str(pem_path)}
    assert swarm.start().run_job(MODEL_SPEC)["content"] == "ok"


def test_redirect_is_followed_only_within_the_origin(llm_swarm, model):
    with ModelServer() as other_server:
        responses = iter(
            ErrorResponse(307, "", {"Location": f"{url}/v2/chat/completions"})
            for url in (model.url, other_server.url)
        )
        model.script = lambda turn: next(responses)
        assert f"redirects to {other_server.url}" in llm_swarm.start().run_job(MODEL_SPEC)["error"]
        assert not other_server.turns
    assert model.turns[1].headers["authorization"] == f"Bearer {API_KEY}"


# Orchestrators


@pytest.mark.parametrize("ending", ["timeout", "cancel of a retry"])
@pytest.mark.slow
def test_subtasks_are_cancelled_with_their_orchestrator(llm_swarm, model, ending):
    released = threading.Event()
    rate_limit = ErrorResponse(429, "slow down", {"retry-after": "900"})

    def respond(turn):
        if turn.prompt == "part":
            released.wait(60)
            return "late"
        if not turn.step:
            return ToolCall("spawn_subtask", {"user_prompt": "part"})
        return ToolCall("poll_subtasks", {}) if ending == "timeout" else rate_limit

    model.script = respond
    job_id = llm_swarm.start().submit_job(ORCHESTRATOR_SPEC | {"timeout_s": 5})
    if ending != "timeout":
        retry_id = wait_until(lambda: llm_swarm.get_task(job_id)["retried_as"])
        llm_swarm.call("cancel", task_id=retry_id)
    llm_swarm.wait(job_id)
    released.set()
    assert [task["state"] for task in llm_swarm.list_tasks("job = 'llm'")] == ["cancelled"]
    assert not llm_swarm.list_hop_processes()


@pytest.mark.slow
def test_orchestrator_answer_is_the_family_result(llm_swarm, model):
    orchestrator_script = build_script(
        ToolCall("spawn_subtask", {"user_prompt": "part"}), ToolCall("poll_subtasks", {}), "whole"
    )
    model.script = lambda turn: (
        orchestrator_script(turn) if "spawn_subtask" in turn.tools else "a part"
    )
    verdict = llm_swarm.start().wait(llm_swarm.submit_job(ORCHESTRATOR_SPEC))
    assert (verdict["outcomes"], verdict["last"]["result"]) == ({"done": 2}, "whole")


@pytest.mark.slow
def test_four_orchestrators_do_not_starve_a_pool_of_four_workers(llm_swarm, model):
    all_started = threading.Barrier(4, timeout=60)

    def respond(turn):
        if "spawn_subtask" not in turn.tools:
            return f"{turn.prompt} " + "y" * 300
        if turn.step == 0:
            all_started.wait()
            return [
                ToolCall("spawn_subtask", {"user_prompt": f"part {index}"}) for index in range(2)
            ]
        last_result = json.loads(turn.results[-1])
        if "children" in last_result:
            assert len(last_result["children"][0]["content_head"]) == 200
            return ToolCall("read_full", {"job_id": last_result["children"][1]["job_id"]})
        if "result" in last_result:
            return json.loads(last_result["result"])["content"]
        return ToolCall("poll_subtasks", {})

    model.script = respond
    llm_swarm.start("--workers", "4")
    spec = MODEL_SPEC | {"orchestrate": {"max_subtasks": 4}}
    job_ids = [llm_swarm.submit_job(spec) for _ in range(4)]
    for job_id in job_ids:
        assert llm_swarm.wait(job_id)["outcomes"] == {"done": 3}
        assert llm_swarm.get_task(job_id)["result"] == "part 1 " + "y" * 300


@pytest.mark.slow
def test_orchestrator_cannot_exceed_its_permissions_or_read_other_jobs(llm_swarm, model):
    llm_swarm.write("private", "x")
    other_job_id = llm_swarm.start().run_job({"command": ["true"]})["task_id"]

    def build_spawn_call(**fields):
        return ToolCall("spawn_subtask", {"user_prompt": "part", **fields})

    calls = [
        build_spawn_call(tools=["read_file"]),
        build_spawn_call(orchestrate=True),
        build_spawn_call(command=["ls"]),
        build_spawn_call(context_files=["private"]),
        build_spawn_call(),  # the only permitted call
        build_spawn_call(),  # exceeds max_subtasks
        ToolCall("read_full", {"job_id": other_job_id}),
        ToolCall("poll_subtasks", {"job_ids": [other_job_id]}),
    ]
    model.script = build_orchestrator_script(calls)
    spec = MODEL_SPEC | {"orchestrate": {"max_subtasks": 1}, "tools": ["board"]}
    result = llm_swarm.run_job(spec)
    assert [entry["ok"] for entry in result["tool_trace"]] == [False] * 4 + [True] + [False] * 3
    [subtask_turn] = [turn for turn in model.turns if turn.prompt == "part"]
    assert "swarm_board_goal" in subtask_turn.tools
    assert not {"spawn_subtask", "swarm_send", "read_file"} & set(subtask_turn.tools)


@pytest.mark.slow
def test_retried_orchestrator_reuses_its_subtasks(llm_swarm, model):
    llm_swarm.write("large", "x" * 20000)
    spawn_call = ToolCall("spawn_subtask", {"user_prompt": "part"})

    def respond(turn):
        if turn.prompt == "part" or turn.step > 0:
            return "done"
        if "Progress so far" in turn.prompt:
            return [spawn_call, ToolCall("poll_subtasks", {})]
        return [spawn_call, ToolCall("read_file", {"path": "large"})]

    model.script = respond
    first_result = llm_swarm.start().run_job(ORCHESTRATOR_SPEC | {"context_budget_tokens": 3000})
    retry_id = llm_swarm.call("retry", task_id=first_result["task_id"])["task_id"]
    llm_swarm.wait(retry_id)
    assert len(llm_swarm.list_tasks("job = 'llm'")) == 1
    _, poll_entry = llm_swarm.read_job_file(retry_id, "result")["tool_trace"]
    [subtask_summary] = json.loads(poll_entry["result"])["children"]
    assert subtask_summary["content_head"] == "done"


def test_subtasks_count_toward_the_family_budget(llm_swarm, model):
    calls = [ToolCall("spawn_subtask", {"user_prompt": f"part {index}"}) for index in range(3)]
    model.script = build_orchestrator_script(calls)
    job_id = llm_swarm.start().submit_job(ORCHESTRATOR_SPEC, max_hops=2)
    assert llm_swarm.call("wait", task_id=job_id)["paused"]
    assert len(llm_swarm.list_tasks("state = 'pending'")) == 2
