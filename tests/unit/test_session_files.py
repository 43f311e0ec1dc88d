"""Property tests of the parsers of agents' session files: any field may have any type."""

import json
import math
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarm_output import OutputSummary
from swarm_task import AgentSession

# Codex finds its files by the time in a UUIDv7.
SESSION_ID = f"{int(time.time() * 1000):012x}-7000-8000-000000000000"
TOKENS = {"input": 9, "output": 2, "total": 11, "reasoning": 1, "cached": 3, "cache": {"read": 3}}
USAGE = {
    "input_tokens": 9,
    "output_tokens": 2,
    "cached_input_tokens": 3,
    "cache_creation_input_tokens": 4,
    "cache_creation": {"ephemeral_1h_input_tokens": 1},
}
WINDOW = {"used_percent": 50, "resets_at": 4e9}
CODEX_PAYLOADS = [
    ("session_meta", {"id": SESSION_ID, "model_provider": "p"}),
    ("turn_context", {"model": "m"}),
    ("token_usage_record", {"thread_id": SESSION_ID, "usage": USAGE, "thread_token_usage": USAGE}),
    ("event_msg", {"type": "token_count", "rate_limits": {"primary": WINDOW, "credits": {}}}),
    ("response_item", {"type": "function_call", "call_id": "c", "arguments": '{"cmd": "ls"}'}),
    ("response_item", {"type": "function_call_output", "call_id": "c", "output": "text"}),
]
# By agent: the record of its stream that has the session id, its session file, and valid records.
SESSIONS = {
    "pi": (
        {"type": "session", "id": SESSION_ID},
        f"0_{SESSION_ID}.jsonl",
        [{"type": "usage", "id": "u", "model": "m", "usage": TOKENS | {"cost": {"total": 0.1}}}],
    ),
    "claude": (
        {"type": "system", "subtype": "init", "session_id": SESSION_ID},
        f"projects/p/{SESSION_ID}.jsonl",
        [
            {"type": "assistant", "message": {"id": "u", "model": "m", "usage": USAGE}},
            {"type": "cost-state", "totalCostUSD": 0.1, "modelUsage": {"m": {"inputTokens": 9}}},
        ],
    ),
    "codex": (
        {"type": "thread.started", "thread_id": SESSION_ID},
        f"sessions/{time.strftime('%Y/%m/%d', time.gmtime())}/rollout-{SESSION_ID}.jsonl",
        [{"type": record_type, "payload": payload} for record_type, payload in CODEX_PAYLOADS],
    ),
    "gemini": (
        {"type": "init", "session_id": SESSION_ID},
        f"home/.gemini/tmp/p/chats/session-0-{SESSION_ID[:8]}.jsonl",
        [{"id": "u", "model": "m", "tokens": TOKENS}, {"finishReason": "STOP"}],
    ),
    "opencode": (
        {"type": "step_start", "sessionID": SESSION_ID},
        "opencode.db",
        [{"type": "step-finish", "cost": 0.1, "tokens": TOKENS, "modelID": "m", "providerID": "p"}],
    ),
}
EXTREME_VALUES = [None, True, -1, 10**400, 1e308, math.inf, math.nan, "\ud800", "\0", [], [[]], {}]
JSON_VALUES = st.sampled_from(EXTREME_VALUES) | st.integers() | st.floats() | st.text(max_size=8)


def replace_field(data, value):
    """Return `value` with itself or one nested field replaced by a value drawn from `data`."""
    key = data.draw(st.sampled_from([*value, None])) if isinstance(value, dict) else None
    if key is None:
        return data.draw(JSON_VALUES)
    return value | {key: replace_field(data, value[key])}


def write_opencode_database(path, lines):
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            """PRAGMA synchronous = OFF; CREATE TABLE session (id, parent_id);
            CREATE TABLE message (id, data); CREATE TABLE part (id, message_id, session_id, data)"""
        )
        for index, line in enumerate(lines):
            database.execute("INSERT INTO message VALUES (?, CAST(? AS TEXT))", (index, line))
            row = (index, index, SESSION_ID, line)
            database.execute("INSERT INTO part VALUES (?, ?, ?, CAST(? AS TEXT))", row)


def summarize_session(agent, records, trailing_line=b""):
    """Write a session file with `records` and `trailing_line`, and return its `OutputSummary`."""
    stream_record, relative_path, _ = SESSIONS[agent]
    lines = [json.dumps(record, separators=(",", ":")).encode() for record in records]
    lines.append(trailing_line)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "stdout").write_text(json.dumps(stream_record) + "\n")
        path = Path(directory, relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if agent == "opencode":
            write_opencode_database(path, lines)
        else:
            path.write_bytes(b"\n".join([*lines, b""]))
        session = AgentSession(
            agent=agent,
            session_id=SESSION_ID,
            directory=directory,
            state_directory=directory,
            working_directory=directory,
            started_at=0,
        )
        summary = OutputSummary(agent, directory, session)
        summary.refresh()
    return summary


@pytest.mark.parametrize("agent", SESSIONS)
def test_valid_session_file_has_usage(agent):
    assert summarize_session(agent, SESSIONS[agent][2]).spend.tokens > 0


@pytest.mark.parametrize("agent", SESSIONS)
@settings(max_examples=100)
@given(data=st.data())
def test_corrupt_session_file_gives_usage_that_the_ledger_can_store(agent, data):
    records = SESSIONS[agent][2]
    corrupt_records = [replace_field(data, record) for record in records * 2]
    trailing_line = b'{"type":"step-finish",' + data.draw(st.binary(max_size=8))
    summary = summarize_session(agent, records + corrupt_records, trailing_line)
    assert 0 < summary.spend.tokens < 2**63
    assert 0 <= (summary.spend.cost_usd or 0) < math.inf
    json.dumps([summary.session_totals, summary.quota], allow_nan=False)
    "".join(summary.denied_calls).encode()
