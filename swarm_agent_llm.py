"""The built-in agent `llm`: one chat with an OpenAI-compatible API, with a loop of tool calls.

Its tools are `read_file`, `web_search`, the blackboard, those of external MCP servers, and an
orchestrator's subtask tools. Each job starts a new interpreter, so a module that only some tools
need is imported lazily, even the configuration. Requests use `urllib`, because importing the
`openai` SDK takes about a second. The scheduler has validated the spec and resolved the endpoint.
"""

import base64
import json
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from http.client import HTTPException, HTTPMessage, InvalidURL
from typing import IO, TYPE_CHECKING, Any, BinaryIO, NamedTuple, TextIO, TypedDict, override
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, OpenerDirector, Request, build_opener
lazy import ssl

lazy import mcp
lazy import truststore
lazy from anyio.from_thread import start_blocking_portal
lazy from ddgs import DDGS
lazy from ddgs.exceptions import DDGSException
lazy from mcp import types as mcp_types
lazy from mcp.shared.exceptions import RequestTimeoutError

from swarm_agent_steps import REDACTION_MARGIN_CHARS, JobDirectory
from swarm_data.hooks.steer import list_pending_notes, wait_at_checkpoint
from swarm_errors import (
    NotRunningError,
    SwarmError,
    UnavailableError,
    compute_backoff,
    format_suggestion,
    iterate_backoff,
    require_extra,
)
from swarm_paths import (
    DATA_DIRECTORY,
    Root,
    generate_id,
    open_private,
    read_file,
    read_tail,
    replace_file,
)
from swarm_rpc import MAX_PAYLOAD_BYTES, decode_json
from swarm_text import format_single_line, replace_surrogates
lazy from swarm_client import call_as_hop
lazy from swarm_config import (
    API_KEY_VARIABLES,
    JobSpec,
    apply_spawn_defaults,
    build_spawn_schema,
    get_search_backend,
    get_zhipu_search_endpoint,
    is_under,
    list_readable_roots,
    validate_tool_names,
)
lazy from swarm_output import read_job_result
lazy from swarm_streams import classify_provider_error, parse_reset_time
lazy from swarm_task import PENDING, RUNNING
lazy from swarm_tools import BOARD_TOOLS, HAND_OFF_TOOLS, Tool, build_tool, get_tool
lazy from swarm_validation import is_positive_number

if TYPE_CHECKING:
    from swarm_config import JsonObject, McpServerConfig
    from swarm_jobs import LlmSetup
    from swarm_operations import SubtaskRow

type Fields = dict[str, object]  # a JSON object that this module builds and only serializes
type Redact = Callable[[str], str]


# HTTP

MAX_REQUEST_ATTEMPTS = 3
MAX_RETRY_DELAY_S = 10  # for a longer one, the scheduler's hold frees the worker
MAX_RESPONSE_BYTES = 4 * MAX_PAYLOAD_BYTES


class ApiError(SwarmError):
    """An API returned an error or no response. The message is neither redacted nor truncated."""

    def __init__(self, message: str, http_status: int | None = None, retry_after: str = "") -> None:
        super().__init__(message)
        self.http_status = http_status
        self.retry_after = retry_after  # the HTTP header

    def compute_retry_delay(self, retry_index: int) -> float | None:
        """Return the seconds until the next attempt, or None if a prompt retry cannot succeed."""
        kind = classify_provider_error(str(self), self.http_status)
        if kind is None or kind.needs_person:
            return None
        reset_at = parse_reset_time(str(self), self.retry_after)
        if reset_at is None:
            return compute_backoff(retry_index, initial_s=0.5, max_s=MAX_RETRY_DELAY_S)
        delay_s = max(reset_at - time.time(), 0)
        return delay_s if delay_s <= MAX_RETRY_DELAY_S else None


class SameOriginRedirectHandler(HTTPRedirectHandler):
    """Follows only a redirect that keeps the method and the origin, so the key stays there."""

    @override
    def redirect_request(
        self, req: Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> Request:
        if code in (307, 308) and urlsplit(newurl)[:2] == urlsplit(req.full_url)[:2]:
            return Request(newurl, req.data, req.headers)
        raise ApiError(f"the API redirects to {newurl} (HTTP {code}); correct its base URL", code)


@cache
def _create_opener(scheme: str) -> OpenerDirector:
    """Return an opener that uses the system's proxies and certificates."""
    # Without a context, `HTTPSHandler` would load every certificate, even for plain HTTP.
    context_class = truststore.SSLContext if scheme == "https" else ssl.SSLContext
    https_handler = HTTPSHandler(context=context_class(ssl.PROTOCOL_TLS_CLIENT))
    return build_opener(SameOriginRedirectHandler, https_handler)


def post_json(
    base_url: str,
    api_key: str,
    path: str,
    body: Fields,
    timeout_s: float,
    headers: Mapping[str, str],
) -> JsonObject:
    """Send `body` to `path` under `base_url`, and return the response's JSON object.

    Raise `ApiError` if the request fails, and `SwarmError` if the response is not such an object.
    """
    try:
        url = urlsplit(base_url)
        authorization = f"Bearer {api_key}"
        credentials, _, host = url.netloc.rpartition("@")
        if credentials:
            authorization = f"Basic {base64.b64encode(unquote(credentials).encode()).decode()}"
        request = Request(
            url._replace(netloc=host, path=url.path.rstrip("/") + path).geturl(),
            replace_surrogates(json.dumps(body, ensure_ascii=False)).encode(),
            {
                "Accept": "application/json",
                "Authorization": authorization,
                "Content-Type": "application/json",
                "User-Agent": "onlyne-swarm",
                **headers,
            },
        )
        try:
            response = _create_opener(url.scheme).open(request, timeout=timeout_s)
        except HTTPError as error_response:
            response = error_response
        with response:
            text = response.read(MAX_RESPONSE_BYTES).decode(errors="replace")
            if response.length and len(text) < MAX_RESPONSE_BYTES:
                raise ConnectionError("the connection closed during the response")
    except (ValueError, InvalidURL) as error:
        raise SwarmError(f"the API's base URL is invalid ({error})") from None
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", None) or error
        raise ApiError(f"cannot connect to {host} ({cause})") from None
    if response.status >= 300:
        retry_after = response.headers.get("Retry-After", "")
        raise ApiError(f"status {response.status}: {text}", response.status, retry_after)
    with suppress(ValueError):
        if isinstance(value := decode_json(text), dict):
            return value
    raise SwarmError(f"the API response is not a JSON object: {text}")


def call_with_backoff[T](send_request: Callable[[], T]) -> T:
    """Call `send_request`, and repeat it after a transient `ApiError`."""
    for retry_index in range(MAX_REQUEST_ATTEMPTS - 1):
        try:
            return send_request()
        except ApiError as error:
            delay_s = error.compute_retry_delay(retry_index)
            if delay_s is None:
                raise
            time.sleep(delay_s)
    return send_request()


# Context files, and the tool `read_file`

SNIFF_BYTES = 8192
MAX_DIRECTORY_ENTRIES = 300
MAX_PAGE_CHARS = 60000
MAX_LINE_COUNT_BYTES = 4 * 2**20  # the lines of a larger file are not counted

TEXT_KIND = "text"
IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
}
UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")
JPEG_START_OF_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def detect_file_kind(head: bytes) -> str:
    """Return `TEXT_KIND`, an image's media type, or a description, from a file's first bytes."""
    for media_type, signature in IMAGE_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return media_type
    if head.startswith(UTF16_BYTE_ORDER_MARKS):
        return "UTF-16 text, which must be saved as UTF-8 to be read"
    return "binary" if b"\0" in head[:SNIFF_BYTES] else TEXT_KIND


def _load_context_file(name: str, path: str) -> tuple[str, str]:
    """Return the kind of the file at `path`, and its text; for an image, its content in base64."""

    def build_error(problem: str) -> SwarmError:
        return SwarmError(f"context_files: {name} is {problem}; use UTF-8 text or an image")

    try:
        with open(path, "rb") as file:
            content = file.read(MAX_PAYLOAD_BYTES + 1)
    except OSError as error:
        raise build_error(f"unreadable ({error.strerror})") from None
    if len(content) > MAX_PAYLOAD_BYTES:
        raise build_error(f"larger than {MAX_PAYLOAD_BYTES // 2**20} MiB")
    kind = detect_file_kind(content)
    if kind in IMAGE_SIGNATURES:
        return kind, base64.b64encode(content).decode()
    if kind != TEXT_KIND:
        raise build_error(kind)
    try:
        return kind, content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise build_error("not valid UTF-8") from None


def build_user_content(spec: JsonObject, redact: Redact) -> str | list[Fields]:
    """Return the content of the first user message: the context files, then the prompt.

    Raise `SwarmError` if a file cannot be included, so that the model never answers without it.
    """
    blocks = []
    image_parts: list[Fields] = []
    for name in spec.get("context_files", ()):
        kind, content = _load_context_file(name, os.path.join(spec["workdir"], name))
        if kind == TEXT_KIND:
            content = redact(content)
        else:
            url = f"data:{kind};base64,{content}"
            image_parts.append({"type": "image_url", "image_url": {"url": url}})
            content = f"[attached as image {len(image_parts)}]"
        quoted_name = json.dumps(name, ensure_ascii=False)
        blocks.append(f"<context path={quoted_name}>\n{content}\n</context>")
    text = "\n\n".join([*blocks, spec["user_prompt"]])
    if not image_parts:
        return text
    return [{"type": "text", "text": text}, *image_parts]


def build_read_file_tool(workdir: str, redact: Redact) -> Tool:
    """Return the tool `read_file`, which is confined to `workdir` or to `HIVE_READ_ROOTS`."""
    readable_roots = list_readable_roots(os.environ, workdir)

    def read_path(
        _: Root, path: str, offset: int = 1, limit: int = 2000, max_chars: int = MAX_PAGE_CHARS
    ) -> Fields:
        """Read up to `limit` lines of a file, or entries of a directory. `offset` starts at 1."""
        full_path = os.path.join(workdir, path)
        if "\0" in path or not is_under(full_path, readable_roots):
            raise SwarmError(
                f"path {path[:200]} is outside the readable directories: {', '.join(readable_roots)}"
            )
        if min(offset, limit, max_chars) < 1:
            raise SwarmError(
                f"offset ({offset}), limit ({limit}) and max_chars ({max_chars}) must be at least 1"
            )
        if os.path.isdir(full_path):
            entry_limit = min(limit, MAX_DIRECTORY_ENTRIES)
            return {"path": path, **_list_directory(full_path, offset, entry_limit)}
        size_bytes = os.path.getsize(full_path)
        if not os.path.isfile(full_path):
            raise SwarmError(f"path {path[:200]} is not a regular file or a directory")
        char_limit = min(max_chars, MAX_PAGE_CHARS)
        return {
            "path": path,
            **_read_regular_file(full_path, size_bytes, offset, limit, char_limit, redact),
        }

    return build_tool(read_path, name="read_file", read_only=True)


def _list_directory(path: str, offset: int, limit: int) -> Fields:
    """Return one page of entries, with subdirectories first. `offset` starts at 1."""
    entries = sorted((not entry.is_dir(), entry.name) for entry in os.scandir(path))
    end_index = offset - 1 + limit
    page = entries[offset - 1 : end_index]
    return {
        "kind": "folder",
        "entries": [name if is_file else f"{name}/" for is_file, name in page],
        "count": len(entries),
        "truncated": end_index < len(entries),
    }


def _read_regular_file(
    path: str, size_bytes: int, offset: int, limit: int, max_chars: int, redact: Redact
) -> Fields:
    """Return one page of a text file, or the metadata of any other file."""
    with open(path, "rb") as binary_file:
        kind = detect_file_kind(binary_file.read(SNIFF_BYTES))
        result: Fields = {"kind": kind, "bytes": size_bytes}
        if kind != TEXT_KIND:
            result["content"] = None
            if dimensions := read_image_dimensions(binary_file, kind):
                result |= dimensions._asdict()
            return result
    with open(path, encoding="utf-8-sig", errors="replace") as text_file:
        result |= read_text_page(text_file, offset, limit, max_chars, redact)
        text_file.seek(0)
        result["lines"] = sum(1 for _ in text_file) if size_bytes < MAX_LINE_COUNT_BYTES else None
    return result


def read_text_page(file: TextIO, offset: int, limit: int, max_chars: int, redact: Redact) -> Fields:
    """Read whole lines from line number `offset`, up to `limit` lines and `max_chars` characters.

    A first line that exceeds `max_chars` is redacted and truncated, so that paging always advances.
    """
    _skip_lines(file, offset - 1)
    lines: list[str] = []
    remaining_chars = max_chars
    next_line = file.readline(remaining_chars + 1)
    while next_line and len(lines) < limit and len(next_line) <= remaining_chars:
        lines.append(next_line)
        remaining_chars -= len(next_line)
        next_line = file.readline(remaining_chars + 1)

    notes = []
    if next_line and not lines:
        if not next_line.endswith("\n"):
            next_line += file.readline(REDACTION_MARGIN_CHARS)
        lines.append(redact(next_line)[:max_chars])
        notes.append(f"line {offset} exceeds max_chars ({max_chars}) and is truncated")
    content = "".join(lines)
    if "\ufffd" in content:
        notes.append("bytes that are not valid UTF-8 are replaced with \ufffd")
    page: Fields = {"offset": offset, "content": content, "truncated": bool(next_line)}
    if next_line:
        page["next_offset"] = offset + len(lines)
    if notes:
        page["note"] = "; ".join(notes)
    return page


def _skip_lines(file: TextIO, line_count: int) -> None:
    while line_count > 0:
        chunk = file.readline(MAX_PAGE_CHARS)  # bounded, because one line may exceed memory
        if not chunk:
            return
        if chunk.endswith("\n"):
            line_count -= 1


class ImageDimensions(NamedTuple):
    width: int
    height: int


def read_image_dimensions(file: BinaryIO, kind: str) -> ImageDimensions | None:
    """Parse a PNG, GIF or JPEG header. Return None for another `kind` or a truncated header."""
    file.seek(0)
    try:
        match kind:
            case "image/png":
                return ImageDimensions(*struct.unpack(">16xII", file.read(24)))
            case "image/gif":
                return ImageDimensions(*struct.unpack("<6xHH", file.read(10)))
            case "image/jpeg":
                return _read_jpeg_dimensions(file)
            case _:
                return None
    except struct.error:
        return None


def _read_jpeg_dimensions(file: BinaryIO) -> ImageDimensions:
    file.seek(2)  # the start-of-image marker
    while True:
        marker, segment_bytes = struct.unpack(">xBH", file.read(4))
        if marker in JPEG_START_OF_FRAME_MARKERS:
            height, width = struct.unpack(">xHH", file.read(5))
            return ImageDimensions(width, height)
        file.seek(max(segment_bytes - 2, 0), os.SEEK_CUR)  # the length includes its own 2 bytes


# The tools of an external MCP server

MAX_TOOL_NAME_CHARS = 64  # the chat API's limit on a function name
DEFAULT_MCP_TIMEOUT_S = 60
MCP_LOG_TAIL_LINES = 5
MCP_INHERITED_VARIABLES = ("MDCG_ROOT", "ONLYNE_SWARM_TASK", "ONLYNE_SWARM_ROOT")
TEXT_MEDIA_TYPE_PATTERN = r"text/.*|application/(.*\+)?(json|xml|yaml)\b.*"


def start_mcp_server(
    exit_stack: ExitStack,
    server_name: str,
    server: McpServerConfig,
    env: dict[str, str],
    cwd: str,
    job: JobDirectory,
) -> dict[str, Tool]:
    """Start `server`, and return the tools in its allow-list. It runs until `exit_stack` closes."""
    require_extra("mcp")
    call_timeout_s = server.get("timeout_s", DEFAULT_MCP_TIMEOUT_S)
    start_timeout_s = max(call_timeout_s, DEFAULT_MCP_TIMEOUT_S)
    log_path = f"{job.path}/mcp_{_sanitize_name(server_name)}.log"
    log_file = exit_stack.enter_context(open(log_path, "w", opener=open_private))  # noqa: SIM115

    def build_error(action: str, error: Exception, timeout_s: float) -> SwarmError:
        causes = dict.fromkeys(_describe_mcp_errors(error, timeout_s))
        message = f"the MCP server {server_name} {action} ({'; '.join(causes)})"
        log_tail = job.redact_text(read_tail(log_path, REDACTION_MARGIN_CHARS))
        if log_lines := log_tail.strip().splitlines()[-MCP_LOG_TAIL_LINES:]:
            message += f"; its stderr ends with: {' '.join(log_lines)[-MAX_SNIPPET_CHARS:]}"
        return SwarmError(message)

    portal = exit_stack.enter_context(start_blocking_portal())
    program, *arguments = server["command"]
    parameters = mcp.StdioServerParameters(command=program, args=arguments, env=env, cwd=cwd)
    try:
        client = mcp.Client(
            mcp.stdio_client(parameters, log_file), read_timeout_seconds=start_timeout_s
        )
        exit_stack.enter_context(portal.wrap_async_context_manager(client))
        pages = [portal.call(client.list_tools)]
        while cursor := pages[-1].next_cursor:
            pages.append(portal.call(partial(client.list_tools, cursor=cursor)))
    except Exception as error:
        raise build_error("failed to start", error, start_timeout_s) from None
    available_tools = {tool.name: tool for page in pages for tool in page.tools}
    allowed_arguments = server.get("arguments", {})

    def call_tool(tool_name: str, _: Root, tool_arguments: JsonObject) -> Fields:
        validate_allowed_arguments(tool_arguments, allowed_arguments.get(tool_name, {}))
        try:
            result = portal.call(client.call_tool, tool_name, tool_arguments, call_timeout_s)
        except Exception as error:
            raise build_error("returned no result", error, call_timeout_s) from None
        if result.is_error:
            raise SwarmError(format_mcp_result(result))
        return {"content": format_mcp_result(result)}

    tools = {}
    for tool_name in server["tools"]:
        definition = available_tools.get(tool_name)
        if definition is None:
            suggestion = format_suggestion(tool_name, available_tools)
            raise SwarmError(f"the MCP server {server_name} has no tool {tool_name}; {suggestion}")
        schema = restrict_schema(definition.input_schema, allowed_arguments.get(tool_name, {}))
        tools[format_function_name(server_name, tool_name)] = Tool(
            definition.description or "", schema, partial(call_tool, tool_name)
        )
    return tools


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[-MAX_TOOL_NAME_CHARS:]


def format_function_name(server_name: str, tool_name: str) -> str:
    """Return `<server>_<tool>`, without repeating a tool name that ends `server_name`."""
    return _sanitize_name(f"{server_name.removesuffix(f'_{tool_name}')}_{tool_name}")


def restrict_schema(schema: JsonObject, allowed_values: Mapping[str, list[Any]]) -> JsonObject:
    """Return `schema` with each parameter in `allowed_values` as a required enumeration."""
    if not allowed_values:
        return schema
    properties = dict(schema.get("properties") or {})
    for name, values in allowed_values.items():
        declaration = properties.get(name)
        properties[name] = (declaration if isinstance(declaration, dict) else {}) | {"enum": values}
    required = dict.fromkeys([*(schema.get("required") or ()), *allowed_values])
    return schema | {"properties": properties, "required": list(required)}


def validate_allowed_arguments(
    arguments: JsonObject, allowed_values: Mapping[str, list[Any]]
) -> None:
    """Raise `SwarmError` unless `arguments` sets each limited parameter to an allowed value.

    An omitted parameter is rejected too, because the server's default may not be allowed.
    """
    for name, values in allowed_values.items():
        encode = partial(json.dumps, ensure_ascii=False, sort_keys=True)  # keeps true apart from 1
        received = encode(arguments[name]) if name in arguments else "omitted"
        if received not in map(encode, values):
            raise SwarmError(f"{name} must be one of {encode(values)}, not {received}")


def _describe_mcp_errors(error: BaseException, timeout_s: float) -> Iterator[str]:
    """Yield each cause in `error`, which the SDK wraps in nested exception groups."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _describe_mcp_errors(member, timeout_s)
    elif isinstance(error, RequestTimeoutError):
        yield f"no response within its timeout_s of {timeout_s:g} s; it may still be working"
    else:
        yield str(error) or type(error).__name__


def format_mcp_result(result: mcp_types.CallToolResult) -> str:
    """Return each content block as text, and the structured content if no text block has it."""
    parts = list(map(_format_mcp_block, result.content))
    has_text = any(block.type == "text" and block.text.strip() for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _format_mcp_block(block: mcp_types.ContentBlock) -> str:
    if isinstance(block, mcp_types.TextContent):
        return block.text
    if isinstance(block, mcp_types.ResourceLink):
        return f"[resource link {block.name}: {block.uri}] {block.description or ''}".strip()
    if not isinstance(block, mcp_types.EmbeddedResource):
        return _describe_binary_content(block.type, block.mime_type, block.data)
    resource = block.resource
    if isinstance(resource, mcp_types.TextResourceContents):
        text = resource.text
    elif re.fullmatch(TEXT_MEDIA_TYPE_PATTERN, resource.mime_type or ""):
        text = base64.b64decode(resource.blob).decode(errors="replace")
    else:
        text = _describe_binary_content("data", resource.mime_type, resource.blob)
    return f"[resource {resource.uri}]\n{text}"


def _describe_binary_content(kind: str, media_type: str | None, base64_text: str) -> str:
    size_bytes = len(base64_text.rstrip("=")) * 3 // 4
    return f"[{kind} of {size_bytes} bytes ({media_type or 'binary'}), which cannot be shown]"


def _build_mcp_server_env(spec: JobSpec, template_variables: list[str]) -> dict[str, str]:
    """Return the variables that an MCP server inherits. They exclude the API keys."""
    env = {}
    if spec.mdcg_root is not None:
        env["MDCG_ROOT"] = spec.mdcg_root  # a default: the environment takes precedence
    for name in (*template_variables, *MCP_INHERITED_VARIABLES):
        if name in os.environ and name not in API_KEY_VARIABLES:
            env[name] = os.environ[name]
    return env


# The tool `web_search`

SEARCH_TIMEOUT_S = 30
MAX_SEARCH_RESULTS = 10
MAX_SNIPPET_CHARS = 500
MAX_ZHIPU_QUERY_CHARS = 70


class SearchHit(NamedTuple):
    title: str
    url: str
    text: str


def build_web_search_tool(requested_backend: str | None) -> Tool:
    """Return the tool `web_search`. `HIVE_WEB_SEARCH` overrides `requested_backend`."""

    def search_web(_: Root, query: str, count: int = 5) -> Fields:
        """Search the web, and return up to `count` results (at most 10)."""
        backend = get_search_backend(os.environ, requested_backend)
        count = max(1, min(count, MAX_SEARCH_RESULTS))
        search = _search_zhipu if backend == "zhipu" else _search_duckduckgo
        results = [
            {"title": hit.title, "url": hit.url, "snippet": hit.text[:MAX_SNIPPET_CHARS]}
            for hit in search(query, count)[:count]
        ]
        return {"backend": backend, "results": results}

    return build_tool(search_web, name="web_search", read_only=True)


def _search_zhipu(query: str, count: int) -> list[SearchHit]:
    if len(query) > MAX_ZHIPU_QUERY_CHARS:
        raise SwarmError(
            f"query has {len(query)} characters, and the limit is {MAX_ZHIPU_QUERY_CHARS}; shorten it"
        )
    body = {
        "search_query": query,
        "search_engine": "search_std",
        "search_intent": False,
        "count": count,
    }
    endpoint = get_zhipu_search_endpoint(os.environ)
    response = call_with_backoff(
        lambda: post_json(
            endpoint.base_url, endpoint.api_key, "/web_search", body, SEARCH_TIMEOUT_S, {}
        )
    )
    hits = response["search_result"]
    return [SearchHit(hit["title"], hit["link"], hit["content"]) for hit in hits]


def _search_duckduckgo(query: str, count: int) -> list[SearchHit]:
    try:
        hits = DDGS(timeout=SEARCH_TIMEOUT_S).text(query, backend="duckduckgo", max_results=count)
    except DDGSException as error:  # ddgs reports any HTTP status but 200 as an empty search
        raise SwarmError(
            f"DuckDuckGo returned nothing ({error}); it may be throttling requests, "
            "so this does not show that the query has no results"
        ) from None
    return [SearchHit(hit["title"], hit["href"], hit["body"]) for hit in hits]


# An orchestrator's tools. The scheduler enforces what it may spawn and which subtasks it may read.

SCHEDULER_RETRY_INTERVAL_S = 0.5
SUBTASK_HEAD_CHARS = 200
SUBTASK_RECENT_CALL_COUNT = 6
SUBTASK_RESULT_FIELDS = ("ok", "error", "handoff_ready", "usage")


def build_subtask_tools() -> dict[str, Tool]:
    return {
        "spawn_subtask": Tool(
            "Start a subtask, and return its job_id without waiting. It sees only its own prompt. "
            "`model` and `tools` default to yours, and `tools` must be a subset of yours.",
            build_spawn_schema(["user_prompt"]),
            _spawn_subtask,
        ),
        "poll_subtasks": build_tool(_poll_subtasks, read_only=True),
        "read_full": build_tool(_read_subtask_result, name="read_full", read_only=True),
    }


def _call_with_retry(root: Root, operation: str, **arguments: object) -> JsonObject:
    """Call a hop operation, retrying while the scheduler is down, so that no tool round is lost."""
    while True:
        try:
            return call_as_hop(root, operation, **arguments)
        except NotRunningError, UnavailableError:
            time.sleep(SCHEDULER_RETRY_INTERVAL_S)


def _spawn_subtask(root: Root, raw_spec: JsonObject) -> Fields:
    spec = apply_spawn_defaults(raw_spec)
    response = _call_with_retry(root, "spawn", spec=spec, new_id=generate_id())
    result: Fields = {"job_id": response["task_id"]}
    if response["repeat"]:
        result["note"] = "an earlier attempt already started this subtask"
    return result


def _fetch_subtasks(root: Root, job_ids: list[str] | None) -> list[SubtaskRow]:
    """Return the subtasks in `job_ids`, or all. The id of any attempt selects the latest one."""
    subtasks: list[SubtaskRow] = _call_with_retry(root, "subtasks")["subtasks"]
    if not job_ids:
        return subtasks
    subtasks_by_id = {task_id: subtask for subtask in subtasks for task_id in subtask["tries"]}
    for job_id in job_ids:
        if job_id not in subtasks_by_id:
            raise SwarmError(
                f"job_id {job_id[:80]} is not one of your subtasks; call poll_subtasks to list them"
            )
    return [subtasks_by_id[job_id] for job_id in job_ids]


def _is_active(subtask: SubtaskRow) -> bool:
    return subtask["state"] in (PENDING, RUNNING)


def _select_status_fields(subtask: SubtaskRow) -> Fields:
    return {name: value for name, value in subtask.items() if name != "tries"}


def _poll_subtasks(
    root: Root, job_ids: list[str] | None = None, full: bool = False, wait_s: float = 120
) -> Fields:
    """Wait up to `wait_s` seconds for your subtasks to end, and return a summary of each."""
    deadline = time.monotonic() + wait_s
    delays_s = iterate_backoff(initial_s=0.025, max_s=1, factor=1.3)
    while True:
        subtasks = _fetch_subtasks(root, job_ids)
        active_count = sum(map(_is_active, subtasks))
        if not active_count or time.monotonic() >= deadline:
            break
        time.sleep(next(delays_s))
    summaries = [_summarize_subtask(root, subtask, has_full_content=full) for subtask in subtasks]
    return {"active": active_count, "children": summaries}


def _summarize_subtask(root: Root, subtask: SubtaskRow, *, has_full_content: bool) -> Fields:
    summary = _select_status_fields(subtask)
    if _is_active(subtask):
        return summary
    hop_directory = root.get_hop_directory(subtask["job_id"])
    result = read_job_result(hop_directory)
    summary |= {name: result[name] for name in SUBTASK_RESULT_FIELDS if name in result}

    content = str(result.get("content") or "")
    if has_full_content:
        summary["content"] = content
    else:
        summary["content_head"] = content[:SUBTASK_HEAD_CHARS]
        if len(content) > SUBTASK_HEAD_CHARS:
            summary["hint"] = "call read_full for the full content"

    tool_trace = result.get("tool_trace") or []
    summary["tool_calls"] = len(tool_trace)
    summary["tool_trace"] = [
        {name: entry.get(name) for name in ("tool", "ok", "brief")}
        for entry in tool_trace[-SUBTASK_RECENT_CALL_COUNT:]
    ]
    summary["result_path"] = f"{hop_directory}/result.json"
    return summary


def _read_subtask_result(root: Root, job_id: str, max_chars: int = 20000) -> Fields:
    """Return the full result of your subtask `job_id`, up to `max_chars` characters."""
    [subtask] = _fetch_subtasks(root, [job_id])
    if _is_active(subtask):
        return _select_status_fields(subtask)
    result = read_job_result(root.get_hop_directory(subtask["job_id"]))
    result.pop("result", None)  # a duplicate of `content`
    # `content` comes first, so that truncation removes the other fields before it.
    text = json.dumps({"content": result.get("content")} | result, ensure_ascii=False)
    return {"chars": len(text), "truncated": len(text) > max_chars, "result": text[:max_chars]}


# The model

DEFAULT_REQUEST_TIMEOUT_S = 600
REQUEST_FIELDS = ("model", "reasoning_effort", "max_tokens", "temperature", "thinking")
BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1200
OPENAI_HOST_PATTERN = r"(?i)https://([\w.-]+\.)?(api\.openai|openai\.azure)\.com([:/]|$)"
# The error of OpenAI, Zhipu (code 1261), DeepSeek, OpenRouter, vLLM, Anthropic, Gemini or llama.cpp.
CONTEXT_OVERFLOW_PATTERN = (
    r"""(?i)context.(length|window).exceeded|"code": ?"?1261\b|maximum context length"""
    r"|prompt is too long|exceeds the (maximum number of tokens|available context|context window)"
)
# A provider that fails during a response has already sent the status 200.
OUTAGE_FINISH_REASONS = ("error", "insufficient_system_resource", "network_error")
ABORTED_FINISH_REASONS = ("abort", "content_filter", "sensitive")


class ContextOverflowError(SwarmError):
    """The conversation exceeds the model's context window."""


class Completion(NamedTuple):
    message: dict[str, Any]
    finish_reason: str

    @property
    def tool_calls(self) -> list[JsonObject]:
        calls = self.message.get("tool_calls")
        if not isinstance(calls, list) or self.finish_reason in ABORTED_FINISH_REASONS:
            return []
        return [call for call in calls if isinstance(call, dict)]


def _get_object(container: JsonObject, name: str) -> JsonObject:
    """Return the field `name` of `container` if it is an object, or else an empty object."""
    value = container.get(name)
    return value if isinstance(value, dict) else {}


def _get_first_choice(response: JsonObject) -> JsonObject:
    match response.get("choices"):
        case [dict(choice), *_]:
            return choice
        case _:
            return {}


def parse_completion(response: JsonObject) -> Completion:
    """Return the first choice of a `response` with status 200, or raise the error in it."""
    choice = _get_first_choice(response)
    finish_reason = str(choice.get("finish_reason") or "")
    if error := response.get("error") or choice.get("error"):
        code = str(error.get("code")) if isinstance(error, dict) else ""
        http_status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
        raise ApiError(f"the API returned {json.dumps(error, ensure_ascii=False)}", http_status)
    if finish_reason in OUTAGE_FINISH_REASONS:
        raise ApiError(f"the API aborted the response (finish_reason: {finish_reason})", 503)
    if finish_reason == "model_context_window_exceeded":
        raise ContextOverflowError(f"finish_reason: {finish_reason}")
    if not isinstance(choice.get("message"), dict):
        text = json.dumps(response, ensure_ascii=False)
        raise SwarmError(f"the API response is not a chat completion: {text}")
    return Completion(choice["message"], finish_reason)


class UsageRecord(TypedDict):
    """The record of one model call in `progress.jsonl`."""

    model: str
    tokens: int
    input_tokens: int  # includes the cached tokens
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    cost_usd: float | None
    is_estimated: bool  # the response has no token counts


def _select_counts(fields: JsonObject) -> dict[str, int]:
    return {name: value for name, value in fields.items() if type(value) is int and value >= 0}


def parse_usage(response: JsonObject, model: str, context_tokens: int) -> UsageRecord | None:
    """Return the usage in `response`, or None if it has neither token counts nor a message.

    `model` and `context_tokens` describe the request, and replace what `response` omits.
    """
    usage = _get_object(response, "usage")
    counts = _select_counts(usage) | _select_counts(_get_object(usage, "prompt_tokens_details"))
    input_tokens = counts.get("prompt_tokens", 0)
    output_tokens = counts.get("completion_tokens", 0)
    total_tokens = max(counts.get("total_tokens", 0), input_tokens + output_tokens)
    is_estimated = not total_tokens
    if is_estimated:
        message = _get_object(_get_first_choice(response), "message")
        if not _extract_message_text(message) and not message.get("tool_calls"):
            return None
        input_tokens = context_tokens
        output_tokens = estimate_token_count(message)
        total_tokens = input_tokens + output_tokens
    cost_usd = usage.get("cost")  # OpenRouter's
    reported_model = response.get("model")
    return {
        "model": reported_model if isinstance(reported_model, str) and reported_model else model,
        "tokens": total_tokens,
        "input_tokens": input_tokens,
        # The second name is DeepSeek's.
        "cache_read_tokens": counts.get("cached_tokens", counts.get("prompt_cache_hit_tokens", 0)),
        "cache_write_tokens": counts.get("cache_write_tokens", 0),
        "output_tokens": output_tokens,
        "cost_usd": cost_usd if cost_usd and is_positive_number(cost_usd) else None,
        "is_estimated": is_estimated,
    }


class ModelClient:
    """Sends the chat completion requests of `spec`, with the parameters that the API accepts."""

    def __init__(self, spec: JsonObject, headers: Mapping[str, str]) -> None:
        base_url = os.environ["ONLYNE_SWARM_API_BASE"]
        self._post = partial(
            post_json,
            base_url,
            os.environ["ONLYNE_SWARM_API_KEY"],
            "/chat/completions",
            timeout_s=spec.get("timeout_s", DEFAULT_REQUEST_TIMEOUT_S),
            headers=headers,
        )
        self._options: Fields = {name: spec[name] for name in REQUEST_FIELDS if name in spec}
        # OpenAI's reasoning models reject max_tokens, and other APIs may ignore the newer name.
        if "max_tokens" in spec and re.match(OPENAI_HOST_PATTERN, base_url):
            self._rename_token_limit()

    def _rename_token_limit(self) -> None:
        self._options["max_completion_tokens"] = self._options.pop("max_tokens")

    def send_request(self, messages: list[Any], tools: Mapping[str, Tool]) -> JsonObject:
        """Return the response. Raise `ApiError`, `ContextOverflowError` or `SwarmError`."""
        body: Fields = {"messages": messages}
        if tools:
            body["tools"] = [_build_tool_definition(name, tool) for name, tool in tools.items()]
        while True:
            try:
                return self._post(body | self._options)
            except ApiError as error:
                if error.http_status not in (400, 422) or not self._adapt_options(str(error)):
                    raise

    def _adapt_options(self, error_text: str) -> bool:
        """Change the option that `error_text` rejects. Return False if there is none to change."""
        if "max_tokens" in self._options and "max_completion_tokens" in error_text:
            self._rename_token_limit()
            return True
        # Some models accept tools only with the effort none. The spec's own value is never changed.
        rejects_default_effort = "reasoning_effort" in error_text and "tools" in error_text
        if rejects_default_effort and "reasoning_effort" not in self._options:
            self._options["reasoning_effort"] = "none"
            return True
        return False


def _build_tool_definition(name: str, tool: Tool) -> Fields:
    function = {"name": name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


# The chat

DEFAULT_MAX_TOOL_ROUNDS = 5
MAX_ARGUMENT_DEPTH = 100  # arguments are copied into result.json, whose nesting is also limited
MAX_TOOL_RESULT_CHARS = 4000
MAX_ERROR_CHARS = 2000
MAX_PROGRESS_SUMMARY_BYTES = 12000

SELF_LIMITING_TOOLS = ("read_file", "poll_subtasks", "read_full")  # exempt from truncation
TURN_ENDING_TOOLS = ("swarm_complete", "swarm_quit", "swarm_ask")
FINAL_ANSWER_PROMPT = "No more tools can be called. Give your final answer now, from what you have."
INTERRUPTED_CALL_ERROR = "the agent was stopped during this call, which may have taken effect"
SKIPPED_CALL_ERROR = "this call was not run, because an earlier call ended your turn"


class ResumeError(SwarmError):
    """The saved conversation is missing or corrupt."""


class ToolCallResult(NamedTuple):
    ok: bool
    arguments: Any  # the decoded JSON, or the model's text if that is not valid JSON
    text: str  # the redacted JSON that the model receives


class ToolTraceEntry(TypedDict):
    """One element of `tool_trace` in `result.json`."""

    round: int
    tool: str
    args: object
    ok: bool
    brief: str
    result: str


class Conversation:
    """What a later launch needs to continue a chat. Each attribute is a JSON value."""

    def __init__(self) -> None:
        self.messages: list[Any] = []
        self.context_tokens = 0  # an estimate
        self.usage: dict[str, int] = {}
        self.tool_trace: list[ToolTraceEntry] = []
        self.progress_notes: list[str] = []
        self.round_count = 0
        self.earlier_round_count = 0  # of turns that have ended; `max_tool_rounds` excludes them
        self.pending_calls: list[JsonObject] = []  # the tool calls that have no result yet
        self.is_call_started = False  # the first pending call may have taken effect
        self.queued_notes: list[str] = []  # these follow the results of `pending_calls`
        self.final_result: Fields | None = None

    def append_message(self, message: Fields) -> None:
        self.context_tokens += estimate_token_count(message)
        self.messages.append(message)

    def load_file(self, path: str) -> None:
        """Replace the attributes with those that were saved at `path`, or raise `ResumeError`."""
        try:
            with open(path, "rb") as file:
                saved = json.load(file)
            vars(self).update({name: saved[name] for name in vars(self)})
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ResumeError(f"cannot load the conversation {path} ({error})") from None

    def save_file(self, path: str) -> None:
        """Write the attributes to `path`. An error is printed, and does not fail the job."""
        try:
            replace_file(path, json.dumps(vars(self)).encode())
        except OSError as error:
            print(f"cannot save the conversation: {error}", file=sys.stderr)


class Chat:
    """The conversation of one job. The MCP servers that it starts run until `exit_stack` closes."""

    def __init__(self, job: JobDirectory, exit_stack: ExitStack) -> None:
        self._job = job
        self._exit_stack = exit_stack
        self._spec = job.spec
        self._setup: LlmSetup = json.loads(read_file(f"{job.path}/setup.json") or b"")
        self._root = Root(os.environ["ONLYNE_SWARM_ROOT"])
        self._tools: dict[str, Tool] = {}
        self._conversation = Conversation()

    @property
    def progress_fields(self) -> Fields:
        """The fields that the result has even if the job fails or is killed."""
        return {
            "usage": self._conversation.usage,
            "tool_trace": self._conversation.tool_trace,
            "tool_rounds": self._conversation.round_count,
        }

    def run(self) -> Fields:
        """Run the chat until a final answer, a turn-ending tool call or a hand-off.

        Return the fields of the result. Raise `SwarmError` on failure.
        """
        conversation = self._conversation
        client = ModelClient(self._spec, self._setup["headers"])
        self._open_conversation()
        self._tools = self._load_tools()
        token_budget = self._spec.get("context_budget_tokens")
        while True:
            if result := self._run_pending_calls():
                return result
            if conversation.final_result is None:
                wait_at_checkpoint(self._job.path)
            self._deliver_notes()
            if conversation.final_result is not None:
                return self._report_final_result(conversation.final_result)
            if token_budget is not None and conversation.context_tokens > token_budget:
                return self._hand_off("context_budget", f"context_budget_tokens ({token_budget:,})")
            try:
                call_with_backoff(partial(self._request_completion, client))
            except ContextOverflowError as error:
                limit = f"the context window of {self._spec['model']}"
                if not conversation.round_count:
                    raise SwarmError(f"the prompt exceeds {limit}; shorten it ({error})") from None
                return self._hand_off("context_window", limit)

    def _load_tools(self) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        for name in dict.fromkeys(self._spec.get("tools", ())):
            tools |= self._load_tool_group(name)
        if self._setup["is_orchestrator"]:
            tools |= build_subtask_tools()
        if self._setup["hands_off"]:
            tools |= HAND_OFF_TOOLS
        return tools

    def _load_tool_group(self, name: str) -> Mapping[str, Tool]:
        """Return the tools that one element of the spec's `tools` enables."""
        spec = JobSpec.from_json(self._spec)
        match name:
            case "read_file":
                return {name: build_read_file_tool(spec.workdir, self._job.redact_text)}
            case "web_search":
                return {name: build_web_search_tool(spec.web_search_backend)}
            case "board":
                return BOARD_TOOLS
            case _:
                validate_tool_names([name], self._setup["mcp"])  # the template may have changed
                env = _build_mcp_server_env(spec, self._setup["variables"])
                server = self._setup["mcp"][name]
                return start_mcp_server(
                    self._exit_stack, name, server, env, spec.workdir, self._job
                )

    # Messages

    def _open_conversation(self) -> None:
        """Load the conversation of an earlier launch, or begin one with the prompts."""
        conversation = self._conversation
        resume_notes = self._setup["resume_notes"]
        if resume_notes is not None:
            conversation.load_file(self._setup["conversation_file"])
            conversation.queued_notes += resume_notes
            self._job.append_progress("resume", round=conversation.round_count)
            return
        conversation.progress_notes = self._setup["card"]
        system_prompt = self._spec.get("system_prompt", "")
        if self._setup["is_orchestrator"]:
            instructions = read_file(f"{DATA_DIRECTORY}/prompts/orchestrator.md") or b""
            system_prompt += "\n\n" + instructions.decode()
        if system_prompt.strip():
            conversation.append_message({"role": "system", "content": system_prompt.lstrip("\n")})
        user_content = build_user_content(self._spec, self._job.redact_text)
        conversation.append_message({"role": "user", "content": user_content})

    def _save_progress(self) -> None:
        self._conversation.save_file(self._setup["conversation_file"])
        self._job.write_partial_result(self.progress_fields)

    def _deliver_notes(self) -> None:
        """Append the queued notes and the pending note files. They begin a new turn."""
        conversation = self._conversation
        paths = list_pending_notes(self._job.path)
        texts = [(read_file(path) or b"").decode(errors="replace") for path in paths]
        if notes := [*conversation.queued_notes, *texts]:
            conversation.append_message({"role": "user", "content": "\n\n".join(notes)})
            conversation.progress_notes += (
                f"You were told: {self._format_head(note, 600)}" for note in notes
            )
            conversation.queued_notes = []
            conversation.earlier_round_count = conversation.round_count
            conversation.final_result = None
        self._save_progress()
        for path in paths:
            with suppress(FileNotFoundError):
                os.rename(path, f"{path.removesuffix('.pending')}.delivered")

    def _format_head(self, text: str, max_chars: int) -> str:
        return format_single_line(self._job.redact_text(text), max_chars)

    def _request_completion(self, client: ModelClient) -> None:
        """Make one model call, and add its tool calls or its answer to the conversation."""
        conversation = self._conversation
        turn_round_count = conversation.round_count - conversation.earlier_round_count
        is_forced = turn_round_count >= self._spec.get("max_tool_rounds", DEFAULT_MAX_TOOL_ROUNDS)
        if is_forced and conversation.messages[-1]["content"] != FINAL_ANSWER_PROMPT:
            conversation.append_message({"role": "user", "content": FINAL_ANSWER_PROMPT})
        usage = None
        try:
            response = client.send_request(conversation.messages, {} if is_forced else self._tools)
            usage = parse_usage(response, self._spec["model"], conversation.context_tokens)
            if usage:
                self._add_usage(usage, _select_counts(_get_object(response, "usage")))
            self._add_completion(parse_completion(response), is_forced=is_forced)
            self._save_progress()
        except ApiError as error:
            if error.http_status != 429 and re.search(CONTEXT_OVERFLOW_PATTERN, str(error)):
                raise ContextOverflowError(str(error)) from None
            raise
        finally:
            if usage:  # after the response is saved, because this record may suspend the hop
                self._job.append_progress("usage", **usage)

    def _add_usage(self, usage: UsageRecord, reported_counts: dict[str, int]) -> None:
        conversation = self._conversation
        counts = reported_counts | {
            "prompt_tokens": usage["input_tokens"],
            "completion_tokens": usage["output_tokens"],
            "total_tokens": usage["tokens"],
        }
        if usage["is_estimated"]:
            counts["estimated_tokens"] = usage["tokens"]
        for name, count in counts.items():
            conversation.usage[name] = conversation.usage.get(name, 0) + count
        conversation.context_tokens = max(conversation.context_tokens, usage["input_tokens"])

    def _add_completion(self, completion: Completion, *, is_forced: bool) -> None:
        conversation = self._conversation
        text = _extract_message_text(completion.message)
        if is_forced or not completion.tool_calls:
            conversation.final_result = _build_final_result(
                completion, self._spec.get("max_tokens")
            )
            if is_forced:
                conversation.final_result["forced_final"] = True
            conversation.append_message({"role": "assistant", "content": text})
            return
        conversation.round_count += 1
        conversation.pending_calls = completion.tool_calls
        # A reasoning model needs its reasoning fields back, so every non-null field is kept.
        fields = {name: value for name, value in completion.message.items() if value is not None}
        conversation.append_message(fields | {"role": "assistant"})
        if comment := self._format_head(text, 600):
            conversation.progress_notes.append(f"You noted: {comment}")

    # Tool calls

    def _run_pending_calls(self) -> Fields | None:
        """Run the calls of the current round. Return the job's result if one ends the turn."""
        conversation = self._conversation
        job_result: Fields | None = None
        while conversation.pending_calls:
            call = conversation.pending_calls[0]
            function = _get_object(call, "function")
            tool_name = str(function.get("name"))
            raw_arguments = function.get("arguments") or "{}"
            if not isinstance(raw_arguments, str):
                raw_arguments = json.dumps(raw_arguments)
            is_repeatable = tool_name in self._tools and self._tools[tool_name].read_only
            if job_result is not None:
                result = self._build_call_error(raw_arguments, SKIPPED_CALL_ERROR)
            elif conversation.is_call_started and not is_repeatable:
                result = self._build_call_error(raw_arguments, INTERRUPTED_CALL_ERROR)
            else:
                conversation.is_call_started = True
                self._save_progress()
                result = self._call_tool(tool_name, raw_arguments)
            conversation.append_message(
                {"role": "tool", "tool_call_id": call.get("id"), "content": result.text}
            )
            del conversation.pending_calls[0]
            conversation.is_call_started = False
            self._record_tool_call(tool_name, raw_arguments, result)
            self._save_progress()
            if result.ok and tool_name in TURN_ENDING_TOOLS:
                job_result = {"content": result.arguments.get("text", "")}
        return job_result

    def _call_tool(self, tool_name: str, raw_arguments: str) -> ToolCallResult:
        """Run one tool. Any exception becomes an error result, so that the model can correct it."""
        arguments: object = raw_arguments
        try:
            arguments = decode_json(raw_arguments, MAX_ARGUMENT_DEPTH)
            if not isinstance(arguments, dict):
                raise SwarmError("the arguments must be a JSON object")
            output = get_tool(self._tools, tool_name).run(self._root, arguments)
        except json.JSONDecodeError as error:
            return self._build_call_error(arguments, f"the arguments are not valid JSON ({error})")
        except Exception as error:
            return self._build_call_error(arguments, str(error) or repr(error))
        response = {"ok": True} | (output if isinstance(output, dict) else {"result": output})
        text = self._format_response(response, is_limited=tool_name not in SELF_LIMITING_TOOLS)
        return ToolCallResult(bool(response["ok"]), arguments, text)

    def _build_call_error(self, arguments: object, message: str) -> ToolCallResult:
        text = self._format_response({"ok": False, "error": message}, is_limited=True)
        return ToolCallResult(False, arguments, text)

    def _format_response(self, response: Mapping[str, object], *, is_limited: bool) -> str:
        text = self._job.redact_text(replace_surrogates(json.dumps(response, ensure_ascii=False)))
        if is_limited and len(text) > MAX_TOOL_RESULT_CHARS:
            return text[:MAX_TOOL_RESULT_CHARS] + "[truncated]"
        return text

    def _record_tool_call(self, tool_name: str, raw_arguments: str, result: ToolCallResult) -> None:
        """Add the call to the tool trace, to `progress.jsonl` and to the progress notes."""
        conversation = self._conversation
        conversation.tool_trace.append(
            ToolTraceEntry(
                round=conversation.round_count,
                tool=tool_name,
                args=result.arguments,
                ok=result.ok,
                brief=format_single_line(result.text, 120),
                result=result.text[:MAX_TOOL_RESULT_CHARS],
            )
        )
        self._job.append_progress(
            "tool",
            round=conversation.round_count,
            tool=tool_name,
            args=result.arguments,
            ok=result.ok,
            brief=format_single_line(result.text, 300),
        )
        arguments_head = self._format_head(raw_arguments, 200)
        result_head = format_single_line(result.text, 400)
        conversation.progress_notes.append(f"{tool_name} {arguments_head} returned {result_head}")

    # Results

    def _report_final_result(self, result: Fields) -> Fields:
        if "error" in result:
            self._job.append_progress("error", error=result["error"])
        else:
            content_head = self._job.truncate_text(str(result["content"]), MAX_TOOL_RESULT_CHARS)
            round_count = self._conversation.round_count
            self._job.append_progress("final", round=round_count, content=content_head)
        return result

    def _hand_off(self, reason: str, limit: str) -> Fields:
        """Return a result with the progress summary from which a retry continues.

        `reason` is the code in the result, and `limit` describes what the context exceeds.
        """
        conversation = self._conversation
        token_budget = self._spec.get("context_budget_tokens")
        problem = f"the context (about {conversation.context_tokens:,} tokens) exceeds {limit}"
        if self._spec.get("context_strict"):
            raise SwarmError(f"{problem}; unset context_strict to continue from a summary")
        # One byte for each token of the budget limits the summary to a quarter of that budget.
        max_bytes = min(MAX_PROGRESS_SUMMARY_BYTES, token_budget or MAX_PROGRESS_SUMMARY_BYTES)
        progress_summary = build_progress_summary(conversation.progress_notes, max_bytes)
        handoff: Fields = {
            "reason": reason,
            "est_tokens": conversation.context_tokens,
            "budget_tokens": token_budget,
            "rounds_done": conversation.round_count,
            "progress_file": "progress.jsonl",
            "auto_continue": False,
            "card": progress_summary,
        }
        headline = f"Not finished: {problem}."
        self._job.append_progress(
            "handoff", round=conversation.round_count, text=headline, **handoff
        )
        return {
            "content": "\n".join([headline, *(f"- {note}" for note in progress_summary)]),
            "completed": False,
            "need_continue": True,
            "handoff_ready": True,
            "handoff": handoff,
        }


def _build_final_result(completion: Completion, max_tokens: int | None) -> Fields:
    """Return the result for an answer. A truncated or aborted one has an `error` and its text."""
    message, finish_reason = completion
    content = replace_surrogates(_extract_message_text(message))
    if finish_reason == "length":
        limit = f"max_tokens ({max_tokens})" if max_tokens else "the model's output limit"
        error = f"the response was truncated at {limit} (finish_reason: length)"
        return {"content": content, "truncated": True, "error": error}
    if finish_reason in ABORTED_FINISH_REASONS:
        error = f"the API aborted the response (finish_reason: {finish_reason})"
        return {"content": content, "error": error}
    if not content.strip():
        cause = message.get("refusal") or f"finish_reason: {finish_reason or 'none'}"
        raise SwarmError(f"the model returned no content ({cause})")
    return {"content": content, "completed": True}


def estimate_token_count(message: Mapping[str, object]) -> int:
    """Estimate from the size in bytes, not characters, so that it also holds for CJK text."""
    content = message.get("content")
    text_part: object = message
    image_count = 0
    if isinstance(content, list) and content:  # see `build_user_content`
        text_part = content[0]
        image_count = len(content) - 1
    size_bytes = len(json.dumps(text_part, ensure_ascii=False).encode(errors="replace"))
    return size_bytes // BYTES_PER_TOKEN + TOKENS_PER_IMAGE * image_count


def build_progress_summary(notes: list[str], max_bytes: int) -> list[str]:
    """Return the latest `notes` that fit in `max_bytes`, after a marker if any is omitted."""
    summary = []
    remaining_bytes = max_bytes
    for note in reversed(notes):
        remaining_bytes -= len(note.encode())
        if remaining_bytes < 0:
            summary.append("(Earlier steps are omitted.)")
            break
        summary.append(note)
    return summary[::-1]


def _extract_message_text(message: JsonObject) -> str:
    """Return the text of `message`, whose `content` may be a string, a list of parts or null."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def main() -> int:
    """Run the job in the directory `sys.argv[1]`, and return the exit status."""
    job = JobDirectory(sys.argv[1])
    with ExitStack() as exit_stack:
        chat = Chat(job, exit_stack)
        try:
            result = chat.run()
        except SwarmError as error:
            message = format_single_line(job.redact_text(str(error)), MAX_ERROR_CHARS)
            kind = "resume_failed" if isinstance(error, ResumeError) else "error"
            job.append_progress(kind, error=message, **_build_provider_error_fields(error))
            result = {"error": message}
        return job.write_result(result | chat.progress_fields)


def _build_provider_error_fields(error: SwarmError) -> Fields:
    """Return the fields from which the scheduler decides whether to hold the provider's queue."""
    if not isinstance(error, ApiError):
        return {"from_service": False}
    return {"from_service": True, "status": error.http_status, "retry_after": error.retry_after}
