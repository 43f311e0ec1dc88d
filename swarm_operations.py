"""Every operation of the scheduler's API: its declaration, validation and dispatch.

An operation is a function with the `@operation` decorator. Its parameters after the first are the
request's arguments, and their annotations define the JSON Schema. Its docstring is the description
that a model reads. The socket, the spool, the command line and MCP all use these declarations.

Every client command imports this module to read the declarations, so whatever only a handler
needs is imported lazily, and no dataclass is defined here.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict
lazy import inspect
lazy import shlex
lazy import time
lazy from annotationlib import Format, ForwardRef
lazy from dataclasses import asdict, replace

lazy import gevent

from swarm_errors import (
    StorageError,
    SwarmError,
    UnavailableError,
    format_suggestion,
)
from swarm_paths import ROOT_WORKSPACE, Root, generate_id, open_private
from swarm_text import encode_text, format_short_id, replace_surrogates
lazy import swarm_queries  # `lazy from` would load it when an annotation names `Queries`
lazy from swarm_admission import check_cost_limit
lazy from swarm_agents import get_agent
lazy from swarm_backlog import (
    DEFAULT_PARALLEL,
    Backlog,
    ItemState,
    count_queued_items,
    find_backlog,
    get_backlog_status,
    list_items,
)
lazy from swarm_board import USER
lazy from swarm_config import BUDGET_VALIDATORS
lazy from swarm_jobs import describe_capabilities, get_job_state
lazy from swarm_ledger import serialize_board_entry
lazy from swarm_output import can_price
lazy from swarm_process import spawn_process
lazy from swarm_prompt import list_sent_tasks
lazy from swarm_proto import Message, is_uuid
lazy from swarm_queries import describe_wait, is_final, list_pause_reasons, resolve_target
lazy from swarm_review import record_verdict
lazy from swarm_task import (
    BUDGET_FLAGS,
    CANCELLED,
    DEFAULT_CANCEL_REASON,
    DONE,
    FAILED,
    LLM,
    PENDING,
    RUNNING,
    STEPS,
    AlertKind,
    ChallengeEntry,
    Outcome,
    ProposalEntry,
    make_failure,
)
lazy from swarm_validation import build_type_validator, validate_object

if TYPE_CHECKING:
    from swarm_board import BoardJson
    from swarm_ledger import Ledger
    from swarm_queries import (
        Graph,
        MessageRow,
        OperationContext,
        Overview,
        PeerRow,
        Queries,
        QuestionRow,
        Status,
        TaskDetail,
        TaskPage,
        TaskRow,
        Verdict,
        WorkspaceRow,
    )
    from swarm_rpc import Request
    from swarm_task import Budget, Task
    from swarm_tree import Workspace
    from swarm_validation import Validator
    from swarm_workspaces import ActiveWorkspace

    # Result types. Creating them at run time would slow every client command.

    class PingResult(TypedDict):
        pong: bool
        pid: int
        path: str
        variables: list[str]
        settings: dict[str, object]
        can_execute: dict[str, str]

    class SubmitResult(TypedDict):
        task_id: str
        task_ids: NotRequired[list[str]]
        uncommitted: NotRequired[list[str]]
        warnings: NotRequired[list[str]]

    class SubmitBacklogResult(TypedDict):
        task_id: str  # the backlog's id
        backlog_id: str
        items: int
        skipped: int  # the items that an earlier backlog has done or is working on
        uncommitted: list[str]
        warnings: list[str]

    class SubmitJobResult(TypedDict):
        task_id: str
        job_id: str
        job_dir: str

    class ResumeResult(TypedDict):
        family: str | None
        released: list[str]
        swarm_paused: bool
        paused_families: dict[str, str]

    class BaseUpdate(TypedDict, total=False):
        base: str
        base_error: str

    class RetryResult(BaseUpdate):
        task_id: str
        retry_of: str

    class ToggleResult(TypedDict):
        workspace: str
        enabled: bool
        swarm: str
        terminated: int

    class SpawnResult(TypedDict):
        task_id: str
        repeat: bool

    class SubtaskRow(TypedDict):
        job_id: str
        state: str
        tries: list[str]
        waiting_for: NotRequired[str]

    class TaskStateResult(TypedDict):
        task_id: str
        state: str


RELAYED_COMMANDS = ("report", "logs", "diff", "doctor")

_MAX_PEER_COUNT = 1000
_MAX_DEPENDENCY_COUNT = 10_000  # of all the tasks that one request creates
_MAX_UNCOMMITTED_PATHS = 100
_MAX_TEXT_CHARS = 8000
_MAX_OPTION_COUNT = 20
_PAUSED_POLL_INTERVAL_S = 0.2
_ALL_SENT = "sent"  # in `after`: every task that the calling hop has sent
_QUOTED_TEXT_PATTERN = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_SHELL_OPERATOR_PATTERN = r"[;&|<>`$]"


# Declaration, validation and dispatch


class OperationScope(StrEnum):
    QUERY = "query"  # only reads, and needs no scheduler; its first parameter is `Queries`
    HOP = "hop"  # acts for the calling hop, `task_id`; must not yield, because the spool runs it
    CONTROL = "control"  # may yield; accepted only on the socket


class ToolSet(StrEnum):
    SUPERVISOR = "supervisor"  # for an agent outside the swarm
    HAND_OFF = "hand_off"  # for a hop, to send tasks and to end its own
    BOARD = "board"  # for a hop, to use the blackboard


class Operation:
    """The declaration of one operation. See `operation` for the attributes."""

    def __init__(
        self,
        name: str,
        handler: Callable[..., object],
        *,
        scope: OperationScope,
        idempotency_parameter: str | None,
        deferrable: bool,
        read_only: bool,
        destructive: bool,
        tool_name: str | None,
        tool_set: ToolSet,
        tool_hidden_parameters: Sequence[str],
    ) -> None:
        self.name = name
        self.handler = handler
        self.scope = scope
        self.idempotency_parameter = idempotency_parameter
        self.deferrable = deferrable
        self.read_only = read_only
        self.destructive = destructive
        self.tool_name = tool_name
        self.tool_set = tool_set
        self.tool_hidden_parameters = tool_hidden_parameters

    @cached_property
    def parameters(self) -> ParameterSchema:
        return ParameterSchema(self.handler)


OPERATIONS: dict[str, Operation] = {}


def operation[Handler: Callable[..., object]](
    name: str,
    *,
    scope: OperationScope,
    idempotency_parameter: str | None = None,
    deferrable: bool = False,
    read_only: bool = False,
    destructive: bool = False,
    tool_name: str | None = None,
    tool_set: ToolSet | None = None,
    tool_hidden_parameters: Sequence[str] = (),
) -> Callable[[Handler], Handler]:
    """Register the decorated function in `OPERATIONS` as `name`.

    The client passes a new UUID in `idempotency_parameter`, so that a repeated request is applied
    once. A `deferrable` request stays in the spool until a scheduler starts. A query is always
    `read_only`. A `destructive` operation discards work.

    With `tool_name`, the operation is also a tool in `tool_set`: by default HAND_OFF for a hop
    operation, and SUPERVISOR for any other. The tool omits `tool_hidden_parameters` and the
    parameters that the client supplies.
    """
    default_tool_set = ToolSet.HAND_OFF if scope is OperationScope.HOP else ToolSet.SUPERVISOR

    def register_handler(handler: Handler) -> Handler:
        OPERATIONS[name] = Operation(
            name,
            handler,
            scope=scope,
            idempotency_parameter=idempotency_parameter,
            deferrable=deferrable,
            read_only=read_only or scope is OperationScope.QUERY,
            destructive=destructive,
            tool_name=tool_name,
            tool_set=tool_set or default_tool_set,
            tool_hidden_parameters=tool_hidden_parameters,
        )
        return handler

    return register_handler


class ParameterSchema:
    """The parameters of `function` after the first, except `hidden`, as JSON arguments.

    An argument's name is the parameter's without a trailing underscore. The annotations of the
    first parameter and of the result are not evaluated, so they may name types that are not
    imported at run time.
    """

    def __init__(self, function: Callable[..., object], hidden: Collection[str] = ()) -> None:
        self.validators: dict[str, Validator] = {}
        self.required: list[str] = []
        self._parameter_names: dict[str, str] = {}
        signature = inspect.signature(function, annotation_format=Format.STRING)
        for parameter in list(signature.parameters.values())[1:]:
            name = parameter.name.rstrip("_")
            if name in hidden:
                continue
            annotation = ForwardRef(parameter.annotation).evaluate(globals=function.__globals__)
            self.validators[name] = build_type_validator(annotation)
            self._parameter_names[name] = parameter.name
            if parameter.default is parameter.empty:
                self.required.append(name)

    def build_json_schema(self) -> dict[str, object]:
        properties = {
            name: validator.build_json_schema() for name, validator in self.validators.items()
        }
        if "task_id" in properties:
            properties["job_id"] = {"type": "string", "description": "An alias of task_id."}
        return {
            "type": "object",
            "properties": properties,
            "required": [name for name in self.required if name != "task_id"],
            "additionalProperties": False,
        }

    def validate_arguments(
        self, operation_name: str, raw_arguments: Mapping[str, object]
    ) -> dict[str, object]:
        """Return `raw_arguments` as keyword arguments for the function, without null values.

        `job_id`, which hive's clients send, is an alias of `task_id`. Raise ValidationError for an
        unknown argument, a missing one, or a value of the wrong type.
        """
        if "job_id" in raw_arguments and "task_id" in self.validators:
            raw_arguments = _rename_job_id(raw_arguments)
        arguments = validate_object(
            raw_arguments,
            self.validators,
            subject=operation_name,
            noun="argument",
            required=self.required,
        )
        return {self._parameter_names[name]: value for name, value in arguments.items()}


def _rename_job_id(raw_arguments: Mapping[str, object]) -> dict[str, object]:
    arguments = dict(raw_arguments)
    job_id = arguments.pop("job_id")
    if arguments.get("task_id") is None:
        arguments["task_id"] = job_id
    elif job_id not in (None, arguments["task_id"]):
        raise SwarmError("job_id is an alias of task_id, but their values differ; pass only one")
    return arguments


def get_operation(name: str) -> Operation:
    if name not in OPERATIONS:
        raise SwarmError(f"unknown op: {name[:80]}; {format_suggestion(name, OPERATIONS)}")
    return OPERATIONS[name]


def handle_request(
    context: OperationContext, request: Request, *, is_spooled: bool = False
) -> object:
    """Validate `request`, run its operation, and return the operation's result.

    Raise UnavailableError, caused by the StorageError, if the same request can succeed once
    storage recovers. Raise SwarmError if the request is rejected or fails.
    """
    declaration = get_operation(str(request.get("op")))
    name = declaration.name
    if is_spooled and declaration.scope is OperationScope.CONTROL:
        raise SwarmError(
            f"the control operation {name} is not accepted through the spool; "
            "run it on the scheduler's host"
        )
    raw_arguments = {key: value for key, value in request.items() if key not in ("id", "op")}
    arguments = declaration.parameters.validate_arguments(name, raw_arguments)
    try:
        if declaration.scope is OperationScope.QUERY:
            queries = swarm_queries.Queries.from_context(context, may_yield=not is_spooled)
            return declaration.handler(queries, **arguments)
        return declaration.handler(context, **arguments)
    except StorageError as error:
        raise UnavailableError(context.events.report_storage_error(error)) from error
    except OSError as error:
        raise SwarmError(f"operation {name} failed: {error}") from error
    except UnicodeEncodeError:
        raise SwarmError(
            f"an argument of {name} contains an unpaired surrogate; send valid UTF-8"
        ) from None


def run_offline_query(root: Root, ledger: Ledger, operation_name: str, **arguments: object) -> Any:
    """Run a query operation on `ledger` with no scheduler. Arguments that are None are omitted."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return get_operation(operation_name).handler(swarm_queries.Queries(root, ledger), **arguments)


# Queries


@operation("status", scope=OperationScope.QUERY)
def get_status(queries: Queries) -> Status:
    """Return the scheduler's state, task counts, open tasks, alerts and the latest outcomes."""
    return queries.get_status()


@operation("list_workspaces", scope=OperationScope.QUERY)
def list_workspaces(
    queries: Queries, state: str | None = None, limit: int | None = None
) -> list[WorkspaceRow]:
    """List every workspace, parents first.

    The Rust client always sends `state` and `limit`, which apply only to tasks.
    """
    return queries.list_workspaces()


@operation("list_tasks", scope=OperationScope.QUERY)
def list_tasks(
    queries: Queries,
    state: str | None = None,
    to: str | None = None,
    family: str | None = None,
    limit: int = 50,
    offset: int | None = None,
    to_ws: str | None = None,
    from_ws: str | None = None,
    text: str | None = None,
    since: float | None = None,
    retry_only: bool = False,
) -> list[TaskRow] | TaskPage:
    """List tasks, newest first. With `offset`, return a page: its `rows`, and the `total` count.

    `family` is the id of any task in the family, `to_ws` an alias of `to`, and `since` a Unix time.
    """
    filters = queries.build_filters(
        state=state,
        to=to or to_ws,
        sender=from_ws,
        family=family,
        text=text,
        since=since,
        retries_only=retry_only,
    )
    if offset is None:
        return queries.list_matching_tasks(filters, limit)
    return queries.get_task_page(filters, limit, offset)


@operation("graph", scope=OperationScope.QUERY)
def get_graph(queries: Queries) -> Graph:
    """Return the task counts of each workspace by state, and of each edge between two."""
    return queries.get_graph()


@operation("list_questions", scope=OperationScope.QUERY)
def list_questions(
    queries: Queries, family: str | None = None, limit: int = 50
) -> list[QuestionRow]:
    """List the questions that wait for an answer, oldest first."""
    return queries.list_questions(family, limit)


@operation("list_messages", scope=OperationScope.QUERY)
def list_messages(queries: Queries, to: str | None = None, limit: int = 50) -> list[MessageRow]:
    """List the messages that started no task, newest first."""
    return queries.list_messages(to=to, limit=limit)


@operation("task_detail", scope=OperationScope.QUERY)
def get_task_detail(queries: Queries, task_id: str) -> TaskDetail:
    """Return one task with its payload, its result and the tasks that it sent."""
    return queries.get_task_detail(task_id)


@operation("board", scope=OperationScope.QUERY, tool_name="swarm_board", tool_set=ToolSet.BOARD)
def get_board(queries: Queries) -> BoardJson:
    """Return the blackboard: goals, stakes, verified work and the graveyard."""
    return queries.get_board()


@operation("peers", scope=OperationScope.QUERY, tool_name="swarm_peers", tool_set=ToolSet.BOARD)
def list_peers(queries: Queries, goal: str | None = None) -> list[PeerRow]:
    """List the running hops and the goals that each holds; with `goal`, only its holder."""
    return queries.list_peers(goal)


@operation("poll", scope=OperationScope.QUERY, tool_name="swarm_poll")
def poll_tasks(
    queries: Queries, task_id: str | None = None, family: str | None = None, limit: int = 20
) -> TaskDetail | Overview:
    """Return the task `task_id` in full, or else the workspaces and a summary of the newest tasks."""
    if task_id:
        return queries.get_task_detail(task_id)
    return queries.get_overview(family=family, limit=limit)


@operation("verdict", scope=OperationScope.QUERY)
def get_verdict(queries: Queries, task_id: str) -> Verdict:
    """Return whether a task and all its descendants have ended, and their outcomes."""
    return queries.get_verdict(task_id)


# Control operations


def _resolve_new_id(requested_id: str | None) -> str:
    if requested_id and not is_uuid(requested_id):
        raise SwarmError(
            f"a new id must be a lower-case UUID, not {requested_id[:80]!r}; "
            "omit it to generate one"
        )
    return requested_id or generate_id()


def _validate_text(text: str) -> str:
    if not text.strip() or len(text) > _MAX_TEXT_CHARS:
        raise SwarmError(
            f"text must have 1 to {_MAX_TEXT_CHARS} characters and not be blank, but it has "
            f"{len(text)}; write longer text to a file and pass its path"
        )
    if replace_surrogates(text) != text:
        raise SwarmError("text is not valid UTF-8; convert it to UTF-8")
    return text


def _find_workspace(context: OperationContext, name: str) -> Workspace:
    """Return the workspace `name`, after applying edited templates. Call it outside a transaction."""
    return context.workspaces.find_workspace(name)


def _find_active_workspace(context: OperationContext, name: str) -> ActiveWorkspace:
    return context.workspaces[_find_workspace(context, name).path]


def _resolve_dependencies(context: OperationContext, after: Collection[str]) -> list[str]:
    """Return the full ids of the tasks in `after`, without duplicates."""
    if _ALL_SENT in after:
        raise SwarmError("--after sent is valid only inside a hop; pass task ids instead")
    if len(after) > _MAX_DEPENDENCY_COUNT:
        raise SwarmError(
            f"--after can name at most {_MAX_DEPENDENCY_COUNT:,} tasks, not {len(after):,}; "
            "join them in groups"
        )
    return list(dict.fromkeys(context.ledger.resolve_task(name).task_id for name in after))


def _create_task(
    context: OperationContext,
    *,
    target: ActiveWorkspace,
    text: str,
    sender: str,
    parent_id: str,
    task_id: str | None,
    after: Collection[str],
) -> Task:
    """Create a task, or return the existing task `task_id` if the request is a repeat."""
    task_id = _resolve_new_id(task_id)
    try:
        payload = encode_text(text)
    except UnicodeEncodeError:
        raise SwarmError("the payload contains an unpaired surrogate; send valid UTF-8") from None
    target.agent.validate_payload(payload)
    task = context.store.create_task(
        target.workspace.path,
        Message(task_id, sender, parent_id, 1, payload),
        _resolve_dependencies(context, after),
    )
    return task or context.ledger.resolve_task(task_id)


def _create_peers(context: OperationContext, first_task: Task, text: str, count: int) -> list[str]:
    """Add copies of `first_task` until its family has `count` tasks, and return the new ids."""
    existing_count = len(context.ledger.list_family_tasks(first_task.family, count))
    peer_ids = [generate_id() for _ in range(count - existing_count)]
    payload = encode_text(text)
    dependency_ids = context.ledger.list_dependencies(first_task.task_id)
    for peer_id in peer_ids:
        context.store.create_task(
            first_task.to_ws,
            Message(peer_id, first_task.from_ws, "", 1, payload),
            dependency_ids,
            family=first_task.family,
            payload_of=first_task.task_id,
        )
    return peer_ids


def _build_budget(**limits: float | None) -> Budget:
    """Validate the limits that are not None, and return them."""
    budget = {name: value for name, value in limits.items() if value is not None}
    for name, value in budget.items():
        BUDGET_VALIDATORS[name].validate(BUDGET_FLAGS[name], value)
    return budget


def _require_enforceable_job_budget(
    context: OperationContext, workspace: Workspace, model_name: str, budget: Budget
) -> None:
    """Raise SwarmError if a model job has a cost limit, no token limit and no known price."""
    limits = {**workspace.config.budget, **budget}
    has_token_limit = "tokens" in (budget if "cost_usd" in budget else limits)
    if "cost_usd" not in limits or has_token_limit:
        return
    model = replace(workspace.config.model, model=model_name)
    if not can_price(LLM, model, context.inherited.env):
        raise SwarmError(
            f"a cost limit cannot be enforced: no price is known for the model {model_name}; "
            f'add --max-tokens, or set "model.price" in workspace {workspace.path}'
        )


def _list_submit_warnings(
    context: OperationContext, target: ActiveWorkspace, budget: Budget
) -> list[str]:
    """Return what the user must know about a submit, or raise SwarmError if `budget` cannot hold."""
    warnings = []
    if template_error := context.workspaces.template_error:
        warnings.append(f"the previous templates apply: {template_error}")
    if notice := check_cost_limit(
        context.workspaces,
        target.workspace.path,
        budget,
        context.inherited.env,
        context.settings.daily_budget,
    ):
        warnings.append(notice)
    return warnings


def _list_uncommitted_paths(context: OperationContext) -> list[str]:
    """List the project's changes that a sandbox will not contain, except those to templates."""
    repository = context.sandboxes.pool.repository
    template_prefix = os.path.relpath(context.root.schedule_directory, repository.top) + "/"
    paths = repository.list_uncommitted_paths()
    return [path for path in paths if not path.startswith(template_prefix)][:_MAX_UNCOMMITTED_PATHS]


@operation("ping", scope=OperationScope.CONTROL)
def ping_scheduler(context: OperationContext) -> PingResult:
    """Return the scheduler's process id, PATH, variable names, settings and capabilities."""
    env = context.inherited.env
    # The arguments of the `notify` command may contain a secret.
    settings = asdict(context.settings) | {"notify": context.settings.notify[:1]}
    return {
        "pong": True,
        "pid": os.getpid(),
        "path": env["PATH"],
        "variables": sorted(name for name, value in env.items() if value),
        "settings": settings,
        "can_execute": describe_capabilities(env),
    }


@operation(
    "submit",
    scope=OperationScope.CONTROL,
    idempotency_parameter="task_id",
    tool_name="swarm_submit",
    tool_hidden_parameters=("from",),
)
def submit_task(
    context: OperationContext,
    to: str,
    payload_markdown: str,
    from_: str = ROOT_WORKSPACE,
    task_id: str | None = None,
    after: list[str] | None = None,
    max_hops: int | None = None,
    max_tokens: int | None = None,
    max_cost_usd: float | None = None,
    max_time_s: float | None = None,
    count: int = 1,
    base: str | None = None,
) -> SubmitResult:
    """Submit a task to the workspace `to` as a new family, and return its id immediately.

    It starts when the tasks in `after` have ended. The family pauses at a `max_` limit. `count`
    starts that many identical peers. Sandboxes start from `base`: a git ref, or a task's id.
    """
    budget = _build_budget(
        hops=max_hops, tokens=max_tokens, cost_usd=max_cost_usd, time_s=max_time_s
    )
    target = _find_active_workspace(context, to)
    warnings = _list_submit_warnings(context, target, budget)
    if not 0 < count <= _MAX_PEER_COUNT:
        raise SwarmError(f"--count must be from 1 to {_MAX_PEER_COUNT}, not {count}")
    if count * len(after or ()) > _MAX_DEPENDENCY_COUNT:
        raise SwarmError(
            f"--count times the number of --after ids must be at most {_MAX_DEPENDENCY_COUNT:,}; "
            "submit one join, and make the peers depend on it"
        )
    # These run git, which yields, so they must precede the transaction.
    origin = context.sandboxes.resolve_origin(base)
    uncommitted_paths = _list_uncommitted_paths(context) if origin else []
    with context.ledger.transaction(synced=True):
        task = _create_task(
            context,
            target=target,
            text=payload_markdown,
            sender=from_ or ROOT_WORKSPACE,
            parent_id="",
            task_id=task_id,
            after=after or (),
        )
        peer_ids = _create_peers(context, task, payload_markdown, count)
        if budget:
            context.admission.budgets.set_budget(task.family, budget)
        if origin and not context.ledger.get_origin(task.family):
            context.ledger.set_origin(task.family, origin)
    result: SubmitResult = {"task_id": task.task_id}
    if count > 1:
        result["task_ids"] = [task.task_id, *peer_ids]
    if uncommitted_paths:
        result["uncommitted"] = uncommitted_paths
    if warnings:
        result["warnings"] = warnings
    return result


@operation(
    "submit_backlog",
    scope=OperationScope.CONTROL,
    idempotency_parameter="task_id",
    tool_name="swarm_submit_backlog",
)
def submit_backlog(
    context: OperationContext,
    to: str,
    backlog: str,
    name: str = "",
    parallel: int | None = None,
    task_id: str | None = None,
    max_hops: int | None = None,
    max_tokens: int | None = None,
    max_cost_usd: float | None = None,
    max_time_s: float | None = None,
    base: str | None = None,
) -> SubmitBacklogResult:
    """Submit each unchecked item of `backlog`, the text of a Markdown checklist, to `to`.

    `parallel` items run at once, under one budget, and their work joins one ref. Items that are
    done or in progress are skipped. The returned id works for wait, report, diff, merge and cancel.
    """
    budget = _build_budget(
        hops=max_hops, tokens=max_tokens, cost_usd=max_cost_usd, time_s=max_time_s
    )
    parallel = DEFAULT_PARALLEL if parallel is None else parallel
    if parallel < 1:
        raise SwarmError(f"--parallel must be at least 1, not {parallel}")
    if replace_surrogates(backlog) != backlog:
        raise SwarmError("the backlog is not valid UTF-8; save it as UTF-8")
    target = _find_active_workspace(context, to)
    warnings = _list_submit_warnings(context, target, budget)
    backlog_id = _resolve_new_id(task_id)
    record = context.backlogs.submit(
        target.workspace.path,
        backlog,
        name=replace_surrogates(name),
        parallel=parallel,
        budget=budget,
        base=base,
        backlog_id=backlog_id,
    )
    items = get_backlog_status(context.ledger, record)["items"]
    skipped_count = sum(item["state"] is ItemState.SKIPPED for item in items)
    if record.backlog_id != backlog_id:
        skipped_count = len(items)
        warnings.append(
            "every item is done or in progress, so this is the id of the earlier backlog"
        )
    return {
        "task_id": record.backlog_id,
        "backlog_id": record.backlog_id,
        "items": len(items),
        "skipped": skipped_count,
        "uncommitted": _list_uncommitted_paths(context)
        if context.ledger.get_origin(record.backlog_id)
        else [],
        "warnings": warnings,
    }


@operation("submit_job", scope=OperationScope.CONTROL, idempotency_parameter="task_id")
def submit_job(
    context: OperationContext,
    spec: dict[str, Any],
    to: str = ROOT_WORKSPACE,
    task_id: str | None = None,
    after: list[str] | None = None,
    max_hops: int | None = None,
    max_tokens: int | None = None,
    max_cost_usd: float | None = None,
    max_time_s: float | None = None,
) -> SubmitJobResult:
    """Start a family with the job that `spec` describes: a model call, or commands."""
    budget = _build_budget(
        hops=max_hops, tokens=max_tokens, cost_usd=max_cost_usd, time_s=max_time_s
    )
    workspace = _find_workspace(context, to)
    job_spec = context.jobs.validate_spec(spec, workspace, context.root.path)
    if job_spec.kind != STEPS:
        _require_enforceable_job_budget(context, workspace, job_spec.model, budget)
    with context.ledger.transaction(synced=True):
        dependency_ids = _resolve_dependencies(context, after or ())
        task = context.jobs.create_job(
            job_spec, workspace.path, _resolve_new_id(task_id), after=dependency_ids
        )
        if budget:
            context.admission.budgets.set_budget(task.family, budget)
    return {
        "task_id": task.task_id,
        "job_id": task.task_id,
        "job_dir": context.root.get_hop_directory(task.task_id),
    }


@operation("abort", scope=OperationScope.CONTROL)
def abort_swarm(context: OperationContext, reason: str = "") -> dict[str, list[str]]:
    """Kill every running hop, and save and remove its sandbox.

    The swarm stays paused and the blackboard locked until `resume`.
    """
    reason = reason or "aborted"
    context.scheduler.set_paused(paused=True)
    context.board.set_lock(reason)
    hops = list(context.scheduler.hops.values())
    cancelled_ids = []
    for hop in hops:
        cancelled_ids += context.scheduler.cancel(hop.task, reason, force=True)
    for hop in hops:
        hop.finished.wait()
    return {"cancelled": cancelled_ids}


@operation("hide", scope=OperationScope.CONTROL)
def redact_text(context: OperationContext, text: str) -> dict[str, str | None]:
    """Return `text` with the swarm's secrets redacted, or null if the swarm has no secrets."""
    redactor = context.store.redactor
    return {"text": redactor.redact_text(text) if redactor else None}


@operation("await_change", scope=OperationScope.CONTROL)
def wait_for_change(context: OperationContext, since: int, timeout_s: float = 30) -> dict[str, int]:
    """Wait until the change count differs from `since`, the count that an earlier call returned."""
    context.events.wait_for_change(since, timeout_s)
    return {"changes": context.events.change_count}


@operation("pause", scope=OperationScope.CONTROL)
def pause_dispatch(context: OperationContext, task_id: str | None = None) -> dict[str, str | None]:
    """Start no new hops in the family or backlog `task_id`, or in the whole swarm."""
    if task_id is None:
        context.scheduler.set_paused(paused=True)
        return {"family": None}
    target = resolve_target(context.ledger, task_id)
    if isinstance(target, Backlog):
        if not get_backlog_status(context.ledger, target)["ended"]:
            context.admission.budgets.pause_scope(target.backlog_id)
            return {"family": target.backlog_id}
    elif context.ledger.is_family_open(target.family):
        context.admission.budgets.pause_scope(target.family)
        return {"family": target.family}
    raise SwarmError(
        f"all tasks of {task_id} have ended, so there is nothing to pause; "
        "omit the id to pause the whole swarm"
    )


@operation("resume", scope=OperationScope.CONTROL, tool_name="swarm_resume")
def resume_dispatch(
    context: OperationContext,
    task_id: str | None = None,
    max_hops: int | None = None,
    max_tokens: int | None = None,
    max_cost_usd: float | None = None,
    max_time_s: float | None = None,
) -> ResumeResult:
    """Resume the family or backlog `task_id`, or the whole swarm, and release every provider hold.

    A family that has reached its budget needs a higher `max_` limit; ask the user before raising it.
    """
    budget = _build_budget(
        hops=max_hops, tokens=max_tokens, cost_usd=max_cost_usd, time_s=max_time_s
    )
    family = None
    if task_id is not None:
        target = resolve_target(context.ledger, task_id)
        family = target.family
        context.admission.budgets.resume_scope(family, budget)
    elif budget:
        raise SwarmError(
            f"{', '.join(BUDGET_FLAGS[name] for name in budget)} applies only to a family; "
            "pass the id of one of its tasks"
        )
    else:
        context.scheduler.set_paused(paused=False)
        context.board.clear_lock()
    return {
        "family": family,
        "released": context.holds.release_all(),
        "swarm_paused": context.scheduler.is_paused,
        "paused_families": list_pause_reasons(context.ledger),
    }


def _find_retryable_task(context: OperationContext, task_id: str) -> Task:
    task = context.ledger.resolve_task(task_id)
    short_id = format_short_id(task.task_id)
    if task.retried_as:
        latest_attempt = context.ledger.get_latest_attempt(task.task_id) or task
        raise SwarmError(
            f"task {short_id} has already been retried; "
            f"its latest attempt is {format_short_id(latest_attempt.task_id)}"
        )
    if task.state not in (FAILED, CANCELLED):
        state = task.ledger_state or task.state
        raise SwarmError(
            f"task {short_id} is {state}; only a failed or cancelled task can be retried"
        )
    return task


def _update_family_base(context: OperationContext, family: str) -> BaseUpdate:
    try:
        base_commit = context.sandboxes.refs.update_base(family)
    except SwarmError as error:
        return {"base_error": str(error)}
    return {"base": base_commit} if base_commit else {}


@operation("retry", scope=OperationScope.CONTROL, tool_name="swarm_retry")
def retry_task(context: OperationContext, task_id: str, text: str = "") -> RetryResult:
    """Retry a failed or cancelled task in the same family, with `text` as a note for its agent.

    If the branch that the family started from has new commits, they become its base.
    """
    note = _validate_text(text) if text else None
    task = _find_retryable_task(context, task_id)
    while hop := context.scheduler.hops.get(task.task_id):  # two attempts must not overlap
        hop.request_termination()
        hop.finished.wait()
        task = _find_retryable_task(context, task.task_id)
    base_update = _update_family_base(context, task.family)
    # Another request may have retried the task while git ran.
    task = _find_retryable_task(context, task.task_id)
    with context.ledger.transaction(synced=True):
        new_attempt = context.store.retry_task(task, task.attempt + 1)
        if note:
            context.scheduler.send_note(new_attempt, note, USER)
    return {"task_id": new_attempt.task_id, "retry_of": task.task_id, **base_update}


@operation("wait", scope=OperationScope.CONTROL, tool_name="swarm_wait")
def wait_for_task(
    context: OperationContext, task_id: str, timeout_s: float | None = None
) -> Verdict:
    """Wait until a task and all its descendants, or a backlog, have ended; at most `timeout_s` seconds.

    It also returns if nothing can run until a person acts; `needs_person` then has the causes.
    """
    target = resolve_target(context.ledger, task_id)
    queries = swarm_queries.Queries.from_context(context)
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    while True:
        verdict: Verdict
        if isinstance(target, Backlog):
            is_blocked = context.backlogs.wait(target, timeout_s)
            verdict = queries.get_backlog_verdict(target, is_blocked=is_blocked)
        else:
            context.scheduler.wait_for_lineage(target, timeout_s)
            verdict = queries.get_verdict(target.task_id)
        if deadline is not None:
            timeout_s = deadline - time.monotonic()
        if is_final(verdict) or (timeout_s is not None and timeout_s <= 0):
            return verdict
        gevent.sleep(_PAUSED_POLL_INTERVAL_S)  # the user paused it, which does not end a wait


def _list_active_families(context: OperationContext, backlog: Backlog) -> list[str]:
    items = list_items(context.ledger, backlog)
    return [item.family for item in items if item.family and item.state is ItemState.ACTIVE]


def _find_asking_task(context: OperationContext, task_id: str) -> Task:
    """Return the task `task_id`, or the only task of that family or backlog, that has a question."""
    target = resolve_target(context.ledger, task_id)
    is_backlog = isinstance(target, Backlog)
    families = (
        _list_active_families(context, target) if isinstance(target, Backlog) else [target.family]
    )
    asking_ids = [
        question.task_id
        for family in families
        for question in context.ledger.list_open_questions(family)
    ]
    if target.task_id in asking_ids:
        return context.ledger.resolve_task(target.task_id)
    short_id = format_short_id(target.task_id)
    if not asking_ids or target.task_id != target.family:
        raise SwarmError(
            f"{'backlog' if is_backlog else 'task'} {short_id} has no open question; "
            "see `onlyne-swarm list --what questions`"
        )
    if len(asking_ids) > 1:
        raise SwarmError(
            f"the {'backlog' if is_backlog else 'family'} {short_id} has {len(asking_ids)} open "
            f"questions; pass one of {', '.join(map(format_short_id, asking_ids))}"
        )
    return context.ledger.resolve_task(asking_ids[0])


@operation("answer", scope=OperationScope.CONTROL, tool_name="swarm_answer")
def answer_question(context: OperationContext, task_id: str, text: str) -> dict[str, str]:
    """Answer the question of `task_id`, which then continues. Only the user may decide the answer."""
    task = _find_asking_task(context, task_id)
    context.scheduler.answer_question(task, _validate_text(text))
    return {"task_id": task.task_id}


@operation("cancel", scope=OperationScope.CONTROL, destructive=True, tool_name="swarm_kill")
def cancel_task(
    context: OperationContext, task_id: str, reason: str = "", force: bool = False
) -> dict[str, list[str]]:
    """Cancel a task and all its descendants, or a backlog. `force` skips the grace period."""
    target = resolve_target(context.ledger, task_id)
    reason = reason or DEFAULT_CANCEL_REASON
    if isinstance(target, Backlog):
        return {"cancelled": context.backlogs.cancel(target, reason, force=force)}
    return {"cancelled": context.scheduler.cancel(target, reason, force=force)}


@operation("toggle_swarm", scope=OperationScope.CONTROL)
def toggle_workspace(context: OperationContext, workspace: str, enabled: bool) -> ToggleResult:
    """Enable or disable a workspace. Its running hops finish, unless it is disabled twice."""
    target = _find_active_workspace(context, workspace)
    terminated_count = context.scheduler.toggle_workspace(target, enabled=enabled)
    path = target.workspace.path
    for alert in context.events.alerts:
        if alert.kind == AlertKind.CONFIG and alert.subject == path:
            raise SwarmError(f"workspace {path} is {target.toggle_state}, but {alert.message}")
    return {
        "workspace": path,
        "enabled": enabled,
        "swarm": target.toggle_state,
        "terminated": terminated_count,
    }


@operation("sync", scope=OperationScope.CONTROL)
def sync_templates(context: OperationContext) -> Mapping[str, object]:
    """Apply edited templates. Running hops are not affected."""
    return context.workspaces.reload_tree()


@operation("stop", scope=OperationScope.CONTROL)
def stop_scheduler(context: OperationContext, now: bool = False) -> dict[str, int]:
    """Start no more hops, and exit when the running ones have finished. `now` terminates them."""
    context.scheduler.stop(now=now)
    return {"live": len(context.scheduler.hops)}


# Operations of a hop on its own task, `task_id`


def _reject_blocked_child(child: Task) -> None:
    """Raise SwarmError if `child` was cancelled on creation, because its sender is cancelled."""
    if child.state == CANCELLED and not child.started_at:
        raise SwarmError("this task was cancelled and cannot create tasks; stop working")


def _list_sent_ids(context: OperationContext, sender: Task) -> list[str]:
    """List the tasks that any attempt of `sender` sent, except those that ended unstarted."""
    context.workspaces.fifos.drain(sender.task_id)
    sent_tasks = list_sent_tasks(context.ledger, context.ledger.list_attempts(sender))
    return [task.task_id for task in sent_tasks if task.started_at or not task.has_ended]


def _end_task(context: OperationContext, task_id: str, outcome: Outcome) -> TaskStateResult:
    """Record `outcome`. A repeat succeeds; raise SwarmError if the task has another state."""
    task = context.ledger.resolve_task(task_id)
    if task.state == RUNNING:
        task = context.store.end_task(task, outcome)
    if task.ledger_state != outcome.state:
        state = task.ledger_state or task.state
        raise SwarmError(
            f"task {format_short_id(task.task_id)} is {state}, and its outcome cannot be set to "
            f"{outcome.state}; stop working"
        )
    return {"task_id": task.task_id, "state": task.ledger_state}


@operation(
    "send",
    scope=OperationScope.HOP,
    idempotency_parameter="new_id",
    deferrable=True,
    tool_name="swarm_send",
)
def send_task(
    context: OperationContext,
    task_id: str,
    to: str,
    text: str,
    after: list[str] | None = None,
    new_id: str | None = None,
) -> dict[str, str]:
    """Send the workspace `to` a new task in this family, and return its id immediately.

    With `after`, it starts only when those tasks have ended, and receives their results.
    Pass ["sent"] as `after` for all the tasks that you have sent so far.
    """
    sender = context.ledger.resolve_task(task_id)
    dependencies = [name for name in after or () if name != _ALL_SENT]
    if after and _ALL_SENT in after:
        dependencies += _list_sent_ids(context, sender)
    child = _create_task(
        context,
        target=_find_active_workspace(context, to),
        text=text,
        sender=sender.to_ws,
        parent_id=sender.task_id,
        task_id=new_id,
        after=dependencies,
    )
    _reject_blocked_child(child)
    return {"task_id": child.task_id}


@operation("spawn", scope=OperationScope.HOP, idempotency_parameter="new_id")
def spawn_job(
    context: OperationContext,
    task_id: str,
    spec: dict[str, Any],
    to: str | None = None,
    new_id: str | None = None,
) -> SpawnResult:
    """Start a model job in this family. If the caller is an orchestrator, it is a subtask."""
    sender = context.ledger.resolve_task(task_id)
    workspace = _find_workspace(context, to or sender.to_ws)
    child, is_repeat = context.jobs.spawn_job(sender, spec, workspace, _resolve_new_id(new_id))
    _reject_blocked_child(child)
    return {"task_id": child.task_id, "repeat": is_repeat}


@operation("subtasks", scope=OperationScope.HOP, read_only=True)
def list_subtasks(context: OperationContext, task_id: str) -> dict[str, list[SubtaskRow]]:
    """List the jobs that this task and its earlier attempts have started."""
    rows = []
    for subtask in context.jobs.list_subtasks(context.ledger.resolve_task(task_id)):
        row: SubtaskRow = {
            "job_id": subtask.task_id,
            "state": get_job_state(subtask),
            "tries": [attempt.task_id for attempt in context.ledger.list_attempts(subtask)],
        }
        if subtask.state == PENDING:
            row["waiting_for"] = describe_wait(context.scheduler.get_wait_reason(subtask))
        rows.append(row)
    return {"subtasks": rows}


@operation(
    "complete",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    deferrable=True,
    tool_name="swarm_complete",
)
def complete_task(
    context: OperationContext, task_id: str, text: str = "", verdict: str = "", request_id: str = ""
) -> TaskStateResult:
    """End this task as done, with `text` as its result. Send every task first.

    In a sandbox the tests run first; if they fail, you get their output and may try again.
    A reviewer also passes `verdict`: approve or reject.
    """
    outcome = Outcome(DONE, result=text)
    task = context.ledger.resolve_task(task_id)
    if verdict and task.state == RUNNING:
        record_verdict(context.store, task, verdict, text)
    hop = context.scheduler.hops.get(task.task_id)
    if hop and hop.intercept_result(outcome, request_id) and not hop.task.has_ended:
        return {"task_id": hop.task.task_id, "state": RUNNING}
    return _end_task(context, task_id, outcome)


@operation("quit", scope=OperationScope.HOP, deferrable=True, tool_name="swarm_quit")
def quit_task(context: OperationContext, task_id: str, text: str = "") -> TaskStateResult:
    """End this task as failed, with `text` as the reason. It is not retried."""
    return _end_task(context, task_id, make_failure(f"quit: {text}" if text else "quit"))


@operation("ask", scope=OperationScope.HOP, deferrable=True, tool_name="swarm_ask")
def ask_question(
    context: OperationContext, task_id: str, text: str, options: list[str] | None = None
) -> dict[str, str]:
    """Ask the user `text`, with optional suggested answers. You continue when it is answered.

    This ends your current run. Ask only if a wrong guess would be costly.
    """
    task = context.ledger.resolve_task(task_id)
    text = _validate_text(text)
    options = options or []
    if len(options) > _MAX_OPTION_COUNT:
        raise SwarmError(
            f"a question can have at most {_MAX_OPTION_COUNT} options, not {len(options)}"
        )
    questions = context.ledger.list_open_questions(task.family)
    question = next((question for question in questions if question.task_id == task.task_id), None)
    if question is None:
        context.scheduler.ask_question(task, text, list(map(_validate_text, options)))
    elif question.text != context.store.redactor.redact_text(text):  # otherwise it is a repeat
        raise SwarmError("this task already has an open question; stop working")
    return {"task_id": task.task_id}


@operation("status_self", scope=OperationScope.HOP, read_only=True, tool_name="swarm_status")
def get_current_task(context: OperationContext, task_id: str) -> TaskDetail:
    """Return this task, and the tasks that it has sent."""
    detail = swarm_queries.Queries.from_context(context).get_task_detail(task_id)
    del detail["payload"], detail["payload_bytes"]
    remaining_leases_s = [
        context.board.get_remaining_lease_s(goal.stake)
        for goal in context.board.list_held_goals(detail["task_id"])
        if goal.stake
    ]
    detail["lease_left_s"] = min(remaining_leases_s, default=None)
    return detail


@operation("relay", scope=OperationScope.HOP, idempotency_parameter="request_id")
def relay_command(
    context: OperationContext, task_id: str, words: list[str], request_id: str
) -> dict[str, str]:
    """Start the command `words` on the scheduler's host, for a hop that cannot read the ledger.

    Its stdout, stderr and exit status go to the returned `stem` plus `.1`, `.2` and `.exit`.
    """
    root = context.root
    task = context.ledger.resolve_task(task_id)
    path_prefix = f"{root.get_hop_directory(task.task_id)}/relay-{_resolve_new_id(request_id)}"
    if not words or words[0] not in RELAYED_COMMANDS or any("\0" in word for word in words):
        raise SwarmError(
            f"words must begin with one of {', '.join(RELAYED_COMMANDS)} and contain no NUL "
            f"character, not {repr(words)[:80]}"
        )
    command = [f"{root.bin_directory}/onlyne-swarm", words[0], "--root", root.path, *words[1:]]
    argv = ["/bin/sh", "-c", '"$@"; echo $? >"$0.exit"', path_prefix, *command]
    hop_env = {"ONLYNE_SWARM_TASK": task.task_id, "ONLYNE_SWARM_ROOT": root.path}
    with (
        open(f"{path_prefix}.1", "wb", opener=open_private) as stdout,
        open(f"{path_prefix}.2", "wb", opener=open_private) as stderr,
    ):
        spawn_process(
            argv, context.inherited.env | hop_env, (None, stdout.fileno(), stderr.fileno())
        )
    return {"stem": path_prefix}


# Blackboard operations. `task_id` is the calling hop's, or empty for the user. They do not yield,
# so exactly one of several concurrent requests for a goal gets its lease.


def _authorize_board_write(context: OperationContext, task_id: str) -> str:
    """Return the author of a new board entry. Raise SwarmError if the board is locked."""
    context.board.require_unlocked()
    return context.ledger.resolve_task(task_id).task_id if task_id else USER


def _find_lease_holder(context: OperationContext, task_id: str) -> Task:
    """Return the task `task_id` if it is running and the board is unlocked, or raise SwarmError."""
    if task_id:
        context.board.require_unlocked()
        task = context.ledger.resolve_task(task_id)
        if task.state == RUNNING:
            return task
    raise SwarmError("only a running hop can hold a goal; start peers with `onlyne-swarm submit`")


def _parse_verify_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command)
    except ValueError as error:
        raise SwarmError(
            f"--verify cannot be parsed as a command ({error}); check its quoting"
        ) from None
    if re.search(_SHELL_OPERATOR_PATTERN, re.sub(_QUOTED_TEXT_PATTERN, "", command)):
        raise SwarmError(
            f"--verify runs with no shell, but {command[:80]!r} contains a shell operator; "
            "write it as sh -c '...'"
        )
    return argv


def _require_allowed_command(context: OperationContext, task: Task, argv: list[str]) -> None:
    """Raise SwarmError unless the agent of `task` may run `argv` itself.

    The gate runs a goal's check outside the agent's permissions, so it must not extend them.
    """
    allowed_prefixes = list(_find_workspace(context, task.to_ws).config.allow or ())
    if sandbox := context.ledger.get_sandbox(task.task_id):
        allowed_prefixes += map(shlex.join, sandbox.test_commands)
    if task.agent and not get_agent(task.agent).is_preset:  # it has no permission rules
        return
    command = f"{shlex.join(argv)} "
    if not any(prefix and command.startswith(f"{prefix} ") for prefix in allowed_prefixes):
        raise SwarmError(
            f'--verify must begin with a test command or a prefix in the "allow" of workspace '
            f"{task.to_ws}, not {shlex.join(argv)[:80]!r}; omit --verify"
        )


def _resolve_recipient(context: OperationContext, name: str) -> str:
    """Return the #channel, the workspace path or the full task or backlog id that `name` refers to."""
    if name.startswith("#"):
        return name
    try:
        return _find_workspace(context, name).path
    except SwarmError:
        if not re.fullmatch("[0-9a-f-]*", name):
            raise
    return resolve_target(context.ledger, name).task_id


def _list_backlog_note_targets(context: OperationContext, backlog: Backlog) -> list[Task]:
    """Return the unended tasks of `backlog`. Raise SwarmError if no item can get a note."""
    targets = [
        task
        for family in _list_active_families(context, backlog)
        for task in context.ledger.list_family_tasks(family)
        if not task.has_ended
    ]
    if not targets and not count_queued_items(context.ledger, backlog):
        raise SwarmError(
            f"backlog {format_short_id(backlog.backlog_id)} has no queued item and no pending or "
            "running task, so no agent would get the note"
        )
    return targets


def _list_note_targets(context: OperationContext, recipient: str, author: str) -> list[Task]:
    """Return the tasks whose agents get a message to `recipient` as a note.

    The user's note to an ended task goes to its unended descendants, because `submit` prints only
    the id of a family's first task. Raise SwarmError if there is none.
    """
    task = context.ledger.get_latest_attempt(recipient)
    if task is None or task.task_id == author:
        return []
    if not task.has_ended:
        return [task]
    if author != USER:
        return []
    lineage = context.ledger.list_open_lineage(context.ledger.resolve_task(recipient))
    if targets := [member for member in lineage if not member.has_ended]:
        return targets
    short_id = format_short_id(task.task_id)
    fix = f"submit --base {short_id}" if task.ledger_state == DONE else f"retry {short_id} TEXT"
    raise SwarmError(
        f"task {short_id} and its descendants have ended, so no agent would get the note; "
        f"use `onlyne-swarm {fix}`"
    )


@operation(
    "board_goal",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    tool_name="swarm_board_goal",
    tool_set=ToolSet.BOARD,
)
def add_goal(
    context: OperationContext,
    text: str,
    verify: str = "",
    after: list[str] | None = None,
    task_id: str = "",
    request_id: str | None = None,
) -> dict[str, str]:
    """Add a goal. Its `verify` command is added to the gate of the hop that holds it."""
    board = context.board
    author = _authorize_board_write(context, task_id)
    argv = _parse_verify_command(verify)
    if argv and task_id:
        _require_allowed_command(context, context.ledger.resolve_task(task_id), argv)
    prerequisites = [board.get_goal(name).name for name in after or ()]
    entry = board.add_goal(author, _validate_text(text), argv, prerequisites, request_id)
    return {"goal": entry.goal}


@operation(
    "board_stake", scope=OperationScope.HOP, tool_name="swarm_board_stake", tool_set=ToolSet.BOARD
)
def stake_goal(
    context: OperationContext, goal: str, text: str, ttl_s: float = 300, task_id: str = ""
) -> Mapping[str, object]:
    """Acquire the lease on `goal`, with `text` as your hypothesis. Your activity renews it."""
    if not ttl_s:
        raise SwarmError("--ttl (ttl_s) must be greater than 0 s; omit it to use the default")
    entry = context.board.stake_goal(
        context.board.get_goal(goal),
        _find_lease_holder(context, task_id),
        _validate_text(text),
        ttl_s,
    )
    return serialize_board_entry(entry) | {"saved_work": context.board.find_saved_work(entry)}


@operation(
    "board_heartbeat",
    scope=OperationScope.HOP,
    tool_name="swarm_board_heartbeat",
    tool_set=ToolSet.BOARD,
)
def renew_leases(context: OperationContext, task_id: str = "") -> dict[str, list[str]]:
    """Renew your leases."""
    context.board.expire_leases()
    holder = _find_lease_holder(context, task_id)
    held_goals = context.board.list_held_goals(holder.task_id)
    if not held_goals:
        raise SwarmError("this task holds no goal, or its lease has expired; stake a goal")
    context.board.renew_lease(holder.task_id)
    return {"goals": [goal.name for goal in held_goals]}


@operation(
    "board_release",
    scope=OperationScope.HOP,
    tool_name="swarm_board_release",
    tool_set=ToolSet.BOARD,
)
def release_goals(
    context: OperationContext, goal: str = "", task_id: str = ""
) -> dict[str, list[str]]:
    """Release your lease on `goal`, or all your leases."""
    board = context.board
    holder = _find_lease_holder(context, task_id)
    goal_names = [
        held_goal.name
        for held_goal in board.list_held_goals(holder.task_id)
        if not goal or held_goal is board.get_goal(goal)
    ]
    board.release_goals(goal_names, holder.task_id)
    return {"goals": goal_names}


def _add_board_argument(
    context: OperationContext,
    entry_class: type[ProposalEntry | ChallengeEntry],
    goal: str,
    text: str,
    task_id: str,
    request_id: str | None,
) -> Mapping[str, object]:
    goal_name = context.board.get_goal(goal).name
    author = _authorize_board_write(context, task_id)
    entry = entry_class(author=author, goal=goal_name, text=_validate_text(text))
    return serialize_board_entry(context.board.add_argument(entry, request_id))


@operation(
    "board_propose",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    deferrable=True,
    tool_name="swarm_board_propose",
    tool_set=ToolSet.BOARD,
)
def propose_approach(
    context: OperationContext,
    goal: str,
    text: str,
    task_id: str = "",
    request_id: str | None = None,
) -> Mapping[str, object]:
    """Attach an approach to `goal`."""
    return _add_board_argument(context, ProposalEntry, goal, text, task_id, request_id)


@operation(
    "board_challenge",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    deferrable=True,
    tool_name="swarm_board_challenge",
    tool_set=ToolSet.BOARD,
)
def challenge_goal(
    context: OperationContext,
    goal: str,
    text: str,
    task_id: str = "",
    request_id: str | None = None,
) -> Mapping[str, object]:
    """Attach an objection to `goal`."""
    return _add_board_argument(context, ChallengeEntry, goal, text, task_id, request_id)


@operation(
    "tell",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    deferrable=True,
    tool_name="swarm_tell",
    tool_set=ToolSet.BOARD,
)
def post_message(
    context: OperationContext, to: str, text: str, task_id: str = "", request_id: str | None = None
) -> Mapping[str, object]:
    """Post a message to a task (by id), a workspace or a #channel. It starts no task.

    A task's agent gets it at its next model call. `notified` lists those tasks.
    """
    recipient = _resolve_recipient(context, to)
    author = _authorize_board_write(context, task_id)
    text = _validate_text(text)
    backlog = None
    if author == USER and is_uuid(recipient):
        backlog = find_backlog(context.ledger, recipient)
    if backlog:
        targets = _list_backlog_note_targets(context, backlog)
    else:
        targets = _list_note_targets(context, recipient, author)
    if not (request_id and context.ledger.get_board_entry(request_id)):  # or else, a repeat
        if backlog:
            context.backlogs.store_note(backlog, text)
        for target in targets:
            context.scheduler.send_note(target, text, author)
    entry = context.board.send_message(author, recipient, text, request_id)
    return {**serialize_board_entry(entry), "notified": [target.task_id for target in targets]}


@operation(
    "inbox",
    scope=OperationScope.HOP,
    idempotency_parameter="request_id",
    tool_name="swarm_inbox",
    tool_set=ToolSet.BOARD,
)
def read_inbox(
    context: OperationContext, task_id: str = "", request_id: str | None = None
) -> Mapping[str, object]:
    """Return your unread messages: those to you, to your workspace, and in every channel."""
    task = context.ledger.resolve_task(task_id) if task_id else None
    messages = context.board.read_inbox(task, request_id)
    return {"messages": [serialize_board_entry(message) for message in messages]}
