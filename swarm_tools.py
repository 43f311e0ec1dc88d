"""Operations as tools for a model, and the MCP server that offers them on stdio.

An operation with a `tool_name` becomes a tool by its declaration alone. The built-in agent `llm`
uses the same tools, so whatever only the MCP server needs is imported lazily.
"""

import inspect
import json
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

lazy import anyio
lazy from mcp import types
lazy from mcp.server.lowlevel import Server
lazy from mcp.server.stdio import stdio_server

from swarm_client import (
    call_as_hop,
    call_operation,
    ensure_scheduler,
    get_current_task_id,
    query_swarm,
    stream_hop_output,
)
from swarm_errors import SwarmError, format_suggestion
from swarm_operations import (
    OPERATIONS,
    Operation,
    OperationScope,
    ParameterSchema,
    ToolSet,
)
from swarm_paths import Root, find_root
from swarm_text import replace_surrogates
lazy from swarm_cli import VERSION
lazy from swarm_config import SPAWN_DEFAULTS, apply_spawn_defaults, build_spawn_schema
lazy from swarm_doctor import Finding, diagnose_swarm
lazy from swarm_format import run_json_command
lazy from swarm_report import REPORT_FORMATTERS, build_report

_DEFAULT_WAIT_TIMEOUT_S = 50  # MCP clients commonly time out after 60 s
_RESPONSE_MARGIN_S = 50
_MAX_OUTPUT_CHARS = 40_000  # about 10,000 tokens of a model's context


class Tool(NamedTuple):
    description: str
    schema: Mapping[str, Any]  # the JSON Schema of its arguments
    run: Callable[[Root, dict[str, Any]], Any]  # validates the model's arguments, and runs the tool
    read_only: bool = False
    destructive: bool = False


def build_tool(
    function: Callable[..., object], *, name: str | None = None, read_only: bool = False
) -> Tool:
    """Build a tool that calls `function` with the root and the model's arguments.

    The docstring is the description, and the parameters after the first define the schema.
    `name`, by default the function's, appears in validation errors.
    """
    name = name or function.__name__.lstrip("_")
    return _build_validating_tool(name, function, function, (), read_only=read_only)


def get_tool(tools: Mapping[str, Tool], name: str) -> Tool:
    if name not in tools:
        raise SwarmError(f"unknown tool: {name[:80]}; {format_suggestion(name, tools)}")
    return tools[name]


def _build_validating_tool(
    name: str,
    declaration: Callable[..., object],
    implementation: Callable[..., object],
    hidden_parameters: Collection[str],
    *,
    read_only: bool,
) -> Tool:
    """Build a tool with the docstring and parameters of `declaration`."""
    parameters = ParameterSchema(declaration, hidden_parameters)

    def run_tool(root: Root, raw_arguments: Mapping[str, object]) -> object:
        return implementation(root, **parameters.validate_arguments(name, raw_arguments))

    description = inspect.getdoc(declaration) or ""
    return Tool(description, parameters.build_json_schema(), run_tool, read_only)


def _call_scheduler(root: Root, operation_name: str, **arguments: Any) -> Any:
    """Call a control operation, first starting a scheduler if none is running."""
    ensure_scheduler(root)
    if "timeout_s" in OPERATIONS[operation_name].parameters.validators:
        timeout_s = arguments.setdefault("timeout_s", _DEFAULT_WAIT_TIMEOUT_S)
        arguments["response_timeout_s"] = timeout_s + _RESPONSE_MARGIN_S
    return call_operation(root, operation_name, **arguments)


def _call_declared_operation(operation: Operation, root: Root, /, **arguments: Any) -> object:
    match operation.scope:
        case OperationScope.QUERY:
            return query_swarm(root, operation.name, **arguments)
        case OperationScope.HOP:
            return call_as_hop(root, operation.name, **arguments)
        case OperationScope.CONTROL:
            return _call_scheduler(root, operation.name, **arguments)


def _build_operation_tool(operation: Operation) -> Tool:
    hidden_parameters = set(operation.tool_hidden_parameters)
    if operation.idempotency_parameter:
        hidden_parameters.add(operation.idempotency_parameter)
    if operation.scope is OperationScope.HOP:
        hidden_parameters.add("task_id")  # `call_as_hop` reads it from the environment
    tool = _build_validating_tool(
        operation.name,
        operation.handler,
        partial(_call_declared_operation, operation),
        hidden_parameters,
        read_only=operation.read_only,
    )
    return tool._replace(destructive=operation.destructive)


def _build_operation_tools(tool_set: ToolSet) -> dict[str, Tool]:
    return {
        operation.tool_name: _build_operation_tool(operation)
        for operation in OPERATIONS.values()
        if operation.tool_name and operation.tool_set is tool_set
    }


HAND_OFF_TOOLS = _build_operation_tools(ToolSet.HAND_OFF)
BOARD_TOOLS = _build_operation_tools(ToolSet.BOARD)


def _format_report(root: Root, task_id: str | None = None, since_s: float | None = None) -> str:
    """Return what the user must decide, and the result of each request.

    It covers the family or backlog `task_id`, or the last `since_s` seconds, or the latest family.
    """
    return REPORT_FORMATTERS["text"](build_report(root, task_id, since_s))


def _read_diff(root: Root, task_id: str, stat: bool = False, offset: int = 0) -> str:
    """Return the patch of a task, or of a whole family or backlog; with `stat`, only the file list.

    A long patch is returned in parts; `offset` is the index of the first character.
    """
    options = ["--stat"] if stat else []
    patch = replace_surrogates(run_json_command(root, ["diff", *options, task_id])["diff"])
    start = max(offset, 0)
    end = start + _MAX_OUTPUT_CHARS
    if len(patch) > end:
        return f"{patch[start:end]}\n[{len(patch) - end:,} more characters; pass offset {end}]"
    return patch[start:] or "No changes."


def _read_logs(root: Root, task_id: str) -> dict[str, str]:
    """Return the end of the `stdout` and `stderr` of a task's agent, as readable text."""
    tails = {"stdout": "", "stderr": ""}
    for name, chunk in stream_hop_output(root, task_id, raw=False, follow=False):
        tails[name] += chunk.decode(errors="replace")
        if len(tails[name]) > _MAX_OUTPUT_CHARS:
            tails[name] = f"[earlier output omitted]\n{tails[name][-_MAX_OUTPUT_CHARS:]}"
    return tails


def _merge_work(
    root: Root,
    task_id: str,
    branch: str | None = None,
    only: list[str] | None = None,
    skip: list[str] | None = None,
    squash: bool = False,
    force: bool = False,
) -> object:
    """Merge what swarm_diff shows into the user's branch, or into a new `branch`. Ask the user first.

    `only` and `skip` select tasks. `force` also takes work that is not approved or changes tests.
    """
    values = {"--branch": branch, "--only": ",".join(only or ()), "--skip": ",".join(skip or ())}
    options = [f"{flag}={value}" for flag, value in values.items() if value]
    options += (flag for flag, is_set in (("--squash", squash), ("--force", force)) if is_set)
    return run_json_command(root, ["merge", *options, task_id])


def _send_note(root: Root, task_id: str, text: str) -> object:
    """Send `text` to the agent of a task at its next model call; if it has ended, to its descendants."""
    return _call_scheduler(root, "tell", to=task_id, text=text)


def _read_inbox(root: Root) -> object:
    """Return the unread messages that agents have sent to the user, and mark them as read."""
    return _call_scheduler(root, "inbox")


def _list_findings(root: Root) -> list[Finding]:
    """Check the scheduler, templates and programs, and find blocked tasks. It changes nothing."""
    return diagnose_swarm(root)


def _spawn_model_job(root: Root, raw_spec: dict[str, Any]) -> dict[str, object]:
    spec = apply_spawn_defaults(raw_spec)
    result = _call_scheduler(root, "submit_job", spec=spec | {"workdir": os.getcwd()})
    return {**result, "spec_defaults": {name: spec[name] for name in SPAWN_DEFAULTS}}


def build_supervisor_tools() -> dict[str, Tool]:
    """Build the tools of an agent that is outside the swarm."""
    operation_tools = _build_operation_tools(ToolSet.SUPERVISOR)
    return {
        "swarm_submit": operation_tools.pop("swarm_submit"),  # the tools that start work are first
        "swarm_spawn": Tool(
            "Start one model call as a job, and return its id immediately. It needs no workspace.",
            build_spawn_schema(["model", "user_prompt"]),
            _spawn_model_job,
        ),
        **operation_tools,
        "swarm_tell": build_tool(_send_note, name="tell"),
        "swarm_inbox": build_tool(_read_inbox, name="inbox"),
        "swarm_logs": build_tool(_read_logs, name="logs", read_only=True),
        "swarm_diff": build_tool(_read_diff, name="diff", read_only=True),
        "swarm_merge": build_tool(_merge_work, name="merge"),
        "swarm_report": build_tool(_format_report, name="report", read_only=True),
        "swarm_doctor": build_tool(_list_findings, name="doctor", read_only=True),
    }


def _select_tools(root_option: str | None) -> dict[str, Tool]:
    try:
        is_hop = bool(get_current_task_id(find_root(root_option)))
    except SwarmError:  # each call reports the missing root, where the model can read it
        is_hop = False
    return HAND_OFF_TOOLS | BOARD_TOOLS if is_hop else build_supervisor_tools()


def _describe_tool(name: str, tool: Tool) -> types.Tool:
    return types.Tool(
        name=name,
        description=tool.description,
        input_schema=dict(tool.schema),
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only, destructive_hint=tool.destructive
        ),
    )


def _build_text_result(text: str, *, is_error: bool) -> types.CallToolResult:
    content = types.TextContent(type="text", text=text)
    return types.CallToolResult(content=[content], is_error=is_error)


def serve_mcp(root_option: str | None) -> None:
    """Serve MCP on stdio, and exit the process when the client disconnects.

    A hop of the swarm gets the hand-off and blackboard tools; any other caller the supervisor's.
    """
    tools = _select_tools(root_option)

    def run_tool(request: types.CallToolRequestParams) -> str:
        tool = get_tool(tools, request.name)
        result = tool.run(find_root(root_option), request.arguments or {})
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    async def list_tools(_context: object, _request: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[_describe_tool(name, tool) for name, tool in tools.items()]
        )

    async def call_tool(
        _context: object, request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            text = await anyio.to_thread.run_sync(run_tool, request, abandon_on_cancel=True)
        except (SwarmError, OSError) as error:
            return _build_text_result(str(error), is_error=True)
        return _build_text_result(text, is_error=False)

    async def run_server() -> None:
        server = Server(
            "onlyne-swarm", version=VERSION, on_list_tools=list_tools, on_call_tool=call_tool
        )
        async with stdio_server() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())
        os._exit(0)  # a normal exit would join a thread that is still in `swarm_wait`

    anyio.run(run_server)
