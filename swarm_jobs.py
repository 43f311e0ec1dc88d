"""Jobs: tasks that carry a spec, and run as hops of a built-in agent.

`JobManager` validates and creates jobs, and `JobExtension` writes the files that their agents read.
`JobDirectoryWatcher` implements the file protocol of hive, the job engine of dsh-memory: other
programs submit a job by creating a directory, and cancel it by creating a `kill` file.
"""

import codecs
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from itertools import batched, islice
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypedDict

import gevent
import psutil
from gevent.event import Event

from swarm_agents import Agent, get_job_agent
from swarm_config import (
    JobSpec,
    JsonObject,
    LimitsConfig,
    McpServerConfig,
    ModelConfig,
    WorkspaceConfig,
    get_job_kind,
    get_model_endpoint,
    get_search_backend,
    get_zhipu_search_endpoint,
    is_under,
    isolate_api_credentials,
    list_readable_roots,
    resolve_env,
    uses_hive_credentials,
    validate_spec,
    validate_tool_names,
)
from swarm_errors import StorageError, SwarmError, is_transient_error, log, require_extra
from swarm_events import compute_tick_delay
from swarm_hop import Hop, HopExtension
from swarm_output import read_job_result
from swarm_paths import (
    ROOT_WORKSPACE,
    generate_id,
    read_regular_file,
    remove_file,
    replace_file,
    write_file,
)
from swarm_prompt import LaunchOverrides, list_sent_tasks
from swarm_proto import Message
from swarm_rpc import MAX_PAYLOAD_BYTES, decode_json, validate_value_count
from swarm_task import (
    CANCELLED,
    FAILED,
    KILL_FILE_REASON,
    LLM,
    ORCHESTRATOR,
    PENDING,
    STEPS,
    AlertKind,
    FailureKind,
    Outcome,
    StoredRecord,
    Task,
    WorkerPool,
)
from swarm_text import format_count, format_short_id, replace_surrogates
from swarm_validation import (
    MAX_DEPTH,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    STRING_LIST,
    JsoncDocument,
)

if TYPE_CHECKING:
    from swarm_paths import Root
    from swarm_scheduler import Scheduler
    from swarm_store import TaskStore
    from swarm_tree import Workspace
    from swarm_workspaces import ActiveWorkspace

DEFAULT_WORKER_COUNT = 4
DEFAULT_TERMINAL = "local"  # for a job in a workspace whose terminal starts no agent
TEMPLATE_MAX_TOOL_ROUNDS = 30  # above a job's default, because sending tasks also takes rounds

OPENAI_HEADER_VARIABLES = {
    "OpenAI-Organization": "OPENAI_ORG_ID",
    "OpenAI-Project": "OPENAI_PROJECT_ID",
}

HEARTBEAT_INTERVAL_S = 2.0
KILL_FILE_POLL_INTERVAL_S = 0.1
MIN_SCAN_INTERVAL_S = 0.002
SLOW_STEP_S = 0.02
PROMPT_CHUNK_BYTES = 2**21  # of a prompt, to encode as JSON before yielding
STATUS_GRACE_PERIOD_S = 0.25  # for a status.json that is written after spec.json
SPEC_GRACE_PERIOD_S = 3.0  # for a spec.json that is still being written
FAILED_ENTRY_RETRY_INTERVAL_S = 10.0
RECHECK_BATCH_SIZE = 200  # processed directories to recheck in each scan
MAX_STATUS_BYTES = 2**16
MAX_CLAIM_BYTES = 2**13
MAX_RESULT_BYTES = 4 * MAX_PAYLOAD_BYTES
MAX_JSONC_SPEC_BYTES = 2**17  # checking comments and duplicate keys is slow
MAX_SPEC_VALUES = 20_000
MAX_SPEC_OPTION_CHARS = 1_000_000
LISTING_BATCH_SIZE = 1000  # directory entries to list before yielding
MAX_DEPENDENCIES = 1000
# Fields that only the spec of a submitted directory has. A job is adopted after a crash, so
# `rerun_on_recover` has no effect.
DIRECTORY_SPEC_FIELDS = ("depends_on", "rerun_on_recover")
HEARTBEAT_TIMEOUT_S = 15  # as in hive's liveness check


@contextmanager
def _yield_if_slow() -> Iterator[None]:
    """After a slow block, let waiting requests finish, which takes several loop iterations."""
    started_at = time.monotonic()
    yield
    if time.monotonic() - started_at > SLOW_STEP_S:
        gevent.sleep(SLOW_STEP_S)


# status.json and result.json


class JobState(StrEnum):
    """The `state` in `status.json`, with hive's values."""

    PENDING = auto()
    RUNNING = auto()
    DONE = auto()
    ERROR = auto()
    TIMEOUT = auto()
    KILLED = auto()


FAILED_JOB_STATES = (JobState.ERROR, JobState.TIMEOUT, JobState.KILLED)
FINAL_JOB_STATES = (JobState.DONE, *FAILED_JOB_STATES)
STARTED_JOB_STATES = ("claimed", JobState.RUNNING)  # only hive writes "claimed"


class JobStatus(TypedDict):
    """The content of `status.json`. Timestamps are in milliseconds."""

    job_id: str
    task_id: str
    state: JobState
    created_ts: int
    started_ts: int | None
    heartbeat_ts: int | None
    elapsed_s: float
    timeout_s: float | None
    model: str
    pid: int | None
    error: str | None
    retried_as: str | None


def get_job_state(task: Task) -> JobState:
    """Return hive's state for `task`. A hand-off is `done`, although the task has failed."""
    if task.state == CANCELLED or task.failure_kind is FailureKind.STOPPED:
        return JobState.KILLED
    if task.state != FAILED:
        return JobState(task.ledger_state or task.state)
    match task.failure_kind:
        case FailureKind.HANDED_OFF:
            return JobState.DONE
        case FailureKind.TIMED_OUT:
            return JobState.TIMEOUT
        case _:
            return JobState.ERROR


def build_job_status(task: Task, spec: JobSpec, pid: int | None) -> JobStatus:
    """Return the content of `status.json`. `pid` is that of the job's running hop, if any."""
    state = get_job_state(task)
    updated_at = task.ended_at or time.time()
    return {
        "job_id": task.task_id,
        "task_id": task.task_id,
        "state": state,
        "created_ts": int(task.queued_at * 1000),
        "started_ts": int(task.started_at * 1000) if task.started_at else None,
        "heartbeat_ts": int(updated_at * 1000) if task.started_at else None,
        "elapsed_s": round(updated_at - (task.started_at or updated_at), 2),
        "timeout_s": spec.timeout_s,
        "model": spec.model,
        "pid": pid,
        "error": task.reason if task.has_ended and state is not JobState.DONE else None,
        "retried_as": task.retried_as or None,
    }


def publish_job_files(store: TaskStore, task: Task, pid: int | None = None) -> None:
    """Update the files of the job `task` from the ledger. Idempotent; an error becomes an alert."""
    try:
        _write_job_files(store, task, pid)
    except (OSError, StorageError) as error:
        _raise_job_files_alert(store, task, error)


def _raise_job_files_alert(store: TaskStore, task: Task, error: Exception) -> None:
    message = f"cannot update the files of job {format_short_id(task.task_id)}: {error}"
    store.events.raise_alert(AlertKind.JOB_FILES, "", message)


def _write_job_files(store: TaskStore, task: Task, pid: int | None) -> None:
    spec, job_directory = store.ledger.get_job(task.task_id)
    hop_directory = store.root.get_hop_directory(task.task_id)
    _create_directory(store.root, hop_directory)
    # A launch also writes it. Until then a submitted directory has the spec, which may be large.
    if not job_directory and not os.path.exists(f"{hop_directory}/spec.json"):
        user_prompt = store.ledger.get_payload(task.task_id).decode(errors="replace")
        _write_json(f"{hop_directory}/spec.json", spec.to_json() | {"user_prompt": user_prompt})
    if task.has_ended:
        result = read_job_result(hop_directory)
        # The id is absent if the job never started, or if its executor wrote after the outcome.
        if "task_id" not in result:
            content = str(result.get("content") or task.out_head)
            store.write_result(task, Outcome(task.ledger_state, task.reason, content))
    status = build_job_status(task, spec, pid)
    _write_json(f"{hop_directory}/status.json", status)
    # A submitted directory shows only the latest attempt.
    if job_directory and not task.retried_as and os.path.isdir(job_directory):
        _mirror_job_files(task, status, hop_directory, job_directory)


def _create_directory(root: Root, path: str) -> None:
    """Create `path` and its parents, but never recreate a root that was moved or deleted."""
    if not os.path.isdir(path):
        os.stat(root.path)
        os.makedirs(path, exist_ok=True)


def _mirror_job_files(
    task: Task, status: JobStatus, hop_directory: str, job_directory: str
) -> None:
    """Copy the job's files to the `job_directory` in which it was submitted.

    The state there never moves backward, except that the user's `retry` reopens an ended job.
    """
    result_path = f"{job_directory}/result.json"
    state = status["state"]
    if task.has_ended:
        result = read_regular_file(f"{hop_directory}/result.json", MAX_RESULT_BYTES) or b""
        replace_file(result_path, result)
    else:
        published_state = _read_published_state(job_directory)
        had_result = remove_file(result_path)
        if published_state in FINAL_JOB_STATES and not had_result:
            return  # another program ended it, so only the real outcome is published
        if published_state in STARTED_JOB_STATES:
            state = JobState.RUNNING  # also while the job waits for a hold or a budget
    _ensure_symlink(f"{hop_directory}/progress.jsonl", f"{job_directory}/progress.jsonl")
    # Written last, because the submitter reads the other files when the state changes.
    job_id = os.path.basename(job_directory)
    _write_json(f"{job_directory}/status.json", {**status, "job_id": job_id, "state": state})


def _read_json_object(path: str) -> JsonObject:
    """Return the small JSON object at `path`, or an empty one if it is missing or malformed."""
    with suppress(OSError, ValueError):
        if isinstance(value := decode_json(read_regular_file(path, MAX_STATUS_BYTES) or b""), dict):
            return value
    return {}


def _read_published_state(job_directory: str) -> object:
    """Return the `state` in `status.json`, or None if the file is missing or malformed."""
    return _read_json_object(f"{job_directory}/status.json").get("state")


def _ensure_symlink(target: str, link_path: str) -> None:
    """Point `link_path` to `target`. A regular file at `link_path` is preserved."""
    with suppress(OSError):
        if os.readlink(link_path) == target:
            return
        os.unlink(link_path)
    with suppress(FileExistsError):
        os.symlink(target, link_path)


def _write_json(path: str, value: object) -> None:
    replace_file(path, json.dumps(value).encode())


# spec.json and setup.json


class LlmSetup(TypedDict):
    """The content of `setup.json`: what the agent `llm` needs in addition to the spec."""

    mcp: dict[str, McpServerConfig]
    variables: list[str]  # the names in the template's `env`
    headers: dict[str, str]  # for each model request
    is_orchestrator: bool
    hands_off: bool  # whether it has the tools that send and complete tasks
    card: list[str]  # the progress summary of an earlier attempt
    conversation_file: str
    resume_notes: list[str] | None  # what to add to that conversation; None to begin a new one


def validate_builtin_template(workspace: Workspace, agent: Agent) -> None:
    """Raise `SwarmError` unless the built-in `agent` can run in `workspace`."""
    config = workspace.config
    location = f"in the template of {workspace.path}"
    if agent.uses_model_api:
        require_extra("llm")
        validate_tool_names(config.spec.tools, config.mcp)
        if not config.model.model:
            raise SwarmError(
                f'the agent llm requires model.model; set "model": {{"model": ...}} {location}'
            )
    elif config.spec.kind != STEPS:
        raise SwarmError(
            "the agent steps requires spec.command or spec.commands; "
            f'set "spec": {{"command": [...]}} {location}'
        )


def build_template_spec(
    workspace: Workspace, agent: Agent, project_directory: str, system_prompt: str
) -> JobSpec:
    """Return the spec of a task that is not a job, in a workspace whose `agent` is built in."""
    validate_builtin_template(workspace, agent)
    config = workspace.config
    defaults: JsonObject = {"workdir": project_directory}
    if agent.uses_model_api:
        defaults["model"] = config.model.model
        defaults["system_prompt"] = system_prompt
        defaults["tools"] = ["read_file", "board", *config.mcp]
        defaults["max_tool_rounds"] = TEMPLATE_MAX_TOOL_ROUNDS
        if config.model.effort:
            defaults["reasoning_effort"] = config.model.effort
    else:
        defaults["model"] = "cmd"
    return JobSpec.from_json(defaults | config.spec.to_json())


def encode_spec_file(spec: JobSpec, prompt: bytes) -> bytes:
    """Return the content of `spec.json`, with `prompt` as its `user_prompt`.

    Yields to the event loop between the chunks of a large `prompt`.
    """
    options = {name: value for name, value in spec.to_json().items() if name != "user_prompt"}
    parts = [json.dumps(options | {"user_prompt": ""}).removesuffix('"}').encode()]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    prompt = prompt.removeprefix(codecs.BOM_UTF8)
    for offset in range(0, len(prompt), PROMPT_CHUNK_BYTES):
        if offset:
            gevent.sleep(SLOW_STEP_S)
        end_offset = offset + PROMPT_CHUNK_BYTES
        text = decoder.decode(prompt[offset:end_offset], final=end_offset >= len(prompt))
        parts.append(json.dumps(text)[1:-1].encode())
    with _yield_if_slow():
        return b"".join([*parts, b'"}'])


def _format_progress_section(progress_summary: list[str]) -> str:
    items = "\n".join(f"- {line}" for line in progress_summary)
    return (
        "\n\n## Progress so far\n\n"
        "An earlier attempt reached its context budget. Continue its work, and do not repeat it:"
        f"\n\n{items}"
    )


class JobExtension(HopExtension):
    """Writes the input files of a built-in agent, and publishes a job's result."""

    def __init__(self, store: TaskStore, hop: Hop, inherited_env: Mapping[str, str]) -> None:
        self._store = store
        self._hop = hop
        self._inherited_env = inherited_env
        self._headers: dict[str, str] = {}

    def prepare_launch(self, overrides: LaunchOverrides) -> None:
        assert self._hop.active_workspace is not None  # only an adopted hop has none
        active_workspace = self._hop.active_workspace
        env_sources = active_workspace.workspace.config.env
        if secret_names := [name for name, source in env_sources.items() if source.is_secret]:
            overrides.env["ONLYNE_SWARM_SECRET_NAMES"] = " ".join(secret_names)
        agent = active_workspace.agent
        if agent.is_built_in and agent.can_resume:  # `llm`, and not a custom executor
            self._resolve_endpoint(active_workspace.workspace, overrides)
        writer = partial(self._write_input_files, active_workspace, overrides)
        overrides.prompt_writers.append(writer)

    def _resolve_endpoint(self, workspace: Workspace, overrides: LaunchOverrides) -> None:
        """Pass the model endpoint in variables, so that `llm` need not import the configuration."""
        workspace_env = isolate_api_credentials(resolve_env(workspace, self._inherited_env))
        env = {**self._inherited_env, **workspace_env}
        endpoint = get_model_endpoint(env)
        overrides.env["ONLYNE_SWARM_API_BASE"] = endpoint.base_url
        overrides.env["ONLYNE_SWARM_API_KEY"] = endpoint.api_key
        self._headers = {
            header: env[variable]
            for header, variable in OPENAI_HEADER_VARIABLES.items()
            if env.get(variable) and not uses_hive_credentials(env)
        }

    def release_resources(self) -> None:
        task = self._hop.task
        if task.job and task.has_ended:
            publish_job_files(self._store, task)

    def _write_input_files(
        self,
        active_workspace: ActiveWorkspace,
        overrides: LaunchOverrides,
        project_directory: str,
        system_prompt: bytes,
        task_text: bytes,
    ) -> None:
        task = self._hop.task
        workspace = active_workspace.workspace
        agent = active_workspace.agent
        if task.job:
            spec = workspace.config.spec
        else:
            spec = build_template_spec(workspace, agent, project_directory, system_prompt.decode())

        if progress_summary := self._read_progress_summary(task):
            task_text += _format_progress_section(progress_summary).encode(errors="replace")
        hop_directory = self._store.root.get_hop_directory(task.task_id)
        spec_content = encode_spec_file(spec, task_text)
        with _yield_if_slow():
            replace_file(f"{hop_directory}/spec.json", spec_content)
        if session := overrides.session:  # `steps` and a custom executor have none
            setup: LlmSetup = {
                "mcp": workspace.config.mcp,
                "variables": list(workspace.config.env),
                "headers": self._headers,
                "is_orchestrator": spec.kind == ORCHESTRATOR,
                "hands_off": not task.job,
                "card": progress_summary,
                "conversation_file": f"{session.directory}/conversation.json",
                "resume_notes": overrides.resume_notes if session.is_resumed else None,
            }
            _write_json(f"{hop_directory}/setup.json", setup)

    def _read_progress_summary(self, task: Task) -> list[str]:
        """Return the summary of the latest earlier attempt that handed off; empty if none did."""
        earlier_attempts = self._store.ledger.list_attempts(task)[:-1]
        for attempt in reversed(earlier_attempts):
            result = read_job_result(self._store.root.get_hop_directory(attempt.task_id))
            match result.get("handoff"):
                case {"card": list(lines)}:
                    return [str(line) for line in lines]
        return []


# Capabilities


def get_worker_count(env: Mapping[str, str]) -> int:
    """Return `HIVE_WORKERS` or its default. Raise `SwarmError` if it is invalid."""
    text = env.get("HIVE_WORKERS", "").strip()
    if not text:
        return DEFAULT_WORKER_COUNT
    if not (text.isdecimal() and POSITIVE_INTEGER.accepts(int(text))):
        raise SwarmError(f"HIVE_WORKERS must be {POSITIVE_INTEGER.expected}, not {text[:80]!r}")
    return int(text)


def _get_executor_argv(env: Mapping[str, str]) -> list[str]:
    """Return the command that replaces the built-in agents; empty unless `HIVE_EXEC_PY` is set."""
    script_path = env.get("HIVE_EXEC_PY")
    if not script_path:
        return []
    if not os.path.isfile(script_path):
        raise SwarmError(
            f"HIVE_EXEC_PY must be a file, but {script_path} is not; correct or unset the variable"
        )
    return [env.get("HIVE_PYTHON") or sys.executable, script_path]


def describe_capabilities(env: Mapping[str, str]) -> dict[str, str]:
    """Return a description of each kind of job that a scheduler with `env` can or cannot run."""

    def describe_or_explain(describe: Callable[[Mapping[str, str]], str]) -> str:
        try:
            return describe(env)
        except SwarmError as error:
            return f"not available: {error}"

    worker_pool = describe_or_explain(_describe_worker_pool)
    if script_path := env.get("HIVE_EXEC_PY"):
        return {"jobs": f"{worker_pool}, all run by {script_path}"}
    return {
        "jobs": f"{worker_pool}; commands can run",
        "model jobs": describe_or_explain(describe_model_endpoint),
        "web search": describe_or_explain(_describe_web_search),
    }


def describe_model_endpoint(env: Mapping[str, str]) -> str:
    """Return a description of the model endpoint. Raise `SwarmError` if `llm` cannot run in `env`."""
    require_extra("llm")
    return f"through {get_model_endpoint(env).origin}"


def _describe_worker_pool(env: Mapping[str, str]) -> str:
    return format_count(get_worker_count(env), "worker")


def _describe_web_search(env: Mapping[str, str]) -> str:
    backend = get_search_backend(env, None)
    if backend == "zhipu":
        return f"zhipu at {get_zhipu_search_endpoint(env).origin}"
    return backend


# Creating and running jobs


class SpawnedJob(NamedTuple):
    task: Task
    is_repeat: bool  # an earlier attempt of the orchestrator created `task`


def _encode_prompt(spec: JobSpec) -> bytes:
    return spec.user_prompt.encode(errors="replace")


class JobManager:
    """Validates and creates jobs, and tells the scheduler how to run them."""

    def __init__(self, store: TaskStore, env: Mapping[str, str]) -> None:
        self.worker_count = get_worker_count(env)
        self.executor_argv = _get_executor_argv(env)
        self.jobs_directory = env.get("HIVE_JOBS_DIR") or store.root.jobs_directory
        job_pool = WorkerPool("jobs", self.worker_count, counts_as_worker=True)
        # An orchestrator waits for its subtasks, so sharing their workers could deadlock.
        orchestrator_pool = WorkerPool("orchestrators", self.worker_count, counts_as_worker=False)
        self.worker_pools: Mapping[str, WorkerPool] = {
            LLM: job_pool,
            STEPS: job_pool,
            ORCHESTRATOR: orchestrator_pool,
        }
        self._store = store
        self._ledger = store.ledger
        self._root = store.root
        self._env = env

    def validate_spec(
        self, raw_spec: JsonObject, workspace: Workspace, base_directory: str
    ) -> JobSpec:
        """Validate `raw_spec` for `workspace`, resolving its `workdir` against `base_directory`."""
        if self.executor_argv:  # a custom executor has its own tools and dependencies
            return validate_spec(raw_spec, base_directory, None)
        spec = validate_spec(raw_spec, base_directory, workspace.config.mcp)
        if spec.kind != STEPS:
            require_extra("llm")
        return spec

    def create_job(
        self,
        spec: JobSpec,
        to: str,
        task_id: str,
        sender: Task | None = None,
        after: Sequence[str] = (),
        job_directory: str = "",
    ) -> Task:
        """Create a job in the workspace `to`. If `task_id` exists, return that task unchanged.

        `job_directory` is set for a job that was submitted through the file protocol.
        """
        sender_workspace = sender.to_ws if sender else ROOT_WORKSPACE
        parent_id = sender.task_id if sender else ""
        message = Message(task_id, sender_workspace, parent_id, 1, _encode_prompt(spec))
        stored_spec = spec.to_json()
        del stored_spec["user_prompt"]  # it is the payload, and each status update reads the spec
        if len(json.dumps(stored_spec, ensure_ascii=False)) > MAX_SPEC_OPTION_CHARS:
            raise SwarmError(
                f"the spec's fields other than user_prompt exceed {MAX_SPEC_OPTION_CHARS:,} "
                "characters; move long text to user_prompt or context_files"
            )
        with self._ledger.transaction():
            if task := self._store.create_task(to, message, after, job=spec.kind):
                self._ledger.add_job(task_id, JobSpec.from_json(stored_spec), job_directory)
        return task or self._ledger.resolve_task(task_id)

    def get_spec(self, task: Task) -> JobSpec:
        """Return the spec of the job `task`. Its `user_prompt` may be absent: use the payload."""
        spec, _ = self._ledger.get_job(task.task_id)
        return spec

    def build_job_workspace(self, task: Task, active_workspace: ActiveWorkspace) -> ActiveWorkspace:
        """Return the copy of `active_workspace` in which the job `task` runs.

        The job inherits the workspace's directory, terminal, `env` and `mcp`. Its spec determines
        the agent, the model and the timeout. `model.price` applies if it is for that model, and no
        other template key does.
        """
        spec = self.get_spec(task)
        workspace = active_workspace.workspace
        template_model = workspace.config.model
        price = template_model.price if template_model.model in ("", spec.model) else None
        config = WorkspaceConfig(
            name=workspace.config.name,
            model=ModelConfig(model=spec.model, price=price),
            env=workspace.config.env,
            mcp=workspace.config.mcp,
            terminal_args=workspace.config.terminal_args,
            spec=spec,
            limits=LimitsConfig(timeout_s=spec.timeout_s),
        )
        terminal_name = active_workspace.terminal_name
        if not active_workspace.terminal_class.starts_agent:
            terminal_name = DEFAULT_TERMINAL
        return replace(
            active_workspace,
            workspace=replace(workspace, config=config),
            agent=get_job_agent(task.job).with_executor(self.executor_argv),
            terminal_name=terminal_name,
        )

    def create_extension(self, hop: Hop) -> JobExtension | None:
        """Return the extension for `hop`, or None unless it runs a job or a built-in agent."""
        active_workspace = hop.active_workspace
        if hop.task.job or (active_workspace and active_workspace.agent.is_built_in):
            return JobExtension(self._store, hop, self._env)
        return None

    # Kill files

    def list_kill_files(self, task: Task) -> list[str]:
        """Return the paths at which a file cancels the job `task`. They need not exist."""
        _, job_directory = self._ledger.get_job(task.task_id)
        directories = [self._root.get_hop_directory(task.task_id), job_directory]
        return [f"{directory}/kill" for directory in directories if directory]

    def is_kill_requested(self, task: Task) -> bool:
        """Return whether `task` is a job with a kill file. If so, the caller must cancel it."""
        return bool(task.job) and any(map(os.path.exists, self.list_kill_files(task)))

    # Jobs that a hop submits

    def list_subtasks(self, parent: Task) -> list[Task]:
        """Return the jobs that any attempt of `parent` submitted."""
        sent_tasks = list_sent_tasks(self._ledger, self._ledger.list_attempts(parent))
        return [task for task in sent_tasks if task.job]

    def list_abandoned_subtasks(self, task_id: str) -> list[Task]:
        """Return the unfinished subtasks of `task_id`, if it is an orchestrator that has given up.

        It has not if it will be retried, or has handed off. A subtask that the user retried after
        the orchestrator's end is not included.
        """
        parent = self._ledger.get_latest_attempt(task_id)
        if parent is None or parent.job != ORCHESTRATOR or not parent.has_ended:
            return []
        if get_job_state(parent) is JobState.DONE:
            return []
        return [
            subtask
            for subtask in self.list_subtasks(parent)
            if not subtask.has_ended and subtask.queued_at <= (parent.ended_at or 0)
        ]

    def spawn_job(
        self, sender: Task, raw_spec: JsonObject, workspace: Workspace, task_id: str
    ) -> SpawnedJob:
        """Create a model job as a child of `sender`. Idempotent for a `task_id`.

        Raise `SwarmError` if `raw_spec` is invalid, or grants a permission that `sender` lacks.
        """
        if existing_task := self._ledger.get_task(task_id):
            return SpawnedJob(existing_task, is_repeat=False)
        if get_job_kind(raw_spec) == STEPS:
            raise SwarmError(
                "a hop cannot submit a spec with command or commands; run the command directly"
            )
        if sender.job in (LLM, ORCHESTRATOR):
            spec = self._validate_subtask_spec(sender, raw_spec, workspace)
        else:
            spec = self._validate_hop_spec(raw_spec, workspace)
        if sender.job == ORCHESTRATOR:
            subtasks = [task for task in self.list_subtasks(sender) if task.state != CANCELLED]
            if earlier_subtask := self._find_reusable_subtask(sender, subtasks, spec):
                return SpawnedJob(earlier_subtask, is_repeat=True)
            max_subtasks = self.get_spec(sender).max_subtasks
            if len(subtasks) >= max_subtasks:
                raise SwarmError(
                    f"max_subtasks ({max_subtasks}) is reached; "
                    "finish with the results of the existing subtasks"
                )
        task = self.create_job(spec, workspace.path, task_id, sender)
        return SpawnedJob(task, is_repeat=False)

    def _validate_hop_spec(self, raw_spec: JsonObject, workspace: Workspace) -> JobSpec:
        """Validate a spec from a hop that is not a model job: its paths must be under the root."""
        spec = self.validate_spec(raw_spec, workspace, self._root.path)
        for path in (spec.workdir, *spec.context_paths):
            if not is_under(path, [self._root.path]):
                raise SwarmError(
                    f"workdir and context_files of a job that a hop submits must be under the root "
                    f"{self._root.path}, but {path[:300]} is not"
                )
        return spec

    def _validate_subtask_spec(
        self, parent: Task, raw_spec: JsonObject, workspace: Workspace
    ) -> JobSpec:
        """Validate a subtask's spec: its tools and files must be a subset of those of `parent`."""
        if parent.job != ORCHESTRATOR or get_job_kind(raw_spec) != LLM:
            raise SwarmError(
                "only an orchestrator can create subtasks, and a subtask cannot set orchestrate"
            )
        parent_spec = self.get_spec(parent)
        defaults = {"model": parent_spec.model, "tools": parent_spec.tools}
        overrides = {
            "workdir": parent_spec.workdir,
            "mdcg_root": parent_spec.mdcg_root,
            "web_search_backend": parent_spec.web_search_backend,
        }
        spec = self.validate_spec(
            {**defaults, **raw_spec, **overrides}, workspace, parent_spec.workdir
        )

        if extra_tools := sorted(set(spec.tools) - set(parent_spec.tools)):
            raise SwarmError(
                "the tools of a subtask must be a subset of the orchestrator's; "
                f"remove {', '.join(extra_tools)}"
            )
        readable_paths = list(parent_spec.context_paths)
        if "read_file" in parent_spec.tools:
            readable_paths += list_readable_roots(self._env, parent_spec.workdir)
        for path in spec.context_paths:
            if not is_under(path, readable_paths):
                raise SwarmError(
                    f"the orchestrator has no permission to read {path}; "
                    "remove it from the subtask's context_files"
                )
        return spec

    def _find_reusable_subtask(
        self, parent: Task, subtasks: list[Task], spec: JobSpec
    ) -> Task | None:
        """Return a subtask of an earlier attempt that has the same prompt and has not failed."""
        for subtask in subtasks:
            if subtask.transfer_send_to == parent.task_id or subtask.state == FAILED:
                continue
            if self._ledger.get_payload(subtask.task_id) == _encode_prompt(spec):
                return subtask
        return None


# The file protocol


class _StatWatcher(Protocol):
    """A watcher of gevent's event loop, which is notified when a path's metadata changes."""

    def close(self) -> object: ...


@dataclass(frozen=True, kw_only=True)
class JobSubmission(StoredRecord):
    """The latest job that was created from a directory. The key is the directory's name, as JSON."""

    kind = "job_submission"

    task_id: str
    spec_mtime_ns: int


class _IncompleteEntry(NamedTuple):
    """A job directory that is still being written, or waits for others. Times are monotonic."""

    spec_mtime_ns: int | None  # None while there is no spec.json
    changed_at: float
    next_check_at: float
    dependencies: Sequence[str] = ()  # the spec's `depends_on`


class JobDirectoryWatcher:
    """Submits each new directory in `jobs.jobs_directory` as a job, and handles kill files.

    It also keeps `status.json` current for every open job, however that job was submitted, and
    cancels the subtasks of an orchestrator that has failed.
    """

    def __init__(self, scheduler: Scheduler, jobs: JobManager, store: TaskStore) -> None:
        self._scheduler = scheduler
        self._jobs = jobs
        self._store = store
        self._ledger = store.ledger
        self._events = store.events
        self._root = store.root
        self._directory = jobs.jobs_directory
        self._wakeup = Event()
        self._next_heartbeat_at = 0.0
        self._last_heartbeat: JsonObject | None = None
        # Entries that a scan skips, ordered from the least to the most recently checked.
        self._processed_names: dict[str, None] = {}
        self._incomplete_entries: dict[str, _IncompleteEntry] = {}  # by name
        self._unchecked_parent_ids: set[str] = set()  # their subtasks may have to be cancelled
        self._kill_files: dict[str, list[str]] = {}  # by task id, for each open job
        self._kill_watchers: dict[str, list[_StatWatcher]] = {}  # by task id, for each started job
        self._events.task_changed.connect(self._handle_task_change)
        for task in self._ledger.list_open_tasks():
            self._handle_task_change(task)
            if task.job and task.transfer_send_to:
                self._unchecked_parent_ids.add(task.transfer_send_to)

    def serve_forever(self) -> None:
        """Scan the directory whenever it changes, and at least once for each heartbeat."""
        with suppress(OSError):  # the first scan reports the error
            _create_directory(self._root, self._directory)
        self._watch_paths([self._directory], HEARTBEAT_INTERVAL_S)
        while True:
            self._wakeup.clear()
            try:
                self._run_iteration()
            except (OSError, StorageError) as error:
                message = f"cannot scan the jobs directory {self._directory}: {error}"
                self._events.raise_alert(AlertKind.JOBS, "", message)
            self._wakeup.wait(self._compute_scan_delay())

    def close(self) -> None:
        """Remove the heartbeat file, if this watcher wrote it."""
        heartbeat_path = f"{self._directory}/_serve.json"
        if _read_json_object(heartbeat_path).get("pid") == os.getpid():
            remove_file(heartbeat_path)

    def _watch_paths(self, paths: list[str], poll_interval_s: float) -> list[_StatWatcher]:
        """Wake `serve_forever` when one of `paths` changes.

        gevent accepts only UTF-8 paths. A change to any other is detected at the next heartbeat.
        """
        loop = gevent.get_hub().loop
        watchers: list[_StatWatcher] = []
        for path in paths:
            if replace_surrogates(path) == path:
                watcher = loop.stat(path, interval=poll_interval_s)
                watcher.start(self._wakeup.set)
                watchers.append(watcher)
        return watchers

    def _compute_scan_delay(self) -> float:
        """Return the time until the next heartbeat, or the next check of an incomplete entry."""
        check_times = (entry.next_check_at for entry in self._incomplete_entries.values())
        next_scan_at = min([self._next_heartbeat_at, *check_times])
        return max(next_scan_at - time.monotonic(), MIN_SCAN_INTERVAL_S)

    def _run_iteration(self) -> None:
        # The margin tolerates a timer that fires early.
        is_heartbeat_due = time.monotonic() >= self._next_heartbeat_at - HEARTBEAT_INTERVAL_S / 20
        if is_heartbeat_due:
            self._next_heartbeat_at = time.monotonic() + compute_tick_delay(HEARTBEAT_INTERVAL_S)
        # A scan that fails leaves no entry overdue, so the loop does not spin.
        incomplete_entries = self._incomplete_entries
        self._incomplete_entries = {}
        self._cancel_abandoned_subtasks()
        # A pending job has no watcher, so its kill files are polled with the heartbeat.
        for task_id in list(self._kill_files if is_heartbeat_due else self._kill_watchers):
            if any(map(os.path.exists, self._kill_files.get(task_id, ()))):
                task = self._ledger.resolve_task(task_id)
                self._scheduler.cancel(task, KILL_FILE_REASON, force=True)
            gevent.sleep(0)
        if is_heartbeat_due:
            self._write_heartbeats()
        self._recheck_processed_names()
        self._scan_directory(incomplete_entries)

    def _cancel_abandoned_subtasks(self) -> None:
        for parent_id in list(self._unchecked_parent_ids):
            for subtask in self._jobs.list_abandoned_subtasks(parent_id):
                self._scheduler.cancel(subtask, "its orchestrator did not finish", force=True)
            self._unchecked_parent_ids.remove(parent_id)

    def _write_heartbeats(self) -> None:
        """Update the `status.json` of each running job, and `_serve.json`."""
        for task_id in self._kill_watchers:
            hop = self._scheduler.hops.get(task_id)
            if hop and not hop.task.has_ended:
                publish_job_files(self._store, hop.task, _get_hop_pid(hop))
        executor_argv = self._jobs.executor_argv
        heartbeat: JsonObject = {
            "pid": os.getpid(),
            "ts": int(time.time() * 1000),
            "workers": self._jobs.worker_count,
            "exec_py": executor_argv[-1] if executor_argv else None,
            "exec_mode": "custom" if executor_argv else "deterministic+llm",
        }
        _create_directory(self._root, self._directory)
        heartbeat_path = f"{self._directory}/_serve.json"
        previous = _read_json_object(heartbeat_path)
        self._report_other_server(previous)
        try:
            if previous == self._last_heartbeat:
                # Only digits of `ts` change. A replacement would cost an idle scheduler a disk write.
                write_file(heartbeat_path, json.dumps(heartbeat).encode(), flags=os.O_NOFOLLOW)
            else:
                _write_json(heartbeat_path, heartbeat)
            self._last_heartbeat = heartbeat
        except OSError as error:
            self._last_heartbeat = None
            message = f"cannot write the heartbeat {heartbeat_path}: {error}"
            self._events.raise_alert(AlertKind.JOBS, "_serve.json", message)

    def _report_other_server(self, heartbeat: JsonObject) -> None:
        """Raise an alert if another running process wrote `heartbeat` recently."""
        pid = heartbeat.get("pid")
        written_ms = heartbeat.get("ts")
        if type(pid) is not int or not 0 < pid < 2**31 or not POSITIVE_NUMBER.accepts(written_ms):
            return
        is_recent = abs(time.time() - heartbeat["ts"] / 1000) < HEARTBEAT_TIMEOUT_S
        if is_recent and pid != os.getpid() and psutil.pid_exists(pid):
            # hive compares the base name of `HIVE_EXE` with that of the process's first argument.
            message = (
                f"another server (pid {pid}), such as `hive serve`, uses the jobs directory "
                f"{self._directory}, and may take its jobs or mark them as failed; stop it with "
                f"`kill {pid}`, and set HIVE_EXE={shlex.quote(sys.orig_argv[0])} for hive's clients, "
                "so that they do not start it again"
            )
            self._events.raise_alert(AlertKind.JOBS, "_serve.json", message)

    # Submitted directories

    def _recheck_processed_names(self) -> None:
        """Forget the entries that have no claim, because a submitter may have recreated them."""
        for name in list(islice(self._processed_names, RECHECK_BATCH_SIZE)):
            del self._processed_names[name]
            if os.path.lexists(f"{self._directory}/{name}/claimed.lock"):
                self._processed_names[name] = None

    def _list_unprocessed_names(self) -> list[str]:
        names: list[str] = []
        with os.scandir(self._directory) as entries:
            for batch in batched(entries, LISTING_BATCH_SIZE, strict=False):
                names += (entry.name for entry in batch if entry.name not in self._processed_names)
                gevent.sleep(0)
        return sorted(name for name in names if not name.startswith((".", "_")))

    def _scan_directory(self, incomplete_entries: Mapping[str, _IncompleteEntry]) -> None:
        for name in self._list_unprocessed_names():
            if self._scheduler.is_stopping:
                return
            entry = incomplete_entries.get(name)
            if entry is None or entry.next_check_at <= time.monotonic():
                entry = self._process_entry_safely(name, entry)
                gevent.sleep(0)
            if entry is None:
                self._processed_names[name] = None
            else:
                self._incomplete_entries[name] = entry

    def _process_entry_safely(
        self, name: str, entry: _IncompleteEntry | None
    ) -> _IncompleteEntry | None:
        """Call `_process_entry`. A failure rejects only this submission, and raises an alert."""
        job_directory = f"{self._directory}/{name}"
        try:
            return self._process_entry(job_directory, entry)
        except StorageError:
            raise
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("cannot submit the job directory %r", name)
            elif not os.path.isdir(job_directory):  # the submitter removed it
                return None
            message = f"cannot submit the job directory {name}: {error}"
            self._events.raise_alert(AlertKind.JOBS, name, message)
            if not is_transient_error(error):
                with suppress(OSError):
                    self._reject_submission(job_directory, message)
                    return None
            now = time.monotonic()
            return _IncompleteEntry(None, now, now + FAILED_ENTRY_RETRY_INTERVAL_S)

    def _process_entry(
        self, job_directory: str, entry: _IncompleteEntry | None
    ) -> _IncompleteEntry | None:
        """Claim and submit `job_directory` if it is a new job. Return None unless it is incomplete.

        `entry` is the result of the previous call for this directory.
        """
        if not os.path.isdir(job_directory):
            return None
        state = _read_published_state(job_directory)
        if state not in (None, JobState.PENDING, *STARTED_JOB_STATES):
            return None
        if os.path.lexists(f"{job_directory}/claimed.lock"):
            self._handle_existing_claim(job_directory)
            return None

        now = time.monotonic()
        spec_mtime_ns = _get_spec_mtime(job_directory)
        if entry and entry.spec_mtime_ns != spec_mtime_ns:
            entry = None
        changed_at = entry.changed_at if entry else now
        age_s = now - changed_at
        incomplete_entry = _IncompleteEntry(
            spec_mtime_ns, changed_at, now + min(age_s / 4, HEARTBEAT_INTERVAL_S)
        )
        if spec_mtime_ns is None or (state is None and age_s < STATUS_GRACE_PERIOD_S):
            return incomplete_entry
        try:
            # The entry's copy of `depends_on` avoids parsing the spec at each check.
            if entry and self._has_unfinished_dependency(job_directory, entry.dependencies):
                return incomplete_entry._replace(dependencies=entry.dependencies)
            try:
                raw_spec = _read_raw_spec(job_directory)
            except SwarmError:
                if age_s < SPEC_GRACE_PERIOD_S:
                    return incomplete_entry
                raise
            dependencies = _get_dependencies(raw_spec)
            if self._has_unfinished_dependency(job_directory, dependencies):
                return incomplete_entry._replace(dependencies=dependencies)
        except SwarmError as error:
            self._reject_submission(job_directory, str(error))
            return None
        repeated_task_id = self._find_repeated_task(job_directory, spec_mtime_ns)
        task_id = repeated_task_id or generate_id()
        if self._try_claim(job_directory, task_id):
            self._submit_job(job_directory, task_id, raw_spec)
        return None

    def _has_unfinished_dependency(self, job_directory: str, dependencies: Sequence[str]) -> bool:
        """Return whether the job must wait. Raise `SwarmError` if a dependency cannot be `done`.

        A job with a kill file does not wait, because it is cancelled before it starts.
        """
        if not dependencies or os.path.exists(f"{job_directory}/kill"):
            return False
        is_waiting = False
        for name in dependencies:
            path = f"{self._directory}/{name}"
            is_job_name = re.fullmatch(r"[^._/][^/]*", name) and path != job_directory
            if not is_job_name or not os.path.isdir(path):
                raise SwarmError(
                    f"depends_on has {name[:80]!r}, which is not another job directory in "
                    f"{self._directory}"
                )
            state = _read_published_state(path)
            if state in FAILED_JOB_STATES:
                raise SwarmError(f"depends_on has {name[:80]!r}, whose state is {state}")
            is_waiting |= state != JobState.DONE
        return is_waiting

    def _find_repeated_task(self, job_directory: str, spec_mtime_ns: int) -> str | None:
        """Return the job that the same `spec.json` has created, as after restoring a backup."""
        name = os.path.basename(job_directory)
        submission = self._ledger.get_record(JobSubmission, json.dumps(name))
        if submission is None or submission.spec_mtime_ns != spec_mtime_ns:
            return None
        message = (
            f"the job directory {name} has already run as {format_short_id(submission.task_id)}; "
            "to run it again, use `onlyne-swarm retry` or a new directory"
        )
        self._events.raise_alert(AlertKind.JOBS, name, message)
        return submission.task_id

    def _try_claim(self, job_directory: str, task_id: str) -> bool:
        """Create `claimed.lock` atomically. Return False if another scheduler created it first."""
        temporary_path = f"{job_directory}/.claim-{task_id}"
        claim = f"{task_id} {os.path.basename(job_directory)}\n{self._root.swarm_id}"
        replace_file(temporary_path, os.fsencode(claim))
        try:
            os.link(temporary_path, f"{job_directory}/claimed.lock")
        except FileExistsError:
            return False
        finally:
            remove_file(temporary_path)
        return True

    def _handle_existing_claim(self, job_directory: str) -> None:
        """Complete a submission that this swarm claimed. Ignore the claim of another program."""
        claim_path = f"{job_directory}/claimed.lock"
        if not (os.path.isfile(claim_path) and os.access(claim_path, os.R_OK)):
            return
        claim = os.fsdecode(read_regular_file(claim_path, MAX_CLAIM_BYTES) or b"")
        match = re.fullmatch(r"(?s)([0-9a-f-]{36}) (.*)\n(.*)", claim)
        if match is None:
            return
        task_id, claimed_path, owner = match.groups()
        # A copy of a swarm has the original's tasks. Format 1 identified a swarm by its path.
        is_known = self._ledger.get_task(task_id) is not None
        if not is_known and owner not in (self._root.swarm_id, self._root.path):
            return
        name = os.path.basename(job_directory)
        if os.path.basename(claimed_path) == name:
            self._submit_job(job_directory, task_id)  # the scheduler may have crashed before this
        else:
            message = (
                f"the job directory {name} has the claimed.lock of another directory; "
                "delete that file to submit the job"
            )
            self._events.raise_alert(AlertKind.JOBS, name, message)

    def _submit_job(
        self, job_directory: str, task_id: str, raw_spec: JsonObject | None = None
    ) -> None:
        """Create the job `task_id` from a claimed directory; if it exists, republish its files."""
        if task := self._ledger.get_latest_attempt(task_id):
            if task.job and task.task_id not in self._scheduler.hops:
                publish_job_files(self._store, task)
            return
        try:
            raw_spec = raw_spec or _read_raw_spec(job_directory)
            with _yield_if_slow():
                spec = self._validate_spec(job_directory, raw_spec)
            self._events.retry_on_storage_error(
                partial(self._create_job, spec, task_id, job_directory)
            )
        except SwarmError as error:
            self._reject_submission(job_directory, str(error))

    def _validate_spec(self, job_directory: str, raw_spec: JsonObject) -> JobSpec:
        raw_spec = {
            name: value
            for name, value in raw_spec.items()
            if value is not None and name not in DIRECTORY_SPEC_FIELDS
        }
        if get_job_kind(raw_spec) == STEPS and raw_spec.keys().isdisjoint({"cwd", "workdir"}):
            raw_spec["cwd"] = job_directory
        workspace = self._scheduler.workspaces.tree.find_workspace(ROOT_WORKSPACE)
        return self._jobs.validate_spec(raw_spec, workspace, self._root.path)

    def _create_job(self, spec: JobSpec, task_id: str, job_directory: str) -> None:
        submission = JobSubmission(
            task_id=task_id, spec_mtime_ns=_get_spec_mtime(job_directory) or 0
        )
        with self._ledger.transaction(synced=True):
            self._jobs.create_job(spec, ROOT_WORKSPACE, task_id, job_directory=job_directory)
            self._ledger.set_record(
                json.dumps(os.path.basename(job_directory)), task_id, submission
            )

    def _reject_submission(self, job_directory: str, message: str) -> None:
        """Report `message` to the submitter, and release the claim so that it can resubmit the job."""
        status = {
            "job_id": os.path.basename(job_directory),
            "state": JobState.ERROR,
            "error": self._store.redactor.redact_text(message),
        }
        with suppress(IsADirectoryError):
            _write_json(f"{job_directory}/result.json", {**status, "ok": False})
        _write_json(f"{job_directory}/status.json", status)
        remove_file(f"{job_directory}/claimed.lock")

    # Open jobs

    def _handle_task_change(self, task: Task) -> None:
        if not task.job:
            return
        hop = self._scheduler.hops.get(task.task_id)
        if task.has_ended:
            self._untrack_job(task)
            if task.job == ORCHESTRATOR:
                self._unchecked_parent_ids.add(task.task_id)
                self._wakeup.set()
            # Otherwise `JobExtension` publishes the outcome, after the hop's processes have exited.
            if hop is None and not task.started_at:
                publish_job_files(self._store, task)
        else:
            publish_job_files(self._store, task, _get_hop_pid(hop))
            self._track_job(task)

    def _track_job(self, task: Task) -> None:
        if task.task_id not in self._kill_files:
            self._kill_files[task.task_id] = self._jobs.list_kill_files(task)
        if task.state != PENDING and task.task_id not in self._kill_watchers:
            self._kill_watchers[task.task_id] = self._watch_paths(
                self._kill_files[task.task_id], KILL_FILE_POLL_INTERVAL_S
            )
            self._wakeup.set()  # a watcher does not report a file that already exists

    def _untrack_job(self, task: Task) -> None:
        for watcher in self._kill_watchers.pop(task.task_id, ()):
            watcher.close()
        kill_files = self._kill_files.pop(task.task_id, ())
        if task.state != CANCELLED:
            return
        try:
            for path in filter(os.path.exists, kill_files):
                remove_file(path)  # otherwise it would also cancel a retry
        except OSError as error:
            _raise_job_files_alert(self._store, task, error)


def _get_hop_pid(hop: Hop | None) -> int | None:
    if hop is None or hop.terminal_session is None:
        return None
    return hop.terminal_session.address.pid


def _get_dependencies(raw_spec: JsonObject) -> list[str]:
    """Return `depends_on`, or raise `SwarmError` if it is invalid."""
    names: list[str] | None = raw_spec.get("depends_on")
    if names is None:
        return []
    if not STRING_LIST.accepts(names) or len(names) > MAX_DEPENDENCIES:
        raise SwarmError(
            f"depends_on in the spec must be an array of at most {MAX_DEPENDENCIES:,} job ids"
        )
    return names


def _get_spec_mtime(job_directory: str) -> int | None:
    try:
        return os.stat(f"{job_directory}/spec.json").st_mtime_ns
    except FileNotFoundError:
        return None


def _read_raw_spec(job_directory: str) -> JsonObject:
    """Parse `spec.json`. Raise `SwarmError` if it is invalid, or may be partially written."""
    content = read_regular_file(f"{job_directory}/spec.json", MAX_PAYLOAD_BYTES + 1) or b""
    if not MAX_JSONC_SPEC_BYTES < len(content) <= MAX_PAYLOAD_BYTES:
        with _yield_if_slow():
            return JsoncDocument(content, "spec.json", MAX_PAYLOAD_BYTES).value
    try:
        with _yield_if_slow():
            validate_value_count(content, MAX_SPEC_VALUES)
        with _yield_if_slow():
            text = content.decode("utf-8-sig")
        with _yield_if_slow():
            raw_spec = decode_json(text, MAX_DEPTH)
    except ValueError as error:
        raise SwarmError(
            f"spec.json is invalid ({error}); above {MAX_JSONC_SPEC_BYTES >> 10} KiB it must be "
            "UTF-8 JSON without comments"
        ) from None
    if not isinstance(raw_spec, dict):
        raise SwarmError("spec.json: the top-level value must be an object, {...}")
    return raw_spec
