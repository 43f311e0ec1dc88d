"""Each agent's stream and session files, as `OutputSummary` reads them.

The records are abridged from the real programs; tests/integration/test_usage.py runs those.
"""

import json
import os
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import swarm_output
from swarm_config import ModelConfig, PriceConfig
from swarm_output import LogReader, OutputSummary, can_price, determine_outcome
from swarm_streams import (
    MAX_RECORD_BYTES,
    EventKind,
    OutputEvent,
    Price,
    QuotaStatus,
    build_price_tier,
    create_parser,
)
from swarm_task import DONE, FAILED, AgentSession, ProviderErrorKind, Spend

FUTURE = int(time.time()) + 86400
THREAD_ID = f"{int(time.time() * 1000):012x}" + "0" * 20
CODEX_DIRECTORY = time.strftime("sessions/%Y/%m/%d")


@pytest.fixture(autouse=True)
def fake_price_table(monkeypatch):
    """Only the model `known` has a price: $1 for each 1,000 tokens, doubled above 1,000 of input."""
    tiers = [
        build_price_tier(0, 1000, 1000, None, None, None),
        build_price_tier(1000, 2000, 2000, None, None, None),
    ]
    prices = {"known": Price(tiers)}
    monkeypatch.setattr(swarm_output, "find_price", lambda name, provider: prices.get(name))


class Launch:
    """Writes the files of one launch of an agent, and summarizes them."""

    def __init__(self, directory, agent, session=None, model=None):
        self.directory = directory
        self.agent = agent
        self.session = session or AgentSession(
            agent=agent,
            session_id="abcdefgh-1",
            directory=str(directory / "session"),
            state_directory=str(directory),
            working_directory=str(directory),
            started_at=0,
        )
        self.summary = OutputSummary(agent, str(directory), self.session, model)

    def append(self, path, *records):
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        with open(self.directory / path, "a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        self.summary.refresh()
        return self.summary

    def print(self, *records):
        return self.append("progress.jsonl" if self.agent == "llm" else "stdout", *records)

    def exit(self, exit_status=0):
        return determine_outcome(self.agent, str(self.directory), exit_status, self.summary)

    def resume(self, model=None):
        (self.directory / "stdout").unlink()
        totals = json.loads(json.dumps(self.summary.session_totals))
        session = replace(self.session, is_resumed=True, earlier_totals=totals)
        return Launch(self.directory, self.agent, session, model)


def build_claude_message(message_id, output_tokens, content=(), model="known"):
    usage = {"input_tokens": 100, "output_tokens": output_tokens}
    message = {"id": message_id, "model": model, "content": list(content), "usage": usage}
    return {"type": "assistant", "message": message}


def build_claude_result(tokens=0, cost_usd=0, **fields):
    model_usage = {"known": {"inputTokens": tokens}}
    return {"type": "result", "modelUsage": model_usage, "total_cost_usd": cost_usd, **fields}


def build_claude_error(http_status, text="failed", name="unknown"):
    message = {"content": [{"type": "text", "text": text}]}
    return {"type": "assistant", "error": name, "api_error_status": http_status, "message": message}


def build_claude_limit(**info):
    return {"type": "rate_limit_event", "rate_limit_info": info}


def build_codex_call(thread_id, tokens, thread_tokens):
    payload = {
        "thread_id": thread_id,
        "model": "known",
        "usage": {"input_tokens": tokens, "cached_input_tokens": 10},
        "thread_token_usage": {"input_tokens": thread_tokens},
    }
    return {"type": "token_usage_record", "payload": payload}


def build_codex_item(item_type, **fields):
    return {"type": "item.completed", "item": {"type": item_type, **fields}}


def build_pi_message(stop_reason="stop", role="assistant", cost_usd=0, **fields):
    usage = {"input": 1, "output": 2, "cacheRead": 4, "cost": {"total": cost_usd}}
    content = [{"type": "text", "text": "done"}]
    message = {"role": role, "content": content, "usage": usage, "stopReason": stop_reason}
    return {"type": "message_end", "message": message | fields}


def build_opencode_step(part_id, reason="stop"):
    tokens = {"input": 50, "output": 10, "reasoning": 10, "cache": {"read": 30}}
    part = {"id": part_id, "type": "step-finish", "reason": reason, "tokens": tokens, "cost": 0.5}
    return {"type": "step_finish", "sessionID": "ses_main", "part": part}


def start_codex_thread(launch, thread_id=THREAD_ID, root_id=THREAD_ID):
    path = f"{CODEX_DIRECTORY}/rollout-{thread_id}.jsonl"
    launch.append(
        path, {"type": "session_meta", "payload": {"id": thread_id, "session_id": root_id}}
    )
    return path


GEMINI_DELTA = {"type": "message", "role": "assistant", "content": "text"}
CODEX_START = {"type": "thread.started", "thread_id": THREAD_ID}
CLAUDE_SESSION = "projects/p/abcdefgh-1.jsonl"


# Usage


def test_claude_estimate_is_corrected_by_session_file_and_then_by_result(tmp_path):
    launch = Launch(tmp_path, "claude")
    assert launch.print(*[build_claude_message("a", 1)] * 2).spend == Spend(101, 0.101, 0, True)
    launch.append(CLAUDE_SESSION, build_claude_message("a", 20))
    launch.append("projects/p/abcdefgh-1/subagents/x/b.jsonl", build_claude_message("b", 20))
    assert launch.print(build_claude_message("b", 1)).spend == Spend(240, 0.24, 0, True)
    assert launch.print(build_claude_result(300, 0.07)).spend == Spend(300, 0.07)
    assert not launch.summary.refresh()


def test_claude_totals_count_once_across_an_exit_and_a_kill(tmp_path):
    launch = Launch(tmp_path, "claude")
    launch.append(CLAUDE_SESSION, build_claude_message("a", 20))
    launch.print(build_claude_result(120, 1.0))
    killed = launch.resume()
    killed.append(CLAUDE_SESSION, build_claude_message("b", 50))
    assert killed.print(build_claude_message("b", 1)).spend == Spend(150, 0.15, 0, True)
    last = killed.resume()
    last.append(CLAUDE_SESSION, build_claude_message("c", 30))
    assert last.print(build_claude_result(250, 1.5)).spend == Spend(130, 0.5)


def test_codex_counts_own_threads_once_across_a_fork_and_a_resume(tmp_path):
    launch = Launch(tmp_path, "codex")
    launch.print(CODEX_START)
    child_id, other_id = THREAD_ID[:-1] + "1", THREAD_ID[:-1] + "2"
    main_path = start_codex_thread(launch)
    first_call = build_codex_call(THREAD_ID, 600, 600)
    launch.append(main_path, first_call, build_codex_call(THREAD_ID, 600, 1200))
    launch.append(start_codex_thread(launch, other_id, other_id), build_codex_call(other_id, 7, 7))
    assert launch.summary.spend == Spend(1200, 1.2, 0, True)

    resumed = launch.resume()
    resumed.print(CODEX_START)
    resumed.append(main_path, build_codex_call(THREAD_ID, 2000, 3200))
    child_path = start_codex_thread(resumed, child_id)
    resumed.append(child_path, first_call, build_codex_call(child_id, 100, 100))
    summary = resumed.print({"type": "turn.completed", "usage": {"input_tokens": 3200}})
    assert (summary.spend, summary.session_id) == (Spend(2100, 4.1, 0, True), THREAD_ID)
    later_summary = OutputSummary("codex", str(tmp_path), resumed.session)
    later_summary.refresh()
    assert later_summary.spend == summary.spend


def test_gemini_result_adds_calls_that_session_file_omits(tmp_path):
    launch = Launch(tmp_path, "gemini")
    call = {"id": "a", "model": "known", "tokens": {"input": 80, "output": 5, "total": 100}}
    launch.append("session/home/.gemini/tmp/p/chats/session-1-abcdefgh.jsonl", call, call)
    launch.append("session/home/.gemini/tmp/p/chats/abcdefgh-1/child.jsonl", call | {"id": "b"})
    assert launch.summary.spend == Spend(200, 0.2, 0, True)
    models = {"known": {"total_tokens": 5000, "input_tokens": 4000}, "router": {"total_tokens": 9}}
    summary = launch.print({"type": "result", "status": "success", "stats": {"models": models}})
    assert summary.spend == Spend(5009, 5.0, 1, True)
    assert summary.spend.cost_text == "~$5.00 + unknown"


def test_pi_counts_compaction_tool_calls_and_cache_warming(tmp_path):
    launch = Launch(tmp_path, "pi")
    usage = {"input": 100, "cost": {"total": 1}}
    launch.append("session/1_abcdefgh-1.jsonl", {"type": "usage", "id": "a", "usage": usage})
    launch.append("session/1_abcdefgh-1.jsonl", build_pi_message(cost_usd=1) | {"type": "message"})
    summary = launch.print(
        build_pi_message(role="toolResult", cost_usd=1),
        {"type": "compaction_end", "result": {"usage": usage}},
        build_pi_message(cost_usd=1),
    )
    assert summary.spend == Spend(214, 4)
    assert launch.resume().print(build_pi_message(cost_usd=1)).spend == Spend(7, 1)


def test_opencode_counts_descendant_sessions_from_its_database(tmp_path):
    (tmp_path / "session").mkdir()
    with closing(sqlite3.connect(tmp_path / "session/opencode.db", autocommit=True)) as database:
        database.executescript(
            """CREATE TABLE session (id, parent_id); CREATE TABLE message (id, data);
            CREATE TABLE part (id, message_id, session_id, data);
            INSERT INTO session VALUES ('child', 'ses_main'), ('grandchild', 'child');
            INSERT INTO message VALUES ('m', '{}');"""
        )
        for name in ("ses_main", "grandchild", "unrelated"):
            data = json.dumps(build_opencode_step(name)["part"], separators=(",", ":"))
            database.execute("INSERT INTO part VALUES (?, 'm', ?, ?)", [name, name, data])
    launch = Launch(tmp_path, "opencode")
    assert launch.print(build_opencode_step("ses_main")).spend == Spend(200, 1.0)
    assert launch.resume().print(build_opencode_step("new")).spend == Spend(100, 0.5)


@pytest.mark.parametrize(
    ("model_name", "reported_usd", "price", "expected"),
    [
        ("other", 0, None, Spend(7, None, 1)),
        ("known", 0, None, Spend(7, 0.007, 0, True)),
        ("known", 0, PriceConfig(input=1e6, output=2e6, cache_read=5e5), Spend(7, 7, 0, True)),
        ("known", 0, PriceConfig(input=0, output=0), Spend(7, 0, 0, True)),
        ("known", 3, PriceConfig(input=1e6, output=1e6), Spend(7, 3)),
    ],
)
def test_cost_is_reported_or_else_from_template_or_else_from_table(
    tmp_path, model_name, reported_usd, price, expected
):
    launch = Launch(tmp_path, "pi", model=ModelConfig(price=price))
    assert launch.print(build_pi_message(cost_usd=reported_usd, model=model_name)).spend == expected


@pytest.mark.parametrize(
    ("agent", "model", "files", "expected"),
    [
        ("codex", ModelConfig(model="known"), {".codex/config.toml": 'model = "other"'}, True),
        ("codex", ModelConfig(), {".codex/config.toml": 'model = "known"'}, True),
        ("codex", ModelConfig(), {".codex/auth.json": "{}"}, True),
        ("codex", ModelConfig(provider="local"), {".codex/auth.json": "{}"}, False),
        ("codex", ModelConfig(), {".codex/config.toml": "not TOML"}, False),
        ("codex", ModelConfig(model="other", price=PriceConfig()), {}, True),
        ("gemini", ModelConfig(), {}, True),
        ("gemini", ModelConfig(), {".gemini/settings.json": '{"model": {"name": "x"}}'}, False),
        ("argv", ModelConfig(model="known", price=PriceConfig()), {}, False),
    ],
)
def test_price_is_predicted_from_template_and_agent_settings(
    tmp_path, agent, model, files, expected
):
    for path, text in files.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)
    assert can_price(agent, model, {"HOME": str(tmp_path)}) is expected


def test_later_record_of_a_call_without_its_model_keeps_the_price(tmp_path):
    records = [build_claude_message("a", 20), build_claude_message("a", 20, model="")]
    assert Launch(tmp_path, "claude").print(*records).spend == Spend(120, 0.12, 0, True)


def test_usage_of_custom_executor_comes_from_result_file(tmp_path):
    launch = Launch(tmp_path, "llm", model=ModelConfig(model="known"))
    assert launch.append("result.json", {"usage": {"total_tokens": 50}}).spend[:2] == (50, 0.05)
    assert not launch.summary.refresh()


# Outcomes


@pytest.mark.parametrize(
    ("agent", "records", "expected_reason"),
    [
        ("pi", [build_pi_message("length")], "truncated"),
        ("opencode", [build_opencode_step("a", "length")], "truncated"),
        ("opencode", [build_opencode_step("a", "content-filter")], "content filter"),
        ("claude", [build_claude_error(403, "denied", "authentication_failed")], "403: denied"),
        (
            "gemini",
            [GEMINI_DELTA, {"type": "error", "severity": "warning", "message": "Loop detected"}],
            "Loop detected",
        ),
        (
            "gemini",
            [{"type": "error", "severity": "error", "message": "safety"}, {"type": "result"}],
            "safety",
        ),
    ],
)
def test_unusable_answer_fails_only_its_task(tmp_path, agent, records, expected_reason):
    launch = Launch(tmp_path, agent)
    launch.print(*records)
    outcome = launch.exit()
    assert (outcome.state, outcome.fault) == (FAILED, None)
    assert expected_reason in outcome.reason


@pytest.mark.parametrize(
    ("reasons", "expected_state"),
    [(["MAX_TOKENS", "STOP"], DONE), (["STOP", "MAX_TOKENS"], FAILED), (["RECITATION"], FAILED)],
)
def test_gemini_answer_fails_unless_last_response_is_complete(tmp_path, reasons, expected_state):
    launch = Launch(tmp_path, "gemini")
    launch.append("session/home/.gemini/tmp/p/chats/session-1-abcdefgh.jsonl")
    launch.print(GEMINI_DELTA)
    launch.append("session/finish_reasons.jsonl", *({"finishReason": name} for name in reasons))
    assert launch.exit().state == expected_state


def test_claude_keeps_every_answer_and_ignores_error_of_sub_agent(tmp_path):
    launch = Launch(tmp_path, "claude")
    launch.print(
        build_claude_result(result="The answer."),
        build_claude_message("a", 1, [{"type": "tool_use", "name": "Read"}]),
        build_claude_result(result="Noted."),
        build_claude_error(500) | {"parent_tool_use_id": "t"},
    )
    assert launch.exit()[:3] == (DONE, "", "The answer.\n\nNoted.")


@pytest.mark.parametrize(
    ("http_status", "is_overage", "expected_reset"),
    [(429, False, FUTURE), (500, False, None), (500, True, None), (429, True, None)],
    ids=["quota", "outage", "outage-in-overage", "quota-in-overage"],
)
def test_claude_window_reset_applies_only_to_its_quota_error(
    tmp_path, http_status, is_overage, expected_reset
):
    launch = Launch(tmp_path, "claude")
    limit = build_claude_limit(status="rejected", resetsAt=FUTURE, isUsingOverage=is_overage)
    assert launch.print(limit, build_claude_error(http_status)).quota == (100, FUTURE, is_overage)
    assert launch.exit(1).reset_at == expected_reset


def test_quota_is_most_used_window_until_it_resets(tmp_path):
    launch = Launch(tmp_path, "claude")
    windows = {"a": {"utilization": 0.57, "resetsAt": FUTURE}, "b": {"utilization": 0.1}}
    assert launch.print(build_claude_limit(unifiedWindows=windows)).quota == QuotaStatus(
        57, FUTURE, False
    )
    assert launch.print(build_claude_limit(utilization=0.9, resetsAt=1)).quota is None


def test_opencode_error_uses_retry_after_header(tmp_path):
    launch = Launch(tmp_path, "opencode")
    details = {"message": "later", "statusCode": 429, "responseHeaders": {"retry-after": "600"}}
    launch.print({"type": "error", "error": {"name": "APIError", "data": details}})
    outcome = launch.exit(1)
    assert (outcome.reason, outcome.fault) == ("429: later", ProviderErrorKind.QUOTA)
    assert outcome.reset_at - time.time() == pytest.approx(600, abs=30)


@pytest.mark.parametrize(
    ("exit_status", "expected_kind"),
    [(41, "auth"), (173, "quota"), (146, "billing"), (244, "outage"), (1, None)],
)
def test_gemini_exit_status_encodes_http_status(tmp_path, exit_status, expected_kind):
    launch = Launch(tmp_path, "gemini")
    launch.print({"type": "result", "status": "error", "error": {"message": "no details"}})
    assert launch.exit(exit_status).fault == expected_kind


@pytest.mark.parametrize(("from_service", "expected_kind"), [(True, "outage"), (False, None)])
def test_job_error_is_classified_only_if_from_provider(tmp_path, from_service, expected_kind):
    launch = Launch(tmp_path, "llm")
    launch.print({"kind": "error", "error": "503: down", "from_service": from_service})
    launch.append("result.json", {"error": "503: down"})
    assert launch.exit(1).fault == expected_kind


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([], True),
        ([build_claude_result(is_error=True, errors=["No conversation found"])], True),
        ([build_claude_error(400, "Prompt is too long")], True),
        ([build_claude_error(500)], False),
        ([build_claude_message("a", 1)], False),
        ([build_claude_result(is_error=True, subtype="error_max_budget_usd")], False),
    ],
)
def test_resume_fails_only_without_response_or_provider_error(tmp_path, records, expected):
    launch = Launch(tmp_path, "claude")
    launch.append(CLAUDE_SESSION, build_claude_message("earlier", 1))
    assert not launch.print().has_resume_failed(1)
    assert launch.resume().print(*records).has_resume_failed(1) is expected


@pytest.mark.parametrize(
    ("status", "exit_code", "output", "is_denied"),
    [
        ("declined", None, "", True),
        ("failed", 1, "x: Read-only file system", True),
        ("completed", 0, "x: Read-only file system", False),
        ("failed", 1, "x: not found", False),
    ],
)
def test_codex_denial_is_inferred_from_command_result(
    tmp_path, status, exit_code, output, is_denied
):
    item = build_codex_item(
        "command_execution",
        command="/bin/bash -c 'touch x'",
        status=status,
        exit_code=exit_code,
        aggregated_output=output,
    )
    assert Launch(tmp_path, "codex").print(item).denied_calls == ["shell touch x"] * is_denied


def test_work_summary_has_latest_steps_despite_large_records(tmp_path):
    launch = Launch(tmp_path, "pi")
    launch.print(*(build_pi_message(content=f"step {number}") for number in range(3000)))
    text = launch.print({"type": "agent_end", "messages": "x" * 2**20}).summarize_work()
    assert text.startswith("[earlier steps are omitted]\n")
    assert text.endswith("step 2998\nstep 2999")
    assert len(text) < 13_000


# Malformed output

SAMPLE_RECORDS = {
    "claude": [
        {"type": "system", "subtype": "init", "session_id": "s", "model": "known"},
        build_claude_message(
            "a", 1, [{"type": "tool_use", "name": "B", "input": {"command": "x"}}]
        ),
        {"type": "user", "message": {"content": [{"type": "tool_result", "content": "x"}]}},
        build_claude_limit(status="allowed", resetsAt=1, unifiedWindows={"a": {"utilization": 1}}),
        build_claude_error(429),
        build_claude_result(
            1, 1, is_error=True, errors=["x"], permission_denials=[{"tool_name": "B"}]
        ),
    ],
    "codex": [
        CODEX_START,
        build_codex_item("command_execution", command="x", exit_code=1, aggregated_output="x"),
        build_codex_item("file_change", changes=[]),
        {"type": "turn.completed", "usage": {"input_tokens": 1, "cached_input_tokens": 1}},
        {"type": "turn.failed", "error": {"message": "429"}},
    ],
    "gemini": [
        {"type": "init", "session_id": "s", "model": "known"},
        GEMINI_DELTA,
        {"type": "tool_use", "tool_id": "a", "tool_name": "x", "parameters": {}},
        {"type": "tool_result", "tool_id": "a", "error": {"type": "policy_violation"}},
        {"type": "result", "stats": {"models": {"known": {"total_tokens": 1, "cached": 1}}}},
    ],
    "opencode": [
        build_opencode_step("a"),
        {"type": "tool_use", "part": {"tool": "x", "state": {"input": {}, "error": "x"}}},
        {
            "type": "error",
            "error": {"data": {"statusCode": 429, "responseHeaders": {"retry-after": "1"}}},
        },
    ],
    "pi": [build_pi_message(cost_usd=1), build_pi_message("error", errorMessage="429")],
    "llm": [
        {"kind": "usage", "tokens": 2, "input_tokens": 1, "output_tokens": 1, "cost_usd": 1},
        {"kind": "step", "command": ["x"]},
        {"kind": "tool", "tool": "x", "args": {}, "brief": "x"},
        {"kind": "error", "error": "x", "from_service": True, "status": 429, "retry_after": "1"},
    ],
}
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.text(st.characters(), max_size=5)
    | st.sampled_from([-1, 10**400, "\ud800", "../*", "\0"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(), values, max_size=2),
    max_leaves=3,
)


def list_fields(container):
    """Return each (container, key) inside `container`, at any depth."""
    if not isinstance(container, dict | list):
        return []
    keys = list(container) if isinstance(container, dict) else range(len(container))
    return [field for key in keys for field in [(container, key), *list_fields(container[key])]]


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@given(agent=st.sampled_from(sorted(SAMPLE_RECORDS)), data=st.data())
def test_any_field_of_any_type_gives_storable_values(fuzz_directory, agent, data):
    records = json.loads(json.dumps(SAMPLE_RECORDS[agent]))
    for container, key in data.draw(st.lists(st.sampled_from(list_fields(records)), max_size=6)):
        container[key] = data.draw(JSON_VALUES)
    for path in fuzz_directory.iterdir():
        path.unlink()
    launch = Launch(fuzz_directory, agent, model=ModelConfig(price=PriceConfig(input=1)))
    summary = launch.print(*records)
    outcome = launch.exit()
    texts = [outcome.reason, outcome.result, summary.summarize_work(), *summary.denied_calls]
    values = [texts, outcome.reset_at, summary.spend, summary.quota, summary.session_totals]
    assert json.dumps(values, allow_nan=False, ensure_ascii=False).encode()
    assert 0 <= summary.spend.tokens < 2**63
    assert (summary.spend.cost_usd or 0) >= 0
    assert "/" not in summary.session_id


def test_invalid_field_does_not_lose_usage_of_its_record(tmp_path):
    summary = Launch(tmp_path, "pi").print(build_pi_message(cost_usd=2, content=[1, {"text": []}]))
    assert summary.spend == Spend(7, 2)


@pytest.mark.parametrize("agent", SAMPLE_RECORDS)
def test_line_that_is_no_record_is_plain_output(agent):
    for line in ("Error: 429 rate limited", "[1]", "{}", "null", '{"a":' * 100_000):
        events = create_parser(agent).parse_line(line.encode())
        assert events == [OutputEvent(EventKind.TOOL_OUTPUT, line)]


def test_oversized_line_is_skipped(tmp_path):
    launch = Launch(tmp_path, "pi")
    oversized_record = build_pi_message(padding="x" * (MAX_RECORD_BYTES + 2**17))
    assert launch.print(oversized_record, build_pi_message()).spend.tokens == 7


def test_fifo_in_place_of_output_file_is_read_as_empty(tmp_path):
    for name in ("stdout", "stderr", "result.json", "progress.jsonl"):
        os.mkfifo(tmp_path / name)
    for agent in ("claude", "llm", "argv"):
        launch = Launch(tmp_path, agent)
        assert not launch.summary.refresh()
        assert launch.exit(3).reason == "exit 3"
        assert list(LogReader(str(tmp_path / "stdout"), agent).skip_backlog().read()) == []
