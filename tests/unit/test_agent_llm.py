"""File parsing, paging and context accounting in the agent `llm`."""

import io
import random
import struct

import pytest
from ddgs.exceptions import DDGSException
from mcp.types import CallToolResult

from swarm_agent_llm import (
    MAX_PAGE_CHARS,
    TOKENS_PER_IMAGE,
    ApiError,
    build_progress_summary,
    build_web_search_tool,
    detect_file_kind,
    estimate_token_count,
    format_mcp_result,
    parse_completion,
    parse_usage,
    read_image_dimensions,
    read_text_page,
    validate_allowed_arguments,
)
from swarm_errors import SwarmError

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 3, 2)
GIF = b"GIF89a" + struct.pack("<HH", 3, 2)
JPEG_HUFFMAN_TABLE = b"\xff\xc4\0\x04\0\0"  # its marker is in the range of the frame headers
JPEG = b"\xff\xd8" + JPEG_HUFFMAN_TABLE + b"\xff\xc0\0\x0b\x08" + struct.pack(">HH", 2, 3)


@pytest.mark.parametrize(
    ("content", "expected_kind"),
    [
        (b"", "text"),
        ("文本".encode(), "text"),
        (b"a\0", "binary"),
        (PNG, "image/png"),
        (GIF, "image/gif"),
        (JPEG, "image/jpeg"),
        (b"RIFF\n\0\0\0WEBP", "image/webp"),
    ],
)
def test_file_kind_is_detected_from_content(content, expected_kind):
    assert detect_file_kind(content) == expected_kind


@pytest.mark.parametrize("content", [PNG, GIF, JPEG])
def test_image_dimensions_are_read_from_header(content):
    assert read_image_dimensions(io.BytesIO(content), detect_file_kind(content)) == (3, 2)


@pytest.mark.parametrize("content", [PNG, GIF, JPEG])
def test_truncated_image_header_has_no_dimensions(content):
    assert read_image_dimensions(io.BytesIO(content[:-1]), detect_file_kind(content)) is None


@pytest.mark.parametrize(
    ("offset", "limit", "max_chars", "expected_content", "expected_next_offset"),
    [
        (1, 9, 99, "aa\nbb\ncc", None),
        (2, 1, 99, "bb\n", 3),
        (1, 9, 7, "aa\nbb\n", 3),
        (1, 9, 8, "aa\nbb\ncc", None),
        (1, 9, 1, "a", 2),
        (9, 9, 99, "", None),
    ],
)
def test_text_page_respects_offset_and_limits(
    offset, limit, max_chars, expected_content, expected_next_offset
):
    page = read_text_page(io.StringIO("aa\nbb\ncc"), offset, limit, max_chars, redact=str)
    assert page["content"] == expected_content
    assert page.get("next_offset") == expected_next_offset
    assert page["truncated"] is (expected_next_offset is not None)


def test_line_longer_than_read_chunk_is_skipped_as_one_line():
    file = io.StringIO("x" * (3 * MAX_PAGE_CHARS) + "\nsecond\n")
    assert (
        read_text_page(file, offset=2, limit=1, max_chars=99, redact=str)["content"] == "second\n"
    )


def test_token_estimate_counts_bytes():
    ascii_tokens = estimate_token_count({"role": "user", "content": "a" * 1200})
    assert estimate_token_count({"role": "user", "content": "文" * 400}) == ascii_tokens


def test_token_estimate_of_image_is_independent_of_its_size():
    text_part = {"type": "text", "text": "prompt"}
    image_part = {"type": "image_url", "image_url": {"url": "x" * 100_000}}
    text_tokens = estimate_token_count({"content": [text_part]})
    total_tokens = estimate_token_count({"content": [text_part, image_part]})
    assert total_tokens - text_tokens == TOKENS_PER_IMAGE


def test_token_estimate_accepts_empty_content_list():
    assert estimate_token_count({"role": "assistant", "content": []}) > 0


def test_progress_summary_keeps_all_notes_that_fit():
    assert build_progress_summary(["one", "two"], max_bytes=6) == ["one", "two"]


def test_progress_summary_replaces_oldest_notes_with_marker():
    marker, *notes = build_progress_summary(["zero", "one", "two"], max_bytes=6)
    assert notes == ["one", "two"]
    assert "zero" not in marker


def build_resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ([{"type": "text", "text": "only text"}], "only text"),
        ([{"type": "text", "text": ""}], '\n{"n": 1}'),
        ([build_resource(text="body")], '[resource file:///a]\nbody\n{"n": 1}'),
        ([build_resource(blob="e30=", mimeType="application/ld+json")], "[resource file:///a]\n{}"),
        ([build_resource(blob="AAE=")], "[resource file:///a]\n[data of 2 bytes (binary)"),
        (
            [{"type": "resource_link", "uri": "file:///a", "name": "a"}],
            "[resource link a: file:///a]",
        ),
        (
            [{"type": "image", "data": "AAAA", "mimeType": "image/png"}],
            "[image of 3 bytes (image/png)",
        ),
        (
            [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}],
            "[audio of 3 bytes (audio/wav)",
        ),
    ],
)
def test_every_kind_of_mcp_content_becomes_text(content, expected_text):
    result = CallToolResult.model_validate({"content": content, "structuredContent": {"n": 1}})
    assert format_mcp_result(result).startswith(expected_text)


@pytest.mark.parametrize("value", [True, "1", [1], None])
def test_allowed_argument_must_have_the_same_json_type(value):
    validate_allowed_arguments({"depth": 1}, {"depth": [1]})
    with pytest.raises(SwarmError, match=r"depth must be one of \[1\]"):
        validate_allowed_arguments({"depth": value}, {"depth": [1]})


def test_usage_has_the_cached_tokens_and_the_cost():
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 60},
        "cost": 0.25,
    }
    record = parse_usage({"model": "m-2027", "usage": usage}, "m", context_tokens=1)
    assert (record["model"], record["tokens"], record["cache_read_tokens"]) == ("m-2027", 120, 60)
    assert (record["cost_usd"], record["is_estimated"]) == (0.25, False)


def test_missing_usage_is_estimated():
    record = parse_usage({"choices": [{"message": {"content": "x" * 400}}]}, "m", context_tokens=50)
    assert (record["input_tokens"], record["is_estimated"]) == (50, True)
    assert 100 <= record["output_tokens"] <= 110


@pytest.mark.parametrize(
    ("error", "expected_delay_s"),
    [
        (ApiError("status 503: busy", 503), 0.5),
        (ApiError("cannot connect to the host"), 0.5),
        (ApiError("status 429: slow down", 429, "3"), pytest.approx(3, abs=0.5)),
        (ApiError("status 429: slow down", 429, "900"), None),
        (ApiError("status 429: insufficient_quota", 429), None),
        (ApiError("status 400: invalid", 400), None),
    ],
)
def test_only_a_short_transient_error_is_retried_in_the_job(error, expected_delay_s):
    assert error.compute_retry_delay(0) == expected_delay_s


def test_response_with_any_field_of_any_type_is_parsed_or_rejected():
    generator = random.Random(1)
    values = [None, True, -1, 1.5, "", "text", [], [None], [{}], {}, {"text": []}]

    def corrupt(value):
        if generator.random() < 0.15:
            return generator.choice(values)
        if isinstance(value, dict):
            return {name: corrupt(item) for name, item in value.items()}
        return list(map(corrupt, value)) if isinstance(value, list) else value

    message = {"content": [{"text": "a"}], "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    valid_response = {
        "model": "m",
        "error": None,
        "choices": [{"message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1, "cost": 1, "prompt_tokens_details": {"cached_tokens": 1}},
    }
    accepted_count = 0
    for _ in range(2000):
        response = {name: corrupt(value) for name, value in valid_response.items()}
        usage = parse_usage(response, "m", context_tokens=1)
        assert usage is None or usage["tokens"] > 0
        try:
            completion = parse_completion(response)
        except SwarmError:
            continue
        accepted_count += 1
        assert all(isinstance(call, dict) for call in completion.tool_calls)
    assert 500 < accepted_count < 2000


def test_empty_duckduckgo_search_mentions_throttling(monkeypatch):
    class FakeDdgs:
        def __init__(self, timeout):
            pass

        def text(self, query, **options):
            raise DDGSException("No results found.")

    monkeypatch.delenv("HIVE_WEB_SEARCH", raising=False)
    monkeypatch.setattr("swarm_agent_llm.DDGS", FakeDdgs)
    with pytest.raises(SwarmError, match="may be throttling"):
        build_web_search_tool("duckduckgo").run(None, {"query": "q"})
