"""Parsing and formatting headers, and splitting a byte stream into messages."""

from itertools import batched

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import build_message
from swarm_proto import (
    ALL_TASKS,
    ControlMessage,
    HeaderError,
    Message,
    MessageSplitter,
    format_control,
    format_message,
    has_stray_header,
    parse_message,
)
from swarm_rpc import MAX_PAYLOAD_BYTES

TASK_ID = "550e8400-e29b-41d1-a716-446655440000"
VALID_MESSAGE = build_message("hi\n", TASK_ID, "a/b").encode()
YAML_SENSITIVE_NAMES = ["no", "007", "1.10", "@x", "*a", "a: b", "计划", "~"]

task_ids = st.uuids().map(str)
senders = st.sampled_from(YAML_SENSITIVE_NAMES) | st.text(min_size=1)
header_fragments = st.sampled_from(
    [b"---\n", b"---swarm\n", b"---swarm", b"\n", b"task_id: x\n", b"\\n", b"\xff"]
)
fence_lines = st.sampled_from([b"```", b"\n```\n", b"\n```py\n", b"\n````\r\n", b"\n~~~\n"])
payloads = st.lists(header_fragments | st.binary(max_size=8), max_size=8).map(b"".join)
messages = st.builds(
    Message, task_ids, senders, st.just("") | task_ids, st.integers(1, 99), payloads, st.booleans()
)


def split_stream(chunks):
    splitter = MessageSplitter()
    parts = [part for chunk in chunks for part in splitter.feed(bytes(chunk))]
    return parts + splitter.finish()


@given(messages)
def test_message_round_trips(original):
    assert parse_message(format_message(original)) == original


@pytest.mark.parametrize("task_id", [TASK_ID, ALL_TASKS])
def test_control_message_round_trips(task_id):
    control = ControlMessage(task_id, "done")
    assert parse_message(format_control(control)) == control


@given(st.lists(messages, min_size=1, max_size=5), st.integers(1, 300))
def test_splitter_separates_messages_for_any_chunk_size(originals, chunk_size):
    stream = b"".join(map(format_message, originals))
    parts = split_stream(batched(stream, chunk_size, strict=False))
    assert [parse_message(part) for part in parts] == originals


@given(st.lists(header_fragments | fence_lines | st.just(VALID_MESSAGE) | st.binary(), max_size=12))
def test_arbitrary_stream_loses_no_byte_and_raises_only_header_errors(chunks):
    parts = split_stream(chunks)
    assert b"".join(parts) == b"".join(chunks)
    for part in parts:
        try:
            assert parse_message(part) is None or b"task_id" in part
        except HeaderError as error:
            assert str(error)


def test_header_accepts_bom_crlf_quotes_and_comments():
    variant = (
        f"\ufeff---swarm\r\ntask_id: '{TASK_ID.upper()}' # comment\r\n"
        'from: "a/b"\r\nattempt: 1\r\n---\r\nhi\n'
    ).encode()
    assert parse_message(variant) == parse_message(VALID_MESSAGE)
    assert split_stream([VALID_MESSAGE + variant]) == [VALID_MESSAGE, variant]


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_error"),
    [
        (TASK_ID, "42", "task_id must be a UUID, not '42'"),
        ("from: a/b\n", "", "from is missing"),
        ("attempt: 1", "attempt: one", "attempt must be a positive integer.*'one'"),
        ("attempt: 1", "attempt: 1\nreply_to: x", "reply_to"),
        ("attempt: 1", "attempt: 1\nattempt: 2", "duplicate field attempt"),
        ("transfer_send_to: ", "transfer_send_to: x", "transfer_send_to must be a UUID"),
        ("a/b", "@x", "not valid YAML"),
        ("\n---\n", "\n", "no closing line"),
        ("---swarm", "\n--- swarm", "first line must be exactly"),
    ],
)
def test_malformed_header_error_names_the_cause(valid_text, invalid_text, expected_error):
    with pytest.raises(HeaderError, match=expected_error):
        parse_message(VALID_MESSAGE.replace(valid_text.encode(), invalid_text.encode()))


def test_ordinary_message_parses_as_none():
    assert parse_message(b"hello\n---swarm\n") is None


def test_splitter_truncates_an_oversized_message_and_finds_the_next():
    splitter = MessageSplitter()
    assert splitter.feed(VALID_MESSAGE) == []
    for _ in range(40):
        assert splitter.feed(b"x" * 2**20) == []
    oversized, following = splitter.feed(VALID_MESSAGE) + splitter.finish()
    assert MAX_PAYLOAD_BYTES < len(parse_message(oversized).payload) < MAX_PAYLOAD_BYTES + 2**20
    assert following == VALID_MESSAGE


@given(
    st.lists(fence_lines | st.just(VALID_MESSAGE) | st.just(b"x"), max_size=12), st.integers(1, 99)
)
def test_fences_are_split_identically_for_any_chunk_size(chunks, chunk_size):
    stream = b"".join(chunks)
    assert split_stream(batched(stream, chunk_size, strict=False)) == split_stream([stream])


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        (b"```\n", b"```\nDo not run it.\n"),
        (b"~~~text\r\n", b"~~~~ \r\n"),
        (b"````md\n```\n", b"```\n````"),
        (b"```\none\n```\n  ```\n", VALID_MESSAGE + b"  ```"),
    ],
)
def test_header_in_a_closed_fence_is_part_of_the_payload(opening, closing):
    message = VALID_MESSAGE + opening + VALID_MESSAGE + closing
    assert split_stream([message]) == [message]
    assert split_stream([message + VALID_MESSAGE]) == [message, VALID_MESSAGE]
    assert not has_stray_header(message)


@pytest.mark.parametrize("payload", [b"```\n", b"```\nx\n```", b"```x``` y\n", b"````\n"])
def test_header_outside_a_closed_fence_starts_a_message(payload):
    messages = [VALID_MESSAGE + payload, VALID_MESSAGE + b"~~~\nx\n~~~\n"]
    assert split_stream([b"".join(messages)]) == messages


@pytest.mark.parametrize("block", [b"```\nx\n```\n", b"```py\nx\n```\n"])
def test_header_is_stray_if_a_later_block_closes_its_fence(block):
    assert has_stray_header(VALID_MESSAGE + b"```\n" + VALID_MESSAGE + block)


def test_splitter_handles_20000_unclosed_fences():
    message = VALID_MESSAGE + b"```py\n"
    assert split_stream(batched(message * 20_000, 2**16, strict=False)) == [message] * 20_000


yaml_fragments = st.sampled_from(
    [
        '"',
        "'",
        "\\ud800",
        "\\U00110000",
        "\\0",
        "[" * 900,
        "{",
        "&a ",
        "*a",
        "!!x ",
        "\n",
        ": ",
        "? ",
    ]
)


@given(
    st.sampled_from([TASK_ID, "a/b", "1\n"]),
    st.lists(yaml_fragments | st.text(max_size=3), max_size=6).map("".join),
)
def test_fuzzed_header_value_is_storable_or_raises_header_error(valid_text, fuzzed_text):
    for quote in ("", '"'):
        value = (quote + fuzzed_text + quote).encode()
        try:
            message = parse_message(VALID_MESSAGE.replace(valid_text.encode(), value + b"\n", 1))
        except HeaderError as error:
            assert str(error).encode()
        else:
            assert message.sender.encode()
