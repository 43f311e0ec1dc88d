"""Typed configuration: template keys, job specs, `[swarm]` settings and API endpoints.

Each key is one dataclass field. `declare_key` gives it a validator, a default and, for a relative
path, a resolver; validation, path resolution and construction are derived from those declarations.
The ledger and every `llm` job import this module, so its expensive imports are lazy.
"""

# `declare_key` returns a `dataclasses.field`, which this rule does not recognize.
# ruff: noqa: RUF009

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NotRequired, Self, TypedDict
lazy import tomllib
lazy from importlib import import_module

lazy import tomlkit
lazy from tomlkit.exceptions import TOMLKitError

from swarm_agents import PRESETS, READ_ONLY_GIT
from swarm_errors import SwarmError, UsageError, find_closest_match, format_suggestion
from swarm_paths import CONFIG_PATH, Root, read_file, replace_file
from swarm_rpc import MAX_PAYLOAD_BYTES
from swarm_task import LLM, MAX_HOP_ATTEMPTS, ORCHESTRATOR, STEPS
from swarm_validation import (
    BOOLEAN,
    NON_NEGATIVE_INTEGER,
    POSITIVE_INTEGER,
    POSITIVE_NUMBER,
    STRING,
    STRING_LIST,
    JsoncDocument,
    KeyPath,
    Schema,
    ValidationError,
    Validator,
    build_choice_validator,
    build_object_validator,
    build_range_validator,
    is_argv,
    is_comment_key,
    is_number,
    is_positive_number,
    is_string_list,
    is_text,
    is_variable_name,
    validate_object,
)

if TYPE_CHECKING:
    from swarm_terminal import Terminal
    from swarm_tree import Workspace

type JsonObject = dict[str, Any]  # as read from a template, a spec or config.toml


# Terminal names

TERMINALS = {
    "local": "swarm_terminal.LocalTerminal",
    "tmux": "swarm_terminal_window.TmuxTerminal",
    "orca": "swarm_terminal_window.OrcaTerminal",
    "slurm": "swarm_terminal_slurm.SlurmTerminal",
    "none": "swarm_terminal.NoTerminal",
}
_TERMINAL_NAME = build_choice_validator(*TERMINALS)


def load_terminal_class(name: str) -> type[Terminal]:
    """Import and return the class of the terminal `name`."""
    module_name, _, class_name = TERMINALS[name].partition(".")
    terminal_class: type[Terminal] = getattr(import_module(module_name), class_name)
    return terminal_class


# Key declarations


class TemplateOrigin(NamedTuple):
    """The template that set a value, against which relative references are resolved."""

    directory: str
    find_workspace_path: Callable[[str, str], str]  # takes the key and the reference


type Resolver = Callable[[Any, TemplateOrigin], Any]


class SpecGroup(StrEnum):
    """What a field of a job spec configures, which determines who may set it."""

    REQUEST = "request"  # a submitter or a model
    MODEL = "model"  # a submitter, a model or a template
    COMMAND = "command"  # a submitter or a template
    JOB = "job"  # only a submitter


class _Key(NamedTuple):
    constraint: Validator | Schema | type[ConfigSection]
    resolve: Resolver | None
    convert: Callable[[Any], Any] | None
    group: SpecGroup | None


def declare_key(
    constraint: Validator | Schema | type[ConfigSection],
    default: object = None,
    *,
    resolve: Resolver | None = None,
    convert: Callable[[Any], Any] | None = None,
    group: SpecGroup | None = None,
) -> Any:
    """Return the dataclass field of a configuration key.

    `constraint` is a validator, or a nested object's schema or class. `resolve` makes the relative
    references in a JSON value absolute, and `convert` turns that value into the field's type.
    `group` classifies a field of `JobSpec`.
    """
    metadata = {"key": _Key(constraint, resolve, convert, group)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


class ConfigSection:
    """Base class of the dataclasses whose fields come from `declare_key`."""

    _keys: ClassVar[dict[str, _Key]]

    def __init_subclass__(cls) -> None:
        # This runs before `dataclass`, which replaces each field with its default.
        cls._keys = {
            name: attribute.metadata["key"]
            for name, attribute in vars(cls).items()
            if isinstance(attribute, Field) and "key" in attribute.metadata
        }

    @classmethod
    def build_schema(cls) -> Schema:
        """Return the keys that a file may set, with their validators."""
        return {
            name: key.constraint.build_schema()
            if isinstance(key.constraint, type)
            else key.constraint
            for name, key in cls._keys.items()
        }

    @classmethod
    def resolve_relative_paths(
        cls, values: Mapping[str, Any], origin: TemplateOrigin
    ) -> JsonObject:
        """Return a copy of the validated `values` with each reference resolved at `origin`."""
        resolved = dict(values)
        for name, value in values.items():
            key = cls._keys[name]
            if isinstance(key.constraint, type):
                resolved[name] = key.constraint.resolve_relative_paths(value, origin)
            elif key.resolve:
                resolved[name] = key.resolve(value, origin)
        return resolved

    @classmethod
    def from_template(cls, values: Mapping[str, Any]) -> Self:
        """Build an instance from validated `values`, ignoring unknown keys and nulls."""
        return cls(**cls._convert_values(values))

    @classmethod
    def _convert_values(cls, values: Mapping[str, Any]) -> JsonObject:
        converted = {}
        for name, value in values.items():
            key = cls._keys.get(name)
            if key is None or value is None:
                continue
            if isinstance(key.constraint, type):
                converted[name] = key.constraint.from_template(value)
            else:
                converted[name] = key.convert(value) if key.convert else value
        return converted


def _resolve_argv(argv: list[str], origin: TemplateOrigin) -> list[str]:
    """Make each `./path` absolute. Go's package pattern `./...` is not a path."""
    return [
        origin.directory + argument[1:]
        if argument.startswith("./") and not argument.endswith("/...")
        else argument
        for argument in argv
    ]


# Job specs

BUILT_IN_TOOLS = ("read_file", "web_search", "board")
DEFAULT_JOB_TIMEOUT_S = 300
MAX_SUBTASKS = 8
# The defaults of a job that a model submits, over MCP or as a subtask.
SPAWN_DEFAULTS = {"context_budget_tokens": 200000, "timeout_s": 600}

_SEARCH_BACKEND = build_choice_validator("zhipu", "duckduckgo")
_REASONING_EFFORT = build_choice_validator(
    "none", "minimal", "low", "medium", "high", "xhigh", "max"
)
_COMMAND = Validator(
    'an argv array such as ["pytest", "-q"] (no shell is used)', is_argv, "array", STRING
)
_NONBLANK_STRING = Validator(
    "a non-blank string", lambda value: is_text(value) and bool(value.strip())
)
_STEP_SCHEMA = {
    "command": _COMMAND,
    "cwd": STRING,
    "label": STRING,
    "timeout_step_s": POSITIVE_NUMBER,
}
_STEP_OBJECT = build_object_validator("a step", _STEP_SCHEMA, ["command"])


def _is_step(value: object) -> bool:
    return is_argv(value) or _STEP_OBJECT.accepts(value)


def _is_job_env(value: object) -> bool:
    return isinstance(value, dict) and all(
        is_variable_name(name) and (is_text(item) or is_number(item))
        for name, item in value.items()
    )


def _is_orchestrate_option(value: object) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, bool)
    return all(
        is_comment_key(name) or (name == "max_subtasks" and POSITIVE_INTEGER.accepts(item))
        for name, item in value.items()
    )


def _resolve_steps(steps: list[Any], origin: TemplateOrigin) -> list[JsonObject]:
    """Resolve the command of each step, and convert each bare argv to an object."""
    objects = (step if isinstance(step, dict) else {"command": step} for step in steps)
    return [step | {"command": _resolve_argv(step["command"], origin)} for step in objects]


_STEP_LIST = Validator(
    f"an array of argv arrays, or of objects with {', '.join(_STEP_SCHEMA)} (no shell is used)",
    lambda value: isinstance(value, list) and bool(value) and all(map(_is_step, value)),
)
_THINKING = Validator(
    'an object like {"type": "enabled"}', lambda value: isinstance(value, dict), "object"
)
_TOOL_LIST = STRING_LIST._replace(
    expected=f"an array of {', '.join(BUILT_IN_TOOLS)} and MCP servers"
)
_JOB_ENV = Validator(
    "an object of variable names (not ONLYNE_SWARM_*) and strings", _is_job_env, is_sensitive=True
)
_ORCHESTRATE = Validator('true, false or {"max_subtasks": N}', _is_orchestrate_option)


@dataclass(frozen=True)
class JobSpec(ConfigSection):
    """A model call or a list of commands. Build one with `validate_spec` or `from_json`.

    `to_json` returns exactly the keys that were set, because a custom executor reads them from
    `spec.json` and applies its own defaults. To change a spec, pass new JSON to `from_json`.
    """

    model: str = declare_key(_NONBLANK_STRING, "", group=SpecGroup.REQUEST)
    user_prompt: str = declare_key(_NONBLANK_STRING, "", group=SpecGroup.REQUEST)
    system_prompt: str = declare_key(STRING, "", group=SpecGroup.REQUEST)
    timeout_s: float | None = declare_key(build_range_validator(5, 3600), group=SpecGroup.REQUEST)
    reasoning_effort: str | None = declare_key(_REASONING_EFFORT, group=SpecGroup.REQUEST)

    context_files: list[str] = declare_key(STRING_LIST, [], group=SpecGroup.MODEL)
    context_budget_tokens: int | None = declare_key(POSITIVE_INTEGER, group=SpecGroup.MODEL)
    context_strict: bool = declare_key(BOOLEAN, False, group=SpecGroup.MODEL)
    thinking: JsonObject | None = declare_key(_THINKING, group=SpecGroup.MODEL)
    max_tokens: int | None = declare_key(POSITIVE_INTEGER, group=SpecGroup.MODEL)
    temperature: float | None = declare_key(build_range_validator(0, 2), group=SpecGroup.MODEL)
    tools: list[str] = declare_key(_TOOL_LIST, [], group=SpecGroup.MODEL)
    max_tool_rounds: int | None = declare_key(POSITIVE_INTEGER, group=SpecGroup.MODEL)
    mdcg_root: str | None = declare_key(STRING, group=SpecGroup.MODEL)
    web_search_backend: str | None = declare_key(_SEARCH_BACKEND, group=SpecGroup.MODEL)

    command: list[str] | None = declare_key(
        _COMMAND, resolve=_resolve_argv, group=SpecGroup.COMMAND
    )
    commands: list[list[str] | JsonObject] | None = declare_key(
        _STEP_LIST, resolve=_resolve_steps, group=SpecGroup.COMMAND
    )
    cwd: str = declare_key(STRING, "", group=SpecGroup.COMMAND)
    fail_fast: bool = declare_key(BOOLEAN, True, group=SpecGroup.COMMAND)
    timeout_step_s: float | None = declare_key(POSITIVE_NUMBER, group=SpecGroup.COMMAND)
    expect_files: list[str] = declare_key(STRING_LIST, [], group=SpecGroup.COMMAND)
    expect_stdout_contains: list[str] = declare_key(STRING_LIST, [], group=SpecGroup.COMMAND)

    env: dict[str, str | float] = declare_key(_JOB_ENV, {}, group=SpecGroup.JOB)
    workdir: str = declare_key(STRING, "", group=SpecGroup.JOB)
    orchestrate: bool | dict[str, int] = declare_key(_ORCHESTRATE, False, group=SpecGroup.JOB)

    _json: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Build a spec from `values` without validating them."""
        return cls(**cls._convert_values(values), _json=values)

    @classmethod
    def from_template(cls, values: Mapping[str, Any]) -> Self:
        return cls.from_json(values)

    @classmethod
    def build_schema(cls) -> Schema:
        """Return the fields that a template may set."""
        return _select_spec_fields(SpecGroup.MODEL, SpecGroup.COMMAND)

    def to_json(self) -> JsonObject:
        return dict(self._json)

    @property
    def kind(self) -> str:
        """`STEPS`, `LLM` or `ORCHESTRATOR`."""
        return get_job_kind(self._json)

    @property
    def context_paths(self) -> list[str]:
        """`context_files`, resolved against `workdir`."""
        return [os.path.join(self.workdir, name) for name in self.context_files]

    @property
    def max_subtasks(self) -> int:
        if isinstance(self.orchestrate, dict):
            return self.orchestrate.get("max_subtasks", MAX_SUBTASKS)
        return MAX_SUBTASKS


def _select_spec_fields(*groups: SpecGroup) -> dict[str, Validator]:
    return {
        name: key.constraint
        for name, key in JobSpec._keys.items()
        if key.group in groups and isinstance(key.constraint, Validator)
    }


_SPEC_FIELDS = _select_spec_fields(*SpecGroup)
_SPAWN_FIELDS = _select_spec_fields(SpecGroup.REQUEST, SpecGroup.MODEL)


def get_job_kind(raw_spec: Mapping[str, Any]) -> str:
    """Return `STEPS`, `LLM` or `ORCHESTRATOR`. `raw_spec` need not be valid."""
    if "command" in raw_spec or "commands" in raw_spec:
        return STEPS
    return LLM if raw_spec.get("orchestrate", False) is False else ORCHESTRATOR


def build_spawn_schema(required: list[str]) -> JsonObject:
    """Return the JSON Schema of the spec fields that a model may set."""
    return {
        "type": "object",
        "properties": {
            name: validator.build_json_schema() | {"description": validator.expected}
            for name, validator in _SPAWN_FIELDS.items()
        },
        "required": required,
        "additionalProperties": False,
    }


def apply_spawn_defaults(raw_spec: Mapping[str, Any]) -> JsonObject:
    """Add `SPAWN_DEFAULTS` to a model's `raw_spec`, and reject fields that a model may not set."""
    forbidden = [name for name in raw_spec if name in _SPEC_FIELDS and name not in _SPAWN_FIELDS]
    if forbidden:
        raise SwarmError(
            f"this tool does not accept the spec fields {', '.join(forbidden)}; "
            "to set them, use `onlyne-swarm submit --spec FILE`"
        )
    return SPAWN_DEFAULTS | {name: value for name, value in raw_spec.items() if value is not None}


def validate_spec(
    raw_spec: Mapping[str, Any], base_directory: str, server_names: Collection[str] | None
) -> JobSpec:
    """Validate `raw_spec`, add its defaults, and resolve its `workdir` against `base_directory`.

    `tools` may name built-in tools and `server_names`; any tool if `server_names` is None.
    """
    _reject_unknown_step_fields(raw_spec.get("commands"))
    values = validate_object(raw_spec, _SPEC_FIELDS, subject="the spec", noun="field")
    values = {"timeout_s": DEFAULT_JOB_TIMEOUT_S} | values
    values["workdir"] = os.path.normpath(os.path.join(base_directory, values.get("workdir", "")))
    spec = JobSpec.from_json(values)
    if not os.path.isdir(spec.workdir):
        raise SwarmError(f"workdir {spec.workdir[:300]} is not a directory; correct it in the spec")
    if server_names is not None:
        validate_tool_names(spec.tools, server_names)
    _validate_context_files(spec)
    if spec.kind == STEPS:
        return _complete_command_spec(values)
    return _complete_model_spec(values)


def _reject_unknown_step_fields(steps: object) -> None:
    """Name the step and the field, which the validator of `commands` cannot."""
    if not isinstance(steps, list):
        return
    for step_number, step in enumerate(steps, 1):
        if isinstance(step, dict):
            unset_fields = dict.fromkeys(step)
            validate_object(unset_fields, _STEP_SCHEMA, subject=f"step {step_number}", noun="field")


def _validate_context_files(spec: JobSpec) -> None:
    for path in spec.context_paths:
        if not os.path.isfile(path):
            raise SwarmError(f"the context file {path[:300]} does not exist; correct context_files")
        if os.path.getsize(path) > MAX_PAYLOAD_BYTES:
            raise SwarmError(
                f"the context file {path} exceeds {MAX_PAYLOAD_BYTES >> 20} MiB; "
                "remove it from context_files and add read_file to tools"
            )


def _complete_command_spec(values: JsonObject) -> JobSpec:
    exclusive = [name for name in ("command", "commands", "orchestrate") if values.get(name)]
    if len(exclusive) > 1:
        raise SwarmError(f"the spec has both {exclusive[0]} and {exclusive[1]}; remove one")
    first_step = values.get("command") or values["commands"][0]
    argv = first_step["command"] if isinstance(first_step, dict) else first_step
    return JobSpec.from_json({"model": "cmd", "user_prompt": " ".join(argv)} | values)


def _complete_model_spec(values: JsonObject) -> JobSpec:
    for name in (*_select_spec_fields(SpecGroup.COMMAND), "env"):
        if name in values:
            raise SwarmError(
                f"{name} in the spec requires command or commands; add one, or remove {name}"
            )
    for name in ("model", "user_prompt"):
        if name not in values:
            raise SwarmError(f"the spec has no {name}; add {name} for a model job, or add command")
    if get_job_kind(values) == ORCHESTRATOR and "tools" not in values:
        return JobSpec.from_json(values | {"tools": ["read_file", "web_search"]})
    return JobSpec.from_json(values)


def validate_tool_names(tool_names: Iterable[str], server_names: Collection[str]) -> None:
    """Raise `SwarmError` if a tool is neither built in nor in `server_names`."""
    known_names = (*BUILT_IN_TOOLS, *server_names)
    for name in tool_names:
        if name not in known_names:
            raise SwarmError(
                f"the tool {name[:80]} is neither a built-in tool nor an MCP server; "
                f'{format_suggestion(name, known_names)} (or add it to "mcp" in the template)'
            )


def list_readable_roots(env: Mapping[str, str], workdir: str) -> list[str]:
    """Return the directories in `HIVE_READ_ROOTS`, or only `workdir` if there are none."""
    entries = (entry.strip() for entry in env.get("HIVE_READ_ROOTS", "").split(os.pathsep))
    roots = [os.path.join(workdir, os.path.expanduser(entry)) for entry in entries if entry]
    return roots or [workdir]


def is_under(path: str, roots: Iterable[str]) -> bool:
    """Return whether `path` is one of `roots` or inside one, after resolving symlinks."""
    real_path = os.path.join(os.path.realpath(path), "")
    return any(real_path.startswith(os.path.join(os.path.realpath(root), "")) for root in roots)


# Templates

MAX_SECRET_BYTES = 65536
BUDGET_VALIDATORS = {
    "hops": POSITIVE_INTEGER,
    "tokens": POSITIVE_INTEGER,
    "cost_usd": POSITIVE_NUMBER,
    "time_s": POSITIVE_NUMBER,
}


class MergeMode(StrEnum):
    RUN = "run"  # integrate on the family's ref
    CHECKOUT = "checkout"  # integrate, and then merge into the user's branch
    NONE = "none"  # only write a patch


class EnvSource(NamedTuple):
    """The source of one variable in a template's `env`. Exactly one field is set."""

    literal: str | None = None
    variable: str | None = None  # in the scheduler's environment
    file: str | None = None

    @property
    def is_secret(self) -> bool:
        return self.literal is None


class McpServerConfig(TypedDict):
    command: list[str]
    tools: list[str]
    timeout_s: NotRequired[float]
    arguments: NotRequired[dict[str, dict[str, list[Any]]]]  # allowed values, by tool and parameter


def _is_project_path_list(value: Any) -> bool:
    """Return whether `value` lists relative paths that are inside the project and outside .git."""
    return is_string_list(value) and all(
        {"", "..", ".git"}.isdisjoint(path.rstrip("/").split("/")) for path in value
    )


def _is_env_source(source: object) -> bool:
    if isinstance(source, dict) and list(source) in (["env"], ["file"]):
        [reference] = source.values()
        return is_text(reference) and bool(reference)
    return is_text(source)


def _is_template_env(value: object) -> bool:
    return isinstance(value, dict) and all(
        is_variable_name(name) and _is_env_source(source) for name, source in value.items()
    )


def _is_argument_allowlist(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(parameters, dict)
        and all(isinstance(values, list) and values for values in parameters.values())
        for parameters in value.values()
    )


_MCP_SERVER = build_object_validator(
    "an MCP server",
    {
        "command": _COMMAND,
        "tools": _COMMAND,
        "timeout_s": POSITIVE_NUMBER,
        "arguments": Validator("allowed values by tool and parameter", _is_argument_allowlist),
    },
    ["command", "tools"],
)


def _is_mcp_server_map(value: object) -> bool:
    return isinstance(value, dict) and all(
        name not in BUILT_IN_TOOLS
        and _MCP_SERVER.accepts(server)
        and None not in server.values()
        and set(server.get("arguments", ())) <= set(server["tools"])
        for name, server in value.items()
    )


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _convert_env(env: JsonObject) -> dict[str, EnvSource]:
    return {
        name: EnvSource(literal=source)
        if isinstance(source, str)
        else EnvSource(variable=source.get("env"), file=source.get("file"))
        for name, source in env.items()
    }


def _resolve_argv_list(argv_list: list[list[str]], origin: TemplateOrigin) -> list[list[str]]:
    return [_resolve_argv(argv, origin) for argv in argv_list]


def _resolve_agent(agent: str | list[str], origin: TemplateOrigin) -> str | list[str]:
    return agent if isinstance(agent, str) else _resolve_argv(agent, origin)


def _resolve_back_edges(references: list[str], origin: TemplateOrigin) -> list[str]:
    return [origin.find_workspace_path("back_edges", reference) for reference in references]


def _resolve_on_failure(reference: str, origin: TemplateOrigin) -> str:
    return origin.find_workspace_path("on_failure", reference)


def _resolve_env_files(env: JsonObject, origin: TemplateOrigin) -> JsonObject:
    resolved = dict(env)
    for name, source in env.items():
        if isinstance(source, dict) and "file" in source and not source["file"].startswith("~"):
            resolved[name] = {"file": os.path.join(origin.directory, source["file"])}
    return resolved


def _resolve_mcp_servers(servers: JsonObject, origin: TemplateOrigin) -> JsonObject:
    return {
        name: server | {"command": _resolve_argv(server["command"], origin)}
        for name, server in servers.items()
    }


_AGENT = Validator(
    f'an argv array such as ["python3", "./agent.py"], or one of {", ".join(PRESETS)}',
    lambda value: value in PRESETS if isinstance(value, str) else is_argv(value),
)
_TEMPLATE_ENV = Validator(
    "an object of variable names (not ONLYNE_SWARM_*), "
    'each with a string, {"env": NAME} or {"file": PATH}',
    _is_template_env,
    is_sensitive=True,
)
_MCP_SERVERS = Validator(
    'an object of servers, each like {"command": [...], "tools": [the tools to allow]}, '
    'optionally with "timeout_s" and "arguments": {TOOL: {PARAMETER: [the values to allow]}}',
    _is_mcp_server_map,
    is_sensitive=True,
)
_ARGV_LIST = Validator(
    'an array of argv arrays, such as [["ruff", "check", "."]]',
    lambda value: isinstance(value, list) and all(map(is_argv, value)),
)
_RESULT_GLOBS = Validator(
    "a glob of JUnit XML files inside the project, or an array of them",
    lambda value: _is_project_path_list(_wrap_string(value)),
)
_PRICE = build_range_validator(0, 10**6)
_ISOLATE = Validator(
    'true, false or "auto"', lambda value: isinstance(value, bool) or value == "auto"
)
_PROJECT_GLOBS = Validator("an array of globs inside the project", _is_project_path_list)
_PROJECT_PATHS = Validator("an array of paths inside the project", _is_project_path_list)


@dataclass(frozen=True)
class PriceConfig(ConfigSection):
    """The `model.price` key, in US dollars for a million tokens. A cache price defaults to `input`."""

    input: float = declare_key(_PRICE, 0)
    output: float = declare_key(_PRICE, 0)
    cache_read: float | None = declare_key(_PRICE)
    cache_write: float | None = declare_key(_PRICE)


@dataclass(frozen=True)
class ModelConfig(ConfigSection):
    """The `model` key of a template. An empty field selects the agent's own default."""

    provider: str = declare_key(STRING, "")
    model: str = declare_key(STRING, "")
    effort: str = declare_key(STRING, "")
    price: PriceConfig | None = declare_key(PriceConfig)


@dataclass(frozen=True)
class FallbackConfig(ConfigSection):
    """One entry of the `fallback` key of a template."""

    agent: str = declare_key(build_choice_validator(*PRESETS), "")
    model: ModelConfig = declare_key(ModelConfig, ModelConfig())
    agent_args: list[str] = declare_key(STRING_LIST, [])


def _convert_fallback(entries: list[JsonObject]) -> list[FallbackConfig]:
    return [FallbackConfig.from_template(entry) for entry in entries]


_FALLBACK_ENTRY = build_object_validator(
    'objects like {"agent": "codex", "model": {"model": NAME}}',
    FallbackConfig.build_schema(),
    ["agent"],
)
_FALLBACK_LIST = Validator(
    f"an array of {_FALLBACK_ENTRY.expected}",
    lambda value: isinstance(value, list) and all(map(_FALLBACK_ENTRY.accepts, value)),
)
_SECONDS_BY_WORKSPACE = Validator(
    'an object of workspaces and seconds, such as {"coder": 600}',
    lambda value: isinstance(value, dict) and all(map(is_positive_number, value.values())),
)


@dataclass(frozen=True)
class RetryConfig(ConfigSection):
    """The `retry` key, from the Rust scheduler: how often a hop whose process is lost may run."""

    max_attempts: int = declare_key(NON_NEGATIVE_INTEGER, MAX_HOP_ATTEMPTS)  # 0 is unlimited


@dataclass(frozen=True)
class TimeoutsConfig(ConfigSection):
    """The `timeouts` key, from the Rust scheduler."""

    dispatched_secs: float | None = declare_key(POSITIVE_NUMBER)  # replaces `ready_timeout_s`
    idle_secs: float | None = declare_key(POSITIVE_NUMBER)  # after an agent reports `swarm_idle`
    busy_secs: dict[str, float] = declare_key(_SECONDS_BY_WORKSPACE, {})  # only raises an alert


@dataclass(frozen=True)
class LimitsConfig(ConfigSection):
    """The `limits` key of a template. None means unlimited."""

    concurrency: int | None = declare_key(POSITIVE_INTEGER)
    timeout_s: float | None = declare_key(POSITIVE_NUMBER)
    silence_s: float | None = declare_key(POSITIVE_NUMBER)
    quota_percent: float | None = declare_key(build_range_validator(1, 100))
    allow_overage: bool = declare_key(BOOLEAN, False)


@dataclass(frozen=True)
class SandboxConfig(ConfigSection):
    """The `sandbox` key of a template."""

    verify: list[str] = declare_key(STRING_LIST, [], resolve=_resolve_argv)
    verify_timeout_s: float = declare_key(POSITIVE_NUMBER, 1800)
    setup: list[str] = declare_key(STRING_LIST, [], resolve=_resolve_argv)
    checks: list[list[str]] = declare_key(_ARGV_LIST, [], resolve=_resolve_argv_list)
    results: list[str] = declare_key(_RESULT_GLOBS, [], convert=_wrap_string)
    copy: list[str] | None = declare_key(_PROJECT_GLOBS)
    link: list[str] = declare_key(_PROJECT_PATHS, [])
    merge: MergeMode = declare_key(
        build_choice_validator(*MergeMode), MergeMode.RUN, convert=MergeMode
    )
    read_only: bool = declare_key(BOOLEAN, False)
    isolate: bool | str = declare_key(_ISOLATE, False)
    writable: list[str] = declare_key(STRING_LIST, [])


@dataclass(frozen=True)
class WorkspaceConfig(ConfigSection):
    """The merged templates of one workspace."""

    name: str = declare_key(STRING, "")
    role: str = declare_key(STRING, "")
    model: ModelConfig = declare_key(ModelConfig, ModelConfig())
    back_edges: list[str] = declare_key(STRING_LIST, [], resolve=_resolve_back_edges)
    # A preset's name or an argv. `resolve_agent` chooses the default.
    agent: str | list[str] | None = declare_key(_AGENT, resolve=_resolve_agent)
    agent_args: list[str] = declare_key(STRING_LIST, [], resolve=_resolve_argv)
    cwd: str = declare_key(build_choice_validator("workspace", "root"), "workspace")
    terminal: str | None = declare_key(_TERMINAL_NAME)  # None selects `Settings.terminal`
    terminal_args: list[str] = declare_key(STRING_LIST, [])
    allow: list[str] | None = declare_key(STRING_LIST)
    on_failure: str | None = declare_key(STRING, resolve=_resolve_on_failure)
    env: dict[str, EnvSource] = declare_key(
        _TEMPLATE_ENV, {}, resolve=_resolve_env_files, convert=_convert_env
    )
    limits: LimitsConfig = declare_key(LimitsConfig, LimitsConfig())
    budget: dict[str, float] = declare_key(BUDGET_VALIDATORS, {})
    fallback: list[FallbackConfig] = declare_key(_FALLBACK_LIST, [], convert=_convert_fallback)
    retry: RetryConfig = declare_key(RetryConfig, RetryConfig())
    timeouts: TimeoutsConfig = declare_key(TimeoutsConfig, TimeoutsConfig())
    reviewer: bool = declare_key(BOOLEAN, False)
    sandbox: SandboxConfig | None = declare_key(SandboxConfig)
    spec: JobSpec = declare_key(JobSpec, JobSpec())
    mcp: dict[str, McpServerConfig] = declare_key(_MCP_SERVERS, {}, resolve=_resolve_mcp_servers)

    @property
    def allowed_commands(self) -> list[str]:
        """The command prefixes that a preset may run: `allow`, or by default read-only git."""
        return READ_ONLY_GIT if self.allow is None else self.allow

    @property
    def runs_in_root(self) -> bool:
        return self.cwd == "root"


_TEMPLATE_SCHEMA: Schema = {"$schema": STRING, **WorkspaceConfig.build_schema()}


def validate_template(document: JsoncDocument) -> JsonObject:
    """Return the values that `document` sets. An empty string or null sets nothing."""
    try:
        values = validate_object(document.value, _TEMPLATE_SCHEMA, unset_values=(None, ""))
    except ValidationError as error:
        raise document.build_error(error.key_path, str(error)) from None
    values.pop("$schema", None)
    return values


def resolve_env(workspace: Workspace, inherited_env: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each variable in the `env` of `workspace`."""
    return {name: resolve_variable(workspace, name, inherited_env) for name in workspace.config.env}


def resolve_variable(workspace: Workspace, name: str, inherited_env: Mapping[str, str]) -> str:
    """Return the value of `env.<name>`. Raise `SwarmError` if its source is unavailable."""
    source = workspace.config.env[name]
    label = f"env.{name} in workspace {workspace.path}"
    if source.file is not None:
        return _read_secret_file(source.file, label)
    if source.variable is None:
        return source.literal or ""
    if source.variable not in inherited_env:
        raise SwarmError(
            f"{label}: the variable {source.variable} is not set; "
            "set it in the scheduler's environment"
        )
    return inherited_env[source.variable]


def _read_secret_file(path: str, label: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise SwarmError(
            f"{label}: cannot read {path} ({error.strerror}); create the file or correct the path"
        ) from None
    if len(content) > MAX_SECRET_BYTES:
        raise SwarmError(
            f"{label}: {path} exceeds {MAX_SECRET_BYTES} bytes; "
            "store only the variable's value in this file"
        )
    if b"\0" in content:
        raise SwarmError(f"{label}: {path} contains a NUL byte; save the file as UTF-8")
    return os.fsdecode(content.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n"))


# config.toml

_IO_SETTINGS = """in_format = "markdown"
out_content = "latest_only"
out_cursor = "consume"
history_context_messages = 20
"""
_ADAPTER_NAMES = ("telegram", "feishu", "qqbot", "wechat")


@dataclass(frozen=True)
class Settings(ConfigSection):
    """The `[swarm]` table of the root's config.toml, overridden by the flags of `run`."""

    terminal: str = declare_key(_TERMINAL_NAME, "local")
    # None selects a channel for each workspace.
    channel: str | None = declare_key(build_choice_validator("embedded", "onlyne"))
    workers: int | None = declare_key(POSITIVE_INTEGER)
    test_workers: int | None = declare_key(POSITIVE_INTEGER)  # None derives it from the cores
    ready_timeout_s: float = declare_key(POSITIVE_NUMBER, 120)
    min_free_mb: float = declare_key(POSITIVE_NUMBER, 256)
    notify: Sequence[str] = declare_key(STRING_LIST, ())
    sandbox_directory: str | None = declare_key(STRING)
    daily_budget: dict[str, float] = declare_key(
        {"cost_usd": POSITIVE_NUMBER, "tokens": POSITIVE_NUMBER}, {}
    )
    stub_agents: bool = False  # SWARM_STUB_AGENT=1; not a key

    def get_terminal_name(self, workspace: Workspace) -> str:
        if self.stub_agents:
            return "none"
        return workspace.config.terminal or self.terminal


def load_settings(root: Root, flags: Mapping[str, Any]) -> Settings:
    """Read the settings of `root`. `flags` maps keys to the values of `run`'s options.

    Raise `UsageError` for an invalid flag, and `SwarmError` for an invalid file.
    """
    schema = Settings.build_schema()
    config = read_config(root.path)
    for key_path in _iterate_misplaced_settings(config, schema):
        location = f"in [{'.'.join(key_path[:-1])}]" if key_path[1:] else "outside any table"
        raise SwarmError(
            f"{CONFIG_PATH}: {key_path[-1]} is {location}, where it has no effect; "
            "move it directly below the line [swarm]"
        )
    # Other programs keep their keys in this table too, so only a probable typo is an error.
    table = {
        key: value
        for key, value in config.get("swarm", {}).items()
        if key in schema or find_closest_match(key, schema, cutoff=0.8)
    }
    try:
        table = validate_object(table, schema, subject="[swarm]")
    except ValidationError as error:
        raise SwarmError(f"{CONFIG_PATH}: {error}") from None
    for key, value in flags.items():
        flag = "--" + key.removesuffix("_s").replace("_", "-")
        try:
            validate_object({flag: value}, {flag: schema[key]}, unset_values=())
        except ValidationError as error:
            raise UsageError(str(error)) from None

    env = os.environ
    is_in_orca = env.get("TERM_PROGRAM") == "Orca" or env.get("ORCA_CLI_COMMAND")
    defaults: JsonObject = {
        "terminal": "orca" if is_in_orca else "local",
        "channel": "onlyne" if env.get("ONLYNE_BIN") else None,
        "stub_agents": env.get("SWARM_STUB_AGENT") == "1" and "terminal" not in flags,
    }
    return Settings(**{**defaults, **table, **flags})


def _iterate_misplaced_settings(
    table: JsonObject, schema: Schema, table_path: KeyPath = ()
) -> Iterator[KeyPath]:
    """Yield the path of each key of `schema` that `table`, or a table in it, has outside [swarm]."""
    for key, value in table.items():
        constraint = schema.get(key)
        if constraint is None:
            if isinstance(value, dict):
                yield from _iterate_misplaced_settings(value, schema, (*table_path, key))
        elif table_path != ("swarm",):
            # In another program's table, a value that is invalid here has that program's meaning.
            is_foreign = isinstance(constraint, Validator) and not constraint.accepts(value)
            if not (table_path and is_foreign):
                yield (*table_path, key)


def generate_config(name: str) -> bytes:
    """Return the config.toml of a new workspace that the onlyne daemon knows as `name`."""
    adapters = "".join(f"[adapters.{adapter}]\nenabled = false\n\n" for adapter in _ADAPTER_NAMES)
    return (
        f'[workspace]\nname = "{name}"\n\n[logging]\nlevel = "info"\n\n'
        f"[io]\n{_IO_SETTINGS}\n[loopback.io]\n{_IO_SETTINGS}\n{adapters}[swarm]\nenabled = true\n"
    ).encode()


def _parse_toml(path: str, content: bytes) -> JsonObject:
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SwarmError(f"{path} is not valid UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SwarmError(f"{path} is not valid TOML ({error}); fix the syntax") from None
    if not isinstance(document.get("swarm", {}), dict):
        raise SwarmError(f"{path}: swarm must be a table; write it as [swarm]")
    return document


@lru_cache(maxsize=16)  # a sync reads each file several times
def _parse_config(content: bytes) -> JsonObject:
    return _parse_toml(CONFIG_PATH, content)


def is_valid_config(content: bytes) -> bool:
    """Return whether `content` can be parsed as a config.toml."""
    try:
        _parse_config(content)
    except SwarmError:
        return False
    return True


def read_config(directory: str, fallback: bytes | None = None) -> JsonObject:
    """Parse the config.toml of the workspace in `directory`. The result is shared: do not modify it.

    If the file is invalid, parse the content `fallback` instead, or raise `SwarmError` without one.
    """
    try:
        return _parse_config(read_file(f"{directory}/{CONFIG_PATH}") or b"")
    except SwarmError as error:
        if fallback is not None:
            return _parse_config(fallback)
        raise SwarmError(f"{directory}/{error}") from None


def is_enabled(directory: str, fallback: bytes | None = None) -> bool:
    """Return whether the workspace in `directory` is enabled, which is the default."""
    return read_config(directory, fallback).get("swarm", {}).get("enabled") is not False


def set_enabled(directory: str, enabled: bool) -> None:
    write_setting(directory, "enabled", enabled)


def write_setting(directory: str, key: str, value: bool | Mapping[str, float]) -> None:
    """Write `key` in [swarm], preserving the file's comments, layout and line endings."""
    path = os.path.realpath(f"{directory}/{CONFIG_PATH}")
    old_content = read_file(path) or b""
    _parse_toml(path, old_content)
    try:
        document = tomlkit.parse(old_content.decode("utf-8-sig"))
    except TOMLKitError as error:
        raise SwarmError(f"cannot edit {path} ({error}); set {key} in [swarm] yourself") from None
    item: object = value
    if isinstance(value, Mapping):  # a table with a header would capture the keys added after it
        item = inline_table = tomlkit.inline_table()
        inline_table.update(value)
    document.setdefault("swarm", tomlkit.table())[key] = item
    new_content = tomlkit.dumps(document).encode()
    uses_crlf = 0 < old_content.count(b"\r\n") == old_content.count(b"\n")
    if uses_crlf:  # tomlkit ends the lines that it adds with LF
        new_content = new_content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    replace_file(path, new_content)


def has_external_adapter(directory: str, fallback: bytes | None = None) -> bool:
    """Return whether the workspace in `directory` enables a chat adapter, such as Telegram."""
    adapters = read_config(directory, fallback).get("adapters")
    return isinstance(adapters, dict) and any(
        isinstance(table, dict) and table.get("enabled") is True for table in adapters.values()
    )


# API endpoints of the agent `llm`. A key is sent only to the service that it was set for.

_ZHIPU_BASE_URL = "https://open.bigmodel.cn/api/paas/v4"
_OPENAI_BASE_URL = "https://api.openai.com/v1"
# Each group is the variable of an API key, followed by the variables of its base URL.
_HIVE_VARIABLES = ("HIVE_API_KEY", "HIVE_API_BASE")
_OPENAI_VARIABLES = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE")
_SEARCH_VARIABLES = ("HIVE_WEB_SEARCH_KEY", "HIVE_WEB_SEARCH_BASE")
_VARIABLE_GROUPS = (_HIVE_VARIABLES, _OPENAI_VARIABLES, _SEARCH_VARIABLES)
API_KEY_VARIABLES = tuple(group[0] for group in _VARIABLE_GROUPS)
_MISSING_KEY_HINT = "set it in the scheduler's environment or in the template's env"


class ApiEndpoint(NamedTuple):
    base_url: str
    api_key: str

    @property
    def origin(self) -> str:
        """The scheme, host and port of `base_url`, without a user name or password."""
        scheme, _, remainder = self.base_url.partition("://")
        authority = remainder.partition("/")[0]
        return f"{scheme}://{authority.rpartition('@')[2]}".lower()


def uses_hive_credentials(env: Mapping[str, str]) -> bool:
    """Return whether `env` selects the `HIVE_API_*` variables instead of `OPENAI_*`."""
    return any(env.get(name) for name in _HIVE_VARIABLES)


def get_model_endpoint(env: Mapping[str, str]) -> ApiEndpoint:
    """Return the endpoint for model calls. Raise `SwarmError` if `env` has no valid one."""
    if uses_hive_credentials(env):
        url_variable = "HIVE_API_BASE"
        base_url = env.get(url_variable) or _ZHIPU_BASE_URL
        api_key = env.get("HIVE_API_KEY", "")
        key_variables = "HIVE_API_KEY"
    else:
        url_variable = "OPENAI_BASE_URL" if env.get("OPENAI_BASE_URL") else "OPENAI_API_BASE"
        base_url = env.get(url_variable) or _OPENAI_BASE_URL
        api_key = env.get("OPENAI_API_KEY", "")
        key_variables = "HIVE_API_KEY or OPENAI_API_KEY"
    if not api_key.strip():
        raise SwarmError(f"{key_variables} is not set; {_MISSING_KEY_HINT}")
    return _build_endpoint(base_url, api_key, url_variable)


def get_search_backend(env: Mapping[str, str], requested: str | None) -> str:
    """Return the web search backend. `HIVE_WEB_SEARCH` overrides `requested`."""
    backend = env.get("HIVE_WEB_SEARCH") or requested or "zhipu"
    _SEARCH_BACKEND.validate("HIVE_WEB_SEARCH", backend)
    return backend


def get_zhipu_search_endpoint(env: Mapping[str, str]) -> ApiEndpoint:
    """Return the search endpoint. It uses `HIVE_API_KEY` only if the model has the same origin."""
    url_variable = "HIVE_WEB_SEARCH_BASE"
    search_endpoint = ApiEndpoint(
        env.get(url_variable) or _ZHIPU_BASE_URL, env.get("HIVE_WEB_SEARCH_KEY", "")
    )
    if search_endpoint.api_key.strip():
        return _build_endpoint(search_endpoint.base_url, search_endpoint.api_key, url_variable)
    if env.get("HIVE_API_KEY"):
        model_endpoint = get_model_endpoint(env)
        if model_endpoint.origin == search_endpoint.origin:
            return _build_endpoint(search_endpoint.base_url, model_endpoint.api_key, url_variable)
    raise SwarmError(
        f"HIVE_WEB_SEARCH_KEY is not set for {search_endpoint.origin}; {_MISSING_KEY_HINT}"
    )


def _build_endpoint(base_url: str, api_key: str, url_variable: str) -> ApiEndpoint:
    """Validate an endpoint. Errors name `url_variable`, because the URL may contain a password."""
    endpoint = ApiEndpoint(base_url.strip(), api_key.strip())
    if not endpoint.base_url.startswith(("http://", "https://")):
        raise SwarmError(f"{url_variable} must begin with http:// or https://; add the scheme")
    if not (endpoint.api_key.isascii() and endpoint.api_key.isprintable()):
        raise SwarmError(
            f"the API key for {endpoint.origin} contains invalid characters; "
            "use only printable ASCII"
        )
    return endpoint


def isolate_api_credentials(workspace_env: Mapping[str, str]) -> dict[str, str]:
    """Return `workspace_env`, with an empty value for each inherited variable that conflicts with it.

    The scheduler's key is not sent to a template's base URL, and no inherited variable takes
    precedence over a template's `OPENAI_*` variables.
    """

    def sets_any(names: Iterable[str]) -> bool:
        return any(name in workspace_env for name in names)

    cleared = [key for key, *url_variables in _VARIABLE_GROUPS if sets_any(url_variables)]
    if sets_any(_OPENAI_VARIABLES) and not sets_any(_HIVE_VARIABLES):
        cleared += _HIVE_VARIABLES
    if "OPENAI_API_BASE" in workspace_env:
        cleared.append("OPENAI_BASE_URL")
    return dict.fromkeys(cleared, "") | dict(workspace_env)
