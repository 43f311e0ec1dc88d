"""The agents: each one's capabilities and command line. `swarm_streams` parses their output.

To add a preset, subclass `PresetAgent` and add an instance to `PRESETS`. No preset enables a
vendor's permission bypass. Each lets the agent edit its working directory and the run directory,
hand off, and run the commands in `allow`, as far as the vendor's options can express that.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self, override
lazy import shlex
lazy import shutil
lazy import sqlite3
lazy import subprocess
lazy import tomllib
lazy from glob import glob
lazy from hashlib import sha256
lazy from urllib.parse import quote

from swarm_errors import SwarmError
from swarm_paths import (
    CHANNEL_SOCKET_PATH,
    ROOT_WORKSPACE,
    Root,
    read_file,
    remove_file,
    replace_file,
)
from swarm_rpc import MAX_SOCKET_PATH_BYTES
from swarm_task import LLM, STEPS, AgentSession
from swarm_validation import MAX_DOCUMENT_BYTES, JsoncDocument
lazy from swarm_process import build_python_command, locate_package_file
lazy from swarm_streams import FINISH_REASONS_FILE

if TYPE_CHECKING:
    from swarm_tree import Workspace

READ_ONLY_GIT = [f"git {verb}" for verb in ("status", "diff", "log", "show", "blame", "ls-files")]
_CLEANUP_TIMEOUT_S = 30
# A checkpoint waits while no scheduler runs. JavaScript's timers overflow at 2**31 ms.
_HOOK_TIMEOUT_S = 2_000_000
_UUID_PATTERN = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# These surround the command that matters in a pipeline.
_FILTER_PROGRAMS = ("cd", "cat", "echo", "grep", "head", "ls", "tail", "true", "wc")
# The word after one of these selects what runs.
_DISPATCHER_PATTERN = (
    r"(.*/)?(python[\d.]*|node|sh|bash|git|go|cargo|npm|npx|pnpm|yarn|bun|uv|uvx|pip3?|poetry|pdm"
    r"|hatch|make|just|ruff|docker|dotnet|mvnw?|gradlew?|bundle|rake|mix|deno|gh)|run|exec|-m|\w+=.*"
)
_HOP_COMMANDS = [
    f"onlyne-swarm {command}"
    for command in (
        "send",
        "complete",
        "quit",
        "ask",
        "status",
        "show",
        "diff",
        "board",
        "peers",
        "tell",
        "inbox",
    )
]


# The interface


class AgentContext(NamedTuple):
    """The inputs of an agent's command line."""

    root: Root
    workspace: Workspace
    working_directory: str
    hop_directory: str  # contains prompt.md and, for a preset, system.md
    run_directory: str
    allowed_commands: Sequence[str]  # prefixes
    has_screen: bool
    session: AgentSession | None = None  # None if the conversation need not be saved
    max_cost_usd: float | None = None  # what this launch may spend, for an agent with a cost cap
    is_isolated: bool = False  # bubblewrap confines the agent, so it may run any command
    is_read_only: bool = False
    env: Mapping[str, str] = {}  # the agent's whole environment

    @property
    def command_prefixes(self) -> list[str]:
        """`allowed_commands`, and the onlyne-swarm commands that every hop may run."""
        return [*_HOP_COMMANDS, *self.allowed_commands]

    @property
    def _output_directories(self) -> list[str]:
        if self.is_isolated and self.env.get("TMPDIR"):
            return [self.run_directory, self.env["TMPDIR"]]
        return [self.run_directory]

    @property
    def writable_directories(self) -> list[str]:
        """Those besides the working directory. A vendor's sandbox may block all but the spool."""
        return [*self._output_directories, self.root.spool_directory]

    @property
    def editable_directories(self) -> list[str]:
        """Where the model may change files."""
        if self.is_read_only:
            return self._output_directories
        return [self.working_directory, *self._output_directories]

    @property
    def readable_directories(self) -> list[str]:
        """The project, if the working directory is a generated workspace inside it."""
        is_generated = self.working_directory == self.workspace.directory != self.root.path
        return [self.root.path] if is_generated else []

    @property
    def system_prompt_path(self) -> str:
        return f"{self.hop_directory}/system.md"


class Command(NamedTuple):
    """How to start an agent. The caller locates `argv[0]`, and appends `agent_args`."""

    argv: list[str]
    env: Mapping[str, str] = {}  # overrides `AgentContext.env`
    files: Mapping[str, str] = {}  # text to write in the hop directory, by file name
    final_arguments: Sequence[str] = ()  # follow `agent_args`


class Agent:
    """A program that executes tasks. Other modules read these attributes, and never compare `name`."""

    name: str
    is_preset = True  # false only for a user's argv, which has no stream and no permission rules
    is_built_in = False  # reads spec.json and writes result.json, instead of using prompt files
    uses_model_api = False  # calls the endpoint of `get_model_endpoint` itself
    # Receives its task and role over the channel. It cannot run in a sandbox or on another host,
    # and without a screen it exits at the end of stdin.
    uses_channel = False
    may_use_channel = False  # reads its task from stdin, but may also register on the channel
    hands_off_with_tools = False  # instead of onlyne-swarm commands
    reports_cost = False
    has_permission_rules = False  # the vendor's rules can express `allow`
    can_resume = False  # continues the conversation of `AgentContext.session`
    # A hook passes each `<hop directory>/notes/*.pending` to the model, and honors `checkpoint`.
    receives_notes = False
    has_cost_cap = False  # stops by itself at `AgentContext.max_cost_usd`
    takes_system_prompt = True  # if false, system.md must be prepended to the prompt
    memory_estimate_mb = 200
    starter_priority: int | None = None  # `init` prefers the lowest; None if it is not offered
    stream_pattern = "stdout"  # a glob in the hop directory
    # In the state directory. Isolation mounts the session's directory of that name over it.
    conversation_directory_name = ""
    program = ""  # a vendor's executable; empty for argv and the built-in agents

    def __repr__(self) -> str:
        return f"<agent {self.name}>"

    @property
    def install_hint(self) -> str:
        """The fix to suggest if the agent's program is not found."""
        raise NotImplementedError

    @property
    def uses_model(self) -> bool:
        return self.is_preset and (self.uses_model_api or not self.is_built_in)

    def enforces_allow(self, workspace: Workspace) -> bool:
        """Return whether an unisolated hop of `workspace` can run only the commands in `allow`."""
        return self.has_permission_rules

    def validate_payload(self, payload: bytes) -> None:
        """Raise `SwarmError` if the agent uses a model, and `payload` is empty or not UTF-8."""
        if not self.uses_model:
            return
        if payload.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in payload:
            raise SwarmError("the payload is UTF-16 or binary data; save it as UTF-8 text")
        try:
            text = payload.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SwarmError(
                f"the payload is not UTF-8 (byte {error.object[error.start]:#04x} at offset "
                f"{error.start}); save it as UTF-8"
            ) from None
        if not text.strip():
            raise SwarmError(f"the payload is empty, so {self.name} has no task; describe the task")

    def get_program(self, workspace: Workspace, working_directory: str) -> str:
        """Return the name or path of the executable that `build_command` starts."""
        return self.program

    def build_command(self, context: AgentContext) -> Command:
        """Return the command of one launch. This may write in the session's directory."""
        raise NotImplementedError

    def get_state_directory(self, env: Mapping[str, str]) -> str:
        """Return where the agent keeps its login and sessions, or "" if it has neither."""
        return ""

    def list_writable_state(self, env: Mapping[str, str]) -> list[str]:
        """Return the paths outside the hop that an isolated agent must write. Some may not exist."""
        return []

    def list_protected_settings(self, env: Mapping[str, str]) -> list[str]:
        """Return the paths inside `list_writable_state` that stay read-only. Some may not exist."""
        return []

    def delete_session(self, session: AgentSession) -> None:
        """Delete the files of `session`. This may start a process, so it is only for clients."""

    def suggest_allow_entry(
        self, denied_call: str, allowed_commands: Sequence[str] = ()
    ) -> str | None:
        """Return the entry that `allowed_commands` lacks for `denied_call`, if it is a command."""
        return None

    def suggest_permission(
        self,
        denied_call: str,
        allowed_commands: Sequence[str] = (),
        *,
        is_read_only: bool = False,
        is_isolated: bool = False,
    ) -> str | None:
        """Return the template's key and value that permit `denied_call`, as JSON, if there are any."""
        if is_isolated:  # `allow` does not apply
            return None
        entry = self.suggest_allow_entry(denied_call, allowed_commands)
        return entry and f'"allow": {json.dumps([entry], ensure_ascii=False)}'

    def permit_directories(self, argv: Sequence[str], directories: Sequence[str]) -> list[str]:
        """Return the agent's `argv`, changed so that its own sandbox can write `directories`."""
        return list(argv)

    def validate_workspace(self, workspace: Workspace, *, is_remote: bool) -> None:
        """Raise `SwarmError` if the agent cannot run in `workspace`. This has no side effects."""

    def prepare_workspace(self, root: Root, workspace: Workspace) -> None:
        """Write the files that the agent needs in `workspace`. Every sync calls this."""


class ArgvAgent(Agent):
    """The user's own program. Its stdout is its result."""

    name = "argv"
    is_preset = False
    may_use_channel = True
    memory_estimate_mb = 4

    @property
    @override
    def install_hint(self) -> str:
        return 'fix "agent" in the template'

    @override
    def get_program(self, workspace: Workspace, working_directory: str) -> str:
        program = self._get_argv(workspace)[0]
        return os.path.join(working_directory, program) if "/" in program else program

    @override
    def build_command(self, context: AgentContext) -> Command:
        program = self.get_program(context.workspace, context.working_directory)
        return Command([program, *self._get_argv(context.workspace)[1:]])

    def _get_argv(self, workspace: Workspace) -> list[str]:
        argv = workspace.config.agent
        assert isinstance(argv, list), f"the agent of {workspace.path} is not an argv"
        return argv


# Presets


class PresetAgent(Agent):
    """A vendor's coding agent, which is installed from npm."""

    can_resume = True
    receives_notes = True
    package: str
    shell_tool_name: str  # as the stream parser names it in a denied call
    # Names in the state directory. Isolation creates an absent one empty, to mount it read-only.
    settings_names: Sequence[str] = ()
    optional_settings_patterns: Sequence[str] = ()  # globs of settings that must not be created

    @property
    @override
    def install_hint(self) -> str:
        return f"install it with `npm install -g {self.package}`"

    @override
    def list_writable_state(self, env: Mapping[str, str]) -> list[str]:
        return [self.get_state_directory(env)]

    @override
    def list_protected_settings(self, env: Mapping[str, str]) -> list[str]:
        directory = self.get_state_directory(env)
        return [
            *(f"{directory}/{name}" for name in self.settings_names),
            *_find_paths(directory, self.optional_settings_patterns),
        ]

    @override
    def delete_session(self, session: AgentSession) -> None:
        _remove_path(session.directory)

    @override
    def suggest_allow_entry(
        self, denied_call: str, allowed_commands: Sequence[str] = ()
    ) -> str | None:
        tool_name, _, script = denied_call.partition(" ")
        if tool_name != self.shell_tool_name:
            return None
        prefixes = (*_HOP_COMMANDS, *READ_ONLY_GIT, *_FILTER_PROGRAMS, *allowed_commands)
        for argv in _split_commands(script):
            if not f"{shlex.join(argv)} ".startswith(tuple(f"{prefix} " for prefix in prefixes)):
                return format_allow_entry(argv)
        return None


def _split_commands(script: str) -> list[list[str]]:
    """Return the argv of each command in the first line of `script`, which may be truncated."""
    lexer = shlex.shlex(script.partition("\n")[0], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    with suppress(ValueError):
        for token in lexer:
            if token.strip(";&|()"):
                commands[-1].append(token)
            else:
                commands.append([])
    return [argv for argv in commands if argv]


def format_allow_entry(argv: Sequence[str]) -> str:
    """Return the prefix of `argv` that names a program and its subcommand, such as `go test`."""
    length = 1
    while length < len(argv) and re.fullmatch(_DISPATCHER_PATTERN, argv[length - 1]):
        length += 1
        if re.fullmatch(r"-(?!m$).*", argv[length - 1]):
            return shlex.join(argv)  # an option precedes the subcommand
    return shlex.join(argv[:length])


def _find_paths(directory: str, patterns: Iterable[str]) -> list[str]:
    return [
        f"{directory}/{name}"
        for pattern in patterns
        for name in glob(pattern, root_dir=directory, include_hidden=True)
    ]


def _remove_path(path: str) -> None:
    """Remove the file, link or directory at `path`, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        remove_file(path)


def _run_cleanup_command(argv: list[str], env: Mapping[str, str]) -> None:
    """Run a vendor's command from a client process. Its program may have been uninstalled."""
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            argv,
            env={**os.environ, **env},
            input=b"",
            capture_output=True,
            timeout=_CLEANUP_TIMEOUT_S,
            check=False,
        )


def _read_settings(path: str) -> dict[str, Any]:
    """Return the object in an agent's settings file, or an empty one if the file does not exist."""
    content = read_file(path, MAX_DOCUMENT_BYTES + 1)
    if not content or content.isspace():
        return {}
    return JsoncDocument(content, path, is_strict=False).value


def _merge_settings(base: Any, added: Any) -> Any:
    """Return `base` with `added`: objects are merged, arrays joined, and other values replaced."""
    if isinstance(base, dict) and isinstance(added, dict):
        return base | {key: _merge_settings(base.get(key), value) for key, value in added.items()}
    if isinstance(base, list) and isinstance(added, list):
        return [*base, *added]
    return added


def _find_option_value(arguments: Sequence[str], flag: str) -> str | None:
    """Return the last value of `flag` in `arguments`, written as `flag value` or `flag=value`."""
    values = [
        argument.removeprefix(f"{flag}=")
        for previous, argument in pairwise(["", *arguments])
        if previous == flag or argument.startswith(f"{flag}=")
    ]
    return values[-1] if values else None


# Hooks. The scripts are in swarm_data/hooks, and describe their own protocol.


def _locate_hook(file_name: str) -> str:
    return locate_package_file(f"swarm_data/hooks/{file_name}")


def _build_script_argv(script_name: str, context: AgentContext) -> list[str]:
    return [sys.executable, "-IS", _locate_hook(script_name), context.hop_directory]


def _build_hook(command: str, matcher: str = "") -> dict[str, Any]:
    """Return a hook in the form that Claude Code, Codex and Gemini CLI share."""
    handler = {"type": "command", "command": command, "timeout": _HOOK_TIMEOUT_S}
    hook: dict[str, Any] = {"hooks": [handler]}
    return hook | {"matcher": matcher} if matcher else hook


def _format_steering_command(context: AgentContext, *event_name: str) -> str:
    """Return the command for the checkpoint and, given its hook's `event_name`, for notes."""
    command = shlex.join([*_build_script_argv("steer.py", context), *event_name])
    return f"{command} || true"  # exit status 2 would block the agent


def _build_steering_hook(context: AgentContext, *event_name: str) -> dict[str, Any]:
    return _build_hook(_format_steering_command(context, *event_name))


def _build_guard_hook(context: AgentContext, matcher: str) -> dict[str, Any]:
    return _build_hook(shlex.join(_build_script_argv("guard.py", context)), matcher)


def _build_guard_files(context: AgentContext, *, checks_prefixes: bool) -> dict[str, str]:
    """Return the rules of guard.py. With `checks_prefixes`, it also enforces `allow`."""
    prefixes = [argv for prefix in context.command_prefixes for argv in _split_commands(prefix)[:1]]
    rules = {
        "writable_directories": context.editable_directories,
        "checks_commands": not context.is_isolated,
        "command_prefixes": prefixes if checks_prefixes else None,
    }
    return {"guard.json": json.dumps(rules)}


def _build_plugin_env(
    context: AgentContext, *, has_guard: bool, **settings: object
) -> dict[str, str]:
    """Return the variable from which a JavaScript plugin reads its `settings`."""
    settings["steer"] = _build_script_argv("steer.py", context)
    settings["guard"] = _build_script_argv("guard.py", context) if has_guard else None
    return {"ONLYNE_SWARM_HOOKS": json.dumps(settings)}


def _build_options(values: Mapping[str, str]) -> list[str]:
    """Return each flag in `values` followed by its value, omitting those with an empty value."""
    return [argument for flag, value in values.items() if value for argument in (flag, value)]


def _repeat_option(flag: str, values: Sequence[str]) -> list[str]:
    return [argument for value in values for argument in (flag, value)]


def _locate_directory(env: Mapping[str, str], variable: str, home_relative_path: str) -> str:
    """Return the directory that `variable` names, or else `home_relative_path` in the home."""
    home = env.get("HOME") or os.path.expanduser("~")
    directory = env.get(variable) or f"~/{home_relative_path}"
    return os.path.normpath(home + directory[1:] if directory.startswith("~/") else directory)


_PI_EXTENSION_FLAGS = frozenset(("-e", "--extension"))


class PiAgent(PresetAgent):
    name = "pi"
    program = "pi"
    package = "@earendil-works/pi-coding-agent"
    reports_cost = True
    starter_priority: int | None = 3
    shell_tool_name = "bash"
    settings_names = ("settings.json", "extensions", "skills", "prompts", "npm", "git", "bin")
    optional_settings_patterns = ("*.md", "*.MD", "mcp.json", "models.json", "trust.json")

    @override
    def enforces_allow(self, workspace: Workspace) -> bool:
        """pi has no permission rules, so guard.py enforces `allow` if the template sets that key."""
        return workspace.config.allow is not None

    @override
    def build_command(self, context: AgentContext) -> Command:
        session = context.session
        if session is None:
            return self._build_pi_command(context, "--mode", "json", "--no-session")
        # For an unknown id, --session fails, whereas --session-id starts a new conversation.
        id_flag = "--session" if session.is_resumed else "--session-id"
        session_options = ("--session-dir", session.directory, id_flag, session.session_id)
        return self._build_pi_command(context, "--mode", "json", *session_options)

    def _build_pi_command(self, context: AgentContext, *options: str) -> Command:
        model = context.workspace.config.model
        model_options = {
            "--provider": model.provider,
            "--model": model.model,
            "--thinking": model.effort,
        }
        argv = [self.program, *options, "-e", _locate_hook("pi.mjs")]
        has_guard = context.is_read_only or (
            self.enforces_allow(context.workspace) and not context.is_isolated
        )
        env = _build_plugin_env(
            context, has_guard=has_guard, system_prompt_path=context.system_prompt_path
        )
        files = _build_guard_files(context, checks_prefixes=True) if has_guard else {}
        return Command([*argv, *_build_options(model_options)], env, files)

    @override
    def get_state_directory(self, env: Mapping[str, str]) -> str:
        return _locate_directory(env, "PI_CODING_AGENT_DIR", ".pi/agent")

    @override
    def validate_workspace(self, workspace: Workspace, *, is_remote: bool) -> None:
        model = workspace.config.model
        has_model = model.model or _find_option_value(workspace.config.agent_args, "--model")
        if model.provider and not has_model:
            raise SwarmError(
                f"pi rejects model.provider without model.model in workspace {workspace.path}; "
                "set both, or neither"
            )


class PiOnlyneAgent(PiAgent):
    """pi with the plugin pi-onlyne, which receives tasks over the channel."""

    name = "pi-onlyne"
    uses_channel = True
    can_resume = False  # the plugin would deliver the task again
    hands_off_with_tools = True
    starter_priority = None
    stream_pattern = "session/*.jsonl"
    plugin_source = "npm:pi-onlyne@0.8.1"  # version 1.0 and later use a different protocol

    @override
    def build_command(self, context: AgentContext) -> Command:
        command = self._build_pi_command(
            context,
            *(() if context.has_screen else ("--mode", "rpc")),
            "-a",  # otherwise pi shows a trust dialog, or ignores the workspace's plugins
            *("--session-dir", f"{context.hop_directory}/session"),
            *("-e", locate_package_file("swarm_data/pi/onlyne-guard.mjs")),
            *("--exclude-tools", "onlyne_daemon_start,onlyne_daemon_stop,onlyne_daemon_restart"),
        )
        # If no channel responds, the plugin would otherwise start its own daemon.
        daemon_program = "false"
        if "ONLYNE_BIN" in context.workspace.config.env:
            daemon_program = context.env.get("ONLYNE_BIN", daemon_program)
        return command._replace(env={**command.env, "ONLYNE_BIN": daemon_program})

    @override
    def validate_workspace(self, workspace: Workspace, *, is_remote: bool) -> None:
        super().validate_workspace(workspace, is_remote=is_remote)
        if is_remote:
            raise SwarmError(
                "pi-onlyne requires a local socket, which a compute node cannot reach; "
                f'set "agent": "pi" in workspace {workspace.path}'
            )
        if workspace.config.runs_in_root and workspace.path != ROOT_WORKSPACE:
            raise SwarmError(
                f'workspace {workspace.path} has "cwd": "root", but pi-onlyne identifies its '
                'workspace by the working directory; remove "cwd", or set "agent": "pi"'
            )
        socket_path = f"{workspace.directory}/{CHANNEL_SOCKET_PATH}"
        if len(os.fsencode(socket_path)) > MAX_SOCKET_PATH_BYTES:
            raise SwarmError(
                f"the socket path for pi-onlyne exceeds {MAX_SOCKET_PATH_BYTES} bytes: {socket_path}; "
                'move the swarm to a shorter path, or set "agent": "pi"'
            )

    @override
    def prepare_workspace(self, root: Root, workspace: Workspace) -> None:
        """Add the plugin and its settings to the workspace's `.pi/`, keeping the user's keys."""
        pi_directory = f"{workspace.directory}/.pi"
        current = _read_settings(f"{pi_directory}/onlyne.json")
        watch = current["watch"] if isinstance(current.get("watch"), dict) else {}
        # The plugin's prompt template would rewrite `$$` and `$&` in the payload.
        required = {"swarm_prompt": False, **current, "watch": {**watch, "autoStart": True}}
        if required != current:
            _write_pi_settings(pi_directory, "onlyne.json", required)

        has_extension_option = not _PI_EXTENSION_FLAGS.isdisjoint(workspace.config.agent_args)
        # pi reads the settings of the workspace and of the user, but not those of the root.
        loaded_directories = (pi_directory, self.get_state_directory(os.environ))
        if has_extension_option or any(map(self._find_plugin_source, loaded_directories)):
            return
        settings = _read_settings(f"{pi_directory}/settings.json")
        source = self._find_plugin_source(f"{root.path}/.pi") or self.plugin_source
        packages = [*(settings.get("packages") or ()), source]
        _write_pi_settings(pi_directory, "settings.json", {**settings, "packages": packages})

    def is_plugin_configured(self, workspace: Workspace) -> bool:
        """Return whether the pi settings of `workspace`, the root or the user list the plugin."""
        return self._find_configured_source(workspace) is not None

    def find_plugin_source(self, workspace: Workspace) -> str | None:
        """Return the package entry or path from which `workspace` loads the plugin, if it has one."""
        for flag, source in pairwise(workspace.config.agent_args):
            if flag in _PI_EXTENSION_FLAGS and self.name in source:
                return source
        return self._find_configured_source(workspace)

    def _find_configured_source(self, workspace: Workspace) -> str | None:
        root_path = workspace.directory.removesuffix(f"/.ws/{workspace.path}")
        directories = (
            f"{workspace.directory}/.pi",
            self.get_state_directory(os.environ),
            f"{root_path}/.pi",
        )
        return next(filter(None, map(self._find_plugin_source, directories)), None)

    def _find_plugin_source(self, pi_directory: str) -> str | None:
        """Return the plugin's entry in the settings of `pi_directory`; a local path is made absolute."""
        settings = _read_settings(f"{pi_directory}/settings.json")
        for key in ("packages", "extensions"):
            entries = settings.get(key)
            if not isinstance(entries, list):
                continue
            for entry in entries:
                source = str(entry.get("source") if isinstance(entry, dict) else entry)
                if self.name in source:
                    local_path = os.path.normpath(os.path.join(pi_directory, source))
                    return local_path if os.path.exists(local_path) else source
        return None


def _write_pi_settings(pi_directory: str, file_name: str, settings: Mapping[str, object]) -> None:
    if not os.path.isdir(pi_directory):
        os.makedirs(pi_directory)
        replace_file(f"{pi_directory}/.gitignore", b"/.gitignore\n/onlyne.json\n/settings.json\n")
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    replace_file(os.path.realpath(f"{pi_directory}/{file_name}"), text.encode())


class ClaudeAgent(PresetAgent):
    name = "claude"
    program = "claude"
    package = "@anthropic-ai/claude-code"
    reports_cost = True
    has_cost_cap = True
    has_permission_rules = True
    starter_priority = 1
    shell_tool_name = "Bash"
    conversation_directory_name = "projects"
    settings_names = (
        *("settings.json", "CLAUDE.md", "agents", "commands"),
        *("hooks", "plugins", "rules", "skills"),
    )
    optional_settings_patterns = (
        ".claude.json",
        "settings.*.json",
        "output-styles",
        "local",
        "*.sh",
    )

    @override
    def build_command(self, context: AgentContext) -> Command:
        model = context.workspace.config.model
        options = {"--model": model.model, "--effort": model.effort}
        # The cap uses Claude Code's own prices, which `model.price` declares wrong.
        if context.max_cost_usd is not None and model.price is None:
            options["--max-budget-usd"] = f"{max(context.max_cost_usd, 1e-6):f}"
        session_options = ["--no-session-persistence"]
        if session := context.session:
            session_options = [
                "--resume" if session.is_resumed else "--session-id",
                session.session_id,
            ]
        argv = [
            self.program,
            *("-p", "--output-format", "stream-json", "--verbose", *session_options),
            *("--add-dir", *context.writable_directories),
            *("--permission-mode", "acceptEdits", *_build_options(options)),
            *("--append-system-prompt-file", context.system_prompt_path),
        ]
        hop_settings = {
            "permissions": self._build_permissions(context),
            "hooks": {"PostToolBatch": [_build_steering_hook(context, "PostToolBatch")]},
        }
        settings = _merge_settings(self._read_template_settings(context), hop_settings)
        return Command(
            argv,
            files={"claude-settings.json": json.dumps(settings)},
            final_arguments=["--settings", f"{context.hop_directory}/claude-settings.json"],
        )

    def _read_template_settings(self, context: AgentContext) -> dict[str, Any]:
        """Return the value of --settings in `agent_args`, since only the last such flag applies."""
        value = _find_option_value(context.workspace.config.agent_args, "--settings")
        if value is None:
            return {}
        if value.lstrip().startswith("{"):
            return JsoncDocument(os.fsencode(value), "--settings in agent_args").value
        path = os.path.join(context.working_directory, value)
        if not os.path.exists(path):
            raise SwarmError(f"--settings in agent_args names {path}, which does not exist")
        return _read_settings(path)

    def _build_permissions(self, context: AgentContext) -> dict[str, list[str]]:
        # Its own list of read-only commands has these, without git's --output.
        prefixes = [prefix for prefix in context.command_prefixes if prefix not in READ_ONLY_GIT]
        shell_rules = [
            self._format_rule("Bash", re.sub(r"[\\*]", r"\\\g<0>", prefix) + " *")
            for prefix in prefixes
        ]
        read_rule = self._format_directory_rule("Read", context.root.path)
        edit_rule = self._format_directory_rule("Edit", context.working_directory)
        return {
            "allow": [read_rule, *(["Bash"] if context.is_isolated else shell_rules)],
            "deny": [edit_rule] if context.is_read_only else [],
        }

    def _format_rule(self, tool_name: str, pattern: str) -> str:
        escaped_pattern = re.sub(r"[\\()]", r"\\\g<0>", pattern)
        return f"{tool_name}({escaped_pattern})"

    def _format_directory_rule(self, tool_name: str, directory: str) -> str:
        """Its path patterns have the syntax of .gitignore, and begin with // if they are absolute."""
        return self._format_rule(tool_name, f"/{_escape_gitignore(directory)}/**")

    @override
    def get_state_directory(self, env: Mapping[str, str]) -> str:
        return _locate_directory(env, "CLAUDE_CONFIG_DIR", ".claude")

    @override
    def delete_session(self, session: AgentSession) -> None:
        super().delete_session(session)
        if re.fullmatch(_UUID_PATTERN, session.session_id):
            patterns = (f"{parent}/{session.session_id}*" for parent in ("*", "projects/*"))
            for path in _find_paths(session.state_directory, patterns):
                _remove_path(path)


def _escape_gitignore(path: str) -> str:
    return re.sub(r"[\\\[\]*?]", r"\\\g<0>", path)


class CodexAgent(PresetAgent):
    name = "codex"
    program = "codex"
    package = "@openai/codex"
    takes_system_prompt = False
    starter_priority = 2
    shell_tool_name = "shell"
    conversation_directory_name = "sessions"
    settings_names = ("config.toml", "AGENTS.md", "rules", "prompts", "skills", "plugins", "agents")
    optional_settings_patterns = (
        "*.config.toml",
        "AGENTS.override.md",
        "hooks.json",
        "hooks",
        ".env",
    )

    @override
    def build_command(self, context: AgentContext) -> Command:
        model = context.workspace.config.model
        hooks = {"PostToolUse": _build_steering_hook(context, "PostToolUse")}
        files = {}
        if context.is_read_only:  # its read-only sandbox would also block the tests and the spool
            hooks["PreToolUse"] = _build_guard_hook(context, "Bash|apply_patch")
            files = _build_guard_files(context, checks_prefixes=True)
        settings = {
            "allow_login_shell": False,  # a login shell may remove onlyne-swarm from PATH
            "model_reasoning_effort": model.effort,
            "model_provider": model.provider,
            "hooks": self._build_trusted_hooks(hooks),
        }
        directories = context.writable_directories
        if context.is_isolated:
            settings["sandbox_workspace_write.network_access"] = self._permits_network(context.env)
            if context.session:  # the user's databases are hidden
                settings["sqlite_home"] = context.session.directory
        overrides = [
            f"{key}={_format_toml(value)}" for key, value in settings.items() if value != ""
        ]
        argv = [
            self.program,
            *("exec", "--json", "--skip-git-repo-check", "-s", "workspace-write"),
            *("-C", context.working_directory),
            *("--disable", "unbounded_connection_retries"),  # otherwise an outage never fails
            *_repeat_option("--add-dir", directories),
            *_repeat_option("-c", overrides),
            *_build_options({"-m": model.model}),
        ]
        if context.session is None:
            return Command([*argv, "--ephemeral"], files=files)
        # The subcommand accepts only some of the options that `agent_args` may have.
        resume_arguments = ["resume", "--", context.session.session_id, "-"]
        return Command(argv, {}, files, resume_arguments if context.session.is_resumed else ())

    @override
    def permit_directories(self, argv: Sequence[str], directories: Sequence[str]) -> list[str]:
        """It creates a mount point in each writable directory, so `--add-dir /` would fail."""
        program, subcommand, *options = argv
        return [program, subcommand, *_repeat_option("--add-dir", directories), *options]

    def _build_trusted_hooks(self, hooks: Mapping[str, dict[str, Any]]) -> dict[str, object]:
        """Return the `hooks` table. It trusts only `hooks`, by their hashes, and for one launch."""
        table: dict[str, object] = {}
        state = {}
        for event_name, hook in hooks.items():
            handler = hook["hooks"][0] | {"async": False}
            group = hook | {"hooks": [handler]}
            event_key = re.sub(r"\B[A-Z]", r"_\g<0>", event_name).lower()
            identity = json.dumps(
                group | {"event_name": event_key},
                ensure_ascii=False,
                separators=(",", ":"),
                sort_keys=True,
            )
            table[event_name] = [group]
            state[f"/<session-flags>/config.toml:{event_key}:0:0"] = {
                "trusted_hash": f"sha256:{sha256(os.fsencode(identity)).hexdigest()}"
            }
        return table | {"state": state}

    def _permits_network(self, env: Mapping[str, str]) -> bool:
        """Return False if the user's configuration disables the network explicitly."""
        content = read_file(f"{self.get_state_directory(env)}/config.toml") or b""
        try:
            return bool(
                tomllib.loads(content.decode())["sandbox_workspace_write"]["network_access"]
            )
        except ValueError, LookupError, TypeError:
            return True

    @override
    def get_state_directory(self, env: Mapping[str, str]) -> str:
        return _locate_directory(env, "CODEX_HOME", ".codex")

    @override
    def delete_session(self, session: AgentSession) -> None:
        """Also run `codex delete`, since Codex keeps its sub-agents and its index in a database."""
        super().delete_session(session)
        if not re.fullmatch(_UUID_PATTERN, session.session_id):
            return
        pattern = f"sessions/*/*/*/rollout-*{session.session_id}*"
        if _find_paths(session.state_directory, [pattern]):
            argv = [self.program, "delete", "--force", session.session_id]
            _run_cleanup_command(argv, {"CODEX_HOME": session.state_directory})
        for path in _find_paths(session.state_directory, [pattern]):
            _remove_path(path)

    @override
    def suggest_permission(
        self,
        denied_call: str,
        allowed_commands: Sequence[str] = (),
        *,
        is_read_only: bool = False,
        is_isolated: bool = False,
    ) -> str | None:
        """Except in a read-only hop, Codex denies paths and the network, rather than commands."""
        if is_read_only and not is_isolated:
            return super().suggest_permission(denied_call, allowed_commands)
        paths = re.findall(r"""(?<=[\s'"=>])/(?!dev/)[^\s'";&|()<>]+""", denied_call)
        if not paths:
            return None if is_isolated else '"sandbox": {"isolate": true}'
        directory = paths[-1] if os.path.isdir(paths[-1]) else os.path.dirname(paths[-1])
        if is_isolated:
            return f'"sandbox": {json.dumps({"writable": [directory]}, ensure_ascii=False)}'
        return f'"agent_args": {json.dumps(["--add-dir", directory], ensure_ascii=False)}'


def _format_toml(value: object) -> str:
    """Return `value` as inline TOML, whose scalars have the syntax of JSON."""
    if isinstance(value, dict):
        pairs = (f"{_format_toml(key)}={_format_toml(item)}" for key, item in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


class GeminiAgent(PresetAgent):
    """Gemini CLI reads hooks only from its settings, so each session has a home of its own.

    That home has a copy of the user's settings, and links to the rest of the user's `.gemini`.
    """

    name = "gemini"
    program = "gemini"
    package = "@google/gemini-cli"
    has_permission_rules = True
    takes_system_prompt = False
    starter_priority = 4
    shell_tool_name = "run_shell_command"
    optional_settings_patterns = ("settings.json", ".env")

    _PRIVATE_NAMES = ("settings.json", "tmp", "history", "projects.json")
    _LOGIN_PATTERNS = ("*creds.json", "*credentials.json", "*tokens.json", "google_accounts.json")
    _WRITE_TOOLS = ("write_file", "replace")

    @override
    def build_command(self, context: AgentContext) -> Command:
        session = context.session
        home = f"{session.directory if session else context.hop_directory}/home"
        user_directory = self.get_state_directory(context.env)
        user_settings = _expand_tildes(
            _read_settings(f"{user_directory}/settings.json"), os.path.dirname(user_directory)
        )
        hooks_config = user_settings.get("hooksConfig")
        has_hooks = not isinstance(hooks_config, dict) or hooks_config.get("enabled") is not False
        # Setting `policyPaths` replaces the user's policy directory.
        policy_paths = [] if user_settings.get("policyPaths") else [f"{home}/.gemini/policies"]
        hop_settings = self._build_settings(context, has_hooks=has_hooks) | {
            "policyPaths": [*policy_paths, f"{context.hop_directory}/policy.toml"]
        }
        self._create_home(home, user_directory, _merge_settings(user_settings, hop_settings))

        options = {"-m": context.workspace.config.model.model}
        if session:
            options["--resume" if session.is_resumed else "--session-id"] = session.session_id
        if _find_option_value(context.workspace.config.agent_args, "--policy"):
            options["--policy"] = ",".join(
                [*user_settings.get("policyPaths", ()), *hop_settings["policyPaths"]]
            )
        argv = [self.program, "--skip-trust", "--approval-mode", "auto_edit", "-o", "stream-json"]
        run_path = os.path.relpath(context.run_directory, context.working_directory)
        files = {
            "policy.toml": self._build_policy(context, user_directory, has_hooks=has_hooks),
            "sub-agents": "",
            "gemini.ignore": self._build_ignore_exceptions(run_path),
            **_build_guard_files(context, checks_prefixes=False),
        }
        return Command([*argv, *_build_options(options)], {"GEMINI_CLI_HOME": home}, files)

    def _build_settings(self, context: AgentContext, *, has_hooks: bool) -> dict[str, Any]:
        # An included directory is also writable, unless the guard runs.
        readable_directories = context.readable_directories if has_hooks else []
        ignore_path = os.path.relpath(
            f"{context.hop_directory}/gemini.ignore", os.path.realpath(context.working_directory)
        )
        guarded_tools = [self.shell_tool_name]
        if readable_directories or context.is_read_only:
            guarded_tools += self._WRITE_TOOLS
        hooks = {
            "BeforeModel": [_build_steering_hook(context)],
            "BeforeTool": [_build_guard_hook(context, f"^({'|'.join(guarded_tools)})$")],
            "AfterTool": [_build_steering_hook(context, "AfterTool")],
        }
        # steer.py keeps notes for the main agent while this log shows a running sub-agent.
        log_path = shlex.quote(f"{context.hop_directory}/sub-agents")
        steering_command = _format_steering_command(context, "AfterTool")
        for event_name, command in (
            ("BeforeTool", f"printf + >>{log_path} || true"),
            ("AfterTool", f"printf - >>{log_path}; {steering_command}"),
        ):
            hooks[event_name].append(_build_hook(command, "^invoke_agent$"))
        if context.session:
            # The stream omits truncation. This runs for each streamed chunk, so it avoids Python.
            reasons_path = shlex.quote(f"{context.session.directory}/{FINISH_REASONS_FILE}")
            command = """grep -o '"finishReason":"[A-Z_]*"' | sed 's/.*/{&}/'"""
            hooks["AfterModel"] = [_build_hook(f"{command} >>{reasons_path} || true")]
        for group in chain.from_iterable(hooks.values()):
            group["hooks"][0]["timeout"] *= 1000  # its unit is the millisecond
        return {
            "context": {
                "includeDirectories": [*context.writable_directories, *readable_directories],
                "fileFiltering": {"customIgnoreFilePaths": [ignore_path]},
            },
            "hooks": hooks,
        }

    def _build_ignore_exceptions(self, run_path: str) -> str:
        """Its file tools reject what git ignores, which may include the run directory."""
        if run_path.startswith("../"):
            return ""
        pattern = _escape_gitignore(run_path)
        runs_pattern = os.path.dirname(pattern)
        directories = filter(None, (os.path.dirname(runs_pattern), runs_pattern, pattern))
        return "".join(f"!/{directory}/\n" for directory in directories) + f"!/{pattern}/**\n"

    def _build_policy(self, context: AgentContext, user_directory: str, *, has_hooks: bool) -> str:
        """The allow rule has the lowest priority of the user's tier, so that their rules prevail."""
        allow_rule: dict[str, object] = {"toolName": self.shell_tool_name, "decision": "allow"}
        if context.is_isolated:
            allow_rule |= {"allowRedirection": True, "allowCommandSubstitution": True}
        else:
            allow_rule["commandPrefix"] = [
                command
                for prefix in context.command_prefixes
                for command in _unwrap_command(prefix)
            ]
        restrictions = list(self._iterate_extension_restrictions(user_directory))
        if not has_hooks:
            restrictions.append(
                {
                    "toolName": self.shell_tool_name,
                    "commandRegex": "git .*--output",
                    "decision": "deny",
                }
            )
            if context.is_read_only:
                restrictions.append({"toolName": list(self._WRITE_TOOLS), "decision": "deny"})
        rules = [*(rule | {"priority": 1} for rule in restrictions), allow_rule | {"priority": 0}]
        return f"rule = {_format_toml(rules)}\n"

    def _iterate_extension_restrictions(self, user_directory: str) -> Iterator[dict[str, object]]:
        """Yield the extensions' rules against shell commands, which are in a lower tier than ours."""
        for path in _find_paths(user_directory, ["extensions/*/policies/*.toml"]):
            with suppress(ValueError, TypeError, LookupError):  # Gemini CLI reports the file
                for rule in tomllib.loads((read_file(path) or b"").decode())["rule"]:
                    if rule["decision"] != "allow" and self.shell_tool_name in rule["toolName"]:
                        yield rule

    def _create_home(self, home: str, user_directory: str, settings: Mapping[str, Any]) -> None:
        user_home = os.path.dirname(user_directory)
        for directory in (home, f"{home}/.gemini"):
            if os.path.islink(directory):  # an earlier launch could redirect the writes below
                os.unlink(directory)
        os.makedirs(f"{home}/.gemini", 0o700, exist_ok=True)
        for target in _find_paths(user_home, (".gemini/*", ".agents", ".env")):
            if os.path.basename(target) not in self._PRIVATE_NAMES:
                link_path = home + target.removeprefix(user_home)
                _remove_path(link_path)
                os.symlink(target, link_path)
        replace_file(f"{home}/.gemini/settings.json", json.dumps(settings).encode())

    @override
    def get_state_directory(self, env: Mapping[str, str]) -> str:
        return os.path.join(_locate_directory(env, "GEMINI_CLI_HOME", ""), ".gemini")

    @override
    def list_writable_state(self, env: Mapping[str, str]) -> list[str]:
        return _find_paths(self.get_state_directory(env), self._LOGIN_PATTERNS)


def _unwrap_command(command: str) -> list[str]:
    """Return `command` and those that it starts with `env` or `sh -c`, which Gemini CLI also checks."""
    wrapped_commands = []
    if match := re.fullmatch(r"env(?: -C \S+| \w+=\S*)* ([^-].*)", command, re.DOTALL):
        wrapped_commands = [match[1]]
    elif re.match(r"(\S*/)?(ba|da|z)?sh -\w*c ", command):
        with suppress(ValueError, IndexError):
            script = shlex.split(command)[2]
            parts = re.findall(r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|>&|[^;&|()\n])+""", script)
            wrapped_commands = [part.strip() for part in (script, *parts) if part.strip()]
    return [command, *(inner for item in wrapped_commands for inner in _unwrap_command(item))]


def _expand_tildes(value: Any, home: str) -> Any:
    """Return the JSON `value`, with `home` for the tilde of each string that begins with `~/`."""
    if isinstance(value, dict):
        return {key: _expand_tildes(item, home) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_tildes(item, home) for item in value]
    return home + value[1:] if isinstance(value, str) and value.startswith("~/") else value


class OpencodeAgent(PresetAgent):
    """Only a plugin sees the user's merged permission rules, so hooks/opencode.mjs adds ours."""

    name = "opencode"
    program = "opencode"
    package = "opencode-ai"
    reports_cost = True
    has_permission_rules = True
    takes_system_prompt = False
    starter_priority = 5
    shell_tool_name = "bash"

    # These deny the tools if the plugin does not load, and replace none of the user's keys.
    _PLACEHOLDER_KEYS = ("bas?", "edi?", "external_director?")

    @override
    def build_command(self, context: AgentContext) -> Command:
        model = context.workspace.config.model
        model_id = model.model
        if model.provider and model.model:
            model_id = f"{model.provider}/{model.model}"
        options = {"--variant": model.effort, "-m": model_id}
        plugin_url = "file://" + quote(os.fsencode(_locate_hook("opencode.mjs")))
        additions = {
            "OPENCODE_CONFIG_CONTENT": {"plugin": [plugin_url]},
            "OPENCODE_PERMISSION": dict.fromkeys(self._PLACEHOLDER_KEYS, "deny"),
        }
        if context.is_isolated:
            self._create_ignore_file(context.env)
        env = _build_plugin_env(
            context,
            has_guard=not context.is_isolated,
            rules=self._build_rules(context),
            placeholder_keys=self._PLACEHOLDER_KEYS,
        )
        for name, added in additions.items():
            content = os.fsencode(context.env.get(name) or "{}")
            user_value = JsoncDocument(content, name, is_strict=False).value
            env[name] = json.dumps(_merge_settings(user_value, added))
        if session := context.session:
            env["OPENCODE_DB"] = self._prepare_database(session, context.env)
            options["--session"] = session.session_id if session.is_resumed else ""
        argv = [self.program, "run", "--format", "json", "--title", "swarm hop"]
        files = _build_guard_files(context, checks_prefixes=False)
        return Command([*argv, *_build_options(options)], env, files)

    def _build_rules(self, context: AgentContext) -> dict[str, list[tuple[str, str]]]:
        """Return each permission's patterns and actions. The last match applies."""
        directories = [*context.writable_directories, *context.readable_directories]
        allowed_patterns = {
            "bash": [f"{prefix} *" for prefix in context.command_prefixes],
            "external_directory": [f"{path}/*" for path in directories],
            "edit": [f"{path}/*" for path in context.editable_directories],
        }
        if context.is_isolated:
            allowed_patterns |= {"bash": ["*"], "external_directory": ["*"]}
        return {
            name: [("*", "deny"), *((pattern, "allow") for pattern in patterns)]
            for name, patterns in allowed_patterns.items()
        }

    def _create_ignore_file(self, env: Mapping[str, str]) -> None:
        """opencode exits if this file is absent and its directory is mounted read-only."""
        directory = _locate_directory(env, "XDG_CONFIG_HOME", ".config") + "/opencode"
        if not os.path.lexists(f"{directory}/.gitignore"):
            os.makedirs(directory, exist_ok=True)
            names = ("node_modules", "package.json", "package-lock.json", "bun.lock", ".gitignore")
            replace_file(f"{directory}/.gitignore", "\n".join(names).encode())

    def _prepare_database(self, session: AgentSession, env: Mapping[str, str]) -> str:
        """Return the session's database: a private one, unless the user's own holds a login."""
        path = f"{session.directory}/opencode.db"
        user_path = os.path.join(
            self.get_state_directory(env), env.get("OPENCODE_DB") or "opencode.db"
        )
        if not os.path.lexists(path) and self._has_stored_login(user_path):
            os.symlink(user_path, path)
        return os.path.realpath(path)

    def _has_stored_login(self, database_path: str) -> bool:
        """An organization's account, and so its configuration, is stored in the database."""
        if not os.path.isfile(database_path):
            return False
        uri = f"file:{quote(os.fsencode(database_path))}?mode=ro"
        query = "SELECT 1 FROM account UNION ALL SELECT 1 FROM credential LIMIT 1"
        try:
            with closing(sqlite3.connect(uri, timeout=0, uri=True)) as database:
                return database.execute(query).fetchone() is not None
        except sqlite3.Error:
            return True  # sharing the database is always correct

    @override
    def get_state_directory(self, env: Mapping[str, str]) -> str:
        return _locate_directory(env, "XDG_DATA_HOME", ".local/share") + "/opencode"

    @override
    def list_writable_state(self, env: Mapping[str, str]) -> list[str]:
        locks_directory = _locate_directory(env, "XDG_STATE_HOME", ".local/state") + "/opencode"
        return [self.get_state_directory(env), locks_directory]

    @override
    def list_protected_settings(self, env: Mapping[str, str]) -> list[str]:
        directory = _locate_directory(env, "XDG_CONFIG_HOME", ".config") + "/opencode"
        return [directory, *_find_paths(directory, ["opencode.json*"])]

    @override
    def delete_session(self, session: AgentSession) -> None:
        path = f"{session.directory}/opencode.db"
        if os.path.islink(path) and re.fullmatch(r"ses_\w+", session.session_id):
            argv = [self.program, "session", "delete", session.session_id]
            _run_cleanup_command(argv, {"OPENCODE_DB": os.readlink(path)})
        super().delete_session(session)


# Built-in agents


class BuiltInAgent(Agent):
    """An executor of job specs. Its stream is only progress; its outcome is in result.json."""

    is_built_in = True
    stream_pattern = "progress.jsonl"
    module_name: str

    def __init__(self, executor_argv: Sequence[str] = ()) -> None:
        self._executor_argv = executor_argv

    def with_executor(self, executor_argv: Sequence[str]) -> Self:
        """Return an agent that runs `executor_argv` instead of `module_name`, unless it is empty."""
        return type(self)(executor_argv)

    @property
    @override
    def install_hint(self) -> str:
        return "check HIVE_PYTHON"

    @override
    def get_program(self, workspace: Workspace, working_directory: str) -> str:
        return self._build_executor_argv()[0]

    @override
    def build_command(self, context: AgentContext) -> Command:
        return Command([*self._build_executor_argv(), context.hop_directory])

    def _build_executor_argv(self) -> Sequence[str]:
        return self._executor_argv or build_python_command(self.module_name)


class LlmAgent(BuiltInAgent):
    name = LLM
    module_name = "swarm_agent_llm"
    uses_model_api = True
    hands_off_with_tools = True

    def __init__(self, executor_argv: Sequence[str] = ()) -> None:
        super().__init__(executor_argv)
        self.can_resume = not executor_argv
        self.receives_notes = not executor_argv


class StepsAgent(BuiltInAgent):
    name = STEPS
    module_name = "swarm_agent_steps"
    memory_estimate_mb = 4


# The registry

ARGV_AGENT = ArgvAgent()
PI_AGENT = PiAgent()
PI_ONLYNE_AGENT = PiOnlyneAgent()
LLM_AGENT = LlmAgent()
STEPS_AGENT = StepsAgent()
PRESETS: dict[str, Agent] = {
    agent.name: agent
    for agent in (
        PI_AGENT,
        PI_ONLYNE_AGENT,
        ClaudeAgent(),
        CodexAgent(),
        GeminiAgent(),
        OpencodeAgent(),
        LLM_AGENT,
        STEPS_AGENT,
    )
}


def get_agent(name: str) -> Agent:
    """Return the preset `name`, or else the argv agent, as for a task that has not started."""
    return PRESETS.get(name, ARGV_AGENT)


def resolve_agent(workspace: Workspace) -> Agent:
    """Return the agent of `workspace`. The default is pi, with pi-onlyne if its settings list that."""
    configured = workspace.config.agent
    if configured is None:
        return PI_ONLYNE_AGENT if PI_ONLYNE_AGENT.is_plugin_configured(workspace) else PI_AGENT
    return PRESETS[configured] if isinstance(configured, str) else ARGV_AGENT


def get_job_agent(job_kind: str) -> BuiltInAgent:
    """Return the agent that executes jobs of `job_kind`. `llm` also runs orchestrators."""
    return STEPS_AGENT if job_kind == STEPS else LLM_AGENT


def list_starter_agents() -> list[Agent]:
    """Return the agents that `init` offers, the preferred one first."""
    offered = (agent for agent in PRESETS.values() if agent.starter_priority is not None)
    return sorted(offered, key=lambda agent: agent.starter_priority or 0)
